//! Which cgroups are published, and as what: container, pod, workload or unit.

mod accounts;
mod names;
mod selection;
mod shape;

use std::borrow::Cow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub use accounts::{Account, Accounts};
pub use names::{Pairs, PodMetadata};
use names::{SHORT_ID, Table};
use parking_lot::RwLock;
pub use selection::Selection;
pub use shape::Shape;

use crate::host::Tree;
use crate::model::{Labels, Map, Owner, Text};

/// The cgroups of this node, and their names.
pub struct Directory {
    pub tree: Arc<Tree>,
    links: RwLock<Table>,
    pods: RwLock<Table>,
    renames: AtomicU64,
}

impl Directory {
    pub fn new(tree: Arc<Tree>) -> Self {
        Self {
            tree,
            links: RwLock::default(),
            pods: RwLock::default(),
            renames: AtomicU64::new(0),
        }
    }

    /// Changes whenever a name does.
    fn renames(&self) -> u64 {
        self.renames.load(Ordering::Acquire)
    }

    /// Changes whenever a cgroup or a name does.
    pub fn generation(&self) -> u64 {
        self.tree.generation() + self.renames()
    }

    fn replace(&self, table: &RwLock<Table>, current: &Map<String, Pairs>) {
        let changed = table.write().replace(current);
        self.renames.fetch_add(changed.into(), Ordering::Release);
    }

    pub fn read_links(&self, folder: &Path) {
        self.replace(&self.links, &names::read_links(folder));
    }

    /// Takes on the labels of all this node's pods, by uid.
    pub fn set_pods(&self, pods: &Map<String, Pairs>) {
        self.replace(&self.pods, pods);
    }

    /// Unlike a pod that ends, this keeps no names for a while.
    pub fn forget_pods(&self) {
        *self.pods.write() = Table::default();
        self.renames.fetch_add(1, Ordering::Release);
    }

    pub fn owner(&self, path: &Text) -> Owner {
        let (shape, links, pods) = (Shape::of(path), self.links.read(), self.pods.read());
        let (uid, id) = (
            shape.pod_uid.as_deref(),
            shape.container_id.map(|id| &id[..SHORT_ID]),
        );
        let mut labels: Vec<(Cow<_>, _)> = vec![
            ("cgroup".into(), path.clone()),
            ("cgroup_kind".into(), <&str>::from(shape.kind).into()),
        ];
        let known = [
            id.and_then(|id| links.get(id)),
            uid.and_then(|uid| links.get(uid)),
            uid.and_then(|uid| pods.get(uid)),
        ];
        let known = known
            .into_iter()
            .flatten()
            .flatten()
            .map(|(key, value)| (key.as_str(), value.as_str()));
        let from_path = [
            id.filter(|_| uid.is_none()).map(|id| ("container", id)),
            shape.unit.map(|unit| ("unit", unit)),
        ];
        for (key, value) in known.chain(from_path.into_iter().flatten()) {
            if labels.iter().all(|label| label.0 != key) {
                labels.push((key.to_owned().into(), value.into()));
            }
        }
        Owner {
            path: path.clone(),
            labels: Labels::from_iter(labels),
        }
    }
}
