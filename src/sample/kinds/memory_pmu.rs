//! The events of a `memory` session: Arm SPE, AMD IBS or Intel PEBS, whichever the host has.

use perf_event_open_sys::bindings::*;

use super::{Plan, Probe, Setup, memory};
use crate::config::{Mode, Operation, Session, SpeEvent};
use crate::decode::spe_access::event;
use crate::host::{Chip, Host, Pmu};
use crate::model::{Attr, Flag, Op, Problem};
use crate::syntax::Term;

/// SPE and IBS pick among all operations, of which a core runs some billions a second.
const OPERATION_PERIOD: u64 = 1 << 20;
const OPERATIONS_A_SECOND: u64 = 4_000_000_000;
/// PEBS picks among the loads that are slower than its threshold.
const LOAD_PERIOD: u64 = 20_011;
const LOAD_THRESHOLD: u64 = 30;

fn period(settings: &Session, default: u64) -> u64 {
    settings
        .period
        .as_ref()
        .map_or(default, |period| period.get())
}

fn wants(settings: &Session, operation: Operation, by_default: bool) -> bool {
    settings
        .operations
        .as_ref()
        .map_or(by_default, |list| list.contains(&operation))
}

fn min_latency(settings: &Session) -> Option<u64> {
    settings.min_latency.as_ref().map(|min| min.value.into())
}

fn with_mode(attr: Attr, settings: &Session) -> Attr {
    match settings.mode.as_deref() {
        Some(Mode::User) => attr.with(&[Flag::ExcludeKernel]),
        Some(Mode::Kernel) => attr.with(&[Flag::ExcludeUser]),
        _ => attr,
    }
}

fn encode(setup: &Setup, pmu: &Pmu, terms: &[(&str, Option<u64>)]) -> Result<Attr, Problem> {
    let terms: Vec<_> = terms
        .iter()
        .map(|(key, value)| Term {
            key: (*key).to_owned(),
            value: *value,
        })
        .collect();
    setup
        .resolver
        .encode(pmu, &terms)
        .map(|resolved| resolved.attr)
}

fn event_bit(wanted: &SpeEvent) -> u64 {
    match wanted {
        SpeEvent::Retired => event::RETIRED,
        SpeEvent::L1dRefill => event::L1D_REFILL,
        SpeEvent::TlbWalk => event::TLB_WALK,
        SpeEvent::NotTaken => event::NOT_TAKEN,
        SpeEvent::Mispredicted => event::MISPREDICTED,
        SpeEvent::LlcMiss => event::LLC_MISS,
        SpeEvent::Remote => event::REMOTE,
        SpeEvent::Misaligned => event::MISALIGNED,
    }
}

fn spe(setup: &Setup, pmus: &[&Pmu]) -> Result<Plan, Problem> {
    let settings = setup.settings;
    let least = pmus
        .iter()
        .filter_map(|pmu| pmu.capability("min_interval"))
        .max()
        .unwrap_or(0)
        .clamp(256, 1 << 20);
    // The driver drops the low byte and raises a small period without a word, so it gets one that it will keep.
    let period = period(settings, OPERATION_PERIOD).clamp(least, 0xFFFF_FF00) & !0xFF;
    let by_mispredicts = settings
        .rank_by
        .as_ref()
        .is_some_and(|list| list.contains(&crate::config::RankBy::Mispredicts));
    let terms = [
        ("ts_enable", 1),
        (
            "jitter",
            settings
                .jitter
                .as_ref()
                .is_none_or(|jitter| jitter.value)
                .into(),
        ),
        ("load_filter", wants(settings, Operation::Load, true).into()),
        (
            "store_filter",
            wants(settings, Operation::Store, true).into(),
        ),
        (
            "branch_filter",
            wants(settings, Operation::Branch, by_mispredicts).into(),
        ),
        (
            "event_filter",
            settings
                .event_filter
                .iter()
                .flat_map(|list| list.iter())
                .map(event_bit)
                .fold(0, |all, bit| all | bit),
        ),
        ("min_latency", min_latency(settings).unwrap_or(0)),
    ];
    let terms: Vec<_> = terms
        .into_iter()
        .filter(|term| term.1 != 0)
        .map(|(key, value)| (key, Some(value)))
        .collect();
    let probe = |pmu: &&Pmu| {
        let attr = with_mode(
            Attr {
                period,
                ..encode(setup, pmu, &terms)?
            },
            settings,
        );
        Ok(Probe {
            attr,
            cpus: pmu.cpumask.clone(),
            spe: Some(pmu.capability("count_size")),
            ..Probe::default()
        })
    };
    let probes = pmus.iter().map(probe).collect::<Result<_, Problem>>()?;
    let problems = settings
        .stacks()
        .then(|| Problem::degraded("SPE records have no call stacks", "remove `stacks`"))
        .into_iter()
        .collect();
    Ok(Plan {
        lane: memory::lane("spe", "arm_spe", Some(period), &[], settings),
        probes,
        rate: OPERATIONS_A_SECOND / period * 64,
        problems,
    })
}

fn x86_plan(
    setup: &Setup,
    (mechanism, event): (&'static str, &str),
    period: u64,
    mut probes: Vec<Probe>,
    rate: u64,
) -> Plan {
    let settings = setup.settings;
    let fields = PERF_SAMPLE_IP
        | PERF_SAMPLE_WEIGHT
        | PERF_SAMPLE_DATA_SRC
        | if settings.stacks() {
            PERF_SAMPLE_CALLCHAIN
        } else {
            0
        };
    probes.iter_mut().for_each(|probe| {
        probe.attr = Attr {
            period,
            ..probe.attr
        }
        .sampling(fields)
    });
    let only_spe = [
        (settings.event_filter.is_some(), "event_filter"),
        (
            wants(settings, Operation::Branch, false),
            "the operation `branch`",
        ),
    ];
    let problems = only_spe
        .iter()
        .filter(|(asked, _)| *asked)
        .map(|(_, what)| {
            Problem::degraded(
                format!("{what} needs SPE, and is ignored"),
                "narrow the session with `when`",
            )
        });
    let lane = memory::lane(
        mechanism,
        event,
        Some(period),
        &[Op::Load, Op::Store],
        settings,
    );
    Plan {
        lane,
        probes,
        rate: rate * if settings.stacks() { 320 } else { 80 },
        problems: problems.collect(),
    }
}

/// Kernels before 6.14 refuse every exclude bit, so modes are told apart by the decoder.
fn ibs(setup: &Setup, pmu: &Pmu) -> Result<Plan, Problem> {
    let period = period(setup.settings, OPERATION_PERIOD).clamp(0x90, 0x7FF_FFF0) & !0xF;
    let attr = encode(
        setup,
        pmu,
        if pmu.has_field("cnt_ctl") {
            &[("cnt_ctl", Some(1))]
        } else {
            &[]
        },
    )?;
    Ok(x86_plan(
        setup,
        ("ibs", "ibs_op"),
        period,
        vec![Probe {
            attr,
            ..Probe::default()
        }],
        OPERATIONS_A_SECOND / period,
    ))
}

fn pebs(setup: &Setup, pmus: &[&Pmu]) -> Result<Plan, Problem> {
    let (settings, mut probes) = (setup.settings, Vec::new());
    for pmu in pmus {
        let mut add = |terms: &[_], leader: Option<Attr>| {
            let attr = with_mode(encode(setup, pmu, terms)?, settings).with_precise(2);
            probes.push(Probe {
                attr,
                cpus: pmu.cpus.clone(),
                leader: leader.map(|leader| with_mode(leader, settings)),
                ..Probe::default()
            });
            Ok::<_, Problem>(())
        };
        if wants(settings, Operation::Load, true) {
            let leader = pmu
                .alias("mem-loads-aux")
                .map(|_| encode(setup, pmu, &[("mem-loads-aux", None)]))
                .transpose()?;
            add(
                &[
                    ("mem-loads", None),
                    (
                        "ldlat",
                        Some(min_latency(settings).unwrap_or(LOAD_THRESHOLD).max(3)),
                    ),
                ],
                leader,
            )?;
        }
        if wants(settings, Operation::Store, false) {
            add(&[("mem-stores", None)], None)?;
        }
    }
    let period = period(settings, LOAD_PERIOD);
    Ok(x86_plan(
        setup,
        ("pebs", "mem-loads"),
        period,
        probes,
        100_000_000 / period,
    ))
}

fn why_none(host: &Host) -> Problem {
    let (cause, remedy) = match host.machine.chip {
        _ if host.machine.virtualized => (
            "this virtual machine has no SPE, IBS or PEBS",
            "use a bare-metal instance; runqueue and syscall sessions work here",
        ),
        Chip::Arm { .. } if host.kpti() => (
            "KPTI is on, and the SPE driver does not load with it",
            "boot with kpti=off, if this CPU is safe without",
        ),
        Chip::Arm { .. } => (
            "there is no arm_spe PMU: its driver is not loaded, or the CPU or firmware lacks SPE",
            "run `modprobe arm_spe_pmu`, and enable SPE in the firmware",
        ),
        Chip::Amd { .. } => ("there is no ibs_op PMU", "enable IBS in the firmware"),
        _ => (
            "the CPU's PMU has no mem-loads event",
            "use a CPU with PEBS load latency, IBS or SPE",
        ),
    };
    Problem::unsupported(cause, remedy)
}

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    let pmus = setup.node.host.pmus();
    let those = |test: &dyn Fn(&Pmu) -> bool| {
        Some(pmus.iter().filter(|pmu| test(pmu)).collect::<Vec<_>>())
            .filter(|found| !found.is_empty())
    };
    if let Some(found) = those(&|pmu| pmu.name.starts_with("arm_spe_")) {
        spe(setup, &found)
    } else if let Some(found) = those(&|pmu| pmu.name == "ibs_op") {
        ibs(setup, found[0])
    } else if let Some(found) = those(&|pmu| pmu.is_core() && pmu.alias("mem-loads").is_some()) {
        pebs(setup, &found)
    } else {
        Err(why_none(&setup.node.host))
    }
}
