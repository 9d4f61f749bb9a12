//! The decoder's fast path. One chip's records share a few layouts, so a record that fits one needs no parsing.

use super::Record;
use super::packet::{FIELDS, Field, OPERATION_CLASS, Packet, header_len, packet, value_start};

/// The longest record that a [`Layout`] describes.
const MAX_LEN: usize = 64;
const WORDS: usize = MAX_LEN / 8;

/// The bytes from a record's start. A value is loaded as a whole word, so they reach past its end.
pub type Window = [u8; MAX_LEN + 8];

/// Where the headers and values of a record lie.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub len: usize,
    /// The bits of a record that belong to headers, and the values that they must have.
    header_masks: [u64; WORDS],
    headers: [u64; WORDS],
    /// For each field, where its value starts, and the bits of that word which it fills.
    value_offsets: [u8; FIELDS],
    value_masks: [u64; FIELDS],
    /// A bit for each field that the record has.
    present: u16,
}

impl Layout {
    /// `None` unless the window starts with a valid record that is short enough.
    pub fn learn(window: &Window) -> Option<Self> {
        let mut layout = Self::default();
        loop {
            let start = layout.len;
            let (packet, len) = packet(&window[start..MAX_LEN])?;
            let header_len = header_len(window[start]);
            layout.len += len;
            let mut header_mask = u8::MAX;
            match packet {
                Packet::Bad | Packet::Align(_) => return None,
                Packet::Value(Field::Pc, _) if layout.has_pc() => return None,
                Packet::Value(field, _) => {
                    layout.add_value(field, start + value_start(field, header_len));
                    // Loads and branches differ in the class of the operation, which is read as a value.
                    if field == Field::Operation {
                        header_mask = !OPERATION_CLASS;
                    }
                }
                Packet::Padding | Packet::End | Packet::Unused => {}
            }
            for (offset, byte) in (start..).zip(&window[start..start + header_len]) {
                layout.add_header_byte(offset, *byte, header_mask);
            }
            if packet.ends_record() {
                return layout.has_pc().then_some(layout);
            }
        }
    }

    fn has_pc(&self) -> bool {
        self.present & 1 << Field::Pc as u32 != 0
    }

    fn add_header_byte(&mut self, offset: usize, byte: u8, mask: u8) {
        let shift = offset % 8 * 8;
        self.header_masks[offset / 8] |= u64::from(mask) << shift;
        self.headers[offset / 8] |= u64::from(byte & mask) << shift;
    }

    /// The value reaches from the offset to the end of the layout so far.
    fn add_value(&mut self, field: Field, offset: usize) {
        let bits = 8 * (self.len - offset);
        self.value_offsets[field as usize] = offset as u8;
        self.value_masks[field as usize] = u64::MAX >> (64 - bits);
        self.present |= 1 << field as u32;
    }

    /// It has no early exit, so that the compiler can compare the words in vectors.
    #[inline]
    pub fn fits(&self, window: &Window) -> bool {
        let (words, _) = window.as_chunks::<8>();
        let mut differences = 0;
        for ((word, mask), headers) in words.iter().zip(self.header_masks).zip(self.headers) {
            differences |= (u64::from_le_bytes(*word) & mask) ^ headers;
        }
        differences == 0
    }

    #[inline]
    pub fn read(&self, window: &Window, record: &mut Record) {
        for field in 0..FIELDS {
            // The remainder changes no offset, but spares a check of bounds.
            let offset = usize::from(self.value_offsets[field]) % MAX_LEN;
            let word = window[offset..].first_chunk().unwrap_or(&[0; 8]);
            record.values[field] = u64::from_le_bytes(*word) & self.value_masks[field];
        }
        record.present = self.present;
    }
}
