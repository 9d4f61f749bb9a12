//! Profiles as OTLP requests: a resource for each workload, and one dictionary for all.

use std::hash::Hash;
use std::ops::Range;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development as wire;
use prost::Message;

use super::attributes::{Origin, scope, unix_nanoseconds};
use crate::export::workloads::{EncodedRows, WorkloadProfile};
use crate::model::{Frame, FrameKind, Line, Map, Profile, Row};

const TRACE_ID_BYTES: usize = 16;
const SPAN_ID_BYTES: usize = 8;

/// One of the dictionary's tables. Entry 0 is the zero value, and none is repeated.
struct Table<T>(IndexSet<T, RandomState>);

impl<T: Default + Eq + Hash> Default for Table<T> {
    fn default() -> Self {
        Self(IndexSet::from_iter([T::default()]))
    }
}

impl<T: Eq + Hash> Table<T> {
    fn index(&mut self, entry: T) -> i32 {
        self.0.insert_full(entry).0 as i32
    }

    fn into_list<U>(self, convert: impl Fn(T) -> U) -> Vec<U> {
        self.0.into_iter().map(convert).collect()
    }
}

#[derive(Default, PartialEq, Eq, Hash)]
enum Value<'a> {
    #[default]
    None,
    Text(&'a str),
    Number(i64),
}

#[derive(Default, PartialEq, Eq, Hash)]
struct Attribute<'a> {
    key: i32,
    value: Value<'a>,
}

impl Attribute<'_> {
    fn into_wire(self) -> wire::KeyValueAndUnit {
        let value = match self.value {
            Value::None => None,
            Value::Text(text) => Some(any_value::Value::StringValue(text.into())),
            Value::Number(number) => Some(any_value::Value::IntValue(number)),
        };
        wire::KeyValueAndUnit {
            key_strindex: self.key,
            value: value.map(|value| AnyValue { value: Some(value) }),
            unit_strindex: 0,
        }
    }
}

#[derive(Default, PartialEq, Eq, Hash)]
struct Location {
    mapping: i32,
    address: u64,
    lines: Vec<wire::Line>,
    frame_type: Option<i32>,
}

impl Location {
    fn into_wire(self) -> wire::Location {
        wire::Location {
            mapping_index: self.mapping,
            address: self.address,
            lines: self.lines,
            attribute_indices: self.frame_type.into_iter().collect(),
        }
    }
}

/// The value of `profile.frame.type`, where the conventions have one.
fn frame_type(kind: FrameKind, module: &str) -> Option<&'static str> {
    match (kind, module) {
        (FrameKind::Native, _) => Some("native"),
        (FrameKind::Kernel, _) => Some("kernel"),
        (FrameKind::Runtime, "[jvm]") => Some("jvm"),
        (FrameKind::Runtime, "[python]") => Some("cpython"),
        (FrameKind::Runtime, "[node]") => Some("v8js"),
        (FrameKind::Runtime | FrameKind::Gap, _) => None,
    }
}

#[derive(Default)]
struct Dictionary<'a> {
    strings: Table<&'a str>,
    attributes: Table<Attribute<'a>>,
    mappings: Table<wire::Mapping>,
    functions: Table<wire::Function>,
    locations: Table<Location>,
    stacks: Table<wire::Stack>,
    locations_of_frames: Map<u32, i32>,
}

impl<'a> Dictionary<'a> {
    fn attribute(&mut self, key: &'a str, value: Value<'a>) -> i32 {
        let key = self.strings.index(key);
        self.attributes.index(Attribute { key, value })
    }

    fn mapping(&mut self, frame: &'a Frame, module: &'a str) -> i32 {
        let build_id = frame.build_id.as_deref().map(Value::Text);
        let build_id = build_id.map(|id| self.attribute("process.executable.build_id.gnu", id));
        let mapping = wire::Mapping {
            // Addresses are those of the file's own tables.
            memory_limit: u64::MAX,
            filename_strindex: self.strings.index(frame.path.as_deref().unwrap_or(module)),
            attribute_indices: build_id.into_iter().collect(),
            ..wire::Mapping::default()
        };
        self.mappings.index(mapping)
    }

    fn line(&mut self, mut function: wire::Function, source: Option<&'a Line>) -> wire::Line {
        let file = source.and_then(|source| source.file.as_deref());
        function.filename_strindex = self.strings.index(file.unwrap_or_default());
        wire::Line {
            function_index: self.functions.index(function),
            line: source.and_then(|source| source.line).unwrap_or(0).into(),
            column: 0,
        }
    }

    /// The functions inlined at a frame, the innermost first, and then its own.
    fn lines(&mut self, frame: &'a Frame, name: &'a str) -> Vec<wire::Line> {
        let mut lines = Vec::new();
        for source in frame.inlined() {
            let inlined = wire::Function {
                name_strindex: self
                    .strings
                    .index(source.function.as_deref().unwrap_or_default()),
                ..wire::Function::default()
            };
            lines.push(self.line(inlined, Some(source)));
        }
        let own = wire::Function {
            name_strindex: self.strings.index(name),
            system_name_strindex: self
                .strings
                .index(frame.mangled.as_deref().unwrap_or_default()),
            start_line: frame.first_line.unwrap_or(0).into(),
            ..wire::Function::default()
        };
        lines.push(self.line(own, frame.lines.last()));
        lines
    }

    fn location(&mut self, profile: &'a Profile, frame_index: u32) -> i32 {
        if let Some(index) = self.locations_of_frames.get(&frame_index) {
            return *index;
        }
        let frame = &profile.frames[frame_index as usize];
        let function = profile.function(frame_index);
        let frame_type = frame_type(frame.kind, &function.module).map(Value::Text);
        let location = Location {
            mapping: self.mapping(frame, &function.module),
            address: frame.address,
            lines: self.lines(frame, &function.name),
            frame_type: frame_type.map(|value| self.attribute("profile.frame.type", value)),
        };
        let index = self.locations.index(location);
        self.locations_of_frames.insert(frame_index, index);
        index
    }

    fn sample(&mut self, profile: &'a Profile, row: &'a Row) -> wire::Sample {
        let frames = row.stack.iter();
        let location_indices = frames.map(|frame| self.location(profile, *frame)).collect();
        let thread = row.thread.as_deref();
        let process_name = thread.and_then(|one| one.process_name.as_deref());
        let thread_name = thread.and_then(|one| one.name.as_deref());
        let attributes = [
            (
                "process.pid",
                thread.map(|one| Value::Number(one.pid.into())),
            ),
            ("process.executable.name", process_name.map(Value::Text)),
            ("thread.id", thread.map(|one| Value::Number(one.tid.into()))),
            ("thread.name", thread_name.map(Value::Text)),
            (
                "reason",
                row.reason.map(|reason| Value::Text(reason.into())),
            ),
        ];
        let mut attribute_indices = Vec::new();
        for (key, value) in attributes {
            attribute_indices.extend(value.map(|value| self.attribute(key, value)));
        }
        wire::Sample {
            stack_index: self.stacks.index(wire::Stack { location_indices }),
            attribute_indices,
            values: vec![row.weight.try_into().unwrap_or(i64::MAX)],
            ..wire::Sample::default()
        }
    }

    fn profile(&mut self, profile: &'a Profile, rows: &'a [Row], period: u64) -> wire::Profile {
        let sample_type = wire::ValueType {
            type_strindex: self.strings.index(profile.sample_type.name),
            unit_strindex: self.strings.index(profile.sample_type.unit),
        };
        wire::Profile {
            sample_type: Some(sample_type),
            period_type: Some(sample_type),
            period: period.try_into().unwrap_or(i64::MAX),
            samples: rows.iter().map(|row| self.sample(profile, row)).collect(),
            time_unix_nano: unix_nanoseconds(profile.start),
            duration_nano: profile.duration.as_nanos() as u64,
            profile_id: fastrand::u128(1..).to_le_bytes().into(),
            attribute_indices: vec![self.attribute("session", Value::Text(&profile.session))],
            ..wire::Profile::default()
        }
    }

    fn into_wire(self) -> wire::ProfilesDictionary {
        wire::ProfilesDictionary {
            mapping_table: self.mappings.into_list(|mapping| mapping),
            location_table: self.locations.into_list(Location::into_wire),
            function_table: self.functions.into_list(|function| function),
            link_table: vec![wire::Link {
                trace_id: vec![0; TRACE_ID_BYTES],
                span_id: vec![0; SPAN_ID_BYTES],
            }],
            string_table: self.strings.into_list(String::from),
            attribute_table: self.attributes.into_list(Attribute::into_wire),
            stack_table: self.stacks.into_list(|stack| stack),
        }
    }
}

pub fn encode_profile(whole: &WorkloadProfile, rows: Range<usize>, origin: &Origin) -> EncodedRows {
    let profile = &whole.profile;
    let period = profile.period();
    let mut dictionary = Dictionary::default();
    let mut request = ExportProfilesServiceRequest::default();
    for (workload, rows) in whole.split(&profile.rows[rows]) {
        request.resource_profiles.push(wire::ResourceProfiles {
            resource: Some(origin.workload_resource(workload)),
            scope_profiles: vec![wire::ScopeProfiles {
                scope: Some(scope()),
                profiles: vec![dictionary.profile(profile, rows, period)],
                ..wire::ScopeProfiles::default()
            }],
            ..wire::ResourceProfiles::default()
        });
    }
    request.dictionary = Some(dictionary.into_wire());
    let body = request.encode_to_vec();
    EncodedRows {
        size: body.len(),
        body,
    }
}
