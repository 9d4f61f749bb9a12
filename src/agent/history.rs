//! The thread that owns the history. It compresses and merges runs, and lends what it holds to requests.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, SystemTime};

use tokio::sync::{broadcast, watch};

use crate::config::{Config, Session};
use crate::history::{Contents, History, Interval};
use crate::identity::Directory;
use crate::model::{Family, FinishedRun, Labels, Series, Text, Totals};

const QUEUE_LENGTH: usize = 4;
/// The runs that a waiting request may fall behind by.
const UNREAD_RUNS: usize = 64;
/// While no run ends, old ones go within this time.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
/// A request that waits for runs ends early once they take this much.
const MAX_COLLECTED_BYTES: usize = 8 << 20;

enum Message {
    Configure(Arc<Config>, Vec<(Text, Session)>),
    Run(Text, Arc<FinishedRun>),
    Read(mpsc::SyncSender<Contents>),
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
    added: broadcast::Sender<(Text, Arc<Interval>)>,
    usage: watch::Receiver<Usage>,
}

impl HistoryThread {
    pub fn start(directory: Arc<Directory>) -> io::Result<Self> {
        let (messages, queue) = mpsc::sync_channel(QUEUE_LENGTH);
        let added = broadcast::Sender::new(UNREAD_RUNS);
        let (usage_sender, usage) = watch::channel(Usage::default());
        let worker = Worker {
            history: History::new(directory),
            added: added.clone(),
            usage: usage_sender,
        };
        super::spawn_thread("history", move || worker.run(&queue))?;
        Ok(Self {
            messages,
            added,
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

    /// Waits, and returns the runs of a session that end meanwhile.
    pub async fn next_runs(&self, session: &str, time: Duration) -> Vec<Arc<Interval>> {
        let mut added = self.added.subscribe();
        let mut intervals = Vec::new();
        let mut bytes = 0;
        let collect = async {
            while bytes < MAX_COLLECTED_BYTES
                && let Ok((name, interval)) = added.recv().await
            {
                if *name == *session {
                    bytes += interval.bytes();
                    intervals.push(interval);
                }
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
    added: broadcast::Sender<(Text, Arc<Interval>)>,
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

    fn handle(&mut self, message: Option<Message>) {
        let now = SystemTime::now();
        match message {
            Some(Message::Configure(config, sessions)) => {
                self.history.configure(&config, &sessions, now);
            }
            Some(Message::Run(session, run)) => {
                if let Some(interval) = self.history.add(&session, &run, now) {
                    let _ = self.added.send((session, interval));
                }
            }
            Some(Message::Read(reply)) => {
                self.history.fit(now);
                let _ = reply.send(self.history.contents());
            }
            None => self.history.fit(now),
        }
    }
}
