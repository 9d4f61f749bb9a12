//! How often the unwind tables that do not stay in the cache may be read again.
//!
//! Tables that do not fit together would else push each other out, and be read again, for as long as they are used.

use std::hash::Hash;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::model::Map;

/// The files that are read again share one part in so many of a core.
const PARTS_OF_A_CORE: u32 = 100;
/// A session that is refused goes without the table for its whole run. That is too much to ask of a small file such
/// as libc, which most stacks pass through. So a shorter rest only lengthens those of others.
const SHORTEST_REST: Duration = Duration::from_secs(2);
const LONGEST_REST: Duration = Duration::from_secs(600);
/// A file that has not been read for so long after its rest counts as new again.
const REMEMBERED: Duration = Duration::from_secs(120);
/// Past this, new files are not remembered.
const MAX_FILES: usize = 4096;

pub struct Rereads<K> {
    /// For each file that was read lately, from then until it may be read again.
    rests: Map<K, Range<Instant>>,
}

impl<K> Default for Rereads<K> {
    fn default() -> Self {
        Self {
            rests: Map::default(),
        }
    }
}

impl<K: Eq + Hash> Rereads<K> {
    pub fn is_resting(&self, file: &K, now: Instant) -> bool {
        let rest = self.rests.get(file);
        rest.is_some_and(|rest| now < rest.end && rest.end - rest.start >= SHORTEST_REST)
    }

    /// A file's first reading earns it no rest, since any table may be pushed out once.
    pub fn note(&mut self, file: K, cpu_time: Duration, now: Instant) {
        let sharers = 1 + self.rests.values().filter(|rest| now < rest.end).count() as u32;
        let length = LONGEST_REST.min(cpu_time.saturating_mul(PARTS_OF_A_CORE * sharers));
        if let Some(rest) = self.rests.get_mut(&file) {
            *rest = now..now + length;
        } else if self.rests.len() < MAX_FILES {
            self.rests.insert(file, now..now);
        }
    }

    pub fn forget_old(&mut self, now: Instant) {
        self.rests.retain(|_, rest| now < rest.end + REMEMBERED);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const READING: Duration = Duration::from_millis(50);

    #[test]
    fn only_a_file_that_was_read_twice_lately_rests() {
        let (mut rereads, start) = (Rereads::default(), Instant::now());
        rereads.note("large", READING, start);
        assert!(!rereads.is_resting(&"large", start));
        rereads.note("large", READING, start);
        assert!(rereads.is_resting(&"large", start + 99 * READING));
        assert!(!rereads.is_resting(&"large", start + 100 * READING));
        assert!(!rereads.is_resting(&"other", start));

        let later = start + 100 * READING + REMEMBERED;
        rereads.forget_old(later);
        rereads.note("large", READING, later);
        assert!(!rereads.is_resting(&"large", later));
    }

    #[test]
    fn a_small_file_rests_only_among_many() {
        let (mut rereads, now) = (Rereads::default(), Instant::now());
        let small = Duration::from_millis(1);
        let mut rests_after_two_readings = |file| {
            rereads.note(file, small, now);
            rereads.note(file, small, now);
            rereads.is_resting(&file, now)
        };
        let first = (1..100).find(|file| rests_after_two_readings(*file));
        assert_eq!(first, Some(20));
    }

    #[test]
    fn files_that_are_wanted_every_second_take_about_a_hundredth_of_a_core_and_all_have_turns() {
        const SECONDS: u32 = 7200;
        for files in [1, 3, 40] {
            let (mut rereads, start) = (Rereads::default(), Instant::now());
            let mut readings = vec![0; files];
            for second in 0..SECONDS {
                let now = start + Duration::from_secs(second.into());
                rereads.forget_old(now);
                for (file, count) in readings.iter_mut().enumerate() {
                    if !rereads.is_resting(&file, now) {
                        rereads.note(file, READING, now);
                        *count += 1;
                    }
                }
            }
            let share = (READING * readings.iter().sum()).as_secs_f64() / f64::from(SECONDS);
            assert!((0.008..0.013).contains(&share), "{files}: {share}");
            assert!(readings.iter().all(|count| *count > 20), "{readings:?}");
        }
    }
}
