//! A compact table of functions by address.

use super::image::Image;
use crate::decode::Reader;
use crate::model::{Text, text};

/// The longest name that is read.
pub const MAX_NAME: usize = 16 << 10;
/// Marks a name that was left in the file.
const IN_FILE: u32 = 1 << 31;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub start: u64,
    pub size: u32,
    name: u32,
}

impl Entry {
    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.size.into())
    }
}

pub struct Found {
    pub start: u64,
    pub end: u64,
    pub name: Text,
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
    pub fn add(&mut self, start: u64, size: u64, name: &[u8]) {
        if let Some(at) = u32::try_from(self.names.len())
            .ok()
            .filter(|at| u64::from(*at) < 2 * super::image::MAX_READ)
        {
            self.names.extend(name.iter().take(MAX_NAME).chain(&[0]));
            self.entries.push(Entry {
                start,
                size: size.try_into().unwrap_or(u32::MAX),
                name: at,
            });
        }
    }

    /// Adds a function whose name is at this offset of [`Self::strings`].
    pub fn add_in_file(&mut self, start: u64, size: u64, name: u32) {
        self.entries.push(Entry {
            start,
            size: size.try_into().unwrap_or(u32::MAX),
            name: name | IN_FILE,
        });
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
        // A few steps back find a function that has smaller ones nested in it.
        let before = &self.entries[..self.entries.partition_point(|entry| entry.start <= address)];
        before
            .iter()
            .rev()
            .take(4)
            .find(|entry| address < entry.end())
    }

    pub fn find(&self, address: u64, image: Option<&Image>) -> Option<Found> {
        let entry = self.entry(address)?;
        let name = if entry.name & IN_FILE == 0 {
            text(Reader::at(&self.names, entry.name as usize).c_string())
        } else {
            let (image, offset) = (
                image?,
                self.strings?.checked_add((entry.name & !IN_FILE).into())?,
            );
            let short = image
                .read_up_to(offset, 512)
                .filter(|bytes| bytes.contains(&0));
            text(Reader(&short.or_else(|| image.read_up_to(offset, MAX_NAME as u64))?).c_string())
        };
        (!name.is_empty()).then(|| Found {
            start: entry.start,
            end: entry.end(),
            name,
        })
    }
}
