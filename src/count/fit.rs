//! Trial runs. That a group opens proves nothing: only running does.

use std::hint::black_box;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{PERF_COUNT_HW_INSTRUCTIONS, PERF_TYPE_HARDWARE};

use super::perf_group::PerfGroup;
use crate::events::Home;
use crate::kernel::{Node, Target};
use crate::model::{Attr, Flag, Problem, State};
use crate::syntax::CpuList;

/// Long enough for a turn among dozens of other groups.
pub const TRIAL: Duration = Duration::from_millis(250);

#[derive(Clone, Debug)]
pub struct Counter {
    /// Which of the group's events it counts.
    pub event: usize,
    pub attr: Attr,
    pub scale: f64,
}

/// Counters that are opened as one perf group.
#[derive(Clone, Debug)]
pub struct Part {
    pub counters: Vec<Counter>,
    pub home: Home,
    /// The CPUs to open it on, if not all.
    pub cpus: Option<CpuList>,
}

impl Part {
    pub fn attrs(&self) -> impl Iterator<Item = Attr> {
        self.counters.iter().map(|counter| counter.attr)
    }

    pub fn is_hardware(&self) -> bool {
        self.attrs().any(|attr| attr.is_hardware())
    }

    pub fn runs_on(&self, cpu: crate::model::CpuId) -> bool {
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
        std::thread::sleep(Duration::from_millis(2));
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

fn trial(node: &Node, counters: &[Counter], target: Target) -> Result<(), Problem> {
    let opened = PerfGroup::open(
        &*node.kernel,
        counters.iter().map(|counter| counter.attr),
        target,
    );
    let mut group = opened.map_err(|error| node.explain(&counters[0].attr, &error))?;
    if within_trial(|| group.delta().ran > 0) {
        Ok(())
    } else {
        Err(starved(node))
    }
}

/// Splits a part into parts that run, in order. What does not run even alone goes to `refused`.
pub fn fit(
    node: &Node,
    part: Part,
    target: Target,
    refused: &mut Vec<(Counter, Problem)>,
) -> Vec<Part> {
    if trial(node, &part.counters, target).is_ok() {
        return vec![part];
    }
    let mut parts: Vec<Part> = Vec::new();
    for counter in part.counters {
        let alone = vec![counter.clone()];
        match parts.last_mut() {
            Some(last) if trial(node, &[&last.counters[..], &alone].concat(), target).is_ok() => {
                last.counters.push(counter)
            }
            _ => match trial(node, &alone, target) {
                Ok(()) => parts.push(Part {
                    counters: alone,
                    home: part.home.clone(),
                    cpus: part.cpus.clone(),
                }),
                Err(problem) => refused.push((counter, problem)),
            },
        }
    }
    parts
}

/// Some virtual PMUs run but count almost nothing. A loop of known length shows it.
pub fn self_test(node: &Node) -> Result<(), Problem> {
    const ROUNDS: u64 = 300_000;
    let attr = Attr::new(PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS.into())
        .with(&[Flag::ExcludeKernel, Flag::ExcludeHv]);
    let Ok(mut group) = PerfGroup::open(&*node.kernel, [attr], Target::Thread(0, None)) else {
        return Ok(());
    };
    (0..ROUNDS).for_each(|round| _ = black_box(round));
    let delta = group.delta();
    // A round is at least one instruction. A counter that had only part of the time says nothing.
    if delta.ran > 0 && delta.missed == 0 && delta.counts[0] < ROUNDS {
        let cause =
            "the PMU fails its self-test: it counts fewer instructions than a known loop runs";
        return Err(Problem::unsupported(
            cause,
            "use an instance type or hypervisor whose virtual PMU works",
        ));
    }
    Ok(())
}
