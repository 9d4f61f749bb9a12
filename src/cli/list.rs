//! `list`: the events and presets of this host.

use std::io::Write;
use std::path::PathBuf;

use super::{Failure, Outcome};
use crate::config::{Config, Preset};
use crate::events::Resolver;
use crate::kernel::{Node, Target};
use crate::model::Flag;
use crate::syntax::{EventSpec, NameGlob, nearest};

#[derive(clap::Args)]
pub struct List {
    /// A part of the name, in any letter case; * is any text
    pattern: Option<String>,
    /// A config file, for its event_files
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Whether the host has an event. Which generic ones a CPU has shows only by opening them.
fn is_available(node: &Node, resolver: &Resolver, event: &EventSpec) -> bool {
    let opens = |found: &crate::events::Resolved| {
        let attr = found
            .attr
            .with(&[Flag::Disabled, Flag::ExcludeKernel, Flag::ExcludeHv]);
        match node.kernel.open(&attr, Target::Thread(0, None), None) {
            Err(error) => node.explain(&attr, &error).state != crate::model::State::Unsupported,
            Ok(_) => true,
        }
    };
    let generic = matches!(event.body, crate::syntax::Body::Generic { .. });
    resolver
        .resolve(event)
        .is_ok_and(|found| !generic || found.iter().any(opens))
}

impl List {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        let (config, (node, _)) = (
            Config::load(self.config.as_deref()).map_err(Failure::Input)?,
            Node::real(),
        );
        let resolver = Resolver::new(&node.host, &config.event_files);
        resolver
            .file_problems()
            .iter()
            .for_each(|problem| tracing::warn!("{problem}"));
        let mut rows = Vec::new();
        for preset in Preset::ALL {
            let note = match preset.recipe(node.host.machine.chip) {
                Ok(recipe)
                    if recipe
                        .events
                        .iter()
                        .any(|event| is_available(&node, &resolver, event)) =>
                {
                    recipe.derived.into_keys().collect::<Vec<_>>().join(", ")
                }
                Ok(_) => "not available: this host lacks its events".into(),
                Err(_) => "not available on this CPU model".into(),
            };
            rows.push((preset.word().to_owned(), "preset", note));
        }
        let works = |name: &str| {
            name.parse()
                .is_ok_and(|event| is_available(&node, &resolver, &event))
        };
        let entries = resolver
            .entries()
            .into_iter()
            .filter(|entry| entry.origin != "hardware" || works(&entry.name));
        rows.extend(
            entries.map(|entry| (entry.name, entry.origin, entry.unit.unwrap_or_default())),
        );
        let pattern = self.pattern.unwrap_or_default();
        let glob = NameGlob::new(&format!("*{}*", pattern.to_lowercase()));
        let mut shown = rows
            .iter()
            .filter(|row| {
                glob.matches(&row.0.to_lowercase()) || row.1.eq_ignore_ascii_case(&pattern)
            })
            .peekable();
        if shown.peek().is_none() {
            let hint = nearest(&pattern, rows.iter().map(|row| &row.0))
                .map(|name| format!("; did you mean {name}?"));
            tracing::warn!(
                "no event or preset here matches {pattern:?}{}",
                hint.unwrap_or_default()
            );
        }
        Ok(shown.try_for_each(|(name, origin, note)| {
            writeln!(
                out,
                "{}",
                crate::model::printable(format!("{name:<44} {origin:<10} {note}").trim_end())
            )
        })?)
    }
}
