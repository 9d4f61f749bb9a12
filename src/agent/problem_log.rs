//! Logs each problem of a source once, however often it recurs.

use crate::model::{Set, Source, State, printable};

/// After this many different problems, no more are logged.
const MAX_LOGGED: usize = 1024;

#[derive(Default)]
pub struct ProblemLog {
    logged: Set<String>,
}

impl ProblemLog {
    pub fn log(&mut self, source: &Source) {
        for problem in &source.problems {
            let line = format!("{} {:?}: {problem}", source.role, printable(&source.name));
            if self.logged.len() >= MAX_LOGGED || self.logged.contains(&line) {
                continue;
            }
            match problem.state {
                State::Unsupported => tracing::info!("{line}"),
                _ => tracing::warn!("{line}"),
            }
            self.logged.insert(line);
        }
    }
}
