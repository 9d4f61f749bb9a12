//! `tscpu`: follows the folder into which an Ascend NPU's profiler writes slices. It only ever reads there.

use std::collections::BTreeMap;
use std::io;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Kind, Needs};
use crate::config::{Session, SessionKind};
use crate::decode::tscpu::{self, CYCLES, Record};
use crate::model::{
    Counts, Family, FoldedValue, Labels, Map, Measure, Method, OwnerId, Problem, Processors,
    Ranking, SampleType, State, Value,
};
use crate::sample::naming::UnnamedRun;
use crate::sample::plan::{Plan, Setup};
use crate::sample::source::SampleSource;
use crate::sample::stack_counts::Sampled;
use crate::sample::tally::{Tally, WEIGHT, one_sample};
use crate::symbols::{ModuleKey, open_regular};
use crate::tasks::{Location, ModuleId, Tables, Tasks, ThreadId};

const MAX_DEVICES: u32 = 256;
const READ_BYTES: usize = 64 << 10;
/// How long one poll reads on, so that a backlog holds up neither a pause nor the end of a run.
const LONGEST_POLL: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
const POLL_INTERVAL_WHEN_BEHIND: Duration = Duration::from_millis(150);

pub struct TsCpu;

impl Kind for TsCpu {
    fn word(&self) -> SessionKind {
        SessionKind::Tscpu
    }

    fn needs(&self) -> Needs {
        Needs {
            code: true,
            every_record: false,
        }
    }

    fn plan(&self, setup: &Setup) -> Result<Plan, Problem> {
        let path = setup.settings.path.as_deref().cloned().unwrap_or_default();
        Ok(Plan::Source(Box::new(Folder::new(
            path,
            setup.settings,
            setup.run_memory,
        ))))
    }

    fn read_folder(
        &self,
        path: &Path,
        settings: &Session,
        tasks: &mut Tasks,
        run_memory: usize,
    ) -> Option<Result<UnnamedRun, String>> {
        Some(Folder::new(path.into(), settings, run_memory).read_to_the_end(tasks))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct SliceId {
    device: u32,
    /// A slice with a major and a minor number has the major one in the upper half.
    number: u64,
}

/// Reads `tscpu.data.0.slice_3`, or one of the two longer forms.
fn slice_id(file_name: &str) -> Option<SliceId> {
    let parts: Vec<_> = file_name.strip_prefix("tscpu.data.")?.split('.').collect();
    let number = match parts[1..] {
        [slice] | ["dev" | "host", "profiler_default_tag", _, slice] => {
            slice.strip_prefix("slice_")?.parse().ok()?
        }
        [major, minor] => {
            u64::from(major.parse::<u32>().ok()?) << 32 | u64::from(minor.parse::<u32>().ok()?)
        }
        _ => return None,
    };
    let device = parts[0]
        .parse()
        .ok()
        .filter(|device| *device < MAX_DEVICES)?;
    Some(SliceId { device, number })
}

/// The slices in a folder or in its `data`.
fn list_slices(folder: &Path) -> io::Result<BTreeMap<SliceId, PathBuf>> {
    let in_data = folder.join("data").read_dir().into_iter().flatten();
    let mut slices = BTreeMap::new();
    for entry in folder.read_dir()?.chain(in_data).flatten() {
        if let Some(id) = entry.file_name().to_str().and_then(slice_id) {
            slices.insert(id, entry.path());
        }
    }
    Ok(slices)
}

/// What the records of all devices add up to in one run.
struct Totals {
    firmware: Option<PathBuf>,
    /// The firmware's id in the tables.
    module: Option<ModuleId>,
    with_callers: bool,
    tally: Tally,
    /// By device and event code.
    events: Map<(u32, u8), u64>,
}

impl Totals {
    fn add(&mut self, device: u32, record: &Record, tables: &mut Tables) {
        if self.module.is_none() {
            self.module =
                tables.add_module(ModuleKey::Firmware(self.firmware.clone()), OwnerId::NODE);
        }
        let module = self.module.unwrap_or(ModuleId::UNKNOWN);
        let mut stack = vec![Location {
            module,
            offset: record.pc(),
        }];
        if self.with_callers {
            stack.extend(record.callers().map(|offset| Location { module, offset }));
        }
        for (code, count) in record.events() {
            let total = self.events.entry((device, code)).or_default();
            *total = total.saturating_add(count);
        }
        let cycles = record
            .events()
            .find(|(code, _)| *code == CYCLES)
            .map_or(0, |(_, count)| count);
        let sampled = Sampled {
            owner: tables
                .owner_by_id(None, Some(device))
                .unwrap_or(OwnerId::NODE),
            thread: ThreadId::UNKNOWN,
        };
        self.tally.samples += 1;
        self.tally.stacks.add(sampled, &stack, &one_sample(cycles));
    }

    fn take_measures(&mut self) -> Vec<Measure> {
        let measure = |((device, code), count): ((u32, u8), u64)| Measure {
            owner: None,
            victim: None,
            family: Family::TscpuEvents,
            labels: Labels::new(&[
                ("device", &device.to_string()),
                ("event", &tscpu::event_name(code)),
            ]),
            value: Value::Number(count as f64),
        };
        self.events.drain().map(measure).collect()
    }
}

/// How far one device's stream has been read. It only moves forward.
#[derive(Default)]
struct DeviceStream {
    slice: Option<u64>,
    offset: u64,
    decoder: tscpu::Decoder,
}

impl DeviceStream {
    /// Reads what is new in a slice. Breaks if the deadline passes first.
    fn read(
        &mut self,
        number: u64,
        path: &Path,
        deadline: Instant,
        mut each: impl FnMut(Record),
    ) -> io::Result<ControlFlow<()>> {
        match self.slice {
            Some(current) if current > number => return Ok(ControlFlow::Continue(())),
            Some(current) if current < number => {
                self.offset = 0;
                // A record can run on into the next slice, but not across a missing one.
                let is_next = current + 1 == number || number as u32 == 0;
                if !is_next {
                    self.decoder.end(&mut each);
                }
            }
            _ => {}
        }
        self.slice = Some(number);
        let file = open_regular(path)?;
        let mut buffer = vec![0; READ_BYTES];
        while let len @ 1.. = file.read_at(&mut buffer, self.offset)? {
            self.offset += len as u64;
            self.decoder.push(&buffer[..len], false, &mut each);
            if Instant::now() > deadline {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

struct Folder {
    path: PathBuf,
    devices: BTreeMap<u32, DeviceStream>,
    totals: Totals,
    /// How the run under way relates to the session's earlier ones.
    counts: Counts,
    /// Of the last poll.
    problem: Option<Problem>,
    is_behind: bool,
}

impl Folder {
    fn new(path: PathBuf, settings: &Session, run_memory: usize) -> Self {
        Self {
            path,
            devices: BTreeMap::new(),
            totals: Totals {
                firmware: settings.firmware.as_deref().cloned(),
                module: None,
                with_callers: settings.stacks(),
                tally: Tally::new(run_memory),
                events: Map::default(),
            },
            counts: Counts::FromTheBeginning,
            problem: None,
            is_behind: false,
        }
    }

    /// A slice that cannot be read does not hold up the others. The first such is the error.
    fn read_new_bytes(&mut self, tables: &mut Tables) -> io::Result<()> {
        let deadline = Instant::now() + LONGEST_POLL;
        let mut result = Ok(());
        self.is_behind = false;
        for (id, path) in list_slices(&self.path)? {
            let stream = self.devices.entry(id.device).or_default();
            let add = |record: Record| self.totals.add(id.device, &record, tables);
            match stream.read(id.number, &path, deadline, add) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(())) => {
                    self.is_behind = true;
                    break;
                }
                Err(error) => {
                    result = result.and(Err(io::Error::other(format!(
                        "{}: {error}",
                        path.display()
                    ))))
                }
            }
        }
        result
    }

    /// Reads a folder that no longer grows.
    fn read_to_the_end(mut self, tasks: &mut Tasks) -> Result<UnnamedRun, String> {
        self.poll(tasks);
        while self.is_behind {
            self.poll(tasks);
        }
        if self.devices.is_empty() {
            return Err(match self.problem {
                Some(problem) => problem.cause,
                None => "the folder holds no tscpu.data slices".into(),
            });
        }
        for (device, stream) in &mut self.devices {
            stream
                .decoder
                .end(|record| self.totals.add(*device, &record, &mut tasks.tables));
        }
        Ok(self.end_run(tasks, 0))
    }
}

impl SampleSource for Folder {
    fn method(&self) -> Method {
        Method {
            kind: TsCpu.word().word(),
            mechanism: "slices",
            event: tscpu::event_name(CYCLES),
            rankings: vec![Ranking {
                by: "cycles",
                column: WEIGHT,
                sample_type: SampleType {
                    name: "cycles",
                    unit: "count",
                    folded: FoldedValue::Samples,
                },
            }],
            processors: Processors::Devices,
            ..Method::default()
        }
    }

    fn problems(&self) -> Vec<Problem> {
        self.problem.iter().cloned().collect()
    }

    fn poll_interval(&self) -> Duration {
        if self.is_behind {
            POLL_INTERVAL_WHEN_BEHIND
        } else {
            POLL_INTERVAL
        }
    }

    fn poll(&mut self, tasks: &mut Tasks) {
        let result = self.read_new_bytes(&mut tasks.tables);
        let state = if self.devices.is_empty() {
            State::Failed
        } else {
            State::Degraded
        };
        self.problem = result.err().map(|error| {
            Problem::new(
                state,
                error.to_string(),
                "correct `path`, or start the profiler",
            )
            .about(self.path.display())
        });
    }

    fn end_run(&mut self, tasks: &mut Tasks, run_memory: usize) -> UnnamedRun {
        self.poll(tasks);
        for (device, stream) in &mut self.devices {
            let decoder = &mut stream.decoder;
            decoder.push(&[], true, |record| {
                self.totals.add(*device, &record, &mut tasks.tables)
            });
            let dropped = &mut self.totals.tally.dropped;
            dropped.add("bad_event_code", std::mem::take(&mut decoder.bad_records));
            dropped.add("skipped_bytes", std::mem::take(&mut decoder.skipped));
        }
        let tally = std::mem::replace(&mut self.totals.tally, Tally::new(run_memory));
        let mut run = UnnamedRun::new(self.method(), tally, &mut tasks.tables);
        run.finished.measures = self.totals.take_measures();
        run.finished.counts = std::mem::take(&mut self.counts);
        run.finished.problems.extend(self.problems());
        run
    }

    fn keeps_its_place(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_three_forms_of_name_are_slices() {
        let id = |name| slice_id(&format!("tscpu.data.{name}"));
        for name in [
            "2.slice_10",
            "2.0.10",
            "2.dev.profiler_default_tag.7.slice_10",
        ] {
            assert_eq!(
                id(name),
                Some(SliceId {
                    device: 2,
                    number: 10
                })
            );
        }
        for name in ["2.slice_10.done", "2.slice_1.complete", "2", "2.0.zip"] {
            assert_eq!(id(name), None);
        }
    }
}
