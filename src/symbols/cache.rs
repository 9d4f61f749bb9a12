//! Symbol tables, shared by all processes that map one file, within a budget of bytes.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::image::Key;
use super::symtab::Functions;
use crate::model::Map;

/// What an entry costs beside its table, so that many tiny files are bounded too.
const OVERHEAD: usize = 1024;

struct Entry {
    /// `None` for a file that is not ELF.
    functions: Option<Arc<Functions>>,
    bytes: usize,
    used: u64,
}

#[derive(Default)]
pub struct Cache {
    entries: Map<Key, Entry>,
    by_use: BTreeMap<u64, Key>,
    clock: u64,
    pub bytes: usize,
}

impl Cache {
    /// The outer `None` is a file that is not in the cache.
    pub fn get(&mut self, key: Key) -> Option<Option<Arc<Functions>>> {
        let entry = self.entries.get_mut(&key)?;
        self.clock += 1;
        self.by_use
            .remove(&std::mem::replace(&mut entry.used, self.clock));
        self.by_use.insert(self.clock, key);
        Some(entry.functions.clone())
    }

    /// A table that is larger than the whole budget is not kept, and evicts nothing.
    pub fn insert(&mut self, key: Key, functions: Option<Arc<Functions>>, budget: usize) {
        let bytes = OVERHEAD
            + functions.as_ref().map_or(0, |functions| {
                functions.table.bytes() + size_of_val(&*functions.segments)
            });
        if let Some(left) = budget.checked_sub(bytes) {
            self.shrink(left);
            self.clock += 1;
            self.bytes += bytes;
            self.by_use.insert(self.clock, key);
            self.entries.insert(
                key,
                Entry {
                    functions,
                    bytes,
                    used: self.clock,
                },
            );
        }
    }

    /// Evicts what was used longest ago.
    pub fn shrink(&mut self, budget: usize) {
        while self.bytes > budget
            && let Some((_, key)) = self.by_use.pop_first()
        {
            self.bytes -= self.entries.remove(&key).map_or(0, |entry| entry.bytes);
        }
    }
}
