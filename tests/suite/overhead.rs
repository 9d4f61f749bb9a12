//! The overhead budget, on the real kernel. `cargo bench -- overhead` has what it saves.

use rustix::process::Signal;

use crate::support::ping_pong::PingPong;
use crate::support::*;
use crate::{config, session};

/// The same, with the default budget.
fn budgeted(top: &Cgroup, counters: &str, sessions: &str) -> String {
    config(top, counters, sessions).replace("overhead: 100%", "")
}

fn switches(process: &Process) -> f64 {
    let status = process.proc("status");
    figure(&status, "voluntary_ctxt_switches:") + figure(&status, "nonvoluntary_ctxt_switches:")
}

fn is_resting(metrics: &Metrics) -> bool {
    metrics.sum("resting_cpus", &[]) > 0.0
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
        let before = read();
        quiet.run(&[
            "taskset",
            "-c",
            "0",
            "sh",
            "-c",
            &format!("exec {} faults 50000", work()),
        ]);
        for _ in 0..30 {
            agent.fresh();
        }
        for (index, (now, then)) in read().into_iter().zip(before).enumerate() {
            assert_near(
                &format!("{engine}, figure {index}"),
                now.0 - then.0,
                now.1 - then.1,
                0.1,
            );
        }
        let metrics = agent.fresh();
        assert_near(
            "the quiet CPU",
            metrics.get("cgroup_events_total", &[quiet.label(), ("event", "faults")]),
            50_000.0,
            0.02,
        );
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
fn a_resting_session_estimates_short_calls_and_loses_no_long_ones() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let (beside, quiet) = (top.child("beside"), top.child("quiet"));
    let budget = "limits: {overhead: 3%}";
    let agent = Agent::traced(&(config(&top, "", &session("syscall", "")) + budget));
    let ping_pong = PingPong::start(&top, 1);
    // Each of these calls is several times as long as a slice.
    let sleep = ["taskset", "-c", "1", &blocked(), "sleep"];
    let _sleepers = [(); 40].map(|()| beside.start(&sleep));
    agent.scrape_until("a rest", is_resting);
    let read = || {
        let metrics = agent.after_run("syscall");
        let calls = |cgroup: &Cgroup, call, part| {
            metrics.sum(
                &format!("syscall_latency_seconds_{part}"),
                &[cgroup.label(), ("syscall", call)],
            )
        };
        [
            calls(&ping_pong.cgroups[1], "write", "count"),
            ping_pong.trips(),
            calls(&beside, "clock_nanosleep", "sum"),
            metrics.get("session_active_seconds_total", &[]),
            calls(&quiet, "clock_nanosleep", "count"),
        ]
    };
    // The estimate is low while another test's busy program shares the CPU, so there are several tries.
    eventually("estimates near the truth, and an exact quiet CPU", || {
        let before = read();
        quiet.run(&["taskset", "-c", "0", &work(), "naps", "300"]);
        pause(15_000);
        let after = read();
        let [estimate, trips, asleep, seconds, naps] =
            std::array::from_fn(|index| after[index] - before[index]);
        let sleepers = asleep / seconds;
        let is_near = (estimate / trips - 1.0).abs() < 0.15 && (sleepers - 40.0).abs() < 8.0;
        let is_exact = naps == 300.0 || agent.fresh().get("resting_cpus", &[]) > 1.0;
        (is_near && is_exact).then_some(()).ok_or(format!(
            "{estimate} writes of {trips}, {sleepers} threads asleep of 40, and {naps} naps of 300"
        ))
    });
    let metrics = agent.fresh();
    assert!(metrics.get("session_coverage_ratio", &[]) < 0.5);
}

#[test]
fn resting_runqueue_and_offcpu_sessions_agree_with_the_kernel() {
    need!("root", "taskset", "unshare");
    let (_alone, top) = (alone(), Cgroup::new());
    let beside = top.child("beside");
    let sessions = [session("runqueue", ""), session("offcpu", "")].join(", ");
    let agent = Agent::traced(&(config(&top, "", &sessions) + "limits: {overhead: 6%}"));
    let ping_pong = PingPong::start(&top, 1);
    let sleep = ["taskset", "-c", "1", &blocked(), "sleep"];
    let _sleepers = [(); 40].map(|()| beside.start(&sleep));
    agent.scrape_until("both to rest", |metrics| {
        metrics.sum("resting_cpus", &[]) >= 2.0
    });
    let read = || {
        let metrics = agent.after_run("offcpu");
        [
            metrics.sum(
                "runqueue_latency_seconds_count",
                &[ping_pong.cgroups[1].label()],
            ),
            switches(&ping_pong.processes[1]),
            metrics.sum(
                "offcpu_seconds_total",
                &[beside.label(), ("reason", "sleep")],
            ),
            metrics.get("session_active_seconds_total", &[("session", "offcpu")]),
        ]
    };
    // As above, the waits are too few while another test's busy program shares the CPU.
    eventually("estimates near the truth", || {
        let before = read();
        pause(15_000);
        let after = read();
        let [waits, turns, asleep, seconds] =
            std::array::from_fn(|index| after[index] - before[index]);
        let sleepers = asleep / seconds;
        let is_near = (waits / turns - 1.0).abs() < 0.15 && (sleepers - 40.0).abs() < 8.0;
        is_near.then_some(()).ok_or(format!(
            "{waits} waits of {turns}, and {sleepers} threads asleep of 40"
        ))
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
