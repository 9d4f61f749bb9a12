//! Waiting on rings, in a way that another thread can cut short.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// How long to sleep when `poll` returns at once with nothing to read.
const HANG_UP_PAUSE: Duration = Duration::from_millis(20);

/// An eventfd: readable from when it is rung until it is silenced.
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub fn ring(&self) {
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until one of the descriptors is readable, or the time is up. Returns whether the last one is readable.
pub fn wait<'a>(descriptors: impl Iterator<Item = BorrowedFd<'a>>, timeout: Duration) -> bool {
    let mut descriptors: Vec<_> = descriptors
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();
    let polled = poll(&mut descriptors, Timespec::try_from(timeout).ok().as_ref());
    let timed_out = polled == Ok(0);
    let is_readable = |fd: &PollFd| fd.revents().contains(PollFlags::IN);
    // A dead event reports a hang-up for ever, which must not become a busy loop.
    if !timed_out && !descriptors.iter().any(is_readable) {
        std::thread::sleep(timeout.min(HANG_UP_PAUSE));
    }
    descriptors.last().is_some_and(is_readable)
}
