//! An open source of samples: a session's perf events, or whatever its kind reads instead.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::kinds;
use super::live::LiveEvents;
use super::naming::UnnamedRun;
use super::plan::{Plan, Setup};
use super::session::Assignment;
use crate::events::Resolver;
use crate::kernel::{Node, wait};
use crate::model::{Method, Overhead, Problem, SessionEvent};
use crate::symbols::ModuleStore;
use crate::tasks::Tasks;

/// Dropping it closes it.
pub trait SampleSource {
    fn method(&self) -> Method;

    /// What works less well than the config asks.
    fn problems(&self) -> Vec<Problem>;

    /// `None` unless its events come at switches or calls.
    fn overhead(&self) -> Option<Overhead> {
        None
    }

    /// Whether it is still finding out what to sample, so that its problems are not yet known.
    fn is_starting(&self) -> bool {
        false
    }

    /// Descriptors that turn readable when [`Self::poll`] is wanted early.
    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }

    /// The longest wait until the next poll.
    fn poll_interval(&self) -> Duration;

    /// Takes in what has arrived.
    fn poll(&mut self, tasks: &mut Tasks);

    /// Stops sampling, before the last run is ended.
    fn stop(&mut self) {}

    /// Ends a run. Unless the source was stopped, the next has begun, and may take `run_memory` bytes.
    fn end_run(&mut self, tasks: &mut Tasks, run_memory: usize) -> UnnamedRun;

    /// Whether it still covers all that opening it anew would.
    fn is_whole(&mut self) -> bool {
        true
    }

    /// Whether it must stay open between runs, since a new one would count the same again.
    fn keeps_its_place(&self) -> bool {
        false
    }
}

/// Why a source did not open.
pub enum Refusal {
    /// Another tool holds the PMU.
    Busy(Problem),
    Failed(Problem),
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::Failed(problem)
    }
}

pub fn open(
    node: &Node,
    store: &ModuleStore,
    assignment: &Assignment,
) -> Result<Box<dyn SampleSource>, Refusal> {
    let setup = Setup {
        node,
        resolver: &Resolver::new(&node.host, &assignment.config.event_files),
        settings: &assignment.settings,
        reach: assignment.reach,
        store,
        symbols: assignment.symbol_depth(),
        languages: &assignment.config.languages,
        run_memory: assignment.run_memory,
    };
    match kinds::of(assignment.settings.kind).plan(&setup)? {
        Plan::Events(plan) => Ok(Box::new(LiveEvents::open(&setup, *plan)?)),
        Plan::Source(source) => Ok(source),
    }
}

/// Opens a session's source and closes it again. One that may rest is first tried for a moment, for its overhead.
pub fn try_out(
    node: &Node,
    store: &ModuleStore,
    assignment: &Assignment,
) -> (SessionEvent, Option<Overhead>) {
    const TRIAL: Duration = Duration::from_millis(300);
    let mut source = match open(node, store, assignment) {
        Ok(source) => source,
        Err(Refusal::Busy(problem) | Refusal::Failed(problem)) => {
            return (SessionEvent::Failed(problem), None);
        }
    };
    let mut tasks = assignment.new_tasks(node);
    let start = Instant::now();
    source.poll(&mut tasks);
    while source.overhead().is_some() && (start.elapsed() < TRIAL || source.is_starting()) {
        wait(
            source.wakeups().into_iter(),
            source.poll_interval().min(TRIAL),
        );
        source.poll(&mut tasks);
    }
    let opened = SessionEvent::Opened {
        method: source.method(),
        problems: source.problems(),
    };
    (opened, source.overhead())
}
