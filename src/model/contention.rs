//! Cache lines that cores take from each other, and the code that touches them.

use std::cmp::Reverse;

use serde::{Deserialize, Serialize};

use super::{Function, Map, Pid, Text};

/// Joined runs keep so many lines, and so many uses of each.
const MAX_LINES: usize = 256;
pub const MAX_USES: usize = 32;

/// Whether a session's samples tell of contended cache lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Contention {
    /// They are not of memory operations.
    #[default]
    Unrelated,
    Reported,
    /// The chip cannot tell, for this reason.
    Unreported(&'static str),
}

/// The samples of one instruction at one offset of a cache line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LineUse {
    pub offset: u8,
    pub function: Function,
    /// The instruction's offset in its function, or without one, its address in the file.
    pub code: u64,
    pub store: bool,
    /// The static variable at that offset, with the place in it, as `counters+0x8`.
    pub variable: Option<Text>,
    pub samples: u64,
    pub contended: u64,
}

impl LineUse {
    fn is_like(&self, other: &Self) -> bool {
        self.offset == other.offset
            && self.function == other.function
            && self.code == other.code
            && self.store == other.store
    }
}

/// A cache line that was found in another core's cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContendedLine {
    /// The process whose virtual address it is: 0 for the kernel, and `None` for a physical one.
    pub pid: Option<Pid>,
    /// It reveals a program's layout, so it is in no label and no route.
    pub address: u64,
    /// That of the task that was first seen to contend for it.
    pub cgroup: Option<Text>,
    pub contended: u64,
    /// By offset.
    pub uses: Vec<LineUse>,
}

impl ContendedLine {
    fn add(&mut self, other: Self) {
        self.contended += other.contended;
        for more in other.uses {
            match self.uses.iter_mut().find(|own| own.is_like(&more)) {
                Some(own) => {
                    own.samples += more.samples;
                    own.contended += more.contended;
                    own.variable = own.variable.take().or(more.variable);
                }
                None => self.uses.push(more),
            }
        }
        self.uses.sort_by_key(|one| Reverse(one.samples));
        self.uses.truncate(MAX_USES);
        self.uses.sort();
    }

    /// Adds up the lines of several runs or events. The most contended come first.
    pub fn joined(lines: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut by_place = Map::<(Option<Pid>, u64), Self>::default();
        for line in lines {
            match by_place.get_mut(&(line.pid, line.address)) {
                Some(known) => known.add(line),
                None => {
                    by_place.insert((line.pid, line.address), line);
                }
            }
        }
        let mut lines = Vec::from_iter(by_place.into_values());
        lines.sort_by_key(|line| (Reverse(line.contended), line.address));
        lines.truncate(MAX_LINES);
        lines
    }
}
