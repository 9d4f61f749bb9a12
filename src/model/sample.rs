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
        for (level, more) in more.iter() {
            let wait = &mut self.0[usize::from(level)];
            wait.samples = wait.samples.saturating_add(more.samples);
            wait.cycles = wait.cycles.saturating_add(more.cycles);
        }
    }

    /// `None` if no level has a sample.
    pub fn to_sparse(&self) -> Option<SparseWaits> {
        let mut bytes = [0; MAX_ENCODED_WAIT * Level::VARIANTS.len()];
        let mut len = 0;
        for used in (0u8..).zip(self.0).filter(|(_, wait)| wait.samples > 0) {
            let encoded = postcard::to_slice(&used, &mut bytes[len..]);
            len += encoded.expect("there is room for the largest").len();
        }
        (len > 0).then(|| SparseWaits(bytes[..len].into()))
    }
}

/// A place, and two numbers of up to ten bytes.
const MAX_ENCODED_WAIT: usize = 21;

/// The places in [`LevelWaits`] that have samples, each with its wait. A large node's run has tens of thousands of
/// these, and their numbers are small, so they are kept as varints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SparseWaits(Arc<[u8]>);

impl SparseWaits {
    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    fn iter(&self) -> impl Iterator<Item = (u8, LevelWait)> {
        let mut rest = &*self.0;
        std::iter::from_fn(move || {
            let next;
            (next, rest) = postcard::take_from_bytes(rest).ok()?;
            Some(next)
        })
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
    PartialOrd,
    Ord,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_of_any_size_come_back_from_their_sparse_form() {
        let largest = LevelWait {
            samples: u64::MAX,
            cycles: u64::MAX,
        };
        let mut few = LevelWaits::default();
        assert_eq!(few.to_sparse(), None);
        few.record(Level::L1, 0);
        few.record(Level::Dram, 300);
        for waits in [few, LevelWaits([largest; Level::VARIANTS.len()])] {
            let mut back = LevelWaits::default();
            back.add(&waits.to_sparse().unwrap());
            assert_eq!(back, waits);
        }
    }
}
