//! All live sessions of a node.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::namer::Namer;
use super::publish::Publisher;
use super::schedule::{Controls, Schedule, open};
use crate::config::{Config, Session};
use crate::kernel::{Bell, Node};
use crate::model::{Report, Source};
use crate::symbols::Settings;

struct Running {
    settings: Session,
    publisher: Arc<Mutex<Publisher>>,
    controls: Arc<Controls>,
    thread: JoinHandle<()>,
}

impl Running {
    fn stop(&self) {
        self.controls.stop.store(true, Ordering::Relaxed);
        self.controls.bell.ring();
    }
}

pub struct Sessions {
    node: Node,
    config: Config,
    namer: Namer,
    running: Vec<Running>,
    paused: bool,
}

fn applies(node: &Node, settings: &Session) -> bool {
    settings
        .when
        .holds(node.host.machine.arch, &node.host.machine.cpu_model)
}

impl Sessions {
    pub fn new(node: Node, config: &Config) -> io::Result<Self> {
        let namer = Namer::start(node.host.clone(), Settings::live(config))?;
        let mut sessions = Self {
            node,
            config: config.clone(),
            namer,
            running: Vec::new(),
            paused: config.paused,
        };
        sessions.apply(config).map(|()| sessions)
    }

    /// Takes on a config. A session that it leaves as it was goes on, and one that it changes keeps its totals.
    pub fn apply(&mut self, config: &Config) -> io::Result<()> {
        let shared = |config: &Config| {
            (
                config.cgroups.clone(),
                config.symbols,
                config.event_files.clone(),
                config.limits.clone(),
            )
        };
        let same = shared(config) == shared(&std::mem::replace(&mut self.config, config.clone()));
        let settings = Settings::live(config);
        self.namer.store.configure(settings);
        let is_kept = |old: &Running| {
            (same || old.settings.path.is_some())
                && config.sessions().any(|new| *new == old.settings)
        };
        let (mut kept, ended): (Vec<_>, Vec<_>) = self.running.drain(..).partition(is_kept);
        ended.iter().for_each(Running::stop);
        // The old events are closed first, since SPE allows only one on each CPU.
        let ended: Vec<_> = ended
            .into_iter()
            .map(|old| (old.thread.join(), old.settings, old.publisher))
            .collect();
        for settings in config
            .sessions()
            .filter(|settings| applies(&self.node, settings))
        {
            let running = match kept.iter().position(|old| old.settings == *settings) {
                Some(index) => kept.swap_remove(index),
                None => self.start(
                    settings,
                    ended
                        .iter()
                        .find(|old| old.1.name() == settings.name())
                        .map(|old| old.2.clone()),
                )?,
            };
            self.running.push(running);
        }
        Ok(())
    }

    fn start(
        &self,
        settings: &Session,
        publisher: Option<Arc<Mutex<Publisher>>>,
    ) -> io::Result<Running> {
        let publisher =
            publisher.inspect(|publisher| publisher.lock().configure(settings, &self.config));
        let publisher = publisher.unwrap_or_else(|| {
            Arc::new(Mutex::new(Publisher::new(
                settings.name(),
                self.node.directory.clone(),
                settings,
                &self.config,
            )))
        });
        let controls = Arc::new(Controls {
            bell: Bell::new()?,
            stop: AtomicBool::new(false),
            paused: AtomicBool::new(self.paused),
        });
        let schedule = Schedule {
            node: self.node.clone(),
            config: self.config.clone(),
            settings: settings.clone(),
            publisher: publisher.clone(),
            namer: self.namer.clone(),
            controls: controls.clone(),
        };
        let thread = std::thread::Builder::new()
            .name(settings.name().to_owned())
            .spawn(|| schedule.run())?;
        Ok(Running {
            settings: settings.clone(),
            publisher,
            controls,
            thread,
        })
    }

    pub fn pause(&mut self, paused: bool) {
        self.paused = paused;
        for running in &self.running {
            running.controls.paused.store(paused, Ordering::Relaxed);
            running.controls.bell.ring();
        }
    }

    pub fn all_tried(&self) -> bool {
        self.running
            .iter()
            .all(|running| running.publisher.lock().tried)
    }

    pub fn is_healthy(&self) -> bool {
        self.running
            .iter()
            .all(|running| !running.thread.is_finished())
    }

    pub fn symbol_memory(&self) -> usize {
        self.namer.memory()
    }

    pub fn sources(&self) -> Vec<Source> {
        self.running
            .iter()
            .map(|running| running.publisher.lock().source())
            .collect()
    }

    /// `exposed` says that the series go to a store.
    pub fn reports(&self, exposed: bool) -> Vec<Report> {
        self.running
            .iter()
            .map(|running| running.publisher.lock().report(exposed))
            .collect()
    }

    /// Opens a session's events and closes them again. `None` if its `when` does not hold here.
    pub fn try_out(node: &Node, config: &Config, settings: &Session) -> Option<Source> {
        applies(node, settings).then(|| {
            let mut publisher =
                Publisher::new(settings.name(), node.directory.clone(), settings, config);
            match open(node, config, settings) {
                Ok(mut feed) => {
                    feed.poll();
                    publisher.opened(feed.style(), feed.problems());
                }
                Err(refusal) => publisher.idle(None, refusal.problem, false),
            }
            publisher.source()
        })
    }
}

impl Drop for Sessions {
    fn drop(&mut self) {
        self.running.iter().for_each(Running::stop);
    }
}
