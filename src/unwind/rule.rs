//! How to find the caller at one address, in a form that is small enough to cache and quick to apply.

use gimli::{CfaRule, RegisterRule};

use super::registers::{Abi, MOST_SAVED, Register, SAVED_FRAME_POINTER, SAVED_RETURN_ADDRESS};
use crate::model::Arch;
use crate::symbols::{GoFrame, Row};

/// A register that the function has not saved, and so has not changed.
pub const UNCHANGED: i16 = 0;

/// The rule of nearly all compiled code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offsets {
    /// The caller's stack pointer is this register and `offset`.
    pub base: Register,
    pub offset: i32,
    /// Where each of [`Abi::saved`] lies, from the caller's stack pointer.
    pub saved: [i16; MOST_SAVED],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Nothing called this code.
    Root,
    Offsets(Offsets),
    /// It needs more than offsets, so its row of the table is worked out for each frame.
    Expressions,
    /// Go's code with a frame. Its chain of frame pointers ends in 0.
    GoFrame,
    /// The same, but if it was interrupted here, it has pushed the frame pointer and may not have set it.
    GoPrologue,
    /// No table covers the code. It may be the stub that a signal handler returns to, and else may keep a frame pointer.
    Uncovered,
    /// A runtime made the code, which may keep a frame pointer.
    Generated,
    SignalReturn,
    /// The root of a new thread, to which the call returns 0. In the thread that made it, it has no frame.
    CloneCall,
    /// Its entry in the table is malformed or too long.
    Damaged,
}

impl Offsets {
    /// A function that has left the stack as the call did.
    pub fn frameless(abi: &Abi) -> Self {
        let mut offsets = Self {
            base: abi.stack_pointer,
            offset: 0,
            saved: [UNCHANGED; MOST_SAVED],
        };
        if abi.arch == Arch::X86_64 {
            offsets.offset = 8;
            offsets.saved[SAVED_RETURN_ADDRESS] = -8;
        }
        offsets
    }

    /// A frame of so many bytes, which ends with the frame pointer and the return address.
    pub fn sized(abi: &Abi, bytes: i32) -> Self {
        let mut offsets = Self::frameless(abi);
        offsets.offset = bytes;
        offsets.saved[SAVED_RETURN_ADDRESS] = -8;
        offsets.saved[SAVED_FRAME_POINTER] = -16;
        offsets
    }

    /// Whether a function that is in a call here has its frame pointer at the caller's, with the return address above.
    pub fn keeps_frame_pointer(&self, abi: &Abi) -> bool {
        let frame_pointer = self.saved[SAVED_FRAME_POINTER];
        let is_pair = frame_pointer != UNCHANGED
            && frame_pointer.checked_add(8) == Some(self.saved[SAVED_RETURN_ADDRESS]);
        // arm64's tables go on counting from the stack pointer after the frame pointer is set.
        is_pair
            && (abi.arch == Arch::Arm64 || (self.base == abi.frame_pointer() && self.offset == 16))
    }

    fn of_row(row: &Row, abi: &Abi) -> Option<Self> {
        let CfaRule::RegisterAndOffset { register, offset } = *row.rules.cfa() else {
            return None;
        };
        let mut offsets = Self {
            base: register.0.try_into().ok()?,
            offset: offset.try_into().ok()?,
            saved: [UNCHANGED; MOST_SAVED],
        };
        for (register, rule) in row.rules.registers() {
            if register.0 == u16::from(abi.stack_pointer) {
                return None;
            }
            let mut saved = abi.saved.iter();
            let Some(place) = saved.position(|saved| u16::from(*saved) == register.0) else {
                continue;
            };
            offsets.saved[place] = match *rule {
                RegisterRule::SameValue => UNCHANGED,
                RegisterRule::Offset(offset) if offset != 0 => offset.try_into().ok()?,
                _ => return None,
            };
        }
        Some(offsets)
    }
}

impl Rule {
    pub fn of_row(row: &Row, abi: &Abi) -> Self {
        let return_address = gimli::Register(abi.return_address().into());
        if row.is_signal_return {
            Self::SignalReturn
        } else if row.rules.register(return_address) == Some(RegisterRule::Undefined) {
            Self::Root
        } else {
            Offsets::of_row(row, abi).map_or(Self::Expressions, Self::Offsets)
        }
    }

    pub fn of_go(frame: GoFrame, abi: &Abi) -> Self {
        match frame {
            GoFrame::None => Self::Offsets(Offsets::frameless(abi)),
            GoFrame::PointerPushed => Self::GoPrologue,
            GoFrame::Whole => Self::GoFrame,
            GoFrame::Top => Self::Root,
        }
    }

    /// Whether the chain of frame pointers has the caller of a function that is in a call here.
    pub fn is_in_chain(&self, abi: &Abi) -> bool {
        match self {
            Self::Offsets(offsets) => offsets.keeps_frame_pointer(abi),
            Self::GoFrame | Self::GoPrologue | Self::Generated => true,
            Self::Root
            | Self::Expressions
            | Self::Uncovered
            | Self::SignalReturn
            | Self::CloneCall
            | Self::Damaged => false,
        }
    }
}
