//! The thread that owns the series of all sessions. It takes in what they report, and publishes immutable reports.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::watch;

use crate::identity::Directory;
use crate::model::{Report, SessionEvent, Text};
use crate::sample::Assignment;
use crate::series::{Now, SessionSeries, report_runtimes};

const QUEUE_LENGTH: usize = 16;
/// Cgroups that have lingered, and gauges that have grown old, go within this time.
const REFRESH_INTERVAL: Duration = Duration::from_secs(1);

pub enum Message {
    /// These are the sessions from now on. The channel gets a message once their reports are published.
    Configure(Vec<Arc<Assignment>>, mpsc::SyncSender<()>),
    Event(Text, Box<SessionEvent>),
}

#[derive(Default)]
pub struct Published {
    pub reports: Arc<Vec<Report>>,
    pub all_tried: bool,
}

/// The ends of the thread's channels. It ends when the last sender of messages is dropped.
pub struct SeriesThread {
    pub messages: mpsc::SyncSender<Message>,
    pub published: watch::Receiver<Published>,
    /// The lines of `limits.series` that are not for sessions.
    pub reserved_lines: Arc<AtomicUsize>,
}

impl SeriesThread {
    pub fn start(directory: Arc<Directory>) -> io::Result<Self> {
        let (messages, queue) = mpsc::sync_channel(QUEUE_LENGTH);
        let (publish, published) = watch::channel(Published::default());
        let reserved_lines = Arc::new(AtomicUsize::new(0));
        let all = AllSeries {
            directory,
            sessions: Vec::new(),
            line_limit: 0,
            reserved_lines: reserved_lines.clone(),
            publish,
        };
        std::thread::Builder::new()
            .name("series".into())
            .spawn(move || all.run(&queue))?;
        Ok(Self {
            messages,
            published,
            reserved_lines,
        })
    }
}

struct AllSeries {
    directory: Arc<Directory>,
    sessions: Vec<SessionSeries>,
    line_limit: usize,
    reserved_lines: Arc<AtomicUsize>,
    publish: watch::Sender<Published>,
}

impl AllSeries {
    fn run(mut self, queue: &mpsc::Receiver<Message>) {
        loop {
            let patience = if self.sessions.is_empty() {
                Duration::MAX
            } else {
                REFRESH_INTERVAL
            };
            let message = match queue.recv_timeout(patience) {
                Ok(message) => Some(message),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            // A bug then costs one run, and the log has the panic.
            let _ = catch_unwind(AssertUnwindSafe(|| self.handle(message)));
        }
    }

    fn handle(&mut self, message: Option<Message>) {
        let now = Now::read();
        let mut has_changed = message.is_some();
        let mut waiting = None;
        match message {
            Some(Message::Configure(assignments, done)) => {
                self.configure(&assignments, now);
                waiting = Some(done);
            }
            Some(Message::Event(name, event)) => self.note(&name, &event, now),
            None => {}
        }
        for series in &mut self.sessions {
            has_changed |= series.refresh(now);
        }
        if has_changed {
            let sessions = self.sessions.iter();
            let mut reports: Vec<_> = sessions.clone().map(SessionSeries::report).collect();
            reports.extend(report_runtimes(
                sessions.flat_map(SessionSeries::runtime_processes),
            ));
            self.publish.send_replace(Published {
                reports: Arc::new(reports),
                all_tried: self.sessions.iter().all(SessionSeries::was_tried),
            });
        }
        if let Some(done) = waiting {
            let _ = done.try_send(());
        }
    }

    /// A session that keeps its name keeps its totals.
    fn configure(&mut self, assignments: &[Arc<Assignment>], now: Now) {
        let mut before = std::mem::take(&mut self.sessions);
        for assignment in assignments {
            let Assignment {
                settings, config, ..
            } = &**assignment;
            let name = settings.name();
            let series = match before.iter().position(|series| series.name() == name) {
                Some(index) => {
                    let mut series = before.swap_remove(index);
                    series.configure(settings, config.clone(), now);
                    series
                }
                None => {
                    SessionSeries::new(name, self.directory.clone(), settings, config.clone(), now)
                }
            };
            self.sessions.push(series);
            self.line_limit = config.limits.series;
        }
    }

    fn note(&mut self, name: &str, event: &SessionEvent, now: Now) {
        let others = self.sessions.iter().filter(|series| series.name() != name);
        let taken = self.reserved_lines.load(Ordering::Relaxed)
            + others.map(SessionSeries::lines).sum::<usize>();
        // A reload may have removed the session while its last run was being named.
        if let Some(series) = self
            .sessions
            .iter_mut()
            .find(|series| series.name() == name)
        {
            series.note(event, self.line_limit.saturating_sub(taken), now);
        }
    }
}
