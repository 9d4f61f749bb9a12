//! The three forms in which CPython has kept the lines of bytecode.

use crate::runtimes::lines::LineTable;

#[derive(Clone, Copy, Debug)]
pub enum LineFormat {
    /// 3.9: pairs of how far the offset and the line advance.
    Steps,
    /// 3.10: pairs of a length, and how far the line advances before it.
    Ranges,
    /// From 3.11 on: entries of several lengths, with columns.
    Locations,
}

/// In place of an advance, for code that has no line.
const RANGE_WITHOUT_LINE: i8 = -128;

/// Six bits a byte, the lowest first. The sign is the lowest bit of all.
fn signed_number(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (place, byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 0x3f) << (6 * place);
        if byte & 0x40 == 0 {
            break;
        }
    }
    if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    }
}

fn add_locations(table: &mut LineTable, bytes: &[u8], mut line: i64) {
    let mut offset = 0;
    // Only an entry's first byte has its highest bit set.
    for entry in bytes.chunk_by(|_, next| next & 0x80 == 0) {
        let form = entry[0] >> 3 & 0xf;
        line += match form {
            10..=12 => i64::from(form - 10),
            13 | 14 => signed_number(&entry[1..]),
            _ => 0,
        };
        table.add(offset, Some(line).filter(|_| form != 15));
        offset += 2 * i64::from((entry[0] & 7) + 1);
    }
}

impl LineFormat {
    /// The table is by offsets in bytes.
    pub fn decode(self, bytes: &[u8], first_line: u32) -> LineTable {
        let mut table = LineTable::default();
        let mut line = i64::from(first_line);
        let mut offset = 0;
        let (pairs, _) = bytes.as_chunks();
        match self {
            Self::Steps => {
                table.add(0, Some(line));
                for [length, advance] in pairs {
                    offset += i64::from(*length);
                    line += i64::from(*advance as i8);
                    table.add(offset, Some(line));
                }
            }
            Self::Ranges => {
                for [length, advance] in pairs {
                    let advance = Some(*advance as i8).filter(|one| *one != RANGE_WITHOUT_LINE);
                    line += i64::from(advance.unwrap_or(0));
                    table.add(offset, advance.map(|_| line));
                    offset += i64::from(*length);
                }
            }
            Self::Locations => add_locations(&mut table, bytes, line),
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Steps of two bytes of code each, with the line moving up and down.
    #[test]
    fn every_form_gives_back_the_line_of_each_instruction() {
        let mut rng = fastrand::Rng::with_seed(3);
        let advances = Vec::from_iter((0..500).map(|_| rng.i8(-100..100)));
        let (mut steps, mut ranges, mut locations) = (Vec::new(), Vec::new(), Vec::new());
        for (index, advance) in advances.iter().enumerate() {
            steps.extend([if index == 0 { 0 } else { 2 }, *advance as u8]);
            ranges.extend([2, *advance as u8]);
            let number = advance.unsigned_abs() << 1 | u8::from(*advance < 0);
            locations.extend([0x80 | 13 << 3, 0x40 | number & 0x3f, number >> 6]);
        }
        for (format, bytes) in [
            (LineFormat::Steps, steps),
            (LineFormat::Ranges, ranges),
            (LineFormat::Locations, locations),
        ] {
            let table = format.decode(&bytes, 100_000);
            let mut line = 100_000u32;
            for (offset, advance) in (0..).step_by(2).zip(&advances) {
                line = line.wrapping_add_signed((*advance).into());
                assert_eq!(table.line_at(offset), Some(line), "{format:?}");
            }
            let noise = Vec::from_iter((0..5000).map(|_| rng.u8(..)));
            assert!(format.decode(&noise, u32::MAX).bytes() <= 16 * noise.len());
        }
    }
}
