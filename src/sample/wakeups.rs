//! When a session wakes, if its events can wake it at every sample. It listens only while its decoder is in a hurry.

use std::time::{Duration, Instant};

/// A wakeup looks at every CPU's rings. So many such looks a second take about a hundredth of a core.
const RINGS_PER_SECOND: usize = 100_000;
const LEAST_WAKEUPS_PER_SECOND: usize = 500;
const PERIODS_PER_SECOND: u32 = 10;
/// How often it polls once it has had all its wakeups.
const POLL_INTERVAL_PAST_LIMIT: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Calm,
    Listening,
    PastLimit,
}

pub struct SampleWakeups {
    mode: Mode,
    /// The time in which a ring fills by half.
    calm_interval: Duration,
    most_in_period: usize,
    period_start: Instant,
    in_period: usize,
}

impl SampleWakeups {
    pub fn new(cpus: usize, ring_bytes: usize, bytes_per_second: u64) -> Self {
        let per_second = (RINGS_PER_SECOND / cpus.max(1)).max(LEAST_WAKEUPS_PER_SECOND);
        let half_full = ring_bytes as f64 / 2.0 / bytes_per_second.max(1) as f64;
        Self {
            mode: Mode::Calm,
            calm_interval: Duration::from_secs_f64(half_full).max(POLL_INTERVAL_PAST_LIMIT / 2),
            most_in_period: per_second / PERIODS_PER_SECOND as usize,
            period_start: Instant::now(),
            in_period: 0,
        }
    }

    pub fn note_poll(&mut self, is_in_a_hurry: bool, now: Instant) {
        if now - self.period_start >= Duration::from_secs(1) / PERIODS_PER_SECOND {
            self.period_start = now;
            self.in_period = 0;
        }
        self.in_period += 1;
        self.mode = match is_in_a_hurry {
            false => Mode::Calm,
            true if self.in_period < self.most_in_period => Mode::Listening,
            true => Mode::PastLimit,
        };
    }

    pub fn is_listening(&self) -> bool {
        self.mode == Mode::Listening
    }

    pub fn is_in_a_hurry(&self) -> bool {
        self.mode != Mode::Calm
    }

    /// The longest wait until the next poll.
    pub fn poll_interval(&self) -> Duration {
        match self.mode {
            Mode::Calm => self.calm_interval,
            Mode::Listening => Duration::MAX,
            Mode::PastLimit => POLL_INTERVAL_PAST_LIMIT.min(self.calm_interval),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_node_wakes_only_so_often_and_polls_before_a_ring_fills() {
        let mut wakeups = SampleWakeups::new(1000, 1 << 20, 10 << 20);
        assert_eq!(wakeups.poll_interval(), Duration::from_millis(50));
        let start = Instant::now();
        let mut listened = 0;
        for tick in 0..10_000 {
            wakeups.note_poll(true, start + Duration::from_micros(100 * tick));
            listened += usize::from(wakeups.is_listening());
        }
        assert!((450..=550).contains(&listened), "{listened}");
        wakeups.note_poll(false, start + Duration::from_secs(2));
        assert!(!wakeups.is_listening());
    }
}
