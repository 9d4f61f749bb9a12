//! When a session wakes, if its events can wake it at every sample. It listens only while its decoder is in a hurry.

use std::time::{Duration, Instant};

use crate::runtimes::Urgency;

/// Files are opened within this time of their first sample, so that even a short process is still there.
pub const POLL_INTERVAL_WITH_CODE: Duration = Duration::from_millis(100);
/// While no new program comes, a slow session waits for so many samples on each CPU, but no longer than this.
const SAMPLES_A_SLOW_POLL: u32 = 8;
const LONGEST_POLL_INTERVAL: Duration = Duration::from_millis(400);
/// A wakeup looks at every CPU's rings. So many such looks a second take about a hundredth of a core.
const RINGS_PER_SECOND: usize = 100_000;
const LEAST_WAKEUPS_PER_SECOND: usize = 500;
const PERIODS_PER_SECOND: u32 = 10;
/// How often it polls once it has had all its wakeups.
const POLL_INTERVAL_PAST_LIMIT: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Slow,
    Calm,
    Listening,
    PastLimit,
}

pub struct SampleWakeups {
    mode: Mode,
    /// The time in which a ring fills by half.
    half_full: Duration,
    slow_interval: Duration,
    most_in_period: usize,
    period_start: Instant,
    in_period: usize,
}

impl SampleWakeups {
    pub fn new(cpus: usize, samples_in_ring: u64, samples_per_second: u64) -> Self {
        let per_second = (RINGS_PER_SECOND / cpus.max(1)).max(LEAST_WAKEUPS_PER_SECOND);
        let period = Duration::from_secs(1).div_f64(samples_per_second.max(1) as f64);
        let half_full = period.mul_f64(samples_in_ring as f64 / 2.0);
        Self {
            mode: Mode::Calm,
            half_full: half_full.max(POLL_INTERVAL_PAST_LIMIT / 2),
            slow_interval: (period * SAMPLES_A_SLOW_POLL)
                .clamp(POLL_INTERVAL_WITH_CODE, LONGEST_POLL_INTERVAL),
            most_in_period: per_second / PERIODS_PER_SECOND as usize,
            period_start: Instant::now(),
            in_period: 0,
        }
    }

    pub fn note_poll(&mut self, urgency: Urgency, now: Instant) {
        if now - self.period_start >= Duration::from_secs(1) / PERIODS_PER_SECOND {
            self.period_start = now;
            self.in_period = 0;
        }
        self.in_period += 1;
        self.mode = match urgency {
            Urgency::Low => Mode::Slow,
            Urgency::Soon => Mode::Calm,
            Urgency::AtOnce if self.in_period < self.most_in_period => Mode::Listening,
            Urgency::AtOnce => Mode::PastLimit,
        };
    }

    pub fn is_listening(&self) -> bool {
        self.mode == Mode::Listening
    }

    pub fn is_in_a_hurry(&self) -> bool {
        matches!(self.mode, Mode::Listening | Mode::PastLimit)
    }

    /// The longest wait until the next poll.
    pub fn poll_interval(&self) -> Duration {
        match self.mode {
            Mode::Slow => self.slow_interval.min(self.half_full),
            Mode::Calm => POLL_INTERVAL_WITH_CODE.min(self.half_full),
            Mode::Listening => POLL_INTERVAL_WITH_CODE,
            Mode::PastLimit => POLL_INTERVAL_PAST_LIMIT.min(self.half_full),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_node_wakes_only_so_often_and_polls_before_a_ring_fills() {
        let mut wakeups = SampleWakeups::new(1000, 100, 1000);
        assert_eq!(wakeups.poll_interval(), Duration::from_millis(50));
        let start = Instant::now();
        let mut listened = 0;
        for tick in 0..10_000 {
            wakeups.note_poll(Urgency::AtOnce, start + Duration::from_micros(100 * tick));
            listened += usize::from(wakeups.is_listening());
        }
        assert!((450..=550).contains(&listened), "{listened}");
        wakeups.note_poll(Urgency::Soon, start + Duration::from_secs(2));
        assert!(!wakeups.is_listening());
    }

    #[test]
    fn only_a_slow_session_polls_less_often_and_only_until_a_new_program_comes() {
        for (frequency, milliseconds) in [(19, 400), (40, 200), (999, 100)] {
            let mut wakeups = SampleWakeups::new(2, frequency, frequency);
            wakeups.note_poll(Urgency::Low, Instant::now());
            assert_eq!(wakeups.poll_interval().as_millis(), milliseconds);
            wakeups.note_poll(Urgency::Soon, Instant::now());
            assert_eq!(wakeups.poll_interval(), POLL_INTERVAL_WITH_CODE);
        }
    }
}
