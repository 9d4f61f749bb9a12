//! How much of its frame machine code has where a sample interrupted it. The instructions before it tell.

use crate::model::Arch;
use crate::runtimes::instructions::{ARM64_RET, Shape, Window};

/// Code has built its frame after so many bytes.
const LONGEST_PROLOGUE: u64 = 48;

fn is_outside_x86_frame(window: &Window, is_near_start: bool) -> bool {
    /// `push rbp` with `mov rbp, rsp`, and `mov rsp, rbp` with `pop rbp`.
    const ENTER: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
    const LEAVE: [u8; 4] = [0x48, 0x8b, 0xe5, 0x5d];
    /// In bytes, from the second of those to the return.
    const LONGEST_EPILOGUE: usize = 14;

    let has = |code: &[u8], wanted: [u8; 4]| code.windows(4).any(|one| one == wanted);
    let before = window.before();
    let recent = &before[before.len().saturating_sub(LONGEST_EPILOGUE)..];
    (is_near_start && !has(before, ENTER)) || has(recent, LEAVE)
}

fn is_outside_arm64_frame(window: &Window, is_near_start: bool) -> bool {
    /// `mov x29, sp`, and `ldp x29, x30, [sp], 16`.
    const ENTER: u32 = 0x9100_03fd;
    const LEAVE: u32 = 0xa8c1_7bfd;
    /// In instructions. Those after the second drop the arguments, whose number the caller chose.
    const LONGEST_EPILOGUE: usize = 12;

    let earlier = || window.arm64_words_backwards();
    let recent = earlier().take(LONGEST_EPILOGUE);
    let mut since_return = recent.take_while(|word| *word != ARM64_RET);
    (is_near_start && !earlier().any(|word| word == ENTER))
        || since_return.any(|word| word == LEAVE)
}

/// The shape that code seems to have so many bytes from its start.
pub fn shape_at(window: &Window, offset: u64) -> Shape {
    let is_near_start = offset < LONGEST_PROLOGUE;
    let is_outside = match window.arch {
        Arch::X86_64 => is_outside_x86_frame(window, is_near_start),
        _ => is_outside_arm64_frame(window, is_near_start),
    };
    match window.boundary_shape() {
        Some(shape) => shape,
        None if is_outside => Shape::Frameless,
        None => Shape::Linked,
    }
}
