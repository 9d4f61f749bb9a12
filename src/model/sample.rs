//! What a sample says about a memory operation, and the mapping that holds its address.

use std::path::PathBuf;
use std::time::SystemTime;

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

/// What tells the mapped file from another at the same path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum FileId {
    #[default]
    Unknown,
    Inode(u64),
    Build(Vec<u8>),
}

/// An executable range of an address space.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub start: u64,
    pub end: u64,
    /// The file offset of `start`.
    pub offset: u64,
    /// The path in the process's own root, or a name such as `[vdso]`.
    pub path: PathBuf,
    pub file: FileId,
    /// When it was mapped, if that was seen: a file written later is another file.
    pub mapped: Option<SystemTime>,
}

impl Mapping {
    /// No file backs it, so its code was made at run time.
    pub fn is_anonymous(&self) -> bool {
        let path = self.path.as_os_str().as_encoded_bytes();
        let kinds = [
            "//anon",
            "[anon",
            "/anon_hugepage",
            "/dev/zero",
            "/memfd:doublemapper",
            "[heap]",
            "[stack",
        ];
        path.is_empty() || kinds.iter().any(|kind| path.starts_with(kind.as_bytes()))
    }
}
