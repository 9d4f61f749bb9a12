//! A profile as the page draws it: a flame graph, and the hottest lines and instructions of the hottest functions.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use crate::model::{Frame, Function, Map, Profile, Row};

const MAX_FUNCTIONS: usize = 200;
/// How many lines, and how many instructions, are shown of a function.
const MAX_LOCATIONS: usize = 15;
/// A flame graph leaves out the boxes that are narrower than one in this many of its width.
const RESOLUTION: u64 = 5000;
/// If there are more boxes than this, wider ones are left out too.
const MAX_BOXES: usize = 50_000;

#[derive(Serialize)]
struct ProfileView<'a> {
    total: u64,
    weight: &'a str,
    flames: Vec<FlameBox<'a>>,
    functions: Vec<FunctionView<'a>>,
}

struct FlameBox<'a> {
    depth: usize,
    start: u64,
    width: u64,
    function: &'a Function,
}

/// An array, since there are many.
impl Serialize for FlameBox<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let function = self.function;
        (
            self.depth,
            self.start,
            self.width,
            &function.name,
            &function.module,
        )
            .serialize(serializer)
    }
}

#[derive(Serialize)]
struct FunctionView<'a> {
    name: &'a str,
    module: &'a str,
    path: Option<&'a str>,
    weight: u64,
    /// Each `file:line` with its weight.
    lines: Vec<(String, u64)>,
    addresses: Vec<AddressView<'a>>,
}

#[derive(Serialize)]
struct AddressView<'a> {
    address: String,
    offset: Option<u64>,
    instruction: Option<&'a str>,
    line: Option<String>,
    weight: u64,
}

fn total_weight(rows: &[&Row]) -> u64 {
    rows.iter()
        .map(|row| row.weight)
        .fold(0, u64::saturating_add)
}

/// The indexes of the functions on a row's stack, the root first.
fn functions_on_stack(profile: &Profile, row: &Row) -> impl Iterator<Item = u32> {
    let frames = row.stack.iter().rev();
    frames.map(|frame| profile.frames[*frame as usize].function)
}

struct FlameGraph<'a> {
    profile: &'a Profile,
    /// Boxes of this width or less are left out.
    too_narrow: u64,
    boxes: Vec<FlameBox<'a>>,
}

impl<'a> FlameGraph<'a> {
    /// The rows are sorted by their stacks.
    fn boxes(profile: &'a Profile, rows: &[&Row]) -> Vec<FlameBox<'a>> {
        let mut graph = Self {
            profile,
            too_narrow: total_weight(rows) / RESOLUTION,
            boxes: Vec::new(),
        };
        loop {
            graph.add_boxes(rows, 0, 0);
            if graph.boxes.len() <= MAX_BOXES {
                return graph.boxes;
            }
            graph.boxes.clear();
            graph.too_narrow = graph.too_narrow.saturating_mul(2).max(1);
        }
    }

    /// Adds the boxes at and below a depth, for rows whose stacks agree above it.
    fn add_boxes(&mut self, rows: &[&Row], depth: usize, mut start: u64) {
        let profile = self.profile;
        let function_at_depth = |row: &Row| {
            let frame = row.stack.iter().nth_back(depth)?;
            Some(profile.frames[*frame as usize].function)
        };
        for same_function in rows.chunk_by(|a, b| function_at_depth(a) == function_at_depth(b)) {
            if self.boxes.len() > MAX_BOXES {
                return;
            }
            let width = total_weight(same_function);
            if let Some(index) = function_at_depth(same_function[0])
                && width > self.too_narrow
            {
                let function = &profile.functions[index as usize];
                self.boxes.push(FlameBox {
                    depth,
                    start,
                    width,
                    function,
                });
                self.add_boxes(same_function, depth + 1, start);
            }
            start = start.saturating_add(width);
        }
    }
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

/// `rows` are those that count for one function. There is one at least.
fn function_view<'a>(profile: &'a Profile, rows: &[&Row]) -> FunctionView<'a> {
    let frame = |index: u32| &profile.frames[index as usize];
    let by_line = rows
        .iter()
        .filter_map(|row| Some((file_and_line(frame(row.own))?, row.weight)));
    let by_frame = rows.iter().map(|row| (row.own, row.weight));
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
    let function = profile.function(rows[0].own);
    FunctionView {
        name: &function.name,
        module: &function.module,
        path: frame(rows[0].own).path.as_deref(),
        weight: total_weight(rows),
        lines: heaviest(by_line, MAX_LOCATIONS),
        addresses,
    }
}

fn hottest_functions<'a>(profile: &'a Profile, rows: &[&Row]) -> Vec<FunctionView<'a>> {
    let mut by_function = Map::<u32, Vec<&Row>>::default();
    for row in rows {
        let function = profile.frames[row.own as usize].function;
        by_function.entry(function).or_default().push(row);
    }
    let weights = by_function
        .iter()
        .map(|(function, rows)| (*function, total_weight(rows)));
    heaviest(weights, MAX_FUNCTIONS)
        .into_iter()
        .map(|(function, _)| function_view(profile, &by_function[&function]))
        .collect()
}

/// The content of `/profiles/<session>?format=json`.
pub fn profile(profile: &Profile, cgroup: &str) -> impl Serialize {
    let mut rows: Vec<&Row> = profile.rows_of(cgroup).collect();
    let functions = hottest_functions(profile, &rows);
    rows.sort_unstable_by(|a, b| {
        functions_on_stack(profile, a).cmp(functions_on_stack(profile, b))
    });
    let weight = profile.sample_type.name;
    ProfileView {
        total: total_weight(&rows),
        weight,
        flames: FlameGraph::boxes(profile, &rows),
        functions,
    }
}
