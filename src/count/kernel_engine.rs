//! Per-cgroup counts from the kernel's cgroup events: one group for each cgroup and CPU.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::PERF_COUNT_SW_DUMMY;

use super::cpus::OnlinePeriod;
use super::fit::Part;
use super::kernel_rests::CpuRests;
use super::meter::{Context, Descriptors, EngineSettings, Meter};
use super::perf_group::PerfGroup;
use super::rests::{self, activity};
use super::scaler::Scaler;
use super::totals::{GroupTotals, Subject};
use crate::host::{Cgroup, Tree};
use crate::identity::Selection;
use crate::kernel::{Control, Node, Target, instant_at, monotonic_nanoseconds};
use crate::model::{Attr, CgroupId, CpuId, CpuTime, Map, Overhead, Problem, Set};
use crate::overhead::{Governor, Share, Step};

/// The longest that opening may keep the thread from readings and rings.
const MAX_OPENING_TIME: Duration = Duration::from_millis(50);
/// How often cgroups that do not all fit are ranked again, and failed ones retried.
const REVIEW_INTERVAL: Duration = Duration::from_secs(10);
/// The shortest time over which a cgroup's load is measured.
const MIN_LOAD_WINDOW: Duration = Duration::from_secs(1);
/// An open cgroup keeps its place until another is this many times as busy.
const INCUMBENT_ADVANTAGE: f64 = 2.0;

struct CpuEvents {
    group: PerfGroup,
    scaler: Scaler,
}

type CpusRests = BTreeMap<OnlinePeriod, CpuRests>;

struct CgroupEvents {
    cgroup: Arc<Cgroup>,
    cpus: BTreeMap<OnlinePeriod, CpuEvents>,
}

impl CgroupEvents {
    /// What it counts on a resting CPU is evidence for the rests too.
    fn read(&mut self, part: &Part, cpus: &mut CpusRests, totals: &mut GroupTotals) {
        let subject = Subject::Cgroups(std::slice::from_ref(&self.cgroup.path));
        for (period, events) in &mut self.cpus {
            let delta = events.group.delta();
            totals.add(subject, part, &mut events.scaler, &delta);
            if let Some(cpu) = cpus
                .get_mut(period)
                .filter(|cpu| cpu.is_resting() && delta.ran > 0)
            {
                cpu.rests
                    .evidence
                    .add_cgroup(self.cgroup.id, &activity(&delta, 0));
            }
        }
    }

    fn open_missing_cpus(
        &mut self,
        part: &Part,
        context: &Context,
        cpus: &CpusRests,
    ) -> io::Result<()> {
        let folder = File::open(&self.cgroup.folder)?;
        // The folder may be that of a new cgroup under the same name, which gets events of its own.
        if CgroupId(folder.metadata()?.ino()) != self.cgroup.id {
            return Err(io::ErrorKind::NotFound.into());
        }
        for period in context.cpus.iter() {
            if part.runs_on(period.cpu) && !self.cpus.contains_key(&period) {
                let target = Target::Cgroup(folder.as_fd(), period.cpu);
                let group = PerfGroup::open_disabled(&*context.node.kernel, part.attrs(), target)?;
                if !cpus.get(&period).is_some_and(CpuRests::is_resting) {
                    group.leader().control(Control::Enable)?;
                }
                let scaler = Scaler::default();
                self.cpus.insert(period, CpuEvents { group, scaler });
            }
        }
        Ok(())
    }
}

/// Whether perf events follow cgroups at all. `None` while there is no cgroup to try.
pub fn cgroups_work(node: &Node, cpu: CpuId) -> Option<Result<(), Problem>> {
    let cgroup = node.directory.tree.below("/").into_iter().next()?;
    let folder = File::open(&cgroup.folder).ok()?;
    let attr = Attr::software(PERF_COUNT_SW_DUMMY);
    let target = Target::Cgroup(folder.as_fd(), cpu);
    match node.kernel.open(&attr, target, None) {
        Ok(_) => Some(Ok(())),
        Err(_) if !cgroup.exists() => None,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Some(Err(Problem::unsupported(
            "the perf_event controller is not yet active in this hierarchy",
            "enable any controller in the root's cgroup.subtree_control, as systemd does at boot",
        ))),
        Err(error) => Some(Err(node.explain(&attr, &error).about("cgroup events"))),
    }
}

/// How busy a cgroup is, by its `cpu.stat`.
#[derive(Clone, Copy)]
struct Load {
    /// The CPU time of its whole life.
    cpu_time: Duration,
    measured: Instant,
    /// The CPUs that it used between the last two measurements. 0 until there are two.
    cpus: f64,
}

impl Load {
    fn measure(tree: &Tree, cgroup: &Cgroup, earlier: Option<Self>) -> Self {
        let cpu_time = tree.cpu_time(cgroup, CpuTime::All).unwrap_or_default();
        let measured = Instant::now();
        let cpus = earlier.map_or(0.0, |earlier| {
            let used = cpu_time.saturating_sub(earlier.cpu_time);
            used.div_duration_f64(measured - earlier.measured)
        });
        Self {
            cpu_time,
            measured,
            cpus,
        }
    }
}

/// What the choice of cgroups and CPUs depends on, apart from the selection.
#[derive(PartialEq)]
struct Circumstances {
    cgroup_generation: u64,
    cpu_generation: u64,
    cgroup_room: usize,
}

pub struct KernelEngine {
    part: Part,
    selection: Selection,
    open: Map<CgroupId, CgroupEvents>,
    /// Cgroups that wait to be opened, on some CPUs or all. The last is next.
    queue: Vec<Arc<Cgroup>>,
    /// Kept only while the selected cgroups do not all fit.
    loads: Map<CgroupId, Load>,
    /// Selected cgroups that do not fit.
    shed: Set<CgroupId>,
    chosen_under: Option<Circumstances>,
    reviewed: Instant,
    problem: Option<Problem>,
    cpus: CpusRests,
    governor: Governor,
    share: Share,
}

impl KernelEngine {
    pub fn new(node: &Node, part: Part, selection: Selection, cost: Duration) -> Self {
        Self {
            cpus: BTreeMap::new(),
            governor: rests::governor(cost),
            share: node.overhead.join(),
            part,
            selection,
            open: Map::default(),
            queue: Vec::new(),
            loads: Map::default(),
            shed: Set::default(),
            chosen_under: None,
            reviewed: Instant::now(),
            problem: None,
        }
    }

    /// Measures the cgroups that are new, and at a review all of them.
    fn measure_loads(&mut self, tree: &Tree, cgroups: &[Arc<Cgroup>], is_review: bool) {
        let earlier = std::mem::take(&mut self.loads);
        for cgroup in cgroups {
            let load = match earlier.get(&cgroup.id) {
                Some(load) if !is_review || load.measured.elapsed() < MIN_LOAD_WINDOW => *load,
                load => Load::measure(tree, cgroup, load.copied()),
            };
            self.loads.insert(cgroup.id, load);
        }
    }

    /// Sorts cgroups by their claim to be open, the strongest first. The CPU time of a whole life only breaks ties.
    fn rank(&self, cgroup: &Cgroup) -> impl Ord + use<> {
        let load = self.loads[&cgroup.id];
        let is_open = self.open.contains_key(&cgroup.id);
        let advantage = if is_open { INCUMBENT_ADVANTAGE } else { 1.0 };
        // The bits of floats that are not negative sort as the floats do.
        Reverse(((load.cpus * advantage).to_bits(), is_open, load.cpu_time))
    }

    /// Closes the cgroups that are no longer wanted, and queues those that are.
    fn choose_cgroups(&mut self, context: &Context, is_review: bool, totals: &mut GroupTotals) {
        let directory = &context.node.directory;
        let mut wanted = self.selection.selected(directory);
        let mut shed = Vec::new();
        if wanted.len() > context.cgroup_room {
            self.measure_loads(&directory.tree, &wanted, is_review);
            wanted.sort_by_cached_key(|cgroup| self.rank(cgroup));
            shed = wanted.split_off(context.cgroup_room);
        } else {
            self.loads = Map::default();
        }

        let wanted_ids: Set<_> = wanted.iter().map(|cgroup| cgroup.id).collect();
        let is_current = |period: &OnlinePeriod| context.cpus.is_current(*period);
        self.open.retain(|id, events| {
            let is_wanted = wanted_ids.contains(id);
            // The events of a removed cgroup or CPU still give their last values.
            if !is_wanted || !events.cpus.keys().all(is_current) {
                events.read(&self.part, &mut self.cpus, totals);
                events.cpus.retain(|period, _| is_current(period));
            }
            is_wanted
        });

        let shed_before = std::mem::take(&mut self.shed);
        for cgroup in shed {
            totals.cgroups.hide(&cgroup.path);
            if !shed_before.contains(&cgroup.id) {
                totals.dropped("cgroup_limit", 1);
            }
            self.shed.insert(cgroup.id);
        }

        let periods = context.cpus.iter();
        let cpus = periods
            .filter(|period| self.part.runs_on(period.cpu))
            .count();
        wanted.retain(|cgroup| {
            let events = self.open.get(&cgroup.id);
            events.is_none_or(|events| events.cpus.len() < cpus)
        });
        wanted.reverse();
        self.queue = wanted;
        self.problem = None;
    }

    fn open_cgroup(&mut self, cgroup: Arc<Cgroup>, context: &Context, totals: &mut GroupTotals) {
        let events = self.open.entry(cgroup.id).or_insert_with(|| {
            totals.cgroups.opened(&cgroup.path);
            CgroupEvents {
                cgroup: cgroup.clone(),
                cpus: BTreeMap::new(),
            }
        });
        if let Err(error) = events.open_missing_cpus(&self.part, context, &self.cpus)
            && cgroup.exists()
        {
            // A sum over some of the CPUs would pass for the whole.
            events.read(&self.part, &mut self.cpus, totals);
            self.open.remove(&cgroup.id);
            totals.cgroups.hide(&cgroup.path);
            totals.dropped("open_failed", 1);
            let problem = self.part.explain(context.node, &error);
            self.problem = Some(problem.about("cgroup events"));
        }
    }

    fn follow_cpus(&mut self, context: &Context) {
        for (period, _) in self
            .cpus
            .extract_if(.., |period, _| !context.cpus.is_current(*period))
        {
            self.governor.forget(period.cpu);
        }
        for period in context
            .cpus
            .iter()
            .filter(|period| self.part.runs_on(period.cpu))
        {
            if let Entry::Vacant(entry) = self.cpus.entry(period) {
                match CpuRests::open(context.node, period.cpu) {
                    Ok(cpu) => _ = entry.insert(cpu),
                    Err(error) => {
                        self.problem = Some(
                            self.part
                                .explain(context.node, &error)
                                .about("counting switches"),
                        )
                    }
                }
            }
        }
    }

    /// Starts or stops the cgroups' events on one CPU. Each call interrupts that CPU, which is charged for it.
    fn control_cpu(&mut self, period: OnlinePeriod, control: Control) {
        let start = Instant::now();
        for events in self
            .open
            .values()
            .filter_map(|cgroup| cgroup.cpus.get(&period))
        {
            let _ = events.group.leader().control(control);
        }
        self.governor.note_time(period.cpu, start.elapsed());
    }

    fn take_step(
        &mut self,
        step: &Step,
        period: OnlinePeriod,
        node: &Node,
        totals: &mut GroupTotals,
    ) {
        let Some(cpu) = self.cpus.get_mut(&period) else {
            return;
        };
        let control = match step {
            Step::Rest(_) => {
                if let Err(error) = cpu.rest(node, &self.part, period.cpu) {
                    self.problem = Some(self.part.explain(node, &error).about("resting"));
                    return self.governor.forget(period.cpu);
                }
                Control::Disable
            }
            Step::BeginSlice { .. } => {
                end_rest(cpu, totals);
                Control::Enable
            }
            Step::EndSlice(_) => {
                let slice = cpu.take_activity();
                cpu.rests.evidence.whole.add(&slice);
                Control::Disable
            }
            Step::Resume(_) => {
                end_rest(cpu, totals);
                cpu.resume();
                Control::Enable
            }
        };
        self.control_cpu(period, control);
    }

    /// Rests and resumes its CPUs, as their rates of switches call for.
    fn govern(&mut self, node: &Node, totals: &mut GroupTotals) {
        for (period, cpu) in &mut self.cpus {
            let switches = cpu.drain()
                + if self.governor.is_in_slice() {
                    cpu.switches_in_slice()
                } else {
                    0
                };
            // With no cgroup open, a switch costs it nothing.
            self.governor
                .note_events(period.cpu, if self.open.is_empty() { 0 } else { switches });
        }
        let allowance = self.share.allowance(self.governor.demand());
        while let Some(step) = self.governor.step(monotonic_nanoseconds(), allowance) {
            if let Step::Rest(_) | Step::Resume(_) = step {
                self.read(totals);
            }
            let periods = self
                .cpus
                .keys()
                .filter(|period| step.cpus().contains(&period.cpu));
            for period in Vec::from_iter(periods.copied()) {
                self.take_step(&step, period, node, totals);
            }
        }
        if self.governor.is_resting() {
            totals.cgroups.note_rest(&self.part);
        }
    }
}

/// Notes what a CPU has done since its last slice.
fn end_rest(cpu: &mut CpuRests, totals: &mut GroupTotals) {
    let rest = cpu.take_activity();
    totals.add_unowned_time(rest.time as u64);
    cpu.rests.unshared.add(&rest);
}

impl Meter for KernelEngine {
    fn reconcile(&mut self, context: &Context, totals: &mut GroupTotals) {
        let start = Instant::now();
        let is_incomplete = self.problem.is_some() || !self.shed.is_empty();
        let is_review = is_incomplete && start - self.reviewed > REVIEW_INTERVAL;
        if is_review {
            self.reviewed = start;
        }
        let circumstances = Some(Circumstances {
            cgroup_generation: context.node.directory.generation(),
            cpu_generation: context.cpus.generation(),
            cgroup_room: context.cgroup_room,
        });
        if is_review || circumstances != self.chosen_under {
            self.chosen_under = circumstances;
            self.choose_cgroups(context, is_review, totals);
            self.follow_cpus(context);
        }
        self.govern(context.node, totals);
        while let Some(cgroup) = self.queue.pop() {
            self.open_cgroup(cgroup, context, totals);
            if start.elapsed() > MAX_OPENING_TIME {
                break;
            }
        }
    }

    fn read(&mut self, totals: &mut GroupTotals) {
        for events in self.open.values_mut() {
            events.read(&self.part, &mut self.cpus, totals);
        }
        // In a slice the cgroups' evidence is ahead of the CPU's.
        if self.governor.is_in_slice() {
            return;
        }
        for cpu in self.cpus.values_mut() {
            end_rest(cpu, totals);
            for (id, estimate) in cpu.rests.estimate() {
                if let Some(events) = self.open.get(&id) {
                    totals.add_estimate(
                        std::slice::from_ref(&events.cgroup.path),
                        &self.part,
                        &estimate,
                    );
                }
            }
        }
    }

    fn problems(&self) -> Vec<Problem> {
        let mut problems = Vec::from_iter(self.problem.clone());
        if !self.shed.is_empty() {
            problems.push(Problem::degraded(
                "more cgroups are selected than limits.cgroups or the limit on open files allows; the busiest are kept",
                "raise the limit, select fewer, or use the shared engine",
            ));
        }
        problems
    }

    fn descriptors(&self) -> Descriptors {
        Descriptors {
            per_cpu: 1 + self.part.counters.len(),
            per_cgroup_and_cpu: self.part.counters.len(),
        }
    }

    fn configure_engine(&mut self, settings: &EngineSettings) {
        self.selection = settings.selection.clone();
        self.chosen_under = None;
    }

    fn due(&self) -> Option<Instant> {
        let opening = (!self.queue.is_empty()).then(Instant::now);
        opening.or(self.governor.due().map(instant_at))
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.cpus.values().map(CpuRests::wakeup).collect()
    }

    fn overhead(&self) -> Option<Overhead> {
        Some(self.governor.overhead())
    }
}
