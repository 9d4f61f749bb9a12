//! Counts of whole CPUs, and of uncore PMUs, which are opened on one CPU of each instance.

use std::collections::BTreeMap;

use super::cpus::OnlinePeriod;
use super::fit::Part;
use super::meter::{Context, Descriptors, Meter};
use super::perf_group::PerfGroup;
use super::scaler::Scaler;
use super::totals::{GroupTotals, Subject};
use crate::events::Home;
use crate::kernel::{Node, Target};
use crate::model::Problem;

struct CpuEvents {
    group: PerfGroup,
    scaler: Scaler,
    socket: String,
}

pub struct PerCpu {
    part: Part,
    open: BTreeMap<OnlinePeriod, CpuEvents>,
    problem: Option<Problem>,
    /// The generation of the CPUs that the events were opened for.
    cpu_generation: Option<u64>,
}

impl PerCpu {
    pub fn new(part: Part) -> Self {
        Self {
            part,
            open: BTreeMap::new(),
            problem: None,
            cpu_generation: None,
        }
    }

    /// When its CPU goes, the kernel moves an uncore PMU to another, and says which in `cpumask`.
    fn follow_uncore_pmu(&mut self, node: &Node) {
        let mut pmus = node.host.pmus().into_iter();
        let found = pmus.find(|pmu| Some(pmu.name.as_str()) == self.part.pmu());
        if let Some(cpumask) = found.and_then(|pmu| pmu.cpumask) {
            self.part.cpus = Some(cpumask);
        }
    }
}

impl Meter for PerCpu {
    fn reconcile(&mut self, context: &Context, totals: &mut GroupTotals) {
        let Context { node, cpus, .. } = context;
        if self.cpu_generation == Some(cpus.generation()) && self.problem.is_none() {
            return;
        }
        self.cpu_generation = Some(cpus.generation());
        self.read(totals);
        if self.part.is_uncore() {
            self.follow_uncore_pmu(node);
        }
        self.open
            .retain(|period, _| cpus.is_current(*period) && self.part.runs_on(period.cpu));
        self.problem = None;
        for period in cpus.iter() {
            let cpu = period.cpu;
            if !self.part.runs_on(cpu) || self.open.contains_key(&period) {
                continue;
            }
            match PerfGroup::open(&*node.kernel, self.part.attrs(), Target::Cpu(cpu)) {
                Ok(group) => {
                    let events = CpuEvents {
                        group,
                        scaler: Scaler::default(),
                        socket: node.host.socket(cpu),
                    };
                    self.open.insert(period, events);
                }
                Err(error) => {
                    let problem = self.part.explain(node, &error);
                    self.problem = Some(problem.about(format_args!("CPU {cpu}")));
                }
            }
        }
    }

    fn read(&mut self, totals: &mut GroupTotals) {
        for (period, events) in &mut self.open {
            let subject = match &self.part.home {
                Home::Uncore { pmu, .. } => Subject::Uncore {
                    pmu,
                    socket: &events.socket,
                },
                _ => Subject::Cpu(period.cpu),
            };
            let delta = events.group.delta();
            totals.add(subject, &self.part, &mut events.scaler, &delta);
        }
    }

    fn problems(&self) -> Vec<Problem> {
        Vec::from_iter(self.problem.clone())
    }

    fn descriptors(&self) -> Descriptors {
        // An uncore PMU is open on few CPUs, so one descriptor for each CPU covers it.
        let per_cpu = if self.part.is_uncore() {
            1
        } else {
            self.part.counters.len()
        };
        Descriptors {
            per_cpu,
            per_cgroup_and_cpu: 0,
        }
    }
}
