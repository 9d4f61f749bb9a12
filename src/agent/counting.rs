//! The thread that follows cgroups and reads counters. Nothing on the scrape path opens an event.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TryRecvError};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

use crate::config::Config;
use crate::count::Counting;
use crate::host::Watch;
use crate::kernel::{Bell, Node, wait};
use crate::model::Report;

/// How often CPUs, processes and log links are looked at.
const TICK: Duration = Duration::from_secs(1);
/// Changes to cgroups are taken in at most this often, however many there are.
const SETTLE: Duration = Duration::from_millis(100);
/// How often a reader that waits for new counts looks whether a reload has begun.
const RELOAD_CHECK: Duration = Duration::from_millis(10);
const QUEUE_LENGTH: usize = 8;

/// The thread says on a request's channel that it is done.
enum Request {
    Read(SyncSender<()>),
    Apply(Box<Config>, SyncSender<()>),
    Pause(bool),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Activity {
    #[default]
    Counting,
    Reloading,
}

#[derive(Default)]
struct Status {
    /// `None` until every group has been tried.
    reports: Option<Arc<Vec<Report>>>,
    activity: Activity,
    /// Rises with each turn of the thread's loop, so at least once a tick.
    heartbeat: u64,
}

/// The handle of the thread's owner.
pub struct CountingThread {
    reader: CountingReader,
}

impl CountingThread {
    pub fn start(node: Node, cgroups: Watch, config: Config) -> io::Result<Self> {
        let (requests, queue) = mpsc::sync_channel(QUEUE_LENGTH);
        let (status_sender, status) = watch::channel(Status::default());
        let bell = Arc::new(Bell::new()?);
        let reader = CountingReader {
            requests,
            bell: bell.clone(),
            status,
        };
        super::spawn_thread("counting", move || {
            let worker = Worker {
                counting: Counting::new(node.clone(), &config),
                node,
                cgroups,
                config,
                queue,
                bell,
                status: status_sender,
                read_due: Instant::now(),
                waiting_readers: Vec::new(),
                cgroups_settled: Instant::now(),
                links_modified: None,
            };
            worker.run();
        })?;
        Ok(Self { reader })
    }

    pub fn reader(&self) -> CountingReader {
        self.reader.clone()
    }

    /// Returns when the groups have taken on the config.
    pub fn apply(&self, config: &Config) {
        let (done, applied) = mpsc::sync_channel(1);
        self.send(Request::Apply(Box::new(config.clone()), done));
        let _ = applied.recv();
    }

    pub fn pause(&self, paused: bool) {
        self.send(Request::Pause(paused));
    }

    /// If the thread has ended, `/healthz` says so.
    fn send(&self, request: Request) {
        let _ = self.reader.requests.send(request);
        self.reader.bell.ring();
    }
}

/// The thread ends with the last of these.
#[derive(Clone)]
pub struct CountingReader {
    requests: SyncSender<Request>,
    bell: Arc<Bell>,
    status: watch::Receiver<Status>,
}

impl CountingReader {
    /// Has the counters read. Returns when that is done, when the time is up, or as soon as a reload is in the way.
    pub fn refresh(&self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        let (done, read) = mpsc::sync_channel(1);
        if self.requests.try_send(Request::Read(done)).is_err() {
            return;
        }
        self.bell.ring();
        while self.status.borrow().activity == Activity::Counting && Instant::now() < deadline {
            if read.recv_timeout(RELOAD_CHECK) != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    pub fn reports(&self) -> Arc<Vec<Report>> {
        self.status.borrow().reports.clone().unwrap_or_default()
    }

    pub fn all_tried(&self) -> bool {
        self.status.borrow().reports.is_some()
    }

    /// A number that rises while the thread makes progress. `None` if the thread has ended.
    pub fn heartbeat(&self) -> Option<u64> {
        match self.status.has_changed() {
            Ok(_) => Some(self.status.borrow().heartbeat),
            Err(_) => None,
        }
    }
}

struct Worker {
    node: Node,
    cgroups: Watch,
    config: Config,
    counting: Counting,
    queue: Receiver<Request>,
    bell: Arc<Bell>,
    status: watch::Sender<Status>,
    read_due: Instant,
    waiting_readers: Vec<SyncSender<()>>,
    /// Before this time, further changes to cgroups are left to pile up.
    cgroups_settled: Instant,
    /// When the folder of log links had last changed, as of its last reading.
    links_modified: Option<SystemTime>,
}

impl Worker {
    fn run(mut self) {
        loop {
            self.bell.silence();
            self.follow_cgroups();
            if self.take_requests().is_break() {
                return;
            }
            self.counting.reconcile();
            if Instant::now() >= self.read_due {
                self.read();
            }
            self.status.send_modify(|status| status.heartbeat += 1);
            self.sleep();
        }
    }

    fn follow_cgroups(&mut self) {
        let generation = self.node.directory.generation();
        if Instant::now() >= self.cgroups_settled {
            self.cgroups.update();
        }
        self.follow_log_links();
        if self.node.directory.generation() != generation {
            self.cgroups_settled = Instant::now() + SETTLE;
        }
    }

    fn follow_log_links(&mut self) {
        let folder = &self.config.kubernetes.log_links;
        let modified = folder.metadata().and_then(|folder| folder.modified()).ok();
        // File times are coarse, so a second change soon after the first may leave the time as it is.
        let is_recent = modified.is_some_and(|time| time.elapsed().is_ok_and(|age| age < TICK));
        if modified != self.links_modified || is_recent {
            self.node.directory.read_links(folder);
        }
        self.links_modified = modified;
    }

    /// Breaks when no one is left to send a request.
    fn take_requests(&mut self) -> ControlFlow<()> {
        loop {
            match self.queue.try_recv() {
                Ok(Request::Read(done)) => self.waiting_readers.push(done),
                Ok(Request::Apply(config, done)) => {
                    self.apply(*config);
                    let _ = done.send(());
                }
                Ok(Request::Pause(paused)) => self.counting.pause(paused),
                Err(TryRecvError::Empty) => return ControlFlow::Continue(()),
                Err(TryRecvError::Disconnected) => return ControlFlow::Break(()),
            }
            self.read_due = Instant::now();
        }
    }

    fn apply(&mut self, config: Config) {
        self.status
            .send_modify(|status| status.activity = Activity::Reloading);
        self.config = config;
        self.links_modified = None;
        self.counting.apply(&self.config);
        self.status
            .send_modify(|status| status.activity = Activity::Counting);
    }

    fn read(&mut self) {
        let reports = Arc::new(self.counting.read());
        self.status
            .send_modify(|status| status.reports = Some(reports));
        for done in self.waiting_readers.drain(..) {
            let _ = done.send(());
        }
        self.read_due = Instant::now() + self.config.interval.0;
    }

    fn sleep(&self) {
        let now = Instant::now();
        let mut due = self.read_due.min(now + TICK);
        if let Some(counting_due) = self.counting.due() {
            due = due.min(counting_due);
        }
        let mut wakeups: Vec<_> = self.counting.wakeups().collect();
        wakeups.push(self.bell.fd());
        if now < self.cgroups_settled {
            due = due.min(self.cgroups_settled);
        } else {
            due = due.min(self.cgroups.due());
            wakeups.extend(self.cgroups.wakeup());
        }
        wait(wakeups.into_iter(), due.saturating_duration_since(now));
    }
}
