//! Scales what was seen in the slices of one CPU or thread up to its rests.
//!
//! A workload runs slower in a slice than in a rest, so scaling by time alone would count too little.

use super::slowdown::{LARGEST_SLOWDOWN, explained_by};

/// An event's estimate is at most this many times what its rate in the slices explains.
const LARGEST_SURPRISE: f64 = 2.0;
/// The time in which counts that no slice has explained fade to 1/e.
const CARRY_FADE: f64 = 30e9;

/// What a CPU or a thread did in some time.
#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub counts: Vec<f64>,
    pub time: f64,
    pub switches: f64,
}

impl Activity {
    pub fn add(&mut self, more: &Self) {
        self.counts
            .resize(self.counts.len().max(more.counts.len()), 0.0);
        for (total, count) in self.counts.iter_mut().zip(&more.counts) {
            *total += count;
        }
        self.time += more.time;
        self.switches += more.switches;
    }
}

/// Shares out a rest's exact counts as the slices' counts were shared.
#[derive(Default)]
pub struct RestScaler {
    /// For each event, what earlier rests had and no slice has explained. It waits for a slice that does.
    carried: Vec<f64>,
}

impl RestScaler {
    /// For each event, what one count in the slices stands for in the rests.
    pub fn factors(&mut self, rests: &Activity, slices: &Activity) -> Vec<f64> {
        let by_time = rests.time / slices.time.max(1.0);
        let by_switches = rests.switches / slices.switches.max(1.0);
        let largest = LARGEST_SURPRISE * by_switches.clamp(by_time, by_time * LARGEST_SLOWDOWN);
        let kept = (-rests.time / CARRY_FADE).exp();
        self.carried.resize(slices.counts.len(), 0.0);
        let mut factors = Vec::new();
        for (event, (seen, carried)) in slices.counts.iter().zip(&mut self.carried).enumerate() {
            let owed = *carried * kept + rests.counts.get(event).unwrap_or(&0.0);
            let factor = if *seen > 0.0 {
                (owed / seen).min(largest)
            } else {
                0.0
            };
            *carried = (owed - factor * seen).max(0.0);
            factors.push(factor);
        }
        factors
    }
}

/// How many times as much a thread did in its rests as in its slices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub time: f64,
    pub switches: f64,
    /// It follows the switches, as far as their cost explains that they came more slowly in the slices.
    pub work: f64,
}

impl Stretch {
    /// `cost` is the time that the events take of one switch.
    pub fn new(rests: &Activity, slices: &Activity, cost: f64) -> Self {
        let slice_time = slices.time.max(1.0);
        let time = rests.time / slice_time;
        let switches = rests.switches / slices.switches.max(1.0);
        let slowdown = explained_by(slices.switches * cost / slice_time);
        Self {
            time,
            switches,
            work: switches.min(time * slowdown).max(time),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn activity(milliseconds: f64, switches: f64, faults: f64) -> Activity {
        Activity {
            counts: vec![switches, faults],
            time: milliseconds * 1e6,
            switches,
        }
    }

    #[test]
    fn a_rests_counts_are_shared_out_whole_though_the_slices_ran_at_half_speed() {
        let (rests, slices) = (
            activity(1000.0, 600_000.0, 0.0),
            activity(10.0, 3000.0, 0.0),
        );
        assert_eq!(RestScaler::default().factors(&rests, &slices), [200.0, 0.0]);
    }

    #[test]
    fn a_threads_work_follows_its_switches_only_if_those_slowed_it() {
        let work = |switches_in_rest, switches_in_slice| {
            let rests = activity(1000.0, switches_in_rest, 0.0);
            Stretch::new(&rests, &activity(10.0, switches_in_slice, 0.0), 1000.0).work
        };
        assert_eq!(work(600_000.0, 3000.0), 200.0);
        assert!((100.0..100.1).contains(&work(600.0, 3.0)));
        assert_eq!(work(0.0, 3000.0), 100.0);
    }

    #[test]
    fn a_burst_that_no_slice_saw_waits_for_one_and_does_not_go_to_a_bystander() {
        let scaler = &mut RestScaler::default();
        let burst = activity(1000.0, 0.0, 50_000.0);
        assert_eq!(scaler.factors(&burst, &activity(10.0, 0.0, 1.0))[1], 200.0);
        let both = 5000.0 * scaler.factors(&burst, &activity(10.0, 0.0, 5000.0))[1];
        assert!((95_000.0..100_000.0).contains(&both), "{both}");
    }
}
