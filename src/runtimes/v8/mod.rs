//! V8, as Node has it: JavaScript functions of every tier, and the built-ins between them.
//!
//! All its frames keep a frame pointer. Built-ins, the interpreter among them, lie in Node's own file and have no
//! unwind table. They keep the names of their symbols.

mod functions;
mod heap;
mod layout;
mod maglev;
mod optimized;
mod positions;
mod prologue;
mod translations;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use self::functions::{BytecodePlace, Functions};
use self::heap::{Object, small_integer};
use self::layout::{Layout, release_of, v8_version};
use self::optimized::{MachineCode, Optimized};
use super::instructions::{Shape, Window, follows_a_call, slot};
use super::memory::Memory;
use super::runtime::{Reader, Refusal, Runtime, RuntimeFile, Walk};
use crate::model::{Arch, Language, Text};
use crate::symbols::Exports;
use crate::tasks::Location;
use crate::unwind::{Code, CodeKind, Frame, Position, Stack, Step};

/// Where a frame keeps things, in words below its frame pointer. One that is no function's has an even number for a
/// context, and nothing more.
const CONTEXT_SLOT: u64 = 1;
const FUNCTION_SLOT: u64 = 2;
const BYTECODE_SLOT: u64 = 4;
const BYTECODE_OFFSET_SLOT: u64 = 5;
/// What the two frames by which native code enters JavaScript have for a context.
const ENTRY_MARKERS: [u64; 2] = [2, 4];
/// A built-in without a frame pushes no more words than this.
const MOST_PUSHED: u64 = 32;

pub struct V8;

impl Runtime for V8 {
    fn language(&self) -> Language {
        Language::Node
    }

    fn is_library(&self, file_name: &OsStr) -> bool {
        file_name.as_bytes().starts_with(b"libnode.so")
    }

    fn usual_name(&self) -> &'static str {
        "node"
    }

    fn is_in(&self, exports: &Exports) -> bool {
        exports.get("v8dbg_SmiTag").is_some()
    }

    fn version(&self, exports: &Exports) -> Option<Text> {
        let (major, minor) = v8_version(exports)?;
        Some(match release_of(exports) {
            Some(release) => release.node.to_string().into(),
            None => format!("V8 {major}.{minor}").into(),
        })
    }

    fn open(&self, file: &RuntimeFile, _memory: &mut Memory) -> Result<Box<dyn Reader>, Refusal> {
        let layout = Layout::new(file.exports)?;
        Ok(Box::new(Node {
            arch: file.arch,
            path: file.path.clone(),
            layout,
            functions: Functions::new(layout),
            optimized: Optimized::new(file.arch, layout),
            last_stub: None,
        }))
    }
}

struct Node {
    arch: Arch,
    /// Of the file that has the built-ins.
    path: PathBuf,
    layout: Layout,
    functions: Functions,
    optimized: Optimized,
    /// The depth of the stack after the last built-in that had a stub's frame.
    last_stub: Option<usize>,
}

impl Node {
    /// The function whose frame the frame pointer points to, if it is written in JavaScript.
    fn script_function(&self, frame: &Frame, stack: &Stack, memory: &mut Memory) -> Option<Object> {
        slot(frame, stack, CONTEXT_SLOT).filter(|context| context & 1 == 1)?;
        let shared = self
            .functions
            .shared_of(memory, slot(frame, stack, FUNCTION_SLOT)?)?;
        self.functions.script_of(memory, shared).map(|_| shared)
    }

    /// Where a frame is, if it should turn out to be an interpreted one.
    fn bytecode_place(&self, frame: &Frame, stack: &Stack) -> Option<BytecodePlace> {
        let saved = small_integer(slot(frame, stack, BYTECODE_OFFSET_SLOT)?)?;
        let bytecode = slot(frame, stack, BYTECODE_SLOT)?;
        // The frame's own offset is that of its last call. Both count from the tagged pointer.
        let in_register = frame.get(self.layout.bytecode_offset_register);
        let in_register =
            in_register.filter(|_| frame.get(self.layout.bytecode_register) == Some(bytecode));
        let offset = in_register.unwrap_or(saved as u64).wrapping_add(1);
        Some(BytecodePlace {
            bytecode,
            offset: offset.saturating_sub(self.layout.bytecode_data),
        })
    }

    /// Adds the function of an interpreted frame. `None` for any other frame.
    fn push_interpreted(
        &mut self,
        frame: &Frame,
        shared: Object,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<()> {
        let place = self.bytecode_place(frame, walk.stack)?;
        let mut function = self.functions.known_frame(memory, shared, place);
        if function.is_none() {
            Object::of_unknown(memory, place.bytecode)?.of_kind(&[self.layout.types.bytecode])?;
            if self.functions.has_bytecode(memory, shared, place.bytecode) {
                function = self.functions.interpreted_frame(memory, shared, place);
            }
        }
        // That stub was the handler of a bytecode, which is the function's own work.
        if self.last_stub.take() == Some(walk.frames.locations.len()) {
            walk.frames.locations.pop();
        }
        match function {
            Some(function) => walk.push(&function, memory),
            None => walk.frames.locations.push(Location::UNKNOWN_FUNCTION),
        }
        Some(())
    }

    /// The caller of interrupted code whose shape is a judgement. It must be at a call.
    fn caller_by(
        &self,
        shape: Shape,
        frame: &Frame,
        stack: &Stack,
        memory: &mut Memory,
    ) -> Option<Frame> {
        let caller = shape.caller(frame, stack)?;
        follows_a_call(memory, self.arch, caller.position.address()).then_some(caller)
    }

    /// The JavaScript frame that called a built-in which has no frame of its own.
    fn caller_of_frameless(
        &self,
        frame: &Frame,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Frame> {
        let stack = walk.stack;
        let lowest = frame.get(stack.abi.stack_pointer)?;
        let record = frame.get(stack.abi.frame_pointer())?;
        let words = (lowest..record).step_by(8).take(MOST_PUSHED as usize);
        let in_register = frame.get(stack.abi.return_address());
        let words = in_register
            .into_iter()
            .chain(words.map_while(|at| stack.copy.word(at)));
        let is_return_address = |word: &u64| {
            let location = walk.frames.locate(*word);
            location != Location::UNKNOWN
                && walk.frames.mapping(location).is_none()
                && follows_a_call(memory, self.arch, *word)
        };
        let mut caller = *frame;
        caller.position = Position::Calling(words.into_iter().find(is_return_address)?);
        Some(caller)
    }

    fn step_over_built_in(
        &mut self,
        frame: &mut Frame,
        location: Location,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Step {
        let stack = walk.stack;
        let Some(shared) = self.script_function(frame, stack, memory) else {
            walk.frames.locations.push(location);
            let marker = slot(frame, stack, CONTEXT_SLOT);
            if marker == Some(self.layout.stub_marker) {
                self.last_stub = Some(walk.frames.locations.len());
            }
            let mut caller = None;
            if let Position::Interrupted(address) = frame.position {
                let window = Window::read(memory, self.arch, 0, address);
                let shape = window.and_then(|window| window.boundary_shape());
                caller = shape.and_then(|shape| self.caller_by(shape, frame, stack, memory));
            }
            let is_entry = marker.is_some_and(|marker| ENTRY_MARKERS.contains(&marker));
            let shape = match self.arch {
                Arch::Arm64 if is_entry => Shape::LinkedBelowSaved,
                _ => Shape::Linked,
            };
            let caller = caller.or_else(|| shape.caller(frame, stack));
            return Step::to(frame, caller);
        };
        if self.push_interpreted(frame, shared, walk, memory).is_none() {
            walk.frames.locations.push(location);
            if let Some(caller) = self.caller_of_frameless(frame, walk, memory) {
                return Step::to(frame, Some(caller));
            }
            self.push_baseline(frame, shared, walk, memory);
        }
        let caller = Shape::Linked.caller(frame, stack);
        Step::to(frame, caller)
    }

    /// Adds the function of a baseline frame. Its function object may be another's by now, but its bytecode is seldom
    /// moved.
    fn push_baseline(
        &mut self,
        frame: &Frame,
        shared: Object,
        walk: &mut Walk,
        memory: &mut Memory,
    ) {
        let bytecode = slot(frame, walk.stack, BYTECODE_SLOT);
        let bytecode = bytecode.filter(|word| self.functions.has_bytecode(memory, shared, *word));
        match bytecode.and_then(|_| self.functions.frame(memory, shared, None)) {
            Some(function) => walk.push(&function, memory),
            None => walk.frames.locations.push(Location::UNKNOWN_FUNCTION),
        }
    }

    /// The caller of interrupted machine code that is not within its frame.
    fn caller_outside_frame(
        &self,
        frame: &Frame,
        code: &MachineCode,
        stack: &Stack,
        memory: &mut Memory,
    ) -> Option<Frame> {
        let Position::Interrupted(address) = frame.position else {
            return None;
        };
        let window = Window::read(memory, self.arch, code.start, address)?;
        match prologue::shape_at(&window, address - code.start) {
            Shape::Linked => None,
            shape => self.caller_by(shape, frame, stack, memory),
        }
    }

    fn step_over_generated(
        &mut self,
        frame: &mut Frame,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Step> {
        let stack = walk.stack;
        let address = frame.position.code();
        // WebAssembly is not on the heap, and its frames are no function's.
        let has_context = slot(frame, stack, CONTEXT_SLOT).is_some_and(|word| word & 1 == 1);
        let may_be_javascript = has_context || matches!(frame.position, Position::Interrupted(_));
        let code = may_be_javascript.then(|| self.optimized.code_at(memory, address));
        let Some(code) = code.flatten() else {
            return Some(Step::Native);
        };
        let outside = self.caller_outside_frame(frame, &code, stack, memory);
        if let Some(data) = self.optimized.deoptimization_data(memory, &code) {
            let functions = &mut self.functions;
            for function in self
                .optimized
                .frames_at(memory, functions, &code, data, address)?
            {
                walk.push(&function, memory);
            }
        } else if outside.is_none() {
            // Outside its frame, the frame pointer is the caller's, who gets the sample.
            let Some(shared) = self.script_function(frame, stack, memory) else {
                return Some(Step::Native);
            };
            self.push_baseline(frame, shared, walk, memory);
        }
        let caller = outside.or_else(|| Shape::Linked.caller(frame, stack));
        Some(Step::to(frame, caller))
    }
}

impl Reader for Node {
    fn version(&self) -> Text {
        self.layout.release.node.to_string().into()
    }

    fn begin(&mut self) {
        self.last_stub = None;
    }

    fn step(
        &mut self,
        frame: &mut Frame,
        code: Code,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Step> {
        let is_in_node = |walk: &Walk| {
            walk.frames
                .mapping(code.location)
                .is_some_and(|one| one.path == self.path)
        };
        match code.kind {
            CodeKind::Generated => self.step_over_generated(frame, walk, memory),
            CodeKind::Uncovered if is_in_node(walk) => {
                Some(self.step_over_built_in(frame, code.location, walk, memory))
            }
            CodeKind::Uncovered | CodeKind::Other => Some(Step::Native),
        }
    }

    fn bytes(&self) -> usize {
        self.functions.bytes() + self.optimized.bytes()
    }

    fn forget(&mut self) {
        self.functions = Functions::new(self.layout);
        self.optimized = Optimized::new(self.arch, self.layout);
    }
}
