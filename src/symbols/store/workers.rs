//! The threads that do what may block. They are started when needed, and end when enough others are idle.

use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::time::{Duration, Instant};

use super::dispatcher::{Message, Outcome};
use super::queue::{Claim, Load, SLOW, STAGES, Stage};
use crate::model::Map;

const MAX_IDLE: usize = STAGES.len();

pub type Job = Box<dyn FnOnce() -> Outcome + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkerId(u64);

/// Its thread ends when this is dropped.
pub struct Worker {
    id: WorkerId,
    jobs: SyncSender<Job>,
}

struct Busy {
    worker: Worker,
    claim: Claim,
    since: Instant,
}

pub struct Workers {
    inbox: SyncSender<Message>,
    idle: Vec<Worker>,
    busy: Map<WorkerId, Busy>,
    started: u64,
}

impl Workers {
    pub fn new(inbox: SyncSender<Message>) -> io::Result<Self> {
        let mut workers = Self {
            inbox,
            idle: Vec::new(),
            busy: Map::default(),
            started: 0,
        };
        let first = workers.take_idle()?;
        workers.put_idle(first);
        Ok(workers)
    }

    /// Starts a worker if none is idle.
    pub fn take_idle(&mut self) -> io::Result<Worker> {
        if let Some(worker) = self.idle.pop() {
            return Ok(worker);
        }
        self.started += 1;
        let id = WorkerId(self.started);
        let (jobs, queue) = mpsc::sync_channel::<Job>(1);
        let inbox = self.inbox.clone();
        std::thread::Builder::new()
            .name("symbol-files".into())
            .spawn(move || {
                for job in queue {
                    let _ = inbox.send(Message::Done(id, Box::new(job())));
                }
            })?;
        Ok(Worker { id, jobs })
    }

    pub fn put_idle(&mut self, worker: Worker) {
        if self.idle.len() < MAX_IDLE {
            self.idle.push(worker);
        }
    }

    pub fn assign(&mut self, worker: Worker, claim: Claim, job: Job) {
        // An idle worker's channel is empty, and its thread lasts as long as the channel.
        let _ = worker.jobs.send(job);
        let busy = Busy {
            worker,
            claim,
            since: Instant::now(),
        };
        self.busy.insert(busy.worker.id, busy);
    }

    /// Returns the claim of the job that has ended, and how long it took.
    pub fn release(&mut self, id: WorkerId) -> Option<(Claim, Duration)> {
        let busy = self.busy.remove(&id)?;
        self.put_idle(busy.worker);
        Some((busy.claim, busy.since.elapsed()))
    }

    /// Whether a job of this stage runs that is not yet slow.
    pub fn has_recent_job(&self, stage: Stage, now: Instant) -> bool {
        let mut jobs = self.busy.values();
        jobs.any(|busy| busy.claim.lane.stage == stage && now < busy.since + SLOW)
    }

    /// The jobs that have run for at least this long.
    pub fn load(&self, age: Duration) -> Load {
        let old = self
            .busy
            .values()
            .filter(|busy| busy.since.elapsed() >= age);
        Load(old.map(|busy| busy.claim).collect())
    }
}
