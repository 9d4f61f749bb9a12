//! The sessions as the agent uses them: one owner that changes them, and readers that never wait for it.

use std::io;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::config::Config;
use crate::kernel::{Bell, Node};
use crate::model::Report;
use crate::sample;

/// Dropping it stops the sessions' threads.
pub struct Sessions {
    running: Arc<RwLock<sample::Sessions>>,
    reader: SessionReader,
}

/// A config that is ready to be committed.
pub struct PreparedSessions {
    config: Config,
    /// Holds a descriptor for each session, so that there is one when it starts.
    descriptors: Vec<Bell>,
}

impl Sessions {
    pub fn start(node: Node, config: &Config) -> io::Result<Self> {
        let running = Arc::new(RwLock::new(sample::Sessions::new(node, config)?));
        let reader = SessionReader {
            running: Arc::downgrade(&running),
            last_reports: Arc::default(),
        };
        Ok(Self { running, reader })
    }

    /// Changes nothing. Dropping the result undoes it.
    pub fn prepare(&self, config: &Config) -> io::Result<PreparedSessions> {
        let descriptors = config.sessions().map(|_| Bell::new());
        Ok(PreparedSessions {
            config: config.clone(),
            descriptors: descriptors.collect::<io::Result<_>>()?,
        })
    }

    /// Waits for the sessions that end to close their events.
    pub fn commit(&mut self, prepared: PreparedSessions) {
        drop(prepared.descriptors);
        if let Err(error) = self.running.write().apply(&prepared.config) {
            tracing::error!("a session could not be started: {error}");
        }
    }

    pub fn pause(&mut self, paused: bool) {
        self.running.write().pause(paused);
    }

    pub fn reader(&self) -> SessionReader {
        self.reader.clone()
    }
}

#[derive(Clone)]
pub struct SessionReader {
    running: Weak<RwLock<sample::Sessions>>,
    last_reports: Arc<Mutex<Arc<Vec<Report>>>>,
}

impl SessionReader {
    /// `None` while the owner is changing the sessions.
    fn read<T>(&self, read: impl FnOnce(&sample::Sessions) -> T) -> Option<T> {
        let running = self.running.upgrade()?;
        let sessions = running.try_read()?;
        Some(read(&sessions))
    }

    pub fn reports(&self) -> Arc<Vec<Report>> {
        let mut last_reports = self.last_reports.lock();
        if let Some(reports) = self.read(|sessions| sessions.reports(true)) {
            *last_reports = Arc::new(reports);
        }
        last_reports.clone()
    }

    pub fn all_tried(&self) -> bool {
        self.read(sample::Sessions::all_tried).unwrap_or(false)
    }

    /// What has stopped making progress.
    pub fn stalled(&self) -> Option<String> {
        match self.read(sample::Sessions::is_healthy) {
            Some(false) => Some("a session's thread has ended".into()),
            Some(true) | None => None,
        }
    }

    pub fn symbol_memory(&self) -> usize {
        self.read(sample::Sessions::symbol_memory).unwrap_or(0)
    }

    /// Takes the lines of `limits.series` that the counting groups and the agent's own series use.
    /// These sessions do not fit themselves to what is left, so the snapshot sheds for them.
    pub fn reserve_lines(&self, _lines: usize) {}
}
