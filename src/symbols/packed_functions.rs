//! Functions that come in the order of their addresses, compressed in blocks. Neighbours are mostly of one source
//! file and have like names, so they take under a third of the memory of a [`Table`](super::table::Table).

use std::ops::Range;

use serde::{Deserialize, Serialize};
use zstd::bulk::{Compressor, Decompressor};

use super::budget::Reservation;
use crate::model::{Text, text};

/// A block ends once its functions take so many bytes. A lookup unpacks a whole block.
const BLOCK_BYTES: usize = 4 << 10;
/// It finds repeats and leaves the other bytes as they are, which takes half the time of level 1.
const LEVEL: i32 = -1;

/// Its name follows it.
#[derive(Serialize, Deserialize)]
struct Function {
    /// From the end of the function before, or from the start of the block.
    gap: u64,
    size: u64,
    name_len: usize,
}

#[derive(Debug)]
struct Block {
    address: u64,
    unpacked_len: usize,
    packed: Box<[u8]>,
}

#[derive(Debug, Default)]
pub struct PackedFunctions {
    blocks: Vec<Block>,
}

/// Makes [`PackedFunctions`]. Its methods give `None` once there is no memory.
pub struct Packer {
    blocks: Vec<Block>,
    compressor: Compressor<'static>,
    /// The block that is being filled.
    address: u64,
    unpacked: Vec<u8>,
    last_end: u64,
}

impl Packer {
    pub fn new() -> Option<Self> {
        Some(Self {
            blocks: Vec::new(),
            compressor: Compressor::new(LEVEL).ok()?,
            address: 0,
            unpacked: Vec::new(),
            last_end: 0,
        })
    }

    /// The function must not start before the end of the last.
    #[must_use]
    pub fn add(
        &mut self,
        (start, end): (u64, u64),
        name: &[u8],
        memory: &Reservation,
    ) -> Option<()> {
        if self.unpacked.len() >= BLOCK_BYTES {
            self.end_block(memory)?;
        }
        if self.unpacked.is_empty() {
            self.address = start;
            self.last_end = start;
        }
        let function = Function {
            gap: start - self.last_end,
            size: end - start,
            name_len: name.len(),
        };
        self.last_end = end;
        self.unpacked = postcard::to_extend(&function, std::mem::take(&mut self.unpacked)).ok()?;
        self.unpacked.extend_from_slice(name);
        Some(())
    }

    fn end_block(&mut self, memory: &Reservation) -> Option<()> {
        let packed = self.compressor.compress(&self.unpacked).ok()?;
        memory.take(size_of::<Block>() + packed.len())?;
        self.blocks.push(Block {
            address: self.address,
            unpacked_len: self.unpacked.len(),
            packed: packed.into(),
        });
        self.unpacked.clear();
        Some(())
    }

    pub fn finish(mut self, memory: &Reservation) -> Option<PackedFunctions> {
        if !self.unpacked.is_empty() {
            self.end_block(memory)?;
        }
        Some(PackedFunctions {
            blocks: self.blocks,
        })
    }
}

impl PackedFunctions {
    pub fn bytes(&self) -> usize {
        let packed: usize = self.blocks.iter().map(|block| block.packed.len()).sum();
        self.blocks.capacity() * size_of::<Block>() + packed
    }

    pub fn unpacker(&self) -> Unpacker<'_> {
        Unpacker {
            blocks: &self.blocks,
            decompressor: Decompressor::default(),
            block: None,
            unpacked: Vec::new(),
            functions: Vec::new(),
        }
    }
}

/// Looks functions up. If the addresses come in order, it unpacks each block once.
pub struct Unpacker<'a> {
    blocks: &'a [Block],
    decompressor: Decompressor<'static>,
    /// The index of the block that is unpacked.
    block: Option<usize>,
    unpacked: Vec<u8>,
    /// The bounds of each of its functions, and where the name lies in `unpacked`.
    functions: Vec<(Range<u64>, Range<usize>)>,
}

impl Unpacker<'_> {
    fn unpack(&mut self, index: usize) -> Option<()> {
        let block = &self.blocks[index];
        self.block = None;
        self.functions.clear();
        self.unpacked = self
            .decompressor
            .decompress(&block.packed, block.unpacked_len)
            .ok()?;
        let mut end = block.address;
        let mut name = 0..0;
        while name.end < self.unpacked.len() {
            let (function, from_name): (Function, _) =
                postcard::take_from_bytes(&self.unpacked[name.end..]).ok()?;
            let start = end + function.gap;
            end = start + function.size;
            name.start = self.unpacked.len() - from_name.len();
            name.end = name.start + function.name_len;
            self.functions.push((start..end, name.clone()));
        }
        self.block = Some(index);
        Some(())
    }

    /// The name and the bounds of the function at an address.
    pub fn find(&mut self, address: u64) -> Option<(Text, (u64, u64))> {
        let after = self
            .blocks
            .partition_point(|block| block.address <= address);
        let index = after.checked_sub(1)?;
        if self.block != Some(index) {
            self.unpack(index)?;
        }
        let before = self
            .functions
            .partition_point(|(bounds, _)| bounds.end <= address);
        let (bounds, name) = self.functions.get(before)?;
        let name = self.unpacked.get(name.clone())?;
        (bounds.start <= address).then(|| (text(name), (bounds.start, bounds.end)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_finds_its_function_or_none_in_any_order() {
        let mut rng = fastrand::Rng::with_seed(1);
        let memory = Reservation::of(1 << 20);
        let mut packer = Packer::new().unwrap();
        let mut functions = Vec::new();
        let mut end = 100;
        for _ in 0..400 {
            let start = end + rng.u64(..3);
            end = start + rng.u64(1..8);
            let name = String::from_iter((0..rng.usize(1..200)).map(|_| rng.char('a'..='b')));
            packer.add((start, end), name.as_bytes(), &memory).unwrap();
            functions.push((Text::from(name), (start, end)));
        }
        let packed = packer.finish(&memory).unwrap();
        assert!(packed.blocks.len() > 3);
        let mut unpacker = packed.unpacker();
        let at_random = (0..500).map(|_| rng.u64(..end));
        for address in (0..end + 100).chain(at_random) {
            let mut all = functions.iter();
            let expected = all.find(|(_, (start, end))| (*start..*end).contains(&address));
            assert_eq!(unpacker.find(address).as_ref(), expected);
        }
    }
}
