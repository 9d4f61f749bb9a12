//! `format=stacks`: every stack of a profile, or of two that are compared, for the page to work on.

use serde::Serialize;

use super::Coverage;
use super::details::{FunctionView, hottest_functions};
use crate::export::cachelines::ContentionView;
use crate::export::comparison::normalization;
use crate::history::{Comparison, Normalization, Verdict};
use crate::model::{Profile, Row};

#[derive(Serialize)]
struct Side<'a> {
    weight: &'a str,
    unit: &'a str,
    span: Coverage,
    /// What normalizes its weights.
    scale: f64,
    /// For each stack: its weight, its samples, the function that they count for, how many frames from the root it
    /// shares with the stack before, how many follow, and then the function of each of those.
    stacks: Vec<u64>,
}

#[derive(Serialize)]
struct ComparisonView<'a> {
    base: Side<'a>,
    normalized_by: Normalization,
    description: &'static str,
    threshold: f64,
    /// Each function with its verdict, in the order of `diff`.
    changes: Vec<(u32, Verdict)>,
}

#[derive(Serialize)]
pub struct Stacks<'a> {
    session: &'a str,
    /// The name and the module of each.
    functions: Vec<(&'a str, &'a str)>,
    details: Vec<FunctionView<'a>>,
    shown: Side<'a>,
    contention: Option<ContentionView<'a>>,
    comparison: Option<ComparisonView<'a>>,
}

fn encode_stacks(profile: &Profile) -> Vec<u64> {
    let function_of = |frame: &u32| u64::from(profile.frames[*frame as usize].function);
    let functions = |row: &Row| Vec::from_iter(row.stack.iter().rev().map(function_of));
    let order = |a: &&Row, b: &&Row| {
        let (first, second) = (a.stack.iter().rev(), b.stack.iter().rev());
        let by_stack = first.map(function_of).cmp(second.map(function_of));
        by_stack.then(function_of(&a.own).cmp(&function_of(&b.own)))
    };
    let mut rows: Vec<&Row> = profile.rows.iter().collect();
    rows.sort_unstable_by(order);
    let mut numbers = Vec::new();
    let mut before = Vec::new();
    for alike in rows.chunk_by(|a, b| order(a, b).is_eq()) {
        let sum = |of: fn(&&Row) -> u64| alike.iter().map(of).fold(0, u64::saturating_add);
        let stack = functions(alike[0]);
        let shared = stack
            .iter()
            .zip(&before)
            .take_while(|(a, b)| a == b)
            .count();
        numbers.extend([
            sum(|row| row.weight),
            sum(|row| row.samples),
            function_of(&alike[0].own),
            shared as u64,
            (stack.len() - shared) as u64,
        ]);
        numbers.extend(&stack[shared..]);
        before = stack;
    }
    numbers
}

impl<'a> Side<'a> {
    fn new(profile: &'a Profile, scale: f64) -> Self {
        Self {
            weight: profile.sample_type.name,
            unit: profile.sample_type.unit,
            span: Coverage::of_profile(profile),
            scale,
            stacks: encode_stacks(profile),
        }
    }
}

impl<'a> Stacks<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let functions = profile.functions.iter();
        Self {
            session: &profile.session,
            functions: functions.map(|one| (&*one.name, &*one.module)).collect(),
            details: hottest_functions(profile, usize::MAX),
            shown: Side::new(profile, 1.0),
            contention: ContentionView::of(profile),
            comparison: None,
        }
    }

    pub fn of_comparison(comparison: &'a Comparison) -> Self {
        let mut stacks = Self::of(&comparison.new);
        stacks.shown.scale = comparison.new_scale;
        let changes = comparison.changes.iter();
        stacks.comparison = Some(ComparisonView {
            base: Side::new(&comparison.old, comparison.old_scale),
            normalized_by: comparison.normalization,
            description: normalization(comparison),
            threshold: comparison.threshold,
            changes: changes.map(|one| (one.function, one.verdict)).collect(),
        });
        stacks
    }
}
