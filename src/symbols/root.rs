//! Opening files that a container controls: only regular files, and only inside its root.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::model::{Text, text};

/// An `O_PATH` descriptor opens nothing, so a FIFO cannot block and a device is never touched.
const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
const LOOKUP_TRIES: usize = 8;
/// As many as the kernel follows in one path.
const MAX_LINKS: usize = 40;
/// A walk holds a descriptor for each folder that it is in.
const MAX_DEPTH: usize = 64;

fn not_a_regular_file() -> io::Error {
    io::Error::other("not a regular file")
}

fn names_in_reverse(path: &[u8]) -> Vec<Vec<u8>> {
    let names = path.rsplit(|byte| *byte == b'/');
    names
        .filter(|name| !name.is_empty())
        .map(Vec::from)
        .collect()
}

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
            return Err(not_a_regular_file());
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
                // Linux before 5.6 lacks the call, and seccomp filters refuse it, as that of systemd's `DynamicUser` does.
                Err(Errno::NOSYS | Errno::PERM) => return self.walk(path),
                found => return RegularFile::new(found?),
            }
        }
        Err(Errno::AGAIN.into())
    }

    /// Finds what `openat2` would, one name at a time. The kernel follows no link and no `..` here: the text of a link
    /// is walked like the rest of the path, and `..` returns to a folder that the walk came through.
    fn walk(&self, path: &Path) -> io::Result<RegularFile> {
        let mut folders: Vec<OwnedFd> = Vec::new();
        let mut names = names_in_reverse(path.as_os_str().as_bytes());
        let mut links = 0;
        while let Some(name) = names.pop() {
            if name == b"." {
                continue;
            }
            if name == b".." {
                folders.pop();
                continue;
            }
            let folder = folders.last().unwrap_or(&self.folder);
            let entry =
                rustix::fs::openat(folder, name, PATH_ONLY | OFlags::NOFOLLOW, Mode::empty())?;
            match FileType::from_raw_mode(rustix::fs::fstat(&entry)?.st_mode) {
                FileType::Symlink if links == MAX_LINKS => return Err(Errno::LOOP.into()),
                FileType::Symlink => {
                    links += 1;
                    let target = rustix::fs::readlinkat(&entry, "", Vec::new())?;
                    if target.as_bytes().starts_with(b"/") {
                        folders.clear();
                    }
                    names.extend(names_in_reverse(target.as_bytes()));
                }
                FileType::Directory if folders.len() == MAX_DEPTH => {
                    return Err(Errno::NAMETOOLONG.into());
                }
                FileType::Directory => folders.push(entry),
                _ if names.is_empty() => return RegularFile::new(entry),
                _ => return Err(Errno::NOTDIR.into()),
            }
        }
        Err(not_a_regular_file())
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

    #[test]
    fn a_walk_finds_what_the_kernel_does_among_random_links() {
        use std::os::unix::fs::MetadataExt;
        const NAMES: [&str; 8] = ["a", "b", "f", "x", "y", "..", "..", "."];
        let mut random = fastrand::Rng::with_seed(1);
        let mut random_path = || {
            let names: Vec<_> = (0..random.usize(1..5))
                .map(|_| NAMES[random.usize(..NAMES.len())])
                .collect();
            ["", "/"][random.usize(..2)].to_owned() + &names.join("/")
        };
        let mut found = 0;
        for _ in 0..30 {
            let outer = crate::host::fake_root(
                ["f", "root/f", "root/a/f", "root/a/b/f"].map(|file| (file, "")),
            );
            let inner = outer.path().join("root");
            for link in ["x", "y", "a/x", "a/y", "a/b/x"] {
                std::os::unix::fs::symlink(random_path(), inner.join(link)).unwrap();
            }
            let root = Root::new(&inner).unwrap();
            for _ in 0..200 {
                let path = random_path();
                let [by_kernel, by_walk] = [Root::find, Root::walk].map(|find| {
                    let file = find(&root, path.as_ref());
                    file.map(|file| file.metadata.ino())
                        .map_err(|error| error.to_string())
                });
                assert_eq!(by_walk, by_kernel, "{path}");
                found += usize::from(by_walk.is_ok());
            }
        }
        assert!(found > 200, "{found}");
    }
}
