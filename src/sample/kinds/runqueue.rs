//! `runqueue`: how long tasks wait for a CPU, and who holds it meanwhile.
//!
//! A sample's cgroup is that of the running task. So a wait is credited when the task that waited next leaves its CPU.

use std::collections::VecDeque;

use super::false_sleeps::FalseSleeps;
use super::sched_switch::{BYTES_PER_SECOND, IDLE_TASK, Leaving, Switch, SwitchFields};
use super::{Kind, Needs};
use crate::config::SessionKind;
use crate::decode::record::Sample;
use crate::decode::tracepoint::{Field, Format};
use crate::model::{CgroupClock, CpuId, Family, Labels, Map, Method, OwnerId, Pid, Problem, Scale};
use crate::sample::decoder::{Decoder, MAX_OPEN_PAIRS, Postponed, Sampler, Sink};
use crate::sample::pairs::{End, Start};
use crate::sample::plan::{EventPlan, FollowedBy, Plan, RestPlan, Setup, required_field};
use crate::sample::recording::{Recorded, RecordedSampler};
use crate::sample::tally::{Slot, Tally};
use crate::syntax::KernelVersion;

const LATENCY: Slot = 0;
const CAUSED: Slot = 1;
/// The turns on one CPU that a wait can be traced back through.
const HISTORY: usize = 256;

pub struct Runqueue;

impl Kind for Runqueue {
    fn word(&self) -> SessionKind {
        SessionKind::Runqueue
    }

    fn needs(&self) -> Needs {
        Needs {
            code: false,
            every_record: true,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        let (switch, switch_format) = setup.tracepoint("sched", "sched_switch")?;
        let (wakeup, wakeup_format) = setup.tracepoint("sched", "sched_wakeup")?;
        let (wakeup_new, wakeup_new_format) = setup.tracepoint("sched", "sched_wakeup_new")?;
        let plan = EventPlan {
            sampler: sampler(
                &switch_format,
                &[&wakeup_format, &wakeup_new_format],
                setup.node.host.kernel_version(),
            )?,
            events: vec![switch, wakeup, wakeup_new],
            bytes_per_second: BYTES_PER_SECOND,
            problems: Vec::new(),
            rests: Some(RestPlan {
                followed_by: Some(FollowedBy::SwitchIn),
                are_counted: true,
                stand_ins: None,
            }),
        };
        Ok(plan.into())
    }

    fn find_tracepoints(&self, recorded: &Recorded) -> Option<RecordedSampler> {
        let switch = recorded.tracepoint("sched_switch")?;
        let wakeup = recorded
            .tracepoint("sched_wakeup")
            .or_else(|| recorded.tracepoint("sched_waking"))?;
        let mut events = vec![switch.event, wakeup.event];
        let mut wakeup_formats = vec![wakeup.format];
        if let Some(wakeup_new) = recorded.tracepoint("sched_wakeup_new") {
            events.push(wakeup_new.event);
            wakeup_formats.push(wakeup_new.format);
        }
        Some(RecordedSampler::named_for_kind(
            sampler(
                switch.format,
                &wakeup_formats,
                recorded.metadata.kernel_version(),
            )
            .ok()?,
            events,
        ))
    }
}

fn sampler(
    switch: &Format,
    wakeups: &[&Format],
    kernel: Option<KernelVersion>,
) -> Result<Sampler, Problem> {
    let fields_of = |format: &&Format| {
        Ok(WakeupFields {
            thread: required_field(format, "pid")?,
            target_cpu: format.field("target_cpu"),
        })
    };
    let decoder = RunqueueDecoder {
        switch: SwitchFields::new(switch)?,
        wakeups: wakeups
            .iter()
            .map(fields_of)
            .collect::<Result<_, Problem>>()?,
        waiting_since: Map::default(),
        false_sleeps: FalseSleeps::on(kernel),
        cpus: Map::default(),
    };
    let method = Method {
        kind: Runqueue.word().word(),
        mechanism: "tracepoint",
        event: "sched:sched_switch".into(),
        clock: Some(CgroupClock::Throttled),
        zeroed: &[Family::RunqueueCaused],
        ..Method::default()
    };
    Ok(Sampler {
        kind: &Runqueue,
        method,
        decoder: Box::new(decoder),
    })
}

/// One task's time on a CPU.
struct Turn {
    start: u64,
    end: u64,
    /// `None` if the session leaves the task out.
    owner: Option<OwnerId>,
}

/// The task that holds a CPU.
struct Running {
    tid: Pid,
    since: u64,
    /// When it began to wait for this turn, until that wait is credited.
    waited_since: Option<Start>,
}

#[derive(Default)]
struct CpuHistory {
    /// Since the CPU was last idle, the oldest first.
    turns: VecDeque<Turn>,
    running: Option<Running>,
}

/// Returns how many waits it counts as.
fn record_wait(waiter: Option<OwnerId>, start: Start, end: u64, tally: &mut Tally) -> u64 {
    let length = end.saturating_sub(start.time);
    let times = start.times(length);
    if let Some(owner) = waiter {
        tally.samples += 1;
        tally
            .histogram(owner, LATENCY, Scale::Nanoseconds)
            .record(length, times);
    }
    times
}

/// The owner of a thread of which there is no sample.
fn look_up_owner(tid: Pid, cpu: Option<CpuId>, sink: &mut Sink) -> Option<OwnerId> {
    let task = sink.tasks.knows_kernel_ids().then(|| sink.tasks.task(tid));
    Some(sink.tasks.origin(task, None, cpu)?.owner)
}

impl CpuHistory {
    /// For when the running task's next switch will not be seen.
    fn credit_running_task(&mut self, cpu: Option<CpuId>, sink: &mut Sink) {
        if let Some(running) = self
            .running
            .as_ref()
            .filter(|running| running.waited_since.is_some())
        {
            let owner = look_up_owner(running.tid, cpu, sink);
            self.credit_wait(owner, sink.tally);
        }
    }

    /// Credits the running task's wait to it, and blames each other owner for the part that it held the CPU.
    fn credit_wait(&mut self, waiter: Option<OwnerId>, tally: &mut Tally) {
        let Some(running) = &mut self.running else {
            return;
        };
        let Some(start) = running.waited_since.take() else {
            return;
        };
        let times = record_wait(waiter, start, running.since, tally);
        let since = start.time;
        for turn in self.turns.iter().rev().take_while(|turn| turn.end > since) {
            if let Some(holder) = turn.owner
                && turn.owner != waiter
            {
                tally.blame(
                    holder,
                    waiter,
                    CAUSED,
                    turn.end
                        .saturating_sub(turn.start.max(since))
                        .saturating_mul(times),
                );
            }
        }
    }

    /// Ends the turn of the task that the sample is of.
    fn end_turn(&mut self, tid: Pid, sample: &Sample, sink: &mut Sink) {
        let start = match &self.running {
            Some(running) if running.tid == tid && tid != IDLE_TASK => running.since,
            // It has held the CPU since before the first record.
            None if tid != IDLE_TASK => 0,
            // Whoever waited while this CPU was idle did not wait for those before.
            _ => return self.turns.clear(),
        };
        let origin = sink.tasks.origin(sample.task, sample.cgroup, sample.cpu);
        let owner = origin.map(|origin| origin.owner);
        self.credit_wait(owner, sink.tally);
        if self.turns.len() == HISTORY {
            self.turns.pop_front();
        }
        self.turns.push_back(Turn {
            start,
            end: sample.time,
            owner,
        });
    }
}

struct WakeupFields {
    thread: Field,
    target_cpu: Option<Field>,
}

struct RunqueueDecoder {
    switch: SwitchFields,
    /// For each role after the switch.
    wakeups: Vec<WakeupFields>,
    waiting_since: Map<Pid, Start>,
    false_sleeps: Option<FalseSleeps>,
    cpus: Map<Option<CpuId>, CpuHistory>,
}

impl RunqueueDecoder {
    fn start_wait(&mut self, tid: Pid, start: Option<Start>, tally: &mut Tally) {
        let Some(start) = start else {
            return;
        };
        if self.waiting_since.len() < MAX_OPEN_PAIRS {
            self.waiting_since.entry(tid).or_insert(start);
        } else {
            tally.dropped.add("open_pairs", 1);
        }
    }

    fn switch(&mut self, switch: &Switch, sample: &Sample, sink: &mut Sink) {
        // A task can be woken while it still runs, which starts no wait.
        self.waiting_since.remove(&switch.previous);
        if switch.leaving == Leaving::Preempted && switch.previous != IDLE_TASK {
            self.start_wait(
                switch.previous,
                sink.cpus.start(sample.time, sample.cpu),
                sink.tally,
            );
        }
        if let Some(false_sleeps) = &mut self.false_sleeps
            && let Some(since) = false_sleeps.switch(switch, sample)
        {
            self.start_wait(switch.next, sink.cpus.start(since, sample.cpu), sink.tally);
        }
        let cpu = self.cpus.entry(sample.cpu).or_default();
        cpu.end_turn(switch.previous, sample, sink);
        cpu.running = Some(Running {
            tid: switch.next,
            since: sample.time,
            waited_since: self.waiting_since.remove(&switch.next),
        });
    }
}

impl Decoder for RunqueueDecoder {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        if role == 0 {
            if let Some(switch) = self.switch.read(sample.raw) {
                self.switch(&switch, sample, sink);
            }
        } else if let Some(tid) = self.wakeups[role - 1].thread.read(sample.raw) {
            let target = self.wakeups[role - 1]
                .target_cpu
                .and_then(|field| field.read(sample.raw));
            let target = target.map(|cpu| CpuId(cpu as u32)).or(sample.cpu);
            let start = sink.cpus.start(sample.time, sample.cpu);
            let start = start.and_then(|start| sink.cpus.moved(start, target));
            self.start_wait(tid as Pid, start, sink.tally);
            if let Some(false_sleeps) = &mut self.false_sleeps {
                false_sleeps.wakeup(tid as Pid);
            }
        }
        Ok(())
    }

    fn describe(&self, slot: Slot) -> Option<(Family, Labels)> {
        let family = match slot {
            LATENCY => Family::RunqueueLatency,
            _ => Family::RunqueueCaused,
        };
        Some((family, Labels::default()))
    }

    fn forget_open_pairs(&mut self) -> usize {
        if let Some(false_sleeps) = &mut self.false_sleeps {
            false_sleeps.forget();
        }
        let running = self.cpus.drain().filter_map(|(_, cpu)| cpu.running);
        let uncredited = running.filter(|running| running.waited_since.is_some());
        uncredited.count() + self.waiting_since.drain().count()
    }

    fn open_pairs(&mut self) -> Vec<(Pid, &mut Start)> {
        self.waiting_since
            .iter_mut()
            .map(|(tid, start)| (*tid, start))
            .collect()
    }

    fn open_pair(&mut self, tid: Pid) -> Option<&mut Start> {
        self.waiting_since.get_mut(&tid)
    }

    /// Who held the CPU during a rest is not known, so no one is blamed for a wait that ends in one.
    fn end_pair(&mut self, tid: Pid, end: End, sink: &mut Sink) {
        match (self.waiting_since.remove(&tid), end) {
            (Some(start), End::At(time)) => {
                record_wait(look_up_owner(tid, start.cpu, sink), start, time, sink.tally);
            }
            (Some(_), End::Unseen(_)) => sink.tally.dropped.add("unfinished_pairs", 1),
            _ => {}
        }
    }

    fn note_untraced(&mut self, cpu: CpuId, sink: &mut Sink) {
        if let Some(false_sleeps) = &mut self.false_sleeps {
            false_sleeps.note_rest();
        }
        if let Some(mut history) = self.cpus.remove(&Some(cpu)) {
            history.credit_running_task(Some(cpu), sink);
        }
    }

    fn end_run(&mut self, _time: u64, sink: &mut Sink) {
        if let Some(false_sleeps) = &mut self.false_sleeps {
            false_sleeps.end_run(sink.cpus);
        }
        for (id, cpu) in &mut self.cpus {
            cpu.credit_running_task(*id, sink);
        }
    }
}
