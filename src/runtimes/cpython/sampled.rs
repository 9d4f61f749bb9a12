//! What a sample itself shows of one call of the interpreter's loop.
//!
//! The loop keeps pointers into the bytecode that it runs, wherever the compiler chose. Its stack frame also has stale
//! ones, from functions that have returned. So each pointer is a vote, and those in registers count most.

use std::rc::Rc;

use super::code::{Code, Codes};
use super::join::Position;
use crate::model::Arch;
use crate::runtimes::memory::Memory;
use crate::unwind::{Frame, Stack};

/// No build's loop has a larger stack frame, in words.
const MAX_FRAME_WORDS: u64 = 128;
/// How many words around the end of a loop's frame are searched for the function object that was called.
const SEARCHED_CALLER_WORDS: u64 = 96;
const REGISTER_VOTES: u32 = 8;
/// The loop stores the start of the bytecode whenever it changes functions, and other places only now and then.
const START_VOTES: u32 = 2;
const SLOT_VOTES: u32 = 1;
const LEAST_VOTES: u32 = 2;

pub struct Loop {
    /// Its place in the sample's stack.
    pub depth: usize,
    pub frame: Frame,
    /// `None` if the walk did not get there.
    pub caller: Option<Frame>,
    /// It may have been interrupted while it began or ended.
    pub is_innermost: bool,
}

struct Candidate {
    code: Rc<Code>,
    votes: u32,
    line: Option<u32>,
}

impl Candidate {
    /// Counts a word if it points into its bytecode.
    fn count(&mut self, word: u64, votes: u32) {
        if !self.code.holds(word) {
            return;
        }
        if word == self.code.bytecode().start {
            self.votes += votes.max(START_VOTES);
        } else {
            self.votes += votes;
            // The word points past the instruction that runs.
            self.line = self.line.or(self.code.line_at(word - 2));
        }
    }
}

#[derive(Default)]
struct Candidates(Vec<Candidate>);

impl Candidates {
    fn add(&mut self, code: Option<Rc<Code>>, votes: u32) {
        let Some(code) = code else { return };
        match self.0.iter_mut().find(|other| other.code.id == code.id) {
            Some(known) => known.votes += votes,
            None => self.0.push(Candidate {
                code,
                votes,
                line: None,
            }),
        }
    }

    /// `None` if two are level, or none has enough votes.
    fn winner(mut self) -> Option<Position> {
        self.0.sort_by_key(|candidate| candidate.votes);
        let Candidate { code, votes, line } = self.0.pop()?;
        let is_clear = self.0.last().is_none_or(|second| second.votes < votes);
        (is_clear && votes >= LEAST_VOTES).then_some(Position { code, line })
    }
}

fn words_from(start: u64, count: u64, stack: &Stack) -> impl Iterator<Item = u64> {
    (0..count).map_while(move |index| stack.copy.word(start.wrapping_add(8 * index)))
}

impl Loop {
    fn frame_end(&self, stack: &Stack) -> Option<u64> {
        self.caller?.get(stack.abi.stack_pointer)
    }

    /// The words of its stack frame, without the registers that it saved for its caller.
    fn slots(&self, stack: &Stack) -> impl Iterator<Item = u64> {
        let start = self.frame.get(stack.abi.stack_pointer).unwrap_or(0);
        let words = self
            .frame_end(stack)
            .map_or(0, |end| end.saturating_sub(start) / 8);
        // arm64 keeps those at the bottom of a frame, and x86-64 at the top.
        let saved = stack.abi.saved.len() as u64;
        let skipped = if stack.abi.arch == Arch::Arm64 {
            saved
        } else {
            0
        };
        let count = MAX_FRAME_WORDS.min(words.saturating_sub(saved));
        words_from(start.wrapping_add(8 * skipped), count, stack)
    }

    /// The registers that a call preserves. The others may be left over from the function before.
    fn registers(&self, stack: &Stack) -> impl Iterator<Item = u64> {
        let saved = stack.abi.saved.iter();
        saved.filter_map(|register| {
            let value = self.frame.get(*register)?;
            // Until the loop has set a register, it has what the loop before had in it.
            let inherited = self.caller.filter(|_| self.is_innermost);
            (inherited.and_then(|caller| caller.get(*register)) != Some(value)).then_some(value)
        })
    }

    /// All that it has in its preserved registers and its stack frame.
    pub fn all_words(&self, stack: &Stack) -> impl Iterator<Item = u64> {
        let registers = stack.abi.saved.iter();
        registers
            .filter_map(|register| self.frame.get(*register))
            .chain(self.slots(stack))
    }

    /// The words in which the C functions that called it may have the function object.
    pub fn words_of_callers(&self, stack: &Stack) -> impl Iterator<Item = u64> {
        let saved_bytes = 8 * stack.abi.saved.len() as u64;
        let start = self
            .frame_end(stack)
            .unwrap_or(0)
            .saturating_sub(saved_bytes);
        words_from(start, SEARCHED_CALLER_WORDS, stack)
    }

    /// From 3.11 on, bytecode lies within its code object.
    fn codes_by_bytecode(
        &self,
        late: Option<u64>,
        codes: &mut Codes,
        stack: &Stack,
        memory: &mut Memory,
    ) -> Candidates {
        let mut candidates = Candidates::default();
        for word in self.registers(stack) {
            candidates.add(codes.known_by_bytecode(memory, word), 0);
        }
        if candidates.0.len() == 1 {
            return candidates;
        }
        let has_none_in_registers = candidates.0.is_empty();
        let mut has_late_start = false;
        for word in self.slots(stack) {
            let code = codes.known_by_bytecode(memory, word);
            has_late_start |= code
                .as_ref()
                .is_some_and(|code| Some(code.id) == late && code.bytecode().start == word);
            candidates.add(code, 0);
        }
        // The search is dear, and a build that keeps the start of the bytecode in a slot has just shown its function.
        if has_none_in_registers && !has_late_start {
            for word in self.registers(stack) {
                candidates.add(codes.discover_by_bytecode(memory, word), 0);
            }
        }
        candidates
    }

    /// Before that, functions with the same bytecode share it. Only a frame or a code object tells them apart.
    fn codes_by_object(&self, codes: &mut Codes, stack: &Stack, memory: &mut Memory) -> Candidates {
        let mut candidates = Candidates::default();
        for word in self.registers(stack) {
            candidates.add(codes.of_frame_or_code(memory, word), REGISTER_VOTES);
        }
        for word in self.slots(stack) {
            candidates.add(codes.known(memory, word), SLOT_VOTES);
        }
        // A frame that was freed since may be another function's now.
        let words = || self.registers(stack).chain(self.slots(stack));
        candidates
            .0
            .retain(|one| words().any(|word| one.code.holds(word)));
        candidates
    }

    /// The function that it was running. `late` is the id of the code that its place had in the late read.
    pub fn position(
        &self,
        late: Option<u64>,
        codes: &mut Codes,
        stack: &Stack,
        memory: &mut Memory,
    ) -> Option<Position> {
        let mut candidates = if codes.have_bytecode_inline() {
            self.codes_by_bytecode(late, codes, stack, memory)
        } else {
            self.codes_by_object(codes, stack, memory)
        };
        for candidate in &mut candidates.0 {
            for word in self.registers(stack) {
                candidate.count(word, REGISTER_VOTES);
            }
            for word in self.slots(stack) {
                candidate.count(word, SLOT_VOTES);
            }
        }
        candidates.winner()
    }
}
