//! A session's series over all its runs: leaves are rolled up into the selected cgroups, and the busiest are shown.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::hot::{Hot, Round};
use super::kinds::Style;
use super::naming::{Named, NamedRow};
use super::run::{Measure, Run};
use super::tally::SAMPLES;
use super::top::Budget;
use crate::config::{Config, Limits, Per, Session};
use crate::identity::{Accounts, Directory, Selection};
use crate::model::{
    Block, Family, Function, Labels, Map, Problem, Profile, Report, Row, Series, Source, State,
    Text, Tier, Totals, Value,
};

/// The weight that a cgroup's past activity keeps at each run.
const DECAY: f64 = 0.5;

/// A cgroup, or for the node one of its CPUs or devices.
type Scope = (Text, Option<u32>);

/// Times that the host reports for each selected cgroup, as they grew.
#[derive(Default)]
pub struct Clocks {
    /// Since the end of the run before.
    pub cpu: Map<Text, Duration>,
    /// During the run.
    pub throttled: Map<Text, Duration>,
}

#[derive(Default)]
struct Detail {
    totals: Totals,
    /// The values that the bounded label has taken.
    names: Vec<Text>,
    hot: Hot,
}

#[derive(Default)]
struct Book {
    shown: bool,
    details: BTreeMap<Option<u32>, Detail>,
}

/// What one run holds for one scope.
#[derive(Default)]
struct Share<'a> {
    rows: Vec<&'a NamedRow>,
    measures: Vec<&'a Measure>,
}

fn size(measure: &Measure) -> f64 {
    match &measure.value {
        Value::Number(number) => *number,
        Value::Histogram(histogram) => histogram.sum(),
    }
}

pub struct Publisher {
    name: Text,
    settings: Session,
    selection: Selection,
    limits: Limits,
    directory: Arc<Directory>,
    accounts: Accounts<Book>,
    budget: Budget,
    /// The series of the session as a whole.
    own: Totals,
    style: Option<Style>,
    /// The last run's end, profile and share of named samples.
    last: Option<(Instant, Option<Arc<Profile>>, Option<f64>)>,
    /// What opening the events found, and what the last run did.
    problems: [Vec<Problem>; 2],
    working: bool,
    paused: bool,
    exposed: Option<Instant>,
    /// The cgroups' blocks, and when they were made.
    blocks: Option<(Instant, Vec<Arc<Block>>)>,
    /// Whether the session has been tried yet.
    pub tried: bool,
    /// Gauges of a recording never grow old.
    pub lasting: bool,
}

impl Publisher {
    pub fn new(name: &str, directory: Arc<Directory>, settings: &Session, config: &Config) -> Self {
        let mut own = Totals::default();
        ["ok", "skipped", "failed"].into_iter().for_each(|result| {
            own.add(
                Family::Sessions,
                Labels::new(&[("session", name), ("result", result)]),
                0.0,
            )
        });
        Self {
            name: name.into(),
            settings: settings.clone(),
            selection: Selection::new(&config.cgroups, &settings.scope()),
            limits: config.limits.clone(),
            accounts: Accounts::new(directory.clone(), config.cgroups.linger.0),
            directory,
            budget: Budget::new(config.limits.new_series_per_hour),
            own,
            style: None,
            last: None,
            problems: Default::default(),
            working: false,
            paused: false,
            exposed: None,
            blocks: None,
            tried: false,
            lasting: false,
        }
    }

    /// Takes on new settings. The totals go on.
    pub fn configure(&mut self, settings: &Session, config: &Config) {
        let old = std::mem::replace(
            self,
            Self::new(&self.name.clone(), self.directory.clone(), settings, config),
        );
        (self.own, self.tried) = (old.own, old.tried);
        if old.settings.kind == settings.kind && settings.path.is_none() {
            (
                self.accounts,
                self.budget,
                self.style,
                self.last,
                self.working,
            ) = (old.accounts, old.budget, old.style, old.last, old.working);
            self.accounts.linger = config.cgroups.linger.0;
        } else {
            self.own.remove(Family::TscpuEvents);
        }
    }

    fn labels(&self) -> Labels {
        Labels::new(&[("session", &self.name)])
    }

    pub fn opened(&mut self, style: Style, problems: Vec<Problem>) {
        (self.style, self.working, self.tried) = (Some(style), true, true);
        self.problems[0] = problems;
    }

    pub fn pause(&mut self, paused: bool) {
        (self.paused, self.tried) = (paused, true);
    }

    /// Notes that the session is not running, and if a run was due, its result.
    pub fn idle(&mut self, result: Option<&str>, problem: Problem, working: bool) {
        result.inspect(|result| {
            self.own.add(
                Family::Sessions,
                self.labels().and(&[("result", result)]),
                1.0,
            )
        });
        self.own
            .dropped(&self.name, "failed_runs", (result == Some("failed")).into());
        (self.problems, self.working, self.tried) = ([vec![problem], Vec::new()], working, true);
    }

    /// The scopes that each leaf counts in. There are none for one that `cgroups` leaves out.
    fn scopes(&self, run: &Run) -> Vec<Vec<Scope>> {
        let (narrowed, node) = (self.settings.scope().cgroups.is_some(), Text::from("/"));
        let of_leaf = |leaf: &super::leaves::Leaf| {
            let owners = leaf
                .cgroup
                .as_ref()
                .map(|path| self.selection.owners(&self.directory, path))
                .unwrap_or_default();
            if narrowed && owners.is_empty() {
                return Vec::new();
            }
            let cgroups = owners
                .into_iter()
                .filter(|path| *path != node && self.settings.per(Per::Cgroup))
                .map(|path| (path, None));
            let whole = (!run.style.by_device).then(|| (node.clone(), None));
            cgroups
                .chain(whole)
                .chain(leaf.part.map(|part| (node.clone(), Some(part))))
                .collect()
        };
        run.leaves.iter().map(of_leaf).collect()
    }

    /// Chooses the busiest cgroups. One that is shown keeps its place until another is twice as busy.
    fn choose(&mut self, style: &Style, shares: &Map<Scope, Share>, clocks: &Clocks) {
        self.accounts
            .iter_mut()
            .for_each(|account| account.activity *= DECAY);
        for ((path, _), share) in shares
            .iter()
            .filter(|(scope, _)| scope.1.is_none() || style.by_device)
        {
            let weight = style.rankings.first().map(|_| {
                share
                    .rows
                    .iter()
                    .map(|row| row.weights[if style.blocking { 1 } else { SAMPLES }] as f64)
                    .sum()
            });
            self.accounts.entry(path).activity += weight.unwrap_or_else(|| {
                share
                    .measures
                    .iter()
                    .map(|measure| size(measure))
                    .sum::<f64>()
            });
        }
        clocks
            .throttled
            .iter()
            .filter(|(_, time)| !time.is_zero())
            .for_each(|(path, _)| _ = self.accounts.entry(path));
        let most = self
            .settings
            .busiest
            .or(style.busiest.filter(|_| !self.lasting))
            .unwrap_or(usize::MAX)
            .min(self.limits.cgroups);
        let mut live: Vec<_> = self
            .accounts
            .iter_mut()
            .filter(|account| !account.is_gone() || account.activity > 0.0 && !account.data.shown)
            .collect();
        live.sort_by_cached_key(|account| {
            let activity = account.activity * if account.data.shown { 2.0 } else { 1.0 };
            (
                &*account.owner.path != "/",
                std::cmp::Reverse(activity.to_bits()),
                account.owner.path.clone(),
            )
        });
        live.into_iter()
            .enumerate()
            .for_each(|(rank, account)| account.data.shown = rank <= most);
    }

    fn add_measures(detail: &mut Detail, labels: &Labels, share: &mut Share, run: &Run) {
        // The largest come first, so that they get the bounded names.
        share.measures.sort_by(|a, b| size(b).total_cmp(&size(a)));
        for measure in &share.measures {
            let mut own = measure.labels.clone();
            if let Some((key, most)) = run.style.bounded
                && let Some(name) = own
                    .get(key)
                    .map(Text::from)
                    .filter(|name| !detail.names.contains(name))
            {
                if detail.names.len() < most {
                    detail.names.push(name)
                } else {
                    own = Labels::new(&[(key, Function::OTHER)])
                }
            }
            detail.totals.merge(
                measure.family,
                labels.pairs().iter().chain(own.pairs()).cloned().collect(),
                &measure.value,
                run.start,
            );
        }
        for family in run
            .style
            .zeroed
            .iter()
            .filter(|_| !share.measures.is_empty())
        {
            detail
                .totals
                .merge(*family, labels.clone(), &Value::Number(0.0), run.start);
        }
    }

    fn add_details(
        &mut self,
        run: &Run,
        named: &Named,
        clocks: &Clocks,
        mut shares: Map<Scope, Share>,
    ) {
        let watched: Vec<_> = named
            .functions
            .iter()
            .map(|function| {
                self.settings
                    .watch
                    .iter()
                    .any(|glob| glob.matches(&function.name))
            })
            .collect();
        let stacks = self.settings.stacks() && named.rows.iter().any(|row| row.stack.len() > 1);
        let round = Round {
            settings: &self.settings,
            style: &run.style,
            named,
            watched: &watched,
            stacks,
            exposed: self.exposed,
        };
        let session = self.labels();
        shares
            .keys()
            .filter(|scope| scope.1.is_some())
            .for_each(|(path, part)| {
                _ = self
                    .accounts
                    .entry(path)
                    .data
                    .details
                    .entry(*part)
                    .or_default()
            });
        let mut accounts: Vec<_> = self.accounts.iter_mut().collect();
        // If the budget of new series runs out, the busiest have had their turn.
        accounts.sort_by(|a, b| b.activity.total_cmp(&a.activity));
        for account in accounts.into_iter().filter(|account| account.data.shown) {
            let (path, gone) = (&account.owner.path, account.is_gone());
            account.data.details.entry(None).or_default();
            for (part, detail) in &mut account.data.details {
                let labels = part_labels(&session, &run.style, *part);
                let mut share = shares.remove(&(path.clone(), *part)).unwrap_or_default();
                Self::add_measures(detail, &labels, &mut share, run);
                let clock = |times: &Map<Text, Duration>| {
                    times
                        .get(path)
                        .filter(|_| part.is_none())
                        .map(Duration::as_secs_f64)
                };
                if let Some(time) = clock(&clocks.throttled) {
                    detail.totals.merge(
                        Family::RunqueueThrottled,
                        labels.clone(),
                        &Value::Number(time),
                        run.start,
                    );
                }
                let old = gone
                    .then(|| std::mem::take(&mut detail.hot.gauges))
                    .filter(|_| share.rows.is_empty());
                detail.hot.update(
                    &round,
                    &labels,
                    &share.rows,
                    clock(&clocks.cpu),
                    &mut self.budget,
                );
                detail.hot.gauges.extend(old.into_iter().flatten());
            }
        }
    }

    /// Takes in a finished run.
    pub fn add(&mut self, run: &Run, named: Named, clocks: &Clocks) {
        self.budget.refill(self.limits.new_series_per_hour);
        self.accounts.refresh(self.limits.cgroups);
        let (scopes, mut shares) = (self.scopes(run), Map::<Scope, Share>::default());
        for row in &named.rows {
            scopes[row.leaf as usize]
                .iter()
                .for_each(|scope| shares.entry(scope.clone()).or_default().rows.push(row));
        }
        for measure in &run.measures {
            match measure.leaf {
                Some(leaf) => scopes[leaf as usize].iter().for_each(|scope| {
                    shares
                        .entry(scope.clone())
                        .or_default()
                        .measures
                        .push(measure)
                }),
                None => self.own.merge(
                    measure.family,
                    self.labels()
                        .pairs()
                        .iter()
                        .chain(measure.labels.pairs())
                        .cloned()
                        .collect(),
                    &measure.value,
                    run.start,
                ),
            }
        }
        self.accounts.entry(&"/".into());
        self.choose(&run.style, &shares, clocks);
        self.add_details(run, &named, clocks, shares);
        for (family, amount) in [
            (Family::SessionSamples, run.tally.samples as f64),
            (Family::SessionActiveSeconds, run.duration.as_secs_f64()),
        ] {
            self.own
                .merge(family, self.labels(), &Value::Number(amount), run.start);
        }
        self.own.add(
            Family::Sessions,
            self.labels().and(&[("result", "ok")]),
            1.0,
        );
        let churn = ("new_series_limit", std::mem::take(&mut self.budget.refused));
        run.tally
            .dropped
            .iter()
            .map(|(reason, count)| (*reason, *count))
            .chain([churn])
            .for_each(|(reason, count)| self.own.dropped(&self.name, reason, count));
        let Named {
            functions,
            frames,
            rows,
            problems,
            ..
        } = named;
        let profile = run.style.rankings.first().map(|ranking| {
            let row = |row: NamedRow| {
                let (cgroup, samples, weight) = (
                    run.leaves[row.leaf as usize].cgroup.clone(),
                    row.weights[SAMPLES],
                    row.weights[ranking.column],
                );
                Row {
                    cgroup,
                    stack: row.stack,
                    own: row.own,
                    samples,
                    weight,
                }
            };
            let rows = rows
                .into_iter()
                .filter(|row| !scopes[row.leaf as usize].is_empty())
                .map(row)
                .collect();
            Arc::new(Profile {
                session: self.name.clone(),
                weight: ranking.weight,
                start: run.start,
                duration: run.duration,
                functions,
                frames,
                rows,
            })
        });
        self.last = Some((
            Instant::now(),
            profile.clone(),
            profile.and_then(|profile| profile.named_ratio()),
        ));
        self.problems = [
            Vec::new(),
            run.problems.iter().cloned().chain(problems).collect(),
        ];
        (self.style, self.working, self.tried, self.blocks) =
            (Some(run.style.clone()), true, true, None);
    }

    fn cgroup_blocks(&mut self, fresh: bool) -> Vec<Arc<Block>> {
        let early = self.accounts.refresh(self.limits.cgroups);
        self.own
            .dropped(&self.name, "lingering_limit", early as u64);
        let (Some(style), session, total) =
            (&self.style, self.labels(), self.accounts.total_activity())
        else {
            return Vec::new();
        };
        let block = |account: &crate::identity::Account<Book>| {
            let mut series = Vec::new();
            for (part, detail) in &account.data.details {
                series.extend(
                    detail
                        .totals
                        .series()
                        .chain(detail.hot.counters(&part_labels(&session, style, *part))),
                );
                series.extend(detail.hot.gauges.iter().filter(|_| fresh).cloned());
            }
            // A kind that covers every cgroup ranks with the counts.
            account.block(
                if style.busiest.is_none() {
                    Tier::Counts
                } else {
                    Tier::Detail
                },
                total,
                series,
            )
        };
        self.accounts
            .iter()
            .filter(|account| account.data.shown)
            .map(block)
            .collect()
    }

    /// `exposed` says that the series go to a store, which then has seen the new counters at 0.
    pub fn report(&mut self, exposed: bool) -> Report {
        let fresh = self
            .last
            .as_ref()
            .is_some_and(|last| self.lasting || last.0.elapsed() < 3 * self.settings.every());
        if self
            .blocks
            .as_ref()
            .is_none_or(|(made, _)| made.elapsed() > Duration::from_secs(1))
        {
            self.blocks = Some((Instant::now(), self.cgroup_blocks(fresh)));
        }
        self.exposed = if exposed {
            Some(Instant::now())
        } else {
            self.exposed
        };
        let (mut series, last): (Vec<_>, _) = (
            self.own.series().collect(),
            self.last.as_ref().filter(|_| fresh),
        );
        series.extend(
            last.and_then(|last| last.2)
                .map(|ratio| Series::gauge(Family::SessionNamed, self.labels(), ratio)),
        );
        let kind = self.settings.kind.word();
        if let Some(style) = &self.style {
            let labels = self.labels().and(&[
                ("kind", kind),
                ("mechanism", style.mechanism),
                ("event", &style.event),
            ]);
            series.push(Series::gauge(Family::SessionInfo, labels, 1.0));
            series.extend(
                style.period.map(|period| {
                    Series::gauge(Family::SessionPeriod, self.labels(), period as f64)
                }),
            );
        }
        let mut blocks = self
            .blocks
            .as_ref()
            .map(|blocks| blocks.1.clone())
            .unwrap_or_default();
        blocks.push(Arc::new(Block::unowned(Tier::Health, series)));
        Report {
            source: self.source(),
            blocks,
            profile: last.and_then(|last| last.1.clone()),
        }
    }

    pub fn source(&self) -> Source {
        let mut problems = if self.paused {
            vec![Problem::paused()]
        } else {
            self.problems[0].clone()
        };
        problems.extend(
            self.problems[1]
                .iter()
                .filter(|problem| !self.paused && !self.problems[0].contains(problem))
                .cloned(),
        );
        let kind = self.settings.kind.word();
        let detail = self.style.as_ref().map_or(kind.to_owned(), |style| {
            format!("{kind}: {} by {}", style.event, style.mechanism)
        });
        // A folder that cannot be read yields nothing, though its session is open.
        let unread = self.settings.path.is_some()
            && problems
                .iter()
                .any(|problem| problem.state == State::Failed);
        Source::new(
            "session",
            self.name.clone(),
            self.working && !unread,
            detail,
            problems,
        )
    }
}

fn part_labels(session: &Labels, style: &Style, part: Option<u32>) -> Labels {
    part.map_or(session.clone(), |part| {
        session.and(&[(
            if style.by_device { "device" } else { "cpu" },
            &part.to_string(),
        )])
    })
}
