//! All cgroups of one session: which are shown, within the limits, and when they retire.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cgroup::{CgroupSeries, Gauges, Update, Visibility};
use super::cpu_seconds::CpuSeconds;
use super::measures;
use super::scopes::{NODE, Portion, Portions, Scopes};
use super::top::NewSeriesBudget;
use crate::config::Limits;
use crate::identity::{Account, Accounts, Directory};
use crate::model::{
    Block, CgroupClock, ClockGrowth, FinishedRun, Map, Method, Processors, Shortfall, Text, Tier,
};

/// The weight that a cgroup's past activity keeps at each run.
const DECAY: f64 = 0.5;
/// A cgroup that is shown keeps its place until another is this many times as busy.
const SHOWN_ADVANTAGE: f64 = 2.0;
/// It is a problem if a cgroup with this share of all activity is hidden. To hide idle ones is what `busiest` is for.
const BUSY_SHARE: f64 = 0.05;

/// How much a session may show.
pub struct Room<'a> {
    pub limits: &'a Limits,
    /// How many cgroups are shown, besides the node.
    pub busiest: usize,
    /// What `limits.series` leaves for these cgroups.
    pub lines: usize,
}

/// Hands out the [`Room`] to one cgroup after another, the busiest first.
struct RoomLeft<'a> {
    room: &'a Room<'a>,
    /// `None` once a cgroup has not fitted.
    lines: Option<usize>,
    shortfall: Shortfall,
}

impl RoomLeft<'_> {
    /// `share` is the cgroup's part of all activity, if the run has samples of it.
    fn visibility(&mut self, rank: usize, share: Option<f64>) -> Visibility {
        let (visibility, reason, remedy) = if rank > self.room.limits.cgroups {
            let remedy = "raise `limits.cgroups`, or select fewer cgroups";
            (Visibility::TooMany, "cgroup_limit", remedy)
        } else if rank > self.room.busiest {
            let remedy = "raise the session's `busiest`";
            (Visibility::NotBusiest, "busiest_limit", remedy)
        } else {
            return Visibility::Shown;
        };
        if share.is_some() {
            self.shortfall.dropped.add(reason, 1);
        }
        if share > Some(BUSY_SHARE) {
            let cause =
                "a busy cgroup has no functions or histograms of its own, since others are busier";
            self.shortfall.complain(cause, remedy);
        }
        visibility
    }

    /// Returns false if too few are left.
    fn take_lines(&mut self, wanted: usize) -> bool {
        if wanted == 0 {
            return true;
        }
        self.lines = self.lines.and_then(|left| left.checked_sub(wanted));
        if self.lines.is_none() {
            self.shortfall.dropped.add("series_limit", wanted as u64);
            self.shortfall.complain(
                "some cgroups have no functions or histograms of their own, to stay within `limits.series`",
                "raise `limits.series`, or lower `top` or `busiest`",
            );
        }
        self.lines.is_some()
    }
}

/// A kind that covers every cgroup ranks with the counts.
fn tier(method: &Method) -> Tier {
    match method.busiest {
        Some(_) => Tier::Detail,
        None => Tier::Counts,
    }
}

fn activity(method: &Method, portion: &Portion) -> f64 {
    if method.rankings.is_empty() {
        let weights = portion.measures.iter().map(|one| measures::weight(one));
        return weights.sum();
    }
    let weights = portion.stacks.iter().map(|samples| samples.weights);
    weights
        .map(|weights| weights[method.activity_column] as f64)
        .sum()
}

fn has_ended(account: &Account<CgroupSeries>) -> bool {
    account.is_gone() || account.data.deselected.is_some()
}

/// The node comes first, and then the busiest.
fn sort_by_activity(accounts: &mut [&mut Account<CgroupSeries>]) {
    accounts.sort_by_cached_key(|account| {
        let advantage = match account.data.visibility {
            Visibility::Shown => SHOWN_ADVANTAGE,
            _ => 1.0,
        };
        // The bits of floats that are not negative sort as the floats do.
        let busiest_first = Reverse((account.activity * advantage).abs().to_bits());
        let path = account.owner.path.clone();
        (&*path != NODE, busiest_first, path)
    });
}

pub struct AllCgroups {
    directory: Arc<Directory>,
    accounts: Accounts<CgroupSeries>,
    budget: NewSeriesBudget,
}

impl AllCgroups {
    pub fn new(directory: Arc<Directory>, linger: Duration, limits: &Limits, now: Instant) -> Self {
        Self {
            accounts: Accounts::new(directory.clone(), linger),
            directory,
            budget: NewSeriesBudget::new(limits.new_series_per_hour, now),
        }
    }

    /// Notes which cgroups the config selects now, and how long the others stay.
    pub fn select(&mut self, scopes: &Scopes, linger: Duration, now: Instant) {
        self.accounts.linger = linger;
        for account in self.accounts.iter_mut() {
            if scopes.publishes(&self.directory, &account.owner.path) {
                account.data.deselected = None;
            } else {
                account.data.deselected.get_or_insert(now);
            }
        }
    }

    /// Follows removals and new names, and retires the cgroups that have lingered. Returns how many went early.
    pub fn retire(&mut self, most_lingering: usize, now: Instant) -> usize {
        let linger = self.accounts.linger;
        let mut expired = Vec::new();
        for account in self.accounts.iter() {
            let deselected = account.data.deselected;
            if deselected.is_some_and(|since| now - since >= linger) {
                expired.push(account.owner.path.clone());
            }
        }
        for path in expired {
            self.accounts.remove(&path);
        }
        self.accounts.refresh(most_lingering)
    }

    pub fn count(&self) -> usize {
        self.accounts.iter().count()
    }

    /// Opens an account for each cgroup that the run has anything for, and updates how busy each is.
    fn weigh(&mut self, run: &FinishedRun, scopes: &Scopes, cgroups: &Map<Text, Portions>) {
        for account in self.accounts.iter_mut() {
            account.activity *= DECAY;
        }
        for (path, portions) in cgroups {
            let account = self.accounts.entry(path);
            account.data.deselected = None;
            for (processor, portion) in portions {
                if processor.is_none() || run.method.processors == Processors::Devices {
                    account.activity += activity(&run.method, portion);
                }
            }
        }
        for (path, growth) in &run.cgroup_times.cgroups {
            if *growth != ClockGrowth::default() && scopes.publishes(&self.directory, path) {
                self.accounts.entry(path);
            }
        }
    }

    /// Returns what there was no room for.
    pub fn add(&mut self, update: &Update, scopes: &Scopes, room: &Room) -> Shortfall {
        let run = update.run;
        let mut cgroups = scopes.roll_up(&self.directory, run);
        self.weigh(run, scopes, &cgroups);
        let window_runs = update.window.iter().flat_map(|window| window.runs);
        let mut window =
            Vec::from_iter(window_runs.map(|run| scopes.roll_up(&self.directory, run)));
        self.budget
            .refill(room.limits.new_series_per_hour, update.now.instant);
        let total_activity = self.accounts.total_activity();
        let mut accounts: Vec<_> = self.accounts.iter_mut().collect();
        // What has ended keeps its last values, unless the run still has samples of it.
        accounts.retain(|account| !has_ended(account) || cgroups.contains_key(&account.owner.path));
        // If the new series or the lines run out, the busiest have had their turn.
        sort_by_activity(&mut accounts);
        let mut lines = room.lines;
        if let Some(CgroupClock::Cpu(_)) = run.method.clock {
            let published = accounts.len().min(room.limits.cgroups.saturating_add(1));
            lines = lines.saturating_sub(published * CpuSeconds::REMAINDER_LINES);
        }
        let mut left = RoomLeft {
            room,
            lines: Some(lines),
            shortfall: Shortfall::default(),
        };
        let mut rank = 0;
        for account in accounts {
            let path = &account.owner.path;
            if &**path != NODE {
                rank += 1;
            }
            let portions = cgroups.remove(path);
            let growth = run.cgroup_times.cgroups.get(path).copied();
            let share = portions.as_ref().map(|_| account.activity / total_activity);
            // The snapshot sheds what has ended before anything else, and the counts' tier last.
            let is_limited = tier(&run.method) == Tier::Detail && !has_ended(account);
            account.data.visibility = left.visibility(rank, share);
            let mut portions = portions.unwrap_or_default();
            for (index, of_run) in window.iter_mut().enumerate() {
                for (processor, portion) in of_run.remove(path).unwrap_or_default() {
                    let by_run = &mut portions.entry(processor).or_default().window_stacks;
                    by_run.resize_with(index, Vec::new);
                    by_run.push(portion.stacks);
                }
            }
            let take_lines = |wanted| !is_limited || left.take_lines(wanted);
            account
                .data
                .add(update, portions, growth, &mut self.budget, take_lines);
        }
        let refusals = self.budget.take_refusals();
        left.shortfall.dropped.add("new_series_limit", refusals);
        left.shortfall
    }

    pub fn blocks(&self, method: &Method, gauges: Gauges) -> Vec<Arc<Block>> {
        let total_activity = self.accounts.total_activity();
        let mut blocks = Vec::new();
        for account in self.accounts.iter() {
            let cgroup = &account.data;
            let by_tier = [
                (tier(method), cgroup.detail_series(gauges)),
                (Tier::Counts, cgroup.remainder_series()),
            ];
            for (tier, series) in by_tier {
                let tier = cgroup.deselected.map_or(tier, |_| Tier::Lingering);
                if !series.is_empty() {
                    blocks.push(account.block(tier, total_activity, series));
                }
            }
        }
        blocks
    }
}
