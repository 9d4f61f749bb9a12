//! Everything that the agent reads from files and variables, checked as a whole, and the watch on those files.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::guard::Guard;
use super::transport::Transport;
use crate::config::{Config, Otlp};

#[derive(Clone, Debug, Default)]
pub struct Files {
    pub config: Option<PathBuf>,
    pub web_config: Option<PathBuf>,
}

pub struct Settings {
    pub config: Config,
    pub(super) guard: Guard,
    pub(super) push: Option<(Otlp, Transport)>,
    pub(super) stamps: Stamps,
}

impl Files {
    /// Needs a Tokio runtime, but connects to nothing.
    pub fn load(&self) -> Result<Settings> {
        let _ = super::guard::cryptography().install_default();
        let mut stamps = Stamps::of(self.config.iter().cloned());
        let config = Config::load(self.config.as_deref()).map_err(anyhow::Error::msg)?;
        let otlp = config
            .otlp
            .with_environment(&|name| std::env::var(name).ok())
            .map_err(anyhow::Error::msg)?;
        let push = otlp
            .map(|otlp| Transport::new(&otlp).map(|transport| (otlp, transport)))
            .transpose()
            .context("otlp")?;
        let guard = Guard::load(self.web_config.as_deref())?;
        stamps.0.extend(Stamps::of(guard.files.iter().cloned()).0);
        Ok(Settings {
            config,
            guard,
            push,
            stamps,
        })
    }
}

/// A file's inode, its size, and the seconds and nanoseconds of its last change.
type Stamp = (u64, u64, i64, i64);

/// What tells whether files have changed. Links are followed, so a ConfigMap's swap shows.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Stamps(Vec<(PathBuf, Option<Stamp>)>);

impl Stamps {
    fn of(paths: impl Iterator<Item = PathBuf>) -> Self {
        let stamp = |path: &PathBuf| {
            path.metadata()
                .ok()
                .filter(|file| file.is_file())
                .map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
        };
        Self(paths.map(|path| (path.clone(), stamp(&path))).collect())
    }

    pub fn again(&self) -> Self {
        Self::of(self.0.iter().map(|(path, _)| path.clone()))
    }
}
