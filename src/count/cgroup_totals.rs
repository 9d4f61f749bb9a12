//! A group's totals for each cgroup, and which of them are published.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::counts::{Counts, Formulas, Moment};
use super::exact_time::{CpuTimes, ExactTime};
use super::fit::Part;
use crate::config::Config;
use crate::identity::{Account, Accounts, Directory, Selection};
use crate::model::{Attr, Block, Family, Flag, Labels, Problem, Text, Tier};

/// The time in which a cgroup's activity fades to 1/e.
const ACTIVITY_FADE: Duration = Duration::from_secs(60);
/// A published cgroup keeps its place until another is this many times as busy.
const INCUMBENT_ADVANTAGE: f64 = 2.0;
/// Past `limits.cgroups`, this many cgroups keep their totals unpublished. As many again may arrive in one interval.
const MAX_UNPUBLISHED: usize = 1024;

#[derive(Clone, Copy, Default, PartialEq)]
enum Visibility {
    #[default]
    Unpublished,
    Published,
    /// Its events are closed, for lack of room. Its totals stay, so that they do not fall if it comes back.
    Hidden,
}

#[derive(Default)]
struct CgroupCounts {
    counts: Counts,
    visibility: Visibility,
}

/// What the series of one interval are made from.
pub struct Publication<'a> {
    /// The labels of each of the group's events.
    pub event_labels: &'a [Labels],
    pub formulas: &'a Formulas,
    /// Whether the root cgroup's formulas come from the CPUs' totals instead.
    pub has_node_totals: bool,
    pub interval_start: Moment,
    pub now: Moment,
}

#[derive(Default)]
pub struct Published {
    pub blocks: Vec<Arc<Block>>,
    /// Cgroups that exist, but that a limit keeps from being counted or published.
    pub over_limit: u64,
    /// Cgroups that are gone, and whose totals went before `linger` was over.
    pub retired_early: u64,
}

pub struct CgroupTotals {
    directory: Arc<Directory>,
    accounts: Accounts<CgroupCounts>,
    /// `limits.cgroups`.
    limit: usize,
    /// [`Directory::generation`] when the interval began. `None` once something else has let more cgroups count.
    generation: Option<u64>,
    /// Cgroups that found no room in this interval.
    refused: u64,
    is_over_limit: bool,
    selection: Option<Selection>,
    exact_time: Option<ExactTime>,
}

impl CgroupTotals {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self {
            accounts: Accounts::new(directory.clone(), Duration::ZERO),
            directory,
            limit: 0,
            generation: None,
            refused: 0,
            is_over_limit: false,
            selection: None,
            exact_time: None,
        }
    }

    pub fn configure(&mut self, selection: &Selection, config: &Config) {
        self.accounts.select(selection);
        self.selection = Some(selection.clone());
        self.accounts.linger = config.cgroups.linger.0;
        self.limit = config.limits.cgroups;
        self.generation = None;
    }

    pub fn clear(&mut self) {
        self.accounts.clear();
    }

    pub fn counts_mut(&mut self) -> impl Iterator<Item = &mut Counts> {
        let accounts = self.accounts.iter_mut();
        accounts.map(|account| &mut account.data.counts)
    }

    /// `busy` is the time for which the cgroup ran, in nanoseconds.
    pub fn add(&mut self, path: &Text, part: &Part, values: &[f64], busy: u64, start: Moment) {
        if let Some(account) = self.account(path) {
            account.activity += busy as f64;
            account.data.counts.add(part, values, start);
        }
    }

    /// `None` if there is no room for another.
    fn account(&mut self, path: &Text) -> Option<&mut Account<CgroupCounts>> {
        let max_accounts = self.limit.saturating_add(2 * MAX_UNPUBLISHED);
        if self.accounts.count() >= max_accounts && self.accounts.get_mut(path).is_none() {
            self.refused += 1;
            return None;
        }
        let account = self.accounts.entry(path);
        // It may have been made, named or selected at any time in this interval.
        if account.data.counts.is_empty() && self.generation != Some(self.directory.generation()) {
            account.data.counts.mark_gap();
        }
        Some(account)
    }

    /// Settles the totals, and returns the CPU times that they stand at.
    fn settle(&mut self) -> Option<CpuTimes> {
        for counts in self.counts_mut() {
            counts.settle();
        }
        Some(CpuTimes::read(&self.directory, self.selection.as_ref()?))
    }

    /// Notes that a part rests on some CPU. All that it counted before its rest must have been added.
    pub fn note_rest(&mut self, part: &Part) {
        let is_plain = |attr: &Attr| !attr.has(Flag::ExcludeUser) && !attr.has(Flag::ExcludeKernel);
        let counters = part.counters.iter().filter(|_| part.cpus.is_none());
        let clocks = counters.filter(|counter| counter.attr.is_clock() && is_plain(&counter.attr));
        for clock in clocks {
            if self.exact_time.is_none() {
                self.exact_time = self.settle().map(|times| ExactTime {
                    clocks: BTreeSet::new(),
                    times,
                    has_rested_in_interval: true,
                });
            }
            if let Some(exact) = &mut self.exact_time {
                exact.clocks.insert(clock.event);
                exact.has_rested_in_interval = true;
            }
        }
    }

    /// Puts the kernel's CPU times in place of what the clocks were estimated at. With `is_last`, that ends.
    pub fn correct_clocks(&mut self, interval_start: Moment, is_last: bool) {
        let (Some(mut exact), Some(selection)) = (self.exact_time.take(), &self.selection) else {
            return;
        };
        let times = CpuTimes::read(&self.directory, selection);
        for (path, growth) in times.growth_since(&exact.times) {
            if (!growth.is_zero() || self.accounts.get_mut(path).is_some())
                && let Some(account) = self.account(path)
                && account.data.visibility != Visibility::Hidden
            {
                for clock in &exact.clocks {
                    let counts = &mut account.data.counts;
                    counts.correct(*clock, growth.as_nanos() as f64, interval_start);
                }
            }
        }
        if std::mem::take(&mut exact.has_rested_in_interval) && !is_last {
            for counts in self.counts_mut() {
                counts.settle();
            }
            self.exact_time = Some(ExactTime { times, ..exact });
        }
    }

    /// Notes that a cgroup is counted from now on, by events of its own.
    pub fn opened(&mut self, path: &str) {
        self.generation = None;
        if let Some(account) = self.accounts.get_mut(path) {
            account.data.counts.mark_gap();
            if account.data.visibility == Visibility::Hidden {
                account.data.visibility = Visibility::Unpublished;
            }
        }
    }

    /// Notes that some counts of this interval went to no cgroup.
    pub fn mark_gap(&mut self) {
        self.generation = None;
        for counts in self.counts_mut() {
            counts.mark_gap();
        }
    }

    /// Stops publishing a cgroup that is selected but not counted.
    pub fn hide(&mut self, path: &str) {
        if let Some(account) = self.accounts.get_mut(path) {
            account.data.visibility = Visibility::Hidden;
        }
    }

    pub fn unhide_all(&mut self) {
        for account in self.accounts.iter_mut() {
            if account.data.visibility == Visibility::Hidden {
                account.data.visibility = Visibility::Unpublished;
            }
        }
    }

    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        if self.is_over_limit {
            problems.push(Problem::degraded(
                "more cgroups run than limits.cgroups allows; the busiest are kept",
                "raise it, or select fewer",
            ));
        }
        if self.directory.tree.unlisted() > 0 {
            problems.push(Problem::degraded(
                "the node has more cgroups than the agent lists; those in the most crowded subtrees are left out",
                "set cgroup.max.descendants on the workload that makes them",
            ));
        }
        problems
    }

    /// Ends the interval. At most `limits.cgroups` are published: the busiest, and then those that linger.
    pub fn publish(&mut self, publication: &Publication) -> Published {
        self.correct_clocks(publication.interval_start, false);
        let mut published = Published {
            blocks: Vec::new(),
            over_limit: std::mem::take(&mut self.refused),
            retired_early: self.accounts.refresh(self.limit) as u64,
        };
        let total_activity = self.accounts.total_activity();
        let length = publication.now.instant - publication.interval_start.instant;
        let fade = (-length.div_duration_f64(ACTIVITY_FADE)).exp();
        let mut accounts: Vec<_> = self.accounts.iter_mut().collect();
        if accounts.len() > self.limit {
            accounts.sort_by_cached_key(|account| rank(account));
        }
        let mut evicted = Vec::new();
        for (place, account) in accounts.into_iter().enumerate() {
            if account.is_gone() {
                account.data.counts.mark_gap();
            }
            if account.data.visibility != Visibility::Hidden {
                if place < self.limit {
                    account.data.visibility = Visibility::Published;
                    let block = block(account, publication, total_activity);
                    published.blocks.push(block);
                } else {
                    account.data.visibility = Visibility::Unpublished;
                    published.over_limit += u64::from(!account.is_gone());
                }
            }
            if place >= self.limit.saturating_add(MAX_UNPUBLISHED) {
                published.retired_early += u64::from(account.is_gone());
                evicted.push(account.owner.path.clone());
            }
            account.activity *= fade;
        }
        for path in evicted {
            self.accounts.remove(&path);
        }
        self.is_over_limit = published.over_limit > 0;
        self.generation = Some(self.directory.generation());
        published
    }
}

/// Sorts accounts by their claim to be published, the strongest first.
fn rank(account: &Account<CgroupCounts>) -> impl Ord + use<> {
    let activity = match account.data.visibility {
        Visibility::Published => account.activity * INCUMBENT_ADVANTAGE,
        Visibility::Unpublished | Visibility::Hidden => account.activity,
    };
    let is_hidden = account.data.visibility == Visibility::Hidden;
    // The bits of floats that are not negative sort as the floats do.
    (is_hidden, account.is_gone(), Reverse(activity.to_bits()))
}

fn block(
    account: &mut Account<CgroupCounts>,
    publication: &Publication,
    total_activity: f64,
) -> Arc<Block> {
    let node_has_formulas = &*account.owner.path == "/" && publication.has_node_totals;
    let has_formulas = !account.is_gone() && !node_has_formulas;
    let most = publication.event_labels.len() + publication.formulas.list.len();
    let mut series = Vec::with_capacity(most);
    let labels = publication.event_labels.iter().cloned();
    let counts = &mut account.data.counts;
    counts.push_counters(Family::CgroupEvents, labels, &mut series);
    if has_formulas {
        counts.push_derived(publication.formulas, &[], publication.now, &mut series);
    }
    account.block(Tier::Counts, total_activity, series)
}

#[cfg(test)]
mod tests {
    use std::time::{Instant, SystemTime};

    use super::*;
    use crate::config::Scope;
    use crate::count::fit::Counter;
    use crate::events::Home;
    use crate::host::Tree;

    #[test]
    fn any_number_of_cgroups_takes_bounded_totals_and_the_busiest_is_published() {
        let tree = Tree::new(Err(Problem::unsupported("a recording", "none")));
        let mut totals = CgroupTotals::new(Arc::new(Directory::new(Arc::new(tree))));
        let config = Config::parse("cgroups: {include: '/*'}\nlimits: {cgroups: 1}").unwrap();
        totals.configure(&Selection::new(&config.cgroups, &Scope::default()), &config);
        let part = Part {
            counters: vec![Counter {
                event: 0,
                attr: Attr::default(),
                scale: 1.0,
            }],
            home: Home::Anywhere,
            cpus: None,
        };
        let now = Moment {
            instant: Instant::now(),
            wall: SystemTime::now(),
            counted: Duration::ZERO,
        };
        for round in 1..4 {
            totals.add(
                &format!("/busy-{round}").into(),
                &part,
                &[1.0],
                10 << (2 * round),
                now,
            );
            for index in 0..10_000 {
                totals.add(&format!("/{round}-{index}").into(), &part, &[1.0], 1, now);
            }
            assert_eq!(totals.accounts.count(), 1 + 2 * MAX_UNPUBLISHED);
            let published = totals.publish(&Publication {
                event_labels: &[Labels::default()],
                formulas: &Formulas::default(),
                has_node_totals: false,
                interval_start: now,
                now,
            });
            assert!(published.over_limit >= 10_000);
            assert_eq!(published.blocks.len(), 1);
            let owner = published.blocks[0].owner.as_ref().unwrap();
            assert_eq!(*owner.path, format!("/busy-{round}"));
        }
    }
}
