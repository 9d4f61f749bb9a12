//! The memory that a fake event shares with the agent, and the ring in it.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};

use parking_lot::{Mutex, MutexGuard};
use perf_event_open_sys::bindings::perf_event_mmap_page as Page;

/// The length of the first mapping of each event's memory, by its inode.
fn read_mapping_lengths() -> BTreeMap<u64, u64> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
    let mut lengths = BTreeMap::new();
    for line in maps.lines().filter(|line| line.contains("memfd:event")) {
        let [range, _, offset, _, inode, ..] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{line}");
        };
        let (start, end) = range.split_once('-').unwrap();
        if hex(offset) == 0 {
            lengths.insert(inode.parse().unwrap(), hex(end) - hex(start));
        }
    }
    lengths
}

/// One reading of the mappings serves the rings of all CPUs. Else a large node takes quadratic time.
fn take_mapping_length(inode: u64) -> Option<u64> {
    static LENGTHS: Mutex<BTreeMap<u64, u64>> = Mutex::new(BTreeMap::new());
    let mut lengths = LENGTHS.lock();
    if !lengths.contains_key(&inode) {
        *lengths = read_mapping_lengths();
    }
    lengths.remove(&inode)
}

/// The memory behind a descriptor.
pub struct Memory {
    pub file: File,
    ring: Mutex<RingState>,
}

#[derive(Default)]
pub struct RingState {
    /// 0 until the agent has mapped it.
    size: u64,
    /// Records that it had no room for.
    lost: u64,
}

impl Memory {
    pub fn new(file: File) -> Self {
        Self {
            file,
            ring: Mutex::default(),
        }
    }

    pub fn get(&self, offset: usize) -> u64 {
        let mut word = [0; 8];
        self.file.read_exact_at(&mut word, offset as u64).unwrap();
        u64::from_le_bytes(word)
    }

    pub fn set(&self, offset: usize, value: u64) {
        self.file
            .write_all_at(&value.to_le_bytes(), offset as u64)
            .unwrap();
    }

    pub fn write_around(&self, start: u64, size: u64, position: u64, data: &[u8]) {
        let (first, second) = data.split_at(data.len().min((size - position % size) as usize));
        self.file
            .write_all_at(first, start + position % size)
            .unwrap();
        self.file.write_all_at(second, start).unwrap();
    }

    /// The size with which the agent mapped the ring, or 0 if it has not.
    fn mapped_size(&self, page: u64) -> u64 {
        let aux_offset = self.get(offset_of!(Page, aux_offset));
        if aux_offset > 0 {
            return aux_offset - page;
        }
        let inode = self.file.metadata().unwrap().ino();
        take_mapping_length(inode).map_or(0, |length| length - page)
    }

    pub fn ring(&self) -> MutexGuard<'_, RingState> {
        let mut ring = self.ring.lock();
        if ring.size == 0 {
            ring.size = self.mapped_size(rustix::param::page_size() as u64);
        }
        ring
    }

    /// Each access to the memory is a system call, so the records are written together.
    pub fn append(&self, records: &[Vec<u8>], report_lost: impl Fn(u64) -> Vec<u8>) {
        let mut ring = self.ring();
        let page = rustix::param::page_size() as u64;
        let head = self.get(offset_of!(Page, data_head));
        let filled = head - self.get(offset_of!(Page, data_tail));
        let mut data = Vec::new();
        for record in records {
            let start = data.len();
            if ring.lost > 0 {
                data.extend(report_lost(ring.lost));
            }
            data.extend(record);
            if filled + data.len() as u64 >= ring.size {
                data.truncate(start);
                ring.lost += 1;
            } else {
                ring.lost = 0;
            }
        }
        if !data.is_empty() {
            self.write_around(page, ring.size, head, &data);
            self.set(offset_of!(Page, data_head), head + data.len() as u64);
        }
    }
}
