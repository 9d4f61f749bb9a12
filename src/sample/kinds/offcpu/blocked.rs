//! The stack of a thread that blocks: without the scheduler's frames, and with the frame that its time counts for.

use super::UNINTERRUPTIBLE;
use super::reasons::{BlockedThread, reason};
use crate::model::{
    Family, Function, Labels, Language, Map, Measure, StackSamples, Value, Weights,
};
use crate::sample::named_locations::NamedLocations;
use crate::sample::naming::ResolvedStack;
use crate::sample::tally::WEIGHT;
use crate::tasks::{Location, ModuleId};

const SCHEDULER: [&str; 4] = ["schedule", "__schedule", "io_schedule", "preempt_schedule"];
/// How the file names of glibc and musl begin.
const C_LIBRARIES: [&str; 4] = ["libc.so", "libc-", "libpthread", "ld-musl-"];

fn is_scheduler(function: &Function) -> bool {
    SCHEDULER.contains(&&*function.name) || function.name.contains("sched_switch")
}

fn is_in_c_library(function: &Function) -> bool {
    C_LIBRARIES
        .iter()
        .any(|start| function.module.starts_with(start))
}

/// The time counts for the function that entered the kernel. Frame pointers may skip that function's caller.
pub fn for_kernel_entry(
    sampled: &[Location],
    weights: &Weights,
    named: &NamedLocations,
) -> ResolvedStack {
    let is_kernel = |location: &Location| location.module == ModuleId::KERNEL;
    // The outermost frame stays, so that the stack is never empty.
    let inner = &sampled[..sampled.len().saturating_sub(1)];
    let scheduler = inner.iter().rposition(|location| {
        is_kernel(location) && named.function(location).is_some_and(is_scheduler)
    });
    let locations = sampled[scheduler.map_or(0, |index| index + 1)..].to_vec();
    let mut code = locations.iter().filter(|one| **one != Location::GAP);
    let own = code.find(|location| !is_kernel(location));
    let names_in = |in_kernel: bool| {
        let those = sampled
            .iter()
            .filter(|location| is_kernel(location) == in_kernel);
        Vec::from_iter(those.filter_map(|location| Some(&*named.function(location)?.name)))
    };
    let user_code = sampled.iter().filter(|location| !is_kernel(location));
    let mut functions = user_code.filter_map(|location| named.function(location));
    let library_caller = functions.find(|function| !is_in_c_library(function));
    let in_python = library_caller.filter(|function| function.module == Language::Python.module());
    let thread = BlockedThread {
        kernel: &names_in(true),
        user: &names_in(false),
        python_function: in_python.map(|function| &*function.name),
        is_uninterruptible: weights[UNINTERRUPTIBLE] > weights[WEIGHT] / 2,
    };
    ResolvedStack {
        reason: Some(reason(&thread)),
        own: *own.or(locations.first()).unwrap_or(&Location::UNKNOWN),
        locations,
    }
}

/// The time counts for a runtime's innermost function, since the runtime's own code does the waiting for all of them.
/// Without one, it counts for the function that called the C library, if the stack reaches it.
pub fn for_library_caller(
    sampled: &[Location],
    weights: &Weights,
    named: &NamedLocations,
) -> ResolvedStack {
    let mut resolved = for_kernel_entry(sampled, weights, named);
    let caller = resolved.locations.iter().find(|location| {
        ![ModuleId::KERNEL, ModuleId::GAP].contains(&location.module)
            && !named.function(location).is_some_and(is_in_c_library)
    });
    let mut locations = resolved.locations.iter();
    let in_runtime = locations.find(|location| location.module == ModuleId::RUNTIME);
    resolved.own = in_runtime.or(caller).copied().unwrap_or(resolved.own);
    resolved
}

pub fn time_by_reason(stacks: &[StackSamples]) -> Vec<Measure> {
    let mut nanoseconds = Map::<_, f64>::default();
    for samples in stacks {
        if let Some(reason) = samples.reason {
            *nanoseconds.entry((samples.owner, reason)).or_default() +=
                samples.weights[WEIGHT] as f64;
        }
    }
    let mut measures = Vec::new();
    for ((owner, reason), nanoseconds) in nanoseconds {
        measures.push(Measure {
            owner: Some(owner),
            victim: None,
            family: Family::OffcpuSeconds,
            labels: Labels::new(&[("reason", reason.into())]),
            value: Value::Number(nanoseconds / 1e9),
        });
    }
    measures
}
