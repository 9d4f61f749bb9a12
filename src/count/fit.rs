//! Trial runs. That a group opens proves nothing: only running does.

use std::hint::black_box;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{PERF_COUNT_HW_INSTRUCTIONS, PERF_TYPE_HARDWARE};

use super::perf_group::PerfGroup;
use crate::events::Home;
use crate::kernel::{Node, Target};
use crate::model::{Attr, CpuId, Flag, Problem, State};
use crate::syntax::CpuList;

/// Long enough for a turn among dozens of other groups.
pub const TRIAL: Duration = Duration::from_millis(250);
const TRIAL_POLL: Duration = Duration::from_millis(2);
const OWN_THREAD: Target = Target::Thread(0, None);

#[derive(Clone, Debug)]
pub struct Counter {
    /// Which of the group's events it counts.
    pub event: usize,
    pub attr: Attr,
    /// What one count is worth in the event's unit.
    pub scale: f64,
}

/// Those of a configured group's counters that are opened as one perf group.
#[derive(Clone, Debug)]
pub struct Part {
    pub counters: Vec<Counter>,
    pub home: Home,
    /// The CPUs to open it on, if not all.
    pub cpus: Option<CpuList>,
}

/// A counter that does not run even alone.
pub struct Refusal {
    pub counter: Counter,
    /// Where it was tried: on a CPU, or else in the agent's own thread.
    pub cpu: Option<CpuId>,
    pub problem: Problem,
}

impl Part {
    pub fn attrs(&self) -> impl Iterator<Item = Attr> {
        self.counters.iter().map(|counter| counter.attr)
    }

    pub fn is_hardware(&self) -> bool {
        self.attrs().any(|attr| attr.is_hardware())
    }

    pub fn is_uncore(&self) -> bool {
        matches!(self.home, Home::Uncore { .. })
    }

    /// The name of its PMU, if it is tied to one.
    pub fn pmu(&self) -> Option<&str> {
        match &self.home {
            Home::Anywhere => None,
            Home::Cores { pmu, .. } | Home::Uncore { pmu, .. } => Some(pmu),
        }
    }

    pub fn runs_on(&self, cpu: CpuId) -> bool {
        self.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
    }

    pub fn explain(&self, node: &Node, error: &std::io::Error) -> Problem {
        node.explain(&self.counters[0].attr, error)
    }
}

/// Calls `done` until it says yes or the trial's time is up.
pub fn within_trial(mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() > TRIAL {
            return false;
        }
        std::thread::sleep(TRIAL_POLL);
    }
    true
}

pub fn starved(node: &Node) -> Problem {
    let remedy = if node.host.sysctl("nmi_watchdog") == Some(1) {
        "the NMI watchdog holds a counter, which `sysctl kernel.nmi_watchdog=0` frees; other tools may pin more"
    } else {
        "stop the tools that pin counters"
    };
    Problem::new(State::Failed, "it opens but never gets a counter", remedy)
}

/// A trial runs on a CPU, or else in the agent's own thread.
pub fn trial_target(cpu: Option<CpuId>) -> Target<'static> {
    cpu.map_or(OWN_THREAD, Target::Cpu)
}

fn trial(node: &Node, counters: &[Counter], cpu: Option<CpuId>) -> Result<(), Problem> {
    let attrs = counters.iter().map(|counter| counter.attr);
    let mut group = PerfGroup::open(&*node.kernel, attrs, trial_target(cpu))
        .map_err(|error| node.explain(&counters[0].attr, &error))?;
    if within_trial(|| group.delta().ran > 0) {
        Ok(())
    } else {
        Err(starved(node))
    }
}

/// Splits a part into parts that run, in order. What does not run even alone goes to `refusals`.
pub fn fit(node: &Node, part: Part, cpu: Option<CpuId>, refusals: &mut Vec<Refusal>) -> Vec<Part> {
    if trial(node, &part.counters, cpu).is_ok() {
        return vec![part];
    }
    let mut parts: Vec<Part> = Vec::new();
    for counter in part.counters {
        if let Some(last) = parts.last_mut() {
            last.counters.push(counter.clone());
            if trial(node, &last.counters, cpu).is_ok() {
                continue;
            }
            last.counters.pop();
        }
        match trial(node, std::slice::from_ref(&counter), cpu) {
            Ok(()) => parts.push(Part {
                counters: vec![counter],
                home: part.home.clone(),
                cpus: part.cpus.clone(),
            }),
            Err(problem) => refusals.push(Refusal {
                counter,
                cpu,
                problem,
            }),
        }
    }
    parts
}

/// Some virtual PMUs run but count almost nothing. A loop of known length shows it.
pub fn self_test(node: &Node) -> Result<(), Problem> {
    const ROUNDS: u64 = 300_000;
    let attr = Attr::new(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS.into())
        .with(&[Flag::ExcludeKernel, Flag::ExcludeHv]);
    let Ok(mut group) = PerfGroup::open(&*node.kernel, [attr], OWN_THREAD) else {
        return Ok(());
    };
    for round in 0..ROUNDS {
        black_box(round);
    }
    let delta = group.delta();
    // A round is at least one instruction. A counter that had only part of the time says nothing.
    if delta.ran > 0 && delta.missed == 0 && delta.counts[0] < ROUNDS {
        return Err(Problem::unsupported(
            "the PMU fails its self-test: it counts fewer instructions than a known loop runs",
            "use an instance type or hypervisor whose virtual PMU works",
        ));
    }
    Ok(())
}
