//! IBS and PEBS name the very instruction that they sampled, but the callers are those of the interrupt that came
//! some hundred instructions later.

use crate::model::{Function, Weights};
use crate::sample::named_locations::NamedLocations;
use crate::sample::naming::ResolvedStack;
use crate::tasks::{Location, ModuleId};

/// `stack` is the sampled instruction, and then the interrupt's chain. The callers are kept if the two are in one function.
pub fn keep_agreeing_callers(
    stack: &[Location],
    _: &Weights,
    named: &NamedLocations,
) -> ResolvedStack {
    let own = stack[0];
    let mut chain = &stack[1..];
    if own.module != ModuleId::KERNEL {
        // The interrupt may have come after a system call began.
        let in_kernel = chain
            .iter()
            .take_while(|frame| frame.module == ModuleId::KERNEL);
        chain = &chain[in_kernel.count()..];
    }
    let function_of = |location: &Location| {
        named
            .function(location)
            .filter(|function| &*function.name != Function::UNKNOWN)
    };
    let agrees = |interrupted: &Location| {
        *interrupted == own
            || (function_of(&own).is_some() && function_of(&own) == function_of(interrupted))
    };
    let callers = match chain {
        _ if stack.len() == 1 => &[],
        [interrupted, callers @ ..] if agrees(interrupted) => callers,
        _ => &[Location::GAP][..],
    };
    ResolvedStack {
        locations: [&[own], callers].concat(),
        own,
        reason: None,
    }
}
