//! `function`: how long calls of named functions take, by uprobes.
//!
//! An open probe traps whether or not its event is enabled. So the session rests by closing its probes.

mod calls;
mod probes;
mod targets;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use self::calls::Calls;
use self::probes::{Probes, probe_attr};
use self::targets::Targets;
use super::{Kind, Needs};
use crate::config::SessionKind;
use crate::kernel::{Node, Trial, monotonic_nanoseconds, open_probe};
use crate::model::{Attr, CpuId, Family, Labels, Map, Method, Overhead, Problem, State};
use crate::overhead::{Credit, Share};
use crate::sample::naming::UnnamedRun;
use crate::sample::plan::{Plan, Setup};
use crate::sample::source::SampleSource;
use crate::sample::tally::Tally;
use crate::tasks::Tasks;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const POLL_INTERVAL_WHILE_STARTING: Duration = Duration::from_millis(5);
/// The cost of a hit is measured with one event at its address, and with so many more.
const MORE_EVENTS: u32 = 8;

pub struct Function;

/// The kernel checks the capability before it looks for the file.
fn check_capability(node: &Node, attr: Attr) -> Result<(), Problem> {
    let Err(error) = open_probe(&*node.kernel, attr, c"/nonexistent", 0, 0) else {
        return Ok(());
    };
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT) => Ok(()),
        _ => Err(Function.explain(&error, node.explain(&attr, &error))),
    }
}

impl Kind for Function {
    fn word(&self) -> SessionKind {
        SessionKind::Function
    }

    fn needs(&self) -> Needs {
        Needs {
            code: false,
            every_record: true,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        let node = setup.node;
        let attr = probe_attr(&node.host)?;
        check_capability(node, attr)?;
        let mut problems = Vec::new();
        let mut cost_with = |events: u32| {
            node.event_cost(
                &Trial::Probe {
                    attr,
                    events: events as usize,
                },
                None,
                &mut problems,
            )
        };
        let (cost, crowded_cost) = (cost_with(1), cost_with(1 + MORE_EVENTS));
        problems.dedup();
        Ok(Plan::Source(Box::new(FunctionSource {
            name: setup.settings.name().into(),
            targets: Targets::new(setup),
            probes: Probes::new(node, attr),
            calls: Calls::new(setup.settings),
            tally: Tally::new(setup.run_memory),
            cost,
            cost_of_more_events: crowded_cost.saturating_sub(cost) / MORE_EVENTS,
            credits: Map::default(),
            share: node.overhead.join(),
            last_poll: Instant::now(),
            time_off: Duration::ZERO,
            state: SourceState::Probing,
            problems,
            node: node.clone(),
        })))
    }

    fn explain(&self, error: &io::Error, general: Problem) -> Problem {
        if error.kind() != io::ErrorKind::PermissionDenied {
            return general;
        }
        Problem::new(
            State::Denied,
            "permission denied: uprobes need CAP_SYS_ADMIN",
            "grant CAP_SYS_ADMIN; CAP_PERFMON is not enough for them",
        )
    }
}

#[derive(Clone, Copy, PartialEq)]
enum SourceState {
    Probing,
    Stopped,
}

struct FunctionSource {
    name: String,
    node: Node,
    targets: Targets,
    probes: Probes,
    calls: Calls,
    tally: Tally,
    /// Of a hit, and of each further event at its address. Every probed thread has one.
    cost: Duration,
    cost_of_more_events: Duration,
    credits: Map<Option<CpuId>, Credit>,
    share: Share,
    last_poll: Instant,
    /// The time in this run without any probe.
    time_off: Duration,
    state: SourceState,
    problems: Vec<Problem>,
}

impl FunctionSource {
    fn is_resting(&self) -> bool {
        self.node
            .overhead
            .is_resting(&self.name, monotonic_nanoseconds())
    }

    fn hit_cost(&self) -> Duration {
        self.cost + self.cost_of_more_events * self.probes.threads().saturating_sub(1) as u32
    }

    fn allowance(&self) -> f64 {
        let loads = self.credits.values().map(Credit::present_load);
        self.share.allowance(loads.fold(0.0, f64::max))
    }

    fn is_over_budget(&self) -> bool {
        let allowance = self.allowance();
        self.credits
            .values()
            .any(|credit| credit.debt(allowance) > 0.0)
    }

    /// Takes in the hits so far, and charges them.
    fn drain(&mut self, tasks: &mut Tasks) {
        let time = std::mem::replace(&mut self.last_poll, Instant::now()).elapsed();
        let is_off = self.probes.threads() == 0;
        if is_off {
            self.time_off += time;
        }
        let time = time.as_nanos() as f64;
        let rested = if is_off && self.is_resting() {
            time
        } else {
            0.0
        };
        let (cost, allowance) = (self.hit_cost().as_nanos() as f64, self.allowance());
        let drained_until = monotonic_nanoseconds();
        let hits = self
            .probes
            .drain(&mut self.calls, &mut self.targets, &mut self.tally);
        self.calls.pair_until(drained_until, tasks, &mut self.tally);
        for cpu in hits.keys() {
            self.credits.entry(*cpu).or_default();
        }
        for (cpu, credit) in &mut self.credits {
            let spent = cost * hits.get(cpu).copied().unwrap_or(0) as f64;
            credit.pass(time, spent.min(time), rested, allowance);
        }
    }

    /// Closing takes the kernel a while, in which the probes that are left still trap. That is charged too.
    fn close(&mut self, tasks: &mut Tasks) {
        let closing = Instant::now();
        self.probes.close_all();
        self.calls.pair_until(u64::MAX, tasks, &mut self.tally);
        self.calls.abandon(&mut self.tally);
        let (time, allowance) = (closing.elapsed().as_nanos() as f64, self.allowance());
        for credit in self.credits.values_mut() {
            credit.pass(time, credit.present_load() * time, time, allowance);
        }
        self.time_off += std::mem::replace(&mut self.last_poll, Instant::now()).elapsed();
        if self.is_over_budget() {
            let recoveries = self
                .credits
                .values()
                .map(|credit| credit.time_to_recover(allowance));
            let rest = recoveries.fold(0.0, f64::max) * (1.0 + fastrand::f64());
            self.node
                .overhead
                .rest_until(&self.name, monotonic_nanoseconds() + rest as u64);
        }
    }
}

impl SampleSource for FunctionSource {
    fn method(&self) -> Method {
        Method {
            kind: Function.word().word(),
            mechanism: "uprobe",
            event: "uprobe".into(),
            busiest: Some(24),
            ..Method::default()
        }
    }

    fn problems(&self) -> Vec<Problem> {
        let mut problems = self.problems.clone();
        problems.extend(
            self.targets
                .problems
                .iter()
                .chain(&self.probes.problem)
                .cloned(),
        );
        problems
    }

    fn overhead(&self) -> Option<Overhead> {
        let credits = || self.credits.values();
        let is_resting = self.is_resting();
        Some(Overhead {
            cost: self.hit_cost(),
            ratio: credits().map(Credit::mean_load).fold(0.0, f64::max),
            coverage: credits()
                .map(Credit::coverage)
                .reduce(f64::min)
                .unwrap_or(f64::from(!is_resting)),
            resting_cpus: if is_resting {
                self.node.host.online().0.len()
            } else {
                0
            },
        })
    }

    fn is_starting(&self) -> bool {
        self.targets.is_waiting()
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.probes.wakeups()
    }

    fn poll_interval(&self) -> Duration {
        if self.targets.is_waiting() {
            POLL_INTERVAL_WHILE_STARTING
        } else {
            POLL_INTERVAL
        }
    }

    /// Threads get their probes one at a time, so a hot function is found out while there are few to close.
    fn poll(&mut self, tasks: &mut Tasks) {
        self.drain(tasks);
        if self.state == SourceState::Stopped || self.is_resting() {
            return;
        }
        if self.targets.refresh() {
            self.probes
                .follow(&self.targets, &mut self.calls, &mut self.tally);
        }
        while !self.is_over_budget() && self.probes.open_next(&mut self.calls, &mut self.tally) {
            self.drain(tasks);
        }
        if self.is_over_budget() {
            self.close(tasks);
            self.targets.look_again();
        }
    }

    fn stop(&mut self) {
        self.state = SourceState::Stopped;
    }

    fn end_run(&mut self, tasks: &mut Tasks, run_memory: usize) -> UnnamedRun {
        self.drain(tasks);
        let time_off = std::mem::take(&mut self.time_off);
        if self.state == SourceState::Stopped {
            self.close(tasks);
        }
        let mut tally = std::mem::replace(&mut self.tally, Tally::new(run_memory));
        let measures = tally.take_measures(|slot| {
            let labels = Labels::new(&[("function", self.calls.name(slot)?)]);
            Some((Family::FunctionLatency, labels))
        });
        let mut run = UnnamedRun::new(self.method(), tally, &mut tasks.tables);
        run.finished.measures = measures;
        run.finished.problems.extend(self.problems());
        run.finished.problems.extend(self.calls.take_problems());
        run.finished.add_shortfall(tasks.end_run());
        run.time_off = time_off;
        // No open call holds an id.
        tasks.clear_tables();
        run
    }
}
