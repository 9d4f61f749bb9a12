//! Values by source, evicted from the account that holds the most, the least recently used first.

use std::collections::BTreeMap;

use crate::model::Map;
use crate::symbols::budget::Account;
use crate::symbols::module::Source;

struct Entry<T> {
    value: T,
    account: Account,
    cost: usize,
    inserted: u64,
}

#[derive(Default)]
struct Holdings {
    cost: usize,
    by_age: BTreeMap<u64, Source>,
}

/// A value is used by removing it and inserting it again.
pub struct FairLru<T> {
    entries: Map<Source, Entry<T>>,
    accounts: Map<Account, Holdings>,
    total_cost: usize,
    insertions: u64,
}

impl<T> Default for FairLru<T> {
    fn default() -> Self {
        Self {
            entries: Map::default(),
            accounts: Map::default(),
            total_cost: 0,
            insertions: 0,
        }
    }
}

impl<T> FairLru<T> {
    pub fn total_cost(&self) -> usize {
        self.total_cost
    }

    pub fn get(&self, source: Source) -> Option<&T> {
        Some(&self.entries.get(&source)?.value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Source, &T)> {
        let entries = self.entries.iter();
        entries.map(|(source, entry)| (*source, &entry.value))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Source, &mut T)> {
        let entries = self.entries.iter_mut();
        entries.map(|(source, entry)| (*source, &mut entry.value))
    }

    pub fn insert(&mut self, source: Source, value: T, account: Account, cost: usize) {
        self.remove(source);
        self.insertions += 1;
        self.total_cost += cost;
        let holdings = self.accounts.entry(account).or_default();
        holdings.cost += cost;
        holdings.by_age.insert(self.insertions, source);
        let entry = Entry {
            value,
            account,
            cost,
            inserted: self.insertions,
        };
        self.entries.insert(source, entry);
    }

    pub fn remove(&mut self, source: Source) -> Option<T> {
        let entry = self.entries.remove(&source)?;
        self.total_cost -= entry.cost;
        let holdings = self.accounts.get_mut(&entry.account)?;
        holdings.cost -= entry.cost;
        holdings.by_age.remove(&entry.inserted);
        if holdings.by_age.is_empty() {
            self.accounts.remove(&entry.account);
        }
        Some(entry.value)
    }

    /// The least recently used of any account but the kernel's.
    pub fn oldest(&self) -> Option<(Source, &T)> {
        let accounts = self.accounts.iter();
        let (_, source) = accounts
            .filter(|(account, _)| **account != Account::Kernel)
            .filter_map(|(_, holdings)| holdings.by_age.first_key_value())
            .min_by_key(|(inserted, _)| **inserted)?;
        Some((*source, self.get(*source)?))
    }

    /// The kernel's goes last, since it serves every cgroup.
    pub fn evict(&mut self) -> Option<(Source, T)> {
        let accounts = self.accounts.iter();
        let (_, largest) = accounts
            .max_by_key(|(account, holdings)| (**account != Account::Kernel, holdings.cost))?;
        let source = *largest.by_age.values().next()?;
        Some((source, self.remove(source)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::CgroupId;

    #[test]
    fn the_largest_cgroup_loses_its_oldest_and_the_kernel_goes_last() {
        let mut lru = FairLru::default();
        lru.insert(Source::Kernel, "kernel", Account::Kernel, 100);
        let values = [("small", 1, 3), ("old", 2, 2), ("new", 2, 2)];
        for (pid, (value, cgroup, cost)) in (0..).zip(values) {
            let source = Source::PerfMap { pid, started: 0 };
            lru.insert(source, value, Account::Cgroup(Some(CgroupId(cgroup))), cost);
        }
        let order: Vec<_> = std::iter::from_fn(|| Some(lru.evict()?.1)).collect();
        assert_eq!(order, ["old", "small", "new", "kernel"]);
        assert_eq!(lru.total_cost(), 0);
    }
}
