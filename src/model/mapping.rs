//! An executable range of an address space, and the file behind it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// How the paths of mappings begin when no file holds their code.
const ANONYMOUS_PREFIXES: [&str; 7] = [
    "//anon",
    "[anon",
    "/anon_hugepage",
    "/dev/zero",
    "/memfd:doublemapper",
    "[heap]",
    "[stack",
];

/// The device number of a file system.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

/// A file as the kernel knows it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: Device,
    pub number: u64,
    /// Tells apart the files that had this number in turn. `/proc/PID/maps` and some file systems give none.
    pub generation: Option<u32>,
}

/// What tells the mapped file from another at the same path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum FileId {
    #[default]
    Unknown,
    Inode(Inode),
    Build(Vec<u8>),
}

/// An executable range of an address space.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The file offset of `start`.
    pub offset: u64,
    /// The path in the process's own root, or a name such as `[vdso]`.
    pub path: PathBuf,
    pub file: FileId,
}

impl Mapping {
    /// No file backs it, so its code was made at run time.
    pub fn is_anonymous(&self) -> bool {
        let path = self.path.as_os_str().as_bytes();
        path.is_empty()
            || ANONYMOUS_PREFIXES
                .iter()
                .any(|prefix| path.starts_with(prefix.as_bytes()))
    }

    /// A JIT maps its `jit-PID.dump` to announce it.
    pub fn is_jit_dump(&self) -> bool {
        let name = self
            .original_path()
            .file_name()
            .unwrap_or_default()
            .as_bytes();
        name.starts_with(b"jit-") && name.ends_with(b".dump")
    }

    /// The path without the mark that the kernel adds once the file is deleted.
    pub fn original_path(&self) -> &Path {
        let path = self.path.as_os_str().as_bytes();
        OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).as_ref()
    }
}
