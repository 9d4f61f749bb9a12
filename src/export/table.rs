//! A replayed recording as tables for a terminal.

use std::io::{self, Write};
use std::time::Duration;

use super::summary::{Summary, busiest};
use crate::model::{ContendedLine, Family, Snapshot, printable};

fn write_summary(out: &mut impl Write, summary: &Summary, session: &str) -> io::Result<()> {
    for ranking in summary
        .rankings
        .iter()
        .filter(|ranking| ranking.session == session)
    {
        let (stacks, timed) = (
            ranking.functions.iter().any(|row| row.inclusive.is_some()),
            ranking.functions.iter().any(|row| row.latency.is_some()),
        );
        let column = |shown: bool, text: Option<String>| {
            if shown {
                format!("{:>13}", text.unwrap_or_default())
            } else {
                String::new()
            }
        };
        let more =
            column(stacks, Some("inclusive".into())) + &column(timed, Some("mean cycles".into()));
        writeln!(
            out,
            "\n{:>9} {:>9}{more}  {:<24} function ({})",
            "share", "samples", "module", ranking.labels
        )?;
        for row in &ranking.functions {
            let more = column(
                stacks,
                row.inclusive.map(|share| format!("{:.2}%", 100.0 * share)),
            ) + &column(timed, row.latency.map(|cycles| format!("{cycles:.1}")));
            writeln!(
                out,
                "{:>8.2}% {:>9}{more}  {:<24} {}",
                100.0 * row.share,
                row.samples,
                printable(row.module),
                printable(row.function)
            )?;
        }
    }
    let mut heading = None;
    for row in summary
        .distributions
        .iter()
        .filter(|row| row.session == session)
    {
        if heading.replace(&row.name).is_none() {
            writeln!(
                out,
                "\n{:>9} {:>12} {:>10} {:>10} {:>10}  {}",
                "samples", "sum", "mean", "p50 <=", "p99 <=", row.name
            )?;
        }
        let show = |value: f64, digits| {
            if row.seconds {
                format!("{:.1?}", Duration::from_secs_f64(value))
            } else {
                format!("{value:.digits$}")
            }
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
    for (index, row) in summary
        .numbers
        .iter()
        .filter(|row| row.session == session && row.value > 0.0)
        .enumerate()
    {
        writeln!(
            out,
            "{}{:>14}  {} {}",
            if index == 0 { "\n" } else { "" },
            (row.value * 1e6).round() / 1e6,
            row.name,
            row.labels
        )?;
    }
    Ok(())
}

pub fn write(out: &mut impl Write, snapshot: &Snapshot) -> io::Result<()> {
    let summaries: Vec<_> = busiest(snapshot)
        .into_iter()
        .map(|(path, ..)| (path, Summary::of(snapshot, path)))
        .collect();
    for (index, source) in snapshot.sources.iter().enumerate() {
        let samples = snapshot.series().find(|(_, series)| {
            series.family == Family::SessionSamples
                && series.labels.get("session") == Some(&source.name)
        });
        let samples = samples
            .and_then(|(_, series)| series.number())
            .unwrap_or(0.0);
        writeln!(
            out,
            "{}{}: {samples} samples ({})",
            if index == 0 { "" } else { "\n" },
            printable(&source.name),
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

pub fn write_cachelines(out: &mut impl Write, lines: &[ContendedLine]) -> io::Result<()> {
    if lines.is_empty() {
        return writeln!(
            out,
            "no contended cache line: no sample with a data address hit a modified line or a peer's cache"
        );
    }
    for line in lines {
        let space = line.pid.map_or("physical".into(), |pid| {
            if pid == 0 {
                "kernel".into()
            } else {
                format!("pid {pid}")
            }
        });
        writeln!(
            out,
            "cache line {:#x} ({space}): {} contended hits",
            line.address, line.contended
        )?;
        writeln!(
            out,
            "  {:>6} {:>6} {:>9} {:>9}  code",
            "offset", "op", "samples", "contended"
        )?;
        for used in &line.uses {
            let (offset, op) = (
                format!("{:#x}", used.offset),
                if used.store { "store" } else { "load" },
            );
            let code = format!(
                "{}+{:#x} ({})",
                used.function.name, used.code, used.function.module
            );
            writeln!(
                out,
                "  {offset:>6} {op:>6} {:>9} {:>9}  {}",
                used.samples,
                used.contended,
                printable(&code)
            )?;
        }
    }
    Ok(())
}
