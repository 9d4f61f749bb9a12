//! Where each version of CPython keeps what is read, on 64-bit Linux. From 3.13 on the interpreter tells most of it.

use super::line_tables::LineFormat;
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::Refusal;

/// The same in every version that has a global lock.
pub const OBJECT_TYPE: u64 = 8;
pub const OBJECT_SIZE: u64 = 16;
pub const BYTES_DATA: u64 = 32;
pub const STRING_STATE: u64 = 32;
pub const METHOD_FUNCTION: u64 = 16;

/// Where a thread's state has its innermost frame.
#[derive(Clone, Copy)]
pub enum CurrentFrame {
    At(u64),
    /// In the `_PyCFrame` of the innermost loop.
    InLoop {
        state: u64,
        frame: u64,
    },
}

/// Where a frame says which instruction it is at.
#[derive(Clone, Copy)]
pub enum Instruction {
    /// A 32-bit index, in units of so many bytes.
    Index {
        at: u64,
        unit: u64,
    },
    Pointer(u64),
}

/// What marks the frame with which a call of the interpreter's loop began.
#[derive(Clone, Copy)]
pub enum LoopStart {
    EveryFrame,
    Flag(u64),
    /// Its caller is a frame without code, whose owner is this or a later one.
    EntryFrame {
        owner: u64,
    },
}

/// The first owner of a frame that is not a thread, a generator or a frame object.
pub const FIRST_ENTRY_OWNER: u8 = 3;

#[derive(Clone, Copy)]
pub enum Bytecode {
    Inline(u64),
    InBytes(u64),
}

/// Before 3.11 only functions and generators have qualified names, and their code has not.
#[derive(Clone, Copy)]
pub struct Qualifiers {
    pub function_code: u64,
    pub function_name: u64,
    pub generator_name: u64,
    pub frame_generator: u64,
    pub frame_values: u64,
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub first_interpreter: u64,
    pub next_interpreter: u64,
    pub first_thread: u64,
    pub next_thread: u64,
    pub thread_id: u64,
    pub current_frame: CurrentFrame,
    pub previous_frame: u64,
    pub frame_code: u64,
    pub instruction: Instruction,
    pub loop_start: LoopStart,
    /// A 32-bit number that is -1 while the frame itself runs, and not while it waits for a callee in its loop.
    pub stack_top: Option<u64>,
    pub code_file: u64,
    pub code_name: u64,
    pub code_first_line: u64,
    pub code_lines: u64,
    pub line_format: LineFormat,
    pub bytecode: Bytecode,
    /// Where the characters of an ASCII string begin, and those of another.
    pub ascii_data: u64,
    pub wide_data: u64,
    pub qualifiers: Option<Qualifiers>,
}

const PYTHON_3_9: Layout = Layout {
    first_interpreter: 32,
    next_interpreter: 0,
    first_thread: 8,
    next_thread: 8,
    thread_id: 176,
    current_frame: CurrentFrame::At(24),
    previous_frame: 24,
    frame_code: 32,
    instruction: Instruction::Index { at: 104, unit: 1 },
    loop_start: LoopStart::EveryFrame,
    stack_top: None,
    code_file: 104,
    code_name: 112,
    code_first_line: 40,
    code_lines: 120,
    line_format: LineFormat::Steps,
    bytecode: Bytecode::InBytes(48),
    ascii_data: 48,
    wide_data: 72,
    qualifiers: Some(Qualifiers {
        function_code: 16,
        function_name: 104,
        generator_name: 56,
        frame_generator: 96,
        frame_values: 64,
    }),
};

const PYTHON_3_10: Layout = Layout {
    instruction: Instruction::Index { at: 96, unit: 2 },
    line_format: LineFormat::Ranges,
    qualifiers: Some(Qualifiers {
        function_code: 48,
        function_name: 40,
        generator_name: 48,
        frame_generator: 88,
        frame_values: 64,
    }),
    ..PYTHON_3_9
};

const PYTHON_3_11: Layout = Layout {
    first_interpreter: 40,
    first_thread: 16,
    thread_id: 152,
    current_frame: CurrentFrame::InLoop {
        state: 56,
        frame: 8,
    },
    previous_frame: 48,
    instruction: Instruction::Pointer(56),
    loop_start: LoopStart::Flag(68),
    stack_top: Some(64),
    code_file: 112,
    code_name: 128,
    code_first_line: 72,
    code_lines: 136,
    line_format: LineFormat::Locations,
    bytecode: Bytecode::Inline(184),
    qualifiers: None,
    ..PYTHON_3_10
};

const PYTHON_3_12: Layout = Layout {
    first_thread: 72,
    thread_id: 136,
    current_frame: CurrentFrame::InLoop {
        state: 56,
        frame: 0,
    },
    previous_frame: 8,
    frame_code: 0,
    loop_start: LoopStart::EntryFrame { owner: 70 },
    code_first_line: 68,
    bytecode: Bytecode::Inline(192),
    ascii_data: 40,
    wide_data: 56,
    ..PYTHON_3_11
};

/// Where `_Py_DebugOffsets` has its parts for threads, frames and code, and the size of an ASCII string.
struct DebugOffsets {
    thread: u64,
    frame: u64,
    code: u64,
    ascii_size: u64,
    stack_top: Option<u64>,
}

const OFFSETS_3_13: DebugOffsets = DebugOffsets {
    thread: 152,
    frame: 224,
    code: 272,
    ascii_size: 560,
    stack_top: Some(64),
};

/// A frame that has returned has no code, so the top of its stack is not needed.
const OFFSETS_3_14: DebugOffsets = DebugOffsets {
    thread: 176,
    frame: 248,
    code: 312,
    ascii_size: 640,
    stack_top: None,
};

const COOKIE: [u8; 8] = *b"xdebugpy";
const IS_FREE_THREADED: u64 = 16;
/// No structure that is read is as large.
const MAX_OFFSET: u64 = 1 << 20;

impl DebugOffsets {
    fn read(&self, memory: &mut Memory, runtime: u64) -> Option<Layout> {
        let mut offset = |at: u64| memory.u64(runtime + at).filter(|one| *one < MAX_OFFSET);
        Some(Layout {
            first_interpreter: offset(40)?,
            next_interpreter: offset(64)?,
            first_thread: offset(72)?,
            next_thread: offset(self.thread + 16)?,
            current_frame: CurrentFrame::At(offset(self.thread + 32)?),
            thread_id: offset(self.thread + 40)?,
            previous_frame: offset(self.frame + 8)?,
            frame_code: offset(self.frame + 16)?,
            instruction: Instruction::Pointer(offset(self.frame + 24)?),
            loop_start: LoopStart::EntryFrame {
                owner: offset(self.frame + 40)?,
            },
            stack_top: self.stack_top,
            code_file: offset(self.code + 8)?,
            code_name: offset(self.code + 24)?,
            code_lines: offset(self.code + 32)?,
            code_first_line: offset(self.code + 40)?,
            bytecode: Bytecode::Inline(offset(self.code + 72)?),
            ascii_data: offset(self.ascii_size)?,
            wide_data: offset(self.ascii_size)? + 16,
            ..PYTHON_3_12
        })
    }
}

impl Layout {
    /// `runtime` is the address of `_PyRuntime`.
    pub fn of(minor: u8, memory: &mut Memory, runtime: u64) -> Result<Self, Refusal> {
        let offsets = match minor {
            9 => return Ok(PYTHON_3_9),
            10 => return Ok(PYTHON_3_10),
            11 => return Ok(PYTHON_3_11),
            12 => return Ok(PYTHON_3_12),
            13 => OFFSETS_3_13,
            14 => OFFSETS_3_14,
            _ => {
                let cause = format!("CPython 3.{minor} is not a known version");
                return Err(Refusal::Unsupported(cause));
            }
        };
        if memory.array(runtime) != Some(COOKIE) {
            return Err(Refusal::Unreadable);
        }
        if memory.u64(runtime + IS_FREE_THREADED) != Some(0) {
            let cause = "free-threaded builds of CPython are not read";
            return Err(Refusal::Unsupported(cause.into()));
        }
        offsets.read(memory, runtime).ok_or(Refusal::Unreadable)
    }
}
