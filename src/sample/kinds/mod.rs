//! The kinds of session. Each is the events that it opens, a decoder for their samples, and the series that it makes.

mod branch;
mod cpu;
pub mod memory;
mod memory_pmu;
mod offcpu;
mod runqueue;
mod sched;
mod syscall;
pub mod tscpu;

use std::ffi::CString;

use perf_event_open_sys::bindings::*;

use super::leaves::LeafId;
use super::space::Spot;
use super::tally::{Slot, Tally};
use super::tasks::Tasks;
use crate::config::{Session, SessionKind};
use crate::decode::perf_file::Metadata;
use crate::decode::record::{CpuMode, Sample};
use crate::decode::tracepoint::{Field, Format};
use crate::events::Resolver;
use crate::kernel::Node;
use crate::model::{Attr, Family, Labels, Problem};
use crate::syntax::CpuList;

/// The deepest stack that is kept.
const MAX_DEPTH: usize = 256;

/// A weight that orders functions.
#[derive(Clone, Copy, Debug)]
pub struct Ranking {
    /// The `by` label.
    pub by: &'static str,
    /// Its index in a cell's weights.
    pub column: usize,
    /// Its name and unit in a profile.
    pub weight: (&'static str, &'static str),
}

/// What a kind's samples mean, for naming and publishing them.
#[derive(Clone, Debug, Default)]
pub struct Style {
    pub kind: SessionKind,
    pub mechanism: &'static str,
    pub event: String,
    /// The events that one sample stands for, if that is fixed.
    pub period: Option<u64>,
    pub rankings: Vec<Ranking>,
    /// The columns of summed latency and of the samples that had one.
    pub latency: Option<(usize, usize)>,
    /// The first ranking is CPU time, or near enough to share a cgroup's out.
    pub cpu_time: bool,
    /// The stacks are those of threads going to sleep.
    pub blocking: bool,
    /// Counters that start at 0 for every cgroup that was sampled.
    pub zeroed: &'static [Family],
    /// A label of which a cgroup gets only so many values.
    pub bounded: Option<(&'static str, usize)>,
    /// How many cgroups get series unless the config says. `None` is all.
    pub busiest: Option<usize>,
    /// Samples belong to devices, which do not add up to the node.
    pub by_device: bool,
}

/// Where a decoder looks tasks up and puts what it finds.
pub struct Sink<'a> {
    pub tasks: &'a mut Tasks,
    pub tally: &'a mut Tally,
    /// Whether task 0 is the idle task and to be left out.
    pub skip_idle: bool,
}

impl Sink<'_> {
    /// Whom a sample counts for. `None` if the session leaves it out.
    #[inline]
    fn owner(&mut self, sample: &Sample) -> Option<LeafId> {
        if self.skip_idle && sample.task.is_some_and(|task| task.tid == 0) {
            return None;
        }
        self.tasks.leaf(sample.task, sample.cgroup, sample.cpu)
    }

    /// Replaces `stack` by the sample's address and, if wanted, its callers.
    #[inline]
    fn stack(&mut self, sample: &Sample, callers: bool, stack: &mut Vec<Spot>) {
        stack.clear();
        let (mut mode, mut first) = (sample.mode, true);
        for word in sample
            .callchain
            .iter()
            .take(if callers { MAX_DEPTH } else { 0 })
        {
            if word >= PERF_CONTEXT_MAX {
                (mode, first) = match word {
                    PERF_CONTEXT_KERNEL => (CpuMode::Kernel, true),
                    PERF_CONTEXT_USER => (CpuMode::User, true),
                    _ => (CpuMode::Foreign, true),
                };
                continue;
            }
            // A return address lies past its call, perhaps in the next function.
            let spot = self
                .tasks
                .spot(sample.task, mode, word.wrapping_sub(u64::from(!first)));
            if spot == Spot::UNKNOWN && !first {
                // Code without frame pointers has led the walk astray.
                break;
            }
            stack.push(spot);
            first = false;
        }
        // A precise sample's address is not where the interrupt, and so the chain, began.
        if sample.ip != 0 || stack.is_empty() {
            let own = self.tasks.spot(sample.task, sample.mode, sample.ip);
            match stack.first_mut() {
                Some(top)
                    if (top.place == super::space::KERNEL) == (sample.mode == CpuMode::Kernel) =>
                {
                    *top = own
                }
                _ => stack.insert(0, own),
            }
        }
    }
}

pub trait Decoder: Send {
    /// `role` is the index of the sample's event among the decoder's own.
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink);

    /// Forgets the starts that wait for their ends, and says how many. `None` if the kind pairs nothing.
    fn unpair(&mut self) -> Option<usize> {
        None
    }

    /// Accounts for what is still open when a run ends at this time.
    fn settle(&mut self, _time: u64, _sink: &mut Sink) {}

    /// The series of a slot that the decoder used.
    fn describe(&self, _slot: Slot) -> Option<(Family, Labels)> {
        None
    }
}

/// A kind at work.
pub struct Lane {
    pub style: Style,
    pub decoder: Box<dyn Decoder>,
}

/// An event to open on each CPU. The fields that every sample needs are added to its attr.
#[derive(Clone, Debug, Default)]
pub struct Probe {
    pub attr: Attr,
    /// The CPUs that have it, if only some.
    pub cpus: Option<CpuList>,
    /// An event that must lead its group.
    pub leader: Option<Attr>,
    pub filter: Option<CString>,
    /// It writes SPE packets, with latency counters of this width if known.
    pub spe: Option<Option<u64>>,
}

pub struct Plan {
    pub lane: Lane,
    /// In the order of the decoder's roles.
    pub probes: Vec<Probe>,
    /// What one busy CPU is expected to write, in bytes a second.
    pub rate: u64,
    /// What works less well than the config asks.
    pub problems: Vec<Problem>,
}

/// What a kind needs to plan a run.
pub struct Setup<'a> {
    pub node: &'a Node,
    pub resolver: &'a Resolver<'a>,
    pub settings: &'a Session,
}

impl Setup<'_> {
    /// Every hit of each tracepoint, with its format.
    fn tracepoints(
        &self,
        system: &str,
        names: &[&str],
    ) -> Result<(Vec<Probe>, Vec<Format>), Problem> {
        let one = |name: &&str| {
            let attr = Attr {
                period: 1,
                ..self.resolver.tracepoint(system, name)?
            }
            .sampling(PERF_SAMPLE_RAW);
            let text = self.node.host.tracepoints().and_then(|events| {
                std::fs::read_to_string(events.join(system).join(name).join("format")).ok()
            });
            let format = text.and_then(|text| Format::parse(&text));
            let format = format.ok_or_else(|| {
                Problem::unsupported(
                    format!("the format of {system}:{name} cannot be read"),
                    "run as root",
                )
            })?;
            Ok((
                Probe {
                    attr,
                    ..Probe::default()
                },
                format,
            ))
        };
        names.iter().map(one).collect()
    }
}

fn field(format: &Format, name: &str) -> Result<Field, Problem> {
    format.field(name).ok_or_else(|| {
        Problem::unsupported(
            format!("the tracepoint {} has no field {name}", format.name),
            "report this kernel's version",
        )
    })
}

/// A kind's plan on this host. `None` for one that reads files instead of events.
pub fn plan(setup: &Setup) -> Option<Result<Plan, Problem>> {
    let plan = match setup.settings.kind {
        SessionKind::Cpu => cpu::plan,
        SessionKind::Memory => memory_pmu::plan,
        SessionKind::Branch => branch::plan,
        SessionKind::Runqueue => runqueue::plan,
        SessionKind::Syscall => syscall::plan,
        SessionKind::Offcpu => offcpu::plan,
        SessionKind::Tscpu => return None,
    };
    Some(plan(setup))
}

/// What a kind needs to find its events in a recording.
pub struct Recorded<'a> {
    pub metadata: &'a Metadata,
    pub settings: &'a dyn Fn(SessionKind) -> Session,
}

/// A lane with its name, and the indexes of the recording's events in the order of its roles.
pub type Found = (String, Lane, Vec<usize>);

impl Recorded<'_> {
    fn tracepoint(&self, name: &str) -> Option<(usize, Format)> {
        self.metadata
            .events
            .iter()
            .enumerate()
            .find_map(|(index, event)| {
                let format = self
                    .metadata
                    .tracepoints
                    .get(&event.attr.config[0])
                    .filter(|format| format.name == name)?;
                (event.attr.pmu == PERF_TYPE_TRACEPOINT && event.attr.samples(PERF_SAMPLE_RAW))
                    .then(|| (index, format.clone()))
            })
    }

    fn single(&self, index: usize) -> Found {
        let event = &self.metadata.events[index];
        let attr = &event.attr;
        let generic = || {
            crate::syntax::generic_events()
                .find(|known| (known.1, known.2) == (attr.pmu, attr.config[0]))
                .map(|known| known.0)
        };
        let name = event
            .name
            .as_deref()
            .map(str::to_owned)
            .or_else(generic)
            .unwrap_or_else(|| format!("{}/{:#x}", attr.pmu, attr.config[0]));
        let lane = memory::recorded(self, attr, &name).or_else(|| branch::recorded(attr, &name));
        let lane =
            lane.unwrap_or_else(|| cpu::lane(attr, &name, &(self.settings)(SessionKind::Cpu)));
        (name, lane, vec![index])
    }

    /// Tracepoints that make a kind together, and then every other event by itself.
    pub fn lanes(&self) -> Vec<Found> {
        let mut found: Vec<_> = [runqueue::recorded, offcpu::recorded, syscall::recorded]
            .iter()
            .filter_map(|find| find(self))
            .collect();
        let rest: Vec<_> = (0..self.metadata.events.len())
            .filter(|index| !found.iter().any(|lane| lane.2.contains(index)))
            .collect();
        found.extend(rest.into_iter().map(|index| self.single(index)));
        found
    }
}
