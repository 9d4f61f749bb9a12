//! Recordings through the live pipeline.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::cachelines::CacheLines;
use super::kinds::tscpu::Folder;
use super::naming::Named;
use super::publish::{Clocks, Publisher};
use super::recording::Recording;
use super::run::Run;
use crate::config::{Config, OneOrMany, Session, SessionKind, SymbolDepth};
use crate::host::{Host, Tree};
use crate::identity::Directory;
use crate::model::{ContendedLine, LineUse, Map, Problem, Report, Text};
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

#[derive(Default)]
pub struct Replayed {
    pub reports: Vec<Report>,
    pub lines: Vec<ContendedLine>,
    /// The name of the machine that made the first recording.
    pub hostname: Option<Text>,
    /// Another machine's paths were trusted on this one.
    pub unverified: bool,
}

fn contended_lines(run: &Run, named: &Named) -> Vec<ContendedLine> {
    let mut lines = Map::<_, Vec<LineUse>>::default();
    for (touch, (samples, contended)) in run
        .tally
        .cachelines
        .iter()
        .flat_map(|lines| lines.touches.iter().flatten())
    {
        let Some(frame) = named
            .frame_of
            .get(&touch.spot)
            .map(|frame| &named.frames[*frame as usize])
        else {
            continue;
        };
        let (function, code) = (
            named.functions[frame.function as usize].clone(),
            frame.offset.unwrap_or(frame.address),
        );
        let uses = lines.entry(touch.line).or_default();
        uses.push(LineUse {
            offset: touch.offset,
            function,
            code,
            store: touch.store,
            samples: *samples,
            contended: *contended,
        });
    }
    let line = |(line, mut uses): (super::cachelines::CacheLine, Vec<LineUse>)| {
        uses.sort();
        ContendedLine {
            pid: line.pid,
            address: line.address,
            contended: uses.iter().map(|used| used.contended).sum(),
            uses,
        }
    };
    lines.into_iter().map(line).collect()
}

impl Replay<'_> {
    fn settings(&self, kind: SessionKind) -> Session {
        let mut settings = self
            .config
            .sessions()
            .find(|session| session.kind == kind)
            .cloned()
            .unwrap_or_else(|| Session::of(kind));
        settings.symbols = self.symbols.or(settings.symbols);
        settings.for_recording(self.top, self.firmware.clone())
    }

    fn runs(
        &self,
        path: &Path,
        tree: &Arc<Tree>,
        replayed: &mut Replayed,
    ) -> Result<Vec<(String, Run)>, String> {
        if path.is_dir() {
            return Ok(vec![(
                "tscpu".into(),
                Folder::new(path, &self.settings(SessionKind::Tscpu)).read_all()?,
            )]);
        }
        let recording = Recording::open(path)?;
        let (metadata, here) = (&recording.metadata, rustix::system::uname());
        let foreign = metadata
            .hostname
            .as_ref()
            .is_some_and(|name| name.as_bytes() != here.nodename().to_bytes());
        replayed.unverified |=
            foreign && metadata.build_ids.is_empty() && self.symfs == Path::new("/");
        replayed.hostname = replayed.hostname.take().or(metadata.hostname.clone());
        let pass = |lines: Option<&CacheLines>| {
            recording.replay(tree.clone(), &|kind| self.settings(kind), lines)
        };
        let runs = pass(self.cachelines.then(CacheLines::default).as_ref());
        if !self.cachelines {
            return Ok(runs);
        }
        let mut lines = CacheLines::default();
        for (line, hits) in runs
            .into_iter()
            .filter_map(|(_, run)| run.tally.cachelines)
            .flat_map(|lines| lines.contended)
        {
            *lines.contended.entry(line).or_default() += hits;
        }
        Ok(pass(Some(
            &lines.narrowed(self.settings(SessionKind::Memory).top()),
        )))
    }

    pub fn run(&self) -> Result<Replayed, String> {
        let directory = Arc::new(Directory::new(Arc::new(Tree::new(Err(
            Problem::unsupported("this is a recording", "run the agent"),
        )))));
        let mut config = self.config.clone();
        config
            .cgroups
            .include
            .get_or_insert_with(|| OneOrMany("/**".parse().into_iter().collect()));
        config.limits.new_series_per_hour = usize::MAX;
        let (mut replayed, mut runs) = (Replayed::default(), Vec::new());
        for path in self.paths {
            runs.extend(
                self.runs(path, &directory.tree, &mut replayed)
                    .map_err(|reason| format!("{}: {reason}", path.display()))?,
            );
        }
        let runs = Run::merge(runs);
        let settings = Settings {
            symfs: Some(self.symfs.clone()),
            ..Settings::live(&config)
        };
        let (store, alone) = (
            ModuleStore::start(Arc::new(Host::under("/".as_ref())), settings)
                .map_err(|error| error.to_string())?,
            runs.len() == 1,
        );
        for (event, mut run) in runs {
            let (name, settings) = (
                if alone {
                    "replay".into()
                } else {
                    format!("replay/{event}")
                },
                self.settings(run.style.kind),
            );
            let named = Named::of(
                &mut run,
                Map::default(),
                settings.symbols.unwrap_or(config.symbols),
                &store,
                None,
            );
            for line in contended_lines(&run, &named) {
                line.join(&mut replayed.lines);
            }
            let mut publisher = Publisher::new(&name, directory.clone(), &settings, &config);
            publisher.lasting = true;
            publisher.add(&run, named, &Clocks::default());
            replayed.reports.push(publisher.report(false));
        }
        replayed
            .lines
            .sort_by_key(|line| (std::cmp::Reverse(line.contended), line.address));
        Ok(replayed)
    }
}
