//! All series of one session, over all its runs.

use std::sync::Arc;
use std::time::Instant;

use super::all_cgroups::{AllCgroups, Room};
use super::cgroup::{Gauges, Update};
use super::functions::RunFunctions;
use super::scopes::Scopes;
use super::window::Window;
use super::{Now, Status};
use crate::config::{Config, Session};
use crate::host::Tree;
use crate::identity::Directory;
use crate::model::{
    Block, Counts, Family, FinishedRun, Labels, LatestRuns, Report, RuntimeProcess, Series,
    SessionEvent, State, Text, Tier, Totals, Value,
};

/// The gauges and the profile of a run go when this many periods have passed without another.
const FRESH_PERIODS: u32 = 3;
/// The lines that are kept free for the session's own series, which grow in number with the reasons for drops.
const OWN_LINES: usize = 20;

/// Where a session's runs come from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    Live,
    /// Its gauges never grow old, and all its cgroups are shown.
    Recording,
}

struct LastRun {
    ended: Instant,
    latest: Option<Arc<LatestRuns>>,
    named_ratio: Option<f64>,
    complete_ratio: Option<f64>,
    pmu_coverage: Option<f64>,
    runtimes: Vec<RuntimeProcess>,
}

/// What the cgroups' blocks were made from. They are made again when any of it changes.
#[derive(Clone, Copy, PartialEq, Eq)]
struct BlockInputs {
    directory_generation: u64,
    cgroups: usize,
    gauges: Gauges,
}

pub struct SessionSeries {
    name: Text,
    /// The `session` label.
    labels: Labels,
    input: Input,
    settings: Session,
    config: Arc<Config>,
    scopes: Scopes,
    directory: Arc<Directory>,
    status: Status,
    /// The counters of the session's own work.
    own: Totals,
    /// What its runs measured that belongs to no cgroup.
    unowned: Totals,
    cgroups: AllCgroups,
    window: Window,
    last_run: Option<LastRun>,
    blocks: Vec<Arc<Block>>,
    block_inputs: Option<BlockInputs>,
}

impl SessionSeries {
    pub fn new(
        name: &str,
        directory: Arc<Directory>,
        settings: &Session,
        config: Arc<Config>,
        now: Now,
    ) -> Self {
        let linger = config.cgroups.linger.0;
        let mut series = Self {
            name: name.into(),
            labels: Labels::new(&[("session", name)]),
            input: Input::Live,
            settings: settings.clone(),
            scopes: Scopes::new(&config.cgroups, settings),
            cgroups: AllCgroups::new(directory.clone(), linger, &config.limits, now.instant),
            config,
            directory,
            status: Status::default(),
            own: Totals::default(),
            unowned: Totals::default(),
            window: Window::default(),
            last_run: None,
            blocks: Vec::new(),
            block_inputs: None,
        };
        for result in ["ok", "skipped", "failed"] {
            series.count_runs(result, 0.0);
        }
        series
    }

    /// Takes on new settings. The totals go on, unless the session has become one of another kind.
    pub fn configure(&mut self, settings: &Session, config: Arc<Config>, now: Now) {
        let is_same_kind = settings.kind == self.settings.kind;
        if *settings != self.settings {
            self.window = Window::default();
        }
        self.settings = settings.clone();
        self.scopes = Scopes::new(&config.cgroups, settings);
        self.config = config;
        if !is_same_kind {
            self.forget_runs(now);
            self.status.method = None;
        }
        let linger = self.config.cgroups.linger.0;
        self.cgroups.select(&self.scopes, linger, now.instant);
        let last_run = self.last_run.as_mut();
        if let Some(latest) = last_run.and_then(|run| run.latest.as_mut()) {
            Arc::make_mut(latest).restrict(|path| self.scopes.disclosure(&self.directory, path));
        }
        self.block_inputs = None;
        self.refresh(now);
    }

    fn forget_runs(&mut self, now: Now) {
        let linger = self.config.cgroups.linger.0;
        self.cgroups = AllCgroups::new(
            self.directory.clone(),
            linger,
            &self.config.limits,
            now.instant,
        );
        self.unowned = Totals::default();
        self.window = Window::default();
        self.last_run = None;
    }

    fn count_runs(&mut self, result: &str, count: f64) {
        let labels = self.labels.and(&[("result", result)]);
        self.own.add(Family::Sessions, labels, count);
    }

    /// `lines` is what `limits.series` leaves for this session.
    pub fn note(&mut self, event: &SessionEvent, lines: usize, now: Now) {
        if let SessionEvent::Finished(run) = event
            && run.method.kind != self.settings.kind.word()
        {
            // It was still being named when a reload changed the session's kind.
            return;
        }
        self.status.note(event);
        match event {
            SessionEvent::Finished(run) => self.add_run(run, lines, now),
            SessionEvent::Failed(problem) if problem.state != State::Unsupported => {
                self.count_runs("failed", 1.0);
                self.own.dropped(&self.name, "failed_runs", 1);
            }
            SessionEvent::Failed(_) | SessionEvent::Skipped(_) => self.count_runs("skipped", 1.0),
            SessionEvent::Opened { .. } | SessionEvent::Paused => {}
        }
        self.refresh(now);
    }

    fn add_run(&mut self, run: &Arc<FinishedRun>, lines: usize, now: Now) {
        if run.counts == Counts::FromTheBeginning {
            self.forget_runs(now);
        }
        self.retire_cgroups(now);
        let by_default = run.method.busiest.filter(|_| self.input == Input::Live);
        let room = Room {
            limits: &self.config.limits,
            busiest: self.settings.busiest.or(by_default).unwrap_or(usize::MAX),
            lines: lines.saturating_sub(OWN_LINES),
        };
        let window = self.window.add(run, &self.settings, now.instant);
        let update = Update {
            run,
            functions: RunFunctions::new(std::slice::from_ref(run), &self.settings),
            window: (window.runs.len() > 1)
                .then(|| RunFunctions::new(&window.runs, &self.settings)),
            settings: &self.settings,
            labels: &self.labels,
            now,
        };
        let shortfall = self.cgroups.add(&update, &self.scopes, &room);
        self.status.add_problems(shortfall.problems);
        for (reason, count) in run.dropped.iter().chain(shortfall.dropped.iter()) {
            self.own.dropped(&self.name, reason, count);
        }
        self.own.dropped(&self.name, "window_limit", window.shed);
        self.add_own_totals(run);
        let disclosure = |path: Option<&Text>| self.scopes.disclosure(&self.directory, path);
        let latest = LatestRuns::new(self.name.clone(), window.runs, disclosure);
        self.last_run = Some(LastRun {
            ended: now.instant,
            named_ratio: latest.as_ref().and_then(LatestRuns::named_ratio),
            complete_ratio: latest
                .as_ref()
                .filter(|_| run.method.unwinds)
                .and_then(LatestRuns::complete_ratio),
            pmu_coverage: run.pmu_coverage,
            latest: latest.map(Arc::new),
            runtimes: run.runtimes.clone(),
        });
        self.block_inputs = None;
    }

    fn add_own_totals(&mut self, run: &FinishedRun) {
        self.count_runs("ok", 1.0);
        let start = run.time.start;
        let amounts = [
            (Family::SessionSamples, run.samples as f64),
            (
                Family::SessionActiveSeconds,
                run.time.covered().as_secs_f64(),
            ),
        ];
        for (family, amount) in amounts {
            let labels = self.labels.clone();
            self.own
                .merge(family, labels, &Value::Number(amount), start);
        }
        for measure in run.measures.iter().filter(|one| one.owner.is_none()) {
            let labels = self.labels.joined(&measure.labels);
            self.unowned
                .merge(measure.family, labels, &measure.value, start);
        }
    }

    fn retire_cgroups(&mut self, now: Now) {
        let early = self.cgroups.retire(self.config.limits.cgroups, now.instant);
        self.own
            .dropped(&self.name, "lingering_limit", early as u64);
    }

    /// Does what the passing of time and changes to the node's cgroups call for. Returns whether the report changed.
    pub fn refresh(&mut self, now: Now) -> bool {
        let directory_generation = self.directory.generation();
        self.retire_cgroups(now);
        let fresh_for = self.settings.every().saturating_mul(FRESH_PERIODS);
        if self.input == Input::Live {
            self.last_run
                .take_if(|run| now.instant - run.ended >= fresh_for);
        }
        let inputs = BlockInputs {
            directory_generation,
            cgroups: self.cgroups.count(),
            gauges: match self.last_run {
                Some(_) => Gauges::Fresh,
                None => Gauges::Stale,
            },
        };
        if self.block_inputs == Some(inputs) {
            return false;
        }
        self.block_inputs = Some(inputs);
        self.blocks = match &self.status.method {
            Some(method) => self.cgroups.blocks(method, inputs.gauges),
            None => Vec::new(),
        };
        true
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// The processes with a language runtime that its last run knew.
    pub fn runtime_processes(&self) -> impl Iterator<Item = &RuntimeProcess> {
        self.last_run.iter().flat_map(|run| &run.runtimes)
    }

    pub fn was_tried(&self) -> bool {
        self.status.was_tried()
    }

    /// The lines that it needs of `limits.series`. Those of cgroups that have ended give way to others.
    pub fn lines(&self) -> usize {
        let needed = |block: &&Arc<Block>| block.tier != Tier::Lingering;
        let blocks = self.blocks.iter().filter(needed);
        OWN_LINES + blocks.map(|block| block.lines()).sum::<usize>()
    }

    fn own_series(&self) -> Vec<Series> {
        let mut series: Vec<_> = self.own.series().chain(self.unowned.series()).collect();
        let mut gauge = |family, labels, value| series.push(Series::gauge(family, labels, value));
        if let Some(ratio) = self.last_run.as_ref().and_then(|run| run.named_ratio) {
            gauge(Family::SessionNamed, self.labels.clone(), ratio);
        }
        if let Some(ratio) = self.last_run.as_ref().and_then(|run| run.complete_ratio) {
            gauge(Family::SessionCompleteStacks, self.labels.clone(), ratio);
        }
        let overhead = self.status.overhead.filter(|_| self.last_run.is_some());
        let pmu_coverage = self.last_run.as_ref().and_then(|run| run.pmu_coverage);
        if let Some(coverage) = overhead.map(|overhead| overhead.coverage).or(pmu_coverage) {
            gauge(Family::SessionCoverage, self.labels.clone(), coverage);
        }
        if let Some(method) = &self.status.method {
            let labels = self.labels.and(&[
                ("kind", method.kind),
                ("mechanism", method.mechanism),
                ("event", &method.event),
            ]);
            gauge(Family::SessionInfo, labels, 1.0);
            if let Some(period) = method.period {
                gauge(Family::SessionPeriod, self.labels.clone(), period as f64);
            }
        }
        series.extend(
            overhead
                .iter()
                .flat_map(|overhead| overhead.series(&self.name)),
        );
        series
    }

    pub fn report(&self) -> Report {
        let mut blocks = self.blocks.clone();
        blocks.push(Arc::new(Block::unowned(Tier::Health, self.own_series())));
        let kind = self.settings.kind.word();
        Report {
            source: self.status.source(self.name.clone(), kind),
            blocks,
            latest: self.last_run.as_ref().and_then(|run| run.latest.clone()),
        }
    }
}

/// The series of a recording's one run.
pub fn report_recording(
    name: &str,
    settings: &Session,
    config: &Config,
    run: FinishedRun,
) -> Report {
    let directory = Arc::new(Directory::new(Arc::new(Tree::of_recording())));
    let config = config.clone().for_recording();
    let now = Now::read();
    let mut series = SessionSeries::new(name, directory, settings, Arc::new(config), now);
    series.input = Input::Recording;
    series.note(&SessionEvent::Finished(Arc::new(run)), usize::MAX, now);
    series.report()
}
