//! `/status.json`: the sources' states, and one cgroup's series.

use serde::Serialize;

use super::{LabelMap, label_map};
use crate::export::summary::{Summary, busiest};
use crate::model::{Family, Snapshot, Source};

const MAX_CGROUPS: usize = 200;

#[derive(Serialize)]
struct Cgroup<'a> {
    path: &'a str,
    labels: LabelMap<'a>,
    activity: f64,
}

#[derive(Serialize)]
struct Status<'a> {
    version: &'static str,
    node: Option<&'a str>,
    host: Option<LabelMap<'a>>,
    sources: &'a [Source],
    cgroups: Vec<Cgroup<'a>>,
    /// The sessions that have a profile.
    profiles: Vec<&'a str>,
    summary: Summary<'a>,
}

pub fn status(snapshot: &Snapshot, cgroup: &str) -> impl Serialize {
    let host_info = snapshot
        .series()
        .find(|(_, series)| series.family == Family::HostInfo);
    let cgroups = busiest(snapshot)
        .into_iter()
        .take(MAX_CGROUPS)
        .map(|cgroup| Cgroup {
            path: cgroup.path,
            labels: label_map(cgroup.labels),
            activity: cgroup.activity,
        });
    Status {
        version: env!("CARGO_PKG_VERSION"),
        node: snapshot.labels.get("node"),
        host: host_info.map(|(_, series)| label_map(&series.labels)),
        sources: &snapshot.sources,
        cgroups: cgroups.collect(),
        profiles: snapshot.latest.iter().map(|runs| &*runs.session).collect(),
        summary: Summary::of(snapshot, cgroup),
    }
}
