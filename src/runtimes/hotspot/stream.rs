//! HotSpot's compressed numbers, in which it keeps lines and inlined scopes.

use crate::runtimes::lines::LineTable;

/// From this version on no byte of a number is 0.
const FIRST_WITHOUT_ZERO_BYTES: u32 = 20;
/// A byte below this is a number's last.
const FIRST_HIGH_BYTE: u8 = 192;
const LONGEST_NUMBER: u32 = 5;
const END_OF_LINES: u8 = 0;
const LONG_LINE_ENTRY: u8 = 0xff;

pub struct Stream<'a> {
    bytes: std::slice::Iter<'a, u8>,
    /// What was added to each byte of a number.
    excess: u8,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8], version: u32) -> Self {
        Self {
            bytes: bytes.iter(),
            excess: (version >= FIRST_WITHOUT_ZERO_BYTES).into(),
        }
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for place in 0..LONGEST_NUMBER {
            let byte = *self.bytes.next()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.excess)?) << (6 * place));
            if byte < FIRST_HIGH_BYTE {
                break;
            }
        }
        Some(sum)
    }

    /// The sign is the lowest bit.
    fn signed(&mut self) -> Option<i64> {
        let value = i64::from(self.unsigned()?);
        Some((value >> 1) ^ -(value & 1))
    }

    /// How far the next entry of a table of lines advances the bytecode index and the line.
    fn line_entry(&mut self) -> Option<(i64, i64)> {
        match *self.bytes.next()? {
            END_OF_LINES => None,
            LONG_LINE_ENTRY => Some((self.signed()?, self.signed()?)),
            byte => Some(((byte >> 3).into(), (byte & 7).into())),
        }
    }

    pub fn lines(mut self) -> LineTable {
        let mut entries = Vec::new();
        let (mut index, mut line) = (0, 0);
        while let Some((more_index, more_lines)) = self.line_entry() {
            index += more_index;
            line += more_lines;
            entries.push((index, line));
        }
        // A class file may list them in any order.
        entries.sort_by_key(|(index, _)| *index);
        let mut table = LineTable::default();
        for (index, line) in entries {
            table.add(index, Some(line));
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(mut value: u32, excess: u32, bytes: &mut Vec<u8>) {
        let low_values = 192 - excess;
        for _ in 1..LONGEST_NUMBER {
            if value < low_values {
                break;
            }
            value -= low_values;
            bytes.push((192 + value % 64) as u8);
            value /= 64;
        }
        bytes.push((value + excess) as u8);
    }

    #[test]
    fn numbers_of_every_size_come_back_in_both_encodings() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (version, excess) in [(17, 0), (21, 1)] {
            let values = Vec::from_iter((0..2000).map(|_| rng.u32(..) >> rng.u32(..32)));
            let mut bytes = Vec::new();
            for value in &values {
                encode(*value, excess, &mut bytes);
            }
            let mut stream = Stream::new(&bytes, version);
            let decoded = Vec::from_iter(std::iter::from_fn(|| stream.unsigned()));
            assert_eq!(decoded, values);
        }
    }
}
