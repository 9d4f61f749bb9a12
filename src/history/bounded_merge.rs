//! A merge of any number of runs, which grows coarser where it would grow too large.

use super::coarsen::coarsen;
use super::compact::CompactRun;
use super::filter::Filter;
use super::merge::Merge;
use super::merged_tables::Addresses;
use crate::model::FinishedRun;

/// A merge that has grown to this is made coarser.
const MAX_BYTES: usize = 16 << 20;
/// Adding up takes a sort of all rows, so it waits until the merge is past its limit by one part in so many.
const PARTS_PAST_LIMIT: usize = 4;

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

    /// Adds what a filter lets through of a later run.
    pub fn add(&mut self, run: &FinishedRun, filter: &Filter) {
        let mut run = CompactRun::of(run);
        filter.narrow_run(&mut run);
        self.add_compact(run);
    }

    pub(super) fn add_compact(&mut self, run: CompactRun) {
        let mut merge = match self.merge.take() {
            Some(mut merge) => {
                merge.add(run);
                merge
            }
            None => Merge::of(run, Addresses::Kept),
        };
        if merge.bytes() > self.max_bytes + self.max_bytes / PARTS_PAST_LIMIT {
            merge = self.fit(merge);
        }
        self.merge = Some(merge);
    }

    fn fit(&self, mut merge: Merge) -> Merge {
        merge.add_up_rows();
        if merge.bytes() <= self.max_bytes {
            return merge;
        }
        // The first round takes only addresses, of later runs too. Half of the room is freed, so that this is seldom needed.
        let mut kept = usize::MAX;
        while merge.bytes() > self.max_bytes / 2 && kept > 0 {
            let run = merge.finish();
            kept = kept.min(run.rows.len().max(run.head.measures.len()));
            merge = Merge::of(coarsen(run, kept), Addresses::Dropped);
            kept /= 2;
        }
        merge
    }

    /// `None` if no run was added.
    pub fn finish(mut self) -> Option<FinishedRun> {
        let merge = self.merge.take()?;
        Some(self.fit(merge).finish().expand())
    }
}
