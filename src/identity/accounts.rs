//! What one source keeps for each cgroup, through removal, lingering and renaming.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Directory;
use crate::model::{Block, Map, Owner, Series, Text, Tier};

pub struct Account<T> {
    pub owner: Arc<Owner>,
    pub data: T,
    /// How busy the cgroup has lately been, in the source's own terms.
    pub activity: f64,
    /// Since when its cgroup is gone.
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
            series,
        })
    }
}

/// Accounts are kept by path, so a service that restarts goes on from its totals.
pub struct Accounts<T> {
    directory: Arc<Directory>,
    pub linger: Duration,
    open: Map<Text, Account<T>>,
    generation: u64,
    renames: u64,
}

impl<T: Default> Accounts<T> {
    pub fn new(directory: Arc<Directory>, linger: Duration) -> Self {
        Self {
            directory,
            linger,
            open: Map::default(),
            generation: 0,
            renames: 0,
        }
    }

    pub fn entry(&mut self, path: &Text) -> &mut Account<T> {
        self.open.entry(path.clone()).or_insert_with(|| Account {
            owner: Arc::new(self.directory.owner(path)),
            data: T::default(),
            activity: 0.0,
            gone: is_gone(&self.directory, path).then(Instant::now),
        })
    }

    pub fn get_mut(&mut self, path: &str) -> Option<&mut Account<T>> {
        self.open.get_mut(path)
    }

    pub fn remove(&mut self, path: &str) {
        self.open.remove(path);
    }

    pub fn iter(&self) -> impl Iterator<Item = &Account<T>> {
        self.open.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Account<T>> {
        self.open.values_mut()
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
        let generation = self.directory.generation();
        if std::mem::replace(&mut self.generation, generation) != generation {
            for (path, account) in &mut self.open {
                account.gone = is_gone(&self.directory, path)
                    .then(|| account.gone.unwrap_or_else(Instant::now));
            }
        }
        let renames = self.directory.renames();
        if std::mem::replace(&mut self.renames, renames) != renames {
            for (path, account) in self
                .open
                .iter_mut()
                .filter(|(_, account)| !account.is_gone())
            {
                let owner = self.directory.owner(path);
                // A cgroup can outlive its log link, and then keeps its names.
                let lost = |key| {
                    account.owner.labels.get(key).is_some() && owner.labels.get(key).is_none()
                };
                if owner != *account.owner && !lost("pod") && !lost("container") {
                    // New labels make new series. They start from zero, or the old total would look like a burst.
                    (account.owner, account.data) = (Arc::new(owner), T::default());
                }
            }
        }
        self.open.retain(|_, account| {
            account
                .gone
                .is_none_or(|since| since.elapsed() < self.linger)
        });
        let mut lingering: Vec<_> = self
            .open
            .iter()
            .filter_map(|(path, account)| Some((account.gone?, path.clone())))
            .collect();
        let excess = lingering.len().saturating_sub(most_lingering);
        if excess > 0 {
            lingering.sort_unstable();
            lingering[..excess]
                .iter()
                .for_each(|(_, path)| self.remove(path));
        }
        excess
    }
}

/// The node never goes, and nor do the cgroups of a recording.
fn is_gone(directory: &Directory, path: &str) -> bool {
    path != "/" && directory.tree.hierarchy.is_ok() && directory.tree.get(path).is_none()
}
