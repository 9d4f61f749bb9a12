//! How much of its frame compiled code has where a sample interrupted it. The instructions around it tell.

use super::code_cache::Blob;
use crate::model::Arch;
use crate::runtimes::instructions::{ARM64_RET, Shape, Window};

/// `sub` or `add` of this many bytes to the stack pointer, in its short and its long form.
fn x86_adjustments(operation: u8, bytes: u64) -> [Vec<u8>; 2] {
    let short = vec![0x48, 0x83, operation, bytes as u8];
    let long = [
        [0x48, 0x81, operation].as_slice(),
        &(bytes as u32).to_le_bytes(),
    ]
    .concat();
    [short, long]
}

/// What follows the last of some instructions.
fn after_last<'a>(code: &'a [u8], instructions: &[Vec<u8>]) -> Option<&'a [u8]> {
    let mut ends = (0..=code.len()).rev();
    let end = ends.find(|end| instructions.iter().any(|one| code[..*end].ends_with(one)))?;
    Some(&code[end..])
}

fn x86_shape(window: &Window, frame_bytes: u64, is_in_prologue: bool) -> Shape {
    const SUB: u8 = 0xec;
    const ADD: u8 = 0xc4;
    const POP_RBP: u8 = 0x5d;
    const RET: u8 = 0xc3;
    /// The longest poll for a safepoint, which stands between the `pop` and the `ret`.
    const LONGEST_POLL: usize = 14;

    let before = window.before();
    let below_frame_pointer = frame_bytes.saturating_sub(16);
    if is_in_prologue {
        let after_push = x86_adjustments(SUB, below_frame_pointer);
        // This form stores the frame pointer with its next instruction.
        let without_push = x86_adjustments(SUB, below_frame_pointer + 8);
        return match after_last(before, &without_push) {
            Some([]) => Shape::Unsaved(frame_bytes),
            Some(_) => Shape::Sized(frame_bytes),
            None if after_last(before, &after_push).is_some() => Shape::Sized(frame_bytes),
            None => window.boundary_shape().unwrap_or(Shape::Frameless),
        };
    }
    match after_last(before, &x86_adjustments(ADD, below_frame_pointer)) {
        Some([]) => Shape::PointerPushed,
        Some([POP_RBP, poll @ ..]) if poll.len() <= LONGEST_POLL && poll.last() != Some(&RET) => {
            Shape::Frameless
        }
        _ => Shape::Sized(frame_bytes),
    }
}

fn arm64_shape(window: &Window, frame_bytes: u64, is_in_prologue: bool) -> Shape {
    /// The instructions without their immediates.
    const IMMEDIATE_12: u32 = 0x007f_fc00;
    const IMMEDIATE_7: u32 = 0x003f_8000;
    const SUB_SP: u32 = 0xd100_03ff;
    const ADD_SP: u32 = 0x9100_03ff;
    const STORE_PAIR: u32 = 0xa900_7bfd;
    const PUSH_PAIR: u32 = 0xa980_7bfd;
    const POP_PAIR: u32 = 0xa8c0_7bfd;
    const LOAD_PAIR: u32 = 0xa940_7bfd;
    /// An epilogue has at most so many instructions.
    const LONGEST_EPILOGUE: usize = 7;

    let is_pair = |word: u32, instruction| word & !IMMEDIATE_7 == instruction;
    let is_sum = |word: u32, instruction| word & !IMMEDIATE_12 == instruction;
    let earlier: Vec<u32> = window.arm64_words_backwards().collect();
    if is_in_prologue {
        let has = |is_it: &dyn Fn(u32) -> bool| earlier.iter().any(|word| is_it(*word));
        let is_lowered = has(&|word| is_sum(word, SUB_SP));
        let is_pushed = has(&|word| is_pair(word, PUSH_PAIR));
        let is_stored = is_pushed || has(&|word| is_pair(word, STORE_PAIR));
        return match (is_lowered, is_stored) {
            (true, true) => Shape::Sized(frame_bytes),
            (true, false) => Shape::Unsaved(frame_bytes),
            (false, true) => Shape::PointerPushed,
            (false, false) => Shape::Frameless,
        };
    }
    let recent = earlier.iter().take(LONGEST_EPILOGUE);
    let recent: Vec<u32> = recent
        .take_while(|word| **word != ARM64_RET)
        .copied()
        .collect();
    let has_left = recent.iter().any(|word| is_pair(*word, POP_PAIR))
        || recent
            .windows(2)
            .any(|pair| is_sum(pair[0], ADD_SP) && is_pair(pair[1], LOAD_PAIR));
    if has_left {
        Shape::Frameless
    } else {
        Shape::Sized(frame_bytes)
    }
}

pub fn shape_of_method(window: &Window, blob: &Blob, address: u64) -> Shape {
    let is_in_prologue = blob.frame_complete.is_none_or(|start| address < start);
    match window.arch {
        Arch::X86_64 => x86_shape(window, blob.frame_bytes, is_in_prologue),
        _ => arm64_shape(window, blob.frame_bytes, is_in_prologue),
    }
}
