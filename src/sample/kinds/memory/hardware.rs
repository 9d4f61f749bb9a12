//! What samples memory operations on a chip, and what it can tell.

use crate::decode::perf_file::Metadata;
use crate::decode::spe_access::{event, has_source_table};
use crate::host::Chip;
use crate::model::{Contention, Family, Op};
use crate::syntax::KernelVersion;

#[derive(Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mechanism {
    Spe,
    Ibs,
    Pebs,
}

/// The counters that start at 0, since the hardware can always tell.
pub fn zeroed(hardware: &Hardware) -> &'static [Family] {
    use Family::{MemoryContended, MemoryRemote, MemorySaturated, MemoryTlbWalks};
    match (hardware.mechanism, hardware.contention) {
        (Mechanism::Spe, Contention::Reported) => &[
            MemoryTlbWalks,
            MemoryRemote,
            MemoryContended,
            MemorySaturated,
        ],
        (Mechanism::Spe, _) => &[MemoryTlbWalks, MemoryRemote, MemorySaturated],
        (_, Contention::Reported) => &[MemoryTlbWalks, MemoryRemote, MemoryContended],
        _ => &[MemoryTlbWalks, MemoryRemote],
    }
}

/// SPE ignores the low byte of its period.
pub const SPE_PERIOD_BITS: u64 = !0xFF;
pub const LEAST_SPE_PERIOD: u64 = 256;

/// The period that the driver made of the one in a recording. `None` if that cannot be told.
pub fn recorded_spe_period(asked: u64, metadata: &Metadata) -> Option<u64> {
    /// From this version on, the driver no longer raises a period to the chip's `min_interval`.
    const RELAXED: KernelVersion = KernelVersion(6, 17);
    let version = metadata.kernel_version();
    let least = match metadata.spe_min_interval {
        _ if version >= Some(RELAXED) => LEAST_SPE_PERIOD,
        Some(min_interval) => min_interval,
        None if asked < LEAST_SPE_PERIOD => return None,
        None => LEAST_SPE_PERIOD,
    };
    Some((asked & SPE_PERIOD_BITS).max(least))
}

/// `events` are the event bits that the chip is known to have.
pub fn spe_contention(midr: Option<u64>, events: u64) -> Contention {
    if midr.is_some_and(has_source_table) || events & event::SNOOPED != 0 {
        return Contention::Reported;
    }
    Contention::Unreported("this chip's SPE is not known to tell a peer's cache from another")
}

pub fn ibs_contention(chip: Chip) -> Contention {
    if chip.is_zen3() {
        return Contention::Unreported("Zen 3 does not report hits of modified lines");
    }
    Contention::Reported
}

/// What samples, and what it can tell.
pub struct Hardware {
    pub mechanism: Mechanism,
    pub event: String,
    pub period: Option<u64>,
    pub contention: Contention,
    /// The one operation that each event samples, if it does. Older kernels call an Intel E-core's stores loads.
    pub operations: Vec<Op>,
    /// The bits that an SPE record must have, and that the chip cannot filter by.
    pub required_events: u64,
}

impl Hardware {
    pub fn new(mechanism: Mechanism, event: &str, period: Option<u64>) -> Self {
        Self {
            mechanism,
            event: event.to_owned(),
            period,
            contention: Contention::Reported,
            operations: Vec::new(),
            required_events: 0,
        }
    }
}
