//! `syscall`: how long system calls take.

use std::ffi::CString;

use super::{Kind, Needs};
use crate::config::{Session, SessionKind};
use crate::decode::record::Sample;
use crate::decode::tracepoint::{Field, Format};
use crate::host::Host;
use crate::model::{Family, Function, Labels, Map, Method, Pid, Problem, Scale, TopLabel};
use crate::sample::decoder::{Decoder, MAX_OPEN_PAIRS, Postponed, Sampler, Sink};
use crate::sample::plan::{EventPlan, Plan, Setup, required_field};
use crate::sample::recording::{Recorded, RecordedSampler};
use crate::sample::tally::Slot;
use crate::syntax::{self, syscall_name};

/// A process can ask for any number. All that no kernel has share this slot.
const INVALID: Slot = 1024;
const MAX_FILTERED_THREADS: usize = 64;
const BYTES_PER_SECOND: u64 = 4 << 20;
/// The role of `sys_enter`. That of `sys_exit` is the next.
const ENTER: usize = 0;
const NEVER_RETURN: [&str; 2] = ["exit", "exit_group"];

pub struct Syscall;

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
        let host = &setup.node.host;
        let (mut enter, enter_format) = setup.tracepoint("raw_syscalls", "sys_enter")?;
        let (mut exit, exit_format) = setup.tracepoint("raw_syscalls", "sys_exit")?;
        enter.filter = kernel_filter(host, setup.settings)?;
        exit.filter = enter.filter.clone();
        let agent = Some(std::process::id());
        let plan = EventPlan {
            sampler: sampler(
                &enter_format,
                &exit_format,
                host.machine.arch,
                agent,
                setup.settings,
            )?,
            events: vec![enter, exit],
            bytes_per_second: BYTES_PER_SECOND,
            problems: Vec::new(),
        };
        Ok(plan.into())
    }

    fn find_tracepoints(&self, recorded: &Recorded) -> Option<RecordedSampler> {
        let enter = recorded.tracepoint("sys_enter")?;
        let exit = recorded.tracepoint("sys_exit")?;
        let arch = recorded.metadata.arch.as_deref().unwrap_or_default();
        let settings = recorded.settings(self.word());
        let sampler = sampler(enter.format, exit.format, arch, None, &settings).ok()?;
        Some(RecordedSampler::named_for_kind(
            sampler,
            vec![enter.event, exit.event],
        ))
    }
}

/// The numbers of the calls that `syscalls` lists. `None` if it is not set.
fn listed_numbers(settings: &Session, arch: &str) -> Option<Vec<u32>> {
    let calls = settings.syscalls.as_ref()?;
    Some(calls.iter().filter_map(|call| call.number(arch)).collect())
}

/// Has the kernel leave out the calls that are not listed, and the agent's own.
fn kernel_filter(host: &Host, settings: &Session) -> Result<Option<CString>, Problem> {
    let mut clauses = Vec::new();
    if let Some(numbers) = listed_numbers(settings, host.machine.arch) {
        if numbers.is_empty() {
            return Err(Problem::unsupported(
                "this architecture has none of the listed system calls",
                "add its own names to `syscalls`",
            ));
        }
        let each: Vec<_> = numbers
            .iter()
            .map(|number| format!("id == {number}"))
            .collect();
        clauses.push(format!("({})", each.join(" || ")));
    }
    // The filter knows threads by their ids in the initial namespace. The decoder leaves out those that it misses.
    if !host.privilege().pid_namespace {
        for tid in host
            .threads(std::process::id())
            .iter()
            .take(MAX_FILTERED_THREADS)
        {
            clauses.push(format!("common_pid != {tid}"));
        }
    }
    let filter = CString::new(clauses.join(" && ")).ok();
    Ok(filter.filter(|filter| !filter.is_empty()))
}

fn sampler(
    enter: &Format,
    exit: &Format,
    arch: &str,
    agent: Option<Pid>,
    settings: &Session,
) -> Result<Sampler, Problem> {
    let listed = listed_numbers(settings, arch);
    let never_return = NEVER_RETURN.map(|name| syntax::Syscall(name.into()).number(arch));
    let is_timed = |number| {
        let is_listed = listed
            .as_ref()
            .is_none_or(|listed| listed.contains(&number));
        is_listed && !never_return.contains(&Some(number))
    };
    let decoder = SyscallDecoder {
        number_on_enter: required_field(enter, "id")?,
        number_on_exit: required_field(exit, "id")?,
        arch: arch.into(),
        is_timed: (0..=INVALID).map(is_timed).collect(),
        agent,
        open_calls: Map::default(),
    };
    let method = Method {
        kind: Syscall.word().word(),
        mechanism: "tracepoint",
        event: "raw_syscalls:sys_exit".into(),
        top_label: Some(TopLabel {
            key: "syscall",
            values: listed.as_ref().map_or(settings.top(), Vec::len),
        }),
        busiest: Some(24),
        ..Method::default()
    };
    Ok(Sampler {
        kind: &Syscall,
        method,
        decoder: Box::new(decoder),
    })
}

struct OpenCall {
    number: Slot,
    since: u64,
}

struct SyscallDecoder {
    number_on_enter: Field,
    number_on_exit: Field,
    arch: String,
    /// By the call's number.
    is_timed: Vec<bool>,
    /// The process whose calls are left out.
    agent: Option<Pid>,
    open_calls: Map<Pid, OpenCall>,
}

impl Decoder for SyscallDecoder {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        let field = if role == ENTER {
            self.number_on_enter
        } else {
            self.number_on_exit
        };
        let (Some(number), Some(task)) = (field.read(sample.raw), sample.task) else {
            return Ok(());
        };
        let number = number.min(INVALID.into()) as Slot;
        // Tasks of other pid namespaces are all task 0, and cannot be told apart.
        if !self.is_timed[number as usize] || self.agent == Some(task.pid) || task.tid == 0 {
            return Ok(());
        }
        if role == ENTER {
            if self.open_calls.len() < MAX_OPEN_PAIRS {
                self.open_calls.insert(
                    task.tid,
                    OpenCall {
                        number,
                        since: sample.time,
                    },
                );
            } else {
                sink.tally.dropped.add("open_pairs", 1);
            }
        } else if let Some(call) = self.open_calls.remove(&task.tid)
            && call.number == number
            && let Some(origin) = sink.origin(sample)
        {
            sink.tally.samples += 1;
            let histogram = sink
                .tally
                .histogram(origin.owner, number, Scale::Nanoseconds);
            histogram.record(sample.time.saturating_sub(call.since), 1);
        }
        Ok(())
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        let name = match syscall_name(&self.arch, slot) {
            Some(name) => name.to_owned(),
            None if slot == INVALID => Function::UNKNOWN.to_owned(),
            None => format!("syscall_{slot}"),
        };
        Some((Family::SyscallLatency, Labels::new(&[("syscall", &name)])))
    }

    fn forget_open_pairs(&mut self) -> usize {
        self.open_calls.drain().count()
    }
}
