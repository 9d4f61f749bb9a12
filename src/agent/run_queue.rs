//! The runs that have ended and that one reader, such as a push, has yet to take.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::export::workloads::{WorkloadProfile, Workloads};
use crate::history::{Filter, Interval, merge_stacks};
use crate::model::{Profile, Text};

/// Past this the oldest runs are dropped. All queues share their runs, so together they take little more than one.
const MAX_BYTES: usize = 8 << 20;

pub struct EndedRun {
    pub session: Text,
    pub interval: Arc<Interval>,
    pub workloads: Workloads,
}

impl EndedRun {
    pub fn bytes(&self) -> usize {
        let workloads = self.workloads.values().map(|owner| owner.bytes());
        self.interval.bytes() + workloads.sum::<usize>()
    }

    /// Runs of one session as one profile. `None` if there are none, or they name no functions.
    pub fn merge(runs: &[Arc<Self>]) -> Option<WorkloadProfile> {
        let intervals: Vec<_> = runs.iter().map(|run| run.interval.clone()).collect();
        let merged = merge_stacks(&intervals, &Filter::of_cgroup("/"))?;
        let profile = Profile::of_run(&runs.first()?.session, &merged)?;
        let workloads = runs.iter().flat_map(|run| run.workloads.clone());
        Some(WorkloadProfile::new(profile, workloads.collect()))
    }
}

#[derive(Default)]
struct Waiting {
    runs: VecDeque<Arc<EndedRun>>,
    bytes: usize,
    dropped_samples: u64,
}

impl Waiting {
    fn pop(&mut self) -> Option<Arc<EndedRun>> {
        let run = self.runs.pop_front()?;
        self.bytes -= run.bytes();
        Some(run)
    }
}

/// Which runs a reader wants.
pub enum Interest {
    Session(Text),
    /// Those that have stacks, and count nothing that an earlier run did.
    Profiles,
}

pub struct RunQueue {
    pub interest: Interest,
    waiting: Mutex<Waiting>,
    arrival: Notify,
}

impl RunQueue {
    pub fn new(interest: Interest) -> Self {
        Self {
            interest,
            waiting: Mutex::default(),
            arrival: Notify::new(),
        }
    }

    /// It never waits for the reader.
    pub fn push(&self, run: Arc<EndedRun>) {
        let mut waiting = self.waiting.lock();
        waiting.bytes += run.bytes();
        waiting.runs.push_back(run);
        while waiting.bytes > MAX_BYTES
            && let Some(oldest) = waiting.pop()
        {
            waiting.dropped_samples += oldest.interval.samples;
        }
        self.arrival.notify_one();
    }

    pub fn pop(&self) -> Option<Arc<EndedRun>> {
        self.waiting.lock().pop()
    }

    /// Waits until there is a run. Cancelling it loses none.
    pub async fn next(&self) -> Arc<EndedRun> {
        loop {
            if let Some(run) = self.pop() {
                return run;
            }
            self.arrival.notified().await;
        }
    }

    /// The samples of the runs that were dropped since the last call.
    pub fn take_dropped_samples(&self) -> u64 {
        std::mem::take(&mut self.waiting.lock().dropped_samples)
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::config::{Config, Session};
    use crate::history::History;
    use crate::host::Tree;
    use crate::identity::Directory;
    use crate::model::{FinishedRun, Labels, Owner, SampleOwner};

    #[test]
    fn a_full_queue_drops_its_oldest_runs_and_counts_their_samples() {
        let now = SystemTime::now();
        let mut history = History::new(Arc::new(Directory::new(Arc::new(Tree::of_recording()))));
        history.configure(
            &Config::default(),
            &[("cpu".into(), Session::default())],
            now,
        );
        let large = Arc::new(Owner {
            path: "/a".into(),
            labels: Labels::new(&[("pod", &"x".repeat(MAX_BYTES / 3))]),
        });
        let queue = RunQueue::new(Interest::Profiles);
        for samples in [1, 10, 100, 1000] {
            let run = FinishedRun {
                samples,
                owners: vec![SampleOwner::default()],
                ..FinishedRun::default()
            };
            queue.push(Arc::new(EndedRun {
                session: "cpu".into(),
                interval: history.add("cpu", &run, now).unwrap(),
                workloads: Workloads::from_iter([("/a".into(), large.clone())]),
            }));
        }
        assert_eq!(queue.take_dropped_samples(), 11);
        let left = std::iter::from_fn(|| queue.pop()).map(|run| run.interval.samples);
        assert_eq!(Vec::from_iter(left), [100, 1000]);
    }
}
