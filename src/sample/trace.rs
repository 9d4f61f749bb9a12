//! One CPU's SPE stream, decoded as far as the records that say who ran, and with what code, have come.

use std::collections::VecDeque;
use std::fs::File;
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
        let until = self.breaks.front().map_or(u64::MAX, |at| at - self.position);
        self.range = self.range.end..until.min(self.buffer.len() as u64) as usize;
        Some(())
    }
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
    /// A record that is not yet due, with its time.
    held: Option<(u64, Record)>,
}

impl Trace {
    pub fn new(cpu: Option<CpuId>, lane: usize, dialect: Dialect, time: Option<TimeConversion>) -> Self {
        let (decoder, backlog) = Default::default();
        Self { cpu, lane, running: None, thread: None, has_context: false, dialect, time, decoder, backlog, held: None }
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
        let due = |time| if time == u64::MAX { timeless } else { time < until };
        if self.held.as_ref().is_some_and(|held| !due(held.0)) {
            return;
        }
        let mut owner: Option<(Option<Pid>, Option<Task>, Option<LeafId>)> = None;
        let (dialect, running, thread, cpu, has_context) =
            (&self.dialect, self.running, self.thread, self.cpu, &mut self.has_context);
        let mut count = |time: u64, record: &Record| {
            let context = record.get(Field::Context).map(|tid| tid as Pid).or(thread);
            // Without a time, a record cannot be placed between two switches.
            let running = running.filter(|_| time != u64::MAX);
            let tid = context.or(running.map(|task| task.tid));
            owner.take_if(|owner| owner.0 != tid);
            let (_, task, leaf) = *owner.get_or_insert_with(|| {
                *has_context |= context.is_some();
                let task = context.map(|tid| sink.tasks.task(tid)).or(running);
                (tid, task, sink.tasks.leaf(task, None, cpu).filter(|_| !(sink.skip_idle && tid == Some(0))))
            });
            if let Some(leaf) = leaf {
                let spot = sink.tasks.spot(
                    task,
                    if record.in_kernel() { CpuMode::Kernel } else { CpuMode::User },
                    record.pc(),
                );
                memory::count(sink.tally, leaf, task.map_or(0, |task| task.pid), &[spot], &dialect.access(record));
            }
        };
        if let Some((time, record)) = self.held.take() {
            count(time, &record);
        }
        loop {
            let mut bytes = &self.backlog.buffer[self.backlog.range.clone()];
            while let Some(record) = self.decoder.next(&mut bytes) {
                let time = self
                    .time
                    .as_ref()
                    .zip(record.get(Field::Time))
                    .map_or(u64::MAX, |(time, ticks)| time.nanoseconds(ticks));
                if !due(time) {
                    self.held = Some((time, record));
                    break;
                }
                count(time, &record);
            }
            self.backlog.range.start = self.backlog.range.end - bytes.len();
            if self.held.is_some() || self.backlog.advance(&mut self.decoder).is_none() {
                return;
            }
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
