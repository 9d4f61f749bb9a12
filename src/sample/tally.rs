//! What one run has counted: samples by owner, address and stack, and histograms and counters by owner.

use std::hash::{Hash, Hasher};

use indexmap::IndexMap;

use super::cachelines::CacheLines;
use super::leaves::LeafId;
use super::space::Spot;
use crate::model::{Histogram, Map, Scale};

/// Past these, samples keep their owner and weight, and lose their address or their callers.
const MAX_CELLS: usize = 200_000;
const MAX_STACK_WORDS: usize = 1 << 20;

/// The number of samples, and then weights that mean what the session's kind says.
pub type Weights = [u64; 6];
pub const SAMPLES: usize = 0;
/// The kind's own number for one of its series.
pub type Slot = u32;

/// One sample with one weight.
#[inline]
pub fn weighing(weight: u64) -> Weights {
    [1, weight, 0, 0, 0, 0]
}

#[inline]
pub fn add_weights(total: &mut Weights, more: &Weights) {
    total
        .iter_mut()
        .zip(more)
        .for_each(|(total, more)| *total = total.saturating_add(*more));
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key {
    pub leaf: LeafId,
    /// A value of [`Tally::callers`], or 0 for none.
    pub callers: u32,
    pub spot: Spot,
}

/// Two words take one multiplication.
impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.spot.offset);
        state.write_u64(
            u64::from(self.leaf) << 44 ^ u64::from(self.spot.place) << 24 ^ u64::from(self.callers),
        );
    }
}

#[derive(Default)]
pub struct Tally {
    pub samples: u64,
    pub cells: IndexMap<Key, Weights, foldhash::fast::RandomState>,
    pub callers: Map<Box<[Spot]>, u32>,
    stack_words: usize,
    pub histograms: Map<(LeafId, Slot), Histogram>,
    pub counters: Map<(LeafId, Slot), u64>,
    pub dropped: Map<&'static str, u64>,
    pub cachelines: Option<CacheLines>,
}

impl Tally {
    fn intern(&mut self, callers: &[Spot]) -> u32 {
        if let Some(known) = self.callers.get(callers) {
            return *known;
        }
        if self.stack_words >= MAX_STACK_WORDS || self.cells.len() >= MAX_CELLS {
            self.drop("stack_limit", 1);
            return 0;
        }
        self.stack_words += callers.len();
        let id = self.callers.len() as u32 + 1;
        *self.callers.entry(callers.into()).or_insert(id)
    }

    /// The index of a stack's cell. The stack is the innermost frame first.
    #[inline(always)]
    pub fn cell(&mut self, leaf: LeafId, stack: &[Spot]) -> usize {
        let callers = if stack.len() > 1 {
            self.intern(&stack[1..])
        } else {
            0
        };
        let key = Key {
            leaf,
            callers,
            spot: stack.first().copied().unwrap_or(Spot::UNKNOWN),
        };
        self.cells
            .get_index_of(&key)
            .unwrap_or_else(|| self.new_cell(key))
    }

    #[cold]
    fn new_cell(&mut self, mut key: Key) -> usize {
        if self.cells.len() >= MAX_CELLS {
            key.callers = 0;
            // There is as much room again for addresses without their callers.
            if self.cells.len() >= 2 * MAX_CELLS && !self.cells.contains_key(&key) {
                key.spot = Spot::UNKNOWN;
                self.drop("address_limit", 1);
            }
        }
        let entry = self.cells.entry(key);
        let index = entry.index();
        entry.or_default();
        index
    }

    #[inline]
    pub fn add(&mut self, leaf: LeafId, stack: &[Spot], weights: &Weights) {
        let cell = self.cell(leaf, stack);
        add_weights(&mut self.cells[cell], weights);
    }

    #[inline]
    pub fn histogram(&mut self, leaf: LeafId, slot: Slot, scale: Scale) -> &mut Histogram {
        self.histograms
            .entry((leaf, slot))
            .or_insert_with(|| Histogram::new(scale))
    }

    #[inline]
    pub fn count(&mut self, leaf: LeafId, slot: Slot, amount: u64) {
        let total = self.counters.entry((leaf, slot)).or_default();
        *total = total.saturating_add(amount);
    }

    pub fn drop(&mut self, reason: &'static str, count: u64) {
        let total = self.dropped.entry(reason).or_default();
        *total = total.saturating_add(count);
    }
}
