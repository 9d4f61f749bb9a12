//! `offcpu`: where threads block, weighted by the time until they run again.

use perf_event_open_sys::bindings::{PERF_SAMPLE_CALLCHAIN, PERF_SAMPLE_IP};

use super::sched::{Leaving, RATE, Switch};
use super::{Decoder, Found, Lane, Plan, Ranking, Recorded, Setup, Sink, Style};
use crate::config::{Session, SessionKind};
use crate::decode::record::Sample;
use crate::decode::tracepoint::Format;
use crate::model::{Map, Pid, Problem};
use crate::sample::leaves::LeafId;
use crate::sample::space::{KERNEL, Spot};

struct Sleep {
    since: u64,
    leaf: LeafId,
    stack: Vec<Spot>,
}

struct OffCpu {
    switch: Switch,
    stacks: bool,
    sleeping: Map<Pid, Sleep>,
    /// The buffers of threads that have woken, for those that block next.
    spare: Vec<Vec<Spot>>,
}

impl Sleep {
    fn credit(&mut self, until: u64, sink: &mut Sink) {
        let length = until.saturating_sub(std::mem::replace(&mut self.since, until));
        sink.tally.samples += 1;
        sink.tally.add(self.leaf, &self.stack, &crate::sample::tally::weighing(length));
    }
}

impl Decoder for OffCpu {
    fn sample(&mut self, _role: usize, sample: &Sample, sink: &mut Sink) {
        let Some((previous, leaving, next)) = self.switch.read(sample.raw) else { return };
        if let Some(mut sleep) = self.sleeping.remove(&next) {
            sleep.credit(sample.time, sink);
            self.spare.push(sleep.stack);
        }
        // A thread that leaves while thought asleep has woken unseen, at an unknown time.
        if self.sleeping.remove(&previous).is_some() {
            sink.tally.drop("open_pairs", 1);
        }
        if let Some(leaf) = (leaving == Leaving::Blocked).then(|| sink.owner(sample)).flatten() {
            let mut stack = self.spare.pop().unwrap_or_default();
            sink.stack(sample, true, &mut stack);
            if let Some(caller) = stack.iter().copied().find(|spot| spot.place != KERNEL).filter(|_| !self.stacks) {
                stack.splice(.., [caller]);
            }
            self.sleeping.insert(previous, Sleep { since: sample.time, leaf, stack });
        }
    }

    fn unpair(&mut self) -> Option<usize> {
        Some(self.sleeping.drain().count())
    }

    fn settle(&mut self, time: u64, sink: &mut Sink) {
        self.sleeping.values_mut().for_each(|sleep| sleep.credit(time, sink));
    }
}

fn lane(format: &Format, settings: &Session) -> Result<Lane, Problem> {
    let style = Style {
        kind: SessionKind::Offcpu,
        mechanism: "tracepoint",
        event: "sched:sched_switch".into(),
        rankings: vec![Ranking { by: "offcpu", column: 1, weight: ("offcpu", "nanoseconds") }],
        blocking: true,
        busiest: Some(32),
        ..Style::default()
    };
    let decoder = OffCpu { switch: Switch::new(format)?, stacks: settings.stacks(), sleeping: Map::default(), spare: Vec::new() };
    Ok(Lane { style, decoder: Box::new(decoder) })
}

pub fn plan(setup: &Setup) -> Result<Plan, Problem> {
    let (mut probes, formats) = setup.tracepoints("sched", &["sched_switch"])?;
    probes[0].attr = probes[0].attr.sampling(PERF_SAMPLE_IP | PERF_SAMPLE_CALLCHAIN);
    Ok(Plan { lane: lane(&formats[0], setup.settings)?, probes, rate: 2 * RATE, problems: Vec::new() })
}

pub fn recorded(recorded: &Recorded) -> Option<Found> {
    let (event, format) = recorded.tracepoint("sched_switch").filter(|(event, _)| recorded.metadata.events[*event].attr.samples(PERF_SAMPLE_CALLCHAIN))?;
    Some(("offcpu".into(), lane(&format, &(recorded.settings)(SessionKind::Offcpu)).ok()?, vec![event]))
}
