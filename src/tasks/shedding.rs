//! Keeps the tasks within their memory. The cgroups that take the most give up their largest processes, which can be
//! read from procfs again.

use std::time::{Duration, Instant};

use super::Tasks;
use super::address_space::AddressSpace;
use super::process::{Mappings, Process, ThreadState};
use crate::model::{Map, Pid, Set, Text};

/// An entry with its name, in a hash table that is half full.
pub const PROCESS_BYTES: usize = 2 * size_of::<Process>() + 48;
pub const THREAD_BYTES: usize = 2 * size_of::<ThreadState>() + 48;
/// An address space that was larger than this in procfs would only be shed again, and so is left alone for a while.
const LARGE_SPACE: usize = 64 << 10;
const LEFT_ALONE_FOR: Duration = Duration::from_secs(10);

/// The memory that one process takes, with its threads.
#[derive(Clone, Copy, Default)]
struct ProcessUse {
    /// With its part of what it shares.
    proportional: usize,
    /// With all that it shares, which is freed only when every sharer is shed.
    whole: usize,
}

#[derive(Default)]
struct CgroupUse {
    bytes: usize,
    largest_process: usize,
}

impl Tasks {
    /// Adds up the memory in use whenever it may have grown by a quarter of the limit.
    #[inline]
    pub(super) fn stay_within_memory(&mut self) {
        if self.growth > self.memory.processes / 4 {
            self.shed();
        }
    }

    fn use_by_process(&self) -> Map<Pid, ProcessUse> {
        let mut uses = Map::<Pid, ProcessUse>::default();
        for (pid, process) in &self.processes {
            let used = ProcessUse {
                proportional: PROCESS_BYTES + process.space.proportional_bytes(),
                whole: PROCESS_BYTES + process.space.bytes(),
            };
            uses.insert(*pid, used);
        }
        for (tid, thread) in &self.threads {
            let used = uses.entry(thread.pid.unwrap_or(*tid)).or_default();
            used.proportional += THREAD_BYTES;
            used.whole += THREAD_BYTES;
        }
        uses
    }

    /// The cgroup that pays for a process: its own, or if it has exited, its parent's.
    fn paying_cgroup(&mut self, pid: Pid) -> Option<Text> {
        let host = self.host.as_ref()?;
        let Some(process) = self.processes.get_mut(&pid) else {
            return self.tree.of_thread(host, pid);
        };
        if process.cgroup.is_none() {
            let own = self.tree.of_thread(host, pid);
            process.cgroup = own.or_else(|| self.tree.of_thread(host, process.parent?));
        }
        process.cgroup.clone()
    }

    /// The largest processes of the largest cgroups. Each is at least half of the very largest.
    fn largest(&mut self, uses: &Map<Pid, ProcessUse>) -> Set<Pid> {
        let mut cgroups = Map::<Option<Text>, CgroupUse>::default();
        let mut processes = Vec::with_capacity(uses.len());
        for (pid, used) in uses {
            let path = self.paying_cgroup(*pid);
            let cgroup = cgroups.entry(path.clone()).or_default();
            cgroup.bytes += used.proportional;
            cgroup.largest_process = cgroup.largest_process.max(used.whole);
            processes.push((*pid, path));
        }
        let most = cgroups.values().map(|cgroup| cgroup.bytes).max();
        let mut largest = Set::default();
        for (pid, path) in processes {
            let cgroup = &cgroups[&path];
            if Some(2 * cgroup.bytes) >= most && 2 * uses[&pid].whole >= cgroup.largest_process {
                largest.insert(pid);
            }
        }
        largest
    }

    fn shed_process(&mut self, pid: Pid) {
        let has_exited = self.has_exited(pid);
        match self.processes.get_mut(&pid) {
            Some(process) if !has_exited && !process.space.is_empty() => {
                let mut until = Instant::now();
                if process.bytes_when_read > LARGE_SPACE {
                    until += LEFT_ALONE_FOR;
                }
                process.space = AddressSpace::default();
                process.mappings = Mappings::Shed { until };
            }
            _ => {
                self.processes.remove(&pid);
            }
        }
    }

    #[cold]
    fn shed(&mut self) {
        self.growth = 0;
        // A recording's tasks could not be read again, and they grow only with its length.
        if self.host.is_none() {
            return;
        }
        loop {
            let uses = self.use_by_process();
            let total: usize = uses.values().map(|used| used.proportional).sum();
            if total <= self.memory.processes / 4 * 3 {
                return;
            }
            let largest = self.largest(&uses);
            for pid in &largest {
                self.shed_process(*pid);
            }
            self.threads
                .retain(|tid, thread| !largest.contains(&thread.pid.unwrap_or(*tid)));
            self.recent.clear();
            self.shortfall
                .dropped
                .add("process_limit", largest.len() as u64);
        }
    }
}
