//! Counts of chosen processes. Threads and children born later inherit the events from the kernel.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::chosen_processes::{ChosenProcesses, ProcessKey};
use super::fit::Part;
use super::meter::{Context, Descriptors, Meter, descriptor_limit};
use super::process_coverage::ProcessCoverage;
use super::process_rests::ProcessRests;
use super::task_records::TaskRecords;
use super::thread_events::ThreadEvents;
use super::totals::GroupTotals;
use crate::config::Process;
use crate::identity::Selection;
use crate::kernel::{Node, monotonic_nanoseconds};
use crate::model::{CpuId, Map, Overhead, Pid, Problem, Set, State, Text};

/// A little less than the second at which the counting thread wakes.
const SCAN_INTERVAL: Duration = Duration::from_millis(900);
/// The most that one group holds, and never more than a quarter of the limit on open files.
const MAX_DESCRIPTORS: usize = 16_384;

pub struct ProcessSettings {
    pub chosen: Vec<Process>,
    /// If set, only processes in these cgroups are chosen.
    pub within: Option<Selection>,
    pub linger: Duration,
}

/// The events of the processes under one `process` label.
struct LabelEvents {
    label: Text,
    threads: Vec<ThreadEvents>,
    descriptors: usize,
    /// Since when the label has had no process.
    ended: Option<Instant>,
    problem: Option<Problem>,
}

/// What [`LabelEvents::open`] works with.
struct Opening<'a> {
    node: &'a Node,
    parts: &'a [Part],
    /// The descriptors that one label may hold.
    room: usize,
}

/// The CPUs to open a thread's events on. `None` is wherever the thread runs.
fn cpus_of(part: &Part) -> Vec<Option<CpuId>> {
    match &part.cpus {
        Some(cpus) => cpus.iter().map(Some).collect(),
        None => vec![None],
    }
}

impl LabelEvents {
    fn new(label: Text) -> Self {
        Self {
            label,
            threads: Vec::new(),
            descriptors: 0,
            ended: None,
            problem: None,
        }
    }

    fn read(&mut self, parts: &[Part], cost: Duration, totals: &mut GroupTotals) {
        for thread in &mut self.threads {
            thread.read(&self.label, parts, cost, totals);
        }
    }

    fn close(&mut self) {
        self.threads = Vec::new();
        self.descriptors = 0;
        self.problem = None;
    }

    fn has_failed(&self) -> bool {
        let problem = self.problem.as_ref();
        problem.is_some_and(|problem| problem.state == State::Failed)
    }

    fn open_parts(
        &mut self,
        opening: &Opening,
        thread: &mut ThreadEvents,
        totals: &mut GroupTotals,
    ) {
        for (index, part) in opening.parts.iter().enumerate() {
            for cpu in cpus_of(part) {
                if self.descriptors + thread.descriptors() + part.counters.len() > opening.room {
                    totals.dropped("descriptor_limit", 1);
                    let label = &self.label;
                    self.problem = Some(Problem::degraded(
                        format!("process {label} has more threads than descriptors allow"),
                        "count its cgroup instead",
                    ));
                    return;
                }
                match thread.open(&*opening.node.kernel, (index, part), cpu) {
                    Ok(()) => {}
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return,
                    Err(error) => {
                        let problem = part.explain(opening.node, &error);
                        self.problem = Some(problem.about(format_args!("process {}", self.label)));
                    }
                }
            }
        }
    }

    fn open_thread(&mut self, opening: &Opening, tid: Pid, totals: &mut GroupTotals) {
        let mut thread = ThreadEvents::new(&*opening.node.kernel, tid);
        self.open_parts(opening, &mut thread, totals);
        if !thread.is_empty() {
            self.descriptors += thread.descriptors();
            self.threads.push(thread);
        }
    }

    /// Opens events on the threads of a process. Says whether the process lived to get them.
    fn open(&mut self, opening: &Opening, process: ProcessKey, totals: &mut GroupTotals) -> bool {
        let host = &opening.node.host;
        let opened_before = self.threads.len();
        let descriptors_before = self.descriptors;
        // All are listed before any is opened: a thread born later must be inherited only, not opened too.
        for tid in host.threads(process.pid) {
            self.open_thread(opening, tid, totals);
        }
        // Since the scan, the pid may have passed to another process, or the process may have ended before its events ran.
        let holder = host.process(process.pid);
        if holder.is_none_or(|holder| holder.is_exiting || ProcessKey::of(&holder) != process) {
            self.threads.truncate(opened_before);
            self.descriptors = descriptors_before;
            return false;
        }
        self.threads.len() > opened_before || self.problem.is_some()
    }
}

#[derive(Default)]
pub struct PerProcess {
    /// Empty while the group is not counting.
    parts: Vec<Part>,
    rests: Option<ProcessRests>,
    chosen: ChosenProcesses,
    linger: Duration,
    labels: Map<Text, LabelEvents>,
    /// Open only if processes are chosen by name. A process chosen by pid cannot appear between scans.
    records: TaskRecords,
    coverage: ProcessCoverage,
    scanned: Option<Instant>,
    /// Processes that the last scan had no room for.
    over_limit: u64,
}

impl PerProcess {
    pub fn configure(&mut self, settings: ProcessSettings) {
        self.chosen.configure(settings.chosen, settings.within);
        self.linger = settings.linger;
        self.scanned = None;
    }

    /// Closes all events, unread.
    pub fn close(&mut self) {
        for events in self.labels.values_mut() {
            events.close();
        }
        self.records = TaskRecords::default();
        self.coverage = ProcessCoverage::default();
        self.parts = Vec::new();
        self.rests = None;
    }

    /// The next scan opens these parts, on the processes that were chosen before too.
    pub fn open(&mut self, node: &Node, parts: Vec<Part>, cost: Duration) {
        self.parts = parts;
        self.rests = Some(ProcessRests::new(node, cost));
        self.scanned = None;
    }

    /// What the events take of one switch.
    fn cost(&self) -> Duration {
        self.rests
            .as_ref()
            .map_or(Duration::ZERO, ProcessRests::cost)
    }

    pub fn has_events(&self) -> bool {
        !self.parts.is_empty()
    }

    /// Counts the chosen processes that came and went between two scans.
    fn drain_records(&mut self, node: &Node, totals: &mut GroupTotals) {
        let drained = self.records.drain();
        let mut missed_count = 0;
        for change in drained.changes {
            let is_chosen_name = |name: &str| self.chosen.is_chosen_name(name);
            if let Some(missed) = self.coverage.apply(change, is_chosen_name) {
                // Its own cgroup can no longer be read, and is most likely its parent's.
                let parent = missed.parent;
                let is_within = parent.and_then(|parent| self.chosen.is_within(node, parent));
                if is_within != Some(false) {
                    missed_count += 1;
                }
            }
        }
        totals.dropped("short_process", missed_count);
        if drained.lost_records > 0 {
            totals.dropped("lost_records", drained.lost_records);
            // Any pid may have been reused unseen. The next scan finds who is counted.
            self.coverage = ProcessCoverage::default();
        }
    }

    fn scan(&mut self, context: &Context, totals: &mut GroupTotals) {
        let node = context.node;
        if self.chosen.chooses_by_name() {
            self.records.follow_cpus(context);
        } else {
            self.records = TaskRecords::default();
            self.coverage = ProcessCoverage::default();
        }
        let scan_start = monotonic_nanoseconds();
        let mut processes = node.host.processes();
        // With no descriptor free the list reads as empty, which it never is.
        if processes.is_empty() {
            return;
        }
        processes.retain(|process| !process.zombie);
        // After the listing, so that the birth of every listed process is known.
        self.drain_records(node, totals);
        let alive = processes.iter().map(|process| process.pid).collect();
        self.coverage.prune(scan_start, &alive);
        let labels = self.labels.keys().cloned().collect();
        let assignment = self
            .chosen
            .assign(node, &processes, labels, &mut self.coverage);
        self.over_limit = assignment.over_limit;
        totals.dropped("process_limit", assignment.over_limit);
        for label in assignment.members.keys() {
            let entry = self.labels.entry(label.clone());
            entry.or_insert_with(|| LabelEvents::new(label.clone()));
        }
        self.reopen(node, &assignment.members, assignment.outdated, totals);
        self.retire(&assignment.members, totals);
    }

    /// Opens the events of labels anew, on all their members. Nothing else takes inherited events from a process.
    fn reopen(
        &mut self,
        node: &Node,
        members: &Map<Text, Vec<ProcessKey>>,
        mut outdated: Set<Text>,
        totals: &mut GroupTotals,
    ) {
        let opening = Opening {
            node,
            parts: &self.parts,
            room: MAX_DESCRIPTORS.min(descriptor_limit() / 4) / members.len().max(1),
        };
        for (label, events) in &self.labels {
            let is_fit = if members.contains_key(label) {
                let is_open = !events.threads.is_empty() || events.problem.is_some();
                is_open && !events.has_failed() && events.descriptors <= opening.room
            } else {
                events.threads.is_empty() && events.problem.is_none()
            };
            if !is_fit {
                outdated.insert(label.clone());
            }
        }
        self.coverage.close(|label| outdated.contains(label));
        let cost = self.cost();
        for (label, events) in &mut self.labels {
            let members = members.get(label).map_or(&[][..], Vec::as_slice);
            if !outdated.contains(label) {
                for member in members {
                    if self.coverage.status(member.pid).is_none() {
                        self.coverage.set_counted(member.pid, label, 0);
                    }
                }
                continue;
            }
            if events.threads.is_empty() {
                totals.process_opened(label);
            }
            events.read(&self.parts, cost, totals);
            events.close();
            for member in members {
                if events.open(&opening, *member, totals) {
                    self.coverage
                        .set_counted(member.pid, label, monotonic_nanoseconds());
                }
            }
        }
    }

    /// Drops the labels that have had no process for `linger`.
    fn retire(&mut self, members: &Map<Text, Vec<ProcessKey>>, totals: &mut GroupTotals) {
        self.labels.retain(|label, events| {
            if members.contains_key(label) {
                events.ended = None;
                return true;
            }
            let ended = events.ended.get_or_insert_with(Instant::now);
            let lingers = ended.elapsed() < self.linger;
            if !lingers {
                totals.forget_process(label);
            }
            lingers
        });
    }
}

impl Meter for PerProcess {
    fn reconcile(&mut self, context: &Context, totals: &mut GroupTotals) {
        let scanned = self.scanned;
        if scanned.is_some_and(|scanned| scanned.elapsed() < SCAN_INTERVAL) {
            self.drain_records(context.node, totals);
        } else {
            self.scanned = Some(Instant::now());
            self.scan(context, totals);
        }
        if let Some(rests) = &mut self.rests
            && rests.due().is_some_and(|due| due <= Instant::now())
        {
            let labels = self.labels.values_mut();
            rests.govern(&mut Vec::from_iter(
                labels.flat_map(|events| &mut events.threads),
            ));
        }
    }

    fn read(&mut self, totals: &mut GroupTotals) {
        let cost = self.cost();
        for events in self.labels.values_mut() {
            events.read(&self.parts, cost, totals);
        }
    }

    fn problems(&self) -> Vec<Problem> {
        let labels = self.labels.values();
        let mut problems: Vec<_> = labels.filter_map(|events| events.problem.clone()).collect();
        problems.extend(self.records.problem.clone());
        if self.over_limit > 0 {
            problems.push(Problem::degraded(
                "more processes or names match than a group can count",
                "narrow `processes`, or count their cgroup instead",
            ));
        }
        problems
    }

    /// Those of the records. The threads' events have a share of the limit to themselves.
    fn descriptors(&self) -> Descriptors {
        Descriptors {
            per_cpu: usize::from(self.chosen.chooses_by_name()),
            per_cgroup_and_cpu: 0,
        }
    }

    fn due(&self) -> Option<Instant> {
        let has_threads = self.labels.values().any(|label| !label.threads.is_empty());
        let rests = self.rests.as_ref().filter(|_| has_threads);
        let rests_due = rests.and_then(ProcessRests::due);
        rests_due.into_iter().chain(self.records.due).min()
    }

    fn overhead(&self) -> Option<Overhead> {
        self.rests.as_ref().map(ProcessRests::overhead)
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.records.wakeups()
    }
}
