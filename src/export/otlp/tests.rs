use std::sync::Arc;
use std::time::{Duration, SystemTime};

use opentelemetry_proto::tonic::metrics::v1::{self as wire, metric::Data};
use prost::Message;

use super::*;
use crate::config::{HistogramStyle, Otlp, Temporality};
use crate::model::{Block, Family, Histogram, Labels, Owner, Scale, Series, Snapshot, Tier, Value};

#[derive(Clone, Copy, PartialEq)]
enum Collector {
    Up,
    Down,
}

struct Exporter {
    encoder: Encoder,
    series: SeriesTracker,
    without_baseline: u64,
}

impl Exporter {
    fn new(settings: &Otlp) -> Self {
        Self {
            encoder: Encoder::new(settings, &Origin::default()),
            series: SeriesTracker::default(),
            without_baseline: 0,
        }
    }

    fn delta() -> Self {
        Self::new(&Otlp {
            temporality: Some(Temporality::Delta),
            ..Otlp::default()
        })
    }

    /// The data of every metric that is sent.
    fn push(&mut self, snapshot: &Snapshot, collector: Collector) -> Vec<Data> {
        let due = self.series.update(snapshot, self.encoder.temporality());
        self.without_baseline += due.without_baseline;
        let mut sent = Vec::new();
        for mut keys in [&due.current[..], &due.overdue[..]] {
            while !keys.is_empty() {
                let mut batch = self.encoder.batch(&self.series, keys, usize::MAX);
                let scope = batch.request.resource_metrics[0].scope_metrics.remove(0);
                sent.extend(scope.metrics.into_iter().filter_map(|metric| metric.data));
                if collector == Collector::Up {
                    self.series.settle(&keys[..batch.points]);
                }
                keys = &keys[batch.points..];
            }
        }
        sent
    }

    /// The value and the flags of each counter's point.
    fn push_counters(&mut self, snapshot: &Snapshot, collector: Collector) -> Vec<(f64, u32)> {
        let mut points = Vec::new();
        for data in self.push(snapshot, collector) {
            let Data::Sum(sum) = data else {
                panic!("{data:?}")
            };
            for point in sum.data_points {
                let Some(wire::number_data_point::Value::AsDouble(value)) = point.value else {
                    panic!("{point:?}")
                };
                points.push((value, point.flags));
            }
        }
        points
    }

    fn delivered_sum(&mut self, snapshot: &Snapshot) -> f64 {
        let points = self.push_counters(snapshot, Collector::Up);
        points.iter().map(|(value, _)| value).sum()
    }
}

fn snapshot_of_pod(pod: &str, series: Vec<Series>) -> Snapshot {
    let mut block = Block::unowned(Tier::Counts, series);
    block.owner = Some(Arc::new(Owner {
        path: "/job".into(),
        labels: Labels::new(&[("pod", pod)]),
    }));
    Snapshot {
        blocks: vec![Arc::new(block)],
        ..Snapshot::new(Labels::new(&[("node", "n")]), [])
    }
}

fn snapshot(series: Vec<Series>) -> Snapshot {
    snapshot_of_pod("web", series)
}

fn counter_since(name: &str, value: f64, start: u64) -> Series {
    let start = SystemTime::UNIX_EPOCH + Duration::from_secs(start);
    let labels = Labels::new(&[("event", name)]);
    Series::counter(Family::CgroupEvents, labels, value, start)
}

fn counter(name: &str, value: f64) -> Series {
    counter_since(name, value, 0)
}

#[test]
fn deltas_add_up_through_an_outage_in_which_the_series_ends() {
    let mut exporter = Exporter::delta();
    let steps = [
        (Some(5.0), Collector::Up, vec![(5.0, 0)]),
        (Some(8.0), Collector::Down, vec![(3.0, 0)]),
        (Some(9.0), Collector::Up, vec![(4.0, 0)]),
        (Some(12.0), Collector::Down, vec![(3.0, 0)]),
        (None, Collector::Up, vec![(3.0, 0)]),
        (None, Collector::Up, vec![(0.0, 1)]),
        (None, Collector::Up, vec![]),
    ];
    for (total, collector, expected) in steps {
        let series = total.iter().map(|total| counter("e", *total)).collect();
        let sent = exporter.push_counters(&snapshot(series), collector);
        assert_eq!(sent, expected);
    }
}

#[test]
fn deltas_add_up_once_through_hiding_outages_and_new_cgroup_labels() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut exporter = Exporter::delta();
        let mut total = 0.0;
        let mut delivered = 0.0;
        for _ in 0..40 {
            total += f64::from(random.u8(..10));
            let mut series = vec![counter("e", total)];
            if random.bool() {
                series.clear();
            }
            let snapshot = snapshot_of_pod(["a", "a", "b"][random.usize(..3)], series);
            if random.bool() {
                delivered += exporter.delivered_sum(&snapshot);
            } else {
                exporter.push(&snapshot, Collector::Down);
            }
        }
        delivered += exporter.delivered_sum(&snapshot(vec![counter("e", total)]));
        assert_eq!(delivered, total, "seed {seed}");
    }
}

#[test]
fn a_counter_that_starts_again_in_an_outage_loses_no_delta() {
    let mut exporter = Exporter::delta();
    let at = |total, start| snapshot(vec![counter_since("e", total, start)]);
    assert_eq!(exporter.delivered_sum(&at(5.0, 1)), 5.0);
    exporter.push(&at(8.0, 1), Collector::Down);
    assert_eq!(exporter.delivered_sum(&at(2.0, 2)), 3.0 + 2.0);
    assert_eq!(exporter.delivered_sum(&at(3.0, 2)), 1.0);
}

#[test]
fn a_counter_whose_baseline_was_forgotten_is_counted_and_not_sent_twice() {
    let mut exporter = Exporter::delta();
    exporter.delivered_sum(&snapshot(vec![counter("hidden", 5.0)]));
    for round in 1..=5 {
        let brief = (0..10_000).map(|index| counter_since(&index.to_string(), 1.0, round));
        let sent = exporter.delivered_sum(&snapshot(brief.collect()));
        assert_eq!(sent, 10_000.0);
    }
    let returned = |total| snapshot(vec![counter("hidden", total)]);
    assert_eq!(exporter.delivered_sum(&returned(7.0)), 0.0);
    assert_eq!(exporter.without_baseline, 1);
    assert_eq!(exporter.delivered_sum(&returned(8.0)), 1.0);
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
    let mut exporter = Exporter::new(&Otlp {
        histograms: Some(HistogramStyle::Exponential),
        ..Otlp::default()
    });
    let sent = exporter.push(&snapshot(vec![series]), Collector::Up);
    let [Data::ExponentialHistogram(metric)] = &sent[..] else {
        panic!("{sent:?}")
    };
    let point = &metric.data_points[0];
    let buckets = point.positive.as_ref().unwrap();
    let edge = |index: i32| (f64::from(index) / f64::from(point.scale).exp2()).exp2();
    assert!(edge(buckets.offset) < 300.0 && 300.0 <= edge(buckets.offset + 1));
    assert_eq!(buckets.bucket_counts, [2]);
}

#[test]
fn requests_stay_within_their_size_and_hold_every_point() {
    let mut random = fastrand::Rng::with_seed(1);
    let families = [Family::CpuEvents, Family::Derived, Family::Dropped];
    let series = (0..3000).map(|index| Series {
        family: families[index % families.len()],
        ..counter(&format!("{index:0$}", random.usize(..4000)), 1.0)
    });
    let mut exporter = Exporter::new(&Otlp::default());
    let snapshot = snapshot(series.collect());
    let due = exporter.series.update(&snapshot, Temporality::Cumulative);
    for max_size in [5000, 70_000, 3 << 20] {
        let mut keys = &due.current[..];
        let mut points = 0;
        while !keys.is_empty() {
            let batch = exporter.encoder.batch(&exporter.series, keys, max_size);
            assert!(batch.request.encoded_len() <= max_size);
            for metric in &batch.request.resource_metrics[0].scope_metrics[0].metrics {
                points += match &metric.data {
                    Some(Data::Sum(sum)) => sum.data_points.len(),
                    Some(Data::Gauge(gauge)) => gauge.data_points.len(),
                    other => panic!("{other:?}"),
                };
            }
            keys = &keys[batch.points..];
        }
        assert_eq!(points, 3000);
    }
}
