//! What the records of mappings, names, forks and exits do to the tasks.

use super::Tasks;
use super::process::{Mappings, Process, ThreadState};
use super::shedding::{PROCESS_BYTES, THREAD_BYTES};
use crate::decode::record::Task;
use crate::model::{Mapping, Pid, text};

/// Samples can arrive after their task's exit, so this many exited threads are kept.
pub(super) const KEPT_EXITS: usize = 1024;
const MAX_CHECKS_FOR_MOVED_CODE: u8 = 8;

impl Tasks {
    pub fn map(&mut self, pid: Pid, mapping: Mapping) {
        if self.maps_reader.is_none() {
            return;
        }
        self.recent.clear();
        self.read_mappings_if_unread(pid);
        let is_live = self.host.is_some();
        let process = self.process(pid);
        if mapping.is_jit_dump() {
            process.jit = None;
        }
        // No record tells of an unmapping, so only procfs can say whether this is the file's code in other memory.
        if is_live
            && mapping.is_anonymous()
            && process.mappings == Mappings::Whole
            && process.checks_for_moved_code < MAX_CHECKS_FOR_MOVED_CODE
            && process
                .space
                .find(mapping.start)
                .is_some_and(|old| old.file.is_some())
        {
            process.checks_for_moved_code += 1;
            process.mappings = Mappings::Unread;
        }
        // procfs will show the mapping when the address space is read again.
        if !matches!(process.mappings, Mappings::Shed { .. }) {
            self.growth += process.space.map(mapping);
        }
        self.stay_within_memory();
    }

    /// Notes an exec as soon as its record is drained, before the earlier records have been applied.
    pub fn expect_exec(&mut self, pid: Pid) {
        *self.coming_execs.entry(pid).or_default() += 1;
    }

    pub fn exec(&mut self, pid: Pid) {
        match self.coming_execs.get_mut(&pid) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.coming_execs.remove(&pid);
            }
        }
        self.process(pid).exec();
        self.recent.clear();
    }

    pub fn rename(&mut self, task: Task, name: &[u8]) {
        let name = text(name);
        let thread = self.thread(task.tid);
        thread.pid = Some(task.pid);
        thread.name = Some(name.clone());
        thread.id = None;
        // A thread that execs takes over the id of the first one, which has exited.
        thread.has_exited = false;
        if task.pid == task.tid {
            let is_wanted = self.is_wanted(task.pid, &name);
            let process = self.process(task.pid);
            process.name = Some(name);
            if is_wanted {
                process.is_chosen = Some(true);
            }
        }
        self.stay_within_memory();
    }

    pub fn fork(&mut self, child: Task, parent: Task) {
        let name = self.thread(parent.tid).name.clone();
        let thread = ThreadState {
            pid: Some(child.pid),
            name: name.clone(),
            creator: Some(parent.tid),
            epoch: self.epoch,
            last_run: self.run,
            ..ThreadState::default()
        };
        self.threads.insert(child.tid, thread);
        self.growth += THREAD_BYTES;
        if child.pid != parent.pid {
            let process = Process {
                name,
                ..self.child_of(parent.pid)
            };
            self.processes.insert(child.pid, process);
            self.growth += PROCESS_BYTES;
            self.recent.clear();
        }
        self.stay_within_memory();
    }

    fn child_of(&mut self, pid: Pid) -> Process {
        let is_chosen = self.is_chosen(pid);
        self.read_mappings_if_unread(pid);
        self.growth += self.process(pid).space.compact();
        let parent = self.process(pid);
        Process {
            parent: Some(pid),
            runs_parents_program: true,
            space: parent.space.fork(),
            mappings: parent.mappings,
            bytes_when_read: parent.bytes_when_read,
            // A child that is not chosen through its parent may be by its own pid.
            is_chosen: is_chosen.then_some(true),
            cgroup: parent.cgroup.clone(),
            epoch: parent.epoch,
            last_run: parent.last_run,
            ..Process::default()
        }
    }

    pub fn exit(&mut self, task: Task) {
        self.thread(task.tid).has_exited = true;
        self.exits.push_back(task.tid);
        if self.exits.len() > KEPT_EXITS
            && let Some(oldest) = self.exits.pop_front()
            && self.has_exited(oldest)
        {
            self.threads.remove(&oldest);
            self.processes.remove(&oldest);
        }
    }

    pub(super) fn has_exited(&self, tid: Pid) -> bool {
        let thread = self.threads.get(&tid);
        thread.is_some_and(|thread| thread.has_exited)
    }
}
