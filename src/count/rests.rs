//! Estimates what each cgroup did while an engine rested on one CPU.
//!
//! The CPU's own counts go on through a rest. They are shared out among cgroups as the counts of the slices were.

use std::time::Duration;

use super::scaler::Delta;
use crate::kernel::monotonic_nanoseconds;
use crate::model::{CgroupId, Map};
use crate::overhead::{Activity, Governor, RestScaler, SliceShape};

/// The governor of an engine for which a record, or a switch, costs so much.
pub fn governor(cost: Duration) -> Governor {
    let shape = SliceShape::WITHOUT_TAIL;
    Governor::new(cost, shape, monotonic_nanoseconds(), fastrand::Rng::new())
}

/// A CPU's counts, scaled for the time in which they were off the PMU.
pub fn activity(delta: &Delta, switches: u64) -> Activity {
    let time = (delta.ran + delta.missed) as f64;
    let scaled = |count: &u64| *count as f64 * time / delta.ran.max(1) as f64;
    Activity {
        counts: delta.counts.iter().map(scaled).collect(),
        time,
        switches: switches as f64,
    }
}

/// What was seen in some slices.
#[derive(Default)]
pub struct Evidence {
    pub whole: Activity,
    by_cgroup: Map<CgroupId, Activity>,
}

impl Evidence {
    pub fn add_cgroup(&mut self, cgroup: CgroupId, activity: &Activity) {
        self.by_cgroup.entry(cgroup).or_default().add(activity);
    }
}

#[derive(Default)]
pub struct Rests {
    /// The rests and the slices since the last estimate.
    pub unshared: Activity,
    pub evidence: Evidence,
    /// It serves until there is newer evidence.
    earlier: Evidence,
    scaler: RestScaler,
}

impl Rests {
    /// Each cgroup's part of the rests since the last call. They wait if there has been no slice yet.
    pub fn estimate(&mut self) -> Vec<(CgroupId, Activity)> {
        if self.evidence.whole.time > 0.0 {
            self.earlier = std::mem::take(&mut self.evidence);
        }
        let slices = &self.earlier.whole;
        if self.unshared.time == 0.0 || slices.time == 0.0 {
            return Vec::new();
        }
        let rests = std::mem::take(&mut self.unshared);
        let factors = self.scaler.factors(&rests, slices);
        let mut estimates = Vec::new();
        for (cgroup, seen) in &self.earlier.by_cgroup {
            let counts = seen.counts.iter().zip(&factors);
            let estimate = Activity {
                counts: counts
                    .map(|(count, factor)| (count * factor).round())
                    .collect(),
                time: seen.time * rests.time / slices.time,
                switches: 0.0,
            };
            estimates.push((*cgroup, estimate));
        }
        estimates
    }
}
