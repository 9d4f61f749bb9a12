//! The records of a jitdump file, in which a JIT announces its code.

use std::ops::Range;

use super::Reader;

pub const FILE_HEADER_LEN: usize = 40;
const MAGIC: u32 = 0x4a69_5444;
const RECORD_HEADER_LEN: u32 = 16;
/// The fields of a load, which its name follows.
pub const LOAD_FIELDS_LEN: u64 = 56;
/// No record that is read has more fields than this.
pub const LONGEST_FIELDS: usize = 64;
/// The longest record, and so the longest piece of code.
const MAX_RECORD_LEN: u32 = 64 << 20;

const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// `index` numbers the piece of code.
    Load {
        code: Range<u64>,
        index: u64,
    },
    Move {
        code: Range<u64>,
        index: u64,
    },
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub len: u32,
    pub event: Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The bytes end within the record's fields. The JIT may still be writing them.
    Unfinished,
    Damaged,
}

/// The offset of the first record. `None` if this is no little-endian jitdump.
pub fn first_record(header: &[u8]) -> Option<u64> {
    let mut reader = Reader(header);
    let magic = reader.u32()?;
    let _version = reader.u32()?;
    let len = u64::from(reader.u32()?);
    (magic == MAGIC && len >= FILE_HEADER_LEN as u64).then_some(len)
}

fn event(kind: u32, mut fields: Reader) -> Option<Event> {
    if ![CODE_LOAD, CODE_MOVE].contains(&kind) {
        return Some(Event::Other);
    }
    let _time = fields.u64()?;
    let _pid_and_tid = fields.u64()?;
    let _mapped_at = fields.u64()?;
    if kind == CODE_MOVE {
        let _old_start = fields.u64()?;
    }
    let start = fields.u64()?;
    let size = fields.u64().filter(|size| *size <= MAX_RECORD_LEN.into())?;
    let code = start..start.checked_add(size)?;
    let index = fields.u64()?;
    Some(match kind {
        CODE_LOAD => Event::Load { code, index },
        _ => Event::Move { code, index },
    })
}

/// Reads the fields of the record that these bytes start with.
pub fn record(bytes: &[u8]) -> Result<Record, Error> {
    let mut reader = Reader(bytes);
    let kind = reader.u32().ok_or(Error::Unfinished)?;
    let len = reader.u32().ok_or(Error::Unfinished)?;
    if !(RECORD_HEADER_LEN..=MAX_RECORD_LEN).contains(&len) {
        return Err(Error::Damaged);
    }
    let fields = bytes.get(..LONGEST_FIELDS.min(len as usize));
    let fields = Reader::at(fields.ok_or(Error::Unfinished)?, 8);
    let event = event(kind, fields).ok_or(Error::Damaged)?;
    Ok(Record { len, event })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_give_a_record_that_advances_or_an_error() {
        let mut rng = fastrand::Rng::with_seed(12);
        let mut loads = 0;
        for _ in 0..20_000 {
            let word = |_| rng.choice([0, 0, 1, 15, 64, u32::MAX]).unwrap();
            let words: Vec<u32> = (0..17).map(word).collect();
            let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            if let Ok(record) = record(&bytes[..rng.usize(..=bytes.len())]) {
                assert!(record.len >= RECORD_HEADER_LEN);
                if let Event::Load { code, .. } = record.event {
                    assert!(code.end - code.start <= MAX_RECORD_LEN.into());
                    loads += 1;
                }
            }
        }
        assert!(loads > 0);
    }
}
