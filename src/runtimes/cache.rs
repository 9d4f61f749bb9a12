//! A map that knows how much memory it takes.

use std::hash::Hash;

use crate::model::Map;

pub struct Cache<K, V> {
    entries: Map<K, V>,
    /// An entry that was replaced stays counted, so this is an upper bound.
    bytes: usize,
}

impl<K, V> Default for Cache<K, V> {
    fn default() -> Self {
        Self {
            entries: Map::default(),
            bytes: 0,
        }
    }
}

impl<K: Hash + Eq, V> Cache<K, V> {
    pub fn get(&self, key: &K) -> Option<&V> {
        self.entries.get(key)
    }

    pub fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        self.entries.get_mut(key)
    }

    /// `heap_bytes` is what the value holds outside itself.
    pub fn insert(&mut self, key: K, value: V, heap_bytes: usize) {
        // The table may be half full.
        self.bytes += 2 * size_of::<(K, V)>() + heap_bytes;
        self.entries.insert(key, value);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
