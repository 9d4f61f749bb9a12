//! A compact table of functions by address.

use std::ffi::CStr;

use super::budget::Reservation;
use super::cfi::Bounds;
use super::image::Image;
use crate::decode::Reader;
use crate::model::{Text, text};

/// The longest name that is read.
pub const MAX_NAME: usize = 16 << 10;
/// Nearly all names are shorter than this, so one read of it is tried first.
const USUAL_NAME: u64 = 512;
/// Marks a name that was left in the file.
const IN_FILE: u32 = 1 << 31;
/// Marks a function of which only the bounds are known.
const UNNAMED: u32 = u32::MAX;
/// How many entries back a function is looked for that has smaller ones nested in it.
const MAX_NESTED: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub start: u64,
    pub size: u32,
    name: u32,
}

impl Entry {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.size.into())
    }

    pub fn has_name(&self) -> bool {
        self.name != UNNAMED
    }
}

/// The name at an offset of a string table.
pub fn name_at(strings: &[u8], offset: u32) -> &[u8] {
    let rest = Reader::at(strings, offset as usize).0;
    let longest = &rest[..rest.len().min(MAX_NAME)];
    CStr::from_bytes_until_nul(longest).map_or(longest, CStr::to_bytes)
}

/// The names of a large file stay there, and only those of sampled functions are ever read.
#[derive(Debug, Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    names: Vec<u8>,
    /// The file offset of the string table that holds the other names.
    pub strings: Option<u64>,
}

impl Table {
    fn push(&mut self, start: u64, size: u64, name: u32) {
        let size = size.try_into().unwrap_or(u32::MAX);
        self.entries.push(Entry { start, size, name });
    }

    /// `None` if there is no memory for it.
    #[must_use]
    pub fn add(&mut self, start: u64, size: u64, name: &[u8], memory: &Reservation) -> Option<()> {
        let name = &name[..name.len().min(MAX_NAME)];
        let offset = u32::try_from(self.names.len()).ok();
        let offset = offset.filter(|offset| offset & IN_FILE == 0)?;
        memory.take(size_of::<Entry>() + name.len() + 1)?;
        self.names.extend(name);
        self.names.push(0);
        self.push(start, size, offset);
        Some(())
    }

    /// Adds a function whose name is at this offset of [`Self::strings`].
    #[must_use]
    pub fn add_in_file(
        &mut self,
        start: u64,
        size: u64,
        name: u32,
        memory: &Reservation,
    ) -> Option<()> {
        memory.take(size_of::<Entry>())?;
        self.push(start, size, name | IN_FILE);
        Some(())
    }

    /// Adds the functions that overlap none of a finished table, and finishes it again.
    pub fn add_unnamed(&mut self, functions: &[Bounds], memory: &Reservation) {
        let named = self.entries.len();
        for bounds in functions {
            let end = bounds.start.saturating_add(bounds.size.into());
            let before_end = self.entries[..named].partition_point(|entry| entry.start < end);
            let mut nearest = self.entries[..before_end].iter().rev().take(MAX_NESTED);
            if nearest.any(|entry| entry.end() > bounds.start) {
                continue;
            }
            if memory.take(size_of::<Entry>()).is_none() {
                break;
            }
            self.push(bounds.start, bounds.size.into(), UNNAMED);
        }
        self.finish();
    }

    /// Sorts the entries. Of those at one address, the first added stays.
    pub fn finish(&mut self) {
        self.entries.retain(|entry| entry.size > 0);
        self.entries.sort_by_key(|entry| entry.start);
        self.entries.dedup_by_key(|entry| entry.start);
        self.entries.shrink_to_fit();
        self.names.shrink_to_fit();
    }

    pub fn bytes(&self) -> usize {
        self.entries.capacity() * size_of::<Entry>() + self.names.capacity()
    }

    pub fn entry(&self, address: u64) -> Option<&Entry> {
        let after = self.entries.partition_point(|entry| entry.start <= address);
        let before = self.entries[..after].iter().rev();
        before.take(MAX_NESTED).find(|entry| address < entry.end())
    }

    /// `None` also if the name is in the file, and that is not open.
    pub fn name(&self, entry: &Entry, image: Option<&Image>) -> Option<Text> {
        let name = if entry.name & IN_FILE == 0 {
            text(name_at(&self.names, entry.name))
        } else {
            let offset = self.strings?.checked_add((entry.name & !IN_FILE).into())?;
            let mut bytes = image?.read_up_to(offset, USUAL_NAME)?;
            if !bytes.contains(&0) {
                bytes = image?.read_up_to(offset, MAX_NAME as u64)?;
            }
            text(name_at(&bytes, 0))
        };
        (!name.is_empty()).then_some(name)
    }
}
