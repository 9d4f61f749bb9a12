//! Names from a jitdump file. The file holds the code too and only grows, so an index of its newest records is kept.

use std::collections::{BTreeMap, VecDeque};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use super::table::MAX_NAME;
use crate::decode::Reader;
use crate::decode::jitdump::{self, Error, Event, FILE_HEADER_LEN, LOAD_FIELDS_LEN};
use crate::model::Map;

/// With more pieces of code than this, the oldest are forgotten.
const MAX_PIECES: usize = 1 << 16;
pub const MAX_INDEX_BYTES: usize = MAX_PIECES * size_of::<Piece>();
const WINDOW_SIZE: u64 = 32 << 10;
/// Nearly all names are shorter than this.
const USUAL_NAME: u64 = 512;

#[derive(Clone, Debug)]
struct Piece {
    code: Range<u64>,
    index: u64,
    /// The offset of its name. `None` if it was moved here, so that its load has the name.
    name: Option<std::num::NonZeroU64>,
}

/// How far a file has been indexed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Indexed {
    Whole,
    /// The time ran out. Newer records may cover any address.
    InPart,
    /// The same holds for what follows the damage.
    Damaged,
}

#[derive(Debug, Default)]
pub struct JitDumpIndex {
    /// It has the time at which the file was begun, and so tells a file that was begun again.
    header: Vec<u8>,
    /// The offset of the next record.
    end: u64,
    pieces: VecDeque<Piece>,
}

fn read_up_to(file: &File, offset: u64, len: u64, size: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len.min(size.saturating_sub(offset)) as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

fn read_name(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    let mut bytes = read_up_to(file, offset, USUAL_NAME, size)?;
    if !bytes.contains(&0) {
        bytes = read_up_to(file, offset, MAX_NAME as u64, size)?;
    }
    Ok(Reader(&bytes).c_string().to_vec())
}

impl JitDumpIndex {
    pub fn bytes(&self) -> usize {
        self.pieces.capacity() * size_of::<Piece>()
    }

    fn add(&mut self, event: Event) {
        let (code, index, name) = match event {
            Event::Load { code, index } => (code, index, self.end + LOAD_FIELDS_LEN),
            Event::Move { code, index } => (code, index, 0),
            Event::Other => return,
        };
        if self.pieces.len() == MAX_PIECES {
            self.pieces.pop_front();
        }
        let name = name.try_into().ok();
        self.pieces.push_back(Piece { code, index, name });
    }

    /// Indexes what was appended.
    pub fn update(&mut self, file: &File, until: Instant) -> io::Result<Indexed> {
        let size = file.metadata()?.len();
        let header = read_up_to(file, 0, FILE_HEADER_LEN as u64, size)?;
        if header != self.header || size < self.end {
            *self = Self::default();
            if header.len() < FILE_HEADER_LEN {
                return Ok(Indexed::Whole);
            }
            let Some(first) = jitdump::first_record(&header) else {
                return Ok(Indexed::Damaged);
            };
            self.header = header;
            self.end = first;
        }
        while self.end < size {
            if Instant::now() > until {
                return Ok(Indexed::InPart);
            }
            let start = self.end;
            let window = read_up_to(file, start, WINDOW_SIZE, size)?;
            loop {
                match jitdump::record(Reader::at(&window, (self.end - start) as usize).0) {
                    Ok(record) if self.end + u64::from(record.len) <= size => {
                        self.add(record.event);
                        self.end += u64::from(record.len);
                    }
                    Err(Error::Damaged) => return Ok(Indexed::Damaged),
                    Err(Error::Unfinished) if self.end > start => break,
                    // The JIT is still writing this record.
                    Ok(_) | Err(Error::Unfinished) => return Ok(Indexed::Whole),
                }
            }
        }
        Ok(Indexed::Whole)
    }

    /// Calls `found` with the indexes of the addresses in one piece of code, its range and its name. A later record
    /// wins, since JITs reuse memory.
    pub fn look_up(
        &self,
        file: &File,
        addresses: &[u64],
        mut found: impl FnMut(&[usize], Range<u64>, &[u8]),
    ) -> io::Result<()> {
        let mut unnamed: BTreeMap<u64, usize> = addresses.iter().copied().zip(0..).collect();
        // By the index of a piece, the places where it was hit.
        let mut hits = Map::<u64, Vec<(Range<u64>, Vec<usize>)>>::default();
        for piece in self.pieces.iter().rev() {
            let within = unnamed.extract_if(piece.code.clone(), |_, _| true);
            let within: Vec<_> = within.map(|(_, at)| at).collect();
            if !within.is_empty() {
                let places = hits.entry(piece.index).or_default();
                places.push((piece.code.clone(), within));
            }
            if let Some(offset) = piece.name
                && let Some(places) = hits.remove(&piece.index)
            {
                let name = read_name(file, offset.get())?;
                for (code, within) in places {
                    found(&within, code, &name);
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::time::Duration;

    use super::*;

    fn record(kind: u32, words: &[u64], rest: &[u8]) -> Vec<u8> {
        let len = (32 + 8 * words.len() + rest.len()) as u32;
        let mut bytes = [kind.to_le_bytes(), len.to_le_bytes()].concat();
        bytes.extend([0; 24]);
        bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        [&bytes, rest].concat()
    }

    fn load(start: u64, index: u64, name: &str) -> Vec<u8> {
        let name_and_code = [name.as_bytes(), &[0; 17]].concat();
        record(0, &[start, 16, index], &name_and_code)
    }

    fn new_file() -> File {
        let mut file = tempfile::tempfile().unwrap();
        let header = [0x4a69_5444_u32, 1, 40, 62, 0, 1, 0, 0, 0, 0];
        file.write_all(header.map(u32::to_le_bytes).as_flattened())
            .unwrap();
        file
    }

    fn update(index: &mut JitDumpIndex, file: &File) -> Indexed {
        let until = Instant::now() + Duration::from_secs(60);
        index.update(file, until).unwrap()
    }

    fn names(index: &JitDumpIndex, file: &File, addresses: &[u64]) -> Vec<String> {
        let mut names = vec![String::new(); addresses.len()];
        let found = |within: &[usize], code: Range<u64>, name: &[u8]| {
            for at in within {
                assert!(code.contains(&addresses[*at]));
                names[*at] = String::from_utf8_lossy(name).into();
            }
        };
        index.look_up(file, addresses, found).unwrap();
        names
    }

    #[test]
    fn the_newest_whole_record_wins_and_moved_code_keeps_its_name() {
        let (mut file, mut index) = (new_file(), JitDumpIndex::default());
        let records = [
            load(0x100, 1, "first"),
            record(1, &[0x100, 0x200, 16, 1], &[]),
            record(2, &[], &[7; 100_000]),
            load(0x100, 2, "second"),
            load(0x300, 3, "late"),
        ]
        .concat();
        let (written, rest) = records.split_at(records.len() - 20);
        let addresses = [0x10f, 0x110, 0x200, 0x300];

        file.write_all(written).unwrap();
        assert_eq!(update(&mut index, &file), Indexed::Whole);
        assert_eq!(
            names(&index, &file, &addresses),
            ["second", "", "first", ""]
        );

        file.write_all(rest).unwrap();
        update(&mut index, &file);
        assert_eq!(names(&index, &file, &addresses)[3], "late");
    }

    #[test]
    fn a_record_of_no_length_or_a_huge_one_is_damage() {
        for len in [0, u32::MAX] {
            let mut file = new_file();
            file.write_all([0, len, 0, 0].map(u32::to_le_bytes).as_flattened())
                .unwrap();
            let mut index = JitDumpIndex::default();
            assert_eq!(update(&mut index, &file), Indexed::Damaged);
        }
    }

    #[test]
    fn the_index_of_an_endless_file_stays_bounded() {
        let (mut file, mut index) = (new_file(), JitDumpIndex::default());
        let loads = (0..100_000).flat_map(|number| load(16 * number, number, "f"));
        file.write_all(&Vec::from_iter(loads)).unwrap();
        update(&mut index, &file);
        assert!(index.bytes() <= MAX_INDEX_BYTES);
        assert_eq!(names(&index, &file, &[0, 16 * 99_999]), ["", "f"]);
    }
}
