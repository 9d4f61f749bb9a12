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
pub use selection::{Selection, matches_lineage};
pub use shape::Shape;

use crate::host::Tree;
use crate::model::{Labels, Map, Owner, Text};

/// The cgroups of this node, and their names.
pub struct Directory {
    pub tree: Arc<Tree>,
    /// Labels from the kubelet's log links, by short container id and by pod uid.
    links: RwLock<Table>,
    /// Labels from the API server, by pod uid.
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
        if table.write().replace(current) {
            self.renames.fetch_add(1, Ordering::Release);
        }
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

    /// A cgroup's labels. Where sources differ, the first one counts.
    pub fn owner(&self, path: &Text) -> Owner {
        let shape = Shape::of(path);
        let pod_uid = shape.pod_uid.as_deref();
        let short_id = shape.container_id.map(|id| &id[..SHORT_ID]);
        let mut labels: Vec<(Cow<str>, Text)> = vec![
            ("cgroup".into(), path.clone()),
            ("cgroup_kind".into(), <&str>::from(shape.kind).into()),
        ];
        let mut add = |key: &str, value: &str| {
            if labels.iter().all(|(known, _)| known != key) {
                labels.push((key.to_owned().into(), value.into()));
            }
        };
        let links = self.links.read();
        let pods = self.pods.read();
        let sources = [
            short_id.and_then(|id| links.get(id)),
            pod_uid.and_then(|uid| links.get(uid)),
            pod_uid.and_then(|uid| pods.get(uid)),
        ];
        for pairs in sources.into_iter().flatten() {
            for (key, value) in pairs {
                add(key, value);
            }
        }
        if pod_uid.is_none()
            && let Some(short_id) = short_id
        {
            add("container", short_id);
        }
        if let Some(unit) = shape.unit {
            add("unit", unit);
        }
        Owner {
            path: path.clone(),
            labels: Labels::from_iter(labels),
        }
    }
}
