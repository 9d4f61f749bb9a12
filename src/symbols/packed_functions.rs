//! Functions that come in the order of their addresses, in half the memory of a [`Table`](super::table::Table).
//!
//! Neighbours are mostly of one source file, so each name is kept without the start that it shares with the one before.

use serde::{Deserialize, Serialize};

use super::budget::Reservation;
use crate::model::{Text, text};

/// A lookup decodes at most this many functions.
const BLOCK_LEN: usize = 32;

#[derive(Serialize, Deserialize)]
struct Packed<'a> {
    /// From the end of the function before, or from the start of the block.
    gap: u64,
    size: u64,
    shared_len: usize,
    rest_of_name: &'a [u8],
}

#[derive(Debug)]
struct Block {
    address: u64,
    /// Into [`PackedFunctions::bytes`].
    offset: usize,
}

#[derive(Debug, Default)]
pub struct PackedFunctions {
    blocks: Vec<Block>,
    bytes: Vec<u8>,
    len: usize,
    last_end: u64,
    last_name: Vec<u8>,
}

impl PackedFunctions {
    /// The function must not start before the end of the last. `None` if there is no memory for it.
    #[must_use]
    pub fn add(
        &mut self,
        (start, end): (u64, u64),
        name: &[u8],
        memory: &Reservation,
    ) -> Option<()> {
        let offset = self.bytes.len();
        if self.len.is_multiple_of(BLOCK_LEN) {
            memory.take(size_of::<Block>())?;
            self.blocks.push(Block {
                address: start,
                offset,
            });
            self.last_end = start;
            self.last_name.clear();
        }
        let pairs = name.iter().zip(&self.last_name);
        let shared_len = pairs.take_while(|(own, last)| own == last).count();
        let packed = Packed {
            gap: start - self.last_end,
            size: end - start,
            shared_len,
            rest_of_name: &name[shared_len..],
        };
        self.bytes = postcard::to_extend(&packed, std::mem::take(&mut self.bytes)).ok()?;
        self.len += 1;
        self.last_end = end;
        name.clone_into(&mut self.last_name);
        memory.take(self.bytes.len() - offset)
    }

    pub fn finish(&mut self) {
        self.blocks.shrink_to_fit();
        self.bytes.shrink_to_fit();
    }

    pub fn bytes(&self) -> usize {
        self.blocks.capacity() * size_of::<Block>() + self.bytes.capacity()
    }

    /// The name and the bounds of the function at an address.
    pub fn find(&self, address: u64) -> Option<(Text, (u64, u64))> {
        let after = self
            .blocks
            .partition_point(|block| block.address <= address);
        let block = self.blocks[..after].last()?;
        let mut rest = &self.bytes[block.offset..];
        let mut end = block.address;
        let mut name = Vec::new();
        for _ in 0..BLOCK_LEN {
            let packed: Packed;
            (packed, rest) = postcard::take_from_bytes(rest).ok()?;
            let start = end + packed.gap;
            end = start + packed.size;
            name.truncate(packed.shared_len);
            name.extend_from_slice(packed.rest_of_name);
            if address < end {
                return (start <= address).then(|| (text(&name), (start, end)));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_address_finds_its_function_or_none() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut packed = PackedFunctions::default();
        let mut functions = Vec::new();
        let mut end = 100;
        for _ in 0..10 * BLOCK_LEN + 5 {
            let start = end + rng.u64(..3);
            end = start + rng.u64(1..20);
            let name = String::from_iter((0..rng.usize(1..6)).map(|_| rng.char('a'..='b')));
            let memory = Reservation::of(100);
            packed.add((start, end), name.as_bytes(), &memory).unwrap();
            functions.push((Text::from(name), (start, end)));
        }
        for address in 0..end + 100 {
            let mut all = functions.iter();
            let expected = all.find(|(_, (start, end))| (*start..*end).contains(&address));
            assert_eq!(packed.find(address).as_ref(), expected);
        }
    }
}
