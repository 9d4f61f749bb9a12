//! perf's `data_src` word, which IBS and PEBS samples carry.

use perf_event_open_sys::bindings::*;

use crate::model::{Access, Level, Op};

const REMOTE_LEVELS: u32 =
    PERF_MEM_LVL_REM_RAM1 | PERF_MEM_LVL_REM_RAM2 | PERF_MEM_LVL_REM_CCE1 | PERF_MEM_LVL_REM_CCE2;

/// The bits of the level mask, the innermost first.
const LEVEL_BITS: [(u32, Level); 7] = [
    (PERF_MEM_LVL_L1, Level::L1),
    (PERF_MEM_LVL_LFB, Level::Lfb),
    (PERF_MEM_LVL_L2, Level::L2),
    (PERF_MEM_LVL_L3, Level::L3),
    (PERF_MEM_LVL_LOC_RAM, Level::Dram),
    (REMOTE_LEVELS, Level::Remote),
    (PERF_MEM_LVL_IO | PERF_MEM_LVL_UNC, Level::Other),
];

/// The fields of `union perf_mem_data_src`.
struct DataSource {
    op: u32,
    level_mask: u32,
    level_number: u32,
    remote: u32,
    hops: u32,
    snoop: u32,
    snoop_extension: u32,
    tlb: u32,
}

impl DataSource {
    fn new(word: u64) -> Self {
        let field = |shift: u32, width: u32| (word >> shift) as u32 & ((1 << width) - 1);
        Self {
            op: field(PERF_MEM_OP_SHIFT, 5),
            level_mask: field(PERF_MEM_LVL_SHIFT, 14),
            level_number: field(PERF_MEM_LVLNUM_SHIFT, 4),
            remote: field(PERF_MEM_REMOTE_SHIFT, 1),
            hops: field(PERF_MEM_HOPS_SHIFT, 3),
            snoop: field(PERF_MEM_SNOOP_SHIFT, 5),
            snoop_extension: field(PERF_MEM_SNOOPX_SHIFT, 2),
            tlb: field(PERF_MEM_TLB_SHIFT, 7),
        }
    }

    fn op(&self) -> Op {
        if self.op & PERF_MEM_OP_LOAD != 0 {
            Op::Load
        } else if self.op & PERF_MEM_OP_STORE != 0 {
            Op::Store
        } else {
            Op::Other
        }
    }

    /// The level that was hit or missed. Old kernels give it only in the mask.
    fn reported_level(&self) -> Level {
        match self.level_number {
            PERF_MEM_LVLNUM_L0 | PERF_MEM_LVLNUM_L1 => Level::L1,
            PERF_MEM_LVLNUM_L2 => Level::L2,
            PERF_MEM_LVLNUM_L3 => Level::L3,
            PERF_MEM_LVLNUM_L2_MHB | PERF_MEM_LVLNUM_LFB => Level::Lfb,
            // AMD's cores before Zen 4 report their own L3 so.
            PERF_MEM_LVLNUM_ANY_CACHE if self.level_mask & PERF_MEM_LVL_L3 != 0 => Level::L3,
            PERF_MEM_LVLNUM_ANY_CACHE => Level::Peer,
            PERF_MEM_LVLNUM_RAM => Level::Dram,
            0 | PERF_MEM_LVLNUM_NA => LEVEL_BITS
                .iter()
                .find(|(bits, _)| self.level_mask & bits != 0)
                .map_or(Level::Unknown, |(_, level)| *level),
            _ => Level::Other,
        }
    }

    /// The level that had the data.
    fn level(&self) -> Level {
        if self.remote == PERF_MEM_REMOTE_REMOTE {
            // No hop away is another core complex of the same node.
            return match self.hops {
                PERF_MEM_HOPS_0 => Level::Peer,
                _ => Level::Remote,
            };
        }
        let missed = self.level_mask & (PERF_MEM_LVL_HIT | PERF_MEM_LVL_MISS) == PERF_MEM_LVL_MISS;
        // A miss says where the data was not. Only a miss of the last level says where it was.
        match self.reported_level() {
            Level::L3 if missed => Level::Dram,
            Level::L1 | Level::Lfb | Level::L2 if missed => Level::Unknown,
            level => level,
        }
    }

    fn is_contended(&self) -> bool {
        self.snoop & PERF_MEM_SNOOP_HITM != 0 || self.snoop_extension & PERF_MEM_SNOOPX_PEER != 0
    }

    /// A miss of the first-level TLB alone is no walk.
    fn walked_page_tables(&self) -> bool {
        const L2_MISS: u32 = PERF_MEM_TLB_L2 | PERF_MEM_TLB_MISS;
        self.tlb & PERF_MEM_TLB_WK != 0 || self.tlb & (L2_MISS | PERF_MEM_TLB_HIT) == L2_MISS
    }
}

/// A weight of 0 means that the hardware timed nothing, as IBS does for L1 hits and stores.
pub fn access(word: u64, weight: u64) -> Access {
    let source = DataSource::new(word);
    let level = source.level();
    Access {
        op: source.op(),
        level,
        latency: (weight > 0).then(|| weight.try_into().unwrap_or(u32::MAX)),
        tlb_walk: source.walked_page_tables(),
        llc_miss: matches!(level, Level::Dram | Level::Remote),
        remote: level == Level::Remote,
        contended: source.is_contended(),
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
            (load(2, 0xB) | 1 << 37 | 1 << 43, Level::Peer),
            (load(2, 0xB) | 1 << 37 | 2 << 43, Level::Remote),
            (load(0x442, 0xB) | 1 << 43, Level::L3),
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
