//! When a session collects its AUX buffers. To do so it stops and restarts the hardware, which interrupts every CPU
//! twice.

use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{PERF_RECORD_AUX, PERF_RECORD_ITRACE_START};

/// While no task changes, the buffers wait for this long.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
/// A process that has just started may soon end, so every poll collects for this long after a task has changed.
const EAGER_FOR: Duration = Duration::from_secs(1);

pub struct AuxPace {
    collected: Instant,
    tasks_changed: Instant,
    /// What the rings have told since the buffers were collected.
    has_task_record: bool,
    has_full_buffer: bool,
}

impl AuxPace {
    pub fn new(now: Instant) -> Self {
        Self {
            collected: now,
            tasks_changed: now,
            has_task_record: false,
            has_full_buffer: false,
        }
    }

    #[inline]
    pub fn note_record(&mut self, kind: u32) {
        match kind {
            // Each restart writes one.
            PERF_RECORD_ITRACE_START => {}
            // Between two stops, the kernel writes one when a buffer is half full.
            PERF_RECORD_AUX => self.has_full_buffer = true,
            _ => self.has_task_record = true,
        }
    }

    pub fn is_due(&self, now: Instant) -> bool {
        self.has_task_record
            || self.has_full_buffer
            || now - self.tasks_changed < EAGER_FOR
            || now - self.collected >= LONGEST_WAIT
    }

    pub fn note_collected(&mut self, now: Instant) {
        if std::mem::take(&mut self.has_task_record) {
            self.tasks_changed = now;
        }
        self.has_full_buffer = false;
        self.collected = now;
    }
}

#[cfg(test)]
mod tests {
    use perf_event_open_sys::bindings::PERF_RECORD_MMAP2;

    use super::*;

    /// Which of 30 polls, a tenth of a second apart, collect the buffers if the 17th finds a record of this kind.
    fn collecting_polls(kind: u32) -> Vec<u32> {
        let start = Instant::now();
        let mut pace = AuxPace::new(start);
        let mut polls = Vec::new();
        for poll in 1..=30 {
            let now = start + poll * Duration::from_millis(100);
            if poll == 17 {
                pace.note_record(kind);
            }
            if pace.is_due(now) {
                pace.note_record(PERF_RECORD_AUX);
                pace.note_collected(now);
                pace.note_record(PERF_RECORD_ITRACE_START);
                polls.push(poll);
            }
        }
        assert_eq!(polls[..9], Vec::from_iter(1..=9));
        polls.split_off(9)
    }

    #[test]
    fn buffers_wait_unless_one_fills_or_a_task_changes() {
        assert_eq!(collecting_polls(PERF_RECORD_ITRACE_START), [14, 19, 24, 29]);
        assert_eq!(collecting_polls(PERF_RECORD_AUX), [14, 17, 22, 27]);
        assert_eq!(
            collecting_polls(PERF_RECORD_MMAP2),
            [14, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26]
        );
    }
}
