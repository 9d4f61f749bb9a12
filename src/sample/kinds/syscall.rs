//! `syscall`: how long system calls take.

use std::ffi::CString;

use super::{Decoder, Found, Lane, Plan, Recorded, Setup, Sink, Style, field};
use crate::config::{Session, SessionKind};
use crate::decode::record::Sample;
use crate::decode::tracepoint::{Field, Format};
use crate::model::{Family, Function, Labels, Map, Pid, Problem, Scale};
use crate::sample::tally::Slot;
use crate::syntax::{Syscall, syscall_name};

/// A process can ask for any number. All that no kernel has share one slot.
const INVALID: Slot = 1024;
const MAX_FILTERED_THREADS: usize = 64;

struct Syscalls {
    /// The call's number, on entry and on exit.
    number: [Field; 2],
    arch: String,
    /// The calls that are timed. Those that never return are not.
    timed: Vec<bool>,
    own: Option<Pid>,
    inside: Map<Pid, (Slot, u64)>,
}

impl Decoder for Syscalls {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) {
        let Some((number, task)) = self.number[role % 2].read(sample.raw).zip(sample.task) else {
            return;
        };
        let number = number.min(INVALID.into()) as Slot;
        // Tasks of other pid namespaces are all task 0, and cannot be told apart.
        if !self.timed[number as usize] || self.own == Some(task.pid) || task.tid == 0 {
            return;
        }
        if role == 0 {
            self.inside.insert(task.tid, (number, sample.time));
        } else if let Some((_, since)) = self
            .inside
            .remove(&task.tid)
            .filter(|(entered, _)| *entered == number)
            && let Some(leaf) = sink.owner(sample)
        {
            sink.tally.samples += 1;
            sink.tally
                .histogram(leaf, number, Scale::Nanoseconds)
                .record(sample.time.saturating_sub(since), 1);
        }
    }

    fn unpair(&mut self) -> Option<usize> {
        Some(self.inside.drain().count())
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        let unnamed = if slot == INVALID {
            Function::UNKNOWN.to_owned()
        } else {
            format!("syscall_{slot}")
        };
        Some((
            Family::SyscallLatency,
            Labels::new(&[(
                "syscall",
                syscall_name(&self.arch, slot).unwrap_or(&unnamed),
            )]),
        ))
    }
}

fn listed(settings: &Session, arch: &str) -> Option<Vec<u32>> {
    settings
        .syscalls
        .as_ref()
        .map(|calls| calls.iter().filter_map(|call| call.number(arch)).collect())
}

fn lane(
    formats: &[Format],
    arch: &str,
    own: Option<Pid>,
    settings: &Session,
) -> Result<Lane, Problem> {
    let listed = listed(settings, arch);
    let endless = ["exit", "exit_group"].map(|name| Syscall(name.into()).number(arch));
    let timed = |number| {
        !endless.contains(&Some(number))
            && listed
                .as_ref()
                .is_none_or(|listed| listed.contains(&number))
    };
    let style = Style {
        kind: SessionKind::Syscall,
        mechanism: "tracepoint",
        event: "raw_syscalls:sys_exit".into(),
        bounded: Some(("syscall", listed.as_ref().map_or(settings.top(), Vec::len))),
        busiest: Some(24),
        ..Style::default()
    };
    let number = [field(&formats[0], "id")?, field(&formats[1], "id")?];
    Ok(Lane {
        style,
        decoder: Box::new(Syscalls {
            number,
            arch: arch.into(),
            timed: (0..=INVALID).map(timed).collect(),
            own,
            inside: Map::default(),
        }),
    })
}

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    let (host, own) = (&setup.node.host, std::process::id());
    let (mut probes, formats) = setup.tracepoints("raw_syscalls", &["sys_enter", "sys_exit"])?;
    let mut clauses = Vec::new();
    if let Some(numbers) = listed(setup.settings, host.machine.arch) {
        if numbers.is_empty() {
            return Err(Problem::unsupported(
                "this architecture has none of the listed system calls",
                "add its own names to `syscalls`",
            ));
        }
        clauses.push(format!(
            "({})",
            numbers
                .iter()
                .map(|number| format!("id == {number}"))
                .collect::<Vec<_>>()
                .join(" || ")
        ));
    }
    // The filter knows threads by their ids in the initial namespace. The decoder leaves out those that it misses.
    if !host.privilege().pid_namespace {
        clauses.extend(
            host.threads(own)
                .iter()
                .take(MAX_FILTERED_THREADS)
                .map(|tid| format!("common_pid != {tid}")),
        );
    }
    let filter = CString::new(clauses.join(" && "))
        .ok()
        .filter(|filter| !filter.is_empty());
    probes
        .iter_mut()
        .for_each(|probe| probe.filter = filter.clone());
    Ok(Plan {
        lane: lane(&formats, host.machine.arch, Some(own), setup.settings)?,
        probes,
        rate: 4 << 20,
        problems: Vec::new(),
    })
}

pub fn recorded(recorded: &Recorded) -> Option<Found> {
    let (events, formats): (_, Vec<_>) = [
        recorded.tracepoint("sys_enter")?,
        recorded.tracepoint("sys_exit")?,
    ]
    .into_iter()
    .unzip();
    let arch = recorded.metadata.arch.as_deref().unwrap_or_default();
    Some((
        "syscall".into(),
        lane(
            &formats,
            arch,
            None,
            &(recorded.settings)(SessionKind::Syscall),
        )
        .ok()?,
        events,
    ))
}
