//! What a sample says about a memory operation.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use strum::VariantArray;

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Op {
    Load,
    Store,
    Branch,
    #[default]
    Other,
}

/// Where an operation found its data.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    L1,
    Lfb,
    L2,
    L3,
    Peer,
    Dram,
    Remote,
    Other,
    #[default]
    Unknown,
}

/// The operations that one level served, and the cycles that they took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LevelWait {
    pub samples: u64,
    pub cycles: u64,
}

/// By [`Level`], and so the nearest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LevelWaits(pub [LevelWait; Level::VARIANTS.len()]);

impl LevelWaits {
    #[inline]
    pub fn record(&mut self, level: Level, cycles: u64) {
        let wait = &mut self.0[level as usize];
        wait.samples += 1;
        wait.cycles += cycles;
    }

    pub fn add(&mut self, more: &SparseWaits) {
        for (level, more) in more.0.iter() {
            let wait = &mut self.0[usize::from(*level)];
            wait.samples = wait.samples.saturating_add(more.samples);
            wait.cycles = wait.cycles.saturating_add(more.cycles);
        }
    }

    /// `None` if no level has a sample.
    pub fn to_sparse(&self) -> Option<SparseWaits> {
        let mut used = [(0, LevelWait::default()); Level::VARIANTS.len()];
        let mut count = 0;
        for (level, wait) in (0..).zip(self.0).filter(|(_, wait)| wait.samples > 0) {
            used[count] = (level, wait);
            count += 1;
        }
        (count > 0).then(|| SparseWaits(used[..count].into()))
    }
}

/// The places in [`LevelWaits`] that have samples. Most addresses have only one or two.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SparseWaits(Arc<[(u8, LevelWait)]>);

impl SparseWaits {
    pub fn bytes(&self) -> usize {
        size_of_val(&*self.0)
    }
}

/// One sampled operation, in the same terms for SPE, IBS and PEBS.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Access {
    pub op: Op,
    pub level: Level,
    /// In cycles. `None` where the hardware measured none.
    pub latency: Option<u32>,
    pub saturated: bool,
    pub tlb_walk: bool,
    pub llc_miss: bool,
    pub remote: bool,
    pub mispredicted: bool,
    /// The line was modified in another cache, or came from a peer's.
    pub contended: bool,
    /// It came from another socket, and the chip does not say whether from a cache there. That ranks its line, as in perf.
    pub maybe_contended: bool,
    pub address: Option<u64>,
    pub physical: Option<u64>,
}

impl Access {
    /// Whether it counts towards its cache line's rank among the contended ones.
    #[inline]
    pub fn ranks_its_line(&self) -> bool {
        self.contended || self.maybe_contended
    }
}

/// What a blocked thread waits for.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    clap::ValueEnum,
)]
#[strum(serialize_all = "lowercase")]
pub enum BlockReason {
    Lock,
    Disk,
    Network,
    Poll,
    Sleep,
    Memory,
    Other,
}
