//! A group's totals by CPU, cgroup, process and uncore PMU, and the series that they make.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use super::fit::Part;
use super::scaler::{Delta, Scaler};
use crate::events::Recipe;
use crate::identity::{Accounts, Directory};
use crate::model::{Block, CpuId, Family, Labels, Problem, Series, Text, Tier, Totals};
use crate::syntax::Formula;

const WINDOW: Duration = Duration::from_secs(60);
const CHECKPOINT: Duration = Duration::from_secs(5);
/// The time in which a cgroup's activity fades to 1/e.
const ACTIVITY_FADE: f64 = 60.0;

/// Whom counts are credited to.
#[derive(Clone, Copy)]
pub enum Party<'a> {
    Cpu(CpuId),
    /// A cgroup's selected ancestors, and itself if selected.
    Cgroups(&'a [Text]),
    Process(&'a Text),
    Uncore {
        pmu: &'a str,
        socket: &'a str,
    },
}

impl Party<'_> {
    fn scope(self) -> &'static str {
        match self {
            Self::Cpu(_) => "cpu",
            Self::Cgroups(_) => "cgroup",
            Self::Process(_) => "process",
            Self::Uncore { .. } => "uncore",
        }
    }
}

#[derive(Default)]
struct Counts {
    /// For each event that has run, its total and when it last did.
    totals: Vec<Option<(f64, Instant)>>,
    checkpoints: VecDeque<(Instant, Box<[f64]>)>,
    /// When the interval of its first count began.
    start: Option<(Instant, SystemTime)>,
    shed: bool,
    published: bool,
}

impl Counts {
    fn add(&mut self, part: &Part, values: &[f64], interval: (Instant, SystemTime)) {
        let now = Instant::now();
        self.start.get_or_insert(interval);
        for (counter, value) in part.counters.iter().zip(values) {
            self.totals
                .resize(self.totals.len().max(counter.event + 1), None);
            let total = &mut self.totals[counter.event];
            *total = Some((
                total.map_or(0.0, |total| total.0) + value * counter.scale,
                now,
            ));
        }
    }

    fn counters(&self, family: Family, labels: impl Fn(usize) -> Labels, out: &mut Vec<Series>) {
        let Some((_, start)) = self.start else { return };
        let totals = self
            .totals
            .iter()
            .enumerate()
            .filter_map(|(event, total)| Some((event, (*total)?.0)));
        out.extend(
            totals.map(|(event, total)| Series::counter(family, labels(event), total, start)),
        );
    }

    /// Evaluates the formulas over the last minute. An event that did not run in it is missing, not 0.
    fn derive(
        &mut self,
        formulas: &Formulas,
        extra: &[(&'static str, &str)],
        out: &mut Vec<Series>,
    ) {
        let (Some((start, _)), now) = (
            self.start.filter(|_| !formulas.list.is_empty()),
            Instant::now(),
        ) else {
            return;
        };
        if self.checkpoints.is_empty() {
            self.checkpoints.push_back((start, Box::default()));
        }
        while self.checkpoints.len() > 1 && now - self.checkpoints[0].0 > WINDOW {
            self.checkpoints.pop_front();
        }
        let (since, before) = &self.checkpoints[0];
        let input = |name: &str| {
            if name == Formula::DURATION {
                return Some((now - *since).as_secs_f64());
            }
            let event = formulas
                .inputs
                .iter()
                .position(|input| input.eq_ignore_ascii_case(name))?;
            let (total, ran) = (*self.totals.get(event)?)?;
            (ran > *since).then(|| total - before.get(event).unwrap_or(&0.0))
        };
        for (labels, formula) in &formulas.list {
            let labels = || {
                if extra.is_empty() {
                    labels.clone()
                } else {
                    labels.and(extra)
                }
            };
            out.extend(
                formula
                    .evaluate(input)
                    .map(|value| Series::gauge(Family::Derived, labels(), value)),
            );
        }
        if self
            .checkpoints
            .back()
            .is_some_and(|last| now - last.0 >= CHECKPOINT)
        {
            self.checkpoints.push_back((
                now,
                self.totals
                    .iter()
                    .map(|total| total.map_or(0.0, |total| total.0))
                    .collect(),
            ));
        }
    }
}

struct Formulas {
    inputs: Vec<String>,
    list: Vec<(Labels, Formula)>,
}

pub struct Ledger {
    name: Text,
    directory: Arc<Directory>,
    events: Vec<Labels>,
    /// The events that processes count in user space only.
    pub user_only: Vec<usize>,
    formulas: Formulas,
    node: Counts,
    cpus: BTreeMap<CpuId, Counts>,
    cgroups: Accounts<Counts>,
    processes: BTreeMap<Text, Counts>,
    uncores: BTreeMap<(String, String), Counts>,
    sockets: BTreeMap<String, Counts>,
    /// For each scope, the time that ran and the time that was missed in this interval.
    coverage: BTreeMap<&'static str, (u64, u64)>,
    interval: (Instant, SystemTime),
    dropped: Totals,
    /// What the meters report for this interval.
    pub problems: Vec<Problem>,
}

impl Ledger {
    pub fn new(name: &str, recipe: &Recipe, directory: Arc<Directory>, linger: Duration) -> Self {
        let labels = |key, value: &str| Labels::new(&[("group", name), (key, value)]);
        Self {
            name: name.into(),
            events: recipe
                .events
                .iter()
                .map(|event| labels("event", &event.label))
                .collect(),
            user_only: Vec::new(),
            formulas: Formulas {
                inputs: recipe
                    .events
                    .iter()
                    .map(|event| event.label.clone())
                    .collect(),
                list: recipe
                    .derived
                    .iter()
                    .map(|(metric, formula)| (labels("metric", metric), formula.clone()))
                    .collect(),
            },
            node: Counts::default(),
            cpus: BTreeMap::new(),
            cgroups: Accounts::new(directory.clone(), linger),
            directory,
            processes: BTreeMap::new(),
            uncores: BTreeMap::new(),
            sockets: BTreeMap::new(),
            coverage: BTreeMap::new(),
            interval: (Instant::now(), SystemTime::now()),
            dropped: Totals::default(),
            problems: Vec::new(),
        }
    }

    /// Scales an interval's counts and adds them to the party's totals.
    pub fn credit(&mut self, party: Party, part: &Part, scaler: &mut Scaler, delta: &Delta) {
        self.cover(party.scope(), delta.ran, delta.missed);
        let (Some(values), interval) = (scaler.scale(delta), self.interval) else {
            return;
        };
        let add = |counts: &mut Counts| counts.add(part, &values, interval);
        match party {
            Party::Cpu(cpu) => [self.cpus.entry(cpu).or_default(), &mut self.node]
                .into_iter()
                .for_each(add),
            Party::Process(name) => add(self.processes.entry(name.clone()).or_default()),
            Party::Uncore { pmu, socket } => {
                add(self.uncores.entry((pmu.into(), socket.into())).or_default());
                add(self.sockets.entry(socket.into()).or_default());
            }
            Party::Cgroups(paths) => paths.iter().for_each(|path| {
                let account = self.cgroups.entry(path);
                account.activity += (delta.ran + delta.missed) as f64;
                add(&mut account.data);
            }),
        }
    }

    pub fn cover(&mut self, scope: &'static str, ran: u64, missed: u64) {
        let coverage = self.coverage.entry(scope).or_default();
        *coverage = (coverage.0 + ran, coverage.1 + missed);
    }

    pub fn dropped(&mut self, reason: &str, count: u64) {
        self.dropped.dropped(&self.name, reason, count);
    }

    /// Hides a cgroup that is no longer counted. Its totals stay, so that they do not fall if it comes back.
    pub fn set_shed(&mut self, path: &str, shed: bool) {
        if let Some(account) = self.cgroups.get_mut(path) {
            account.data.shed = shed;
        }
    }

    pub fn forget_process(&mut self, name: &str) {
        self.processes.remove(name);
    }

    fn cgroup_blocks(&mut self, limit: usize, blocks: &mut Vec<Arc<Block>>) {
        let early = self.cgroups.refresh(limit);
        self.dropped("lingering_limit", early as u64);
        let (total, fade) = (
            self.cgroups.total_activity(),
            (-self.interval.0.elapsed().as_secs_f64() / ACTIVITY_FADE).exp(),
        );
        let mut accounts: Vec<_> = self
            .cgroups
            .iter_mut()
            .filter(|account| !account.data.shed)
            .collect();
        if accounts.len() > limit {
            // A published cgroup keeps its place until another is twice as busy.
            accounts.sort_by_cached_key(|account| {
                let activity = account.activity * if account.data.published { 2.0 } else { 1.0 };
                (account.is_gone(), std::cmp::Reverse(activity.to_bits()))
            });
        }
        let mut shed = 0;
        for (rank, account) in accounts.into_iter().enumerate() {
            account.data.published = rank < limit;
            if account.data.published {
                let mut series = Vec::with_capacity(self.events.len());
                account.data.counters(
                    Family::CgroupEvents,
                    |event| self.events[event].clone(),
                    &mut series,
                );
                if !account.is_gone() && (&*account.owner.path != "/" || self.node.start.is_none())
                {
                    account.data.derive(&self.formulas, &[], &mut series);
                }
                blocks.push(account.block(Tier::Counts, total, series));
            } else {
                shed += u64::from(!account.is_gone());
            }
            account.activity *= fade;
        }
        if shed > 0 {
            self.dropped("cgroup_limit", shed);
            self.problems.push(Problem::degraded(
                "more cgroups run than limits.cgroups allows; the busiest are kept",
                "raise it, or select fewer",
            ));
        }
    }

    /// Ends the interval. At most `limit` cgroups are published.
    pub fn close_interval(&mut self, limit: usize) -> Vec<Arc<Block>> {
        let mut blocks = Vec::new();
        self.cgroup_blocks(limit, &mut blocks);
        let mut series = Vec::new();
        for (cpu, counts) in &self.cpus {
            counts.counters(
                Family::CpuEvents,
                |event| self.events[event].and(&[("cpu", &cpu.to_string())]),
                &mut series,
            );
        }
        for ((pmu, socket), counts) in &self.uncores {
            counts.counters(
                Family::UncoreEvents,
                |event| self.events[event].and(&[("pmu", pmu), ("socket", socket)]),
                &mut series,
            );
        }
        for (socket, counts) in &mut self.sockets {
            counts.derive(&self.formulas, &[("socket", socket)], &mut series);
        }
        for (process, counts) in &mut self.processes {
            let labels = |event: usize| {
                let label = format!(
                    "{}{}",
                    self.formulas.inputs[event],
                    if self.user_only.contains(&event) {
                        ":u"
                    } else {
                        ""
                    }
                );
                Labels::new(&[
                    ("group", &self.name),
                    ("event", &label),
                    ("process", process),
                ])
            };
            counts.counters(Family::ProcessEvents, labels, &mut series);
            counts.derive(&self.formulas, &[("process", process)], &mut series);
        }
        blocks.push(Arc::new(Block::unowned(Tier::Counts, series)));
        let mut node = Block {
            owner: Some(Arc::new(self.directory.owner(&"/".into()))),
            ..Block::unowned(Tier::Counts, Vec::new())
        };
        self.node.derive(&self.formulas, &[], &mut node.series);
        let mut health: Vec<_> = self.dropped.series().collect();
        for (scope, (ran, missed)) in std::mem::take(&mut self.coverage)
            .into_iter()
            .filter(|(_, time)| *time != (0, 0))
        {
            let labels = Labels::new(&[("group", &self.name), ("scope", scope)]);
            health.push(Series::gauge(
                Family::Coverage,
                labels,
                ran as f64 / (ran + missed) as f64,
            ));
        }
        blocks.extend([node, Block::unowned(Tier::Health, health)].map(Arc::new));
        self.interval = (Instant::now(), SystemTime::now());
        blocks
    }
}
