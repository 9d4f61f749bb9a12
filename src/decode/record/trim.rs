//! Rewrites a sample without the room that the kernel did not fill with its stack.

use super::{HEADER_LEN, Sample, WORD_LEN, is_sample, read_sample};
use crate::model::Attr;

/// Where the header has the record's size.
const SIZE_FIELD: usize = HEADER_LEN - size_of::<u16>();

/// Appends a record that reads as this one does, and may be far shorter.
pub fn append_trimmed(attr: &Attr, record: &[u8], out: &mut Vec<u8>) {
    let mut sample = Sample::default();
    let is_read = is_sample(record) && read_sample(attr, record, &mut sample).is_some();
    let first = sample.stack_room.first().filter(|_| is_read);
    let Some(room_start) = first.and_then(|first| record.element_offset(first)) else {
        return out.extend_from_slice(record);
    };
    let room = sample.stack_room.len();
    // A sample with no room at all would lack the word that follows it.
    let kept = room.min(sample.stack.len().max(1).next_multiple_of(WORD_LEN));
    let size = (record.len() - room + kept) as u16;
    out.extend_from_slice(&record[..SIZE_FIELD]);
    out.extend(size.to_le_bytes());
    out.extend_from_slice(&record[HEADER_LEN..room_start - WORD_LEN]);
    out.extend((kept as u64).to_le_bytes());
    out.extend_from_slice(&record[room_start..room_start + kept]);
    out.extend_from_slice(&record[room_start + room..]);
}
