//! Processes whose code is not where procfs usually shows it.

use super::Rig;
use crate::support::*;

const SHAPES: [(&str, &str); 5] = [
    ("leader-exit", "odd"),
    ("moved-text", "odd"),
    ("remapped-text", "odd"),
    ("forked-jit", "[jit]"),
    ("jitdump", "[jit]"),
];

/// Starts each shape with a `/tmp` of its own, in which it also works.
fn start_all(top: &Cgroup) -> Vec<(Process, Cgroup)> {
    let program = build("odd", "odd.c", r#"cc -O1 -pthread -o "$out" "$in""#);
    let start = |(shape, _): &(&str, &str)| {
        let cgroup = top.child(shape);
        let script = format!(
            "exec 3<{program}; mount -t tmpfs none /tmp; cd /tmp; cat <&3 >odd; chmod +x odd; exec ./odd {shape}"
        );
        let mut process = cgroup.start(&["unshare", "--mount", "sh", "-ec", &script]);
        until("the program", || process.proc("comm") == "odd\n");
        process.tell();
        until("its shape", || cgroup.cpu_seconds() > 0.05);
        (process, cgroup)
    };
    SHAPES.iter().map(start).collect()
}

fn expect_all(rig: &Rig, running: &[(Process, Cgroup)]) {
    for ((_, cgroup), (_, module)) in running.iter().zip(SHAPES) {
        rig.expect(cgroup, "grind", module);
    }
}

#[test]
fn every_shape_is_named_if_it_was_taken_before_the_agent_started() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let running = start_all(&top);
    let rig = Rig::start_agent(top, "event: cpu-clock, frequency: 499");
    expect_all(&rig, &running);
    drop(running);
}

#[test]
fn every_shape_is_named_if_it_is_taken_during_a_run() {
    need!("root", "unshare");
    let rig = Rig::new();
    expect_all(&rig, &start_all(&rig.top));
}

#[test]
fn node_is_named_from_its_jitdump() {
    need!("root", "node", "unshare");
    let rig = Rig::new();
    let script = super::contained_node(":", "--perf-prof");
    let (mut process, cgroup) = rig.start("node", &script);
    rig.expect(&cgroup, "grindEarly", "[jit]");
    process.tell();
    rig.expect(&cgroup, "grindLate", "[jit]");
}
