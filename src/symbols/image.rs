//! The bytes of an executable file. They are read, never mapped: truncating a mapped file would kill the agent.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use super::root::Root;

const MAX_FILE: u64 = 8 << 30;
/// The most that is read in one piece, unless the caller has a budget of its own.
pub const MAX_READ: u64 = 64 << 20;

/// Tells one content from another: device, inode, size and the time of the last write.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(u64, u64, u64, i64, i64);

impl Key {
    pub fn of(metadata: &std::fs::Metadata) -> Self {
        Self(
            metadata.dev(),
            metadata.ino(),
            metadata.len(),
            metadata.mtime(),
            metadata.mtime_nsec(),
        )
    }
}

#[derive(Debug)]
enum Content {
    File(File),
    Memory(Vec<u8>),
}

#[derive(Debug)]
pub struct Image {
    content: Content,
    pub key: Key,
    /// Where it lies, for finding its debug files.
    pub path: PathBuf,
    pub root: Option<Arc<Root>>,
}

impl Image {
    pub fn of_file(file: File, path: PathBuf, root: Option<Arc<Root>>) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if metadata.len() > MAX_FILE {
            return Err(io::Error::other("larger than the limit of 8 GiB"));
        }
        Ok(Self {
            content: Content::File(file),
            key: Key::of(&metadata),
            path,
            root,
        })
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        Self {
            key: Key(0, 0, bytes.len() as u64, 0, 0),
            content: Content::Memory(bytes),
            path: PathBuf::new(),
            root: None,
        }
    }

    pub fn size(&self) -> u64 {
        self.key.2
    }

    /// Whether the file was written since it was opened, so that what is read now is something else.
    pub fn changed(&self) -> bool {
        matches!(&self.content, Content::File(file) if file.metadata().is_ok_and(|now| Key::of(&now) != self.key))
    }

    pub fn read_within(&self, offset: u64, len: u64, limit: u64) -> Option<Vec<u8>> {
        let end = offset
            .checked_add(len)
            .filter(|end| *end <= self.size() && len <= limit)?;
        match &self.content {
            Content::Memory(bytes) => Some(bytes[offset as usize..end as usize].to_vec()),
            Content::File(file) => {
                let mut bytes = vec![0; len as usize];
                file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
            }
        }
    }

    pub fn read(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        self.read_within(offset, len, MAX_READ)
    }

    /// Like [`Self::read`], but stops at the end of the file.
    pub fn read_up_to(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        self.read(offset, len.min(self.size().checked_sub(offset)?))
    }

    /// A range in pieces that are multiples of `unit`, until one cannot be read.
    pub fn pieces(&self, offset: u64, len: u64, unit: usize) -> impl Iterator<Item = Vec<u8>> {
        let step = (256 << 10) / unit * unit;
        (0..len)
            .step_by(step)
            .map_while(move |at| self.read(offset.checked_add(at)?, (len - at).min(step as u64)))
    }
}
