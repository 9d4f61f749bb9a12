//! Objects on V8's heap. The collector moves them, so each is checked for its type before it is used.

use super::layout::{ARRAY_DATA, ARRAY_LENGTH, MAP_TYPE};
use crate::decode::little_endian;
use crate::runtimes::memory::{Memory, as_pointer};

/// Types below this are strings, and their bits say how the characters are kept.
const FIRST_NON_STRING: u16 = 128;
const ONE_BYTE: u16 = 8;
const UNCACHED: u16 = 16;
const REPRESENTATION: u16 = 7;
const SEQUENTIAL: u16 = 0;
const CONCATENATED: u16 = 1;
const EXTERNAL: u16 = 2;
const SLICED: u16 = 3;
const THIN: u16 = 5;
const STRING_LENGTH: u64 = 12;
/// The characters, or the first of a string's two other fields.
const STRING_FIRST: u64 = 16;
const STRING_SECOND: u64 = 24;
const MAX_STRING_PARTS: usize = 32;
const MAX_CHARACTERS: usize = 512;

/// The number in a word that is no pointer.
pub fn small_integer(word: u64) -> Option<i32> {
    (word as u32 == 0).then_some((word >> 32) as i32)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Object {
    pub address: u64,
    pub kind: u16,
}

/// The characters of a string, where they lie in one piece.
#[derive(Clone, Copy)]
pub struct Characters {
    pub address: u64,
    pub count: u64,
    /// Of each, in bytes.
    pub width: u64,
}

/// The address in a strong or a weak reference.
pub fn untagged(word: u64) -> Option<u64> {
    as_pointer(word & !3).filter(|address| word & 1 == 1 && address % 8 == 0)
}

impl Object {
    /// `None` for a number, and for an object that has moved.
    pub fn of(memory: &mut Memory, word: u64) -> Option<Self> {
        let address = untagged(word)?;
        let map = untagged(memory.u64(address)?)?;
        let kind = memory.u16(map + MAP_TYPE)?;
        Some(Self { address, kind })
    }

    /// For a word that may be anything, or stale.
    pub fn of_unknown(memory: &mut Memory, word: u64) -> Option<Self> {
        let address = untagged(word).filter(|address| memory.is_resident(*address))?;
        untagged(memory.u64(address)?).filter(|map| memory.is_resident(*map))?;
        Self::of(memory, word)
    }

    pub fn of_kind(self, kinds: &[u16]) -> Option<Self> {
        kinds.contains(&self.kind).then_some(self)
    }

    pub fn word(self, memory: &mut Memory, offset: u64) -> Option<u64> {
        memory.u64(self.address + offset)
    }

    pub fn integer(self, memory: &mut Memory, offset: u64) -> Option<i32> {
        small_integer(self.word(memory, offset)?)
    }

    pub fn field(self, memory: &mut Memory, offset: u64) -> Option<Self> {
        let word = self.word(memory, offset)?;
        Self::of(memory, word)
    }

    fn length(self, memory: &mut Memory) -> Option<u64> {
        self.integer(memory, ARRAY_LENGTH)?.try_into().ok()
    }

    /// The word at an index of an array.
    pub fn element(self, memory: &mut Memory, index: u64) -> Option<u64> {
        self.length(memory).filter(|length| index < *length)?;
        self.word(memory, ARRAY_DATA + 8 * index)
    }

    pub fn object_at(self, memory: &mut Memory, index: u64) -> Option<Self> {
        let word = self.element(memory, index)?;
        Self::of(memory, word)
    }

    /// The first bytes of an array of them.
    pub fn bytes(self, memory: &mut Memory, most: usize) -> Option<Vec<u8>> {
        let length = self.length(memory)?.min(most as u64);
        memory.bytes(self.address + ARRAY_DATA, length as usize)
    }

    /// A string's characters, unless it is in two parts.
    pub fn characters(mut self, memory: &mut Memory) -> Option<Characters> {
        let count = memory.u32(self.address + STRING_LENGTH)?.into();
        let mut skipped = 0;
        for _ in 0..MAX_STRING_PARTS {
            let width = if self.kind & ONE_BYTE == 0 { 2 } else { 1 };
            let start = match self.kind & REPRESENTATION {
                _ if self.kind >= FIRST_NON_STRING => return None,
                SEQUENTIAL => self.address + STRING_FIRST,
                EXTERNAL if self.kind & UNCACHED == 0 => {
                    memory.pointer(self.address + STRING_SECOND)?
                }
                representation @ (CONCATENATED | SLICED | THIN) => {
                    if representation == SLICED {
                        skipped += u64::try_from(self.integer(memory, STRING_SECOND)?).ok()?;
                    }
                    self = self.field(memory, STRING_FIRST)?;
                    // Flattening leaves all the characters in the first part.
                    let length = memory.u32(self.address + STRING_LENGTH)?;
                    if skipped + count > u64::from(length) {
                        return None;
                    }
                    continue;
                }
                _ => return None,
            };
            return Some(Characters {
                address: start + skipped * width,
                count,
                width,
            });
        }
        None
    }

    /// A string's text, cut to the length of a name. `None` for any other object.
    pub fn text(self, memory: &mut Memory) -> Option<String> {
        let mut units = Vec::new();
        let mut parts = vec![self];
        for _ in 0..MAX_STRING_PARTS {
            let Some(part) = parts.pop() else { break };
            if part.kind < FIRST_NON_STRING && part.kind & REPRESENTATION == CONCATENATED {
                parts.push(part.field(memory, STRING_SECOND)?);
                parts.push(part.field(memory, STRING_FIRST)?);
                continue;
            }
            let characters = part.characters(memory)?;
            let count = (characters.count as usize).min(MAX_CHARACTERS - units.len());
            let width = characters.width as usize;
            let bytes = memory.bytes(characters.address, count * width)?;
            let unit = |bytes| little_endian(bytes) as u16;
            units.extend(bytes.chunks(width).map(unit));
        }
        Some(String::from_utf16_lossy(&units))
    }
}
