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

/// A data source, its level, and whether the line was contended.
type Sources = &'static [(u64, Level, bool)];

const COMMON: Sources = &[
    (0x0, L1, false),
    (0x8, L2, false),
    (0x9, Peer, true),
    (0xA, Peer, true),
    (0xB, L3, false),
    (0xC, Peer, true),
    (0xD, Remote, false),
    (0xE, Dram, false),
];
const AMPERE_ONE: Sources = &[
    (0x0, Peer, true),
    (0x3, L3, false),
    (0x5, Remote, true),
    (0x7, Dram, false),
    (0x8, L1, false),
    (0x9, L2, false),
];
const HISILICON: Sources = &[
    (0, Peer, true),
    (1, Peer, true),
    (2, L3, false),
    (3, L3, true),
    (4, Peer, true),
    (5, Peer, true),
    (6, Remote, true),
    (7, Remote, true),
    (8, Dram, false),
    (9, Remote, false),
    (13, Other, false),
    (16, L2, false),
    (17, L2, true),
    (18, L1, false),
];

/// Implementers and parts. Source 0 is L1 on one chip and a peer's cache on another, so a table is never guessed.
const CHIPS: [(u64, &[u64], Sources); 4] = [
    (
        0x41,
        &[
            0xD0C, 0xD49, 0xD40, 0xD4F, 0xD84, 0xD4D, 0xD81, 0xD89, 0xD87, 0xD4B, 0xD44, 0xD4C,
            0xD4E, 0xD82, 0xD85,
        ],
        COMMON,
    ),
    (0x4E, &[0x010], COMMON),
    (0xC0, &[0xAC4], AMPERE_ONE),
    (0x48, &[0xD06], HISILICON),
];

/// How one CPU's records are read.
#[derive(Clone, Copy, Debug)]
pub struct Dialect {
    sources: [Option<(Level, bool)>; 32],
    /// The width of the latency counters, if known.
    counter_bits: Option<u64>,
}

fn level_by_events(op: Op, events: u64) -> Level {
    let has = |bit| events & bit != 0;
    let hit = |access, miss| has(access) && !has(miss);
    let (l1, l2, l3) = (
        hit(event::L1D_ACCESS, event::L1D_REFILL),
        hit(event::L2_ACCESS, event::L2_MISS),
        hit(event::LLC_ACCESS, event::LLC_MISS),
    );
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
        let chip = midr.and_then(|midr| {
            CHIPS
                .iter()
                .find(|chip| chip.0 == midr >> 24 & 0xFF && chip.1.contains(&(midr >> 4 & 0xFFF)))
        });
        let mut sources = [None; 32];
        chip.into_iter()
            .flat_map(|chip| chip.2)
            .for_each(|(source, level, contended)| {
                sources[*source as usize] = Some((*level, *contended))
            });
        Self {
            sources,
            counter_bits,
        }
    }

    /// Records of one sort give the same [`Access`], but for the latency's value and the addresses.
    #[inline]
    pub fn sort(record: &Record) -> u32 {
        let part = |field| record.get(field).unwrap_or(0) as u32;
        let (events, operation) = (part(Field::Events), part(Field::Operation));
        let source = record
            .get(Field::DataSource)
            .map_or(32, |source| (source as u32 & 0xFFFF).min(32));
        let latency = record.get(Field::Total).map_or(0, |total| {
            1 + u32::from(total == 0xFFF) + 2 * u32::from(total == 0xFFFF)
        });
        // The other parts lie in the gaps between the events that matter.
        events & 0xF8_07FF | (operation & 0x103) << 16 | source << 25 | latency << 11
    }

    #[inline]
    pub fn access(&self, record: &Record) -> Access {
        let events = record.get(Field::Events).unwrap_or(0);
        let has = |bit| events & bit != 0;
        let op = match record.operation() {
            Some((1, payload)) if payload & 1 == 0 => Op::Load,
            Some((1, _)) => Op::Store,
            Some((2, _)) => Op::Branch,
            _ => Op::Other,
        };
        let source = record
            .get(Field::DataSource)
            .filter(|_| op == Op::Load)
            .and_then(|source| *self.sources.get(source as usize & 0xFFFF)?);
        let (level, contended) =
            source.unwrap_or_else(|| (level_by_events(op, events), has(event::SNOOPED)));
        let latency = record.get(Field::Total);
        Access {
            op,
            level,
            latency: latency.map(|latency| latency as u32),
            saturated: latency == Some(0xFFFF)
                || (latency == Some(0xFFF) && self.counter_bits != Some(16)),
            tlb_walk: has(event::TLB_WALK),
            llc_miss: has(event::LLC_MISS) || matches!(level, Dram | Remote),
            remote: level == Remote || has(event::REMOTE),
            mispredicted: has(event::MISPREDICTED),
            contended: contended || (has(event::SNOOPED) && has(event::MODIFIED)),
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
    fn records_of_one_sort_give_one_access() {
        let (mut rng, dialect) = (
            fastrand::Rng::with_seed(2),
            Dialect::new(Some(0x480F_D060), None),
        );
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
                *seen.entry(Dialect::sort(&record)).or_insert(access),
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
