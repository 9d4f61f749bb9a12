//! A cgroup's CPU time, shared out among its functions as counters that add up over pods and days.

use std::time::{Duration, Instant, SystemTime};

use super::Now;
use super::functions::FunctionShare;
use super::retiring::Retiring;
use crate::config::Session;
use crate::model::{ClockGrowth, Family, FinishedRun, Function, Labels, Series};

/// A cgroup may be this much busier before a run than during it, and still be taken to have done the same work.
const STEADY_MARGIN: f64 = 1.25;

/// The CPU seconds that a cgroup has used since the end of the run before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UsedTime {
    /// What the run's samples describe.
    pub sampled: f64,
    pub unsampled: f64,
}

impl UsedTime {
    /// A run vouches for the time that it covered. It vouches for the gap before it only at the rate of use that it
    /// saw itself: what the cgroup used beyond that was other work.
    pub fn of(run: &FinishedRun, settings: &Session, growth: ClockGrowth, samples: u64) -> Self {
        let before = growth.before.as_secs_f64();
        let during = growth.during.as_secs_f64();
        let duration = run.time.duration.as_secs_f64();
        if samples == 0 || duration == 0.0 {
            return Self {
                sampled: 0.0,
                unsampled: before + during,
            };
        }
        let covered = match run.method.time_per_sample {
            _ if run.time.lost.is_zero() => during,
            Some(each) => during.min(samples as f64 * each.as_secs_f64()),
            None => during * run.time.covered().as_secs_f64() / duration,
        };
        // No gap in the schedule is longer than this, and a run that ended early speaks for less of it.
        let completeness = (duration / settings.duration().as_secs_f64()).min(1.0);
        let longest_gap = 2.0 * settings.every().as_secs_f64() * completeness;
        let gap = run.cgroup_times.gap.as_secs_f64().min(longest_gap);
        let expected = covered / duration * gap;
        let extrapolated = if before <= expected * STEADY_MARGIN {
            before
        } else {
            expected
        };
        Self {
            sampled: covered + extrapolated,
            unsampled: (during - covered) + (before - extrapolated),
        }
    }
}

struct Counter {
    labels: Labels,
    seconds: f64,
    start: SystemTime,
}

impl Counter {
    fn new(labels: &Labels, function: &Function, now: Now) -> Self {
        Self {
            labels: labels.of_function(function),
            seconds: 0.0,
            start: now.wall,
        }
    }

    fn series(&self) -> Series {
        let labels = self.labels.clone();
        Series::counter(Family::FunctionCpuSeconds, labels, self.seconds, self.start)
    }
}

pub struct CpuSeconds {
    /// The labels that come before `function` and `module`.
    labels: Labels,
    functions: Retiring<Function, Counter>,
    other: Counter,
    unsampled: Counter,
}

impl CpuSeconds {
    /// The lines of `[other]` and `[unsampled]`.
    pub const REMAINDER_LINES: usize = 2;

    pub fn new(labels: &Labels, now: Now) -> Self {
        Self {
            labels: labels.clone(),
            functions: Retiring::default(),
            other: Counter::new(labels, &Function::placeholder(Function::OTHER), now),
            unsampled: Counter::new(labels, &Function::placeholder(Function::UNSAMPLED), now),
        }
    }

    pub fn has_counter(&self, function: &Function) -> bool {
        self.functions.is_published(function)
    }

    /// How many functions would have counters after these shares were added.
    pub fn function_lines_with(&self, shares: &[FunctionShare]) -> usize {
        let is_new = |one: &&FunctionShare| one.is_published && !self.has_counter(one.function);
        self.functions.published().len() + shares.iter().filter(is_new).count()
    }

    /// Credits each function that is published or still has a counter. `[other]` gets the rest.
    pub fn add(&mut self, used: UsedTime, shares: &[FunctionShare], now: Now) {
        let mut rest = if shares.is_empty() { 1.0 } else { 0.0 };
        for one in shares {
            if one.is_published {
                let new_counter = || Counter::new(&self.labels, one.function, now);
                self.functions.keep(one.function, now.instant, new_counter);
            }
            match self.functions.get_mut(one.function) {
                Some(counter) => counter.seconds += one.share * used.sampled,
                None => rest += one.share,
            }
        }
        self.other.seconds += rest * used.sampled;
        self.unsampled.seconds += used.unsampled;
    }

    /// Ends the counters of functions that left the top longer ago than `retention`.
    pub fn retire(&mut self, now: Instant, retention: Duration) {
        self.functions.retire(now, retention);
    }

    pub fn function_series(&self) -> impl Iterator<Item = Series> {
        self.functions
            .published()
            .map(|(_, counter)| counter.series())
    }

    pub fn remainder_series(&self) -> Vec<Series> {
        vec![self.other.series(), self.unsampled.series()]
    }
}
