//! The bytes that the hardware writes to one AUX buffer, and what a kind must offer to read them.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::decoder::Sink;
use crate::decode::TimeConversion;
use crate::decode::record::Task;
use crate::model::{CpuId, Pid};

/// How much of a recording's stream is in memory at once.
const WINDOW: u64 = 64 << 10;

/// What is known of the buffer that a stream comes from.
#[derive(Clone, Copy)]
pub struct AuxSetup {
    pub cpu: Option<CpuId>,
    /// The one thread that the buffer follows, if it does.
    pub thread: Option<Pid>,
    /// The id register of an Arm CPU, which says what its model's own fields mean.
    pub midr: Option<u64>,
    pub counter_bits: Option<u64>,
    pub time: Option<TimeConversion>,
}

/// What becomes of the records that have no time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Untimed {
    /// They wait, since records of their mappings may still come.
    Wait,
    Count,
}

pub trait AuxStream {
    /// Where its bytes are queued.
    fn backlog(&mut self) -> &mut Backlog;

    /// Notes who holds the CPU from now on.
    fn switch_to(&mut self, task: Option<Task>);

    /// Whether its records name their threads, so that records of switches are not needed.
    fn names_threads(&self) -> bool;

    /// Counts the records before a time.
    fn advance(&mut self, until: u64, untimed: Untimed, sink: &mut Sink);

    /// Notes that no more bytes will come, so that an unfinished record is a damaged one.
    fn end(&mut self);

    /// The records that were dropped since the last call.
    fn take_damaged(&mut self) -> u64;
}

pub enum Chunk {
    Bytes(Vec<u8>),
    /// A range of a recording's bytes.
    File(Arc<File>, Range<u64>),
}

/// How a stretch of bytes follows on the one before.
pub enum Stretch {
    Continues,
    /// Bytes are missing before it. It begins at this position of the stream.
    AfterBreak(u64),
}

/// The bytes of a stream that are still to be decoded.
#[derive(Default)]
pub struct Backlog {
    /// Each with its position in the stream.
    chunks: VecDeque<(u64, Chunk)>,
    /// Positions at which the hardware broke off in mid-record.
    breaks: VecDeque<u64>,
    buffer: Vec<u8>,
    /// The position of the buffer's start.
    position: u64,
    /// The part of the buffer that is being decoded.
    stretch: Range<usize>,
}

impl Backlog {
    pub fn push(&mut self, position: u64, chunk: Chunk) {
        self.chunks.push_back((position, chunk));
    }

    /// Notes a break, before the bytes around it are pushed.
    pub fn break_at(&mut self, position: u64) {
        self.breaks.push_back(position);
    }

    /// What is left of the current stretch.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.buffer[self.stretch.clone()]
    }

    /// Consumes all but the last `left` bytes of the current stretch.
    #[inline]
    pub fn leave(&mut self, left: usize) {
        self.stretch.start = self.stretch.end - left;
    }

    /// Moves on to the next stretch without a break in it. `None` if there is none yet.
    pub fn next_stretch(&mut self) -> Option<Stretch> {
        let mut stretch = Stretch::Continues;
        if self.stretch.end == self.buffer.len() {
            stretch = self.load()?;
        }
        let here = self.position.saturating_add(self.stretch.end as u64);
        while self.breaks.pop_front_if(|at| *at <= here).is_some() {
            stretch = Stretch::AfterBreak(here);
        }
        let next_break = self
            .breaks
            .front()
            .map_or(u64::MAX, |at| at - self.position);
        self.stretch = self.stretch.end..next_break.min(self.buffer.len() as u64) as usize;
        Some(stretch)
    }

    fn load(&mut self) -> Option<Stretch> {
        let (position, chunk) = self.chunks.pop_front()?;
        let expected = self.position.saturating_add(self.buffer.len() as u64);
        match chunk {
            Chunk::Bytes(bytes) => self.buffer = bytes,
            Chunk::File(file, range) => {
                let len = range.end - range.start;
                self.buffer.resize(len.min(WINDOW) as usize, 0);
                if file.read_exact_at(&mut self.buffer, range.start).is_err() {
                    self.buffer.clear();
                }
                if len > WINDOW {
                    let rest = Chunk::File(file, range.start + WINDOW..range.end);
                    self.chunks
                        .push_front((position.saturating_add(WINDOW), rest));
                }
            }
        }
        self.position = position;
        self.stretch = 0..0;
        if position > expected {
            Some(Stretch::AfterBreak(position))
        } else {
            Some(Stretch::Continues)
        }
    }
}
