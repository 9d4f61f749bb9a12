//! The one path of live and recorded records: into time order, through the tasks, to the decoders.

mod changes;
mod dispatch;
mod event_table;
mod order;

use perf_event_open_sys::bindings::{PERF_RECORD_COMM, PERF_RECORD_SAMPLE};

pub use changes::{Change, MIGRATION, MigrationFields, NextTracing};
pub use dispatch::{Dispatcher, RecordingFacts};
pub use event_table::{EventTable, KnownEvent, Reader};
use order::Order;

use super::aux_stream::Untimed;
use crate::decode::record::{self, Record};
use crate::tasks::Tasks;

pub struct Pipeline {
    pub events: EventTable,
    pub dispatcher: Dispatcher,
    /// Every record of a task up to this time has been pushed. It stays 0 if samples must keep their order among
    /// themselves.
    pub tasks_known_until: u64,
    order: Order,
}

impl Pipeline {
    pub fn new(events: EventTable, dispatcher: Dispatcher) -> Self {
        Self {
            events,
            dispatcher,
            tasks_known_until: 0,
            order: Order::default(),
        }
    }

    /// The time of the newest record so far.
    pub fn latest(&self) -> u64 {
        self.order.latest
    }

    /// Takes in one of the kernel's records, and returns its time.
    #[inline]
    pub fn push(&mut self, bytes: &[u8], tasks: &mut Tasks) -> Option<u64> {
        let Some(index) = self.events.index_of(bytes) else {
            self.dispatcher.count_drop(&[], "damaged_records", 1);
            return None;
        };
        let event = &self.events.events[index];
        let (kind, _) = record::header(bytes)?;
        if kind == PERF_RECORD_COMM
            && let Some(Record::Comm {
                task, exec: true, ..
            }) = record::parse(&event.attr, bytes)
        {
            tasks.expect_exec(task.pid);
        }
        // perf gives the records that it makes up one of these two times.
        let time = record::time(&event.attr, bytes).filter(|time| ![0, u64::MAX].contains(time));
        // A sample that waits for no other record is decoded where it lies, which spares copying its stack.
        if let Some(time) = time
            && kind == PERF_RECORD_SAMPLE
            && time <= self.tasks_known_until
            && time < self.order.first_side_band()
            && self
                .dispatcher
                .apply(time, event, bytes, true, tasks)
                .is_ok()
        {
            self.order.latest = self.order.latest.max(time);
            return Some(time);
        }
        match time {
            Some(time) => self.order.push(time, index, &event.attr, bytes),
            None => self.dispatcher.apply_now(0, event, bytes, tasks),
        }
        if let Some(until) = self.order.overflow() {
            self.release(until, Untimed::Wait, tasks);
        }
        time
    }

    /// Processes all records up to a time.
    pub fn release(&mut self, until: u64, untimed: Untimed, tasks: &mut Tasks) {
        self.release_patiently(until, u64::MAX, untimed, tasks);
    }

    /// The same, but a sample that is later than `impatient_until` may wait for an unwind table, and hold back the
    /// records after it. Returns its time if one does.
    pub fn release_patiently(
        &mut self,
        until: u64,
        impatient_until: u64,
        untimed: Untimed,
        tasks: &mut Tasks,
    ) -> Option<u64> {
        let has_room = self.order.has_room_to_wait();
        let postponed = self.order.release(until, |time, index, bytes| {
            let event = &self.events.events[index];
            let may_wait = has_room && time > impatient_until;
            self.dispatcher.apply(time, event, bytes, may_wait, tasks)
        });
        let until = postponed.unwrap_or(until);
        self.dispatcher.apply_changes(until, tasks);
        self.dispatcher.advance_streams(None, until, untimed, tasks);
        postponed
    }
}
