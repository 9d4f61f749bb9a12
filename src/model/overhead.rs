//! What a source takes from the workloads at their switches and calls.

use std::fmt;
use std::time::Duration;

use super::{Family, Labels, Series};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Overhead {
    /// Of one event, as it was measured on this host.
    pub cost: Duration,
    /// The share of the worst CPU's time.
    pub ratio: f64,
    /// The share of the time in which it was on, on the CPU where that is least.
    pub coverage: f64,
    pub resting_cpus: usize,
}

impl Overhead {
    /// That of two parts of one source.
    #[must_use]
    pub fn with(self, other: Self) -> Self {
        Self {
            cost: self.cost + other.cost,
            ratio: self.ratio + other.ratio,
            coverage: self.coverage.min(other.coverage),
            resting_cpus: self.resting_cpus.max(other.resting_cpus),
        }
    }

    pub fn series(&self, source: &str) -> [Series; 2] {
        let labels = Labels::new(&[("source", source)]);
        [
            Series::gauge(Family::Overhead, labels.clone(), self.ratio),
            Series::gauge(Family::RestingCpus, labels, self.resting_cpus as f64),
        ]
    }
}

impl fmt::Display for Overhead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (microseconds, percent) = (1e6 * self.cost.as_secs_f64(), 100.0 * self.ratio);
        write!(
            f,
            "{microseconds:.2} µs an event, {percent:.2}% of the busiest CPU"
        )?;
        match self.resting_cpus {
            0 => Ok(()),
            1 => write!(f, "; rests on 1 CPU, whose figures are estimates"),
            cpus => write!(f, "; rests on {cpus} CPUs, whose figures are estimates"),
        }
    }
}
