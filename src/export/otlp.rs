//! Snapshots as OTLP requests. It remembers what was delivered, for deltas and to mark the series that end.

use std::time::SystemTime;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue, any_value};
use opentelemetry_proto::tonic::metrics::v1::{self as wire, metric::Data};
use opentelemetry_proto::tonic::resource::v1::Resource;
use prost::Message;

use crate::config::{AttributeNames, HistogramStyle, Otlp, Temporality};
use crate::model::{Family, Histogram, Kind, Labels, Map, NATIVE_SCALE, Snapshot, Value};

/// Receivers take 4 MiB. The bound on points keeps the agent's own memory small.
const MAX_BYTES: usize = 3 << 20;
const MAX_POINTS: usize = 4000;
/// How many ended series wait for a collector that is down.
const MAX_ENDED: usize = 50_000;

const SEMANTIC_NAMES: [(&str, &str); 7] = [
    ("node", "k8s.node.name"),
    ("namespace", "k8s.namespace.name"),
    ("pod", "k8s.pod.name"),
    ("container", "k8s.container.name"),
    ("cgroup", "process.linux.cgroup"),
    ("cpu", "cpu.logical_number"),
    ("function", "code.function.name"),
];

/// A family, the series's own labels, and its cgroup's.
pub type Key = (Family, Labels, Option<Labels>);

struct Entry {
    value: Value,
    start: SystemTime,
    /// When the value was read.
    time: SystemTime,
    /// The last value that a collector took, and its time.
    delivered: Option<(Value, SystemTime)>,
    ended: bool,
}

impl Entry {
    fn is_stale_marker(&self) -> bool {
        self.ended
            && self
                .delivered
                .as_ref()
                .is_some_and(|(value, _)| *value == self.value)
    }
}

fn attribute(key: &str, value: &str) -> KeyValue {
    KeyValue {
        key: key.into(),
        value: Some(AnyValue {
            value: Some(any_value::Value::StringValue(value.into())),
        }),
        ..KeyValue::default()
    }
}

fn nanoseconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH)
        .unwrap_or_default()
        .as_nanos() as u64
}

/// The standard detectors' attributes, among them `OTEL_SERVICE_NAME` and `OTEL_RESOURCE_ATTRIBUTES`, over the agent's own.
fn resource(instance: &str) -> Resource {
    let own = [
        ("service.name", "pmuscope"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", instance),
    ];
    let mut all: std::collections::BTreeMap<_, _> = own
        .into_iter()
        .map(|(key, value)| (key.to_owned(), value.to_owned()))
        .collect();
    let detected = opentelemetry_sdk::Resource::builder().build();
    all.extend(
        detected
            .iter()
            .map(|(key, value)| (key.to_string(), value.to_string()))
            .filter(|(_, value)| !value.starts_with("unknown_service")),
    );
    Resource {
        attributes: all
            .iter()
            .map(|(key, value)| attribute(key, value))
            .collect(),
        ..Resource::default()
    }
}

pub struct Encoder {
    pub settings: Otlp,
    resource: Resource,
    labels: Labels,
    time: SystemTime,
    series: Map<Key, Entry>,
}

impl Encoder {
    pub fn new(settings: Otlp, instance: &str) -> Self {
        Self {
            settings,
            resource: resource(instance),
            labels: Labels::default(),
            time: SystemTime::UNIX_EPOCH,
            series: Map::default(),
        }
    }

    /// Takes on a snapshot. Returns the series to send, by family, and how many that ended were given up.
    pub fn update(&mut self, snapshot: &Snapshot) -> (Vec<Key>, u64) {
        (self.labels, self.time) = (snapshot.labels.clone(), snapshot.time);
        self.series
            .values_mut()
            .for_each(|entry| entry.ended = true);
        for (owner, series) in snapshot.series() {
            let key = (
                series.family,
                series.labels.clone(),
                owner.map(|owner| owner.labels.clone()),
            );
            let delivered = self
                .series
                .remove(&key)
                .filter(|old| old.start == series.start)
                .and_then(|old| old.delivered);
            self.series.insert(
                key,
                Entry {
                    value: series.value.clone(),
                    start: series.start,
                    time: snapshot.time,
                    delivered,
                    ended: false,
                },
            );
        }
        let mut ended: u64 = 0;
        self.series.retain(|_, entry| {
            ended += u64::from(entry.ended);
            !entry.ended || ended <= MAX_ENDED as u64
        });
        let mut keys: Vec<_> = self.series.keys().cloned().collect();
        keys.sort_unstable_by_key(|key| key.0);
        (keys, ended.saturating_sub(MAX_ENDED as u64))
    }

    fn is_delta(&self) -> bool {
        self.settings.temporality == Some(Temporality::Delta)
    }

    fn attributes(&self, (_, own, owner): &Key) -> Vec<KeyValue> {
        let (semantic, in_pod) = (
            self.settings.attribute_names == Some(AttributeNames::Semconv),
            owner
                .as_ref()
                .is_some_and(|owner| owner.get("pod").is_some()),
        );
        let name = |key| match SEMANTIC_NAMES
            .iter()
            .find(|names| semantic && names.0 == key)
        {
            Some(("container", _)) if !in_pod => "container.id",
            Some(names) => names.1,
            None => key,
        };
        own.iter()
            .chain(owner.iter().flat_map(Labels::iter))
            .chain(self.labels.iter())
            .map(|(key, value)| attribute(name(key), value))
            .collect()
    }

    fn metric(&self, family: Family) -> wire::Metric {
        let aggregation_temporality = if self.is_delta() {
            wire::AggregationTemporality::Delta
        } else {
            wire::AggregationTemporality::Cumulative
        }
        .into();
        let data = match family.kind() {
            Kind::Gauge => Data::Gauge(wire::Gauge::default()),
            Kind::Counter => Data::Sum(wire::Sum {
                aggregation_temporality,
                is_monotonic: true,
                data_points: Vec::new(),
            }),
            Kind::Histogram(_) if self.settings.histograms == Some(HistogramStyle::Exponential) => {
                Data::ExponentialHistogram(wire::ExponentialHistogram {
                    aggregation_temporality,
                    data_points: Vec::new(),
                })
            }
            Kind::Histogram(_) => Data::Histogram(wire::Histogram {
                aggregation_temporality,
                data_points: Vec::new(),
            }),
        };
        wire::Metric {
            name: family.stem().into(),
            description: family.help().into(),
            unit: family.unit().into(),
            data: Some(data),
            ..wire::Metric::default()
        }
    }

    /// Adds a series's point to its metric, and returns the point's size.
    fn add_point(&self, key: &Key, entry: &Entry, data: &mut Data) -> usize {
        fn push<T: Message>(points: &mut Vec<T>, point: T) -> usize {
            let size = point.encoded_len() + 4;
            points.push(point);
            size
        }
        let before = entry
            .delivered
            .as_ref()
            .filter(|_| self.is_delta() && key.0.kind() != Kind::Gauge);
        let stale = entry.is_stale_marker();
        let (attributes, flags) = (
            self.attributes(key),
            if stale {
                wire::DataPointFlags::NoRecordedValueMask as u32
            } else {
                0
            },
        );
        let time_unix_nano = nanoseconds(if stale { self.time } else { entry.time });
        // The wall clock may have been set back.
        let start_time_unix_nano =
            nanoseconds(before.map_or(entry.start, |before| before.1)).min(time_unix_nano);
        let grown = |histogram: &Histogram| match before {
            Some((Value::Histogram(before), _)) => histogram.since(before),
            _ => histogram.clone(),
        };
        match (&entry.value, data) {
            (
                Value::Number(number),
                Data::Gauge(wire::Gauge { data_points }) | Data::Sum(wire::Sum { data_points, .. }),
            ) => {
                let number = if let Some((Value::Number(before), _)) = before {
                    number - before
                } else {
                    *number
                };
                let value = Some(wire::number_data_point::Value::AsDouble(number));
                push(
                    data_points,
                    wire::NumberDataPoint {
                        attributes,
                        start_time_unix_nano,
                        time_unix_nano,
                        flags,
                        value,
                        exemplars: Vec::new(),
                    },
                )
            }
            (Value::Histogram(histogram), Data::Histogram(metric)) => {
                let histogram = grown(histogram);
                let (mut explicit_bounds, bucket_counts): (Vec<_>, _) = histogram.classic().unzip();
                explicit_bounds.pop();
                let (count, sum) = (histogram.count(), Some(histogram.sum()));
                let point = wire::HistogramDataPoint {
                    attributes,
                    start_time_unix_nano,
                    time_unix_nano,
                    flags,
                    count,
                    sum,
                    bucket_counts,
                    explicit_bounds,
                    ..Default::default()
                };
                push(&mut metric.data_points, point)
            }
            (Value::Histogram(histogram), Data::ExponentialHistogram(metric)) => {
                let histogram = grown(histogram);
                // OTLP numbers a bucket by its lower end, and Prometheus by its upper.
                let positive = Some(wire::exponential_histogram_data_point::Buckets {
                    offset: histogram.native().0 - 1,
                    bucket_counts: histogram.native().1.to_vec(),
                });
                let (count, sum, zero_count, scale) = (
                    histogram.count(),
                    Some(histogram.sum()),
                    histogram.zeros(),
                    NATIVE_SCALE,
                );
                let point = wire::ExponentialHistogramDataPoint {
                    attributes,
                    start_time_unix_nano,
                    time_unix_nano,
                    flags,
                    count,
                    sum,
                    scale,
                    zero_count,
                    positive,
                    ..Default::default()
                };
                push(&mut metric.data_points, point)
            }
            _ => 0,
        }
    }

    /// A request for the first of these series, and how many it holds.
    pub fn request(&self, keys: &[Key]) -> (ExportMetricsServiceRequest, usize) {
        let (mut metrics, mut size, mut taken) = (Vec::<wire::Metric>::new(), 0, 0);
        while let Some(key) = keys
            .get(taken)
            .filter(|_| size < MAX_BYTES && taken < MAX_POINTS)
        {
            if metrics
                .last()
                .is_none_or(|metric| metric.name != key.0.stem())
            {
                metrics.push(self.metric(key.0));
            }
            let point = self
                .series
                .get(key)
                .zip(metrics.last_mut().and_then(|metric| metric.data.as_mut()));
            size += point.map_or(0, |(entry, data)| self.add_point(key, entry, data));
            taken += 1;
        }
        let scope = InstrumentationScope {
            name: "pmuscope".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            ..InstrumentationScope::default()
        };
        let scope_metrics = vec![wire::ScopeMetrics {
            scope: Some(scope),
            metrics,
            ..Default::default()
        }];
        let resource_metrics = vec![wire::ResourceMetrics {
            resource: Some(self.resource.clone()),
            scope_metrics,
            ..Default::default()
        }];
        (ExportMetricsServiceRequest { resource_metrics }, taken)
    }

    /// Notes that a collector took these series.
    pub fn delivered(&mut self, keys: &[Key]) {
        for key in keys {
            match self.series.get_mut(key) {
                Some(entry) if entry.is_stale_marker() => _ = self.series.remove(key),
                Some(entry) => entry.delivered = Some((entry.value.clone(), entry.time)),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::model::{Block, Scale, Series, Tier};

    fn snapshot(series: Vec<Series>) -> Snapshot {
        Snapshot {
            blocks: vec![Arc::new(Block::unowned(Tier::Counts, series))],
            ..Snapshot::new(Labels::new(&[("node", "n")]), [])
        }
    }

    fn counter(name: &str, value: f64) -> Series {
        Series::counter(
            Family::CpuEvents,
            Labels::new(&[("event", name)]),
            value,
            SystemTime::UNIX_EPOCH,
        )
    }

    fn push(encoder: &mut Encoder, series: Vec<Series>, delivered: bool) -> Option<Data> {
        let keys = encoder.update(&snapshot(series)).0;
        let mut request = encoder.request(&keys).0;
        encoder.delivered(if delivered { &keys } else { &[] });
        request.resource_metrics[0].scope_metrics[0]
            .metrics
            .pop()?
            .data
    }

    #[test]
    fn deltas_add_up_through_an_outage_in_which_the_series_ends() {
        let mut encoder = Encoder::new(
            Otlp {
                temporality: Some(Temporality::Delta),
                ..Otlp::default()
            },
            "i",
        );
        let steps = [
            (Some(5.0), true),
            (Some(8.0), false),
            (Some(9.0), true),
            (Some(12.0), false),
            (None, true),
            (None, true),
            (None, true),
        ];
        let sent = steps.map(|(value, delivered)| {
            match push(
                &mut encoder,
                value.map(|value| counter("e", value)).into_iter().collect(),
                delivered,
            ) {
                Some(Data::Sum(wire::Sum { data_points, .. })) => data_points[0]
                    .value
                    .map(|value| (value, data_points[0].flags)),
                _ => None,
            }
        });
        let point = |value, flags| Some((wire::number_data_point::Value::AsDouble(value), flags));
        assert_eq!(
            sent,
            [
                point(5.0, 0),
                point(3.0, 0),
                point(4.0, 0),
                point(3.0, 0),
                point(3.0, 0),
                point(0.0, 1),
                None
            ]
        );
    }

    #[test]
    fn an_exponential_bucket_is_numbered_by_its_lower_end() {
        let mut histogram = Histogram::new(Scale::Cycles);
        histogram.record(300, 2);
        let series = Series {
            family: Family::MemoryLatency,
            value: Value::Histogram(histogram.into()),
            ..counter("e", 0.0)
        };
        let mut encoder = Encoder::new(
            Otlp {
                histograms: Some(HistogramStyle::Exponential),
                ..Otlp::default()
            },
            "i",
        );
        let Some(Data::ExponentialHistogram(metric)) = push(&mut encoder, vec![series], true)
        else {
            panic!()
        };
        let (point, buckets) = (
            &metric.data_points[0],
            metric.data_points[0].positive.as_ref().unwrap(),
        );
        let edge = |index: i32| (f64::from(index) / f64::from(point.scale).exp2()).exp2();
        assert!(
            edge(buckets.offset) < 300.0
                && 300.0 <= edge(buckets.offset + 1)
                && buckets.bucket_counts == [2]
        );
    }

    #[test]
    fn long_labels_split_requests_under_4_mib() {
        let mut encoder = Encoder::new(Otlp::default(), "i");
        let keys = encoder
            .update(&snapshot(
                (0..3000)
                    .map(|index| counter(&format!("{index:4000}"), 1.0))
                    .collect(),
            ))
            .0;
        let (mut rest, mut sizes) = (&keys[..], Vec::new());
        while !rest.is_empty() {
            let (request, taken) = encoder.request(rest);
            sizes.push(request.encoded_len());
            rest = &rest[taken..];
        }
        assert!(
            sizes.iter().all(|size| *size < 4 << 20) && sizes.iter().sum::<usize>() > 12_000_000
        );
    }
}
