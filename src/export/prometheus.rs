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

use crate::model::{Histogram, Kind, Labels, NATIVE_SCALE, Series, Snapshot, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Classic,
    OpenMetrics,
    Protobuf,
}

/// The choice that an `Accept` or `Accept-Encoding` header prefers most, among those that `read` knows.
pub fn preferred<T>(header: &str, read: impl Fn(&str, &str) -> Option<T>) -> Option<T> {
    let header = header.to_ascii_lowercase();
    let offers = header.split(',').filter_map(|offer| {
        let (name, parameters) = offer.split_once(';').unwrap_or((offer, ""));
        let quality = parameters
            .split(';')
            .find_map(|parameter| parameter.trim().strip_prefix("q=")?.parse().ok())
            .unwrap_or(1.0_f32);
        Some((
            quality,
            read(name.trim(), parameters).filter(|_| quality > 0.0)?,
        ))
    });
    offers
        .min_by(|a, b| b.0.total_cmp(&a.0))
        .map(|offer| offer.1)
}

impl Format {
    pub fn negotiate(accept: &str) -> Self {
        let read = |name: &str, parameters: &str| match name {
            "application/vnd.google.protobuf"
                if parameters.contains("metricfamily") && parameters.contains("delimited") =>
            {
                Some(Self::Protobuf)
            }
            "application/openmetrics-text" => Some(Self::OpenMetrics),
            "text/plain" | "*/*" => Some(Self::Classic),
            _ => None,
        };
        preferred(accept, read).unwrap_or(Self::Classic)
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

/// A series's own labels, its cgroup's and the node's.
struct AllLabels<'a>([Option<&'a Labels>; 3]);

impl EncodeLabelSet for AllLabels<'_> {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> fmt::Result {
        self.0
            .iter()
            .flatten()
            .flat_map(|labels| labels.iter())
            .try_for_each(|pair| pair.encode(encoder.encode_label()))
    }
}

fn histogram(encoder: &mut MetricEncoder, series: &Series, histogram: &Histogram) -> fmt::Result {
    let (first, counts) = histogram.native();
    let deltas: Vec<_> = counts
        .iter()
        .scan(0, |before, count| {
            Some(count.wrapping_sub(std::mem::replace(before, *count)) as i64)
        })
        .collect();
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
                let labels = AllLabels([
                    Some(&series.labels),
                    owner.map(|owner| &owner.labels),
                    Some(&self.0.labels),
                ]);
                let mut one = metric.encode_family(&labels)?;
                match (&series.value, family.kind()) {
                    (Value::Histogram(values), _) => histogram(&mut one, series, values),
                    (Value::Number(number), Kind::Counter)
                        if number.fract() == 0.0 && *number < 1e19 =>
                    {
                        one.encode_counter::<NoLabelSet, _, f64>(&(*number as u64), None)
                    }
                    (Value::Number(number), Kind::Counter) => {
                        one.encode_counter::<NoLabelSet, _, f64>(number, None)
                    }
                    (Value::Number(number), _) if number.fract() == 0.0 && number.abs() < 1e15 => {
                        one.encode_gauge(&(*number as i64))
                    }
                    (Value::Number(number), _) => one.encode_gauge(number),
                }?;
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

fn write(snapshot: &Arc<Snapshot>, format: Format, out: impl Write) -> io::Result<()> {
    let (mut registry, mut out) = (Registry::default(), AsText(out));
    registry.register_collector(Box::new(Exposition(snapshot.clone())));
    match format {
        Format::Classic => prometheus_text::encode(&mut out, &registry).map_err(io::Error::other),
        Format::OpenMetrics => text::encode(&mut out, &registry).map_err(io::Error::other),
        Format::Protobuf => out
            .0
            .write_all(&prometheus_protobuf::encode_to_vec(&registry).map_err(io::Error::other)?),
    }?;
    out.0.flush()
}

/// With `gzip`, the text is never held whole.
pub fn encode(snapshot: &Arc<Snapshot>, format: Format, gzip: bool) -> io::Result<Vec<u8>> {
    if gzip {
        let mut packed = super::gzipper();
        write(
            snapshot,
            format,
            BufWriter::with_capacity(64 << 10, &mut packed),
        )?;
        return packed.finish();
    }
    let mut plain = Vec::new();
    write(snapshot, format, &mut plain).map(|()| plain)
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
