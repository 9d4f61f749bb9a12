//! The three exposition formats, and the choice between them.

use std::fmt;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{
    DescriptorEncoder, EncodeLabel, EncodeLabelSet, LabelSetEncoder, MetricEncoder,
    NativeHistogram, NativeHistogramBuckets, NoLabelSet, prometheus_protobuf, prometheus_text,
    text,
};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use prost::Message;

use crate::model::{Histogram, Kind, Labels, NATIVE_SCALE, Series, Snapshot, Value};

/// Whole numbers below these are written as integers, which is shorter and faster.
const MAX_INTEGER_COUNTER: f64 = 1e19;
const MAX_INTEGER_GAUGE: f64 = 1e15;
/// The text is compressed in pieces of this size.
const GZIP_BUFFER: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Classic,
    OpenMetrics,
    Protobuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ContentCoding {
    Identity,
    Gzip,
}

/// The form in which a scraper gets a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Encoding {
    pub format: Format,
    pub coding: ContentCoding,
}

impl Encoding {
    /// Chooses by a request's `Accept` and `Accept-Encoding` headers.
    pub fn negotiate(accept: &str, accept_encoding: &str) -> Self {
        let recognize = |name: &str, _: &str| match name {
            "identity" => Some(ContentCoding::Identity),
            "gzip" => Some(ContentCoding::Gzip),
            _ => None,
        };
        Self {
            format: Format::negotiate(accept),
            coding: preferred(accept_encoding, recognize).unwrap_or(ContentCoding::Identity),
        }
    }
}

/// The offer with the highest quality in an `Accept` or `Accept-Encoding` header, among those that are recognized
/// by their name and parameters. Of equals, the first wins.
fn preferred<T>(header: &str, recognize: impl Fn(&str, &str) -> Option<T>) -> Option<T> {
    let mut best = None;
    let mut best_quality = 0.0;
    for offer in header.to_ascii_lowercase().split(',') {
        let (name, parameters) = offer.split_once(';').unwrap_or((offer, ""));
        let quality: f32 = parameters
            .split(';')
            .find_map(|parameter| parameter.trim().strip_prefix("q=")?.parse().ok())
            .unwrap_or(1.0);
        if quality > best_quality
            && let Some(choice) = recognize(name.trim(), parameters)
        {
            best = Some(choice);
            best_quality = quality;
        }
    }
    best
}

impl Format {
    pub fn negotiate(accept: &str) -> Self {
        let recognize = |name: &str, parameters: &str| match name {
            "application/vnd.google.protobuf"
                if parameters.contains("metricfamily") && parameters.contains("delimited") =>
            {
                Some(Self::Protobuf)
            }
            "application/openmetrics-text" => Some(Self::OpenMetrics),
            "text/plain" | "*/*" => Some(Self::Classic),
            _ => None,
        };
        preferred(accept, recognize).unwrap_or(Self::Classic)
    }

    pub fn content_type(self) -> &'static str {
        match self {
            Self::Classic => "text/plain; version=0.0.4; charset=utf-8",
            Self::OpenMetrics => "application/openmetrics-text; version=1.0.0; charset=utf-8",
            Self::Protobuf => {
                "application/vnd.google.protobuf; proto=io.prometheus.client.MetricFamily; encoding=delimited"
            }
        }
    }
}

struct AllLabels<'a> {
    own: &'a Labels,
    cgroup: Option<&'a Labels>,
    node: &'a Labels,
}

impl EncodeLabelSet for AllLabels<'_> {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        let sets = [Some(self.own), self.cgroup, Some(self.node)];
        for labels in sets.into_iter().flatten() {
            for pair in labels.iter() {
                pair.encode(encoder.encode_label())?;
            }
        }
        Ok(())
    }
}

fn encode_counter(encoder: &mut MetricEncoder, value: f64) -> fmt::Result {
    if value.fract() == 0.0 && value < MAX_INTEGER_COUNTER {
        encoder.encode_counter::<NoLabelSet, _, f64>(&(value as u64), None)
    } else {
        encoder.encode_counter::<NoLabelSet, _, f64>(&value, None)
    }
}

fn encode_gauge(encoder: &mut MetricEncoder, value: f64) -> fmt::Result {
    if value.fract() == 0.0 && value.abs() < MAX_INTEGER_GAUGE {
        encoder.encode_gauge(&(value as i64))
    } else {
        encoder.encode_gauge(&value)
    }
}

fn encode_histogram(
    encoder: &mut MetricEncoder,
    series: &Series,
    histogram: &Histogram,
) -> fmt::Result {
    let (first, counts) = histogram.native();
    // A native histogram gives each bucket as its difference from the one before.
    let mut deltas = Vec::with_capacity(counts.len());
    let mut previous = 0;
    for count in counts {
        deltas.push(count.wrapping_sub(previous) as i64);
        previous = *count;
    }
    let native = NativeHistogram {
        schema: NATIVE_SCALE,
        zero_threshold: 0.0,
        zero_count: histogram.zeros(),
        negative: NativeHistogramBuckets {
            spans: &[],
            deltas: &[],
        },
        positive: NativeHistogramBuckets {
            spans: &[(first, counts.len() as u32)],
            deltas: &deltas,
        },
        created: Some(series.start),
    };
    encoder.encode_histogram_with_native::<NoLabelSet>(
        histogram.sum(),
        histogram.count(),
        &histogram.classic().collect::<Vec<_>>(),
        None,
        native,
    )
}

#[derive(Debug)]
struct Exposition(Arc<Snapshot>);

impl Collector for Exposition {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (family, all) in self.0.families() {
            let kind = match family.kind() {
                Kind::Counter => MetricType::Counter,
                Kind::Gauge => MetricType::Gauge,
                Kind::Histogram(_) => MetricType::Histogram,
            };
            let mut metric = encoder.encode_descriptor(family.stem(), family.help(), None, kind)?;
            for (owner, series) in all {
                let labels = AllLabels {
                    own: &series.labels,
                    cgroup: owner.map(|owner| &owner.labels),
                    node: &self.0.labels,
                };
                let mut line = metric.encode_family(&labels)?;
                match (&series.value, family.kind()) {
                    (Value::Histogram(histogram), _) => {
                        encode_histogram(&mut line, series, histogram)?
                    }
                    (Value::Number(value), Kind::Counter) => encode_counter(&mut line, *value)?,
                    (Value::Number(value), _) => encode_gauge(&mut line, *value)?,
                }
            }
        }
        Ok(())
    }
}

struct AsText<W>(W);

impl<W: Write> fmt::Write for AsText<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.write_all(text.as_bytes()).map_err(|_| fmt::Error)
    }
}

/// Each counter gets the time at which it was zero, which the library leaves out. With that, Prometheus can tell
/// what a cgroup used before its first scrape.
fn write_protobuf(
    out: &mut impl Write,
    snapshot: &Snapshot,
    registry: &Registry,
) -> io::Result<()> {
    let messages = prometheus_protobuf::encode(registry).map_err(io::Error::other)?;
    for (mut message, (_, members)) in messages.into_iter().zip(snapshot.families()) {
        for (metric, (_, series)) in message.metric.iter_mut().zip(members) {
            if let Some(counter) = &mut metric.counter {
                counter.start_timestamp = Some(series.start.into());
            }
        }
        out.write_all(&message.encode_length_delimited_to_vec())?;
    }
    Ok(())
}

fn write_uncompressed(
    out: &mut impl Write,
    snapshot: &Arc<Snapshot>,
    format: Format,
) -> io::Result<()> {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(Exposition(snapshot.clone())));
    match format {
        Format::Classic => {
            prometheus_text::encode(&mut AsText(out), &registry).map_err(io::Error::other)
        }
        Format::OpenMetrics => text::encode(&mut AsText(out), &registry).map_err(io::Error::other),
        Format::Protobuf => write_protobuf(out, snapshot, &registry),
    }
}

/// With gzip, the text is never held whole.
pub fn write(out: &mut impl Write, snapshot: &Arc<Snapshot>, encoding: Encoding) -> io::Result<()> {
    match encoding.coding {
        ContentCoding::Identity => write_uncompressed(out, snapshot, encoding.format),
        ContentCoding::Gzip => {
            let mut buffered = BufWriter::with_capacity(GZIP_BUFFER, super::gzip_writer(out));
            write_uncompressed(&mut buffered, snapshot, encoding.format)?;
            buffered.into_inner()?.try_finish()
        }
    }
}

pub fn encode(snapshot: &Arc<Snapshot>, format: Format, gzip: bool) -> io::Result<Vec<u8>> {
    let coding = if gzip {
        ContentCoding::Gzip
    } else {
        ContentCoding::Identity
    };
    let mut body = Vec::new();
    write(&mut body, snapshot, Encoding { format, coding })?;
    Ok(body)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_gets_the_format_that_it_prefers() {
        let protobuf = "application/vnd.google.protobuf;proto=io.prometheus.client.MetricFamily;encoding=delimited";
        for (accept, format) in [
            ("", Format::Classic),
            ("text/html,*/*;q=0.8", Format::Classic),
            (
                "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3",
                Format::OpenMetrics,
            ),
            (
                "application/openmetrics-text; q=0.2, text/plain",
                Format::Classic,
            ),
            ("application/openmetrics-text;q=0", Format::Classic),
            (
                &format!("text/plain;q=0.3,{protobuf};q=0.6"),
                Format::Protobuf,
            ),
            (&protobuf.replace("delimited", "text"), Format::Classic),
        ] {
            assert_eq!(Format::negotiate(accept), format, "{accept}");
        }
    }
}
