//! `runqueue`: how long tasks wait for a CPU, and who holds it meanwhile.
//!
//! A sample's cgroup is that of the running task. So a wait is credited when the task that waited next leaves its CPU.

use std::collections::VecDeque;

use super::sched::{Leaving, RATE, Switch};
use super::{Decoder, Found, Lane, Plan, Recorded, Setup, Sink, Style, field};
use crate::config::SessionKind;
use crate::decode::record::Sample;
use crate::decode::tracepoint::{Field, Format};
use crate::model::{CpuId, Family, Labels, Map, Pid, Problem, Scale};
use crate::sample::leaves::LeafId;
use crate::sample::tally::Slot;

const LATENCY: Slot = 0;
const CAUSED: Slot = 1;
/// The turns on one CPU that a wait can be traced back through.
const HISTORY: usize = 256;

/// One task's time on a CPU.
struct Turn {
    start: u64,
    end: u64,
    /// `None` if the session leaves the task out.
    leaf: Option<LeafId>,
}

#[derive(Default)]
struct Cpu {
    /// Since the CPU was last idle, the oldest first.
    turns: VecDeque<Turn>,
    /// The task that holds it and since when.
    running: Option<(Pid, u64)>,
    /// Since when that task had waited.
    waited: Option<u64>,
}

impl Cpu {
    /// Credits the running task's wait to it, and to each other cgroup for the part that it held the CPU.
    fn credit(&mut self, waiter: Option<LeafId>, sink: &mut Sink) {
        let Some((since, (_, until))) = self.waited.take().zip(self.running) else {
            return;
        };
        if let Some(leaf) = waiter {
            sink.tally.samples += 1;
            sink.tally
                .histogram(leaf, LATENCY, Scale::Nanoseconds)
                .record(until.saturating_sub(since), 1);
        }
        for turn in self
            .turns
            .iter()
            .rev()
            .take_while(|turn| turn.end > since)
            .filter(|turn| turn.leaf != waiter)
        {
            turn.leaf.inspect(|leaf| {
                sink.tally.count(
                    *leaf,
                    CAUSED,
                    turn.end.saturating_sub(turn.start.max(since)),
                )
            });
        }
    }
}

struct Runqueue {
    switch: Switch,
    /// The woken task's field, for each role after the switch.
    woken: Vec<Field>,
    waiting: Map<Pid, u64>,
    cpus: Map<Option<CpuId>, Cpu>,
}

impl Decoder for Runqueue {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) {
        if let Some(field) = role.checked_sub(1).and_then(|index| self.woken.get(index)) {
            field
                .read(sample.raw)
                .inspect(|tid| _ = self.waiting.entry(*tid as Pid).or_insert(sample.time));
            return;
        }
        let Some((previous, leaving, next)) = self.switch.read(sample.raw) else {
            return;
        };
        let cpu = self.cpus.entry(sample.cpu).or_default();
        match cpu
            .running
            .filter(|(tid, _)| *tid == previous && previous != 0)
        {
            Some((_, start)) => {
                let leaf = sink.tasks.leaf(sample.task, sample.cgroup, sample.cpu);
                cpu.credit(leaf, sink);
                if cpu.turns.len() == HISTORY {
                    cpu.turns.pop_front();
                }
                cpu.turns.push_back(Turn {
                    start,
                    end: sample.time,
                    leaf,
                });
            }
            // Whoever waited while this CPU was idle did not wait for those before.
            None => {
                cpu.turns.clear();
                let first = (cpu.running.is_none() && previous != 0)
                    .then(|| sink.tasks.leaf(sample.task, sample.cgroup, sample.cpu));
                cpu.turns.extend(first.map(|leaf| Turn {
                    start: 0,
                    end: sample.time,
                    leaf,
                }));
            }
        }
        // A task can be woken while it still runs, which starts no wait.
        if leaving == Leaving::Preempted && previous != 0 {
            self.waiting.insert(previous, sample.time);
        } else {
            self.waiting.remove(&previous);
        }
        (cpu.running, cpu.waited) = (Some((next, sample.time)), self.waiting.remove(&next));
    }

    fn unpair(&mut self) -> Option<usize> {
        Some(
            self.waiting.drain().count()
                + self
                    .cpus
                    .drain()
                    .filter(|(_, cpu)| cpu.waited.is_some())
                    .count(),
        )
    }

    fn settle(&mut self, _time: u64, sink: &mut Sink) {
        for (id, cpu) in &mut self.cpus {
            let task = cpu.running.map(|(tid, _)| sink.tasks.task(tid));
            let leaf = sink.tasks.leaf(task, None, *id);
            cpu.credit(leaf, sink);
        }
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        Some((
            if slot == LATENCY {
                Family::RunqueueLatency
            } else {
                Family::RunqueueCaused
            },
            Labels::default(),
        ))
    }
}

/// The formats are the switch's and then the wake-ups'.
fn lane(formats: &[Format]) -> Result<Lane, Problem> {
    let woken = formats[1..]
        .iter()
        .map(|format| field(format, "pid"))
        .collect::<Result<_, _>>()?;
    let style = Style {
        kind: SessionKind::Runqueue,
        mechanism: "tracepoint",
        event: "sched:sched_switch".into(),
        zeroed: &[Family::RunqueueCaused],
        ..Style::default()
    };
    Ok(Lane {
        style,
        decoder: Box::new(Runqueue {
            switch: Switch::new(&formats[0])?,
            woken,
            waiting: Map::default(),
            cpus: Map::default(),
        }),
    })
}

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    let (probes, formats) = setup.tracepoints(
        "sched",
        &["sched_switch", "sched_wakeup", "sched_wakeup_new"],
    )?;
    Ok(Plan {
        lane: lane(&formats)?,
        probes,
        rate: RATE,
        problems: Vec::new(),
    })
}

pub fn recorded(recorded: &Recorded) -> Option<Found> {
    let wakeup = recorded
        .tracepoint("sched_wakeup")
        .or_else(|| recorded.tracepoint("sched_waking"))?;
    let (events, formats): (_, Vec<_>) = [recorded.tracepoint("sched_switch")?, wakeup]
        .into_iter()
        .chain(recorded.tracepoint("sched_wakeup_new"))
        .unzip();
    Some(("runqueue".into(), lane(&formats).ok()?, events))
}
