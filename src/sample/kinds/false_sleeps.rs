//! Linux 5.18 to 6.15 trace a task as going to sleep even if a pending signal keeps it runnable. Such a task stays in
//! its CPU's queue, and comes back with no wake-up.

use std::ops::Range;

use super::sched_switch::{IDLE_TASK, Leaving, Switch};
use crate::decode::record::Sample;
use crate::model::{CpuId, Map, Pid};
use crate::sample::decoder::MAX_OPEN_PAIRS;
use crate::sample::pairs::{TracedCpus, Tracing};
use crate::syntax::KernelVersion;

const AFFECTED: Range<KernelVersion> = KernelVersion(5, 18)..KernelVersion(6, 16);

struct Departure {
    cpu: Option<CpuId>,
    time: u64,
}

#[derive(Default)]
pub struct FalseSleeps {
    /// The threads that were traced as asleep, and not woken since.
    unwoken: Map<Pid, Departure>,
    /// When each CPU last had nothing to run.
    last_idle: Map<Option<CpuId>, u64>,
    /// Some CPU rests, so a wake-up may go unseen.
    is_blind: bool,
}

impl FalseSleeps {
    /// `None` for a kernel that is known to trace the true state.
    pub fn on(kernel: Option<KernelVersion>) -> Option<Self> {
        let is_affected = kernel.is_none_or(|version| AFFECTED.contains(&version));
        is_affected.then(Self::default)
    }

    /// Returns since when the next task has been runnable, if its sleep was false.
    pub fn switch(&mut self, switch: &Switch, sample: &Sample) -> Option<u64> {
        if switch.previous == IDLE_TASK || switch.next == IDLE_TASK {
            self.last_idle.insert(sample.cpu, sample.time);
        } else if switch.leaving == Leaving::Blocked
            && !self.is_blind
            && self.unwoken.len() < MAX_OPEN_PAIRS
        {
            let departure = Departure {
                cpu: sample.cpu,
                time: sample.time,
            };
            self.unwoken.insert(switch.previous, departure);
        }
        let left = self.unwoken.remove(&switch.next)?;
        // Anything else is more likely a wake-up whose record is missing.
        let was_busy = self
            .last_idle
            .get(&left.cpu)
            .is_none_or(|idle| *idle < left.time);
        (left.cpu == sample.cpu && was_busy).then_some(left.time)
    }

    pub fn wakeup(&mut self, tid: Pid) {
        self.unwoken.remove(&tid);
    }

    /// Notes that records were lost.
    pub fn forget(&mut self) {
        self.unwoken.clear();
    }

    pub fn note_rest(&mut self) {
        self.forget();
        self.is_blind = true;
    }

    pub fn end_run(&mut self, cpus: &TracedCpus) {
        self.is_blind &= cpus.0.iter().any(|cpu| cpu.tracing != Tracing::Exact);
    }
}
