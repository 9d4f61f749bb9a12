//! `branch`: the branches that the hardware recorded before each sample, counted for the function that took them.

use perf_event_open_sys::bindings::*;

use super::{Decoder, Lane, Plan, Ranking, Setup, Sink, Style, cpu};
use crate::config::{BranchFilter, SessionKind};
use crate::decode::record::{CpuMode, Sample};
use crate::model::{Attr, Flag, Problem};

struct Branches;

impl Decoder for Branches {
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) {
        let Some(leaf) = sink.owner(sample) else {
            return;
        };
        sink.tally.samples += 1;
        for entry in sample.branches.0.as_chunks::<3>().0 {
            let [from, to, flags] = entry.map(u64::from_le_bytes);
            // The hardware's stack may not be full.
            if (from, to) != (0, 0) {
                let spot = sink.tasks.spot(
                    sample.task,
                    if from >> 63 == 1 {
                        CpuMode::Kernel
                    } else {
                        CpuMode::User
                    },
                    from,
                );
                sink.tally.add(leaf, &[spot], &[1, flags & 1, 0, 0, 0, 0]);
            }
        }
    }
}

fn lane(attr: &Attr, event: &str) -> Lane {
    let ranking = |by, column| Ranking {
        by,
        column,
        weight: (by, "count"),
    };
    let style = Style {
        kind: SessionKind::Branch,
        mechanism: "branch-stack",
        event: event.to_owned(),
        period: (!attr.has(Flag::Freq)).then_some(attr.period),
        rankings: vec![ranking("taken", 0), ranking("mispredicts", 1)],
        busiest: Some(32),
        ..Style::default()
    };
    Lane {
        style,
        decoder: Box::new(Branches),
    }
}

pub fn recorded(attr: &Attr, event: &str) -> Option<Lane> {
    let call_stack = attr.branch_sample_type & u64::from(PERF_SAMPLE_BRANCH_CALL_STACK) != 0;
    (attr.samples(PERF_SAMPLE_BRANCH_STACK) && !call_stack).then(|| lane(attr, event))
}

fn bit(filter: &BranchFilter) -> u32 {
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

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    let mut plan = setup.settings.event.as_ref().map_or_else(
        || cpu::plan_generic(setup, "cycles"),
        |event| cpu::plan_event(setup, event),
    )?;
    let mut filter = setup
        .settings
        .branch_filter
        .iter()
        .flat_map(|list| list.iter())
        .map(bit)
        .fold(0, |all, bit| all | bit);
    // As in perf, levels alone mean any branch at those levels.
    if filter & !(PERF_SAMPLE_BRANCH_USER | PERF_SAMPLE_BRANCH_KERNEL | PERF_SAMPLE_BRANCH_HV) == 0
    {
        filter |= PERF_SAMPLE_BRANCH_ANY;
    }
    for probe in &mut plan.probes {
        probe.attr = Attr {
            branch_sample_type: filter.into(),
            ..probe.attr
        }
        .sampling(PERF_SAMPLE_BRANCH_STACK);
        plan.lane = lane(&probe.attr, &plan.lane.style.event);
    }
    plan.rate *= 13;
    Ok(plan)
}
