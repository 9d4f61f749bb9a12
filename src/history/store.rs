//! The intervals of all sessions, within one budget of bytes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::Interval;
use super::compact::CompactRun;
use super::disclose::disclose;
use super::merged_tables::Addresses;
use crate::config::{self, Config, Session};
use crate::host::Tree;
use crate::identity::Directory;
use crate::model::{Counts, FinishedRun, Map, Owner, SampleOwner, Text};
use crate::series::Scopes;

/// One run may take one part in so many of the memory. A merged interval may take less, so that many fit.
const PARTS_FOR_RUN: usize = 8;
const PARTS_FOR_MERGED: usize = 32;
const PARTS_FOR_CGROUPS: usize = 16;
/// A stack with its weights seldom compresses to less.
const LEAST_PACKED_STACK_BYTES: usize = 12;
/// Past this, a session's intervals are merged however small they are. It bounds the time that a request takes.
const MAX_INTERVALS: usize = 512;

#[derive(Clone)]
pub struct SessionHistory {
    pub scopes: Scopes,
    /// The time that its gauges describe, if that is more than the last run.
    window: Option<Duration>,
    /// The oldest first.
    pub intervals: Vec<Arc<Interval>>,
}

impl SessionHistory {
    fn bytes(&self) -> usize {
        self.intervals.iter().map(|one| one.bytes()).sum()
    }

    /// The intervals of the last run, or of the session's window.
    pub fn latest(&self) -> &[Arc<Interval>] {
        let Some(last) = self.intervals.last() else {
            return &[];
        };
        let is_too_old = |one: &Arc<Interval>| {
            let age = last.time.end().duration_since(one.time.end());
            age.unwrap_or_default() + one.time.duration / 2 >= self.window.unwrap_or_default()
        };
        let earlier = &self.intervals[..self.intervals.len() - 1];
        let first = earlier
            .iter()
            .rposition(is_too_old)
            .map_or(0, |old| old + 1);
        &self.intervals[first..]
    }

    /// The first of the two neighbours that are shortest for their age. So the resolution falls evenly with age.
    fn pair_to_merge(&self, now: SystemTime) -> Option<usize> {
        let seconds = |from: SystemTime, until: SystemTime| {
            until.duration_since(from).unwrap_or_default().as_secs_f64()
        };
        let pairs = self.intervals.windows(2).enumerate();
        let pairs = pairs.filter(|(_, pair)| pair[0].method.is_like(&pair[1].method));
        let costs = pairs.map(|(index, pair)| {
            let (start, end) = (pair[0].time.start, pair[1].time.end());
            (index, seconds(start, end) / (seconds(end, now) + 1.0))
        });
        let (index, _) = costs.min_by(|(_, a), (_, b)| a.total_cmp(b))?;
        Some(index)
    }

    /// Has one interval less afterwards. Returns false if one was lost.
    fn shrink(&mut self, now: SystemTime, max_bytes: usize) -> bool {
        let Some(index) = self.pair_to_merge(now) else {
            self.intervals.remove(0);
            return false;
        };
        let next = self.intervals.remove(index + 1);
        self.intervals[index] = Arc::new(self.intervals[index].joined(&next, max_bytes));
        true
    }
}

/// What the history holds at one moment.
#[derive(Clone, Default)]
pub struct Contents {
    pub sessions: BTreeMap<Text, SessionHistory>,
    /// The selected cgroups that were sampled, with the labels that they had then.
    pub cgroups: Vec<Arc<Owner>>,
}

impl Contents {
    /// Adds a recording's one run.
    pub fn add_recording(&mut self, name: &str, scopes: Scopes, run: &FinishedRun) {
        let directory = Directory::new(Arc::new(Tree::of_recording()));
        let run = disclose(CompactRun::of(run), Addresses::Kept, &scopes, &directory);
        let session = SessionHistory {
            scopes,
            window: None,
            intervals: vec![Arc::new(Interval::within(run, usize::MAX))],
        };
        self.sessions.insert(name.into(), session);
    }
}

struct SeenCgroup {
    owner: Arc<Owner>,
    last_seen: SystemTime,
}

impl SeenCgroup {
    fn bytes(&self) -> usize {
        self.owner.bytes()
    }
}

pub struct History {
    directory: Arc<Directory>,
    settings: config::History,
    sessions: BTreeMap<Text, SessionHistory>,
    cgroups: Map<Text, SeenCgroup>,
    /// The intervals that went before their time.
    pub lost: u64,
}

impl History {
    pub fn new(directory: Arc<Directory>) -> Self {
        Self {
            directory,
            settings: config::History::default(),
            sessions: BTreeMap::new(),
            cgroups: Map::default(),
            lost: 0,
        }
    }

    fn memory(&self) -> usize {
        self.settings.memory.0.try_into().unwrap_or(usize::MAX)
    }

    /// A session that keeps its name keeps its history, without what the config now excludes.
    pub fn configure(&mut self, config: &Config, sessions: &[(Text, Session)], now: SystemTime) {
        self.settings = config.history;
        let mut before = std::mem::take(&mut self.sessions);
        let mut has_new_scopes = false;
        for (name, settings) in sessions {
            let mut session = SessionHistory {
                scopes: Scopes::new(&config.cgroups, settings),
                window: settings.window(),
                intervals: Vec::new(),
            };
            match before.remove(name) {
                Some(old) if old.scopes == session.scopes => session.intervals = old.intervals,
                Some(old) => {
                    has_new_scopes = true;
                    for interval in old.intervals {
                        let run = disclose(
                            interval.run(),
                            Addresses::Kept,
                            &session.scopes,
                            &self.directory,
                        );
                        let interval = Interval::within(run, usize::MAX);
                        session.intervals.push(Arc::new(interval));
                    }
                }
                None => {}
            }
            self.sessions.insert(name.clone(), session);
        }
        if has_new_scopes || !before.is_empty() {
            self.cgroups.retain(|path, _| {
                let mut sessions = self.sessions.values();
                sessions.any(|session| session.scopes.publishes(&self.directory, path))
            });
        }
        self.fit(now);
    }

    fn note_cgroups(&mut self, name: &str, owners: &[SampleOwner], now: SystemTime) {
        let scopes = &self.sessions[name].scopes;
        for owner in owners {
            let Some(path) = scopes.nearest(&self.directory, owner.cgroup.as_ref()) else {
                continue;
            };
            let owner = Arc::new(self.directory.owner(&path));
            let seen = self.cgroups.entry(path).or_insert_with(|| SeenCgroup {
                owner: owner.clone(),
                last_seen: now,
            });
            seen.last_seen = now;
            // A cgroup can outlive its names.
            if owner != seen.owner && owner.labels.pairs().len() >= seen.owner.labels.pairs().len()
            {
                seen.owner = owner;
            }
        }
    }

    /// Returns the run's own interval. `None` for a session that a reload has removed.
    pub fn add(&mut self, name: &str, run: &FinishedRun, now: SystemTime) -> Option<Arc<Interval>> {
        // However little is kept, a request that waits for this run gets it in some detail.
        let least = config::History::default().memory.0 as usize;
        let max_bytes = self.memory().max(least) / PARTS_FOR_RUN;
        let max_kept_bytes = self.memory() / PARTS_FOR_RUN;
        let session = self.sessions.get_mut(name)?;
        if run.counts == Counts::FromTheBeginning {
            session.intervals.clear();
        }
        // Merging and compressing a run only to find it too large would take several times its memory.
        let addresses = if run.stacks.len() > max_bytes / LEAST_PACKED_STACK_BYTES {
            Addresses::Dropped
        } else {
            Addresses::Kept
        };
        let run = CompactRun::of(run);
        let run = disclose(run, addresses, &session.scopes, &self.directory);
        let owners = run.head.owners.clone();
        let interval = Arc::new(Interval::within(run, max_bytes));
        if max_kept_bytes > 0 {
            session
                .intervals
                .push(if interval.bytes() <= max_kept_bytes {
                    interval.clone()
                } else {
                    Arc::new(Interval::within(interval.run(), max_kept_bytes))
                });
            self.note_cgroups(name, &owners, now);
        }
        self.fit(now);
        Some(interval)
    }

    /// The nearest selected cgroup of each one that the interval of a run can name.
    pub fn workloads(&self, name: &str, run: &FinishedRun) -> Map<Text, Arc<Owner>> {
        let mut workloads = Map::default();
        let Some(session) = self.sessions.get(name) else {
            return workloads;
        };
        for sampled in run.owners.iter().filter_map(|owner| owner.cgroup.as_ref()) {
            if !workloads.contains_key(sampled)
                && let Some(path) = session.scopes.nearest(&self.directory, Some(sampled))
            {
                let owner = match self.cgroups.get(&path) {
                    Some(seen) => seen.owner.clone(),
                    None => Arc::new(self.directory.owner(&path)),
                };
                workloads.insert(sampled.clone(), owner.clone());
                workloads.insert(path, owner);
            }
        }
        workloads
    }

    pub fn bytes(&self) -> usize {
        let sessions = self.sessions.values().map(SessionHistory::bytes);
        let cgroups = self.cgroups.values().map(SeenCgroup::bytes);
        sessions.chain(cgroups).sum()
    }

    /// The cgroups that were seen longest ago go first.
    fn fit_cgroups(&mut self) {
        let mut room = self.memory() / PARTS_FOR_CGROUPS;
        if self.cgroups.values().map(SeenCgroup::bytes).sum::<usize>() <= room {
            return;
        }
        let mut cgroups = Vec::from_iter(self.cgroups.drain());
        cgroups.sort_by_key(|(_, seen)| seen.last_seen);
        while let Some((path, seen)) = cgroups.pop()
            && let Some(left) = room.checked_sub(seen.bytes())
        {
            room = left;
            self.cgroups.insert(path, seen);
        }
    }

    /// Lets go of what is too old, and merges until the rest fits.
    pub fn fit(&mut self, now: SystemTime) {
        let keep = self.settings.keep.0;
        let is_kept = |time| now.duration_since(time).unwrap_or_default() < keep;
        self.cgroups.retain(|_, seen| is_kept(seen.last_seen));
        self.fit_cgroups();
        let max_bytes = self.memory() / PARTS_FOR_MERGED;
        for session in self.sessions.values_mut() {
            session.intervals.retain(|one| is_kept(one.time.end()));
            if session.intervals.len() > MAX_INTERVALS {
                self.lost += u64::from(!session.shrink(now, max_bytes));
            }
        }
        while self.bytes() > self.memory()
            && let Some(largest) = self.sessions.values_mut().max_by_key(|one| one.bytes())
            && !largest.intervals.is_empty()
        {
            self.lost += u64::from(!largest.shrink(now, max_bytes));
        }
    }

    pub fn contents(&self) -> Contents {
        let cgroups = self.cgroups.values();
        Contents {
            sessions: self.sessions.clone(),
            cgroups: cgroups.map(|seen| seen.owner.clone()).collect(),
        }
    }
}
