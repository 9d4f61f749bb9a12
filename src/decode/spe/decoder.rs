//! Turns the chunks of an SPE stream into records: by known layouts where they fit, and else packet by packet.

use super::layout::{Layout, Window};
use super::packet::{MAX_PACKET_LEN, packet};
use super::{Field, Packet, Record};

const KEPT_LAYOUTS: usize = 8;

/// How far the record that is being read packet by packet has come.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Progress {
    #[default]
    BetweenRecords,
    InRecord,
    /// It had a bad packet, and is dropped at its end.
    InDamagedRecord,
}

#[derive(Clone, Debug, Default)]
pub struct Decoder {
    record: Record,
    progress: Progress,
    /// The start of a packet that the last chunk cut.
    cut_packet: [u8; MAX_PACKET_LEN],
    cut_packet_len: usize,
    /// The offset in the stream, which alignment packets refer to.
    position: u64,
    /// Bytes that are left before the boundary that an alignment packet named.
    to_skip: u64,
    /// Once all are used, a new layout replaces the oldest.
    layouts: [Layout; KEPT_LAYOUTS],
    layouts_learnt: usize,
    /// Records that were dropped, being damaged or incomplete.
    pub damaged: u64,
}

impl Decoder {
    /// Drops the unfinished record. The next chunk starts a new one, at this position of the stream.
    pub fn restart(&mut self, position: u64) {
        if self.is_in_record() {
            self.damaged += 1;
        }
        self.record = Record::default();
        self.progress = Progress::BetweenRecords;
        self.cut_packet_len = 0;
        self.to_skip = 0;
        self.position = position;
    }

    #[inline]
    fn is_in_record(&self) -> bool {
        self.progress != Progress::BetweenRecords || self.cut_packet_len > 0
    }

    /// Fills `records` from the front of a chunk, and returns how many. They are fewer if the chunk is used up.
    pub fn fill(&mut self, bytes: &mut &[u8], records: &mut [Record]) -> usize {
        let mut filled = 0;
        loop {
            if !self.is_in_record() && self.to_skip == 0 {
                filled += self.fill_by_layouts(bytes, &mut records[filled..]);
            }
            if filled == records.len() {
                return filled;
            }
            let Some(record) = self.next_by_packets(bytes) else {
                return filled;
            };
            records[filled] = record;
            filled += 1;
        }
    }

    /// Takes the next record off the front of a chunk. `None` when the chunk is used up.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Option<Record> {
        let mut one = [Record::default()];
        (self.fill(bytes, &mut one) == 1).then_some(one[0])
    }

    fn fill_by_layouts(&mut self, bytes: &mut &[u8], records: &mut [Record]) -> usize {
        let mut rest = *bytes;
        let mut filled = 0;
        while filled < records.len() {
            let padding = rest.iter().take_while(|byte| **byte == 0).count();
            rest = &rest[padding..];
            let Some(window) = rest.first_chunk() else {
                break;
            };
            let Some(index) = self.find_layout(window).or_else(|| self.learn(window)) else {
                break;
            };
            let layout = self.layouts[index];
            while let Some(record) = records.get_mut(filled)
                && let Some(window) = rest.first_chunk()
                && layout.fits(window)
            {
                layout.read(window, record);
                rest = &rest[layout.len..];
                filled += 1;
            }
        }
        self.advance(bytes, bytes.len() - rest.len());
        filled
    }

    #[inline]
    fn find_layout(&self, window: &Window) -> Option<usize> {
        let mut learnt = self.layouts.iter().take(self.layouts_learnt);
        learnt.position(|layout| layout.fits(window))
    }

    #[cold]
    fn learn(&mut self, window: &Window) -> Option<usize> {
        let index = self.layouts_learnt % KEPT_LAYOUTS;
        self.layouts[index] = Layout::learn(window)?;
        self.layouts_learnt += 1;
        Some(index)
    }

    #[inline]
    fn advance(&mut self, bytes: &mut &[u8], len: usize) {
        *bytes = &bytes[len..];
        self.position = self.position.wrapping_add(len as u64);
    }

    fn take_packet(&mut self, bytes: &mut &[u8]) -> Option<Packet> {
        let skipped = bytes.len().min(self.to_skip as usize);
        self.to_skip -= skipped as u64;
        self.advance(bytes, skipped);
        if self.cut_packet_len == 0
            && let Some((packet, len)) = packet(bytes)
        {
            self.advance(bytes, len);
            return Some(packet);
        }
        self.take_cut_packet(bytes)
    }

    /// Gathers a packet that lies across chunks.
    fn take_cut_packet(&mut self, bytes: &mut &[u8]) -> Option<Packet> {
        let kept = self.cut_packet_len;
        let added = bytes.len().min(MAX_PACKET_LEN - kept);
        self.cut_packet[kept..kept + added].copy_from_slice(&bytes[..added]);
        let Some((packet, len)) = packet(&self.cut_packet[..kept + added]) else {
            self.cut_packet_len += added;
            self.advance(bytes, added);
            return None;
        };
        self.cut_packet_len = 0;
        self.advance(bytes, len - kept);
        Some(packet)
    }

    fn next_by_packets(&mut self, bytes: &mut &[u8]) -> Option<Record> {
        loop {
            let packet = self.take_packet(bytes)?;
            match packet {
                Packet::Padding => continue,
                Packet::Align(unit) => {
                    self.to_skip = self.position.wrapping_neg() % unit;
                    continue;
                }
                Packet::Bad => self.progress = Progress::InDamagedRecord,
                Packet::Value(field, value) => {
                    // A second PC means that the first record lost its end.
                    if field == Field::Pc && self.record.get(Field::Pc).is_some() {
                        self.restart(self.position);
                    }
                    self.record.set(field, value);
                }
                Packet::End | Packet::Unused => {}
            }
            if self.progress == Progress::BetweenRecords {
                self.progress = Progress::InRecord;
            }
            if packet.ends_record()
                && let Some(record) = self.finish_record()
            {
                return Some(record);
            }
        }
    }

    /// `None` if the record is damaged, or has no PC.
    fn finish_record(&mut self) -> Option<Record> {
        let record = std::mem::take(&mut self.record);
        let progress = std::mem::take(&mut self.progress);
        if progress == Progress::InDamagedRecord || record.get(Field::Pc).is_none() {
            self.damaged += 1;
            return None;
        }
        Some(record)
    }
}
