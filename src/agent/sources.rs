//! Where the agent's reports come from: this node's groups and sessions, or a recording.

use std::io;
use std::sync::Arc;

use super::counting::{CountingReader, CountingThread};
use super::sessions::{SessionReader, Sessions};
use crate::config::Config;
use crate::history::Contents;
use crate::host::Watch;
use crate::kernel::Node;
use crate::model::Report;

pub enum Sources {
    Live(Box<Collectors>),
    Recorded(Recording),
}

#[derive(Clone)]
pub struct Recording {
    pub reports: Arc<Vec<Report>>,
    pub history: Arc<Contents>,
}

impl Sources {
    pub(super) fn reader(&self) -> SourceReader {
        match self {
            Self::Live(collectors) => SourceReader::Live(LiveReader {
                node: collectors.node.clone(),
                counting: collectors.counting.reader(),
                sessions: collectors.sessions.reader(),
            }),
            Self::Recorded(recording) => SourceReader::Recorded(recording.clone()),
        }
    }
}

/// The counting groups and the sessions of a node. Dropping it stops them.
pub struct Collectors {
    node: Node,
    counting: CountingThread,
    sessions: Sessions,
}

impl Collectors {
    pub fn start(node: Node, cgroups: Watch, config: &Config) -> io::Result<Self> {
        node.overhead.set_budget(config.limits.overhead.0);
        node.directory.read_links(&config.kubernetes.log_links);
        Ok(Self {
            counting: CountingThread::start(node.clone(), cgroups, config.clone())?,
            sessions: Sessions::start(node.clone(), config)?,
            node,
        })
    }

    /// Takes on all of a config, or with an error none of it.
    pub(super) fn apply(&mut self, config: &Config) -> io::Result<()> {
        let prepared = self.sessions.prepare(config)?;
        self.node.overhead.set_budget(config.limits.overhead.0);
        self.sessions.commit(prepared);
        self.counting.apply(config);
        Ok(())
    }

    pub(super) fn pause(&mut self, paused: bool) {
        self.counting.pause(paused);
        self.sessions.pause(paused);
    }
}

/// Reads the sources from any thread, without waiting for a reload.
#[derive(Clone)]
pub enum SourceReader {
    Live(LiveReader),
    Recorded(Recording),
}

#[derive(Clone)]
pub struct LiveReader {
    pub node: Node,
    pub counting: CountingReader,
    pub sessions: SessionReader,
}

impl SourceReader {
    pub fn live(&self) -> Option<&LiveReader> {
        match self {
            Self::Live(live) => Some(live),
            Self::Recorded(_) => None,
        }
    }

    /// The reports of the groups, as they were last read.
    pub fn groups(&self) -> Arc<Vec<Report>> {
        match self {
            Self::Live(live) => live.counting.reports(),
            Self::Recorded(_) => Arc::default(),
        }
    }

    pub fn sessions(&self) -> Arc<Vec<Report>> {
        match self {
            Self::Live(live) => live.sessions.reports(),
            Self::Recorded(recording) => recording.reports.clone(),
        }
    }

    /// It may wait for the history's thread, so it is not for Tokio's.
    pub fn history(&self) -> Contents {
        match self {
            Self::Live(live) => live.sessions.history.contents(),
            Self::Recorded(recording) => Contents::clone(&recording.history),
        }
    }

    pub fn all_tried(&self) -> bool {
        match self {
            Self::Live(live) => live.counting.all_tried() && live.sessions.all_tried(),
            Self::Recorded(_) => true,
        }
    }
}
