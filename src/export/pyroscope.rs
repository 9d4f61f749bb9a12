//! Profiles as requests of Pyroscope's push API: a series of labels and a gzipped pprof for each workload.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::time::Duration;

use prost::Message;

use super::pprof;
use super::workloads::{EncodedRows, WorkloadProfile, service_name, task_labels};
use crate::model::Owner;

/// The server's default limit is 30, and it adds some labels itself and some from the samples.
const MAX_LABELS: usize = 20;
/// The server's default limit.
const MAX_LABEL_BYTES: usize = 2048;

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<RawProfileSeries>,
}

#[derive(Message)]
struct RawProfileSeries {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<LabelPair>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct LabelPair {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes, tag = "1")]
    raw_profile: Vec<u8>,
}

/// A workload's own labels come last, and of those the pod's, so they are the ones left out.
fn series_labels(whole: &WorkloadProfile, workload: Option<&Owner>, node: &str) -> Vec<LabelPair> {
    let name = match whole.profile.sample_type.name {
        "cpu" => "process_cpu".into(),
        other => other.replace('-', "_"),
    };
    let first = [
        ("__name__", name.as_str()),
        ("service_name", service_name(workload)),
        ("node", node),
        ("session", &whole.profile.session),
    ];
    let own = workload.into_iter().flat_map(|owner| owner.labels.iter());
    let sorted: BTreeMap<_, _> = first.into_iter().chain(own).take(MAX_LABELS).collect();
    let pair = |(name, value): (&str, &str)| LabelPair {
        name: name.into(),
        value: value[..value.floor_char_boundary(MAX_LABEL_BYTES)].into(),
    };
    sorted.into_iter().map(pair).collect()
}

/// `part` is the number of requests that have held other rows of this profile.
pub fn encode(
    whole: &WorkloadProfile,
    rows: Range<usize>,
    part: u32,
    node: &str,
) -> io::Result<EncodedRows> {
    let profile = &whole.profile;
    // Two profiles of one series and one millisecond would be taken for copies.
    let start = profile.start + Duration::from_millis(part.into());
    let mut request = PushRequest::default();
    let mut size = 0;
    for (workload, rows) in whole.split(&profile.rows[rows]) {
        let mut plain = Vec::new();
        pprof::write_rows(&mut plain, profile, rows, start, task_labels)?;
        let mut series = RawProfileSeries {
            labels: series_labels(whole, workload, node),
            samples: Vec::new(),
        };
        size += plain.len() + series.encoded_len();
        let raw_profile = super::gzip(&plain)?;
        series.samples.push(RawSample { raw_profile });
        request.series.push(series);
    }
    let body = request.encode_to_vec();
    Ok(EncodedRows { body, size })
}
