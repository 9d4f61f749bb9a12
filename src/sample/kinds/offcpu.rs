//! `offcpu`: where threads block, weighted by the time until they run again.

mod blocked;

use perf_event_open_sys::bindings::*;

use self::blocked::{LINK_REGISTER, stack_word};
use super::sched_switch::{BYTES_PER_SECOND, Leaving, SwitchFields};
use super::{Kind, Needs};
use crate::config::SessionKind;
use crate::decode::record::{CpuMode, Sample};
use crate::decode::tracepoint::Format;
use crate::model::{
    FairBudget, FoldedValue, Map, Method, Pid, Priority, Problem, Ranking, SampleType,
};
use crate::sample::decoder::{Decoder, Sampler, Sink};
use crate::sample::naming::StackResolver;
use crate::sample::plan::{EventPlan, Plan, Setup};
use crate::sample::recording::{Recorded, RecordedSampler};
use crate::sample::stack_counts::Sampled;
use crate::sample::tally::{Tally, WEIGHT, one_sample};
use crate::tasks::{Location, Origin};

/// The bytes of the user stack that are copied: enough for the frames of a wait on a condition variable.
const STACK_COPY: u32 = 384;
/// arm64's x30, as a bit of `regs_user`.
const LINK_REGISTER_BIT: u64 = 1 << 30;
/// arm64 may sign a return address in the bits above these.
const ADDRESS_BITS: u64 = (1 << 48) - 1;
/// No code is mapped this low.
const LOWEST_CODE: u64 = 0x10000;
/// What a sleep takes beside its stack, in a hash table that is half full.
const SLEEP_BYTES: usize = 2 * size_of::<(Pid, Sleep)>();
const MAX_SPARE_STACKS: usize = 256;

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
        let (mut switch, format) = setup.tracepoint("sched", "sched_switch")?;
        switch.attr = switch
            .attr
            .sampling(PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_STACK_USER);
        switch.attr.stack_user = STACK_COPY;
        let has_link_register = setup.node.host.machine.arch == "aarch64";
        if has_link_register {
            switch.attr = switch.attr.sampling(PERF_SAMPLE_REGS_USER);
            switch.attr.regs_user = LINK_REGISTER_BIT;
        }
        let plan = EventPlan {
            sampler: sampler(&format, has_link_register, setup.run_memory)?,
            events: vec![switch],
            bytes_per_second: 2 * BYTES_PER_SECOND,
            problems: Vec::new(),
        };
        Ok(plan.into())
    }

    fn find_tracepoints(&self, recorded: &Recorded) -> Option<RecordedSampler> {
        let switch = recorded.tracepoint("sched_switch")?;
        if !recorded.metadata.events[switch.event]
            .attr
            .samples(PERF_SAMPLE_CALLCHAIN)
        {
            return None;
        }
        let sampler = sampler(switch.format, false, recorded.run_memory).ok()?;
        Some(RecordedSampler::named_for_kind(sampler, vec![switch.event]))
    }
}

fn sampler(
    format: &Format,
    has_link_register: bool,
    run_memory: usize,
) -> Result<Sampler, Problem> {
    let decoder = OffCpuDecoder {
        switch: SwitchFields::new(format)?,
        has_link_register,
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
    /// The time up to which it has been credited.
    since: u64,
    sampled: Sampled,
    stack: Vec<Location>,
}

impl Sleep {
    fn credit(&mut self, until: u64, tally: &mut Tally) {
        let length = until.saturating_sub(self.since);
        self.since = until;
        tally.samples += 1;
        tally
            .stacks
            .add(self.sampled, &self.stack, &one_sample(length));
    }

    fn bytes(&self) -> usize {
        SLEEP_BYTES + self.stack.capacity() * size_of::<Location>()
    }
}

struct OffCpuDecoder {
    switch: SwitchFields,
    has_link_register: bool,
    sleeps: Map<Pid, Sleep>,
    /// For the sleeps.
    budget: FairBudget,
    /// The buffers of threads that have woken, for those that block next.
    spare_stacks: Vec<Vec<Location>>,
}

impl OffCpuDecoder {
    /// The frame-pointer chain, and then each copied word that points into code.
    fn read_stack(&mut self, origin: Origin, sample: &Sample, sink: &mut Sink) -> Vec<Location> {
        let mut stack = self.spare_stacks.pop().unwrap_or_default();
        sink.read_stack(origin, sample, true, &mut stack);
        let offsets = (0..u64::from(STACK_COPY)).step_by(size_of::<u64>());
        let link = sample.registers.get(0).filter(|_| self.has_link_register);
        let words = offsets
            .zip(sample.stack.iter())
            .chain(link.map(|word| (LINK_REGISTER, word)));
        for (offset, word) in words {
            if word < LOWEST_CODE {
                continue;
            }
            let call =
                sink.tasks
                    .locate(origin, CpuMode::User, (word & ADDRESS_BITS).wrapping_sub(1));
            if call != Location::UNKNOWN {
                stack.extend(stack_word(offset, call));
            }
        }
        stack
    }

    fn begin_sleep(&mut self, tid: Pid, origin: Origin, sample: &Sample, sink: &mut Sink) {
        let mut sleep = Sleep {
            since: sample.time,
            sampled: sink.sampled(origin),
            stack: self.read_stack(origin, sample, sink),
        };
        if !self.budget.take(origin.owner, sleep.bytes(), Priority::Low) {
            sleep.stack = vec![Location::GAP];
            if !self
                .budget
                .take(origin.owner, sleep.bytes(), Priority::High)
            {
                return sink.tally.dropped.add("open_pairs", 1);
            }
            sink.tally.dropped.add("stack_limit", 1);
        }
        self.sleeps.insert(tid, sleep);
    }

    fn release(&mut self, sleep: Sleep) {
        self.budget.give_back(sleep.sampled.owner, sleep.bytes());
        if self.spare_stacks.len() < MAX_SPARE_STACKS {
            self.spare_stacks.push(sleep.stack);
        }
    }
}

impl Decoder for OffCpuDecoder {
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) {
        let Some(switch) = self.switch.read(sample.raw) else {
            return;
        };
        if let Some(mut sleep) = self.sleeps.remove(&switch.next) {
            sleep.credit(sample.time, sink.tally);
            self.release(sleep);
        }
        // A thread that leaves while thought asleep has woken unseen, at an unknown time.
        if let Some(sleep) = self.sleeps.remove(&switch.previous) {
            sink.tally.dropped.add("open_pairs", 1);
            self.release(sleep);
        }
        if switch.leaving == Leaving::Blocked
            && let Some(origin) = sink.origin(sample)
        {
            self.begin_sleep(switch.previous, origin, sample, sink);
        }
    }

    fn forget_open_pairs(&mut self) -> usize {
        let sleeps = std::mem::take(&mut self.sleeps);
        let count = sleeps.len();
        for sleep in sleeps.into_values() {
            self.release(sleep);
        }
        count
    }

    fn end_run(&mut self, time: u64, sink: &mut Sink) {
        for sleep in self.sleeps.values_mut() {
            sleep.credit(time, sink.tally);
        }
    }

    fn stack_resolver(&self) -> Option<StackResolver> {
        Some(blocked::resolve)
    }
}
