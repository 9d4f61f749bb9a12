//! The jumps in generated code, which say what runs next.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::amd64::InstDecoder;

use crate::model::Arch;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Jump {
    /// Where its instruction ends.
    pub end: u64,
    pub target: u64,
    pub is_conditional: bool,
}

fn x86_jump(instruction: &[u8], end: u64) -> Option<Jump> {
    let (distance, is_conditional) = match *instruction {
        [0xeb, distance] => (i32::from(distance as i8), false),
        [0x70..=0x7f, distance] => (i32::from(distance as i8), true),
        [0xe9, a, b, c, d] => (i32::from_le_bytes([a, b, c, d]), false),
        [0x0f, 0x80..=0x8f, a, b, c, d] => (i32::from_le_bytes([a, b, c, d]), true),
        _ => return None,
    };
    Some(Jump {
        end,
        target: end.checked_add_signed(distance.into())?,
        is_conditional,
    })
}

fn arm64_jump(word: u32, start: u64) -> Option<Jump> {
    let signed = word as i32;
    // Each has its distance in words.
    let (distance, is_conditional) = match word >> 24 {
        // `b`
        0x14..=0x17 => (signed << 6 >> 6, false),
        // `b.cond`, `cbz` and `cbnz`
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => (signed << 8 >> 13, true),
        // `tbz` and `tbnz`
        0x36 | 0x37 | 0xb6 | 0xb7 => (signed << 13 >> 18, true),
        _ => return None,
    };
    Some(Jump {
        end: start.checked_add(4)?,
        target: start.checked_add_signed(4 * i64::from(distance))?,
        is_conditional,
    })
}

/// The direct jumps of some code that begins with an instruction, at `offset`.
pub fn jumps(arch: Arch, mut code: &[u8], mut offset: u64) -> impl Iterator<Item = Jump> {
    let instructions = std::iter::from_fn(move || {
        if arch == Arch::Arm64 {
            let word = u32::from_le_bytes(code.split_off(..4)?.try_into().ok()?);
            offset += 4;
            return Some(arm64_jump(word, offset - 4));
        }
        let length = InstDecoder::default()
            .decode_slice(code)
            .ok()?
            .len()
            .to_const();
        offset += length;
        Some(x86_jump(code.split_off(..length as usize)?, offset))
    });
    instructions.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn targets(arch: Arch, code: &[u8]) -> Vec<(u64, bool)> {
        let found = jumps(arch, code, 100);
        found
            .map(|jump| (jump.target, jump.is_conditional))
            .collect()
    }

    #[test]
    fn bytes_within_another_instruction_are_no_jump() {
        // `mov eax, 0xebebebeb`, `jl` to the start, and `jmp` to the next instruction.
        let code = [0xb8, 0xeb, 0xeb, 0xeb, 0xeb, 0x7c, 0xf9, 0xe9, 0, 0, 0, 0];
        assert_eq!(targets(Arch::X86_64, &code), [(100, true), (112, false)]);
    }

    #[test]
    fn each_form_of_arm64_jump_is_found_and_a_call_is_none() {
        // `bl`, then `b`, `b.lt`, `cbnz x3` and `tbz x3, 40` to the start, and `cbz w0` past the end.
        let code: [u32; 6] = [
            0x9400_0000,
            0x17ff_ffff,
            0x54ff_ffcb,
            0xb5ff_ffa3,
            0xb647_ff83,
            0x3400_0020,
        ];
        let code = code.map(u32::to_le_bytes);
        assert_eq!(
            targets(Arch::Arm64, code.as_flattened()),
            [
                (100, false),
                (100, true),
                (100, true),
                (100, true),
                (124, true)
            ]
        );
    }
}
