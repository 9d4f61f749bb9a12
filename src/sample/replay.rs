//! Recordings through the live pipeline, to finished runs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::cachelines::CacheLines;
use super::kinds::KINDS;
use super::perf_data::PerfData;
use super::recording::{self, RECORDING_MEMORY, RecordedRun};
use crate::config::{Config, Session, SessionKind, SymbolDepth};
use crate::host::{Host, Tree};
use crate::model::{FinishedRun, Text};
use crate::symbols::{ModuleStore, Settings};

pub struct Replay<'a> {
    pub paths: &'a [PathBuf],
    /// The first session of each kind lends its settings to what a recording holds of that kind.
    pub config: &'a Config,
    pub top: Option<usize>,
    pub symfs: PathBuf,
    pub symbols: Option<SymbolDepth>,
    pub firmware: Option<PathBuf>,
    pub cachelines: bool,
}

/// What all recordings hold of one event.
pub struct ReplayedRun {
    /// The `session` label.
    pub name: String,
    pub settings: Session,
    pub run: FinishedRun,
}

#[derive(Default)]
pub struct Replayed {
    pub runs: Vec<ReplayedRun>,
    /// The name of the machine that made the first recording.
    pub hostname: Option<Text>,
    /// Another machine's paths were trusted on this one.
    pub unverified: bool,
}

/// The runs of one event and kind, from each recording that has it.
struct EventRuns {
    name: String,
    kind: SessionKind,
    first: FinishedRun,
    others: Vec<FinishedRun>,
}

impl Replay<'_> {
    fn settings(&self, kind: SessionKind) -> Session {
        let configured = self.config.sessions().find(|session| session.kind == kind);
        let mut settings = configured.cloned().unwrap_or_else(|| Session::of(kind));
        settings.symbols = self.symbols.or(settings.symbols);
        settings.for_recording(self.top, self.firmware.clone())
    }

    fn read_folder(&self, path: &Path, tree: &Arc<Tree>) -> Result<RecordedRun, String> {
        for kind in KINDS {
            let settings = self.settings(kind.word());
            let mut tasks = recording::new_tasks(tree, &settings);
            if let Some(run) = kind.read_folder(path, &settings, &mut tasks, RECORDING_MEMORY) {
                let mut run = run?;
                run.finished.time.start = SystemTime::now();
                return Ok(RecordedRun {
                    name: kind.word().word().into(),
                    kind: kind.word(),
                    run,
                });
            }
        }
        Err("a folder is not a recording".into())
    }

    fn read_file(
        &self,
        data: &PerfData,
        tree: &Arc<Tree>,
        store: &ModuleStore,
    ) -> Vec<RecordedRun> {
        let pass = |cachelines: Option<&CacheLines>| {
            recording::replay(data, tree, store, &|kind| self.settings(kind), cachelines)
        };
        if !self.cachelines {
            return pass(None);
        }
        let mut first = pass(Some(&CacheLines::first_pass()));
        // The runs that saw accesses say how many lines to follow.
        let tops = first
            .iter()
            .filter(|one| one.run.finished.method.latency.is_some());
        let top = tops
            .map(|one| self.settings(one.kind).top())
            .max()
            .unwrap_or(0);
        let found = first.drain(..).filter_map(|one| one.run.cachelines);
        pass(Some(&CacheLines::second_pass(found, top)))
    }

    fn read(
        &self,
        path: &Path,
        tree: &Arc<Tree>,
        store: &ModuleStore,
        replayed: &mut Replayed,
    ) -> Result<Vec<RecordedRun>, String> {
        if path.is_dir() && !PerfData::is_folder_of_threads(path) {
            return Ok(vec![self.read_folder(path, tree)?]);
        }
        let data = PerfData::open(path)?;
        let metadata = &data.metadata;
        if let Some(hostname) = &metadata.hostname {
            let is_foreign = hostname.as_bytes() != rustix::system::uname().nodename().to_bytes();
            if is_foreign && metadata.build_ids.is_empty() && self.symfs == Path::new("/") {
                replayed.unverified = true;
            }
            replayed.hostname.get_or_insert_with(|| hostname.clone());
        }
        Ok(self.read_file(&data, tree, store))
    }

    fn name_and_group(
        &self,
        recorded: RecordedRun,
        store: &ModuleStore,
        events: &mut Vec<EventRuns>,
    ) {
        let RecordedRun {
            mut name,
            kind,
            run,
        } = recorded;
        let depth = self.settings(kind).symbols.unwrap_or(self.config.symbols);
        let run = run.name(store, depth, None);
        if events
            .iter()
            .any(|event| event.name == name && event.kind != kind)
        {
            name = format!("{name}/{}", kind.word());
        }
        match events.iter_mut().find(|event| event.name == name) {
            Some(event) => event.others.push(run),
            None => events.push(EventRuns {
                name,
                kind,
                first: run,
                others: Vec::new(),
            }),
        }
    }

    pub fn run(&self) -> Result<Replayed, String> {
        let settings = Settings::of_recording(self.config, self.symfs.clone());
        let host = Arc::new(Host::under("/".as_ref()));
        let store = ModuleStore::start(host, settings).map_err(|error| error.to_string())?;
        self.run_with(&store)
    }

    /// Takes its names from a store that is open already.
    pub fn run_with(&self, store: &ModuleStore) -> Result<Replayed, String> {
        let mut replayed = Replayed::default();
        let mut events = Vec::new();
        for path in self.paths {
            let tree = Arc::new(Tree::of_recording());
            let runs = self.read(path, &tree, store, &mut replayed);
            for recorded in runs.map_err(|reason| format!("{}: {reason}", path.display()))? {
                self.name_and_group(recorded, store, &mut events);
            }
        }
        let is_only_event = events.len() == 1;
        for event in events {
            replayed.runs.push(ReplayedRun {
                name: if is_only_event {
                    "replay".into()
                } else {
                    format!("replay/{}", event.name)
                },
                settings: self.settings(event.kind),
                run: if event.others.is_empty() {
                    event.first
                } else {
                    event.first.merged(&event.others)
                },
            });
        }
        Ok(replayed)
    }
}
