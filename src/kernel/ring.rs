//! The memory that an event shares with the kernel.

use std::io;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use perf_event_open_sys::bindings::perf_event_mmap_page as Page;
use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::param::page_size;

use super::Event;
use crate::decode::{TimeConversion, record};

/// The size of an MMAP record with the longest path. Only a sample with a copy of the stack is larger.
const LARGEST_RECORD: usize = 4608;
/// Room is freed in steps of this many bytes, since each takes a cache line from the CPU that writes.
const FREED_AT_ONCE: u64 = 16 << 10;

/// Memory that is mapped from an event.
struct Region {
    base: *mut u8,
    len: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Region {}

impl Region {
    /// Maps `header` bytes and a buffer of `wanted`, which is halved until it fits the locked-memory limit.
    /// `before_attempt` is told each size of the buffer that is tried.
    fn map(
        event: &dyn Event,
        offset: usize,
        header: usize,
        wanted: usize,
        before_attempt: impl Fn(usize),
    ) -> io::Result<Self> {
        let least = 2 * page_size();
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let mut size = wanted.next_power_of_two().max(least);
        loop {
            before_attempt(size);
            let len = header + size;
            // SAFETY: a new mapping at an address of the kernel's choice touches no other memory.
            let mapped = unsafe {
                mmap(
                    std::ptr::null_mut(),
                    len,
                    protection,
                    MapFlags::SHARED,
                    event.fd(),
                    offset as u64,
                )
            };
            match mapped {
                Ok(base) => {
                    let base = base.cast();
                    return Ok(Self { base, len });
                }
                Err(Errno::PERM | Errno::NOMEM) if size > least => size /= 2,
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// The `len` bytes from `position` of the circular buffer that follows `skip` bytes, in up to two pieces.
    /// The caller asks only for bytes between the tail and the head.
    fn pieces(&self, skip: usize, position: u64, len: usize) -> [&[u8]; 2] {
        let size = self.len - skip;
        let start = position as usize & (size - 1);
        let len = len.min(size);
        let first = len.min(size - start);
        // SAFETY: both pieces lie within the mapping, and the kernel leaves them alone until the tail passes them.
        unsafe {
            let data = self.base.add(skip);
            [
                std::slice::from_raw_parts(data.add(start), first),
                std::slice::from_raw_parts(data, len - first),
            ]
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and every borrow of it has ended.
        let _ = unsafe { munmap(self.base.cast(), self.len) };
    }
}

/// An event's control page and ring of records.
pub struct Ring {
    region: Region,
    page: usize,
    /// A record that wraps is put together here.
    joined: Vec<u8>,
}

impl Ring {
    pub fn map(event: &dyn Event, wanted: usize) -> io::Result<Self> {
        let page = page_size();
        Ok(Self {
            region: Region::map(event, 0, page, wanted, |_| ())?,
            page,
            joined: Vec::new(),
        })
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: callers give the offsets of aligned words of the control page, which lives as long as `self`.
        unsafe { AtomicU64::from_ptr(self.region.base.add(offset).cast()) }
    }

    fn load(&self, offset: usize) -> u64 {
        self.word(offset).load(Ordering::Acquire)
    }

    fn store(&self, offset: usize, value: u64) {
        self.word(offset).store(value, Ordering::Release);
    }

    /// Gives the kernel the room up to `tail`, and returns how full the ring was just before.
    fn free(&self, tail: u64) -> u64 {
        let head = self.load(offset_of!(Page, data_head));
        let filled = head.wrapping_sub(self.load(offset_of!(Page, data_tail)));
        self.store(offset_of!(Page, data_tail), tail);
        filled
    }

    /// Hands over each waiting record, and frees their room. Says whether the ring was so full that some may be
    /// missing, which the kernel reports only with its next record.
    pub fn drain(&mut self, mut each: impl FnMut(&[u8])) -> bool {
        let head = self.load(offset_of!(Page, data_head));
        let mut tail = self.load(offset_of!(Page, data_tail));
        if tail == head {
            return false;
        }
        let mut freed = tail;
        let mut most_filled = 0;
        let mut largest = LARGEST_RECORD;
        while tail < head {
            // Records are multiples of 8 bytes, so a header never wraps.
            let [header, _] = self.region.pieces(self.page, tail, record::HEADER_LEN);
            let size = record::header(header).map_or(0, |(_kind, size)| size);
            if size < record::HEADER_LEN || size as u64 > head - tail {
                break;
            }
            match self.region.pieces(self.page, tail, size) {
                [whole, []] => each(whole),
                [first, second] => {
                    self.joined.clear();
                    self.joined.extend_from_slice(first);
                    self.joined.extend_from_slice(second);
                    each(&self.joined);
                }
            }
            tail += size as u64;
            largest = largest.max(size);
            // The kernel goes on writing, and `each` may be slow.
            if tail - freed >= FREED_AT_ONCE {
                most_filled = most_filled.max(self.free(tail));
                freed = tail;
            }
        }
        let filled = most_filled.max(self.free(head)) as usize;
        let size = self.region.len - self.page;
        size.saturating_sub(filled) < largest.min(size / 4)
    }

    /// How to turn hardware timestamps into record times, where the kernel offers it.
    pub fn time_conversion(&self) -> Option<TimeConversion> {
        // Bits of the control page's capabilities.
        const TIME_ZERO: u64 = 1 << 4;
        const TIME_SHORT: u64 = 1 << 5;
        // SAFETY: the sequence lock is an aligned field of the control page.
        let lock =
            unsafe { AtomicU32::from_ptr(self.region.base.add(offset_of!(Page, lock)).cast()) };
        loop {
            let sequence = lock.load(Ordering::Acquire);
            let capabilities = self.load(offset_of!(Page, __bindgen_anon_1));
            // One word holds the counter's width, the shift and the multiplier.
            let scale = self.load(offset_of!(Page, pmc_width));
            let short = (
                self.load(offset_of!(Page, time_cycles)),
                self.load(offset_of!(Page, time_mask)),
            );
            let conversion = TimeConversion {
                shift: ((scale >> 16) & 0xffff) as u32,
                mult: scale >> 32,
                zero: self.load(offset_of!(Page, time_zero)),
                short: (capabilities & TIME_SHORT != 0).then_some(short),
            };
            if sequence % 2 == 0 && lock.load(Ordering::Acquire) == sequence {
                return (capabilities & TIME_ZERO != 0).then_some(conversion);
            }
        }
    }
}

/// The buffer into which a tracing PMU writes by itself. Its head and tail are in the ring's control page.
pub struct AuxBuffer(Region);

impl AuxBuffer {
    pub fn map(event: &dyn Event, ring: &Ring, wanted: usize) -> io::Result<Self> {
        // The kernel reads the buffer's place and size from the control page.
        let offset = ring.region.len;
        ring.store(offset_of!(Page, aux_offset), offset as u64);
        let store_size = |size| ring.store(offset_of!(Page, aux_size), size as u64);
        Region::map(event, offset, 0, wanted, store_size).map(Self)
    }

    /// Copies out what was written, with its position in the stream, and frees the room. `None` if the head has jumped
    /// by more than the buffer holds, as when its CPU goes offline. The buffer then holds only old records.
    pub fn drain(&mut self, ring: &Ring) -> Option<(u64, Vec<u8>)> {
        let head = ring.load(offset_of!(Page, aux_head));
        let tail = ring.load(offset_of!(Page, aux_tail));
        let len = head.wrapping_sub(tail) as usize;
        let bytes = (len <= self.0.len).then(|| self.0.pieces(0, tail, len).concat());
        ring.store(offset_of!(Page, aux_tail), head);
        Some((tail, bytes?))
    }
}
