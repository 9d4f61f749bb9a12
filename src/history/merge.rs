//! Adds runs up, so that each distinct stack and measure is there once.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::coarsen::coarsen;
use crate::model::{
    BlockReason, ContendedLine, Detail, Family, FinishedRun, Frame, FrameTable, Labels, LevelWaits,
    Map, Measure, OwnerId, SampleOwner, StackSamples, Thread, Value, add_weights,
};

/// What a frame takes with its key in the table, its strings and its share of a function.
const FRAME_BYTES: usize = 448;
/// A merge that has grown to this is made coarser.
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Addresses {
    Kept,
    /// Frames become their functions.
    Dropped,
}

#[derive(PartialEq, Eq, Hash)]
struct SamplesKey {
    owner: OwnerId,
    /// An index into [`Merge::threads`].
    thread: Option<u32>,
    /// An index into [`Merge::stacks`].
    stack: u32,
    own: u32,
    reason: Option<BlockReason>,
}

fn add_samples(total: &mut StackSamples, more: &StackSamples) {
    add_weights(&mut total.weights, &more.weights);
    match (&total.levels, &more.levels) {
        (_, None) => {}
        (None, Some(more)) => total.levels = Some(more.clone()),
        (Some(so_far), Some(more)) => {
            let mut both = LevelWaits::default();
            both.add(so_far);
            both.add(more);
            total.levels = both.to_sparse();
        }
    }
}

/// The indexes that one run's functions and frames have in a merge, as far as they have been met.
struct Renumbering<'a> {
    run: &'a FinishedRun,
    addresses: Addresses,
    functions: Vec<Option<u32>>,
    frames: Vec<Option<u32>>,
}

impl<'a> Renumbering<'a> {
    fn new(run: &'a FinishedRun, addresses: Addresses) -> Self {
        Self {
            run,
            addresses,
            functions: vec![None; run.functions.len()],
            frames: vec![None; run.frames.len()],
        }
    }

    fn frame(&mut self, index: u32, table: &mut FrameTable) -> u32 {
        *self.frames[index as usize].get_or_insert_with(|| {
            let frame = &self.run.frames[index as usize];
            let function = frame.function as usize;
            let function = *self.functions[function]
                .get_or_insert_with(|| table.add_function(self.run.functions[function].clone()));
            let frame = match self.addresses {
                Addresses::Kept => frame.clone(),
                Addresses::Dropped => frame.whole_function(),
            };
            table.add_frame(Frame { function, ..frame })
        })
    }
}

#[derive(PartialEq, Eq, Hash)]
struct MeasureKey {
    owner: Option<OwnerId>,
    victim: Option<OwnerId>,
    family: Family,
    labels: Labels,
}

/// It keeps only the frames and owners that are used, and tells no CPUs apart.
pub struct Merge {
    /// All but what the other fields hold.
    whole: FinishedRun,
    addresses: Addresses,
    table: FrameTable,
    owners: IndexSet<SampleOwner, RandomState>,
    threads: IndexSet<Arc<Thread>, RandomState>,
    last_thread: usize,
    stacks: IndexSet<Arc<[u32]>, RandomState>,
    /// Indexes into the stacks of `whole`.
    samples: Map<SamplesKey, u32>,
    measures: IndexMap<MeasureKey, Value, RandomState>,
    stack_bytes: usize,
}

impl Merge {
    pub fn of(first: &FinishedRun, addresses: Addresses) -> Self {
        let mut whole = FinishedRun {
            method: first.method.clone(),
            ..FinishedRun::default()
        };
        whole.time.start = first.time.start;
        if addresses == Addresses::Dropped {
            whole.detail = Detail::Coarse;
        }
        let mut merge = Self {
            whole,
            addresses,
            table: FrameTable::default(),
            owners: IndexSet::from_iter([SampleOwner::default()]),
            threads: IndexSet::default(),
            last_thread: 0,
            stacks: IndexSet::default(),
            samples: Map::default(),
            measures: IndexMap::default(),
            stack_bytes: 0,
        };
        merge.add(first);
        merge
    }

    fn owner(&mut self, run: &FinishedRun, id: OwnerId) -> OwnerId {
        let owner = SampleOwner {
            cgroup: run.owners[id.index()].cgroup.clone(),
            processor: None,
        };
        OwnerId(self.owners.insert_full(owner).0 as u32)
    }

    fn thread(&mut self, thread: &Arc<Thread>) -> u32 {
        // A thread's stacks often follow each other.
        if self.threads.get_index(self.last_thread) != Some(thread) {
            let known = self.threads.get_index_of(thread);
            self.last_thread = known.unwrap_or_else(|| self.threads.insert_full(thread.clone()).0);
        }
        self.last_thread as u32
    }

    fn stack(&mut self, frames: &[u32]) -> u32 {
        let known = self.stacks.get_index_of(frames);
        known.unwrap_or_else(|| self.stacks.insert_full(frames.into()).0) as u32
    }

    /// Makes room for so many more stacks.
    pub fn reserve(&mut self, stacks: usize) {
        self.samples.reserve(stacks);
        self.whole.stacks.reserve(stacks);
    }

    /// Adds stacks whose frames and owners are those of `run`.
    pub fn add_stacks<'a>(
        &mut self,
        run: &FinishedRun,
        stacks: impl IntoIterator<Item = Cow<'a, StackSamples>>,
    ) {
        let mut renumbering = Renumbering::new(run, self.addresses);
        let mut owners = vec![None; run.owners.len()];
        let mut frames = Vec::new();
        for samples in stacks {
            let mut renumber = |index: &u32| renumbering.frame(*index, &mut self.table);
            frames.clear();
            frames.extend(samples.stack.iter().map(&mut renumber));
            let key = SamplesKey {
                own: renumber(&samples.own),
                stack: self.stack(&frames),
                reason: samples.reason,
                owner: *owners[samples.owner.index()]
                    .get_or_insert_with(|| self.owner(run, samples.owner)),
                thread: samples.thread.as_ref().map(|thread| self.thread(thread)),
            };
            let all = &mut self.whole.stacks;
            match self.samples.entry(key) {
                Entry::Occupied(known) => add_samples(&mut all[*known.get() as usize], &samples),
                Entry::Vacant(new) => {
                    let key = new.key();
                    all.push(StackSamples {
                        owner: key.owner,
                        thread: key.thread.map(|index| self.threads[index as usize].clone()),
                        stack: self.stacks[key.stack as usize].clone(),
                        own: key.own,
                        reason: key.reason,
                        weights: samples.weights,
                        levels: samples.levels.clone(),
                    });
                    new.insert(all.len() as u32 - 1);
                    self.stack_bytes += samples.bytes();
                }
            }
        }
    }

    fn add_measures(&mut self, run: &FinishedRun) {
        for measure in &run.measures {
            let key = MeasureKey {
                owner: measure.owner.map(|id| self.owner(run, id)),
                victim: measure.victim.map(|id| self.owner(run, id)),
                family: measure.family,
                labels: measure.labels.clone(),
            };
            self.measures
                .entry(key)
                .and_modify(|total| total.add(&measure.value))
                .or_insert_with(|| measure.value.clone());
        }
    }

    /// Adds a later run.
    pub fn add(&mut self, run: &FinishedRun) {
        self.reserve(run.stacks.len());
        self.add_stacks(run, run.stacks.iter().map(Cow::Borrowed));
        self.add_measures(run);
        let whole = &mut self.whole;
        if !run.contended_lines.is_empty() {
            let lines = whole
                .contended_lines
                .drain(..)
                .chain(run.contended_lines.iter().cloned());
            whole.contended_lines = ContendedLine::joined(lines);
        }
        whole.samples += run.samples;
        whole.time.extend(&run.time);
        whole.detail = whole.detail.max(run.detail);
        for (path, growth) in &run.cgroup_times.cgroups {
            if !growth.during.is_zero() {
                let total = whole.cgroup_times.cgroups.entry(path.clone()).or_default();
                total.during += growth.during;
            }
        }
    }

    fn bytes(&self) -> usize {
        const MEASURE_BYTES: usize = 1024;
        const THREAD_BYTES: usize = 160;
        self.stack_bytes
            + self.table.frame_count() * FRAME_BYTES
            + self.threads.len() * THREAD_BYTES
            + self.measures.len() * MEASURE_BYTES
    }

    pub fn finish(self) -> FinishedRun {
        let mut whole = self.whole;
        self.table.move_into(&mut whole);
        whole.owners = self.owners.into_iter().collect();
        whole.stacks.shrink_to_fit();
        for (key, value) in self.measures {
            whole.measures.push(Measure {
                owner: key.owner,
                victim: key.victim,
                family: key.family,
                labels: key.labels,
                value,
            });
        }
        whole
    }
}

/// A merge of any number of runs, which grows coarser where it would grow too large.
pub struct BoundedMerge {
    merge: Option<Merge>,
    max_bytes: usize,
}

impl Default for BoundedMerge {
    fn default() -> Self {
        Self::within(MAX_BYTES)
    }
}

impl BoundedMerge {
    pub fn within(max_bytes: usize) -> Self {
        Self {
            merge: None,
            max_bytes,
        }
    }

    /// Adds a later run.
    pub fn add(&mut self, run: &FinishedRun) {
        let mut merge = match self.merge.take() {
            Some(mut merge) => {
                merge.add(run);
                merge
            }
            None => Merge::of(run, Addresses::Kept),
        };
        if merge.bytes() > self.max_bytes {
            // The first round takes only addresses, of later runs too. Half of the room is freed, so that this is seldom needed.
            let mut kept = merge.samples.len().max(merge.measures.len());
            while merge.bytes() > self.max_bytes / 2 && kept > 0 {
                merge = Merge::of(&coarsen(merge.finish(), kept), Addresses::Dropped);
                kept /= 2;
            }
        }
        self.merge = Some(merge);
    }

    /// `None` if no run was added.
    pub fn finish(self) -> Option<FinishedRun> {
        self.merge.map(Merge::finish)
    }
}
