//! Profiles in pprof's format, already symbolized.

use std::sync::Arc;
use std::time::SystemTime;

use prost::Message;

use crate::model::{self, Frame, Map};

/// Declares the messages of pprof's `profile.proto`, with the fields that are written.
macro_rules! messages {
    ($($name:ident { $($field:ident: $type:ty = ($($how:tt)*)),* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        struct $name { $(#[prost($($how)*)] $field: $type),* }
    )*};
}

messages! {
    Profile {
        sample_type: Vec<ValueType> = (message, repeated, tag = "1"),
        sample: Vec<Sample> = (message, repeated, tag = "2"),
        mapping: Vec<Mapping> = (message, repeated, tag = "3"),
        location: Vec<Location> = (message, repeated, tag = "4"),
        function: Vec<Function> = (message, repeated, tag = "5"),
        string_table: Vec<String> = (string, repeated, tag = "6"),
        time_nanos: u64 = (uint64, tag = "9"),
        duration_nanos: u64 = (uint64, tag = "10")
    }
    ValueType { name: u64 = (uint64, tag = "1"), unit: u64 = (uint64, tag = "2") }
    Sample {
        location_id: Vec<u64> = (uint64, repeated, tag = "1"),
        value: Vec<u64> = (uint64, repeated, tag = "2"),
        label: Vec<Label> = (message, repeated, tag = "3")
    }
    Label { key: u64 = (uint64, tag = "1"), value: u64 = (uint64, tag = "2") }
    Mapping {
        id: u64 = (uint64, tag = "1"),
        memory_limit: u64 = (uint64, tag = "3"),
        filename: u64 = (uint64, tag = "5"),
        build_id: u64 = (uint64, tag = "6"),
        has_functions: bool = (bool, tag = "7")
    }
    Location {
        id: u64 = (uint64, tag = "1"),
        mapping_id: u64 = (uint64, tag = "2"),
        address: u64 = (uint64, tag = "3"),
        line: Vec<Line> = (message, repeated, tag = "4")
    }
    Line { function_id: u64 = (uint64, tag = "1"), line: u64 = (uint64, tag = "2") }
    Function {
        id: u64 = (uint64, tag = "1"),
        name: u64 = (uint64, tag = "2"),
        system_name: u64 = (uint64, tag = "3"),
        filename: u64 = (uint64, tag = "4"),
        start_line: u64 = (uint64, tag = "5")
    }
}

#[derive(Default)]
struct Builder<'a> {
    out: Profile,
    strings: Map<&'a str, u64>,
    functions: Map<[u64; 4], u64>,
    mappings: Map<[u64; 2], u64>,
}

impl<'a> Builder<'a> {
    fn string(&mut self, text: Option<&'a str>) -> u64 {
        *self
            .strings
            .entry(text.unwrap_or_default())
            .or_insert_with_key(|text| {
                self.out.string_table.push((*text).to_owned());
                self.out.string_table.len() as u64 - 1
            })
    }

    fn line(
        &mut self,
        names: [Option<&'a str>; 2],
        first_line: Option<u32>,
        at: Option<&'a model::Line>,
    ) -> Line {
        let key = [
            self.string(names[0]),
            self.string(names[1]),
            self.string(at.and_then(|at| at.file.as_deref())),
            first_line.unwrap_or(0).into(),
        ];
        let function_id = *self.functions.entry(key).or_insert_with(|| {
            let ([name, system_name, filename, start_line], id) =
                (key, self.out.function.len() as u64 + 1);
            self.out.function.push(Function {
                id,
                name,
                system_name,
                filename,
                start_line,
            });
            id
        });
        Line {
            function_id,
            line: at.and_then(|at| at.line).unwrap_or(0).into(),
        }
    }

    fn location(&mut self, frame: &'a Frame, function: &'a model::Function) -> u64 {
        let key = [
            self.string(frame.path.as_deref()),
            self.string(frame.build_id.as_deref()),
        ];
        let mapping_id = *self.mappings.entry(key).or_insert_with(|| {
            let id = self.out.mapping.len() as u64 + 1;
            self.out.mapping.push(Mapping {
                id,
                memory_limit: u64::MAX,
                filename: key[0],
                build_id: key[1],
                has_functions: true,
            });
            id
        });
        let (own, inlined) = frame
            .lines
            .split_last()
            .map_or((None, &[][..]), |(own, inlined)| (Some(own), inlined));
        let mut line: Vec<_> = inlined
            .iter()
            .map(|at| self.line([at.function.as_deref(), None], None, Some(at)))
            .collect();
        // pprof demangles again a name that equals its system name, and would drop a part of it.
        line.push(
            self.line(
                [
                    Some(&function.name),
                    frame
                        .mangled
                        .as_deref()
                        .filter(|mangled| **mangled != *function.name),
                ],
                frame.first_line,
                own,
            ),
        );
        let id = self.out.location.len() as u64 + 1;
        self.out.location.push(Location {
            id,
            mapping_id,
            address: frame.address,
            line,
        });
        id
    }
}

/// The samples of a cgroup, gzipped. The values are the samples, and then each profile's weight.
pub fn encode(profiles: &[Arc<model::Profile>], cgroup: &str) -> std::io::Result<Vec<u8>> {
    let names: Vec<_> = profiles
        .iter()
        .map(|profile| {
            if profiles.len() == 1 {
                profile.weight.0
            } else {
                &profile.session
            }
        })
        .collect();
    let mut builder = Builder::default();
    builder.string(None);
    for (name, unit) in [("samples", "count")].into_iter().chain(
        names
            .into_iter()
            .zip(profiles.iter().map(|profile| profile.weight.1)),
    ) {
        let kind = ValueType {
            name: builder.string(Some(name)),
            unit: builder.string(Some(unit)),
        };
        builder.out.sample_type.push(kind);
    }
    for (index, profile) in profiles.iter().enumerate() {
        let mut locations = Map::default();
        for row in profile.rows_of(cgroup) {
            let location = |frame: &u32| {
                *locations.entry(*frame).or_insert_with(|| {
                    builder.location(&profile.frames[*frame as usize], profile.function(*frame))
                })
            };
            let (location_id, mut value) = (
                row.stack.iter().map(location).collect(),
                vec![0; 1 + profiles.len()],
            );
            (value[0], value[1 + index]) = (row.samples, row.weight);
            let label = row
                .cgroup
                .iter()
                .map(|path| Label {
                    key: builder.string(Some("cgroup")),
                    value: builder.string(Some(path)),
                })
                .collect();
            builder.out.sample.push(Sample {
                location_id,
                value,
                label,
            });
        }
        builder.out.time_nanos = profile
            .start
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default()
            .as_nanos() as u64;
        builder.out.duration_nanos = profile.duration.as_nanos() as u64;
    }
    super::gzip(&builder.out.encode_to_vec())
}
