//! The owners that samples are counted under: the cgroup that a task was in, and a CPU or device if wanted.

use std::sync::Arc;

use crate::host::Tree;
use crate::model::{CgroupId, Map, Text};

const MAX_LEAVES: usize = 1 << 16;

/// An index into [`Leaves`].
pub type LeafId = u32;
/// What has no owner, and so counts for the node alone.
pub const NODE: LeafId = 0;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Leaf {
    pub cgroup: Option<Text>,
    /// The number of a CPU or a device.
    pub part: Option<u32>,
}

pub struct Leaves {
    tree: Arc<Tree>,
    all: Vec<(Leaf, Option<CgroupId>)>,
    by_id: Map<(Option<CgroupId>, Option<u32>), LeafId>,
    by_path: Map<Leaf, LeafId>,
}

impl Leaves {
    pub fn new(tree: Arc<Tree>) -> Self {
        Self {
            tree,
            all: vec![Default::default()],
            by_id: Map::from_iter([((None, None), NODE)]),
            by_path: Map::default(),
        }
    }

    fn add(all: &mut Vec<(Leaf, Option<CgroupId>)>, leaf: Leaf, id: Option<CgroupId>) -> LeafId {
        all.push((leaf, id));
        all.len() as LeafId - 1
    }

    #[inline]
    pub fn of_id(&mut self, id: Option<CgroupId>, part: Option<u32>) -> LeafId {
        match self.by_id.get(&(id, part)) {
            Some(leaf) => *leaf,
            None if self.all.len() >= MAX_LEAVES => NODE,
            None => {
                let leaf = Self::add(
                    &mut self.all,
                    Leaf {
                        cgroup: id.and_then(|id| self.tree.path(id)),
                        part,
                    },
                    id,
                );
                *self.by_id.entry((id, part)).or_insert(leaf)
            }
        }
    }

    pub fn of_path(&mut self, cgroup: Option<Text>, part: Option<u32>) -> LeafId {
        if let Some(known) = cgroup.as_ref().and_then(|path| self.tree.get(path)) {
            return self.of_id(Some(known.id), part);
        }
        if self.all.len() >= MAX_LEAVES {
            return NODE;
        }
        *self
            .by_path
            .entry(Leaf { cgroup, part })
            .or_insert_with_key(|leaf| Self::add(&mut self.all, leaf.clone(), None))
    }

    /// All leaves, with the paths of cgroups that were too new to have one at first.
    pub fn end_run(&mut self) -> Vec<Leaf> {
        for (leaf, id) in self
            .all
            .iter_mut()
            .filter(|(leaf, _)| leaf.cgroup.is_none())
        {
            leaf.cgroup = id.and_then(|id| self.tree.path(id));
        }
        self.all.iter().map(|(leaf, _)| leaf.clone()).collect()
    }
}
