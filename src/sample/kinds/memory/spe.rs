//! One CPU's SPE stream, decoded as far as the records that say who ran, and with what code, have come.

use std::num::NonZero;
use std::ops::Range;

use super::{SampledOperation, Source};
use crate::decode::TimeConversion;
use crate::decode::record::{CpuMode, Task};
use crate::decode::spe::{Decoder, Field, Record};
use crate::decode::spe_access::Dialect;
use crate::model::{CpuId, Pid};
use crate::sample::aux_stream::{AuxSetup, AuxStream, Backlog, Stretch, Untimed};
use crate::sample::decoder::Sink;
use crate::sample::pairs::round_at_random;
use crate::sample::stack_counts::{CellId, Place};
use crate::tasks::Origin;

/// Records are decoded this many at once, so that a word has a bit for each.
const BATCH: usize = u64::BITS as usize;

/// The places of the bits that are set.
fn set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = NonZero::new(bits)?.trailing_zeros();
        bits &= bits - 1;
        Some(place as usize)
    })
}

/// A bit for each record with this key. It is written so that the compiler makes vector instructions of it.
fn records_with_key(keys: &[u32; BATCH], key: u32) -> u64 {
    let is_same = keys.map(|other| u8::from(other == key));
    let (groups, _) = is_same.as_chunks::<8>();
    let mut bits = 0;
    for group in groups.iter().rev() {
        // The product gathers the lowest bits of eight bytes in its highest byte.
        let gathered = u64::from_le_bytes(*group).wrapping_mul(0x0102_0408_1020_4080) >> 56;
        bits = bits << 8 | gathered;
    }
    bits
}

/// The distinct keys among some records, each as the first record that has it, and the bits of all that do.
fn groups(keys: &[u32; BATCH], mut records: u64) -> impl Iterator<Item = (usize, u64)> {
    std::iter::from_fn(move || {
        let first = set_bits(records).next()?;
        let alike = records & records_with_key(keys, keys[first]);
        records &= !alike;
        Some((first, alike))
    })
}

#[inline]
fn mode_of(record: &Record) -> CpuMode {
    if record.in_kernel() {
        CpuMode::Kernel
    } else {
        CpuMode::User
    }
}

pub struct SpeStream {
    cpu: Option<CpuId>,
    /// The one thread that the stream follows, if it does.
    thread: Option<Pid>,
    /// Who holds the CPU, by the switch records so far.
    running: Option<Task>,
    names_threads: bool,
    dialect: Dialect,
    /// A record that lacks one of these event bits is left out.
    required_events: u64,
    source: Source,
    time: Option<TimeConversion>,
    decoder: Decoder,
    backlog: Backlog,
    /// The last batch, and the part of it that is not yet counted.
    records: Vec<Record>,
    uncounted: Range<usize>,
}

impl SpeStream {
    pub fn new(setup: AuxSetup, required_events: u64, source: Source) -> Self {
        Self {
            cpu: setup.cpu,
            thread: setup.thread,
            running: None,
            names_threads: false,
            dialect: Dialect::new(setup.midr, setup.counter_bits),
            required_events,
            source,
            time: setup.time,
            decoder: Decoder::default(),
            backlog: Backlog::default(),
            records: vec![Record::default(); BATCH],
            uncounted: 0..0,
        }
    }

    /// Moves those of the first records that have the required events to the front, and returns how many they are.
    fn keep_required(&mut self, decoded: usize) -> usize {
        if self.required_events == 0 {
            return decoded;
        }
        let mut kept = 0;
        for index in 0..decoded {
            let events = self.records[index].get(Field::Events).unwrap_or(0);
            if events & self.required_events == self.required_events {
                self.records.swap(kept, index);
                kept += 1;
            }
        }
        kept
    }

    /// Decodes the next batch. Returns false if no whole record has come.
    fn decode_batch(&mut self) -> bool {
        loop {
            let mut bytes = self.backlog.bytes();
            let decoded = self.decoder.fill(&mut bytes, &mut self.records);
            self.backlog.leave(bytes.len());
            self.uncounted = 0..self.keep_required(decoded);
            if !self.uncounted.is_empty() {
                return true;
            }
            if decoded > 0 {
                continue;
            }
            match self.backlog.next_stretch() {
                Some(Stretch::Continues) => {}
                Some(Stretch::AfterBreak(position)) => self.decoder.restart(position),
                None => return false,
            }
        }
    }

    #[inline]
    fn time_of(&self, record: &Record) -> Option<u64> {
        // `advance` is called with the largest time when every record is due.
        Some(
            self.time?
                .nanoseconds(record.get(Field::Time)?)
                .min(u64::MAX - 1),
        )
    }

    /// How many of the uncounted records are due, and are like the first in having a thread and a time.
    fn due_alike(&self, until: u64, untimed: Untimed) -> usize {
        let records = &self.records[self.uncounted.clone()];
        let is_due = |record: &Record| match self.time_of(record) {
            Some(time) => time < until,
            None => untimed == Untimed::Count,
        };
        // Every stream is asked at each fork and mapping of the whole node, and most then have nothing due.
        if !is_due(&records[0]) {
            return 0;
        }
        let likeness = |record: &Record| {
            (
                record.get(Field::Context).is_some(),
                record.get(Field::Time).is_some(),
            )
        };
        let first = likeness(&records[0]);
        let alike = records.iter().take_while(|one| likeness(one) == first);
        let alike = &records[..alike.count()];
        // One CPU's records are in time order, and nearly always all are due.
        if alike.last().is_some_and(is_due) {
            return alike.len();
        }
        alike.iter().take_while(|one| is_due(one)).count()
    }

    /// Counts the records of one thread, which are some of a batch. They have few distinct accesses, and each is
    /// interpreted once.
    fn count_thread(&self, batch: &[Record], own: u64, origin: Origin, sink: &mut Sink) {
        let Some(weight) = sink.cpus.sample_weight(self.cpu) else {
            return;
        };
        let sampled = sink.sampled(origin);
        let mut keys = [0; BATCH];
        let mut places = [Place::Cell(CellId::default()); BATCH];
        for index in set_bits(own) {
            let record = &batch[index];
            let location = sink.tasks.locate(origin, mode_of(record), record.pc());
            keys[index] = Dialect::access_key(record);
            places[index] = self.source.place(&mut sink.tally.stacks, sampled, location);
            if let Some(lines) = &mut sink.tally.cachelines {
                lines.add(origin, location, &self.dialect.access(record), sink.tasks);
            }
        }
        for (first, alike) in groups(&keys, own) {
            let operations = set_bits(alike).map(|index| SampledOperation {
                place: places[index],
                latency: batch[index].get(Field::Total).unwrap_or(0),
            });
            let access = self.dialect.access(&batch[first]);
            super::count(sink.tally, origin.owner, &access, operations);
        }
        if weight > 1.0 {
            for index in set_bits(own) {
                self.count_rest(&batch[index], weight, origin, sink);
            }
        }
    }

    /// Counts a record of a slice again, for the rest that it stands for.
    #[cold]
    fn count_rest(&self, record: &Record, weight: f32, origin: Origin, sink: &mut Sink) {
        let (sampled, access) = (sink.sampled(origin), self.dialect.access(record));
        let location = sink.tasks.locate(origin, mode_of(record), record.pc());
        let samples = sink.tally.samples;
        for _ in 0..round_at_random(weight - 1.0) {
            let operation = SampledOperation {
                place: self.source.place(&mut sink.tally.stacks, sampled, location),
                latency: record.get(Field::Total).unwrap_or(0),
            };
            super::count(sink.tally, origin.owner, &access, [operation].into_iter());
        }
        sink.tally.samples = samples;
    }

    /// Counts records that are alike in having a thread and a time. Each thread is looked up once.
    fn count_batch(&mut self, range: Range<usize>, sink: &mut Sink) {
        let batch = &self.records[range];
        let mut contexts = [0; BATCH];
        for (context, record) in contexts.iter_mut().zip(batch) {
            *context = record.get(Field::Context).unwrap_or(0) as Pid;
        }
        let has_threads = batch[0].get(Field::Context).is_some() && sink.tasks.knows_kernel_ids();
        for (first, own) in groups(&contexts, u64::MAX >> (BATCH - batch.len())) {
            let tid = has_threads.then_some(contexts[first]).or(self.thread);
            self.names_threads |= tid.is_some();
            let task = match tid {
                Some(tid) => Some(sink.tasks.task(tid)),
                // Without a time, a record cannot be placed between two switches.
                None => self.running.filter(|_| self.time_of(&batch[0]).is_some()),
            };
            if let Some(origin) = sink.origin_of(task, None, self.cpu) {
                self.count_thread(batch, own, origin, sink);
            }
        }
    }
}

impl AuxStream for SpeStream {
    fn backlog(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    fn switch_to(&mut self, task: Option<Task>) {
        self.running = task;
    }

    fn names_threads(&self) -> bool {
        self.names_threads
    }

    fn advance(&mut self, until: u64, untimed: Untimed, sink: &mut Sink) {
        while !self.uncounted.is_empty() || self.decode_batch() {
            let count = self.due_alike(until, untimed);
            if count == 0 {
                return;
            }
            let start = self.uncounted.start;
            self.uncounted.start += count;
            self.count_batch(start..start + count, sink);
        }
    }

    fn end(&mut self) {
        self.decoder.restart(0);
    }

    fn take_damaged(&mut self) -> u64 {
        std::mem::take(&mut self.decoder.damaged)
    }
}
