//! Which cgroups are published, and as what: container, pod or unit.

mod accounts;
mod selection;
mod shape;

use std::sync::Arc;

pub use accounts::{Account, Accounts};
pub use selection::Selection;
pub use shape::Shape;

use crate::host::Tree;
use crate::model::{Labels, Owner, Text};

/// The cgroups of this node, and their names.
pub struct Directory {
    pub tree: Arc<Tree>,
}

impl Directory {
    pub fn new(tree: Arc<Tree>) -> Self {
        Self { tree }
    }

    /// Changes whenever a cgroup or a name does.
    pub fn generation(&self) -> u64 {
        self.tree.generation()
    }

    pub fn owner(&self, path: &Text) -> Owner {
        let shape = Shape::of(path);
        let mut labels = vec![("cgroup", &**path), ("cgroup_kind", shape.kind.into())];
        labels.extend(shape.unit.map(|unit| ("unit", unit)));
        Owner { path: path.clone(), labels: Labels::new(&labels) }
    }
}
