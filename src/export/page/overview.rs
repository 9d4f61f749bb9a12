//! `/overview.json`: the cgroups by the cores that they use, and each session's timeline and measures in a span.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use serde::Serialize;

use super::measures::{self, Wait};
use super::{Coverage, LabelMap, label_map};
use crate::export::summary::Distribution;
use crate::export::units::unix_seconds;
use crate::history::{Contents, SessionHistory, TimeSpan, merge_measures};
use crate::model::{CgroupClock, CpuTime, Family, FinishedRun, Map, Owner, Snapshot, Text};

/// Of the living, and again of the ended.
const MAX_CGROUPS: usize = 500;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupState {
    Live,
    Ended,
    Excluded,
    Unknown,
}

/// The cores that each selected cgroup has lately used.
#[derive(Default)]
pub struct Cores {
    pub seconds: f64,
    /// `None` where the kernel keeps no CPU time.
    pub cgroups: Vec<(Arc<Owner>, Option<f64>)>,
}

/// What the overview is made from.
pub struct Situation<'a> {
    pub snapshot: &'a Snapshot,
    pub history: &'a Contents,
    /// `None` for a recording.
    pub cores: Option<&'a Cores>,
    pub is_paused: bool,
    pub config_error: Option<&'a str>,
    pub cgroup: &'a str,
    pub cgroup_state: CgroupState,
    /// `None` is each session's last run, or its window.
    pub span: Option<TimeSpan>,
}

#[derive(Serialize)]
struct CgroupView<'a> {
    path: &'a str,
    labels: LabelMap<'a>,
    ended: bool,
    cores: Option<f64>,
    /// In the chosen span.
    span_cores: Option<f64>,
    ipc: Option<f64>,
    /// How many of its tasks waited for a CPU, on average.
    waiting: Option<f64>,
}

#[derive(Serialize)]
struct SessionView<'a> {
    name: &'a str,
    has_profile: bool,
    /// What its timeline's weights are.
    unit: Option<&'static str>,
    /// Each interval's start, end, and weight for one second that it sampled.
    timeline: Vec<[f64; 3]>,
    /// `None` if it has no run in the span.
    span: Option<Coverage>,
    blocked: Vec<(String, f64)>,
    waits: Vec<Wait<'a>>,
    distributions: Vec<Distribution<'a>>,
}

#[derive(Serialize)]
struct Overview<'a> {
    time: f64,
    is_recording: bool,
    is_paused: bool,
    config_error: Option<&'a str>,
    cgroup_state: CgroupState,
    /// The time that `cores` describes.
    cores_seconds: Option<f64>,
    cgroups: Vec<CgroupView<'a>>,
    sessions: Vec<SessionView<'a>>,
}

impl<'a> CgroupView<'a> {
    fn new(owner: &'a Owner, ended: bool, cores: Option<f64>) -> Self {
        Self {
            path: &owner.path,
            labels: label_map(&owner.labels),
            ended,
            cores,
            span_cores: None,
            ipc: None,
            waiting: None,
        }
    }
}

/// Those that are selected now, and those that series or the history still know.
fn known_cgroups<'a>(situation: &Situation<'a>) -> BTreeMap<&'a str, CgroupView<'a>> {
    let mut cgroups = BTreeMap::new();
    for (owner, cores) in situation.cores.iter().flat_map(|cores| &cores.cgroups) {
        cgroups.insert(&*owner.path, CgroupView::new(owner, false, *cores));
    }
    let blocks = situation.snapshot.blocks.iter();
    let with_series = blocks.filter_map(|block| block.owner.as_ref());
    for owner in with_series.chain(&situation.history.cgroups) {
        let ended = situation.cores.is_some();
        let entry = cgroups.entry(&*owner.path);
        entry.or_insert_with(|| CgroupView::new(owner, ended, None));
    }
    for (owner, series) in situation.snapshot.series() {
        if series.family == Family::Derived
            && series.labels.get("metric") == Some("ipc")
            && let Some(cgroup) = owner.and_then(|owner| cgroups.get_mut(&*owner.path))
        {
            cgroup.ipc = series.number();
        }
    }
    cgroups
}

fn add_run(cgroups: &mut BTreeMap<&str, CgroupView>, run: &FinishedRun, waits: &[Wait]) {
    let seconds = run.time.covered().as_secs_f64();
    if run.method.clock == Some(CgroupClock::Cpu(CpuTime::All)) {
        for (path, growth) in &run.cgroup_times.cgroups {
            if let Some(cgroup) = cgroups.get_mut(&**path) {
                cgroup.span_cores = Some(growth.during.div_duration_f64(run.time.duration));
            }
        }
    }
    let mut waiting = Map::<&str, f64>::default();
    for wait in waits {
        let ancestors = wait
            .path
            .match_indices('/')
            .map(|(end, _)| &wait.path[..end.max(1)]);
        for path in ancestors.chain([wait.path].into_iter().filter(|path| *path != "/")) {
            *waiting.entry(path).or_default() += wait.seconds / seconds;
        }
    }
    for (path, tasks) in waiting {
        if let Some(cgroup) = cgroups.get_mut(path) {
            cgroup.waiting = Some(tasks);
        }
    }
}

/// The node, the living and then the ended, each with the busiest first.
fn in_order<'a>(cgroups: BTreeMap<&str, CgroupView<'a>>, by_span: bool) -> Vec<CgroupView<'a>> {
    let cores = |one: &CgroupView| match one.span_cores {
        Some(cores) if by_span || one.ended => cores,
        _ if by_span => 0.0,
        _ => one.cores.unwrap_or(0.0),
    };
    let mut cgroups: Vec<_> = cgroups.into_values().collect();
    cgroups.sort_by(|a, b| cores(b).total_cmp(&cores(a)));
    cgroups.sort_by_key(|one| one.path != "/");
    let (mut living, mut ended): (Vec<_>, Vec<_>) = cgroups.into_iter().partition(|one| !one.ended);
    living.truncate(MAX_CGROUPS);
    ended.truncate(MAX_CGROUPS);
    living.append(&mut ended);
    living
}

impl<'a> SessionView<'a> {
    fn new(name: &'a str, history: &SessionHistory) -> Self {
        let last = history.intervals.last();
        let ranking = last.and_then(|last| last.method.rankings.first());
        let mut timeline = Vec::new();
        for interval in &history.intervals {
            let time = interval.time;
            timeline.push([
                unix_seconds(time.start),
                unix_seconds(time.end()),
                interval.weight / time.covered().as_secs_f64(),
            ]);
        }
        Self {
            name,
            has_profile: ranking.is_some(),
            unit: ranking.map(|ranking| ranking.sample_type.unit),
            timeline,
            span: None,
            blocked: Vec::new(),
            waits: Vec::new(),
            distributions: Vec::new(),
        }
    }
}

pub fn overview(out: &mut impl std::io::Write, situation: &Situation) -> serde_json::Result<()> {
    let sessions = &situation.history.sessions;
    let mut runs = Map::<&Text, FinishedRun>::default();
    for (name, history) in sessions {
        let run = match situation.span {
            Some(span) => merge_measures(&span.select(&history.intervals)),
            None => merge_measures(history.latest()),
        };
        runs.extend(run.map(|run| (name, run)));
    }
    let mut cgroups = known_cgroups(situation);
    let mut views = Vec::new();
    for (name, history) in sessions {
        let mut view = SessionView::new(name, history);
        let mut latest = situation.snapshot.latest.iter();
        view.has_profile |= latest.any(|runs| runs.session == *name);
        if let Some(run) = runs.get(name) {
            let waits = measures::waits(run);
            add_run(&mut cgroups, run, &waits);
            view.span = Some(Coverage::of_run(run));
            view.waits = measures::longest_waits(waits, situation.cgroup);
            view.blocked = measures::blocked_time(run, situation.cgroup);
            view.distributions = measures::distributions(run, situation.cgroup);
        }
        views.push(view);
    }
    let overview = Overview {
        time: unix_seconds(SystemTime::now()),
        is_recording: situation.cores.is_none(),
        is_paused: situation.is_paused,
        config_error: situation.config_error,
        cgroup_state: situation.cgroup_state,
        cores_seconds: situation.cores.map(|cores| cores.seconds),
        cgroups: in_order(cgroups, situation.span.is_some()),
        sessions: views,
    };
    serde_json::to_writer(out, &overview)
}
