//! What `stat` does not tell of an inode.

use std::fs::File;
use std::os::fd::AsRawFd;

/// The number that tells apart the files that had one inode number in turn. `None` where the file system gives none.
pub fn inode_generation(file: &File) -> Option<u32> {
    let mut generation: libc::c_long = 0;
    // SAFETY: the request writes at most a `long`.
    let result = unsafe {
        libc::ioctl(
            file.as_raw_fd(),
            libc::FS_IOC_GETVERSION,
            &raw mut generation,
        )
    };
    // File systems write an `int`, which is the low half on a little-endian machine.
    (result == 0).then_some(generation as u32)
}
