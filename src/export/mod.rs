//! A snapshot as Prometheus, OTLP, pprof, folded stacks, a table or a page.

pub mod folded;
pub mod otlp;
pub mod page;
pub mod pprof;
pub mod prometheus;
mod summary;
pub mod table;

use std::io::Write;

/// The fastest level, since this runs on production nodes.
fn gzipper() -> flate2::write::GzEncoder<Vec<u8>> {
    flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast())
}

pub fn gzip(bytes: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut encoder = gzipper();
    encoder.write_all(bytes)?;
    encoder.finish()
}
