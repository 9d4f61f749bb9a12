//! Opening files that a container controls: only regular files, and only inside its root.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};

use crate::model::{Text, text};

/// An `O_PATH` descriptor opens nothing, so a FIFO cannot block and a device is never touched.
const LOOK: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

fn reopen_regular(handle: &OwnedFd) -> io::Result<File> {
    if FileType::from_raw_mode(rustix::fs::fstat(handle)?.st_mode) != FileType::RegularFile {
        return Err(io::Error::other("not a regular file"));
    }
    // Without NONBLOCK, the holder of a lease could make the open wait.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
    Ok(rustix::fs::open(
        format!("/proc/self/fd/{}", handle.as_raw_fd()),
        flags,
        Mode::empty(),
    )?
    .into())
}

/// Opens a path that the operator or the kernel vouches for, such as a link in `map_files`.
pub fn open_regular(path: &Path) -> io::Result<File> {
    reopen_regular(&rustix::fs::open(path, LOOK, Mode::empty())?)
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
            folder: rustix::fs::open(path, LOOK | OFlags::DIRECTORY, Mode::empty())?,
            name: text(path.as_os_str().as_bytes()),
        })
    }

    pub fn open(&self, path: &Path) -> io::Result<File> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        // The kernel asks for a retry when a rename or mount anywhere races with a `..`.
        let mut tries = std::iter::repeat_with(|| {
            rustix::fs::openat2(&self.folder, path, LOOK, Mode::empty(), resolve)
        })
        .take(8);
        reopen_regular(
            &tries
                .find(|opened| !matches!(opened, Err(rustix::io::Errno::AGAIN)))
                .unwrap_or(Err(rustix::io::Errno::AGAIN))?,
        )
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
