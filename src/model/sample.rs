//! What a sample says about a memory operation.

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
    pub address: Option<u64>,
    pub physical: Option<u64>,
}
