//! Which functions or system calls of a cgroup are published: a top-N whose members change little, within a budget
//! of new series.

use std::hash::Hash;
use std::time::{Duration, Instant};

use crate::model::Map;

/// The weight that the past keeps at each run.
const DECAY: f64 = 0.7;
/// How much better than a member a newcomer must be.
const MEMBER_ADVANTAGE: f64 = 1.25;
/// What has this share of a run enters at once, whatever the past.
const HOT_SHARE: f64 = 0.05;
/// A counter stays for this long after it has left the top, which is as long as Prometheus looks back.
const KEPT_FOR: Duration = Duration::from_secs(300);
/// And for at least this many runs.
const KEPT_RUNS: u32 = 3;

/// How long a counter outlives its place in the top, in a session whose runs are `every` apart.
pub fn retention(every: Duration) -> Duration {
    KEPT_FOR.max(every.saturating_mul(KEPT_RUNS))
}

/// The series that a session may still add. It refills evenly over an hour.
pub struct NewSeriesBudget {
    per_hour: f64,
    left: f64,
    refilled: Instant,
    refusals: u64,
}

impl NewSeriesBudget {
    pub fn new(per_hour: usize, now: Instant) -> Self {
        Self {
            per_hour: per_hour as f64,
            left: per_hour as f64,
            refilled: now,
            refusals: 0,
        }
    }

    pub fn refill(&mut self, per_hour: usize, now: Instant) {
        let hours = (now - self.refilled).as_secs_f64() / 3600.0;
        self.refilled = now;
        self.per_hour = per_hour as f64;
        self.left = (self.left + hours * self.per_hour).min(self.per_hour);
    }

    /// The last quarter is kept for what is hot.
    pub fn spend(&mut self, series: usize, heat: Heat) -> bool {
        let reserve = match heat {
            Heat::Hot => 0.0,
            Heat::Sampled | Heat::Absent => self.per_hour / 4.0,
        };
        if self.left - (series as f64) < reserve {
            self.refusals += 1;
            return false;
        }
        self.left -= series as f64;
        true
    }

    /// How often a newcomer was kept out since the last call.
    pub fn take_refusals(&mut self) -> u64 {
        std::mem::take(&mut self.refusals)
    }
}

/// How much of the last run a candidate had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Heat {
    Hot,
    Sampled,
    Absent,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Membership {
    #[default]
    Never,
    Member,
    /// Its series have been paid for, so its return is free.
    Former,
}

#[derive(Clone, Copy, Default)]
struct History {
    /// Its share, averaged over runs with decay.
    score: f64,
    membership: Membership,
}

struct Candidate<K> {
    key: K,
    heat: Heat,
    /// What orders the candidates of one heat.
    weight: f64,
    history: History,
}

pub struct TopN<K>(Map<K, History>);

impl<K> Default for TopN<K> {
    fn default() -> Self {
        Self(Map::default())
    }
}

impl<K: Clone + Ord + Hash> TopN<K> {
    /// Takes in a run's shares, the largest first, and picks `n` members. `admit` decides on each newcomer.
    pub fn update(
        &mut self,
        shares: &[(&K, f64)],
        n: usize,
        mut admit: impl FnMut(&K, Heat) -> bool,
    ) {
        let mut members = 0;
        for (rank, candidate) in self.rank(shares, n).into_iter().enumerate() {
            let Candidate {
                key,
                heat,
                mut history,
                ..
            } = candidate;
            let is_newcomer = history.membership == Membership::Never;
            if members < n && (!is_newcomer || (heat != Heat::Absent && admit(&key, heat))) {
                history.membership = Membership::Member;
                members += 1;
            } else if rank >= 4 * n {
                continue;
            } else if !is_newcomer {
                history.membership = Membership::Former;
            }
            self.0.insert(key, history);
        }
    }

    /// Takes out all that is known, with the run's `2 n` largest added, the best first.
    fn rank(&mut self, shares: &[(&K, f64)], n: usize) -> Vec<Candidate<K>> {
        for history in self.0.values_mut() {
            history.score *= DECAY;
        }
        let mut latest = Map::default();
        for (rank, (key, share)) in shares.iter().enumerate() {
            if rank < 2 * n || self.0.contains_key(*key) {
                self.0.entry((*key).clone()).or_default().score += (1.0 - DECAY) * share;
                latest.insert(*key, *share);
            }
        }
        let mut candidates = Vec::new();
        for (key, history) in self.0.drain() {
            let advantage = match history.membership {
                Membership::Member => MEMBER_ADVANTAGE,
                Membership::Never | Membership::Former => 1.0,
            };
            let (heat, weight) = match latest.get(&key) {
                Some(share) if share * advantage >= HOT_SHARE => (Heat::Hot, *share),
                Some(_) => (Heat::Sampled, history.score),
                None => (Heat::Absent, history.score),
            };
            candidates.push(Candidate {
                key,
                heat,
                weight: weight * advantage,
                history,
            });
        }
        candidates.sort_by(|a, b| {
            let by_weight = b.weight.total_cmp(&a.weight);
            a.heat.cmp(&b.heat).then(by_weight).then(a.key.cmp(&b.key))
        });
        candidates
    }

    pub fn contains(&self, key: &K) -> bool {
        let history = self.0.get(key);
        history.is_some_and(|history| history.membership == Membership::Member)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The members of a top 2 after a run, where a newcomer costs three series.
    fn members(
        top: &mut TopN<char>,
        budget: &mut NewSeriesBudget,
        shares: &[(char, f64)],
    ) -> String {
        let borrowed: Vec<_> = shares.iter().map(|(key, share)| (key, *share)).collect();
        top.update(&borrowed, 2, |_, heat| budget.spend(3, heat));
        let keys = shares.iter().map(|(key, _)| *key);
        keys.filter(|key| top.contains(key)).collect()
    }

    #[test]
    fn noise_changes_no_member_and_a_hot_function_enters_at_once() {
        let mut top = TopN::default();
        let mut budget = NewSeriesBudget::new(1000, Instant::now());
        let mut run = |shares: &[(char, f64)]| members(&mut top, &mut budget, shares);
        for _ in 0..5 {
            assert_eq!(run(&[('a', 0.9), ('b', 0.021), ('c', 0.02)]), "ab");
        }
        assert_eq!(run(&[('a', 0.9), ('c', 0.03), ('b', 0.015)]), "ab");
        assert_eq!(run(&[('d', 0.6), ('e', 0.3), ('a', 0.06)]), "de");
    }

    #[test]
    fn a_spent_budget_keeps_newcomers_out_and_lets_old_members_back() {
        let mut top = TopN::default();
        let mut budget = NewSeriesBudget::new(9, Instant::now());
        let mut run = |shares: &[(char, f64)]| members(&mut top, &mut budget, shares);
        assert_eq!(run(&[('a', 0.5), ('b', 0.4)]), "ab");
        assert_eq!(run(&[('c', 0.5), ('d', 0.4)]), "c");
        assert_eq!(run(&[('a', 0.5), ('b', 0.4)]), "ab");
        assert_eq!(budget.take_refusals(), 1);
    }
}
