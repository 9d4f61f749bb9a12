//! When a CPU's samples copy less of the stack. A record takes the room of a whole copy however little was copied, so
//! a burst of samples would fill the ring.

use std::time::{Duration, Instant};

/// The copy that is taken under load. It holds the frames of the C library's waits.
pub const SHORT_COPY: u32 = 512;
/// Whole copies come back once the rate has been low for this long.
const CALM_TIME: Duration = Duration::from_secs(2);
/// A rate is measured over at least this long, so that a short burst that the ring can hold is no overload.
const SHORTEST_MEASURE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopySize {
    Whole,
    Short,
}

/// Decides for one CPU.
pub struct CopyGovernor {
    pub size: CopySize,
    /// The samples a second that may have whole copies.
    most_per_second: f64,
    samples: u64,
    counted_since: Instant,
    last_busy: Instant,
}

impl CopyGovernor {
    pub fn new(most_per_second: u64, now: Instant) -> Self {
        Self {
            size: CopySize::Whole,
            most_per_second: most_per_second as f64,
            samples: 0,
            counted_since: now,
            last_busy: now,
        }
    }

    /// Takes in the samples with copies from one drain of the ring. Returns the size to change to, if any.
    pub fn note(&mut self, samples: u64, was_full: bool, now: Instant) -> Option<CopySize> {
        self.samples += samples;
        let elapsed = now - self.counted_since;
        let rate = self.samples as f64 / elapsed.max(SHORTEST_MEASURE).as_secs_f64();
        if elapsed >= SHORTEST_MEASURE {
            self.samples = 0;
            self.counted_since = now;
        }
        let is_busy = was_full || rate > self.most_per_second;
        if is_busy {
            self.last_busy = now;
        }
        let size = match self.size {
            _ if is_busy => CopySize::Short,
            CopySize::Short if now - self.last_busy < CALM_TIME => CopySize::Short,
            _ => CopySize::Whole,
        };
        (std::mem::replace(&mut self.size, size) != size).then_some(size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_short_from_the_start_of_a_burst_until_a_while_after_it() {
        let start = Instant::now();
        let mut governor = CopyGovernor::new(1000, start);
        let mut note = |milliseconds, samples, was_full| {
            governor.note(
                samples,
                was_full,
                start + Duration::from_millis(milliseconds),
            )
        };
        assert_eq!(note(100, 90, false), None);
        assert_eq!(note(101, 60, false), None);
        assert_eq!(note(102, 60, false), Some(CopySize::Short));
        assert_eq!(note(200, 5000, false), None);
        assert_eq!(note(2100, 10, false), None);
        assert_eq!(note(2300, 10, false), Some(CopySize::Whole));
        assert_eq!(note(2400, 10, true), Some(CopySize::Short));
    }
}
