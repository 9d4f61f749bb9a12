//! Plain data: samples, the [`FinishedRun`], the immutable [`Snapshot`], and the catalog of metrics.

mod attr;
mod budget;
mod catalog;
mod contention;
mod frames;
mod histogram;
mod latest;
mod mapping;
mod merge;
mod nesting;
mod overhead;
mod profile;
mod run;
mod runtime;
mod sample;
mod series;
mod snapshot;
mod source;

use std::fmt::Write;
use std::sync::Arc;

pub use attr::{Attr, Flag};
pub use budget::{FairBudget, Priority};
pub use catalog::{Family, Kind};
pub use contention::{ContendedLine, Contention, LineUse, MAX_USES};
pub use frames::FrameTable;
pub use histogram::{Histogram, NATIVE_SCALE, Scale};
pub use latest::{Disclosure, LatestRuns};
pub use mapping::{Device, FileId, Inode, Mapping};
pub use nesting::Nesting;
pub use overhead::Overhead;
pub use profile::{
    FoldedValue, Frame, FrameKind, Function, FunctionWeight, Line, Profile, Row, SampleType,
    Thread, is_within,
};
pub use run::{
    CgroupClock, CgroupTimes, ClockGrowth, Counts, CpuTime, Detail, Drops, FinishedRun,
    LatencyColumns, Measure, Method, OwnerId, Processors, Ranking, RunTime, SAMPLES, SampleOwner,
    SessionEvent, Shortfall, StackSamples, TopLabel, Weights, add_weights,
};
pub use runtime::{Language, RuntimeFunction, RuntimeProcess};
pub use sample::{Access, BlockReason, Level, LevelWait, LevelWaits, Op, SparseWaits};
pub use series::{Block, CgroupKind, Labels, Owner, Series, Tier, Totals, Value};
pub use snapshot::{NodeNames, Report, SeriesSlice, Snapshot};
pub use source::{Problem, Source, State};

pub type Map<K, V> = foldhash::HashMap<K, V>;
pub type Set<T> = foldhash::HashSet<T>;
/// Shared, immutable text: label values are cloned into every snapshot.
pub type Text = Arc<str>;
/// A process or thread id.
pub type Pid = u32;

/// The instruction set of a file or a machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
    Arm32,
    Other,
}

impl Arch {
    /// From the machine's name, as `uname -m` gives it.
    pub fn named(machine: &str) -> Self {
        match machine {
            "x86_64" => Self::X86_64,
            "aarch64" | "arm64" => Self::Arm64,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CpuId(pub u32);

impl std::fmt::Display for CpuId {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

/// The inode number of a cgroup's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CgroupId(pub u64);

/// Bytes that are not UTF-8 become `\xNN`, so that two such names stay two series.
pub fn text(bytes: &[u8]) -> Text {
    let mut out = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        out.push_str(chunk.valid());
        let _ = write!(out, "{}", chunk.invalid().escape_ascii());
    }
    out.into()
}

/// Outside text for a terminal or a line-based format: control characters are spelt out.
pub fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() {
            out.extend(c.escape_default());
        } else {
            out.push(c);
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_are_not_utf8_stay_distinct() {
        assert_eq!(&*text(b"a\xff"), "a\\xff");
        assert_eq!(&*text(b"a\xfe"), "a\\xfe");
        assert_eq!(&*text("né\"\\".as_bytes()), "né\"\\");
    }

    #[test]
    fn escape_sequences_do_not_reach_a_terminal() {
        assert_eq!(printable("é\x1b[2J\n"), "é\\u{1b}[2J\\n");
    }
}
