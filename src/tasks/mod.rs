//! Processes and threads as they were at the time of each sample, with their address spaces and cgroups.
//!
//! Records come in time order and keep them up to date. What no record has told is looked up in procfs.

mod address_space;
mod locate;
mod process;
mod program;
mod recent_ranges;
mod records;
mod shedding;
mod tables;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use locate::MapsReader;
use process::{Epoch, Mappings, Process, ThreadState};
pub use program::{Certainty, Program, RuntimeFrame};
use recent_ranges::RecentRanges;
pub use tables::{Location, ModuleId, ModuleUse, Tables, ThreadId};

use crate::config::{self, Per};
use crate::decode::record::Task;
use crate::host::{Host, Tree};
use crate::model::{CgroupId, CpuId, Map, OwnerId, Pid, Shortfall, Text, Thread};
use crate::syntax::{CpuList, PathGlob};

const MAX_ANCESTORS: usize = 32;
/// A task whose exit may have been missed is forgotten when it has not been met for this many runs.
const IDLE_RUNS: u64 = 3;
/// Reading a thread's cgroup takes a lock of the whole kernel. So a round lasts this long for each that was read in
/// it, up to a limit.
const ROUND_PER_LOOKUP: Duration = Duration::from_millis(2);
const LONGEST_ROUND: Duration = Duration::from_millis(400);

/// The task that a sample is of, and whom the sample counts for.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub task: Option<Task>,
    pub owner: OwnerId,
}

/// The bytes that a session may spend on knowing its tasks.
#[derive(Clone, Copy, Debug)]
pub struct TaskMemory {
    /// On processes, threads and address spaces.
    pub processes: usize,
    /// On the [`Tables`].
    pub tables: usize,
}

/// A thread's cgroup is believed only in the round in which it was looked up.
struct CgroupRound {
    number: u64,
    start: Instant,
    lookups: u32,
}

impl CgroupRound {
    fn numbered(number: u64) -> Self {
        Self {
            number,
            start: Instant::now(),
            lookups: 0,
        }
    }
}

pub struct Tasks {
    /// `None` for a recording, whose pids mean nothing here.
    host: Option<Arc<Host>>,
    tree: Arc<Tree>,
    wanted_processes: Vec<config::Process>,
    wanted_cpus: Option<CpuList>,
    wanted_cgroups: Option<Vec<PathGlob>>,
    per_cpu: bool,
    processes: Map<Pid, Process>,
    threads: Map<Pid, ThreadState>,
    /// The threads that have exited, the oldest first.
    exits: VecDeque<Pid>,
    /// Execs that were drained but are not yet due. procfs shows those processes as they are after them.
    coming_execs: Map<Pid, u32>,
    epoch: Epoch,
    /// The epoch that began when the session's events were last opened.
    opened_in: Epoch,
    run: u64,
    cgroup_round: CgroupRound,
    /// The agent is in a pid namespace of its own, where the kernel's own ids mean other threads, or none.
    has_own_ids: bool,
    last_program: u64,
    recent: RecentRanges,
    /// `None` if the session names no functions, and so needs no address spaces.
    maps_reader: Option<MapsReader>,
    memory: TaskMemory,
    /// The most by which the memory in use has grown since it was last added up.
    growth: usize,
    shortfall: Shortfall,
    pub tables: Tables,
}

impl Tasks {
    pub fn new(
        host: Option<Arc<Host>>,
        tree: Arc<Tree>,
        settings: &config::Session,
        memory: TaskMemory,
    ) -> Self {
        let scope = settings.scope();
        Self {
            has_own_ids: host
                .as_ref()
                .is_some_and(|host| host.privilege().pid_namespace),
            cgroup_round: CgroupRound::numbered(1),
            host,
            tables: Tables::new(tree.clone(), memory.tables),
            tree,
            wanted_processes: scope.processes,
            wanted_cpus: scope.cpus,
            wanted_cgroups: scope.cgroups,
            per_cpu: settings.per(Per::Cpu),
            processes: Map::default(),
            threads: Map::default(),
            exits: VecDeque::new(),
            coming_execs: Map::default(),
            epoch: 0,
            opened_in: 0,
            run: 0,
            last_program: 0,
            recent: RecentRanges::new(),
            maps_reader: None,
            memory,
            growth: 0,
            shortfall: Shortfall::default(),
        }
    }

    /// Makes it keep address spaces, which [`Self::locate`] needs.
    pub fn follow_mappings(&mut self) {
        self.maps_reader.get_or_insert_with(MapsReader::new);
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Notes that some records were lost. A recording has nothing to check its tasks against.
    pub fn records_lost(&mut self) {
        if self.host.is_some() {
            self.epoch += 1;
            self.recent.clear();
        }
    }

    /// The tables keep their budget until they are next cleared.
    pub fn set_memory(&mut self, memory: TaskMemory) {
        self.memory = memory;
    }

    /// Notes that the session's events were opened, after a time without records.
    pub fn events_opened(&mut self) {
        self.records_lost();
        self.opened_in = self.epoch;
        self.coming_execs.clear();
        self.clear_tables();
    }

    /// Forgets every id that was handed out.
    pub fn clear_tables(&mut self) {
        self.tables.clear(self.memory.tables);
        self.recent.clear();
    }

    /// Has each thread's cgroup looked up again when it is next needed, since no record reports a move.
    pub fn expire_cgroups(&mut self) {
        let round = &self.cgroup_round;
        if round.start.elapsed() >= LONGEST_ROUND.min(ROUND_PER_LOOKUP * round.lookups) {
            self.cgroup_round = CgroupRound::numbered(round.number + 1);
        }
    }

    pub fn end_run(&mut self) -> Shortfall {
        self.tables.end_run();
        self.recent.clear();
        self.run += 1;
        let is_kept = |epoch, last_run| epoch == self.epoch || self.run - last_run <= IDLE_RUNS;
        self.processes
            .retain(|_, process| is_kept(process.epoch, process.last_run));
        self.threads
            .retain(|_, thread| is_kept(thread.epoch, thread.last_run));
        self.cgroup_round = CgroupRound::numbered(self.cgroup_round.number + 1);
        std::mem::take(&mut self.shortfall)
    }

    /// The process that has this pid. If records were missed since it was last met, it is checked first.
    #[inline]
    fn process(&mut self, pid: Pid) -> &mut Process {
        let process = self.processes.entry(pid).or_insert_with(|| {
            self.growth += shedding::PROCESS_BYTES;
            Process {
                epoch: self.epoch,
                ..Process::default()
            }
        });
        if process.epoch != self.epoch {
            match self.host.as_ref().and_then(|host| host.process(pid)) {
                Some(now) => process.check_against(now),
                // Between two runs there is time for the pid to have been another's.
                None if process.epoch < self.opened_in => *process = Process::default(),
                None => {}
            }
            if !matches!(process.mappings, Mappings::Shed { .. }) {
                process.mappings = Mappings::Unread;
            }
            process.program = None;
            process.epoch = self.epoch;
        }
        process.last_run = self.run;
        process
    }

    #[inline]
    fn thread(&mut self, tid: Pid) -> &mut ThreadState {
        let thread = self.threads.entry(tid).or_insert_with(|| {
            self.growth += shedding::THREAD_BYTES;
            ThreadState {
                epoch: self.epoch,
                ..ThreadState::default()
            }
        });
        if thread.epoch != self.epoch {
            let pid_now = self.host.as_ref().and_then(|host| host.process_of(tid));
            if pid_now.is_some() || thread.epoch < self.opened_in {
                *thread = ThreadState {
                    pid: pid_now,
                    ..ThreadState::default()
                };
            }
            thread.epoch = self.epoch;
        }
        thread.last_run = self.run;
        thread
    }

    /// Looks up a process's start time and name, unless they are known.
    fn identify(&mut self, pid: Pid) -> &mut Process {
        let is_known = self.process(pid).started.is_some();
        let host = self.host.as_ref().filter(|_| !is_known);
        let info = host.and_then(|host| host.process(pid));
        let process = self.process(pid);
        if let Some(info) = info {
            process.started = Some(info.started);
            process.name.get_or_insert(info.name);
        }
        process
    }

    /// Whether a process, or one of its living ancestors, is among the wanted ones.
    fn has_wanted_lineage(&self, pid: Pid) -> bool {
        if self.wanted_processes.contains(&config::Process::Pid(pid)) {
            return true;
        }
        let Some(host) = &self.host else { return false };
        let lineage = std::iter::successors(host.process(pid), |child| host.process(child.parent));
        lineage
            .take(MAX_ANCESTORS)
            .any(|process| self.is_wanted(process.pid, &process.name))
    }

    fn is_wanted(&self, pid: Pid, name: &str) -> bool {
        let mut wanted = self.wanted_processes.iter();
        wanted.any(|wanted| wanted.matches(pid, name))
    }

    /// Whether `processes` allows this one.
    #[inline]
    fn is_chosen(&mut self, pid: Pid) -> bool {
        if self.wanted_processes.is_empty() {
            return true;
        }
        if let Some(known) = self.process(pid).is_chosen {
            return known;
        }
        let is_chosen = self.has_wanted_lineage(pid);
        self.identify(pid).is_chosen = Some(is_chosen);
        is_chosen
    }

    /// Whether the thread ids in SPE records and in tracepoints' fields can be looked up.
    pub fn knows_kernel_ids(&self) -> bool {
        !self.has_own_ids
    }

    /// A thread with its process. The process is 0 if it is not known.
    pub fn task(&mut self, tid: Pid) -> Task {
        if let Some(pid) = self.thread(tid).pid {
            return Task { pid, tid };
        }
        let found = self.host.as_ref().and_then(|host| host.process_of(tid));
        let pid = *self.thread(tid).pid.insert(found.unwrap_or(0));
        Task { pid, tid }
    }

    /// The cgroup of a thread. If it is gone, that is the one it last had, or else that of the thread that made it.
    fn cgroup_of(&mut self, tid: Pid, depth: usize) -> Option<Text> {
        let round = self.cgroup_round.number;
        let thread = self.thread(tid);
        let last = thread.cgroup.clone();
        if thread.cgroup_round == round {
            return last;
        }
        let creator = thread.creator.filter(|_| depth < MAX_ANCESTORS);
        let own = self.tree.of_thread(self.host.as_ref()?, tid).or(last);
        self.cgroup_round.lookups = self.cgroup_round.lookups.saturating_add(1);
        let found = own.or_else(|| self.cgroup_of(creator?, depth + 1));
        let thread = self.thread(tid);
        thread.cgroup = found.clone();
        thread.cgroup_round = round;
        found
    }

    /// Whom a sample counts for. `None` if the session's `cpus` or `processes` leave it out.
    #[inline]
    pub fn origin(
        &mut self,
        task: Option<Task>,
        cgroup: Option<CgroupId>,
        cpu: Option<CpuId>,
    ) -> Option<Origin> {
        self.stay_within_memory();
        if let (Some(wanted), Some(cpu)) = (&self.wanted_cpus, cpu)
            && !wanted.contains(cpu)
        {
            return None;
        }
        if !self.is_chosen(task.map_or(0, |task| task.pid)) {
            return None;
        }
        let processor = cpu.filter(|_| self.per_cpu).map(|cpu| cpu.0);
        let owner = match task {
            Some(task) if cgroup.is_none() && self.host.is_some() => {
                let path = self.cgroup_of(task.tid, 0);
                self.tables.owner_by_path(path, processor)
            }
            _ => self.tables.owner_by_id(cgroup, processor),
        };
        let owner = self.or_node(owner);
        Some(Origin { task, owner })
    }

    /// Whom something counts for that has a cgroup but no task.
    pub fn owner(&mut self, cgroup: Option<CgroupId>, processor: Option<u32>) -> OwnerId {
        let owner = self.tables.owner_by_id(cgroup, processor);
        self.or_node(owner)
    }

    /// An owner for which there is no memory is the node.
    #[inline]
    fn or_node(&mut self, owner: Option<OwnerId>) -> OwnerId {
        owner.unwrap_or_else(|| {
            self.shortfall.dropped.add("owner_limit", 1);
            OwnerId::NODE
        })
    }

    /// Whether the session's `cgroups` leave an owner out, so that nothing of its samples would be published.
    #[inline]
    pub fn is_outside_cgroups(&mut self, owner: OwnerId) -> bool {
        let globs = self.wanted_cgroups.as_ref();
        globs.is_some_and(|globs| self.tables.is_outside(owner, globs))
    }

    /// The id of a sample's thread, under the names that it has now.
    #[inline]
    pub fn thread_id(&mut self, origin: Origin) -> ThreadId {
        let Some(task) = origin.task else {
            return ThreadId::UNKNOWN;
        };
        let cached = self.thread(task.tid).id;
        match self.tables.cached(cached) {
            Some(id) => id,
            None => self.new_thread_id(task, origin.owner),
        }
    }

    #[cold]
    fn new_thread_id(&mut self, task: Task, owner: OwnerId) -> ThreadId {
        if !self.tables.reserve_thread(owner) {
            self.shortfall.dropped.add("thread_limit", 1);
            return ThreadId::UNKNOWN;
        }
        let process = self.identify(task.pid);
        let started = process.started;
        let process_name = process.name.clone();
        let name = match self.thread(task.tid).name.clone() {
            Some(known) => Some(known),
            None if task.tid == task.pid => process_name.clone(),
            None => self
                .host
                .as_ref()
                .and_then(|host| host.thread_name(task.tid)),
        };
        let id = self.tables.add_thread(Thread {
            pid: task.pid,
            started,
            tid: task.tid,
            process_name,
            name: name.clone(),
        });
        let cached = self.tables.cache(id);
        let thread = self.thread(task.tid);
        thread.pid = Some(task.pid);
        thread.name = name;
        thread.id = Some(cached);
        id
    }
}
