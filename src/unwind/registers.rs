//! The registers of a frame and the copy of a stack, which are all that a walk can read.

use crate::decode::Words;
use crate::model::Arch;

/// A register, by its DWARF number.
pub type Register = u8;

/// arm64's 31 general registers and its stack pointer. x86-64 has 16, and then the return address.
const REGISTER_COUNT: usize = 32;
pub const MOST_SAVED: usize = 12;
/// The places of two registers in [`Abi::saved`].
pub const SAVED_FRAME_POINTER: usize = 0;
pub const SAVED_RETURN_ADDRESS: usize = 1;

/// How one instruction set uses its registers.
#[derive(Debug)]
pub struct Abi {
    pub arch: Arch,
    pub stack_pointer: Register,
    /// The frame pointer, the return address, and then the other registers that a call preserves.
    pub saved: &'static [Register],
    /// A bit for each of those.
    pub saved_mask: u32,
    /// The register for each bit of perf's mask.
    perf_order: &'static [Option<Register>],
    /// The bit of the instruction pointer.
    perf_instruction_pointer: u32,
    /// All general registers. Some assembly keeps its frame in one that a call does not preserve.
    pub perf_mask: u64,
}

const fn mask_of(registers: &[Register]) -> u32 {
    match registers {
        [] => 0,
        [first, rest @ ..] => 1 << *first | mask_of(rest),
    }
}

const X86_64_SAVED: &[Register] = &[6, 16, 3, 12, 13, 14, 15];
const ARM64_SAVED: &[Register] = &[29, 30, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28];

#[rustfmt::skip]
const X86_64: Abi = Abi {
    arch: Arch::X86_64,
    stack_pointer: 7,
    saved: X86_64_SAVED,
    saved_mask: mask_of(X86_64_SAVED),
    perf_order: &[
        Some(0), Some(3), Some(2), Some(1), Some(4), Some(5), Some(6), Some(7),
        // The instruction pointer, the flags and the segments.
        None, None, None, None, None, None, None, None,
        Some(8), Some(9), Some(10), Some(11), Some(12), Some(13), Some(14), Some(15),
    ],
    perf_instruction_pointer: 8,
    perf_mask: 0xff_01ff,
};

const ARM64_PERF_ORDER: [Option<Register>; REGISTER_COUNT] = {
    let mut order = [None; REGISTER_COUNT];
    let mut bit = 0;
    while bit < REGISTER_COUNT {
        order[bit] = Some(bit as Register);
        bit += 1;
    }
    order
};

const ARM64: Abi = Abi {
    arch: Arch::Arm64,
    stack_pointer: 31,
    saved: ARM64_SAVED,
    saved_mask: mask_of(ARM64_SAVED),
    perf_order: &ARM64_PERF_ORDER,
    perf_instruction_pointer: 32,
    perf_mask: 0x1_ffff_ffff,
};

impl Abi {
    pub fn of(arch: Arch) -> Option<&'static Self> {
        match arch {
            Arch::X86_64 => Some(&X86_64),
            Arch::Arm64 => Some(&ARM64),
            Arch::Arm32 | Arch::Other => None,
        }
    }

    pub fn frame_pointer(&self) -> Register {
        self.saved[SAVED_FRAME_POINTER]
    }

    pub fn return_address(&self) -> Register {
        self.saved[SAVED_RETURN_ADDRESS]
    }
}

/// How a frame came to be where it is in its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// A sample or a signal stopped it before this instruction.
    Interrupted(u64),
    /// It has made a call, which returns to this address.
    Calling(u64),
}

impl Position {
    pub fn address(self) -> u64 {
        match self {
            Self::Interrupted(address) | Self::Calling(address) => address,
        }
    }

    /// An address within the instruction that it is at. A return address lies past its call, perhaps in the next
    /// function.
    pub fn code(self) -> u64 {
        match self {
            Self::Interrupted(address) => address,
            Self::Calling(address) => address.wrapping_sub(1),
        }
    }
}

/// One frame: where it is, and the registers whose values in it are known.
#[derive(Clone, Copy)]
pub struct Frame {
    pub position: Position,
    values: [u64; REGISTER_COUNT],
    /// A bit for each register.
    known: u32,
}

impl Frame {
    pub fn at(position: Position) -> Self {
        Self {
            position,
            values: [0; REGISTER_COUNT],
            known: 0,
        }
    }

    /// From a sample's registers, which are those of the mask. `None` if there is no user code in them.
    pub fn sampled(abi: &Abi, mut mask: u64, words: Words) -> Option<Self> {
        let mut frame = Self::at(Position::Interrupted(0));
        for word in words.iter() {
            let bit = mask.trailing_zeros();
            mask &= mask.wrapping_sub(1);
            if bit == abi.perf_instruction_pointer {
                frame.position = Position::Interrupted(word);
            } else if let Some(Some(register)) = abi.perf_order.get(bit as usize) {
                frame.set(*register, Some(word));
            }
        }
        // The kernel's threads that work for a process have registers, but no address in them.
        (frame.position.address() != 0).then_some(frame)
    }

    #[inline]
    pub fn get(&self, register: Register) -> Option<u64> {
        let value = self.values.get(usize::from(register))?;
        (self.known >> register & 1 == 1).then_some(*value)
    }

    #[inline]
    pub fn set(&mut self, register: Register, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u32::from(value.is_some()) << register;
        }
    }

    /// Forgets the registers that have no bit in the mask.
    #[inline]
    pub fn keep_registers(&mut self, mask: u32) {
        self.known &= mask;
    }
}

/// The bytes of a stack from the sampled stack pointer up. They may hold secrets, so this cannot be printed.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
}

impl StackCopy<'_> {
    /// `None` outside the copy.
    #[inline]
    pub fn word(&self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        let bytes = self.bytes.get(offset..)?.first_chunk()?;
        Some(u64::from_le_bytes(*bytes))
    }
}
