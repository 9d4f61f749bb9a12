//! The probes on each thread of the chosen processes.
//!
//! An event on a thread plants its probe in that process alone, where one on a CPU would trap every process that maps
//! the file. None is inherited: the kernel would read its path in the forking process, and fail the fork.

use std::cmp::Reverse;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use perf_event_open_sys::bindings::*;

use super::calls::{Call, CallFrame, Calls, Hit};
use super::targets::{Target, Targets};
use super::{Function, Kind};
use crate::decode::record::{self, Record, Sample, Task};
use crate::host::Host;
use crate::kernel::{self, Control, Event, Node, Ring, monotonic_nanoseconds, open_probe};
use crate::model::{Arch, Attr, CpuId, Flag, Map, Pid, Problem};
use crate::sample::cpu_events::COMMON_FIELDS;
use crate::sample::tally::{Slot, Tally};
use crate::symbols::{FileProbe, ProbeFile, Role};

/// Each takes a descriptor, and tens of milliseconds to close.
const MAX_EVENTS: usize = 1024;
const RING_SIZE: usize = 128 << 10;
const SMALL_RING_SIZE: usize = 16 << 10;
/// Further threads get a small ring.
const THREADS_WITH_LARGE_RINGS: usize = 32;

/// Samples have two registers: the stack pointer, and the one in which Go keeps its goroutine.
pub fn probe_attr(host: &Host) -> Result<Attr, Problem> {
    let lacking = || {
        Problem::unsupported(
            "the kernel has no uprobes",
            "use a kernel with CONFIG_UPROBE_EVENTS",
        )
    };
    let pmu = host.pmus().into_iter().find(|pmu| pmu.name == "uprobe");
    let attr = Attr {
        period: 1,
        clockid: libc::CLOCK_MONOTONIC,
        regs_user: match Arch::named(host.machine.arch) {
            Arch::Arm64 => 1 << 28 | 1 << 31,
            _ => 1 << 7 | 1 << 22,
        },
        ..Attr::new(pmu.ok_or_else(lacking)?.kind, 0)
    };
    let fields = COMMON_FIELDS | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_CGROUP;
    Ok(attr
        .sampling(fields)
        .with(&[Flag::SampleIdAll, Flag::UseClockid]))
}

struct Probe {
    event: Box<dyn Event>,
    function: Slot,
    is_go: bool,
    roles: Vec<Role>,
    /// Its file's descriptor and its offset.
    site: (i32, u64),
    hits: u64,
}

struct ProbedThread {
    pid: Pid,
    ring: Ring,
    /// It owns the ring, and reports the threads and processes that this one starts.
    side_band: Box<dyn Event>,
    /// By the id in their records.
    probes: Map<u64, Probe>,
    files: Vec<Arc<ProbeFile>>,
    last_record: u64,
    has_exited: bool,
}

struct WaitingThread {
    pid: Pid,
    tid: Pid,
    files: Vec<Arc<ProbeFile>>,
}

fn has_go(files: &[Arc<ProbeFile>]) -> bool {
    files
        .iter()
        .flat_map(|file| &file.functions)
        .any(|function| function.is_go)
}

fn are_same(one: &[Arc<ProbeFile>], other: &[Arc<ProbeFile>]) -> bool {
    one.iter()
        .map(Arc::as_ptr)
        .eq(other.iter().map(Arc::as_ptr))
}

fn events_for(files: &[Arc<ProbeFile>]) -> usize {
    let functions = files.iter().flat_map(|file| &file.functions);
    functions
        .flat_map(|function| &function.probes)
        .map(Vec::len)
        .sum()
}

impl Probe {
    fn hit(&self, role: Role, sample: &Sample, arch: Arch) -> Option<Hit> {
        let Task { pid, tid } = sample.task?;
        let (first, second) = (sample.registers.get(0)?, sample.registers.get(1)?);
        let (stack_pointer, goroutine) = if arch == Arch::Arm64 {
            (second, first)
        } else {
            (first, second)
        };
        let frame = match self.is_go {
            true => CallFrame::of_goroutine(pid, goroutine, stack_pointer),
            false => CallFrame::native(pid, stack_pointer),
        };
        let call = Call {
            function: self.function,
            frame,
        };
        let tid = if self.is_go { 0 } else { tid };
        Some(match role {
            Role::Entry => Hit::Entry { call, tid },
            Role::TailCall => Hit::TailCall(call),
            Role::CalleeEntry => Hit::CalleeEntry(call),
            Role::Return => Hit::Return {
                call,
                tid,
                cgroup: sample.cgroup,
                cpu: sample.cpu,
            },
        })
    }
}

pub struct Probes {
    node: Node,
    attr: Attr,
    threads: Map<Pid, ProbedThread>,
    /// The last is next.
    waiting: Vec<WaitingThread>,
    /// The Go processes that have a thread without probes. A goroutine may run on any, so none of theirs is timed.
    incomplete: Vec<Pid>,
    pub problem: Option<Problem>,
}

impl Probes {
    pub fn new(node: &Node, attr: Attr) -> Self {
        Self {
            node: node.clone(),
            attr,
            threads: Map::default(),
            waiting: Vec::new(),
            incomplete: Vec::new(),
            problem: None,
        }
    }

    pub fn threads(&self) -> usize {
        self.threads.len()
    }

    /// The event of a thread that has exited would wake its listener without end.
    pub fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        let living = self.threads.values().filter(|thread| !thread.has_exited);
        living.map(|thread| thread.side_band.wakeup()).collect()
    }

    fn mark_incomplete(incomplete: &mut Vec<Pid>, pid: Pid, time: u64, calls: &mut Calls) {
        if !incomplete.contains(&pid) {
            incomplete.push(pid);
            calls.push(time, Hit::Blind(pid));
        }
    }

    /// Returns the hits on each CPU.
    pub fn drain(
        &mut self,
        calls: &mut Calls,
        targets: &mut Targets,
        tally: &mut Tally,
    ) -> Map<Option<CpuId>, u64> {
        let arch = Arch::named(self.node.host.machine.arch);
        let mut hits = Map::<Option<CpuId>, u64>::default();
        for thread in self.threads.values_mut() {
            let mut cpu = None;
            let was_full = thread.ring.drain(|bytes| {
                thread.last_record = record::time(&self.attr, bytes).unwrap_or(thread.last_record);
                match record::parse(&self.attr, bytes) {
                    Some(Record::Sample(sample)) => {
                        cpu = sample.cpu;
                        *hits.entry(cpu).or_default() += 1;
                        if let Some(probe) = thread.probes.get_mut(&sample.id) {
                            probe.hits += 1;
                            let roles = probe.roles.iter();
                            for hit in roles.filter_map(|role| probe.hit(*role, &sample, arch)) {
                                calls.push(sample.time, hit);
                            }
                        }
                    }
                    Some(Record::Lost(count)) => {
                        *hits.entry(record::cpu(&self.attr, bytes)).or_default() += count;
                        tally.dropped.add("lost_records", count);
                    }
                    Some(Record::Fork { child, .. }) if child.pid != thread.pid => {
                        targets.scan_soon()
                    }
                    Some(Record::Fork { .. }) => {
                        targets.look_again();
                        tally.dropped.add("late_threads", 1);
                        if has_go(&thread.files) {
                            Self::mark_incomplete(
                                &mut self.incomplete,
                                thread.pid,
                                thread.last_record,
                                calls,
                            );
                        }
                    }
                    Some(Record::Exit(_)) => thread.has_exited = true,
                    _ => {}
                }
            });
            if was_full {
                calls.push_gap(thread.pid, thread.last_record, monotonic_nanoseconds());
                targets.look_again();
            }
        }
        hits
    }

    /// The hottest sites go first, since a site traps until its last event is closed.
    fn close(threads: Vec<ProbedThread>) {
        let mut probes = Vec::new();
        let mut rest = Vec::new();
        for mut thread in threads {
            probes.extend(std::mem::take(&mut thread.probes).into_values());
            rest.push(thread);
        }
        let mut heat = Map::<(i32, u64), u64>::default();
        for probe in &probes {
            *heat.entry(probe.site).or_default() += probe.hits;
            let _ = probe.event.control(Control::Disable);
        }
        probes.sort_by_key(|probe| (Reverse(heat[&probe.site]), probe.site));
        drop(probes);
    }

    pub fn close_all(&mut self) {
        Self::close(self.threads.drain().map(|(_, thread)| thread).collect());
        self.waiting.clear();
        self.incomplete.clear();
    }

    /// Closes the probes that are no longer wanted, and lists the threads that lack theirs.
    pub fn follow(&mut self, targets: &Targets, calls: &mut Calls, tally: &mut Tally) {
        let target_of = |pid: Pid| targets.list.iter().find(|target| target.process.pid == pid);
        let is_outdated = |thread: &ProbedThread| {
            thread.has_exited
                || !target_of(thread.pid)
                    .is_some_and(|target| are_same(&target.files, &thread.files))
        };
        let outdated = Vec::from_iter(
            self.threads
                .extract_if(|_, thread| is_outdated(thread))
                .map(|(_, thread)| thread),
        );
        let now = monotonic_nanoseconds();
        let mut processes = Vec::from_iter(outdated.iter().map(|thread| thread.pid));
        processes.sort_unstable();
        processes.dedup();
        for pid in processes {
            if self.threads.values().all(|thread| thread.pid != pid) {
                calls.push_gap(pid, now, now);
            }
        }
        Self::close(outdated);
        self.problem = None;
        self.waiting.clear();
        for target in targets
            .list
            .iter()
            .filter(|target| events_for(&target.files) > 0)
        {
            self.list_waiting_threads(target, calls);
        }
        let host = &self.node.host;
        fastrand::shuffle(&mut self.waiting);
        self.waiting.sort_by_cached_key(|thread| {
            host.process(thread.tid)
                .is_some_and(|thread| thread.is_running)
        });
        self.leave_out_excess_threads(tally);
        self.note_complete_processes(calls);
    }

    fn list_waiting_threads(&mut self, target: &Target, calls: &mut Calls) {
        let pid = target.process.pid;
        let host = &self.node.host;
        let lacks_probes = |tid: &Pid| {
            !self.threads.contains_key(tid)
                && host.process(*tid).is_some_and(|thread| !thread.has_left)
        };
        for tid in Vec::from_iter(host.threads(pid).into_iter().filter(lacks_probes)) {
            let files = target.files.clone();
            if has_go(&files) {
                Self::mark_incomplete(&mut self.incomplete, pid, monotonic_nanoseconds(), calls);
            }
            self.waiting.push(WaitingThread { pid, tid, files });
        }
    }

    fn leave_out_excess_threads(&mut self, tally: &mut Tally) {
        let open: usize = self
            .threads
            .values()
            .map(|thread| thread.probes.len())
            .sum();
        let wanted: usize = self
            .waiting
            .iter()
            .map(|thread| events_for(&thread.files))
            .sum();
        if open + wanted <= MAX_EVENTS {
            return;
        }
        self.problem = Some(Problem::degraded(
            format!(
                "some threads are not probed, since all would take {} probes and the limit is {MAX_EVENTS}",
                open + wanted
            ),
            "name fewer functions or processes",
        ));
        let mut room = MAX_EVENTS.saturating_sub(open);
        let fits = |thread: &&WaitingThread| {
            room.checked_sub(events_for(&thread.files))
                .map(|left| room = left)
                .is_some()
        };
        let left_out = self.waiting.len() - self.waiting.iter().rev().take_while(fits).count();
        tally.dropped.add("descriptor_limit", left_out as u64);
        self.waiting.drain(..left_out);
    }

    /// Looks at the threads themselves, since one that was started by a thread without probes has had no record.
    fn note_complete_processes(&mut self, calls: &mut Calls) {
        if !self.waiting.is_empty() {
            return;
        }
        let is_complete = |pid: &mut Pid| {
            self.node
                .host
                .threads(*pid)
                .iter()
                .all(|tid| self.threads.contains_key(tid))
        };
        for pid in self.incomplete.extract_if(.., is_complete) {
            calls.push(monotonic_nanoseconds(), Hit::Sighted(pid));
        }
    }

    fn open_thread(&self, waiting: &WaitingThread, calls: &mut Calls) -> io::Result<ProbedThread> {
        let kernel = &*self.node.kernel;
        let side_band = Attr {
            pmu: PERF_TYPE_SOFTWARE,
            config: [PERF_COUNT_SW_DUMMY.into(), 0, 0, 0, 0],
            ..self.attr
        };
        let side_band = kernel.open(
            &side_band.with(&[Flag::Task]),
            kernel::Target::Thread(waiting.tid, None),
            None,
        )?;
        let is_among_first = self.threads.len() < THREADS_WITH_LARGE_RINGS;
        let mut thread = ProbedThread {
            pid: waiting.pid,
            ring: Ring::map(
                &*side_band,
                if is_among_first {
                    RING_SIZE
                } else {
                    SMALL_RING_SIZE
                },
            )?,
            side_band,
            probes: Map::default(),
            files: waiting.files.clone(),
            last_record: monotonic_nanoseconds(),
            has_exited: false,
        };
        for file in &waiting.files {
            let descriptor = file.file.as_raw_fd();
            let path = CString::new(format!("/proc/self/fd/{descriptor}"))?;
            for function in &file.functions {
                let (Ok(probes), Some(slot)) = (&function.probes, calls.slot_of(&function.name))
                else {
                    continue;
                };
                for FileProbe { offset, roles } in probes {
                    let event = open_probe(kernel, self.attr, &path, *offset, waiting.tid)?;
                    event.control(Control::Output(thread.side_band.fd()))?;
                    let id = event.id()?;
                    let probe = Probe {
                        event,
                        function: slot,
                        is_go: function.is_go,
                        roles: roles.clone(),
                        site: (descriptor, *offset),
                        hits: 0,
                    };
                    thread.probes.insert(id, probe);
                }
            }
        }
        Ok(thread)
    }

    /// Opens the probes of one thread, the running ones first. Returns false if none was waiting.
    pub fn open_next(&mut self, calls: &mut Calls, tally: &mut Tally) -> bool {
        let Some(waiting) = self.waiting.pop() else {
            return false;
        };
        match self.open_thread(&waiting, calls) {
            Ok(thread) => _ = self.threads.insert(waiting.tid, thread),
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
            Err(error) => {
                tally.dropped.add("open_failed", 1);
                let general = Problem::degraded(
                    format!("a probe was refused: {error}"),
                    "time another function",
                );
                self.problem = Some(Function.explain(&error, general));
                // The others would fail alike, and each try traps the process for a while.
                self.waiting.retain(|other| other.pid != waiting.pid);
            }
        }
        self.note_complete_processes(calls);
        true
    }
}
