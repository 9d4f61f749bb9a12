//! A group's totals by CPU, cgroup, process and uncore PMU, and the series that they make.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::cgroup_totals::{CgroupTotals, Publication};
use super::counts::{Counts, Formulas, Moment};
use super::fit::Part;
use super::plan::{Plan, Request};
use super::scaler::{Delta, Scaler};
use crate::config::Engine;
use crate::identity::Directory;
use crate::model::{Block, CpuId, Family, Labels, Owner, Problem, Series, Text, Tier, Totals};
use crate::overhead::Activity;
use crate::syntax::{EventSpec, Formula};

/// Whose counts they are.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Cpu(CpuId),
    /// A cgroup's selected ancestors, and itself if selected.
    Cgroups(&'a [Text]),
    Process(&'a Text),
    Uncore {
        pmu: &'a str,
        socket: &'a str,
    },
}

/// The `scope` label of the coverage.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
enum Scope {
    Cgroup,
    Cpu,
    Process,
    Uncore,
}

impl Subject<'_> {
    fn scope(self) -> Scope {
        match self {
            Self::Cpu(_) => Scope::Cpu,
            Self::Cgroups(_) => Scope::Cgroup,
            Self::Process(_) => Scope::Process,
            Self::Uncore { .. } => Scope::Uncore,
        }
    }
}

/// Nanoseconds that were counted, and nanoseconds that were not.
#[derive(Default)]
struct Coverage {
    ran: u64,
    missed: u64,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct UncoreInstance {
    pmu: String,
    socket: String,
}

/// Runs while the group's events are open. `duration_time` is measured by it.
#[derive(Default)]
struct Stopwatch {
    earlier: Duration,
    running_since: Option<Instant>,
}

impl Stopwatch {
    fn now(&self) -> Moment {
        let instant = Instant::now();
        let running = self.running_since.map(|since| instant - since);
        Moment {
            instant,
            wall: SystemTime::now(),
            counted: self.earlier + running.unwrap_or_default(),
        }
    }
}

pub struct GroupTotals {
    name: Text,
    directory: Arc<Directory>,
    events: Vec<EventSpec>,
    event_labels: Vec<Labels>,
    formulas: Formulas,
    /// Of the last plan: the events that it could not count, those that processes count in user space only, and its engines.
    refused: BTreeSet<usize>,
    user_only: Vec<usize>,
    engines: Vec<Engine>,
    node: Counts,
    /// It is the same in every report, since what is derived from an owner is kept by its address.
    node_owner: Arc<Owner>,
    cpus: BTreeMap<CpuId, Counts>,
    pub cgroups: CgroupTotals,
    processes: BTreeMap<Text, Counts>,
    uncores: BTreeMap<UncoreInstance, Counts>,
    sockets: BTreeMap<String, Counts>,
    stopwatch: Stopwatch,
    interval_start: Moment,
    /// Of this interval.
    coverage: BTreeMap<Scope, Coverage>,
    dropped: Totals,
}

impl GroupTotals {
    pub fn new(name: &str, directory: Arc<Directory>) -> Self {
        let stopwatch = Stopwatch::default();
        Self {
            name: name.into(),
            events: Vec::new(),
            event_labels: Vec::new(),
            formulas: Formulas::default(),
            refused: BTreeSet::new(),
            user_only: Vec::new(),
            engines: Vec::new(),
            node: Counts::default(),
            node_owner: Arc::new(directory.owner(&"/".into())),
            cpus: BTreeMap::new(),
            cgroups: CgroupTotals::new(directory.clone()),
            directory,
            processes: BTreeMap::new(),
            uncores: BTreeMap::new(),
            sockets: BTreeMap::new(),
            interval_start: stopwatch.now(),
            stopwatch,
            coverage: BTreeMap::new(),
            dropped: Totals::default(),
        }
    }

    fn labels(&self, key: &'static str, value: &str) -> Labels {
        Labels::new(&[("group", &self.name), (key, value)])
    }

    fn counts_mut(&mut self) -> impl Iterator<Item = &mut Counts> {
        std::iter::once(&mut self.node)
            .chain(self.cpus.values_mut())
            .chain(self.cgroups.counts_mut())
            .chain(self.processes.values_mut())
            .chain(self.uncores.values_mut())
            .chain(self.sockets.values_mut())
    }

    /// Formulas must not mix times in which different events or CPUs were counted.
    fn restart_windows(&mut self) {
        let now = self.stopwatch.now();
        for counts in self.counts_mut() {
            counts.restart_window(now);
        }
    }

    /// Drops the totals that a new request no longer counts. The others go on.
    pub fn keep_only(&mut self, request: &Request) {
        let old_place = |event| self.events.iter().position(|old| old == event);
        let old_places: Vec<_> = request.events.iter().map(old_place).collect();
        for counts in self.counts_mut() {
            counts.reorder_events(&old_places);
        }
        let was_user_only =
            |event: &usize| old_places[*event].is_some_and(|place| self.user_only.contains(&place));
        self.user_only = (0..old_places.len()).filter(was_user_only).collect();
        self.events = request.events.clone();
        let names = request.events.iter().map(|event| event.label.clone());
        self.formulas.event_names = names.collect();
        let labels = |event: &EventSpec| self.labels("event", &event.label);
        self.event_labels = request.events.iter().map(labels).collect();
        if !request.per_cpu {
            self.cpus.clear();
            self.node = Counts::default();
        }
        if let Some(wanted) = &request.cpus {
            self.cpus.retain(|cpu, _| wanted.contains(*cpu));
        }
        if request.per_cgroup.is_none() {
            self.cgroups.clear();
        }
        if !request.per_process {
            self.processes.clear();
        }
        self.restart_windows();
    }

    pub fn set_formulas(&mut self, formulas: &BTreeMap<String, Formula>) {
        // No checkpoints are taken while there is no formula.
        if self.formulas.list.is_empty() {
            self.restart_windows();
        }
        self.formulas.list.clear();
        for (metric, formula) in formulas {
            let labels = self.labels("metric", metric);
            self.formulas.list.push((labels, formula.clone()));
        }
    }

    pub fn follow_plan(&mut self, plan: &Plan) {
        let refused = plan.refusals.iter().map(|refusal| refusal.counter.event);
        let refused: BTreeSet<_> = refused.collect();
        if refused != self.refused {
            self.refused = refused;
            self.restart_windows();
        }
        if plan.user_only != self.user_only && !plan.process_parts.is_empty() {
            self.user_only = plan.user_only.clone();
            self.processes.clear();
        }
        self.engines = plan.engines.clone();
        self.cgroups.unhide_all();
    }

    /// The engines that the cgroups' totals last came from.
    pub fn engines(&self) -> &[Engine] {
        &self.engines
    }

    pub fn start_clock(&mut self) {
        self.stopwatch
            .running_since
            .get_or_insert_with(Instant::now);
    }

    pub fn stop_clock(&mut self) {
        if let Some(since) = self.stopwatch.running_since.take() {
            self.stopwatch.earlier += since.elapsed();
        }
        self.cgroups.correct_clocks(self.interval_start, true);
    }

    /// Scales what a part counted, and adds it to the subject's totals.
    pub fn add(&mut self, subject: Subject, part: &Part, scaler: &mut Scaler, delta: &Delta) {
        let coverage = self.coverage.entry(subject.scope()).or_default();
        coverage.ran += delta.ran;
        coverage.missed += delta.missed;
        let Some(values) = scaler.scale(delta) else {
            return;
        };
        let start = self.interval_start;
        let add_to = |counts: &mut Counts| counts.add(part, &values, start);
        match subject {
            Subject::Cpu(cpu) => {
                add_to(self.cpus.entry(cpu).or_default());
                add_to(&mut self.node);
            }
            Subject::Process(label) => add_to(self.processes.entry(label.clone()).or_default()),
            Subject::Uncore { pmu, socket } => {
                let instance = UncoreInstance {
                    pmu: pmu.into(),
                    socket: socket.into(),
                };
                add_to(self.uncores.entry(instance).or_default());
                add_to(self.sockets.entry(socket.into()).or_default());
            }
            Subject::Cgroups(paths) => {
                let busy = delta.ran + delta.missed;
                for path in paths {
                    self.cgroups.add(path, part, &values, busy, start);
                }
            }
        }
    }

    /// Adds what some cgroups are estimated to have done while a part rested.
    pub fn add_estimate(&mut self, paths: &[Text], part: &Part, estimate: &Activity) {
        for path in paths {
            let busy = estimate.time as u64;
            self.cgroups
                .add(path, part, &estimate.counts, busy, self.interval_start);
        }
    }

    /// The same for the processes under a label.
    pub fn add_process_estimate(&mut self, label: &Text, part: &Part, estimate: &Activity) {
        self.coverage.entry(Scope::Process).or_default().missed += estimate.time as u64;
        let counts = self.processes.entry(label.clone()).or_default();
        counts.add(part, &estimate.counts, self.interval_start);
    }

    /// Lowers the cgroups' coverage by time whose cgroup was not seen.
    pub fn add_unowned_time(&mut self, nanoseconds: u64) {
        self.coverage.entry(Scope::Cgroup).or_default().missed += nanoseconds;
    }

    pub fn dropped(&mut self, reason: &str, count: u64) {
        self.dropped.dropped(&self.name, reason, count);
    }

    /// Notes that a label's processes are counted from now on, after a time in which none was.
    pub fn process_opened(&mut self, label: &Text) {
        self.processes.entry(label.clone()).or_default().mark_gap();
    }

    pub fn forget_process(&mut self, label: &str) {
        self.processes.remove(label);
    }

    /// The formulas that can have no value. Only a preset's group can have any, since its events differ by chip.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (_, formula) in &self.formulas.list {
            for input in formula.inputs() {
                if input != Formula::DURATION && self.formulas.event_named(input).is_none() {
                    problems.push(Problem::unsupported(
                        format!("a formula uses {input}, which the preset lacks on this chip"),
                        "narrow the group with `when`",
                    ));
                }
            }
        }
        problems
    }

    fn cgroup_blocks(&mut self, now: Moment) -> Vec<Arc<Block>> {
        let published = self.cgroups.publish(&Publication {
            event_labels: &self.event_labels,
            formulas: &self.formulas,
            has_node_totals: !self.node.is_empty(),
            interval_start: self.interval_start,
            now,
        });
        self.dropped("lingering_limit", published.retired_early);
        self.dropped("cgroup_limit", published.over_limit);
        if !self.engines.is_empty() {
            self.dropped("cgroup_limit", self.directory.tree.unlisted());
        }
        published.blocks
    }

    /// The series of CPUs, uncore PMUs and processes.
    fn unowned_block(&mut self, now: Moment) -> Block {
        let mut series = Vec::new();
        let with = |more: &[(&'static str, &str)]| {
            Vec::from_iter(self.event_labels.iter().map(|own| own.and(more)))
        };
        for (cpu, counts) in &self.cpus {
            let labels = with(&[("cpu", &cpu.to_string())]);
            counts.push_counters(Family::CpuEvents, labels, &mut series);
        }
        for (UncoreInstance { pmu, socket }, counts) in &self.uncores {
            let labels = with(&[("pmu", pmu), ("socket", socket)]);
            counts.push_counters(Family::UncoreEvents, labels, &mut series);
        }
        for (socket, counts) in &mut self.sockets {
            counts.push_derived(&self.formulas, &[("socket", socket)], now, &mut series);
        }
        for (process, counts) in &mut self.processes {
            let labels = |event: usize| {
                let mut name = self.events[event].label.clone();
                if self.user_only.contains(&event) {
                    name.push_str(":u");
                }
                Labels::new(&[
                    ("group", &self.name),
                    ("event", &name),
                    ("process", process),
                ])
            };
            let labels = (0..self.events.len()).map(labels);
            counts.push_counters(Family::ProcessEvents, labels, &mut series);
            counts.push_derived(&self.formulas, &[("process", process)], now, &mut series);
        }
        Block::unowned(Tier::Counts, series)
    }

    /// The formulas over all CPUs.
    fn node_block(&mut self, now: Moment) -> Block {
        let mut series = Vec::new();
        self.node
            .push_derived(&self.formulas, &[], now, &mut series);
        Block {
            owner: Some(self.node_owner.clone()),
            ..Block::unowned(Tier::Counts, series)
        }
    }

    fn health_block(&mut self) -> Block {
        let mut series: Vec<_> = self.dropped.series().collect();
        for (scope, Coverage { ran, missed }) in std::mem::take(&mut self.coverage) {
            if ran + missed > 0 {
                let labels = self.labels("scope", scope.into());
                let ratio = ran as f64 / (ran + missed) as f64;
                series.push(Series::gauge(Family::Coverage, labels, ratio));
            }
        }
        Block::unowned(Tier::Health, series)
    }

    /// Ends the interval, and gives all series.
    pub fn end_interval(&mut self) -> Vec<Arc<Block>> {
        let now = self.stopwatch.now();
        let mut blocks = self.cgroup_blocks(now);
        blocks.push(Arc::new(self.unowned_block(now)));
        blocks.push(Arc::new(self.node_block(now)));
        blocks.push(Arc::new(self.health_block()));
        self.interval_start = now;
        blocks
    }
}
