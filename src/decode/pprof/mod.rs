//! Reads a pprof profile that has its names. Inlined functions count for the one that holds them.

pub mod wire;

use std::collections::hash_map::Entry;
use std::time::{Duration, SystemTime};

use prost::Message;

use crate::model::{FoldedValue, Frame, FrameTable, Function, Map, Profile, Row, SampleType, Text};

/// Weights in any other unit are only said to be weights.
const UNITS: [&str; 4] = ["nanoseconds", "cycles", "bytes", "count"];
const WEIGHTS: [&str; 6] = ["cpu", "offcpu", "cycles", "latency", "events", "samples"];

/// Each is shared by all that name it.
struct Strings(Vec<Text>);

impl Strings {
    fn get(&self, index: u64) -> Result<&Text, String> {
        let string = self.0.get(index as usize);
        string.ok_or_else(|| format!("it refers to string {index}, which it does not have"))
    }

    /// The word of a list that a string is.
    fn among(&self, index: u64, words: &[&'static str]) -> Option<&'static str> {
        let string = self.get(index).ok()?;
        words.iter().copied().find(|word| **word == **string)
    }
}

/// The frame of each location, by its id.
fn add_frames(
    message: &wire::Profile,
    strings: &Strings,
    table: &mut FrameTable,
) -> Result<Map<u64, u32>, String> {
    let functions = Map::from_iter(message.function.iter().map(|one| (one.id, one)));
    let mappings = Map::from_iter(message.mapping.iter().map(|one| (one.id, one)));
    // A long name is hashed once, however many locations have it.
    let mut known = Map::<(u64, u64), u32>::default();
    let mut frames = Map::default();
    for location in &message.location {
        let function_id = location.line.last().map_or(0, |line| line.function_id);
        let key = (function_id, location.mapping_id);
        if let Entry::Vacant(entry) = known.entry(key) {
            let mapping = mappings.get(&location.mapping_id);
            let path = strings.get(mapping.map_or(0, |mapping| mapping.filename))?;
            let build_id = strings.get(mapping.map_or(0, |mapping| mapping.build_id))?;
            let name = match functions.get(&function_id) {
                Some(function) => strings.get(function.name)?.clone(),
                None => Function::UNKNOWN.into(),
            };
            let module = path.rsplit('/').next().unwrap_or_default().into();
            let function = table.add_function(Function { name, module });
            let frame = table.add_frame(Frame {
                function,
                build_id: Some(build_id.clone()).filter(|id| !id.is_empty()),
                ..Frame::default()
            });
            entry.insert(frame);
        }
        frames.insert(location.id, known[&key]);
    }
    Ok(frames)
}

/// The weights are the profile's default values, or else its last.
pub fn parse(bytes: &[u8]) -> Result<Profile, String> {
    const LONGEST_STRING: usize = 16 << 10;
    let message = wire::Profile::decode(bytes).map_err(|error| error.to_string())?;
    let cut = |string: &String| string[..string.floor_char_boundary(LONGEST_STRING)].into();
    let strings = Strings(message.string_table.iter().map(cut).collect());
    let types = &message.sample_type;
    let last = types.len().checked_sub(1).ok_or("it has no sample type")?;
    let is_default = |one: &wire::ValueType| one.name == message.default_sample_type;
    let weight_column = types.iter().rposition(is_default).unwrap_or(last);
    let counts_samples = |one: &wire::ValueType| strings.among(one.name, &["samples"]).is_some();
    let samples_column = types.iter().position(counts_samples);
    let weights = &types[weight_column];
    let sample_type = SampleType {
        name: strings.among(weights.name, &WEIGHTS).unwrap_or("weight"),
        unit: strings.among(weights.unit, &UNITS).unwrap_or("weight"),
        folded: FoldedValue::Weight,
    };

    let mut table = FrameTable::default();
    let frames = add_frames(&message, &strings, &mut table)?;
    let mut rows = Vec::with_capacity(message.sample.len());
    for sample in &message.sample {
        let value = |column: usize| match sample.value.get(column) {
            Some(value) if value.cast_signed() < 0 => Err("it has a negative value"),
            Some(value) => Ok(*value),
            None => Err("a sample has too few values"),
        };
        let weight = value(weight_column)?;
        let samples = match samples_column {
            Some(column) => value(column)?,
            None => weight.div_ceil(message.period.max(1)),
        };
        let stack = sample.location_id.iter().map(|id| frames.get(id).copied());
        let stack: Option<_> = stack.collect();
        let stack = stack.ok_or("a sample has a location that is not described")?;
        rows.extend(Row::of_stack(stack, samples, weight));
    }
    let mut profile = Profile::of_rows(sample_type, table, rows);
    profile.start = SystemTime::UNIX_EPOCH + Duration::from_nanos(message.time_nanos);
    profile.duration = Duration::from_nanos(message.duration_nanos);
    profile.end = profile.start + profile.duration;
    Ok(profile)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> Vec<u8> {
        let location = |id| wire::Location {
            id,
            line: vec![wire::Line {
                function_id: id,
                line: 0,
            }],
            ..wire::Location::default()
        };
        let function = |id, name| wire::Function {
            id,
            name,
            ..wire::Function::default()
        };
        let message = wire::Profile {
            string_table: ["", "cpu", "nanoseconds", "main", "work"]
                .map(String::from)
                .into(),
            sample_type: vec![wire::ValueType { name: 1, unit: 2 }],
            function: vec![function(1, 3), function(2, 4)],
            location: vec![location(1), location(2)],
            sample: vec![wire::Sample {
                location_id: vec![2, 1],
                value: vec![30],
                label: Vec::new(),
            }],
            period: 10,
            ..wire::Profile::default()
        };
        message.encode_to_vec()
    }

    #[test]
    fn without_a_count_of_samples_the_period_gives_one() {
        let profile = parse(&example()).unwrap();
        let row = &profile.rows[0];
        assert_eq!((row.samples, row.weight), (3, 30));
        assert_eq!(&*profile.function(row.own).name, "work");
    }

    #[test]
    fn a_garbled_profile_is_an_error_or_is_consistent() {
        let mut rng = fastrand::Rng::with_seed(16);
        for _ in 0..20_000 {
            let mut bytes = example();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..);
            }
            if let Ok(profile) = parse(&bytes) {
                let own = profile.function_weights().into_iter().map(|one| one.own);
                assert_eq!(own.sum::<u64>(), profile.total_weight());
            }
        }
    }
}
