//! Memory operations at addresses that have no cell, in eight bytes each.
//!
//! A large node's run hits hundreds of thousands of addresses, most of them once or twice. Cells for them all would
//! take forty times this memory, and a name each.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::stack_counts::Sampled;
use super::tally::WEIGHT;
use crate::model::{Level, LevelWaits, SAMPLES, Weights};
use crate::tasks::{Location, ModuleId};

/// What an operation takes in a list that may be half empty, and what a list takes with its key.
const OPERATION_BYTES: usize = 2 * size_of::<Entry>();
const LIST_BYTES: usize = 128;

/// What one sampled operation adds to the counts of its address.
#[derive(Clone, Copy)]
pub struct Operation {
    /// A bit for each column of [`Weights`] that grows by one.
    pub columns: u8,
    /// `None` if it has no latency.
    pub level: Option<Level>,
    /// It goes to the column [`WEIGHT`].
    pub latency: u16,
}

impl Operation {
    pub fn add_to(&self, weights: &mut Weights, levels: &mut LevelWaits) {
        for (column, weight) in weights.iter_mut().enumerate() {
            *weight += u64::from(self.columns >> column & 1);
        }
        if let Some(level) = self.level {
            weights[WEIGHT] += u64::from(self.latency);
            levels.record(level, self.latency.into());
        }
    }
}

#[derive(Clone, Copy)]
pub struct Entry {
    low_offset: u32,
    pub operation: Operation,
}

/// What the entries of one list have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct ListKey {
    sampled: Sampled,
    module: ModuleId,
    high_offset: u32,
}

impl ListKey {
    fn of(sampled: Sampled, location: Location) -> Self {
        Self {
            sampled,
            module: location.module,
            high_offset: (location.offset >> 32) as u32,
        }
    }
}

/// The place of an operation that is yet to be pushed.
#[derive(Clone, Copy)]
pub struct LogPlace {
    list: u32,
    low_offset: u32,
}

/// All of one thread's operations at one address.
pub struct LoggedAddress<'a> {
    pub sampled: Sampled,
    pub location: Location,
    pub entries: &'a [Entry],
}

#[derive(Default)]
pub struct OperationLog {
    lists: IndexMap<ListKey, Vec<Entry>, RandomState>,
    /// The list of the last operation. A thread's operations come in batches.
    last_list: usize,
}

impl OperationLog {
    /// `None` if `take_bytes` refuses what the operation would take.
    #[inline]
    pub fn place(
        &mut self,
        sampled: Sampled,
        location: Location,
        take_bytes: impl FnOnce(usize) -> bool,
    ) -> Option<LogPlace> {
        let key = ListKey::of(sampled, location);
        let known = match self.lists.get_index(self.last_list) {
            Some((last, _)) if *last == key => Some(self.last_list),
            _ => self.lists.get_index_of(&key),
        };
        if !take_bytes(OPERATION_BYTES + known.map_or(LIST_BYTES, |_| 0)) {
            return None;
        }
        self.last_list = known.unwrap_or_else(|| self.lists.insert_full(key, Vec::new()).0);
        Some(LogPlace {
            list: self.last_list as u32,
            low_offset: location.offset as u32,
        })
    }

    #[inline]
    pub fn push(&mut self, place: LogPlace, operation: Operation) {
        self.lists[place.list as usize].push(Entry {
            low_offset: place.low_offset,
            operation,
        });
    }

    pub fn is_empty(&self) -> bool {
        self.lists.is_empty()
    }

    pub fn modules(&self) -> impl Iterator<Item = ModuleId> {
        self.lists.keys().map(|key| key.module)
    }

    /// Brings the operations at each address together.
    pub fn sort(&mut self) {
        for entries in self.lists.values_mut() {
            entries.sort_unstable_by_key(|entry| entry.low_offset);
        }
    }

    /// Once it is sorted. A thread's addresses in one module follow each other in their order.
    pub fn addresses(&self) -> impl Iterator<Item = LoggedAddress<'_>> {
        self.lists.iter().flat_map(|(key, entries)| {
            let by_address = entries.chunk_by(|one, next| one.low_offset == next.low_offset);
            by_address.map(|entries| LoggedAddress {
                sampled: key.sampled,
                location: Location {
                    module: key.module,
                    offset: u64::from(key.high_offset) << 32 | u64::from(entries[0].low_offset),
                },
                entries,
            })
        })
    }

    /// The fewest operations that an address must have, if at most `most` addresses are to be chosen.
    pub fn threshold_for(&self, most: usize) -> usize {
        /// Addresses with this many are always chosen.
        const MANY: usize = 256;
        let mut addresses_with = [0; MANY + 1];
        for address in self.addresses() {
            addresses_with[address.entries.len().min(MANY)] += 1;
        }
        let mut chosen = addresses_with[MANY];
        let mut threshold = MANY;
        while threshold > 1 && chosen + addresses_with[threshold - 1] <= most {
            threshold -= 1;
            chosen += addresses_with[threshold];
        }
        threshold
    }

    /// Offers each address, and forgets those for which `take` returns true.
    pub fn take_if(&mut self, mut take: impl FnMut(&LoggedAddress) -> bool) {
        let is_taken = Vec::from_iter(self.addresses().map(|address| take(&address)));
        let mut is_taken = is_taken.into_iter();
        for entries in self.lists.values_mut() {
            let mut last_offset = None;
            let mut is_kept = true;
            entries.retain(|entry| {
                if last_offset.replace(entry.low_offset) != Some(entry.low_offset) {
                    is_kept = is_taken.next() == Some(false);
                }
                is_kept
            });
            entries.shrink_to_fit();
        }
    }
}

/// What some logged operations add up to.
#[derive(Default)]
pub struct OperationSums {
    pub weights: Weights,
    pub levels: LevelWaits,
}

impl OperationSums {
    pub fn add(&mut self, entries: &[Entry]) {
        for entry in entries {
            entry.operation.add_to(&mut self.weights, &mut self.levels);
        }
    }

    pub fn samples(&self) -> u64 {
        self.weights[SAMPLES]
    }
}
