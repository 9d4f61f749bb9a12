//! Machine code of x86-64 and arm64: its text, and its jumps.

use yaxpeax_arch::{Decoder, LengthedInstruction, U8Reader};

use crate::model::{Arch, Line};

#[derive(Clone, Debug, serde::Serialize)]
pub struct Instruction {
    pub file_address: u64,
    pub bytes: String,
    pub text: String,
    pub line: Option<Line>,
}

const UNKNOWN: &str = "(unknown)";
const ARM64_LENGTH: usize = 4;

/// The first instruction's length and text.
fn decode(arch: Arch, code: &[u8]) -> Option<(usize, String)> {
    match arch {
        Arch::X86_64 => match yaxpeax_x86::amd64::InstDecoder::default().decode_slice(code) {
            Ok(decoded) => Some((decoded.len().to_const() as usize, decoded.to_string())),
            Err(_) => Some((1, UNKNOWN.into())),
        },
        Arch::Arm64 => {
            let decoder = yaxpeax_arm::armv8::a64::InstDecoder::default();
            match decoder.decode(&mut U8Reader::new(code)) {
                Ok(decoded) => Some((ARM64_LENGTH, decoded.to_string())),
                Err(_) => Some((ARM64_LENGTH, UNKNOWN.into())),
            }
        }
        Arch::Arm32 | Arch::Other => None,
    }
}

/// Where each conditional jump with a 32-bit distance ends, and where it leads, from the start of the code. Nothing
/// is decoded, so some are only bytes that look like one.
pub fn x86_conditional_jumps(code: &[u8]) -> impl Iterator<Item = (usize, i64)> {
    code.windows(6).enumerate().filter_map(|(at, bytes)| {
        let [0x0f, 0x80..=0x8f, a, b, c, d] = *bytes else {
            return None;
        };
        let end = at + bytes.len();
        Some((
            end,
            end as i64 + i64::from(i32::from_le_bytes([a, b, c, d])),
        ))
    })
}

/// The instructions in some code that starts at `address`.
pub fn disassemble(
    arch: Arch,
    mut code: &[u8],
    mut address: u64,
) -> impl Iterator<Item = Instruction> {
    std::iter::from_fn(move || {
        let (len, text) = decode(arch, code)?;
        let instruction = Instruction {
            file_address: address,
            bytes: hex::encode(code.split_off(..len)?),
            text,
            line: None,
        };
        address = address.wrapping_add(len as u64);
        Some(instruction)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_are_covered_without_gaps() {
        let mut rng = fastrand::Rng::with_seed(6);
        let code: Vec<u8> = std::iter::repeat_with(|| rng.u8(..))
            .take(200_000)
            .collect();
        for arch in [Arch::X86_64, Arch::Arm64] {
            assert_eq!(
                disassemble(arch, &code, 0)
                    .map(|instruction| instruction.bytes)
                    .collect::<String>(),
                hex::encode(&code)
            );
        }
    }
}
