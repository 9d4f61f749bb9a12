//! The bytes of an executable file. They are read, never mapped: truncating a mapped file would kill the agent.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::sync::Arc;

use super::budget::Reservation;
use super::root::Root;
use crate::kernel::inode_generation;
use crate::model::{Device, Inode};

const MAX_FILE: u64 = 8 << 30;
/// The most that is read without a reservation.
const PIECE: usize = 256 << 10;
/// The checksum covers this much of each end of a file. The headers and the build id lie at the start, and the
/// section headers and the last symbol names at the end.
const CHECKED_END: u64 = 64 << 10;

/// Tells one file from another, and from what it held before it was overwritten. It holds no time, so `chmod`,
/// `touch` and a new link leave it as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileKey {
    pub inode: Inode,
    size: u64,
    checksum: u32,
}

/// While this stays equal, the file has not been written. Once it differs, the file may have been.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    size: u64,
    change_seconds: i64,
    change_nanoseconds: i64,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            size: metadata.len(),
            change_seconds: metadata.ctime(),
            change_nanoseconds: metadata.ctime_nsec(),
        }
    }
}

pub fn device_of(metadata: &Metadata) -> Device {
    Device {
        major: rustix::fs::major(metadata.dev()),
        minor: rustix::fs::minor(metadata.dev()),
    }
}

fn checksum_of_ends(file: &File, size: u64) -> io::Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let mut bytes = vec![0; size.min(CHECKED_END) as usize];
    for offset in [0, size.saturating_sub(CHECKED_END)] {
        file.read_exact_at(&mut bytes, offset)?;
        hasher.update(&bytes);
    }
    Ok(hasher.finalize())
}

#[derive(Debug)]
enum Content {
    File { file: File, opened: Stamp },
    Memory(Vec<u8>),
}

#[derive(Debug)]
pub struct Image {
    content: Content,
    pub key: FileKey,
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
        let key = FileKey {
            inode: Inode {
                device: device_of(&metadata),
                number: metadata.ino(),
                generation: inode_generation(&file),
            },
            size: metadata.len(),
            checksum: checksum_of_ends(&file, metadata.len())?,
        };
        let opened = Stamp::of(&metadata);
        Ok(Self {
            content: Content::File { file, opened },
            key,
            path,
            root,
        })
    }

    pub fn of_bytes(bytes: Vec<u8>) -> Self {
        Self {
            key: FileKey {
                inode: Inode::default(),
                size: bytes.len() as u64,
                checksum: 0,
            },
            content: Content::Memory(bytes),
            path: PathBuf::new(),
            root: None,
        }
    }

    pub fn size(&self) -> u64 {
        self.key.size
    }

    /// Another descriptor of the file, for one that grows.
    pub fn duplicate_file(&self) -> Option<File> {
        match &self.content {
            Content::File { file, .. } => file.try_clone().ok(),
            Content::Memory(_) => None,
        }
    }

    pub fn is_in_memory(&self) -> bool {
        matches!(self.content, Content::Memory(_))
    }

    /// The file's present stamp. `None` if it was overwritten, so that what is read now is something else.
    pub fn verify(&self) -> Option<Stamp> {
        let Content::File { file, opened } = &self.content else {
            return Some(Stamp::default());
        };
        let now = Stamp::of(&file.metadata().ok()?);
        let is_same = now == *opened
            || (now.size == self.size()
                && checksum_of_ends(file, now.size).ok()? == self.key.checksum);
        is_same.then_some(now)
    }

    fn contains(&self, offset: u64, len: u64) -> bool {
        offset
            .checked_add(len)
            .is_some_and(|end| end <= self.size())
    }

    /// Reads a short range.
    pub fn read(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        if len > PIECE as u64 || !self.contains(offset, len) {
            return None;
        }
        match &self.content {
            Content::Memory(bytes) => Some(bytes[offset as usize..][..len as usize].to_vec()),
            Content::File { file, .. } => {
                let mut bytes = vec![0; len as usize];
                file.read_exact_at(&mut bytes, offset).ok()?;
                Some(bytes)
            }
        }
    }

    /// Like [`Self::read`], but stops at the end of the file.
    pub fn read_up_to(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        self.read(offset, len.min(self.size().checked_sub(offset)?))
    }

    /// Reads a range of any length. It is reserved as it arrives, so a file that stalls holds only what it gave.
    pub fn read_reserved(&self, offset: u64, len: u64, memory: &Reservation) -> Option<Vec<u8>> {
        if !self.contains(offset, len) {
            return None;
        }
        memory.could_take(len as usize)?;
        let mut bytes = Vec::with_capacity(len as usize);
        for piece in self.pieces(offset, len, 1) {
            memory.take(piece.len())?;
            bytes.extend(piece);
        }
        (bytes.len() as u64 == len).then_some(bytes)
    }

    /// A range in pieces that are multiples of `unit`, until one cannot be read.
    pub fn pieces(&self, offset: u64, len: u64, unit: usize) -> impl Iterator<Item = Vec<u8>> {
        let step = PIECE / unit * unit;
        (0..len)
            .step_by(step)
            .map_while(move |at| self.read(offset.checked_add(at)?, (len - at).min(step as u64)))
    }
}
