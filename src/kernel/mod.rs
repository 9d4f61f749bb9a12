//! perf descriptors, rings, AUX buffers and reads of process memory: the only `unsafe`, behind narrow traits.
#![allow(unsafe_code)]

mod bell;
mod cost;
mod inode;
mod linux;
mod process_memory;
mod refusal;
mod ring;
mod spin;

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

pub use bell::{Bell, wait};
pub use cost::{Trial, open_probe};
pub use inode::inode_generation;
pub use linux::{
    Linux, instant_at, keep_heap_small, monotonic_nanoseconds, release_freed_memory, thread_time,
    time_until,
};
pub use process_memory::{PAGE, Page, ProcessMemory, ProcfsMemory};
pub use ring::{AuxBuffer, Ring};
pub use spin::{INSTRUCTIONS_IN_A_ROUND, spin};

use crate::host::{Hierarchy, Host, Tree, Watch};
use crate::identity::Directory;
use crate::model::{Attr, CpuId, Pid, Problem};
use crate::overhead::Board;
use crate::syntax::CpuList;

/// A period that no event reaches. One that has it counts without sampling.
pub const NEVER: u64 = 1 << 62;
/// It stands in for a cost that cannot be measured, and is higher than most.
const ASSUMED_COST: Duration = Duration::from_micros(5);

/// The machine that groups and sessions run on: real, or made up by a test.
#[derive(Clone)]
pub struct Node {
    pub host: Arc<Host>,
    pub kernel: Arc<dyn Kernel>,
    pub directory: Arc<Directory>,
    pub overhead: Board,
}

impl Node {
    /// Reads the host. Its cgroups stay current for as long as someone updates the watch.
    pub fn new(host: Host, kernel: Arc<dyn Kernel>) -> (Self, Watch) {
        let tree = Arc::new(Tree::new(Hierarchy::find(&host)));
        let watch = Watch::new(&host, tree.clone());
        let node = Self {
            host: Arc::new(host),
            kernel,
            directory: Arc::new(Directory::new(tree)),
            overhead: Board::default(),
        };
        (node, watch)
    }

    pub fn real() -> (Self, Watch) {
        Self::new(Host::under("/".as_ref()), Arc::new(Linux::default()))
    }

    /// If it cannot be measured, that is added to the problems.
    pub fn event_cost(
        &self,
        trial: &Trial,
        cpus: Option<&CpuList>,
        problems: &mut Vec<Problem>,
    ) -> Duration {
        self.kernel.event_cost(trial, cpus).unwrap_or_else(|error| {
            problems.push(Problem::degraded(
                format!("the cost of its events cannot be measured ({error}), so {ASSUMED_COST:?} is assumed"),
                "allow the agent threads, descriptors and sched_setaffinity",
            ));
            ASSUMED_COST
        })
    }

    /// Explains an error of opening an event with this attr.
    pub fn explain(&self, attr: &Attr, error: &io::Error) -> Problem {
        refusal::explain(&self.host, attr, error)
    }
}

/// Whose events to count.
#[derive(Clone, Copy, Debug)]
pub enum Target<'a> {
    Cpu(CpuId),
    /// The cgroup's open folder.
    Cgroup(BorrowedFd<'a>, CpuId),
    /// Thread 0 is the calling one.
    Thread(Pid, Option<CpuId>),
}

#[derive(Clone, Copy, Debug)]
pub enum Control<'a> {
    /// For a leader, this starts or stops its whole group.
    Enable,
    Disable,
    Period(u64),
    /// Write records to another event's ring.
    Output(BorrowedFd<'a>),
    Filter(&'a std::ffi::CStr),
}

/// `perf_event_open`.
pub trait Kernel: Send + Sync {
    fn open(
        &self,
        attr: &Attr,
        target: Target,
        leader: Option<&dyn Event>,
    ) -> io::Result<Box<dyn Event>>;

    /// The time that one event takes from its CPU. `cpus` are those that have the events, if only some do.
    fn event_cost(&self, trial: &Trial, cpus: Option<&CpuList>) -> io::Result<Duration>;
}

/// An open event. Dropping it closes it.
pub trait Event: Send {
    /// The descriptor to map.
    fn fd(&self) -> BorrowedFd<'_>;

    /// The descriptor that turns readable when the ring should be drained.
    fn wakeup(&self) -> BorrowedFd<'_> {
        self.fd()
    }

    /// Reads the counts, and returns how many words they took.
    fn read(&self, words: &mut [u64]) -> io::Result<usize>;

    fn control(&self, control: Control) -> io::Result<()>;

    /// The id that its records carry.
    fn id(&self) -> io::Result<u64>;
}
