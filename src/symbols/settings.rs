//! The store's settings, and the budgets that follow from them.

use std::path::PathBuf;
use std::sync::Arc;

use super::budget::Pool;
use crate::config::Config;
use crate::host::Host;

/// A smaller `limits.symbol_memory` keeps fewer tables, but does not stop files from being read.
const LEAST_WORKING_MEMORY: usize = 24 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The bytes of tables that are kept between requests.
    pub memory: usize,
    pub debug_dirs: Vec<PathBuf>,
    /// For a recording, the folder that its paths start from.
    pub symfs: Option<PathBuf>,
}

impl Settings {
    pub fn live(config: &Config) -> Self {
        Self {
            memory: config.limits.symbol_memory.0 as usize,
            debug_dirs: config.debug_dirs.clone(),
            symfs: None,
        }
    }

    /// For all the files that are being read at one time.
    pub(super) fn working_memory(&self) -> usize {
        self.memory.max(LEAST_WORKING_MEMORY)
    }

    /// For the function names in one answer.
    pub(super) fn name_memory(&self) -> usize {
        self.working_memory() / 4
    }

    /// For the source lines in one answer.
    pub(super) fn line_memory(&self) -> usize {
        self.working_memory() / 6
    }
}

/// What every job is given. New settings make a new one.
pub struct Context {
    pub host: Arc<Host>,
    pub settings: Settings,
    pub working_memory: Arc<Pool>,
}

impl Context {
    pub fn new(host: Arc<Host>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            host,
            working_memory: Pool::for_work(settings.working_memory()),
            settings,
        })
    }
}
