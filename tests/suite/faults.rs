//! After each of these the agent serves, no counter has fallen, and what was lost is counted.

mod interruptions;
mod stalls;

use rustix::process::Signal;

use crate::support::*;
use crate::{config, session};

const GROUPS: &str =
    "{name: shared, events: [cpu-clock, faults]}, {name: kernel, engine: kernel, events: [faults]}";

/// An option of setpriv. The kernel's allowance for rings is each real user's, and other tests' agents may have all of
/// root's.
const OWN_LOCKED_MEMORY: &str = "--ruid=64123";

/// Checks that new work is still counted by both engines, and named.
#[track_caller]
fn assert_whole(agent: &Agent, top: &Cgroup) -> Metrics {
    let after = top.child("after");
    let _spinner = after.start(&[
        "sh",
        "-c",
        &format!("while :; do {} spin 0.2; done", work()),
    ]);
    assert_eq!(agent.get("/healthz", &[]).status, 200);
    agent.scrape_until("new work to show", |metrics| {
        ["shared", "kernel"].iter().all(|group| {
            metrics.sum("cgroup_events_total", &[("group", group), after.label()]) > 0.0
        }) && metrics.has(
            "hot_function_samples",
            &[after.label(), ("function", "alpha")],
        )
    })
}

#[test]
fn fifty_cgroups_a_second_are_made_and_removed() {
    need!("root");
    let top = Cgroup::new();
    let agent =
        Agent::start(&(config(&top, GROUPS, &session("cpu", "")) + "limits: {cgroups: 50}"));
    let before = agent.process.perf_descriptors();
    for index in 0..250 {
        top.child(&format!("c{index}")).run(&["true"]);
        pause(10);
        (index % 50 == 0).then(|| agent.scrape());
    }
    let metrics = assert_whole(&agent, &top);
    assert!(
        metrics.dropped("lingering_limit") > 100.0
            && metrics
                .by("cgroup", "cgroup_events_total", &[("group", "shared")])
                .len()
                <= 50
    );
    until("the descriptors to close", || {
        agent.process.perf_descriptors() == before
    });
}

#[test]
fn a_fork_storm_is_followed() {
    need!("root");
    let top = Cgroup::new();
    let (storm, agent) = (
        top.child("storm"),
        Agent::start(&config(&top, GROUPS, &session("cpu", "frequency: 999"))),
    );
    let storms =
        [(); 4].map(|()| storm.start(&["sh", "-c", "for i in $(seq 1000); do /bin/true; done"]));
    storms
        .into_iter()
        .for_each(|process| _ = (agent.scrape(), process.finish()));
    assert_eq!(
        assert_whole(&agent, &top).sum("sessions_total", &[("result", "failed")]),
        0.0
    );
    assert!(agent.process.descriptors() < 200 + agent.process.perf_descriptors());
}

#[test]
fn descriptors_run_out_and_come_back() {
    need!("root", "prlimit");
    let top = Cgroup::new();
    let agent = Agent::start(&config(
        &top,
        GROUPS,
        "{kind: cpu, duration: 200ms, every: 400ms}",
    ));
    let limit = |soft| {
        run(&[
            "prlimit",
            "--pid",
            &agent.process.pid().to_string(),
            &format!("--nofile={soft}:"),
        ])
    };
    let before = agent.fresh();
    limit(3.0);
    let _unseen = top.child("unseen");
    until("a complaint", || agent.log().contains("session \"cpu\""));
    limit(before.get("process_max_fds", &[]));
    let metrics = assert_whole(&agent, &top);
    assert!(
        metrics.sum("sessions_total", &[("result", "failed")]) > 0.0
            && metrics.dropped("failed_runs") > 0.0
    );
}

#[test]
fn rings_shrink_to_the_locked_memory_that_is_left() {
    need!("root", "prlimit", "setpriv");
    let (_alone, top) = (alone(), Cgroup::new());
    let sessions = [
        session("cpu", ""),
        session(
            "cpu",
            "name: large, frequency: 9999, stacks: true, unwind: frame-pointers",
        ),
    ];
    let prefix = &[
        "prlimit",
        "--memlock=262144:262144",
        "setpriv",
        OWN_LOCKED_MEMORY,
        "--bounding-set=-ipc_lock",
    ];
    let agent = Launch {
        config: &config(&top, GROUPS, &sessions.join(", ")),
        prefix,
        ..Launch::default()
    }
    .start();
    let rings = || {
        agent
            .process
            .proc("maps")
            .lines()
            .filter(|line| line.contains("[perf_event]"))
            .map(|line| {
                line.split([' ', '-'])
                    .take(2)
                    .map(|hex| u64::from_str_radix(hex, 16).unwrap())
                    .reduce(|start, end| end - start)
                    .unwrap()
            })
            .max()
    };
    let metrics = agent.after_run("large");
    assert!(
        rings().is_some_and(|largest| largest < 256 << 10),
        "{:?}",
        rings()
    );
    let states = ["shared", "cpu"].map(|source| metrics.state(source));
    assert_eq!(states, ["ok"; 2], "{}", agent.problems());
    // So small a ring may lose some of its samples on a busy machine.
    assert_ne!(metrics.state("large"), "failed");
}

#[test]
fn running_out_of_locked_memory_names_the_remedy() {
    need!("root", "prlimit", "setpriv");
    let (_alone, top) = (alone(), Cgroup::new());
    let sessions: Vec<_> = (0..12)
        .map(|index| session("cpu", &format!("name: s{index}")))
        .collect();
    let prefix = &[
        "prlimit",
        "--memlock=0:0",
        "setpriv",
        OWN_LOCKED_MEMORY,
        "--bounding-set=-ipc_lock",
    ];
    let agent = Launch {
        config: &config(&top, "", &sessions.join(", ")),
        prefix,
        ..Launch::default()
    }
    .start();
    until("a refusal", || agent.problems().contains("CAP_IPC_LOCK"));
    agent.scrape_until("a run", |metrics| {
        metrics.sum("sessions_total", &[("result", "ok")]) > 0.0
    });
}

#[test]
fn the_agent_is_stopped_for_ten_seconds_and_its_rings_overflow() {
    need!("root");
    let top = Cgroup::new();
    let (job, agent) = (
        top.child("job"),
        Agent::start(&config(&top, GROUPS, &session("cpu", "frequency: 4999"))),
    );
    let spinner = job.start(&[&work(), "spin", "60"]);
    agent.fresh();
    agent.process.signal(Signal::STOP);
    pause(10_000);
    agent.process.signal(Signal::CONT);
    agent.scrape_until("the loss", |metrics| {
        metrics.dropped("lost_records") > 1000.0
    });
    drop(spinner);
    let counted = assert_whole(&agent, &top).get(
        "cgroup_events_total",
        &[job.label(), ("event", "cpu-clock")],
    ) / 1e9;
    assert!(
        counted < 1.03 * job.most_clock_seconds(),
        "{counted} of {}",
        job.cpu_seconds()
    );
}

#[test]
fn reloads_arrive_in_the_middle_of_runs() {
    need!("root");
    let top = Cgroup::new();
    let version = |round: usize| {
        config(
            &top,
            GROUPS,
            &session(
                "cpu",
                &format!(
                    "top: {}, stacks: {}",
                    5 + round % 3,
                    round.is_multiple_of(2)
                ),
            ),
        )
    };
    let (job, agent) = (top.child("job"), Agent::start(&version(0)));
    let _spinner = job.start(&[&work(), "spin", "60"]);
    let before = agent.process.perf_descriptors();
    (1..25).for_each(|round| _ = (agent.reload(&version(round)), agent.scrape()));
    assert_eq!(
        assert_whole(&agent, &top).sum("sessions_total", &[("result", "failed")]),
        0.0
    );
    until("no descriptor to have leaked", || {
        agent.process.perf_descriptors() == before
    });
}
