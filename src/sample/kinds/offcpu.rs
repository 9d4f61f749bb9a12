//! `offcpu`: where threads block, weighted by the time until they run again.

use perf_event_open_sys::bindings::*;

use super::sched::{Leaving, RATE, Switch};
use super::{Decoder, Found, Lane, Plan, Ranking, Recorded, Setup, Sink, Style};
use crate::config::SessionKind;
use crate::decode::record::{CpuMode, Sample};
use crate::decode::tracepoint::Format;
use crate::model::{Attr, Map, Pid, Problem};
use crate::sample::blocked::{LINK_REGISTER, stack_word};
use crate::sample::leaves::LeafId;
use crate::sample::space::Spot;

/// The bytes of the user stack that are copied: enough for the frames of a wait on a condition variable.
const STACK_COPY: u32 = 384;

struct Sleep {
    since: u64,
    leaf: LeafId,
    stack: Vec<Spot>,
}

struct OffCpu {
    switch: Switch,
    /// Whether samples have arm64's link register.
    link_register: bool,
    sleeping: Map<Pid, Sleep>,
    /// The buffers of threads that have woken, for those that block next.
    spare: Vec<Vec<Spot>>,
}

impl Sleep {
    fn credit(&mut self, until: u64, sink: &mut Sink) {
        let length = until.saturating_sub(std::mem::replace(&mut self.since, until));
        sink.tally.samples += 1;
        sink.tally.add(
            self.leaf,
            &self.stack,
            &crate::sample::tally::weighing(length),
        );
    }
}

impl Decoder for OffCpu {
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) {
        let Some((previous, leaving, next)) = self.switch.read(sample.raw) else {
            return;
        };
        if let Some(mut sleep) = self.sleeping.remove(&next) {
            sleep.credit(sample.time, sink);
            self.spare.push(sleep.stack);
        }
        // A thread that leaves while thought asleep has woken unseen, at an unknown time.
        if self.sleeping.remove(&previous).is_some() {
            sink.tally.drop("open_pairs", 1);
        }
        if let Some(leaf) = (leaving == Leaving::Blocked)
            .then(|| sink.owner(sample))
            .flatten()
        {
            let mut stack = self.spare.pop().unwrap_or_default();
            sink.stack(sample, true, &mut stack);
            let link = sample
                .registers
                .get(0)
                .filter(|_| self.link_register)
                .map(|word| (LINK_REGISTER, word));
            for (offset, word) in (0..u64::from(STACK_COPY))
                .step_by(8)
                .zip(sample.stack.iter())
                .chain(link)
                .filter(|(_, word)| *word > 0xFFFF)
            {
                // arm64 may sign a return address in its top bits.
                let call = sink.tasks.spot(
                    sample.task,
                    CpuMode::User,
                    (word & ((1 << 48) - 1)).wrapping_sub(1),
                );
                stack.extend(
                    (call != Spot::UNKNOWN)
                        .then(|| stack_word(offset, call))
                        .into_iter()
                        .flatten(),
                );
            }
            self.sleeping.insert(
                previous,
                Sleep {
                    since: sample.time,
                    leaf,
                    stack,
                },
            );
        }
    }

    fn unpair(&mut self) -> Option<usize> {
        Some(self.sleeping.drain().count())
    }

    fn settle(&mut self, time: u64, sink: &mut Sink) {
        self.sleeping
            .values_mut()
            .for_each(|sleep| sleep.credit(time, sink));
    }
}

fn lane(format: &Format, link_register: bool) -> Result<Lane, Problem> {
    let style = Style {
        kind: SessionKind::Offcpu,
        mechanism: "tracepoint",
        event: "sched:sched_switch".into(),
        rankings: vec![Ranking {
            by: "offcpu",
            column: 1,
            weight: ("offcpu", "nanoseconds"),
        }],
        blocking: true,
        busiest: Some(32),
        ..Style::default()
    };
    let decoder = OffCpu {
        switch: Switch::new(format)?,
        link_register,
        sleeping: Map::default(),
        spare: Vec::new(),
    };
    Ok(Lane {
        style,
        decoder: Box::new(decoder),
    })
}

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    let (mut probes, formats) = setup.tracepoints("sched", &["sched_switch"])?;
    let (attr, arm) = (
        &mut probes[0].attr,
        setup.node.host.machine.arch == "aarch64",
    );
    *attr = Attr {
        stack_user: STACK_COPY,
        ..*attr
    }
    .sampling(PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN | PERF_SAMPLE_STACK_USER);
    if arm {
        *attr = Attr {
            regs_user: 1 << 30,
            ..*attr
        }
        .sampling(PERF_SAMPLE_REGS_USER);
    }
    Ok(Plan {
        lane: lane(&formats[0], arm)?,
        probes,
        rate: 2 * RATE,
        problems: Vec::new(),
    })
}

pub fn recorded(recorded: &Recorded) -> Option<Found> {
    let (event, format) = recorded.tracepoint("sched_switch").filter(|(event, _)| {
        recorded.metadata.events[*event]
            .attr
            .samples(PERF_SAMPLE_CALLCHAIN)
    })?;
    Some(("offcpu".into(), lane(&format, false).ok()?, vec![event]))
}
