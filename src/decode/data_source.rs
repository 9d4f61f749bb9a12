//! perf's `data_src` word, which IBS and PEBS samples carry.

use crate::model::{Access, Level, Op};

/// The old level mask, the innermost first.
const LEVEL_BITS: [(u64, Level); 7] = [
    (0x8, Level::L1),
    (0x10, Level::Lfb),
    (0x20, Level::L2),
    (0x40, Level::L3),
    (0x80, Level::Dram),
    (0xF00, Level::Remote),
    (0x3000, Level::Other),
];

/// A weight of 0 means that the hardware timed nothing, as IBS does for L1 hits and stores.
pub fn access(word: u64, weight: u64) -> Access {
    let bits = |from: u32, len: u32| word >> from & ((1 << len) - 1);
    let (mask, snoop, tlb) = (bits(5, 14), bits(19, 5), bits(26, 7));
    let named = match bits(33, 4) {
        1 | 7 => Level::L1,
        2 => Level::L2,
        3 => Level::L3,
        5 | 0xC => Level::Lfb,
        0xB => Level::Peer,
        0xD => Level::Dram,
        0 | 0xF => LEVEL_BITS
            .iter()
            .find(|(bit, _)| mask & bit != 0)
            .map_or(Level::Unknown, |pair| pair.1),
        _ => Level::Other,
    };
    let missed = mask & 0x6 == 0x4;
    let remote = bits(37, 1) == 1 || named == Level::Remote;
    let contended = snoop & 0x10 != 0 || bits(38, 2) & 2 != 0;
    let level = match named {
        _ if remote => Level::Remote,
        // A miss says where the data was not. Only a miss of the last level says where it was.
        Level::L3 if missed => Level::Dram,
        Level::L1 | Level::Lfb | Level::L2 if missed => Level::Unknown,
        level => level,
    };
    Access {
        op: match bits(0, 5) {
            op if op & 2 != 0 => Op::Load,
            op if op & 4 != 0 => Op::Store,
            _ => Op::Other,
        },
        level,
        latency: (weight > 0).then(|| weight.try_into().unwrap_or(u32::MAX)),
        // A miss of the first-level TLB alone is no walk.
        tlb_walk: tlb & 0x20 != 0 || tlb & 0x16 == 0x14,
        llc_miss: matches!(level, Level::Dram | Level::Remote),
        remote,
        contended,
        ..Access::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_give_their_levels() {
        let load = |mask: u64, number: u64| 2 | mask << 5 | number << 33;
        for (word, level) in [
            (0x10268100142, Level::L1),
            (0x11868100242, Level::Lfb),
            (load(0x22, 0), Level::L2),
            (load(0x44, 3), Level::Dram),
            (load(0x82, 0xD), Level::Dram),
            (load(0x102, 0), Level::Remote),
            (load(2, 0xD) | 1 << 37, Level::Remote),
            (load(0xC, 1), Level::Unknown),
            (load(1, 0xF), Level::Unknown),
            (load(2, 9), Level::Other),
        ] {
            assert_eq!(
                (access(word, 5).op, access(word, 5).level),
                (Op::Load, level),
                "{word:#x}"
            );
        }
    }

    #[test]
    fn no_weight_is_no_latency() {
        assert_eq!(
            (access(4, 0).op, access(4, 0).latency, access(2, 9).latency),
            (Op::Store, None, Some(9))
        );
    }

    #[test]
    fn hitm_is_contended_and_only_a_second_level_tlb_miss_walks() {
        assert!(access(0x10 << 19, 1).contended && !access(0x4 << 19, 1).contended);
        assert!(
            access(0x14 << 26, 1).tlb_walk
                && !access(0x1A << 26, 1).tlb_walk
                && !access(0x0C << 26, 1).tlb_walk
        );
    }
}
