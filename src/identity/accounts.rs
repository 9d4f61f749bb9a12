//! What one source keeps for each cgroup, through removal, lingering and renaming.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Directory, Selection};
use crate::model::{Block, Map, Owner, Series, Text, Tier};

pub struct Account<T> {
    pub owner: Arc<Owner>,
    pub data: T,
    /// How busy the cgroup has lately been, in the source's own terms.
    pub activity: f64,
    /// Since when its cgroup is gone, or no longer selected.
    gone: Option<Instant>,
}

impl<T> Account<T> {
    pub fn is_gone(&self) -> bool {
        self.gone.is_some()
    }

    /// `total` is the activity of all the source's accounts.
    pub fn block(&self, tier: Tier, total: f64, series: Vec<Series>) -> Arc<Block> {
        let tier = if self.is_gone() {
            Tier::Lingering
        } else {
            tier
        };
        let activity = if total > 0.0 {
            self.activity / total
        } else {
            0.0
        };
        Arc::new(Block {
            owner: Some(self.owner.clone()),
            tier,
            activity,
            series: series.into(),
        })
    }
}

/// Accounts are kept by path, so a service that restarts goes on from its totals.
pub struct Accounts<T> {
    directory: Arc<Directory>,
    pub linger: Duration,
    /// If set, a cgroup that it does not select is taken as gone.
    selection: Option<Selection>,
    by_path: Map<Text, Account<T>>,
    /// The directory's generation and renames that the accounts were last compared with.
    generation: Option<u64>,
    renames: u64,
}

impl<T: Default> Accounts<T> {
    pub fn new(directory: Arc<Directory>, linger: Duration) -> Self {
        Self {
            directory,
            linger,
            selection: None,
            by_path: Map::default(),
            generation: None,
            renames: 0,
        }
    }

    /// From the next refresh on, a cgroup that this does not select lingers and retires as a removed one does.
    pub fn select(&mut self, selection: &Selection) {
        self.selection = Some(selection.clone());
        self.generation = None;
    }

    pub fn entry(&mut self, path: &Text) -> &mut Account<T> {
        self.by_path.entry(path.clone()).or_insert_with(|| Account {
            owner: Arc::new(self.directory.owner(path)),
            data: T::default(),
            activity: 0.0,
            gone: is_gone(&self.directory, self.selection.as_ref(), path).then(Instant::now),
        })
    }

    pub fn get_mut(&mut self, path: &str) -> Option<&mut Account<T>> {
        self.by_path.get_mut(path)
    }

    pub fn remove(&mut self, path: &str) {
        self.by_path.remove(path);
    }

    pub fn clear(&mut self) {
        self.by_path.clear();
    }

    pub fn count(&self) -> usize {
        self.by_path.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account<T>> {
        self.by_path.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Account<T>> {
        self.by_path.values_mut()
    }

    pub fn total_activity(&self) -> f64 {
        self.iter()
            .filter(|account| &*account.owner.path != "/")
            .map(|account| account.activity)
            .sum()
    }

    /// Follows the directory, and retires what has lingered. At most `most_lingering` wait, the newest ones.
    /// Returns how many went early.
    pub fn refresh(&mut self, most_lingering: usize) -> usize {
        self.follow_removals();
        self.follow_renames();
        self.by_path.retain(|_, account| {
            account
                .gone
                .is_none_or(|since| since.elapsed() < self.linger)
        });
        let mut lingering = Vec::new();
        for (path, account) in &self.by_path {
            if let Some(since) = account.gone {
                lingering.push((since, path.clone()));
            }
        }
        let excess = lingering.len().saturating_sub(most_lingering);
        if excess > 0 {
            lingering.sort_unstable();
            for (_, path) in &lingering[..excess] {
                self.remove(path);
            }
        }
        excess
    }

    fn follow_removals(&mut self) {
        let generation = Some(self.directory.generation());
        if self.generation == generation {
            return;
        }
        self.generation = generation;
        for (path, account) in &mut self.by_path {
            if is_gone(&self.directory, self.selection.as_ref(), path) {
                account.gone.get_or_insert_with(Instant::now);
            } else {
                account.gone = None;
            }
        }
    }

    fn follow_renames(&mut self) {
        let renames = self.directory.renames();
        if self.renames == renames {
            return;
        }
        self.renames = renames;
        for (path, account) in &mut self.by_path {
            if account.is_gone() {
                continue;
            }
            let owner = self.directory.owner(path);
            // A cgroup can outlive its log link, and then keeps its names.
            let is_lost =
                |key| account.owner.labels.get(key).is_some() && owner.labels.get(key).is_none();
            if owner != *account.owner && !is_lost("pod") && !is_lost("container") {
                // New labels make new series. They start from zero, or the old total would look like a burst.
                account.owner = Arc::new(owner);
                account.data = T::default();
            }
        }
    }
}

fn is_gone(directory: &Directory, selection: Option<&Selection>, path: &str) -> bool {
    // The node is never removed, and nor are the cgroups of a recording.
    let can_be_removed = path != "/" && directory.tree.hierarchy.is_ok();
    let is_removed = can_be_removed && directory.tree.get(path).is_none();
    is_removed || selection.is_some_and(|selection| !selection.selects(directory, path))
}
