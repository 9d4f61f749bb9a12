//! A process's memory as one sample sees it: each page is read once, and the reads are counted.

use std::time::{Duration, Instant};

use super::sightings::Sightings;
use crate::kernel::{PAGE, Page, ProcessMemory};
use crate::model::RuntimeFunction;
use crate::tasks::Certainty;

const CACHED_PAGES: usize = 48;
/// No user address is as high. So a pointer and any offset can be added without overflow.
const ADDRESS_LIMIT: u64 = 1 << 56;
/// The pages that one sample may read, and those that each sample earns its process.
const MOST_READS: u32 = 2048;
const READS_PER_SAMPLE: u32 = 256;
const LONGEST_FETCH: Duration = Duration::from_millis(50);
/// All processes share the time spent waiting for pages. It may be this much at once, and a twentieth in the long run.
const MOST_PATIENCE: Duration = Duration::from_millis(400);
const PATIENCE_DIVISOR: u32 = 20;

/// `None` for a word that cannot point to anything.
pub fn as_pointer(word: u64) -> Option<u64> {
    (PAGE as u64..ADDRESS_LIMIT).contains(&word).then_some(word)
}

/// The pages that were last read. They may hold secrets, so this cannot be printed.
pub struct PageCache {
    addresses: Vec<u64>,
    pages: Vec<Page>,
    next_slot: usize,
    patience: Duration,
    patience_updated: Instant,
}

impl PageCache {
    pub fn new() -> Self {
        Self {
            addresses: Vec::new(),
            pages: Vec::new(),
            next_slot: 0,
            patience: MOST_PATIENCE,
            patience_updated: Instant::now(),
        }
    }

    pub fn clear(&mut self) {
        self.addresses.clear();
        self.next_slot = 0;
    }

    /// Empties the slot of the oldest page, or adds one.
    fn free_slot(&mut self) -> usize {
        let slot = self.next_slot;
        self.next_slot = (slot + 1) % CACHED_PAGES;
        if slot == self.pages.len() {
            self.pages.push([0; PAGE]);
        }
        match self.addresses.get_mut(slot) {
            Some(address) => *address = u64::MAX,
            None => self.addresses.push(u64::MAX),
        }
        slot
    }

    fn fetch(&mut self, source: &mut dyn ProcessMemory, address: u64) -> Option<Box<Page>> {
        let started = Instant::now();
        let earned = (started - self.patience_updated) / PATIENCE_DIVISOR;
        self.patience = MOST_PATIENCE.min(self.patience + earned);
        self.patience_updated = started;
        if self.patience < LONGEST_FETCH {
            return None;
        }
        let page = source.fetch(address, LONGEST_FETCH);
        self.patience = self.patience.saturating_sub(started.elapsed());
        page
    }
}

/// One process's memory, and how many pages may yet be read of it.
pub struct Source {
    pub memory: Box<dyn ProcessMemory>,
    pub sightings: Sightings,
    reads_left: u32,
}

impl Source {
    pub fn new(memory: Box<dyn ProcessMemory>) -> Self {
        Self {
            memory,
            sightings: Sightings::default(),
            reads_left: MOST_READS,
        }
    }

    /// `cache` has no pages of another process. `time` is the sample's.
    pub fn for_sample<'a>(&'a mut self, cache: &'a mut PageCache, time: u64) -> Memory<'a> {
        self.reads_left = MOST_READS.min(self.reads_left + READS_PER_SAMPLE);
        Memory {
            source: self,
            cache,
            sample_time: time,
        }
    }
}

/// Each method gives `None` if the memory is not mapped, cannot be had in time, or the sample has read too much.
pub struct Memory<'a> {
    source: &'a mut Source,
    cache: &'a mut PageCache,
    pub sample_time: u64,
}

impl Memory<'_> {
    /// Has every page read anew.
    pub fn refresh(&mut self) {
        self.cache.clear();
    }

    /// Notes that a function was found where another had been.
    pub fn note_reuse(&mut self) {
        self.source.sightings.has_reused_memory = true;
    }

    /// How sure it is that a function that is there now was there when the sample was taken.
    pub fn judge(&mut self, function: &RuntimeFunction) -> Option<Certainty> {
        self.source.sightings.judge(function, self.sample_time)
    }

    /// The bytes from an address to the end of its page.
    pub fn rest_of_page(&mut self, address: u64) -> Option<&[u8]> {
        let within = as_pointer(address)? as usize % PAGE;
        let start = address - within as u64;
        let cached = self.cache.addresses.iter().position(|one| *one == start);
        let slot = match cached {
            Some(slot) => slot,
            None => self.read_page(start)?,
        };
        Some(&self.cache.pages[slot][within..])
    }

    #[cold]
    fn read_page(&mut self, address: u64) -> Option<usize> {
        self.source.reads_left = self.source.reads_left.checked_sub(1)?;
        let memory = &mut *self.source.memory;
        let slot = self.cache.free_slot();
        if memory.is_resident(address) {
            memory.read_resident(address, &mut self.cache.pages[slot])?;
        } else {
            self.cache.pages[slot] = *self.cache.fetch(memory, address)?;
        }
        self.cache.addresses[slot] = address;
        Some(slot)
    }

    /// To be asked before reading at a word that may be no pointer, so that it brings no page into the process.
    pub fn is_resident(&mut self, address: u64) -> bool {
        let start = address - address % PAGE as u64;
        as_pointer(address).is_some()
            && (self.cache.addresses.contains(&start) || self.source.memory.is_resident(start))
    }

    pub fn read(&mut self, mut address: u64, mut bytes: &mut [u8]) -> Option<()> {
        while !bytes.is_empty() {
            let rest = self.rest_of_page(address)?;
            let (filled, unfilled) = bytes.split_at_mut(rest.len().min(bytes.len()));
            filled.copy_from_slice(&rest[..filled.len()]);
            address += filled.len() as u64;
            bytes = unfilled;
        }
        Some(())
    }

    pub fn array<const N: usize>(&mut self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes)?;
        Some(bytes)
    }

    /// The caller bounds `len`.
    pub fn bytes(&mut self, address: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.read(address, &mut bytes)?;
        Some(bytes)
    }

    pub fn u8(&mut self, address: u64) -> Option<u8> {
        self.array(address).map(u8::from_le_bytes)
    }

    pub fn u16(&mut self, address: u64) -> Option<u16> {
        self.array(address).map(u16::from_le_bytes)
    }

    pub fn u32(&mut self, address: u64) -> Option<u32> {
        self.array(address).map(u32::from_le_bytes)
    }

    pub fn u64(&mut self, address: u64) -> Option<u64> {
        self.array(address).map(u64::from_le_bytes)
    }

    /// `None` for a null pointer too.
    pub fn pointer(&mut self, address: u64) -> Option<u64> {
        as_pointer(self.u64(address)?)
    }

    /// A string that ends in a zero byte, cut to `most` bytes.
    pub fn c_string(&mut self, address: u64, most: usize) -> Option<Vec<u8>> {
        let mut string = Vec::new();
        while string.len() < most {
            match self.u8(address.checked_add(string.len() as u64)?)? {
                0 => break,
                byte => string.push(byte),
            }
        }
        Some(string)
    }
}
