//! The one path of live and recorded records: into time order, through the tasks, to the decoders.

use std::path::PathBuf;

use perf_event_open_sys::bindings::*;

use super::cachelines::CacheLines;
use super::kinds::{Lane, Sink};
use super::order::Order;
use super::run::{Measure, Run};
use super::tally::Tally;
use super::tasks::Tasks;
use super::trace::Trace;
use crate::decode::record::{self, CpuMode, Record};
use crate::model::{Attr, CpuId, FileId, Map, Mapping, Problem, Value};
use crate::symbols::RecordedKernel;

/// Past this many places or leaves, a continuous session starts its tables anew between two runs.
const RESTART: usize = 8192;

/// The events whose records share a ring or a file.
#[derive(Default)]
pub struct Events {
    /// Each attr, with the lanes that read its samples and its role in each.
    pub all: Vec<(Attr, Vec<(usize, usize)>)>,
    pub ids: Map<u64, usize>,
    /// The only event that samples, if there is one. The kernel may give a software event's sample another's id.
    pub sole: Option<usize>,
}

impl Events {
    /// The event that wrote a record. perf gives the records that it makes up no id.
    #[inline]
    pub fn of(&self, bytes: &[u8]) -> Option<(usize, &Attr)> {
        let first = &self.all.first()?.0;
        let index = match record::id(first, bytes).filter(|_| self.all.len() > 1) {
            Some(id) => self.ids.get(&id).copied().or_else(|| {
                if record::header(bytes)?.0 == PERF_RECORD_SAMPLE {
                    self.sole
                } else {
                    Some(0)
                }
            })?,
            None => 0,
        };
        Some((index, &self.all[index].0))
    }
}

/// What records change, in time order.
pub struct State {
    pub tasks: Tasks,
    pub traces: Vec<Trace>,
    pub skip_idle: bool,
    /// A recording's build ids, and what it says of its kernel.
    pub build_ids: Map<PathBuf, Vec<u8>>,
    pub kernel: Option<RecordedKernel>,
    lanes: Vec<(Lane, Tally)>,
    /// Spans of time in which some CPU lost records, the last to start first.
    gaps: Vec<(u64, u64)>,
    blind_until: u64,
    kernel_changed: bool,
    now: u64,
}

impl State {
    fn drop(&mut self, lanes: &[(usize, usize)], reason: &'static str, count: u64) {
        // What no one event lost is the first lane's, so that it is counted once.
        if let Some((_, tally)) = self.lanes.get_mut(lanes.first().map_or(0, |lane| lane.0)) {
            tally.drop(reason, count);
        }
    }

    fn unpair(&mut self) {
        for (lane, tally) in &mut self.lanes {
            tally.drop("open_pairs", lane.decoder.unpair().unwrap_or(0) as u64);
        }
    }

    /// Decodes the SPE streams of one CPU, or of all, up to a time.
    fn catch_up(&mut self, cpu: Option<CpuId>, until: u64, timeless: bool) {
        for trace in self
            .traces
            .iter_mut()
            .filter(|trace| cpu.is_none() || trace.cpu == cpu)
        {
            let sink = &mut Sink {
                tasks: &mut self.tasks,
                tally: &mut self.lanes[trace.lane].1,
                skip_idle: self.skip_idle,
            };
            trace.advance(until, timeless, sink);
        }
    }

    fn map(&mut self, pid: u32, mode: CpuMode, mut mapping: Mapping) {
        if mode == CpuMode::User {
            if let Some(id) = self
                .build_ids
                .get(&mapping.path)
                .filter(|_| !matches!(mapping.file, FileId::Build(_)))
            {
                mapping.file = FileId::Build(id.clone());
            }
            self.tasks.map(pid, mapping);
        } else if let Some(anchor) = mapping
            .path
            .to_str()
            .and_then(|path| path.strip_prefix("[kernel.kallsyms]"))
            && let Some(kernel) = self.kernel.as_mut().filter(|_| mode == CpuMode::Kernel)
        {
            kernel.anchor = Some((mapping.offset, anchor == "_stext"));
            if let FileId::Build(id) = mapping.file {
                kernel.build_id = Some(id);
            }
        }
    }

    #[inline]
    fn apply(&mut self, time: u64, (attr, lanes): &(Attr, Vec<(usize, usize)>), bytes: &[u8]) {
        self.now = self.now.max(time);
        while let Some((_, until)) = self.gaps.pop_if(|gap| gap.0 < time) {
            self.blind_until = self.blind_until.max(until);
            self.unpair();
        }
        match record::parse(attr, bytes) {
            Some(Record::Sample(sample)) => {
                for (index, role) in lanes {
                    let (lane, tally) = &mut self.lanes[*index];
                    if time < self.blind_until && lane.style.mechanism == "tracepoint" {
                        tally.drop("open_pairs", 1);
                    } else {
                        lane.decoder.sample(
                            *role,
                            &sample,
                            &mut Sink {
                                tasks: &mut self.tasks,
                                tally,
                                skip_idle: self.skip_idle,
                            },
                        );
                    }
                }
            }
            Some(record) => self.apply_side_band(time, lanes, record),
            None => self.drop(lanes, "damaged_records", 1),
        }
    }

    fn apply_side_band(&mut self, time: u64, lanes: &[(usize, usize)], record: Record) {
        if matches!(
            record,
            Record::Mmap { .. } | Record::Comm { .. } | Record::Fork { .. } | Record::Exit(_)
        ) {
            self.catch_up(None, time, false);
        }
        match record {
            Record::Mmap { pid, mode, mapping } => self.map(pid, mode, mapping),
            Record::Comm { task, name, exec } => self.tasks.rename(task, name, exec),
            Record::Fork { child, parent } => self.tasks.fork(child, parent),
            Record::Exit(task) => self.tasks.exit(task),
            Record::Switch {
                cpu: cpu @ Some(_),
                running,
                ..
            } => {
                self.catch_up(cpu, time, false);
                self.traces
                    .iter_mut()
                    .filter(|trace| trace.cpu == cpu)
                    .for_each(|trace| trace.running = running);
            }
            Record::Lost(count) => {
                self.drop(lanes, "lost_records", count);
                self.tasks.forget();
            }
            Record::LostSamples(count) => self.drop(lanes, "lost_samples", count),
            Record::Throttle => self.drop(lanes, "throttled", 1),
            Record::Aux { flags, .. } => {
                let reasons = [
                    (PERF_AUX_FLAG_TRUNCATED, "aux_truncated"),
                    (PERF_AUX_FLAG_PARTIAL, "aux_partial"),
                    (PERF_AUX_FLAG_COLLISION, "aux_collision"),
                ];
                reasons.into_iter().for_each(|(flag, reason)| {
                    self.drop(lanes, reason, (flags & u64::from(flag) != 0).into())
                });
            }
            Record::Cgroup { id, path } => self.tasks.tree().learn(id, path),
            Record::KernelSymbol => self.kernel_changed = true,
            Record::Sample(_) | Record::Switch { .. } | Record::Other => {}
        }
    }

    /// Notes that some records between two times are missing. No pair is matched across that span.
    pub fn gap(&mut self, from: u64, until: u64) {
        self.gaps
            .insert(self.gaps.partition_point(|gap| gap.0 > from), (from, until));
    }
}

pub struct Pipeline {
    pub events: Events,
    pub state: State,
    order: Order,
}

impl Pipeline {
    pub fn new(tasks: Tasks, lanes: Vec<Lane>) -> Self {
        let lanes = lanes
            .into_iter()
            .map(|lane| (lane, Tally::default()))
            .collect();
        let (traces, build_ids, gaps) = Default::default();
        let (skip_idle, kernel_changed) = Default::default();
        let state = State {
            tasks,
            traces,
            skip_idle,
            build_ids,
            kernel: None,
            lanes,
            gaps,
            blind_until: 0,
            kernel_changed,
            now: 0,
        };
        Self {
            events: Events::default(),
            state,
            order: Order::default(),
        }
    }

    pub fn watch_cachelines(&mut self, lines: &CacheLines) {
        self.state
            .lanes
            .iter_mut()
            .for_each(|(_, tally)| tally.cachelines = Some(lines.clone()));
    }

    /// The time of the newest record so far.
    pub fn latest(&self) -> u64 {
        self.order.latest
    }

    /// Takes in one of the kernel's records, and returns its time.
    #[inline]
    pub fn push(&mut self, bytes: &[u8]) -> Option<u64> {
        let Some((event, attr)) = self.events.of(bytes) else {
            self.state.drop(&[], "damaged_records", 1);
            return None;
        };
        if record::header(bytes)?.0 == PERF_RECORD_COMM
            && let Some(Record::Comm {
                task, exec: true, ..
            }) = record::parse(attr, bytes)
        {
            self.state.tasks.expect_exec(task.pid);
        }
        let time = record::time(attr, bytes).filter(|time| ![0, u64::MAX].contains(time));
        match time {
            Some(time) => self.order.push(time, event, bytes),
            None => self.state.apply(0, &self.events.all[event], bytes),
        }
        if let Some(until) = self.order.overflow() {
            self.release(until, false);
        }
        time
    }

    /// Processes all up to a time, and if `timeless`, the SPE records that have none.
    pub fn release(&mut self, until: u64, timeless: bool) {
        self.order.release(until, |time, event, bytes| {
            self.state.apply(time, &self.events.all[event], bytes)
        });
        self.state.catch_up(None, until, timeless);
    }

    /// Ends a run of each lane, at a record time if one is known. `last` if no more records will come.
    pub fn harvest(&mut self, end: Option<u64>, last: bool) -> Vec<Run> {
        let state = &mut self.state;
        for trace in &mut state.traces {
            state.lanes[trace.lane]
                .1
                .drop("damaged_records", trace.take_damaged(last));
        }
        for (lane, tally) in &mut state.lanes {
            lane.decoder.settle(
                end.unwrap_or(state.now),
                &mut Sink {
                    tasks: &mut state.tasks,
                    tally,
                    skip_idle: state.skip_idle,
                },
            );
        }
        let (places, leaves) = (state.tasks.places.end_run(), state.tasks.leaves.end_run());
        let denied = state.tasks.denied.then(|| {
            Problem::degraded(
                "the memory maps of other users' processes cannot be read",
                "grant CAP_SYS_PTRACE",
            )
        });
        let run = |(lane, tally): &mut (Lane, Tally)| {
            let mut tally = std::mem::take(tally);
            let histograms = tally
                .histograms
                .drain()
                .map(|(key, histogram)| (key, Value::Histogram(histogram.into())));
            let counters = tally
                .counters
                .drain()
                .map(|(key, count)| (key, Value::Number(count as f64)));
            let measures = histograms
                .chain(counters)
                .filter_map(|((leaf, slot), value)| {
                    let (family, labels) = lane.decoder.describe(slot)?;
                    let value = match value {
                        Value::Number(nanoseconds) if family.unit() == "s" => {
                            Value::Number(nanoseconds / 1e9)
                        }
                        value => value,
                    };
                    Some(Measure {
                        leaf: Some(leaf),
                        family,
                        labels,
                        value,
                    })
                });
            Run {
                measures: measures.collect(),
                places: places.clone(),
                leaves: leaves.clone(),
                problems: denied.iter().cloned().collect(),
                kernel_changed: state.kernel_changed,
                recorded_kernel: state.kernel.clone(),
                ..Run::new(lane.style.clone(), tally)
            }
        };
        let runs = state.lanes.iter_mut().map(run).collect();
        state.kernel_changed = false;
        state.tasks.forget_cgroups();
        if !last && places.len().max(leaves.len()) > RESTART {
            state.tasks.restart();
            state.unpair();
        }
        runs
    }
}
