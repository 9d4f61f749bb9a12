//! One or more runs of a session, merged and compressed.

use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::bounded_merge::BoundedMerge;
use super::coarsen::{coarsen, kept_to_shrink};
use super::compact::CompactRun;
use super::filter::Filter;
use super::merge::Merge;
use super::merged_tables::Addresses;
use crate::model::{
    ClockGrowth, Detail, FinishedRun, Measure, Method, RunTime, SampleOwner, Text, Value,
};

const FASTEST_LEVEL: i32 = 1;
/// What an interval takes beside its compressed parts: itself, its method and its allocations.
const OVERHEAD: usize = size_of::<Interval>() + 256;

#[derive(Serialize, Deserialize)]
struct Measures {
    owners: Vec<SampleOwner>,
    measures: Vec<Measure>,
    cgroup_times: Vec<(Text, Duration)>,
}

/// It never changes, so a request reads it without asking the store.
pub struct Interval {
    pub method: Method,
    pub time: RunTime,
    pub detail: Detail,
    pub samples: u64,
    /// The weight of all its stacks, or without any, the sum of its histograms.
    pub weight: f64,
    /// The two are apart, since the page asks for the measures far more often.
    stacks: Box<[u8]>,
    measures: Box<[u8]>,
}

fn pack(part: &impl Serialize) -> Box<[u8]> {
    let bytes = postcard::to_allocvec(part).expect("every list knows its length");
    let packed = zstd::bulk::compress(&bytes, FASTEST_LEVEL).expect("the level is valid");
    packed.into()
}

fn unpack<T: DeserializeOwned>(packed: &[u8]) -> T {
    let bytes = zstd::decode_all(packed).expect("`pack` compressed it");
    postcard::from_bytes(&bytes).expect("`pack` encoded it")
}

fn weight_of(run: &CompactRun) -> f64 {
    let Some(ranking) = run.head.method.rankings.first() else {
        let values = run.head.measures.iter().map(|measure| &measure.value);
        let histograms = values.filter(|value| matches!(value, Value::Histogram(_)));
        return histograms.map(Value::sum).sum();
    };
    let weights = run.rows.iter().map(|one| one.weights[ranking.column]);
    weights.map(|weight| weight as f64).sum()
}

impl Interval {
    fn of(whole: &CompactRun) -> Self {
        let run = &whole.head;
        let stacks = (
            &run.owners,
            &run.contended_lines,
            &whole.tables,
            &whole.rows,
        );
        let times = run.cgroup_times.cgroups.iter();
        let measures = Measures {
            owners: run.owners.clone(),
            measures: run.measures.clone(),
            cgroup_times: times
                .map(|(path, growth)| (path.clone(), growth.during))
                .collect(),
        };
        Self {
            method: run.method.clone(),
            time: run.time,
            detail: run.detail,
            samples: run.samples,
            weight: weight_of(whole),
            stacks: pack(&stacks),
            measures: pack(&measures),
        }
    }

    /// As detailed as fits in so many bytes. With nothing left to drop it may be larger.
    pub(super) fn within(mut run: CompactRun, max_bytes: usize) -> Self {
        let mut interval = Self::of(&run);
        let mut kept = run.rows.len().max(run.head.measures.len());
        while interval.bytes() > max_bytes && kept > 0 {
            // The first round takes only addresses.
            if run.head.detail == Detail::Coarse {
                // A round costs several merges, so it aims low enough that one nearly always does.
                kept = kept.min(kept_to_shrink(&run)) * max_bytes / interval.bytes() * 3 / 4;
            }
            run = coarsen(run, kept);
            interval = Self::of(&run);
        }
        interval
    }

    /// This one and the next as one.
    pub(super) fn joined(&self, next: &Self, max_bytes: usize) -> Self {
        // The two together are no smaller than either.
        let addresses = if self.bytes().max(next.bytes()) > max_bytes {
            Addresses::Dropped
        } else {
            Addresses::Kept
        };
        let mut merge = Merge::of(self.run(), addresses);
        merge.add(next.run());
        Self::within(merge.finish(), max_bytes)
    }

    pub fn bytes(&self) -> usize {
        OVERHEAD + self.stacks.len() + self.measures.len()
    }

    /// The run without its stacks and measures.
    fn totals(&self) -> CompactRun {
        let head = FinishedRun {
            method: self.method.clone(),
            time: self.time,
            detail: self.detail,
            samples: self.samples,
            ..FinishedRun::default()
        };
        CompactRun {
            head,
            ..CompactRun::default()
        }
    }

    fn unpack_stacks(&self, run: &mut CompactRun) {
        let CompactRun { head, tables, rows } = run;
        (head.owners, head.contended_lines, *tables, *rows) = unpack(&self.stacks);
    }

    fn unpack_measures(&self, run: &mut FinishedRun) {
        let part: Measures = unpack(&self.measures);
        // Both parts have the same list.
        run.owners = part.owners;
        run.measures = part.measures;
        for (path, during) in part.cgroup_times {
            let before = Duration::ZERO;
            let growth = ClockGrowth { before, during };
            run.cgroup_times.cgroups.insert(path, growth);
        }
    }

    pub(super) fn run(&self) -> CompactRun {
        let mut run = self.totals();
        self.unpack_stacks(&mut run);
        self.unpack_measures(&mut run.head);
        run
    }
}

/// The intervals whose weights add up with the last one's. A reload may have changed the session's event.
fn like_the_last(intervals: &[Arc<Interval>]) -> &[Arc<Interval>] {
    let mut stretches = intervals.chunk_by(|one, next| one.method.is_like(&next.method));
    stretches.next_back().unwrap_or_default()
}

/// The stacks that a filter lets through, as one run. `None` if there are no intervals.
pub fn merge_stacks(intervals: &[Arc<Interval>], filter: &Filter) -> Option<FinishedRun> {
    let mut merge = BoundedMerge::default();
    for interval in like_the_last(intervals) {
        let mut run = interval.totals();
        interval.unpack_stacks(&mut run);
        filter.narrow_run(&mut run);
        merge.add_compact(run);
    }
    merge.finish()
}

/// The measures and the cgroups' times, as one run. `None` if there are no intervals.
pub fn merge_measures(intervals: &[Arc<Interval>]) -> Option<FinishedRun> {
    let mut merge = BoundedMerge::default();
    for interval in like_the_last(intervals) {
        let mut run = interval.totals();
        interval.unpack_measures(&mut run.head);
        merge.add_compact(run);
    }
    merge.finish()
}
