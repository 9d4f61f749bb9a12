//! The ranges that recent addresses were in. A stack goes to and fro among a few files, and CPUs among processes.

use super::ModuleId;
use crate::model::Pid;

/// The slots double whenever as many ranges have pushed others out, as happens on a node with many busy processes.
const FEWEST_SLOTS: usize = 256;
const MOST_SLOTS: usize = 8192;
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

impl Slot {
    const EMPTY: Self = Self {
        generation: 0,
        range: MappedRange::NONE,
    };
}

pub struct RecentRanges {
    /// The range that was recalled or added last.
    pub last: MappedRange,
    slots: Vec<Slot>,
    generation: u64,
    /// The ranges that were pushed out since the slots were cleared or doubled.
    evicted: usize,
}

impl RecentRanges {
    pub fn new() -> Self {
        Self {
            last: MappedRange::NONE,
            slots: vec![Slot::EMPTY; FEWEST_SLOTS],
            generation: 1,
            evicted: 0,
        }
    }

    pub fn clear(&mut self) {
        self.last = MappedRange::NONE;
        self.generation += 1;
        self.evicted = 0;
    }

    #[inline]
    fn index(&self, pid: Pid, address: u64) -> usize {
        /// 2^64 over the golden ratio, which spreads neighbours over the highest bits.
        const SPREAD: u64 = 0x9E37_79B9_7F4A_7C15;
        let key = u64::from(pid) << 32 ^ address >> LOW_BITS;
        (key.wrapping_mul(SPREAD) >> (u64::BITS - self.slots.len().trailing_zeros())) as usize
    }

    /// Returns whether the range of an address is known, and is now [`Self::last`].
    #[inline]
    pub fn recall(&mut self, pid: Pid, address: u64) -> bool {
        let slot = &self.slots[self.index(pid, address)];
        let is_known = slot.generation == self.generation && slot.range.contains(pid, address);
        if is_known {
            self.last = slot.range;
        }
        is_known
    }

    pub fn add(&mut self, address: u64, range: MappedRange) {
        self.last = range;
        if self.evicted >= self.slots.len() && self.slots.len() < MOST_SLOTS {
            self.slots = vec![Slot::EMPTY; 2 * self.slots.len()];
            self.evicted = 0;
        }
        let index = self.index(range.pid, address);
        let slot = &mut self.slots[index];
        self.evicted += usize::from(slot.generation == self.generation);
        *slot = Slot {
            generation: self.generation,
            range,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ranges_of_a_thousand_busy_processes_come_to_be_recalled() {
        let mut recent = RecentRanges::new();
        let mut recalled = 0;
        for _ in 0..20 {
            recalled = 0;
            for pid in 1..=1000 {
                if recent.recall(pid, 0x1234) {
                    assert_eq!(recent.last.bias, u64::from(pid));
                    recalled += 1;
                    continue;
                }
                let range = MappedRange {
                    pid,
                    end: 0x2000,
                    bias: pid.into(),
                    ..MappedRange::NONE
                };
                recent.add(0x1234, range);
            }
        }
        assert!(recalled > 800, "{recalled}");
    }
}
