//! A group's events on one thread, and on all that inherit them, with estimates for the time in which they rest.

use std::io;
use std::time::Duration;

use perf_event_open_sys::bindings::{PERF_COUNT_SW_CONTEXT_SWITCHES, PERF_TYPE_SOFTWARE};

use super::fit::Part;
use super::perf_group::PerfGroup;
use super::rests::activity;
use super::scaler::Scaler;
use super::totals::{GroupTotals, Subject};
use crate::kernel::{Control, Kernel, Target};
use crate::model::{Attr, CpuId, Flag, Pid, Text};
use crate::overhead::{Activity, Mode, Stretch};

/// Counts stand for a rest once they cover this much CPU time, in nanoseconds.
const LEAST_EVIDENCE: f64 = 1e6;

/// What was seen while the events were on.
#[derive(Default)]
struct Evidence {
    gathering: Activity,
    /// It serves until enough has been gathered to replace it.
    settled: Activity,
}

impl Evidence {
    fn settle(&mut self) {
        self.settled = std::mem::take(&mut self.gathering);
    }
}

struct PartEvents {
    /// The part's place among those of the group.
    part: usize,
    group: PerfGroup,
    scaler: Scaler,
    counts: Evidence,
}

pub struct ThreadEvents {
    tid: Pid,
    parts: Vec<PartEvents>,
    /// It counts the switches and the CPU time, and never rests. `None` where counting the kernel is denied.
    switches: Option<PerfGroup>,
    mode: Mode,
    /// The switches and the CPU time while the events were on, and while they were off and no estimate was made.
    seen: Evidence,
    rested: Activity,
    /// The same while they were on, since [`Self::take_traced`].
    traced: Activity,
}

/// What one count that was seen stands for in a rest.
fn factor_of(attr: &Attr, stretch: Stretch) -> f64 {
    let switches = (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CONTEXT_SWITCHES.into());
    if attr.is_clock() {
        stretch.time
    } else if (attr.pmu, attr.config[0]) == switches {
        stretch.switches
    } else {
        stretch.work
    }
}

impl ThreadEvents {
    pub fn new(kernel: &dyn Kernel, tid: Pid) -> Self {
        let switches = Attr::software(PERF_COUNT_SW_CONTEXT_SWITCHES).with(&[Flag::Inherit]);
        Self {
            tid,
            parts: Vec::new(),
            switches: PerfGroup::open(kernel, [switches], Target::Thread(tid, None)).ok(),
            mode: Mode::Exact,
            seen: Evidence::default(),
            rested: Activity::default(),
            traced: Activity::default(),
        }
    }

    /// Opens the part with this index on a CPU, or else wherever the thread runs.
    pub fn open(
        &mut self,
        kernel: &dyn Kernel,
        (index, part): (usize, &Part),
        cpu: Option<CpuId>,
    ) -> io::Result<()> {
        let attrs = part.attrs().map(|attr| attr.with(&[Flag::Inherit]));
        self.parts.push(PartEvents {
            part: index,
            group: PerfGroup::open(kernel, attrs, Target::Thread(self.tid, cpu))?,
            scaler: Scaler::default(),
            counts: Evidence::default(),
        });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    pub fn descriptors(&self) -> usize {
        let groups = self.parts.iter().map(|events| &events.group);
        groups
            .chain(&self.switches)
            .map(|group| group.events.len())
            .sum()
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    fn read_switches(&mut self) {
        let Some(switches) = &mut self.switches else {
            return;
        };
        let delta = switches.delta();
        let more = Activity {
            counts: Vec::new(),
            time: delta.ran as f64,
            switches: delta.counts.iter().sum::<u64>() as f64,
        };
        if self.mode == Mode::Resting {
            self.rested.add(&more);
        } else {
            self.seen.gathering.add(&more);
            self.traced.add(&more);
        }
    }

    /// The switches and the CPU time with its events on, since the last call.
    pub fn take_traced(&mut self) -> Activity {
        if self.mode != Mode::Resting {
            self.read_switches();
        }
        std::mem::take(&mut self.traced)
    }

    pub fn set_mode(&mut self, mode: Mode) {
        self.read_switches();
        self.mode = mode;
        let control = match mode {
            Mode::Resting => Control::Disable,
            Mode::Exact | Mode::InSlice => Control::Enable,
        };
        for events in &self.parts {
            let _ = events.group.leader().control(control);
        }
    }

    /// Adds what was counted, and an estimate for the rests. `cost` is what the events take of one switch.
    pub fn read(&mut self, label: &Text, parts: &[Part], cost: Duration, totals: &mut GroupTotals) {
        self.read_switches();
        for events in &mut self.parts {
            let part = &parts[events.part];
            let mut delta = events.group.delta();
            // Time spent on other CPUs passes for time off the PMU, and must not be made up for.
            if part.cpus.is_some() {
                delta.missed = 0;
            }
            totals.add(Subject::Process(label), part, &mut events.scaler, &delta);
            events.counts.gathering.add(&activity(&delta, 0));
        }
        if self.seen.gathering.time >= LEAST_EVIDENCE {
            self.seen.settle();
            for events in &mut self.parts {
                events.counts.settle();
            }
        }
        if self.rested.time == 0.0 || self.seen.settled.time == 0.0 {
            return;
        }
        let rested = std::mem::take(&mut self.rested);
        let stretch = Stretch::new(&rested, &self.seen.settled, cost.as_nanos() as f64);
        for events in &self.parts {
            let (part, seen) = (&parts[events.part], &events.counts.settled);
            let scaled = |(attr, count): (Attr, &f64)| (count * factor_of(&attr, stretch)).round();
            let estimate = Activity {
                counts: part.attrs().zip(&seen.counts).map(scaled).collect(),
                time: seen.time * stretch.time,
                switches: 0.0,
            };
            totals.add_process_estimate(label, part, &estimate);
        }
    }
}
