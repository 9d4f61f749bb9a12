//! A run's samples by owner, thread and stack, within a budget of bytes that the owners share.
//!
//! An owner that has had its share still has its samples counted. They lose their thread and their callers first,
//! and then their address.
//!
//! Once a run has many cells, memory operations at further addresses go to a log. When it ends, the hottest of those
//! addresses get cells too, and the others count only for their functions.

use std::hash::{Hash, Hasher};

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::operation_log::{LogPlace, OperationLog};
use crate::model::{
    FairBudget, LevelWaits, Map, OwnerId, Priority, SAMPLES, Set, Shortfall, SparseWaits, Weights,
    add_weights,
};
use crate::tasks::{Location, ThreadId};

/// These include what each thing becomes when the run is named and published.
const CELL_BYTES: usize = 300;
const CELL_BYTES_PER_FRAME: usize = size_of::<u32>();
const CALLERS_BYTES: usize = 64;
const LOCATION_BYTES: usize = 448;
/// A cell of memory operations at an address that no other has.
const ADDRESS_BYTES: usize = CELL_BYTES + size_of::<LevelWaits>() + LOCATION_BYTES;

/// The log is used from this many cells on, or once they may have taken one part in so many of the memory.
const CELLS_BEFORE_LOG: usize = 8192;
const PARTS_BEFORE_LOG: usize = 8;
/// So many of the log's addresses get a cell in the end.
const CELLS_FROM_LOG: usize = 8192;

/// The first two lists of callers.
const NO_CALLERS: u32 = 0;
const LOST_CALLERS: u32 = 1;

/// Whose sample it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sampled {
    pub owner: OwnerId,
    pub thread: ThreadId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Key {
    sampled: Sampled,
    /// An index into [`StackCounts::callers`].
    callers: u32,
    location: Location,
}

impl Key {
    #[inline]
    fn alone(sampled: Sampled, location: Location) -> Self {
        Self {
            sampled,
            callers: NO_CALLERS,
            location,
        }
    }
}

/// Two words take the hasher one multiplication.
impl Hash for Key {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let owner = u64::from(self.sampled.owner.0) << 52;
        let thread = u64::from(self.sampled.thread.0) << 36;
        let module = u64::from(self.location.module.0) << 20;
        state.write_u64(self.location.offset);
        state.write_u64(owner ^ thread ^ module ^ u64::from(self.callers));
    }
}

/// The samples that share an owner, a thread and a stack.
pub struct Cell<'a> {
    pub sampled: Sampled,
    pub location: Location,
    pub callers: &'a [Location],
    pub weights: Weights,
}

#[derive(Clone, Copy, Default)]
pub struct CellId(u32);

/// Where a memory operation is counted.
#[derive(Clone, Copy)]
pub enum Place {
    Cell(CellId),
    Log(LogPlace),
}

pub struct StackCounts {
    cells: Map<Key, u32>,
    /// By cell.
    weights: Vec<Weights>,
    /// By cell, up to the last one that has a memory operation with a latency.
    levels: Vec<LevelWaits>,
    callers: IndexSet<Box<[Location]>, RandomState>,
    /// Every location of every stack.
    locations: Set<Location>,
    pub log: OperationLog,
    cells_before_log: usize,
    budget: FairBudget,
    shortfall: Shortfall,
}

impl StackCounts {
    pub fn new(bytes: usize) -> Self {
        let fixed: [&[Location]; 2] = [&[], &[Location::GAP]];
        Self {
            cells: Map::default(),
            weights: Vec::new(),
            levels: Vec::new(),
            callers: fixed.into_iter().map(Box::from).collect(),
            locations: Set::default(),
            log: OperationLog::default(),
            cells_before_log: CELLS_BEFORE_LOG.min(bytes / PARTS_BEFORE_LOG / ADDRESS_BYTES),
            budget: FairBudget::new(bytes),
            shortfall: Shortfall::default(),
        }
    }

    /// The cell of a stack, whose innermost frame is the first.
    #[inline(always)]
    pub fn cell(&mut self, sampled: Sampled, stack: &[Location]) -> CellId {
        let (location, callers) = match stack {
            [] => (Location::UNKNOWN, stack),
            [innermost, callers @ ..] => (*innermost, callers),
        };
        let known_callers = match callers {
            [] => Some(NO_CALLERS),
            _ => self.callers.get_index_of(callers).map(|index| index as u32),
        };
        if let Some(callers) = known_callers
            && let Some(index) = self.cells.get(&Key {
                sampled,
                callers,
                location,
            })
        {
            return CellId(*index);
        }
        self.new_cell(sampled, location, callers, known_callers)
    }

    /// The place for a memory operation without callers, whose latency has at most 16 bits.
    #[inline(always)]
    pub fn place(&mut self, sampled: Sampled, location: Location) -> Place {
        if let Some(index) = self.cells.get(&Key::alone(sampled, location)) {
            return Place::Cell(CellId(*index));
        }
        let take_bytes = |bytes| self.budget.take(sampled.owner, bytes, Priority::Low);
        if self.cells.len() >= self.cells_before_log
            && let Some(place) = self.log.place(sampled, location, take_bytes)
        {
            return Place::Log(place);
        }
        Place::Cell(self.new_cell(sampled, location, &[], Some(NO_CALLERS)))
    }

    /// Gives cells to the hottest of the log's addresses, and leaves the log sorted.
    pub fn take_hottest_from_log(&mut self) {
        let mut log = std::mem::take(&mut self.log);
        log.sort();
        let threshold = log.threshold_for(CELLS_FROM_LOG);
        log.take_if(|address| {
            let owner = address.sampled.owner;
            if address.entries.len() < threshold
                || !self.budget.take(owner, ADDRESS_BYTES, Priority::Low)
            {
                return false;
            }
            let cell = self.insert(Key::alone(address.sampled, address.location));
            self.levels(cell);
            let index = cell.0 as usize;
            for entry in address.entries {
                let operation = entry.operation;
                operation.add_to(&mut self.weights[index], &mut self.levels[index]);
            }
            true
        });
        self.log = log;
    }

    /// Whether an owner may have one more row for a function of which only the log has samples.
    pub fn admits_function(&mut self, owner: OwnerId) -> bool {
        self.budget.take(owner, ADDRESS_BYTES, Priority::High)
    }

    /// Has a location named, though it may be in no cell.
    pub fn keep_location(&mut self, location: Location) {
        self.locations.insert(location);
    }

    #[inline]
    pub fn weights(&mut self, cell: CellId) -> &mut Weights {
        &mut self.weights[cell.0 as usize]
    }

    #[inline]
    pub fn levels(&mut self, cell: CellId) -> &mut LevelWaits {
        let index = cell.0 as usize;
        if self.levels.len() <= index {
            self.levels.resize(index + 1, LevelWaits::default());
        }
        &mut self.levels[index]
    }

    fn cell_bytes(&self) -> usize {
        if self.levels.is_empty() {
            CELL_BYTES
        } else {
            CELL_BYTES + size_of::<LevelWaits>()
        }
    }

    #[inline]
    pub fn add(&mut self, sampled: Sampled, stack: &[Location], weights: &Weights) {
        let cell = self.cell(sampled, stack);
        add_weights(self.weights(cell), weights);
    }

    fn bytes_of_new_locations(&self, locations: &[Location]) -> usize {
        let is_new = |location: &&Location| !self.locations.contains(location);
        locations.iter().filter(is_new).count() * LOCATION_BYTES
    }

    #[cold]
    fn new_cell(
        &mut self,
        sampled: Sampled,
        location: Location,
        callers: &[Location],
        known_callers: Option<u32>,
    ) -> CellId {
        let mut bytes = self.cell_bytes() + CELL_BYTES_PER_FRAME * callers.len();
        bytes += self.bytes_of_new_locations(&[location]);
        if known_callers.is_none() {
            bytes += CALLERS_BYTES + size_of_val(callers) + self.bytes_of_new_locations(callers);
        }
        if !self.budget.take(sampled.owner, bytes, Priority::Low) {
            return self.coarse_cell(sampled.owner, location, callers);
        }
        let callers = known_callers.unwrap_or_else(|| {
            self.locations.extend(callers);
            self.callers.insert_full(callers.into()).0 as u32
        });
        self.insert(Key {
            sampled,
            callers,
            location,
        })
    }

    /// The cell for a sample of an owner that has had its share.
    fn coarse_cell(&mut self, owner: OwnerId, location: Location, callers: &[Location]) -> CellId {
        let mut key = Key {
            sampled: Sampled {
                owner,
                thread: ThreadId::UNKNOWN,
            },
            callers: NO_CALLERS,
            location,
        };
        if callers.is_empty() {
            self.shortfall.dropped.add("thread_limit", 1);
        } else {
            self.shortfall.dropped.add("stack_limit", 1);
            self.locations.insert(Location::GAP);
            key.callers = LOST_CALLERS;
        }
        let bytes = self.cell_bytes() + self.bytes_of_new_locations(&[location]);
        if !self.cells.contains_key(&key) && !self.budget.take(owner, bytes, Priority::High) {
            self.note_lost_addresses(1);
            key.location = Location::UNKNOWN;
        }
        self.insert(key)
    }

    /// Counts samples that are `[unknown]` for lack of memory.
    pub fn note_lost_addresses(&mut self, samples: u64) {
        self.shortfall.dropped.add("address_limit", samples);
        self.shortfall.complain(
            "a cgroup's samples hit more addresses than fit its share of memory, so some are [unknown]",
            "shorten `duration`, or sample less often; other cgroups are not affected",
        );
    }

    fn insert(&mut self, key: Key) -> CellId {
        self.locations.insert(key.location);
        let index = self.cells.entry(key).or_insert_with(|| {
            self.weights.push(Weights::default());
            self.weights.len() as u32 - 1
        });
        CellId(*index)
    }

    pub fn take_shortfall(&mut self) -> Shortfall {
        std::mem::take(&mut self.shortfall)
    }

    pub fn locations(&self) -> &Set<Location> {
        &self.locations
    }

    /// Takes out the waits of the cells, in the order of [`Self::cells`]. The last cells may have no entry.
    pub fn take_levels(&mut self) -> Vec<Option<SparseWaits>> {
        let levels = std::mem::take(&mut self.levels);
        levels.iter().map(LevelWaits::to_sparse).collect()
    }

    /// In the order in which they were made.
    pub fn cells(&self) -> impl ExactSizeIterator<Item = Cell<'_>> {
        let mut cells = Vec::from_iter(self.cells.iter().map(|(key, index)| (*index, key)));
        cells.sort_unstable_by_key(|(index, _)| *index);
        cells.into_iter().map(|(index, key)| Cell {
            sampled: key.sampled,
            location: key.location,
            callers: &self.callers[key.callers as usize],
            weights: self.weights[index as usize],
        })
    }

    /// The samples that each location has as the innermost frame.
    pub fn own_samples(&self) -> Map<Location, u64> {
        let mut samples = Map::default();
        for (key, index) in &self.cells {
            *samples.entry(key.location).or_default() += self.weights[*index as usize][SAMPLES];
        }
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sample::tally::one_sample;
    use crate::tasks::ModuleId;

    #[test]
    fn an_owner_with_endless_stacks_keeps_its_weight_and_leaves_room_for_another() {
        let at = |offset| Location {
            module: ModuleId(9),
            offset,
        };
        let of = |owner| Sampled {
            owner: OwnerId(owner),
            thread: ThreadId(owner),
        };
        let mut counts = StackCounts::new(1 << 20);
        for index in 0..10_000 {
            counts.add(of(1), &[at(index), at(index + 1_000_000)], &one_sample(7));
        }
        counts.add(of(2), &[at(50_000), at(50_001)], &one_sample(7));
        assert!(counts.locations().len() * LOCATION_BYTES < 1 << 20);
        let greedy = || {
            counts
                .cells()
                .filter(|cell| cell.sampled.owner == OwnerId(1))
        };
        assert_eq!(greedy().map(|cell| cell.weights[1]).sum::<u64>(), 70_000);
        let samples_where = |test: fn(&Cell) -> bool| -> u64 {
            greedy()
                .filter(test)
                .map(|cell| cell.weights[SAMPLES])
                .sum()
        };
        let truncated = samples_where(|cell| cell.callers == [Location::GAP]);
        let unknown = samples_where(|cell| cell.location == Location::UNKNOWN);
        assert!(0 < unknown && unknown < truncated);
        let modest = counts.cells().last().unwrap();
        assert_eq!((modest.sampled, modest.callers), (of(2), &[at(50_001)][..]));
        let dropped = counts.take_shortfall().dropped;
        assert_eq!(dropped.get("stack_limit"), truncated);
        assert_eq!(dropped.get("address_limit"), unknown);
    }
}
