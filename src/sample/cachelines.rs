//! The most contended cache lines of a recording, and the code that touches them. It takes two passes.

use std::cmp::Reverse;

use crate::model::{Access, Map, Op, Pid, Set};
use crate::tasks::Location;

const LINE_BYTES: u64 = 64;
const MAX_ENTRIES: usize = 200_000;

/// A physical line, or a process's virtual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheLine {
    pub pid: Option<Pid>,
    pub address: u64,
}

/// One instruction's accesses to one offset of a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Touch {
    pub line: CacheLine,
    pub offset: u8,
    pub location: Location,
    pub store: bool,
}

#[derive(Clone, Copy, Default)]
pub struct TouchCounts {
    pub samples: u64,
    pub contended: u64,
}

#[derive(Clone)]
pub enum CacheLines {
    /// The first pass counts the contended hits of each line.
    Finding(Map<CacheLine, u64>),
    /// The second counts every touch of the top lines.
    Following {
        lines: Set<CacheLine>,
        touches: Map<Touch, TouchCounts>,
    },
}

fn top_lines(
    hits: &Map<CacheLine, u64>,
    count: usize,
) -> impl Iterator<Item = (CacheLine, u64)> + use<> {
    let mut lines: Vec<_> = hits.iter().map(|(line, hits)| (*line, *hits)).collect();
    lines.sort_unstable_by_key(|(line, hits)| (Reverse(*hits), *line));
    lines.into_iter().take(count)
}

impl CacheLines {
    pub fn first_pass() -> Self {
        Self::Finding(Map::default())
    }

    /// Follows the `top` lines that the first pass found, over all its events.
    pub fn second_pass(first: impl IntoIterator<Item = Self>, top: usize) -> Self {
        let mut all_hits = Map::<CacheLine, u64>::default();
        for of_event in first {
            if let Self::Finding(hits) = of_event {
                for (line, count) in hits {
                    *all_hits.entry(line).or_default() += count;
                }
            }
        }
        Self::Following {
            lines: top_lines(&all_hits, top).map(|(line, _)| line).collect(),
            touches: Map::default(),
        }
    }

    pub fn add(&mut self, pid: Pid, location: Location, access: &Access) {
        let (pid, address) = match (access.physical, access.address) {
            (Some(physical), _) => (None, physical),
            // The kernel's half of the address space is the same in every process.
            (None, Some(address)) if address >> 63 == 1 => (Some(0), address),
            (None, Some(address)) => (Some(pid), address),
            (None, None) => return,
        };
        let line = CacheLine {
            pid,
            address: address & !(LINE_BYTES - 1),
        };
        match self {
            Self::Finding(hits) if access.contended => {
                *hits.entry(line).or_default() += 1;
                if hits.len() > MAX_ENTRIES {
                    *hits = top_lines(hits, MAX_ENTRIES / 2).collect();
                }
            }
            Self::Following { lines, touches }
                if lines.contains(&line) && touches.len() < MAX_ENTRIES =>
            {
                let touch = Touch {
                    line,
                    offset: (address % LINE_BYTES) as u8,
                    location,
                    store: access.op == Op::Store,
                };
                let counts = touches.entry(touch).or_default();
                counts.samples += 1;
                counts.contended += u64::from(access.contended);
            }
            _ => {}
        }
    }
}
