//! `tscpu`: follows the folder into which an Ascend NPU's profiler writes slices. It only ever reads there.

use std::collections::BTreeMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::{Ranking, Style};
use crate::config::{Session, SessionKind};
use crate::decode::tscpu::{self, CYCLES, Record};
use crate::model::{Family, Labels, Problem, State, Value};
use crate::sample::leaves::Leaf;
use crate::sample::run::{Feed, Measure, Run};
use crate::sample::space::Spot;
use crate::sample::tally::{Tally, weighing};
use crate::symbols::{ModuleKey as Place, open_regular};

const MAX_DEVICES: usize = 256;
/// How long one poll reads on, so that a backlog holds up neither a pause nor the end of a run.
const STINT: Duration = Duration::from_millis(50);

/// The device and the number of a slice, from `tscpu.data.0.slice_3` or the two longer forms.
fn slice(name: &str) -> Option<(u32, u64)> {
    let parts: Vec<_> = name.strip_prefix("tscpu.data.")?.split('.').collect();
    let number = match parts[1..] {
        [slice] | ["dev" | "host", "profiler_default_tag", _, slice] => {
            slice.strip_prefix("slice_")?.parse().ok()?
        }
        [major, minor] => {
            u64::from(major.parse::<u32>().ok()?) << 32 | u64::from(minor.parse::<u32>().ok()?)
        }
        _ => return None,
    };
    Some((parts[0].parse().ok()?, number))
}

/// The slices in a folder or in its `data`, by device and number.
fn slices(folder: &Path) -> io::Result<BTreeMap<(u32, u64), PathBuf>> {
    let entries = folder
        .read_dir()?
        .chain(folder.join("data").read_dir().into_iter().flatten())
        .flatten();
    Ok(entries
        .filter_map(|entry| Some((slice(entry.file_name().to_str()?)?, entry.path())))
        .collect())
}

/// How far one device's stream has been read. It only moves forward.
#[derive(Default)]
struct Device {
    slice: Option<u64>,
    offset: u64,
    decoder: tscpu::Decoder,
}

pub struct Folder {
    path: PathBuf,
    firmware: Option<PathBuf>,
    stacks: bool,
    devices: BTreeMap<u32, Device>,
    /// Its leaves are device numbers, and its slots event codes.
    tally: Tally,
    problem: Option<Problem>,
    behind: bool,
}

fn count(tally: &mut Tally, device: u32, stacks: bool, record: Record) {
    let callers = record.callers().take(if stacks { usize::MAX } else { 0 });
    let stack: Vec<_> = [record.pc()]
        .into_iter()
        .chain(callers)
        .map(|offset| Spot { place: 1, offset })
        .collect();
    record
        .events()
        .for_each(|(code, count)| tally.count(device, code.into(), count));
    tally.samples += 1;
    tally.add(
        device,
        &stack,
        &weighing(
            record
                .events()
                .find(|event| event.0 == CYCLES)
                .map_or(0, |event| event.1),
        ),
    );
}

impl Folder {
    pub fn new(path: &Path, settings: &Session) -> Self {
        let (firmware, stacks) = (settings.firmware.as_deref().cloned(), settings.stacks());
        Self {
            path: path.into(),
            firmware,
            stacks,
            devices: BTreeMap::new(),
            tally: Tally::default(),
            problem: None,
            behind: false,
        }
    }

    /// Reads what is new, for at most a stint.
    fn read(&mut self) -> io::Result<()> {
        let (started, mut buffer, mut failure) = (Instant::now(), vec![0; 64 << 10], Ok(()));
        self.behind = false;
        for ((id, number), path) in slices(&self.path)?
            .into_iter()
            .filter(|((id, _), _)| (*id as usize) < MAX_DEVICES)
        {
            let device = self.devices.entry(id).or_default();
            let mut each = |record: Record| count(&mut self.tally, id, self.stacks, record);
            if device.slice > Some(number) {
                continue;
            }
            if let Some(before) = device
                .slice
                .replace(number)
                .filter(|before| *before != number)
            {
                device.offset = 0;
                if before + 1 != number && number as u32 != 0 {
                    device.decoder.end(&mut each);
                }
            }
            let read = open_regular(&path).and_then(|file| {
                while let len @ 1.. = file.read_at(&mut buffer, device.offset)? {
                    device.offset += len as u64;
                    device.decoder.push(&buffer[..len], false, &mut each);
                    self.behind = started.elapsed() > STINT;
                    if self.behind {
                        break;
                    }
                }
                Ok(())
            });
            failure = failure.and(
                read.map_err(|error| io::Error::other(format!("{}: {error}", path.display()))),
            );
            if self.behind {
                break;
            }
        }
        failure
    }

    /// Reads a folder that no longer grows.
    pub fn read_all(mut self) -> Result<Run, String> {
        while {
            self.poll();
            self.behind
        } {}
        if self.devices.is_empty() {
            return Err(self
                .problem
                .map_or("the folder holds no tscpu.data slices".into(), |problem| {
                    problem.cause
                }));
        }
        for (id, device) in &mut self.devices {
            device
                .decoder
                .end(|record| count(&mut self.tally, *id, self.stacks, record));
        }
        Ok(self.harvest())
    }
}

impl Feed for Folder {
    fn style(&self) -> Style {
        Style {
            kind: SessionKind::Tscpu,
            mechanism: "slices",
            event: tscpu::event_name(CYCLES),
            rankings: vec![Ranking {
                by: "cycles",
                column: 1,
                weight: ("cycles", "count"),
            }],
            by_device: true,
            ..Style::default()
        }
    }

    fn problems(&self) -> Vec<Problem> {
        self.problem.iter().cloned().collect()
    }

    fn keeps_its_place(&self) -> bool {
        true
    }

    fn tick(&self) -> Duration {
        if self.behind {
            STINT * 3
        } else {
            Duration::from_secs(1)
        }
    }

    fn poll(&mut self) -> Vec<(u32, Place)> {
        let state = |folder: &Self| {
            if folder.devices.is_empty() {
                State::Failed
            } else {
                State::Degraded
            }
        };
        let read = self.read();
        self.problem = read.err().map(|error| {
            Problem::new(
                state(self),
                error.to_string(),
                "correct `path`, or start the profiler",
            )
            .about(self.path.display())
        });
        Vec::new()
    }

    fn harvest(&mut self) -> Run {
        self.poll();
        for (id, device) in &mut self.devices {
            device.decoder.push(&[], true, |record| {
                count(&mut self.tally, *id, self.stacks, record)
            });
            self.tally.drop(
                "bad_event_code",
                std::mem::take(&mut device.decoder.bad_records),
            );
            self.tally
                .drop("skipped_bytes", std::mem::take(&mut device.decoder.skipped));
        }
        let mut tally = std::mem::take(&mut self.tally);
        let measure = |((device, code), count): ((u32, u32), u64)| {
            let labels = Labels::new(&[
                ("device", &device.to_string()),
                ("event", &tscpu::event_name(code as u8)),
            ]);
            Measure {
                leaf: None,
                family: Family::TscpuEvents,
                labels,
                value: Value::Number(count as f64),
            }
        };
        Run {
            measures: tally.counters.drain().map(measure).collect(),
            places: vec![
                Place::Opaque("[unknown]".into()),
                Place::Firmware(self.firmware.clone()),
            ],
            leaves: (0..MAX_DEVICES as u32)
                .map(|device| Leaf {
                    cgroup: None,
                    part: Some(device),
                })
                .collect(),
            problems: self.problems(),
            ..Run::new(self.style(), tally)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_three_forms_of_name_are_slices() {
        let names = [
            "2.slice_10",
            "2.0.10",
            "2.dev.profiler_default_tag.7.slice_10",
            "2.slice_10.done",
            "2.slice_1.complete",
            "2",
            "2.0.zip",
        ];
        let found = names.map(|name| slice(&format!("tscpu.data.{name}")));
        assert_eq!(
            found,
            [
                Some((2, 10)),
                Some((2, 10)),
                Some((2, 10)),
                None,
                None,
                None,
                None
            ]
        );
    }
}
