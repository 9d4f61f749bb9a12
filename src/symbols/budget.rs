//! Memory that jobs reserve before they use it, shared so that no cgroup can take it all.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::model::{CgroupId, Map};

/// An account may hold this many times what it leaves free: alone, seven eighths of a pool.
const HELD_PER_FREE: usize = 7;
/// How long a job waits for other jobs to return working memory.
const LONGEST_WAIT: Duration = Duration::from_millis(500);

/// Whom memory, descriptors and workers are charged to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Account {
    Kernel,
    /// Files that were sampled in several cgroups.
    Shared,
    /// `None` for processes whose cgroup is not known.
    Cgroup(Option<CgroupId>),
}

/// Why memory was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shortage {
    /// It would not fit even in an empty pool.
    TooLarge,
    /// Others hold the memory, so it may fit another time.
    Crowded,
}

#[derive(Default)]
struct Holdings {
    by_account: Map<Account, usize>,
    /// The sum of what the accounts hold beyond their guarantees.
    shared: usize,
}

pub struct Pool {
    shared_size: usize,
    /// What each account gets whatever the others take.
    guarantee: usize,
    wait: Duration,
    holdings: Mutex<Holdings>,
    returned: Condvar,
}

impl Pool {
    fn new(shared_size: usize, guarantee: usize, wait: Duration) -> Arc<Self> {
        Arc::new(Self {
            shared_size,
            guarantee,
            wait,
            holdings: Mutex::default(),
            returned: Condvar::new(),
        })
    }

    /// Memory that jobs return when they end.
    pub fn for_work(size: usize) -> Arc<Self> {
        Self::new(size, 0, LONGEST_WAIT)
    }

    /// Memory for one answer. A third of it is split evenly among the accounts that ask.
    pub fn for_answer(size: usize, accounts: usize) -> Arc<Self> {
        Self::new(size - size / 3, size / 3 / accounts.max(1), Duration::ZERO)
    }

    pub fn reservation(self: &Arc<Self>, account: Account) -> Reservation {
        Reservation {
            pool: self.clone(),
            account,
            granted: Cell::new(0),
            used: Cell::new(0),
            shortage: Cell::new(None),
        }
    }

    fn most_for_one_account(&self) -> usize {
        self.guarantee + self.shared_size / (HELD_PER_FREE + 1) * HELD_PER_FREE
    }

    fn beyond_guarantee(&self, held: usize) -> usize {
        held.saturating_sub(self.guarantee)
    }

    fn grant(&self, account: Account, bytes: usize, wait: Duration) -> bool {
        let until = Instant::now() + wait;
        let mut holdings = self.holdings.lock();
        loop {
            let held = holdings.by_account.get(&account).copied().unwrap_or(0);
            let own = self.beyond_guarantee(held + bytes);
            let shared = holdings.shared - self.beyond_guarantee(held) + own;
            let free = self.shared_size.saturating_sub(shared);
            if own <= free.saturating_mul(HELD_PER_FREE) {
                holdings.by_account.insert(account, held + bytes);
                holdings.shared = shared;
                return true;
            }
            if wait.is_zero() || self.returned.wait_until(&mut holdings, until).timed_out() {
                return false;
            }
        }
    }

    fn release(&self, account: Account, bytes: usize) {
        let mut holdings = self.holdings.lock();
        let held = holdings.by_account.remove(&account).unwrap_or(0);
        let left = held - bytes;
        holdings.shared -= self.beyond_guarantee(held) - self.beyond_guarantee(left);
        if left > 0 {
            holdings.by_account.insert(account, left);
        }
        self.returned.notify_all();
    }
}

/// One job's part of a pool, which is returned when this is dropped.
pub struct Reservation {
    pool: Arc<Pool>,
    account: Account,
    /// A little more than is used, so that small amounts seldom need the pool's lock.
    granted: Cell<usize>,
    used: Cell<usize>,
    shortage: Cell<Option<Shortage>>,
}

impl Reservation {
    /// Whether this many more bytes would fit if nobody else held any. If not, that is a shortage.
    pub fn could_take(&self, bytes: usize) -> Option<()> {
        if self.used.get().saturating_add(bytes) > self.pool.most_for_one_account() {
            self.shortage
                .set(self.shortage().or(Some(Shortage::TooLarge)));
            return None;
        }
        Some(())
    }

    /// `None` if the bytes must not be used.
    #[must_use]
    pub fn take(&self, bytes: usize) -> Option<()> {
        self.could_take(bytes)?;
        let used = self.used.get() + bytes;
        if used > self.granted.get() {
            self.grow_to(used)?;
        }
        self.used.set(used);
        Some(())
    }

    fn grow_to(&self, used: usize) -> Option<()> {
        let (missing, spare) = (used - self.granted.get(), used / 32);
        let wait = match self.shortage() {
            Some(_) => Duration::ZERO,
            None => self.pool.wait,
        };
        if self
            .pool
            .grant(self.account, missing + spare, Duration::ZERO)
        {
            self.granted.set(used + spare);
        } else if self.pool.grant(self.account, missing, wait) {
            self.granted.set(used);
        } else {
            self.shortage.set(Some(Shortage::Crowded));
            return None;
        }
        Some(())
    }

    pub fn used(&self) -> usize {
        self.used.get()
    }

    /// Returns bytes that were taken and have been freed.
    pub fn give_back(&self, bytes: usize) {
        let used = self.used.get() - bytes;
        self.pool.release(self.account, self.granted.get() - used);
        self.granted.set(used);
        self.used.set(used);
    }

    /// Why something was refused, if anything was.
    pub fn shortage(&self) -> Option<Shortage> {
        self.shortage.get()
    }

    /// Leaves what was used charged for as long as the pool lasts.
    pub fn keep(self) {
        self.granted.set(self.granted.get() - self.used.get());
    }

    /// So many bytes, out of no shared pool.
    pub fn of(size: usize) -> Self {
        Pool::for_work(size).reservation(Account::Shared)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.pool.release(self.account, self.granted.get());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn take_all(pool: &Arc<Pool>, cgroup: u64) -> Reservation {
        let reservation = pool.reservation(Account::Cgroup(Some(CgroupId(cgroup))));
        while reservation.take(1).is_some() {}
        reservation
    }

    #[test]
    fn greedy_cgroups_stay_within_the_pool_and_each_gets_its_guarantee() {
        let pool = Pool::for_answer(30_000, 10);
        let all: Vec<_> = (0..10).map(|cgroup| take_all(&pool, cgroup)).collect();
        assert!(all.iter().all(|one| one.used() >= 1000));
        assert!(all.iter().map(Reservation::used).sum::<usize>() <= 30_000);
        assert_eq!(all[0].shortage(), Some(Shortage::TooLarge));
        assert_eq!(all[1].shortage(), Some(Shortage::Crowded));
    }

    #[test]
    fn memory_returns_unless_it_is_kept() {
        let pool = Pool::for_answer(30_000, 2);
        let alone = take_all(&pool, 1).used();
        let again = take_all(&pool, 1);
        assert_eq!(again.used(), alone);
        again.keep();
        assert_eq!(take_all(&pool, 1).used(), 0);
    }
}
