//! `branch`: the branches that the hardware recorded before each sample, counted for the function that took them.

use std::io;

use perf_event_open_sys::bindings::*;
use rustix::io::Errno;

use super::{Kind, Needs, cpu};
use crate::config::{BranchFilter, Session, SessionKind};
use crate::decode::record::{CpuMode, Sample};
use crate::host::Chip;
use crate::model::{Attr, Flag, FoldedValue, Method, Problem, Ranking, SAMPLES, SampleType};
use crate::sample::decoder::{Decoder, Postponed, Sampler, Sink};
use crate::sample::plan::{Plan, Setup};
use crate::sample::recording::Recorded;
use crate::sample::tally::WEIGHT;

/// A sample with 32 branches is about this many times as large as one without.
const SIZE_FACTOR: u64 = 13;
/// A bit of a branch's flags.
const MISPREDICTED: u64 = 1;
/// The flags also say whether the branch was on a path that was speculated and then thrown away.
const SPECULATION_SHIFT: u32 = 24;
const SPECULATION_MASK: u64 = 3;
/// Zen 3 samples branches only by this event, that of taken ones, and only at a fixed period.
const ZEN3_EVENT: &str = "cpu/event=0xc4,name=branch-brs/";
const ZEN3_PERIOD: u64 = 1_000_003;
const PRIVILEGE_LEVELS: u32 =
    PERF_SAMPLE_BRANCH_USER | PERF_SAMPLE_BRANCH_KERNEL | PERF_SAMPLE_BRANCH_HV;

pub struct Branch;

impl Kind for Branch {
    fn word(&self) -> SessionKind {
        SessionKind::Branch
    }

    fn needs(&self) -> Needs {
        Needs {
            code: true,
            every_record: false,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        let chip = setup.node.host.machine.chip;
        let mut plan = match &setup.settings.event {
            Some(event) => cpu::plan_event(setup, event)?,
            None if chip.is_zen3() => cpu::plan_generic_event(setup, ZEN3_EVENT)?,
            None => cpu::plan_generic_event(setup, "cycles")?,
        };
        for event in &mut plan.events {
            event.attr.branch_sample_type = branch_sample_type(setup.settings).into();
            event.attr = event.attr.sampling(PERF_SAMPLE_BRANCH_STACK);
            if chip.is_zen3() && event.attr.fixed_period().is_none() {
                event.attr = event.attr.without(Flag::Freq);
                event.attr.period = ZEN3_PERIOD;
            }
        }
        let period = plan
            .events
            .first()
            .and_then(|event| event.attr.fixed_period());
        plan.sampler = sampler(&plan.sampler.method.event, period, chip);
        plan.bytes_per_second = plan.bytes_per_second.saturating_mul(SIZE_FACTOR);
        Ok(plan.into())
    }

    fn explain(&self, error: &io::Error, general: Problem) -> Problem {
        if Errno::from_io_error(error) == Some(Errno::OPNOTSUPP)
            && general.cause.contains("lacks it")
        {
            return Problem::unsupported(
                "the CPU does not record these branches",
                "use a CPU with LBR, BRS or BRBE, and a `branch_filter` that it has",
            );
        }
        general
    }

    fn take_event(&self, recorded: &Recorded, attr: &Attr, name: &str) -> Option<Sampler> {
        // The same hardware can keep a call stack instead, whose entries are not the last branches.
        let is_call_stack = attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_CALL_STACK) != 0;
        let chip = Chip::of_amd_cpuid(recorded.metadata.cpuid.as_deref().unwrap_or_default());
        (attr.samples(PERF_SAMPLE_BRANCH_STACK) && !is_call_stack)
            .then(|| sampler(name, attr.fixed_period(), chip))
    }
}

struct BranchDecoder;

impl Decoder for BranchDecoder {
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        let Some(origin) = sink.origin(sample) else {
            return Ok(());
        };
        let sampled = sink.sampled(origin);
        sink.tally.samples += 1;
        let (entries, _) = sample.branches.0.as_chunks::<3>();
        for entry in entries {
            let [from, to, flags] = entry.map(u64::from_le_bytes);
            // The hardware's stack may not be full.
            let is_empty = (from, to) == (0, 0);
            let speculation = flags >> SPECULATION_SHIFT & SPECULATION_MASK;
            if is_empty || speculation == u64::from(PERF_BR_SPEC_WRONG_PATH) {
                continue;
            }
            let mode = if from >> 63 == 1 {
                CpuMode::Kernel
            } else {
                CpuMode::User
            };
            let location = sink.tasks.locate(origin, mode, from);
            let cell = sink.tally.stacks.cell(sampled, &[location]);
            let weights = sink.tally.stacks.weights(cell);
            weights[SAMPLES] += 1;
            weights[WEIGHT] += flags & MISPREDICTED;
        }
        Ok(())
    }
}

fn sampler(event: &str, period: Option<u64>, chip: Chip) -> Sampler {
    let ranking = |by, column| Ranking {
        by,
        column,
        sample_type: SampleType {
            name: by,
            unit: "count",
            folded: FoldedValue::Weight,
        },
    };
    let mut rankings = vec![ranking("taken", SAMPLES)];
    // Zen 3's records do not say which branches were mispredicted.
    if !chip.is_zen3() {
        rankings.push(ranking("mispredicts", WEIGHT));
    }
    let method = Method {
        kind: Branch.word().word(),
        mechanism: "branch-stack",
        event: event.to_owned(),
        period,
        rankings,
        busiest: Some(32),
        ..Method::default()
    };
    Sampler {
        kind: &Branch,
        method,
        decoder: Box::new(BranchDecoder),
    }
}

fn filter_bit(filter: &BranchFilter) -> u32 {
    match filter {
        BranchFilter::Any => PERF_SAMPLE_BRANCH_ANY,
        BranchFilter::AnyCall => PERF_SAMPLE_BRANCH_ANY_CALL,
        BranchFilter::AnyReturn => PERF_SAMPLE_BRANCH_ANY_RETURN,
        BranchFilter::Call => PERF_SAMPLE_BRANCH_CALL,
        BranchFilter::IndirectCall => PERF_SAMPLE_BRANCH_IND_CALL,
        BranchFilter::IndirectJump => PERF_SAMPLE_BRANCH_IND_JUMP,
        BranchFilter::Conditional => PERF_SAMPLE_BRANCH_COND,
        BranchFilter::User => PERF_SAMPLE_BRANCH_USER,
        BranchFilter::Kernel => PERF_SAMPLE_BRANCH_KERNEL,
        BranchFilter::Hypervisor => PERF_SAMPLE_BRANCH_HV,
        BranchFilter::AbortTransaction => PERF_SAMPLE_BRANCH_ABORT_TX,
        BranchFilter::InTransaction => PERF_SAMPLE_BRANCH_IN_TX,
        BranchFilter::NoTransaction => PERF_SAMPLE_BRANCH_NO_TX,
    }
}

fn branch_sample_type(settings: &Session) -> u32 {
    let mut bits = 0;
    for filter in settings.branch_filter.iter().flat_map(|list| list.iter()) {
        bits |= filter_bit(filter);
    }
    // As in perf, levels alone mean any branch at those levels.
    if bits & !PRIVILEGE_LEVELS == 0 {
        bits |= PERF_SAMPLE_BRANCH_ANY;
    }
    bits
}
