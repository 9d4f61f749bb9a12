//! What is known of one process or thread.

use std::time::Instant;

use super::address_space::AddressSpace;
use super::tables::{Cached, ModuleId, ThreadId};
use crate::host::ProcessInfo;
use crate::model::{Pid, Text};

/// It counts the times that records were missed. What was learnt in an earlier epoch is checked before it is used.
pub type Epoch = u64;

/// How far a process's address space can be trusted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mappings {
    /// It is read from procfs when it is next needed. What is there serves only if the process has gone by then.
    #[default]
    Unread,
    Whole,
    /// It was too large to be read whole. What is there is true.
    Partial,
    /// It was given up to save memory, and is not read again before this time.
    Shed {
        until: Instant,
    },
}

#[derive(Default)]
pub struct Process {
    /// When it started, in ticks since boot. With the pid, it tells the process from every other.
    pub started: Option<u64>,
    pub name: Option<Text>,
    pub parent: Option<Pid>,
    /// A record told of its fork, and none of an exec since.
    pub runs_parents_program: bool,
    /// See [`super::Program::id`]. `None` until it is asked for.
    pub program: Option<u64>,
    pub space: AddressSpace,
    /// How often procfs was asked whether anonymous memory holds a file's code.
    pub checks_for_moved_code: u8,
    pub mappings: Mappings,
    /// The size of the address space when it was last read from procfs.
    pub bytes_when_read: usize,
    /// The module that stands for all its anonymous code.
    pub jit: Option<Cached<ModuleId>>,
    /// Whether `processes` allows it, for itself or for an ancestor. `None` until that is asked.
    pub is_chosen: Option<bool>,
    /// Whose share of the memory it takes. It is looked up only when memory is short.
    pub cgroup: Option<Text>,
    pub epoch: Epoch,
    /// The number of the last run in which it was met.
    pub last_run: u64,
}

impl Process {
    /// Brings it up to date after records were missed, given the process that has its pid now.
    pub fn check_against(&mut self, now: ProcessInfo) {
        if self.started != Some(now.started) {
            *self = Self {
                started: Some(now.started),
                parent: Some(now.parent),
                ..Self::default()
            };
        }
        self.name = Some(now.name);
        // It may have taken a wanted name meanwhile.
        if self.is_chosen == Some(false) {
            self.is_chosen = None;
        }
    }

    pub fn exec(&mut self) {
        self.space = AddressSpace::default();
        self.mappings = Mappings::Whole;
        self.bytes_when_read = 0;
        self.jit = None;
        self.program = None;
        self.runs_parents_program = false;
        self.checks_for_moved_code = 0;
        self.cgroup = None;
    }
}

#[derive(Default)]
pub struct ThreadState {
    /// `None` until it is needed, and 0 if it could not be found.
    pub pid: Option<Pid>,
    pub name: Option<Text>,
    /// The thread that made it, whose cgroup serves if this one is gone before it is looked up.
    pub creator: Option<Pid>,
    /// As procfs gave it, and in which round. The rounds begin at 1.
    pub cgroup: Option<Text>,
    pub cgroup_round: u64,
    pub id: Option<Cached<ThreadId>>,
    pub has_exited: bool,
    pub epoch: Epoch,
    pub last_run: u64,
}
