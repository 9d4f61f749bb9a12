//! Everything that the agent reads from files and variables, checked as a whole, and the watch on those files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::guard::Guard;
use super::transport::Transport;
use crate::config::Config;

#[derive(Clone, Debug, Default)]
pub struct Files {
    pub config: Option<PathBuf>,
    pub web_config: Option<PathBuf>,
}

/// Settings that have been loaded and checked, but are not in force yet.
pub struct Settings {
    pub config: Config,
    guard: Guard,
    push: Option<Transport>,
    pub(super) versions: FileVersions,
}

/// The settings in force. A reload replaces them all at once.
pub struct ActiveSettings {
    pub config: Config,
    pub node: String,
    pub guard: Guard,
    /// `None` if push is off.
    pub push: Option<Transport>,
}

pub type SettingsWatch = watch::Receiver<Arc<ActiveSettings>>;

impl Files {
    /// Needs a Tokio runtime, but connects to nothing.
    pub fn load(&self) -> Result<Settings> {
        let _ = super::guard::cryptography().install_default();
        let mut versions = FileVersions::default();
        if let Some(path) = &self.config {
            versions.add(path);
        }
        let config = Config::load(self.config.as_deref()).map_err(anyhow::Error::msg)?;
        let otlp = config
            .otlp
            .with_environment(&|name| std::env::var(name).ok())
            .map_err(anyhow::Error::msg)?;
        let push = match otlp {
            Some(otlp) => Some(Transport::new(&otlp).context("otlp")?),
            None => None,
        };
        let guard = Guard::load(self.web_config.as_deref())?;
        for path in &guard.files {
            versions.add(path);
        }
        Ok(Settings {
            config,
            guard,
            push,
            versions,
        })
    }
}

impl Settings {
    pub(super) fn activate(self, default_node: &str) -> Arc<ActiveSettings> {
        let node = self.config.node.as_deref().unwrap_or(default_node);
        Arc::new(ActiveSettings {
            node: node.to_owned(),
            config: self.config,
            guard: self.guard,
            push: self.push,
        })
    }
}

#[derive(Clone, PartialEq)]
struct FileVersion {
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanoseconds: i64,
}

impl FileVersion {
    /// Links are followed, so a ConfigMap's swap shows. `None` if there is no regular file.
    fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok().filter(|file| file.is_file())?;
        Some(Self {
            inode: file.ino(),
            size: file.len(),
            changed_seconds: file.ctime(),
            changed_nanoseconds: file.ctime_nsec(),
        })
    }
}

/// Two of these differ if a file has changed between them.
#[derive(Clone, Default, PartialEq)]
pub(super) struct FileVersions(Vec<(PathBuf, Option<FileVersion>)>);

impl FileVersions {
    fn add(&mut self, path: &Path) {
        self.0.push((path.to_owned(), FileVersion::of(path)));
    }

    pub fn read_again(&self) -> Self {
        let mut current = Self::default();
        for (path, _) in &self.0 {
            current.add(path);
        }
        current
    }
}
