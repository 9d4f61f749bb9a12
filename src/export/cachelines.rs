//! Contended cache lines, as a table for a terminal and as the page gets them.

use std::io::{self, Write};

use serde::Serialize;

use crate::model::{ContendedLine, Contention, LineUse, Profile, printable};

/// The page shows so many.
const MAX_SHOWN: usize = 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Addresses {
    Shown,
    /// Lines are numbered instead.
    Hidden,
}

/// Why there is no line to show.
fn absence(contention: Contention) -> String {
    match contention {
        Contention::Unreported(reason) => format!("contended cache lines cannot be found: {reason}"),
        Contention::Reported | Contention::Unrelated => {
            "no contended cache line: no sample with a data address hit a modified line or a peer's cache".into()
        }
    }
}

fn address_space(line: &ContendedLine) -> String {
    match line.pid {
        None => "physical".into(),
        Some(0) => "kernel".into(),
        Some(pid) => format!("pid {pid}"),
    }
}

fn write_use(out: &mut impl Write, used: &LineUse) -> io::Result<()> {
    let operation = if used.store { "store" } else { "load" };
    let mut place = format!(
        "{}+{:#x} ({})",
        used.function.name, used.code, used.function.module
    );
    if let Some(variable) = &used.variable {
        place += &format!(" at {variable}");
    }
    writeln!(
        out,
        "  {:>#6x} {operation:>6} {:>9} {:>9}  {}",
        used.offset,
        used.samples,
        used.contended,
        printable(&place)
    )
}

pub fn write(
    out: &mut impl Write,
    lines: &[ContendedLine],
    contention: Contention,
    addresses: Addresses,
) -> io::Result<()> {
    if lines.is_empty() {
        return writeln!(out, "{}", absence(contention));
    }
    for (index, line) in lines.iter().enumerate() {
        let name = match addresses {
            Addresses::Shown => format!("{:#x}", line.address),
            Addresses::Hidden => (index + 1).to_string(),
        };
        writeln!(
            out,
            "cache line {name} ({}): {} contended hits",
            address_space(line),
            line.contended
        )?;
        writeln!(
            out,
            "  {:>6} {:>6} {:>9} {:>9}  code",
            "offset", "op", "samples", "contended"
        )?;
        for used in &line.uses {
            write_use(out, used)?;
        }
    }
    Ok(())
}

/// It has no address.
#[derive(Serialize)]
struct LineView<'a> {
    address_space: String,
    cgroup: Option<&'a str>,
    contended: u64,
    uses: &'a [LineUse],
}

#[derive(Serialize)]
pub struct ContentionView<'a> {
    lines: Vec<LineView<'a>>,
    absence: Option<String>,
}

impl<'a> ContentionView<'a> {
    /// `None` unless the profile is of memory operations.
    pub fn of(profile: &'a Profile) -> Option<Self> {
        let view = |line: &'a ContendedLine| LineView {
            address_space: address_space(line),
            cgroup: line.cgroup.as_deref(),
            contended: line.contended,
            uses: &line.uses,
        };
        let lines = &profile.contended_lines;
        (profile.contention != Contention::Unrelated).then(|| Self {
            lines: lines.iter().take(MAX_SHOWN).map(view).collect(),
            absence: lines.is_empty().then(|| absence(profile.contention)),
        })
    }
}
