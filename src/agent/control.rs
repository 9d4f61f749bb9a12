//! The thread that reloads the config and pauses collection. It may block, since nothing else waits for it.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::settings::{ActiveSettings, FileVersions, Files, Settings, SettingsWatch};
use super::sources::Sources;
use crate::config::Listen;
use crate::model::{Text, printable};

/// How often the files are looked at.
const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub enum Command {
    Reload,
    Pause,
    Resume,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Collection {
    Running,
    Paused,
}

#[derive(Clone, PartialEq)]
pub enum LastReload {
    Applied,
    /// With the cause.
    Refused(Text),
}

#[derive(Clone)]
pub struct ControlStatus {
    pub collection: Collection,
    pub last_reload: LastReload,
}

pub struct Control {
    sources: Sources,
    files: Files,
    default_node: String,
    /// The address in the config at the start, which a reload cannot change.
    listen: Listen,
    /// What the last signal asked for. The config may pause collection too.
    signalled: Collection,
    /// The files when a load was last tried.
    tried_files: FileVersions,
    /// The files a tick ago.
    seen_files: FileVersions,
    settings: watch::Sender<Arc<ActiveSettings>>,
    status: watch::Sender<ControlStatus>,
}

impl Control {
    /// The sources have been started with these settings.
    pub fn new(sources: Sources, files: Files, settings: Settings, default_node: String) -> Self {
        let status = ControlStatus {
            collection: Collection::Running,
            last_reload: LastReload::Applied,
        };
        let mut control = Self {
            sources,
            files,
            listen: settings.config.listen.clone(),
            signalled: Collection::Running,
            tried_files: settings.versions.clone(),
            seen_files: settings.versions.clone(),
            settings: watch::Sender::new(settings.activate(&default_node)),
            status: watch::Sender::new(status),
            default_node,
        };
        control.update_collection();
        control
    }

    pub fn settings(&self) -> SettingsWatch {
        self.settings.subscribe()
    }

    pub fn status(&self) -> watch::Receiver<ControlStatus> {
        self.status.subscribe()
    }

    pub fn start(self, commands: Receiver<Command>) -> io::Result<JoinHandle<()>> {
        let runtime = tokio::runtime::Handle::current();
        super::spawn_thread("control", move || {
            // Loading makes the push's client, which belongs to the runtime.
            let _entered = runtime.enter();
            self.run(&commands);
        })
    }

    fn run(mut self, commands: &Receiver<Command>) {
        loop {
            match commands.recv_timeout(TICK) {
                Ok(Command::Reload) => self.reload(),
                Ok(Command::Pause) => self.signal(Collection::Paused),
                Ok(Command::Resume) => self.signal(Collection::Running),
                Err(RecvTimeoutError::Timeout) => self.reload_changed_files(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn signal(&mut self, wanted: Collection) {
        self.signalled = wanted;
        self.update_collection();
    }

    fn update_collection(&mut self) {
        let Sources::Live(collectors) = &mut self.sources else {
            return;
        };
        let wanted = if self.settings.borrow().config.paused {
            Collection::Paused
        } else {
            self.signalled
        };
        if wanted == self.status.borrow().collection {
            return;
        }
        collectors.pause(wanted == Collection::Paused);
        self.status.send_modify(|status| status.collection = wanted);
        match wanted {
            Collection::Paused => tracing::info!("collection is paused"),
            Collection::Running => tracing::info!("collection is resumed"),
        }
    }

    /// A file that is still being written is left until it has stood still for a tick.
    fn reload_changed_files(&mut self) {
        let current = self.tried_files.read_again();
        let has_stood_still = current == self.seen_files;
        self.seen_files = current;
        if has_stood_still && self.seen_files != self.tried_files {
            self.reload();
        }
    }

    fn reload(&mut self) {
        self.tried_files = self.tried_files.read_again();
        match self.try_reload() {
            Ok(()) => {
                self.set_last_reload(LastReload::Applied);
                tracing::info!("reloaded the config");
            }
            Err(error) => {
                let cause = printable(&format!("{error:#}"));
                self.set_last_reload(LastReload::Refused(cause.as_str().into()));
                tracing::error!("the old config goes on, since the new one is refused: {cause}");
            }
        }
    }

    fn set_last_reload(&self, outcome: LastReload) {
        self.status
            .send_modify(|status| status.last_reload = outcome);
    }

    /// With an error, nothing has changed.
    fn try_reload(&mut self) -> Result<()> {
        let settings = self.files.load()?;
        if let Sources::Live(collectors) = &mut self.sources {
            collectors
                .apply(&settings.config)
                .context("cannot start its sessions")?;
        }
        if settings.config.listen != self.listen {
            tracing::warn!("`listen` has changed, which takes a restart");
        }
        self.tried_files = settings.versions.clone();
        self.seen_files = settings.versions.clone();
        self.settings
            .send_replace(settings.activate(&self.default_node));
        self.update_collection();
        Ok(())
    }
}
