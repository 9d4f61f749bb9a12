//! Pure decoders of perf records and files, SPE packets, data source words, tracepoint formats, jitdump files and
//! TS CPU slices.

mod bytes;
pub mod data_source;
pub mod folded;
pub mod jitdump;
pub mod perf_file;
pub mod pprof;
pub mod record;
pub mod spe;
pub mod spe_access;
mod time;
pub mod tracepoint;
pub mod tscpu;

pub use bytes::{Reader, Words, little_endian};
pub use time::TimeConversion;
