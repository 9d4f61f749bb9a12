//! Puts the records of all CPUs in time order.

use std::ops::Range;

use crate::decode::record::is_sample;
use crate::sample::decoder::Postponed;

/// Past this, the older half is released without waiting for stragglers.
const MAX_BYTES: usize = 16 << 20;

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
    /// It never shrinks, so that taking a record in writes nothing but what is copied.
    bytes: Vec<u8>,
    used: usize,
    entries: Vec<Entry>,
    /// The time of the newest record so far.
    pub latest: u64,
    /// The time of the oldest waiting record that is no sample.
    first_side_band: Option<u64>,
}

impl Order {
    /// A record's header limits it to 16 bits of length. Its `unused` part is not copied, and comes out as anything.
    #[inline]
    pub fn push(&mut self, time: u64, event: usize, record: &[u8], unused: Range<usize>) {
        self.entries.push(Entry {
            time,
            start: self.used as u32,
            len: record.len() as u16,
            event: event as u16,
        });
        let place = self.used..self.used + record.len();
        self.used = place.end;
        if self.bytes.len() < place.end {
            self.bytes.resize(place.end, 0);
        }
        let room = &mut self.bytes[place];
        if unused.is_empty() {
            room.copy_from_slice(record);
        } else {
            room[..unused.start].copy_from_slice(&record[..unused.start]);
            room[unused.end..].copy_from_slice(&record[unused.end..]);
        }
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

    /// If too much is waiting, the time up to which it should be released.
    #[inline]
    pub fn overflow(&mut self) -> Option<u64> {
        if self.used <= MAX_BYTES {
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
        self.used = end;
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
            order.push(time, 0, &header.to_le_bytes(), 0..0);
        }
        for (released, first) in [(0, 20), (20, 30), (30, u64::MAX)] {
            order.release(released, |_, _, _| Ok(()));
            assert_eq!(order.first_side_band(), first);
        }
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
                order.push(time, 3, &record_at(time), 0..0);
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
