//! A replayed recording as tables for a terminal.

use std::io::{self, Write};
use std::time::Duration;

use super::summary::{Distribution, Number, Ranking, Summary, busiest};
use super::units::percent;
use crate::model::{Family, Snapshot, printable};

/// Numbers are rounded to six decimals.
const ROUNDING: f64 = 1e6;

fn write_ranking(out: &mut impl Write, ranking: &Ranking) -> io::Result<()> {
    let has_inclusive = ranking.functions.iter().any(|row| row.inclusive.is_some());
    let has_latency = ranking.functions.iter().any(|row| row.latency.is_some());
    write!(out, "\n{:>9} {:>9}", "share", "samples")?;
    if has_inclusive {
        write!(out, "{:>13}", "inclusive")?;
    }
    if has_latency {
        write!(out, "{:>13}", "mean cycles")?;
    }
    writeln!(out, "  {:<24} function ({})", "module", ranking.labels)?;
    for row in &ranking.functions {
        write!(out, "{:>9} {:>9}", percent(row.share), row.samples)?;
        if has_inclusive {
            write!(
                out,
                "{:>13}",
                row.inclusive.map(percent).unwrap_or_default()
            )?;
        }
        if has_latency {
            let latency = row.latency.map(|cycles| format!("{cycles:.1}"));
            write!(out, "{:>13}", latency.unwrap_or_default())?;
        }
        writeln!(
            out,
            "  {:<24} {}",
            printable(row.module),
            printable(row.function)
        )?;
    }
    Ok(())
}

fn write_distributions(out: &mut impl Write, rows: &[&Distribution]) -> io::Result<()> {
    let Some(first) = rows.first() else {
        return Ok(());
    };
    writeln!(
        out,
        "\n{:>9} {:>12} {:>10} {:>10} {:>10}  {}",
        "samples", "sum", "mean", "p50 <=", "p99 <=", first.name
    )?;
    for row in rows {
        // The mean of no samples is not a number, and so no duration.
        let show = |value: f64, decimals| match Duration::try_from_secs_f64(value) {
            Ok(duration) if row.seconds => format!("{duration:.1?}"),
            _ => format!("{value:.decimals$}"),
        };
        writeln!(
            out,
            "{:>9} {:>12} {:>10} {:>10} {:>10}  {}",
            row.count,
            show(row.sum, 0),
            show(row.sum / row.count as f64, 1),
            show(row.p50, 0),
            show(row.p99, 0),
            row.labels
        )?;
    }
    Ok(())
}

fn write_numbers(out: &mut impl Write, rows: &[&Number]) -> io::Result<()> {
    if !rows.is_empty() {
        writeln!(out)?;
    }
    for row in rows {
        let value = (row.value * ROUNDING).round() / ROUNDING;
        writeln!(out, "{value:>14}  {} {}", row.name, row.labels)?;
    }
    Ok(())
}

fn write_summary(out: &mut impl Write, summary: &Summary, session: &str) -> io::Result<()> {
    for ranking in &summary.rankings {
        if ranking.session == session {
            write_ranking(out, ranking)?;
        }
    }
    let mut distributions: Vec<_> = summary.distributions.iter().collect();
    distributions.retain(|row| row.session == session);
    write_distributions(out, &distributions)?;
    let mut numbers: Vec<_> = summary.numbers.iter().collect();
    numbers.retain(|row| row.session == session && row.value > 0.0);
    write_numbers(out, &numbers)
}

fn samples_of(snapshot: &Snapshot, session: &str) -> f64 {
    for (_, series) in snapshot.series() {
        if series.family == Family::SessionSamples && series.labels.get("session") == Some(session)
        {
            return series.number().unwrap_or(0.0);
        }
    }
    0.0
}

pub fn write(out: &mut impl Write, snapshot: &Snapshot) -> io::Result<()> {
    let summaries: Vec<_> = busiest(snapshot)
        .into_iter()
        .map(|cgroup| (cgroup.path, Summary::of(snapshot, cgroup.path)))
        .collect();
    for (index, source) in snapshot.sources.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        let name = printable(&source.name);
        let samples = samples_of(snapshot, &source.name);
        writeln!(
            out,
            "{name}: {samples} samples ({})",
            printable(&source.detail)
        )?;
        for (path, summary) in &summaries {
            let mut text = Vec::new();
            write_summary(&mut text, summary, &source.name)?;
            if !text.is_empty() && *path != "/" {
                writeln!(out, "\ncgroup {}", printable(path))?;
            }
            out.write_all(&text)?;
        }
    }
    Ok(())
}
