//! Counts of whole CPUs, and of uncore PMUs, which are opened on one CPU of each instance.

use std::collections::BTreeMap;

use super::cpus::Spell;
use super::fit::Part;
use super::ledger::{Ledger, Party};
use super::perf_group::PerfGroup;
use super::scaler::Scaler;
use super::{Context, Meter};
use crate::events::Home;
use crate::kernel::Target;
use crate::model::Problem;

struct Open {
    group: PerfGroup,
    scaler: Scaler,
    socket: String,
}

pub struct PerCpu {
    part: Part,
    open: BTreeMap<Spell, Open>,
    problem: Option<Problem>,
    generation: (u64, usize),
}

impl PerCpu {
    pub fn new(part: Part) -> Self {
        Self {
            part,
            open: BTreeMap::new(),
            problem: None,
            generation: (0, 0),
        }
    }
}

impl Meter for PerCpu {
    fn reconcile(&mut self, context: &Context, ledger: &mut Ledger) {
        let changed =
            std::mem::replace(&mut self.generation, context.cpus.generation()) != self.generation;
        if !changed && self.problem.is_none() {
            return;
        }
        self.read(ledger);
        // When its CPU goes, the kernel moves an uncore PMU to another, and says which in `cpumask`.
        if let Home::Uncore { pmu, .. } = &self.part.home {
            let now = context
                .node
                .host
                .pmus()
                .into_iter()
                .find(|found| found.name == *pmu);
            self.part.cpus = now.and_then(|pmu| pmu.cpumask).or(self.part.cpus.take());
        }
        self.open
            .retain(|spell, _| context.cpus.holds(*spell) && self.part.runs_on(spell.cpu));
        self.problem = None;
        for spell in context
            .cpus
            .iter()
            .filter(|spell| self.part.runs_on(spell.cpu))
        {
            let std::collections::btree_map::Entry::Vacant(slot) = self.open.entry(spell) else {
                continue;
            };
            match PerfGroup::open(
                &*context.node.kernel,
                self.part.attrs(),
                Target::Cpu(spell.cpu),
            ) {
                Ok(group) => {
                    _ = slot.insert(Open {
                        group,
                        scaler: Scaler::default(),
                        socket: context.node.host.socket(spell.cpu),
                    })
                }
                Err(error) => {
                    self.problem = Some(
                        self.part
                            .explain(context.node, &error)
                            .about(format_args!("CPU {}", spell.cpu)),
                    )
                }
            }
        }
    }

    fn read(&mut self, ledger: &mut Ledger) {
        for (spell, open) in &mut self.open {
            let party = match &self.part.home {
                Home::Uncore { pmu, .. } => Party::Uncore {
                    pmu,
                    socket: &open.socket,
                },
                _ => Party::Cpu(spell.cpu),
            };
            ledger.credit(party, &self.part, &mut open.scaler, &open.group.delta());
        }
        ledger.problems.extend(self.problem.clone());
    }

    fn descriptors(&self) -> (usize, usize) {
        (
            if matches!(self.part.home, Home::Uncore { .. }) {
                1
            } else {
                self.part.counters.len()
            },
            0,
        )
    }
}
