//! Arm SPE's packets and records. Nothing here allocates, and a stream may be cut anywhere.

/// What a record can hold. Addresses and counters are in the order of their packets' indexes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Field {
    Pc,
    Target,
    Virtual,
    Physical,
    Total,
    Issue,
    Translation,
    Events,
    DataSource,
    Context,
    /// The packet's header, which holds the class, and above it the payload.
    Operation,
    Time,
}

const FIELDS: usize = Field::Time as usize + 1;
const MAX_PACKET: usize = 10;
const ADDRESS_MASK: u64 = (1 << 56) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packet {
    Padding,
    End,
    /// A timestamp ends its record too.
    Value(Field, u64),
    /// An address or counter whose index has no meaning here.
    Unused,
    /// Skip to the next multiple of this many bytes.
    Align(u64),
    Bad,
}

/// The packet at the start, and its length. `None` if it is not all there.
#[inline]
pub fn packet(bytes: &[u8]) -> Option<(Packet, usize)> {
    let first = *bytes.first()?;
    let extended = first & 0xFC == 0x20;
    let (header, skip, high) = if extended {
        (*bytes.get(1)?, 2, usize::from(first & 3) << 3)
    } else {
        (first, 1, 0)
    };
    let index = high | usize::from(header & 7);
    let field = match header {
        0x00 if extended => return Some((Packet::Align(2 << (first & 0xF)), 2)),
        0xB0..=0xB7 => [Field::Pc, Field::Target, Field::Virtual, Field::Physical]
            .get(index)
            .copied(),
        0x98..=0x9F => [Field::Total, Field::Issue, Field::Translation]
            .get(index)
            .copied(),
        _ if extended => return Some((Packet::Bad, 1)),
        0x00 => return Some((Packet::Padding, 1)),
        0x01 => return Some((Packet::End, 1)),
        0x71 => Some(Field::Time),
        0x42 | 0x52 | 0x62 | 0x72 => Some(Field::Events),
        0x43 | 0x53 | 0x63 | 0x73 => Some(Field::DataSource),
        0x64..=0x67 => Some(Field::Context),
        0x48..=0x4B => Some(Field::Operation),
        _ => return Some((Packet::Bad, 1)),
    };
    let len = skip + (1 << (header >> 4 & 3));
    let value = bytes
        .get(value_start(field, skip)..len)?
        .iter()
        .rev()
        .fold(0, |value, byte| value << 8 | u64::from(*byte));
    Some((
        field.map_or(Packet::Unused, |field| Packet::Value(field, value)),
        len,
    ))
}

fn value_start(field: Option<Field>, header_len: usize) -> usize {
    if field == Some(Field::Operation) {
        0
    } else {
        header_len
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    values: [u64; FIELDS],
    present: u16,
}

impl Record {
    #[inline]
    pub fn get(&self, field: Field) -> Option<u64> {
        (self.present >> field as u32 & 1 == 1).then(|| self.values[field as usize])
    }

    #[inline]
    pub fn exception_level(&self) -> u8 {
        (self.values[Field::Pc as usize] >> 61 & 3) as u8
    }

    /// A host kernel runs at EL1, or under VHE at EL2.
    #[inline]
    pub fn in_kernel(&self) -> bool {
        self.values[Field::Pc as usize] >> 63 == 1 && matches!(self.exception_level(), 1 | 2)
    }

    #[inline]
    pub fn pc(&self) -> u64 {
        self.values[Field::Pc as usize] & ADDRESS_MASK
            | if self.in_kernel() { !ADDRESS_MASK } else { 0 }
    }

    /// Without its tag.
    #[inline]
    pub fn virtual_address(&self) -> Option<u64> {
        self.get(Field::Virtual).map(|raw| {
            raw & ADDRESS_MASK
                | if raw >> 52 & 0xF == 0xF {
                    !ADDRESS_MASK
                } else {
                    0
                }
        })
    }

    #[inline]
    pub fn physical_address(&self) -> Option<u64> {
        self.get(Field::Physical).map(|raw| raw & ADDRESS_MASK)
    }

    /// The class and the payload.
    #[inline]
    pub fn operation(&self) -> Option<(u8, u8)> {
        self.get(Field::Operation)
            .map(|raw| (raw as u8 & 3, (raw >> 8) as u8))
    }
}

/// The longest record that a [`Layout`] describes.
const SPAN: usize = 64;
/// A value is loaded as a whole word, so the window reaches past the record.
type Window = [u8; SPAN + 8];

/// Where the headers and values of a record lie. One chip's records share a few layouts.
#[derive(Clone, Copy, Debug, Default)]
struct Layout {
    len: usize,
    mask: [u64; SPAN / 8],
    headers: [u64; SPAN / 8],
    offsets: [u8; FIELDS],
    widths: [u64; FIELDS],
    present: u16,
}

impl Layout {
    /// `None` unless a sound record starts the window and fits the span.
    fn learn(window: &Window) -> Option<Self> {
        let mut layout = Self::default();
        loop {
            let at = layout.len;
            let (packet, len) = packet(&window[at..SPAN])?;
            let header_len = if window[at] & 0xFC == 0x20 { 2 } else { 1 };
            for (byte, header) in window.iter().enumerate().skip(at).take(header_len) {
                // Loads and branches differ in the class of the operation, which is read as a value.
                let mask = if matches!(packet, Packet::Value(Field::Operation, _)) {
                    0xFC
                } else {
                    0xFF
                };
                layout.mask[byte / 8] |= mask << (byte % 8 * 8);
                layout.headers[byte / 8] |= (u64::from(*header) & mask) << (byte % 8 * 8);
            }
            layout.len += len;
            match packet {
                Packet::Bad | Packet::Align(_) => return None,
                Packet::Value(Field::Pc, _) if layout.present & 1 == 1 => return None,
                Packet::Value(field, _) => {
                    let start = value_start(Some(field), header_len);
                    layout.offsets[field as usize] = (at + start) as u8;
                    layout.widths[field as usize] = u64::MAX >> (64 - 8 * (len - start));
                    layout.present |= 1 << field as u32;
                }
                _ => {}
            }
            if matches!(packet, Packet::End | Packet::Value(Field::Time, _)) {
                return (layout.present & 1 == 1).then_some(layout);
            }
        }
    }

    #[inline]
    fn fits(&self, window: &Window) -> bool {
        let words = window
            .as_chunks::<8>()
            .0
            .iter()
            .zip(self.mask)
            .zip(self.headers);
        words.fold(0, |differs, ((word, mask), headers)| {
            differs | (u64::from_le_bytes(*word) & mask ^ headers)
        }) == 0
    }

    #[inline]
    fn read(&self, window: &Window, record: &mut Record) {
        let word =
            |at: usize| u64::from_le_bytes(*window[at % SPAN..].first_chunk().unwrap_or(&[0; 8]));
        for field in 0..FIELDS {
            record.values[field] = word(self.offsets[field].into()) & self.widths[field];
        }
        record.present = self.present;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Decoder {
    /// The record so far, whether it has begun, and whether a bad packet was in it.
    record: Record,
    begun: bool,
    broken: bool,
    /// The start of a packet that the last chunk cut.
    carry: [u8; MAX_PACKET],
    carried: usize,
    position: u64,
    skip: u64,
    layouts: [Layout; 8],
    learnt: usize,
    /// Records that were dropped, being damaged or incomplete.
    pub damaged: u64,
}

impl Decoder {
    /// Drops the unfinished record. The next chunk starts a new one, at this position of the stream.
    pub fn restart(&mut self, position: u64) {
        self.damaged += u64::from(self.begun || self.carried > 0);
        (
            self.record,
            self.begun,
            self.broken,
            self.carried,
            self.skip,
        ) = Default::default();
        self.position = position;
    }

    /// Fills `records` from the front of a chunk, and returns how many. They are fewer if the chunk is used up.
    pub fn fill(&mut self, bytes: &mut &[u8], records: &mut [Record]) -> usize {
        let mut filled = 0;
        loop {
            if !self.begun && self.carried == 0 && self.skip == 0 {
                filled += self.fill_by_layouts(bytes, &mut records[filled..]);
            }
            let Some(slot) = records.get_mut(filled) else {
                return filled;
            };
            let Some(record) = self.next_by_packets(bytes) else {
                return filled;
            };
            (*slot, filled) = (record, filled + 1);
        }
    }

    fn fill_by_layouts(&mut self, bytes: &mut &[u8], records: &mut [Record]) -> usize {
        let (mut rest, mut filled) = (*bytes, 0);
        while filled < records.len() {
            rest = &rest[rest.iter().take_while(|byte| **byte == 0).count()..];
            let Some(window) = rest.first_chunk() else {
                break;
            };
            let known = self
                .layouts
                .iter()
                .take(self.learnt)
                .position(|layout| layout.fits(window));
            let Some(layout) = known
                .or_else(|| self.learn(window))
                .map(|index| self.layouts[index])
            else {
                break;
            };
            while let Some(record) = records.get_mut(filled)
                && let Some(window) = rest.first_chunk().filter(|window| layout.fits(window))
            {
                layout.read(window, record);
                (rest, filled) = (&rest[layout.len..], filled + 1);
            }
        }
        self.advance(bytes, bytes.len() - rest.len());
        filled
    }

    /// Takes the next record off the front of a chunk. `None` when the chunk is used up.
    pub fn next(&mut self, bytes: &mut &[u8]) -> Option<Record> {
        let mut one = [Record::default()];
        (self.fill(bytes, &mut one) == 1).then_some(one[0])
    }

    #[cold]
    fn learn(&mut self, window: &Window) -> Option<usize> {
        let index = self.learnt % self.layouts.len();
        self.layouts[index] = Layout::learn(window)?;
        self.learnt += 1;
        Some(index)
    }

    #[inline]
    fn advance(&mut self, bytes: &mut &[u8], len: usize) {
        *bytes = &bytes[len..];
        self.position = self.position.wrapping_add(len as u64);
    }

    fn take_packet(&mut self, bytes: &mut &[u8]) -> Option<Packet> {
        let skipped = bytes.len().min(self.skip as usize);
        self.skip -= skipped as u64;
        self.advance(bytes, skipped);
        if self.carried == 0
            && let Some((packet, len)) = packet(bytes)
        {
            self.advance(bytes, len);
            return Some(packet);
        }
        let (old, new) = (self.carried, bytes.len().min(MAX_PACKET - self.carried));
        self.carry[old..old + new].copy_from_slice(&bytes[..new]);
        let found = packet(&self.carry[..old + new]);
        self.advance(bytes, found.map_or(new, |(_, len)| len - old));
        self.carried = if found.is_some() { 0 } else { old + new };
        found.map(|(packet, _)| packet)
    }

    fn next_by_packets(&mut self, bytes: &mut &[u8]) -> Option<Record> {
        loop {
            let packet = self.take_packet(bytes)?;
            match packet {
                Packet::Padding => continue,
                Packet::Align(unit) => {
                    self.skip = self.position.wrapping_neg() % unit;
                    continue;
                }
                Packet::Bad => self.broken = true,
                Packet::Value(field, value) => {
                    // A second PC means that the first record lost its end.
                    if field == Field::Pc && self.record.get(Field::Pc).is_some() {
                        self.restart(self.position);
                    }
                    self.record.values[field as usize] = value;
                    self.record.present |= 1 << field as u32;
                }
                Packet::End | Packet::Unused => {}
            }
            self.begun = true;
            if matches!(packet, Packet::End | Packet::Value(Field::Time, _)) {
                let sound = Some(self.record)
                    .filter(|record| !self.broken && record.get(Field::Pc).is_some());
                self.begun = sound.is_none();
                self.restart(self.position);
                if sound.is_some() {
                    return sound;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(stream: &[u8], mut chunk_len: impl FnMut() -> usize) -> (Vec<Record>, u64) {
        let (mut decoder, mut records, mut rest) = (Decoder::default(), Vec::new(), stream);
        let mut batch = [Record::default(); 7];
        while let Some(mut chunk) = rest
            .split_off(..chunk_len().min(rest.len()))
            .filter(|chunk| !chunk.is_empty())
        {
            while let filled @ 1.. = decoder.fill(&mut chunk, &mut batch) {
                records.extend(&batch[..filled]);
            }
        }
        (records, decoder.damaged)
    }

    const PC: [u8; 9] = [0xB0, 0x10, 0, 0, 0, 0, 0, 0, 0x80];

    #[test]
    fn nothing_carries_over_and_extended_headers_are_read() {
        let rich = [
            &PC[..],
            &[
                0x20, 0x98, 7, 1, 0x21, 0x98, 9, 9, 0x9E, 5, 5, 0x43, 0, 0x49, 1, 0x65, 42, 0, 0,
                0, 1,
            ],
        ]
        .concat();
        let (records, damaged) = decode(&[&rich[..], &PC, &[1]].concat(), || 999);
        let fields = |record: &Record| {
            (
                record.get(Field::Total),
                record.get(Field::DataSource),
                record.get(Field::Context),
                record.operation(),
            )
        };
        assert_eq!(
            (fields(&records[0]), damaged),
            ((Some(263), Some(0), Some(42), Some((1, 1))), 0)
        );
        assert_eq!(
            (fields(&records[1]), records[1].pc()),
            ((None, None, None, None), 0x10)
        );
    }

    #[test]
    fn an_alignment_packet_skips_to_its_boundary() {
        let stream = [&PC[..], &[1, 0x23, 0, 0xEE, 0xEE, 0xEE, 0xEE], &PC, &[1]].concat();
        let (records, damaged) = decode(&stream, || 3);
        assert_eq!((records.len(), damaged), (2, 0));
    }

    #[test]
    fn damage_costs_only_its_own_record() {
        let stream = [
            &PC[..],
            &[0x06, 1],
            &PC,
            &[0x98, 1, 0],
            &PC,
            &[0x98, 2, 0, 1],
        ]
        .concat();
        let (records, damaged) = decode(&stream, || 999);
        assert_eq!(
            (
                records
                    .iter()
                    .map(|record| record.get(Field::Total))
                    .collect::<Vec<_>>(),
                damaged
            ),
            (vec![Some(2)], 2)
        );
    }

    #[test]
    fn any_cutting_of_any_stream_gives_the_same_records() {
        let mut rng = fastrand::Rng::with_seed(8);
        let shapes: [&[&[u8]]; 3] = [
            &[
                &[0xB0],
                &[0x49],
                &[0x52],
                &[0x98],
                &[0xB2],
                &[0x43],
                &[0x71],
            ],
            &[
                &[0x64],
                &[0x20, 0xB0],
                &[0x4A],
                &[0x72],
                &[0x99],
                &[0x21, 0xB4],
                &[0x71],
            ],
            &[
                &[0xB0],
                &[0xB1],
                &[0xB2],
                &[0xB3],
                &[0xB4],
                &[0x62],
                &[0x73],
                &[0x9A],
                &[0x71],
            ],
        ];
        for round in 0..200 {
            let mut stream = Vec::new();
            for header in (0..40)
                .flat_map(|_| shapes[rng.usize(..3)])
                .collect::<Vec<_>>()
            {
                stream.extend(*header);
                (0..1 << (header[header.len() - 1] >> 4 & 3)).for_each(|_| stream.push(rng.u8(..)));
                stream.resize(stream.len() + usize::from(rng.u8(..30) == 0), 0);
            }
            let len = stream.len();
            (0..round % 2 * 20).for_each(|_| stream[rng.usize(..len)] = rng.u8(..));
            let whole = decode(&stream, || len);
            assert!(round % 2 == 1 || (whole.0.len(), whole.1) == (40, 0));
            assert_eq!(decode(&stream, || 1), whole);
            assert_eq!(decode(&stream, || rng.usize(1..200)), whole);
        }
    }
}
