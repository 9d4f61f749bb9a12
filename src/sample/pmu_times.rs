//! For how long a sampling event was really on the PMU. One that finds no free counter opens all the same, and waits.

use std::cmp::Ordering;
use std::time::Duration;

use perf_event_open_sys::bindings::{
    PERF_FORMAT_TOTAL_TIME_ENABLED, PERF_FORMAT_TOTAL_TIME_RUNNING,
};

use crate::kernel::Event;
use crate::model::Problem;

pub const READ_FORMAT: u32 = PERF_FORMAT_TOTAL_TIME_ENABLED | PERF_FORMAT_TOTAL_TIME_RUNNING;
/// Below this coverage a run is degraded.
const LEAST_COVERAGE: f64 = 0.99;

/// In nanoseconds.
#[derive(Clone, Copy, Default)]
pub struct PmuTimes {
    enabled: u64,
    running: u64,
}

impl PmuTimes {
    /// The sums of some events that were opened with [`READ_FORMAT`]. One without it reads as nothing.
    pub fn read<'a>(events: impl Iterator<Item = &'a dyn Event>) -> Self {
        let mut sum = Self::default();
        for event in events {
            let mut words = [0; 3];
            if event.read(&mut words).is_ok_and(|read| read == words.len()) {
                let [_count, enabled, running] = words;
                sum.enabled += enabled;
                sum.running += running;
            }
        }
        sum
    }

    /// `None` if the events were not enabled meanwhile.
    pub fn since(self, earlier: Self) -> Option<Self> {
        let growth = Self {
            enabled: self.enabled.saturating_sub(earlier.enabled),
            running: self.running.saturating_sub(earlier.running),
        };
        (growth.enabled > 0).then_some(growth)
    }

    pub fn coverage(self) -> f64 {
        (self.running as f64 / self.enabled as f64).min(1.0)
    }

    pub fn by_coverage(&self, other: &Self) -> Ordering {
        self.coverage().total_cmp(&other.coverage())
    }

    pub fn missed(self) -> Duration {
        Duration::from_nanos(self.enabled.saturating_sub(self.running))
    }

    pub fn problem(self) -> Option<Problem> {
        (self.coverage() < LEAST_COVERAGE).then(|| {
            Problem::degraded(
                "another user of the PMU kept it from sampling for part of the last run",
                "end the other tool, or count fewer hardware events",
            )
        })
    }
}
