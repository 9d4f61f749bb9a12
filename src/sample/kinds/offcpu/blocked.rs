//! The stack of a thread that blocks: without the scheduler, and through the C library to the code that called it.
//!
//! The C library often has no frame pointers, so their chain skips its caller. A sample therefore also holds each word
//! near the top of the user stack that points into code. Once the library's file is read, its unwind table picks the
//! words that are return addresses.

use crate::model::Map;
use crate::sample::naming::{NamedLocations, ResolvedStack};
use crate::symbols::Return;
use crate::tasks::{Location, ModuleId};

/// The offset that stands for arm64's link register.
pub const LINK_REGISTER: u64 = u64::MAX;
const SCHEDULER: [&str; 4] = ["schedule", "__schedule", "io_schedule", "preempt_schedule"];

/// What follows the chain for one word: its offset from the stack pointer, and the call that it would return to.
pub fn stack_word(offset: u64, call: Location) -> [Location; 2] {
    [
        Location {
            module: ModuleId::MARK,
            offset,
        },
        call,
    ]
}

/// Every location in a C library, with where it keeps its return address.
type Returns = Map<Location, Option<Return>>;

/// The callers of a location in the C library, up to the first outside it.
struct LibraryCallers {
    callers: Vec<Location>,
    /// Whether the frame-pointer chain goes on from them with no frame missing.
    reach_the_chain: bool,
}

fn library_callers(
    mut location: Location,
    words: &[[Location; 2]],
    returns: &Returns,
) -> LibraryCallers {
    let mut callers = Vec::new();
    let mut stack_pointer = 0u64;
    let reach_the_chain = loop {
        let Some(rule) = returns
            .get(&location)
            .filter(|_| callers.len() <= words.len())
        else {
            break true;
        };
        let (offset, frame) = match *rule {
            Some(Return::OnStack { offset, frame }) => {
                (stack_pointer.saturating_add(offset), frame)
            }
            Some(Return::InRegister { frame }) if callers.is_empty() => (LINK_REGISTER, frame),
            other => break other == Some(Return::InChain),
        };
        let Some([_, caller]) = words.iter().find(|[mark, _]| mark.offset == offset) else {
            break false;
        };
        location = *caller;
        stack_pointer = stack_pointer.saturating_add(frame);
        callers.push(location);
    };
    LibraryCallers {
        callers,
        reach_the_chain,
    }
}

/// The time counts for the C library's caller where that is certain, and else for the kernel's.
fn resolve_with(
    sampled: &[Location],
    returns: &Returns,
    is_scheduler: impl Fn(&Location) -> bool,
) -> ResolvedStack {
    let first_word = sampled
        .iter()
        .position(|location| location.module == ModuleId::MARK);
    let (chain, words) = sampled.split_at(first_word.unwrap_or(sampled.len()));
    // The outermost frame stays, so that the stack is never empty.
    let inner = &chain[..chain.len().saturating_sub(1)];
    let scheduler = inner
        .iter()
        .rposition(|location| location.module == ModuleId::KERNEL && is_scheduler(location));
    let mut locations = chain[scheduler.map_or(0, |index| index + 1)..].to_vec();
    let Some(user) = locations
        .iter()
        .position(|location| location.module != ModuleId::KERNEL)
    else {
        let own = locations.first().copied().unwrap_or(Location::UNKNOWN);
        return ResolvedStack { locations, own };
    };
    let found = library_callers(locations[user], words.as_chunks().0, returns);
    // The chain may have some of these callers too.
    let mut in_chain = locations[user + 1..].iter().take(found.callers.len());
    let last_shared = in_chain.position(|location| Some(location) == found.callers.last());
    let shared = last_shared.map_or(0, |index| index + 1);
    locations.splice(user + 1..user + 1 + shared, found.callers);
    let outside_library = locations[user..]
        .iter()
        .find(|location| !returns.contains_key(location));
    let own = match outside_library {
        Some(caller) if found.reach_the_chain => *caller,
        _ => locations[user],
    };
    ResolvedStack { locations, own }
}

pub fn resolve(sampled: &[Location], named: &NamedLocations) -> ResolvedStack {
    resolve_with(sampled, &named.returns, |location| {
        let name = named
            .function(location)
            .map_or("", |function| &function.name);
        SCHEDULER.contains(&name) || name.contains("sched_switch")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_word_is_passed_over_and_a_missing_one_names_no_caller() {
        let [schedule, sleep] = [1, 2].map(|offset| Location {
            module: ModuleId::KERNEL,
            offset,
        });
        let [call, wrapper, stale, caller, main] = [1, 2, 3, 4, 5].map(|offset| Location {
            module: ModuleId(9),
            offset,
        });
        let on_stack = |offset, frame| Some(Return::OnStack { offset, frame });
        let returns = Returns::from_iter([(call, on_stack(40, 48)), (wrapper, on_stack(8, 16))]);
        let sampled = [
            &[schedule, sleep, call, main][..],
            &stack_word(8, stale),
            &stack_word(40, wrapper),
            &stack_word(56, caller),
        ]
        .concat();
        let resolve = |sampled| resolve_with(sampled, &returns, |location| *location == schedule);
        let whole = resolve(&sampled);
        assert_eq!(whole.locations, [sleep, call, wrapper, caller, main]);
        assert_eq!(whole.own, caller);
        let cut = resolve(&sampled[..6]);
        assert_eq!(cut.locations, [sleep, call, main]);
        assert_eq!(cut.own, call);
    }
}
