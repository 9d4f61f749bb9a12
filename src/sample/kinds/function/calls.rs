//! Pairs the hits of entry and return probes into calls.
//!
//! A call is known by its stack pointer, which is the same at both ends, and at each tail call between them. So recursion
//! is timed right. A call whose end goes unseen is replaced by the next one at its depth, and counted as a miss.

use std::collections::BTreeMap;

use indexmap::IndexSet;

use crate::config::{Per, Session};
use crate::model::{CgroupId, CpuId, Map, Pid, Problem, Scale, Text};
use crate::sample::decoder::MAX_OPEN_PAIRS;
use crate::sample::tally::{Slot, Tally};
use crate::syntax::CpuList;
use crate::tasks::Tasks;

/// Go moves a stack when it grows, always by a multiple of this.
const GO_STACK_ALIGNMENT: u64 = 2048;
/// Over a session's life, as programs are replaced.
const MAX_NAMES: usize = 1024;
/// A function is a problem if more than so many of a run's calls end unseen for each that is timed, and at all.
const UNSEEN_FOR_EACH_TIMED: u64 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallFrame {
    pid: Pid,
    /// 0 outside Go, where an address on a stack is unique in its process.
    goroutine: u64,
    stack_pointer: u64,
}

/// A function and the one that it jumps to have the same frame, and both may be timed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Call {
    pub function: Slot,
    pub frame: CallFrame,
}

impl CallFrame {
    pub fn native(pid: Pid, stack_pointer: u64) -> Self {
        Self {
            pid,
            goroutine: 0,
            stack_pointer,
        }
    }

    pub fn of_goroutine(pid: Pid, goroutine: u64, stack_pointer: u64) -> Self {
        let stack_pointer = stack_pointer % GO_STACK_ALIGNMENT;
        Self {
            pid,
            goroutine,
            stack_pointer,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Hit {
    Entry {
        call: Call,
        tid: Pid,
    },
    TailCall(Call),
    CalleeEntry(Call),
    Return {
        call: Call,
        tid: Pid,
        cgroup: Option<CgroupId>,
        cpu: Option<CpuId>,
    },
    /// Some of a process's hits are missing from here on, so none of its calls is timed.
    Blind(Pid),
    /// One such time is over.
    Sighted(Pid),
}

struct OpenCall {
    /// A later thread may be given the same stack. 0 for a goroutine, which moves among threads.
    tid: Pid,
    since: u64,
    /// Its last hit was a tail call.
    is_jumping: bool,
}

/// How one function's calls have ended in a run.
#[derive(Default)]
struct Endings {
    timed: u64,
    unseen: u64,
}

pub struct Calls {
    /// By slot.
    names: IndexSet<Text>,
    /// Not yet in time order.
    hits: Vec<(u64, Hit)>,
    open: Map<Call, OpenCall>,
    endings: BTreeMap<Slot, Endings>,
    /// For each process, how many reasons it has to be blind.
    blind: Map<Pid, u32>,
    cpus: Option<CpuList>,
    per_cpu: bool,
}

impl Calls {
    pub fn new(settings: &Session) -> Self {
        Self {
            names: IndexSet::new(),
            hits: Vec::new(),
            open: Map::default(),
            endings: BTreeMap::new(),
            blind: Map::default(),
            cpus: settings.scope().cpus,
            per_cpu: settings.per(Per::Cpu),
        }
    }

    /// `None` if there are too many names.
    pub fn slot_of(&mut self, name: &Text) -> Option<Slot> {
        let has_room = self.names.len() < MAX_NAMES || self.names.contains(name);
        has_room.then(|| self.names.insert_full(name.clone()).0 as Slot)
    }

    pub fn name(&self, slot: Slot) -> Option<&str> {
        Some(self.names.get_index(slot as usize)?)
    }

    pub fn push(&mut self, time: u64, hit: Hit) {
        self.hits.push((time, hit));
    }

    /// Forgets a process's open calls at a time, as when it has ended.
    pub fn push_gap(&mut self, pid: Pid, from: u64, until: u64) {
        self.push(from, Hit::Blind(pid));
        self.push(until, Hit::Sighted(pid));
    }

    /// Counts the calls that are still open as misses, since the probes are closed.
    pub fn abandon(&mut self, tally: &mut Tally) {
        tally
            .dropped
            .add("unfinished_pairs", self.open.drain().count() as u64);
        self.blind.clear();
    }

    fn count_unseen_end(&mut self, call: Call, tally: &mut Tally) {
        tally.dropped.add("unfinished_pairs", 1);
        self.endings.entry(call.function).or_default().unseen += 1;
    }

    /// Ends a run. Gives a problem for each function whose histogram lacks most of its calls.
    pub fn take_problems(&mut self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for (slot, endings) in std::mem::take(&mut self.endings) {
            if endings.unseen > UNSEEN_FOR_EACH_TIMED * endings.timed.max(1) {
                let name = &self.names[slot as usize];
                problems.push(Problem::degraded(
                    format!("most calls of {name} are not timed: they end in a tail call or an exception"),
                    "time its caller or its callee",
                ));
            }
        }
        problems
    }

    fn apply(&mut self, time: u64, hit: Hit, tasks: &mut Tasks, tally: &mut Tally) {
        match hit {
            Hit::Entry { call, tid } => {
                let open = OpenCall {
                    tid,
                    since: time,
                    is_jumping: false,
                };
                if self.blind.contains_key(&call.frame.pid) || self.open.len() >= MAX_OPEN_PAIRS {
                    tally.dropped.add("open_pairs", 1);
                } else if self.open.insert(call, open).is_some() {
                    self.count_unseen_end(call, tally);
                }
            }
            Hit::TailCall(call) => {
                if let Some(open) = self.open.get_mut(&call) {
                    open.is_jumping = true;
                }
            }
            Hit::CalleeEntry(call) => match self.open.get_mut(&call) {
                Some(open) if open.is_jumping => open.is_jumping = false,
                // Another caller has this depth now, so the call ended unseen.
                Some(_) => {
                    self.open.remove(&call);
                    self.count_unseen_end(call, tally);
                }
                None => {}
            },
            Hit::Return {
                call,
                tid,
                cgroup,
                cpu,
            } => {
                let Some(open) = self.open.remove(&call) else {
                    return;
                };
                if open.tid != tid {
                    return self.count_unseen_end(call, tally);
                }
                self.endings.entry(call.function).or_default().timed += 1;
                if self
                    .cpus
                    .as_ref()
                    .zip(cpu)
                    .is_some_and(|(wanted, cpu)| !wanted.contains(cpu))
                {
                    return;
                }
                let processor = cpu.filter(|_| self.per_cpu).map(|cpu| cpu.0);
                let owner = tasks.owner(cgroup, processor);
                tally.samples += 1;
                let histogram = tally.histogram(owner, call.function, Scale::Nanoseconds);
                histogram.record(time.saturating_sub(open.since), 1);
            }
            Hit::Blind(pid) => {
                *self.blind.entry(pid).or_default() += 1;
                let forgotten = self.open.extract_if(|call, _| call.frame.pid == pid);
                tally
                    .dropped
                    .add("unfinished_pairs", forgotten.count() as u64);
            }
            Hit::Sighted(pid) => {
                if let Some(reasons @ 2..) = self.blind.remove(&pid) {
                    self.blind.insert(pid, reasons - 1);
                }
            }
        }
    }

    /// All hits up to this time must have been pushed. A goroutine's are on any of its process's threads.
    pub fn pair_until(&mut self, until: u64, tasks: &mut Tasks, tally: &mut Tally) {
        self.hits.sort_by_key(|(time, _)| *time);
        let later = self
            .hits
            .split_off(self.hits.partition_point(|(time, _)| *time <= until));
        for (time, hit) in std::mem::replace(&mut self.hits, later) {
            self.apply(time, hit, tasks, tally);
        }
    }
}
