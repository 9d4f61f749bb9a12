//! Where in a function's code its start, its returns and its tail calls can be probed.
//!
//! The kernel's return probes rewrite the stack, which kills C++ and Go programs. So each return instruction gets a
//! probe of its own. A probe inside an instruction would corrupt it, so code that does not decode cleanly gets none.

use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::amd64::{InstDecoder, Opcode, Operand};

use crate::model::Arch;

/// Go's check for room on the stack is among so many first instructions.
const STACK_CHECK_LENGTH: usize = 6;
const UNDECODED: &str = "its code does not decode cleanly";

/// Offsets from the function's start.
#[derive(Clone, Debug, PartialEq)]
pub struct Sites {
    pub entry: u64,
    pub returns: Vec<u64>,
    pub jumps_out: Vec<JumpOut>,
}

/// A jump out of the function that is always taken, and whose target is written in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct JumpOut {
    pub offset: u64,
    pub target: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Next,
    Call,
    Return,
    /// To this offset, which may lie outside the function.
    Jump(i64),
    Branch(i64),
}

#[derive(Clone, Copy)]
struct Decoded {
    offset: i64,
    flow: Flow,
}

impl Decoded {
    fn target(&self) -> Option<i64> {
        match self.flow {
            Flow::Jump(target) | Flow::Branch(target) => Some(target),
            Flow::Next | Flow::Call | Flow::Return => None,
        }
    }
}

fn decode_x86(code: &[u8]) -> Result<Vec<Decoded>, &'static str> {
    let decoder = InstDecoder::default();
    let mut all = Vec::new();
    let mut offset = 0;
    while offset < code.len() {
        let instruction = decoder
            .decode_slice(&code[offset..])
            .map_err(|_| UNDECODED)?;
        let end = offset + instruction.len().to_const() as usize;
        let target = match (instruction.operand_count() > 0).then(|| instruction.operand(0)) {
            Some(Operand::ImmediateI8 { imm }) => Some(end as i64 + i64::from(imm)),
            Some(Operand::ImmediateI32 { imm }) => Some(end as i64 + i64::from(imm)),
            _ => None,
        };
        let flow = match (instruction.opcode(), target) {
            (Opcode::RETURN, _) => Flow::Return,
            (Opcode::CALL, _) => Flow::Call,
            (Opcode::JMP, Some(target)) => Flow::Jump(target),
            (Opcode::LOOP | Opcode::LOOPZ | Opcode::LOOPNZ | Opcode::JRCXZ, Some(target)) => {
                Flow::Branch(target)
            }
            (opcode, Some(target)) if opcode.is_jcc() => Flow::Branch(target),
            _ => Flow::Next,
        };
        all.push(Decoded {
            offset: offset as i64,
            flow,
        });
        offset = end;
    }
    Ok(all)
}

fn decode_arm64(code: &[u8]) -> Result<Vec<Decoded>, &'static str> {
    let mut all = Vec::new();
    for (offset, bytes) in (0..).step_by(4).zip(code.as_chunks().0) {
        let word = u32::from_le_bytes(*bytes);
        // A signed number of instructions, in `bits` bits from bit `low`.
        let target = |low: u32, bits: u32| {
            offset + 4 * i64::from((word << (32 - low - bits)) as i32 >> (32 - bits))
        };
        let flow = match word {
            0xd65f_0bff | 0xd65f_0fff => {
                return Err("it returns by retaa or retab, which the kernel cannot probe");
            }
            _ if word & 0xffff_fc1f == 0xd65f_0000 => Flow::Return,
            _ if word & 0xfc00_0000 == 0x9400_0000 => Flow::Call,
            _ if word & 0xfc00_0000 == 0x1400_0000 => Flow::Jump(target(0, 26)),
            // B.cond, and then CBZ and CBNZ.
            _ if word & 0xff00_0000 == 0x5400_0000 || word & 0x7e00_0000 == 0x3400_0000 => {
                Flow::Branch(target(5, 19))
            }
            // TBZ and TBNZ.
            _ if word & 0x7e00_0000 == 0x3600_0000 => Flow::Branch(target(5, 14)),
            _ => Flow::Next,
        };
        all.push(Decoded { offset, flow });
    }
    Ok(all)
}

/// A Go function that lacks room on its stack calls the runtime and starts again. What follows that check runs once.
fn after_stack_check(code: &[Decoded]) -> Option<i64> {
    let first = &code[..code.len().min(STACK_CHECK_LENGTH)];
    let check = first
        .iter()
        .find(|one| matches!(one.flow, Flow::Branch(_)))?;
    let mut grows_stack = code
        .iter()
        .skip_while(|one| Some(one.offset) != check.target())
        .map(|one| one.flow);
    let mut jumps = grows_stack.by_ref().filter(|flow| *flow != Flow::Next);
    if [jumps.next(), jumps.next()] != [Some(Flow::Call), Some(Flow::Jump(0))] {
        return None;
    }
    let last_check = first.iter().rposition(|one| one.flow == check.flow)?;
    Some(code.get(last_check + 1)?.offset)
}

/// An error says why the function cannot be timed.
pub fn find_sites(arch: Arch, code: &[u8], is_go: bool) -> Result<Sites, &'static str> {
    let decoded = match arch {
        Arch::X86_64 => decode_x86(code)?,
        Arch::Arm64 => decode_arm64(code)?,
        Arch::Arm32 | Arch::Other => return Err("it is not x86-64 or arm64 code"),
    };
    let entry = is_go
        .then(|| after_stack_check(&decoded))
        .flatten()
        .unwrap_or(0);
    let is_inside = |target: &i64| (0..code.len() as i64).contains(target);
    for target in decoded.iter().filter_map(Decoded::target).filter(is_inside) {
        if target == entry {
            return Err(
                "it loops back to its first instruction, so its calls cannot be told from its rounds",
            );
        }
        // The C library jumps over a `lock` prefix.
        let is_start = |offset: i64| {
            decoded
                .binary_search_by_key(&offset, |one| one.offset)
                .is_ok()
        };
        let skips_lock = target > 0 && code[target as usize - 1] == 0xf0 && is_start(target - 1);
        if !is_start(target) && !skips_lock {
            return Err(UNDECODED);
        }
    }
    let mut sites = Sites {
        entry: entry as u64,
        returns: Vec::new(),
        jumps_out: Vec::new(),
    };
    for instruction in &decoded {
        let offset = instruction.offset as u64;
        match instruction.flow {
            Flow::Return => sites.returns.push(offset),
            Flow::Jump(target) if !is_inside(&target) => {
                sites.jumps_out.push(JumpOut { offset, target });
            }
            _ => {}
        }
    }
    Ok(sites)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn x86(code: &str, is_go: bool) -> Result<Sites, &'static str> {
        find_sites(
            Arch::X86_64,
            &hex::decode(code.replace(' ', "")).unwrap(),
            is_go,
        )
    }

    fn sites(entry: u64, returns: &[u64]) -> Result<Sites, &'static str> {
        Ok(Sites {
            entry,
            returns: returns.into(),
            jumps_out: Vec::new(),
        })
    }

    #[test]
    fn a_byte_of_a_constant_is_no_return_and_doubtful_code_gets_no_probe() {
        // mov eax, 0xc3; je over the first return; ret; ret
        assert_eq!(x86("b8c3000000 7401 c3 c3", false), sites(0, &[7, 8]));
        assert_eq!(x86("90 eb01 b8c3000000 c3", false), Err(UNDECODED));
        assert_eq!(x86("90 c3 b8c3", false), Err(UNDECODED));
        assert!(
            x86("ffc8 75fc c3", false)
                .unwrap_err()
                .contains("loops back")
        );
    }

    #[test]
    fn only_a_direct_jump_that_is_always_taken_leads_out() {
        // je out; jmp rax; jmp to the next; jmp out
        let jumps = x86("7470 ffe0 eb00 e900100000", false).unwrap().jumps_out;
        let out = |offset, target| JumpOut { offset, target };
        assert_eq!(jumps, [out(6, 0x100b)]);
        // nop; b to two instructions before the start
        let code = [0xd503_201fu32, 0x17ff_fffd].map(u32::to_le_bytes).concat();
        let jumps = find_sites(Arch::Arm64, &code, false).unwrap().jumps_out;
        assert_eq!(jumps, [out(4, -8)]);
    }

    #[test]
    fn a_go_function_starts_after_its_stack_check() {
        // cmp rsp, [r14+16]; jbe; push rbp; pop rbp; ret; call morestack; jmp to the start
        assert_eq!(
            x86("493b6610 7603 55 5d c3 e800100000 ebf0", true),
            sites(6, &[8])
        );
        // ldr; cmp; b.ls; nop; ret; bl morestack; b to the start
        let words = [
            0xf940_0b90u32,
            0xeb30_63ff,
            0x5400_0069,
            0xd503_201f,
            0xd65f_03c0,
            0x9400_1000,
            0x17ff_fffa,
        ];
        let code = words.map(u32::to_le_bytes).concat();
        assert_eq!(find_sites(Arch::Arm64, &code, true), sites(12, &[16]));
        assert!(find_sites(Arch::Arm64, &code, false).is_err());
    }

    #[test]
    fn any_bytes_give_sites_within_them_or_a_reason() {
        let mut rng = fastrand::Rng::with_seed(15);
        let bytes = [
            0xc3, 0x90, 0x74, 0xeb, 0xe8, 0xf0, 0x00, 0x01, 0xfe, 0x5f, 0xd6, 0x03, 0xc0, 0x54,
            0x17,
        ];
        for _ in 0..20_000 {
            let code = Vec::from_iter((0..rng.usize(..24)).map(|_| rng.choice(bytes).unwrap()));
            let arch = rng.choice([Arch::X86_64, Arch::Arm64]).unwrap();
            if let Ok(sites) = find_sites(arch, &code, rng.bool()) {
                let jumps = sites.jumps_out.iter().map(|jump| jump.offset);
                assert!(
                    jumps
                        .chain(sites.returns)
                        .all(|site| site < code.len() as u64)
                );
            }
        }
    }
}
