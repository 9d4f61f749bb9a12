//! Processes and threads as they were at the time of each sample: followed by records, and looked up when first met.

use std::collections::VecDeque;
use std::sync::Arc;

use super::leaves::{LeafId, Leaves};
use super::space::{GUEST, KERNEL, NOWHERE, PlaceId, Places, Space, Spot};
use crate::config::{self, Per};
use crate::decode::record::{CpuMode, Task};
use crate::host::{Host, Tree};
use crate::model::{CgroupId, CpuId, Map, Mapping, Pid, Text, text};
use crate::symbols::ModuleKey as Place;
use crate::syntax::CpuList;

/// Samples can arrive after their task's exit, so this many exited ones are kept.
const KEPT_EXITS: usize = 1024;
const MAX_ANCESTORS: usize = 32;

#[derive(Clone, Default)]
struct Process {
    /// `None` until it is needed.
    space: Option<Space>,
    parent: Option<Pid>,
    jit: Option<PlaceId>,
    chosen: Option<bool>,
}

#[derive(Clone, Default)]
struct Thread {
    pid: Option<Pid>,
    /// Whose cgroup to use if this one is gone before it is looked up.
    maker: Option<Pid>,
    cgroup: Option<Option<Text>>,
    exited: bool,
}

/// The range that the last address was in: its process, bounds, what to add to an address, and its place.
type Recent = (Pid, u64, u64, u64, PlaceId);

pub struct Tasks {
    /// `None` for a recording, whose pids mean nothing here.
    host: Option<Arc<Host>>,
    tree: Arc<Tree>,
    wanted: Vec<config::Process>,
    cpus: Option<CpuList>,
    per_cpu: bool,
    processes: Map<Pid, Process>,
    threads: Map<Pid, Thread>,
    exits: VecDeque<Pid>,
    /// Execs that were drained but are not yet due. procfs shows those processes as they are after them.
    coming_execs: Map<Pid, u32>,
    recent: Recent,
    /// Whether the maps of some process could not be read for lack of privilege.
    pub denied: bool,
    pub places: Places,
    pub leaves: Leaves,
}

impl Tasks {
    pub fn new(host: Option<Arc<Host>>, tree: Arc<Tree>, settings: &config::Session) -> Self {
        let (processes, threads, exits, coming_execs, recent, places) = Default::default();
        let (scope, leaves, per_cpu) = (
            settings.scope(),
            Leaves::new(tree.clone()),
            settings.per(Per::Cpu),
        );
        let (wanted, cpus) = (scope.processes, scope.cpus);
        Self {
            host,
            tree,
            wanted,
            cpus,
            per_cpu,
            processes,
            threads,
            exits,
            coming_execs,
            recent,
            denied: false,
            places,
            leaves,
        }
    }

    pub fn tree(&self) -> &Tree {
        &self.tree
    }

    /// Forgets what lost records may have changed. It is looked up again when needed, which a recording cannot do.
    pub fn forget(&mut self) {
        if self.host.is_some() {
            (self.processes, self.threads, self.exits, self.recent) = Default::default();
        }
    }

    /// Empties the tables of places and leaves too.
    pub fn restart(&mut self) {
        self.forget();
        (self.places, self.leaves) = (Places::default(), Leaves::new(self.tree.clone()));
    }

    /// Threads may move to other cgroups, which no record reports.
    pub fn forget_cgroups(&mut self) {
        self.threads
            .values_mut()
            .for_each(|thread| thread.cgroup = None);
    }

    fn space(&mut self, pid: Pid) -> &mut Space {
        self.processes
            .entry(pid)
            .or_default()
            .space
            .get_or_insert_with(|| {
                let mut space = Space::default();
                match self
                    .host
                    .as_ref()
                    .filter(|_| !self.coming_execs.contains_key(&pid))
                    .map(|host| host.mappings(pid))
                {
                    Some(Ok(mappings)) => {
                        mappings.into_iter().for_each(|mapping| space.map(mapping))
                    }
                    Some(Err(error)) => {
                        self.denied |= error.kind() == std::io::ErrorKind::PermissionDenied
                    }
                    None => {}
                }
                space
            })
    }

    pub fn map(&mut self, pid: Pid, mapping: Mapping) {
        self.recent = Recent::default();
        self.space(pid).map(mapping);
    }

    pub fn expect_exec(&mut self, pid: Pid) {
        *self.coming_execs.entry(pid).or_default() += 1;
    }

    pub fn rename(&mut self, task: Task, name: &[u8], exec: bool) {
        self.threads.entry(task.tid).or_default().pid = Some(task.pid);
        if exec {
            if self
                .coming_execs
                .get_mut(&task.pid)
                .is_some_and(|count| std::mem::replace(count, *count - 1) == 1)
            {
                self.coming_execs.remove(&task.pid);
            }
            let process = self.processes.entry(task.pid).or_default();
            (process.space, process.jit, self.recent) =
                (Some(Space::default()), None, Recent::default());
        }
        if task.pid == task.tid
            && self
                .wanted
                .iter()
                .any(|wanted| wanted.matches(task.pid, &text(name)))
        {
            self.processes.entry(task.pid).or_default().chosen = Some(true);
        }
    }

    pub fn fork(&mut self, child: Task, parent: Task) {
        self.threads.insert(
            child.tid,
            Thread {
                pid: Some(child.pid),
                maker: Some(parent.tid),
                ..Thread::default()
            },
        );
        if child.pid != parent.pid {
            let chosen = self.is_chosen(parent.pid).then_some(true);
            let process = Process {
                space: Some(self.space(parent.pid).clone()),
                parent: Some(parent.pid),
                jit: None,
                chosen,
            };
            self.processes.insert(child.pid, process);
            self.recent = Recent::default();
        }
    }

    pub fn exit(&mut self, task: Task) {
        self.threads.entry(task.tid).or_default().exited = true;
        self.exits.push_back(task.tid);
        if let Some(old) = (self.exits.len() > KEPT_EXITS)
            .then(|| self.exits.pop_front())
            .flatten()
            && self.threads.get(&old).is_some_and(|thread| thread.exited)
        {
            self.threads.remove(&old);
            self.processes.remove(&old);
        }
    }

    /// Whether `processes` allows this one, for itself or for an ancestor.
    #[inline]
    fn is_chosen(&mut self, pid: Pid) -> bool {
        self.wanted.is_empty()
            || *self
                .processes
                .entry(pid)
                .or_default()
                .chosen
                .get_or_insert_with(|| {
                    let info = |pid| self.host.as_ref()?.process(pid);
                    let mut lineage =
                        std::iter::successors(info(pid), |process| info(process.parent))
                            .take(MAX_ANCESTORS);
                    self.wanted.contains(&config::Process::Pid(pid))
                        || lineage.any(|process| {
                            self.wanted
                                .iter()
                                .any(|wanted| wanted.matches(process.pid, &process.name))
                        })
                })
    }

    /// A thread with its process. The process is 0 if it is not known.
    pub fn task(&mut self, tid: Pid) -> Task {
        let pid = &mut self.threads.entry(tid).or_default().pid;
        Task {
            pid: *pid.get_or_insert_with(|| {
                self.host
                    .as_ref()
                    .and_then(|host| host.process_of(tid))
                    .unwrap_or(0)
            }),
            tid,
        }
    }

    fn cgroup(&mut self, tid: Pid, depth: usize) -> Option<Text> {
        let host = self.host.as_ref()?;
        let thread = self.threads.entry(tid).or_default();
        if let Some(known) = &thread.cgroup {
            return known.clone();
        }
        let maker = thread.maker.filter(|_| depth < MAX_ANCESTORS);
        let found = self
            .tree
            .of_thread(host, tid)
            .or_else(|| self.cgroup(maker?, depth + 1));
        self.threads
            .entry(tid)
            .or_default()
            .cgroup
            .insert(found)
            .clone()
    }

    /// Whom a sample counts for. `None` if the session leaves it out.
    #[inline]
    pub fn leaf(
        &mut self,
        task: Option<Task>,
        cgroup: Option<CgroupId>,
        cpu: Option<CpuId>,
    ) -> Option<LeafId> {
        if !self.is_chosen(task.map_or(0, |task| task.pid))
            || self
                .cpus
                .as_ref()
                .zip(cpu)
                .is_some_and(|(cpus, cpu)| !cpus.contains(cpu))
        {
            return None;
        }
        let part = cpu.filter(|_| self.per_cpu).map(|cpu| cpu.0);
        Some(
            match task.filter(|_| cgroup.is_none() && self.host.is_some()) {
                Some(task) => {
                    let path = self.cgroup(task.tid, 0);
                    self.leaves.of_path(path, part)
                }
                None => self.leaves.of_id(cgroup, part),
            },
        )
    }

    fn find(&mut self, pid: Pid, address: u64) -> Option<Recent> {
        if self
            .processes
            .get(&pid)
            .is_none_or(|process| process.space.is_none())
        {
            self.space(pid);
        }
        let (start, end, origin) = self.processes.get(&pid)?.space.as_ref()?.find(address)?;
        if origin.anonymous {
            let jit = self
                .processes
                .get_mut(&pid)?
                .jit
                .get_or_insert_with(|| self.places.add(Place::Jit(pid)));
            return Some((pid, start, end, 0, *jit));
        }
        let place = origin.place(|| {
            let parent = |pid: &Pid| self.processes.get(pid)?.parent;
            let lineage = std::iter::successors(Some(pid), parent).take(4).collect();
            self.places.add(Place::File {
                mapping: origin.mapping.clone(),
                lineage,
            })
        });
        Some((
            pid,
            start,
            end,
            origin.mapping.offset.wrapping_sub(origin.mapping.start),
            place,
        ))
    }

    #[inline]
    pub fn spot(&mut self, task: Option<Task>, mode: CpuMode, address: u64) -> Spot {
        let pid = match (mode, task) {
            (CpuMode::Kernel, _) => {
                return Spot {
                    place: KERNEL,
                    offset: address,
                };
            }
            (CpuMode::Foreign, _) => {
                return Spot {
                    place: GUEST,
                    offset: 0,
                };
            }
            (CpuMode::User, None) => return Spot::UNKNOWN,
            (CpuMode::User, Some(task)) => task.pid,
        };
        if pid != self.recent.0 || !(self.recent.1..self.recent.2).contains(&address) {
            match self.find(pid, address).filter(|found| found.4 != NOWHERE) {
                Some(found) => self.recent = found,
                None => return Spot::UNKNOWN,
            }
        }
        self.places.hit(self.recent.4);
        Spot {
            place: self.recent.4,
            offset: address.wrapping_add(self.recent.3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Problem;

    #[test]
    fn a_reused_pid_and_an_exec_never_keep_the_old_code() {
        let mut tasks = Tasks::new(
            None,
            Arc::new(Tree::new(Err(Problem::paused()))),
            &config::Session::default(),
        );
        let task = |pid| Task { pid, tid: pid };
        let file = |path: &str| Mapping {
            start: 0x1000,
            end: 0x2000,
            offset: 0x40,
            path: path.into(),
            ..Mapping::default()
        };
        let place =
            |tasks: &mut Tasks, pid| tasks.spot(Some(task(pid)), CpuMode::User, 0x1008).place;
        tasks.map(1, file("/sh"));
        tasks.fork(task(2), task(1));
        let shell = place(&mut tasks, 1);
        assert_eq!(
            tasks.spot(Some(task(2)), CpuMode::User, 0x1008),
            Spot {
                place: shell,
                offset: 0x48
            }
        );
        tasks.rename(task(2), b"cc", true);
        assert_eq!(place(&mut tasks, 2), NOWHERE);
        tasks.map(2, file("/cc"));
        tasks.exit(task(2));
        assert!(![NOWHERE, shell].contains(&place(&mut tasks, 2)));
        tasks.fork(task(2), task(1));
        (10..10 + 2 * KEPT_EXITS as Pid).for_each(|pid| tasks.exit(task(pid)));
        assert_eq!(place(&mut tasks, 2), shell);
    }
}
