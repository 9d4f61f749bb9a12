//! Keeps new code from lending its name to a sample of the code that had its address before.
//!
//! A sample that is read at once leaves no time for that. One that is read late is given only functions that were seen
//! before it was taken, once its process has shown that it reuses the memory of its code.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::cache::Cache;
use crate::kernel::monotonic_nanoseconds;
use crate::model::RuntimeFunction;

/// No runtime frees code and loads other code within this time, in nanoseconds.
const AT_ONCE: u64 = 1_000_000;

#[derive(Default)]
pub struct Sightings {
    /// When each function was first seen, by its hash.
    first_seen: Cache<u64, u64>,
    pub has_reused_memory: bool,
}

impl Sightings {
    /// Notes a function, and says whether a sample of this time can be known to have been in it.
    pub fn vouch_for(&mut self, function: &RuntimeFunction, sample_time: u64) -> bool {
        let hash = FixedState::default().hash_one(function);
        let first_seen = self.first_seen.get(&hash).copied().unwrap_or_else(|| {
            let now = monotonic_nanoseconds();
            self.first_seen.insert(hash, now, 0);
            now
        });
        !self.has_reused_memory || first_seen <= sample_time.saturating_add(AT_ONCE)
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
        assert!(sightings.vouch_for(&old, 0));
        let sampled = monotonic_nanoseconds();
        std::thread::sleep(std::time::Duration::from_millis(3));
        sightings.has_reused_memory = true;
        assert!(sightings.vouch_for(&old, sampled) && !sightings.vouch_for(&new, sampled));
        assert!(sightings.vouch_for(&new, monotonic_nanoseconds()));
    }
}
