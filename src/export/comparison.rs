//! A comparison of two profiles, as a table or as JSON.

use std::io::{self, Write};

use serde::Serialize;

use super::{functions, units};
use crate::history::{Change, Comparison, Normalization, Verdict};
use crate::model::printable;

/// What the figures are, in a few words.
pub fn normalization(comparison: &Comparison) -> &'static str {
    match comparison.normalization {
        Normalization::Share => "normalised by each profile's total, so the figures are shares",
        Normalization::Time => "normalised by the time sampled, so the figures are for one second",
        Normalization::None => "not normalised, so the figures are each profile's own",
    }
}

fn figure(comparison: &Comparison, value: f64) -> String {
    match comparison.normalization {
        Normalization::Share => units::percent(value),
        _ => units::weight(value, comparison.new.sample_type.unit),
    }
}

fn write_changes(
    out: &mut impl Write,
    comparison: &Comparison,
    changes: &[&Change],
    top: usize,
) -> io::Result<()> {
    writeln!(
        out,
        "\n{:>12} {:>12} {:>12}  {:<24} function",
        "change", "old", "new", "module"
    )?;
    for change in changes.iter().take(top) {
        let function = &comparison.new.functions[change.function as usize];
        let sign = if change.new > change.old { '+' } else { '-' };
        let size = figure(comparison, (change.new - change.old).abs());
        writeln!(
            out,
            "{:>12} {:>12} {:>12}  {:<24} {}",
            format!("{sign}{size}"),
            figure(comparison, change.old),
            figure(comparison, change.new),
            printable(&function.module),
            function.name
        )?;
    }
    if changes.len() > top {
        writeln!(out, "and {} more (see --top)", changes.len() - top)?;
    }
    Ok(())
}

/// Those within the noise are only counted.
pub fn write_table(out: &mut impl Write, comparison: &Comparison, top: usize) -> io::Result<()> {
    writeln!(out, "old: {}", functions::describe(&comparison.old))?;
    writeln!(out, "new: {}", functions::describe(&comparison.new))?;
    writeln!(out, "{}", normalization(comparison))?;
    let those = |verdict| {
        let changes = comparison.changes.iter();
        Vec::from_iter(changes.filter(|one| one.verdict == verdict && one.old + one.new > 0.0))
    };
    match &those(Verdict::Grew)[..] {
        [] => writeln!(out, "\nno function grew by more than sampling noise")?,
        grown => write_changes(out, comparison, grown, top)?,
    }
    let mut shrunk = those(Verdict::Shrank);
    shrunk.reverse();
    if !shrunk.is_empty() {
        write_changes(out, comparison, &shrunk, top)?;
    }
    let unchanged = those(Verdict::Noise).len();
    writeln!(out, "\nfunctions within sampling noise: {unchanged}")
}

#[derive(Serialize)]
struct Entry<'a> {
    function: &'a str,
    module: &'a str,
    old: f64,
    new: f64,
    old_total: f64,
    new_total: f64,
    verdict: Verdict,
    normalized_by: Normalization,
}

pub fn write_json(out: &mut impl Write, comparison: &Comparison) -> io::Result<()> {
    let mut entries = Vec::new();
    for change in &comparison.changes {
        let function = &comparison.new.functions[change.function as usize];
        entries.push(Entry {
            function: &function.name,
            module: &function.module,
            old: change.old,
            new: change.new,
            old_total: change.old_total,
            new_total: change.new_total,
            verdict: change.verdict,
            normalized_by: comparison.normalization,
        });
    }
    serde_json::to_writer_pretty(&mut *out, &entries)?;
    writeln!(out)
}
