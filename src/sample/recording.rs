//! Reads a perf.data file, in file or pipe format, into the pipeline. Neither records nor AUX data are held whole.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use perf_event_open_sys::bindings::*;

use super::cachelines::CacheLines;
use super::kinds::Recorded;
use super::pipeline::{Events, Pipeline};
use super::run::Run;
use super::tasks::Tasks;
use super::trace::{Chunk, Trace};
use crate::config::{Session, SessionKind};
use crate::decode::perf_file::{self, AuxTrace, MAGIC, Metadata, PIPE_HEADER_LEN, feature, kind};
use crate::decode::record::{self, HEADER_LEN, Record};
use crate::decode::spe_access::Dialect;
use crate::decode::{Reader, Words};
use crate::host::Tree;
use crate::model::{CpuId, Map, Problem};
use crate::symbols::RecordedKernel;

const FILE_HEADER_LEN: u64 = 104;
const MAX_SECTION: u64 = 64 << 20;
const MAX_BUFFERS: usize = 4096;
const MAX_CHUNKS: usize = 4 << 20;

pub struct Recording {
    file: Arc<File>,
    data: Range<u64>,
    pub metadata: Metadata,
    /// What is wrong with the file, though some of it can be read.
    pub warnings: Vec<String>,
    /// Each AUXTRACE record, with the place of its data in the file.
    chunks: Vec<(AuxTrace, Range<u64>)>,
}

fn section(file: &File, offset: u64, len: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![
        0;
        Some(len).filter(
            |len| *len <= MAX_SECTION && *len <= file.metadata().map_or(0, |file| file.len())
        )? as usize
    ];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}

/// Hands over each record of a range with the place of the payload after it. An error is the offset of the damage.
fn walk(
    mut file: &File,
    data: Range<u64>,
    mut each: impl FnMut(u32, &[u8], Range<u64>),
) -> Result<(), u64> {
    let mut at = file
        .seek(SeekFrom::Start(data.start))
        .map_err(|_| data.start)?;
    let (mut reader, mut record) = (BufReader::with_capacity(32 << 10, file), vec![0; 1 << 16]);
    while at < data.end {
        reader
            .read_exact(&mut record[..HEADER_LEN])
            .map_err(|_| at)?;
        let (kind, size) = record::header(&record)
            .filter(|header| header.1 >= HEADER_LEN && (1..128).contains(&header.0))
            .ok_or(at)?;
        reader
            .read_exact(&mut record[HEADER_LEN..size])
            .map_err(|_| at)?;
        let (start, len) = (
            at + size as u64,
            perf_file::payload_len(&record[..size]).ok_or(at)?,
        );
        each(
            kind,
            &record[..size],
            start..start.saturating_add(len).min(data.end).max(start),
        );
        if len > 0 {
            (len <= data.end.saturating_sub(start) && reader.seek_relative(len as i64).is_ok())
                .then_some(())
                .ok_or(at)?;
        }
        at = start + len;
    }
    Ok(())
}

impl Recording {
    /// `-` is standard input. A pipe is spooled to a temporary file, since a recording is read more than once.
    pub fn open(path: &Path) -> Result<Self, String> {
        let spool = |mut source: Box<dyn Read>| {
            let (mut file, mut magic) = (tempfile::tempfile()?, Vec::new());
            source
                .by_ref()
                .take(MAGIC.len() as u64)
                .read_to_end(&mut magic)?;
            io::copy(
                &mut magic.chain(source.take(if magic == MAGIC { u64::MAX } else { 0 })),
                &mut file,
            )
            .map(|_| file)
        };
        let open = || match path.to_str() {
            Some("-") => spool(Box::new(io::stdin())),
            _ => File::open(path).and_then(|file| {
                if file.metadata()?.is_file() {
                    Ok(file)
                } else {
                    spool(Box::new(file))
                }
            }),
        };
        Self::read(open().map_err(|error| error.to_string())?)
    }

    pub fn read(file: File) -> Result<Self, String> {
        let len = file.metadata().map_err(|error| error.to_string())?.len();
        let header = section(&file, 0, len.min(FILE_HEADER_LEN)).unwrap_or_default();
        if header.starts_with(b"2ELIFREP") {
            return Err("the recording is of a big-endian machine, which is not supported".into());
        }
        let words = Words::new(
            header
                .strip_prefix(MAGIC)
                .ok_or("not a perf.data file: it lacks PERFILE2 at offset 0")?,
        );
        let (metadata, warnings, chunks) = Default::default();
        let mut recording = Self {
            file: Arc::new(file),
            data: PIPE_HEADER_LEN..len,
            metadata,
            warnings,
            chunks,
        };
        if words.get(0) != Some(PIPE_HEADER_LEN) {
            recording.read_header(words).ok_or_else(|| {
                format!(
                    "the header or its events are cut or damaged, before offset {}",
                    words.get(4).unwrap_or(len).min(len)
                )
            })?;
        }
        let damage = recording.read_own_records()?;
        if recording.metadata.events.is_empty() {
            return Err(format!(
                "the recording describes no event before offset {}",
                damage.unwrap_or(len)
            ));
        }
        recording.warnings.extend(damage.map(|offset| {
            format!(
                "the recording is cut or damaged at offset {offset}; only what lies before was read"
            )
        }));
        Ok(recording)
    }

    fn read_header(&mut self, words: Words) -> Option<()> {
        let [attr_size, attrs, attrs_len, start, len] =
            [1, 2, 3, 4, 5].map(|index| words.get(index));
        let mut id_bytes = 0;
        for entry in section(&self.file, attrs?, attrs_len?)?.chunks_exact(
            usize::try_from(attr_size?)
                .ok()
                .filter(|size| *size >= 80)?,
        ) {
            let place = &mut Reader::at(entry, entry.len() - 16);
            let ids = section(&self.file, place.u64()?, place.u64()?)?;
            id_bytes = Some(id_bytes + ids.len() as u64).filter(|bytes| *bytes <= MAX_SECTION)?;
            self.metadata
                .add_event(perf_file::attr(entry)?, Words::new(&ids))?;
        }
        let (start, end, file_end) = (start?, start?.checked_add(len?)?, self.data.end);
        // A perf that was killed never wrote the length of its data, nor the features after it.
        self.data = start..if end == start { file_end } else { end };
        let features = words.get(8).filter(|_| end > start).unwrap_or(0);
        let mut damaged = None;
        for (index, id) in (0..)
            .zip((0..64).filter(|id| features >> id & 1 == 1))
            .filter(|(_, id)| feature::READ.contains(id))
        {
            let place = section(&self.file, end.saturating_add(16 * index), 16).unwrap_or_default();
            let bytes = Words::new(&place)
                .get(0)
                .zip(Words::new(&place).get(1))
                .and_then(|(offset, len)| section(&self.file, offset, len));
            if bytes
                .and_then(|bytes| self.metadata.add_feature(id, &bytes))
                .is_none()
            {
                damaged.get_or_insert(end.saturating_add(16 * index));
            }
        }
        self.warnings.extend(damaged.map(|offset| {
            format!("the description of the recording is cut or damaged at offset {offset}")
        }));
        Some(())
    }

    /// Takes in perf's own records, wherever they lie. Returns the offset of any damage.
    fn read_own_records(&mut self) -> Result<Option<u64>, String> {
        let (mut compressed, mut damage) = (false, None);
        let walked = walk(&self.file, self.data.clone(), |kind, record, payload| {
            let sound = match kind {
                ..kind::FIRST => Some(()),
                kind::COMPRESSED | kind::COMPRESSED2 => {
                    compressed = true;
                    Some(())
                }
                kind::AUXTRACE => AuxTrace::parse(record)
                    .filter(|_| self.chunks.len() < MAX_CHUNKS)
                    .map(|aux| self.chunks.push((aux, payload.clone()))),
                kind::TRACING_DATA => {
                    section(&self.file, payload.start, payload.end - payload.start)
                        .and_then(|bytes| self.metadata.add_feature(feature::TRACING_DATA, &bytes))
                }
                _ => self.metadata.add_record(record),
            };
            if sound.is_none() {
                damage.get_or_insert(payload.start - record.len() as u64);
            }
        });
        if compressed {
            return Err("the recording is compressed; record it without -z".into());
        }
        if self
            .metadata
            .aux_kind
            .is_some_and(|kind| kind != Metadata::AUX_SPE)
        {
            self.warnings
                .push("the recording's AUX data is not Arm SPE, and was not read".into());
        }
        self.warnings
            .extend(damage.map(|offset| format!("the record at offset {offset} is damaged")));
        Ok(walked.err())
    }

    fn traces(&self, events: &Events) -> Vec<Trace> {
        let spe = events
            .all
            .iter()
            .find(|(attr, _)| self.metadata.spe_pmus.contains(&attr.pmu));
        let (Some((lane, _)), mut traces) = (spe.and_then(|event| event.1.first()), Map::default())
        else {
            return Vec::new();
        };
        for (aux, place) in &self.chunks {
            if traces.len() < MAX_BUFFERS || traces.contains_key(&aux.index) {
                let trace = traces.entry(aux.index).or_insert_with(|| {
                    let mut trace = Trace::new(
                        aux.cpu,
                        *lane,
                        Dialect::new(self.metadata.midr(aux.cpu), None),
                        self.metadata.time,
                    );
                    trace.thread = aux.tid.filter(|_| aux.cpu.is_none());
                    trace
                });
                trace.push(
                    aux.offset,
                    Chunk::File(self.file.clone(), place.start, place.end - place.start),
                );
            }
        }
        let mut traces: Vec<_> = traces.into_values().collect();
        traces.sort_by_key(|trace| trace.cpu);
        traces
    }

    /// Finds what only later records tell: who ran before a CPU's first switch, and since when records were lost.
    fn look_ahead(&self, pipeline: &mut Pipeline) {
        let (mut last, mut switched, mut gaps) =
            (Map::<Option<CpuId>, u64>::default(), Vec::new(), Vec::new());
        let _ = walk(&self.file, self.data.clone(), |kind, bytes, _| {
            let Some((_, attr)) = pipeline.events.of(bytes).filter(|_| kind < kind::FIRST) else {
                return;
            };
            let (cpu, time) = (
                record::cpu(attr, bytes),
                record::time(attr, bytes).unwrap_or(0),
            );
            let since = if last.len() < MAX_BUFFERS {
                last.insert(cpu, time).unwrap_or(0)
            } else {
                0
            };
            let traces = pipeline
                .state
                .traces
                .iter_mut()
                .filter(|trace| trace.cpu == cpu && cpu.is_some());
            match record::parse(attr, bytes) {
                Some(Record::Lost(_)) if gaps.len() < MAX_CHUNKS => gaps.push((since, time)),
                Some(Record::Switch { before, .. })
                    if !switched.contains(&cpu) && switched.len() < MAX_BUFFERS =>
                {
                    switched.push(cpu);
                    traces.for_each(|trace| trace.running = before);
                }
                Some(Record::Aux {
                    offset,
                    size,
                    flags,
                }) if flags & u64::from(PERF_AUX_FLAG_PARTIAL) != 0 => {
                    traces.for_each(|trace| trace.break_at(offset.saturating_add(size)));
                }
                _ => {}
            }
        });
        gaps.sort_unstable_by(|a, b| b.cmp(a));
        gaps.into_iter()
            .for_each(|(from, until)| pipeline.state.gap(from, until));
    }

    /// A run for each event, or set of tracepoints, that has samples, with its name.
    pub fn replay(
        &self,
        tree: Arc<Tree>,
        settings: &dyn Fn(SessionKind) -> Session,
        lines: Option<&CacheLines>,
    ) -> Vec<(String, Run)> {
        let metadata = &self.metadata;
        let mut events = Events {
            all: metadata
                .events
                .iter()
                .map(|event| (event.attr, Vec::new()))
                .collect(),
            ids: metadata.ids.clone(),
            sole: None,
        };
        let (mut names, mut lanes) = (Vec::new(), Vec::new());
        for (name, lane, own) in (Recorded { metadata, settings }).lanes() {
            own.into_iter()
                .enumerate()
                .for_each(|(role, event)| events.all[event].1.push((lanes.len(), role)));
            names.push(name);
            lanes.push(lane);
        }
        let (kind, paired) = (
            lanes.first().map(|lane| lane.style.kind),
            lanes
                .iter()
                .any(|lane| lane.style.mechanism == "tracepoint"),
        );
        let mut pipeline = Pipeline::new(
            Tasks::new(None, tree, &settings(kind.unwrap_or_default())),
            lanes,
        );
        (pipeline.state.traces, pipeline.state.build_ids) =
            (self.traces(&events), metadata.build_ids.clone());
        pipeline.events = events;
        let build_id = metadata
            .build_ids
            .get(Path::new("[kernel.kallsyms]"))
            .cloned();
        pipeline.state.kernel = Some(RecordedKernel {
            build_id,
            release: metadata.release.clone(),
            anchor: None,
        });
        lines.inspect(|lines| pipeline.watch_cachelines(lines));
        if paired || !pipeline.state.traces.is_empty() {
            self.look_ahead(&mut pipeline);
        }
        // Once perf has gone round all rings again, nothing older than the end of the round before can come.
        let (mut round_end, mut first) = (0, u64::MAX);
        let _ = walk(&self.file, self.data.clone(), |kind, bytes, _| match kind {
            kind::FINISHED_ROUND => {
                pipeline.release(std::mem::replace(&mut round_end, pipeline.latest()), false)
            }
            ..kind::FIRST => first = first.min(pipeline.push(bytes).unwrap_or(u64::MAX)),
            _ => {}
        });
        pipeline.release(u64::MAX, true);
        let duration = Duration::from_nanos(pipeline.latest().saturating_sub(first));
        let mut runs: Vec<_> = names
            .into_iter()
            .zip(pipeline.harvest(None, true))
            .collect();
        let kept = runs
            .iter()
            .position(|(_, run)| run.tally.samples > 0)
            .unwrap_or(0);
        runs.rotate_left(kept);
        for (_, empty) in runs
            .extract_if(1.min(runs.len()).., |(_, run)| run.tally.samples == 0)
            .collect::<Vec<_>>()
        {
            empty
                .tally
                .dropped
                .into_iter()
                .for_each(|(reason, count)| runs[0].1.tally.drop(reason, count));
        }
        for (_, run) in &mut runs {
            run.duration = duration;
            run.problems.extend(
                self.warnings
                    .iter()
                    .map(|warning| Problem::degraded(warning, "record it again")),
            );
        }
        runs
    }
}
