//! Drains the buffers of a session's events into its pipeline, and notes what they had no room for.

use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{
    PERF_AUX_FLAG_PARTIAL, PERF_AUX_FLAG_TRUNCATED, PERF_RECORD_AUX, PERF_RECORD_LOST,
    PERF_RECORD_SAMPLE, PERF_RECORD_SWITCH_CPU_WIDE,
};

use super::LiveEvents;
use super::rests::Rests;
use crate::decode::record::{self, Record};
use crate::kernel::{Control, monotonic_nanoseconds};
use crate::model::Attr;
use crate::sample::aux_stream::Chunk;
use crate::sample::cpu_events::RecordClock;
use crate::sample::stack_copies::{CopySize, SHORT_COPY};
use crate::sample::wakeups::SampleWakeups;
use crate::tasks::Tasks;

/// How long after taking its time a record may still be unwritten, in nanoseconds.
const LATENESS: u64 = 2_000_000;

/// What one poll found of buffers that had no room. Each time is when the first of them filled up.
#[derive(Default)]
struct Overflow {
    ring: Option<u64>,
    aux: Option<u64>,
}

fn note_earliest(earliest: &mut Option<u64>, time: u64) {
    *earliest = Some(earliest.map_or(time, |other| other.min(time)));
}

/// When the buffers were last drained, by both clocks.
#[derive(Clone, Copy)]
pub(super) struct PollTime {
    pub monotonic: u64,
    pub record: u64,
}

/// When AUX buffers are drained.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Collect {
    Now,
    WhenDue,
}

impl LiveEvents {
    /// Drains every buffer, and sets the time up to which records may be released. Returns the time up to which all
    /// that were written are in the pipeline.
    pub(super) fn drain(&mut self, collect: Collect, tasks: &mut Tasks) -> u64 {
        let mut overflow = Overflow::default();
        let latest_before = self.pipeline.latest();
        // A record that is still unwritten is of a mapping whose call has not returned, and so that no sample is in.
        let wakeups = self.sample_wakeups.as_ref();
        let is_in_a_hurry = wakeups.is_some_and(SampleWakeups::is_in_a_hurry);
        let lateness = if is_in_a_hurry { 0 } else { LATENESS };
        let start = monotonic_nanoseconds();
        let mut has_own_side_bands = false;
        // Whatever is older than the moment between the two rounds has been drained by their end.
        for index in 0..self.cpus.len() {
            if self.drain_side_band(index, tasks) {
                has_own_side_bands = true;
            } else {
                self.drain_ring(index, tasks, &mut overflow);
            }
        }
        // While switches are recorded a CPU may begin or end a rest after any poll, which needs its buffer drained.
        if let Some(pace) = &self.aux_pace
            && collect == Collect::WhenDue
            && self.cpus.iter().all(|cpu| cpu.switches.is_none())
            && !pace.is_due(Instant::now())
        {
            return self.released;
        }
        let between_rounds = match self.clock {
            RecordClock::Monotonic => monotonic_nanoseconds(),
            RecordClock::Perf => self.pipeline.latest(),
        };
        // What a sample weighs depends on the slices, which begin and end in time order too.
        let keeps_order = self.needs.every_record || !matches!(self.rests, Rests::Never);
        if has_own_side_bands && !keeps_order {
            self.pipeline.tasks_known_until = start.saturating_sub(lateness);
        }
        for index in 0..self.cpus.len() {
            self.drain_side_band(index, tasks);
            self.drain_ring_and_aux(index, tasks, &mut overflow);
        }
        if let Some(pace) = &mut self.aux_pace {
            pace.note_collected(Instant::now());
        }
        if let Rests::ForSamples(resting) = &mut self.rests
            && let Some(followers) = &mut resting.followers
        {
            followers.drain(&mut self.pipeline.dispatcher);
        }
        self.note_overflow(&overflow);
        self.released = between_rounds.saturating_sub(lateness).max(latest_before);
        between_rounds
    }

    /// Returns false if the CPU has no ring for the records of tasks alone.
    fn drain_side_band(&mut self, index: usize, tasks: &mut Tasks) -> bool {
        let Some(copies) = &mut self.cpus[index].copies else {
            return false;
        };
        copies.side_band_ring.drain(|bytes| {
            self.pipeline.push(bytes, tasks);
        });
        true
    }

    fn drain_ring(&mut self, index: usize, tasks: &mut Tasks, overflow: &mut Overflow) {
        let cpu = &mut self.cpus[index];
        let mut samples = 0;
        let mut with_copies = 0;
        let mut switches = 0;
        let mut lost = 0;
        // The samples are those taken until now, however long it takes to decode them.
        let now = Instant::now();
        let was_full = cpu.ring.drain(|bytes| {
            let header = record::header(bytes);
            if let Some(pace) = &mut self.aux_pace
                && let Some((kind, _)) = header
            {
                pace.note_record(kind);
            }
            match header {
                Some((PERF_RECORD_SAMPLE, size)) => {
                    samples += 1;
                    with_copies += u64::from(size > SHORT_COPY as usize);
                }
                Some((PERF_RECORD_SWITCH_CPU_WIDE, _)) => switches += 1,
                Some((PERF_RECORD_LOST, _)) => {
                    if let Some(Record::Lost(count)) = record::parse(&Attr::default(), bytes) {
                        lost += count;
                    }
                }
                _ => {}
            }
            if let Some(time) = self.pipeline.push(bytes, tasks) {
                cpu.last_record = time;
            }
            if let Some(aux) = &cpu.aux
                && let Some((PERF_RECORD_AUX, _)) = header
                && let Some(Record::Aux {
                    offset,
                    size,
                    flags,
                }) = record::parse(&Attr::default(), bytes)
            {
                if flags & u64::from(PERF_AUX_FLAG_PARTIAL) != 0 {
                    let stream = self.pipeline.dispatcher.stream(aux.stream);
                    stream.backlog().break_at(offset.saturating_add(size));
                }
                if flags & u64::from(PERF_AUX_FLAG_TRUNCATED) != 0 {
                    note_earliest(&mut overflow.aux, cpu.last_record);
                }
            }
        });
        if was_full {
            note_earliest(&mut overflow.ring, cpu.last_record);
        }
        if let Some(governor) = self.rests.governor() {
            governor.note_events(cpu.cpu, samples + switches + lost);
        }
        let Some(copies) = &mut cpu.copies else {
            return;
        };
        if copies.governor.size == CopySize::Short {
            self.pipeline
                .dispatcher
                .count_drop(&[], "short_stack_copies", with_copies);
        }
        let is_busy = was_full || cpu.is_resting;
        let change = copies.governor.note(with_copies, is_busy, now);
        if let Some(size) = change.filter(|_| self.stopped.is_none()) {
            cpu.copy_stacks(size);
        }
    }

    /// Drains a CPU's ring and its AUX buffer, which the hardware hands over only when it is stopped.
    fn drain_ring_and_aux(&mut self, index: usize, tasks: &mut Tasks, overflow: &mut Overflow) {
        if self.cpus[index].aux.is_some() {
            let _ = self.cpus[index].ring_owner().control(Control::Disable);
        }
        self.drain_ring(index, tasks, overflow);
        let cpu = &mut self.cpus[index];
        let Some(aux) = &mut cpu.aux else { return };
        let drained = aux.buffer.drain(&cpu.ring);
        let stream = aux.stream;
        // This also brings back an event that the kernel disabled for want of room.
        if self.stopped.is_none() && !aux.is_resting {
            let _ = cpu.ring_owner().control(Control::Enable);
        }
        let Some((position, bytes)) = drained else {
            return self.pipeline.dispatcher.count_drop(&[], "aux_gap", 1);
        };
        let stream = self.pipeline.dispatcher.stream(stream);
        stream.backlog().push(position, Chunk::Bytes(bytes));
        if stream.names_threads() {
            cpu.switches = None;
        }
    }

    /// Counts the time since a buffer filled up as lost.
    fn note_overflow(&mut self, overflow: &Overflow) {
        let monotonic = self.stopped.unwrap_or_else(monotonic_nanoseconds);
        let elapsed = monotonic.saturating_sub(self.last_poll.monotonic);
        let latest = self.pipeline.latest();
        // perf's clock cannot be read. It is at least the last record's time, and runs as fast as the other.
        let now = latest.max(self.last_poll.record.saturating_add(elapsed));
        if let Some(since) = overflow.ring {
            self.pipeline.dispatcher.note_gap(since..now);
        }
        if let Some(since) = overflow.ring.into_iter().chain(overflow.aux).min() {
            self.lost += Duration::from_nanos(now.saturating_sub(since).min(elapsed));
        }
        let record = match self.clock {
            RecordClock::Monotonic => monotonic,
            RecordClock::Perf => latest,
        };
        self.last_poll = PollTime { monotonic, record };
    }
}
