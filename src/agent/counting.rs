//! The thread that follows cgroups and reads counters. Nothing on the scrape path opens an event.

use std::io;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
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

pub enum Order {
    Read,
    Apply(Box<Config>),
    Pause(bool),
}

pub struct CountingThread {
    orders: mpsc::Sender<Order>,
    bell: Arc<Bell>,
    /// `None` until every group has been tried.
    pub reports: watch::Receiver<Option<Arc<Vec<Report>>>>,
    thread: JoinHandle<()>,
}

fn modified(folder: &Path) -> Option<SystemTime> {
    folder.metadata().ok()?.modified().ok()
}

fn run(
    node: &Node,
    mut cgroups: Watch,
    mut config: Config,
    orders: &mpsc::Receiver<Order>,
    bell: &Bell,
    reports: &watch::Sender<Option<Arc<Vec<Report>>>>,
) {
    let mut counting = Counting::new(node.clone(), &config);
    let (mut read_due, mut settled, mut links) = (Instant::now(), Instant::now(), None);
    loop {
        bell.silence();
        let generation = node.directory.generation();
        if Instant::now() >= settled {
            cgroups.update();
        }
        // A change within the folder's last tick of time may have come after it was read.
        let stamp = modified(&config.kubernetes.log_links);
        if std::mem::replace(&mut links, stamp) != stamp
            || stamp.is_some_and(|stamp| stamp.elapsed().is_ok_and(|age| age < TICK))
        {
            node.directory.read_links(&config.kubernetes.log_links);
        }
        if node.directory.generation() != generation {
            settled = Instant::now() + SETTLE;
        }
        loop {
            match orders.try_recv() {
                Ok(Order::Read) => {}
                Ok(Order::Apply(new)) => {
                    (config, links) = (*new, None);
                    counting.apply(&config);
                }
                Ok(Order::Pause(paused)) => counting.pause(paused),
                Err(mpsc::TryRecvError::Empty) => break,
                Err(mpsc::TryRecvError::Disconnected) => return,
            }
            read_due = Instant::now();
        }
        counting.reconcile();
        if Instant::now() >= read_due {
            reports.send_replace(Some(Arc::new(counting.read())));
            read_due = Instant::now() + config.interval.0;
        }
        let now = Instant::now();
        let (news, rescan) = if now < settled {
            (None, settled)
        } else {
            (cgroups.wakeup(), cgroups.due())
        };
        let due = [read_due, rescan, now + TICK]
            .into_iter()
            .chain(counting.due())
            .min()
            .unwrap_or(now);
        wait(
            counting.wakeups().chain(news).chain([bell.fd()]),
            due.saturating_duration_since(now),
        );
    }
}

impl CountingThread {
    pub fn start(node: Node, cgroups: Watch, config: Config) -> io::Result<Self> {
        let ((orders, queue), (sender, reports), bell) = (
            mpsc::channel(),
            watch::channel(None),
            Arc::new(Bell::new()?),
        );
        let own = bell.clone();
        let thread = std::thread::Builder::new()
            .name("counting".into())
            .spawn(move || run(&node, cgroups, config, &queue, &own, &sender))?;
        Ok(Self {
            orders,
            bell,
            reports,
            thread,
        })
    }

    pub fn order(&self, order: Order) {
        let _ = self.orders.send(order);
        self.bell.ring();
    }

    pub fn is_alive(&self) -> bool {
        !self.thread.is_finished()
    }

    /// A new reading if it comes in time, and else the last one.
    pub async fn read(&self, patience: Duration) -> Arc<Vec<Report>> {
        let mut reports = self.reports.clone();
        reports.mark_unchanged();
        self.order(Order::Read);
        let _ = tokio::time::timeout(patience, reports.changed()).await;
        reports.borrow().clone().unwrap_or_default()
    }
}
