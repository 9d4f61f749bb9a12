//! The ranges that recent addresses were in. A stack goes to and fro among a few files, and CPUs among processes.

use super::ModuleId;
use crate::model::Pid;

const SLOT_BITS: u32 = 9;
/// The addresses of one process that differ only in so many low bits share a slot.
const LOW_BITS: u32 = 20;

/// A part of a process's address space that one module fills.
#[derive(Clone, Copy)]
pub struct MappedRange {
    pub pid: Pid,
    pub start: u64,
    pub end: u64,
    /// What to add to an address to get its offset.
    pub bias: u64,
    pub module: ModuleId,
}

impl MappedRange {
    const NONE: Self = Self {
        pid: 0,
        start: 0,
        end: 0,
        bias: 0,
        module: ModuleId::UNKNOWN,
    };

    #[inline]
    pub fn contains(&self, pid: Pid, address: u64) -> bool {
        pid == self.pid && (self.start..self.end).contains(&address)
    }
}

#[derive(Clone, Copy)]
struct Slot {
    /// It is empty unless this is the current one.
    generation: u64,
    range: MappedRange,
}

pub struct RecentRanges {
    /// The range that was recalled or added last.
    pub last: MappedRange,
    slots: Box<[Slot; 1 << SLOT_BITS]>,
    generation: u64,
}

#[inline]
fn slot_of(pid: Pid, address: u64) -> usize {
    /// 2^64 over the golden ratio, which spreads neighbours over the highest bits.
    const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
    let key = u64::from(pid) << 32 ^ address >> LOW_BITS;
    (key.wrapping_mul(SPREAD) >> (u64::BITS - SLOT_BITS)) as usize
}

impl RecentRanges {
    pub fn new() -> Self {
        let empty = Slot {
            generation: 0,
            range: MappedRange::NONE,
        };
        Self {
            last: MappedRange::NONE,
            slots: Box::new([empty; _]),
            generation: 1,
        }
    }

    pub fn clear(&mut self) {
        self.last = MappedRange::NONE;
        self.generation += 1;
    }

    /// Returns whether the range of an address is known, and is now [`Self::last`].
    #[inline]
    pub fn recall(&mut self, pid: Pid, address: u64) -> bool {
        let slot = &self.slots[slot_of(pid, address)];
        let is_known = slot.generation == self.generation && slot.range.contains(pid, address);
        if is_known {
            self.last = slot.range;
        }
        is_known
    }

    pub fn add(&mut self, address: u64, range: MappedRange) {
        self.last = range;
        self.slots[slot_of(range.pid, address)] = Slot {
            generation: self.generation,
            range,
        };
    }
}
