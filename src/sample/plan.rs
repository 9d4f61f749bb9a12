//! What a kind is given to plan a run, and the plan that it makes.

use std::ffi::CString;

use perf_event_open_sys::bindings::PERF_SAMPLE_RAW;

use super::decoder::Sampler;
use super::session::Reach;
use super::source::SampleSource;
use crate::config::{Session, SymbolDepth};
use crate::decode::tracepoint::{Field, Format};
use crate::events::Resolver;
use crate::kernel::Node;
use crate::model::{Attr, Language, Problem};
use crate::symbols::ModuleStore;
use crate::syntax::CpuList;

/// Where an event's samples go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Output {
    #[default]
    Ring,
    /// The hardware writes them to an AUX buffer. Its latency counters are this wide, if that is known.
    Aux { counter_bits: Option<u64> },
}

/// An event to open on each CPU. The fields that every sample needs are added to its attr.
#[derive(Clone, Debug, Default)]
pub struct PlannedEvent {
    pub attr: Attr,
    /// The CPUs that have it, if only some do.
    pub cpus: Option<CpuList>,
    /// An event that must lead its group.
    pub leader: Option<Attr>,
    pub filter: Option<CString>,
    pub output: Output,
}

/// How a thread's own event tells that its pair has ended.
pub enum FollowedBy {
    /// It gets a CPU.
    SwitchIn,
    /// It hits the one of these that [`super::pairs::Start::end_event`] picks.
    Tracepoints(Vec<Attr>),
}

/// What a kind that may rest tells of its events.
pub struct RestPlan {
    /// `None` if each sample is whole by itself.
    pub followed_by: Option<FollowedBy>,
    /// Their number matters, and not only their time. The plan's first event then gives their rate.
    pub are_counted: bool,
    /// The events whose cost is measured, if passing a byte through a pipe would not give that of the plan's own.
    pub stand_ins: Option<Vec<PlannedEvent>>,
}

pub struct EventPlan {
    pub sampler: Sampler,
    /// An event's index here is its `role` in [`super::decoder::Decoder::sample`].
    pub events: Vec<PlannedEvent>,
    /// What one busy CPU is expected to write. It sizes the buffers.
    pub bytes_per_second: u64,
    /// What works less well than the config asks.
    pub problems: Vec<Problem>,
    /// Set if its events come at every switch or call. It then rests to stay within the overhead budget.
    pub rests: Option<RestPlan>,
}

pub enum Plan {
    /// perf events, which are opened on each CPU.
    Events(Box<EventPlan>),
    /// A source of the kind's own.
    Source(Box<dyn SampleSource>),
}

impl From<EventPlan> for Plan {
    fn from(plan: EventPlan) -> Self {
        Self::Events(Box::new(plan))
    }
}

pub struct Setup<'a> {
    pub node: &'a Node,
    pub resolver: &'a Resolver<'a>,
    pub settings: &'a Session,
    pub reach: Reach,
    pub store: &'a ModuleStore,
    pub symbols: SymbolDepth,
    pub languages: &'a [Language],
    /// The bytes that a run's tally may take.
    pub run_memory: usize,
}

impl Setup<'_> {
    /// An event for every hit of a tracepoint, with the tracepoint's format.
    pub fn tracepoint(&self, system: &str, name: &str) -> Result<(PlannedEvent, Format), Problem> {
        let mut attr = self.resolver.tracepoint(system, name)?;
        attr.period = 1;
        let event = PlannedEvent {
            attr: attr.sampling(PERF_SAMPLE_RAW),
            ..PlannedEvent::default()
        };
        let format = self.read_format(system, name).ok_or_else(|| {
            Problem::unsupported(
                format!("the format of {system}:{name} cannot be read"),
                "run as root",
            )
        })?;
        Ok((event, format))
    }

    fn read_format(&self, system: &str, name: &str) -> Option<Format> {
        let folder = self.node.host.tracepoints()?.join(system).join(name);
        Format::parse(&std::fs::read_to_string(folder.join("format")).ok()?)
    }
}

/// A field that a decoder cannot do without.
pub fn required_field(format: &Format, name: &str) -> Result<Field, Problem> {
    format.field(name).ok_or_else(|| {
        Problem::unsupported(
            format!("the tracepoint {} has no field {name}", format.name),
            "report this kernel's version",
        )
    })
}
