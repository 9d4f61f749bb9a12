//! The events whose records share a ring or a file, and which samplers read each.

use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;

use crate::decode::record;
use crate::model::{Attr, Map};

/// A sampler that reads an event's samples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reader {
    /// The sampler's index in the pipeline.
    pub sampler: usize,
    /// The event's index among that sampler's own.
    pub role: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KnownEvent {
    pub attr: Attr,
    pub readers: Vec<Reader>,
}

#[derive(Default)]
pub struct EventTable {
    pub events: Vec<KnownEvent>,
    /// From the id in a record to an index into `events`.
    pub ids: Map<u64, usize>,
    /// The only event that samples, if there is one. The kernel may give a software event's sample another's id.
    pub sole_sampling_event: Option<usize>,
}

impl EventTable {
    /// Notes an opened event. The same event on another CPU shares its entry.
    pub fn add(&mut self, id: u64, event: KnownEvent) {
        let known = self.events.iter().position(|known| *known == event);
        let index = known.unwrap_or_else(|| {
            self.events.push(event);
            self.events.len() - 1
        });
        self.ids.insert(id, index);
    }

    pub fn first_sampling_event(&self) -> Option<usize> {
        self.events
            .iter()
            .position(|event| !event.readers.is_empty())
    }

    /// The index of the event that wrote a record.
    #[inline]
    pub fn index_of(&self, bytes: &[u8]) -> Option<usize> {
        let first = self.events.first()?;
        if self.events.len() == 1 {
            return Some(0);
        }
        let Some(id) = record::id(&first.attr, bytes) else {
            return Some(0);
        };
        if let Some(index) = self.ids.get(&id) {
            return Some(*index);
        }
        match record::header(bytes)? {
            (PERF_RECORD_SAMPLE, _) => self.sole_sampling_event,
            // perf gives the records that it makes up no id.
            _ => Some(0),
        }
    }
}
