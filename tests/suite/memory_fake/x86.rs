//! IBS, PEBS and branch records.

use super::*;

/// IP, weight, data source and cgroup.
const X86: u64 = COMMON | 0x20_C001;

#[test]
fn ibs_counts_a_sample_without_latency_but_not_as_zero() {
    let tree = Tree::x86("0", "AuthenticAMD", 25, 0x11);
    tree.pmu(
        "ibs_op",
        11,
        "",
        "cnt_ctl=config:19 l3missonly=config:16",
        "",
    );
    let rig = Rig::new(
        tree,
        &session("memory", "period: 100003, mode: user"),
        |_| (),
    );
    let expected = Attr {
        pmu: 11,
        config: [1 << 19, 0, 0, 0, 0],
        period: 100_000,
        sample_type: X86,
        flags: CLOCKED,
        clockid: 1,
        ..Attr::default()
    };
    assert_eq!(rig.opened(0), [(expected, None)]);
    let (event, cgroup) = (rig.event(11, 0), rig.tree.cgroup(WEB.1));
    for (ip, weight, data_source) in [
        (at("alpha"), 250, 0xD << 33 | 2),
        (at("alpha"), 0, 0x2_0000_0142),
        (at("alpha"), 0, 1),
        (1 << 63, 250, 0xD << 33 | 2),
    ] {
        event.write(
            &Fields {
                pid: 10,
                tid: 10,
                ip,
                weight,
                data_source,
                cgroup,
                ..event.fields()
            }
            .sample(&event.attr),
        );
    }
    let metrics = rig.after_samples(2);
    assert_eq!(
        [
            metrics.get("memory_operations_total", &[WEB]),
            metrics.get("memory_latency_cycles_count", &[WEB]),
            loads(&metrics, WEB, "dram")
        ],
        [2.0, 1.0, 1.0]
    );
    assert!(metrics.has("session_info", &[("mechanism", "ibs")]));
}

#[test]
fn pebs_has_its_auxiliary_leader_on_the_core_type_that_needs_it() {
    let tree = Tree::x86("0-1", "GenuineIntel", 6, 0x97);
    tree.pmu(
        "cpu_core",
        4,
        "cpus=0",
        INTEL_CORE,
        "mem-loads=event=0xcd,umask=0x1,ldlat=3 mem-loads-aux=event=0x03,umask=0x82",
    );
    tree.pmu(
        "cpu_atom",
        10,
        "cpus=1",
        INTEL_CORE,
        "mem-loads=event=0xd0,umask=0x5,ldlat=3",
    );
    let rig = Rig::new(tree, &session("memory", ""), |_| ());
    let leader = Attr {
        pmu: 4,
        config: [0x8203, 0, 0, 0, 0],
        sample_type: COMMON,
        flags: CLOCKED,
        clockid: 1,
        ..Attr::default()
    };
    let atom = Attr {
        pmu: 10,
        config: [0x5d0, 30, 0, 0, 0],
        period: 20_011,
        sample_type: X86,
        flags: CLOCKED | 2 << 15,
        ..leader
    };
    let core = Attr {
        pmu: 4,
        config: [0x1cd, 30, 0, 0, 0],
        flags: atom.flags & !1,
        ..atom
    };
    assert_eq!(
        (rig.opened(0), rig.opened(1)),
        (
            vec![(leader, None), (core, Some(leader))],
            vec![(atom, None)]
        )
    );
    for event in [rig.event(4, 0), rig.event(10, 1)] {
        assert!(event.is_enabled());
        event.write(
            &Fields {
                pid: 20,
                tid: 20,
                ip: at("beta"),
                weight: 70,
                data_source: 0x118_6810_0242,
                cgroup: rig.tree.cgroup(DB.1),
                ..event.fields()
            }
            .sample(&event.attr),
        );
    }
    assert_eq!(loads(&rig.after_samples(2), DB, "lfb"), 2.0);
}

#[test]
fn branches_count_for_the_function_that_took_them() {
    let tree = Tree::x86("0", "GenuineIntel", 6, 0x8f);
    tree.pmu("cpu", 4, "", INTEL_CORE, "");
    let rig = Rig::new(
        tree,
        &session("branch", "branch_filter: [cond, u], period: 100000"),
        |_| (),
    );
    let event = rig.event(PERF_TYPE_HARDWARE, 0);
    assert_eq!(
        (event.attr.branch_sample_type, event.attr.sample_type),
        (0x401, COMMON | 0x20_0801)
    );
    let branches = vec![
        [at("alpha"), at("beta"), 2],
        [at("alpha"), at("beta"), 2],
        [at("alpha"), at("beta"), 2],
        [at("beta"), at("alpha"), 1],
        [0; 3],
    ];
    until("a run with them", || {
        event.write(
            &Fields {
                pid: 10,
                tid: 10,
                branches: branches.clone(),
                cgroup: rig.tree.cgroup(WEB.1),
                ..event.fields()
            }
            .sample(&event.attr),
        );
        let metrics = rig.agent.scrape();
        [("taken", "alpha"), ("mispredicts", "beta")].map(|(by, function)| {
            metrics.sum(
                "hot_function_share_ratio",
                &[WEB, ("by", by), ("function", function)],
            )
        }) == [0.75, 1.0]
    });
}
