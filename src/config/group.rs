//! The settings of a counting group.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::read::{choice, entries, or_default};
use super::sources::Source;
use super::{At, Invalid, Name, OneOrMany, Process, Scope, When};
use crate::syntax::{CpuList, EventSpec, Formula, PathGlob, nearest};

const MAX_EVENTS: usize = 64;
const MAX_FORMULAS: usize = 64;

choice!(Engine { Auto = "auto", Shared = "shared", Kernel = "kernel" });
choice!(Per { Cpu = "cpu", Cgroup = "cgroup", Process = "process" });
choice!(Preset {
    Ipc = "ipc",
    Cache = "cache",
    Branch = "branch",
    Tlb = "tlb",
    Topdown = "topdown",
    MemoryBandwidth = "memory-bandwidth",
    L3 = "l3",
    CrossSocket = "cross-socket",
    Pcie = "pcie",
});

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Group {
    /// The `group` label. A preset's group takes the preset's name.
    pub name: Option<At<Name>>,
    pub preset: Option<Preset>,
    /// One perf group, in perf's event syntax.
    pub events: OneOrMany<At<EventSpec>>,
    per: Option<At<OneOrMany<Per>>>,
    /// Formulas over the events, by the name of their `metric` label.
    #[serde(deserialize_with = "entries")]
    pub derived: BTreeMap<Name, At<Formula>>,
    pub engine: Option<Engine>,
    /// Globs that stand in for `cgroups.include`.
    cgroups: Option<OneOrMany<PathGlob>>,
    cpus: Option<OneOrMany<CpuList>>,
    /// Process ids or names.
    processes: OneOrMany<Process>,
    #[serde(deserialize_with = "or_default")]
    pub when: When,
}

impl Source for Group {
    type Word = Preset;

    fn from_word(preset: Preset) -> Self {
        Self {
            preset: Some(preset),
            ..Self::default()
        }
    }
}

/// The likely mistake in a formula's input that is none of the events.
fn input_hint(input: &str, labels: &[&str]) -> String {
    let is_subtraction =
        |label| input.contains(&format!("-{label}")) || input.contains(&format!("{label}-"));
    match nearest(input, labels) {
        Some(label) if !is_subtraction(label) => format!("did you mean {label}?"),
        _ => "a minus needs spaces around it".into(),
    }
}

impl Group {
    pub fn name(&self) -> &str {
        match (&self.name, self.preset) {
            (Some(name), _) => &name.0,
            (None, Some(preset)) => preset.word(),
            (None, None) => "",
        }
    }

    pub fn per(&self, per: Per) -> bool {
        match &self.per {
            Some(list) => list.contains(&per),
            None if self.processes.is_empty() => per != Per::Process,
            None => per == Per::Process,
        }
    }

    pub fn scope(&self) -> Scope {
        Scope::new(self.cgroups.as_ref(), self.cpus.as_ref(), &self.processes)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        if self.name().is_empty() {
            return Err(Invalid::new("name", "a group needs a name or a preset"));
        }
        self.validate_events()?;
        self.validate_per()?;
        self.validate_formulas()
    }

    fn validate_events(&self) -> Result<(), Invalid> {
        let has_events = !self.events.is_empty();
        if has_events == self.preset.is_some() {
            let reason = "a group needs either events or a preset";
            return Err(Invalid::new("events", reason));
        }
        if self.events.len() > MAX_EVENTS {
            let reason = format!("a group has at most {MAX_EVENTS} events");
            return Err(Invalid::new("events", reason));
        }
        for (index, event) in self.events.iter().enumerate() {
            let label = &event.label;
            if self.events[..index].iter().any(|old| old.label == *label) {
                let reason =
                    format!("{label:?} is repeated; each event of a group needs its own name");
                return Err(Invalid::new("events", reason).at(Some(event)));
            }
        }
        Ok(())
    }

    fn validate_per(&self) -> Result<(), Invalid> {
        let invalid = |reason| Err(Invalid::new("per", reason).at(self.per.as_ref()));
        if self.per.as_ref().is_some_and(|list| list.is_empty()) {
            return invalid("needs cpu, cgroup or process");
        }
        let has_processes = !self.processes.is_empty();
        if self.per(Per::Process) != has_processes {
            return invalid("`per: [process]` and `processes` need each other");
        }
        Ok(())
    }

    fn validate_formulas(&self) -> Result<(), Invalid> {
        if self.derived.len() > MAX_FORMULAS {
            let reason = format!("a group has at most {MAX_FORMULAS} formulas");
            return Err(Invalid::new("derived", reason));
        }
        // A preset's events differ by chip, so its formulas are checked on the host.
        if self.preset.is_some() {
            return Ok(());
        }
        let labels: Vec<_> = self.events.iter().map(|event| &*event.label).collect();
        for formula in self.derived.values() {
            for input in formula.inputs() {
                let is_event = labels.iter().any(|label| label.eq_ignore_ascii_case(input));
                if !is_event && input != Formula::DURATION {
                    let reason = format!(
                        "{input:?} is not one of the group's events, {} ({})",
                        labels.join(", "),
                        input_hint(input, &labels)
                    );
                    return Err(Invalid::new("derived", reason).at(Some(formula)));
                }
            }
        }
        Ok(())
    }
}
