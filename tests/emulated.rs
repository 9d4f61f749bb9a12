//! Tests that need a PMU, or that change the whole machine. `tests/lab/test-arm64` runs them in a guest.

mod support;

use rustix::process::Signal;
use support::*;

const ENGINES: [&str; 2] = ["shared", "kernel"];

/// Refuses any other machine, since these tests take CPUs offline and set the clock.
fn guest() -> Cgroup {
    assert!(
        std::fs::read_to_string("/proc/cmdline")
            .unwrap()
            .contains("cryptomgr.notests"),
        "run this with tests/lab/test-arm64"
    );
    Cgroup::new()
}

fn start(top: &Cgroup, engine: &str, counters: &str, sessions: &str) -> Agent {
    Agent::start(&format!(
        "cgroups: {{include: '{}/*', engine: {engine}}}\ncounters: [{counters}]\nsessions: [{sessions}]",
        top.path
    ))
}

/// Runs 600 M and, in bursts, 60 M instructions on one CPU, while scraping.
fn assert_instructions(engine: &str, groups: &[&str], events: &str, within: f64) -> Metrics {
    let (top, mut second) = (guest(), rustix::thread::CpuSet::new());
    // QEMU has one instruction counter for all its CPUs, so the other must stay idle.
    second.set(1);
    rustix::thread::sched_setaffinity(None, &second).unwrap();
    let jobs = [("steady", 600.0), ("bursts", 60.0)]
        .map(|(mode, millions)| (top.child(mode), mode, millions));
    let counters: Vec<_> = groups
        .iter()
        .map(|name| format!("{{name: {name}, events: [instructions:u, {events}]}}"))
        .collect();
    let agent = start(&top, engine, &counters.join(", "), "");
    let mut running = jobs
        .each_ref()
        .map(|(cgroup, mode, millions)| cgroup.start(&[&work(), mode, &millions.to_string()]));
    while running
        .iter_mut()
        .any(|process| process.0.try_wait().unwrap().is_none())
    {
        pause(700);
        agent.scrape();
    }
    let metrics = agent.fresh();
    for (group, (cgroup, mode, millions)) in groups
        .iter()
        .flat_map(|group| jobs.iter().map(move |job| (group, job)))
    {
        let counted = metrics.get(
            "cgroup_events_total",
            &[
                ("group", group),
                ("event", "instructions:u"),
                cgroup.label(),
            ],
        ) / 1e6;
        println!(
            "{engine} engine, group {group} of {}, {mode}: {counted:.1} M",
            groups.len()
        );
        assert_near(mode, counted, *millions, within);
        assert!(metrics.has("group_info", &[("group", group), ("engine", engine)]));
    }
    metrics
}

#[test]
fn instructions_read_within_1_percent_with_one_group() {
    ENGINES
        .iter()
        .for_each(|engine| _ = assert_instructions(engine, &["only"], "cycles", 0.01));
}

#[test]
fn instructions_read_within_10_percent_with_three_groups_that_take_turns() {
    // One of the groups fits at a time, and then two.
    for (engine, events) in ENGINES
        .iter()
        .flat_map(|engine| ["r23, r24, r08", "r23, r24"].map(|events| (engine, events)))
    {
        let metrics = assert_instructions(engine, &["a", "b", "c"], events, 0.1);
        assert!(
            metrics
                .all("coverage_ratio", &[("scope", "cpu")])
                .iter()
                .all(|sample| sample.value < 0.9)
        );
    }
}

#[test]
fn groups_and_sessions_on_one_software_event_do_not_disturb_each_other() {
    let (top, names) = (guest(), ["a", "b"]);
    let counters = names
        .map(|name| format!("{{name: {name}, events: faults}}"))
        .join(", ")
        + ", {preset: ipc}";
    let sessions = names.map(|name| {
        format!(
            "{{name: {name}s, event: faults, period: 10, duration: 1s, every: 1s, symbols: none, cpu_budget: 100%}}"
        )
    });
    let job = top.child("job");
    // Nothing rests, so that every tenth fault is a sample however slow the guest is.
    let agent = Agent::start(&format!(
        "limits: {{overhead: 100%}}\ncgroups: {{include: '{}/*', engine: shared}}\ncounters: [{counters}]\nsessions: [{}]",
        top.path,
        sessions.join(", ")
    ));
    job.run(&[&work(), "faults", "20000"]);
    let metrics = agent.after_run("bs");
    for name in names {
        assert_near(
            name,
            metrics.get("cgroup_events_total", &[("group", name), job.label()]),
            20_000.0,
            0.01,
        );
        assert!(metrics.get("session_samples_total", &[("session", &format!("{name}s"))]) > 1990.0);
    }
}

#[test]
fn a_cpu_that_goes_offline_and_returns_counts_and_samples_again() {
    for engine in ENGINES {
        let top = guest();
        let (job, agent) = (
            top.child("job"),
            start(
                &top,
                engine,
                "{preset: ipc}",
                "{kind: cpu, duration: 1s, every: 1s, symbols: none}",
            ),
        );
        for (round, offline) in [(1.0, 0), (2.0, 2500), (3.0, 0)] {
            job.run(&["taskset", "2", &work(), "steady", "100"]);
            let metrics = agent.after_run("cpu");
            assert_near(
                engine,
                metrics.get(
                    "cgroup_events_total",
                    &[("event", "instructions"), job.label()],
                ),
                round * 1e8,
                0.1,
            );
            assert!(
                metrics.get(
                    "cpu_events_total",
                    &[("event", "instructions"), ("cpu", "1")]
                ) > round * 1e8
            );
            assert_near("ipc", metrics.get("derived", &[job.label()]), 0.25, 0.01);
            write("/sys/devices/system/cpu/cpu1/online", "0");
            pause(offline);
            agent.scrape();
            write("/sys/devices/system/cpu/cpu1/online", "1");
            agent.after_run("cpu");
        }
        let _spinner = job.start(&["taskset", "2", &work(), "spin", "600"]);
        agent.scrape_until("samples", |metrics| {
            metrics.sum("hot_function_samples", &[job.label()]) > 10.0
        });
    }
}

#[test]
fn the_defaults_count_and_sample_cycles_and_an_oversized_group_is_split() {
    let _top = guest();
    let report = pmuscope(&["doctor"]).1;
    assert!(
        [
            "ok           group ipc",
            "cycles by pmu",
            "ok           session runqueue",
            "unsupported  session memory"
        ]
        .iter()
        .all(|part| report.contains(part)),
        "{report}"
    );
    let events: Vec<_> = (0..9)
        .map(|index| format!("'cpu/event=8,name=e{index}/'"))
        .collect();
    let agent = Agent::start(&format!(
        "counters: [{{name: wide, per: cpu, events: [{}, r03]}}]\nsessions: []",
        events.join(", ")
    ));
    let counts = agent.fresh().by("event", "cpu_events_total", &[]);
    assert!(
        counts.len() == 9 && counts.values().all(|count| *count > 0.0),
        "{counts:?}"
    );
    assert!(
        agent.problems().contains("split into 2")
            && agent.problems().contains("does not implement it")
    );
}

#[test]
fn arm64_has_its_own_system_call_names_stacks_and_module_symbols() {
    let top = guest();
    let sessions = [
        "cpu, stacks: true, cpu_budget: 100%",
        "syscall",
        "offcpu, cpu_budget: 100%",
    ]
    .map(|kind| format!("{{duration: 1h, every: 1h, kind: {kind}}}"));
    let sessions =
        sessions.join(", ") + ", {name: early, duration: 2s, every: 2s, cpu_budget: 100%}";
    let job = top.child("job");
    // Nothing rests, so that the count of calls is exact however slow the guest is.
    let agent = Agent::start(&format!(
        "limits: {{overhead: 100%}}\ncgroups: {{include: '{}/*'}}\ncounters: []\nsessions: [{sessions}]",
        top.path
    ));
    // Here the kernel's symbols take longer to read than one run waits for them.
    agent.scrape_until("the kernel's names", |metrics| {
        let kernel = metrics.by(
            "function",
            "hot_function_samples",
            &[("module", "[kernel]")],
        );
        kernel.keys().any(|name| name != "[unknown]")
    });
    job.run(&["sh", "-c", &format!("{0} naps 50; {0} spin 1", work())]);
    agent.process.signal(Signal::USR1);
    let metrics = agent.scrape_until("the runs", |metrics| {
        ["cpu", "syscall", "offcpu"].map(|session| metrics.runs(session)) == [1.0; 3]
    });
    assert_eq!(
        metrics.get(
            "syscall_latency_seconds_count",
            &[job.label(), ("syscall", "clock_nanosleep")]
        ),
        50.0
    );
    assert!(
        metrics.get(
            "hot_function_share_ratio",
            &[("session", "cpu"), job.label(), ("function", "alpha")]
        ) > 0.5
    );
    let blocked = agent.text("/profiles/offcpu?format=folded");
    let dropped = metrics.by("reason", "dropped_total", &[("source", "offcpu")]);
    assert!(blocked.contains("do_nanosleep"), "{dropped:?} {blocked}");
    let line = shell("grep ' [tT] v9fs_mount' /proc/kallsyms | head -n 1");
    assert!(
        pmuscope(&["symbolize", "--kernel", &line[..16]])
            .1
            .contains("module        [9p]"),
        "{line}"
    );
}

#[test]
fn arm64_code_without_frame_pointers_shows_its_true_paths() {
    let top = guest();
    let job = top.child("job");
    let session = "{frequency: 99, stacks: true, processes: [paths], duration: 2s, every: 2s, window: 2m, cpu_budget: 100%}";
    let agent = start(&top, "auto", "", session);
    let start = top.child("start");
    let process = start.start(&["/tmp/paths", "all", "600"]);
    // Here its first samples do not get their table in time.
    agent.after_run("cpu");
    job.adopt(&process);
    let path = format!("/profiles/cpu?format=folded&cgroup={}", job.path);
    let sampled = eventually("enough samples", || {
        agent.after_run("cpu");
        let folded = agent.text(&path);
        Some(stacks::Stacks::parse(&folded))
            .filter(stacks::Stacks::has_all_paths)
            .ok_or(folded)
    });
    sampled.assert_all_paths();
}

#[test]
fn reused_pids_never_mix_two_programs() {
    let top = guest();
    let (names, limit) = (["left", "right"], "/proc/sys/kernel/pid_max");
    let (jobs, before) = (
        names.map(|name| top.child(name)),
        std::fs::read(limit).unwrap(),
    );
    let agent = start(
        &top,
        "auto",
        "",
        "{kind: cpu, frequency: 499, duration: 1h, every: 1h, top: 100}",
    );
    // Pids wrap around to 300.
    write("/proc/sys/kernel/ns_last_pid", "390");
    write(limit, "400");
    let storm = |name| {
        format!(
            "cp {} /tmp/{name}; for i in $(seq 150); do /tmp/{name} steady 2; done",
            work()
        )
    };
    [0, 1]
        .map(|index| jobs[index].start(&["sh", "-ec", &storm(names[index])]))
        .into_iter()
        .for_each(|process| _ = process.finish());
    write(limit, before);
    agent.process.signal(Signal::USR1);
    let metrics = agent.scrape_until("the run", |metrics| metrics.runs("cpu") == 1.0);
    for (own, other) in [(0, 1), (1, 0)] {
        let samples = metrics.by("module", "hot_function_samples", &[jobs[own].label()]);
        assert!(
            samples[names[own]] > 100.0 && !samples.contains_key(names[other]),
            "{samples:?}"
        );
    }
}

#[test]
fn a_wall_clock_that_jumps_stops_nothing() {
    let (top, collector) = (guest(), Collector::start(&[]));
    let job = top.child("job");
    let config = "counters: [{preset: ipc}]\nsessions: [{kind: cpu, duration: 500ms, every: 1s}]";
    let agent = Agent::start(&format!(
        "cgroups: {{include: '{}'}}\n{config}\notlp: {{endpoint: '{}', interval: 1s}}",
        job.path, collector.url
    ));
    for jump in [-86_400, 10 * 86_400, -9 * 86_400] {
        shell(&format!("date -s @$(($(date +%s) + {jump}))"));
        let (_spinner, pushes) = (
            job.start(&[&work(), "spin", "600"]),
            collector.wait_for(0).len(),
        );
        assert!(
            agent.after_run("cpu").has(
                "hot_function_samples",
                &[job.label(), ("function", "alpha")]
            ),
            "after a jump of {jump} s"
        );
        let last = collector.wait_for(pushes + 1).pop().unwrap();
        assert!(
            last.points()
                .iter()
                .all(|(_, point)| point.start_time_unix_nano <= point.time_unix_nano)
        );
    }
}
