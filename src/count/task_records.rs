//! The births, names and deaths of all processes, from a dummy event on each CPU.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_SAMPLE_TIME};

use super::cpus::OnlinePeriod;
use super::meter::Context;
use crate::decode::record::{self, Record, Task};
use crate::kernel::{Event, Node, Ring, Target, monotonic_nanoseconds};
use crate::model::{Attr, CpuId, Flag, Pid, Problem, Text, text};

/// Room for the records of about 500 processes. The reader is woken when half of it is used.
const RING_SIZE: usize = 64 << 10;

/// After a drain of this many records, the rings do not wake the reader for a while. That bounds the time which a
/// flood of forks or renames can take from the agent.
const FLOOD_RECORDS: usize = 256;
const FLOOD_PAUSE: Duration = Duration::from_millis(50);

pub enum Change {
    Forked { parent: Pid },
    Named(Text),
    Exited,
}

pub struct ProcessChange {
    /// By the clock of [`monotonic_nanoseconds`].
    pub time: u64,
    pub pid: Pid,
    pub change: Change,
}

fn attr() -> Attr {
    let dummy = Attr {
        clockid: libc::CLOCK_MONOTONIC,
        ..Attr::software(PERF_COUNT_SW_DUMMY)
    };
    dummy
        .with(&[Flag::Task, Flag::Comm, Flag::SampleIdAll, Flag::UseClockid])
        .sampling(PERF_SAMPLE_TIME)
}

/// Tasks outside the agent's pid namespace have the pid 0.
fn is_main_thread(task: Task) -> bool {
    task.pid == task.tid && task.pid != 0
}

struct CpuRecords {
    ring: Ring,
    event: Box<dyn Event>,
}

impl CpuRecords {
    fn open(node: &Node, cpu: CpuId) -> Result<Self, Problem> {
        let opened = node.kernel.open(&attr(), Target::Cpu(cpu), None);
        let event = opened.map_err(|error| node.explain(&attr(), &error))?;
        let size = node.host.buffer_limit().min(RING_SIZE as u64) as usize;
        let ring = Ring::map(&*event, size).map_err(|error| Problem::unmappable(&error))?;
        Ok(Self { ring, event })
    }
}

pub struct Drained {
    /// In the order of time.
    pub changes: Vec<ProcessChange>,
    pub lost_records: u64,
}

#[derive(Default)]
pub struct TaskRecords {
    cpus: BTreeMap<OnlinePeriod, CpuRecords>,
    /// Changes from after the last drain began. Earlier ones may have reached other rings since.
    held_back: Vec<ProcessChange>,
    /// When to drain next, if the last drain found a flood.
    pub due: Option<Instant>,
    pub problem: Option<Problem>,
}

impl TaskRecords {
    pub fn follow_cpus(&mut self, context: &Context) {
        self.cpus
            .retain(|period, _| context.cpus.is_current(*period));
        self.problem = None;
        for period in context.cpus.iter() {
            if self.cpus.contains_key(&period) {
                continue;
            }
            match CpuRecords::open(context.node, period.cpu) {
                Ok(records) => {
                    self.cpus.insert(period, records);
                }
                Err(problem) => {
                    self.problem = Some(problem.about("short processes go unnoticed"));
                    return;
                }
            }
        }
    }

    pub fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        if self.due.is_some() {
            return Vec::new();
        }
        self.cpus.values().map(|cpu| cpu.event.wakeup()).collect()
    }

    pub fn drain(&mut self) -> Drained {
        let attr = attr();
        let start = monotonic_nanoseconds();
        let mut changes = std::mem::take(&mut self.held_back);
        let mut records = 0;
        let mut lost_records = 0;
        for cpu in self.cpus.values_mut() {
            cpu.ring.drain(|bytes| {
                records += 1;
                let (task, change) = match record::parse(&attr, bytes) {
                    Some(Record::Fork { child, parent }) => {
                        (child, Change::Forked { parent: parent.pid })
                    }
                    Some(Record::Comm { task, name, .. }) => (task, Change::Named(text(name))),
                    Some(Record::Exit(task)) => (task, Change::Exited),
                    Some(Record::Lost(count)) => {
                        lost_records += count;
                        return;
                    }
                    _ => return,
                };
                if is_main_thread(task)
                    && let Some(time) = record::time(&attr, bytes)
                {
                    let pid = task.pid;
                    changes.push(ProcessChange { time, pid, change });
                }
            });
        }
        self.due = (records >= FLOOD_RECORDS).then(|| Instant::now() + FLOOD_PAUSE);
        changes.sort_by_key(|change| change.time);
        // In a time namespace our clock is not the records', so nothing is held back that seems to be from the future.
        let end = monotonic_nanoseconds();
        if changes.last().is_some_and(|last| last.time <= end) {
            let settled = changes.partition_point(|change| change.time <= start);
            self.held_back = changes.split_off(settled);
        }
        Drained {
            changes,
            lost_records,
        }
    }
}
