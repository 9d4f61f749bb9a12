//! V8's tables of where in the source each part of some bytecode or machine code comes from.

use super::heap::Object;
use super::layout::Layout;
use crate::runtimes::lines::MAX_TABLE_BYTES;
use crate::runtimes::memory::Memory;

/// The offset in the code from which a table counts. The check of the stack on entry stands there.
const FUNCTION_ENTRY: i32 = -1;

/// A place in a script, as seen through inlining.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SourcePosition(pub u64);

impl SourcePosition {
    /// In characters from the start of the script. Both fields count from 1, and 0 is none.
    pub fn offset(self) -> Option<u32> {
        (self.0 as u32 >> 1 & 0x3fff_ffff).checked_sub(1)
    }

    /// Which of the code's inlined calls it is in.
    pub fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// Seven bits a byte, the lowest first.
pub fn unsigned(bytes: &mut std::slice::Iter<u8>) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = bytes.next()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}

/// The offset in the script of an offset in some bytecode. V8 may not have made its table yet.
pub fn source_offset(
    memory: &mut Memory,
    layout: &Layout,
    bytecode: Object,
    offset: u64,
) -> Option<u32> {
    let table = bytecode.field(memory, layout.release.bytecode_positions)?;
    let bytes = table
        .of_kind(&layout.types.bytes)?
        .bytes(memory, MAX_TABLE_BYTES)?;
    let table = PositionTable::decode(&bytes, layout.release.has_flags_in_offsets);
    table.at(offset)?.offset()
}

#[derive(Debug, Default)]
pub struct PositionTable(Vec<(u32, SourcePosition)>);

impl PositionTable {
    /// Each entry says how far the offset in the code and the position advance.
    pub fn decode(bytes: &[u8], has_flags_in_offsets: bool) -> Self {
        let mut bytes = bytes.iter();
        let mut entries = Vec::new();
        let (mut offset, mut position) = (FUNCTION_ENTRY, 0u64);
        while let (Some(advance), Some(change)) = (unsigned(&mut bytes), unsigned(&mut bytes)) {
            let advance = advance >> if has_flags_in_offsets { 2 } else { 1 };
            offset = offset.wrapping_add(advance as i32);
            // The sign is the lowest bit.
            position = position.wrapping_add(change >> 1 ^ (change & 1).wrapping_neg());
            entries.push((offset.max(0) as u32, SourcePosition(position)));
        }
        entries.shrink_to_fit();
        Self(entries)
    }

    pub fn at(&self, offset: u64) -> Option<SourcePosition> {
        let later = self
            .0
            .partition_point(|(start, _)| u64::from(*start) <= offset);
        Some(self.0[..later].last()?.1)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(mut value: u64, bytes: &mut Vec<u8>) {
        while value >= 0x80 {
            bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        bytes.push(value as u8);
    }

    #[test]
    fn positions_and_their_inlinings_come_back_in_both_encodings() {
        let mut rng = fastrand::Rng::with_seed(5);
        for flag_bits in [1, 2] {
            let (mut bytes, mut expected, mut last) = (Vec::new(), Vec::new(), 0);
            for _ in 0..1000 {
                let (offset, inlining) = (rng.u32(..1 << 29), rng.usize(..1000));
                let position = i64::from(offset + 1) << 1 | (inlining as i64 + 1) << 31;
                encode(300 << flag_bits | rng.u64(..1 << flag_bits), &mut bytes);
                let change = position - std::mem::replace(&mut last, position);
                encode((change << 1 ^ change >> 63) as u64, &mut bytes);
                expected.push((Some(offset), Some(inlining)));
            }
            let table = PositionTable::decode(&bytes, flag_bits == 2);
            // V8 counts from -1.
            assert_eq!(table.at(298), None);
            for (first, expected) in (299..).step_by(300).zip(expected) {
                for code in [first, first + 299] {
                    let found = table.at(code).unwrap();
                    assert_eq!((found.offset(), found.inlining()), expected);
                }
            }
        }
    }
}
