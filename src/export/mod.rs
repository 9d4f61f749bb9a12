//! A snapshot as Prometheus, OTLP, Pyroscope, pprof, folded stacks, a table or a page.

pub mod cachelines;
pub mod comparison;
pub mod folded;
pub mod functions;
pub mod new_counters;
pub mod otlp;
pub mod page;
pub mod pprof;
pub mod prometheus;
pub mod pyroscope;
mod summary;
pub mod table;
pub mod units;
pub mod workloads;

use std::io::Write;

/// The fastest level, since this runs on production nodes.
fn gzip_writer<W: Write>(out: W) -> flate2::write::GzEncoder<W> {
    flate2::write::GzEncoder::new(out, flate2::Compression::fast())
}

pub fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = gzip_writer(Vec::new());
    encoder.write_all(bytes)?;
    encoder.finish()
}
