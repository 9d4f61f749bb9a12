//! The frame that the kernel builds for a signal handler, which holds the registers of the interrupted code.
//!
//! It is known by its own shape, since musl, Go and arm64's vdso have no table for the stub that a handler returns to.

use super::registers::{Frame, Position, Register, StackCopy};
use super::step::Stack;
use crate::model::Arch;

/// Offsets in `struct ucontext`, which is at the stack pointer once the handler has returned.
mod x86_64 {
    use super::Register;

    pub const FLAGS: u64 = 0;
    pub const LINK: u64 = 8;
    pub const REGISTERS: u64 = 40;
    pub const REGISTER_ORDER: [Register; 16] =
        [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7];
    pub const INSTRUCTION_POINTER: u64 = 168;
    pub const CODE_SEGMENT: u64 = 184;
    pub const FLOAT_STATE: u64 = 224;

    pub const ALL_FLAGS: u64 = 7;
    pub const USER_CODE_SEGMENT: u16 = 0x33;
    /// The floating-point state follows the context and the signal's information, at the next multiple of 64.
    pub const FLOAT_STATE_DISTANCE: std::ops::Range<u64> = 432..640;
}

/// Offsets in `struct rt_sigframe`, which is at the stack pointer once the handler has returned.
mod arm64 {
    pub const LINK: u64 = 136;
    /// x0 to x30, and then the stack pointer.
    pub const REGISTERS: u64 = 312;
    pub const INSTRUCTION_POINTER: u64 = 568;
    pub const FIRST_EXTENSION: u64 = 592;

    /// The magic number and the size of the floating-point state.
    pub const FLOAT_STATE_HEADER: u64 = 528 << 32 | 0x4650_8001;
}

fn read_frame(
    context: impl Fn(u64) -> Option<u64>,
    instruction_pointer: u64,
    first_register: u64,
    registers: impl Iterator<Item = Register>,
) -> Option<Frame> {
    let mut frame = Frame::at(Position::Interrupted(context(instruction_pointer)?));
    for (register, offset) in registers.zip((first_register..).step_by(8)) {
        frame.set(register, context(offset));
    }
    Some(frame)
}

fn on_x86_64(copy: &StackCopy, start: u64) -> Option<Frame> {
    use x86_64::*;
    let context = |offset| copy.word(start.checked_add(offset)?);
    let has_the_shape = context(FLAGS)? <= ALL_FLAGS
        && context(LINK)? == 0
        && context(CODE_SEGMENT)? as u16 == USER_CODE_SEGMENT
        && FLOAT_STATE_DISTANCE.contains(&context(FLOAT_STATE)?.wrapping_sub(start));
    if !has_the_shape {
        return None;
    }
    read_frame(
        context,
        INSTRUCTION_POINTER,
        REGISTERS,
        REGISTER_ORDER.into_iter(),
    )
}

fn on_arm64(copy: &StackCopy, start: u64) -> Option<Frame> {
    use arm64::*;
    let context = |offset| copy.word(start.checked_add(offset)?);
    if context(LINK)? != 0 || context(FIRST_EXTENSION)? != FLOAT_STATE_HEADER {
        return None;
    }
    read_frame(context, INSTRUCTION_POINTER, REGISTERS, 0..32)
}

/// The code that a signal interrupted, if this frame is the kernel's for its handler.
pub fn interrupted_frame(stack: &Stack, frame: &Frame) -> Option<Frame> {
    let start = frame.get(stack.abi.stack_pointer)?;
    match stack.abi.arch {
        Arch::X86_64 => on_x86_64(&stack.copy, start),
        _ => on_arm64(&stack.copy, start),
    }
}
