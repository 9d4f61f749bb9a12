//! From an address to the blob of generated code that holds it.

use std::ops::Range;

use super::structs::{Integer, Structs};
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::Refusal;

const MAX_HEAPS: u32 = 8;
/// In the map of segments. Any other byte says how far to go back towards the block's first, which has 0.
const FREE_SEGMENT: u8 = 0xff;
const MAX_HOPS: usize = 1024;

/// An address in a blob. Later versions keep it as an offset from the blob's start.
#[derive(Clone, Copy)]
pub enum BlobAddress {
    Pointer(u64),
    Offset(Integer),
}

impl BlobAddress {
    pub fn new(structs: &Structs, pointer: &str, offset: &str) -> Result<Self, Refusal> {
        let as_pointer = structs.place(pointer).map(Self::Pointer);
        as_pointer.or_else(|_| structs.integer(offset).map(Self::Offset))
    }

    pub fn read(self, memory: &mut Memory, blob: u64) -> Option<u64> {
        match self {
            Self::Pointer(field) => memory.pointer(blob + field),
            Self::Offset(field) => Some(blob + field.unsigned(memory, blob)?),
        }
    }
}

struct Heap {
    addresses: Range<u64>,
    segment_map: u64,
    segment_bits: u32,
}

pub struct Blob {
    pub address: u64,
    /// The address of its name.
    pub name: u64,
    pub code_start: u64,
    /// With the return address. It is 0 for code that keeps no frame of a fixed size.
    pub frame_bytes: u64,
    /// From this address on, its frame is built. `None` if the VM does not say.
    pub frame_complete: Option<u64>,
}

pub struct CodeCache {
    heaps: Vec<Heap>,
    pub interpreter: Range<u64>,
    /// Where Java code returns to the stub through which the VM called it.
    pub call_stub_return: u64,
    block_header_size: u64,
    block_is_used: u64,
    name: u64,
    code_start: BlobAddress,
    frame_words: Integer,
    frame_complete_offset: Integer,
}

fn read_heaps(structs: &Structs, memory: &mut Memory) -> Result<Vec<Heap>, Refusal> {
    let array = structs.place("CodeCache::_heaps")?;
    let length = structs.place("GrowableArrayBase::_len");
    let length = length.or_else(|_| structs.place("GenericGrowableArray::_len"))?;
    let data = structs.place("GrowableArray<int>::_data")?;
    let code = structs.place("CodeHeap::_memory")?;
    let map = structs.place("CodeHeap::_segmap")?;
    let bits = structs.place("CodeHeap::_log2_segment_size")?;
    let low = structs.place("VirtualSpace::_low_boundary")?;
    let high = structs.place("VirtualSpace::_high_boundary")?;
    let mut read = || {
        let array = memory.pointer(array)?;
        let data = memory.pointer(array + data)?;
        let mut heaps = Vec::new();
        for index in 0..memory.u32(array + length)?.min(MAX_HEAPS) {
            let heap = memory.pointer(data + 8 * u64::from(index))?;
            heaps.push(Heap {
                addresses: memory.pointer(heap + code + low)?
                    ..memory.pointer(heap + code + high)?,
                segment_map: memory.pointer(heap + map + low)?,
                segment_bits: memory.u32(heap + bits).filter(|bits| *bits < 16)?,
            });
        }
        Some(heaps)
    };
    read().ok_or(Refusal::Unreadable)
}

fn read_interpreter(structs: &Structs, memory: &mut Memory) -> Result<Range<u64>, Refusal> {
    let queue = structs.place("AbstractInterpreter::_code")?;
    let buffer = structs.place("StubQueue::_stub_buffer")?;
    let limit = structs.place("StubQueue::_buffer_limit")?;
    let end = structs.place("StubQueue::_queue_end")?;
    let mut read = || {
        let queue = memory.pointer(queue)?;
        let start = memory.pointer(queue + buffer)?;
        let size = memory.u32(queue + limit)?;
        // Once the interpreter is generated, the VM gives the rest of its buffer to other code.
        let unused = size.checked_sub(memory.u32(queue + end)?)?;
        (unused < 4096).then(|| start..start + u64::from(size))
    };
    read().ok_or(Refusal::Unreadable)
}

impl CodeCache {
    /// It is unreadable until the VM has generated its interpreter.
    pub fn new(structs: &Structs, memory: &mut Memory) -> Result<Self, Refusal> {
        let call_stub_return = structs.place("StubRoutines::_call_stub_return_address")?;
        Ok(Self {
            block_header_size: structs.size("HeapBlock")?,
            block_is_used: structs.place("HeapBlock::Header::_used")?,
            name: structs.place("CodeBlob::_name")?,
            code_start: BlobAddress::new(
                structs,
                "CodeBlob::_code_begin",
                "CodeBlob::_code_offset",
            )?,
            frame_words: structs.integer("CodeBlob::_frame_size")?,
            frame_complete_offset: structs.integer("CodeBlob::_frame_complete_offset")?,
            interpreter: read_interpreter(structs, memory)?,
            heaps: read_heaps(structs, memory)?,
            call_stub_return: memory
                .pointer(call_stub_return)
                .ok_or(Refusal::Unreadable)?,
        })
    }

    fn heap_of(&self, address: u64) -> Option<&Heap> {
        let mut heaps = self.heaps.iter();
        heaps.find(|heap| heap.addresses.contains(&address))
    }

    pub fn contains(&self, address: u64) -> bool {
        self.heap_of(address).is_some()
    }

    fn block_of(&self, memory: &mut Memory, address: u64) -> Option<u64> {
        let heap = self.heap_of(address)?;
        let mut segment = (address - heap.addresses.start) >> heap.segment_bits;
        for _ in 0..MAX_HOPS {
            match memory.u8(heap.segment_map + segment)? {
                FREE_SEGMENT => return None,
                0 => return Some(heap.addresses.start + (segment << heap.segment_bits)),
                hop => segment = segment.checked_sub(hop.into())?,
            }
        }
        None
    }

    /// The blob that holds an address now. Nothing is remembered, since blobs are freed and their room is used again.
    pub fn blob_of(&self, memory: &mut Memory, address: u64) -> Option<Blob> {
        let block = self.block_of(memory, address)?;
        if memory.u8(block + self.block_is_used)? == 0 {
            return None;
        }
        let blob = block + self.block_header_size;
        let code_start = self.code_start.read(memory, blob)?;
        let frame_words = self.frame_words.signed(memory, blob)?;
        let complete_offset = self.frame_complete_offset.signed(memory, blob)?;
        Some(Blob {
            address: blob,
            name: memory.pointer(blob + self.name)?,
            code_start: Some(code_start).filter(|start| *start <= address)?,
            frame_bytes: 8 * u64::try_from(frame_words).unwrap_or(0),
            frame_complete: u64::try_from(complete_offset)
                .ok()
                .map(|offset| code_start + offset),
        })
    }
}
