//! Points as OTLP messages, in requests of a bounded size.

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::metrics::v1::{self as wire, metric::Data};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use super::attributes::{Origin, attribute, scope, semantic_attribute, unix_nanoseconds};
use super::tracker::{Point, SeriesKey, SeriesTracker};
use crate::config::{AttributeNames, HistogramStyle, Otlp, Temporality};
use crate::model::{Family, Histogram, Kind, Labels, NATIVE_SCALE, Value};

/// Keeps the agent's own memory small, whatever size a request may have.
const MAX_POINTS: usize = 4000;
/// The most that protobuf adds to a nested message: a tag and a length.
const FRAMING: usize = 6;

/// A request, and how many series it covers.
pub struct Batch {
    pub request: ExportMetricsServiceRequest,
    pub points: usize,
}

pub struct Encoder {
    temporality: Temporality,
    histograms: HistogramStyle,
    attribute_names: AttributeNames,
    resource: Resource,
}

/// The fields that every kind of point has.
struct PointHeader {
    attributes: Vec<KeyValue>,
    start: u64,
    time: u64,
    flags: u32,
}

impl PointHeader {
    fn new(point: &Point, attributes: Vec<KeyValue>) -> Self {
        let flags = if point.marks_end {
            wire::DataPointFlags::NoRecordedValueMask
        } else {
            wire::DataPointFlags::DoNotUse
        };
        Self {
            attributes,
            start: unix_nanoseconds(point.start),
            time: unix_nanoseconds(point.time),
            flags: flags as u32,
        }
    }

    fn with_number(self, number: f64) -> wire::NumberDataPoint {
        wire::NumberDataPoint {
            attributes: self.attributes,
            start_time_unix_nano: self.start,
            time_unix_nano: self.time,
            flags: self.flags,
            value: Some(wire::number_data_point::Value::AsDouble(number)),
            exemplars: Vec::new(),
        }
    }

    fn with_explicit_buckets(self, histogram: &Histogram) -> wire::HistogramDataPoint {
        let (mut explicit_bounds, bucket_counts): (Vec<_>, _) = histogram.classic().unzip();
        // OTLP leaves out the last bound, which is infinite.
        explicit_bounds.pop();
        wire::HistogramDataPoint {
            attributes: self.attributes,
            start_time_unix_nano: self.start,
            time_unix_nano: self.time,
            flags: self.flags,
            count: histogram.count(),
            sum: Some(histogram.sum()),
            bucket_counts,
            explicit_bounds,
            ..Default::default()
        }
    }

    fn with_exponential_buckets(
        self,
        histogram: &Histogram,
    ) -> wire::ExponentialHistogramDataPoint {
        let (first_index, counts) = histogram.native();
        let buckets = wire::exponential_histogram_data_point::Buckets {
            // OTLP numbers a bucket by its lower end, and Prometheus by its upper.
            offset: first_index - 1,
            bucket_counts: counts.to_vec(),
        };
        wire::ExponentialHistogramDataPoint {
            attributes: self.attributes,
            start_time_unix_nano: self.start,
            time_unix_nano: self.time,
            flags: self.flags,
            count: histogram.count(),
            sum: Some(histogram.sum()),
            scale: NATIVE_SCALE,
            zero_count: histogram.zeros(),
            positive: Some(buckets),
            ..Default::default()
        }
    }
}

/// Adds a point to a metric if it takes at most `room` bytes, and returns how many it takes.
fn add_point(data: &mut Data, header: PointHeader, value: &Value, room: usize) -> Option<usize> {
    fn add<T: Message>(points: &mut Vec<T>, point: T, room: usize) -> Option<usize> {
        let size = point.encoded_len() + FRAMING;
        if size > room {
            return None;
        }
        points.push(point);
        Some(size)
    }
    match (data, value) {
        (Data::Gauge(gauge), Value::Number(number)) => {
            add(&mut gauge.data_points, header.with_number(*number), room)
        }
        (Data::Sum(sum), Value::Number(number)) => {
            add(&mut sum.data_points, header.with_number(*number), room)
        }
        (Data::Histogram(metric), Value::Histogram(histogram)) => {
            let point = header.with_explicit_buckets(histogram);
            add(&mut metric.data_points, point, room)
        }
        (Data::ExponentialHistogram(metric), Value::Histogram(histogram)) => {
            let point = header.with_exponential_buckets(histogram);
            add(&mut metric.data_points, point, room)
        }
        _ => Some(0),
    }
}

fn metric(family: Family, data: Data) -> wire::Metric {
    wire::Metric {
        name: family.stem().into(),
        description: family.help().into(),
        unit: family.unit().into(),
        data: Some(data),
        ..wire::Metric::default()
    }
}

impl Encoder {
    pub fn new(settings: &Otlp, origin: &Origin) -> Self {
        let attribute_names = settings
            .attribute_names
            .unwrap_or(AttributeNames::Prometheus);
        Self {
            temporality: settings.temporality.unwrap_or(Temporality::Cumulative),
            histograms: settings.histograms.unwrap_or(HistogramStyle::Explicit),
            attribute_names,
            resource: origin.agent_resource(attribute_names),
        }
    }

    pub fn temporality(&self) -> Temporality {
        self.temporality
    }

    /// A request for as many of the first series as fit in `max_size` bytes, and for one at least.
    pub fn batch(&self, series: &SeriesTracker, keys: &[SeriesKey], max_size: usize) -> Batch {
        let keys = &keys[..keys.len().min(MAX_POINTS)];
        // The lengths of the two messages around the metrics grow with them.
        let mut size = self.request(Vec::new()).encoded_len() + 2 * FRAMING;
        let mut metrics = Vec::new();
        let mut points = 0;
        for same_family in keys.chunk_by(|a, b| a.family == b.family) {
            let family = same_family[0].family;
            let mut data = self.empty_data(family);
            size += metric(family, data.clone()).encoded_len() + 2 * FRAMING;
            let mut added = 0;
            for key in same_family {
                let room = match points + added {
                    0 => usize::MAX,
                    _ => max_size.saturating_sub(size),
                };
                if let Some(point) = series.point(key) {
                    let attributes = self.attributes(key, &series.node_labels);
                    let header = PointHeader::new(&point, attributes);
                    match add_point(&mut data, header, &point.value, room) {
                        Some(point_size) => size += point_size,
                        None => break,
                    }
                }
                added += 1;
            }
            if added > 0 {
                metrics.push(metric(family, data));
            }
            points += added;
            if added < same_family.len() {
                break;
            }
        }
        let request = self.request(metrics);
        Batch { request, points }
    }

    fn request(&self, metrics: Vec<wire::Metric>) -> ExportMetricsServiceRequest {
        let scope_metrics = vec![wire::ScopeMetrics {
            scope: Some(scope()),
            metrics,
            ..Default::default()
        }];
        let resource_metrics = vec![wire::ResourceMetrics {
            resource: Some(self.resource.clone()),
            scope_metrics,
            ..Default::default()
        }];
        ExportMetricsServiceRequest { resource_metrics }
    }

    fn empty_data(&self, family: Family) -> Data {
        let aggregation_temporality = match self.temporality {
            Temporality::Delta => wire::AggregationTemporality::Delta.into(),
            Temporality::Cumulative => wire::AggregationTemporality::Cumulative.into(),
        };
        match (family.kind(), self.histograms) {
            (Kind::Gauge, _) => Data::Gauge(wire::Gauge::default()),
            (Kind::Counter, _) => Data::Sum(wire::Sum {
                aggregation_temporality,
                is_monotonic: true,
                data_points: Vec::new(),
            }),
            (Kind::Histogram(_), HistogramStyle::Explicit) => Data::Histogram(wire::Histogram {
                aggregation_temporality,
                data_points: Vec::new(),
            }),
            (Kind::Histogram(_), HistogramStyle::Exponential) => {
                Data::ExponentialHistogram(wire::ExponentialHistogram {
                    aggregation_temporality,
                    data_points: Vec::new(),
                })
            }
        }
    }

    fn attributes(&self, key: &SeriesKey, node_labels: &Labels) -> Vec<KeyValue> {
        let cgroup_labels = key.cgroup_labels.as_ref();
        let is_in_pod = cgroup_labels.is_some_and(|labels| labels.get("pod").is_some());
        key.labels
            .iter()
            .chain(cgroup_labels.into_iter().flat_map(Labels::iter))
            .chain(node_labels.iter())
            .map(|(label, value)| match self.attribute_names {
                AttributeNames::Prometheus => attribute(label, value),
                AttributeNames::Semconv => semantic_attribute(label, value, is_in_pod),
            })
            .collect()
    }
}
