//! The settings of a counting group.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::value::{choice, section};
use super::{At, Invalid, Name, OneOrMany, Process, Scope, When};
use crate::syntax::{CpuList, EventSpec, Formula, PathGlob, nearest};

const MAX_EVENTS: usize = 64;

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
    #[serde(deserialize_with = "section")]
    pub derived: BTreeMap<Name, At<Formula>>,
    pub engine: Option<Engine>,
    /// Globs that stand in for `cgroups.include`.
    cgroups: Option<OneOrMany<PathGlob>>,
    cpus: Option<OneOrMany<CpuList>>,
    /// Process ids or names.
    processes: OneOrMany<Process>,
    #[serde(deserialize_with = "section")]
    pub when: When,
}

impl Group {
    pub fn name(&self) -> &str {
        self.name
            .as_ref()
            .map(|name| name.0.as_str())
            .or(self.preset.map(Preset::word))
            .unwrap_or_default()
    }

    pub fn per(&self, per: Per) -> bool {
        match &self.per {
            Some(list) => list.contains(&per),
            None => (per == Per::Process) != self.processes.is_empty(),
        }
    }

    pub fn scope(&self) -> Scope {
        Scope::new(self.cgroups.as_ref(), self.cpus.as_ref(), &self.processes)
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        let per_line = self.per.as_ref().map(|per| per.line);
        let checks = [
            (
                self.name().is_empty(),
                "name",
                None,
                "a group needs a name or a preset",
            ),
            (
                self.preset.is_some() != self.events.is_empty(),
                "events",
                None,
                "a group needs either events or a preset",
            ),
            (
                self.events.len() > MAX_EVENTS,
                "events",
                None,
                "a group has at most 64 events",
            ),
            (
                self.derived.len() > MAX_EVENTS,
                "derived",
                None,
                "a group has at most 64 formulas",
            ),
            (
                self.per.as_ref().is_some_and(|per| per.is_empty()),
                "per",
                per_line,
                "needs cpu, cgroup or process",
            ),
            (
                self.per(Per::Process) == self.processes.is_empty(),
                "per",
                per_line,
                "`per: [process]` and `processes` need each other",
            ),
        ];
        if let Some((_, key, line, reason)) = checks.into_iter().find(|check| check.0) {
            return Err(Invalid::new(key, line, reason));
        }
        let labels: Vec<_> = self
            .events
            .iter()
            .map(|event| event.label.as_str())
            .collect();
        if let Some((_, event)) = self
            .events
            .iter()
            .enumerate()
            .find(|(i, event)| labels[..*i].contains(&&*event.label))
        {
            let reason = format!(
                "{:?} is repeated; each event of a group needs its own name",
                event.label
            );
            return Err(Invalid::new("events", Some(event.line), reason));
        }
        // A preset's events differ by chip, so its formulas are checked on the host.
        for formula in self.derived.values().filter(|_| self.preset.is_none()) {
            let known = |input: &&str| {
                *input == Formula::DURATION
                    || labels.iter().any(|label| label.eq_ignore_ascii_case(input))
            };
            if let Some(input) = formula.inputs().find(|input| !known(input)) {
                let hint = nearest(input, &labels)
                    .filter(|name| {
                        !input.contains(&format!("-{name}")) && !input.contains(&format!("{name}-"))
                    })
                    .map_or("a minus needs spaces around it".into(), |name| {
                        format!("did you mean {name}?")
                    });
                let reason = format!(
                    "{input:?} is not one of the group's events, {} ({hint})",
                    labels.join(", ")
                );
                return Err(Invalid::new("derived", Some(formula.line), reason));
            }
        }
        Ok(())
    }
}
