//! The events of a `memory` session: Arm SPE, AMD IBS or Intel PEBS, whichever the host has.

use perf_event_open_sys::bindings::*;

use super::hardware::{
    Hardware, LEAST_SPE_PERIOD, Mechanism, SPE_PERIOD_BITS, ibs_contention, spe_contention,
};
use super::{Source, sampler};
use crate::config::{Mode, Operation, RankBy, Session, SpeEvent};
use crate::decode::spe_access::event;
use crate::host::{Chip, Host, Pmu};
use crate::model::{Attr, Flag, Op, Problem};
use crate::sample::plan::{EventPlan, Output, PlannedEvent, Setup};
use crate::syntax::Term;

/// SPE and IBS pick among all operations, of which a core runs some billions a second.
const OPERATION_PERIOD: u64 = 1 << 20;
const OPERATIONS_PER_SECOND: u64 = 4_000_000_000;
/// PEBS picks among the loads that are slower than its threshold.
const LOAD_PERIOD: u64 = 20_011;
const SLOW_LOADS_PER_SECOND: u64 = 100_000_000;
const LOAD_THRESHOLD: u64 = 30;
const LEAST_LOAD_THRESHOLD: u64 = 3;
const SPE_RECORD_BYTES: u64 = 64;
const X86_SAMPLE_BYTES: u64 = 88;
const X86_SAMPLE_BYTES_WITH_STACK: u64 = 320;

fn period(settings: &Session, default: u64) -> u64 {
    settings
        .period
        .as_ref()
        .map_or(default, |period| period.get())
}

fn wants(settings: &Session, operation: Operation, by_default: bool) -> bool {
    match &settings.operations {
        Some(operations) => operations.contains(&operation),
        None => by_default,
    }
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

/// A term without a value is an alias.
fn encode(setup: &Setup, pmu: &Pmu, terms: &[(&str, Option<u64>)]) -> Result<Attr, Problem> {
    let term = |(key, value): &(&str, Option<u64>)| Term {
        key: (*key).to_owned(),
        value: *value,
    };
    let terms: Vec<_> = terms.iter().map(term).collect();
    Ok(setup.resolver.encode(pmu, &terms)?.attr)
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

/// The driver drops the low byte and raises a small period without a word, so it gets one that it will keep.
fn spe_period(settings: &Session, pmus: &[&Pmu]) -> u64 {
    let minimums = pmus.iter().filter_map(|pmu| pmu.capability("min_interval"));
    let least = minimums
        .max()
        .unwrap_or(0)
        .clamp(LEAST_SPE_PERIOD, OPERATION_PERIOD);
    period(settings, OPERATION_PERIOD).clamp(least, u32::MAX.into()) & SPE_PERIOD_BITS
}

fn wanted_events(settings: &Session) -> u64 {
    let wanted = settings.event_filter.iter().flat_map(|list| list.iter());
    wanted.map(event_bit).fold(0, |bits, bit| bits | bit)
}

/// The event bits that all these PMUs can filter by. A kernel that does not say refuses those of later versions of SPE.
fn filterable_events(pmus: &[&Pmu]) -> u64 {
    const IN_EVERY_VERSION: u64 =
        event::RETIRED | event::L1D_REFILL | event::TLB_WALK | event::MISPREDICTED;
    let of_pmu = |pmu: &&Pmu| pmu.capability("event_filter").unwrap_or(IN_EVERY_VERSION);
    pmus.iter()
        .map(of_pmu)
        .fold(u64::MAX, |bits, own| bits & own)
}

fn spe_terms(settings: &Session, event_filter: u64) -> Vec<(&'static str, Option<u64>)> {
    let jitter = settings.jitter.as_ref().is_none_or(|jitter| jitter.value);
    let ranks_by_mispredicts = settings
        .rank_by
        .as_ref()
        .is_some_and(|list| list.contains(&RankBy::Mispredicts));
    let values = [
        ("ts_enable", 1),
        ("jitter", jitter.into()),
        ("load_filter", wants(settings, Operation::Load, true).into()),
        (
            "store_filter",
            wants(settings, Operation::Store, true).into(),
        ),
        (
            "branch_filter",
            wants(settings, Operation::Branch, ranks_by_mispredicts).into(),
        ),
        ("event_filter", event_filter),
        ("min_latency", min_latency(settings).unwrap_or(0)),
    ];
    let set = values.into_iter().filter(|(_, value)| *value != 0);
    set.map(|(key, value)| (key, Some(value))).collect()
}

fn plan_spe(setup: &Setup, pmus: &[&Pmu]) -> Result<EventPlan, Problem> {
    let settings = setup.settings;
    let period = spe_period(settings, pmus);
    let filterable = filterable_events(pmus);
    let terms = spe_terms(settings, wanted_events(settings) & filterable);
    let first_cpu = pmus
        .iter()
        .find_map(|pmu| pmu.cpumask.as_ref()?.iter().next());
    let hardware = Hardware {
        required_events: wanted_events(settings) & !filterable,
        contention: spe_contention(
            first_cpu.and_then(|cpu| setup.node.host.midr(cpu)),
            filterable,
        ),
        ..Hardware::new(Mechanism::Spe, "arm_spe", Some(period))
    };
    let mut events = Vec::new();
    for pmu in pmus {
        let mut attr = with_mode(encode(setup, pmu, &terms)?, settings);
        attr.period = period;
        events.push(PlannedEvent {
            attr,
            cpus: pmu.cpumask.clone(),
            output: Output::Aux {
                counter_bits: pmu.capability("count_size"),
            },
            ..PlannedEvent::default()
        });
    }
    let mut problems = Vec::new();
    if settings.stacks() {
        problems.push(Problem::degraded(
            "SPE records have no call stacks",
            "leave `stacks` out, if a config has it",
        ));
    }
    Ok(EventPlan {
        sampler: sampler(hardware, &[], settings, Source::Live),
        events,
        bytes_per_second: OPERATIONS_PER_SECOND / period * SPE_RECORD_BYTES,
        problems,
        rests: None,
    })
}

/// How IBS or PEBS is to sample.
struct X86Sampling {
    /// It gets its period from here.
    hardware: Hardware,
    period: u64,
    /// What the hardware picks its samples among.
    candidates_per_second: u64,
    events: Vec<PlannedEvent>,
}

impl X86Sampling {
    fn plan(mut self, settings: &Session) -> EventPlan {
        let mut fields =
            PERF_SAMPLE_IP | PERF_SAMPLE_ADDR | PERF_SAMPLE_WEIGHT | PERF_SAMPLE_DATA_SRC;
        let mut sample_bytes = X86_SAMPLE_BYTES;
        if settings.stacks() {
            fields |= PERF_SAMPLE_CALLCHAIN;
            sample_bytes = X86_SAMPLE_BYTES_WITH_STACK;
        }
        for event in &mut self.events {
            event.attr = event.attr.sampling(fields);
            event.attr.period = self.period;
        }
        let needs_spe = |what| {
            Problem::degraded(
                format!("{what} needs SPE, and is ignored"),
                "narrow the session with `when`",
            )
        };
        let mut problems = Vec::new();
        if settings.event_filter.is_some() {
            problems.push(needs_spe("event_filter"));
        }
        if wants(settings, Operation::Branch, false) {
            problems.push(needs_spe("the operation `branch`"));
        }
        self.hardware.period = Some(self.period);
        EventPlan {
            sampler: sampler(
                self.hardware,
                &[Op::Load, Op::Store],
                settings,
                Source::Live,
            ),
            events: self.events,
            rests: None,
            bytes_per_second: self.candidates_per_second / self.period * sample_bytes,
            problems,
        }
    }
}

/// Kernels before 6.14 refuse every exclude bit, so modes are told apart by the decoder.
fn plan_ibs(setup: &Setup, pmu: &Pmu) -> Result<EventPlan, Problem> {
    // With `cnt_ctl` the period counts operations, and without it cycles.
    let mut terms = Vec::new();
    if pmu.has_field("cnt_ctl") {
        terms.push(("cnt_ctl", Some(1)));
    }
    let sampling = X86Sampling {
        hardware: Hardware {
            contention: ibs_contention(setup.node.host.machine.chip),
            ..Hardware::new(Mechanism::Ibs, "ibs_op", None)
        },
        // The driver refuses a period outside these bounds, or with any of its four low bits set.
        period: period(setup.settings, OPERATION_PERIOD).clamp(0x90, 0x7FF_FFF0) & !0xF,
        candidates_per_second: OPERATIONS_PER_SECOND,
        events: vec![PlannedEvent {
            attr: encode(setup, pmu, &terms)?,
            ..PlannedEvent::default()
        }],
    };
    Ok(sampling.plan(setup.settings))
}

fn precise_event(
    setup: &Setup,
    pmu: &Pmu,
    terms: &[(&str, Option<u64>)],
) -> Result<PlannedEvent, Problem> {
    Ok(PlannedEvent {
        attr: with_mode(encode(setup, pmu, terms)?, setup.settings).with_precise(2),
        cpus: pmu.cpus.clone(),
        ..PlannedEvent::default()
    })
}

fn plan_pebs(setup: &Setup, pmus: &[&Pmu]) -> Result<EventPlan, Problem> {
    let settings = setup.settings;
    let threshold = min_latency(settings)
        .unwrap_or(LOAD_THRESHOLD)
        .max(LEAST_LOAD_THRESHOLD);
    let mut hardware = Hardware::new(Mechanism::Pebs, "mem-loads", None);
    let mut events = Vec::new();
    for pmu in pmus {
        if wants(settings, Operation::Load, true) {
            let mut loads = precise_event(
                setup,
                pmu,
                &[("mem-loads", None), ("ldlat", Some(threshold))],
            )?;
            // Cores that have this event report latencies only in its group.
            if pmu.alias("mem-loads-aux").is_some() {
                loads.leader = Some(with_mode(
                    encode(setup, pmu, &[("mem-loads-aux", None)])?,
                    settings,
                ));
            }
            events.push(loads);
            hardware.operations.push(Op::Load);
        }
        if wants(settings, Operation::Store, false) {
            events.push(precise_event(setup, pmu, &[("mem-stores", None)])?);
            hardware.operations.push(Op::Store);
        }
    }
    let sampling = X86Sampling {
        hardware,
        period: period(settings, LOAD_PERIOD),
        candidates_per_second: SLOW_LOADS_PER_SECOND,
        events,
    };
    Ok(sampling.plan(settings))
}

fn why_none(host: &Host) -> Problem {
    let (cause, remedy) = match host.machine.chip {
        _ if host.machine.virtualized => (
            "this virtual machine has no SPE, IBS or PEBS",
            "use a bare-metal instance",
        ),
        Chip::Arm { .. } if host.kpti() => (
            "KPTI is on, and the SPE driver does not load with it",
            "boot with kpti=off, if this CPU is safe without",
        ),
        Chip::Arm { .. } if host.may_have_kpti_for_kaslr() => (
            "KPTI is most likely on, whatever sysfs says: KASLR forces it on this CPU, and the SPE driver does not load with it",
            "look for KPTI in `dmesg`, and boot with kpti=off; then run `modprobe arm_spe_pmu`, and enable SPE in the firmware",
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

pub fn plan(setup: &Setup) -> Result<EventPlan, Problem> {
    let pmus = setup.node.host.pmus();
    let spe: Vec<_> = pmus
        .iter()
        .filter(|pmu| pmu.name.starts_with("arm_spe_"))
        .collect();
    if !spe.is_empty() {
        return plan_spe(setup, &spe);
    }
    if let Some(ibs) = pmus.iter().find(|pmu| pmu.name == "ibs_op") {
        return plan_ibs(setup, ibs);
    }
    let has_pebs = |pmu: &&Pmu| pmu.is_core() && pmu.alias("mem-loads").is_some();
    let pebs: Vec<_> = pmus.iter().filter(has_pebs).collect();
    if !pebs.is_empty() {
        return plan_pebs(setup, &pebs);
    }
    Err(why_none(&setup.node.host))
}
