//! `list`: the events and presets of this host.

use std::io::Write;
use std::path::PathBuf;

use super::{Failure, Outcome};
use crate::config::{Config, Preset};
use crate::events::{Origin, Resolved, Resolver};
use crate::kernel::{Node, Target};
use crate::model::{Flag, State, printable};
use crate::syntax::{Body, EventSpec, NameGlob, nearest};

#[derive(clap::Args)]
pub struct List {
    /// A part of the name, in any letter case; * is any text
    pattern: Option<String>,
    /// A config file, for its event_files
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// One line of the output.
struct Row {
    name: String,
    origin: &'static str,
    note: String,
}

/// Whether the kernel knows an event, even if this user may not open it.
fn is_supported(node: &Node, event: &Resolved) -> bool {
    let attr = event
        .attr
        .with(&[Flag::Disabled, Flag::ExcludeKernel, Flag::ExcludeHv]);
    match node.kernel.open(&attr, Target::Thread(0, None), None) {
        Ok(_) => true,
        Err(error) => node.explain(&attr, &error).state != State::Unsupported,
    }
}

/// Whether the host has an event. Which generic ones a CPU has shows only by opening them.
fn is_available(node: &Node, resolver: &Resolver, event: &EventSpec) -> bool {
    let Ok(resolved) = resolver.resolve(event) else {
        return false;
    };
    match event.body {
        Body::Generic { .. } => resolved.iter().any(|event| is_supported(node, event)),
        _ => true,
    }
}

/// The preset's metrics, or why it has none here.
fn preset_note(node: &Node, resolver: &Resolver, preset: Preset) -> String {
    let Ok(recipe) = preset.recipe(node.host.machine.chip) else {
        return "not available on this CPU model".into();
    };
    let mut events = recipe.events.iter();
    if !events.any(|event| is_available(node, resolver, event)) {
        return "not available: this host lacks its events".into();
    }
    recipe.derived.into_keys().collect::<Vec<_>>().join(", ")
}

fn rows(node: &Node, resolver: &Resolver) -> Vec<Row> {
    let mut rows = Vec::new();
    for preset in Preset::ALL {
        rows.push(Row {
            name: preset.word().to_owned(),
            origin: "preset",
            note: preset_note(node, resolver, *preset),
        });
    }
    for entry in resolver.entries() {
        let is_available = |event: EventSpec| is_available(node, resolver, &event);
        if entry.origin == Origin::Hardware && !entry.name.parse().is_ok_and(is_available) {
            continue;
        }
        rows.push(Row {
            name: entry.name,
            origin: entry.origin.into(),
            note: entry.unit.unwrap_or_default(),
        });
    }
    rows
}

impl List {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let config = Config::load(self.config.as_deref()).map_err(Failure::Input)?;
        let (node, _cgroup_watch) = Node::real();
        let resolver = Resolver::new(&node.host, &config.event_files);
        for problem in resolver.file_problems() {
            tracing::warn!("{problem}");
        }

        let rows = rows(&node, &resolver);
        let pattern = self.pattern.unwrap_or_default();
        let glob = NameGlob::new(&format!("*{}*", pattern.to_lowercase()));
        let matches = |row: &&Row| {
            glob.matches(&row.name.to_lowercase()) || row.origin.eq_ignore_ascii_case(&pattern)
        };
        let shown: Vec<_> = rows.iter().filter(matches).collect();
        if shown.is_empty() {
            let hint = nearest(&pattern, rows.iter().map(|row| &row.name))
                .map(|name| format!("; did you mean {name}?"))
                .unwrap_or_default();
            tracing::warn!("no event or preset here matches {pattern:?}{hint}");
        }
        for Row { name, origin, note } in shown {
            let line = format!("{name:<44} {origin:<10} {note}");
            writeln!(out, "{}", printable(line.trim_end()))?;
        }
        Ok(())
    }
}
