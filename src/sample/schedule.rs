//! One session's thread: it opens the events when a run is due, drains them, and hands the run over to be named.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::kinds::tscpu::Folder;
use super::kinds::{self, Setup};
use super::live::{Live, Refusal};
use super::namer::{Namer, Opened};
use super::naming::Named;
use super::publish::{Clocks, Publisher};
use super::run::{Feed, Run};
use crate::config::{Config, Session, SessionKind, SymbolDepth};
use crate::events::Resolver;
use crate::identity::Selection;
use crate::kernel::{Bell, Node, release_freed_memory, wait};
use crate::model::{Map, Problem, State, Text};

/// What a run may always spend, however short it is.
const LEAST_BUDGET: Duration = Duration::from_millis(20);

pub struct Controls {
    pub bell: Bell,
    pub stop: AtomicBool,
    pub paused: AtomicBool,
}

pub fn open(node: &Node, config: &Config, settings: &Session) -> Result<Box<dyn Feed>, Refusal> {
    let resolver = Resolver::new(&node.host, &config.event_files);
    Ok(
        match kinds::plan(&Setup {
            node,
            resolver: &resolver,
            settings,
        }) {
            Some(plan) => Box::new(Live::open(node, settings, plan?)?),
            None => Box::new(Folder::new(
                settings.path.as_ref().map_or("".as_ref(), |path| path),
                settings,
            )),
        },
    )
}

fn thread_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

/// The growth of each time. A cgroup that is new, or was made anew, began at zero.
fn growth(now: &Map<Text, Duration>, before: &Map<Text, Duration>) -> Map<Text, Duration> {
    now.iter()
        .map(|(path, time)| {
            (
                path.clone(),
                before
                    .get(path)
                    .and_then(|before| time.checked_sub(*before))
                    .unwrap_or(*time),
            )
        })
        .collect()
}

pub struct Schedule {
    pub node: Node,
    pub config: Config,
    pub settings: Session,
    pub publisher: Arc<Mutex<Publisher>>,
    pub namer: Namer,
    pub controls: Arc<Controls>,
}

/// What lasts from one run to the next.
#[derive(Default)]
struct Carried {
    feed: Option<Box<dyn Feed>>,
    cpu_times: Option<Map<Text, Duration>>,
    /// Each run that waits for its names holds a clone.
    unnamed: Arc<()>,
}

impl Carried {
    fn is_behind(&self) -> bool {
        Arc::strong_count(&self.unnamed) > 2
    }
}

impl Schedule {
    fn is_interrupted(&self) -> bool {
        self.controls.stop.load(Ordering::Relaxed) || self.controls.paused.load(Ordering::Relaxed)
    }

    fn sleep(&self, feed: Option<&dyn Feed>, time: Duration) {
        wait(
            feed.map(Feed::wakeups)
                .unwrap_or_default()
                .into_iter()
                .chain([self.controls.bell.fd()]),
            time,
        );
        self.controls.bell.silence();
    }

    fn times(&self, read: impl Fn(&str) -> Option<Duration>) -> Map<Text, Duration> {
        let selected = Selection::new(&self.config.cgroups, &self.settings.scope())
            .selected(&self.node.directory);
        selected
            .into_iter()
            .filter_map(|cgroup| Some((cgroup.path.clone(), read(&cgroup.path)?)))
            .collect()
    }

    /// Samples of some processes or CPUs say nothing of a cgroup's whole time.
    fn cpu_times(&self, feed: &dyn Feed) -> Option<Map<Text, Duration>> {
        let scope = self.settings.scope();
        (feed.style().cpu_time && scope.cpus.is_none() && scope.processes.is_empty()).then(|| {
            let mut times = self.times(|path| self.node.directory.tree.cpu_time(path));
            times.extend(
                self.node
                    .host
                    .busy_time()
                    .filter(|_| scope.cgroups.is_none())
                    .map(|time| ("/".into(), time)),
            );
            times
        })
    }

    fn throttled_times(&self) -> Map<Text, Duration> {
        if self.settings.kind == SessionKind::Runqueue {
            self.times(|path| self.node.directory.tree.throttled_time(path))
        } else {
            Map::default()
        }
    }

    fn depth(&self) -> SymbolDepth {
        self.settings.symbols.unwrap_or(self.config.symbols)
    }

    fn publish(&self, mut run: Run, clocks: Clocks, opened: Opened, token: Arc<()>) {
        if run.tally.cells.is_empty() && Arc::strong_count(&token) <= 2 {
            return self.publisher.lock().add(&run, Named::default(), &clocks);
        }
        let (publisher, depth) = (self.publisher.clone(), self.depth());
        self.namer.ask(move |store| {
            let opened = std::mem::take(&mut *opened.lock());
            match catch_unwind(AssertUnwindSafe(|| {
                Named::of(&mut run, opened, depth, store, Some(Duration::from_secs(2)))
            })) {
                Ok(named) => publisher.lock().add(&run, named, &clocks),
                Err(panic) => {
                    publisher.lock().idle(Some("failed"), panicked(), false);
                    std::panic::resume_unwind(panic);
                }
            }
            drop((run, token));
            release_freed_memory();
        });
    }

    /// Drains the feed until the end. Returns whether it got there within the CPU budget.
    fn drain(&self, feed: &mut dyn Feed, end: Instant, opened: &Opened) -> bool {
        let allowed = thread_time()
            + self
                .settings
                .duration()
                .mul_f64(self.settings.cpu_budget())
                .max(LEAST_BUDGET);
        while let Some(left) = end
            .checked_duration_since(Instant::now())
            .filter(|_| !self.is_interrupted())
        {
            self.sleep(Some(feed), left.min(feed.tick()));
            let places = feed.poll();
            if !places.is_empty() {
                self.namer.open(places, self.depth(), opened.clone());
            }
            if thread_time() > allowed {
                return false;
            }
        }
        true
    }

    fn run_once(&self, carried: &mut Carried) {
        if carried.feed.is_none() && carried.is_behind() {
            let problem = Problem::degraded(
                "a run was skipped, since the last two still wait for their names",
                "lengthen `every`, or use `symbols: elf`",
            );
            return self.publisher.lock().idle(Some("skipped"), problem, true);
        }
        let mut feed = match carried
            .feed
            .take()
            .map_or_else(|| open(&self.node, &self.config, &self.settings), Ok)
        {
            Ok(feed) => feed,
            Err(Refusal { problem, busy }) => {
                let result = if busy || problem.state == State::Unsupported {
                    "skipped"
                } else {
                    "failed"
                };
                carried.cpu_times.take_if(|_| !busy);
                return self.publisher.lock().idle(Some(result), problem, busy);
            }
        };
        let (started, start, throttled, opened) = (
            Instant::now(),
            SystemTime::now(),
            self.throttled_times(),
            Arc::default(),
        );
        let cpu_times = carried.cpu_times.take().or_else(|| self.cpu_times(&*feed));
        self.publisher.lock().opened(feed.style(), feed.problems());
        let mut within_budget = self.drain(&mut *feed, started + self.settings.duration(), &opened);
        let continuous = self.settings.duration() == self.settings.every();
        // A continuous session leaves no gap for slow names. Its run grows longer instead.
        while continuous && within_budget && carried.is_behind() && !self.is_interrupted() {
            within_budget = self.drain(
                &mut *feed,
                Instant::now() + self.settings.duration(),
                &opened,
            );
        }
        let goes_on = feed.keeps_its_place()
            || (continuous && within_budget && !self.is_interrupted() && feed.is_whole());
        if !goes_on {
            feed.stop();
        }
        let duration = started.elapsed();
        carried.cpu_times = self.cpu_times(&*feed);
        let cpu = carried
            .cpu_times
            .as_ref()
            .zip(cpu_times.as_ref())
            .map(|(now, before)| growth(now, before))
            .unwrap_or_default();
        let clocks = Clocks {
            cpu,
            throttled: growth(&self.throttled_times(), &throttled),
        };
        let mut run = Run {
            start,
            duration,
            ..feed.harvest()
        };
        if !within_budget {
            run.tally.drop("cpu_budget", 1);
            run.problems.push(Problem::degraded(
                "the last run ended early, having used its CPU budget",
                "raise `cpu_budget`, or narrow the session",
            ));
        }
        carried.feed = Some(feed).filter(|_| goes_on);
        self.publish(run, clocks, opened, carried.unnamed.clone());
    }

    pub fn run(self) {
        let (every, mut carried) = (self.settings.every(), Carried::default());
        let (mut slot, mut due) = (Instant::now(), Instant::now());
        while !self.controls.stop.load(Ordering::Relaxed) {
            if self.controls.paused.load(Ordering::Relaxed) {
                carried.feed.take_if(|feed| !feed.keeps_its_place());
                carried.cpu_times = None;
                self.publisher.lock().pause(true);
                self.sleep(None, Duration::from_secs(3600));
                self.publisher.lock().pause(false);
                (slot, due) = (Instant::now(), Instant::now());
            } else if let Some(left) = due.checked_duration_since(Instant::now()) {
                self.sleep(None, left);
            } else {
                if catch_unwind(AssertUnwindSafe(|| self.run_once(&mut carried))).is_err() {
                    self.publisher
                        .lock()
                        .idle(Some("failed"), panicked(), false);
                }
                // Each run starts at a random time within its slot, so that a fleet does not sample in step.
                slot = (slot + every).max(Instant::now());
                due = slot + (every - self.settings.duration()).mul_f64(fastrand::f64());
            }
        }
    }
}

fn panicked() -> Problem {
    Problem::new(
        State::Failed,
        "the last run was lost to a bug in the agent",
        "report the panic in the log",
    )
}
