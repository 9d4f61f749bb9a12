//! One open perf group, read as a group.

use std::io;

use perf_event_open_sys::bindings::{
    PERF_FORMAT_GROUP, PERF_FORMAT_TOTAL_TIME_ENABLED, PERF_FORMAT_TOTAL_TIME_RUNNING,
};

use super::scaler::Delta;
use crate::kernel::{Control, Event, Kernel, Target};
use crate::model::{Attr, Flag};

pub const READ_FORMAT: u64 =
    (PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING) as u64;
/// A reading starts with the number of events, the enabled time and the running time.
pub const HEADER_WORDS: usize = 3;
pub const ENABLED_WORD: usize = 1;
pub const RUNNING_WORD: usize = 2;

pub struct PerfGroup {
    pub events: Vec<Box<dyn Event>>,
    /// The last reading.
    last: Vec<u64>,
}

impl PerfGroup {
    /// Opens the events, the first as a disabled leader.
    pub fn open_disabled(
        kernel: &dyn Kernel,
        attrs: impl IntoIterator<Item = Attr>,
        target: Target,
    ) -> io::Result<Self> {
        let mut events: Vec<Box<dyn Event>> = Vec::new();
        for attr in attrs {
            let leader = events.first().map(Box::as_ref);
            let mut attr = Attr {
                read_format: READ_FORMAT,
                ..attr
            };
            if leader.is_none() {
                attr = attr.with(&[Flag::Disabled]);
            }
            events.push(kernel.open(&attr, target, leader)?);
        }
        Ok(Self {
            last: vec![0; HEADER_WORDS + events.len()],
            events,
        })
    }

    pub fn open(
        kernel: &dyn Kernel,
        attrs: impl IntoIterator<Item = Attr>,
        target: Target,
    ) -> io::Result<Self> {
        let group = Self::open_disabled(kernel, attrs, target)?;
        group.leader().control(Control::Enable)?;
        Ok(group)
    }

    pub fn leader(&self) -> &dyn Event {
        &*self.events[0]
    }

    /// What was counted since the last call. A reading that fails counts nothing and loses nothing.
    pub fn delta(&mut self) -> Delta {
        let mut now = vec![0; self.last.len()];
        let read = self.leader().read(&mut now).unwrap_or(0);
        if read <= HEADER_WORDS {
            return Delta::default();
        }
        // A group falls apart when its CPU goes offline, and each event then holds its own last count.
        if read < now.len() {
            for (index, event) in self.events.iter().enumerate().skip(1) {
                let mut alone = [0; HEADER_WORDS + 1];
                now[HEADER_WORDS + index] =
                    event.read(&mut alone).map_or(0, |_| alone[HEADER_WORDS]);
            }
        }
        let mut growth = |word: usize| {
            let growth = now[word].saturating_sub(self.last[word]);
            self.last[word] += growth;
            growth
        };
        let enabled = growth(ENABLED_WORD);
        let ran = growth(RUNNING_WORD);
        Delta {
            counts: (HEADER_WORDS..now.len()).map(growth).collect(),
            ran,
            missed: enabled.saturating_sub(ran),
        }
    }
}
