//! The thread that owns the history. It compresses and merges runs, and lends what it holds to requests.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak, mpsc};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::run_queue::{EndedRun, Interest, RunQueue};
use crate::config::{Config, Session};
use crate::history::{Contents, History, Interval};
use crate::identity::Directory;
use crate::model::{Counts, Family, FinishedRun, Labels, Series, Text, Totals};

const QUEUE_LENGTH: usize = 4;
/// While no run ends, old ones go within this time.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
/// A request that waits for runs ends early once they take this much.
const MAX_COLLECTED_BYTES: usize = 8 << 20;

enum Message {
    Configure(Arc<Config>, Vec<(Text, Session)>),
    Run(Text, Arc<FinishedRun>),
    Read(mpsc::SyncSender<Contents>),
}

/// The queues that get each run as it ends, for as long as their readers keep them.
#[derive(Default)]
struct Subscribers(Mutex<Vec<Weak<RunQueue>>>);

impl Subscribers {
    fn add(&self, queue: &Arc<RunQueue>) {
        let mut queues = self.0.lock();
        queues.retain(|queue| queue.strong_count() > 0);
        queues.push(Arc::downgrade(queue));
    }

    fn of_run(&self, session: &Text, run: &FinishedRun) -> Vec<Arc<RunQueue>> {
        let is_wanted = |queue: &Arc<RunQueue>| match &queue.interest {
            Interest::Session(name) => name == session,
            Interest::Profiles => !run.stacks.is_empty() && run.counts == Counts::Additional,
        };
        let queues = self.0.lock();
        queues
            .iter()
            .filter_map(Weak::upgrade)
            .filter(is_wanted)
            .collect()
    }
}

#[derive(Default)]
struct Usage {
    bytes: usize,
    dropped: Totals,
}

/// The thread ends with the last of these. It waits for nothing but messages, so no sender waits long.
#[derive(Clone)]
pub struct HistoryThread {
    messages: mpsc::SyncSender<Message>,
    subscribers: Arc<Subscribers>,
    usage: watch::Receiver<Usage>,
}

impl HistoryThread {
    pub fn start(directory: Arc<Directory>) -> io::Result<Self> {
        let (messages, queue) = mpsc::sync_channel(QUEUE_LENGTH);
        let subscribers = Arc::<Subscribers>::default();
        let (usage_sender, usage) = watch::channel(Usage::default());
        let worker = Worker {
            history: History::new(directory),
            subscribers: subscribers.clone(),
            usage: usage_sender,
        };
        super::spawn_thread("history", move || worker.run(&queue))?;
        Ok(Self {
            messages,
            subscribers,
            usage,
        })
    }

    pub fn configure(&self, config: &Config, sessions: Vec<(Text, Session)>) {
        let config = Arc::new(config.clone());
        let _ = self.messages.send(Message::Configure(config, sessions));
    }

    pub fn add(&self, session: Text, run: Arc<FinishedRun>) {
        let _ = self.messages.send(Message::Run(session, run));
    }

    /// It has every run that was added before.
    pub fn contents(&self) -> Contents {
        let (reply, contents) = mpsc::sync_channel(1);
        let _ = self.messages.send(Message::Read(reply));
        contents.recv().unwrap_or_default()
    }

    /// A queue of the runs that end from now on.
    pub fn subscribe(&self, interest: Interest) -> Arc<RunQueue> {
        let queue = Arc::new(RunQueue::new(interest));
        self.subscribers.add(&queue);
        queue
    }

    /// Waits, and returns the runs of a session that end meanwhile.
    pub async fn next_runs(&self, session: &str, time: Duration) -> Vec<Arc<Interval>> {
        let queue = self.subscribe(Interest::Session(session.into()));
        let mut intervals = Vec::new();
        let mut bytes = 0;
        let collect = async {
            while bytes < MAX_COLLECTED_BYTES {
                let run = queue.next().await;
                bytes += run.interval.bytes();
                intervals.push(run.interval.clone());
            }
        };
        let _ = tokio::time::timeout(time, collect).await;
        intervals
    }

    pub fn series(&self) -> Vec<Series> {
        let usage = self.usage.borrow();
        let memory = Series::gauge(Family::HistoryMemory, Labels::default(), usage.bytes as f64);
        usage.dropped.series().chain([memory]).collect()
    }
}

struct Worker {
    history: History,
    subscribers: Arc<Subscribers>,
    usage: watch::Sender<Usage>,
}

impl Worker {
    fn run(mut self, queue: &mpsc::Receiver<Message>) {
        loop {
            let message = match queue.recv_timeout(EXPIRY_INTERVAL) {
                Ok(message) => Some(message),
                Err(mpsc::RecvTimeoutError::Timeout) => None,
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            };
            // A bug then costs one run, and the log has the panic.
            let _ = catch_unwind(AssertUnwindSafe(|| self.handle(message)));
            let lost = std::mem::take(&mut self.history.lost);
            self.usage.send_modify(|usage| {
                usage.bytes = self.history.bytes();
                usage.dropped.dropped("[history]", "history_limit", lost);
            });
        }
    }

    fn add(&mut self, session: Text, run: &FinishedRun, now: SystemTime) {
        let queues = self.subscribers.of_run(&session, run);
        if let Some(interval) = self.history.add(&session, run, now)
            && !queues.is_empty()
        {
            let ended = Arc::new(EndedRun {
                workloads: self.history.workloads(&session, run),
                session,
                interval,
            });
            for queue in queues {
                queue.push(ended.clone());
            }
        }
    }

    fn handle(&mut self, message: Option<Message>) {
        let now = SystemTime::now();
        match message {
            Some(Message::Configure(config, sessions)) => {
                self.history.configure(&config, &sessions, now);
            }
            Some(Message::Run(session, run)) => self.add(session, &run, now),
            Some(Message::Read(reply)) => {
                self.history.fit(now);
                let _ = reply.send(self.history.contents());
            }
            None => self.history.fit(now),
        }
    }
}
