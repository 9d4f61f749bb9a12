//! All that one file tells of how to find the callers of its code.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};

use super::budget::Reservation;
use super::cfi::{CfiEntry, CfiSection};
use super::debug_file;
use super::elf::{Elf, Segment, address_of, offset_of};
use super::exports::Exports;
use super::go::{GoFrame, GoFrames};
use super::image::{FileKey, Image};
use crate::model::Mapping;

const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.sec", ".plt.got", ".iplt"];
/// The assembly at a file's entry point is shorter than this.
const LONGEST_ENTRY_CODE: u64 = 128;
/// What glibc leaves without an entry in `clone` and `clone3` on x86-64: the system call, a test, two jumps and a return.
const CLONE_CALL_BYTES: u64 = 10;
const CLONE_CALL_START: [u8; 6] = [0x0f, 0x05, 0x48, 0x85, 0xc0, 0x7c];
/// The entry after it is that of the new thread's first function, which is shorter than this.
const LONGEST_THREAD_START: u32 = 32;
const MAX_CLONE_CANDIDATES: usize = 256;

/// It never changes, so sessions read it without asking the store.
#[derive(Debug)]
pub struct UnwindTable {
    /// No other table has had this number.
    pub id: u64,
    /// The file that it was read from.
    pub file: FileKey,
    /// Empty unless the file holds a language runtime, which finds its own frames by them.
    pub exports: Exports,
    segments: Vec<Segment>,
    go: Option<GoFrames>,
    /// `.eh_frame` comes before `.debug_frame`.
    sections: Vec<CfiSection>,
    stubs: Vec<Range<u64>>,
    entry_code: Range<u64>,
    clone_calls: Vec<Range<u64>>,
}

/// What a table has for some code.
pub enum Coverage<'a> {
    Cfi(CfiEntry<'a>),
    Go(GoFrame),
    /// A PLT stub, which has no frame.
    Stub,
    /// Where a process starts. The dynamic linker and musl have no entry for it.
    EntryPoint,
    /// The system call that makes a thread, and that returns in both.
    CloneCall,
    /// The table is damaged, and the code's entry may be among what could not be read.
    Damaged,
    None,
}

fn debug_frame(elf: &Elf, debug_dirs: &[PathBuf]) -> Option<CfiSection> {
    if elf.section(".debug_frame").is_some() {
        return CfiSection::debug_frame(elf);
    }
    let image = debug_file::find_on_disk(elf, debug_dirs)?;
    CfiSection::debug_frame(&Elf::parse(&image, elf.memory)?)
}

/// From the entry point to the next function that has an entry.
fn entry_code(entry_point: u64, sections: &[CfiSection]) -> Range<u64> {
    let starts = sections.iter().flat_map(|section| &section.functions);
    let later = starts
        .map(|bounds| bounds.start)
        .filter(|start| *start >= entry_point);
    let longest = entry_point.saturating_add(LONGEST_ENTRY_CODE);
    entry_point..later.min().map_or(entry_point, |next| next.min(longest))
}

fn clone_calls(elf: &Elf, section: &CfiSection) -> Vec<Range<u64>> {
    let gaps = section.functions.windows(2).filter_map(|pair| {
        let gap = pair[0].start.checked_add(pair[0].size.into())?..pair[1].start;
        let may_be_one = gap.end.checked_sub(gap.start) == Some(CLONE_CALL_BYTES)
            && pair[1].size < LONGEST_THREAD_START;
        may_be_one.then_some(gap)
    });
    let has_the_code = |gap: &Range<u64>| {
        let offset = offset_of(&elf.segments, gap.start);
        let code = offset.and_then(|offset| elf.image.read(offset, CLONE_CALL_BYTES));
        code.is_some_and(|code| code.starts_with(&CLONE_CALL_START))
    };
    // A gap that only aligns the next function ends on a multiple of 16, and there are many of those.
    let mut gaps: Vec<_> = gaps.collect();
    gaps.sort_by_key(|gap| gap.end.is_multiple_of(16));
    gaps.truncate(MAX_CLONE_CANDIDATES);
    gaps.into_iter().filter(has_the_code).collect()
}

impl UnwindTable {
    /// `None` for a file that is not ELF, or whose table does not fit in `memory`.
    pub(super) fn load(
        image: &Image,
        debug_dirs: &[PathBuf],
        memory: &Reservation,
    ) -> Option<Self> {
        static LOADED: AtomicU64 = AtomicU64::new(0);
        let elf = Elf::parse(image, memory)?;
        let go = GoFrames::load(&elf);
        let mut sections = Vec::from_iter(CfiSection::eh_frame(&elf));
        // Go's own `.debug_frame` does not say where the frame pointer is saved.
        if go.is_none() {
            sections.extend(debug_frame(&elf, debug_dirs));
        }
        let exports = Exports::load(&elf, sections.first()).unwrap_or_default();
        // With a part missing, code would be taken to have no entry, and its frame pointer trusted.
        if memory.shortage().is_some() {
            return None;
        }
        image.verify()?;
        let stubs = STUB_SECTIONS.iter().filter_map(|name| elf.section(name));
        Some(Self {
            id: LOADED.fetch_add(1, Ordering::Relaxed) + 1,
            file: image.key,
            exports,
            go,
            stubs: stubs
                .map(|section| section.address..section.address.saturating_add(section.size))
                .collect(),
            entry_code: entry_code(elf.entry_point, &sections),
            clone_calls: sections
                .first()
                .map_or(Vec::new(), |first| clone_calls(&elf, first)),
            sections,
            segments: elf.segments,
        })
    }

    pub(super) fn bytes(&self) -> usize {
        self.sections.iter().map(CfiSection::memory).sum::<usize>()
            + self.go.as_ref().map_or(0, GoFrames::bytes)
            + self.exports.bytes()
            + self.segments.capacity() * size_of::<Segment>()
    }

    /// What to add to an address of the file, to get that in a process which has this mapping of its code.
    pub fn bias(&self, mapping: &Mapping) -> Option<u64> {
        let size = mapping.end.saturating_sub(mapping.start);
        // A mapping begins at a page, which may be before its segment.
        let is_mapped = |segment: &&Segment| {
            segment.executable
                && segment.offset < mapping.offset.saturating_add(size)
                && mapping.offset < segment.offset.saturating_add(segment.size)
        };
        let segment = self.segments.iter().find(is_mapped)?;
        let file_start = mapping.start.wrapping_sub(mapping.offset);
        Some(
            file_start
                .wrapping_add(segment.offset)
                .wrapping_sub(segment.address),
        )
    }

    /// What it has for the code at a file offset.
    pub fn coverage(&self, offset: u64) -> Coverage<'_> {
        let Some(address) = address_of(&self.segments, offset) else {
            return Coverage::None;
        };
        if let Some(frame) = self.go.as_ref().and_then(|go| go.at(address)) {
            return Coverage::Go(frame);
        }
        let mut sections = self.sections.iter();
        if let Some(entry) = sections.find_map(|section| section.entry(address)) {
            Coverage::Cfi(entry)
        } else if self.stubs.iter().any(|stubs| stubs.contains(&address)) {
            Coverage::Stub
        } else if self.clone_calls.iter().any(|call| call.contains(&address)) {
            Coverage::CloneCall
        } else if self.sections.iter().any(|section| section.is_damaged) {
            Coverage::Damaged
        } else if self.entry_code.contains(&address) {
            Coverage::EntryPoint
        } else {
            Coverage::None
        }
    }
}
