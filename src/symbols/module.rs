//! Sampled code, and the identity of what names it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use super::budget::Account;
use super::image::FileKey;
use crate::model::{CgroupId, Mapping, Pid, Text, text};

pub const VDSO: &str = "[vdso]";

/// Code that was sampled. Offsets in a file are file offsets; in the others they are addresses.
#[derive(Clone, Debug)]
pub enum ModuleKey {
    Kernel,
    /// The process comes first in `lineage`, and then its ancestors.
    File {
        mapping: Arc<Mapping>,
        lineage: Vec<Pid>,
    },
    /// Memory of a process that no file backs.
    Jit(Pid),
    /// A device's code, with its ELF file if the operator named one.
    Firmware(Option<PathBuf>),
    /// Code that cannot be named, with its module.
    Opaque(Text),
}

/// What names are read from. Modules with one source share its descriptor and its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Kernel,
    /// An ELF file that is asked by file offset.
    Mapped(FileKey),
    /// An ELF file that is asked by address.
    Firmware(FileKey),
    PerfMap {
        pid: Pid,
        /// The start time, which tells apart the processes that had the pid.
        started: u64,
    },
}

/// What opening a module found out. It never changes, so a module never gets another file's names.
#[derive(Clone, Debug)]
pub struct Identity {
    pub source: Source,
    /// The real path of a file that the operator named.
    pub real_path: Option<PathBuf>,
}

#[derive(Debug)]
struct Shared {
    key: ModuleKey,
    cgroup: Option<CgroupId>,
    identity: OnceLock<Identity>,
}

/// A handle on sampled code. Its file is closed soon after the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Module(Arc<Shared>);

/// A handle that keeps no file open.
#[derive(Clone, Debug)]
pub struct WeakModule(Weak<Shared>);

impl Module {
    pub(super) fn new(key: ModuleKey, cgroup: Option<CgroupId>) -> Self {
        Self(Arc::new(Shared {
            key,
            cgroup,
            identity: OnceLock::new(),
        }))
    }

    pub fn key(&self) -> &ModuleKey {
        &self.0.key
    }

    /// Whether its file has been found.
    pub fn is_open(&self) -> bool {
        self.source().is_some()
    }

    /// Whether it has a file that is yet to be found.
    pub(super) fn needs_opening(&self) -> bool {
        let has_file = match self.key() {
            ModuleKey::File { mapping, .. } => {
                mapping.path.is_absolute() || mapping.path == Path::new(VDSO)
            }
            ModuleKey::Jit(_) | ModuleKey::Firmware(Some(_)) => true,
            ModuleKey::Kernel | ModuleKey::Firmware(None) | ModuleKey::Opaque(_) => false,
        };
        has_file && !self.is_open()
    }

    pub(super) fn source(&self) -> Option<Source> {
        match self.key() {
            ModuleKey::Kernel => Some(Source::Kernel),
            _ => Some(self.0.identity.get()?.source),
        }
    }

    /// Only the first identity counts.
    pub(super) fn identify(&self, identity: Identity) {
        self.0.identity.get_or_init(|| identity);
    }

    pub(super) fn account(&self) -> Account {
        match self.key() {
            ModuleKey::Kernel => Account::Kernel,
            _ => Account::Cgroup(self.0.cgroup),
        }
    }

    /// The file's path, or a name in brackets.
    pub(super) fn name(&self) -> Text {
        let path_text = |path: &Path| text(path.as_os_str().as_bytes());
        match self.key() {
            ModuleKey::Kernel => "[kernel]".into(),
            ModuleKey::File { mapping, .. } => path_text(mapping.original_path()),
            ModuleKey::Jit(_) => "[jit]".into(),
            ModuleKey::Firmware(_) => {
                let identity = self.0.identity.get();
                let path = identity.and_then(|identity| identity.real_path.as_deref());
                path.map_or("[firmware]".into(), path_text)
            }
            ModuleKey::Opaque(name) => name.clone(),
        }
    }

    /// What a problem calls it.
    pub(super) fn description(&self) -> String {
        match self.key() {
            ModuleKey::Jit(pid) => format!("the perf map of process {pid}"),
            ModuleKey::Firmware(Some(path)) => path.display().to_string(),
            _ => super::label(&self.name()).to_string(),
        }
    }

    pub(super) fn is_c_library(&self) -> bool {
        let name = self.name();
        ["/libc.so", "/libc-", "/libpthread", "/ld-musl-"]
            .iter()
            .any(|part| name.contains(part))
    }

    pub(super) fn downgrade(&self) -> WeakModule {
        WeakModule(Arc::downgrade(&self.0))
    }
}

impl WeakModule {
    pub fn upgrade(&self) -> Option<Module> {
        self.0.upgrade().map(Module)
    }

    /// No other module has this number while this handle exists.
    pub fn id(&self) -> usize {
        self.0.as_ptr().addr()
    }
}
