//! Finished runs to series: roll-up into the selected cgroups, top-N, histograms and CPU seconds.
//!
//! Nothing here opens an event or starts a thread, and a report changes nothing.

mod all_cgroups;
mod cgroup;
mod cpu_seconds;
mod functions;
mod measures;
mod retiring;
mod runtimes;
mod scopes;
mod session;
mod status;
#[cfg(test)]
mod tests;
mod top;
mod window;

use std::time::{Instant, SystemTime};

pub use runtimes::report_runtimes;
pub use scopes::Scopes;
pub use session::{SessionSeries, report_recording};
pub use status::Status;

/// One moment, by both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    /// It becomes the start time of new series.
    pub wall: SystemTime,
}

impl Now {
    pub fn read() -> Self {
        Self {
            instant: Instant::now(),
            wall: SystemTime::now(),
        }
    }
}
