//! How a kind reads samples, and where it puts what it finds.

use super::aux_stream::{AuxSetup, AuxStream};
use super::cachelines::CacheLines;
use super::kinds::Kind;
use super::naming::StackResolver;
use super::pairs::{End, Start, TracedCpus};
use super::stack_counts::Sampled;
use super::tally::{Slot, Tally};
use crate::decode::record::{Sample, Task};
use crate::model::{CgroupId, CpuId, Family, Labels, Method, Pid};
use crate::runtimes::Urgency;
use crate::tasks::{Origin, Tasks};
use crate::unwind::UnwindReport;

/// A decoder keeps at most this many starts that wait for their ends.
pub const MAX_OPEN_PAIRS: usize = 100_000;

/// A sample needs a table that is being read. Nothing was counted, and it is to be offered again before any later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Postponed;

pub trait Decoder {
    /// `role` is the index of the sample's event among the decoder's own.
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink) -> Result<(), Postponed>;

    /// The series that one of its slots in the tally stands for.
    fn describe(&self, _slot: Slot) -> Option<(Family, Labels)> {
        None
    }

    /// Forgets the starts that wait for their ends, and says how many there were.
    fn forget_open_pairs(&mut self) -> usize {
        0
    }

    /// The threads whose starts wait for their ends.
    fn open_pairs(&mut self) -> Vec<(Pid, &mut Start)> {
        Vec::new()
    }

    fn open_pair(&mut self, _tid: Pid) -> Option<&mut Start> {
        None
    }

    fn end_pair(&mut self, _tid: Pid, _end: End, _sink: &mut Sink) {}

    /// A CPU's next record does not follow on from its last.
    fn note_untraced(&mut self, _cpu: CpuId, _sink: &mut Sink) {}

    /// Accounts for what is still open when a run ends at this time.
    fn end_run(&mut self, _time: u64, _sink: &mut Sink) {}

    /// What unwinding this run's stacks took on trust and lacked. It is asked for once, when the run ends.
    fn unwind_report(&mut self, _tasks: &Tasks) -> UnwindReport {
        UnwindReport::default()
    }

    fn urgency(&self) -> Urgency {
        Urgency::Soon
    }

    /// A reader for one AUX buffer, if its events write to one.
    fn aux_stream(&self, _setup: AuxSetup) -> Option<Box<dyn AuxStream>> {
        None
    }

    /// Whether each of its runs looks for contended cache lines.
    fn follows_cachelines(&self) -> bool {
        false
    }

    /// What rewrites its stacks once their frames have names.
    fn stack_resolver(&self) -> Option<StackResolver> {
        None
    }
}

/// A kind at work on some events.
pub struct Sampler {
    pub kind: &'static dyn Kind,
    pub method: Method,
    pub decoder: Box<dyn Decoder>,
}

impl Sampler {
    /// An empty tally for its next run, which may take so many bytes.
    pub fn new_tally(&self, bytes: usize) -> Tally {
        let mut tally = Tally::new(bytes);
        tally.cachelines = self.decoder.follows_cachelines().then(CacheLines::live);
        tally
    }
}

/// What the thread id 0 stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TaskZero {
    /// The idle task, whose samples are left out.
    Idle,
    /// It may be any task of another pid namespace, so its samples count.
    #[default]
    Any,
}

/// Where a decoder looks tasks up and puts what it finds.
pub struct Sink<'a> {
    pub tasks: &'a mut Tasks,
    pub tally: &'a mut Tally,
    pub task_zero: TaskZero,
    pub cpus: &'a TracedCpus,
    /// Whether the sample is young enough to be [`Postponed`].
    pub may_postpone: bool,
}

impl Sink<'_> {
    /// Whom a sample counts for. `None` if the session leaves it out.
    #[inline]
    pub fn origin(&mut self, sample: &Sample) -> Option<Origin> {
        self.origin_of(sample.task, sample.cgroup, sample.cpu)
    }

    #[inline]
    pub fn origin_of(
        &mut self,
        task: Option<Task>,
        cgroup: Option<CgroupId>,
        cpu: Option<CpuId>,
    ) -> Option<Origin> {
        if self.task_zero == TaskZero::Idle && task.is_some_and(|task| task.tid == 0) {
            return None;
        }
        let origin = self.tasks.origin(task, cgroup, cpu)?;
        (!self.tasks.is_outside_cgroups(origin.owner)).then_some(origin)
    }

    #[inline]
    pub fn sampled(&mut self, origin: Origin) -> Sampled {
        Sampled {
            owner: origin.owner,
            thread: self.tasks.thread_id(origin),
        }
    }
}
