//! What whole stacks cost, beside perf's.

use std::cell::Cell;

use crate::sampling::{cost, one_run};
use crate::support::servers::Server;
use crate::support::stacks::WITHOUT_FRAME_POINTERS;
use crate::support::*;
use crate::{at_most, in_turns, show};

const FREQUENCY: u32 = 999;
/// In the short run, the start and the kernel's symbols are half of what the agent costs.
const SHORT_SECONDS: u64 = 10;
const SECONDS: u64 = 30;

/// Compares the two on whatever runs in a cgroup, which perf follows by its process.
fn beside_perf(what: &str, cgroup: &Cgroup, pid: u32, length: u64) {
    let folder = folder();
    let path = folder.path().join("perf.data").display().to_string();
    let whole = Cell::new(0.0);
    let ours = || {
        let session = format!(
            "event: cpu-clock, frequency: {FREQUENCY}, stacks: true, processes: [{pid}], cgroups: ['{}']",
            cgroup.path
        );
        let (seconds, metrics, _) = one_run(&session, || pause(1000 * length));
        whole.set(metrics.get("session_complete_stack_ratio", &[]));
        seconds / metrics.get("session_samples_total", &[]) * 1e6
    };
    let perf = || {
        let seconds = cost(&format!(
            "perf record -N -q --call-graph dwarf,16384 -e cpu-clock -F {FREQUENCY} -p {pid} -o {path} sleep {length}
             perf report -f -i {path} --no-inline --stdio >/dev/null 2>&1"
        ));
        seconds / replay(&[&path]).get("session_samples_total", &[]) * 1e6
    };
    let [ours, perf] = in_turns(3, [&ours, &perf]);
    show(
        &format!("{what} for {length} s: agent, from its start"),
        ours,
        "µs a sample",
    );
    show("the share of its stacks that are whole", whole.get(), "");
    show(
        "perf record --call-graph dwarf and perf report",
        perf,
        "µs a sample",
    );
    at_most("agent / perf", ours / perf, "", 0.1);
}

pub fn unwinding() {
    assert!(have("php"), "this needs php");
    let cgroup = Cgroup::new();
    let server = Server::php(&cgroup);
    for length in [SHORT_SECONDS, SECONDS] {
        beside_perf("php", &cgroup, server.process.pid(), length);
    }
    drop(server);

    let command = format!(r#"cc {WITHOUT_FRAME_POINTERS} -o "$out" "$in""#);
    let deep = cgroup.start(&[&build("paths", "paths.c", &command), "recurse", "600"]);
    beside_perf("94 frames", &cgroup, deep.pid(), SECONDS);
}
