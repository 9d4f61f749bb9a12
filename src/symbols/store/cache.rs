//! The tables that are kept between requests, within a budget of bytes.

use std::time::{Duration, Instant};

use super::fair_lru::FairLru;
use crate::model::Map;
use crate::symbols::budget::Account;
use crate::symbols::module::Source;
use crate::symbols::read::Tables;

/// What an entry costs beside its tables, so that many tiny files are bounded too.
const ENTRY_BYTES: usize = 1024;
/// Tables that have not been used for so long are evicted first. Else those of cgroups that have ended would stay for
/// good, since the largest account gives way and each of theirs is small.
const IDLE_TIME: Duration = Duration::from_secs(120);

struct Kept {
    tables: Tables,
    used: Instant,
}

fn cost(tables: &Tables) -> usize {
    ENTRY_BYTES + tables.bytes()
}

pub struct Cache {
    budget: usize,
    kept: FairLru<Kept>,
    /// The cost of the tables that workers have. They count until they are back, however long that takes.
    lent: Map<Source, usize>,
}

impl Cache {
    pub fn new(budget: usize) -> Self {
        Self {
            budget,
            kept: FairLru::default(),
            lent: Map::default(),
        }
    }

    /// Forgets all tables, since other settings may give other ones.
    pub fn reset(&mut self, budget: usize) {
        self.budget = budget;
        self.kept = FairLru::default();
    }

    fn lent_bytes(&self) -> usize {
        self.lent.values().sum()
    }

    pub fn bytes(&self) -> usize {
        self.kept.total_cost() + self.lent_bytes()
    }

    pub fn contains(&self, source: Source) -> bool {
        self.kept.get(source).is_some() || self.lent.contains_key(&source)
    }

    fn keep(&mut self, source: Source, account: Account, tables: Tables, now: Instant) {
        let cost = cost(&tables);
        let kept = Kept { tables, used: now };
        self.kept.insert(source, kept, account, cost);
    }

    /// Marks a source's tables as just used.
    pub fn touch(&mut self, source: Source, account: Account, now: Instant) {
        if let Some(kept) = self.kept.remove(source) {
            self.keep(source, account, kept.tables, now);
        }
    }

    pub fn lend(&mut self, source: Source) -> Option<Tables> {
        let tables = self.kept.remove(source)?.tables;
        self.lent.insert(source, cost(&tables));
        Some(tables)
    }

    fn evict(&mut self, now: Instant) {
        match self.kept.oldest() {
            Some((source, kept)) if now >= kept.used + IDLE_TIME => drop(self.kept.remove(source)),
            _ => drop(self.kept.evict()),
        }
    }

    /// Takes what a job has left. Tables that are larger than the whole budget are not kept, and evict nothing.
    pub fn put_back(
        &mut self,
        source: Source,
        account: Account,
        tables: Option<Tables>,
        now: Instant,
    ) {
        self.lent.remove(&source);
        let room = self.budget.saturating_sub(self.lent_bytes());
        let Some(tables) = tables.filter(|tables| cost(tables) <= room) else {
            return;
        };
        self.keep(source, account, tables, now);
        while self.kept.total_cost() > room {
            self.evict(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CgroupId, Pid};

    fn source(pid: Pid) -> Source {
        Source::PerfMap { pid, started: 0 }
    }

    fn use_tables(cache: &mut Cache, pid: Pid, cgroup: u64, now: Instant) {
        let tables = Tables::PerfMap(Default::default());
        let account = Account::Cgroup(Some(CgroupId(cgroup)));
        cache.put_back(source(pid), account, Some(tables), now);
    }

    #[test]
    fn the_tables_of_jobs_that_have_ended_do_not_push_out_those_of_a_service() {
        let (mut cache, start) = (Cache::new(40 * ENTRY_BYTES), Instant::now());
        let service = 1..=10;
        for job in 100..300 {
            let now = start + Duration::from_secs(10) * job;
            for pid in service.clone() {
                use_tables(&mut cache, pid, 1, now);
            }
            use_tables(&mut cache, job, job.into(), now);
            let is_kept = |pid| cache.contains(source(pid));
            assert!(service.clone().all(is_kept), "after job {job}");
            assert!(cache.bytes() <= 40 * ENTRY_BYTES);
        }
    }

    #[test]
    fn of_tables_in_use_the_cgroup_with_the_most_loses_its_own() {
        let (mut cache, start) = (Cache::new(40 * ENTRY_BYTES), Instant::now());
        use_tables(&mut cache, 1, 1, start);
        for pid in 100..300 {
            use_tables(&mut cache, pid, 2, start + IDLE_TIME / 2);
        }
        assert!(cache.contains(source(1)) && !cache.contains(source(100)));
    }
}
