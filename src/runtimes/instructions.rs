//! Generated code has no unwind table. Where a sample interrupts it, its instructions tell where its caller is.

use super::memory::Memory;
use crate::model::Arch;
use crate::unwind::{Frame, Offsets, Stack};

/// No prologue is longer.
const BYTES_BEFORE: usize = 96;
const BYTES_AFTER: usize = 4;
pub const ARM64_RET: u32 = 0xd65f_03c0;

/// How much of its frame a function has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The stack is as the call left it.
    Frameless,
    /// The frame pointer is pushed, and nothing else.
    PointerPushed,
    /// The stack pointer is lowered by so many bytes, and the function has saved nothing yet.
    Unsaved(u64),
    /// A frame of so many bytes, which ends with the frame pointer and the return address.
    Sized(u64),
    /// The frame pointer points to those two.
    Linked,
    /// The same, but saved registers lie above them, so the caller's stack pointer is not known.
    LinkedBelowSaved,
}

impl Shape {
    /// The caller of a frame that has this shape.
    pub fn caller(self, frame: &Frame, stack: &Stack) -> Option<Frame> {
        let abi = stack.abi;
        let mut caller = *frame;
        let offsets = match self {
            Self::Frameless => Offsets::frameless(abi),
            Self::PointerPushed => Offsets::sized(abi, 16),
            Self::Sized(bytes) => Offsets::sized(abi, bytes.try_into().ok()?),
            Self::Unsaved(bytes) => Offsets {
                offset: bytes.try_into().ok()?,
                ..Offsets::frameless(abi)
            },
            Self::Linked => {
                let record = frame.get(abi.frame_pointer())?;
                stack.step_by_frame_pointer(&mut caller).ok()?;
                // Generated code keeps the two at the top of its frame on arm64 too.
                caller.set(abi.stack_pointer, record.checked_add(16));
                return Some(caller);
            }
            Self::LinkedBelowSaved => {
                stack.step_by_frame_pointer(&mut caller).ok()?;
                return Some(caller);
            }
        };
        stack.step_by_offsets(&mut caller, &offsets).ok()?;
        Some(caller)
    }
}

/// The word that lies so many words below the frame pointer.
pub fn slot(frame: &Frame, stack: &Stack, slot: u64) -> Option<u64> {
    let frame_pointer = frame.get(stack.abi.frame_pointer())?;
    stack.copy.word(frame_pointer.checked_sub(8 * slot)?)
}

/// The code around an address.
pub struct Window {
    pub arch: Arch,
    bytes: Vec<u8>,
}

impl Window {
    /// It begins no earlier than `code_start`.
    pub fn read(memory: &mut Memory, arch: Arch, code_start: u64, address: u64) -> Option<Self> {
        let start = code_start.max(address.saturating_sub(BYTES_BEFORE as u64));
        let length = address.checked_sub(start)? as usize + BYTES_AFTER;
        let bytes = memory.bytes(start, length)?;
        Some(Self { arch, bytes })
    }

    pub fn before(&self) -> &[u8] {
        &self.bytes[..self.bytes.len() - BYTES_AFTER]
    }

    fn after(&self) -> &[u8] {
        &self.bytes[self.before().len()..]
    }

    /// The instructions before the address, the nearest first.
    pub fn arm64_words_backwards(&self) -> impl Iterator<Item = u32> {
        let (_, words) = self.before().as_rchunks();
        words.iter().rev().map(|word| u32::from_le_bytes(*word))
    }

    /// For code that keeps a frame pointer: its shape if it is just about to set that, or about to return.
    pub fn boundary_shape(&self) -> Option<Shape> {
        match (self.arch, self.before(), self.after()) {
            // `push rbp`, and the two forms of `ret`.
            (Arch::X86_64, _, [0x55 | 0xc2 | 0xc3, ..]) => Some(Shape::Frameless),
            // After `push rbp`: both spellings of `mov rbp, rsp`, or `sub rsp`.
            (
                Arch::X86_64,
                [.., 0x55],
                [0x48, 0x89 | 0x8b, 0xe5 | 0xec, _] | [0x48, _, 0xec, _],
            ) => Some(Shape::PointerPushed),
            // `stp x29, x30, [sp, -16]!`, and `ret`.
            (Arch::Arm64, _, [0xfd, 0x7b, 0xbf, 0xa9] | [0xc0, 0x03, 0x5f, 0xd6]) => {
                Some(Shape::Frameless)
            }
            (Arch::Arm64, [.., 0xfd, 0x7b, 0xbf, 0xa9], _) => Some(Shape::PointerPushed),
            _ => None,
        }
    }
}

/// Whether a word can be a return address, since the instruction before it is a call.
pub fn follows_a_call(memory: &mut Memory, arch: Arch, address: u64) -> bool {
    let start = address.wrapping_sub(8);
    if !memory.is_resident(start) {
        return false;
    }
    let Some(code) = memory.array::<8>(start) else {
        return false;
    };
    if arch == Arch::Arm64 {
        let word = (u64::from_le_bytes(code) >> 32) as u32;
        // `bl` and `blr`.
        return word >> 26 == 0b10_0101 || word & 0xffff_fc1f == 0xd63f_0000;
    }
    // A call to an offset, or one through a register or memory in each of its lengths.
    code[3] == 0xe8
        || matches!(
            code,
            [.., 0xff, 0x10..=0x17 | 0xd0..=0xd7]
                | [.., 0xff, 0x14 | 0x50..=0x57, _]
                | [.., 0xff, 0x54, _, _]
                | [_, _, 0xff, 0x15 | 0x90..=0x97, ..]
                | [_, 0xff, 0x94, ..]
        )
}
