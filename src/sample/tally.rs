//! What one run has counted so far: samples by stack, and histograms and counters by owner.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::cachelines::CacheLines;
use super::stack_counts::StackCounts;
use crate::model::{
    Drops, FairBudget, Family, Histogram, Labels, Map, Measure, OwnerId, Priority, Scale, Value,
    Weights,
};

const HISTOGRAM_BYTES: usize = 1536;
const COUNTER_BYTES: usize = 160;

/// A kind's own number for one of its series.
pub type Slot = u32;

/// The column of [`Weights`] that [`one_sample`] fills.
pub const WEIGHT: usize = 1;

#[inline]
pub fn one_sample(weight: u64) -> Weights {
    [1, weight, 0, 0, 0, 0]
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct CounterKey {
    owner: OwnerId,
    slot: Slot,
    victim: Option<OwnerId>,
}

pub struct Tally {
    pub samples: u64,
    pub stacks: StackCounts,
    pub dropped: Drops,
    /// Set if the run is to find contended cache lines.
    pub cachelines: Option<CacheLines>,
    histograms: IndexMap<(OwnerId, Slot), Histogram, RandomState>,
    counters: Map<CounterKey, u64>,
    /// For the histograms and counters.
    budget: FairBudget,
}

impl Tally {
    pub fn new(bytes: usize) -> Self {
        Self {
            samples: 0,
            stacks: StackCounts::new(bytes),
            dropped: Drops::default(),
            cachelines: None,
            histograms: IndexMap::default(),
            counters: Map::default(),
            budget: FairBudget::new(bytes),
        }
    }

    /// Whether an owner may have one more histogram or counter. If not, what it measures counts for the node alone.
    #[cold]
    fn admits(&mut self, owner: OwnerId, bytes: usize) -> bool {
        let is_admitted = owner == OwnerId::NODE || self.budget.take(owner, bytes, Priority::Low);
        if !is_admitted {
            self.dropped.add("owner_limit", 1);
        }
        is_admitted
    }

    #[inline]
    pub fn histogram(&mut self, owner: OwnerId, slot: Slot, scale: Scale) -> &mut Histogram {
        self.histogram_and_stacks(owner, slot, scale).0
    }

    /// For samples that count in both.
    #[inline]
    pub fn histogram_and_stacks(
        &mut self,
        mut owner: OwnerId,
        slot: Slot,
        scale: Scale,
    ) -> (&mut Histogram, &mut StackCounts) {
        if let Some(index) = self.histograms.get_index_of(&(owner, slot)) {
            return (&mut self.histograms[index], &mut self.stacks);
        }
        if !self.admits(owner, HISTOGRAM_BYTES) {
            owner = OwnerId::NODE;
        }
        let entry = self.histograms.entry((owner, slot));
        let histogram = entry.or_insert_with(|| Histogram::new(scale));
        (histogram, &mut self.stacks)
    }

    #[inline]
    pub fn count(&mut self, owner: OwnerId, slot: Slot, amount: u64) {
        self.blame(owner, None, slot, amount);
    }

    /// Counts what an owner did to a victim. A cgroup that holds both is not blamed.
    #[inline]
    pub fn blame(&mut self, owner: OwnerId, victim: Option<OwnerId>, slot: Slot, amount: u64) {
        let mut key = CounterKey {
            owner,
            slot,
            victim,
        };
        if let Some(total) = self.counters.get_mut(&key) {
            *total = total.saturating_add(amount);
            return;
        }
        if !self.admits(owner, COUNTER_BYTES) {
            key.owner = OwnerId::NODE;
            key.victim = None;
        }
        let total = self.counters.entry(key).or_default();
        *total = total.saturating_add(amount);
    }

    /// Takes out the histograms and counters. Times are counted in nanoseconds, and become seconds.
    pub fn take_measures(
        &mut self,
        describe: impl Fn(Slot) -> Option<(Family, Labels)>,
    ) -> Vec<Measure> {
        let mut measures = Vec::new();
        for ((owner, slot), histogram) in self.histograms.drain(..) {
            if let Some((family, labels)) = describe(slot) {
                let value = Value::Histogram(histogram.into());
                measures.push(Measure {
                    owner: Some(owner),
                    victim: None,
                    family,
                    labels,
                    value,
                });
            }
        }
        for (key, count) in self.counters.drain() {
            if let Some((family, labels)) = describe(key.slot) {
                let per_unit = if family.unit() == "s" { 1e9 } else { 1.0 };
                let value = Value::Number(count as f64 / per_unit);
                measures.push(Measure {
                    owner: Some(key.owner),
                    victim: key.victim,
                    family,
                    labels,
                    value,
                });
            }
        }
        measures
    }
}
