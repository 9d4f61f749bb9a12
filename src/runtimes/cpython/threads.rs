//! A thread's Python frames as they are now, a little after its sample.

use std::cmp::Reverse;

use super::code::{Code, Codes, NamePlace};
use super::join::{LateStack, Position};
use super::layout::{CurrentFrame, FIRST_ENTRY_OWNER, Instruction, Layout, LoopStart};
use crate::model::{Pid, Set};
use crate::runtimes::cache::Cache;
use crate::runtimes::memory::Memory;
use crate::unwind::MAX_DEPTH;

const MAX_INTERPRETERS: usize = 64;
const MAX_THREADS: usize = 4096;
const READS: usize = 3;
/// How many of a frame's values are searched for the function that it has called.
const SEARCHED_VALUES: u64 = 16;
/// From 3.14 on, a frame's pointer to its code may have a tag in these bits.
const TAG_BITS: u64 = 3;

pub struct Threads {
    layout: Layout,
    /// The address of `_PyRuntime`.
    runtime: u64,
    /// The address of each thread's `PyThreadState`.
    states: Cache<Pid, u64>,
}

/// What a sample has that tells its thread.
pub struct ThreadClues<'a> {
    pub tid: Pid,
    pub stack_pointer: u64,
    /// The registers and the stack frames of the interpreter's loops. They hold the address of the thread's state.
    pub words: &'a [u64],
}

impl Threads {
    pub fn new(layout: Layout, runtime: u64) -> Self {
        Self {
            layout,
            runtime,
            states: Cache::default(),
        }
    }

    fn all_states(&self, memory: &mut Memory) -> Set<u64> {
        let mut states = Set::default();
        let mut interpreter = memory.pointer(self.runtime + self.layout.first_interpreter);
        for _ in 0..MAX_INTERPRETERS {
            let Some(address) = interpreter else { break };
            let mut state = memory.pointer(address + self.layout.first_thread);
            while let Some(address) = state
                && states.len() < MAX_THREADS
                && states.insert(address)
            {
                state = memory.pointer(address + self.layout.next_thread);
            }
            interpreter = memory.pointer(address + self.layout.next_interpreter);
        }
        states
    }

    /// Thread ids are of no use: old versions lack them, and they are those of the process's own pid namespace.
    /// A stale word may be another thread's state, but the C library keeps a thread's `pthread_t` just above its stack.
    /// The first thread's lies elsewhere, and its state is the commonest.
    fn find_state(&self, memory: &mut Memory, clues: &ThreadClues) -> Option<u64> {
        let states = self.all_states(memory).into_iter();
        let candidates = states.filter(|state| clues.words.contains(state));
        let ranked = candidates.filter_map(|state| {
            let pthread = memory.u64(state + self.layout.thread_id)?;
            let distance = pthread.checked_sub(clues.stack_pointer).unwrap_or(u64::MAX);
            let count = clues.words.iter().filter(|word| **word == state).count();
            Some((distance, Reverse(count), state))
        });
        ranked.min().map(|(_, _, state)| state)
    }

    fn current_frame(&self, memory: &mut Memory, state: u64) -> Option<u64> {
        match self.layout.current_frame {
            CurrentFrame::At(offset) => memory.pointer(state + offset),
            CurrentFrame::InLoop { state: at, frame } => {
                let innermost_loop = memory.pointer(state + at)?;
                memory.pointer(innermost_loop + frame)
            }
        }
    }

    fn position(&self, memory: &mut Memory, codes: &mut Codes, frame: u64) -> Option<Position> {
        let code = memory.pointer(frame + self.layout.frame_code)? & !TAG_BITS;
        let code = codes.get(memory, code)?;
        let instruction = match self.layout.instruction {
            Instruction::Pointer(at) => memory.u64(frame + at)?,
            Instruction::Index { at, unit } => {
                let index = (memory.u32(frame + at)? as i32).max(0);
                code.bytecode().start + index as u64 * unit
            }
        };
        Some(Position {
            line: code.line_at(instruction),
            code,
        })
    }

    /// A generator has its name. A function that was called from bytecode is among its caller's values.
    fn qualify(&self, memory: &mut Memory, codes: &Codes, code: &Code, frame: u64) -> Option<()> {
        let qualifiers = self
            .layout
            .qualifiers
            .filter(|_| code.try_to_qualify(NamePlace::PythonFrames))?;
        if let Some(generator) = memory.pointer(frame + qualifiers.frame_generator) {
            return codes.qualify(memory, code, generator + qualifiers.generator_name);
        }
        let caller = memory.pointer(frame + self.layout.previous_frame)?;
        let values = memory.pointer(caller + qualifiers.frame_values)?;
        (0..SEARCHED_VALUES).find_map(|index| {
            let value = memory.u64(values + 8 * index)?;
            codes.qualify_by_function(memory, code, value)
        })
    }

    fn is_running(&self, memory: &mut Memory, frame: u64) -> bool {
        let stack_top = self.layout.stack_top;
        stack_top.is_some_and(|at| memory.u32(frame + at) == Some(u32::MAX))
    }

    /// The thread runs on while it is read, so the first frames may have returned. Those are left out.
    fn read_frames(&self, memory: &mut Memory, codes: &mut Codes, state: u64) -> Option<LateStack> {
        let mut loops = Vec::new();
        let mut current = Vec::new();
        let mut next = self.current_frame(memory, state);
        for _ in 0..2 * MAX_DEPTH {
            let Some(frame) = next else {
                return current.is_empty().then_some(LateStack { loops });
            };
            next = memory.pointer(frame + self.layout.previous_frame);
            let starts_loop = match self.layout.loop_start {
                LoopStart::EveryFrame => true,
                LoopStart::Flag(at) => memory.u8(frame + at)? != 0,
                LoopStart::EntryFrame { owner }
                    if memory.u8(frame + owner)? >= FIRST_ENTRY_OWNER =>
                {
                    loops.push(std::mem::take(&mut current));
                    continue;
                }
                LoopStart::EntryFrame { .. } => false,
            };
            let position = self.position(memory, codes, frame);
            if position.is_none() || (!current.is_empty() && self.is_running(memory, frame)) {
                current.clear();
                loops.clear();
            }
            if let Some(position) = position.filter(|one| !one.code.is_the_interpreters_own()) {
                self.qualify(memory, codes, &position.code, frame);
                current.push(position);
            }
            if starts_loop && !current.is_empty() {
                loops.push(std::mem::take(&mut current));
            }
        }
        // The stack is deeper than any that is kept, or the frames go round in a circle.
        loops.push(current);
        Some(LateStack { loops })
    }

    pub fn read(
        &mut self,
        memory: &mut Memory,
        codes: &mut Codes,
        clues: &ThreadClues,
    ) -> Option<LateStack> {
        let known = self.states.get(&clues.tid).copied();
        let state = match known.filter(|state| clues.words.contains(state)) {
            Some(state) => state,
            None => self.find_state(memory, clues)?,
        };
        if known != Some(state) {
            self.states.insert(clues.tid, state, 0);
        }
        // A generator that yields meanwhile cuts the chain of frames.
        (0..READS).find_map(|_| {
            let stack = self.read_frames(memory, codes, state);
            if stack.is_none() {
                memory.refresh();
            }
            stack
        })
    }

    pub fn bytes(&self) -> usize {
        self.states.bytes()
    }

    pub fn forget(&mut self) {
        self.states = Cache::default();
    }
}
