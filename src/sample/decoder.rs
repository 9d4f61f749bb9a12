//! How a kind reads samples, and where it puts what it finds.

use perf_event_open_sys::bindings::{PERF_CONTEXT_KERNEL, PERF_CONTEXT_MAX, PERF_CONTEXT_USER};

use super::aux_stream::{AuxSetup, AuxStream};
use super::kinds::Kind;
use super::naming::StackResolver;
use super::stack_counts::Sampled;
use super::tally::{Slot, Tally};
use crate::decode::record::{CpuMode, Sample, Task};
use crate::model::{CgroupId, CpuId, Family, Labels, Method};
use crate::tasks::{Location, ModuleId, Origin, Tasks};

/// The deepest stack that is kept.
const MAX_DEPTH: usize = 256;
/// A decoder keeps at most this many starts that wait for their ends.
pub const MAX_OPEN_PAIRS: usize = 100_000;

pub trait Decoder {
    /// `role` is the index of the sample's event among the decoder's own.
    fn sample(&mut self, role: usize, sample: &Sample, sink: &mut Sink);

    /// The series that one of its slots in the tally stands for.
    fn describe(&self, _slot: Slot) -> Option<(Family, Labels)> {
        None
    }

    /// Forgets the starts that wait for their ends, and says how many there were.
    fn forget_open_pairs(&mut self) -> usize {
        0
    }

    /// Accounts for what is still open when a run ends at this time.
    fn end_run(&mut self, _time: u64, _sink: &mut Sink) {}

    /// A reader for one AUX buffer, if its events write to one.
    fn aux_stream(&self, _setup: AuxSetup) -> Option<Box<dyn AuxStream>> {
        None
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
        self.tasks.origin(task, cgroup, cpu)
    }

    #[inline]
    pub fn sampled(&mut self, origin: Origin) -> Sampled {
        Sampled {
            owner: origin.owner,
            thread: self.tasks.thread_id(origin),
        }
    }

    /// Replaces `stack` by the sample's address and, if they are wanted, its callers.
    #[inline]
    pub fn read_stack(
        &mut self,
        origin: Origin,
        sample: &Sample,
        with_callers: bool,
        stack: &mut Vec<Location>,
    ) {
        stack.clear();
        if with_callers {
            self.read_callchain(origin, sample, stack);
        }
        if sample.ip == 0 && !stack.is_empty() {
            return;
        }
        // A precise sample's address is not where the interrupt, and so the chain, began.
        let own = self.tasks.locate(origin, sample.mode, sample.ip);
        let in_kernel = sample.mode == CpuMode::Kernel;
        match stack.first_mut() {
            Some(top) if (top.module == ModuleId::KERNEL) == in_kernel => *top = own,
            _ => stack.insert(0, own),
        }
    }

    #[inline]
    fn read_callchain(&mut self, origin: Origin, sample: &Sample, stack: &mut Vec<Location>) {
        let mut mode = sample.mode;
        // The first address after each marker is where that mode was interrupted. The others are return addresses.
        let mut is_return_address = false;
        for word in sample.callchain.iter().take(MAX_DEPTH) {
            if word >= PERF_CONTEXT_MAX {
                mode = match word {
                    PERF_CONTEXT_KERNEL => CpuMode::Kernel,
                    PERF_CONTEXT_USER => CpuMode::User,
                    _ => CpuMode::Foreign,
                };
                is_return_address = false;
                continue;
            }
            // A return address lies past its call, perhaps in the next function.
            let address = word.wrapping_sub(u64::from(is_return_address));
            let location = self.tasks.locate(origin, mode, address);
            if location == Location::UNKNOWN && is_return_address {
                // Code without frame pointers has led the walk astray.
                break;
            }
            stack.push(location);
            is_return_address = true;
        }
    }
}
