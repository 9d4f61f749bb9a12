//! Finds which kinds a recording's events are of, and feeds its records to the pipeline.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use perf_event_open_sys::bindings::{PERF_AUX_FLAG_PARTIAL, PERF_SAMPLE_RAW, PERF_TYPE_TRACEPOINT};

use super::aux_stream::{AuxSetup, Chunk, Untimed};
use super::cachelines::CacheLines;
use super::decoder::Sampler;
use super::kinds::KINDS;
use super::naming::UnnamedRun;
use super::perf_data::{AuxChunk, PerfData};
use super::pipeline::{Dispatcher, EventTable, KnownEvent, Pipeline, Reader, RecordingFacts};
use crate::config::{Session, SessionKind};
use crate::decode::perf_file::{Event, Metadata, kind};
use crate::decode::record::{self, Record};
use crate::decode::tracepoint::Format;
use crate::host::Tree;
use crate::model::{CpuId, Map, Problem, Set};
use crate::symbols::{ModuleStore, RecordedKernel, VDSO, vdso_build_id};
use crate::syntax::GenericEvent;
use crate::tasks::{TaskMemory, Tasks};

/// The bytes that a recording's run may take, and as many again for its tables.
pub const RECORDING_MEMORY: usize = 512 << 20;
/// A recording has a buffer for each CPU or thread. Those past this number are not read.
const MAX_BUFFERS: usize = 4096;
const MAX_GAPS: usize = 4 << 20;

/// What a kind is given to find its events in a recording.
pub struct Recorded<'a> {
    pub metadata: &'a Metadata,
    pub store: &'a ModuleStore,
    pub run_memory: usize,
    settings: &'a dyn Fn(SessionKind) -> Session,
}

pub struct RecordedTracepoint<'a> {
    /// Its index among the recording's events.
    pub event: usize,
    pub format: &'a Format,
}

pub struct RecordedSampler {
    name: String,
    sampler: Sampler,
    /// Indexes of the recording's events, in the order of the decoder's roles.
    events: Vec<usize>,
}

impl RecordedSampler {
    pub fn named_for_kind(sampler: Sampler, events: Vec<usize>) -> Self {
        Self {
            name: sampler.method.kind.into(),
            sampler,
            events,
        }
    }
}

/// The run of one event, or of one set of tracepoints.
pub struct RecordedRun {
    pub name: String,
    pub kind: SessionKind,
    pub run: UnnamedRun,
}

fn event_name(event: &Event) -> String {
    if let Some(name) = &event.name {
        return name.to_string();
    }
    let (attr_type, config) = (event.attr.pmu, event.attr.config[0]);
    let mut generic_events = GenericEvent::all().into_iter();
    match generic_events.find(|known| known.attr_type == attr_type && known.config == config) {
        Some(known) => known.name,
        None => format!("{attr_type}/{config:#x}"),
    }
}

impl Recorded<'_> {
    pub fn settings(&self, kind: SessionKind) -> Session {
        (self.settings)(kind)
    }

    /// The event that has this tracepoint's fields in its samples.
    pub fn tracepoint(&self, name: &str) -> Option<RecordedTracepoint<'_>> {
        for (index, Event { attr, .. }) in self.metadata.events.iter().enumerate() {
            if attr.pmu == PERF_TYPE_TRACEPOINT
                && attr.samples(PERF_SAMPLE_RAW)
                && let Some(format) = self.metadata.tracepoints.get(&attr.config[0])
                && format.name == name
            {
                return Some(RecordedTracepoint {
                    event: index,
                    format,
                });
            }
        }
        None
    }

    /// The tracepoints that make a kind together, and then every other event by itself.
    fn samplers(&self) -> Vec<RecordedSampler> {
        let mut found: Vec<_> = KINDS
            .iter()
            .filter_map(|kind| kind.find_tracepoints(self))
            .collect();
        let taken: Set<_> = found.iter().flat_map(|one| one.events.clone()).collect();
        for (index, event) in self.metadata.events.iter().enumerate() {
            let name = event_name(event);
            if !taken.contains(&index)
                && let Some(sampler) = KINDS
                    .iter()
                    .find_map(|kind| kind.take_event(self, &event.attr, &name))
            {
                found.push(RecordedSampler {
                    name,
                    sampler,
                    events: vec![index],
                });
            }
        }
        found
    }
}

pub fn new_tasks(tree: &Arc<Tree>, settings: &Session) -> Tasks {
    let memory = TaskMemory {
        processes: RECORDING_MEMORY,
        tables: RECORDING_MEMORY,
    };
    let mut tasks = Tasks::new(None, tree.clone(), settings, memory);
    tasks.follow_mappings();
    tasks
}

fn new_pipeline(metadata: &Metadata, found: Vec<RecordedSampler>) -> Pipeline {
    let unread = |event: &Event| KnownEvent {
        attr: event.attr,
        readers: Vec::new(),
    };
    let mut table = EventTable {
        events: metadata.events.iter().map(unread).collect(),
        ids: metadata.ids.clone(),
        sole_sampling_event: None,
    };
    let mut samplers = Vec::new();
    for one in found {
        for (role, event) in one.events.into_iter().enumerate() {
            table.events[event].readers.push(Reader {
                sampler: samplers.len(),
                role,
            });
        }
        samplers.push(one.sampler);
    }
    let mut dispatcher = Dispatcher::new(samplers, RECORDING_MEMORY);
    let mut build_ids = metadata.build_ids.clone();
    // perf notes no build ids in a compressed recording, and the vdso has no path to be found by.
    if let Some(id) = metadata.release.as_deref().and_then(vdso_build_id) {
        build_ids.entry(VDSO.into()).or_insert(id);
    }
    dispatcher.recording = Some(RecordingFacts {
        build_ids,
        kernel: RecordedKernel {
            build_id: metadata
                .build_ids
                .get(Path::new("[kernel.kallsyms]"))
                .cloned(),
            release: metadata.release.clone(),
            anchor: None,
        },
    });
    Pipeline::new(table, dispatcher)
}

/// Queues each AUX buffer's data in a stream. Returns whether there is any.
fn add_streams(data: &PerfData, dispatcher: &mut Dispatcher) -> bool {
    let mut buffers = BTreeMap::<u32, Vec<&AuxChunk>>::new();
    for chunk in &data.aux_chunks {
        if buffers.len() < MAX_BUFFERS || buffers.contains_key(&chunk.header.index) {
            buffers.entry(chunk.header.index).or_default().push(chunk);
        }
    }
    for chunks in buffers.values() {
        let first = chunks[0].header;
        let setup = AuxSetup {
            cpu: first.cpu,
            thread: first.tid.filter(|_| first.cpu.is_none()),
            midr: data.metadata.midr(first.cpu),
            counter_bits: None,
            time: data.metadata.time,
        };
        let Some(stream) = dispatcher.add_stream(setup) else {
            return false;
        };
        let backlog = dispatcher.stream(stream).backlog();
        for chunk in chunks {
            backlog.push(
                chunk.header.offset,
                Chunk::File(data.file.clone(), chunk.data.clone()),
            );
        }
    }
    !buffers.is_empty()
}

/// Finds what only later records tell: who ran before a CPU's first switch, where the AUX data breaks off, and since
/// when records were lost.
fn look_ahead(data: &PerfData, pipeline: &mut Pipeline) {
    let mut last_times = Map::<Option<CpuId>, u64>::default();
    let mut switched = Set::default();
    let mut gaps = Vec::new();
    data.for_each_record(|record| {
        let event = pipeline.events.index_of(record.bytes);
        let event = event.filter(|_| record.kind < kind::FIRST)?;
        let attr = &pipeline.events.events[event].attr;
        let cpu = record::cpu(attr, record.bytes);
        let time = record::time(attr, record.bytes).unwrap_or(0);
        let mut time_before = 0;
        if last_times.len() < MAX_BUFFERS {
            time_before = last_times.insert(cpu, time).unwrap_or(0);
        }
        match (record::parse(attr, record.bytes), cpu) {
            (Some(Record::Lost(_)), _) if gaps.len() < MAX_GAPS => gaps.push(time_before..time),
            (Some(Record::Switch { before, .. }), Some(cpu))
                if switched.len() < MAX_BUFFERS && switched.insert(cpu) =>
            {
                for stream in pipeline.dispatcher.streams_of(cpu) {
                    stream.switch_to(before);
                }
            }
            (
                Some(Record::Aux {
                    offset,
                    size,
                    flags,
                }),
                Some(cpu),
            ) if flags & u64::from(PERF_AUX_FLAG_PARTIAL) != 0 => {
                for stream in pipeline.dispatcher.streams_of(cpu) {
                    stream.backlog().break_at(offset.saturating_add(size));
                }
            }
            _ => {}
        }
        Some(time)
    });
    // In this order each is added at the end of the dispatcher's list.
    gaps.sort_unstable_by_key(|gap| Reverse(gap.start));
    for gap in gaps {
        pipeline.dispatcher.note_gap(gap);
    }
}

/// Feeds every record to the pipeline, and returns the time from the first to the last.
fn feed(data: &PerfData, pipeline: &mut Pipeline, tasks: &mut Tasks) -> Duration {
    let mut first_time = u64::MAX;
    let mut last_round_end = 0;
    data.for_each_record(|record| match record.kind {
        // Once perf has gone round all rings again, nothing older than the end of the round before can come.
        kind::FINISHED_ROUND => {
            pipeline.release(last_round_end, Untimed::Wait, tasks);
            last_round_end = pipeline.latest();
            None
        }
        ..kind::FIRST => {
            let time = pipeline.push(record.bytes, tasks)?;
            first_time = first_time.min(time);
            Some(time)
        }
        _ => None,
    });
    pipeline.release(u64::MAX, Untimed::Count, tasks);
    pipeline.dispatcher.end_streams();
    Duration::from_nanos(pipeline.latest().saturating_sub(first_time))
}

/// Leaves out the runs without samples, unless all are. The first that stays takes over their drops.
fn without_empty_runs(runs: Vec<RecordedRun>) -> Vec<RecordedRun> {
    let (mut kept, mut empty): (Vec<_>, Vec<_>) = runs
        .into_iter()
        .partition(|one| one.run.finished.samples > 0);
    if kept.is_empty() && !empty.is_empty() {
        kept.push(empty.remove(0));
    }
    for one in empty {
        kept[0]
            .run
            .finished
            .dropped
            .merge(&one.run.finished.dropped);
    }
    kept
}

/// A run for each event, or set of tracepoints, that has samples.
pub fn replay(
    data: &PerfData,
    tree: &Arc<Tree>,
    store: &ModuleStore,
    settings: &dyn Fn(SessionKind) -> Session,
    cachelines: Option<&CacheLines>,
) -> Vec<RecordedRun> {
    let recorded = Recorded {
        metadata: &data.metadata,
        store,
        run_memory: RECORDING_MEMORY,
        settings,
    };
    let found = recorded.samplers();
    let names: Vec<_> = found.iter().map(|one| one.name.clone()).collect();
    let kinds: Vec<_> = found.iter().map(|one| one.sampler.kind).collect();
    // All runs share the tasks, and so the first one's `processes` and `cpus`.
    let first_kind = kinds.first().map(|kind| kind.word()).unwrap_or_default();
    let mut tasks = new_tasks(tree, &settings(first_kind));
    let mut pipeline = new_pipeline(&data.metadata, found);
    if let Some(cachelines) = cachelines {
        pipeline.dispatcher.watch_cachelines(cachelines);
    }
    let has_streams = add_streams(data, &mut pipeline.dispatcher);
    if has_streams || kinds.iter().any(|kind| kind.needs().every_record) {
        look_ahead(data, &mut pipeline);
    }
    let duration = feed(data, &mut pipeline, &mut tasks);
    let mut runs = Vec::new();
    let ended = pipeline.dispatcher.end_runs(None, 0, &mut tasks);
    for ((mut run, name), kind) in ended.into_iter().zip(names).zip(kinds) {
        run.finished.time.start = SystemTime::now();
        run.finished.time.duration = duration;
        for warning in &data.warnings {
            run.finished
                .problems
                .push(Problem::degraded(warning, "record it again"));
        }
        runs.push(RecordedRun {
            name,
            kind: kind.word(),
            run,
        });
    }
    without_empty_runs(runs)
}
