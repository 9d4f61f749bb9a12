//! `memory`: which code waits on memory, at which level and for how long. SPE, IBS and PEBS meet here.

mod events;
mod hardware;
mod skid;
mod spe;

use perf_event_open_sys::bindings::*;
use strum::VariantArray;

use self::hardware::{
    Hardware, Mechanism, ibs_contention, recorded_spe_period, spe_contention, zeroed,
};
use super::{Kind, Needs};
use crate::config::{Mode, Operation, RankBy, Session, SessionKind};
use crate::decode::data_source;
use crate::decode::record::{CpuMode, Sample};
use crate::host::Chip;
use crate::model::{
    Access, Attr, Family, FoldedValue, Labels, LatencyColumns, Level, Method, Op, OwnerId, Problem,
    Ranking, SAMPLES, SampleType, Scale, Weights,
};
use crate::sample::aux_stream::{AuxSetup, AuxStream};
use crate::sample::decoder::{Decoder, Postponed, Sampler, Sink};
use crate::sample::naming::StackResolver;
use crate::sample::operation_log;
use crate::sample::plan::{Plan, Setup};
use crate::sample::recording::Recorded;
use crate::sample::stack_counts::{CellId, Place, Sampled, StackCounts};
use crate::sample::stacks::read_chain;
use crate::sample::tally::{Slot, Tally, WEIGHT};
use crate::tasks::Location;

/// The columns of [`Weights`].
const LATENCY: usize = WEIGHT;
const LLC_MISSES: usize = 2;
const TLB_WALKS: usize = 3;
const MISPREDICTS: usize = 4;
const WITH_LATENCY: usize = 5;

/// The first slots count the operations that have a flag, in this order.
const FLAG_FAMILIES: [Family; 5] = [
    Family::MemoryTlbWalks,
    Family::MemoryRemote,
    Family::MemoryContended,
    Family::MemorySaturated,
    Family::MemoryMispredicts,
];
/// Then comes a slot for each operation, and then for each operation a block with a slot for each level.
const FIRST_OPERATION_SLOT: Slot = 8;
const LEVEL_SLOTS: Slot = 16;

pub struct Memory;

impl Kind for Memory {
    fn word(&self) -> SessionKind {
        SessionKind::Memory
    }

    fn needs(&self) -> Needs {
        Needs {
            code: true,
            every_record: false,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        Ok(events::plan(setup)?.into())
    }

    fn take_event(&self, recorded: &Recorded, attr: &Attr, name: &str) -> Option<Sampler> {
        let metadata = recorded.metadata;
        let has_accesses = attr.samples(PERF_SAMPLE_DATA_SRC)
            && attr.samples(PERF_SAMPLE_WEIGHT | PERF_SAMPLE_WEIGHT_STRUCT);
        let mechanism = match metadata.pmus.get(&attr.pmu).map(|name| &**name) {
            _ if metadata.spe_pmus.contains(&attr.pmu) => Mechanism::Spe,
            _ if !has_accesses => return None,
            Some("ibs_op") => Mechanism::Ibs,
            _ => Mechanism::Pebs,
        };
        let mut hardware = Hardware::new(mechanism, name, attr.fixed_period());
        match mechanism {
            Mechanism::Spe => {
                hardware.period = hardware
                    .period
                    .and_then(|asked| recorded_spe_period(asked, metadata));
                // A recording does not say whether the chip has the bit for a snoop.
                hardware.contention = spe_contention(metadata.midr(None), 0);
            }
            Mechanism::Ibs => {
                let cpuid = metadata.cpuid.as_deref().unwrap_or_default();
                hardware.contention = ibs_contention(Chip::of_amd_cpuid(cpuid));
            }
            Mechanism::Pebs if name.contains("mem-stores") => hardware.operations = vec![Op::Store],
            Mechanism::Pebs => {}
        }
        // perf writes 1 where the hardware chose the period itself.
        hardware.period = hardware.period.filter(|period| *period > 1);
        Some(sampler(
            hardware,
            Op::VARIANTS,
            &recorded.settings(self.word()),
            Source::Recording,
        ))
    }
}

/// A live run always looks for contended cache lines, and a recording only on request.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    Live,
    Recording,
}

impl Source {
    /// For an operation without callers. A recording keeps every address.
    #[inline(always)]
    fn place(self, stacks: &mut StackCounts, sampled: Sampled, location: Location) -> Place {
        match self {
            Self::Live => stacks.place(sampled, location),
            Self::Recording => Place::Cell(stacks.cell(sampled, &[location])),
        }
    }
}

/// One sampled operation, among others that differ from it only in these.
#[derive(Clone, Copy)]
struct SampledOperation {
    place: Place,
    latency: u64,
}

/// No weight is over 32 bits, so one run's sums need no check for overflow.
#[inline]
fn add_to_cell(stacks: &mut StackCounts, cell: CellId, weights: Weights) {
    for (total, more) in stacks.weights(cell).iter_mut().zip(weights) {
        *total = total.wrapping_add(more);
    }
}

/// Counts operations that are all like `access`.
#[inline]
fn count(
    tally: &mut Tally,
    owner: OwnerId,
    access: &Access,
    operations: impl Iterator<Item = SampledOperation>,
) {
    let has_latency = access.latency.is_some() && matches!(access.op, Op::Load | Op::Store);
    let mut weights = Weights::default();
    weights[SAMPLES] = 1;
    weights[LLC_MISSES] = access.llc_miss.into();
    weights[TLB_WALKS] = access.tlb_walk.into();
    weights[MISPREDICTS] = access.mispredicted.into();
    weights[WITH_LATENCY] = has_latency.into();
    let columns = (weights.iter().rev()).fold(0, |bits, weight| bits << 1 | *weight as u8);
    let logged = |level, latency| operation_log::Operation {
        columns,
        level,
        latency: latency as u16,
    };
    let mut count = 0;
    if has_latency {
        let slot = LEVEL_SLOTS * (1 + access.op as Slot) + access.level as Slot;
        let (histogram, stacks) = tally.histogram_and_stacks(owner, slot, Scale::Cycles);
        for SampledOperation { place, latency } in operations {
            histogram.record(latency, 1);
            match place {
                Place::Cell(cell) => {
                    weights[LATENCY] = latency;
                    add_to_cell(stacks, cell, weights);
                    stacks.levels(cell).record(access.level, latency);
                }
                Place::Log(place) => stacks.log.push(place, logged(Some(access.level), latency)),
            }
            count += 1;
        }
    } else {
        for operation in operations {
            match operation.place {
                Place::Cell(cell) => add_to_cell(&mut tally.stacks, cell, weights),
                Place::Log(place) => tally.stacks.log.push(place, logged(None, 0)),
            }
            count += 1;
        }
    }
    tally.samples += count;
    tally.count(owner, FIRST_OPERATION_SLOT + access.op as Slot, count);
    let flags = [
        access.tlb_walk,
        access.remote,
        access.contended,
        access.saturated,
        access.mispredicted,
    ];
    for (slot, is_set) in (0..).zip(flags) {
        if is_set {
            tally.count(owner, slot, count);
        }
    }
}

/// Reads IBS and PEBS samples. IBS filters nothing in hardware, so the settings are applied here.
struct MemoryDecoder {
    hardware: Hardware,
    source: Source,
    operations: Vec<Op>,
    mode: Mode,
    min_latency: u64,
    has_stacks: bool,
    stack: Vec<Location>,
}

impl MemoryDecoder {
    fn wants(&self, sample: &Sample, access: &Access) -> bool {
        let is_wanted_mode = match self.mode {
            Mode::All => true,
            Mode::User => sample.mode == CpuMode::User,
            Mode::Kernel => sample.mode != CpuMode::User,
        };
        is_wanted_mode && self.operations.contains(&access.op) && sample.weight >= self.min_latency
    }
}

impl Decoder for MemoryDecoder {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        let mut access = data_source::access(sample.data_source.unwrap_or(0), sample.weight);
        if let Some(op) = self.hardware.operations.get(role) {
            access.op = *op;
        }
        access.address = (sample.address != 0).then_some(sample.address);
        access.physical = (sample.physical != 0).then_some(sample.physical);
        if !self.wants(sample, &access) {
            return Ok(());
        }
        let Some(origin) = sink.origin(sample) else {
            return Ok(());
        };
        let own = sink.tasks.locate(origin, sample.mode, sample.ip);
        self.stack.clear();
        self.stack.push(own);
        if self.has_stacks {
            read_chain(sample.callchain, origin, sample, sink, &mut self.stack);
        }
        let sampled = sink.sampled(origin);
        let latency = access.latency.unwrap_or(0).into();
        let stacks = &mut sink.tally.stacks;
        let place = if self.has_stacks || latency > u64::from(u16::MAX) {
            Place::Cell(stacks.cell(sampled, &self.stack))
        } else {
            self.source.place(stacks, sampled, own)
        };
        let operation = SampledOperation { place, latency };
        count(
            sink.tally,
            origin.owner,
            &access,
            std::iter::once(operation),
        );
        if let Some(lines) = &mut sink.tally.cachelines {
            lines.add(origin, own, &access, sink.tasks);
        }
        Ok(())
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        let op_label = |index: Slot| Some(("op", <&str>::from(Op::VARIANTS.get(index as usize)?)));
        match slot {
            ..FIRST_OPERATION_SLOT => Some((*FLAG_FAMILIES.get(slot as usize)?, Labels::default())),
            FIRST_OPERATION_SLOT..LEVEL_SLOTS => {
                let labels = Labels::new(&[op_label(slot - FIRST_OPERATION_SLOT)?]);
                Some((Family::MemoryOperations, labels))
            }
            _ => {
                let level = Level::VARIANTS.get((slot % LEVEL_SLOTS) as usize)?;
                let labels =
                    Labels::new(&[op_label(slot / LEVEL_SLOTS - 1)?, ("level", level.into())]);
                Some((Family::MemoryLatency, labels))
            }
        }
    }

    fn aux_stream(&self, setup: AuxSetup) -> Option<Box<dyn AuxStream>> {
        match self.hardware.mechanism {
            Mechanism::Spe => Some(Box::new(spe::SpeStream::new(
                setup,
                self.hardware.required_events,
                self.source,
            ))),
            Mechanism::Ibs | Mechanism::Pebs => None,
        }
    }

    fn follows_cachelines(&self) -> bool {
        self.source == Source::Live
    }

    fn stack_resolver(&self) -> Option<StackResolver> {
        self.has_stacks.then_some(StackResolver {
            rewrite: skid::keep_agreeing_callers,
            measure: |_| Vec::new(),
        })
    }
}

fn ranking(by: RankBy) -> Ranking {
    let (column, name, unit) = match by {
        RankBy::Samples => (SAMPLES, "operations", "count"),
        RankBy::Latency => (LATENCY, by.word(), "cycles"),
        RankBy::LlcMisses => (LLC_MISSES, by.word(), "count"),
        RankBy::TlbWalks => (TLB_WALKS, by.word(), "count"),
        RankBy::Mispredicts => (MISPREDICTS, by.word(), "count"),
    };
    Ranking {
        by: by.word(),
        column,
        sample_type: SampleType {
            name,
            unit,
            folded: FoldedValue::Weight,
        },
    }
}

fn rankings(settings: &Session) -> Vec<Ranking> {
    let Some(wanted) = &settings.rank_by else {
        return vec![ranking(RankBy::Latency)];
    };
    let mut rankings = Vec::<Ranking>::new();
    for by in wanted.iter() {
        if rankings.iter().all(|known| known.by != by.word()) {
            rankings.push(ranking(*by));
        }
    }
    rankings
}

fn op_of(operation: &Operation) -> Op {
    match operation {
        Operation::Load => Op::Load,
        Operation::Store => Op::Store,
        Operation::Branch => Op::Branch,
    }
}

/// `default_operations` are those that count unless the settings say.
fn sampler(
    hardware: Hardware,
    default_operations: &[Op],
    settings: &Session,
    source: Source,
) -> Sampler {
    let method = Method {
        kind: Memory.word().word(),
        mechanism: hardware.mechanism.into(),
        event: hardware.event.clone(),
        period: hardware.period,
        contention: hardware.contention,
        rankings: rankings(settings),
        latency: Some(LatencyColumns {
            sum: LATENCY,
            count: WITH_LATENCY,
        }),
        zeroed: zeroed(&hardware),
        busiest: Some(24),
        ..Method::default()
    };
    let decoder = MemoryDecoder {
        hardware,
        source,
        operations: match &settings.operations {
            Some(operations) => operations.iter().map(op_of).collect(),
            None => default_operations.to_vec(),
        },
        mode: settings.mode.as_ref().map_or(Mode::All, |mode| mode.value),
        min_latency: settings
            .min_latency
            .as_ref()
            .map_or(0, |min| min.value.into()),
        has_stacks: settings.stacks(),
        stack: Vec::new(),
    };
    Sampler {
        kind: &Memory,
        method,
        decoder: Box::new(decoder),
    }
}
