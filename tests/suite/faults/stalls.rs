//! Threads that are stuck, and a reload that fails.

use std::sync::Arc;

use pmuscope::agent::Command;
use rustix::process::Signal;

use crate::support::fake::{FakeAgent, Machine, Tree};
use crate::support::*;
use crate::{config, session};

fn counting(group: &str) -> String {
    format!("counters: [{{name: {group}, per: cpu, events: cs}}]\nsessions: []")
}

/// Starts a reload that adds a group, and so has to open events.
fn reload_with_new_group(tree: &Tree, agent: &FakeAgent) {
    tree.file("config.yaml", &counting("new"));
    agent.commands.send(Command::Reload).unwrap();
}

fn start(tree: &Tree) -> (FakeAgent, Arc<Machine>) {
    let machine = Machine::new(6, |_| 100.0);
    (tree.agent(&machine, &counting("old")), machine)
}

#[test]
fn no_route_waits_for_a_reload() {
    let tree = Tree::arm(1, capture::MIDR);
    let (agent, machine) = start(&tree);
    // The fake kernel opens no event while this is held.
    let stuck = machine.opened.lock();
    reload_with_new_group(&tree, &agent);
    for _ in 0..5 {
        let metrics = agent.fresh();
        assert_eq!(metrics.state("old"), "ok");
        assert_eq!(metrics.state("new"), "");
        assert!(agent.text("/status.json").contains("\"old\""));
        assert_eq!(agent.text("/readyz"), "ok\n");
    }
    drop(stuck);
    agent.scrape_until("the reload", |metrics| metrics.state("new") == "ok");
}

#[test]
fn a_stuck_counting_thread_fails_the_health_check_and_scrapes_go_on() {
    let tree = Tree::arm(1, capture::MIDR);
    let (agent, machine) = start(&tree);
    let stuck = machine.opened.lock();
    reload_with_new_group(&tree, &agent);
    pause(20_000);
    until("ill health", || {
        assert_eq!(agent.scrape().state("old"), "ok");
        agent.get("/healthz", &[]).status == 503
    });
    let cause = text(&agent.get("/healthz", &[]).body);
    assert!(
        cause.contains("counting thread has made no progress"),
        "{cause}"
    );
    drop(stuck);
    agent.wait_for("/healthz");
    agent.scrape_until("the reload", |metrics| metrics.state("new") == "ok");
}

#[test]
fn an_agent_that_was_stopped_for_longer_than_a_stall_is_healthy_at_once() {
    let agent = Agent::start(crate::NOTHING);
    agent.process.signal(Signal::STOP);
    pause(33_000);
    agent.process.signal(Signal::CONT);
    for _ in 0..30 {
        assert_eq!(agent.text("/healthz"), "ok\n");
        pause(50);
    }
}

#[test]
fn a_reload_that_runs_out_of_descriptors_applies_nothing() {
    need!("root", "prlimit");
    let top = Cgroup::new();
    let agent = Agent::start(&config(&top, "{name: old, events: cs}", ""));
    let before = agent.scrape();
    let events = agent.process.perf_descriptors();
    let set_limit = |soft: usize| {
        let pid = agent.process.pid().to_string();
        run(&["prlimit", "--pid", &pid, &format!("--nofile={soft}:")]);
    };
    // Enough to read the config, but not for its sessions.
    set_limit(agent.process.descriptors() + 8);
    let sessions: Vec<_> = (0..40)
        .map(|index| session("cpu", &format!("name: s{index}")))
        .collect();
    let new = config(&top, "{name: new, events: cs}", &sessions.join(", "));
    agent.reload(&(new + "node: renamed"));
    set_limit(before.get("process_max_fds", &[]) as usize);

    assert!(agent.log().contains("Too many open files"));
    let after = agent.fresh();
    assert_eq!(after.get("config_last_reload_successful", &[]), 0.0);
    let sources = after.by("source", "source_state", &[]);
    assert_eq!(sources.keys().collect::<Vec<_>>(), ["old"]);
    assert!(!after.has("build_info", &[("node", "renamed")]));
    assert_eq!(agent.process.perf_descriptors(), events);
}

#[test]
fn a_stuck_session_fails_the_health_check_and_scrapes_go_on() {
    let tree = Tree::arm(1, capture::MIDR);
    let machine = Machine::new(6, |_| 100.0);
    let sampling =
        "counters: []\nsessions: [{kind: cpu, event: cpu-clock, duration: 50ms, every: 200ms}]";
    let agent = tree.agent(&machine, sampling);
    let stuck = machine.opened.lock();
    pause(20_000);
    until("ill health", || {
        assert!(agent.scrape().has("sessions_total", &[("session", "cpu")]));
        agent.get("/healthz", &[]).status == 503
    });
    let cause = text(&agent.get("/healthz", &[]).body);
    assert!(
        cause.contains("session \"cpu\" has made no progress"),
        "{cause}"
    );
    drop(stuck);
    agent.wait_for("/healthz");
}
