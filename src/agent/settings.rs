//! Everything that the agent reads from files and variables, and the watch on those files.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use tokio::sync::watch;

use super::guard::Guard;
use super::push::Pushes;
use crate::config::Config;
use crate::model::NodeNames;

#[derive(Clone, Debug, Default)]
pub struct Files {
    pub config: Option<PathBuf>,
    pub web_config: Option<PathBuf>,
}

/// Settings that have been loaded and checked, but are not in force yet.
pub struct Settings {
    pub main: MainSettings,
    pub(super) web: WebSettings,
}

/// Those of the config file and the variables.
pub struct MainSettings {
    pub config: Config,
    pushes: Pushes,
    pub(super) versions: FileVersions,
}

/// Those of the web config file. They are reloaded by themselves, so that a bad config cannot keep an old password alive.
pub(super) struct WebSettings {
    pub guard: Arc<Guard>,
    pub versions: FileVersions,
}

/// The main settings in force. A reload replaces them all at once.
pub struct ActiveSettings {
    pub config: Config,
    pub node: NodeNames,
    pub pushes: Pushes,
}

pub type SettingsWatch = watch::Receiver<Arc<ActiveSettings>>;

impl Files {
    /// Needs a Tokio runtime, but connects to nothing.
    pub fn load(&self) -> Result<Settings> {
        let _ = super::cryptography().install_default();
        Ok(Settings {
            main: self.load_main()?,
            web: self.load_web()?,
        })
    }

    pub(super) fn load_main(&self) -> Result<MainSettings> {
        let versions = FileVersions::of(self.config.as_slice());
        let config = Config::load(self.config.as_deref()).map_err(anyhow::Error::msg)?;
        Ok(MainSettings {
            pushes: Pushes::of(&config)?,
            config,
            versions,
        })
    }

    pub(super) fn load_web(&self) -> Result<WebSettings> {
        let guard = Guard::load(self.web_config.as_deref())?;
        Ok(WebSettings {
            versions: FileVersions::of(&guard.files),
            guard: Arc::new(guard),
        })
    }
}

impl MainSettings {
    pub(super) fn activate(self, default_node: &str) -> Arc<ActiveSettings> {
        let label = self.config.node.as_deref().unwrap_or(default_node);
        let kubernetes = &self.config.kubernetes;
        let from_variable = || {
            std::env::var("NODE_NAME")
                .ok()
                .filter(|name| !name.is_empty())
        };
        let from_label = || kubernetes.api.then(|| label.to_owned());
        let kubernetes = kubernetes
            .node
            .clone()
            .or_else(from_variable)
            .or_else(from_label);
        let node = NodeNames {
            label: label.to_owned(),
            host: default_node.to_owned(),
            kubernetes,
        };
        Arc::new(ActiveSettings {
            node,
            config: self.config,
            pushes: self.pushes,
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
    fn of<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let with_version = |path: &PathBuf| (path.clone(), FileVersion::of(path));
        Self(paths.into_iter().map(with_version).collect())
    }

    fn read_again(&self) -> Self {
        Self::of(self.0.iter().map(|(path, _)| path))
    }
}

/// The files that one part of the settings is loaded from.
pub(super) struct WatchedFiles {
    /// When a load was last tried.
    tried: FileVersions,
    /// When they were last looked at.
    seen: FileVersions,
}

impl WatchedFiles {
    pub fn loaded(versions: &FileVersions) -> Self {
        Self {
            tried: versions.clone(),
            seen: versions.clone(),
        }
    }

    /// A file that is still being written is left until it has stood still between two calls.
    pub fn have_changed(&mut self) -> bool {
        let current = self.tried.read_again();
        let has_stood_still = current == self.seen;
        self.seen = current;
        has_stood_still && self.seen != self.tried
    }

    pub fn mark_tried(&mut self) {
        self.tried = self.tried.read_again();
    }
}
