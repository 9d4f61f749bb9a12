//! The overhead budget, on the real kernel. `cargo bench -- overhead` has what it saves.

use std::ops::RangeInclusive;

use rustix::process::Signal;

use crate::support::ping_pong::{PingPong, switches, writes};
use crate::support::*;
use crate::{config, session};

/// The same, with the default budget.
fn budgeted(top: &Cgroup, counters: &str, sessions: &str) -> String {
    config(top, counters, sessions).replace("overhead: 100%", "")
}

fn is_resting(metrics: &Metrics) -> bool {
    metrics.sum("resting_cpus", &[]) > 0.0
}

/// An agent whose budget is a third of what its session takes on this host.
fn resting_agent(top: &Cgroup, kind: &str, more: &str) -> Agent {
    let unbounded = config(top, "", &session(kind, more));
    let agent = Agent::traced(&unbounded);
    let budget = agent.after_run(kind).get("overhead_ratio", &[]) / 3.0;
    agent.reload(&format!("{unbounded}limits: {{overhead: {budget}}}"));
    agent.scrape_until("a rest", is_resting);
    agent
}

/// Forty threads on the ping-pong's CPU. Many of their sleeps outlast a slice.
fn start_sleepers(cgroup: &Cgroup) -> [Process; 40] {
    [(); 40].map(|()| cgroup.start(&["taskset", "-c", "1", &blocked(), "sleep"]))
}

/// `read` gives totals, each with its true value. They must grow alike, to within a tenth.
#[track_caller]
fn assert_estimates_near_the_truth<const N: usize>(read: impl Fn() -> [(f64, f64); N]) {
    let before = read();
    // The slices are placed at random, so an unlucky estimate gets more of them.
    eventually("estimates near the truth", || {
        pause(8000);
        let ratio = |(now, then): (&(f64, f64), (f64, f64))| (now.0 - then.0) / (now.1 - then.1);
        let ratios = Vec::from_iter(read().iter().zip(before).map(ratio));
        let are_near = ratios.iter().all(|ratio| (0.9..1.1).contains(ratio));
        are_near.then_some(()).ok_or(format!("{ratios:?}"))
    });
}

/// Whatever else runs on this machine can make that CPU rest for a moment, so there are several tries.
#[track_caller]
fn assert_exact_on_the_quiet_cpu(
    truth: RangeInclusive<f64>,
    total: impl Fn() -> f64,
    work: impl Fn() -> String,
) {
    eventually("an exact count on the quiet CPU", || {
        let before = total();
        work();
        let counted = total() - before;
        truth
            .contains(&counted)
            .then_some(())
            .ok_or(counted.to_string())
    });
}

#[test]
fn either_engine_rests_on_a_busy_cpu_and_its_counts_stay_near_the_truth() {
    need!("root", "taskset");
    for engine in ["shared", "kernel"] {
        let (_alone, top) = (alone(), Cgroup::new());
        let (hog, quiet) = (top.child("hog"), top.child("quiet"));
        let group = format!("{{name: sched, engine: {engine}, events: [cpu-clock, cs, faults]}}");
        let agent = Agent::start(&budgeted(&top, &group, ""));
        let ping_pong = PingPong::start(&top, 1);
        let _hog = hog.start(&[
            "taskset",
            "-c",
            "1",
            "nice",
            "-n",
            "5",
            &work(),
            "spin",
            "60",
        ]);
        agent.scrape_until("a rest", is_resting);
        let read = || {
            let metrics = agent.fresh();
            let count = |cgroup: &Cgroup, event| {
                metrics.sum("cgroup_events_total", &[cgroup.label(), ("event", event)])
            };
            let [ping, _] = &ping_pong.cgroups;
            [
                (count(ping, "cs"), switches(&ping_pong.processes[0])),
                (count(ping, "cpu-clock") / 1e9, ping.cpu_seconds()),
                (count(&hog, "cpu-clock") / 1e9, hog.cpu_seconds()),
            ]
        };
        assert_estimates_near_the_truth(read);

        let faults = || {
            // A CPU's last counts come with its timer's next sample.
            pause(500);
            let labels = [quiet.label(), ("event", "faults")];
            agent.fresh().sum("cgroup_events_total", &labels)
        };
        let faulting = ["taskset", "-c", "0", &work(), "faults", "50000"];
        assert_exact_on_the_quiet_cpu(50_000.0..=51_000.0, faults, || quiet.run(&faulting));
        let metrics = agent.fresh();
        let ratio = metrics.get("overhead_ratio", &[("source", "sched")]);
        assert!((0.0005..0.015).contains(&ratio), "{engine}: {ratio}");
        eventually("a rest that is no fault", || {
            let sources = agent.problems();
            let holds = agent.fresh().state("sched") == "ok" && sources.contains("rests on");
            holds.then_some(()).ok_or(sources)
        });

        agent.reload(&config(&top, &group, ""));
        agent.scrape_until("no rest", |metrics| !is_resting(metrics));
    }
}

#[test]
fn a_process_that_switches_much_rests_and_a_quiet_one_of_its_group_stays_exact() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let (ping_pong, idle) = (PingPong::start(&top, 1), top.child("idle"));
    let mut family = idle.start(&["taskset", "-c", "0", &work(), "family", "20000"]);
    let [ping, pong] = &ping_pong.processes;
    let pids = [ping, pong, &family].map(|process| process.pid());
    let events = "[task-clock, cs, faults, 'syscalls:sys_enter_write']";
    let group = format!("{{name: g, per: process, processes: {pids:?}, events: {events}}}");
    let agent = Agent::traced(&budgeted(&top, &group, ""));
    agent.scrape_until("a rest", is_resting);
    let count = |metrics: &Metrics, event| metrics.sum("process_events_total", &[("event", event)]);
    assert_estimates_near_the_truth(|| {
        let metrics = agent.fresh();
        let calls = count(&metrics, "syscalls:sys_enter_write");
        [
            (count(&metrics, "cs"), switches(ping) + switches(pong)),
            (calls, writes(ping) + writes(pong)),
        ]
    });

    let cpu_seconds = || {
        ping_pong
            .cgroups
            .iter()
            .map(Cgroup::cpu_seconds)
            .sum::<f64>()
    };
    let (before, seconds_before) = (agent.fresh(), cpu_seconds());
    let ratio = before.get("overhead_ratio", &[]);
    assert!((0.0005..0.015).contains(&ratio), "{ratio}");
    family.tell();
    let faults = |metrics: &Metrics| count(metrics, "faults") - count(&before, "faults");
    let metrics = agent.scrape_until("the faults", |metrics| faults(metrics) >= 40_000.0);
    assert!(faults(&metrics) < 40_500.0, "{}", faults(&metrics));
    pause(2000);
    let metrics = agent.fresh();
    let clock = (count(&metrics, "task-clock") - count(&before, "task-clock")) / 1e9;
    // A thread's clock leaves out the switch itself, resting or not.
    let share = clock / (cpu_seconds() - seconds_before);
    assert!((0.5..1.2).contains(&share), "{share}");
    metrics.assert_no_counter_fell_since(&before);

    agent.reload(&config(&top, &group, ""));
    agent.scrape_until("no rest", |metrics| !is_resting(metrics));
}

#[test]
fn a_resting_cpu_session_on_a_tracepoint_estimates_its_hits() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let ping_pong = PingPong::slow(&top, 1);
    for more in ["period: 1", "period: 1, stacks: true"] {
        let event = format!("event: 'syscalls:sys_enter_write', {more}");
        let agent = resting_agent(&top, "cpu", &event);
        let pong = [ping_pong.cgroups[1].label()];
        let mut runs = agent.after_run("cpu").runs("cpu");
        let (mut hits, mut trips) = (0.0, 0.0);
        eventually("an estimate near the truth", || {
            for _ in 0..16 {
                let before = ping_pong.trips();
                let metrics = agent.scrape_until("a run", |metrics| metrics.runs("cpu") > runs);
                let ended = metrics.runs("cpu") - std::mem::replace(&mut runs, metrics.runs("cpu"));
                hits += ended * metrics.sum("hot_function_samples", &pong);
                trips += ping_pong.trips() - before;
            }
            let is_near = (0.9..1.1).contains(&(hits / trips));
            is_near.then_some(()).ok_or(format!("{hits} for {trips}"))
        });
        assert!(agent.fresh().get("session_coverage_ratio", &[]) < 0.5);
    }
}

#[test]
fn a_resting_session_estimates_short_calls_and_loses_no_long_ones() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let (beside, quiet) = (top.child("beside"), top.child("quiet"));
    let (ping_pong, sleepers) = (PingPong::slow(&top, 1), start_sleepers(&beside));
    let agent = resting_agent(&top, "syscall", "");
    let calls = [ping_pong.cgroups[1].label(), ("syscall", "write")];
    let sleeps = [beside.label(), ("syscall", "clock_nanosleep")];
    assert_estimates_near_the_truth(|| {
        let metrics = agent.after_run("syscall");
        let asleep = sleepers.len() as f64 * metrics.get("session_active_seconds_total", &[]);
        [
            (
                metrics.sum("syscall_latency_seconds_count", &calls),
                ping_pong.trips(),
            ),
            (metrics.sum("syscall_latency_seconds_sum", &sleeps), asleep),
        ]
    });
    assert!(agent.fresh().get("session_coverage_ratio", &[]) < 0.5);

    let naps = || {
        let labels = [quiet.label(), ("syscall", "clock_nanosleep")];
        let metrics = agent.after_run("syscall");
        metrics.sum("syscall_latency_seconds_count", &labels)
    };
    let napping = ["taskset", "-c", "0", &work(), "naps", "300"];
    assert_exact_on_the_quiet_cpu(300.0..=300.0, naps, || quiet.run(&napping));
}

#[test]
fn a_resting_runqueue_session_counts_as_many_waits_as_the_kernel() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let ping_pong = PingPong::slow(&top, 1);
    let agent = resting_agent(&top, "runqueue", "");
    assert_estimates_near_the_truth(|| {
        let metrics = agent.after_run("runqueue");
        let waits = metrics.sum(
            "runqueue_latency_seconds_count",
            &[ping_pong.cgroups[1].label()],
        );
        [(waits, switches(&ping_pong.processes[1]))]
    });
}

#[test]
fn a_resting_offcpu_session_sees_sleepers_asleep_all_the_time() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let beside = top.child("beside");
    let (_ping_pong, sleepers) = (PingPong::slow(&top, 1), start_sleepers(&beside));
    let agent = resting_agent(&top, "offcpu", "");
    assert_estimates_near_the_truth(|| {
        let metrics = agent.after_run("offcpu");
        let asleep = metrics.sum(
            "offcpu_seconds_total",
            &[beside.label(), ("reason", "sleep")],
        );
        let seconds = metrics.get("session_active_seconds_total", &[]);
        [(asleep, sleepers.len() as f64 * seconds)]
    });
}

#[test]
fn a_call_that_outlasts_its_run_is_counted_with_the_time_that_was_seen() {
    need!("root", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let agent = Agent::traced(&config(
        &top,
        "",
        "{kind: syscall, duration: 1h, every: 1h}",
    ));
    let _sleeper = job.start(&["sleep", "60"]);
    pause(1200);
    agent.process.signal(Signal::USR1);
    let metrics = agent.scrape_until("the run", |metrics| metrics.runs("syscall") == 1.0);
    let seen = metrics.get(
        "syscall_unfinished_seconds_total",
        &[job.label(), ("syscall", "clock_nanosleep")],
    );
    assert!(
        (0.5..10.0).contains(&seen) && metrics.dropped("unfinished_pairs") >= 1.0,
        "{seen}"
    );
    until("nothing to be left open", || {
        agent.process.perf_descriptors() == 0
    });
}

#[test]
fn doctor_tells_each_sources_cost_and_that_it_rests() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let _ping_pong = PingPong::start(&top, 1);
    let report = run(&[Launch::TRACEFS, &[&binary(), "doctor"]].concat());
    for source in ["group sched", "session runqueue", "session syscall"] {
        let line = report.lines().find(|line| line.contains(source)).unwrap();
        assert!(
            line.contains("µs an event") && line.contains("rests on"),
            "{line}"
        );
    }
}
