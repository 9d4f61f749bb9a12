//! Tests of the built binary: against the real kernel where it will do, and else against a fake one.

#[path = "../support/mod.rs"]
#[macro_use]
mod support;

mod commands;
mod counting;
mod counting_fake;
mod dashboards;
mod deploy;
mod diff;
mod faults;
mod function;
mod history;
mod identity;
mod memory_fake;
mod memory_replay;
mod overhead;
mod page;
mod presets;
mod profile;
mod push;
mod release;
mod replay;
mod runtimes;
mod sampling;
mod serving;
mod stacks;
mod symbols;
mod top;
mod tscpu;
mod verify;
mod waits;

use support::Cgroup;

/// A config that selects a cgroup's children, and has only these groups and sessions. Unless `limits` are added to it,
/// none rests, so that their figures are exact whatever other tests run.
fn config(top: &Cgroup, counters: &str, sessions: &str) -> String {
    format!(
        "<<: {{limits: {{overhead: 100%}}}}\ncgroups: {{include: ['{}/*']}}\ncounters: [{counters}]\nsessions: [{sessions}]\n",
        top.path
    )
}

/// A continuous session whose runs end twice a second.
fn session(kind: &str, more: &str) -> String {
    format!("{{kind: {kind}, duration: 500ms, every: 500ms, cpu_budget: 100%, {more}}}")
}

const NOTHING: &str = "counters: []\nsessions: []\n";
