//! One SPE packet: a header of one or two bytes, and a payload of up to eight.

use crate::decode::bytes::little_endian;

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

pub const FIELDS: usize = Field::Time as usize + 1;
pub const MAX_PACKET_LEN: usize = 10;
/// The bits of the operation packet's header that hold its class.
pub const OPERATION_CLASS: u8 = 0x03;

const ADDRESSES: [Field; 4] = [Field::Pc, Field::Target, Field::Virtual, Field::Physical];
const COUNTERS: [Field; 3] = [Field::Total, Field::Issue, Field::Translation];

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

impl Packet {
    #[inline]
    pub(super) fn ends_record(self) -> bool {
        matches!(self, Self::End | Self::Value(Field::Time, _))
    }
}

/// An extended header has a first byte of `0b0010_00xx`, whose low bits are the high bits of the index.
#[inline]
pub fn header_len(first: u8) -> usize {
    if first & 0xFC == 0x20 { 2 } else { 1 }
}

/// Where a field's value starts in its packet. That of an operation includes the header, for its class.
#[inline]
pub fn value_start(field: Field, header_len: usize) -> usize {
    if field == Field::Operation {
        0
    } else {
        header_len
    }
}

/// The packet at the start, and its length. `None` if it is not all there.
#[inline]
pub fn packet(bytes: &[u8]) -> Option<(Packet, usize)> {
    let first = *bytes.first()?;
    let header_len = header_len(first);
    let extended = header_len == 2;
    let header = *bytes.get(header_len - 1)?;
    let mut index = usize::from(header & 0b111);
    if extended {
        index |= usize::from(first & 0b11) << 3;
    }
    let field = match header {
        0x00 if extended => return Some((Packet::Align(2 << (first & 0xF)), 2)),
        0xB0..=0xB7 => ADDRESSES.get(index).copied(),
        0x98..=0x9F => COUNTERS.get(index).copied(),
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
    // Bits 4 and 5 of the header are the logarithm of the payload's length.
    let len = header_len + (1 << (header >> 4 & 0b11));
    let bytes = bytes.get(..len)?;
    let packet = match field {
        Some(field) => Packet::Value(
            field,
            little_endian(&bytes[value_start(field, header_len)..]),
        ),
        None => Packet::Unused,
    };
    Some((packet, len))
}
