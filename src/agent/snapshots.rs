//! The thread that gathers all reports into snapshots. What the series limit sheds is counted once in each
//! `interval`, however many snapshots are asked for.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::{oneshot, watch};

use super::control::ControlStatus;
use super::own_series::{self, PROCESS_USAGE_LINES};
use super::problem_log::ProblemLog;
use super::service::Services;
use super::settings::SettingsWatch;
use super::sources::SourceReader;
use crate::model::{Block, Labels, Nesting, Report, Series, Snapshot, Tier, Totals};

/// How often problems are logged, and the series limit is looked at.
const IDLE_TICK: Duration = Duration::from_secs(5);
/// The same, while lines are shed. A snapshot is let go within this time too.
const TICK: Duration = Duration::from_secs(1);
/// The same, until every source has been tried.
const STARTUP_TICK: Duration = Duration::from_millis(20);
/// Scrapes, pages and the push each ask for one snapshot at a time.
const QUEUE_LENGTH: usize = 8;
/// The line that counts the shed lines.
const SHED_COUNT_LINES: usize = 1;
/// The lines that say which cgroups lie in others may take one part in so many of the series limit.
const PARTS_FOR_NESTING: usize = 8;

#[derive(Clone, Copy)]
pub struct Freshness {
    /// A snapshot that is younger than this is used again.
    max_age: Duration,
    /// How long to wait for new counts, before the last ones are used.
    read_timeout: Duration,
}

impl Freshness {
    pub const RECENT: Self = Self {
        max_age: Duration::from_millis(250),
        read_timeout: Duration::from_secs(1),
    };
    /// The very last counts, for an agent that is about to exit.
    pub const FINAL: Self = Self {
        max_age: Duration::ZERO,
        read_timeout: Duration::from_millis(500),
    };
}

enum Request {
    Snapshot(Freshness, oneshot::Sender<Arc<Snapshot>>),
    LogProblems(oneshot::Sender<()>),
}

/// The thread ends with the last of these.
#[derive(Clone)]
pub struct Snapshots {
    requests: SyncSender<Request>,
}

impl Snapshots {
    pub fn start(
        sources: SourceReader,
        settings: SettingsWatch,
        control: watch::Receiver<ControlStatus>,
        services: Services,
    ) -> io::Result<(Self, JoinHandle<()>)> {
        let (requests, queue) = mpsc::sync_channel(QUEUE_LENGTH);
        let worker = Worker {
            sources,
            settings,
            control,
            services,
            started: SystemTime::now(),
            latest: None,
            shed_total: Totals::default(),
            shed_counted: None,
            problem_log: ProblemLog::default(),
            nesting: Nesting::default(),
        };
        let thread = super::spawn_thread("snapshots", move || worker.run(&queue))?;
        Ok((Self { requests }, thread))
    }

    pub async fn take(&self, freshness: Freshness) -> io::Result<Arc<Snapshot>> {
        self.ask(freshness).await.map_err(no_answer)
    }

    /// For threads outside the Tokio runtime.
    pub fn take_blocking(&self, freshness: Freshness) -> io::Result<Arc<Snapshot>> {
        self.ask(freshness).blocking_recv().map_err(no_answer)
    }

    /// A request that cannot be queued is dropped, which its receiver sees.
    fn ask(&self, freshness: Freshness) -> oneshot::Receiver<Arc<Snapshot>> {
        let (reply, snapshot) = oneshot::channel();
        let _ = self.requests.try_send(Request::Snapshot(freshness, reply));
        snapshot
    }

    /// Logs the problems that have come up since the last tick.
    pub async fn log_problems(&self) {
        let (done, logged) = oneshot::channel();
        let _ = self.requests.try_send(Request::LogProblems(done));
        let _ = logged.await;
    }
}

fn no_answer(_: oneshot::error::RecvError) -> io::Error {
    io::Error::other("the snapshots thread does not answer")
}

struct Latest {
    snapshot: Arc<Snapshot>,
    taken: Instant,
    has_shed: bool,
}

/// All that a snapshot is made of but the process's usage and the count of shed lines, cut to the series limit.
struct Gathered {
    reports: Vec<Report>,
    own_series: Vec<Series>,
    shed_lines: usize,
    /// The lines of all but the sessions' blocks, before any was shed.
    lines_outside_sessions: usize,
}

struct Worker {
    sources: SourceReader,
    settings: SettingsWatch,
    control: watch::Receiver<ControlStatus>,
    services: Services,
    started: SystemTime,
    latest: Option<Latest>,
    shed_total: Totals,
    /// When shed lines were last added to the total.
    shed_counted: Option<Instant>,
    problem_log: ProblemLog,
    nesting: Nesting,
}

impl Worker {
    fn run(mut self, queue: &Receiver<Request>) {
        let mut tick_due = Instant::now();
        loop {
            if Instant::now() >= tick_due {
                tick_due = Instant::now() + self.tick();
            }
            // An old snapshot would keep the profiles of past runs in memory.
            self.latest.take_if(|latest| latest.taken.elapsed() >= TICK);
            let expiry = self.latest.as_ref().map(|latest| latest.taken + TICK);
            let due = expiry.map_or(tick_due, |expiry| expiry.min(tick_due));
            match queue.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Request::Snapshot(freshness, reply)) => {
                    let _ = reply.send(self.snapshot(freshness));
                    if self.latest.as_ref().is_some_and(|latest| latest.has_shed) {
                        tick_due = tick_due.min(Instant::now() + TICK);
                    }
                }
                Ok(Request::LogProblems(done)) => {
                    let gathered = self.gather();
                    self.log_problems(&gathered);
                    let _ = done.send(());
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Returns the time until the next one.
    fn tick(&mut self) -> Duration {
        let is_starting = !self.sources.all_tried();
        let gathered = self.gather();
        self.log_problems(&gathered);
        self.count_shed_lines(gathered.shed_lines);
        if let Some(live) = self.sources.live() {
            live.sessions.reserve_lines(gathered.lines_outside_sessions);
        }
        if is_starting {
            STARTUP_TICK
        } else if gathered.shed_lines > 0 {
            TICK
        } else {
            IDLE_TICK
        }
    }

    fn log_problems(&mut self, gathered: &Gathered) {
        for report in &gathered.reports {
            self.problem_log.log(&report.source);
        }
    }

    /// Counts at most once in each `interval`.
    fn count_shed_lines(&mut self, lines: usize) {
        let interval = self.settings.borrow().config.interval.0;
        let is_due = self
            .shed_counted
            .is_none_or(|counted| counted.elapsed() >= interval);
        if lines > 0 && is_due {
            self.shed_total
                .dropped("[agent]", "series_limit", lines as u64);
            self.shed_counted = Some(Instant::now());
        }
    }

    fn gather(&mut self) -> Gathered {
        let control = self.control.borrow().clone();
        let mut own_series = own_series::status(&self.sources, control, self.started);
        own_series.extend(self.services.series());
        let mut own_lines = own_series.len() + SHED_COUNT_LINES;
        if self.sources.live().is_some() {
            own_lines += PROCESS_USAGE_LINES;
        }

        let mut reports = self.sources.groups().to_vec();
        let group_lines: usize = reports.iter().map(Report::lines).sum();
        reports.extend_from_slice(&self.sources.sessions());
        reports.extend(self.services.reports());
        let settings = self.settings.borrow().clone();
        reports.extend(own_series::cgroups_report(&self.sources, &settings.config));
        // The snapshot adds a line for the state of each source.
        own_lines += reports.len();

        let limit = settings.config.limits.series;
        let nesting = self.nesting.series(&reports, limit / PARTS_FOR_NESTING);
        own_lines += nesting.len();
        own_series.extend_from_slice(nesting);
        let shed_lines = Report::shed(&mut reports, limit.saturating_sub(own_lines));
        Gathered {
            reports,
            own_series,
            shed_lines,
            lines_outside_sessions: group_lines + own_lines,
        }
    }

    fn snapshot(&mut self, freshness: Freshness) -> Arc<Snapshot> {
        if let Some(latest) = &self.latest
            && latest.taken.elapsed() < freshness.max_age
        {
            return latest.snapshot.clone();
        }
        self.latest = None;
        let mut own_series = Vec::new();
        if let Some(live) = self.sources.live() {
            live.counting.refresh(freshness.read_timeout);
            own_series = own_series::process_usage(&live.node.host, self.started);
        }
        let gathered = self.gather();
        // Shedding that began since the last tick shows in the same snapshot that lacks the lines.
        self.count_shed_lines(gathered.shed_lines);
        own_series.extend(gathered.own_series);
        own_series.extend(self.shed_total.series());

        let labels = Labels::new(&[("node", &self.settings.borrow().node.label)]);
        let mut snapshot = Snapshot::new(labels, &gathered.reports);
        let own_block = Block::unowned(Tier::Health, own_series);
        snapshot.blocks.push(Arc::new(own_block));
        let snapshot = Arc::new(snapshot);
        self.latest = Some(Latest {
            snapshot: snapshot.clone(),
            taken: Instant::now(),
            has_shed: gathered.shed_lines > 0,
        });
        snapshot
    }
}
