//! Counts of chosen processes. Threads and children born later inherit the events from the kernel.

use std::time::{Duration, Instant};

use super::fit::Part;
use super::ledger::{Ledger, Party};
use super::perf_group::PerfGroup;
use super::scaler::Scaler;
use super::{Context, Meter};
use crate::config::Process;
use crate::host::ProcessInfo;
use crate::identity::Selection;
use crate::kernel::Target;
use crate::model::{Flag, Map, Pid, Problem, Set, Text};

const SCAN: Duration = Duration::from_millis(900);
/// The most that one part holds, and never more than a quarter of the limit on open files.
const MAX_DESCRIPTORS: usize = 16_384;

/// The processes under one `process` label.
#[derive(Default)]
struct Clan {
    /// With their start times, which tell a reused pid.
    members: Set<(Pid, u64)>,
    groups: Vec<(PerfGroup, Scaler)>,
    ended: Option<Instant>,
    problem: Option<Problem>,
}

pub struct PerProcess {
    part: Part,
    chosen: Vec<Process>,
    within: Option<Selection>,
    linger: Duration,
    clans: Map<Text, Clan>,
    scanned: Option<Instant>,
}

/// The roots and all their descendants.
fn with_descendants<'a>(
    roots: Vec<&'a ProcessInfo>,
    children: &Map<Pid, Vec<&'a ProcessInfo>>,
) -> Set<(Pid, u64)> {
    let (mut pending, mut found) = (roots, Set::default());
    while let Some(process) = pending.pop() {
        if found.insert((process.pid, process.started)) {
            pending.extend(children.get(&process.pid).into_iter().flatten());
        }
    }
    found
}

impl Clan {
    fn read(&mut self, label: &Text, part: &Part, ledger: &mut Ledger) {
        for (group, scaler) in &mut self.groups {
            let mut delta = group.delta();
            // Time spent on other CPUs passes for time off the PMU, and must not be made up for.
            delta.missed *= u64::from(part.cpus.is_none());
            ledger.credit(Party::Process(label), part, scaler, &delta);
        }
    }

    fn attach(
        &mut self,
        label: &str,
        part: &Part,
        context: &Context,
        mut room: usize,
        ledger: &mut Ledger,
    ) {
        let cpus = part
            .cpus
            .as_ref()
            .map_or(vec![None], |cpus| cpus.iter().map(Some).collect());
        // All are listed before any is opened: a thread born later must be inherited only, not opened too.
        let threads: Vec<_> = self
            .members
            .iter()
            .flat_map(|(pid, _)| context.node.host.threads(*pid))
            .collect();
        self.problem = None;
        for target in threads
            .iter()
            .flat_map(|tid| cpus.iter().map(|cpu| Target::Thread(*tid, *cpu)))
        {
            let Some(left) = room.checked_sub(part.counters.len()) else {
                ledger.dropped("descriptor_limit", 1);
                self.problem = Some(Problem::degraded(
                    format!("process {label} has more threads than descriptors allow"),
                    "count its cgroup instead",
                ));
                continue;
            };
            room = left;
            match PerfGroup::open(
                &*context.node.kernel,
                part.attrs().map(|attr| attr.with(&[Flag::Inherit])),
                target,
            ) {
                Ok(group) => self.groups.push((group, Scaler::default())),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => {
                    self.problem = Some(
                        part.explain(context.node, &error)
                            .about(format_args!("process {label}")),
                    )
                }
            }
        }
    }
}

impl PerProcess {
    pub fn new(
        part: Part,
        chosen: Vec<Process>,
        within: Option<Selection>,
        linger: Duration,
    ) -> Self {
        Self {
            part,
            chosen,
            within,
            linger,
            clans: Map::default(),
            scanned: None,
        }
    }

    /// A process chosen by pid is labelled with that, and one chosen by name with its name.
    fn label(&self, process: &ProcessInfo, context: &Context) -> Option<Text> {
        let choice = self
            .chosen
            .iter()
            .find(|choice| choice.matches(process.pid, &process.name))?;
        let directory = &context.node.directory;
        if let Some(within) = &self.within {
            within
                .owners(
                    directory,
                    &directory.tree.of_thread(&context.node.host, process.pid)?,
                )
                .first()?;
        }
        Some(if let Process::Pid(pid) = choice {
            pid.to_string().into()
        } else {
            process.name.clone()
        })
    }
}

impl Meter for PerProcess {
    fn reconcile(&mut self, context: &Context, ledger: &mut Ledger) {
        if self.scanned.is_some_and(|scanned| scanned.elapsed() < SCAN) {
            return;
        }
        self.scanned = Some(Instant::now());
        let processes = context.node.host.processes();
        let (mut children, mut matched) =
            (Map::<_, Vec<_>>::default(), Map::<_, Vec<_>>::default());
        for process in processes.iter().filter(|process| !process.zombie) {
            children.entry(process.parent).or_default().push(process);
            if let Some(label) = self.label(process, context) {
                self.clans.entry(label.clone()).or_default();
                matched.entry(label).or_default().push(process);
            }
        }
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .unwrap_or(u64::MAX) as usize;
        let room = MAX_DESCRIPTORS.min(limit / 4) / self.clans.len().max(1);
        self.clans.retain(|label, clan| {
            let known = processes.iter().filter(|process| {
                !process.zombie && clan.members.contains(&(process.pid, process.started))
            });
            let mut roots: Vec<_> = known.collect();
            clan.members = with_descendants(roots.clone(), &children);
            let matched = matched.remove(label).unwrap_or_default();
            // A stranger may be a daemonized heir that already counts. Opening all anew counts nobody twice.
            let strangers = matched
                .iter()
                .any(|process| !clan.members.contains(&(process.pid, process.started)));
            if strangers || clan.members.is_empty() {
                clan.read(label, &self.part, ledger);
                clan.groups.clear();
                roots.extend(matched);
                clan.members = with_descendants(roots, &children);
                clan.attach(label, &self.part, context, room, ledger);
            }
            clan.ended = clan
                .members
                .is_empty()
                .then(|| clan.ended.unwrap_or_else(Instant::now));
            let keep = clan.ended.is_none_or(|ended| ended.elapsed() < self.linger);
            if !keep {
                ledger.forget_process(label);
            }
            keep
        });
    }

    fn read(&mut self, ledger: &mut Ledger) {
        for (label, clan) in &mut self.clans {
            clan.read(label, &self.part, ledger);
            ledger.problems.extend(clan.problem.clone());
        }
    }

    fn descriptors(&self) -> (usize, usize) {
        (0, 0)
    }
}
