//! The protobuf format: a `MetricFamily` message of `io.prometheus.client` for each family, after its length.
//! The fields of a message may be encoded apart and joined, so labels come from the cache as they are.

use std::io;

use prost::Message;
use prost_types::Timestamp;

use super::Output;
use super::labels::LabelCache;
use crate::model::{
    Family, Histogram, Kind, Labels, NATIVE_SCALE, Series, SeriesSlice, Snapshot, Value,
};

/// The key of `MetricFamily.metric`: field 4, with a length.
const METRIC_KEY: u8 = 4 << 3 | 2;

/// Values of `MetricType`.
const COUNTER: i32 = 0;
const GAUGE: i32 = 1;
const HISTOGRAM: i32 = 4;

/// A `MetricFamily` without its metrics.
#[derive(Message)]
struct FamilyHead {
    #[prost(string, required, tag = "1")]
    name: String,
    #[prost(string, required, tag = "2")]
    help: String,
    #[prost(int32, required, tag = "3")]
    metric_type: i32,
}

/// A `Metric` without its labels.
#[derive(Message)]
struct MetricValue {
    #[prost(message, tag = "2")]
    gauge: Option<Gauge>,
    #[prost(message, tag = "3")]
    counter: Option<Counter>,
    #[prost(message, tag = "7")]
    histogram: Option<HistogramMessage>,
}

#[derive(Message)]
struct Gauge {
    #[prost(double, required, tag = "1")]
    value: f64,
}

#[derive(Message)]
struct Counter {
    #[prost(double, required, tag = "1")]
    value: f64,
    /// With this, Prometheus can tell what a cgroup used before its first scrape.
    #[prost(message, required, tag = "3")]
    start_timestamp: Timestamp,
}

#[derive(Message)]
struct HistogramMessage {
    #[prost(uint64, required, tag = "1")]
    sample_count: u64,
    #[prost(double, required, tag = "2")]
    sample_sum: f64,
    #[prost(message, repeated, tag = "3")]
    bucket: Vec<Bucket>,
    #[prost(sint32, required, tag = "5")]
    schema: i32,
    #[prost(uint64, required, tag = "7")]
    zero_count: u64,
    #[prost(message, required, tag = "12")]
    positive_span: BucketSpan,
    /// Each native bucket, as its difference from the one before.
    #[prost(sint64, repeated, tag = "13")]
    positive_delta: Vec<i64>,
    #[prost(message, required, tag = "15")]
    start_timestamp: Timestamp,
}

#[derive(Message)]
struct Bucket {
    #[prost(uint64, required, tag = "1")]
    cumulative_count: u64,
    #[prost(double, required, tag = "2")]
    upper_bound: f64,
}

#[derive(Message)]
struct BucketSpan {
    #[prost(sint32, required, tag = "1")]
    offset: i32,
    #[prost(uint32, required, tag = "2")]
    length: u32,
}

pub fn write(output: &mut Output, snapshot: &Snapshot, labels: &mut LabelCache) -> io::Result<()> {
    for (family, slices) in snapshot.families() {
        let head = family_head(family);
        labels.prefetch(&slices);
        // The length comes first. Measuring the metrics beforehand spares holding a whole family in memory.
        let mut family_length = head.encoded_len();
        for_each_metric(&slices, &snapshot.labels, labels, |metric| {
            let length = metric.length();
            family_length +=
                size_of_val(&METRIC_KEY) + prost::length_delimiter_len(length) + length;
            Ok(())
        })?;
        prost::encode_length_delimiter(family_length, output.piece)?;
        head.encode(output.piece)?;
        for_each_metric(&slices, &snapshot.labels, labels, |metric| {
            output.piece.push(METRIC_KEY);
            prost::encode_length_delimiter(metric.length(), output.piece)?;
            output.piece.extend_from_slice(metric.own_labels);
            output.piece.extend_from_slice(metric.shared_labels);
            metric.value.encode(output.piece)?;
            output.flush_if_full()
        })?;
    }
    Ok(())
}

fn family_head(family: Family) -> FamilyHead {
    FamilyHead {
        name: family.name(),
        help: family.help().into(),
        metric_type: match family.kind() {
            Kind::Counter => COUNTER,
            Kind::Gauge => GAUGE,
            Kind::Histogram(_) => HISTOGRAM,
        },
    }
}

struct Metric<'a> {
    own_labels: &'a [u8],
    /// Those of its cgroup, and of the node.
    shared_labels: &'a [u8],
    value: MetricValue,
}

impl Metric<'_> {
    fn length(&self) -> usize {
        self.own_labels.len() + self.shared_labels.len() + self.value.encoded_len()
    }
}

fn for_each_metric(
    slices: &[SeriesSlice],
    node_labels: &Labels,
    labels: &mut LabelCache,
    mut visit: impl FnMut(Metric) -> io::Result<()>,
) -> io::Result<()> {
    let mut shared_labels = Vec::new();
    for slice in slices {
        shared_labels.clear();
        if let Some(owner) = slice.owner {
            shared_labels.extend_from_slice(labels.protobuf(&owner.labels));
        }
        shared_labels.extend_from_slice(labels.protobuf(node_labels));
        for series in slice.series {
            visit(Metric {
                own_labels: labels.protobuf(&series.labels),
                shared_labels: &shared_labels,
                value: metric_value(series),
            })?;
        }
    }
    Ok(())
}

fn metric_value(series: &Series) -> MetricValue {
    let mut metric = MetricValue::default();
    match &series.value {
        Value::Histogram(histogram) => {
            metric.histogram = Some(histogram_message(histogram, series.start.into()));
        }
        Value::Number(value) if series.family.kind() == Kind::Counter => {
            metric.counter = Some(Counter {
                value: *value,
                start_timestamp: series.start.into(),
            });
        }
        Value::Number(value) => metric.gauge = Some(Gauge { value: *value }),
    }
    metric
}

fn histogram_message(histogram: &Histogram, start_timestamp: Timestamp) -> HistogramMessage {
    let mut bucket = Vec::with_capacity(histogram.lines());
    let mut cumulative_count = 0;
    for (upper_bound, count) in histogram.classic() {
        cumulative_count += count;
        bucket.push(Bucket {
            cumulative_count,
            upper_bound,
        });
    }
    let (first, counts) = histogram.native();
    let mut positive_delta = Vec::with_capacity(counts.len());
    let mut previous = 0;
    for count in counts {
        positive_delta.push(count.wrapping_sub(previous) as i64);
        previous = *count;
    }
    HistogramMessage {
        sample_count: cumulative_count,
        sample_sum: histogram.sum(),
        bucket,
        schema: NATIVE_SCALE,
        zero_count: histogram.zeros(),
        positive_span: BucketSpan {
            offset: first,
            length: counts.len() as u32,
        },
        positive_delta,
        start_timestamp,
    }
}
