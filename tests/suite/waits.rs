//! `runqueue`, `syscall` and `offcpu` sessions on the real kernel, live and recorded.

mod fake;

use rustix::process::Signal;

use crate::support::*;
use crate::{config, session};

const NAP: (&str, &str) = ("syscall", "clock_nanosleep");

fn waited(process: &Process) -> f64 {
    process
        .proc("schedstat")
        .split(' ')
        .nth(1)
        .unwrap()
        .parse::<f64>()
        .unwrap()
        / 1e9
}

#[test]
fn a_3_ms_sleep_is_3_ms_of_its_call_and_off_cpu_time_in_its_caller() {
    need!("root", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let sessions = [
        "syscall, name: all, top: 1",
        "syscall, name: listed, syscalls: [clock_nanosleep, futex]",
        "offcpu",
    ];
    let agent = Agent::traced(&config(
        &top,
        "",
        &sessions
            .map(|kind| format!("{{duration: 1h, every: 1h, kind: {kind}}}"))
            .join(", "),
    ));
    let slept = figure(&job.run(&[&work(), "naps", "300"]), "slept");
    agent.process.signal(Signal::USR1);
    let metrics = agent.scrape_until("the runs", |metrics| {
        metrics.sum("sessions_total", &[("result", "ok")]) == 3.0
    });
    for (name, others) in [("all", vec!["[other]"]), ("listed", vec![])] {
        let labels = [("session", name), job.label(), NAP];
        assert_eq!(metrics.get("syscall_latency_seconds_count", &labels), 300.0);
        assert_near(
            "the calls",
            metrics.get("syscall_latency_seconds_sum", &labels),
            slept,
            0.05,
        );
        let buckets = metrics.by("le", "syscall_latency_seconds_bucket", &labels);
        assert!(
            buckets["0.001024"] == 0.0 && buckets["0.004096"] > 150.0,
            "{buckets:?}"
        );
        assert_eq!(
            metrics
                .by("syscall", "syscall_latency_seconds_count", &labels[..2])
                .into_keys()
                .collect::<Vec<_>>(),
            [others, vec![NAP.1]].concat()
        );
    }
    assert!(
        metrics.get(
            "hot_function_share_ratio",
            &[job.label(), ("by", "offcpu"), ("function", "napper")]
        ) > 0.9
    );
    let folded = agent.text(&format!(
        "/profiles/offcpu?format=folded&cgroup={}",
        job.path
    ));
    assert!(folded.contains("main;napper;"), "{folded}");
    let naps = folded
        .lines()
        .filter(|line| line.contains(";napper;") && line.contains("do_nanosleep "))
        .map(|line| figure(line.rsplit(' ').next().unwrap(), ""));
    assert_near(&folded, naps.sum::<f64>() / 1e9, slept, 0.05);
}

#[test]
fn preemptions_take_no_copies_of_stacks_and_still_end_sleeps() {
    need!("root", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let (job, busy) = (top.child("job"), top.child("busy"));
    let session = "{kind: offcpu, duration: 1h, every: 1h, cpu_budget: 100%}";
    let agent = Agent::traced(&config(&top, "", session));
    let _yielders = [(); 2].map(|()| busy.start(&["taskset", "-c", "0", &work(), "yields", "1e5"]));
    let naps = job.run(&["taskset", "-c", "0", &work(), "naps", "300"]);
    agent.process.signal(Signal::USR1);
    let metrics = agent.scrape_until("the run", |metrics| metrics.runs("offcpu") == 1.0);
    assert_eq!(metrics.dropped("short_stack_copies"), 0.0);
    let blocked = metrics.sum("offcpu_seconds_total", &[job.label()]);
    assert_near("the sleeps", blocked, figure(&naps, "slept"), 0.1);
}

#[test]
fn the_agents_own_calls_are_left_out() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let (agent, own, other) = (
        Agent::traced(&config(&top, "", &session("syscall", ""))),
        top.child("own"),
        top.child("other"),
    );
    own.adopt(&agent.process);
    other.run(&["true"]);
    let metrics = agent.after_run("syscall");
    assert!(
        metrics.has("syscall_latency_seconds_count", &[other.label()])
            && !metrics.has("syscall_latency_seconds_count", &[own.label()])
    );
}

#[test]
fn two_spinners_on_one_cpu_wait_as_long_as_the_scheduler_says_and_cause_each_others_wait() {
    need!("root", "unshare", "taskset");
    let (_alone, top) = (alone(), Cgroup::new());
    let (agent, cgroups) = (
        Agent::traced(&config(&top, "", &session("runqueue", ""))),
        ["a", "b"].map(|name| top.child(name)),
    );
    let spinners = cgroups
        .each_ref()
        .map(|cgroup| cgroup.start(&["taskset", "-c", "0", &work(), "spin", "60"]));
    pause(3000);
    spinners
        .iter()
        .for_each(|spinner| spinner.signal(Signal::STOP));
    let metrics = agent.after_run("runqueue");
    for (own, other) in [(0, 1), (1, 0)] {
        assert_near(
            "the wait",
            metrics.get("runqueue_latency_seconds_sum", &[cgroups[own].label()]),
            waited(&spinners[own]),
            0.1,
        );
        assert!(
            metrics.get("runqueue_caused_seconds_total", &[cgroups[other].label()])
                > 0.9 * cgroups[other].cpu_seconds()
        );
    }
}

#[test]
fn a_wait_belongs_to_the_woken_task_and_not_to_the_waker() {
    need!("root", "unshare");
    let (top, folder) = (Cgroup::new(), folder());
    let (agent, waker, woken) = (
        Agent::traced(&config(&top, "", &session("runqueue", ""))),
        top.child("waker"),
        top.child("woken"),
    );
    let pipe = folder.path().join("pipe").display().to_string();
    run(&["mkfifo", &pipe]);
    let reader = woken.start(&[
        "sh",
        "-c",
        &format!("exec {} pong 1e9 <{pipe} >/dev/null", work()),
    ]);
    let writer = waker.start(&["sh", "-c", &format!("exec >{pipe}; for i in $(seq 200); do j=0; while [ $j -lt 2000 ]; do j=$((j+1)); done; printf x; done; read -r _")]);
    let switches = |process: &Process| {
        process
            .proc("schedstat")
            .split(' ')
            .nth(2)
            .unwrap()
            .trim()
            .parse::<f64>()
            .unwrap()
    };
    until("the writes", || {
        figure(&reader.proc("io"), "wchar:") >= 200.0
    });
    let metrics = agent.after_run("runqueue");
    for (cgroup, process) in [(&woken, &reader), (&waker, &writer)] {
        let counted = metrics.get("runqueue_latency_seconds_count", &[cgroup.label()]);
        assert!(
            (counted - switches(process)).abs() < 15.0 + 0.1 * counted,
            "{counted} against {}",
            switches(process)
        );
    }
}

#[test]
fn a_cgroup_at_its_quota_shows_as_throttled() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let job = top.child("job");
    let Some(limited) = job.limit(&top) else {
        return skip("CPU quotas");
    };
    let (agent, spinner) = (
        Agent::traced(&config(&top, "", &session("runqueue", ""))),
        job.start(&[&work(), "spin", "60"]),
    );
    limited.adopt(&spinner);
    let metrics = agent.scrape_until("throttling", |metrics| {
        metrics.sum("runqueue_throttled_seconds_total", &[job.label()]) > 0.5
    });
    assert!(
        metrics.get("runqueue_throttled_seconds_total", &[job.label()])
            < metrics.get("session_active_seconds_total", &[])
    );

    let profile = [
        &*binary(),
        "profile",
        "--kind",
        "runqueue",
        "--duration",
        "2s",
    ];
    let table = run(&[Launch::TRACEFS, &profile, &["--cgroup", &job.path]].concat());
    let mut lines = table.lines();
    let throttled = lines.find(|line| line.contains("runqueue throttled seconds"));
    assert!(
        (0.5..3.0).contains(&figure(throttled.expect(&table), "")),
        "{table}"
    );
}

#[test]
fn a_session_over_its_budget_ends_early_and_says_so() {
    need!("root", "unshare");
    let (agent, _calls) = (
        Agent::traced(
            "counters: []\nsessions: [{kind: syscall, duration: 10m, every: 1h, cpu_budget: 0.01%}]",
        ),
        Process::start(&[&work(), "calls", "60"]),
    );
    let metrics = agent.scrape_until("its end", |metrics| metrics.runs("syscall") == 1.0);
    assert_eq!(
        (
            metrics.dropped("cpu_budget"),
            metrics.state("syscall"),
            agent.process.perf_descriptors()
        ),
        (1.0, "degraded".into(), 0)
    );
}

#[test]
fn lost_records_never_become_long_latencies() {
    need!("root", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let (agent, job) = (
        Agent::traced(&config(
            &top,
            "",
            &session("syscall", "syscalls: [getppid, clock_nanosleep]"),
        )),
        top.child("job"),
    );
    let _napper = job.start(&[&work(), "naps", "100000"]);
    for _ in 0..4 {
        agent.process.signal(Signal::STOP);
        run(&[&work(), "calls", "0.4"]);
        agent.process.signal(Signal::CONT);
        pause(400);
    }
    let metrics = agent.after_run("syscall");
    let buckets = metrics.by("le", "syscall_latency_seconds_bucket", &[job.label(), NAP]);
    assert!(metrics.dropped("lost_records") > 0.0 && metrics.dropped("open_pairs") > 0.0);
    assert!(
        buckets["0.262144"] == buckets["+Inf"] && buckets["+Inf"] > 50.0,
        "{buckets:?}"
    );
}

#[test]
fn replay_reads_the_same_tracepoints_from_a_file_and_from_a_pipe() {
    need!("root", "unshare", "perf");
    let (_alone, top, folder) = (alone(), Cgroup::new(), folder());
    let path = folder.path().join("perf.data").display().to_string();
    let events = "-e sched:sched_switch/call-graph=fp/ -e sched:sched_wakeup -e raw_syscalls:sys_enter -e raw_syscalls:sys_exit";
    for output in [format!("-o {path}"), format!("-o - >{path}")] {
        let record = format!(
            "perf record -N -q -a -m 16M --all-cgroups {events} {output} -- sh -c '{} naps 100 >{path}.slept'",
            work()
        );
        top.run(&[Launch::TRACEFS, &["sh", "-ec", &record]].concat());
        let (metrics, slept) = (
            replay(&[&path]),
            figure(
                &std::fs::read_to_string(format!("{path}.slept")).unwrap(),
                "slept",
            ),
        );
        assert_near(
            "the calls",
            metrics.get(
                "syscall_latency_seconds_sum",
                &[("session", "replay/syscall"), top.label(), NAP],
            ),
            slept,
            0.05,
        );
        assert!(
            metrics.get(
                "runqueue_latency_seconds_count",
                &[("session", "replay/runqueue"), top.label()]
            ) >= 90.0
        );
        assert!(
            metrics.sum(
                "hot_function_samples",
                &[("session", "replay/offcpu"), top.label()]
            ) >= 100.0
        );
    }
}

#[test]
fn a_call_that_turns_slow_after_the_first_runs_gets_its_own_series() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let job = top.child("job");
    let workload = job.start(&[&changes(), "slow-call"]);
    let agent = Agent::traced(&config(&top, "", &session("syscall", "")));
    let calls =
        |metrics: &Metrics| metrics.by("syscall", "syscall_latency_seconds_count", &[job.label()]);
    agent.scrape_until("a full top", |metrics| {
        calls(metrics).contains_key("[other]")
    });
    let before = calls(&agent.after_run("syscall"));
    workload.signal(Signal::USR1);
    let after = calls(&agent.scrape_until("the slow call", |metrics| {
        calls(metrics).contains_key("ppoll")
    }));
    assert!(
        before.iter().all(|(name, count)| after[name] >= *count),
        "{before:?} and then {after:?}"
    );
}

#[test]
fn two_children_of_one_cgroup_that_share_a_cpu_cause_no_wait_of_others() {
    need!("root", "unshare", "taskset");
    let _alone = alone();
    let top = Cgroup::new();
    let parent = top.child("parent");
    let children = ["a", "b"].map(|name| parent.child(name));
    let agent = Agent::traced(&config(&top, "", &session("runqueue", "")));
    let spinners = children
        .each_ref()
        .map(|child| child.start(&["taskset", "-c", "0", &work(), "spin", "60"]));
    until("three seconds of work", || parent.cpu_seconds() > 3.0);
    drop(spinners);
    let metrics = agent.after_run("runqueue");
    let waited = metrics.get("runqueue_latency_seconds_sum", &[parent.label()]);
    let caused = metrics.get("runqueue_caused_seconds_total", &[parent.label()]);
    // Each child waits while the other runs, and both wait while any other task of the machine does.
    let for_each_other = parent.cpu_seconds();
    let for_others = waited - for_each_other;
    assert!(
        caused < for_each_other / 2.0 + 2.0 * for_others.max(0.0),
        "{caused} s caused, {waited} s waited"
    );
}

#[test]
fn blocked_time_is_split_by_reason_and_profiles_carry_it() {
    need!("root", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let disk = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let modes = ["lock", "network", "poll", "disk"];
    let cgroups = modes.map(|mode| top.child(mode));
    let agent = Agent::traced(&config(&top, "", &session("offcpu", "")));
    let start = |(mode, cgroup): (&&str, &Cgroup)| {
        cgroup.start(&[&blocked(), mode, disk.path().to_str().unwrap()])
    };
    let _processes = Vec::from_iter(modes.iter().zip(&cgroups).map(start));
    agent.after_run("offcpu");
    let before = agent.after_run("offcpu");
    pause(4000);
    let after = agent.after_run("offcpu");
    let growth = |family: &str, labels: &[(&str, &str)]| {
        after.sum(family, labels) - before.sum(family, labels)
    };
    let threads = |cgroup: &Cgroup, reason: &str| {
        growth(
            "offcpu_seconds_total",
            &[cgroup.label(), ("reason", reason)],
        ) / growth("session_active_seconds_total", &[])
    };
    let [lock, network, poll, disk] = &cgroups;
    for (cgroup, reason, expected) in [
        (lock, "lock", 1.0),
        (lock, "sleep", 3.0),
        (network, "network", 1.0),
        (poll, "poll", 1.0),
    ] {
        assert_near(reason, threads(cgroup, reason), expected, 0.1);
    }
    let blocked_on_disk = growth("offcpu_seconds_total", &[disk.label(), ("reason", "disk")]);
    assert!(blocked_on_disk > 0.9 * growth("offcpu_seconds_total", &[disk.label()]));

    let profile = |query: &str| {
        let route = format!(
            "/profiles/offcpu?format=folded&from=now-3s&cgroup={}&{query}",
            lock.path
        );
        stacks::Stacks::parse(&agent.text(&route))
    };
    assert!(profile("reason=lock").share(|stack| stack.has("take_turns")) > 0.99);
    assert_eq!(
        profile("by=reason")
            .with("only_sleep")
            .share(|stack| stack.frames[0] == "sleep"),
        1.0
    );
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_32_bit_programs_calls_have_their_own_names() {
    need!("root", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let program = build(
        "i386",
        "i386.c",
        r#"cc -m32 -O1 -static -nostdlib -fno-pie -o "$out" "$in""#,
    );
    let agent = Agent::traced(&config(&top, "", &session("syscall", "top: 100")));
    job.run(&[&program]);
    let calls =
        agent
            .after_run("syscall")
            .by("syscall", "syscall_latency_seconds_count", &[job.label()]);
    assert!(
        calls["nanosleep"] == 100.0 && !calls.contains_key("sync"),
        "{calls:?}"
    );
}
