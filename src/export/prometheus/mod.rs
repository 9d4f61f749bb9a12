//! A snapshot in the three exposition formats of Prometheus.

mod labels;
mod negotiate;
mod protobuf;
#[cfg(test)]
mod tests;
mod text;

use std::io::{self, Write};

pub use self::negotiate::{ContentCoding, Encoding, Format};

use self::labels::LabelCache;
use self::text::Dialect;
use crate::model::Snapshot;

/// The body is handed on in pieces of about this many bytes.
const PIECE: usize = 64 << 10;

/// Keeps the encoded labels of one scrape for the next.
#[derive(Default)]
pub struct Encoder {
    labels: LabelCache,
    piece: Vec<u8>,
}

impl Encoder {
    /// With gzip, the text is never held whole.
    pub fn write(
        &mut self,
        out: &mut dyn Write,
        snapshot: &Snapshot,
        encoding: Encoding,
    ) -> io::Result<()> {
        match encoding.coding {
            ContentCoding::Identity => self.write_uncompressed(out, snapshot, encoding.format),
            ContentCoding::Gzip => {
                let mut gzip = super::gzip_writer(out);
                self.write_uncompressed(&mut gzip, snapshot, encoding.format)?;
                gzip.try_finish()
            }
        }
    }

    fn write_uncompressed(
        &mut self,
        out: &mut dyn Write,
        snapshot: &Snapshot,
        format: Format,
    ) -> io::Result<()> {
        let labels = &mut self.labels;
        self.piece.clear();
        let mut output = Output {
            piece: &mut self.piece,
            out,
        };
        let written = match format {
            Format::Classic => text::write(&mut output, snapshot, labels, Dialect::Classic),
            Format::OpenMetrics => text::write(&mut output, snapshot, labels, Dialect::OpenMetrics),
            Format::Protobuf => protobuf::write(&mut output, snapshot, labels),
        };
        labels.drop_unused();
        written?;
        output.out.write_all(output.piece)
    }
}

/// Where a format puts its bytes: it appends to `piece`, and calls `flush_if_full` after each series.
struct Output<'a> {
    piece: &'a mut Vec<u8>,
    out: &'a mut dyn Write,
}

impl Output<'_> {
    fn flush_if_full(&mut self) -> io::Result<()> {
        if self.piece.len() >= PIECE {
            self.out.write_all(self.piece)?;
            self.piece.clear();
        }
        Ok(())
    }
}

/// Writes a snapshot that is shown only once.
pub fn write(out: &mut dyn Write, snapshot: &Snapshot, format: Format) -> io::Result<()> {
    Encoder::default().write_uncompressed(out, snapshot, format)
}
