//! Applies records that are in time order: samples go to the decoders, and the others to the tasks.

use std::ops::Range;
use std::path::PathBuf;

use perf_event_open_sys::bindings::{
    PERF_AUX_FLAG_COLLISION, PERF_AUX_FLAG_PARTIAL, PERF_AUX_FLAG_TRUNCATED, PERF_SAMPLE_STACK_USER,
};

use super::{Change, KnownEvent, MIGRATION, MigrationFields, Reader};
use crate::decode::record::{self, CpuMode, Record, Sample};
use crate::model::{CpuId, FileId, Map, Mapping, Pid};
use crate::runtimes::Urgency;
use crate::sample::aux_stream::{AuxSetup, AuxStream, Untimed};
use crate::sample::cachelines::CacheLines;
use crate::sample::decoder::{Decoder, Postponed, Sampler, Sink, TaskZero};
use crate::sample::naming::UnnamedRun;
use crate::sample::pairs::TracedCpus;
use crate::sample::tally::Tally;
use crate::symbols::RecordedKernel;
use crate::tasks::Tasks;

const AUX_FLAG_REASONS: [(u32, &str); 3] = [
    (PERF_AUX_FLAG_TRUNCATED, "aux_truncated"),
    (PERF_AUX_FLAG_PARTIAL, "aux_partial"),
    (PERF_AUX_FLAG_COLLISION, "aux_collision"),
];

/// What a recording says of its files and its kernel.
pub struct RecordingFacts {
    pub build_ids: Map<PathBuf, Vec<u8>>,
    pub kernel: RecordedKernel,
}

struct Counting {
    sampler: Sampler,
    tally: Tally,
}

struct Stream {
    cpu: Option<CpuId>,
    /// The index of the sampler that it feeds.
    sampler: usize,
    reader: Box<dyn AuxStream>,
}

pub struct Dispatcher {
    pub task_zero: TaskZero,
    /// `None` for live records.
    pub recording: Option<RecordingFacts>,
    pub traced_cpus: TracedCpus,
    pub migration_fields: Option<MigrationFields>,
    /// The last to come is the first.
    pub(super) changes: Vec<(u64, Change)>,
    samplers: Vec<Counting>,
    streams: Vec<Stream>,
    /// Spans of time in which some CPU lost records. The last to start is the first.
    coming_gaps: Vec<Range<u64>>,
    /// The end of the gaps that have begun.
    gap_end: u64,
    kernel_changed: bool,
    /// The time of the last record.
    now: u64,
}

impl Dispatcher {
    pub fn new(samplers: Vec<Sampler>, run_memory: usize) -> Self {
        let counting = |sampler: Sampler| Counting {
            tally: sampler.new_tally(run_memory),
            sampler,
        };
        Self {
            task_zero: TaskZero::default(),
            recording: None,
            traced_cpus: TracedCpus::default(),
            migration_fields: None,
            changes: Vec::new(),
            samplers: samplers.into_iter().map(counting).collect(),
            streams: Vec::new(),
            coming_gaps: Vec::new(),
            gap_end: 0,
            kernel_changed: false,
            now: 0,
        }
    }

    /// A sampler's decoder, and where it puts what it finds.
    #[inline]
    pub(super) fn decoder<'a>(
        &'a mut self,
        sampler: usize,
        tasks: &'a mut Tasks,
    ) -> (&'a mut dyn Decoder, Sink<'a>) {
        let Counting { sampler, tally } = &mut self.samplers[sampler];
        let sink = Sink {
            tasks,
            tally,
            task_zero: self.task_zero,
            cpus: &self.traced_cpus,
            may_postpone: false,
        };
        (&mut *sampler.decoder, sink)
    }

    /// A live session has only one.
    pub(super) fn first_decoder(&mut self) -> &mut dyn Decoder {
        &mut *self.samplers[0].sampler.decoder
    }

    pub fn urgency(&mut self) -> Urgency {
        self.first_decoder().urgency()
    }

    pub fn watch_cachelines(&mut self, lines: &CacheLines) {
        for counting in &mut self.samplers {
            counting.tally.cachelines = Some(lines.clone());
        }
    }

    /// Adds a stream for the first sampler that reads AUX buffers, and returns its index.
    pub fn add_stream(&mut self, setup: AuxSetup) -> Option<usize> {
        let mut samplers = self.samplers.iter().enumerate();
        let stream = samplers.find_map(|(sampler, counting)| {
            let reader = counting.sampler.decoder.aux_stream(setup)?;
            Some(Stream {
                cpu: setup.cpu,
                sampler,
                reader,
            })
        })?;
        self.streams.push(stream);
        Some(self.streams.len() - 1)
    }

    pub fn stream(&mut self, index: usize) -> &mut dyn AuxStream {
        &mut *self.streams[index].reader
    }

    pub fn streams_of(&mut self, cpu: CpuId) -> impl Iterator<Item = &mut Box<dyn AuxStream>> {
        let of_cpu = self
            .streams
            .iter_mut()
            .filter(move |stream| stream.cpu == Some(cpu));
        of_cpu.map(|stream| &mut stream.reader)
    }

    /// Decodes the AUX streams of one CPU, or of all, up to a time.
    pub(super) fn advance_streams(
        &mut self,
        cpu: Option<CpuId>,
        until: u64,
        untimed: Untimed,
        tasks: &mut Tasks,
    ) {
        for stream in &mut self.streams {
            if cpu.is_none() || stream.cpu == cpu {
                let tally = &mut self.samplers[stream.sampler].tally;
                let mut sink = Sink {
                    tasks,
                    tally,
                    task_zero: self.task_zero,
                    cpus: &self.traced_cpus,
                    may_postpone: false,
                };
                stream.reader.advance(until, untimed, &mut sink);
            }
        }
    }

    /// Notes that some records in a span of time are missing. No pair is matched across it.
    pub fn note_gap(&mut self, gap: Range<u64>) {
        let index = self
            .coming_gaps
            .partition_point(|later| later.start > gap.start);
        self.coming_gaps.insert(index, gap);
    }

    /// What no one event lost is counted for the first sampler, so that it is counted once.
    pub fn count_drop(&mut self, readers: &[Reader], reason: &'static str, count: u64) {
        let index = readers.first().map_or(0, |reader| reader.sampler);
        if let Some(counting) = self.samplers.get_mut(index) {
            counting.tally.dropped.add(reason, count);
        }
    }

    fn forget_open_pairs(&mut self) {
        for Counting { sampler, tally } in &mut self.samplers {
            tally
                .dropped
                .add("open_pairs", sampler.decoder.forget_open_pairs() as u64);
        }
    }

    pub(super) fn apply_now(
        &mut self,
        time: u64,
        event: &KnownEvent,
        bytes: &[u8],
        tasks: &mut Tasks,
    ) {
        let applied = self.apply(time, event, bytes, false, tasks);
        debug_assert_eq!(applied, Ok(()));
    }

    #[inline]
    pub(super) fn apply(
        &mut self,
        time: u64,
        event: &KnownEvent,
        bytes: &[u8],
        may_postpone: bool,
        tasks: &mut Tasks,
    ) -> Result<(), Postponed> {
        self.now = self.now.max(time);
        self.apply_changes(time, tasks);
        while let Some(gap) = self.coming_gaps.pop_if(|gap| gap.start < time) {
            self.gap_end = self.gap_end.max(gap.end);
            self.forget_open_pairs();
        }
        if record::is_sample(bytes) {
            let mut sample = Sample::default();
            if record::read_sample(&event.attr, bytes, &mut sample).is_none() {
                self.count_drop(&event.readers, "damaged_records", 1);
                return Ok(());
            }
            return self.apply_sample(time, &event.readers, &sample, may_postpone, tasks);
        }
        match record::parse(&event.attr, bytes) {
            // Samples with copies of the stack have a ring to themselves, so no record of a task was lost with them.
            Some(Record::Lost(count)) if event.attr.samples(PERF_SAMPLE_STACK_USER) => {
                self.count_drop(&event.readers, "lost_records", count);
            }
            Some(record) => self.apply_side_band(time, &event.readers, record, tasks),
            None => self.count_drop(&event.readers, "damaged_records", 1),
        }
        Ok(())
    }

    /// Only live samples are postponed, and each of those has one reader.
    #[inline]
    fn apply_sample(
        &mut self,
        time: u64,
        readers: &[Reader],
        sample: &Sample,
        may_postpone: bool,
        tasks: &mut Tasks,
    ) -> Result<(), Postponed> {
        for reader in readers {
            let Counting { sampler, tally } = &mut self.samplers[reader.sampler];
            if time < self.gap_end && sampler.kind.needs().every_record {
                tally.dropped.add("open_pairs", 1);
            } else if reader.role == MIGRATION {
                self.apply_migration(sample, tasks);
            } else {
                let (decoder, mut sink) = self.decoder(reader.sampler, tasks);
                sink.may_postpone = may_postpone;
                decoder.sample(reader.role, sample, &mut sink)?;
            }
        }
        Ok(())
    }

    fn apply_side_band(
        &mut self,
        time: u64,
        readers: &[Reader],
        record: Record,
        tasks: &mut Tasks,
    ) {
        if let Record::Mmap { .. } | Record::Comm { .. } | Record::Fork { .. } | Record::Exit(_) =
            record
        {
            // What the streams hold from before this moment is of the tasks as they were.
            self.advance_streams(None, time, Untimed::Wait, tasks);
        }
        match record {
            Record::Mmap { pid, mode, mapping } => self.map(pid, mode, mapping, tasks),
            Record::Comm { task, name, exec } => {
                if exec {
                    tasks.exec(task.pid);
                }
                tasks.rename(task, name);
            }
            Record::Fork { child, parent } => tasks.fork(child, parent),
            Record::Exit(task) => tasks.exit(task),
            Record::Switch {
                cpu: Some(cpu),
                running,
                ..
            } => {
                self.advance_streams(Some(cpu), time, Untimed::Wait, tasks);
                for stream in self.streams_of(cpu) {
                    stream.switch_to(running);
                }
                self.begin_next_tracing(cpu, time);
            }
            Record::Lost(count) => {
                self.count_drop(readers, "lost_records", count);
                tasks.records_lost();
                self.kernel_changed = true;
            }
            Record::LostSamples(count) => self.count_drop(readers, "lost_samples", count),
            Record::Throttle { .. } => self.count_drop(readers, "throttled", 1),
            Record::Aux { flags, .. } => {
                for (flag, reason) in AUX_FLAG_REASONS {
                    if flags & u64::from(flag) != 0 {
                        self.count_drop(readers, reason, 1);
                    }
                }
            }
            Record::Cgroup { id, path } => tasks.tree().learn(id, path),
            Record::KernelSymbol => self.kernel_changed = true,
            Record::Sample(_)
            | Record::Switch { .. }
            | Record::Unthrottle { .. }
            | Record::Other => {}
        }
    }

    fn map(&mut self, pid: Pid, mode: CpuMode, mut mapping: Mapping, tasks: &mut Tasks) {
        match (mode, &mut self.recording) {
            (CpuMode::User, recording) => {
                if !matches!(mapping.file, FileId::Build(_))
                    && let Some(recording) = recording
                    && let Some(build_id) = recording.build_ids.get(&mapping.path)
                {
                    mapping.file = FileId::Build(build_id.clone());
                }
                tasks.map(pid, mapping);
            }
            (CpuMode::Kernel, Some(recording)) => {
                // perf records where the kernel lay as a mapping that is named for one of its symbols.
                let path = mapping.path.to_str().unwrap_or_default();
                if let Some(symbol) = path.strip_prefix("[kernel.kallsyms]") {
                    recording.kernel.anchor = Some((mapping.offset, symbol == "_stext"));
                    if let FileId::Build(build_id) = mapping.file {
                        recording.kernel.build_id = Some(build_id);
                    }
                }
            }
            _ => {}
        }
    }

    /// Notes that no more records will come.
    pub fn end_streams(&mut self) {
        for stream in &mut self.streams {
            stream.reader.end();
        }
    }

    /// Ends each sampler's run at a record time, or else at the last record. The next runs get `run_memory` bytes.
    pub fn end_runs(
        &mut self,
        end: Option<u64>,
        run_memory: usize,
        tasks: &mut Tasks,
    ) -> Vec<UnnamedRun> {
        for stream in &mut self.streams {
            let dropped = &mut self.samplers[stream.sampler].tally.dropped;
            dropped.add("damaged_records", stream.reader.take_damaged());
        }
        let end = end.unwrap_or(self.now);
        for sampler in 0..self.samplers.len() {
            let (decoder, mut sink) = self.decoder(sampler, tasks);
            decoder.end_run(end, &mut sink);
        }
        let mut runs = Vec::new();
        for Counting { sampler, tally } in &mut self.samplers {
            let mut tally = std::mem::replace(tally, sampler.new_tally(run_memory));
            let measures = tally.take_measures(|slot| sampler.decoder.describe(slot));
            let mut run = UnnamedRun::new(sampler.method.clone(), tally, &mut tasks.tables);
            run.finished.measures = measures;
            run.stack_resolver = sampler.decoder.stack_resolver();
            let unwinding = sampler.decoder.unwind_report(tasks);
            if unwinding.has_founded_doubts {
                run.forget_functions_in_doubt();
            }
            run.finished.runtimes = unwinding.runtimes;
            run.assumed_files = unwinding.assumed_files;
            run.finished.add_shortfall(unwinding.shortfall);
            run.kernel_changed = self.kernel_changed;
            run.recorded_kernel = self.recording.as_ref().map(|facts| facts.kernel.clone());
            runs.push(run);
        }
        self.kernel_changed = false;
        let shortfall = tasks.end_run();
        if let Some(first) = runs.first_mut() {
            first.finished.add_shortfall(shortfall);
        }
        if tasks.tables.is_crowded() {
            // The starts that wait for their ends hold ids of the old tables.
            tasks.clear_tables();
            self.forget_open_pairs();
        }
        runs
    }
}
