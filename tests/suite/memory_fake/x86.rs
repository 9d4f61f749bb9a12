//! IBS, PEBS and branch records.

use std::sync::atomic::Ordering;

use super::*;

/// IP, address, weight, data source and cgroup.
const X86: u64 = COMMON | 0x20_C009;
/// The times for which an event was enabled and running.
const TIMES: u64 = 3;
/// Models of AMD's family 0x19.
const ZEN_3: u32 = 1;
const ZEN_4: u32 = 0x11;
const LOAD_FROM_DRAM: u64 = 0xD << 33 | 2;

fn amd(model: u32) -> Tree {
    let tree = Tree::x86("0", "AuthenticAMD", 25, model);
    tree.pmu(
        "ibs_op",
        11,
        "",
        "cnt_ctl=config:19 l3missonly=config:16",
        "",
    )
    .pmu("cpu", 4, "", "event=config:0-7,32-35 umask=config:8-15", "");
    tree
}

/// Writes a sample of the web server.
fn write_sample(rig: &Rig, event: &FakeEvent, fields: Fields) {
    let Fields { id, time, .. } = event.fields();
    let sample = Fields {
        id,
        time,
        pid: 10,
        tid: 10,
        cgroup: rig.tree.cgroup(WEB.1),
        ..fields
    };
    event.write(&sample.sample(&event.attr));
}

fn slow_load(ip: u64) -> Fields {
    Fields {
        ip,
        weight: 250,
        data_source: LOAD_FROM_DRAM,
        ..Fields::default()
    }
}

#[test]
fn ibs_counts_a_sample_without_latency_but_not_as_zero() {
    let rig = Rig::new(
        amd(ZEN_4),
        &session("memory", "period: 100003, mode: user"),
        |_| (),
    );
    let expected = Attr {
        pmu: 11,
        config: [1 << 19, 0, 0, 0, 0],
        period: 100_000,
        read_format: TIMES,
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
fn zen_3_has_no_series_of_contended_hits_and_says_why() {
    for (model, can_tell) in [(ZEN_3, false), (ZEN_4, true)] {
        let rig = Rig::new(amd(model), &session("memory", ""), |_| ());
        write_sample(&rig, &rig.event(11, 0), slow_load(at("alpha")));
        assert_eq!(
            rig.after_samples(1).has("memory_contended_hits_total", &[]),
            can_tell
        );
        assert_eq!(
            rig.agent.problems().contains("Zen 3 does not report"),
            !can_tell
        );
    }
}

#[test]
fn the_interrupts_callers_are_kept_only_if_it_came_in_the_sampled_function() {
    let rig = Rig::new(
        amd(ZEN_4),
        "{kind: memory, stacks: true, duration: 1h, every: 1h}",
        |_| (),
    );
    for (sampled, interrupted) in [(at("alpha"), at("alpha") + 4), (at("beta"), at("alpha"))] {
        let sample = Fields {
            callchain: vec![PERF_CONTEXT_USER, interrupted, at("outer") + 4],
            ..slow_load(sampled)
        };
        write_sample(&rig, &rig.event(11, 0), sample);
    }
    rig.agent.commands.send(Command::Pause).unwrap();
    rig.after_samples(2);
    let folded = rig.agent.text("/profiles/memory?format=folded");
    assert!(
        folded.contains("outer;alpha ")
            && folded.contains("[truncated];beta ")
            && !folded.contains("outer;beta"),
        "{folded}"
    );
}

#[test]
fn ibs_that_another_user_keeps_off_the_pmu_has_no_coverage() {
    let rig = Rig::new(amd(ZEN_4), &session("memory", ""), |_| ());
    let await_state = |coverage: f64, state: &str| {
        rig.agent.scrape_until(state, |metrics| {
            metrics.has("session_coverage_ratio", &[])
                && metrics.get("session_coverage_ratio", &[]) == coverage
                && metrics.state("memory") == state
        })
    };
    await_state(1.0, "ok");
    rig.machine
        .pinned
        .store(rig.machine.counters, Ordering::Relaxed);
    await_state(0.0, "degraded");
    assert!(rig.agent.problems().contains("another user of the PMU"));
}

#[test]
fn a_store_that_the_kernel_calls_a_load_is_a_store() {
    let tree = Tree::x86("0", "GenuineIntel", 6, 0xaf);
    tree.pmu(
        "cpu",
        4,
        "",
        INTEL_CORE,
        "mem-loads=event=0xd0,umask=0x5,ldlat=3 mem-stores=event=0xd0,umask=0x6",
    );
    let rig = Rig::new(
        tree,
        &session("memory", "operations: [load, store]"),
        |_| (),
    );
    for event in rig.machine.events(|event| event.attr.pmu == 4) {
        write_sample(&rig, &event, slow_load(at("alpha")));
    }
    let operations = rig
        .after_samples(2)
        .by("op", "memory_operations_total", &[WEB]);
    assert_eq!(
        operations,
        [("load".into(), 1.0), ("store".into(), 1.0)].into()
    );
}

#[test]
fn zen_3_samples_branches_by_its_taken_event_at_a_fixed_period_and_ranks_no_mispredicts() {
    let rig = Rig::new(amd(ZEN_3), &session("branch", ""), |_| ());
    let event = rig.event(4, 0);
    assert_eq!(
        (event.attr.config[0], event.attr.fixed_period()),
        (0xc4, Some(1_000_003))
    );
    let metrics = eventually("a run with a branch", || {
        let sample = Fields {
            branches: vec![[at("alpha"), at("beta"), 1]],
            ..Fields::default()
        };
        write_sample(&rig, &event, sample);
        let metrics = rig.agent.scrape();
        let has_run = metrics.has("hot_function_share_ratio", &[("by", "taken")]);
        has_run.then_some(metrics).ok_or_else(String::new)
    });
    assert!(!metrics.has("hot_function_share_ratio", &[("by", "mispredicts")]));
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
        read_format: TIMES,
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
    const WRONG_PATH: u64 = 1 << 24;
    let branches = vec![
        [at("alpha"), at("beta"), 2],
        [at("alpha"), at("beta"), 2],
        [at("alpha"), at("beta"), 2],
        [at("beta"), at("alpha"), 1],
        [at("beta"), at("alpha"), WRONG_PATH | 2],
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
