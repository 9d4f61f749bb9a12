//! `syscall`: how long system calls take.

use std::ffi::CString;

use perf_event_open_sys::bindings::PERF_SAMPLE_REGS_USER;

use super::{Kind, Needs};
use crate::config::{Session, SessionKind};
use crate::decode::record::{Sample, Task};
use crate::decode::tracepoint::{Field, Format};
use crate::model::{
    CgroupId, Family, Function, Labels, Map, Method, Pid, Problem, Scale, TopLabel,
};
use crate::sample::decoder::{Decoder, MAX_OPEN_PAIRS, Postponed, Sampler, Sink};
use crate::sample::pairs::{End, Start};
use crate::sample::plan::{
    EventPlan, FollowedBy, Plan, PlannedEvent, RestPlan, Setup, required_field,
};
use crate::sample::recording::{Recorded, RecordedSampler};
use crate::sample::tally::Slot;
use crate::syntax::{syscall_name, syscall_name_for_32_bits};

/// A slot is a call's number. A process can ask for any, and all that no kernel has share this one.
const INVALID: Slot = 1024;
/// These are added for a call of a 32-bit program, and for the time of calls whose end was not seen.
const OF_32_BITS: Slot = 2048;
const UNFINISHED: Slot = 4096;
const BYTES_PER_SECOND: u64 = 4 << 20;
const NEVER_RETURN: [&str; 2] = ["exit", "exit_group"];
/// Each takes two descriptors on each CPU, and a while to close.
const MAX_OWN_TRACEPOINTS: usize = 16;
/// A sample says whether its program has 32 bits if it has any register. This one holds no argument of a call.
const HARMLESS_REGISTER: u64 = 1 << 8;

pub struct Syscall;

/// How a sample tells its call. An even role is an entry, and the next one its exit.
enum Tracepoints {
    Raw {
        number_on_enter: Field,
        number_on_exit: Field,
    },
    /// These calls' own. They cost other calls next to nothing, and do not fire in 32-bit programs.
    Own(Vec<Slot>),
}

impl Tracepoints {
    fn raw(enter: &Format, exit: &Format) -> Result<Self, Problem> {
        Ok(Self::Raw {
            number_on_enter: required_field(enter, "id")?,
            number_on_exit: required_field(exit, "id")?,
        })
    }
}

fn name_of(arch: &str, slot: Slot) -> Option<&'static str> {
    match slot.checked_sub(OF_32_BITS) {
        Some(number) => syscall_name_for_32_bits(arch, number),
        None => syscall_name(arch, slot),
    }
}

/// For each slot, whether its calls are timed.
fn timed_slots(settings: &Session, arch: &str) -> Vec<bool> {
    let is_timed = |slot| {
        let name = name_of(arch, slot).unwrap_or_default();
        let listed = settings.syscalls.as_ref();
        !NEVER_RETURN.contains(&name)
            && listed.is_none_or(|calls| calls.iter().any(|call| call.0 == name))
    };
    (0..=OF_32_BITS + INVALID).map(is_timed).collect()
}

/// `None` unless a few calls are listed, and the kernel has tracepoints under all their names.
fn own_tracepoints(setup: &Setup) -> Option<(Vec<PlannedEvent>, Tracepoints)> {
    let calls = setup.settings.syscalls.as_ref();
    let mut events = Vec::new();
    let mut numbers = Vec::new();
    for call in calls
        .filter(|calls| calls.len() <= MAX_OWN_TRACEPOINTS)?
        .iter()
    {
        if let Some(number) = call
            .number(setup.node.host.machine.arch)
            .filter(|number| !numbers.contains(number))
        {
            numbers.push(number);
            for end in ["enter", "exit"] {
                events.push(
                    setup
                        .tracepoint("syscalls", &format!("sys_{end}_{}", call.0))
                        .ok()?
                        .0,
                );
            }
        }
    }
    (!events.is_empty()).then_some((events, Tracepoints::Own(numbers)))
}

/// A call that a filter rejects still costs, and leaves no record to tell of that. So only a session that never rests
/// has one.
fn kernel_filter(setup: &Setup, timed: &[bool]) -> Option<CString> {
    let slots = (0..).zip(timed).filter(|(_, is_timed)| **is_timed);
    let clauses =
        Vec::from_iter(slots.map(|(slot, _): (Slot, _)| format!("id == {}", slot % OF_32_BITS)));
    let is_wanted = setup.settings.syscalls.is_some() && !setup.node.overhead.has_budget();
    CString::new(clauses.join("||")).ok().filter(|_| is_wanted)
}

impl Kind for Syscall {
    fn word(&self) -> SessionKind {
        SessionKind::Syscall
    }

    fn needs(&self) -> Needs {
        Needs {
            code: false,
            every_record: true,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        let arch = setup.node.host.machine.arch;
        let timed = timed_slots(setup.settings, arch);
        if !timed[..OF_32_BITS as usize].contains(&true) {
            return Err(Problem::unsupported(
                "this architecture has none of the listed system calls",
                "add its own names to `syscalls`",
            ));
        }
        let (mut enter, enter_format) = setup.tracepoint("raw_syscalls", "sys_enter")?;
        let (mut exit, exit_format) = setup.tracepoint("raw_syscalls", "sys_exit")?;
        enter.attr = enter.attr.sampling(PERF_SAMPLE_REGS_USER);
        enter.attr.regs_user = HARMLESS_REGISTER;
        enter.filter = kernel_filter(setup, &timed);
        exit.filter = enter.filter.clone();
        let raw_events = vec![enter, exit];
        let (events, tracepoints) = match own_tracepoints(setup) {
            Some(own) => own,
            None => (
                raw_events.clone(),
                Tracepoints::raw(&enter_format, &exit_format)?,
            ),
        };
        let exits = events.iter().skip(1).step_by(2).map(|exit| exit.attr);
        let plan = EventPlan {
            sampler: sampler(tracepoints, arch, Some(std::process::id()), setup.settings),
            rests: Some(RestPlan {
                followed_by: Some(FollowedBy::Tracepoints(exits.collect())),
                are_counted: true,
                stand_ins: Some(raw_events),
            }),
            events,
            bytes_per_second: BYTES_PER_SECOND,
            problems: Vec::new(),
        };
        Ok(plan.into())
    }

    fn find_tracepoints(&self, recorded: &Recorded) -> Option<RecordedSampler> {
        let enter = recorded.tracepoint("sys_enter")?;
        let exit = recorded.tracepoint("sys_exit")?;
        let arch = recorded.metadata.arch.as_deref().unwrap_or_default();
        let tracepoints = Tracepoints::raw(enter.format, exit.format).ok()?;
        let sampler = sampler(tracepoints, arch, None, &recorded.settings(self.word()));
        Some(RecordedSampler::named_for_kind(
            sampler,
            vec![enter.event, exit.event],
        ))
    }
}

fn sampler(
    tracepoints: Tracepoints,
    arch: &str,
    agent: Option<Pid>,
    settings: &Session,
) -> Sampler {
    let decoder = SyscallDecoder {
        tracepoints,
        arch: arch.into(),
        is_timed: timed_slots(settings, arch),
        agent,
        open_calls: Map::default(),
    };
    let method = Method {
        kind: Syscall.word().word(),
        mechanism: "tracepoint",
        event: "raw_syscalls:sys_exit".into(),
        top_label: Some(TopLabel {
            key: "syscall",
            values: settings
                .syscalls
                .as_ref()
                .map_or(settings.top(), |calls| calls.len()),
        }),
        busiest: Some(24),
        ..Method::default()
    };
    Sampler {
        kind: &Syscall,
        method,
        decoder: Box::new(decoder),
    }
}

struct OpenCall {
    slot: Slot,
    start: Start,
    pid: Pid,
    cgroup: Option<CgroupId>,
}

struct SyscallDecoder {
    tracepoints: Tracepoints,
    arch: String,
    /// By slot.
    is_timed: Vec<bool>,
    /// The process whose calls are left out.
    agent: Option<Pid>,
    open_calls: Map<Pid, OpenCall>,
}

impl OpenCall {
    fn end(self, tid: Pid, end: End, sink: &mut Sink) {
        let (End::At(time) | End::Unseen(time)) = end else {
            return;
        };
        let task = Task { pid: self.pid, tid };
        let Some(origin) = sink.origin_of(Some(task), self.cgroup, self.start.cpu) else {
            return;
        };
        let length = time.saturating_sub(self.start.time);
        let times = self.start.times(length);
        if let End::Unseen(_) = end {
            sink.tally.dropped.add("unfinished_pairs", 1);
            return sink.tally.count(
                origin.owner,
                UNFINISHED + self.slot,
                length.saturating_mul(times),
            );
        }
        sink.tally.samples += 1;
        let histogram = sink
            .tally
            .histogram(origin.owner, self.slot, Scale::Nanoseconds);
        histogram.record(length, times);
    }
}

impl SyscallDecoder {
    fn enter(&mut self, slot: Slot, role: usize, task: Task, sample: &Sample, sink: &mut Sink) {
        let start = sink.cpus.start(sample.time, sample.cpu);
        let Some(start) = start.filter(|_| self.is_timed[slot as usize]) else {
            // Its last call has ended, if that is not known yet.
            self.open_calls.remove(&task.tid);
            return;
        };
        if self.open_calls.len() >= MAX_OPEN_PAIRS {
            return sink.tally.dropped.add("open_pairs", 1);
        }
        let call = OpenCall {
            slot,
            start: Start {
                end_event: (role / 2) as u8,
                ..start
            },
            pid: task.pid,
            cgroup: sample.cgroup,
        };
        self.open_calls.insert(task.tid, call);
    }
}

impl Decoder for SyscallDecoder {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        let is_entry = role.is_multiple_of(2);
        let number = match &self.tracepoints {
            Tracepoints::Raw {
                number_on_enter, ..
            } if is_entry => number_on_enter.read(sample.raw),
            Tracepoints::Raw { number_on_exit, .. } => number_on_exit.read(sample.raw),
            Tracepoints::Own(numbers) => Some(numbers[role / 2].into()),
        };
        let (Some(number), Some(task)) = (number, sample.task) else {
            return Ok(());
        };
        let number = number.min(INVALID.into()) as Slot;
        // Tasks of other pid namespaces are all task 0, and cannot be told apart.
        if self.agent == Some(task.pid) || task.tid == 0 {
            return Ok(());
        }
        if is_entry {
            let slot = if sample.is_32_bit {
                OF_32_BITS + number
            } else {
                number
            };
            self.enter(slot, role, task, sample, sink);
        } else if let Some(call) = self.open_calls.remove(&task.tid)
            && call.slot % OF_32_BITS == number
        {
            call.end(task.tid, End::At(sample.time), sink);
        }
        Ok(())
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        let (family, slot) = match slot.checked_sub(UNFINISHED) {
            Some(slot) => (Family::SyscallUnfinished, slot),
            None => (Family::SyscallLatency, slot),
        };
        let name = match (name_of(&self.arch, slot), slot % OF_32_BITS) {
            (Some(name), _) => name.to_owned(),
            (None, INVALID) => Function::UNKNOWN.to_owned(),
            (None, number) => format!("syscall_{number}"),
        };
        Some((family, Labels::new(&[("syscall", &name)])))
    }

    fn forget_open_pairs(&mut self) -> usize {
        self.open_calls.drain().count()
    }

    fn open_pairs(&mut self) -> Vec<(Pid, &mut Start)> {
        let calls = self.open_calls.iter_mut();
        calls.map(|(tid, call)| (*tid, &mut call.start)).collect()
    }

    fn open_pair(&mut self, tid: Pid) -> Option<&mut Start> {
        Some(&mut self.open_calls.get_mut(&tid)?.start)
    }

    fn end_pair(&mut self, tid: Pid, end: End, sink: &mut Sink) {
        if let Some(call) = self.open_calls.remove(&tid) {
            call.end(tid, end, sink);
        }
    }
}
