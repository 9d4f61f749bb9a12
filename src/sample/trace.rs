//! One CPU's SPE stream, decoded as far as the records that say who ran, and with what code, have come.

use std::collections::VecDeque;
use std::fs::File;
use std::num::NonZero;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::kinds::{Sink, memory};
use super::leaves::LeafId;
use crate::decode::TimeConversion;
use crate::decode::record::{CpuMode, Task};
use crate::decode::spe::{Decoder, Field, Record};
use crate::decode::spe_access::Dialect;
use crate::model::{CpuId, Pid};

/// How much of a recording's stream is in memory at once.
const WINDOW: u64 = 64 << 10;
/// Records are decoded this many at once, so that a word has a bit for each.
const BATCH: usize = u64::BITS as usize;

pub enum Chunk {
    Bytes(Vec<u8>),
    /// An offset and a length.
    File(Arc<File>, u64, u64),
}

/// The bytes of a stream that are still to be decoded.
#[derive(Default)]
struct Backlog {
    /// Each with its position in the stream.
    chunks: VecDeque<(u64, Chunk)>,
    /// Positions at which the hardware broke off in mid-record.
    breaks: VecDeque<u64>,
    buffer: Vec<u8>,
    /// The part of the buffer that is being decoded.
    range: std::ops::Range<usize>,
    /// The position of the buffer's start.
    position: u64,
}

impl Backlog {
    fn load(&mut self, decoder: &mut Decoder) -> Option<()> {
        let (position, chunk) = self.chunks.pop_front()?;
        if position > self.position.saturating_add(self.buffer.len() as u64) {
            decoder.restart(position);
        }
        match chunk {
            Chunk::Bytes(bytes) => self.buffer = bytes,
            Chunk::File(file, offset, len) => {
                if len > WINDOW {
                    self.chunks.push_front((
                        position.saturating_add(WINDOW),
                        Chunk::File(file.clone(), offset + WINDOW, len - WINDOW),
                    ));
                }
                self.buffer.resize(len.min(WINDOW) as usize, 0);
                if file.read_exact_at(&mut self.buffer, offset).is_err() {
                    self.buffer.clear();
                }
            }
        }
        (self.position, self.range) = (position, 0..0);
        Some(())
    }

    /// Moves on to the next stretch without a break in it. `None` if there is none yet.
    fn advance(&mut self, decoder: &mut Decoder) -> Option<()> {
        if self.range.end == self.buffer.len() {
            self.load(decoder)?;
        }
        let here = self.position.saturating_add(self.range.end as u64);
        while self.breaks.pop_front_if(|at| *at <= here).is_some() {
            decoder.restart(here);
        }
        let until = self
            .breaks
            .front()
            .map_or(u64::MAX, |at| at - self.position);
        self.range = self.range.end..until.min(self.buffer.len() as u64) as usize;
        Some(())
    }
}

/// Counts a batch of one thread. Its records are of few sorts, and each sort is interpreted once.
fn count(records: &[Record], dialect: &Dialect, task: Option<Task>, leaf: LeafId, sink: &mut Sink) {
    let (mut sorts, mut cells) = ([0; BATCH], [0; BATCH]);
    for ((record, sort), cell) in records.iter().zip(&mut sorts).zip(&mut cells) {
        let spot = sink.tasks.spot(
            task,
            if record.in_kernel() {
                CpuMode::Kernel
            } else {
                CpuMode::User
            },
            record.pc(),
        );
        (*sort, *cell) = (Dialect::sort(record), sink.tally.cell(leaf, &[spot]));
        if let Some(lines) = &mut sink.tally.cachelines {
            lines.add(
                task.map_or(0, |task| task.pid),
                spot,
                &dialect.access(record),
            );
        }
    }
    let mut left = u64::MAX >> (BATCH - records.len());
    while let Some(first) = ones(left).next() {
        // The product gathers the lowest bits of eight bytes in its highest byte.
        let same = sorts.map(|sort| u8::from(sort == sorts[first]));
        let gather =
            |eight: &[u8; 8]| u64::from_le_bytes(*eight).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        let alike = left
            & same
                .as_chunks()
                .0
                .iter()
                .rev()
                .fold(0, |alike, eight| alike << 8 | gather(eight));
        left &= !alike;
        let each =
            ones(alike).map(|index| (cells[index], records[index].get(Field::Total).unwrap_or(0)));
        memory::count(sink.tally, leaf, &dialect.access(&records[first]), each);
    }
}

/// The places of the bits that are set.
fn ones(mut bits: u64) -> impl Iterator<Item = usize> + Clone {
    std::iter::from_fn(move || {
        let place = NonZero::new(bits)?.trailing_zeros();
        bits &= bits - 1;
        Some(place as usize)
    })
}

pub struct Trace {
    pub cpu: Option<CpuId>,
    /// The index of the lane that it feeds.
    pub lane: usize,
    /// Who holds the CPU, by the switch records so far.
    pub running: Option<Task>,
    /// The one thread that the stream follows, if it does.
    pub thread: Option<Pid>,
    /// Whether records name their thread themselves.
    pub has_context: bool,
    dialect: Dialect,
    time: Option<TimeConversion>,
    decoder: Decoder,
    backlog: Backlog,
    /// The last batch, and the part of it that is not yet counted.
    records: Vec<Record>,
    waiting: std::ops::Range<usize>,
}

impl Trace {
    pub fn new(
        cpu: Option<CpuId>,
        lane: usize,
        dialect: Dialect,
        time: Option<TimeConversion>,
    ) -> Self {
        let (running, thread, has_context, decoder, backlog, waiting) = Default::default();
        let records = vec![Record::default(); BATCH];
        Self {
            cpu,
            lane,
            running,
            thread,
            has_context,
            dialect,
            time,
            decoder,
            backlog,
            records,
            waiting,
        }
    }

    pub fn push(&mut self, position: u64, chunk: Chunk) {
        self.backlog.chunks.push_back((position, chunk));
    }

    /// Notes a break before the bytes around it are pushed.
    pub fn break_at(&mut self, position: u64) {
        self.backlog.breaks.push_back(position);
    }

    /// Counts the records before a time. Those that have none wait until `timeless` is set.
    pub fn advance(&mut self, until: u64, timeless: bool, sink: &mut Sink) {
        let conversion = self.time;
        let time = |record: &Record| {
            Some(
                conversion?
                    .nanoseconds(record.get(Field::Time)?)
                    .min(u64::MAX - 1),
            )
        };
        while !self.waiting.is_empty() || self.decode().is_some() {
            let waiting = &self.records[self.waiting.clone()];
            let (context, timed) = (waiting[0].get(Field::Context), time(&waiting[0]).is_some());
            let alike = |record: &&Record| {
                record.get(Field::Context) == context
                    && time(record).map_or(timeless && !timed, |at| timed && at < until)
            };
            let due = &waiting[..waiting.iter().take_while(alike).count()];
            if due.is_empty() {
                return;
            }
            self.waiting.start += due.len();
            let context = context.map(|tid| tid as Pid).or(self.thread);
            self.has_context |= context.is_some();
            // Without a time, a record cannot be placed between two switches.
            let task = context
                .map(|tid| sink.tasks.task(tid))
                .or(self.running.filter(|_| timed));
            let idle = sink.skip_idle && task.is_some_and(|task| task.tid == 0);
            let Some(leaf) = sink.tasks.leaf(task, None, self.cpu).filter(|_| !idle) else {
                continue;
            };
            count(due, &self.dialect, task, leaf, sink);
        }
    }

    /// Decodes the next batch. `None` if no whole record has come.
    fn decode(&mut self) -> Option<()> {
        loop {
            let mut bytes = &self.backlog.buffer[self.backlog.range.clone()];
            self.waiting = 0..self.decoder.fill(&mut bytes, &mut self.records);
            self.backlog.range.start = self.backlog.range.end - bytes.len();
            if !self.waiting.is_empty() {
                return Some(());
            }
            self.backlog.advance(&mut self.decoder)?;
        }
    }

    /// The records that were dropped since the last call. At the stream's `end`, an unfinished one is among them.
    pub fn take_damaged(&mut self, end: bool) -> u64 {
        if end {
            self.decoder.restart(0);
        }
        std::mem::take(&mut self.decoder.damaged)
    }
}
