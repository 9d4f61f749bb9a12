//! Scaling for multiplexing, one interval at a time: scaling lifetime totals would make counters fall.

/// One nanosecond that was counted stands for at most this many that were not.
const MAX_STRETCH: u64 = 100;
/// How much uncounted time waits for a rate to estimate it with, and how far a past rate reaches.
const CARRY_NS: u64 = 1_000_000_000;

/// What a group counted in an interval.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub counts: Vec<u64>,
    /// Nanoseconds on the PMU.
    pub ran: u64,
    /// Nanoseconds enabled but off the PMU.
    pub missed: u64,
}

impl Delta {
    /// Notes that nothing was counted in some of the time for which it ran.
    pub fn move_to_missed(&mut self, nanoseconds: u64) {
        let moved = nanoseconds.min(self.ran);
        self.ran -= moved;
        self.missed += moved;
    }

    #[inline]
    pub fn add(&mut self, counts: impl ExactSizeIterator<Item = u64>, ran: u64, missed: u64) {
        self.counts.resize(self.counts.len().max(counts.len()), 0);
        for (total, count) in self.counts.iter_mut().zip(counts) {
            *total += count;
        }
        self.ran += ran;
        self.missed += missed;
    }
}

#[derive(Debug, Default)]
pub struct Scaler {
    /// Counts that have not yet given a rate, and the uncounted time that waits for one.
    pending: Delta,
    /// Counts per nanosecond.
    rates: Vec<f64>,
    /// How many more uncounted nanoseconds the rates may stand for.
    reach: u64,
}

impl Scaler {
    /// The interval's counts, plus an estimate for as much uncounted time as there is evidence for.
    /// `None` while nothing is known.
    pub fn scale(&mut self, delta: &Delta) -> Option<Vec<f64>> {
        self.pending.missed = self.pending.missed.min(CARRY_NS);
        self.pending
            .add(delta.counts.iter().copied(), delta.ran, delta.missed);
        self.update_rates();
        let estimated = self.reach.min(self.pending.missed);
        self.reach -= estimated;
        self.pending.missed -= estimated;
        if delta.ran == 0 && estimated == 0 {
            return None;
        }
        let value = |index: usize| {
            let counted = delta.counts.get(index).copied().unwrap_or(0);
            let rate = self.rates.get(index).copied().unwrap_or(0.0);
            counted as f64 + (rate * estimated as f64).round()
        };
        Some((0..self.pending.counts.len()).map(value).collect())
    }

    /// Turns the pending counts into rates, if they ran long enough to stand for the pending uncounted time.
    fn update_rates(&mut self) {
        let pending = &mut self.pending;
        let stretch = pending.ran.saturating_mul(MAX_STRETCH);
        if pending.ran == 0 || stretch < pending.missed {
            return;
        }
        self.rates.clear();
        for count in &mut pending.counts {
            self.rates.push(*count as f64 / pending.ran as f64);
            *count = 0;
        }
        self.reach = stretch.min(pending.missed + CARRY_NS);
        pending.ran = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    fn step(scaler: &mut Scaler, count: u64, ran: u64, missed: u64) -> Option<f64> {
        scaler
            .scale(&Delta {
                counts: vec![count],
                ran,
                missed,
            })
            .map(|values| values[0])
    }

    #[test]
    fn counter_never_falls_when_coverage_rises() {
        let scaler = &mut Scaler::default();
        assert_eq!(step(scaler, 1000, 100 * MS, 900 * MS), Some(10_000.0));
        assert_eq!(step(scaler, 5, 1000 * MS, 0), Some(5.0));
    }

    #[test]
    fn no_running_time_is_unknown_and_a_sliver_makes_no_spike() {
        let scaler = &mut Scaler::default();
        assert_eq!(step(scaler, 0, 0, 0), None);
        assert_eq!(step(scaler, 0, 0, 500 * MS), None);
        assert_eq!(step(scaler, 900, 1000, 400 * MS), Some(900.0));
    }

    #[test]
    fn a_starved_group_is_estimated_for_a_second_at_most() {
        let scaler = &mut Scaler::default();
        step(scaler, 5000, 5000 * MS, 0);
        assert_eq!(step(scaler, 0, 0, 5000 * MS), Some(1000.0));
        assert_eq!(step(scaler, 0, 0, 5000 * MS), None);
    }

    #[test]
    fn a_steady_rate_comes_out_whole_however_the_time_is_cut() {
        let mut rng = fastrand::Rng::with_seed(2);
        let scaler = &mut Scaler::default();
        let mut total = 0.0;
        let mut time = 0;
        let mut running_times: Vec<_> = (0..2000).map(|_| rng.u64(..3) * 10 * MS).collect();
        running_times.push(1000 * MS);
        for ran in running_times {
            let missed = rng.u64(..50) * MS;
            total += step(scaler, 3 * ran, ran, missed).unwrap_or(0.0);
            time += ran + missed;
        }
        assert_eq!(total, 3.0 * time as f64);
    }
}
