//! A profile as a table of its functions, for a terminal.

use std::cmp::Reverse;
use std::io::{self, Write};

use super::units;
use crate::model::{Map, Profile, Row, printable};

/// What a profile holds, in one line.
pub fn describe(profile: &Profile) -> String {
    let mut text = format!("{} samples", profile.total_samples());
    let sample_type = profile.sample_type;
    if sample_type.name != "samples" {
        let total = units::weight(profile.total_weight() as f64, sample_type.unit);
        text += &format!(", {total} of {}", sample_type.name);
    }
    if !profile.duration.is_zero() {
        text += &format!(", over {}", units::seconds(profile.duration.as_secs_f64()));
    }
    text
}

/// Shares are of `whole`.
fn write_table(out: &mut impl Write, profile: &Profile, whole: f64, top: usize) -> io::Result<()> {
    let weights = profile.function_weights().into_iter();
    let mut functions: Vec<_> = weights.zip(profile.functions.iter()).collect();
    functions.retain(|(weight, _)| weight.samples > 0);
    functions.sort_by_key(|(weight, function)| (Reverse(weight.own), *function));
    writeln!(
        out,
        "{:>9} {:>9} {:>14} {:>9}  {:<24} function",
        "self", "total", profile.sample_type.name, "samples", "module"
    )?;
    for (weight, function) in functions.iter().take(top) {
        writeln!(
            out,
            "{:>9} {:>9} {:>14} {:>9}  {:<24} {}",
            units::percent(weight.own as f64 / whole),
            units::percent(weight.total as f64 / whole),
            units::weight(weight.own as f64, profile.sample_type.unit),
            weight.samples,
            printable(&function.module),
            printable(&function.name)
        )?;
    }
    if functions.len() > top {
        writeln!(out, "and {} more (see --top)", functions.len() - top)?;
    }
    Ok(())
}

pub fn write(out: &mut impl Write, profile: &Profile, top: usize) -> io::Result<()> {
    writeln!(out, "{}\n", describe(profile))?;
    write_table(out, profile, profile.total_weight().max(1) as f64, top)
}

/// A table for each root frame, the heaviest first.
pub fn write_by_root(out: &mut impl Write, profile: &Profile, top: usize) -> io::Result<()> {
    let mut by_root = Map::<u32, Vec<Row>>::default();
    for row in &profile.rows {
        let root = row.stack.last().unwrap_or(&row.own);
        by_root.entry(*root).or_default().push(row.clone());
    }
    let weight_of = |rows: &[Row]| rows.iter().map(|row| row.weight as f64).sum::<f64>();
    let mut roots = Vec::from_iter(by_root);
    roots.sort_by_cached_key(|(root, rows)| (Reverse(weight_of(rows) as u64), *root));
    let whole = profile.total_weight().max(1) as f64;
    writeln!(out, "{}", describe(profile))?;
    let mut part = profile.clone();
    for (root, rows) in roots {
        let root = profile.function(root);
        let share = units::percent(weight_of(&rows) / whole);
        let role = root.module.trim_matches(['[', ']']);
        writeln!(out, "\n{role} {}: {share}", printable(&root.name))?;
        part.rows = rows;
        write_table(out, &part, whole, top)?;
    }
    Ok(())
}
