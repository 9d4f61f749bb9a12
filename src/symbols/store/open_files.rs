//! Keeps a bounded number of files open, so that they can be read after their processes exit.

use std::path::Path;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::fair_lru::FairLru;
use super::queue::Claim;
use crate::model::{FileId, Map, Mapping};
use crate::symbols::module::{Module, ModuleKey, Source, VDSO, WeakModule};
use crate::symbols::open::OpenFile;

const MAX_OPEN: usize = 128;
/// Of the limit on descriptors, one part in this many is for these files.
const DESCRIPTOR_SHARE: u64 = 16;
/// An open file keeps its mount busy, so it is closed this long after it was last named from.
const IDLE_TIME: Duration = Duration::from_secs(30);
const MAX_CANDIDATES: usize = 4;

/// A module that keeps a file open.
struct User {
    module: WeakModule,
    /// `None` until its names have been asked for.
    named: Option<Instant>,
}

impl User {
    fn is_active(&self, now: Instant) -> bool {
        self.module.upgrade().is_some() && self.named.is_none_or(|named| now < named + IDLE_TIME)
    }
}

/// Only a worker may drop one of these, since closing a file can block.
pub struct HeldFile {
    pub file: OpenFile,
    /// That of the job that opened it.
    pub claim: Claim,
    /// By [`WeakModule::id`].
    users: Map<usize, User>,
}

impl HeldFile {
    pub fn new(file: OpenFile, claim: Claim) -> Self {
        Self {
            file,
            claim,
            users: Map::default(),
        }
    }

    pub fn awaits_naming(&self) -> bool {
        let mut users = self.users.values();
        users.any(|user| user.named.is_none() && user.module.upgrade().is_some())
    }
}

#[derive(Default)]
pub struct OpenFiles(FairLru<HeldFile>);

fn may_be_mapped(file: &OpenFile, mapping: &Mapping) -> bool {
    let OpenFile::Elf(image) = file else {
        return false;
    };
    match &mapping.file {
        _ if mapping.path == Path::new(VDSO) => image.is_in_memory(),
        FileId::Inode(inode) => inode.number == image.key.inode.number,
        FileId::Build(_) | FileId::Unknown => mapping.original_path() == image.path,
    }
}

impl OpenFiles {
    pub fn limit() -> usize {
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        MAX_OPEN.min((descriptors / DESCRIPTOR_SHARE) as usize)
    }

    pub fn count(&self) -> usize {
        self.0.total_cost()
    }

    pub fn get(&self, source: Source) -> Option<&OpenFile> {
        Some(&self.0.get(source)?.file)
    }

    /// The open files that may be a module's. Only a worker can tell for sure.
    pub fn candidates(&self, key: &ModuleKey) -> Vec<OpenFile> {
        let is_candidate = |source: Source, file: &OpenFile| match (key, source) {
            (ModuleKey::File { mapping, .. }, Source::Mapped(_)) => may_be_mapped(file, mapping),
            (ModuleKey::Jit(wanted), Source::PerfMap { pid, .. }) => *wanted == pid,
            _ => false,
        };
        self.0
            .iter()
            .filter(|(source, held)| is_candidate(*source, &held.file))
            .take(MAX_CANDIDATES)
            .map(|(_, held)| held.file.clone())
            .collect()
    }

    /// Holds a source's file. Returns the one that it held before, if that is another.
    #[must_use]
    pub fn hold(&mut self, source: Source, mut new: HeldFile) -> Option<HeldFile> {
        let mut old = self.0.remove(source);
        if let Some(old) = &mut old {
            new.users = std::mem::take(&mut old.users);
        }
        let replaced = old.filter(|old| !old.file.is_clone_of(&new.file));
        self.insert(source, new);
        replaced
    }

    fn insert(&mut self, source: Source, held: HeldFile) {
        let account = held.claim.lane.account;
        self.0.insert(source, held, account, 1);
    }

    /// Keeps the module's file open for it, if it is open. `named` is when its names were last asked for.
    pub fn add_user(&mut self, module: &Module, named: Option<Instant>) {
        if let Some(source) = module.source()
            && let Some(mut held) = self.0.remove(source)
        {
            let module = module.downgrade();
            held.users.insert(module.id(), User { module, named });
            self.insert(source, held);
        }
    }

    /// A file to close, if there are too many.
    pub fn take_excess(&mut self) -> Option<(Source, HeldFile)> {
        if self.count() <= Self::limit() {
            return None;
        }
        self.0.evict()
    }

    /// The files that no module needs any more.
    pub fn take_unused(&mut self, now: Instant) -> Vec<HeldFile> {
        let mut unused = Vec::new();
        for (source, held) in self.0.iter_mut() {
            held.users.retain(|_, user| user.is_active(now));
            if held.users.is_empty() {
                unused.push(source);
            }
        }
        let remove = |source| self.0.remove(source);
        unused.into_iter().filter_map(remove).collect()
    }
}
