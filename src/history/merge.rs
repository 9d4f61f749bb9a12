//! Adds runs up, so that each distinct stack and measure is there once.

use std::borrow::Cow;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::coarsen::coarsen;
use crate::model::{
    BlockReason, ContendedLine, Family, FinishedRun, Frame, FrameTable, Labels, LevelWaits, Map,
    Measure, OwnerId, SampleOwner, SparseWaits, StackSamples, Thread, Value, Weights, add_weights,
};

/// What a frame takes with its key in the table, its strings and its share of a function.
const FRAME_BYTES: usize = 448;
/// A merge that has grown to this is made coarser.
const MAX_BYTES: usize = 16 << 20;

#[derive(PartialEq, Eq, Hash)]
struct StackKey {
    owner: OwnerId,
    /// An index into [`Merge::threads`].
    thread: Option<u32>,
    stack: Arc<[u32]>,
    own: u32,
    reason: Option<BlockReason>,
}

#[derive(Default)]
struct StackSums {
    weights: Weights,
    levels: Option<SparseWaits>,
}

impl StackSums {
    fn add(&mut self, samples: &StackSamples) {
        add_weights(&mut self.weights, &samples.weights);
        match (&self.levels, &samples.levels) {
            (_, None) => {}
            (None, Some(more)) => self.levels = Some(more.clone()),
            (Some(so_far), Some(more)) => {
                let mut both = LevelWaits::default();
                both.add(so_far);
                both.add(more);
                self.levels = both.to_sparse();
            }
        }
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
    table: FrameTable,
    owners: IndexSet<SampleOwner, RandomState>,
    threads: IndexSet<Arc<Thread>, RandomState>,
    last_thread: usize,
    stacks: IndexMap<StackKey, StackSums, RandomState>,
    measures: IndexMap<MeasureKey, Value, RandomState>,
    stack_bytes: usize,
}

impl Merge {
    pub fn of(first: &FinishedRun) -> Self {
        let mut whole = FinishedRun {
            method: first.method.clone(),
            ..FinishedRun::default()
        };
        whole.time.start = first.time.start;
        let mut merge = Self {
            whole,
            table: FrameTable::default(),
            owners: IndexSet::from_iter([SampleOwner::default()]),
            threads: IndexSet::default(),
            last_thread: 0,
            stacks: IndexMap::default(),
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

    /// Adds stacks whose frames and owners are those of `run`.
    pub fn add_stacks<'a>(
        &mut self,
        run: &FinishedRun,
        stacks: impl IntoIterator<Item = Cow<'a, StackSamples>>,
    ) {
        let mut renumbered = vec![None; run.frames.len()];
        let mut owners = vec![None; run.owners.len()];
        // A run without callers has only stacks of one frame, and many cgroups and threads share each.
        let mut lone_frames = Map::<u32, Arc<[u32]>>::default();
        for samples in stacks {
            let mut renumber = |index: &u32| {
                *renumbered[*index as usize].get_or_insert_with(|| {
                    let frame = &run.frames[*index as usize];
                    let function = run.functions[frame.function as usize].clone();
                    let function = self.table.add_function(function);
                    self.table.add_frame(Frame {
                        function,
                        ..frame.clone()
                    })
                })
            };
            let stack = if let [alone] = &*samples.stack {
                let frame = renumber(alone);
                let known = lone_frames.entry(frame);
                known.or_insert_with(|| [frame].into()).clone()
            } else {
                samples.stack.iter().map(&mut renumber).collect()
            };
            let key = StackKey {
                stack,
                own: renumber(&samples.own),
                reason: samples.reason,
                owner: *owners[samples.owner.index()]
                    .get_or_insert_with(|| self.owner(run, samples.owner)),
                thread: samples.thread.as_ref().map(|thread| self.thread(thread)),
            };
            let sums = self.stacks.entry(key).or_insert_with(|| {
                self.stack_bytes += samples.bytes();
                StackSums::default()
            });
            sums.add(&samples);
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
        whole.stacks.reserve_exact(self.stacks.len());
        for (key, sums) in self.stacks {
            whole.stacks.push(StackSamples {
                owner: key.owner,
                thread: key.thread.map(|index| self.threads[index as usize].clone()),
                stack: key.stack,
                own: key.own,
                reason: key.reason,
                weights: sums.weights,
                levels: sums.levels,
            });
        }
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
            None => Merge::of(run),
        };
        if merge.bytes() > self.max_bytes {
            // The first round takes only addresses. Half of the room is freed, so that this is seldom needed.
            let mut kept = merge.stacks.len().max(merge.measures.len());
            while merge.bytes() > self.max_bytes / 2 && kept > 0 {
                merge = Merge::of(&coarsen(merge.finish(), kept));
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
