//! What other kernels and other pid namespaces do to the scheduler's tracepoints, on a fake kernel.

use std::sync::Arc;

use perf_event_open_sys::bindings::PERF_TYPE_TRACEPOINT;
use pmuscope::agent::Command;

use crate::support::fake::{Machine, Tree, now};
use crate::support::records::Fields;
use crate::support::*;

const SWITCH: u64 = 1;
const WAKEUP: u64 = 2;
const RUNNABLE: u32 = 0;
const ASLEEP: u32 = 1;
const MILLISECOND: u64 = 1_000_000;
const WEB: (&str, &str) = ("cgroup", "/system.slice/web.service");
const DB: (&str, &str) = ("cgroup", "/system.slice/db.service");

/// Thread 10 is the web server's, and 20 the database's.
fn tree_of(release: &str) -> Tree {
    let tree = Tree::x86("0", "GenuineIntel", 6, 0x8f);
    tree.file("proc/sys/kernel/osrelease", release)
        .thread(10, 10, WEB.1, &work())
        .thread(20, 20, DB.1, &work());
    for (name, id, fields) in [
        (
            "sched_switch",
            SWITCH,
            &["prev_pid", "prev_state", "next_pid"][..],
        ),
        ("sched_wakeup", WAKEUP, &["pid", "target_cpu"]),
        ("sched_wakeup_new", 3, &["pid", "target_cpu"]),
    ] {
        let mut format = format!("name: {name}\nID: {id}\nformat:\n");
        for (index, field) in fields.iter().enumerate() {
            format += &format!(
                "\tfield:int {field};\toffset:{};\tsize:4;\tsigned:1;\n",
                4 * index
            );
        }
        let folder = format!("sys/kernel/tracing/events/sched/{name}");
        tree.file(&format!("{folder}/format"), &format)
            .file(&format!("{folder}/id"), &id.to_string());
    }
    tree
}

/// The millisecond, the tracepoint and its fields, and the thread that runs.
type Traced<'a> = (u64, u64, &'a [u32], u32);

fn run_of(tree: &Tree, kind: &str, trace: &[Traced]) -> Metrics {
    let machine: Arc<Machine> = Machine::new(6, |_| 100.0);
    let agent = tree.agent(
        &machine,
        &format!("limits: {{overhead: 100%}}\ncounters: []\nsessions: [{{kind: {kind}, duration: 1h, every: 1h}}]"),
    );
    let event_of = |id: u64| {
        let mut events = machine
            .events(|event| (event.attr.pmu, event.attr.config[0]) == (PERF_TYPE_TRACEPOINT, id));
        events.retain(|event| event.is_enabled());
        events.pop()
    };
    until("the run to begin", || event_of(SWITCH).is_some());
    let start = now();
    for (millisecond, id, fields, running) in trace {
        let Some(event) = event_of(*id) else { continue };
        let sample = Fields {
            pid: *running,
            tid: *running,
            time: start + millisecond * MILLISECOND,
            cgroup: tree.cgroup(if *running == 10 { WEB.1 } else { DB.1 }),
            raw: fields
                .iter()
                .flat_map(|field| field.to_le_bytes())
                .collect(),
            ..event.fields()
        };
        event.write(&sample.sample(&event.attr));
    }
    pause(100);
    agent.commands.send(Command::Pause).unwrap();
    agent.scrape_until("the run", |metrics| metrics.runs(kind) == 1.0)
}

#[test]
fn a_sleep_that_ends_with_no_wake_up_was_a_wait_for_the_cpu() {
    let trace: &[Traced] = &[
        (1, SWITCH, &[20, RUNNABLE, 10], 20),
        (10, SWITCH, &[10, ASLEEP, 20], 10),
        (17, SWITCH, &[20, RUNNABLE, 10], 20),
        (20, SWITCH, &[10, ASLEEP, 20], 10),
        (48, WAKEUP, &[10, 0], 20),
        (50, SWITCH, &[20, RUNNABLE, 10], 20),
    ];
    // From Linux 6.16 the traced state is true.
    for (release, waited, blocked) in [("6.1.0-18-amd64", 9.0, 30.0), ("6.16.0", 2.0, 37.0)] {
        let tree = tree_of(release);
        let waits = run_of(&tree, "runqueue", trace).get("runqueue_latency_seconds_sum", &[WEB]);
        assert_near(release, 1e3 * waits, waited, 1e-6);
        let sleeps = run_of(&tree, "offcpu", trace).sum("offcpu_seconds_total", &[WEB]);
        assert_near(release, 1e3 * sleeps, blocked, 1e-6);
    }
}

#[test]
fn a_tracepoints_thread_id_is_not_looked_up_in_another_pid_namespace() {
    // Thread 10 is still running when the run ends, so no sample says whose it is.
    let trace: &[Traced] = &[
        (1, WAKEUP, &[10, 0], 20),
        (5, SWITCH, &[20, ASLEEP, 10], 20),
    ];
    let waits_of_web =
        |tree: &Tree| run_of(tree, "runqueue", trace).sum("runqueue_latency_seconds_count", &[WEB]);
    let tree = tree_of("6.16.0");
    assert_eq!(waits_of_web(&tree), 1.0);
    assert_eq!(waits_of_web(tree.in_own_pid_namespace()), 0.0);
}
