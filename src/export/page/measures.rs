//! What a session measured in a span: who waited for a CPU and behind whom, and its histograms by their time.

use std::collections::BTreeMap;

use serde::Serialize;
use strum::VariantArray;

use crate::export::summary::Distribution;
use crate::model::{
    CgroupClock, Family, FinishedRun, Histogram, Labels, Level, OwnerId, Value, is_within,
};

const MAX_WAITERS: usize = 200;
const MAX_CULPRITS: usize = 5;
const MAX_DISTRIBUTIONS: usize = 100;

/// How long one cgroup's own tasks waited for a CPU. `/` is all that no selected cgroup holds.
#[derive(Serialize)]
pub struct Wait<'a> {
    pub path: &'a str,
    pub seconds: f64,
    count: u64,
    p99: f64,
    /// The time that its own quota held it back.
    throttled: f64,
    /// The cgroups that held the CPU meanwhile, each with its seconds, the worst first.
    culprits: Vec<(&'a str, f64)>,
}

fn path_of(run: &FinishedRun, owner: OwnerId) -> &str {
    run.owners[owner.index()].cgroup.as_deref().unwrap_or("/")
}

impl<'a> Wait<'a> {
    fn new(run: &'a FinishedRun, path: &'a str, histogram: &Histogram) -> Self {
        let clock = run.cgroup_times.cgroups.get(path);
        let throttled = clock.filter(|_| run.method.clock == Some(CgroupClock::Throttled));
        Self {
            path,
            seconds: histogram.sum(),
            count: histogram.count(),
            p99: histogram.quantile(0.99),
            throttled: throttled.map_or(0.0, |growth| growth.during.as_secs_f64()),
            culprits: Vec::new(),
        }
    }
}

/// The longest wait first.
pub fn waits(run: &FinishedRun) -> Vec<Wait<'_>> {
    let mut waits = BTreeMap::new();
    for measure in &run.measures {
        if let (Family::RunqueueLatency, Some(owner), Value::Histogram(histogram)) =
            (measure.family, measure.owner, &measure.value)
        {
            let path = path_of(run, owner);
            waits.insert(path, Wait::new(run, path, histogram));
        }
    }
    for measure in &run.measures {
        if let (Family::RunqueueCaused, Some(culprit), Some(victim)) =
            (measure.family, measure.owner, measure.victim)
            && culprit != victim
            && let Some(wait) = waits.get_mut(path_of(run, victim))
        {
            let seconds = measure.value.sum();
            wait.culprits.push((path_of(run, culprit), seconds));
        }
    }
    let mut waits: Vec<_> = waits.into_values().collect();
    for wait in &mut waits {
        wait.culprits.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        wait.culprits.truncate(MAX_CULPRITS);
    }
    waits.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    waits
}

pub fn longest_waits<'a>(mut waits: Vec<Wait<'a>>, cgroup: &str) -> Vec<Wait<'a>> {
    waits.retain(|wait| is_within(wait.path, cgroup));
    waits.truncate(MAX_WAITERS);
    waits
}

/// A cgroup's histograms. Those of memory levels come nearest first, and all others by their time.
pub fn distributions(run: &FinishedRun, cgroup: &str) -> Vec<Distribution<'static>> {
    let mut totals = BTreeMap::<(Family, &Labels), Value>::new();
    for measure in &run.measures {
        let owner = measure.owner.unwrap_or(OwnerId::NODE);
        if is_within(path_of(run, owner), cgroup) {
            totals
                .entry((measure.family, &measure.labels))
                .and_modify(|total| total.add(&measure.value))
                .or_insert_with(|| measure.value.clone());
        }
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by(|(_, a), (_, b)| b.sum().total_cmp(&a.sum()));
    totals.sort_by_key(|((_, labels), _)| {
        let mut levels = Level::VARIANTS.iter();
        let level = levels.position(|level| labels.get("level") == Some(level.into()));
        (labels.get("op"), level)
    });
    let mut distributions = Vec::new();
    for ((family, labels), value) in totals {
        if let Value::Histogram(histogram) = value {
            distributions.push(Distribution::of(family, labels, &histogram));
        }
    }
    distributions.truncate(MAX_DISTRIBUTIONS);
    distributions
}

/// The time for which a cgroup's threads were blocked, by reason, the longest first.
pub fn blocked_time(run: &FinishedRun, cgroup: &str) -> Vec<(String, f64)> {
    let mut totals = BTreeMap::<String, f64>::new();
    for measure in run
        .measures
        .iter()
        .filter(|one| one.family == Family::OffcpuSeconds)
    {
        if let (Some(owner), Some(reason)) = (measure.owner, measure.labels.get("reason"))
            && is_within(path_of(run, owner), cgroup)
        {
            *totals.entry(reason.into()).or_default() += measure.value.sum();
        }
    }
    let mut totals = Vec::from_iter(totals);
    totals.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    totals
}
