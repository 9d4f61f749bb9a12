//! The sessions as the agent uses them: one owner that changes them, and readers that never wait for it.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::history::HistoryThread;
use super::session_series::{Message, Published, SeriesThread};
use crate::config::Config;
use crate::kernel::Node;
use crate::model::{Map, Report, SessionEvent, Text};
use crate::sample::{Assignment, Heartbeat, SessionThread};
use crate::symbols::{ModuleStore, Settings};

/// How long a reload waits for sessions to close their events. One that is stuck then shows in `/healthz`.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

struct Running {
    thread: SessionThread,
    assignment: Arc<Assignment>,
}

/// Dropping it stops the sessions' threads.
pub struct Sessions {
    node: Node,
    store: ModuleStore,
    series: SeriesThread,
    history: HistoryThread,
    running: Map<Text, Running>,
    heartbeats: watch::Sender<Vec<(Text, Heartbeat)>>,
    paused: bool,
}

/// A config whose new sessions have their threads and descriptors, but do not yet sample.
pub struct PreparedSessions {
    config: Arc<Config>,
    assignments: Vec<Arc<Assignment>>,
    added: Map<Text, Running>,
}

impl Sessions {
    pub fn start(node: Node, config: &Config) -> io::Result<Self> {
        let mut sessions = Self {
            store: ModuleStore::start(node.host.clone(), Settings::live(config))?,
            series: SeriesThread::start(node.directory.clone())?,
            history: HistoryThread::start(node.directory.clone())?,
            node,
            running: Map::default(),
            heartbeats: watch::Sender::default(),
            paused: config.paused,
        };
        let prepared = sessions.prepare(config)?;
        sessions.commit(prepared);
        Ok(sessions)
    }

    fn start_thread(&self, name: &Text) -> io::Result<SessionThread> {
        let messages = self.series.messages.clone();
        let history = self.history.clone();
        let sender = name.clone();
        SessionThread::start(name, self.node.clone(), self.store.clone(), move |event| {
            // A run that `/metrics` has counted is then in the history too.
            if let SessionEvent::Finished(run) = &event {
                history.add(sender.clone(), run.clone());
            }
            // The series thread outlives every sender.
            let _ = messages.send(Message::Event(sender.clone(), Box::new(event)));
        })
    }

    /// Does all that can fail, and changes nothing. Dropping the result undoes it.
    pub fn prepare(&self, config: &Config) -> io::Result<PreparedSessions> {
        let config = Arc::new(config.clone());
        let mut prepared = PreparedSessions {
            config: config.clone(),
            assignments: Vec::new(),
            added: Map::default(),
        };
        for settings in config.sessions() {
            let Some(assignment) = Assignment::new(&self.node.host, &config, settings) else {
                continue;
            };
            let assignment = Arc::new(assignment);
            prepared.assignments.push(assignment.clone());
            if !self.running.contains_key(settings.name()) {
                let name = Text::from(settings.name());
                let thread = self.start_thread(&name)?;
                prepared.added.insert(name, Running { thread, assignment });
            }
        }
        Ok(prepared)
    }

    /// The old events are closed before any new one opens, since SPE allows only one on each CPU.
    fn close_changed(&self, assignments: &[Arc<Assignment>]) {
        let mut closing = Vec::new();
        for running in self.running.values() {
            if !assignments
                .iter()
                .any(|new| new.has_same_events(&running.assignment))
            {
                closing.push(running.thread.close());
            }
        }
        let deadline = Instant::now() + CLOSE_TIMEOUT;
        for closed in closing {
            let _ = closed.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// A session whose events stay the same is not interrupted.
    pub fn commit(&mut self, prepared: PreparedSessions) {
        self.close_changed(&prepared.assignments);
        self.store.configure(Settings::live(&prepared.config));
        let settings = prepared.assignments.iter().map(|one| &one.settings);
        let sessions = settings.map(|one| (one.name().into(), one.clone()));
        self.history.configure(&prepared.config, sessions.collect());
        let mut threads = std::mem::take(&mut self.running);
        threads.extend(prepared.added);
        for assignment in &prepared.assignments {
            if let Some((name, mut running)) = threads.remove_entry(assignment.settings.name()) {
                running.assignment = assignment.clone();
                self.running.insert(name, running);
            }
        }
        let (done, configured) = mpsc::sync_channel(1);
        let _ = self
            .series
            .messages
            .send(Message::Configure(prepared.assignments, done));
        let _ = configured.recv();
        let heartbeat =
            |(name, running): (&Text, &Running)| (name.clone(), running.thread.heartbeat());
        self.heartbeats
            .send_replace(self.running.iter().map(heartbeat).collect());
        self.give_orders();
    }

    fn give_orders(&self) {
        for running in self.running.values() {
            if self.paused {
                running.thread.pause();
            } else {
                running.thread.sample(running.assignment.clone());
            }
        }
    }

    pub fn pause(&mut self, paused: bool) {
        self.paused = paused;
        self.give_orders();
    }

    pub fn reader(&self) -> SessionReader {
        SessionReader {
            published: self.series.published.clone(),
            reserved_lines: self.series.reserved_lines.clone(),
            heartbeats: self.heartbeats.subscribe(),
            store: self.store.clone(),
            history: self.history.clone(),
        }
    }
}

#[derive(Clone)]
pub struct SessionReader {
    published: watch::Receiver<Published>,
    reserved_lines: Arc<AtomicUsize>,
    heartbeats: watch::Receiver<Vec<(Text, Heartbeat)>>,
    store: ModuleStore,
    pub history: HistoryThread,
}

impl SessionReader {
    pub fn reports(&self) -> Arc<Vec<Report>> {
        self.published.borrow().reports.clone()
    }

    pub fn all_tried(&self) -> bool {
        self.published.borrow().all_tried
    }

    /// For each session, a number that grows while its runs are sampled, named and published.
    pub fn heartbeats(&self) -> Vec<(Text, u64)> {
        let heartbeats = self.heartbeats.borrow();
        let count = |(name, heartbeat): &(Text, Heartbeat)| (name.clone(), heartbeat.count());
        heartbeats.iter().map(count).collect()
    }

    pub fn symbol_memory(&self) -> usize {
        self.store.memory()
    }

    /// Notes the lines of `limits.series` that the counting groups and the agent's own series use. From their next
    /// run on, the sessions fit themselves to what is left.
    pub fn reserve_lines(&self, lines: usize) {
        self.reserved_lines.store(lines, Ordering::Relaxed);
    }
}
