//! A store for profiles, by OTLP or Pyroscope's push API. It holds each request against the published rules and
//! default limits.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::sync::Arc;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::common::v1::{KeyValue, any_value::Value};
use opentelemetry_proto::tonic::profiles::v1development::{self as otlp, ProfilesDictionary};
use parking_lot::Mutex;
use pmuscope::decode::pprof::wire as pprof;
use prost::Message;

use super::http::{Request, gunzip, response, serve};

/// The samples of one stack.
#[derive(Clone, Debug)]
pub struct Stack {
    /// Those of its series or resource, and its own.
    pub labels: BTreeMap<String, String>,
    /// As `name:unit`.
    pub sample_type: String,
    /// The innermost first.
    pub functions: Vec<String>,
    pub build_ids: BTreeSet<String>,
    /// OTLP has only the weight.
    pub samples: u64,
    pub weight: u64,
}

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Message)]
struct Label {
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

pub fn read_pprof(gzipped: &[u8], labels: &BTreeMap<String, String>) -> Vec<Stack> {
    let plain = gunzip(gzipped);
    let profile = pprof::Profile::decode(&*plain).unwrap();
    assert!(plain.len() <= 4 << 20 && profile.sample.len() <= 16_000);
    assert!(profile.period_type.is_some() && profile.time_nanos > 0);
    let text = |index: u64| profile.string_table[index as usize].clone();
    let sample_type = &profile.sample_type[1];
    let mut stacks = Vec::new();
    for sample in &profile.sample {
        let mut stack = Stack {
            labels: labels.clone(),
            sample_type: format!("{}:{}", text(sample_type.name), text(sample_type.unit)),
            functions: Vec::new(),
            build_ids: BTreeSet::new(),
            samples: sample.value[0],
            weight: sample.value[1],
        };
        let own_labels = sample
            .label
            .iter()
            .map(|label| (text(label.key), text(label.value)));
        stack.labels.extend(own_labels);
        for id in &sample.location_id {
            let location = &profile.location[*id as usize - 1];
            let mapping = &profile.mapping[location.mapping_id as usize - 1];
            stack.build_ids.insert(text(mapping.build_id));
            for line in &location.line {
                let function = &profile.function[line.function_id as usize - 1];
                stack.functions.push(text(function.name));
            }
        }
        stacks.push(stack);
    }
    stacks
}

fn is_label_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn read_pyroscope(request: &Request) -> Vec<Stack> {
    assert!(request.head.contains("content-type: application/proto\r"));
    let mut stacks = Vec::new();
    for series in PushRequest::decode(&*request.body).unwrap().series {
        let pairs = series
            .labels
            .iter()
            .map(|label| (label.name.clone(), label.value.clone()));
        let labels = BTreeMap::from_iter(pairs);
        assert_eq!(labels.len(), series.labels.len(), "a label is repeated");
        assert!(is_label_name(&labels["__name__"]) && !labels["service_name"].is_empty());
        for sample in series.samples {
            stacks.extend(read_pprof(&sample.raw_profile, &labels));
        }
    }
    for stack in &stacks {
        assert!(stack.labels.len() <= 30 && !stack.sample_type.contains('-'));
        for (name, value) in &stack.labels {
            assert!(is_label_name(name) && name.len() <= 1024 && value.len() <= 2048);
        }
    }
    stacks
}

fn assert_sound_table<T: Message + Default + PartialEq>(table: &[T]) {
    assert!(table[0] == T::default());
    let distinct = BTreeSet::from_iter(table.iter().map(Message::encode_to_vec));
    assert_eq!(distinct.len(), table.len(), "an entry is repeated");
}

fn attributes(dictionary: &ProfilesDictionary, indices: &[i32]) -> BTreeMap<String, String> {
    let pair = |index: &i32| {
        let attribute = &dictionary.attribute_table[*index as usize];
        let value = match attribute.value.clone().unwrap().value.unwrap() {
            Value::StringValue(text) => text,
            other => format!("{other:?}"),
        };
        (
            dictionary.string_table[attribute.key_strindex as usize].clone(),
            value,
        )
    };
    indices.iter().map(pair).collect()
}

fn read_otlp_sample(
    dictionary: &ProfilesDictionary,
    profile: &otlp::Profile,
    sample: &otlp::Sample,
) -> Stack {
    let text = |index: i32| dictionary.string_table[index as usize].clone();
    let sample_type = profile.sample_type.unwrap();
    let mut stack = Stack {
        labels: attributes(
            dictionary,
            &[&profile.attribute_indices[..], &sample.attribute_indices].concat(),
        ),
        sample_type: format!(
            "{}:{}",
            text(sample_type.type_strindex),
            text(sample_type.unit_strindex)
        ),
        functions: Vec::new(),
        build_ids: BTreeSet::new(),
        samples: 0,
        weight: sample.values.iter().sum::<i64>() as u64,
    };
    for index in &dictionary.stack_table[sample.stack_index as usize].location_indices {
        let location = &dictionary.location_table[*index as usize];
        let mapping = &dictionary.mapping_table[location.mapping_index as usize];
        let mut own = attributes(dictionary, &mapping.attribute_indices);
        stack
            .build_ids
            .extend(own.remove("process.executable.build_id.gnu"));
        for line in &location.lines {
            let function = &dictionary.function_table[line.function_index as usize];
            stack.functions.push(text(function.name_strindex));
        }
    }
    stack
}

fn assert_sound(dictionary: &ProfilesDictionary) {
    assert_sound_table(&dictionary.string_table);
    assert_sound_table(&dictionary.attribute_table);
    assert_sound_table(&dictionary.mapping_table);
    assert_sound_table(&dictionary.function_table);
    assert_sound_table(&dictionary.location_table);
    assert_sound_table(&dictionary.stack_table);
    assert_eq!(dictionary.link_table[0].trace_id, [0; 16]);
}

/// The Collector moves a resource's texts into the dictionary.
fn resource_attributes(
    dictionary: &ProfilesDictionary,
    attributes: &[KeyValue],
) -> BTreeMap<String, String> {
    let text = |index: i32| dictionary.string_table[index as usize].clone();
    let pair = |pair: &KeyValue| {
        let value = match pair.value.clone().unwrap().value.unwrap() {
            Value::StringValue(value) => value,
            Value::StringValueStrindex(index) => text(index),
            other => format!("{other:?}"),
        };
        (pair.key.clone() + &text(pair.key_strindex), value)
    };
    attributes.iter().map(pair).collect()
}

fn read_otlp(request: &Request) -> Vec<Stack> {
    let is_from_the_agent = request.head.contains("user-agent: pmuscope");
    let request = ExportProfilesServiceRequest::decode(&*request.body).unwrap();
    let dictionary = request.dictionary.unwrap();
    if is_from_the_agent {
        assert_sound(&dictionary);
    }
    let mut stacks = Vec::new();
    for own in &request.resource_profiles {
        let resource = resource_attributes(&dictionary, &own.resource.as_ref().unwrap().attributes);
        for profile in own.scope_profiles.iter().flat_map(|scope| &scope.profiles) {
            for sample in &profile.samples {
                let mut stack = read_otlp_sample(&dictionary, profile, sample);
                stack.labels.extend(resource.clone());
                stacks.push(stack);
            }
        }
    }
    stacks
}

#[derive(Default)]
pub struct State {
    /// While set, every request is refused with this status.
    pub refusal: Option<u16>,
    /// A larger body is refused with 413.
    pub max_size: Option<usize>,
    pub heads: Vec<String>,
    pub stacks: Vec<Stack>,
}

pub struct ProfileStore {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

fn take(request: Request, state: &mut State) -> u16 {
    state.heads.push(request.head.clone());
    if state.max_size.is_some_and(|most| request.body.len() > most) {
        return 413;
    }
    if let Some(status) = state.refusal {
        return status;
    }
    match request.head.split(' ').nth(1).unwrap() {
        "/push.v1.pusherservice/push" => state.stacks.extend(read_pyroscope(&request)),
        "/v1development/profiles" => state.stacks.extend(read_otlp(&request)),
        _ => return 404,
    }
    200
}

impl ProfileStore {
    pub fn start() -> Self {
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let url = serve(0, move |request, stream| {
            let status = take(request, &mut shared.lock());
            stream
                .write_all(&response(status, "application/x-protobuf", b""))
                .ok()
        });
        Self { url, state }
    }

    /// The stacks so far that have all of these labels.
    pub fn stacks(&self, labels: &[(&str, &str)]) -> Vec<Stack> {
        let mut stacks = self.state.lock().stacks.clone();
        stacks.retain(|stack| {
            let has = |(key, value): &(&str, &str)| {
                stack.labels.get(*key).is_some_and(|own| own == value)
            };
            labels.iter().all(has)
        });
        stacks
    }
}
