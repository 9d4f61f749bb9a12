//! A number of bytes that many cgroups share, of which none can take all.

use super::OwnerId;

/// An owner may hold only a multiple of what is still free. So the more owners want much, the less each gets, and
/// some room is always left for one that wants little.
#[derive(Debug)]
pub struct FairBudget {
    free: usize,
    /// The bytes that each owner holds, by its id.
    held: Vec<usize>,
}

/// How much a request matters, which decides how far into the budget it may reach.
#[derive(Clone, Copy, Debug)]
pub enum Priority {
    /// An owner that is alone gets half of the budget.
    Low = 1,
    /// An owner that is alone gets three quarters.
    High = 3,
}

impl FairBudget {
    pub fn new(bytes: usize) -> Self {
        Self {
            free: bytes,
            held: Vec::new(),
        }
    }

    /// Takes bytes for an owner. Returns false, and takes nothing, if that would be more than its share.
    pub fn take(&mut self, owner: OwnerId, bytes: usize, priority: Priority) -> bool {
        if self.held.len() <= owner.index() {
            self.held.resize(owner.index() + 1, 0);
        }
        let Some(free) = self.free.checked_sub(bytes) else {
            return false;
        };
        let held = self.held[owner.index()] + bytes;
        if held > free.saturating_mul(priority as usize) {
            return false;
        }
        self.free = free;
        self.held[owner.index()] = held;
        true
    }

    /// Returns bytes that the owner has taken.
    pub fn give_back(&mut self, owner: OwnerId, bytes: usize) {
        self.held[owner.index()] -= bytes;
        self.free += bytes;
    }

    pub fn free(&self) -> usize {
        self.free
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn greedy_owners_get_equal_shares_and_leave_room_for_a_modest_one() {
        let mut budget = FairBudget::new(4000);
        let mut taken = [0; 3];
        for _ in 0..1000 {
            for (owner, total) in (1..).zip(&mut taken) {
                if budget.take(OwnerId(owner), 10, Priority::Low) {
                    *total += 10;
                }
            }
        }
        assert_eq!(taken, [1000; 3]);
        assert!(budget.take(OwnerId(9), 400, Priority::Low));
        assert!(budget.take(OwnerId(1), 10, Priority::High));
        budget.give_back(OwnerId(2), 1000);
        assert!(budget.take(OwnerId(2), 500, Priority::Low));
    }
}
