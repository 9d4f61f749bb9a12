//! `format=json`: a profile as the boxes of a flame graph, and its hottest functions.

use serde::{Serialize, Serializer};

use super::Coverage;
use super::details::{FunctionView, hottest_functions, total_weight};
use crate::model::{Function, Profile, Row};

const MAX_FUNCTIONS: usize = 200;
/// A flame graph leaves out the boxes that are narrower than one in this many of its width.
const RESOLUTION: u64 = 5000;
/// If there are more boxes than this, wider ones are left out too.
const MAX_BOXES: usize = 50_000;

#[derive(Serialize)]
struct ProfileView<'a> {
    total: u64,
    weight: &'a str,
    unit: &'a str,
    span: Coverage,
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

pub fn flames(profile: &Profile) -> impl Serialize {
    let mut rows: Vec<&Row> = profile.rows.iter().collect();
    let functions = hottest_functions(profile, MAX_FUNCTIONS);
    rows.sort_unstable_by(|a, b| {
        functions_on_stack(profile, a).cmp(functions_on_stack(profile, b))
    });
    let weight = profile.sample_type.name;
    ProfileView {
        total: total_weight(&rows),
        weight,
        unit: profile.sample_type.unit,
        span: Coverage::of_profile(profile),
        flames: FlameGraph::boxes(profile, &rows),
        functions,
    }
}
