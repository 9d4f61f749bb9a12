//! The stack of a thread that blocks: without the scheduler, and through the C library to the code that called it.
//!
//! The C library often has no frame pointers, so their chain skips its caller. A sample therefore also holds each word
//! near the top of the user stack that points into code. Once the library's file is read, its unwind table picks the
//! words that are return addresses.

use super::space::{KERNEL, STACK_WORD, Spot};
use crate::model::Map;
use crate::symbols::Return;

/// The offset that stands for arm64's link register.
pub const LINK_REGISTER: u64 = u64::MAX;

/// What follows the chain for one word: its offset from the stack pointer, and the call that it would return to.
pub fn stack_word(offset: u64, call: Spot) -> [Spot; 2] {
    [
        Spot {
            place: STACK_WORD,
            offset,
        },
        call,
    ]
}

/// Every spot in a C library, with its rule if it has one.
pub type Rules = Map<Spot, Option<Return>>;

/// The callers of a spot in the C library, up to the first outside it. The flag says that the chain goes on from them.
fn unwind(mut spot: Spot, words: &[[Spot; 2]], rules: &Rules) -> (Vec<Spot>, bool) {
    let (mut callers, mut top) = (Vec::new(), 0u64);
    while let Some(rule) = rules.get(&spot).filter(|_| callers.len() <= words.len()) {
        let (offset, frame) = match *rule {
            Some(Return::OnStack { offset, frame }) => (top.saturating_add(offset), frame),
            Some(Return::InRegister { frame }) if callers.is_empty() => (LINK_REGISTER, frame),
            other => return (callers, other == Some(Return::InChain)),
        };
        let Some([_, caller]) = words.iter().find(|word| word[0].offset == offset) else {
            return (callers, false);
        };
        (spot, top) = (*caller, top.saturating_add(frame));
        callers.push(spot);
    }
    (callers, true)
}

/// The frames, and the one that the time counts for: the C library's caller where that is certain, else the kernel's.
pub fn resolve(
    sampled: &[Spot],
    rules: &Rules,
    is_scheduler: impl Fn(&Spot) -> bool,
) -> (Vec<Spot>, Spot) {
    let (chain, words) = sampled.split_at(
        sampled
            .iter()
            .position(|spot| spot.place == STACK_WORD)
            .unwrap_or(sampled.len()),
    );
    let start = chain
        .iter()
        .take(chain.len().saturating_sub(1))
        .rposition(|spot| spot.place == KERNEL && is_scheduler(spot));
    let mut stack = chain[start.map_or(0, |at| at + 1)..].to_vec();
    let Some(user) = stack.iter().position(|spot| spot.place != KERNEL) else {
        return (
            stack.clone(),
            stack.first().copied().unwrap_or(Spot::UNKNOWN),
        );
    };
    let (callers, certain) = unwind(stack[user], words.as_chunks().0, rules);
    let shared = callers
        .last()
        .and_then(|last| {
            stack[user + 1..]
                .iter()
                .take(callers.len())
                .position(|spot| spot == last)
        })
        .map_or(0, |at| at + 1);
    stack.splice(user + 1..user + 1 + shared, callers);
    let own = stack[user..]
        .iter()
        .copied()
        .find(|spot| certain && !rules.contains_key(spot))
        .unwrap_or(stack[user]);
    (stack, own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_word_is_passed_over_and_a_missing_one_names_no_caller() {
        let [schedule, sleep] = [1, 2].map(|offset| Spot {
            place: KERNEL,
            offset,
        });
        let [call, wrapper, stale, caller, main] =
            [1, 2, 3, 4, 5].map(|offset| Spot { place: 9, offset });
        let rules = Rules::from_iter([
            (
                call,
                Some(Return::OnStack {
                    offset: 40,
                    frame: 48,
                }),
            ),
            (
                wrapper,
                Some(Return::OnStack {
                    offset: 8,
                    frame: 16,
                }),
            ),
        ]);
        let sampled = [
            &[schedule, sleep, call, main][..],
            &stack_word(8, stale),
            &stack_word(40, wrapper),
            &stack_word(56, caller),
        ]
        .concat();
        assert_eq!(
            resolve(&sampled, &rules, |spot| *spot == schedule),
            (vec![sleep, call, wrapper, caller, main], caller)
        );
        assert_eq!(
            resolve(&sampled[..6], &rules, |spot| *spot == schedule),
            (vec![sleep, call, main], call)
        );
    }
}
