//! The records of an Ascend NPU's task-scheduler CPU. A stream may start, end and be cut anywhere.

mod names;

pub use names::event_name;

use super::Reader;
use super::bytes::little_endian;

const MAGIC: [u8; 4] = [0xAB; 4];
const LAST_EVENT: u64 = 0xEC;
pub const CYCLES: u8 = 0x11;
const BACKTRACE_OFFSET: usize = 8;
const BACKTRACE_WORDS: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Layout {
    len: usize,
    /// The width of an address.
    word: usize,
    /// The offsets of the PC, and of the event codes with their counts.
    pc: usize,
    events: usize,
}

const STANDARD: Layout = Layout {
    len: 304,
    word: 8,
    pc: 176,
    events: 192,
};
const MDC: Layout = Layout {
    len: 184,
    word: 4,
    pc: 92,
    events: 104,
};

impl Layout {
    /// The record at the start of the bytes, if it is all there and its event codes exist.
    fn valid_record(self, bytes: &[u8]) -> Option<Record<'_>> {
        let record = Record {
            layout: self,
            bytes: bytes.get(..self.len)?,
        };
        let is_valid = record.counters().all(|(code, _)| code <= LAST_EVENT);
        is_valid.then_some(record)
    }

    fn is_followed_by_magic(self, bytes: &[u8]) -> bool {
        let after = bytes.get(self.len..);
        after.is_some_and(|after| after.starts_with(&MAGIC))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    layout: Layout,
    bytes: &'a [u8],
}

impl Record<'_> {
    fn address(&self, at: usize) -> u64 {
        little_endian(&self.bytes[at..at + self.layout.word])
    }

    pub fn pc(&self) -> u64 {
        self.address(self.layout.pc)
    }

    /// Return addresses, the innermost first. Without its zeros, the backtrace is pairs of a frame pointer and a return address.
    pub fn callers(&self) -> impl Iterator<Item = u64> {
        (0..BACKTRACE_WORDS)
            .map(|index| self.address(BACKTRACE_OFFSET + index * self.layout.word))
            .filter(|word| *word != 0)
            .skip(1)
            .step_by(2)
    }

    /// The code and the count of every counter, used or not.
    fn counters(&self) -> impl Iterator<Item = (u64, u64)> {
        let mut reader = Reader::at(self.bytes, self.layout.events);
        std::iter::from_fn(move || reader.u64().zip(reader.u64()))
    }

    /// Event codes and their counts since the record before.
    pub fn events(&self) -> impl Iterator<Item = (u8, u64)> {
        self.counters()
            .filter(|pair| *pair != (0, 0))
            .map(|(code, count)| (code as u8, count))
    }

    /// Whether another record starts inside it, which means that this one was cut.
    fn holds_magic(&self) -> bool {
        let mut windows = self.bytes[MAGIC.len()..].windows(MAGIC.len());
        windows.any(|window| window == MAGIC)
    }
}

#[derive(Debug, Default)]
pub struct Decoder {
    pending: Vec<u8>,
    /// That of the last valid record.
    layout: Option<Layout>,
    /// Whole records with an event code that does not exist.
    pub bad_records: u64,
    /// Bytes outside any whole record.
    pub skipped: u64,
}

/// What to do with the front of the stream.
enum Step {
    TakeRecord(Layout),
    SkipByte,
    WaitForMore,
}

impl Decoder {
    /// The layout by which the next record's magic word follows.
    fn layout_by_next_record(&self, bytes: &[u8]) -> Option<Layout> {
        // A standard record has its timestamp where an MDC record ends, so that is no magic word by chance.
        if MDC.is_followed_by_magic(bytes) {
            return Some(MDC);
        }
        if !STANDARD.is_followed_by_magic(bytes) {
            return None;
        }
        // An MDC record and a cut one can together be as long as a standard one.
        let is_mdc = self.layout == Some(MDC)
            && STANDARD.valid_record(bytes).is_none()
            && MDC.valid_record(bytes).is_some();
        Some(if is_mdc { MDC } else { STANDARD })
    }

    /// The record at the front, judged by its content alone.
    fn lone_record<'a>(&self, bytes: &'a [u8]) -> Option<Record<'a>> {
        if let Some(layout) = self.layout {
            return layout.valid_record(bytes);
        }
        // Where an MDC record has its first event, the start of a standard one has zeros or addresses.
        [STANDARD, MDC]
            .into_iter()
            .filter_map(|layout| layout.valid_record(bytes))
            .find(|record| record.events().any(|(code, _)| code != 0))
    }

    /// `idle` means that no more bytes are expected for now.
    fn next_step(&self, bytes: &[u8], idle: bool) -> Step {
        if !bytes.starts_with(&MAGIC) {
            return Step::SkipByte;
        }
        if let Some(layout) = self.layout_by_next_record(bytes) {
            return Step::TakeRecord(layout);
        }
        let next_magic_may_come = bytes.len() < STANDARD.len + MAGIC.len();
        if next_magic_may_come && !idle {
            return Step::WaitForMore;
        }
        match self.lone_record(bytes) {
            Some(record) if !record.holds_magic() => Step::TakeRecord(record.layout),
            _ if next_magic_may_come => Step::WaitForMore,
            _ => Step::SkipByte,
        }
    }

    /// Takes in more of the stream. Its last record is held back until the next one, or `idle`, shows where it ends.
    pub fn push(&mut self, more: &[u8], idle: bool, mut each: impl FnMut(Record)) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(more);
        let mut rest = &pending[..];
        while rest.len() >= MAGIC.len() {
            match self.next_step(rest, idle) {
                Step::WaitForMore => break,
                Step::SkipByte => {
                    self.skipped += 1;
                    rest = &rest[1..];
                }
                Step::TakeRecord(layout) => {
                    if let Some(record) = layout.valid_record(rest) {
                        self.layout = Some(layout);
                        each(record);
                    } else {
                        self.bad_records += 1;
                    }
                    rest = &rest[layout.len..];
                }
            }
        }
        self.pending = rest.to_vec();
    }

    /// Ends the stream, or a stretch of it that the next does not continue.
    pub fn end(&mut self, each: impl FnMut(Record)) {
        self.push(&[], true, each);
        let rest = std::mem::take(&mut self.pending);
        let has_record_length = match self.layout {
            Some(layout) => rest.len() == layout.len,
            None => rest.len() == MDC.len || rest.len() == STANDARD.len,
        };
        if rest.starts_with(&MAGIC) && has_record_length {
            self.bad_records += 1;
        } else {
            self.skipped += rest.len() as u64;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(layout: Layout, pc: u32, code: u64, count: u64) -> Vec<u8> {
        let mut bytes = vec![0; layout.len];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[BACKTRACE_OFFSET] = 0xF0;
        bytes[BACKTRACE_OFFSET + 2 * layout.word] = 0x44;
        bytes[layout.pc..][..4].copy_from_slice(&pc.to_le_bytes());
        bytes[layout.events..][..16]
            .copy_from_slice(&[code.to_le_bytes(), count.to_le_bytes()].concat());
        bytes
    }

    /// The sum of the counts, the bad records and the skipped bytes.
    fn totals(mut stream: &[u8], mut len: impl FnMut() -> usize) -> (u64, u64, u64) {
        let mut decoder = Decoder::default();
        let mut sum = 0;
        let mut add = |record: Record| {
            assert_eq!(
                (record.pc(), record.callers().collect::<Vec<_>>()),
                (0x1234, vec![0x44])
            );
            sum += record.events().map(|(_, count)| count).sum::<u64>();
        };
        while !stream.is_empty() {
            let slice = stream.split_off(..len().min(stream.len())).unwrap();
            decoder.push(slice, slice.len() % 3 == 0, &mut add);
        }
        decoder.end(add);
        (sum, decoder.bad_records, decoder.skipped)
    }

    #[test]
    fn any_slicing_of_a_stream_gives_the_same_totals() {
        let mut rng = fastrand::Rng::with_seed(11);
        for layout in [STANDARD, MDC].repeat(100) {
            let start = rng.usize(1..layout.len);
            let end = rng.usize(1..layout.len);
            let mut stream = record(layout, 1, 0x11, 9)[start..].to_vec();
            let mut sum = 0;
            let mut bad_records = 0;
            let mut skipped = (layout.len - start + end) as u64;
            for index in 0..20 {
                let count = rng.u64(1..1 << 30);
                if index % 7 == 3 {
                    stream.extend(record(layout, 0x1234, LAST_EVENT + 1, count));
                    bad_records += 1;
                } else {
                    stream.extend(record(layout, 0x1234, 0x11, count));
                    sum += count;
                }
                if index == 12 {
                    stream.extend([7; 33]);
                    skipped += 33;
                }
            }
            let expected = (sum, bad_records, skipped);
            stream.extend(&record(layout, 1, 0x11, 9)[..end]);
            assert_eq!(totals(&stream, || usize::MAX), expected);
            assert_eq!(totals(&stream, || rng.usize(1..700)), expected);
        }
    }

    #[test]
    fn one_record_alone_is_read_and_a_cut_one_costs_only_itself() {
        for layout in [STANDARD, MDC] {
            let whole = record(layout, 0x1234, 0x11, 5);
            assert_eq!(totals(&whole, || 999), (5, 0, 0));
            assert_eq!(
                totals(&[&whole, &whole[..50], &whole, &whole].concat(), || 2000),
                (15, 0, 50)
            );
        }
    }

    #[test]
    fn events_have_the_vendors_names() {
        let names = [0x08, 0x11, 0x16, 0x1E, 0x26, 0x67, 0xC9, 0xCF, 0xEC, 0xD0]
            .map(event_name)
            .join(" ");
        assert_eq!(
            names,
            "INST_RETIRED CPU_CYCLES 0x16 CHAIN L1I_TLB MEM_ACCESS_ST BR_COND_PRED BR_RETURN_ADDR_MIS_PRED STALL_BACKEND_ST_TLB 0xd0"
        );
    }
}
