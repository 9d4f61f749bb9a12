//! Keeps new code from lending its name to a sample of the code that had its address before.
//!
//! A sample that is read at once leaves no time for that. One that is read late is in doubt about any function that was
//! first seen after it. Such a function is `[unknown]` if, by the end of the run, its process has shown that it reuses
//! the memory of its code.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::cache::Cache;
use crate::kernel::monotonic_nanoseconds;
use crate::model::RuntimeFunction;
use crate::tasks::Certainty;

/// No runtime frees code and loads other code within this time, in nanoseconds.
const AT_ONCE: u64 = 1_000_000;

#[derive(Default)]
pub struct Sightings {
    /// When each function was first seen, by its hash.
    first_seen: Cache<u64, u64>,
    pub has_reused_memory: bool,
    has_open_doubts: bool,
}

impl Sightings {
    /// Notes a function, and says how sure it is that a sample of this time was in it. `None` if too little.
    pub fn judge(&mut self, function: &RuntimeFunction, sample_time: u64) -> Option<Certainty> {
        let hash = FixedState::default().hash_one(function);
        let first_seen = self.first_seen.get(&hash).copied().unwrap_or_else(|| {
            let now = monotonic_nanoseconds();
            self.first_seen.insert(hash, now, 0);
            now
        });
        if first_seen <= sample_time.saturating_add(AT_ONCE) {
            return Some(Certainty::Sure);
        }
        self.has_open_doubts |= !self.has_reused_memory;
        (!self.has_reused_memory).then_some(Certainty::InDoubt)
    }

    /// Returns whether some of this run's doubts have turned out to be founded.
    pub fn end_run(&mut self) -> bool {
        std::mem::take(&mut self.has_open_doubts) && self.has_reused_memory
    }

    pub fn bytes(&self) -> usize {
        self.first_seen.bytes()
    }

    pub fn forget(&mut self) {
        self.first_seen = Cache::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Language;

    #[test]
    fn a_late_sample_gets_no_function_that_is_newer_than_itself_once_memory_is_reused() {
        let [old, new] = ["old", "new"].map(|name| RuntimeFunction {
            language: Language::Python,
            name: name.into(),
            file: None,
            first_line: None,
        });
        let mut sightings = Sightings::default();
        assert_eq!(sightings.judge(&old, 0), Some(Certainty::InDoubt));
        let sampled = monotonic_nanoseconds();
        std::thread::sleep(std::time::Duration::from_millis(3));
        sightings.has_reused_memory = true;
        assert_eq!(sightings.judge(&old, sampled), Some(Certainty::Sure));
        assert_eq!(sightings.judge(&new, sampled), None);
        assert_eq!(
            sightings.judge(&new, monotonic_nanoseconds()),
            Some(Certainty::Sure)
        );
        assert!(sightings.end_run() && !sightings.end_run());
    }
}
