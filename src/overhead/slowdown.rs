//! How much tracing slows a CPU's workload, from an event's rate while it is traced and while it is only counted.

pub(super) const LARGEST_SLOWDOWN: f64 = 8.0;
/// A measured cost is taken to be at least this part of the true one.
const LEAST_MEASURED_PART: f64 = 1.0 / 3.0;
/// What a cycle's rates still weigh in the next. A workload that shares its CPU runs all through some slices and not
/// at all in others, so only the mean of many compares with the rate of a longer time.
const MEMORY: f64 = 0.95;
/// A rate that has changed by this factor is another workload's.
const NEW_WORKLOAD: f64 = 2.0;
/// Counting a wait or a call takes this part of the time that tracing it does, which is two records.
const COUNTING_PART: f64 = 0.1;

/// The most that tracing can have slowed a workload, if its measured cost took this part of the time.
pub(super) fn explained_by(load: f64) -> f64 {
    1.0 / (1.0 - load / LEAST_MEASURED_PART).max(1.0 / LARGEST_SLOWDOWN)
}

#[derive(Default)]
pub struct Slowdown {
    /// Sums over the cycles, in which each weighs less as it ages.
    counted: f64,
    traced: f64,
    cycles: f64,
    /// The counted rate of the last few cycles.
    recent: f64,
}

impl Slowdown {
    /// Takes in the two rates of one cycle, and returns how many times as often the event comes when it is off.
    /// `load` is what tracing took of the slice, which bounds what it can explain.
    pub fn update(&mut self, counted_rate: f64, traced_rate: f64, load: f64) -> f64 {
        self.recent = self.recent.midpoint(counted_rate);
        let change = self.recent * self.cycles / self.counted;
        if !(1.0 / NEW_WORKLOAD..NEW_WORKLOAD).contains(&change) {
            *self = Self {
                recent: counted_rate,
                ..Self::default()
            };
        }
        self.counted = self.counted * MEMORY + counted_rate;
        self.traced = self.traced * MEMORY + traced_rate;
        self.cycles = self.cycles * MEMORY + 1.0;
        // The times from one event to the next, where that while it is counted is 1.
        let traced = (self.counted / self.traced.max(f64::EPSILON)).clamp(1.0, LARGEST_SLOWDOWN);
        let off = 1.0 - (traced - 1.0) * COUNTING_PART / (1.0 - COUNTING_PART);
        (traced / off).min(explained_by(load))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A call takes 1 ms, and tracing it as much again.
    const OFF: f64 = 1000.0;
    const COUNTED: f64 = OFF / 1.1;
    const TRACED: f64 = OFF / 2.0;

    #[test]
    fn only_a_slice_that_cost_much_can_have_slowed_its_workload() {
        let slowdown = Slowdown::default().update(COUNTED, TRACED, 0.4);
        assert!((slowdown - 2.0).abs() < 1e-9, "{slowdown}");
        assert!(Slowdown::default().update(2000.0, 10.0, 0.004) < 1.02);
        assert_eq!(Slowdown::default().update(0.0, 0.0, 0.0), 1.0);
    }

    #[test]
    fn a_workload_that_runs_in_only_half_of_the_slices_is_estimated_without_bias() {
        const CYCLES: u32 = 400;
        let (mut slowdown, mut rng) = (Slowdown::default(), fastrand::Rng::with_seed(1));
        let mut estimate = 0.0;
        for _ in 0..CYCLES {
            let part = f64::from(rng.u8(..2));
            estimate += part * TRACED * slowdown.update(COUNTED / 2.0, part * TRACED, part * 0.4);
        }
        let ratio = estimate / (f64::from(CYCLES) * OFF / 2.0);
        assert!((0.95..1.05).contains(&ratio), "{ratio}");
    }

    #[test]
    fn a_workload_that_keeps_its_pace_is_not_scaled_for_the_one_before_it() {
        let mut slowdown = Slowdown::default();
        for _ in 0..100 {
            slowdown.update(COUNTED, TRACED, 0.4);
        }
        let paced = [(); 3].map(|()| slowdown.update(100.0, 100.0, 0.1));
        assert_eq!(paced[1..], [1.0; 2]);
    }
}
