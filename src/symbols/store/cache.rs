//! The tables that are kept between requests, within a budget of bytes.

use super::fair_lru::FairLru;
use crate::model::Map;
use crate::symbols::budget::Account;
use crate::symbols::module::Source;
use crate::symbols::read::Tables;

/// What an entry costs beside its tables, so that many tiny files are bounded too.
const ENTRY_BYTES: usize = 1024;

fn cost(tables: &Tables) -> usize {
    ENTRY_BYTES + tables.bytes()
}

pub struct Cache {
    budget: usize,
    kept: FairLru<Tables>,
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

    /// Marks a source's tables as just used.
    pub fn touch(&mut self, source: Source, account: Account) {
        if let Some(tables) = self.kept.remove(source) {
            let cost = cost(&tables);
            self.kept.insert(source, tables, account, cost);
        }
    }

    pub fn lend(&mut self, source: Source) -> Option<Tables> {
        let tables = self.kept.remove(source)?;
        self.lent.insert(source, cost(&tables));
        Some(tables)
    }

    /// Takes what a job has left. Tables that are larger than the whole budget are not kept, and evict nothing.
    pub fn put_back(&mut self, source: Source, account: Account, tables: Option<Tables>) {
        self.lent.remove(&source);
        let room = self.budget.saturating_sub(self.lent_bytes());
        let Some(tables) = tables.filter(|tables| cost(tables) <= room) else {
            return;
        };
        let cost = cost(&tables);
        self.kept.insert(source, tables, account, cost);
        while self.kept.total_cost() > room {
            self.kept.evict();
        }
    }
}
