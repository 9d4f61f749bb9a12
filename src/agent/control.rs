//! The thread that reloads the config and pauses collection. It may block, since nothing else waits for it.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::guard::{Guard, GuardWatch};
use super::settings::{ActiveSettings, Files, Settings, SettingsWatch, WatchedFiles};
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
enum LastReload {
    Applied,
    /// With the cause.
    Refused(Text),
}

impl LastReload {
    fn logged(file: &str, outcome: Result<()>) -> Self {
        let Err(error) = outcome else {
            tracing::info!("reloaded the {file}");
            return Self::Applied;
        };
        let cause = printable(&format!("{error:#}"));
        tracing::error!("the old {file} goes on, since the new one is refused: {cause}");
        Self::Refused(cause.into())
    }
}

#[derive(Clone)]
pub struct ControlStatus {
    pub collection: Collection,
    last_reload: LastReload,
    last_web_reload: LastReload,
}

impl ControlStatus {
    /// Why the config or the web config was last refused, if an older one still runs.
    pub fn refusal(&self) -> Option<&Text> {
        match (&self.last_reload, &self.last_web_reload) {
            (LastReload::Refused(cause), _) | (_, LastReload::Refused(cause)) => Some(cause),
            (LastReload::Applied, LastReload::Applied) => None,
        }
    }
}

pub struct Control {
    sources: Sources,
    files: Files,
    default_node: String,
    /// The address in the config at the start, which a reload cannot change.
    listen: Listen,
    /// What the last signal asked for. The config may pause collection too.
    signalled: Collection,
    main_files: WatchedFiles,
    web_files: WatchedFiles,
    guard: watch::Sender<Arc<Guard>>,
    settings: watch::Sender<Arc<ActiveSettings>>,
    status: watch::Sender<ControlStatus>,
}

impl Control {
    /// The sources have been started with these settings.
    pub fn new(sources: Sources, files: Files, settings: Settings, default_node: String) -> Self {
        let status = ControlStatus {
            collection: Collection::Running,
            last_reload: LastReload::Applied,
            last_web_reload: LastReload::Applied,
        };
        let Settings { main, web } = settings;
        let mut control = Self {
            sources,
            files,
            listen: main.config.listen.clone(),
            signalled: Collection::Running,
            main_files: WatchedFiles::loaded(&main.versions),
            web_files: WatchedFiles::loaded(&web.versions),
            guard: watch::Sender::new(web.guard),
            settings: watch::Sender::new(main.activate(&default_node)),
            status: watch::Sender::new(status),
            default_node,
        };
        control.update_collection();
        control
    }

    pub fn settings(&self) -> SettingsWatch {
        self.settings.subscribe()
    }

    pub fn guard(&self) -> GuardWatch {
        self.guard.subscribe()
    }

    pub fn status(&self) -> watch::Receiver<ControlStatus> {
        self.status.subscribe()
    }

    pub fn start(self, commands: Receiver<Command>) -> io::Result<JoinHandle<()>> {
        let runtime = tokio::runtime::Handle::current();
        super::spawn_thread("control", move || {
            // Loading tries the pushes' clients, which belong to the runtime.
            let _entered = runtime.enter();
            self.run(&commands);
        })
    }

    fn run(mut self, commands: &Receiver<Command>) {
        loop {
            match commands.recv_timeout(TICK) {
                Ok(Command::Reload) => {
                    self.reload_web();
                    self.reload_main();
                }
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

    fn reload_changed_files(&mut self) {
        if self.web_files.have_changed() {
            self.reload_web();
        }
        if self.main_files.have_changed() {
            self.reload_main();
        }
    }

    fn reload_web(&mut self) {
        if self.files.web_config.is_none() {
            return;
        }
        self.web_files.mark_tried();
        let outcome = self.files.load_web().map(|web| {
            self.web_files = WatchedFiles::loaded(&web.versions);
            self.guard.send_replace(web.guard);
        });
        let outcome = LastReload::logged("web config", outcome);
        self.status
            .send_modify(|status| status.last_web_reload = outcome);
    }

    fn reload_main(&mut self) {
        self.main_files.mark_tried();
        let outcome = LastReload::logged("config", self.try_reload_main());
        self.status
            .send_modify(|status| status.last_reload = outcome);
    }

    /// With an error, nothing has changed.
    fn try_reload_main(&mut self) -> Result<()> {
        let settings = self.files.load_main()?;
        if let Sources::Live(collectors) = &mut self.sources {
            collectors
                .apply(&settings.config)
                .context("cannot start its sessions")?;
        }
        if settings.config.listen != self.listen {
            tracing::warn!("`listen` has changed, which takes a restart");
        }
        self.main_files = WatchedFiles::loaded(&settings.versions);
        self.settings
            .send_replace(settings.activate(&self.default_node));
        self.update_collection();
        Ok(())
    }
}
