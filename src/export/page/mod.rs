//! The status page: three embedded files, and the JSON that they draw. Names reach the page only as JSON strings.

mod profile;

use std::collections::BTreeMap;

use serde::Serialize;

use super::summary::{Summary, busiest};
use crate::model::{Family, Labels, Snapshot, Source};
pub use profile::profile;

pub struct File {
    pub route: &'static str,
    pub content_type: &'static str,
    pub text: &'static str,
}

pub const FILES: [File; 3] = [
    File {
        route: "/",
        content_type: "text/html; charset=utf-8",
        text: include_str!("index.html"),
    },
    File {
        route: "/page.js",
        content_type: "text/javascript; charset=utf-8",
        text: include_str!("page.js"),
    },
    File {
        route: "/page.css",
        content_type: "text/css; charset=utf-8",
        text: include_str!("page.css"),
    },
];
/// The files' `Content-Security-Policy`.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

const MAX_CGROUPS: usize = 200;

type LabelMap<'a> = BTreeMap<&'a str, &'a str>;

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

fn label_map(labels: &Labels) -> LabelMap<'_> {
    labels.iter().collect()
}

/// The content of `/status.json`.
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
        profiles: snapshot
            .profiles
            .iter()
            .map(|profile| &*profile.session)
            .collect(),
        summary: Summary::of(snapshot, cgroup),
    }
}
