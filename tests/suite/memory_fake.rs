//! Live memory and branch sessions, from sysfs to /metrics, on a fake kernel.

mod many_addresses;
mod resting;
mod sharing;
mod x86;

use std::sync::Arc;

use perf_event_open_sys::bindings::*;
use pmuscope::agent::Command;
use pmuscope::model::Attr;

use crate::session;
use crate::support::fake::{
    BASE, FakeAgent, FakeEvent, INTEL_CORE, Machine, NANOSECONDS_A_TICK, SPE, Tree, now,
};
use crate::support::records::{Fields, Spe};
use crate::support::*;

const WEB: (&str, &str) = ("cgroup", "/system.slice/web.service");
const DB: (&str, &str) = ("cgroup", "/system.slice/db.service");
const NODE: (&str, &str) = ("cgroup", "/");
/// It has neither context packets nor data sources.
const KUNPENG_920: u64 = 0x481F_D010;

/// Every sample has an identifier, a thread, a time and a CPU.
const COMMON: u64 = 0x1_0086;
/// `disabled` and `sample_id_all`, and with them `use_clockid`.
const FLAGS: u64 = 0x4_0001;
const CLOCKED: u64 = FLAGS | 0x200_0000;

struct Rig {
    agent: FakeAgent,
    machine: Arc<Machine>,
    tree: Tree,
}

impl Rig {
    fn new(tree: Tree, session: &str, prepare: impl Fn(&Machine)) -> Self {
        tree.thread(10, 10, WEB.1, &work())
            .thread(10, 11, WEB.1, &work())
            .thread(20, 20, DB.1, &work());
        let machine = Machine::new(6, |_| 100.0);
        prepare(&machine);
        Self {
            agent: tree.agent(&machine, &format!("counters: []\nsessions: [{session}]")),
            machine,
            tree,
        }
    }

    fn spe(midr: u64, options: &str, prepare: impl Fn(&Machine)) -> Self {
        let tree = Tree::arm(2, midr);
        tree.spe(0, "0").spe(1, "1");
        Self::new(tree, &session("memory", options), prepare)
    }

    fn event(&self, pmu: u32, cpu: u32) -> Arc<FakeEvent> {
        self.machine
            .events(|event| {
                event.attr.pmu == pmu && event.cpu == Some(cpu) && event.attr.period > 0
            })
            .pop()
            .unwrap()
    }

    /// The hardware attrs that were opened on a CPU, with their leaders'.
    fn opened(&self, cpu: u32) -> Vec<(Attr, Option<Attr>)> {
        self.machine
            .opened
            .lock()
            .iter()
            .filter(|one| one.0.is_hardware() && one.1 == Some(cpu))
            .map(|one| (one.0, one.2))
            .collect()
    }

    /// Writes SPE data, stamped once the event runs, and waits for the agent to take it.
    fn trace(&self, cpu: u32, flags: u32, data: impl Fn(u64) -> Vec<u8>) {
        let event = self.event(SPE + cpu, cpu);
        until("SPE to run", || {
            event.trace(&data(now() / NANOSECONDS_A_TICK + 1), flags)
        });
        until("the agent to drain it", || event.is_drained());
    }

    fn after_samples(&self, count: usize) -> Metrics {
        self.agent.scrape_until("the samples", |metrics| {
            metrics.sum("session_samples_total", &[]) >= count as f64
        });
        let metrics = self.agent.fresh();
        assert_eq!(metrics.get("session_samples_total", &[]), count as f64);
        metrics
    }
}

fn at(function: &str) -> u64 {
    BASE + symbol(&work(), function).0 + 4
}

fn loads(metrics: &Metrics, cgroup: (&str, &str), level: &str) -> f64 {
    metrics.sum(
        "memory_latency_cycles_count",
        &[cgroup, ("op", "load"), ("level", level)],
    )
}

#[test]
fn spe_attrs_are_right_bit_for_bit() {
    let plain = Rig::spe(capture::MIDR, "", |_| ());
    let expected = Attr {
        pmu: SPE,
        config: [0x6_0001_0001, 0, 0, 0, 0],
        period: 1 << 20,
        sample_type: COMMON,
        flags: FLAGS,
        ..Attr::default()
    };
    assert_eq!(
        (plain.opened(0), plain.opened(1)),
        (
            vec![(expected, None)],
            vec![(
                Attr {
                    pmu: SPE + 1,
                    ..expected
                },
                None
            )]
        )
    );
    let options = "period: 5000, jitter: false, operations: [load, branch], event_filter: [retired, tlb_walk], min_latency: 40, mode: user, cpus: 1";
    let tuned = Rig::spe(capture::MIDR, options, |_| ());
    let expected = Attr {
        pmu: SPE + 1,
        config: [0x3_0000_0001, 0x22, 40, 0, 0],
        period: 0x1300,
        flags: FLAGS | 0x20,
        ..expected
    };
    assert_eq!(
        (tuned.opened(0), tuned.opened(1)),
        (vec![], vec![(expected, None)])
    );
    assert_eq!(tuned.agent.scrape().get("session_period", &[]), 4864.0);
    assert_eq!(
        Rig::spe(capture::MIDR, "period: 1", |_| ()).opened(0)[0]
            .0
            .period,
        1024
    );
}

#[test]
fn spe_records_reach_metrics_through_wrap_truncation_and_collision() {
    let rig = Rig::spe(capture::MIDR, "rank_by: [latency, tlb_walks]", |_| ());
    let slow = Spe {
        pc: at("alpha"),
        latency: 300,
        source: Some(0xE),
        context: Some(11),
        ..Spe::default()
    };
    let quick = Spe {
        pc: at("beta"),
        latency: 10,
        source: Some(0),
        events: 1 << 5,
        context: Some(20),
        ..Spe::default()
    };
    let room = rig.event(SPE, 0).aux_size() / Spe::LEN;
    // Three times three quarters of the buffer wrap it twice.
    (0..3).for_each(|_| rig.trace(0, 0, |ticks| Spe { ticks, ..slow }.times(room * 3 / 4)));
    rig.trace(0, 0, |ticks| Spe { ticks, ..slow }.times(room + 50));
    rig.trace(
        0,
        PERF_AUX_FLAG_TRUNCATED | PERF_AUX_FLAG_PARTIAL,
        |ticks| Spe { ticks, ..quick }.times(3)[..2 * Spe::LEN + 12].to_vec(),
    );
    rig.trace(0, PERF_AUX_FLAG_COLLISION, |ticks| {
        Spe { ticks, ..quick }.times(5)
    });
    rig.trace(1, 0, |ticks| {
        [
            Spe {
                ticks,
                latency: 4095,
                source: Some(0x9),
                ..quick
            }
            .times(1),
            Spe {
                ticks,
                context: Some(999),
                ..slow
            }
            .times(2),
        ]
        .concat()
    });
    let slows = 3 * (room * 3 / 4) + room;
    let metrics = rig.after_samples(slows + 10);
    assert_eq!(
        [
            loads(&metrics, WEB, "dram"),
            loads(&metrics, NODE, "dram"),
            loads(&metrics, DB, "l1")
        ],
        [slows as f64, slows as f64 + 2.0, 7.0]
    );
    assert_eq!(
        metrics.get("memory_latency_cycles_sum", &[WEB]),
        300.0 * slows as f64
    );
    assert_eq!(
        [
            "aux_truncated",
            "aux_partial",
            "aux_collision",
            "damaged_records"
        ]
        .map(|reason| metrics.dropped(reason)),
        [2.0, 1.0, 1.0, 1.0]
    );
    let counters = [
        "tlb_walks",
        "contended_hits",
        "saturated_latencies",
        "remote_accesses",
    ]
    .map(|name| metrics.get(&format!("memory_{name}_total"), &[DB]));
    assert_eq!(counters, [8.0, 1.0, 1.0, 0.0]);
    let hot = |metrics: &Metrics| {
        metrics.sum(
            "hot_function_latency_cycles",
            &[WEB, ("function", "alpha"), ("by", "latency")],
        ) == 300.0
    };
    until("a run with both functions", || {
        rig.trace(0, 0, |ticks| {
            [
                Spe { ticks, ..slow }.times(9),
                Spe { ticks, ..quick }.times(1),
            ]
            .concat()
        });
        let metrics = rig.agent.scrape();
        hot(&metrics)
            && metrics.sum(
                "hot_function_share_ratio",
                &[NODE, ("by", "tlb_walks"), ("function", "beta")],
            ) == 1.0
    });
}

#[test]
fn without_context_packets_the_thread_comes_from_switches_or_from_the_start_of_tracing() {
    let rig = Rig::spe(KUNPENG_920, "", |machine| {
        *machine.running.lock() = Some((10, 11))
    });
    let miss = Spe {
        pc: at("alpha"),
        latency: 200,
        events: 0b11_0000_1000,
        ..Spe::default()
    };
    rig.trace(1, 0, |ticks| Spe { ticks, ..miss }.times(4));
    *rig.machine.running.lock() = None;
    pause(300);
    let switches = rig
        .machine
        .events(|event| {
            event.attr.has(pmuscope::model::Flag::ContextSwitch) && event.cpu == Some(0)
        })
        .remove(0);
    let start = now() / NANOSECONDS_A_TICK;
    for (ticks, next) in [(10, 20), (20, 0), (30, 10)] {
        switches.write(
            &Fields {
                time: (start + ticks) * NANOSECONDS_A_TICK,
                ..switches.fields()
            }
            .switch_to(&switches.attr, next, next),
        );
    }
    let event = rig.event(SPE, 0);
    let data = [(5, 1), (15, 2), (25, 8), (35, 16)]
        .map(|(ticks, count)| {
            Spe {
                ticks: start + ticks,
                ..miss
            }
            .times(count)
        })
        .concat();
    while !event.trace(&data, 0) {}
    // A later record lets the agent go past these.
    pause(10);
    switches.write(&switches.fields().switch_to(&switches.attr, 10, 10));
    let metrics = rig.after_samples(4 + 1 + 2 + 16);
    assert_eq!(
        [loads(&metrics, WEB, "dram"), loads(&metrics, DB, "dram")],
        [4.0 + 1.0 + 16.0, 2.0],
        "the idle task's are left out"
    );
}

/// A load from memory by a thread of the web server.
fn web_load(ticks: u64) -> Spe {
    Spe {
        pc: at("alpha"),
        latency: 300,
        source: Some(0xE),
        context: Some(10),
        ticks,
        ..Spe::default()
    }
}

#[test]
fn a_process_that_moves_in_mid_run_counts_for_its_new_cgroup() {
    let tree = Tree::arm(1, capture::MIDR);
    tree.spe(0, "0");
    let rig = Rig::new(tree, "{kind: memory, duration: 1h, every: 1h}", |_| ());
    rig.trace(0, 0, |ticks| web_load(ticks).times(3));
    // The records are counted within some polls of being drained.
    pause(1000);
    rig.tree.thread(10, 10, DB.1, &work());
    rig.trace(0, 0, |ticks| web_load(ticks).times(5));
    rig.agent.commands.send(Command::Pause).unwrap();
    let metrics = rig.after_samples(8);
    assert_eq!(
        [WEB, DB].map(|cgroup| loads(&metrics, cgroup, "dram")),
        [3.0, 5.0]
    );
}

#[test]
fn a_jump_of_the_aux_head_decodes_nothing_and_is_a_drop() {
    let rig = Rig::spe(capture::MIDR, "", |_| ());
    rig.trace(0, 0, |ticks| web_load(ticks).times(100));
    rig.event(SPE, 0).go_offline();
    rig.agent
        .scrape_until("the drop", |metrics| metrics.dropped("aux_gap") == 1.0);
    rig.trace(0, 0, |ticks| web_load(ticks).times(2));
    rig.after_samples(102);
}

#[test]
fn an_event_that_the_chip_cannot_filter_by_is_filtered_in_the_decoder() {
    const LLC_MISS: u16 = 1 << 9;
    let rig = Rig::spe(capture::MIDR, "event_filter: [retired, llc_miss]", |_| ());
    assert_eq!(rig.opened(0)[0].0.config[1], 0b10);
    rig.trace(0, 0, |ticks| {
        let miss = Spe {
            events: LLC_MISS,
            ..web_load(ticks)
        };
        [
            web_load(ticks).times(200),
            miss.times(3),
            web_load(ticks).times(9),
            miss.times(1),
        ]
        .concat()
    });
    rig.after_samples(4);
}

#[test]
fn a_context_id_is_not_looked_up_in_another_pid_namespace() {
    let tree = Tree::arm(1, capture::MIDR);
    tree.spe(0, "0").in_own_pid_namespace();
    let rig = Rig::new(tree, &session("memory", ""), |_| ());
    rig.trace(0, 0, |ticks| web_load(ticks).times(3));
    let metrics = rig.after_samples(3);
    assert_eq!(
        [NODE, WEB].map(|cgroup| loads(&metrics, cgroup, "dram")),
        [3.0, 0.0]
    );
}

#[test]
fn a_busy_spe_is_a_skipped_run_and_its_events_are_closed_between_runs() {
    let tree = Tree::arm(2, capture::MIDR);
    tree.spe(0, "0-1");
    let busy = |machine: &Machine| {
        *machine.refuse.lock() = |attr| (attr.pmu == SPE).then_some(libc::EBUSY)
    };
    let rig = Rig::new(tree, "{kind: memory, duration: 100ms, every: 400ms}", busy);
    let metrics = rig.agent.scrape_until("skipped runs", |metrics| {
        metrics.get("sessions_total", &[("result", "skipped")]) >= 2.0
    });
    assert_eq!(
        (
            metrics.runs("memory"),
            metrics.get("sessions_total", &[("result", "failed")]),
            metrics.state("memory")
        ),
        (0.0, 0.0, "degraded".into())
    );
    *rig.machine.refuse.lock() = |_| None;
    rig.agent.scrape_until("a run", |metrics| {
        metrics.runs("memory") > 0.0 && metrics.state("memory") == "ok"
    });
    until("all to be closed", || {
        rig.machine.events(|_| true).is_empty()
    });
}

#[test]
fn a_host_without_a_mechanism_says_why() {
    let kpti = Tree::arm(1, capture::MIDR);
    kpti.file(
        "sys/devices/system/cpu/vulnerabilities/meltdown",
        "Mitigation: PTI",
    );
    let without_kaslr = Tree::arm(1, capture::MIDR);
    without_kaslr.file("proc/cmdline", "ro nokaslr\n");
    const NEOVERSE_V2: u64 = 0x410F_D4F0;
    for (tree, reason) in [
        (kpti, "KPTI is on"),
        (Tree::arm(1, capture::MIDR), "KASLR forces it"),
        (Tree::arm(1, KUNPENG_920), "KASLR forces it"),
        (without_kaslr, "its driver is not loaded"),
        (Tree::arm(1, NEOVERSE_V2), "its driver is not loaded"),
        (Tree::new("0", "flags\t: hypervisor\n"), "virtual machine"),
    ] {
        let rig = Rig::new(tree, "{kind: memory}", |_| ());
        assert!(
            rig.agent.scrape().state("memory") == "unsupported"
                && rig.agent.problems().contains(reason),
            "{}",
            rig.agent.problems()
        );
    }
}
