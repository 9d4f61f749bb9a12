//! One session's thread: it opens the source when a run is due, drains it, and hands the run over to be named.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::watch;

use super::clocks::{self, Reading};
use super::namer::{Namer, lost_to_a_panic};
use super::session::{Assignment, Heartbeat, Order, Reporter};
use super::source::{self, Refusal, SampleSource};
use crate::kernel::{Bell, Node, thread_time, wait};
use crate::model::{FinishedRun, Map, Method, Problem, SessionEvent};
use crate::symbols::{Module, ModuleStore};
use crate::tasks::{ModuleId, Tasks};

/// The CPU time that a run may always spend, however short it is.
const LEAST_BUDGET: Duration = Duration::from_millis(20);
/// The heartbeat goes on at this pace between runs.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// A run is degraded if records were lost for more than this share of it.
const TOLERATED_LOSS: f64 = 0.1;

/// The start or the end of a run.
#[derive(Clone)]
struct Moment {
    instant: Instant,
    wall: SystemTime,
    reading: Option<Rc<Reading>>,
}

/// Why a run ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Ending {
    OnTime,
    OverBudget,
    NewOrder,
}

/// A source that has stayed open since the last run.
struct KeptSource {
    source: Box<dyn SampleSource>,
    /// When its next run began, if it has gone on sampling.
    run_start: Option<Moment>,
}

/// What lasts from one run to the next, while the session's events stay the same.
struct Work {
    assignment: Arc<Assignment>,
    tasks: Tasks,
    kept: Option<KeptSource>,
    /// The cgroups' clocks at the end of the last run. It outlives a reload, so that no CPU time is lost to one.
    last_reading: Option<Rc<Reading>>,
}

pub struct Schedule {
    pub node: Node,
    pub store: ModuleStore,
    pub namer: Namer,
    pub orders: watch::Receiver<Order>,
    pub bell: Arc<Bell>,
    pub heartbeat: Heartbeat,
    pub report: Reporter,
}

impl Schedule {
    pub fn run(mut self) {
        let mut work: Option<Work> = None;
        loop {
            let order = self.orders.borrow_and_update().clone();
            match order {
                Order::Stop => return,
                Order::Sample(assignment) => {
                    let resumed = self.take_on(assignment, work.take());
                    self.sample(work.insert(resumed));
                    continue;
                }
                Order::Close(closed) => {
                    if let Some(work) = &mut work {
                        work.kept = None;
                    }
                    let _ = closed.try_send(());
                }
                Order::Pause => {
                    if let Some(work) = &mut work {
                        work.kept.take_if(|kept| !kept.source.keeps_its_place());
                        if let Some(kept) = &mut work.kept {
                            kept.run_start = None;
                        }
                        work.last_reading = None;
                    }
                    (self.report)(SessionEvent::Paused);
                }
                Order::Wait => {}
            }
            while !self.has_new_order() {
                self.sleep(LONGEST_SLEEP);
            }
        }
    }

    fn take_on(&self, assignment: Arc<Assignment>, before: Option<Work>) -> Work {
        match before {
            Some(work) if work.assignment.has_same_events(&assignment) => {
                Work { assignment, ..work }
            }
            other => Work {
                tasks: assignment.new_tasks(&self.node),
                assignment,
                kept: None,
                last_reading: other.and_then(|work| work.last_reading),
            },
        }
    }

    fn has_new_order(&self) -> bool {
        // The last order before the channel closes is to stop.
        self.orders.has_changed().unwrap_or(true)
    }

    /// Takes on a new assignment that needs no other events. Any other new order interrupts the work.
    fn is_interrupted(&mut self, work: &mut Work) -> bool {
        if !self.has_new_order() {
            return false;
        }
        let order = self.orders.borrow_and_update().clone();
        if let Order::Sample(assignment) = order
            && assignment.has_same_events(&work.assignment)
        {
            work.assignment = assignment;
            return false;
        }
        self.orders.mark_changed();
        true
    }

    fn sleep(&self, time: Duration) {
        self.heartbeat.beat();
        wait([self.bell.fd()].into_iter(), time.min(LONGEST_SLEEP));
        self.bell.silence();
    }

    /// Makes one run after another, until it is interrupted.
    fn sample(&mut self, work: &mut Work) {
        let mut slot = Instant::now();
        let mut due = slot;
        while !self.is_interrupted(work) {
            if let Some(left) = due.checked_duration_since(Instant::now()) {
                self.sleep(left);
                continue;
            }
            if catch_unwind(AssertUnwindSafe(|| self.run_once(work))).is_err() {
                work.tasks = work.assignment.new_tasks(&self.node);
                (self.report)(lost_to_a_panic());
            }
            // Each run starts at a random time within its slot, so that a fleet does not sample in step.
            let settings = &work.assignment.settings;
            slot = (slot + settings.every()).max(Instant::now());
            due = slot + (settings.every() - settings.duration()).mul_f64(fastrand::f64());
        }
    }

    fn now(&self, work: &Work, method: &Method) -> Moment {
        let read = |clock| Rc::new(Reading::take(&self.node, &work.assignment, clock));
        Moment {
            instant: Instant::now(),
            wall: SystemTime::now(),
            reading: method.clock.map(read),
        }
    }

    /// `None` if the source does not open, which is reported.
    fn source_for_run(&self, work: &mut Work) -> Option<KeptSource> {
        work.tasks.set_memory(work.assignment.task_memory);
        if let Some(kept) = work.kept.take() {
            return Some(kept);
        }
        let refusal = match source::open(&self.node, &self.store, &work.assignment) {
            Ok(source) => {
                work.tasks.events_opened();
                return Some(KeptSource {
                    source,
                    run_start: None,
                });
            }
            Err(Refusal::Busy(problem)) => SessionEvent::Skipped(problem),
            Err(Refusal::Failed(problem)) => SessionEvent::Failed(problem),
        };
        (self.report)(refusal);
        None
    }

    fn run_once(&mut self, work: &mut Work) {
        let Some(KeptSource {
            mut source,
            run_start,
        }) = self.source_for_run(work)
        else {
            return;
        };
        let method = source.method();
        let start = run_start.unwrap_or_else(|| self.now(work, &method));
        (self.report)(SessionEvent::Opened {
            method: method.clone(),
            problems: source.problems(),
        });
        let mut opened = Map::default();
        let ending = self.drain(&mut *source, work, start.instant, &mut opened);
        let goes_on =
            ending == Ending::OnTime && is_continuous(&work.assignment) && source.is_whole();
        let is_kept = goes_on || source.keeps_its_place();
        if !is_kept {
            source.stop();
        }
        let end = self.now(work, &method);
        let mut run = source.end_run(&mut work.tasks, work.assignment.run_memory);
        run.opened = opened;
        run.finished.overhead = source.overhead();
        describe_times(
            &mut run.finished,
            work.last_reading.as_deref(),
            &start,
            &end,
        );
        let time = &mut run.finished.time;
        time.lost = time.duration.min(time.lost + run.time_off);
        if ending == Ending::OverBudget {
            run.finished.dropped.add("cpu_budget", 1);
            run.finished.problems.push(Problem::degraded(
                "the last run ended early, having used its CPU budget",
                "raise `cpu_budget`, or narrow the session",
            ));
        }
        work.last_reading = end.reading.clone();
        if is_kept {
            work.kept = Some(KeptSource {
                source,
                run_start: goes_on.then_some(end),
            });
        } else {
            drop(source);
        }
        self.namer.name(run, work.assignment.symbol_depth());
    }

    /// Polls the source until the run is over, and has each module opened when it is first hit.
    fn drain(
        &mut self,
        source: &mut dyn SampleSource,
        work: &mut Work,
        started: Instant,
        opened: &mut Map<ModuleId, Vec<Module>>,
    ) -> Ending {
        let duration = work.assignment.settings.duration();
        let budget_share = work.assignment.settings.cpu_budget();
        let thread_time_before = thread_time();
        let mut next_check = Duration::ZERO;
        loop {
            if self.is_interrupted(work) {
                return Ending::NewOrder;
            }
            let mut interval = source.poll_interval();
            if let Some(left) = duration.checked_sub(started.elapsed()) {
                interval = interval.min(left);
                self.heartbeat.beat();
            } else if !is_continuous(&work.assignment) || self.namer.is_idle() {
                // A continuous session leaves no gap while the run before waits for names. Its run grows longer.
                return Ending::OnTime;
            }
            let descriptors = source.wakeups().into_iter().chain([self.bell.fd()]);
            if wait(descriptors, interval) {
                self.bell.silence();
            }
            source.poll(&mut work.tasks);
            for id in work.tasks.tables.take_newly_hit() {
                let module = work.tasks.tables.module(id);
                opened.insert(id, module.open(&self.store, work.assignment.symbol_depth()));
            }
            // The thread's clock takes a system call to read, and the budget cannot be spent faster than time passes.
            if started.elapsed() >= next_check {
                let budget = duration.max(started.elapsed()).mul_f64(budget_share);
                let spent = thread_time() - thread_time_before;
                let Some(left) = budget.max(LEAST_BUDGET).checked_sub(spent) else {
                    return Ending::OverBudget;
                };
                next_check = started.elapsed() + left;
            }
        }
    }
}

fn is_continuous(assignment: &Assignment) -> bool {
    assignment.settings.duration() == assignment.settings.every()
}

/// Fills in when a run took place, and how the cgroups' clocks grew before and during it.
fn describe_times(run: &mut FinishedRun, previous: Option<&Reading>, start: &Moment, end: &Moment) {
    run.time.start = start.wall;
    run.time.duration = end.instant - start.instant;
    run.time.lost = run.time.lost.min(run.time.duration);
    if let (Some(start), Some(end)) = (&start.reading, &end.reading) {
        run.cgroup_times = clocks::cgroup_times(previous, start, end);
    }
    if run.time.lost > run.time.duration.mul_f64(TOLERATED_LOSS) {
        run.problems.push(Problem::degraded(
            "samples were lost for part of the last run, since the buffers were not drained in time",
            "give the agent more CPU time, or sample less often",
        ));
    }
}
