//! How a session's events keep within the overhead budget.

use std::time::Duration;

use perf_event_open_sys::bindings::PERF_SAMPLE_CGROUP;

use super::LiveEvents;
use crate::kernel::{Event, Trial};
use crate::model::{Attr, Flag, Overhead, Problem};
use crate::overhead::{Governor, Step};
use crate::sample::aux_stream::Untimed;
use crate::sample::cpu_events::{COMMON_FIELDS, CpuEvents, Opener, switches_event};
use crate::sample::followers::Followers;
use crate::sample::pipeline::MigrationFields;
use crate::sample::plan::{PlannedEvent, RestPlan, Setup, required_field};
use crate::sample::resting::Resting;
use crate::sample::session::Reach;
use crate::sample::source::Refusal;
use crate::sample::switch_rests::SwitchRests;
use crate::tasks::Tasks;

pub(super) enum Rests {
    /// Nothing of it comes at every switch or call.
    Never,
    ForSamples(Box<Resting>),
    /// For the records of switches that its AUX streams need.
    ForSwitches(Box<SwitchRests>),
}

/// Opens `sched_migrate_task` on each CPU. A kernel for one CPU lacks it.
fn open_migrations(
    setup: &Setup,
    opener: &mut Opener,
    cpus: &[CpuEvents],
) -> Result<Vec<Box<dyn Event>>, Refusal> {
    let Ok((planned, format)) = setup.tracepoint("sched", "sched_migrate_task") else {
        return Ok(Vec::new());
    };
    opener.pipeline.dispatcher.migration_fields = Some(MigrationFields {
        thread: required_field(&format, "pid")?,
        destination: required_field(&format, "dest_cpu")?,
    });
    cpus.iter()
        .map(|cpu| opener.open_migrations(&planned, cpu))
        .collect()
}

impl Rests {
    /// Measures what the events cost, if they may have to rest.
    pub fn new(
        setup: &Setup,
        opener: &mut Opener,
        cpus: &[CpuEvents],
        planned: &[PlannedEvent],
        plan: Option<RestPlan>,
        problems: &mut Vec<Problem>,
    ) -> Result<Self, Refusal> {
        if setup.reach != Reach::Node {
            return Ok(Self::Never);
        }
        let mut cost_of = |attrs: Vec<Attr>| {
            let as_opened = |attr: Attr| vec![attr.sampling(COMMON_FIELDS | PERF_SAMPLE_CGROUP)];
            let trial = Trial::Record(attrs.into_iter().map(as_opened).collect());
            setup.node.event_cost(&trial, None, problems)
        };
        if let Some(plan) = plan {
            let migrations = match plan.followed_by {
                Some(_) => open_migrations(setup, opener, cpus)?,
                None => Vec::new(),
            };
            let measured = plan.stand_ins.as_deref().unwrap_or(planned);
            let cost = cost_of(measured.iter().map(|event| event.attr).collect());
            let resting = Resting::new(setup.node, plan, cost, migrations);
            return Ok(Self::ForSamples(Box::new(resting)));
        }
        if cpus.iter().any(|cpu| cpu.switches.is_some()) {
            let cost = cost_of(vec![switches_event().with(&[Flag::SampleIdAll])]);
            let rests = SwitchRests::new(setup.node, cost);
            return Ok(Self::ForSwitches(Box::new(rests)));
        }
        Ok(Self::Never)
    }

    pub fn governor(&mut self) -> Option<&mut Governor> {
        match self {
            Self::Never => None,
            Self::ForSamples(resting) => Some(&mut resting.governor),
            Self::ForSwitches(rests) => Some(&mut rests.governor),
        }
    }

    pub fn overhead(&self) -> Option<Overhead> {
        match self {
            Self::Never => None,
            Self::ForSamples(resting) => Some(resting.governor.overhead()),
            Self::ForSwitches(rests) => Some(rests.governor.overhead()),
        }
    }

    pub fn followers(&self) -> Option<&Followers> {
        match self {
            Self::ForSamples(resting) => resting.followers.as_ref(),
            Self::Never | Self::ForSwitches(_) => None,
        }
    }

    /// The time until the next step.
    pub fn time_to_wait(&self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::ForSamples(resting) => resting.time_to_wait(),
            Self::ForSwitches(rests) => rests.time_to_wait(),
        }
    }
}

impl LiveEvents {
    /// Rests and resumes CPUs, as the budget calls for. All records up to `drained` are in the pipeline.
    pub(super) fn govern(&mut self, drained: u64, tasks: &mut Tasks) {
        let pipeline = &mut self.pipeline;
        match &mut self.rests {
            Rests::Never => {}
            Rests::ForSamples(resting) => {
                while let Some(step) = resting.next_step(&self.cpus, &mut pipeline.dispatcher) {
                    if let Step::Rest(_) | Step::EndSlice(_) = step {
                        pipeline.release(drained, Untimed::Count, tasks);
                        self.released = self.released.max(drained);
                    }
                    resting.take_step(&step, &mut self.cpus, &mut pipeline.dispatcher);
                }
            }
            Rests::ForSwitches(rests) => rests.govern(&mut self.cpus, &mut pipeline.dispatcher),
        }
    }
}
