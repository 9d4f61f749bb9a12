//! `/tmp/perf-PID.map`, in which a JIT names its code.
//!
//! A map can be far larger than the budget, so its lines are not kept. An index holds the addresses that each block
//! of the file covers. Only appended bytes are indexed, and a lookup reads only the blocks that can hold its lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use super::image::Stamp;
use crate::model::Map;

/// Of a longer map, the newest part is read.
const MAX_BYTES: u64 = 64 << 20;
/// The longest piece of code that a line may name.
const MAX_CODE_SIZE: u64 = 16 << 20;
/// This is also the longest line.
const BLOCK_SIZE: u64 = 32 << 10;
/// The closest ranges of a block are joined until this many are left.
const RANGES_PER_BLOCK: usize = 32;
/// Ranges that are closer than this are always joined.
const LEAST_GAP: u64 = 4096;
const MAX_REMEMBERED: usize = 7000;
/// About the most that an index takes, whatever its map holds.
pub const MAX_INDEX_BYTES: usize = 2 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapLine<'a> {
    pub code: Range<u64>,
    pub name: &'a [u8],
}

fn hexadecimal(field: &[u8]) -> Option<u64> {
    let digits = std::str::from_utf8(field).ok()?;
    u64::from_str_radix(digits.trim_start_matches("0x"), 16).ok()
}

/// `START SIZE name`, in hexadecimal.
fn parse(line: &[u8]) -> Option<MapLine<'_>> {
    let mut fields = line.splitn(3, |byte| *byte == b' ');
    let start = hexadecimal(fields.next()?)?;
    let size = hexadecimal(fields.next()?).filter(|size| *size <= MAX_CODE_SIZE)?;
    let name = fields.next()?.trim_ascii();
    let code = start..start.checked_add(size)?;
    (!name.is_empty()).then_some(MapLine { code, name })
}

/// `bytes` holds whole lines.
fn lines(mut bytes: &[u8]) -> impl DoubleEndedIterator<Item = MapLine<'_>> {
    let mut lines = Vec::new();
    while !bytes.is_empty() {
        let line = bytes;
        let length = bytes.skip_until(b'\n').unwrap_or(line.len());
        lines.extend(parse(&line[..length]));
    }
    lines.into_iter()
}

/// A few ranges that cover all the code that these lines name.
fn covering_ranges(bytes: &[u8]) -> Box<[Range<u64>]> {
    let mut ranges: Vec<_> = lines(bytes).map(|line| line.code).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let mut gap = LEAST_GAP;
    loop {
        ranges.dedup_by(|next, kept| {
            let is_close = next.start <= kept.end.saturating_add(gap);
            if is_close {
                kept.end = kept.end.max(next.end);
            }
            is_close
        });
        if ranges.len() <= RANGES_PER_BLOCK {
            return ranges.into();
        }
        gap = gap.saturating_mul(2);
    }
}

fn read(file: &File, range: &Range<u64>) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    file.read_exact_at(&mut bytes, range.start)?;
    Ok(bytes)
}

/// Some whole lines of the file.
#[derive(Debug)]
struct Block {
    offsets: Range<u64>,
    checksum: u32,
    code: Box<[Range<u64>]>,
}

impl Block {
    /// `None` if the file no longer holds what was indexed.
    fn read(&self, file: &File) -> Option<Vec<u8>> {
        let bytes = read(file, &self.offsets).ok()?;
        (crc32fast::hash(&bytes) == self.checksum).then_some(bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Version {
    device: u64,
    inode: u64,
    size: u64,
    stamp: Stamp,
}

#[derive(Debug, Default)]
pub struct PerfMapIndex {
    /// The file as it was when it was last indexed.
    version: Option<Version>,
    blocks: Vec<Block>,
    /// Where indexing goes on.
    end: u64,
    /// Whether `end` lies in a line whose start was not read.
    is_mid_line: bool,
    /// For addresses that were asked before, the file offsets in which no line names them. This spares a map whose
    /// lines are in no order from being searched for the same address again.
    searched: Map<u64, Range<u64>>,
}

impl PerfMapIndex {
    pub fn bytes(&self) -> usize {
        let ranges = self.blocks.iter().map(|block| size_of_val(&*block.code));
        self.blocks.capacity() * size_of::<Block>()
            + ranges.sum::<usize>()
            + self.searched.capacity() * size_of::<(u64, Range<u64>, u64)>()
    }

    fn was_appended_to(&self, file: &File, now: Version) -> bool {
        let Some(before) = self.version else {
            return false;
        };
        let mut ends = self.blocks.first().into_iter().chain(self.blocks.last());
        before.device == now.device
            && before.inode == now.inode
            && before.size < now.size
            && ends.all(|block| block.read(file).is_some())
    }

    /// Indexes what was appended, or all of a file that was truncated, rewritten or replaced.
    fn update(&mut self, file: &File) -> io::Result<()> {
        let metadata = file.metadata()?;
        let now = Version {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            stamp: Stamp::of(&metadata),
        };
        if self.version == Some(now) {
            return Ok(());
        }
        if !self.was_appended_to(file, now) {
            *self = Self::default();
        }
        // The last block is made anew, so that small appends do not make many small blocks.
        if let Some(last) = self.blocks.pop_if(|last| last.offsets.end == self.end) {
            self.end = last.offsets.start;
        }
        let oldest = now.size.saturating_sub(MAX_BYTES);
        self.blocks.retain(|block| block.offsets.start >= oldest);
        if self.end < oldest {
            self.end = oldest;
            self.is_mid_line = true;
        }
        self.version = None;
        self.index_until(file, now.size)?;
        self.version = Some(now);
        Ok(())
    }

    fn index_until(&mut self, file: &File, size: u64) -> io::Result<()> {
        let is_newline = |byte: &u8| *byte == b'\n';
        while self.end < size {
            let start = self.end;
            let bytes = read(file, &(start..size.min(start + BLOCK_SIZE)))?;
            let Some(last_newline) = bytes.iter().rposition(is_newline) else {
                if (bytes.len() as u64) < BLOCK_SIZE {
                    // The JIT is still writing this line.
                    break;
                }
                self.end += BLOCK_SIZE;
                self.is_mid_line = true;
                continue;
            };
            let mut skipped = 0;
            if std::mem::take(&mut self.is_mid_line) {
                skipped = bytes.iter().position(is_newline).unwrap_or(0) + 1;
            }
            let whole_lines = &bytes[skipped..last_newline + 1];
            self.end = start + last_newline as u64 + 1;
            self.blocks.push(Block {
                offsets: start + skipped as u64..self.end,
                checksum: crc32fast::hash(whole_lines),
                code: covering_ranges(whole_lines),
            });
        }
        Ok(())
    }

    fn may_name(&self, block: &Block, address: u64) -> bool {
        self.searched.get(&address).is_none_or(|searched| {
            block.offsets.start < searched.start || searched.end < block.offsets.end
        })
    }

    /// Goes from the newest line to the oldest. Returns false at a block that has changed.
    fn search(
        &mut self,
        file: &File,
        unnamed: &mut BTreeMap<u64, usize>,
        found: &mut impl FnMut(usize, &MapLine),
    ) -> bool {
        // The last block may still grow, so it never counts as searched.
        let searched_until = self.blocks.last().map_or(0, |last| last.offsets.start);
        if self.searched.len() + unnamed.len() > MAX_REMEMBERED {
            self.searched
                .retain(|address, _| unnamed.contains_key(address));
        }
        let mut searched_from = Vec::new();
        for block in self.blocks.iter().rev() {
            let mut covered = block
                .code
                .iter()
                .flat_map(|code| unnamed.range(code.clone()));
            if !covered.any(|(address, _)| self.may_name(block, *address)) {
                continue;
            }
            let Some(bytes) = block.read(file) else {
                return false;
            };
            for line in lines(&bytes).rev() {
                for (address, index) in unnamed.extract_if(line.code.clone(), |_, _| true) {
                    found(index, &line);
                    searched_from.push((address, block.offsets.end));
                }
            }
        }
        searched_from.extend(unnamed.keys().map(|address| (*address, 0)));
        for (address, start) in searched_from {
            if self.searched.len() < MAX_REMEMBERED || self.searched.contains_key(&address) {
                self.searched.insert(address, start..searched_until);
            }
        }
        true
    }

    /// Calls `found` with the index of each address that a line names. A later line wins, since JITs reuse memory.
    pub fn look_up(
        &mut self,
        file: &File,
        addresses: &[u64],
        mut found: impl FnMut(usize, &MapLine),
    ) -> io::Result<()> {
        let mut unnamed = addresses.iter().copied().zip(0..).collect();
        self.update(file)?;
        if !self.search(file, &mut unnamed, &mut found) {
            *self = Self::default();
            self.update(file)?;
            self.search(file, &mut unnamed, &mut found);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn names(index: &mut PerfMapIndex, file: &File, addresses: &[u64]) -> Vec<Option<String>> {
        let mut names = vec![None; addresses.len()];
        let found = |at: usize, line: &MapLine| {
            assert!(line.code.contains(&addresses[at]));
            names[at] = Some(String::from_utf8_lossy(line.name).into());
        };
        index.look_up(file, addresses, found).unwrap();
        names
    }

    fn file_of(content: &str) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(content.as_bytes()).unwrap();
        file
    }

    #[test]
    fn the_last_whole_line_wins() {
        let file = file_of("100 20 old\njunk\n0x110 0x10 JS:*new name\r\n120 10 half writt");
        assert_eq!(
            names(&mut PerfMapIndex::default(), &file, &[0x100, 0x11f, 0x120]),
            [Some("old".into()), Some("JS:*new name".into()), None]
        );
    }

    #[test]
    fn the_end_of_an_overlong_line_is_not_taken_for_a_line() {
        let long = "x".repeat(BLOCK_SIZE as usize);
        let file = file_of(&format!("{long}100 10 tail\n200 10 next\n"));
        assert_eq!(
            names(&mut PerfMapIndex::default(), &file, &[0x100, 0x200]),
            [None, Some("next".into())]
        );
    }

    #[test]
    fn whatever_is_found_covers_its_address() {
        let parts = &["1", "f", "ffffffffffffffff", " ", " ", "\n", "0x", "é"];
        for map in crate::syntax::jumbles(parts).take(2000) {
            names(&mut PerfMapIndex::default(), &file_of(&map), &[15]);
        }
    }

    #[test]
    fn after_any_appends_and_rewrites_the_index_agrees_with_a_full_read() {
        let mut rng = fastrand::Rng::with_seed(8);
        let (file, mut index) = (file_of(""), PerfMapIndex::default());
        let (mut content, mut written) = (Vec::new(), 0);
        for round in 0..40 {
            if rng.usize(..8) == 0 {
                file.set_len(0).unwrap();
                content.clear();
                written = 0;
            }
            for line in 0..rng.usize(1..1500) {
                let (start, size) = (rng.u64(..1 << 24), rng.u64(..4096));
                writeln!(content, "{start:x} {size:x} function_{round}_{line}").unwrap();
            }
            // The write may stop in the middle of a line.
            let end = content.len() - rng.usize(..10);
            file.write_all_at(&content[written..end], written as u64)
                .unwrap();
            written = end;
            let whole = content[..end].iter().rposition(|byte| *byte == b'\n');
            let all: Vec<_> = lines(&content[..whole.unwrap_or(0)]).collect();
            let addresses: Vec<_> = (0..100).filter(|_| rng.bool()).map(|n| n << 17).collect();
            let expected = addresses.iter().map(|address| {
                let line = all.iter().rfind(|line| line.code.contains(address))?;
                Some(String::from_utf8_lossy(line.name).into())
            });
            assert_eq!(
                names(&mut index, &file, &addresses),
                Vec::from_iter(expected)
            );
        }
    }
}
