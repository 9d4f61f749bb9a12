//! Small ids for the owners, modules and threads that samples have hit, so that counting a sample copies no text.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use crate::config::SymbolDepth;
use crate::host::Tree;
use crate::identity::matches_lineage;
use crate::model::{
    CgroupId, FairBudget, Function, Map, OwnerId, Priority, RuntimeFunction, SampleOwner, Text,
    Thread,
};
use crate::symbols::{Module, ModuleKey, ModuleStore};
use crate::syntax::PathGlob;

/// What an owner takes beside its path: its entries here, and in the finished run.
const OWNER_BYTES: usize = 160;
/// What a module takes beside its path: its entry here, its mapping, and its handle in the store.
const MODULE_BYTES: usize = 384;
const THREAD_BYTES: usize = 160;
/// With more entries than this in a table, most are of processes and cgroups that have ended.
const CROWDED: usize = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleId(pub u32);

impl ModuleId {
    pub const UNKNOWN: Self = Self(0);
    pub const KERNEL: Self = Self(1);
    pub const GUEST: Self = Self(2);
    /// No code: frames are missing.
    pub const GAP: Self = Self(3);
    /// The functions that are read from language runtimes. See [`super::RuntimeFrame`].
    pub const RUNTIME: Self = Self(4);
}

/// A code address that no longer depends on where a process mapped it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Location {
    pub module: ModuleId,
    pub offset: u64,
}

impl Location {
    pub const UNKNOWN: Self = Self {
        module: ModuleId::UNKNOWN,
        offset: 0,
    };
    /// A function of a runtime, of which nothing more is known.
    pub const UNKNOWN_FUNCTION: Self = Self {
        module: ModuleId::RUNTIME,
        offset: u64::MAX,
    };
    pub const GAP: Self = Self {
        module: ModuleId::GAP,
        offset: 0,
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ThreadId(pub u32);

impl ThreadId {
    pub const UNKNOWN: Self = Self(0);
}

/// An id that is remembered outside the tables. It is good until they are cleared.
#[derive(Clone, Copy, Debug)]
pub struct Cached<T> {
    generation: u32,
    id: T,
}

/// A module, and the cgroup whose sample first hit it.
#[derive(Clone, Debug)]
pub struct ModuleUse {
    pub key: ModuleKey,
    /// What else may name its code, the best first.
    pub alternatives: Vec<ModuleKey>,
    pub cgroup: Option<CgroupId>,
}

impl ModuleUse {
    fn of(key: ModuleKey) -> Self {
        Self {
            key,
            alternatives: Vec::new(),
            cgroup: None,
        }
    }

    fn keys(&self) -> impl Iterator<Item = &ModuleKey> {
        [&self.key].into_iter().chain(&self.alternatives)
    }

    /// The module, and then its alternatives.
    pub fn open(&self, store: &ModuleStore, depth: SymbolDepth) -> Vec<Module> {
        let open = |key: &ModuleKey| store.open(key.clone(), self.cgroup, depth);
        self.keys().map(open).collect()
    }
}

#[derive(Default)]
struct OwnerEntry {
    owner: SampleOwner,
    cgroup: Option<CgroupId>,
    /// `None` until that is asked for, and its path is known.
    is_outside: Option<bool>,
}

/// Ids stay good from one run to the next, since a wait that began in one can end in another.
pub struct Tables {
    tree: Arc<Tree>,
    generation: u32,
    memory: usize,
    budget: FairBudget,
    owners: Vec<OwnerEntry>,
    owners_by_id: Map<(Option<CgroupId>, Option<u32>), OwnerId>,
    /// The owners whose cgroups the tree does not know.
    owners_by_path: Map<SampleOwner, OwnerId>,
    modules: Vec<ModuleUse>,
    /// For each module, whether this run has hit it.
    is_hit: Vec<bool>,
    newly_hit: Vec<ModuleId>,
    threads: Vec<Option<Arc<Thread>>>,
    pub(super) runtime_functions: IndexSet<Arc<RuntimeFunction>, RandomState>,
}

impl Tables {
    pub fn new(tree: Arc<Tree>, memory: usize) -> Self {
        let fixed = [
            ModuleKey::Opaque(Function::UNKNOWN.into()),
            ModuleKey::Kernel,
            ModuleKey::Opaque("[guest]".into()),
            ModuleKey::Opaque(Function::TRUNCATED.into()),
            ModuleKey::Opaque("[runtime]".into()),
        ];
        Self {
            tree,
            generation: 0,
            memory,
            budget: FairBudget::new(memory),
            owners: vec![OwnerEntry::default()],
            owners_by_id: Map::from_iter([((None, None), OwnerId::NODE)]),
            owners_by_path: Map::default(),
            is_hit: vec![true; fixed.len()],
            modules: fixed.map(ModuleUse::of).into(),
            newly_hit: Vec::new(),
            threads: vec![None],
            runtime_functions: IndexSet::default(),
        }
    }

    /// Forgets every id.
    pub(super) fn clear(&mut self, memory: usize) {
        *self = Self {
            generation: self.generation.wrapping_add(1),
            ..Self::new(self.tree.clone(), memory)
        };
    }

    /// Whether the next run should start with empty tables.
    pub fn is_crowded(&self) -> bool {
        let longest = self
            .owners
            .len()
            .max(self.modules.len())
            .max(self.threads.len());
        // All cgroups together, like one cgroup's threads, never get more than half. They must not stay at that limit.
        let used = self.memory - self.budget.free();
        longest > CROWDED || used > self.memory / 5 * 2
    }

    pub(super) fn cache<T>(&self, id: T) -> Cached<T> {
        Cached {
            generation: self.generation,
            id,
        }
    }

    #[inline]
    pub(super) fn cached<T>(&self, cached: Option<Cached<T>>) -> Option<T> {
        let current = cached.filter(|cached| cached.generation == self.generation)?;
        Some(current.id)
    }

    fn add_owner(&mut self, owner: SampleOwner, cgroup: Option<CgroupId>) -> Option<OwnerId> {
        // A workload can make cgroups without end, so all owners together get the share of one.
        let bytes = OWNER_BYTES + owner.cgroup.as_ref().map_or(0, |path| path.len());
        if !self.budget.take(OwnerId::NODE, bytes, Priority::Low) {
            return None;
        }
        self.owners.push(OwnerEntry {
            owner,
            cgroup,
            is_outside: None,
        });
        Some(OwnerId(self.owners.len() as u32 - 1))
    }

    /// `None` if there is no memory for another owner.
    #[inline]
    pub fn owner_by_id(
        &mut self,
        cgroup: Option<CgroupId>,
        processor: Option<u32>,
    ) -> Option<OwnerId> {
        if let Some(known) = self.owners_by_id.get(&(cgroup, processor)) {
            return Some(*known);
        }
        let owner = SampleOwner {
            cgroup: cgroup.and_then(|id| self.tree.path(id)),
            processor,
        };
        let id = self.add_owner(owner, cgroup)?;
        self.owners_by_id.insert((cgroup, processor), id);
        Some(id)
    }

    pub(super) fn owner_by_path(
        &mut self,
        cgroup: Option<Text>,
        processor: Option<u32>,
    ) -> Option<OwnerId> {
        if let Some(known) = cgroup.as_ref().and_then(|path| self.tree.get(path)) {
            return self.owner_by_id(Some(known.id), processor);
        }
        let owner = SampleOwner { cgroup, processor };
        if let Some(known) = self.owners_by_path.get(&owner) {
            return Some(*known);
        }
        let id = self.add_owner(owner.clone(), None)?;
        self.owners_by_path.insert(owner, id);
        Some(id)
    }

    /// Whether neither an owner's cgroup nor any above it matches a glob. The globs are always the same.
    pub(super) fn is_outside(&mut self, owner: OwnerId, globs: &[PathGlob]) -> bool {
        let entry = &mut self.owners[owner.index()];
        let Some(path) = &entry.owner.cgroup else {
            return false;
        };
        *entry
            .is_outside
            .get_or_insert_with(|| !matches_lineage(globs, path))
    }

    /// All owners, with the paths of cgroups that were too new to have one at first.
    pub fn owners(&mut self) -> Vec<SampleOwner> {
        for entry in &mut self.owners {
            if entry.owner.cgroup.is_none() {
                entry.owner.cgroup = entry.cgroup.and_then(|id| self.tree.path(id));
            }
        }
        let owner = |entry: &OwnerEntry| entry.owner.clone();
        self.owners.iter().map(owner).collect()
    }

    /// `None` if the owner has had its share of the memory.
    pub fn add_module(&mut self, key: ModuleKey, owner: OwnerId) -> Option<ModuleId> {
        self.add_module_with(key, Vec::new(), owner)
    }

    pub(super) fn add_module_with(
        &mut self,
        key: ModuleKey,
        alternatives: Vec<ModuleKey>,
        owner: OwnerId,
    ) -> Option<ModuleId> {
        let module = ModuleUse {
            key,
            alternatives,
            cgroup: self.owners[owner.index()].cgroup,
        };
        let path_bytes = |key: &ModuleKey| key.mapping().map_or(0, |one| one.path.capacity());
        let bytes = module
            .keys()
            .map(|key| MODULE_BYTES + path_bytes(key))
            .sum();
        if !self.budget.take(owner, bytes, Priority::High) {
            return None;
        }
        self.modules.push(module);
        self.is_hit.push(false);
        Some(ModuleId(self.modules.len() as u32 - 1))
    }

    /// The number of a runtime's function. `None` if the owner has had its share of the memory.
    pub(super) fn add_runtime_function(
        &mut self,
        function: &Arc<RuntimeFunction>,
        owner: OwnerId,
    ) -> Option<usize> {
        self.runtime_functions.get_index_of(function).or_else(|| {
            let has_room = self.budget.take(owner, function.bytes(), Priority::Low);
            has_room.then(|| self.runtime_functions.insert_full(function.clone()).0)
        })
    }

    pub fn module(&self, id: ModuleId) -> &ModuleUse {
        &self.modules[id.0 as usize]
    }

    #[inline]
    pub(super) fn hit(&mut self, module: ModuleId) {
        let is_hit = &mut self.is_hit[module.0 as usize];
        if !*is_hit {
            *is_hit = true;
            self.newly_hit.push(module);
        }
    }

    /// The modules that this run has hit for the first time since the last call.
    pub fn take_newly_hit(&mut self) -> Vec<ModuleId> {
        std::mem::take(&mut self.newly_hit)
    }

    pub(super) fn end_run(&mut self) {
        self.newly_hit.clear();
        self.is_hit.fill(false);
    }

    /// Whether the owner may add a thread. Threads give way to modules, since a name matters more.
    pub(super) fn reserve_thread(&mut self, owner: OwnerId) -> bool {
        self.budget.take(owner, THREAD_BYTES, Priority::Low)
    }

    pub(super) fn add_thread(&mut self, thread: Thread) -> ThreadId {
        self.threads.push(Some(Arc::new(thread)));
        ThreadId(self.threads.len() as u32 - 1)
    }

    /// All threads, by their ids.
    pub fn threads(&self) -> Vec<Option<Arc<Thread>>> {
        self.threads.clone()
    }
}
