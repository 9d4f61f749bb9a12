//! The most contended cache lines of a recording, and the code that touches them. It takes two passes.

use super::space::Spot;
use crate::model::{Access, Map, Op, Pid};

const LINE: u64 = 64;
const MAX_ENTRIES: usize = 200_000;

/// A physical line, or a process's virtual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheLine {
    pub pid: Option<Pid>,
    pub address: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Touch {
    pub line: CacheLine,
    pub offset: u8,
    pub spot: Spot,
    pub store: bool,
}

#[derive(Clone, Default)]
pub struct CacheLines {
    /// Contended hits by line.
    pub contended: Map<CacheLine, u64>,
    /// In the second pass, the samples and the contended hits of each touch of those lines.
    pub touches: Option<Map<Touch, (u64, u64)>>,
}

impl CacheLines {
    /// For a second pass, which follows the top lines of this one.
    #[must_use]
    pub fn narrowed(&self, top: usize) -> Self {
        let mut lines: Vec<_> = self
            .contended
            .iter()
            .map(|(line, hits)| (*line, *hits))
            .collect();
        lines.sort_unstable_by_key(|(line, hits)| (std::cmp::Reverse(*hits), *line));
        Self {
            contended: lines.into_iter().take(top).collect(),
            touches: Some(Map::default()),
        }
    }

    pub fn add(&mut self, pid: Pid, spot: Spot, access: &Access) {
        // The kernel's half of the address space is the same in every process.
        let virtual_line = access
            .address
            .map(|address| (Some(if address >> 63 == 1 { 0 } else { pid }), address));
        let Some((pid, address)) = access
            .physical
            .map(|address| (None, address))
            .or(virtual_line)
        else {
            return;
        };
        let line = CacheLine {
            pid,
            address: address & !(LINE - 1),
        };
        match &mut self.touches {
            Some(touches) if self.contended.contains_key(&line) && touches.len() < MAX_ENTRIES => {
                let counts = touches
                    .entry(Touch {
                        line,
                        offset: (address % LINE) as u8,
                        spot,
                        store: access.op == Op::Store,
                    })
                    .or_default();
                *counts = (counts.0 + 1, counts.1 + u64::from(access.contended));
            }
            None if access.contended => {
                *self.contended.entry(line).or_default() += 1;
                if self.contended.len() > MAX_ENTRIES {
                    self.contended = self.narrowed(MAX_ENTRIES / 2).contended;
                }
            }
            _ => {}
        }
    }
}
