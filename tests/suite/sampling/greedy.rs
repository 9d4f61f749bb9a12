//! Workloads that would make the agent hold much memory. It sheds what is theirs, and still names their neighbour.

use std::io::{BufRead, BufReader};

use crate::config;
use crate::support::*;

const MOST_MEBIBYTES: f64 = 128.0;

/// Runs a mode of `greedy.c` beside a modest neighbour, in whose stacks `expected` must then be.
fn run_beside_neighbour(
    mode: &str,
    sampling: &str,
    neighbour_mode: &str,
    expected: &str,
) -> Metrics {
    let greedy = greedy();
    let _alone = alone();
    let top = Cgroup::new();
    let hostile = top.child("hostile");
    let neighbour = top.child("neighbour");
    let sampling =
        format!("{{name: s, stacks: true, cpu_budget: 100%, duration: 3s, every: 3s, {sampling}}}");
    let agent = Agent::traced(&config(&top, "", &sampling));
    let _neighbour = neighbour.start(&[&work(), neighbour_mode, "1e6"]);
    agent.scrape_until("the first run", |metrics| metrics.runs("s") > 0.0);
    let mut workload = hostile.start(&[&greedy, mode]);
    let mut line = String::new();
    let mut output = BufReader::new(workload.0.stdout.take().unwrap());
    output.read_line(&mut line).unwrap();
    assert_eq!(line, "done\n");
    let profile = format!("/profiles/s?format=folded&cgroup={}", neighbour.path);
    let mut metrics = agent.fresh();
    for _ in 0..2 {
        let runs = metrics.runs("s");
        metrics = agent.scrape_until("another run", |metrics| metrics.runs("s") > runs);
        let folded = agent.text(&profile);
        assert!(folded.contains(expected), "{folded}");
    }
    let peak = agent.process.mebibytes("VmHWM");
    eprintln!(
        "{mode}: {peak:.0} MiB, dropped {:?}",
        metrics.by("reason", "dropped_total", &[])
    );
    assert!(peak < MOST_MEBIBYTES, "{peak} MiB");
    assert!(metrics.has("hot_function_samples", &[hostile.label()]));
    metrics
}

fn run_beside_spinner(mode: &str, frequency: u32) -> Metrics {
    let sampling = format!("kind: cpu, event: cpu-clock, frequency: {frequency}");
    run_beside_neighbour(mode, &sampling, "spin", "main;outer;alpha ")
}

#[test]
fn children_of_a_process_with_many_mappings_share_them() {
    need!("root", "unshare");
    run_beside_spinner("many-mappings", 99);
}

#[test]
fn processes_that_map_and_unmap_are_shed_and_counted() {
    need!("root", "unshare");
    let metrics = run_beside_spinner("map-and-unmap", 99);
    // A lost record also has the address spaces read anew.
    assert!(metrics.dropped("process_limit") + metrics.dropped("lost_records") > 0.0);
}

#[test]
fn endless_return_addresses_cost_only_their_own_stacks() {
    need!("root", "unshare");
    let metrics = run_beside_spinner("return-addresses", 999);
    assert!(metrics.dropped("stack_limit") > 0.0);
}

#[test]
fn thousands_of_sleeping_threads_cost_only_their_own_stacks() {
    need!("root", "unshare");
    let metrics = run_beside_neighbour("sleepers", "kind: offcpu", "naps", "main;napper;");
    assert!(metrics.dropped("stack_limit") > 0.0);
}
