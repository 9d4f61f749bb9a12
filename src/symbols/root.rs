//! Opening files that a container controls: only regular files, and only inside its root.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::model::{Text, text};

/// An `O_PATH` descriptor opens nothing, so a FIFO cannot block and a device is never touched.
const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const LOOKUP_TRIES: usize = 8;

/// A regular file that was found, but not yet opened.
pub struct RegularFile {
    handle: File,
    pub metadata: Metadata,
}

impl RegularFile {
    fn new(handle: OwnedFd) -> io::Result<Self> {
        let handle = File::from(handle);
        let metadata = handle.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not a regular file"));
        }
        Ok(Self { handle, metadata })
    }

    /// Follows a path that the operator or the kernel vouches for, such as a link in `map_files`.
    pub fn at(path: &Path) -> io::Result<Self> {
        Self::new(rustix::fs::open(path, PATH_ONLY, Mode::empty())?)
    }

    /// The magic number of its file system.
    pub fn file_system(&self) -> io::Result<u32> {
        Ok(rustix::fs::fstatfs(&self.handle)?.f_type as u32)
    }

    pub fn open(&self) -> io::Result<File> {
        // Without NONBLOCK, the holder of a lease could make the open wait.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let link = format!("/proc/self/fd/{}", self.handle.as_raw_fd());
        Ok(rustix::fs::open(link, flags, Mode::empty())?.into())
    }
}

/// Opens a path that the operator vouches for.
pub fn open_regular(path: &Path) -> io::Result<File> {
    RegularFile::at(path)?.open()
}

/// A folder that symlinks and `..` cannot leave.
#[derive(Debug)]
pub struct Root {
    folder: OwnedFd,
    pub name: Text,
}

impl Root {
    pub fn new(path: &Path) -> io::Result<Self> {
        Ok(Self {
            folder: rustix::fs::open(path, PATH_ONLY | OFlags::DIRECTORY, Mode::empty())?,
            name: text(path.as_os_str().as_bytes()),
        })
    }

    pub fn find(&self, path: &Path) -> io::Result<RegularFile> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        for _ in 0..LOOKUP_TRIES {
            match rustix::fs::openat2(&self.folder, path, PATH_ONLY, Mode::empty(), resolve) {
                // The kernel asks for a retry when a rename or mount anywhere races with a `..`.
                Err(Errno::AGAIN) => {}
                found => return RegularFile::new(found?),
            }
        }
        Err(Errno::AGAIN.into())
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        self.find(path)?.open()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symlink_stays_in_the_root_and_a_fifo_does_not_block() {
        let outer = crate::host::fake_root([("secret", "host"), ("root/secret", "container")]);
        let inner = outer.path().join("root");
        std::os::unix::fs::symlink("../secret", inner.join("up")).unwrap();
        std::os::unix::fs::symlink(outer.path().join("secret"), inner.join("absolute")).unwrap();
        rustix::fs::mkfifoat(rustix::fs::CWD, inner.join("fifo"), Mode::RWXU).unwrap();
        let root = Root::new(&inner).unwrap();
        assert_eq!(
            io::read_to_string(root.open("/up".as_ref()).unwrap()).unwrap(),
            "container"
        );
        assert_eq!(
            root.open("/absolute".as_ref()).unwrap_err().kind(),
            io::ErrorKind::NotFound
        );
        assert_eq!(
            root.open("/fifo".as_ref()).unwrap_err().to_string(),
            "not a regular file"
        );
    }
}
