//! CPython. Its frames are on the heap, and by the time they are read the thread has moved on.
//!
//! So the function that each call of the interpreter's loop was running comes from the sample itself, and only
//! its callers come from the heap.

mod code;
mod join;
mod layout;
mod line_tables;
mod sampled;
mod threads;

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use self::code::{Code, Codes, NamePlace, Types};
use self::join::{Calls, Joined, JoinedStack, SampledLoops};
use self::layout::{Layout, LoopStart};
use self::sampled::Loop;
use self::threads::{ThreadClues, Threads};
use super::memory::Memory;
use super::runtime::{Reader, Refusal, Runtime, RuntimeFile, Walk};
use crate::model::{Language, Text};
use crate::symbols::Exports;
use crate::tasks::Location;
use crate::unwind::{self, Frame, MAX_DEPTH, Stack, Step};

const LOOP: &str = "_PyEval_EvalFrameDefault";

pub struct CPython;

/// The 11 of 3.11. Before that, a version is known by a function that it added. `None` is older than 3.9.
fn minor_version(exports: &Exports) -> Option<u8> {
    match exports.get("Py_Version") {
        Some(version) => Some((version.initial_value >> 16) as u8),
        None if exports.get("Py_NewRef").is_some() => Some(10),
        None => exports.get("PyCMethod_New").map(|_| 9),
    }
}

impl Runtime for CPython {
    fn language(&self) -> Language {
        Language::Python
    }

    fn is_library(&self, file_name: &OsStr) -> bool {
        file_name.as_bytes().starts_with(b"libpython")
    }

    fn usual_name(&self) -> &'static str {
        "python"
    }

    fn is_in(&self, exports: &Exports) -> bool {
        exports.get("PyFunction_Type").is_some()
    }

    fn version(&self, exports: &Exports) -> Option<Text> {
        Some(format!("3.{}", minor_version(exports)?).into())
    }

    fn open(&self, file: &RuntimeFile, memory: &mut Memory) -> Result<Box<dyn Reader>, Refusal> {
        let too_old = || Refusal::Unsupported("CPython before 3.9 is not read".into());
        let minor = minor_version(file.exports).ok_or_else(too_old)?;
        let lacks = |symbol| Refusal::Unsupported(format!("its CPython does not export {symbol}"));
        let address = |symbol| file.address(symbol).ok_or_else(|| lacks(symbol));
        let runtime = address("_PyRuntime")?;
        let layout = Layout::of(minor, memory, runtime)?;
        let types = Types {
            code: address("PyCode_Type")?,
            frame: address("PyFrame_Type")?,
            function: address("PyFunction_Type")?,
            method: address("PyMethod_Type")?,
        };
        let function = file.exports.get(LOOP).ok_or_else(|| lacks(LOOP))?;
        let parts = [&function.addresses].into_iter().chain(&function.cold_part);
        Ok(Box::new(Interpreter {
            minor,
            layout,
            loop_code: parts.map(|part| file.in_process(part)).collect(),
            codes: Codes::new(layout, types),
            threads: Threads::new(layout, runtime),
            calls: Calls::default(),
            loops: Vec::new(),
        }))
    }
}

struct Interpreter {
    minor: u8,
    layout: Layout,
    loop_code: Vec<Range<u64>>,
    codes: Codes,
    threads: Threads,
    calls: Calls,
    /// Those of the sample that is being walked, the innermost first.
    loops: Vec<Loop>,
}

fn push_all(joined: &[Joined], walk: &mut Walk, memory: &mut Memory) {
    for frame in joined {
        match frame {
            Some(position) => walk.push(&position.code.at_line(position.line), memory),
            None if walk.frames.locations.last() == Some(&Location::GAP) => {}
            None => walk.frames.locations.push(Location::GAP),
        }
    }
}

impl Interpreter {
    /// A special method is called from C, which has its function object in a saved register.
    fn qualify(&self, one: &Loop, code: &Code, stack: &Stack, memory: &mut Memory) {
        if self.layout.qualifiers.is_some() && code.try_to_qualify(NamePlace::NativeStack) {
            let mut words = one.words_of_callers(stack);
            words.find_map(|word| self.codes.qualify_by_function(memory, code, word));
        }
    }

    /// Puts Python's frames in place of each loop and of the interpreter's functions on both sides of it.
    fn rewrite(&self, joined: &JoinedStack, walk: &mut Walk, memory: &mut Memory) {
        let native = std::mem::take(walk.frames.locations);
        let interpreter = native[self.loops[0].depth].module;
        let is_foreign = |location: &Location| location.module != interpreter;
        let mut next = 0;
        for (one, frames) in self.loops.iter().zip(&joined.loops) {
            let callees = &native[next..one.depth];
            let first = match next {
                0 => 0,
                _ => callees.iter().position(is_foreign).unwrap_or(callees.len()),
            };
            let end = callees
                .iter()
                .rposition(is_foreign)
                .map_or(first, |last| last + 1);
            walk.frames.locations.extend(&callees[first..end]);
            push_all(frames, walk, memory);
            next = one.depth + 1;
        }
        let callers = &native[next..];
        let first = callers.iter().position(is_foreign).unwrap_or(callers.len());
        match &callers[first..] {
            [callers @ .., Location::GAP] => {
                walk.frames.locations.extend(callers);
                push_all(&joined.beyond, walk, memory);
                push_all(&[None], walk, memory);
            }
            callers => walk.frames.locations.extend(callers),
        }
        if walk.frames.locations.len() > MAX_DEPTH {
            walk.frames.locations.truncate(MAX_DEPTH);
            push_all(&[None], walk, memory);
        }
    }
}

impl Reader for Interpreter {
    fn version(&self) -> Text {
        format!("3.{}", self.minor).into()
    }

    fn begin(&mut self) {
        self.loops.clear();
    }

    fn step(
        &mut self,
        frame: &mut Frame,
        _code: unwind::Code,
        walk: &mut Walk,
        _memory: &mut Memory,
    ) -> Option<Step> {
        let depth = walk.frames.locations.len();
        if let Some(callee) = self.loops.last_mut().filter(|one| one.depth + 1 == depth) {
            callee.caller = Some(*frame);
        }
        let address = frame.position.code();
        if self.loop_code.iter().any(|part| part.contains(&address)) {
            self.loops.push(Loop {
                depth,
                frame: *frame,
                caller: None,
                is_innermost: self.loops.is_empty(),
            });
        }
        Some(Step::Native)
    }

    fn finish(&mut self, walk: &mut Walk, memory: &mut Memory) -> Option<()> {
        let stack = walk.stack;
        let native = &*walk.frames.locations;
        self.loops
            .retain(|one| one.depth < native.len() && native[one.depth] != Location::GAP);
        let Some(innermost) = self.loops.first() else {
            return Some(());
        };
        let inner_loops = self.loops.iter().take(2);
        let words = inner_loops.flat_map(|one| one.all_words(stack));
        let clues = ThreadClues {
            tid: walk.frames.origin.task?.tid,
            stack_pointer: stack.copy.start,
            words: &words.collect::<Vec<_>>(),
        };
        let late = self.threads.read(memory, &mut self.codes, &clues);
        let late = late.unwrap_or_default();
        self.calls.learn(&late);

        let mut positions = Vec::new();
        for (index, one) in self.loops.iter().enumerate() {
            let late_code = late.loops.get(index).and_then(|frames| frames.first());
            let position = one.position(
                late_code.map(|frame| frame.code.id),
                &mut self.codes,
                stack,
                memory,
            );
            if let Some(position) = &position {
                self.qualify(one, &position.code, stack, memory);
            }
            positions.push(position.filter(|one| !one.code.is_the_interpreters_own()));
        }
        let interpreter = native[innermost.depth].module;
        let sampled = SampledLoops {
            positions,
            is_whole: native.last() != Some(&Location::GAP),
            is_in_foreign_code: native[..innermost.depth]
                .iter()
                .any(|one| one.module != interpreter),
        };
        let has_one_frame_a_loop = matches!(self.layout.loop_start, LoopStart::EveryFrame);
        let joined = self.calls.join(&sampled, &late, has_one_frame_a_loop);
        joined
            .loops
            .iter()
            .flatten()
            .find(|frame| frame.is_some())?;
        self.rewrite(&joined, walk, memory);
        Some(())
    }

    fn bytes(&self) -> usize {
        self.codes.bytes() + self.threads.bytes() + self.calls.bytes()
    }

    fn forget(&mut self) {
        self.codes.forget();
        self.threads.forget();
        self.calls = Calls::default();
    }
}
