//! Puts the records of all CPUs in time order.

use std::ops::Range;

use crate::decode::record::{self, is_sample};
use crate::model::Attr;
use crate::sample::decoder::Postponed;

/// Past this, the older half is released without waiting for stragglers.
const MAX_BYTES: usize = 16 << 20;
/// Past this, no sample waits for an unwind table.
const MAX_BYTES_TO_WAIT: usize = 6 << 20;
/// More room than this is given back once a round has used under a quarter of it.
const KEPT_ROOM: usize = 1 << 20;
/// A smaller copy of the stack takes less time to move than to measure.
const LARGE_COPY: u32 = 4096;

#[derive(Clone, Copy)]
struct Entry {
    time: u64,
    /// Where its bytes begin in [`Order::bytes`].
    start: u32,
    len: u16,
    event: u16,
}

impl Entry {
    fn range(&self) -> Range<usize> {
        let start = self.start as usize;
        start..start + usize::from(self.len)
    }
}

#[derive(Default)]
pub struct Order {
    bytes: Vec<u8>,
    entries: Vec<Entry>,
    /// The time of the newest record so far.
    pub latest: u64,
    /// The time of the oldest waiting record that is no sample.
    first_side_band: Option<u64>,
}

impl Order {
    /// A record's header limits it to 16 bits of length. It comes out without the room that its stack left unfilled.
    #[inline]
    pub fn push(&mut self, time: u64, event: usize, attr: &Attr, record: &[u8]) {
        let start = self.bytes.len();
        if attr.stack_user >= LARGE_COPY {
            record::append_trimmed(attr, record, &mut self.bytes);
        } else {
            self.bytes.extend_from_slice(record);
        }
        self.entries.push(Entry {
            time,
            start: start as u32,
            len: (self.bytes.len() - start) as u16,
            event: event as u16,
        });
        self.latest = self.latest.max(time);
        if !is_sample(record) {
            self.first_side_band = Some(self.first_side_band().min(time));
        }
    }

    /// `u64::MAX` if only samples wait.
    #[inline]
    pub fn first_side_band(&self) -> u64 {
        self.first_side_band.unwrap_or(u64::MAX)
    }

    pub fn has_room_to_wait(&self) -> bool {
        self.bytes.len() <= MAX_BYTES_TO_WAIT
    }

    /// If too much is waiting, the time up to which it should be released.
    #[inline]
    pub fn overflow(&mut self) -> Option<u64> {
        if self.bytes.len() <= MAX_BYTES {
            return None;
        }
        self.entries.sort_by_key(|entry| entry.time);
        Some(self.entries[self.entries.len() / 2].time)
    }

    /// Hands over the time, event and bytes of each record up to a time. Equal times keep their order.
    ///
    /// A record that is postponed stays, with all later ones. Its time is returned.
    pub fn release(
        &mut self,
        until: u64,
        mut each: impl FnMut(u64, usize, &[u8]) -> Result<(), Postponed>,
    ) -> Option<u64> {
        self.entries.sort_by_key(|entry| entry.time);
        let due = self.entries.partition_point(|entry| entry.time <= until);
        let postponed = self.entries[..due].iter().position(|entry| {
            each(entry.time, entry.event.into(), &self.bytes[entry.range()]).is_err()
        });
        let postponed_time = postponed.map(|index| self.entries[index].time);
        self.entries.drain(..postponed.unwrap_or(due));
        let mut waiting = self.entries.iter();
        let side_band = waiting.find(|entry| !is_sample(&self.bytes[entry.range()]));
        self.first_side_band = side_band.map(|entry| entry.time);
        self.compact();
        postponed_time
    }

    /// Moves the bytes of the records that still wait to the front.
    fn compact(&mut self) {
        self.entries.sort_by_key(|entry| entry.start);
        let mut end = 0;
        for entry in &mut self.entries {
            self.bytes.copy_within(entry.range(), end);
            entry.start = end as u32;
            end += usize::from(entry.len);
        }
        let used = self.bytes.len();
        self.bytes.truncate(end);
        if self.bytes.capacity() > KEPT_ROOM.max(4 * used) {
            self.bytes.shrink_to(KEPT_ROOM.max(used));
        }
    }
}

#[cfg(test)]
mod tests {
    use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;

    use super::*;

    fn record_at(time: u64) -> Vec<u8> {
        vec![time as u8; 8 + time as usize % 40]
    }

    #[test]
    fn the_oldest_waiting_record_that_is_no_sample_is_known() {
        let mut order = Order::default();
        for (time, kind) in [
            (5, PERF_RECORD_SAMPLE),
            (30, 1),
            (20, 1),
            (25, PERF_RECORD_SAMPLE),
        ] {
            let header = u64::from(kind) | 8 << 48;
            order.push(time, 0, &Attr::default(), &header.to_le_bytes());
        }
        for (released, first) in [(0, 20), (20, 30), (30, u64::MAX)] {
            order.release(released, |_, _, _| Ok(()));
            assert_eq!(order.first_side_band(), first);
        }
    }

    #[test]
    fn a_burst_ends_the_waiting_for_tables_and_its_memory_is_given_back() {
        let mut order = Order::default();
        let record = [0; 1 << 10];
        for time in 0..(MAX_BYTES / record.len()) as u64 {
            let has_room = time as usize * record.len() <= MAX_BYTES_TO_WAIT;
            assert_eq!(order.has_room_to_wait(), has_room);
            order.push(time, 0, &Attr::default(), &record);
        }
        for _round in 0..2 {
            order.release(u64::MAX, |_, _, _| Ok(()));
        }
        assert!(order.has_room_to_wait());
        assert!(order.bytes.capacity() <= KEPT_ROOM);
    }

    #[test]
    fn records_come_out_whole_and_in_order_over_many_rounds() {
        let mut rng = fastrand::Rng::with_seed(2);
        let mut order = Order::default();
        let mut seen = Vec::new();
        for round in 0..=50u64 {
            let new_records = if round < 50 { 40 } else { 0 };
            for _ in 0..new_records {
                let time = round * 100 + rng.u64(1..200);
                order.push(time, 3, &Attr::default(), &record_at(time));
            }
            order.release(round * 100 + 100, |time, event, bytes| {
                assert_eq!(event, 3);
                assert_eq!(bytes, record_at(time));
                if round < 50 && rng.u8(..30) == 0 {
                    return Err(Postponed);
                }
                seen.push(time);
                Ok(())
            });
        }
        assert!(seen.is_sorted());
        assert_eq!(seen.len(), 2000);
    }
}
