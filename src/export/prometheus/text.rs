//! The classic text format, and OpenMetrics.

use std::io::{self, Write};

use super::Output;
use super::labels::LabelCache;
use crate::model::{Family, Histogram, Kind, Snapshot, Value};

/// Whole numbers below this are written as integers, which is shorter and faster.
const MAX_INTEGER: f64 = 1e18;
/// Go, and so every classic client, writes a bound below this with an exponent.
const MIN_PLAIN_BOUND: f64 = 1e-4;

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    Classic,
    OpenMetrics,
}

pub fn write(
    output: &mut Output,
    snapshot: &Snapshot,
    labels: &mut LabelCache,
    dialect: Dialect,
) -> io::Result<()> {
    let node_labels = labels.text(&snapshot.labels).to_vec();
    let mut shared_labels = Vec::new();
    for (family, slices) in snapshot.families() {
        write_head(output.piece, family, dialect)?;
        let name = family.name();
        let mut bounds = Vec::new();
        labels.prefetch(&slices);
        for slice in slices {
            shared_labels.clear();
            if let Some(owner) = slice.owner {
                shared_labels.extend_from_slice(labels.text(&owner.labels));
            }
            shared_labels.extend_from_slice(&node_labels);
            for series in slice.series {
                let mut lines = Lines {
                    out: output.piece,
                    name: &name,
                    own_labels: labels.text(&series.labels),
                    shared_labels: &shared_labels,
                };
                match &series.value {
                    Value::Number(number) => lines.number(*number),
                    Value::Histogram(histogram) => {
                        if bounds.is_empty() {
                            bounds = bound_labels(histogram, dialect);
                        }
                        lines.histogram(histogram, &bounds, dialect);
                    }
                }
                output.flush_if_full()?;
            }
        }
    }
    if dialect == Dialect::OpenMetrics {
        output.piece.extend_from_slice(b"# EOF\n");
    }
    Ok(())
}

fn write_head(out: &mut Vec<u8>, family: Family, dialect: Dialect) -> io::Result<()> {
    let name = match dialect {
        Dialect::Classic => &family.name(),
        Dialect::OpenMetrics => family.stem(),
    };
    let kind = match family.kind() {
        Kind::Counter => "counter",
        Kind::Gauge => "gauge",
        Kind::Histogram(_) => "histogram",
    };
    writeln!(out, "# HELP {name} {}", family.help())?;
    writeln!(out, "# TYPE {name} {kind}")
}

/// The `le` label of each bucket, which all histograms of a family share. Prometheus 2 stores it as it is spelled.
fn bound_labels(histogram: &Histogram, dialect: Dialect) -> Vec<String> {
    let spell = |bound: f64| match dialect {
        _ if bound.is_infinite() => "+Inf".into(),
        Dialect::OpenMetrics => dtoa::Buffer::new().format(bound).into(),
        // The exponent has two digits, and no bound is below a nanosecond.
        Dialect::Classic if bound < MIN_PLAIN_BOUND => format!("{bound:e}").replace("e-", "e-0"),
        Dialect::Classic => bound.to_string(),
    };
    let label = |(bound, _)| format!("le=\"{}\",", spell(bound));
    histogram.classic().map(label).collect()
}

/// Writes the lines of one series. Every label ends in a comma.
struct Lines<'a> {
    out: &'a mut Vec<u8>,
    name: &'a str,
    own_labels: &'a [u8],
    /// Those of its cgroup, and of the node.
    shared_labels: &'a [u8],
}

impl Lines<'_> {
    fn number(&mut self, number: f64) {
        self.begin("", "", "");
        let whole = number as i64;
        if whole as f64 == number && number.abs() < MAX_INTEGER {
            self.end(itoa::Buffer::new().format(whole));
        } else {
            self.end_with_float(number);
        }
    }

    fn histogram(&mut self, histogram: &Histogram, bounds: &[String], dialect: Dialect) {
        let mut total = 0;
        for ((_, count), bound) in histogram.classic().zip(bounds) {
            total += count;
            match dialect {
                Dialect::Classic => self.begin("_bucket", "", bound),
                Dialect::OpenMetrics => self.begin("_bucket", bound, ""),
            }
            self.end(itoa::Buffer::new().format(total));
        }
        self.begin("_sum", "", "");
        self.end_with_float(histogram.sum());
        self.begin("_count", "", "");
        self.end(itoa::Buffer::new().format(total));
    }

    /// Writes all that comes before the value.
    #[inline(always)]
    fn begin(&mut self, suffix: &str, first_label: &str, last_label: &str) {
        let out = &mut *self.out;
        out.extend_from_slice(self.name.as_bytes());
        out.extend_from_slice(suffix.as_bytes());
        out.push(b'{');
        let labels_start = out.len();
        out.extend_from_slice(first_label.as_bytes());
        out.extend_from_slice(self.own_labels);
        out.extend_from_slice(self.shared_labels);
        out.extend_from_slice(last_label.as_bytes());
        let has_labels = out.len() > labels_start;
        // This takes back the last comma or, from a series without labels, the opening brace.
        out.pop();
        if has_labels {
            out.push(b'}');
        }
        out.push(b' ');
    }

    fn end(&mut self, value: &str) {
        self.out.extend_from_slice(value.as_bytes());
        self.out.push(b'\n');
    }

    fn end_with_float(&mut self, value: f64) {
        match value {
            f64::INFINITY => self.end("+Inf"),
            f64::NEG_INFINITY => self.end("-Inf"),
            _ => self.end(dtoa::Buffer::new().format(value)),
        }
    }
}
