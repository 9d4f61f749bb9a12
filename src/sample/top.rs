//! Which functions of a cgroup are published: a top-N whose members change little, within a budget of new series.

use std::time::Instant;

use crate::model::{Function, Map};

/// The weight that the past keeps at each run.
const DECAY: f64 = 0.7;
/// How much better than a member a newcomer must be.
const EDGE: f64 = 1.25;
/// A function with this share of a run enters at once, whatever the past.
const HOT: f64 = 0.05;

/// The series that a session may still add. It refills evenly over an hour.
pub struct Budget {
    per_hour: f64,
    left: f64,
    refilled: Instant,
    /// How often a function was kept out for want of it.
    pub refused: u64,
}

impl Budget {
    pub fn new(per_hour: usize) -> Self {
        Self {
            per_hour: per_hour as f64,
            left: per_hour as f64,
            refilled: Instant::now(),
            refused: 0,
        }
    }

    pub fn refill(&mut self, per_hour: usize) {
        self.per_hour = per_hour as f64;
        let hours = std::mem::replace(&mut self.refilled, Instant::now())
            .elapsed()
            .as_secs_f64()
            / 3600.0;
        self.left = (self.left + hours * self.per_hour).min(self.per_hour);
    }

    /// The last quarter is kept for hot functions.
    fn spend(&mut self, series: usize, hot: bool) -> bool {
        let allowed = self.left - series as f64 >= if hot { 0.0 } else { self.per_hour / 4.0 };
        if allowed {
            self.left -= series as f64
        } else {
            self.refused += 1
        }
        allowed
    }
}

#[derive(Clone, Copy, Default)]
struct Standing {
    score: f64,
    member: bool,
    /// Its series exist already, so its return is free.
    paid: bool,
}

#[derive(Default)]
pub struct TopN(Map<Function, Standing>);

impl TopN {
    /// Takes in a run's shares, the largest first, and picks the members. Each new one costs `series`.
    pub fn update(
        &mut self,
        shares: &[(&Function, f64)],
        n: usize,
        series: usize,
        budget: &mut Budget,
    ) {
        let mut now = Map::default();
        self.0
            .values_mut()
            .for_each(|standing| standing.score *= DECAY);
        for (rank, (function, share)) in shares.iter().enumerate() {
            if rank < 2 * n || self.0.contains_key(*function) {
                self.0.entry((*function).clone()).or_default().score += (1.0 - DECAY) * share;
                now.insert(*function, *share);
            }
        }
        let rank = |(function, standing): (Function, Standing)| {
            let (edge, share) = (
                if standing.member { EDGE } else { 1.0 },
                now.get(&function).copied().unwrap_or(0.0),
            );
            let hot = share * edge >= HOT;
            (
                hot,
                edge * if hot { share } else { standing.score },
                share > 0.0,
                function,
                standing,
            )
        };
        let mut ranked: Vec<_> = self.0.drain().map(rank).collect();
        ranked.sort_by(|a, b| {
            (b.0, b.2)
                .cmp(&(a.0, a.2))
                .then(b.1.total_cmp(&a.1))
                .then_with(|| a.3.cmp(&b.3))
        });
        let mut members = 0;
        for (index, (hot, _, sampled, function, mut standing)) in ranked.into_iter().enumerate() {
            standing.member =
                members < n && (standing.paid || (sampled && budget.spend(series, hot)));
            standing.paid |= standing.member;
            members += usize::from(standing.member);
            if standing.member || index < 4 * n {
                self.0.insert(function, standing);
            }
        }
    }

    pub fn contains(&self, function: &Function) -> bool {
        self.0.get(function).is_some_and(|standing| standing.member)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(top: &mut TopN, budget: &mut Budget, shares: &[(&str, f64)]) -> String {
        let functions: Vec<_> = shares
            .iter()
            .map(|(name, _)| Function {
                name: (*name).into(),
                module: "m".into(),
            })
            .collect();
        top.update(
            &functions
                .iter()
                .zip(shares)
                .map(|(function, share)| (function, share.1))
                .collect::<Vec<_>>(),
            2,
            3,
            budget,
        );
        functions
            .iter()
            .filter(|function| top.contains(function))
            .map(|function| &*function.name)
            .collect()
    }

    #[test]
    fn noise_changes_no_member_and_a_hot_function_enters_at_once() {
        let (top, budget) = (&mut TopN::default(), &mut Budget::new(1000));
        (0..5).for_each(|_| {
            assert_eq!(
                run(top, budget, &[("a", 0.9), ("b", 0.021), ("c", 0.02)]),
                "ab"
            )
        });
        assert_eq!(
            run(top, budget, &[("a", 0.9), ("c", 0.03), ("b", 0.015)]),
            "ab"
        );
        assert_eq!(
            run(top, budget, &[("d", 0.6), ("e", 0.3), ("a", 0.06)]),
            "de"
        );
    }

    #[test]
    fn a_spent_budget_keeps_newcomers_out_and_lets_old_members_back() {
        let (top, budget) = (&mut TopN::default(), &mut Budget::new(9));
        assert_eq!(run(top, budget, &[("a", 0.5), ("b", 0.4)]), "ab");
        assert_eq!(run(top, budget, &[("c", 0.5), ("d", 0.4)]), "c");
        assert_eq!(
            (run(top, budget, &[("a", 0.5), ("b", 0.4)]), budget.refused),
            ("ab".into(), 1)
        );
    }
}
