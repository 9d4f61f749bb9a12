//! Sets of labels as the formats write them. A set is encoded once, and kept for as long as it is scraped.

use prost::Message;

use crate::model::{Labels, Map, SeriesSlice};

#[derive(Message)]
struct LabelPair {
    #[prost(string, required, tag = "1")]
    name: String,
    #[prost(string, required, tag = "2")]
    value: String,
}

/// The labels of a `Metric` message.
#[derive(Message)]
struct MetricLabels {
    #[prost(message, repeated, tag = "1")]
    label: Vec<LabelPair>,
}

struct Encoded {
    /// While this is held, no other set gets its address.
    _labels: Labels,
    text: Option<Box<[u8]>>,
    protobuf: Option<Box<[u8]>>,
    is_used: bool,
}

/// The encoded sets, by their addresses. Sources hand over the same sets in every snapshot.
#[derive(Default)]
pub struct LabelCache(Map<usize, Encoded>);

impl LabelCache {
    /// Each label as `name="value",`.
    pub fn text(&mut self, labels: &Labels) -> &[u8] {
        let text = &mut self.entry(labels).text;
        text.get_or_insert_with(|| encode_text(labels))
    }

    /// Each label as a field of a `Metric` message.
    pub fn protobuf(&mut self, labels: &Labels) -> &[u8] {
        let protobuf = &mut self.entry(labels).protobuf;
        protobuf.get_or_insert_with(|| encode_protobuf(labels))
    }

    /// Brings the sets of these cgroups into the CPU's cache. In one short loop, it waits for many of them at once.
    pub fn prefetch(&self, slices: &[SeriesSlice]) {
        for owner in slices.iter().filter_map(|slice| slice.owner) {
            let encoded = self.0.get(&address_of(&owner.labels));
            let bytes = encoded.and_then(|one| one.text.as_ref().or(one.protobuf.as_ref()));
            std::hint::black_box(bytes.and_then(|bytes| bytes.first().copied()));
        }
    }

    fn entry(&mut self, labels: &Labels) -> &mut Encoded {
        let encoded = self.0.entry(address_of(labels)).or_insert_with(|| Encoded {
            _labels: labels.clone(),
            text: None,
            protobuf: None,
            is_used: false,
        });
        encoded.is_used = true;
        encoded
    }

    /// Forgets the sets that were not asked for since the last call.
    pub fn drop_unused(&mut self) {
        self.0
            .retain(|_, encoded| std::mem::take(&mut encoded.is_used));
    }
}

fn address_of(labels: &Labels) -> usize {
    labels.pairs().as_ptr().addr()
}

fn encode_text(labels: &Labels) -> Box<[u8]> {
    let mut text = Vec::new();
    for (name, value) in labels.iter() {
        text.extend_from_slice(name.as_bytes());
        text.extend_from_slice(b"=\"");
        for byte in value.bytes() {
            match byte {
                b'\\' | b'"' => text.extend_from_slice(&[b'\\', byte]),
                b'\n' => text.extend_from_slice(b"\\n"),
                _ => text.push(byte),
            }
        }
        text.extend_from_slice(b"\",");
    }
    text.into()
}

fn encode_protobuf(labels: &Labels) -> Box<[u8]> {
    let pair = |(name, value): (&str, &str)| LabelPair {
        name: name.into(),
        value: value.into(),
    };
    let label = labels.iter().map(pair).collect();
    MetricLabels { label }.encode_to_vec().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_that_a_scrape_lacks_is_forgotten_and_no_other_gets_its_text() {
        let mut cache = LabelCache::default();
        let kept = Labels::new(&[("kept", "1")]);
        let first_address = cache.text(&kept).as_ptr();
        for round in 0..100 {
            let passing = Labels::new(&[("round", &round.to_string())]);
            let expected = format!("round=\"{round}\",");
            assert_eq!(cache.text(&passing), expected.as_bytes());
            assert_eq!(cache.text(&kept).as_ptr(), first_address);
            cache.drop_unused();
            assert_eq!(cache.0.len(), 2);
        }
    }
}
