//! The latest runs of a session, which its gauges and its profile describe together.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use crate::config::Session;
use crate::model::FinishedRun;

/// The runs of a window take at most this much.
const MAX_BYTES: usize = 12 << 20;

struct KeptRun {
    run: Arc<FinishedRun>,
    ended: Instant,
    bytes: usize,
}

#[derive(Default)]
pub struct Window {
    /// The oldest first.
    runs: VecDeque<KeptRun>,
}

pub struct WindowRuns {
    /// The oldest first. The last run is there whatever its size.
    pub runs: Vec<Arc<FinishedRun>>,
    /// The runs that left the window early, for lack of memory.
    pub shed: u64,
}

impl Window {
    /// Adds the run that has just ended, and lets go of those that are now too old.
    pub fn add(&mut self, run: &Arc<FinishedRun>, settings: &Session, now: Instant) -> WindowRuns {
        let mut window = WindowRuns {
            runs: vec![run.clone()],
            shed: 0,
        };
        let Some(span) = settings
            .window()
            .filter(|_| !run.method.rankings.is_empty())
        else {
            self.runs.clear();
            return window;
        };
        // A run belongs to the window if its middle does.
        self.runs.retain(|kept| {
            now - kept.ended + kept.run.time.duration / 2 < span
                && kept.run.method.is_like(&run.method)
        });
        self.runs.push_back(KeptRun {
            run: run.clone(),
            ended: now,
            bytes: run.bytes(),
        });
        while self.runs.iter().map(|kept| kept.bytes).sum::<usize>() > MAX_BYTES {
            self.runs.pop_front();
            window.shed += 1;
        }
        if !self.runs.is_empty() {
            window.runs = self.runs.iter().map(|kept| kept.run.clone()).collect();
        }
        window
    }
}
