//! The totals of a top's members. Each stays for a while after it has left the top, and is then remembered for as
//! long again. One that returns between two scrapes would otherwise be seen to fall.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

struct Entry<V> {
    totals: V,
    /// When it was last in the top, or else when it retired.
    since: Instant,
}

pub struct Retiring<K, V> {
    published: BTreeMap<K, Entry<V>>,
    retired: BTreeMap<K, Entry<V>>,
}

impl<K, V> Default for Retiring<K, V> {
    fn default() -> Self {
        Self {
            published: BTreeMap::new(),
            retired: BTreeMap::new(),
        }
    }
}

impl<K: Clone + Ord, V> Retiring<K, V> {
    /// Notes that a key is in the top now.
    pub fn keep(&mut self, key: &K, now: Instant, new_totals: impl FnOnce() -> V) {
        if let Some(entry) = self.published.get_mut(key) {
            entry.since = now;
            return;
        }
        let retired = self.retired.remove(key);
        let totals = retired.map_or_else(new_totals, |entry| entry.totals);
        let entry = Entry { totals, since: now };
        self.published.insert(key.clone(), entry);
    }

    pub fn retire(&mut self, now: Instant, retention: Duration) {
        let is_old = |entry: &Entry<V>| now - entry.since > retention;
        self.retired.retain(|_, entry| !is_old(entry));
        for (key, entry) in self.published.extract_if(.., |_, entry| is_old(entry)) {
            self.retired.insert(
                key,
                Entry {
                    since: now,
                    ..entry
                },
            );
        }
    }

    pub fn is_published(&self, key: &K) -> bool {
        self.published.contains_key(key)
    }

    /// `None` unless it is published.
    pub fn get_mut<Q: Ord + ?Sized>(&mut self, key: &Q) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        Some(&mut self.published.get_mut(key)?.totals)
    }

    pub fn published(&self) -> impl ExactSizeIterator<Item = (&K, &V)> {
        self.published
            .iter()
            .map(|(key, entry)| (key, &entry.totals))
    }
}
