//! The store's settings, and the budgets that follow from them.

use std::path::PathBuf;
use std::sync::Arc;

use super::budget::Pool;
use super::debuginfod::{Debuginfod, DebuginfodSettings};
use crate::config::{self, Config};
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
    /// For a recording, the folders in which perf may have kept copies of its files.
    pub build_id_caches: Vec<PathBuf>,
    pub debuginfod: Option<DebuginfodSettings>,
}

fn debuginfod(config: &config::Debuginfod, waits: bool) -> Option<DebuginfodSettings> {
    (!config.urls.is_empty()).then(|| DebuginfodSettings {
        urls: config.urls.iter().map(|url| url.0.clone()).collect(),
        cache: config.cache(),
        max_file_size: config.max_file_size.0,
        max_cache_size: config.max_cache_size.0,
        waits,
    })
}

impl Settings {
    pub fn live(config: &Config) -> Self {
        Self {
            memory: config.limits.symbol_memory.0 as usize,
            debug_dirs: config.debug_dirs.clone(),
            symfs: None,
            build_id_caches: Vec::new(),
            debuginfod: debuginfod(&config.debuginfod, false),
        }
    }

    /// A command obeys `DEBUGINFOD_URLS` too, and waits for what it fetches.
    pub fn of_command(config: &Config) -> Self {
        Self {
            debuginfod: debuginfod(&config.debuginfod.for_command(), true),
            ..Self::live(config)
        }
    }

    pub fn of_recording(config: &Config, symfs: PathBuf) -> Self {
        let of_user = std::env::var_os("PERF_BUILDID_DIR")
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".debug")));
        Self {
            build_id_caches: [symfs.join(".debug")].into_iter().chain(of_user).collect(),
            symfs: Some(symfs),
            ..Self::of_command(config)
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
    pub debuginfod: Option<Debuginfod>,
}

impl Context {
    pub fn new(host: Arc<Host>, settings: Settings) -> Arc<Self> {
        let debuginfod = match settings.debuginfod.as_ref().map(Debuginfod::start) {
            Some(Ok(debuginfod)) => Some(debuginfod),
            Some(Err(error)) => {
                tracing::warn!("debuginfod is off: {error:#}");
                None
            }
            None => None,
        };
        Arc::new(Self {
            host,
            debuginfod,
            working_memory: Pool::for_work(settings.working_memory()),
            settings,
        })
    }
}
