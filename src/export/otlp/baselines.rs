//! What has been sent of counters that are no longer in the snapshot. One that was only hidden, as by
//! `limits.series`, comes back with its whole total, and its next delta must start from here.

use std::hash::{BuildHasher, RandomState};
use std::time::SystemTime;

use crate::model::{Histogram, Map, Owner, Series, Value};

const MAX_BYTES: usize = 4 << 20;
/// Past the limit, the oldest are forgotten until this much is left.
const BYTES_AFTER_EVICTION: usize = MAX_BYTES / 4 * 3;

/// A total that a collector has been sent, and when it was read.
#[derive(Clone)]
pub struct Baseline {
    pub value: Value,
    pub time: SystemTime,
}

/// A hash of what makes a counter the same one. Its cgroup's labels are no part of that, since they may change.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CounterId(u64);

pub enum Recalled {
    Sent(Baseline),
    NeverSent,
    /// Some of it may have been sent, but its baseline would have been forgotten.
    Unknown,
}

struct Remembered {
    baseline: Baseline,
    start: SystemTime,
}

/// The memory that a value holds outside itself.
pub fn heap_bytes(value: &Value) -> usize {
    match value {
        Value::Number(_) => 0,
        Value::Histogram(histogram) => {
            let (_, buckets) = histogram.native();
            size_of::<Histogram>() + size_of_val(buckets)
        }
    }
}

impl Remembered {
    /// A hash table may be only half full.
    fn bytes(&self) -> usize {
        2 * size_of::<(CounterId, Self)>() + heap_bytes(&self.baseline.value)
    }
}

#[derive(Default)]
pub struct Baselines {
    /// Keyed at random, so that no workload can choose names that collide.
    hasher: RandomState,
    remembered: Map<CounterId, Remembered>,
    bytes: usize,
    /// The latest start among the counters that were forgotten.
    forgotten_until: Option<SystemTime>,
}

impl Baselines {
    pub fn id(&self, owner: Option<&Owner>, series: &Series) -> CounterId {
        let path = owner.map(|owner| &owner.path);
        let identity = (series.family, &series.labels, path, series.start);
        CounterId(self.hasher.hash_one(identity))
    }

    pub fn remember(&mut self, id: CounterId, start: SystemTime, baseline: Baseline) {
        let remembered = Remembered { baseline, start };
        self.remove(id);
        self.bytes += remembered.bytes();
        self.remembered.insert(id, remembered);
        if self.bytes > MAX_BYTES {
            self.forget_oldest();
        }
    }

    /// Notes that a counter with this start was sent, without keeping how much of it.
    pub fn forget(&mut self, start: SystemTime) {
        self.forgotten_until = self.forgotten_until.max(Some(start));
    }

    pub fn take(&mut self, id: CounterId, start: SystemTime) -> Recalled {
        match self.remove(id) {
            Some(remembered) => Recalled::Sent(remembered.baseline),
            None if Some(start) <= self.forgotten_until => Recalled::Unknown,
            None => Recalled::NeverSent,
        }
    }

    fn remove(&mut self, id: CounterId) -> Option<Remembered> {
        let remembered = self.remembered.remove(&id)?;
        self.bytes -= remembered.bytes();
        Some(remembered)
    }

    fn forget_oldest(&mut self) {
        let mut by_age: Vec<(SystemTime, CounterId)> = self
            .remembered
            .iter()
            .map(|(id, remembered)| (remembered.baseline.time, *id))
            .collect();
        by_age.sort_unstable_by_key(|(time, _)| *time);
        for (_, id) in by_age {
            if self.bytes <= BYTES_AFTER_EVICTION {
                break;
            }
            if let Some(remembered) = self.remove(id) {
                self.forget(remembered.start);
            }
        }
    }
}
