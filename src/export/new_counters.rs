//! Shows a function's new counter of CPU seconds at 0 first. A store takes the first value of a series as its
//! baseline, so `rate()` and `increase()` would otherwise miss the seconds that the counter is born with.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::model::{Block, Family, Series, Snapshot, Value};

const FAMILY: Family = Family::FunctionCpuSeconds;
/// A counter of this age is sent as it is, since its first seconds would then show at the wrong time.
const MAX_AGE: Duration = Duration::from_secs(60);

/// What one exporter has sent so far.
pub struct NewCounters {
    /// The start of the newest counter sent. It never goes back, so no counter returns to 0 if the clock does.
    newest_sent: SystemTime,
}

impl Default for NewCounters {
    fn default() -> Self {
        Self {
            newest_sent: SystemTime::UNIX_EPOCH,
        }
    }
}

impl NewCounters {
    /// The snapshot with the counters at 0 that are newer than any that was sent. Other blocks are shared.
    pub fn at_zero(&self, snapshot: &Arc<Snapshot>) -> Arc<Snapshot> {
        let is_new = |series: &Series| {
            // A start that lies ahead of the clock counts as young, or the counter would fall to 0 later.
            let age = || snapshot.time.duration_since(series.start);
            series.family == FAMILY
                && series.start > self.newest_sent
                && age().unwrap_or_default() < MAX_AGE
        };
        let mut shown = snapshot.clone();
        for (index, block) in snapshot.blocks.iter().enumerate() {
            if !block.series.has_family(FAMILY) || !block.series.iter().any(is_new) {
                continue;
            }
            let mut all = block.series.to_vec();
            for series in &mut all {
                if is_new(series) {
                    series.value = Value::Number(0.0);
                }
            }
            Arc::make_mut(&mut shown).blocks[index] = Arc::new(Block {
                owner: block.owner.clone(),
                series: all.into(),
                ..**block
            });
        }
        shown
    }

    pub fn mark_sent(&mut self, snapshot: &Snapshot) {
        let lists = snapshot.blocks.iter().map(|block| &block.series);
        let with_counters = lists.filter(|list| list.has_family(FAMILY));
        for series in with_counters.flat_map(|list| list.iter()) {
            if series.family == FAMILY {
                self.newest_sent = self.newest_sent.max(series.start);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Labels, Tier};

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    /// Each counter is at 5, in a block of its own.
    fn snapshot(time: u64, counters: &[(Family, u64)]) -> Arc<Snapshot> {
        let mut snapshot = Snapshot::new(Labels::default(), []);
        snapshot.time = at(time);
        snapshot.blocks.clear();
        for (family, start) in counters {
            let series = Series::counter(*family, Labels::default(), 5.0, at(*start));
            let block = Block::unowned(Tier::Detail, vec![series]);
            snapshot.blocks.push(Arc::new(block));
        }
        Arc::new(snapshot)
    }

    fn send(counters: &mut NewCounters, snapshot: &Arc<Snapshot>) -> Vec<f64> {
        let shown = counters.at_zero(snapshot);
        counters.mark_sent(snapshot);
        let values = shown.series().filter_map(|(_, series)| series.number());
        values.collect()
    }

    #[test]
    fn only_a_young_counter_of_a_function_is_zero_and_only_once() {
        let counters = [
            (Family::FunctionCpuSeconds, 990),
            (Family::FunctionCpuSeconds, 940),
            (Family::CgroupEvents, 990),
        ];
        let first = snapshot(1000, &counters);
        let mut new_counters = NewCounters::default();
        let shown = new_counters.at_zero(&first);
        assert!(Arc::ptr_eq(&shown.blocks[1], &first.blocks[1]));
        assert_eq!(send(&mut new_counters, &first), [0.0, 5.0, 5.0]);
        assert_eq!(send(&mut new_counters, &first), [5.0; 3]);
    }

    #[test]
    fn a_counter_that_began_before_a_snapshot_that_lacked_it_is_zero_too() {
        let mut new_counters = NewCounters::default();
        send(&mut new_counters, &snapshot(1000, &[]));
        let later = snapshot(1015, &[(Family::FunctionCpuSeconds, 999)]);
        assert_eq!(send(&mut new_counters, &later), [0.0]);
    }

    #[test]
    fn no_counter_falls_when_the_clock_is_set_back() {
        let counter = [(Family::FunctionCpuSeconds, 990)];
        let mut new_counters = NewCounters::default();
        let values = [1000, 1010, 900, 995, 1020]
            .map(|time| send(&mut new_counters, &snapshot(time, &counter))[0]);
        assert_eq!(values, [0.0, 5.0, 5.0, 5.0, 5.0]);
    }
}
