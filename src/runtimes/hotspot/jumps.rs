//! The jumps in x86-64 code, which say what runs next.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::amd64::InstDecoder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Jump {
    pub target: u64,
    pub is_conditional: bool,
}

fn jump(instruction: &[u8], end: u64) -> Option<Jump> {
    let (distance, is_conditional) = match *instruction {
        [0xeb, distance] => (i32::from(distance as i8), false),
        [0x70..=0x7f, distance] => (i32::from(distance as i8), true),
        [0xe9, a, b, c, d] => (i32::from_le_bytes([a, b, c, d]), false),
        [0x0f, 0x80..=0x8f, a, b, c, d] => (i32::from_le_bytes([a, b, c, d]), true),
        _ => return None,
    };
    Some(Jump {
        target: end.checked_add_signed(distance.into())?,
        is_conditional,
    })
}

/// The direct jumps of some code that begins with an instruction, at `offset`.
pub fn jumps(mut code: &[u8], mut offset: u64) -> impl Iterator<Item = Jump> {
    let instructions = std::iter::from_fn(move || {
        let length = InstDecoder::default()
            .decode_slice(code)
            .ok()?
            .len()
            .to_const();
        offset += length;
        Some(jump(code.split_off(..length as usize)?, offset))
    });
    instructions.flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_within_another_instruction_are_no_jump() {
        // `mov eax, 0xebebebeb`, `jl` to the start, and `jmp` to the next instruction.
        let code = [0xb8, 0xeb, 0xeb, 0xeb, 0xeb, 0x7c, 0xf9, 0xe9, 0, 0, 0, 0];
        let found = jumps(&code, 100).map(|jump| (jump.target, jump.is_conditional));
        assert_eq!(Vec::from_iter(found), [(100, true), (112, false)]);
    }
}
