//! `memory`: which code waits on memory, at which level and for how long. SPE, IBS and PEBS meet here.

use perf_event_open_sys::bindings::*;
use strum::VariantArray;

use super::{Decoder, Lane, Ranking, Recorded, Sink, Style};
use crate::config::{Mode, Operation, RankBy, Session, SessionKind};
use crate::decode::data_source;
use crate::decode::record::{CpuMode, Sample};
use crate::model::{Access, Attr, Family, Flag, Labels, Level, Op, Scale};
use crate::sample::leaves::LeafId;
use crate::sample::space::Spot;
use crate::sample::tally::{Slot, Tally};

const FLAGS: [Family; 5] = [
    Family::MemoryTlbWalks,
    Family::MemoryRemote,
    Family::MemoryContended,
    Family::MemorySaturated,
    Family::MemoryMispredicts,
];
/// The slots are the flags, the operations, and then each operation's levels.
const OPERATIONS: Slot = 8;
const LEVELS: Slot = 16;

/// Counts operations that are like `access`, each with a cell and a latency of its own.
#[inline]
pub fn count(
    tally: &mut Tally,
    leaf: LeafId,
    access: &Access,
    each: impl Iterator<Item = (usize, u64)> + Clone,
) {
    let timed = access.latency.is_some() && matches!(access.op, Op::Load | Op::Store);
    let [missed, walked, mispredicted] =
        [access.llc_miss, access.tlb_walk, access.mispredicted].map(u64::from);
    let mut count = 0;
    for (cell, latency) in each.clone() {
        let weights = [
            1,
            if timed { latency } else { 0 },
            missed,
            walked,
            mispredicted,
            timed.into(),
        ];
        // No weight is over 32 bits, so one run's sums need no check for overflow.
        tally.cells[cell]
            .iter_mut()
            .zip(weights)
            .for_each(|(total, more)| *total = total.wrapping_add(more));
        count += 1;
    }
    tally.samples += count;
    tally.count(leaf, OPERATIONS + access.op as Slot, count);
    let flags = [
        access.tlb_walk,
        access.remote,
        access.contended,
        access.saturated,
        access.mispredicted,
    ];
    (0..)
        .zip(flags)
        .filter(|(_, set)| *set)
        .for_each(|(slot, _)| tally.count(leaf, slot, count));
    if timed {
        let histogram = tally.histogram(
            leaf,
            LEVELS * (1 + access.op as Slot) + access.level as Slot,
            Scale::Cycles,
        );
        each.for_each(|(_, latency)| histogram.record(latency, 1));
    }
}

/// Reads IBS and PEBS samples. IBS filters nothing in hardware, so the settings are applied here.
struct Memory {
    operations: Vec<Op>,
    mode: Mode,
    min_latency: u64,
    stacks: bool,
    stack: Vec<Spot>,
}

impl Decoder for Memory {
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) {
        let mut access = data_source::access(sample.data_source.unwrap_or(0), sample.weight);
        (access.address, access.physical) = (
            (sample.address != 0).then_some(sample.address),
            (sample.physical != 0).then_some(sample.physical),
        );
        let mode = if sample.mode == CpuMode::User {
            Mode::User
        } else {
            Mode::Kernel
        };
        let wanted = self.operations.contains(&access.op)
            && [Mode::All, mode].contains(&self.mode)
            && sample.weight >= self.min_latency;
        if let Some(leaf) = wanted.then(|| sink.owner(sample)).flatten() {
            sink.stack(sample, self.stacks, &mut self.stack);
            let cell = sink.tally.cell(leaf, &self.stack);
            count(
                sink.tally,
                leaf,
                &access,
                std::iter::once((cell, access.latency.unwrap_or(0).into())),
            );
            if let Some((lines, spot)) = sink.tally.cachelines.as_mut().zip(self.stack.first()) {
                lines.add(sample.task.map_or(0, |task| task.pid), *spot, &access);
            }
        }
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        let op = |index: Slot| {
            Op::VARIANTS
                .get(index as usize)
                .map(|op| ("op", <&str>::from(op)))
        };
        Some(match slot {
            ..OPERATIONS => (*FLAGS.get(slot as usize)?, Labels::default()),
            OPERATIONS..LEVELS => (
                Family::MemoryOperations,
                Labels::new(&[op(slot - OPERATIONS)?]),
            ),
            _ => {
                let level = Level::VARIANTS.get((slot % LEVELS) as usize)?;
                (
                    Family::MemoryLatency,
                    Labels::new(&[op(slot / LEVELS - 1)?, ("level", level.into())]),
                )
            }
        })
    }
}

fn ranking(by: RankBy) -> Ranking {
    let (column, unit) = match by {
        RankBy::Samples => (0, "count"),
        RankBy::Latency => (1, "cycles"),
        RankBy::LlcMisses => (2, "count"),
        RankBy::TlbWalks => (3, "count"),
        RankBy::Mispredicts => (4, "count"),
    };
    Ranking {
        by: by.word(),
        column,
        weight: (
            if by == RankBy::Samples {
                "operations"
            } else {
                by.word()
            },
            unit,
        ),
    }
}

/// `operations` are those that count unless the settings say.
pub fn lane(
    mechanism: &'static str,
    event: &str,
    period: Option<u64>,
    operations: &[Op],
    settings: &Session,
) -> Lane {
    let op = |operation: &Operation| match operation {
        Operation::Load => Op::Load,
        Operation::Store => Op::Store,
        Operation::Branch => Op::Branch,
    };
    let mut rankings: Vec<Ranking> = Vec::new();
    for by in settings
        .rank_by
        .as_ref()
        .map_or(&[RankBy::Latency][..], |list| list)
    {
        rankings
            .extend(Some(ranking(*by)).filter(|new| rankings.iter().all(|old| old.by != new.by)));
    }
    let style = Style {
        kind: SessionKind::Memory,
        mechanism,
        event: event.to_owned(),
        period,
        rankings,
        latency: Some((1, 5)),
        zeroed: &FLAGS[..if mechanism == "spe" { 4 } else { 3 }],
        busiest: Some(24),
        ..Style::default()
    };
    let decoder = Memory {
        operations: settings
            .operations
            .as_ref()
            .map_or(operations.to_vec(), |list| list.iter().map(op).collect()),
        mode: settings.mode.as_ref().map_or(Mode::All, |mode| mode.value),
        min_latency: settings
            .min_latency
            .as_ref()
            .map_or(0, |min| min.value.into()),
        stacks: settings.stacks(),
        stack: Vec::new(),
    };
    Lane {
        style,
        decoder: Box::new(decoder),
    }
}

pub(super) fn recorded(recorded: &Recorded, attr: &Attr, event: &str) -> Option<Lane> {
    let mechanism = match recorded.metadata.pmus.get(&attr.pmu).map(|name| &**name) {
        _ if recorded.metadata.spe_pmus.contains(&attr.pmu) => "spe",
        _ if !attr.samples(PERF_SAMPLE_DATA_SRC)
            || !attr.samples(PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT) =>
        {
            return None;
        }
        Some("ibs_op") => "ibs",
        _ => "pebs",
    };
    let period = (!attr.has(Flag::Freq) && attr.period > 1).then_some(if mechanism == "spe" {
        attr.period & !0xFF
    } else {
        attr.period
    });
    Some(lane(
        mechanism,
        event,
        period.filter(|period| *period > 0),
        Op::VARIANTS,
        &(recorded.settings)(SessionKind::Memory),
    ))
}
