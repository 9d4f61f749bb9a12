//! `per: [process]`: a process is counted once, or counted as missed.

use crate::support::*;

const PAGES: f64 = 10_000.0;

/// A name that no other test's process has.
fn unique(stem: &str) -> String {
    format!("{stem}{}", std::process::id())
}

fn agent_for(processes: &str) -> Agent {
    Agent::start(&format!(
        "counters: [{{name: chosen, events: page-faults, processes: '{processes}'}}]\nsessions: []"
    ))
}

fn faults(metrics: &Metrics) -> f64 {
    metrics.sum("process_events_total", &[])
}

#[test]
fn a_short_process_is_counted_or_counted_as_missed() {
    need!("root", "sleep");
    const RUNS: usize = 20;
    let folder = folder();
    let prefix = unique("s");
    let agent = agent_for(&format!("{prefix}-*"));
    let idle_descriptors = agent.process.perf_descriptors();
    // Each run has a name of its own, so that a counted one shows as a label.
    for run_number in 0..RUNS {
        let program = folder.path().join(format!("{prefix}-{run_number}"));
        std::os::unix::fs::symlink(work(), &program).unwrap();
        run(&[program.to_str().unwrap(), "clock", "0.05"]);
    }
    // Its name is not chosen.
    run(&["sleep", "0.05"]);
    let noticed = |metrics: &Metrics| {
        metrics.all("process_events_total", &[]).len() + metrics.dropped("short_process") as usize
    };
    agent.scrape_until("the runs", |metrics| noticed(metrics) >= RUNS);
    until("the events of those counted to close", || {
        agent.process.perf_descriptors() == idle_descriptors
    });
    assert_eq!(noticed(&agent.fresh()), RUNS);
}

#[test]
fn a_process_that_renames_itself_counts_once_under_its_first_name() {
    need!("root", "cc");
    let program = build("renamer", "renamer.c", r#"cc -O1 -o "$out" "$in""#);
    let prefix = unique("r");
    let first = format!("{prefix}-a");
    let second = format!("{prefix}-b");
    let pages = PAGES.to_string();
    let mut process = Process::start(&[&program, &pages, &first, &second, "unchosen"]);
    until("its first name", || process.proc("comm").trim() == first);
    let agent = agent_for(&format!("{prefix}-*"));
    for round in [1.0, 2.0, 3.0] {
        process.tell();
        agent.scrape_until("its faults", |metrics| faults(metrics) >= round * PAGES);
        // Longer than the agent takes to see the new name.
        pause(2000);
    }
    let by_name = agent.fresh().by("process", "process_events_total", &[]);
    assert_eq!(Vec::from_iter(by_name.keys()), [&first]);
    assert_near("faults", by_name[&first], 3.0 * PAGES, 0.01);
}

#[test]
fn a_child_with_a_chosen_name_of_its_own_leaves_its_parents_label() {
    need!("root", "cc");
    let program = build("renamer", "renamer.c", r#"cc -O1 -o "$out" "$in""#);
    let prefix = unique("c");
    let parent = format!("{prefix}-a");
    let child = format!("{prefix}-b");
    let script = format!("printf {parent} >/proc/$$/comm; read -r _; {program} {PAGES} {child}; :");
    let mut shell = Process::start(&["sh", "-c", &script]);
    until("its name", || shell.proc("comm").trim() == parent);
    let agent = agent_for(&format!("{prefix}-*"));
    let with_parent_alone = agent.process.perf_descriptors();
    shell.tell();
    until("the child's events", || {
        agent.process.perf_descriptors() > with_parent_alone
    });
    agent.fresh();
    shell.tell();
    agent.scrape_until("its faults", |metrics| faults(metrics) >= PAGES);
    let by_name = agent.fresh().by("process", "process_events_total", &[]);
    assert_near("the child", by_name[&child], PAGES, 0.01);
    assert!(by_name[&parent] < PAGES / 10.0, "{by_name:?}");
}
