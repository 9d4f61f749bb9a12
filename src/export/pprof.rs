//! Profiles in pprof's format, already symbolized.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use prost::Message;

use super::workloads::{WorkloadProfile, task_labels};
use crate::decode::pprof::wire;
use crate::model::{Frame, Function, Line, Map, Profile, Row};

/// Protobuf messages that follow each other are read as one, so a profile is written in parts of this many samples.
const SAMPLES_IN_A_PART: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FunctionKey {
    name: u64,
    system_name: u64,
    filename: u64,
    start_line: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MappingKey {
    filename: u64,
    build_id: u64,
}

/// A function as pprof describes it.
#[derive(Default)]
struct FunctionNames<'a> {
    name: &'a str,
    mangled: &'a str,
    first_line: u32,
}

#[derive(Default)]
struct Builder<'a> {
    /// What has not been written yet.
    part: wire::Profile,
    strings: Map<&'a str, u64>,
    functions: Map<FunctionKey, u64>,
    mappings: Map<MappingKey, u64>,
    /// The locations of the current profile's frames.
    locations: Map<u32, u64>,
    last_location_id: u64,
}

impl<'a> Builder<'a> {
    /// The first value of each sample is a count.
    fn new() -> Self {
        let mut builder = Self::default();
        // The format demands that the table begins with the empty string.
        builder.string("");
        builder.add_sample_type("samples", "count");
        builder
    }

    fn string(&mut self, text: &'a str) -> u64 {
        let next_index = self.strings.len() as u64;
        *self.strings.entry(text).or_insert_with(|| {
            self.part.string_table.push(text.to_owned());
            next_index
        })
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> wire::ValueType {
        wire::ValueType {
            name: self.string(name),
            unit: self.string(unit),
        }
    }

    fn add_sample_type(&mut self, name: &'a str, unit: &'a str) {
        let sample_type = self.value_type(name, unit);
        self.part.sample_type.push(sample_type);
    }

    fn set_period(&mut self, profile: &Profile) {
        let period_type = self.value_type(profile.sample_type.name, profile.sample_type.unit);
        self.part.period_type = Some(period_type);
        self.part.period = profile.period();
    }

    fn set_time(&mut self, start: SystemTime, duration: Duration) {
        let since_1970 = start.duration_since(SystemTime::UNIX_EPOCH);
        self.part.time_nanos = since_1970.unwrap_or_default().as_nanos() as u64;
        self.part.duration_nanos = duration.as_nanos() as u64;
    }

    fn text_label(&mut self, key: &'a str, value: &'a str) -> wire::Label {
        wire::Label {
            key: self.string(key),
            value: self.string(value),
            number: 0,
        }
    }

    fn line(&mut self, function: FunctionNames<'a>, source: Option<&'a Line>) -> wire::Line {
        let file = source.and_then(|source| source.file.as_deref());
        let key = FunctionKey {
            name: self.string(function.name),
            system_name: self.string(function.mangled),
            filename: self.string(file.unwrap_or_default()),
            start_line: function.first_line.into(),
        };
        let next_id = self.functions.len() as u64 + 1;
        let function_id = *self.functions.entry(key).or_insert_with(|| {
            self.part.function.push(wire::Function {
                id: next_id,
                name: key.name,
                system_name: key.system_name,
                filename: key.filename,
                start_line: key.start_line,
            });
            next_id
        });
        let line = source.and_then(|source| source.line).unwrap_or(0);
        wire::Line {
            function_id,
            line: line.into(),
        }
    }

    /// The functions inlined at a frame, the innermost first, and then its own.
    fn lines(&mut self, frame: &'a Frame, function: &'a Function) -> Vec<wire::Line> {
        let mut lines = Vec::new();
        for source in frame.inlined() {
            let names = FunctionNames {
                name: source.function.as_deref().unwrap_or_default(),
                ..FunctionNames::default()
            };
            lines.push(self.line(names, Some(source)));
        }
        // pprof demangles again a name that equals its system name, and would drop a part of it.
        let mangled = frame
            .mangled
            .as_deref()
            .filter(|mangled| **mangled != *function.name);
        let names = FunctionNames {
            name: &function.name,
            mangled: mangled.unwrap_or_default(),
            first_line: frame.first_line.unwrap_or(0),
        };
        lines.push(self.line(names, frame.lines.last()));
        lines
    }

    fn mapping_id(&mut self, frame: &'a Frame) -> u64 {
        let key = MappingKey {
            filename: self.string(frame.path.as_deref().unwrap_or_default()),
            build_id: self.string(frame.build_id.as_deref().unwrap_or_default()),
        };
        let next_id = self.mappings.len() as u64 + 1;
        *self.mappings.entry(key).or_insert_with(|| {
            self.part.mapping.push(wire::Mapping {
                id: next_id,
                memory_limit: u64::MAX,
                filename: key.filename,
                build_id: key.build_id,
                has_functions: true,
            });
            next_id
        })
    }

    fn location_id(&mut self, profile: &'a Profile, frame_index: u32) -> u64 {
        if let Some(id) = self.locations.get(&frame_index) {
            return *id;
        }
        let frame = &profile.frames[frame_index as usize];
        self.last_location_id += 1;
        let location = wire::Location {
            id: self.last_location_id,
            mapping_id: self.mapping_id(frame),
            address: frame.address,
            line: self.lines(frame, profile.function(frame_index)),
        };
        self.part.location.push(location);
        self.locations.insert(frame_index, self.last_location_id);
        self.last_location_id
    }

    fn labels(&mut self, row: &'a Row) -> Vec<wire::Label> {
        let thread = row.thread.as_deref();
        let names = [
            ("cgroup", row.cgroup.as_deref()),
            ("reason", row.reason.map(Into::into)),
            (
                "process",
                thread.and_then(|one| one.process_name.as_deref()),
            ),
            ("thread", thread.and_then(|one| one.name.as_deref())),
        ];
        let ids = [
            ("pid", thread.map_or(0, |one| one.pid)),
            ("tid", thread.map_or(0, |one| one.tid)),
        ];
        let mut labels = Vec::new();
        for (key, name) in names {
            if let Some(name) = name {
                labels.push(self.text_label(key, name));
            }
        }
        for (key, id) in ids.into_iter().filter(|(_, id)| *id != 0) {
            labels.push(wire::Label {
                key: self.string(key),
                value: 0,
                number: id.into(),
            });
        }
        labels
    }

    fn add_sample(
        &mut self,
        profile: &'a Profile,
        row: &Row,
        value: Vec<u64>,
        label: Vec<wire::Label>,
    ) {
        let location_id = row
            .stack
            .iter()
            .map(|frame| self.location_id(profile, *frame))
            .collect();
        self.part.sample.push(wire::Sample {
            location_id,
            value,
            label,
        });
    }

    fn write_part(&mut self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(&std::mem::take(&mut self.part).encode_to_vec())
    }

    fn write_part_if_full(&mut self, out: &mut impl Write) -> io::Result<()> {
        if self.part.sample.len() < SAMPLES_IN_A_PART {
            return Ok(());
        }
        self.write_part(out)
    }
}

/// The samples of a cgroup, gzipped. The values are the samples, and then each profile's weight.
pub fn write(out: &mut impl Write, profiles: &[Arc<Profile>], cgroup: &str) -> io::Result<()> {
    let mut out = super::gzip_writer(out);
    let mut builder = Builder::new();
    if let [only] = profiles {
        builder.add_sample_type(only.sample_type.name, only.sample_type.unit);
        builder.set_period(only);
    } else {
        for profile in profiles {
            builder.add_sample_type(&profile.session, profile.sample_type.unit);
        }
    }
    for (index, profile) in profiles.iter().enumerate() {
        builder.locations.clear();
        for row in profile.rows_of(cgroup) {
            let mut values = vec![0; 1 + profiles.len()];
            values[0] = row.samples;
            values[1 + index] = row.weight;
            let labels = builder.labels(row);
            builder.add_sample(profile, row, values, labels);
            builder.write_part_if_full(&mut out)?;
        }
    }
    if let Some(last) = profiles.last() {
        builder.set_time(last.start, last.duration);
    }
    builder.write_part(&mut out)?;
    out.try_finish()
}

/// Some rows of a profile, with only the labels that `labels_of` gives them, and not gzipped.
pub(super) fn write_rows<'a>(
    out: &mut impl Write,
    profile: &'a Profile,
    rows: &'a [Row],
    start: SystemTime,
    labels_of: impl Fn(&'a Row) -> Vec<(&'a str, &'a str)>,
) -> io::Result<()> {
    let mut builder = Builder::new();
    builder.add_sample_type(profile.sample_type.name, profile.sample_type.unit);
    builder.set_period(profile);
    builder.set_time(start, profile.duration);
    for row in rows {
        let mut labels = Vec::new();
        for (key, value) in labels_of(row) {
            labels.push(builder.text_label(key, value));
        }
        builder.add_sample(profile, row, vec![row.samples, row.weight], labels);
        builder.write_part_if_full(out)?;
    }
    builder.write_part(out)
}

/// For a store that scrapes: gzipped, with its workload's labels on each sample.
pub fn write_by_workload(out: &mut impl Write, whole: &WorkloadProfile) -> io::Result<()> {
    let profile = &whole.profile;
    let mut out = super::gzip_writer(out);
    write_rows(&mut out, profile, &profile.rows, profile.start, |row| {
        let mut labels = task_labels(row);
        let workload = whole.workload(row).into_iter();
        labels.extend(workload.flat_map(|owner| owner.labels.iter()));
        labels
    })?;
    out.try_finish()
}

pub fn encode(profiles: &[Arc<Profile>], cgroup: &str) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    write(&mut bytes, profiles, cgroup)?;
    Ok(bytes)
}
