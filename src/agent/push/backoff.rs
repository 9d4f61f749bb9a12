//! When a request that has failed is tried again.

use std::time::Duration;

use tokio::time::Instant;

const FIRST_WAIT: Duration = Duration::from_millis(500);
const MAX_WAIT: Duration = Duration::from_secs(30);
/// The longest that a receiver can ask to be left alone.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

pub struct Backoff {
    wait: Duration,
    /// The time before which the receiver wants nothing.
    pub quiet_until: Instant,
}

impl Default for Backoff {
    fn default() -> Self {
        Self {
            wait: FIRST_WAIT,
            quiet_until: Instant::now(),
        }
    }
}

impl Backoff {
    /// Makes the next wait a short one again.
    pub fn reset(&mut self) {
        self.wait = FIRST_WAIT;
    }

    /// Each wait is twice the last, with a jitter that keeps a fleet's agents out of step.
    pub fn next_try(&mut self, retry_after: Option<Duration>) -> Instant {
        let now = Instant::now();
        self.quiet_until = now + retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
        let jittered = self.wait.mul_f64(0.5 + fastrand::f64() / 2.0);
        self.wait = (2 * self.wait).min(MAX_WAIT);
        self.quiet_until.max(now + jittered)
    }
}
