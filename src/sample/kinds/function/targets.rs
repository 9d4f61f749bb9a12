//! The processes that a session has chosen, and the matching functions in the files that they map.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use crate::config::{self, Cgroups};
use crate::host::ProcessInfo;
use crate::identity::Selection;
use crate::kernel::Node;
use crate::model::{FileId, Map, Mapping, Pid, Problem, State};
use crate::sample::plan::Setup;
use crate::symbols::{MAX_PROBED_FUNCTIONS, ModuleKey, ModuleStore, ProbeAnswer, ProbeFile};
use crate::syntax::NameGlob;

const SCAN_INTERVAL: Duration = Duration::from_secs(1);
const MAX_PROCESSES: usize = 256;
const MAX_FILES: usize = 1024;
const MAX_ANCESTORS: usize = 32;
/// A file that has not answered in this time is no longer waited for, though its answer is still taken.
const PATIENCE: Duration = Duration::from_secs(5);
/// How many of the functions that cannot be timed, and of the patterns that match none, are named among the problems.
const MAX_NAMED_REFUSALS: usize = 4;
const NO_MATCH_REMEDY: &str =
    "write it as `pmuscope profile` names it; one that is stripped or always inlined has no symbol";

#[derive(Clone, PartialEq, Eq, Hash)]
struct FileName(FileId, PathBuf);

enum Search {
    Asked(Receiver<ProbeAnswer>, Instant),
    Found(Arc<ProbeFile>),
    Nothing,
    Failed(Problem),
}

pub struct Target {
    pub process: ProcessInfo,
    pub files: Vec<Arc<ProbeFile>>,
}

pub struct Targets {
    node: Node,
    store: ModuleStore,
    wanted: Vec<config::Process>,
    within: Option<Selection>,
    patterns: Arc<[NameGlob]>,
    searches: Map<FileName, Search>,
    /// The chosen processes, with the files that each maps.
    chosen: Vec<(ProcessInfo, Vec<FileName>)>,
    scanned: Option<Instant>,
    /// They are to be handed out again, changed or not.
    is_due: bool,
    pub list: Vec<Target>,
    pub problems: Vec<Problem>,
}

impl Targets {
    pub fn new(setup: &Setup) -> Self {
        let scope = setup.settings.scope();
        let patterns = setup.settings.functions.iter().flat_map(|list| list.iter());
        Self {
            node: setup.node.clone(),
            store: setup.store.clone(),
            within: scope
                .cgroups
                .is_some()
                .then(|| Selection::new(&Cgroups::default(), &scope)),
            wanted: scope.processes,
            patterns: patterns.cloned().collect(),
            searches: Map::default(),
            chosen: Vec::new(),
            scanned: None,
            is_due: false,
            list: Vec::new(),
            problems: Vec::new(),
        }
    }

    /// For a new process.
    pub fn scan_soon(&mut self) {
        const SHORTEST_INTERVAL: Duration = Duration::from_millis(200);
        self.scanned
            .take_if(|scanned| scanned.elapsed() >= SHORTEST_INTERVAL);
    }

    /// For a new thread, or after a rest.
    pub fn look_again(&mut self) {
        self.is_due = true;
    }

    pub fn is_waiting(&self) -> bool {
        let mut searches = self.searches.values();
        searches
            .any(|search| matches!(search, Search::Asked(_, since) if since.elapsed() < PATIENCE))
    }

    fn is_chosen(&self, process: &ProcessInfo, all: &Map<Pid, ProcessInfo>) -> bool {
        let is_wanted = |one: &ProcessInfo| {
            self.wanted
                .iter()
                .any(|wanted| wanted.matches(one.pid, &one.name))
        };
        let lineage = std::iter::successors(Some(process), |child| all.get(&child.parent));
        let is_within = |selection: &Selection| {
            let directory = &self.node.directory;
            let path = directory.tree.of_thread(&self.node.host, process.pid);
            path.is_some_and(|path| !selection.owners(directory, &path).is_empty())
        };
        !process.zombie
            && process.pid != std::process::id()
            && (self.wanted.is_empty() || lineage.take(MAX_ANCESTORS).any(is_wanted))
            && self.within.as_ref().is_none_or(is_within)
    }

    /// Has each of a process's files searched, unless it has been.
    fn search_files(&mut self, pid: Pid, mappings: Vec<Mapping>) -> Vec<FileName> {
        let mut names = Vec::new();
        for mapping in mappings
            .into_iter()
            .filter(|one| one.path.is_absolute() && !one.is_anonymous())
        {
            let name = FileName(mapping.file.clone(), mapping.original_path().into());
            if !self.searches.contains_key(&name) && self.searches.len() < MAX_FILES {
                let key = ModuleKey::File {
                    mapping: Arc::new(mapping),
                    lineage: vec![pid],
                };
                let answer = self.store.find_functions(key, self.patterns.clone());
                self.searches
                    .insert(name.clone(), Search::Asked(answer, Instant::now()));
            }
            if self.searches.contains_key(&name) && !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    fn scan(&mut self) {
        let all = Map::from_iter(
            self.node
                .host
                .processes()
                .into_iter()
                .map(|one| (one.pid, one)),
        );
        let mut processes = Vec::from_iter(all.values().filter(|one| self.is_chosen(one, &all)));
        processes.sort_by_key(|process| process.pid);
        self.chosen.clear();
        for process in processes.into_iter().take(MAX_PROCESSES + 1) {
            let mappings = self.node.host.mappings(process.pid).unwrap_or_default();
            let files = self.search_files(process.pid, mappings);
            self.chosen.push((process.clone(), files));
        }
        let mapped = foldhash::HashSet::from_iter(self.chosen.iter().flat_map(|(_, files)| files));
        self.searches.retain(|name, _| mapped.contains(name));
    }

    /// Returns whether any has come.
    fn take_answers(&mut self) -> bool {
        let mut has_answers = false;
        self.searches.retain(|_, search| {
            let Search::Asked(answer, _) = search else {
                return true;
            };
            *search = match answer.try_recv() {
                Ok(Ok(Some(file))) => Search::Found(Arc::new(file)),
                Ok(Ok(None)) => Search::Nothing,
                Ok(Err(problem)) => Search::Failed(problem),
                Err(TryRecvError::Empty) => return true,
                // The store had no room for the request, which the next scan makes again.
                Err(TryRecvError::Disconnected) => return false,
            };
            has_answers = true;
            true
        });
        has_answers
    }

    /// What keeps the session from timing anything.
    fn obstacle(&self, found: &[&Arc<ProbeFile>]) -> Option<Problem> {
        let functions = || found.iter().flat_map(|file| &file.functions);
        let names = BTreeSet::from_iter(functions().map(|function| &function.name));
        let failed = |cause: &str, remedy: &str| Some(Problem::new(State::Failed, cause, remedy));
        let is_cut_short = found
            .iter()
            .any(|file| file.functions.len() > MAX_PROBED_FUNCTIONS);
        if self.chosen.is_empty() {
            let remedy =
                "start it, or correct `processes` and `cgroups`; a name has at most 15 bytes";
            Some(Problem::degraded("no running process matches", remedy))
        } else if self.chosen.len() > MAX_PROCESSES {
            failed(
                &format!("more than {MAX_PROCESSES} processes match"),
                "narrow `processes` or `cgroups`",
            )
        } else if names.len() > MAX_PROBED_FUNCTIONS || is_cut_short {
            failed(
                &format!("too many functions match: more than {MAX_PROBED_FUNCTIONS}"),
                "narrow `functions`",
            )
        } else if functions().all(|function| function.probes.is_err()) && !self.is_waiting() {
            failed(
                "no function that can be timed matches in the chosen processes",
                NO_MATCH_REMEDY,
            )
        } else {
            None
        }
    }

    /// A problem for each pattern that matches no function.
    fn unmatched_patterns(&self, found: &[&Arc<ProbeFile>]) -> Vec<Problem> {
        let functions = found.iter().flat_map(|file| &file.functions);
        let matched = BTreeSet::from_iter(functions.flat_map(|function| &function.patterns));
        let patterns = self.patterns.iter().enumerate();
        let unmatched = patterns.filter(|(place, _)| !matched.contains(place));
        let problem = |(_, pattern): (usize, &NameGlob)| {
            let cause = format!(
                "no function in the chosen processes matches {}",
                pattern.as_str()
            );
            Problem::degraded(cause, NO_MATCH_REMEDY)
        };
        unmatched.take(MAX_NAMED_REFUSALS).map(problem).collect()
    }

    fn list_targets(&mut self) {
        let found_in = |name: &FileName| match self.searches.get(name) {
            Some(Search::Found(file)) => Some(file),
            _ => None,
        };
        let found = Vec::from_iter(self.searches.keys().filter_map(found_in));
        let obstacle = self.obstacle(&found);
        let mut list = Vec::new();
        for (process, files) in self.chosen.iter().filter(|_| obstacle.is_none()) {
            list.push(Target {
                process: process.clone(),
                files: files.iter().filter_map(found_in).cloned().collect(),
            });
        }
        let mut refusals = BTreeSet::new();
        for function in found.iter().flat_map(|file| &file.functions) {
            if let Err(why) = function.probes {
                refusals.insert(format!("{} cannot be timed: {why}", function.name));
            }
        }
        let refusals = refusals.into_iter().take(MAX_NAMED_REFUSALS);
        let mut problems = match obstacle {
            Some(obstacle) => vec![obstacle],
            None if self.is_waiting() => Vec::new(),
            None => self.unmatched_patterns(&found),
        };
        problems.extend(
            refusals.map(|cause| Problem::degraded(cause, "time its caller or its callee")),
        );
        for search in self.searches.values() {
            if let Search::Failed(problem) = search
                && !problems.contains(problem)
            {
                problems.push(problem.clone());
            }
        }
        self.list = list;
        self.problems = problems;
    }

    /// Returns whether the probes should be compared with the list again.
    pub fn refresh(&mut self) -> bool {
        let mut is_due = std::mem::take(&mut self.is_due) | self.take_answers();
        if self
            .scanned
            .is_none_or(|scanned| scanned.elapsed() >= SCAN_INTERVAL)
        {
            self.scanned = Some(Instant::now());
            self.scan();
            is_due = true;
        }
        if is_due {
            self.list_targets();
        }
        is_due
    }
}
