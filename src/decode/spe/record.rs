//! One SPE record: the values of the packets that describe a sampled operation.

use super::packet::{FIELDS, Field, OPERATION_CLASS};

/// An address packet holds 56 bits of the address, and above them flags or a tag.
const ADDRESS_MASK: u64 = (1 << 56) - 1;
/// The top byte of an address in the kernel's half.
const KERNEL_TOP_BYTE: u64 = !ADDRESS_MASK;
const EXCEPTION_LEVEL_SHIFT: u32 = 61;
const NON_SECURE: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub(super) values: [u64; FIELDS],
    /// A bit for each field that the record has.
    pub(super) present: u16,
}

impl Record {
    #[inline]
    pub fn get(&self, field: Field) -> Option<u64> {
        (self.present >> field as u32 & 1 == 1).then(|| self.values[field as usize])
    }

    #[inline]
    pub(super) fn set(&mut self, field: Field, value: u64) {
        self.values[field as usize] = value;
        self.present |= 1 << field as u32;
    }

    #[inline]
    pub fn exception_level(&self) -> u8 {
        (self.values[Field::Pc as usize] >> EXCEPTION_LEVEL_SHIFT & 0b11) as u8
    }

    /// A host kernel runs at EL1, or under VHE at EL2.
    #[inline]
    pub fn in_kernel(&self) -> bool {
        self.values[Field::Pc as usize] & NON_SECURE != 0 && matches!(self.exception_level(), 1 | 2)
    }

    #[inline]
    pub fn pc(&self) -> u64 {
        let top_byte = if self.in_kernel() { KERNEL_TOP_BYTE } else { 0 };
        self.values[Field::Pc as usize] & ADDRESS_MASK | top_byte
    }

    /// Without its tag.
    #[inline]
    pub fn virtual_address(&self) -> Option<u64> {
        let address = self.get(Field::Virtual)? & ADDRESS_MASK;
        let in_kernel_half = address >> 52 == 0xF;
        let top_byte = if in_kernel_half { KERNEL_TOP_BYTE } else { 0 };
        Some(address | top_byte)
    }

    #[inline]
    pub fn physical_address(&self) -> Option<u64> {
        self.get(Field::Physical).map(|raw| raw & ADDRESS_MASK)
    }

    /// The class and the payload.
    #[inline]
    pub fn operation(&self) -> Option<(u8, u8)> {
        let [header, payload, ..] = self.get(Field::Operation)?.to_le_bytes();
        Some((header & OPERATION_CLASS, payload))
    }
}
