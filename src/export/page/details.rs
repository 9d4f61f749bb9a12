//! Where in each function its own samples lie: its hottest lines and instructions, and the levels that it waits on.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;
use strum::VariantArray;

use crate::model::{Frame, Level, LevelWaits, Map, Profile, Row};

/// How many lines, and how many instructions, are shown of a function.
const MAX_LOCATIONS: usize = 15;

#[derive(Serialize)]
pub struct FunctionView<'a> {
    /// Its place in the profile's list.
    index: u32,
    name: &'a str,
    module: &'a str,
    path: Option<&'a str>,
    weight: u64,
    samples: u64,
    /// Each `file:line` with its weight.
    lines: Vec<(String, u64)>,
    addresses: Vec<AddressView<'a>>,
    /// The nearest first.
    levels: Vec<LevelView>,
}

#[derive(Serialize)]
struct AddressView<'a> {
    address: String,
    offset: Option<u64>,
    instruction: Option<&'a str>,
    line: Option<String>,
    weight: u64,
}

#[derive(Serialize)]
struct LevelView {
    level: &'static str,
    samples: u64,
    cycles: u64,
}

pub fn total_weight(rows: &[&Row]) -> u64 {
    rows.iter()
        .map(|row| row.weight)
        .fold(0, u64::saturating_add)
}

/// Sums the weights by key, and keeps the heaviest keys.
fn heaviest<K: Ord>(weights: impl Iterator<Item = (K, u64)>, count: usize) -> Vec<(K, u64)> {
    let mut sums = BTreeMap::<K, u64>::new();
    for (key, weight) in weights {
        let sum = sums.entry(key).or_default();
        *sum = sum.saturating_add(weight);
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_by_key(|(_, weight)| Reverse(*weight));
    sums.truncate(count);
    sums
}

fn file_and_line(frame: &Frame) -> Option<String> {
    let innermost = frame.lines.first()?;
    Some(format!("{}:{}", innermost.file.as_ref()?, innermost.line?))
}

fn levels(rows: &[&Row]) -> Vec<LevelView> {
    let mut waits = LevelWaits::default();
    for levels in rows.iter().filter_map(|row| row.levels.as_ref()) {
        waits.add(levels);
    }
    let all = Level::VARIANTS.iter().zip(waits.0);
    let views = all.map(|(level, wait)| LevelView {
        level: level.into(),
        samples: wait.samples,
        cycles: wait.cycles,
    });
    views.filter(|view| view.samples > 0).collect()
}

/// `rows` are those that count for the function. There is one at least.
fn function_view<'a>(profile: &'a Profile, index: u32, rows: &[&Row]) -> FunctionView<'a> {
    let frame = |index: u32| &profile.frames[index as usize];
    let by_line = rows
        .iter()
        .filter_map(|row| Some((file_and_line(frame(row.own))?, row.weight)));
    let by_frame = rows
        .iter()
        .filter(|row| !frame(row.own).is_whole_function())
        .map(|row| (row.own, row.weight));
    let mut addresses = Vec::new();
    for (index, weight) in heaviest(by_frame, MAX_LOCATIONS) {
        let frame = frame(index);
        addresses.push(AddressView {
            address: format!("{:#x}", frame.address),
            offset: frame.offset,
            instruction: frame.instruction.as_deref(),
            line: file_and_line(frame),
            weight,
        });
    }
    let function = &profile.functions[index as usize];
    FunctionView {
        index,
        name: &function.name,
        module: &function.module,
        path: frame(rows[0].own).path.as_deref(),
        weight: total_weight(rows),
        samples: rows
            .iter()
            .map(|row| row.samples)
            .fold(0, u64::saturating_add),
        lines: heaviest(by_line, MAX_LOCATIONS),
        addresses,
        levels: levels(rows),
    }
}

pub fn hottest_functions(profile: &Profile, most: usize) -> Vec<FunctionView<'_>> {
    let mut by_function = Map::<u32, Vec<&Row>>::default();
    for row in &profile.rows {
        let function = profile.frames[row.own as usize].function;
        by_function.entry(function).or_default().push(row);
    }
    let weights = by_function
        .iter()
        .map(|(function, rows)| (*function, total_weight(rows)));
    heaviest(weights, most)
        .into_iter()
        .map(|(function, _)| function_view(profile, function, &by_function[&function]))
        .collect()
}
