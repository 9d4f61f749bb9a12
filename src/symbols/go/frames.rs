//! Where Go's code has a frame. Go keeps frame pointers, but not in small leaf functions, prologues and epilogues.

use std::ops::Range;

use super::GoTable;
use crate::model::Arch;
use crate::symbols::elf::Elf;

// A function's flags.
const IS_TOP_FRAME: u8 = 1;
const SWITCHES_STACKS: u8 = 2;

/// The low bits of a change hold its [`GoFrame`].
const FRAME_BITS: u32 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum GoFrame {
    /// The return address is where the call left it.
    None,
    /// On x86-64, the frame holds only the caller's frame pointer. The register may not point to it yet.
    PointerPushed,
    Whole,
    /// Nothing called this function.
    Top,
}

#[derive(Debug)]
pub struct GoFrames {
    code: Range<u64>,
    /// The offsets in the code at which the frame changes, each with the frame from there on.
    changes: Vec<u32>,
}

fn frame_of(arch: Arch, flags: u8, size: i32) -> GoFrame {
    match size {
        _ if flags & IS_TOP_FRAME != 0 => GoFrame::Top,
        _ if flags & SWITCHES_STACKS != 0 => GoFrame::Whole,
        0 => GoFrame::None,
        8 if arch == Arch::X86_64 => GoFrame::PointerPushed,
        _ => GoFrame::Whole,
    }
}

impl GoFrames {
    /// `None` for a file that is not Go's.
    pub fn load(elf: &Elf) -> Option<Self> {
        let mut table = GoTable::open(elf)?;
        let mut frames = Self {
            code: table.text..table.text,
            changes: Vec::new(),
        };
        let mut last = None;
        for number in 0..table.count() {
            let function = table.function(number)?;
            // C code that Go's own linker has placed comes after all of Go's, and has no program.
            if function.frame_size_program == 0 {
                continue;
            }
            table.run(&function, function.frame_size_program, |code, size| {
                let frame = frame_of(elf.arch, function.flags, size);
                if last.replace(frame) != Some(frame) {
                    let offset = u32::try_from(code.start - frames.code.start).ok()?;
                    elf.memory.take(2 * size_of::<u32>())?;
                    let change = offset.checked_mul(1 << FRAME_BITS)? | frame as u32;
                    frames.changes.push(change);
                }
                Some(())
            })?;
            frames.code.end = function.code.end;
        }
        frames.changes.shrink_to_fit();
        Some(frames)
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.changes)
    }

    /// `None` outside Go's code.
    pub fn at(&self, address: u64) -> Option<GoFrame> {
        if !self.code.contains(&address) {
            return None;
        }
        let offset = address - self.code.start;
        let has_begun = |change: &u32| u64::from(change >> FRAME_BITS) <= offset;
        let change = self.changes[..self.changes.partition_point(has_begun)].last()?;
        GoFrame::from_repr(change % (1 << FRAME_BITS))
    }
}
