//! What `/healthz` and `/readyz` answer.

use std::thread::JoinHandle;
use std::time::Duration;

use tokio::sync::watch;

use super::sources::{LiveReader, SourceReader};
use crate::model::{Map, Text};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);
const STARTUP_CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// A thread has stalled if this many checks in a row find no progress.
const MAX_MISSED_CHECKS: u32 = 6;

#[derive(Clone, Copy, PartialEq)]
pub enum Readiness {
    Starting,
    /// Every source has been tried. The agent stays ready through reloads.
    Ready,
}

#[derive(Clone)]
pub struct Health {
    readiness: watch::Receiver<Readiness>,
    stalled_thread: watch::Receiver<Option<String>>,
}

impl Health {
    pub fn readiness(&self) -> Readiness {
        *self.readiness.borrow()
    }

    /// What has stopped making progress, if anything.
    pub fn stalled(&self) -> Option<String> {
        self.stalled_thread.borrow().clone()
    }
}

/// Starts the tasks that watch the sources and the agent's other threads.
pub fn monitor(sources: SourceReader, threads: Vec<JoinHandle<()>>) -> Health {
    let (ready, readiness) = watch::channel(Readiness::Starting);
    let (stalled, stalled_thread) = watch::channel(None);
    tokio::spawn(await_readiness(sources.clone(), ready));
    tokio::spawn(check_threads(sources, threads, stalled));
    Health {
        readiness,
        stalled_thread,
    }
}

async fn await_readiness(sources: SourceReader, readiness: watch::Sender<Readiness>) {
    while !sources.all_tried() {
        tokio::time::sleep(STARTUP_CHECK_INTERVAL).await;
    }
    readiness.send_replace(Readiness::Ready);
}

async fn check_threads(
    sources: SourceReader,
    threads: Vec<JoinHandle<()>>,
    stalled: watch::Sender<Option<String>>,
) {
    let mut watchdogs = Watchdogs::default();
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let mut problem = sources.live().and_then(|live| watchdogs.check(live));
        if let Some(ended) = threads.iter().find(|thread| thread.is_finished()) {
            let name = ended.thread().name().unwrap_or_default();
            problem = Some(format!("the {name} thread has ended"));
        }
        stalled.send_replace(problem);
    }
}

#[derive(Default)]
struct Watchdogs {
    counting: Watchdog,
    sessions: Map<Text, Watchdog>,
}

impl Watchdogs {
    fn check(&mut self, live: &LiveReader) -> Option<String> {
        let mut problem = match live.counting.heartbeat() {
            Some(heartbeat) => self.counting.check("the counting thread", heartbeat),
            None => Some("the counting thread has ended".into()),
        };
        let mut before = std::mem::take(&mut self.sessions);
        for (name, heartbeat) in live.sessions.heartbeats() {
            let mut watchdog = before.remove(&name).unwrap_or_default();
            problem = problem.or(watchdog.check(&format!("session \"{name}\""), heartbeat));
            self.sessions.insert(name, watchdog);
        }
        problem
    }
}

/// Watches one thread. It counts its own checks and reads no clock, so the time for which the whole agent is stopped
/// or frozen does not count against the thread.
#[derive(Default)]
struct Watchdog {
    last_heartbeat: u64,
    missed_checks: u32,
}

impl Watchdog {
    fn check(&mut self, subject: &str, heartbeat: u64) -> Option<String> {
        if heartbeat == self.last_heartbeat {
            self.missed_checks = self.missed_checks.saturating_add(1);
        } else {
            self.last_heartbeat = heartbeat;
            self.missed_checks = 0;
        }
        if self.missed_checks < MAX_MISSED_CHECKS {
            return None;
        }
        let seconds = (CHECK_INTERVAL * self.missed_checks).as_secs();
        Some(format!("{subject} has made no progress for {seconds} s"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_is_stalled_after_thirty_seconds_without_progress_until_it_moves_again() {
        let mut watchdog = Watchdog::default();
        for _ in 0..6 {
            assert_eq!(watchdog.check("it", 7), None);
        }
        assert!(watchdog.check("it", 7).unwrap().contains("for 30 s"));
        assert_eq!(watchdog.check("it", 8), None);
    }
}
