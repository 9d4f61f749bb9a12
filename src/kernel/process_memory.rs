//! Reads of another process's memory. They never stop it, and never wait long for a page that is not there.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::monotonic_nanoseconds;
use crate::host::Host;
use crate::model::Pid;

/// Memory is read in aligned pages of this size, which divides every kernel's own.
pub const PAGE: usize = 4096;
pub type Page = [u8; PAGE];

/// Bits of an entry in `pagemap`.
const PRESENT: u64 = 1 << 63;
const FILE_OR_SHARED: u64 = 1 << 61;
const KNOWN_PAGES: usize = 256;
/// The kernel does not take back a page that was read within this time, in nanoseconds, unless memory is very short.
const FILE_PAGE_STAYS: u64 = 10_000_000_000;
/// The threads that may be stuck on pages of hung file systems.
const MAX_WAITING: usize = 8;
static WAITING: AtomicUsize = AtomicUsize::new(0);

/// The address space of one program. Once its process has ended, or become another program, nothing can be read.
pub trait ProcessMemory {
    /// Whether a page can be read with no wait for a disk or a server.
    fn is_resident(&mut self, address: u64) -> bool;

    fn read_resident(&mut self, address: u64, page: &mut Page) -> Option<()>;

    /// Has the kernel fetch a page that is not resident, and waits for it no longer than `patience`.
    fn fetch(&mut self, address: u64, patience: Duration) -> Option<Box<Page>>;

    fn has_ended(&self) -> bool;
}

#[derive(Clone, Copy)]
struct ResidentPage {
    number: u64,
    /// By the monotonic clock. A private, anonymous page is trusted for good, since no file can hold it up.
    trusted_until: u64,
}

/// It reads `/proc/PID/mem`. Unlike `process_vm_readv`, that cannot reach the pid's next process, and does not wait
/// for a handler of userfaultfd.
pub struct ProcfsMemory {
    memory: Arc<File>,
    pagemap: File,
    /// Each is in the slot of its number.
    resident: [Option<ResidentPage>; KNOWN_PAGES],
    /// A fetch that has outlasted its patience. No other begins until it ends.
    stalled: Option<mpsc::Receiver<Option<Box<Page>>>>,
}

impl ProcfsMemory {
    pub fn open(host: &Host, pid: Pid) -> io::Result<Self> {
        let thread = host.living_thread(pid);
        Ok(Self {
            memory: Arc::new(File::open(host.process_file(thread, "mem"))?),
            pagemap: File::open(host.process_file(thread, "pagemap"))?,
            resident: [None; KNOWN_PAGES],
            stalled: None,
        })
    }
}

impl ProcessMemory for ProcfsMemory {
    fn is_resident(&mut self, address: u64) -> bool {
        let number = address / rustix::param::page_size() as u64;
        let now = monotonic_nanoseconds();
        let slot = &mut self.resident[number as usize % KNOWN_PAGES];
        if slot.is_some_and(|page| page.number == number && now < page.trusted_until) {
            return true;
        }
        let mut entry = [0; 8];
        if self.pagemap.read_exact_at(&mut entry, number * 8).is_err() {
            return false;
        }
        let entry = u64::from_ne_bytes(entry);
        let trusted_until = match entry & FILE_OR_SHARED {
            0 => u64::MAX,
            _ => now + FILE_PAGE_STAYS,
        };
        if entry & PRESENT != 0 {
            *slot = Some(ResidentPage {
                number,
                trusted_until,
            });
        }
        entry & PRESENT != 0
    }

    fn read_resident(&mut self, address: u64, page: &mut Page) -> Option<()> {
        self.memory.read_exact_at(page, address).ok()
    }

    fn fetch(&mut self, address: u64, patience: Duration) -> Option<Box<Page>> {
        let is_stalled = |answer: &mpsc::Receiver<_>| {
            matches!(answer.try_recv(), Err(mpsc::TryRecvError::Empty))
        };
        self.stalled = self.stalled.take().filter(is_stalled);
        if self.stalled.is_some() || WAITING.load(Ordering::Relaxed) >= MAX_WAITING {
            return None;
        }
        let (reply, answer) = mpsc::sync_channel(1);
        let memory = self.memory.clone();
        let read = move || {
            WAITING.fetch_add(1, Ordering::Relaxed);
            let mut page = Box::new([0; PAGE]);
            let outcome = memory.read_exact_at(&mut *page, address);
            WAITING.fetch_sub(1, Ordering::Relaxed);
            let _ = reply.send(outcome.ok().map(|()| page));
        };
        let thread = std::thread::Builder::new().name("fetch".into());
        thread.spawn(read).ok()?;
        answer.recv_timeout(patience).unwrap_or_else(|_| {
            self.stalled = Some(answer);
            None
        })
    }

    fn has_ended(&self) -> bool {
        matches!(self.pagemap.read_at(&mut [0; 8], 0), Ok(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_read_whether_resident_or_not_until_its_process_ends() {
        let host = Host::under("/".as_ref());
        let mut own = ProcfsMemory::open(&host, std::process::id()).unwrap();
        let written = vec![7u8; 3 * PAGE];
        let address = (written.as_ptr().addr() as u64).next_multiple_of(PAGE as u64);
        let mut page = [0; PAGE];
        assert!(own.is_resident(address) && !own.is_resident(0));
        assert_eq!(own.read_resident(address, &mut page), Some(()));
        assert_eq!(page, written[..PAGE]);
        let patience = Duration::from_secs(60);
        assert_eq!(own.fetch(address, patience), Some(Box::new(page)));
        assert_eq!(own.fetch(0, patience), None);

        let mut child = std::process::Command::new("sleep")
            .arg("60")
            .spawn()
            .unwrap();
        let other = ProcfsMemory::open(&host, child.id()).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
        assert!(other.has_ended() && !own.has_ended());
    }
}
