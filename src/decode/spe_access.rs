//! What an SPE record says about its operation: the level from the chip's data-source table, else from event bits.

use super::spe::{Field, Record};
use crate::model::{Access, Level, Level::*, Op};

/// Bits of the event packet.
pub mod event {
    pub const RETIRED: u64 = 1 << 1;
    pub const L1D_ACCESS: u64 = 1 << 2;
    pub const L1D_REFILL: u64 = 1 << 3;
    pub const TLB_WALK: u64 = 1 << 5;
    pub const NOT_TAKEN: u64 = 1 << 6;
    pub const MISPREDICTED: u64 = 1 << 7;
    pub const LLC_ACCESS: u64 = 1 << 8;
    pub const LLC_MISS: u64 = 1 << 9;
    pub const REMOTE: u64 = 1 << 10;
    pub const MISALIGNED: u64 = 1 << 11;
    pub const L2_ACCESS: u64 = 1 << 19;
    pub const L2_MISS: u64 = 1 << 20;
    pub const MODIFIED: u64 = 1 << 21;
    pub const RECENTLY_FETCHED: u64 = 1 << 22;
    pub const SNOOPED: u64 = 1 << 23;
}

/// The events that decide anything in an [`Access`].
const EVENTS_THAT_MATTER: u32 = 0xF8_07FF;
/// No chip's table has a data source this high.
const DATA_SOURCES: usize = 32;
const DATA_SOURCE_MASK: u64 = 0xFFFF;
/// The values at which latency counters of 12 and of 16 bits saturate.
const MAX_12_BITS: u64 = 0xFFF;
const MAX_16_BITS: u64 = 0xFFFF;
/// The classes of the operation packet.
const LOAD_OR_STORE: u8 = 1;
const BRANCH: u8 = 2;
/// The bit of a load's or store's payload that tells them apart.
const STORE: u8 = 1;

/// What a value of the data source packet means.
#[derive(Clone, Copy, Debug)]
struct Source {
    level: Level,
    sharing: Sharing,
}

/// Whether another core's cache had the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sharing {
    No,
    Maybe,
    Yes,
}

const fn from(level: Level) -> Source {
    Source {
        level,
        sharing: Sharing::No,
    }
}

const fn contended(level: Level) -> Source {
    Source {
        level,
        sharing: Sharing::Yes,
    }
}

const OTHER_SOCKET: Source = Source {
    level: Remote,
    sharing: Sharing::Maybe,
};

type Sources = &'static [(usize, Source)];

const COMMON: Sources = &[
    (0x0, from(L1)),
    (0x8, from(L2)),
    (0x9, contended(Peer)),
    (0xA, contended(Peer)),
    (0xB, from(L3)),
    (0xC, contended(Peer)),
    (0xD, OTHER_SOCKET),
    (0xE, from(Dram)),
];
const AMPERE_ONE: Sources = &[
    (0x0, contended(Peer)),
    (0x3, from(L3)),
    (0x5, contended(Remote)),
    (0x7, from(Dram)),
    (0x8, from(L1)),
    (0x9, from(L2)),
];
const HISILICON: Sources = &[
    (0, contended(Peer)),
    (1, contended(Peer)),
    (2, from(L3)),
    (3, contended(L3)),
    (4, contended(Peer)),
    (5, contended(Peer)),
    (6, contended(Remote)),
    (7, contended(Remote)),
    (8, from(Dram)),
    (9, from(Remote)),
    (13, from(Other)),
    (16, from(L2)),
    (17, contended(L2)),
    (18, from(L1)),
];

struct Chips {
    implementer: u64,
    parts: &'static [u64],
    sources: Sources,
}

/// Source 0 is L1 on one chip and a peer's cache on another, so a table is never guessed.
const CHIPS: [Chips; 4] = [
    Chips {
        implementer: 0x41, // Arm
        parts: &[
            0xD0C, 0xD49, 0xD40, 0xD4F, 0xD84, 0xD4D, 0xD81, 0xD89, 0xD87, 0xD4B, 0xD44, 0xD4C,
            0xD4E, 0xD82, 0xD85,
        ],
        sources: COMMON,
    },
    Chips {
        implementer: 0x4E, // NVIDIA
        parts: &[0x010],
        sources: COMMON,
    },
    Chips {
        implementer: 0xC0, // Ampere
        parts: &[0xAC4],
        sources: AMPERE_ONE,
    },
    Chips {
        implementer: 0x48, // HiSilicon
        parts: &[0xD06],
        sources: HISILICON,
    },
];

fn sources_of(midr: u64) -> Sources {
    let implementer = midr >> 24 & 0xFF;
    let part = midr >> 4 & 0xFFF;
    CHIPS
        .iter()
        .find(|chips| chips.implementer == implementer && chips.parts.contains(&part))
        .map_or(&[], |chips| chips.sources)
}

/// Whether a chip's data sources are known, which tell a peer's cache from the others.
pub fn has_source_table(midr: u64) -> bool {
    !sources_of(midr).is_empty()
}

/// How one CPU's records are read.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    sources: [Option<Source>; DATA_SOURCES],
    /// The width of the latency counters, if known.
    counter_bits: Option<u64>,
}

fn level_by_events(op: Op, events: u64) -> Level {
    let has = |bit| events & bit != 0;
    let hit = |access, miss| has(access) && !has(miss);
    let l1 = hit(event::L1D_ACCESS, event::L1D_REFILL);
    let l2 = hit(event::L2_ACCESS, event::L2_MISS);
    let l3 = hit(event::LLC_ACCESS, event::LLC_MISS);
    // A load is served by the innermost level that hit. A store is judged by the outermost that it touched.
    match op {
        _ if has(event::REMOTE) => Remote,
        Op::Load if l1 => L1,
        Op::Load if has(event::RECENTLY_FETCHED) => Lfb,
        Op::Load if l2 => L2,
        _ if has(event::LLC_MISS) => Dram,
        _ if l3 => L3,
        _ if l2 => L2,
        _ if l1 && !has(event::L2_MISS) => L1,
        _ => Unknown,
    }
}

impl Dialect {
    pub fn new(midr: Option<u64>, counter_bits: Option<u64>) -> Self {
        let mut sources = [None; DATA_SOURCES];
        for (value, source) in midr.map(sources_of).unwrap_or_default() {
            sources[*value] = Some(*source);
        }
        Self {
            sources,
            counter_bits,
        }
    }

    /// A key that is equal only for records that give the same [`Access`], apart from latencies and addresses.
    #[inline]
    pub fn access_key(record: &Record) -> u32 {
        /// The class, and the payload's bit for a store.
        const OPERATION_BITS: u32 = 0x103;
        const NO_SOURCE: u32 = DATA_SOURCES as u32;
        let events = record.get(Field::Events).unwrap_or(0) as u32 & EVENTS_THAT_MATTER;
        let operation = record.get(Field::Operation).unwrap_or(0) as u32 & OPERATION_BITS;
        let source = match record.get(Field::DataSource) {
            Some(source) => ((source & DATA_SOURCE_MASK) as u32).min(NO_SOURCE),
            None => NO_SOURCE,
        };
        // 0 without a latency, 2 or 3 for one that may be saturated, and 1 for any other.
        let latency = record.get(Field::Total).map_or(0, |total| {
            1 + u32::from(total == MAX_12_BITS) + 2 * u32::from(total == MAX_16_BITS)
        });
        // The other parts are shifted into the gaps between the events.
        events | latency << 11 | operation << 16 | source << 25
    }

    /// Only a load's data source means anything.
    #[inline]
    fn source(&self, op: Op, record: &Record) -> Option<Source> {
        if op != Op::Load {
            return None;
        }
        let value = record.get(Field::DataSource)? & DATA_SOURCE_MASK;
        *self.sources.get(value as usize)?
    }

    #[inline]
    pub fn access(&self, record: &Record) -> Access {
        let events = record.get(Field::Events).unwrap_or(0);
        let has = |bit| events & bit != 0;
        let op = match record.operation() {
            Some((LOAD_OR_STORE, payload)) if payload & STORE == 0 => Op::Load,
            Some((LOAD_OR_STORE, _)) => Op::Store,
            Some((BRANCH, _)) => Op::Branch,
            _ => Op::Other,
        };
        let by_events = || match level_by_events(op, events) {
            level if has(event::SNOOPED) => contended(level),
            level => from(level),
        };
        let Source { level, sharing } = self.source(op, record).unwrap_or_else(by_events);
        let latency = record.get(Field::Total);
        Access {
            op,
            level,
            latency: latency.map(|latency| latency as u32),
            saturated: latency == Some(MAX_16_BITS)
                || (latency == Some(MAX_12_BITS) && self.counter_bits != Some(16)),
            tlb_walk: has(event::TLB_WALK),
            llc_miss: has(event::LLC_MISS) || matches!(level, Dram | Remote),
            remote: level == Remote || has(event::REMOTE),
            mispredicted: has(event::MISPREDICTED),
            contended: sharing == Sharing::Yes || (has(event::SNOOPED) && has(event::MODIFIED)),
            maybe_contended: sharing == Sharing::Maybe,
            address: record.virtual_address(),
            physical: record.physical_address(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::event::*;
    use super::*;

    fn access(midr: u64, store: u8, events: u64, source: Option<u8>) -> Access {
        let mut bytes = [
            &[0xB0][..],
            &[0; 8],
            &[0x49, store, 0x98, 0xFF, 0x0F, 0x72],
            &events.to_le_bytes(),
        ]
        .concat();
        bytes.extend(
            source
                .into_iter()
                .flat_map(|source| [0x43, source])
                .chain([1]),
        );
        Dialect::new(Some(midr), Some(12)).access(
            &crate::decode::spe::Decoder::default()
                .next(&mut &*bytes)
                .unwrap(),
        )
    }

    #[test]
    fn records_of_one_key_give_one_access() {
        let mut rng = fastrand::Rng::with_seed(2);
        let dialect = Dialect::new(Some(0x480F_D060), None);
        let mut seen = crate::model::Map::default();
        for _ in 0..50_000 {
            let packets = [
                (rng.u8(0x48..=0x4B), rng.u64(..)),
                (0x72, 1 << rng.u32(..32) | 1 << rng.u32(..32)),
                (0x98, [0, 9, 0xFFF, 0x1000, 0xFFFF][rng.usize(..5)]),
                (0x63, rng.u64(..40) | rng.u64(..2) << rng.u32(8..20)),
            ];
            let mut bytes = Vec::new();
            for (header, value) in packets
                .into_iter()
                .filter(|_| rng.u8(..4) > 0)
                .chain([(0xB0, 0), (0x71, 0)])
            {
                bytes.extend([&[header], &value.to_le_bytes()[..1 << (header >> 4 & 3)]].concat());
            }
            let record = crate::decode::spe::Decoder::default()
                .next(&mut &*bytes)
                .unwrap();
            let access = dialect.access(&record);
            let access = Access {
                latency: access.latency.map(|_| 0),
                ..access
            };
            assert_eq!(
                *seen.entry(Dialect::access_key(&record)).or_insert(access),
                access,
                "{record:?}"
            );
        }
    }

    #[test]
    fn source_zero_depends_on_the_chip() {
        let levels = [0x410F_D0C0, 0xC00F_AC40, 0x480F_D060, 0x481F_D010]
            .map(|midr| access(midr, 0, 0, Some(0)).level);
        assert_eq!(levels, [L1, Peer, Peer, Unknown]);
        assert!(
            access(0x480F_D060, 0, 0, Some(3)).contended
                && access(0x480F_D060, 0, 0, Some(3)).saturated
        );
    }

    #[test]
    fn without_a_source_the_event_bits_decide() {
        let miss = L1D_ACCESS | L1D_REFILL;
        for (store, events, level) in [
            (0, L1D_ACCESS, L1),
            (0, miss, Unknown),
            (0, miss | RECENTLY_FETCHED, Lfb),
            (0, miss | L2_ACCESS, L2),
            (0, miss | LLC_ACCESS, L3),
            (0, miss | LLC_ACCESS | LLC_MISS, Dram),
            (0, miss | LLC_ACCESS | LLC_MISS | REMOTE, Remote),
            (1, L1D_ACCESS, L1),
            (1, L1D_ACCESS | LLC_ACCESS, L3),
        ] {
            assert_eq!(
                access(0x410F_D0C0, store, events, None).level,
                level,
                "{events:#x}"
            );
        }
        assert_eq!(
            access(0x410F_D0C0, 1, LLC_MISS, Some(0)).level,
            Dram,
            "a store's data source means nothing"
        );
    }
}
