//! Per-cgroup counts from one group for each CPU, sampled at cgroup switches. It gives the per-CPU counts too.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cpus::OnlinePeriod;
use super::fit::Part;
use super::meter::{Context, Descriptors, EngineSettings, Meter};
use super::rests;
use super::scaler::Scaler;
use super::switch_records::Drained;
use super::switch_sampler::{MAX_OWN_DESCRIPTORS, SwitchSampler};
use super::switches::{Attribution, OWN_EVENTS};
use super::totals::{GroupTotals, Subject};
use crate::identity::Directory;
use crate::kernel::{Node, instant_at, monotonic_nanoseconds};
use crate::model::{CgroupId, CpuId, Map, Overhead, Problem, Text};
use crate::overhead::{Governor, Share, Step};

/// The rings of one part share this much, within the bounds for each.
const RING_MEMORY: usize = 4 << 20;
const MIN_RING_SIZE: usize = 32 << 10;
const MAX_RING_SIZE: usize = 512 << 10;
/// Once this many cgroups have counts, those are added to the totals without waiting for a reading.
const MAX_PENDING_CGROUPS: usize = 4096;
/// Past this, all that is known of the cgroups that ran is dropped, and found again as they run.
const MAX_LEAF_BYTES: usize = 2 << 20;
/// What a [`Leaf`] takes with its place in the map, apart from its owners and counters.
const LEAF_OVERHEAD: usize = 192;

struct CpuEvents {
    sampler: SwitchSampler,
    scaler: Scaler,
}

/// A cgroup that has run tasks of its own.
#[derive(Default)]
struct Leaf {
    scaler: Scaler,
    /// The selected cgroups that it counts in. `None` until they are looked up.
    owners: Option<Vec<Text>>,
}

impl Leaf {
    /// At most this, since paths are mostly shared with the tree.
    fn bytes(&self, part: &Part) -> usize {
        let owners = self.owners.iter().flatten();
        let paths: usize = owners.map(|path| size_of::<Text>() + path.len()).sum();
        LEAF_OVERHEAD + paths + 2 * size_of::<u64>() * part.counters.len()
    }
}

pub struct SharedEngine {
    part: Part,
    settings: EngineSettings,
    directory: Arc<Directory>,
    /// Whether the group wants per-CPU counts too.
    per_cpu: bool,
    cpus: BTreeMap<OnlinePeriod, CpuEvents>,
    /// Counts that are not yet in the totals.
    pending: Attribution,
    leaves: Map<CgroupId, Leaf>,
    leaf_bytes: usize,
    /// The directory's generation that the leaves' owners were looked up in.
    generation: Option<u64>,
    governor: Governor,
    share: Share,
    /// `max_switch_rate` is a lower bound than its share of the budget.
    is_bound_by_rate: bool,
    problem: Option<Problem>,
}

fn note_drained(drained: &Drained, cpu: CpuId, governor: &mut Governor, totals: &mut GroupTotals) {
    governor.note_events(cpu, drained.samples + drained.lost_records);
    totals.dropped("lost_records", drained.lost_records);
    if drained.has_gap {
        totals.cgroups.mark_gap();
    }
}

impl SharedEngine {
    pub fn new(
        node: &Node,
        part: Part,
        settings: EngineSettings,
        per_cpu: bool,
        cost: Duration,
    ) -> Self {
        Self {
            part,
            settings,
            directory: node.directory.clone(),
            per_cpu,
            cpus: BTreeMap::new(),
            pending: Attribution::default(),
            leaves: Map::default(),
            leaf_bytes: 0,
            generation: None,
            governor: rests::governor(cost),
            share: node.overhead.join(),
            is_bound_by_rate: false,
            problem: None,
        }
    }

    fn drain(&mut self, totals: &mut GroupTotals) {
        for (period, CpuEvents { sampler, .. }) in &mut self.cpus {
            let drained = sampler.drain(&self.directory.tree, &mut self.pending);
            note_drained(&drained, period.cpu, &mut self.governor, totals);
            sampler.adjust_timer();
        }
        if self.pending.by_cgroup.len() > MAX_PENDING_CGROUPS {
            self.add_pending(totals);
        }
    }

    /// The load that it may put on each CPU.
    fn allowance(&mut self) -> f64 {
        let records_a_switch = if self.part.is_hardware() { 2.0 } else { 1.0 };
        let switch_cost = records_a_switch * self.governor.cost().as_secs_f64();
        let at_max_rate = self.settings.max_switch_rate as f64 * switch_cost;
        let share = self
            .share
            .allowance(self.governor.demand().min(at_max_rate));
        self.is_bound_by_rate = at_max_rate < share;
        share.min(at_max_rate)
    }

    /// Rests and resumes its CPUs, as their rates of switches call for.
    fn govern(&mut self, totals: &mut GroupTotals) {
        let allowance = self.allowance();
        while let Some(step) = self.governor.step(monotonic_nanoseconds(), allowance) {
            let samplers = self
                .cpus
                .iter_mut()
                .filter(|(period, _)| step.cpus().contains(&period.cpu));
            for (period, CpuEvents { sampler, .. }) in samplers {
                match step {
                    Step::Rest(_) | Step::EndSlice(_) => {
                        let drained = sampler.rest(&self.directory.tree, &mut self.pending);
                        note_drained(&drained, period.cpu, &mut self.governor, totals);
                        totals.dropped("duty_cycle", self.is_bound_by_rate.into());
                    }
                    Step::BeginSlice { .. } => sampler.begin_slice(),
                    Step::Resume(_) => sampler.resume(),
                }
            }
            if let Step::Rest(_) = step {
                self.add_pending(totals);
            }
        }
        if self.governor.is_resting() {
            totals.cgroups.note_rest(&self.part);
        }
    }

    /// Forgets the leaves' owners if cgroups or names have changed, and the leaves that are long gone.
    fn refresh_leaves(&mut self) {
        let generation = Some(self.directory.generation());
        if self.generation == generation {
            return;
        }
        self.generation = generation;
        self.leaf_bytes = 0;
        self.leaves.retain(|id, leaf| {
            leaf.owners = None;
            let is_known = self.directory.tree.path(*id).is_some();
            if is_known {
                self.leaf_bytes += leaf.bytes(&self.part);
            }
            is_known
        });
    }

    /// Looks up a leaf's owners, unless they are known.
    fn find_owners(&mut self, id: CgroupId) {
        if self.leaf_bytes > MAX_LEAF_BYTES {
            self.leaves.clear();
            self.leaf_bytes = 0;
        }
        let leaf = self.leaves.entry(id).or_default();
        if leaf.owners.is_none() {
            let path = self.directory.tree.path(id);
            let selection = &self.settings.selection;
            leaf.owners = path.map(|path| selection.owners(&self.directory, &path));
            self.leaf_bytes += leaf.bytes(&self.part);
        }
    }

    fn add_pending(&mut self, totals: &mut GroupTotals) {
        self.refresh_leaves();
        let pending = std::mem::take(&mut self.pending);
        totals.add_unowned_time(pending.unowned);
        totals.dropped("unsampled_switches", pending.unsampled);
        for (id, delta) in pending.by_cgroup {
            self.find_owners(id);
            match self.leaves.get_mut(&id) {
                Some(Leaf {
                    scaler,
                    owners: Some(owners),
                }) => {
                    totals.add(Subject::Cgroups(owners), &self.part, scaler, &delta);
                }
                _ => totals.add_unowned_time(delta.ran + delta.missed),
            }
        }
    }

    fn add_estimates(&mut self, totals: &mut GroupTotals) {
        let cpus = self.cpus.values_mut();
        let estimates =
            Vec::from_iter(cpus.flat_map(|events| events.sampler.records.rests.estimate()));
        for (id, estimate) in estimates {
            self.find_owners(id);
            if let Some(owners) = &self.leaves[&id].owners {
                totals.add_estimate(owners, &self.part, &estimate);
            }
        }
    }

    fn open_missing_cpus(&mut self, context: &Context) {
        self.problem = None;
        let share = RING_MEMORY / context.cpus.count().max(1);
        let wanted_size = share.clamp(MIN_RING_SIZE, MAX_RING_SIZE) as u64;
        for period in context.cpus.iter() {
            let cpu = period.cpu;
            if !self.part.runs_on(cpu) || self.cpus.contains_key(&period) {
                continue;
            }
            let ring_size = wanted_size.min(context.node.host.buffer_limit()) as usize;
            match SwitchSampler::open(context.node, &self.part, cpu, ring_size) {
                Ok(sampler) => {
                    let scaler = Scaler::default();
                    self.cpus.insert(period, CpuEvents { sampler, scaler });
                }
                Err(problem) => self.problem = Some(problem.about(format_args!("CPU {cpu}"))),
            }
        }
    }
}

impl Meter for SharedEngine {
    fn reconcile(&mut self, context: &Context, totals: &mut GroupTotals) {
        self.drain(totals);
        let is_current = |period: &OnlinePeriod| context.cpus.is_current(*period);
        if !self.cpus.keys().all(is_current) {
            self.read(totals);
            for (period, _) in self.cpus.extract_if(.., |period, _| !is_current(period)) {
                self.governor.forget(period.cpu);
            }
        }
        self.govern(totals);
        self.open_missing_cpus(context);
    }

    fn read(&mut self, totals: &mut GroupTotals) {
        self.drain(totals);
        if self.per_cpu {
            for (period, events) in &mut self.cpus {
                let delta = events.sampler.cpu_delta();
                let subject = Subject::Cpu(period.cpu);
                totals.add(subject, &self.part, &mut events.scaler, &delta);
            }
        }
        self.add_pending(totals);
        self.add_estimates(totals);
    }

    fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::from_iter(self.problem.clone());
        if self.is_bound_by_rate && self.governor.is_resting() {
            problems.push(Problem::degraded(
                "cgroups switch faster than cgroups.max_switch_rate, so the engine is on a duty cycle and estimates the rest",
                "raise the rate",
            ));
        }
        problems
    }

    fn descriptors(&self) -> Descriptors {
        let own = if self.part.is_hardware() {
            MAX_OWN_DESCRIPTORS
        } else {
            OWN_EVENTS
        };
        Descriptors {
            per_cpu: own + self.part.counters.len(),
            per_cgroup_and_cpu: 0,
        }
    }

    fn configure_engine(&mut self, settings: &EngineSettings) {
        self.settings = settings.clone();
        self.generation = None;
    }

    fn due(&self) -> Option<Instant> {
        self.governor.due().map(instant_at)
    }

    fn overhead(&self) -> Option<Overhead> {
        Some(self.governor.overhead())
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        let cpus = self.cpus.values();
        cpus.map(|events| events.sampler.wakeup()).collect()
    }
}
