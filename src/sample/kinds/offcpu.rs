//! `offcpu`: where threads block, weighted by the time until they run again.
//!
//! Only a thread that blocks needs its stack, so the other switches have an event of their own, with small records.

mod blocked;
mod reasons;

use perf_event_open_sys::bindings::*;

use super::false_sleeps::FalseSleeps;
use super::sched_switch::{BLOCKS, BYTES_PER_SECOND, DOES_NOT_BLOCK, Leaving, SwitchFields};
use super::{Kind, Needs};
use crate::config::SessionKind;
use crate::decode::record::Sample;
use crate::decode::tracepoint::{Field, Format};
use crate::model::{
    CpuId, FairBudget, FoldedValue, Map, Method, Pid, Priority, Problem, Ranking, SAMPLES,
    SampleType, Weights,
};
use crate::sample::decoder::{Decoder, Postponed, Sampler, Sink};
use crate::sample::naming::StackResolver;
use crate::sample::pairs::{End, Start, round_at_random};
use crate::sample::plan::{EventPlan, FollowedBy, Plan, RestPlan, Setup, required_field};
use crate::sample::recording::{Recorded, RecordedSampler};
use crate::sample::stack_counts::Sampled;
use crate::sample::stacks::{self, Callers};
use crate::sample::tally::{Tally, WEIGHT};
use crate::tasks::{Location, Tasks};
use crate::unwind::UnwindReport;

/// The sleeps a second on one CPU for which the rings have room with whole copies of the stack.
const COPIES_PER_SECOND: u64 = 1000;
/// What a sleep takes beside its stack, in a hash table that is half full.
const SLEEP_BYTES: usize = 2 * size_of::<(Pid, Sleep)>();
const MAX_SPARE_STACKS: usize = 256;
/// The column of the weights for the time in which a signal would not have woken the thread.
const UNINTERRUPTIBLE: usize = 2;

pub struct OffCpu;

impl Kind for OffCpu {
    fn word(&self) -> SessionKind {
        SessionKind::Offcpu
    }

    fn needs(&self) -> Needs {
        Needs {
            code: true,
            every_record: true,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        let (mut other_switches, format) = setup.tracepoint("sched", "sched_switch")?;
        let mut sleeps = other_switches.clone();
        let attr = sleeps.attr.sampling(PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN);
        sleeps.attr = stacks::with_stack_copies(attr, setup);
        sleeps.filter = Some(BLOCKS.into());
        other_switches.filter = Some(DOES_NOT_BLOCK.into());
        let callers = Callers::live(&sleeps.attr, setup);
        let with_copies = COPIES_PER_SECOND * stacks::sample_bytes(&sleeps.attr);
        let mut events = vec![sleeps];
        let mut wakeups = None;
        if let Some(false_sleeps) = FalseSleeps::on(setup.node.host.kernel_version()) {
            let (wakeup, wakeup_format) = setup.tracepoint("sched", "sched_wakeup")?;
            events.push(wakeup);
            wakeups = Some(Wakeups::new(&wakeup_format, false_sleeps)?);
        }
        // Any switch may be a sleep, so each is charged as one.
        let stand_ins = Some(events.clone());
        events.push(other_switches);
        let plan = EventPlan {
            sampler: sampler(&format, callers, wakeups, setup.run_memory)?,
            events,
            bytes_per_second: with_copies.max(2 * BYTES_PER_SECOND),
            problems: Vec::new(),
            rests: Some(RestPlan {
                followed_by: Some(FollowedBy::SwitchIn),
                are_counted: false,
                stand_ins,
            }),
        };
        Ok(plan.into())
    }

    fn find_tracepoints(&self, recorded: &Recorded) -> Option<RecordedSampler> {
        let switch = recorded.tracepoint("sched_switch")?;
        let attr = &recorded.metadata.events[switch.event].attr;
        if !attr.samples(PERF_SAMPLE_CALLCHAIN) {
            return None;
        }
        let callers = Callers::recorded(attr, recorded);
        let mut events = vec![switch.event];
        let mut wakeups = None;
        if let Some(false_sleeps) = FalseSleeps::on(recorded.metadata.kernel_version())
            && let Some(wakeup) = recorded
                .tracepoint("sched_wakeup")
                .or_else(|| recorded.tracepoint("sched_waking"))
        {
            events.push(wakeup.event);
            wakeups = Some(Wakeups::new(wakeup.format, false_sleeps).ok()?);
        }
        let sampler = sampler(switch.format, callers, wakeups, recorded.run_memory).ok()?;
        Some(RecordedSampler::named_for_kind(sampler, events))
    }
}

/// The second event, on the kernels where a sleep may be false.
struct Wakeups {
    thread: Field,
    false_sleeps: FalseSleeps,
}

impl Wakeups {
    fn new(format: &Format, false_sleeps: FalseSleeps) -> Result<Self, Problem> {
        let thread = required_field(format, "pid")?;
        Ok(Self {
            thread,
            false_sleeps,
        })
    }
}

fn sampler(
    format: &Format,
    callers: Callers,
    wakeups: Option<Wakeups>,
    run_memory: usize,
) -> Result<Sampler, Problem> {
    let unwinds = callers.are_unwound();
    let decoder = OffCpuDecoder {
        switch: SwitchFields::new(format)?,
        callers,
        wakeups,
        sleeps: Map::default(),
        budget: FairBudget::new(run_memory / 2),
        spare_stacks: Vec::new(),
    };
    let method = Method {
        kind: OffCpu.word().word(),
        mechanism: "tracepoint",
        event: "sched:sched_switch".into(),
        rankings: vec![Ranking {
            by: "offcpu",
            column: WEIGHT,
            sample_type: SampleType {
                name: "offcpu",
                unit: "nanoseconds",
                folded: FoldedValue::Weight,
            },
        }],
        activity_column: WEIGHT,
        unwinds,
        busiest: Some(32),
        ..Method::default()
    };
    Ok(Sampler {
        kind: &OffCpu,
        method,
        decoder: Box::new(decoder),
    })
}

struct Sleep {
    /// Its time moves on as it is credited.
    start: Start,
    is_uninterruptible: bool,
    sampled: Sampled,
    stack: Vec<Location>,
}

impl Sleep {
    fn credit(&mut self, until: u64, tally: &mut Tally) {
        let length = until.saturating_sub(self.start.time) as f64;
        self.start.time = until;
        let mut weights = Weights::default();
        weights[SAMPLES] = round_at_random(self.start.weight);
        weights[WEIGHT] = (length * f64::from(self.start.weight)) as u64;
        if self.is_uninterruptible {
            weights[UNINTERRUPTIBLE] = weights[WEIGHT];
        }
        tally.samples += 1;
        tally.stacks.add(self.sampled, &self.stack, &weights);
    }

    fn bytes(&self) -> usize {
        SLEEP_BYTES + self.stack.capacity() * size_of::<Location>()
    }
}

struct OffCpuDecoder {
    switch: SwitchFields,
    callers: Callers,
    wakeups: Option<Wakeups>,
    sleeps: Map<Pid, Sleep>,
    /// For the sleeps.
    budget: FairBudget,
    /// The buffers of threads that have woken, for those that block next.
    spare_stacks: Vec<Vec<Location>>,
}

impl OffCpuDecoder {
    /// The sleep that a thread begins by blocking. `None` if the session leaves the thread out.
    fn read_sleep(
        &mut self,
        leaving: Leaving,
        sample: &Sample,
        sink: &mut Sink,
    ) -> Result<Option<Sleep>, Postponed> {
        let Some(start) = sink.cpus.start(sample.time, sample.cpu) else {
            return Ok(None);
        };
        let Some(origin) = sink.origin(sample) else {
            return Ok(None);
        };
        let mut stack = self.spare_stacks.pop().unwrap_or_default();
        self.callers.read(origin, sample, sink, &mut stack)?;
        Ok(Some(Sleep {
            start,
            is_uninterruptible: leaving == Leaving::Uninterruptible,
            sampled: sink.sampled(origin),
            stack,
        }))
    }

    fn begin_sleep(&mut self, tid: Pid, mut sleep: Sleep, sink: &mut Sink) {
        let owner = sleep.sampled.owner;
        if !self.budget.take(owner, sleep.bytes(), Priority::Low) {
            sleep.stack = vec![Location::GAP];
            if !self.budget.take(owner, sleep.bytes(), Priority::High) {
                return sink.tally.dropped.add("open_pairs", 1);
            }
            sink.tally.dropped.add("stack_limit", 1);
        }
        self.sleeps.insert(tid, sleep);
    }

    fn false_sleeps(&mut self) -> Option<&mut FalseSleeps> {
        Some(&mut self.wakeups.as_mut()?.false_sleeps)
    }

    fn release(&mut self, sleep: Sleep) {
        self.budget.give_back(sleep.sampled.owner, sleep.bytes());
        if self.spare_stacks.len() < MAX_SPARE_STACKS {
            self.spare_stacks.push(sleep.stack);
        }
    }
}

impl Decoder for OffCpuDecoder {
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed> {
        if let (1, Some(wakeups)) = (role, &mut self.wakeups) {
            if let Some(tid) = wakeups.thread.read(sample.raw) {
                wakeups.false_sleeps.wakeup(tid as Pid);
            }
            return Ok(());
        }
        let Some(switch) = self.switch.read(sample.raw) else {
            return Ok(());
        };
        let new_sleep = match switch.leaving {
            Leaving::Blocked | Leaving::Uninterruptible => {
                self.read_sleep(switch.leaving, sample, sink)?
            }
            _ => None,
        };
        let end = match self
            .false_sleeps()
            .and_then(|sleeps| sleeps.switch(&switch, sample))
        {
            Some(_) => End::Void,
            None => End::At(sample.time),
        };
        self.end_pair(switch.next, end, sink);
        // A thread that leaves while thought asleep has woken unseen, at an unknown time.
        if let Some(sleep) = self.sleeps.remove(&switch.previous) {
            sink.tally.dropped.add("open_pairs", 1);
            self.release(sleep);
        }
        if let Some(sleep) = new_sleep {
            self.begin_sleep(switch.previous, sleep, sink);
        }
        Ok(())
    }

    fn forget_open_pairs(&mut self) -> usize {
        if let Some(false_sleeps) = self.false_sleeps() {
            false_sleeps.forget();
        }
        let sleeps = std::mem::take(&mut self.sleeps);
        let count = sleeps.len();
        for sleep in sleeps.into_values() {
            self.release(sleep);
        }
        count
    }

    fn open_pairs(&mut self) -> Vec<(Pid, &mut Start)> {
        let sleeps = self.sleeps.iter_mut();
        sleeps
            .map(|(tid, sleep)| (*tid, &mut sleep.start))
            .collect()
    }

    fn open_pair(&mut self, tid: Pid) -> Option<&mut Start> {
        Some(&mut self.sleeps.get_mut(&tid)?.start)
    }

    /// The time that was seen counts, whether or not the end was.
    fn end_pair(&mut self, tid: Pid, end: End, sink: &mut Sink) {
        let Some(mut sleep) = self.sleeps.remove(&tid) else {
            return;
        };
        if let End::At(time) | End::Unseen(time) = end {
            sleep.credit(time, sink.tally);
        }
        if let End::Unseen(_) = end {
            sink.tally.dropped.add("unfinished_pairs", 1);
        }
        self.release(sleep);
    }

    fn note_untraced(&mut self, _cpu: CpuId, _sink: &mut Sink) {
        if let Some(false_sleeps) = self.false_sleeps() {
            false_sleeps.note_rest();
        }
    }

    fn end_run(&mut self, time: u64, sink: &mut Sink) {
        if let Some(false_sleeps) = self.false_sleeps() {
            false_sleeps.end_run(sink.cpus);
        }
        for sleep in self.sleeps.values_mut() {
            sleep.credit(time, sink.tally);
        }
    }

    fn unwind_report(&mut self, tasks: &Tasks) -> UnwindReport {
        self.callers.end_run(tasks)
    }

    fn stack_resolver(&self) -> Option<StackResolver> {
        Some(StackResolver {
            rewrite: match self.callers.are_unwound() {
                true => blocked::for_library_caller,
                false => blocked::for_kernel_entry,
            },
            measure: blocked::time_by_reason,
        })
    }
}
