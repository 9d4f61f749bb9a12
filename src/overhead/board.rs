//! Shares `limits.overhead` among the sources that are open. What one does not need goes to the others.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::{Map, Text};

#[derive(Default)]
struct Posts {
    /// `None` is no limit.
    budget: Option<f64>,
    /// What each source would take of its busiest CPU if it never rested.
    demands: Map<u64, f64>,
    joined: u64,
    /// For a source that is closed while it rests: when it may be opened again.
    rests: Map<Text, u64>,
}

/// Each source posts its demand here, from its own thread.
#[derive(Clone, Default)]
pub struct Board(Arc<Mutex<Posts>>);

/// One source's place on the board, until it is dropped.
pub struct Share {
    board: Board,
    id: u64,
}

/// The most that one more source may take, if none gets more than it demands and the greedy get equal parts.
fn fair_level(budget: f64, mut others: Vec<f64>) -> f64 {
    others.sort_by(f64::total_cmp);
    let mut left = budget;
    let mut sources = others.len() + 1;
    for demand in others {
        if demand >= left / sources as f64 {
            break;
        }
        left -= demand;
        sources -= 1;
    }
    left / sources as f64
}

impl Board {
    /// With the whole of each CPU's time, no source ever rests.
    pub fn set_budget(&self, share: f64) {
        self.0.lock().budget = (share < 1.0).then_some(share);
    }

    pub fn has_budget(&self) -> bool {
        self.0.lock().budget.is_some()
    }

    pub fn join(&self) -> Share {
        let mut posts = self.0.lock();
        posts.joined += 1;
        Share {
            board: self.clone(),
            id: posts.joined,
        }
    }

    /// Notes a rest that may outlast the run in which it began.
    pub fn rest_until(&self, source: &str, time: u64) {
        self.0.lock().rests.insert(source.into(), time);
    }

    pub fn is_resting(&self, source: &str, now: u64) -> bool {
        let mut posts = self.0.lock();
        posts.rests.retain(|_, until| now < *until);
        posts.budget.is_some() && posts.rests.contains_key(source)
    }
}

impl Share {
    /// Posts a demand, and returns the load that this source may put on each CPU. That is infinite without a budget.
    pub fn allowance(&self, demand: f64) -> f64 {
        let mut posts = self.board.0.lock();
        posts.demands.remove(&self.id);
        let others = posts.demands.values().copied().collect();
        posts.demands.insert(self.id, demand);
        let budget = posts.budget;
        budget.map_or(f64::INFINITY, |budget| fair_level(budget, others))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.board.0.lock().demands.remove(&self.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_sources_take_together_is_the_budget_or_all_that_they_demand() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let board = Board::default();
            board.set_budget(0.01);
            let source = |_| (board.join(), 0.02 * rng.f64().powi(3));
            let sources: Vec<_> = (0..6).map(source).collect();
            let taken = || -> f64 {
                let each = sources.iter();
                each.map(|(share, demand)| share.allowance(*demand).min(*demand))
                    .sum()
            };
            taken();
            let demanded: f64 = sources.iter().map(|(_, demand)| demand).sum();
            assert!((taken() - demanded.min(0.01)).abs() < 1e-12);
        }
    }

    #[test]
    fn a_closed_source_frees_its_part_and_all_of_the_time_is_no_limit() {
        let board = Board::default();
        board.set_budget(0.01);
        let (one, other) = (board.join(), board.join());
        other.allowance(0.5);
        assert_eq!(one.allowance(0.5), 0.005);
        drop(other);
        assert_eq!(one.allowance(0.5), 0.01);
        board.set_budget(1.0);
        assert_eq!(one.allowance(0.5), f64::INFINITY);
    }
}
