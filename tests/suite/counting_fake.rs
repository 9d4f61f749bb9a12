//! The ways in which PMUs fail, on a fake kernel.

mod changes;

use perf_event_open_sys::bindings::*;
use pmuscope::model::{Attr, Flag};

use crate::support::fake::{FakeEvent, INTEL_CORE, Machine, Tree};
use crate::support::*;

/// Two instructions a cycle, at a rate that passes the self-test however slow the test runs.
fn healthy(attr: &Attr) -> f64 {
    if attr.config[0] as u32 == PERF_COUNT_HW_INSTRUCTIONS {
        200.0
    } else {
        100.0
    }
}

fn only(group: &str) -> String {
    format!("counters: [{{per: cpu, {group}}}]\nsessions: []")
}

#[test]
fn a_group_that_never_fits_is_split_and_nothing_is_pinned() {
    let (tree, machine) = (Tree::arm(2, capture::MIDR), Machine::new(3, healthy));
    let agent = tree.agent(
        &machine,
        &only("name: wide, events: [r11, r12, r13, r14, r15]"),
    );
    let counts = agent.fresh().by("event", "cpu_events_total", &[]);
    assert!(
        counts.len() == 5 && counts.values().all(|count| *count > 0.0),
        "{counts:?}"
    );
    assert!(agent.problems().contains("split into 2 groups"));
    assert!(
        machine
            .opened
            .lock()
            .iter()
            .all(|(attr, ..)| attr.flags & 0b1100 == 0),
        "pinned or exclusive"
    );
}

#[test]
fn an_event_that_never_gets_a_counter_has_no_series_and_the_watchdog_is_named() {
    let tree = Tree::arm(1, capture::MIDR);
    let agent = tree.file("proc/sys/kernel/nmi_watchdog", "1").agent(
        &Machine::new(0, healthy),
        &only("name: starved, events: [cycles, cs]"),
    );
    assert_eq!(
        agent
            .fresh()
            .by("event", "cpu_events_total", &[])
            .into_keys()
            .collect::<Vec<_>>(),
        ["cs"]
    );
    assert!(agent.problems().contains("NMI watchdog"));
}

#[test]
fn an_arm_event_that_an_old_kernel_cannot_list_is_counted() {
    let tree = Tree::arm(1, capture::MIDR);
    let pmu = "sys/bus/event_source/devices/armv8_pmuv3_0";
    std::fs::remove_file(tree.path(&format!("{pmu}/events/e63"))).unwrap();
    let state = || {
        let agent = tree.agent(
            &Machine::new(6, healthy),
            &only("name: stalls, events: [r3f]"),
        );
        agent.fresh().state("stalls")
    };
    assert_eq!(state(), "ok");
    tree.file(&format!("{pmu}/caps/slots"), "0x00000000");
    assert_eq!(state(), "unsupported");
}

#[test]
fn the_time_in_which_the_kernel_throttles_a_group_is_missed() {
    let (tree, machine) = (Tree::arm(1, capture::MIDR), Machine::new(6, healthy));
    let config = "limits: {overhead: 100%}\ncounters: [{name: busy, events: [cycles], engine: shared}]\nsessions: []";
    let cgroup = tree.cgroup("/system.slice/web.service");
    // The shared engine starts only once it has seen a switch.
    let agent = std::thread::scope(|threads| {
        let starting = threads.spawn(|| tree.agent(&machine, config));
        while !starting.is_finished() {
            for event in machine.events(|event| event.is_enabled()) {
                event.switch_from(&[cgroup]);
            }
            pause(1);
        }
        starting.join().unwrap()
    });
    let coverage = || agent.fresh().get("coverage_ratio", &[("scope", "cpu")]);
    assert_eq!(coverage(), 1.0);
    let is_leader = |event: &FakeEvent| {
        event.attr.samples(PERF_SAMPLE_READ)
            && event.attr.config[0] == u64::from(PERF_COUNT_SW_CGROUP_SWITCHES)
    };
    let leader = eventually("the group", || {
        machine
            .events(is_leader)
            .pop()
            .ok_or_else(|| agent.problems())
    });
    until("a low coverage", || {
        for kind in [PERF_RECORD_THROTTLE, PERF_RECORD_UNTHROTTLE] {
            let fields = leader.fields();
            let body = records::bytes(&[fields.time, fields.id, fields.id]);
            leader.write(&fields.other(&leader.attr, kind, 0, &body));
            if kind == PERF_RECORD_THROTTLE {
                pause(1000);
            }
        }
        coverage() < 0.5
    });
}

#[test]
fn a_virtual_pmu_that_counts_almost_nothing_is_not_believed() {
    let tree = Tree::arm(1, capture::MIDR);
    let agent = tree.agent(
        &Machine::new(6, |_| 1e-6),
        "counters: [{preset: ipc}]\nsessions: [{kind: cpu}]",
    );
    let metrics = agent.fresh();
    assert!(
        metrics.state("ipc") == "unsupported"
            && !metrics.has("cpu_events_total", &[])
            && agent.problems().contains("self-test")
    );
    assert!(metrics.has("session_info", &[("event", "cpu-clock")]));
}

#[test]
fn each_core_type_of_a_hybrid_counts_by_its_own_pmu_and_holes_in_the_cpu_list_are_skipped() {
    let (tree, machine) = (
        Tree::x86("0,2-3", "GenuineIntel", 6, 0x97),
        Machine::new(6, healthy),
    );
    tree.pmu("cpu_core", 4, "cpus=0-1", INTEL_CORE, "")
        .pmu("cpu_atom", 10, "cpus=2-3", INTEL_CORE, "");
    let metrics = tree.agent(&machine, &only("preset: ipc")).fresh();
    assert_eq!(
        metrics
            .by("cpu", "cpu_events_total", &[("event", "cycles")])
            .into_keys()
            .collect::<Vec<_>>(),
        ["0", "2", "3"]
    );
    assert_near(
        "ipc",
        metrics.get("derived", &[("metric", "ipc"), ("cgroup", "/")]),
        2.0,
        1e-3,
    );
    for (attr, cpu, _) in machine
        .opened
        .lock()
        .iter()
        .filter(|(attr, cpu, _)| attr.is_hardware() && cpu.is_some())
    {
        assert_eq!(attr.config[0] >> 32, if *cpu == Some(0) { 4 } else { 10 });
    }
}

#[test]
fn uncore_events_open_once_for_each_socket_and_are_scaled() {
    let (tree, machine) = (
        Tree::x86("0-3", "GenuineIntel", 6, 0x8f),
        Machine::new(4, healthy),
    );
    tree.file(
        "sys/devices/system/cpu/cpu2/topology/physical_package_id",
        "1",
    );
    for (name, kind) in [
        ("uncore_imc_0", 20),
        ("uncore_imc_1", 21),
        ("uncore_imc_free_running_0", 22),
    ] {
        tree.pmu(
            name,
            kind,
            "cpumask=0,2",
            INTEL_CORE,
            "cas=event=0x05,umask=0xcf cas.scale=0.5 cas.unit=MiB",
        );
    }
    let agent = tree.agent(&machine, "counters: [{name: imc, events: ['uncore_imc_*/cas,name=half/', 'imc/event=5,name=whole/'], derived: {part: half / whole}}]\nsessions: []");
    let metrics = agent.fresh();
    assert_eq!(
        (
            metrics.all("uncore_events_total", &[]).len(),
            machine.events(|event| event.attr.pmu >= 20).len()
        ),
        (8, 8)
    );
    for socket in ["0", "1"] {
        assert_near(
            "scale",
            metrics.get("derived", &[("socket", socket)]),
            0.5,
            1e-3,
        );
    }
}

#[test]
fn intel_topdown_and_an_old_kernel_take_the_kernel_engine() {
    let (tree, machine) = (
        Tree::x86("0", "GenuineIntel", 6, 0x8f),
        Machine::new(8, healthy),
    );
    tree.pmu("cpu", 4, "", INTEL_CORE, crate::presets::TOPDOWN_ALIASES)
        .cgroup("/system.slice/a.service");
    *machine.refuse.lock() = |attr| attr.has(Flag::Cgroup).then_some(libc::EINVAL);
    let agent = tree.agent(
        &machine,
        "counters: [{preset: topdown}, {preset: ipc}]\nsessions: []",
    );
    let metrics = agent.fresh();
    assert_eq!(metrics.sum("group_info", &[("engine", "kernel")]), 2.0);
    assert!(
        metrics.has("derived", &[("metric", "retiring"), ("unit", "a.service")])
            && agent.problems().contains("slots")
    );
    assert!(machine.events(|event| event.attr.config[0] == 0x400).len() >= 2);
    assert!(
        machine
            .opened
            .lock()
            .iter()
            .all(|(attr, _, leader)| attr.config[0] != 0x8000
                || leader.is_some_and(|leader| leader.config[0] == 0x400))
    );
}

#[test]
fn a_refusal_is_traced_to_its_cause() {
    for (errno, paranoid, status, cause) in [
        (
            libc::EACCES,
            "3",
            "CapEff:\t4000000000",
            "needs CAP_SYS_ADMIN",
        ),
        (libc::EACCES, "2", "CapEff:\t0", "needs CAP_PERFMON"),
        (
            libc::EPERM,
            "2",
            "CapEff:\t0\nSeccomp:\t2",
            "add CAP_PERFMON to",
        ),
        (
            libc::EPERM,
            "2",
            "CapEff:\t4000000000\nSeccomp:\t2",
            "`seccompProfile`), or add CAP_SYS_ADMIN too",
        ),
    ] {
        let (tree, machine) = (Tree::arm(1, capture::MIDR), Machine::new(6, healthy));
        *machine.refuse.lock() = if errno == libc::EPERM {
            |_| Some(libc::EPERM)
        } else {
            |_| Some(libc::EACCES)
        };
        let agent = tree
            .file("proc/sys/kernel/perf_event_paranoid", paranoid)
            .file("proc/self/status", status)
            .agent(&machine, &only("preset: ipc"));
        assert!(
            agent.scrape().state("ipc") == "denied" && agent.problems().contains(cause),
            "{}",
            agent.problems()
        );
    }
}

#[test]
fn on_cgroup_v1_the_lack_of_services_has_its_reason() {
    let tree = Tree::arm(1, capture::MIDR);
    let mounts = format!(
        "1 0 0:1 / {0} rw - cgroup none rw,perf_event\n2 0 0:2 / {0}/../systemd rw - cgroup none rw,name=systemd",
        tree.path("cgroup").display()
    );
    tree.file("proc/self/mountinfo", &mounts);
    let agent = tree.agent(&Machine::new(6, healthy), crate::NOTHING);
    assert_eq!(agent.scrape().state("[cgroups]"), "unsupported");
    assert!(agent.problems().contains("unified_cgroup_hierarchy"));
}

#[test]
fn a_panic_restarts_a_session_and_fails_the_health_of_counting() {
    let (tree, machine) = (Tree::arm(1, capture::MIDR), Machine::new(6, healthy));
    let agent = tree.agent(
        &machine,
        "counters: [{preset: ipc, per: cpu}]\nsessions: [{kind: cpu, event: cpu-clock, duration: 100ms, every: 100ms}]",
    );
    let before = agent.fresh();
    assert_eq!(agent.get("/healthz", &[]).status, 200);
    machine
        .panics
        .store(true, std::sync::atomic::Ordering::Relaxed);
    let failed = agent.scrape_until("a failed run", |metrics| {
        metrics.sum("sessions_total", &[("result", "failed")]) > 0.0
    });
    until("ill health", || {
        agent.scrape().has("cpu_events_total", &[]) && agent.get("/healthz", &[]).status == 503
    });
    machine
        .panics
        .store(false, std::sync::atomic::Ordering::Relaxed);
    agent
        .scrape_until("the session's return", |metrics| {
            metrics.runs("cpu") > failed.runs("cpu") + 1.0
        })
        .assert_no_counter_fell_since(&before);
}
