//! Pure bytes-to-records: perf records and files, SPE packets and data source words.

mod bytes;
pub mod data_source;
pub mod perf_file;
pub mod record;
pub mod spe;
pub mod spe_access;
mod time;

pub use bytes::{Reader, Words};
pub use time::TimeConversion;
