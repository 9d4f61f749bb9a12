//! Per-cgroup counts from the kernel's cgroup events: one group for each cgroup and CPU.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::PERF_COUNT_SW_DUMMY;

use super::cpus::Spell;
use super::fit::Part;
use super::ledger::{Ledger, Party};
use super::perf_group::PerfGroup;
use super::scaler::Scaler;
use super::{Context, Meter};
use crate::host::Cgroup;
use crate::identity::Selection;
use crate::kernel::{Node, Target};
use crate::model::{Attr, CgroupId, CpuId, Map, Problem, Set};

/// The longest that opening may keep the thread from readings and rings.
const SLICE: Duration = Duration::from_millis(50);
/// How often cgroups that do not all fit are ranked again, and failed ones retried.
const REVIEW: Duration = Duration::from_secs(10);

struct Open {
    cgroup: Arc<Cgroup>,
    groups: Vec<(Spell, PerfGroup, Scaler)>,
}

impl Open {
    fn read(&mut self, part: &Part, ledger: &mut Ledger) {
        for (_, group, scaler) in &mut self.groups {
            ledger.credit(
                Party::Cgroups(std::slice::from_ref(&self.cgroup.path)),
                part,
                scaler,
                &group.delta(),
            );
        }
    }

    /// Opens the CPUs that it lacks.
    fn complete(&mut self, part: &Part, context: &Context) -> io::Result<()> {
        let folder = File::open(&self.cgroup.folder)?;
        for spell in context.cpus.iter().filter(|spell| part.runs_on(spell.cpu)) {
            if !self.groups.iter().any(|group| group.0 == spell) {
                let group = PerfGroup::open(
                    &*context.node.kernel,
                    part.attrs(),
                    Target::Cgroup(folder.as_fd(), spell.cpu),
                )?;
                self.groups.push((spell, group, Scaler::default()));
            }
        }
        Ok(())
    }
}

/// Whether perf events follow cgroups at all. `None` while there is no cgroup to try.
pub fn cgroups_work(node: &Node, cpu: CpuId) -> Option<Result<(), Problem>> {
    let cgroup = node.directory.tree.below("/").into_iter().next()?;
    let (folder, attr) = (
        File::open(&cgroup.folder).ok()?,
        Attr::software(PERF_COUNT_SW_DUMMY),
    );
    match node
        .kernel
        .open(&attr, Target::Cgroup(folder.as_fd(), cpu), None)
    {
        Ok(_) => Some(Ok(())),
        Err(_) if !cgroup.folder.exists() => None,
        Err(error) if error.kind() == io::ErrorKind::NotFound => Some(Err(Problem::unsupported(
            "the perf_event controller is not yet active in this hierarchy",
            "enable any controller in the root's cgroup.subtree_control, as systemd does at boot",
        ))),
        Err(error) => Some(Err(node.explain(&attr, &error).about("cgroup events"))),
    }
}

pub struct KernelEngine {
    part: Part,
    selection: Selection,
    open: Map<CgroupId, Open>,
    /// Cgroups that wait to be opened, on some CPUs or all.
    queue: Vec<Arc<Cgroup>>,
    /// While not all fit: each one's CPU time at the last ranking, and how much that was more than before.
    busy: Map<CgroupId, (Duration, Duration)>,
    shed: Set<CgroupId>,
    seen: (u64, (u64, usize), usize),
    reviewed: Instant,
    problem: Option<Problem>,
}

impl KernelEngine {
    pub fn new(part: Part, selection: Selection) -> Self {
        let (open, queue, busy, shed, seen) = Default::default();
        Self {
            part,
            selection,
            open,
            queue,
            busy,
            shed,
            seen,
            reviewed: Instant::now(),
            problem: None,
        }
    }

    /// Cuts `wanted` to the busiest that fit. One that is open keeps its place until another is twice as busy.
    fn admit(
        &mut self,
        wanted: &mut Vec<Arc<Cgroup>>,
        context: &Context,
        review: bool,
        ledger: &mut Ledger,
    ) {
        let mut shed = Vec::new();
        if wanted.len() > context.cgroup_room {
            let busy = |cgroup: &Arc<Cgroup>| {
                let known = self.busy.get(&cgroup.id).copied();
                known.filter(|_| !review).unwrap_or_else(|| {
                    let total = context
                        .node
                        .directory
                        .tree
                        .cpu_time(&cgroup.path)
                        .unwrap_or_default();
                    (total, total.saturating_sub(known.unwrap_or_default().0))
                })
            };
            self.busy = wanted
                .iter()
                .map(|cgroup| (cgroup.id, busy(cgroup)))
                .collect();
            wanted.sort_by_cached_key(|cgroup| {
                let open = self.open.contains_key(&cgroup.id);
                std::cmp::Reverse((self.busy[&cgroup.id].1 * (1 + u32::from(open)), open))
            });
            shed = wanted.split_off(context.cgroup_room);
        }
        ledger.dropped(
            "cgroup_limit",
            shed.iter()
                .filter(|cgroup| !self.shed.contains(&cgroup.id))
                .count() as u64,
        );
        self.shed = shed.iter().map(|cgroup| cgroup.id).collect();
    }

    fn follow(&mut self, context: &Context, review: bool, ledger: &mut Ledger) {
        let mut wanted = self.selection.selected(&context.node.directory);
        self.admit(&mut wanted, context, review, ledger);
        let ids: Set<_> = wanted.iter().map(|cgroup| cgroup.id).collect();
        self.open.retain(|id, open| {
            // A removed cgroup's events still give their last values.
            if !ids.contains(id) || open.groups.iter().any(|group| !context.cpus.holds(group.0)) {
                open.read(&self.part, ledger);
                open.groups.retain(|group| context.cpus.holds(group.0));
                let exists = context
                    .node
                    .directory
                    .tree
                    .get(&open.cgroup.path)
                    .is_some_and(|cgroup| cgroup.id == *id);
                ledger.set_shed(&open.cgroup.path, exists && !ids.contains(id));
            }
            ids.contains(id)
        });
        let cpus = context
            .cpus
            .iter()
            .filter(|spell| self.part.runs_on(spell.cpu))
            .count();
        wanted.retain(|cgroup| {
            self.open
                .get(&cgroup.id)
                .is_none_or(|open| open.groups.len() < cpus)
        });
        wanted.reverse();
        (self.queue, self.problem) = (wanted, None);
    }
}

impl Meter for KernelEngine {
    fn reconcile(&mut self, context: &Context, ledger: &mut Ledger) {
        let start = Instant::now();
        let review =
            start - self.reviewed > REVIEW && (self.problem.is_some() || !self.shed.is_empty());
        let seen = (
            context.node.directory.generation(),
            context.cpus.generation(),
            context.cgroup_room,
        );
        if std::mem::replace(&mut self.seen, seen) != seen || review {
            self.reviewed = if review { start } else { self.reviewed };
            self.follow(context, review, ledger);
        }
        while let Some(cgroup) = self.queue.pop() {
            ledger.set_shed(&cgroup.path, false);
            let open = self.open.entry(cgroup.id).or_insert_with(|| Open {
                cgroup: cgroup.clone(),
                groups: Vec::new(),
            });
            if let Err(error) = open.complete(&self.part, context)
                && cgroup.folder.exists()
            {
                // A sum over some of the CPUs would pass for the whole.
                open.read(&self.part, ledger);
                self.open.remove(&cgroup.id);
                ledger.set_shed(&cgroup.path, true);
                ledger.dropped("open_failed", 1);
                self.problem = Some(
                    self.part
                        .explain(context.node, &error)
                        .about("cgroup events"),
                );
            }
            if start.elapsed() > SLICE {
                break;
            }
        }
    }

    fn read(&mut self, ledger: &mut Ledger) {
        self.open
            .values_mut()
            .for_each(|open| open.read(&self.part, ledger));
        ledger.problems.extend(self.problem.clone());
        if !self.shed.is_empty() {
            let cause = "more cgroups are selected than limits.cgroups or the limit on open files allows; the busiest are kept";
            ledger.problems.push(Problem::degraded(
                cause,
                "raise the limit, select fewer, or use the shared engine",
            ));
        }
    }

    fn descriptors(&self) -> (usize, usize) {
        (0, self.part.counters.len())
    }

    fn due(&self) -> Option<Instant> {
        (!self.queue.is_empty()).then(Instant::now)
    }
}
