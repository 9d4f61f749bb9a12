//! The status page: three embedded files, and the JSON that they draw. Names reach the page only as JSON strings.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::summary::{Summary, busiest};
use crate::model::{Family, Map, Profile, Snapshot};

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
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'";

const CGROUPS: usize = 200;
const FUNCTIONS: usize = 200;
const ADDRESSES: usize = 15;
/// A flame graph leaves out the frames that are narrower than this part of it.
const NARROWEST: u64 = 5000;

fn object(labels: &crate::model::Labels) -> BTreeMap<&str, &str> {
    labels.iter().collect()
}

pub fn status(snapshot: &Snapshot, cgroup: &str) -> Value {
    let cgroups = busiest(snapshot)
        .into_iter()
        .take(CGROUPS)
        .map(|(path, labels, activity)| json!({"path": path, "labels": object(labels), "activity": activity}));
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "node": snapshot.labels.get("node"),
        "host": snapshot.series().find(|(_, series)| series.family == Family::HostInfo).map(|(_, series)| object(&series.labels)),
        "sources": snapshot.sources,
        "cgroups": cgroups.collect::<Vec<_>>(),
        "profiles": snapshot.profiles.iter().map(|profile| &profile.session).collect::<Vec<_>>(),
        "summary": Summary::of(snapshot, cgroup),
    })
}

/// Appends the flame graph's boxes below a depth: each is its depth, start, width, function and module.
fn flames(
    profile: &Profile,
    stacks: &[(Vec<u32>, u64)],
    depth: usize,
    mut start: u64,
    least: u64,
    out: &mut Vec<Value>,
) {
    for group in stacks.chunk_by(|a, b| a.0.get(depth) == b.0.get(depth)) {
        let width = group
            .iter()
            .fold(0, |sum: u64, stack| sum.saturating_add(stack.1));
        if let Some(function) = group[0]
            .0
            .get(depth)
            .filter(|_| width > least)
            .map(|id| &profile.functions[*id as usize])
        {
            out.push(json!([depth, start, width, function.name, function.module]));
            flames(profile, group, depth + 1, start, least, out);
        }
        start = start.saturating_add(width);
    }
}

fn heaviest<K: Ord>(weights: impl IntoIterator<Item = (K, u64)>, most: usize) -> Vec<(K, u64)> {
    let mut sums = BTreeMap::<K, u64>::new();
    weights.into_iter().for_each(|(key, weight)| {
        _ = sums
            .entry(key)
            .and_modify(|sum| *sum = sum.saturating_add(weight))
            .or_insert(weight)
    });
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|(_, weight)| std::cmp::Reverse(*weight));
    sums.truncate(most);
    sums
}

/// A cgroup's flame graph, and the hottest lines and instructions of its hottest functions.
pub fn profile(profile: &Profile, cgroup: &str) -> Value {
    let frame = |index: &u32| &profile.frames[*index as usize];
    let mut stacks: Vec<(Vec<_>, _)> = profile
        .rows_of(cgroup)
        .map(|row| {
            (
                row.stack
                    .iter()
                    .rev()
                    .map(|index| frame(index).function)
                    .collect(),
                row.weight,
            )
        })
        .collect();
    stacks.sort_unstable();
    let (total, mut boxes) = (
        stacks
            .iter()
            .fold(0, |sum: u64, stack| sum.saturating_add(stack.1)),
        Vec::new(),
    );
    flames(profile, &stacks, 0, 0, total / NARROWEST, &mut boxes);
    let mut by_function = Map::<u32, Vec<(u32, u64)>>::default();
    profile.rows_of(cgroup).for_each(|row| {
        by_function
            .entry(frame(&row.own).function)
            .or_default()
            .push((row.own, row.weight))
    });
    let place = |index: &u32| {
        frame(index)
            .lines
            .first()
            .and_then(|line| Some(format!("{}:{}", line.file.as_ref()?, line.line?)))
    };
    let function = |(id, weight): (u32, u64)| {
        let (function, own) = (&profile.functions[id as usize], &by_function[&id]);
        let address = |(index, weight): (u32, u64)| {
            let at = frame(&index);
            json!({"address": format!("{:#x}", at.address), "offset": at.offset, "instruction": at.instruction, "line": place(&index), "weight": weight})
        };
        json!({
            "name": function.name,
            "module": function.module,
            "path": frame(&own[0].0).path,
            "weight": weight,
            "lines": heaviest(own.iter().filter_map(|(index, weight)| Some((place(index)?, *weight))), ADDRESSES),
            "addresses": heaviest(own.iter().copied(), ADDRESSES).into_iter().map(address).collect::<Vec<_>>(),
        })
    };
    let functions = heaviest(
        profile
            .rows_of(cgroup)
            .map(|row| (frame(&row.own).function, row.weight)),
        FUNCTIONS,
    );
    json!({"total": total, "weight": profile.weight.0, "flames": boxes, "functions": functions.into_iter().map(function).collect::<Vec<_>>()})
}
