//! HotSpot: interpreted, compiled and inlined Java methods, and the VM's stubs.
//!
//! The VM exports its layouts. A compiled frame's size is in its blob, so no frame pointer is needed. An interpreted
//! frame has its method in the copy of the stack.

mod code_cache;
mod compiled;
mod methods;
mod prologue;
mod stream;
mod structs;

use std::ffi::OsStr;
use std::sync::Arc;

use self::code_cache::{Blob, CodeCache};
use self::compiled::Compiled;
use self::methods::Methods;
use self::structs::Structs;
use super::cache::Cache;
use super::instructions::{Shape, Window, follows_a_call, slot};
use super::memory::{Memory, as_pointer};
use super::runtime::{Reader, Refusal, Runtime, RuntimeFile, SourceFrame, Walk};
use crate::model::{Arch, Language, RuntimeFunction, Text, text};
use crate::symbols::Exports;
use crate::unwind::{Code, Frame, Position, Register, Stack, Step};

/// Later versions may have moved what the VM does not describe.
const VERSIONS: std::ops::RangeInclusive<u32> = 11..=25;
const MAX_STUB_NAME: usize = 100;
/// The stubs that only pass a call on, and so build no frame.
const FRAMELESS_STUBS: [&str; 3] = ["vtable chunks", "InlineCacheBuffer", "adapters"];

/// Where an interpreted frame keeps things, in words below its frame pointer.
const CALLER_STACK_SLOT: u64 = 1;
const LAST_STACK_SLOT: u64 = 2;
const METHOD_SLOT: u64 = 3;

/// What differs between the interpreters of the instruction sets.
struct Interpreter {
    bytecode_slot: u64,
    bytecode_register: Register,
    /// It has the caller's stack pointer while a method is entered.
    caller_stack_register: Register,
}

const X86_64_INTERPRETER: Interpreter = Interpreter {
    bytecode_slot: 8,
    bytecode_register: 13,
    caller_stack_register: 13,
};
const ARM64_INTERPRETER: Interpreter = Interpreter {
    bytecode_slot: 9,
    bytecode_register: 22,
    caller_stack_register: 19,
};
const ARM64_INTERPRETER_BEFORE_20: Interpreter = Interpreter {
    caller_stack_register: 13,
    ..ARM64_INTERPRETER
};

pub struct HotSpot;

impl Runtime for HotSpot {
    fn language(&self) -> Language {
        Language::Jvm
    }

    fn is_library(&self, file_name: &OsStr) -> bool {
        file_name == "libjvm.so"
    }

    fn usual_name(&self) -> &'static str {
        "java"
    }

    fn is_in(&self, exports: &Exports) -> bool {
        exports.get("gHotSpotVMStructs").is_some()
    }

    fn version(&self, _exports: &Exports) -> Option<Text> {
        None
    }

    fn open(&self, file: &RuntimeFile, memory: &mut Memory) -> Result<Box<dyn Reader>, Refusal> {
        let structs = Structs::read(file, memory).ok_or(Refusal::Unreadable)?;
        let version = memory.u32(structs.place("Abstract_VM_Version::_vm_major_version")?);
        // It is 0 until the VM has begun to start.
        let version = version.filter(|one| *one != 0).ok_or(Refusal::Unreadable)?;
        if !VERSIONS.contains(&version) {
            let cause = format!("HotSpot {version} is not a known version");
            return Err(Refusal::Unsupported(cause));
        }
        Ok(Box::new(Jvm {
            arch: file.arch,
            version,
            methods: Methods::new(&structs, version)?,
            compiled: Compiled::new(&structs, file.arch, version)?,
            code_cache: CodeCache::new(&structs, memory)?,
            blob_kinds: Cache::default(),
        }))
    }
}

#[derive(Clone)]
enum BlobKind {
    Method,
    NativeWrapper,
    Stub(SourceFrame),
}

fn stub(name: &str) -> SourceFrame {
    SourceFrame {
        function: Arc::new(RuntimeFunction {
            language: Language::Jvm,
            name: format!("[stub] {name}").into(),
            file: None,
            first_line: None,
        }),
        line: None,
    }
}

struct Jvm {
    arch: Arch,
    version: u32,
    code_cache: CodeCache,
    methods: Methods,
    compiled: Compiled,
    /// By the address of a blob's name.
    blob_kinds: Cache<u64, BlobKind>,
}

impl Jvm {
    fn interpreter(&self) -> &'static Interpreter {
        match self.arch {
            Arch::X86_64 => &X86_64_INTERPRETER,
            _ if self.version < 20 => &ARM64_INTERPRETER_BEFORE_20,
            _ => &ARM64_INTERPRETER,
        }
    }

    /// While the interpreter enters a method, the frame pointer is still the caller's. If the caller is compiled, it
    /// may be that of any interpreted frame further out.
    fn is_entering_from_compiled_code(&self, frame: &Frame, stack: &Stack) -> bool {
        let caller_stack = frame.get(self.interpreter().caller_stack_register);
        let Some(caller_stack) = caller_stack.filter(|word| stack.copy.word(*word).is_some())
        else {
            return false;
        };
        let last_stack = slot(frame, stack, LAST_STACK_SLOT).unwrap_or(0);
        // From version 21 on, the slot counts words from the frame pointer.
        let frame_pointer = frame.get(stack.abi.frame_pointer()).unwrap_or(0);
        let relative = frame_pointer.wrapping_add(last_stack.wrapping_mul(8));
        caller_stack != last_stack && caller_stack != relative
    }

    /// Adds an interpreted frame's method, and returns its caller.
    fn interpreted(
        &mut self,
        frame: &Frame,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Frame> {
        let stack = walk.stack;
        let is_interrupted = matches!(frame.position, Position::Interrupted(_));
        let method = slot(frame, stack, METHOD_SLOT)
            .filter(|_| !(is_interrupted && self.is_entering_from_compiled_code(frame, stack)))
            .and_then(|method| self.methods.get(memory, as_pointer(method)?));
        let Some(method) = method else {
            walk.push(&stub("Interpreter"), memory);
            return None;
        };
        let in_register = frame.get(self.interpreter().bytecode_register);
        let saved = slot(frame, stack, self.interpreter().bytecode_slot);
        let mut bytecodes = in_register
            .filter(|_| is_interrupted)
            .into_iter()
            .chain(saved);
        let bytecode = bytecodes.find(|address| method.bytecodes.contains(address));
        walk.push(
            &method.at(bytecode.map(|address| address - method.bytecodes.start)),
            memory,
        );
        let mut caller = Shape::Linked.caller(frame, stack)?;
        // The callee's locals lie between its frame and the stack pointer that the caller had.
        let caller_stack = slot(frame, stack, CALLER_STACK_SLOT)?;
        caller.set(stack.abi.stack_pointer, Some(caller_stack));
        (Some(caller_stack) > frame.get(stack.abi.stack_pointer)).then_some(caller)
    }

    fn kind_of(&mut self, blob: &Blob, memory: &mut Memory) -> Option<BlobKind> {
        if let Some(known) = self.blob_kinds.get(&blob.name) {
            return Some(known.clone());
        }
        let kind = match &*memory.c_string(blob.name, MAX_STUB_NAME)? {
            b"nmethod" => BlobKind::Method,
            b"native nmethod" => BlobKind::NativeWrapper,
            name => BlobKind::Stub(stub(&text(name))),
        };
        let bytes = size_of::<RuntimeFunction>() + MAX_STUB_NAME;
        self.blob_kinds.insert(blob.name, kind.clone(), bytes);
        Some(kind)
    }

    /// The caller of code that a sample interrupted. Its shape is a judgement, so the caller must be at a call.
    fn caller_of_interrupted(
        &self,
        frame: &Frame,
        blob: &Blob,
        kind: &BlobKind,
        stack: &Stack,
        memory: &mut Memory,
    ) -> Option<Frame> {
        let address = frame.position.address();
        let window = Window::read(memory, self.arch, blob.code_start, address)?;
        let likely = match kind {
            BlobKind::Stub(stub)
                if FRAMELESS_STUBS
                    .iter()
                    .any(|end| stub.function.name.ends_with(end)) =>
            {
                Shape::Frameless
            }
            BlobKind::Method => prologue::shape_of_method(&window, blob, address),
            // These keep a frame pointer, unless a compiler made them.
            BlobKind::Stub(_) | BlobKind::NativeWrapper => match blob.frame_complete {
                Some(start) if blob.frame_bytes > 0 && address >= start => window
                    .boundary_shape()
                    .unwrap_or(Shape::Sized(blob.frame_bytes)),
                _ => window.boundary_shape().unwrap_or(Shape::Linked),
            },
        };
        // Code that stands out of line, such as the jump to a callee, has no frame.
        let mut callers = [likely, Shape::Frameless]
            .into_iter()
            .filter_map(|shape| shape.caller(frame, stack));
        callers.find(|caller| {
            let address = caller.position.address();
            self.code_cache.interpreter.contains(&address)
                || follows_a_call(memory, self.arch, address)
        })
    }

    fn step_over_blob(
        &mut self,
        frame: &mut Frame,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Step> {
        let stack = walk.stack;
        let blob = self.code_cache.blob_of(memory, frame.position.code())?;
        let kind = self.kind_of(&blob, memory)?;
        let mut address = frame.position.address();
        if let BlobKind::Stub(stub) = &kind {
            walk.push(stub, memory);
        } else {
            let has_scopes = matches!(kind, BlobKind::Method);
            if has_scopes
                && let Some(offset) = self
                    .compiled
                    .original_address_offset(memory, &blob, address)
            {
                let stack_pointer = frame.get(stack.abi.stack_pointer)?;
                address = stack.copy.word(stack_pointer.checked_add(offset)?)? & stack.address_mask;
            }
            let methods = &mut self.methods;
            let frames = self
                .compiled
                .frames_at(memory, methods, &blob, address, has_scopes)?;
            for frame in frames.iter() {
                walk.push(frame, memory);
            }
        }
        let caller = match frame.position {
            Position::Interrupted(_) => {
                self.caller_of_interrupted(frame, &blob, &kind, stack, memory)
            }
            Position::Calling(_) if blob.frame_bytes == 0 => Shape::Linked.caller(frame, stack),
            Position::Calling(_) => Shape::Sized(blob.frame_bytes).caller(frame, stack),
        };
        // The VM calls Java only through a stub, but calls some stubs itself.
        let is_interrupted_stub = matches!(
            (&kind, frame.position),
            (BlobKind::Stub(_), Position::Interrupted(_))
        );
        let caller = caller.filter(|caller| is_interrupted_stub || self.is_generated(caller));
        Some(Step::to(frame, caller))
    }

    fn is_generated(&self, frame: &Frame) -> bool {
        self.code_cache.contains(frame.position.address())
    }
}

impl Reader for Jvm {
    fn version(&self) -> Text {
        self.version.to_string().into()
    }

    fn step(
        &mut self,
        frame: &mut Frame,
        _code: Code,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Step> {
        let address = frame.position.address();
        if !self.is_generated(frame) {
            Some(Step::Native)
        } else if frame.position == Position::Calling(self.code_cache.call_stub_return) {
            let caller = Shape::Linked.caller(frame, walk.stack);
            Some(Step::to(frame, caller))
        } else if self.code_cache.interpreter.contains(&address) {
            let caller = self.interpreted(frame, walk, memory);
            let caller = caller.filter(|caller| self.is_generated(caller));
            Some(Step::to(frame, caller))
        } else {
            self.step_over_blob(frame, walk, memory)
        }
    }

    fn bytes(&self) -> usize {
        self.methods.bytes() + self.compiled.bytes() + self.blob_kinds.bytes()
    }

    fn forget(&mut self) {
        self.methods.forget();
        self.compiled.forget();
        self.blob_kinds = Cache::default();
    }
}
