//! Sampled code, and the identity of what names it.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, Weak};

use super::budget::Account;
use super::image::FileKey;
use crate::model::{CgroupId, Inode, Mapping, Pid, Text, text};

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
    /// The same, as the jitdump file of this mapping names it.
    JitDump {
        mapping: Arc<Mapping>,
        lineage: Vec<Pid>,
    },
    /// A device's code, with its ELF file if the operator named one.
    Firmware(Option<PathBuf>),
    /// Code that cannot be named, with its module.
    Opaque(Text),
}

fn path_text(path: &Path) -> Text {
    text(path.as_os_str().as_bytes())
}

impl ModuleKey {
    /// The mapping of the file that is to be opened.
    pub fn mapping(&self) -> Option<&Mapping> {
        match self {
            Self::File { mapping, .. } | Self::JitDump { mapping, .. } => Some(mapping),
            _ => None,
        }
    }

    fn name(&self) -> Text {
        match self {
            Self::Kernel => "[kernel]".into(),
            Self::File { mapping, .. } => path_text(mapping.original_path()),
            Self::Jit(_) | Self::JitDump { .. } => "[jit]".into(),
            Self::Firmware(_) => "[firmware]".into(),
            Self::Opaque(name) => name.clone(),
        }
    }

    /// What a problem calls it.
    pub(super) fn description(&self) -> String {
        match self {
            Self::Jit(pid) => format!("the perf map of process {pid}"),
            Self::JitDump { mapping, .. } => super::label(&path_text(&mapping.path)).to_string(),
            Self::Firmware(Some(path)) => path.display().to_string(),
            _ => super::label(&self.name()).to_string(),
        }
    }
}

/// What names are read from. Modules with one source share its descriptor and its tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Kernel,
    /// An ELF file that is asked by file offset.
    Mapped(FileKey),
    /// An ELF file that is asked by address.
    Firmware(FileKey),
    /// The unwind table of an ELF file, which is kept apart from its names.
    Unwind(FileKey),
    JitDump(Inode),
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
            ModuleKey::Jit(_) | ModuleKey::JitDump { .. } | ModuleKey::Firmware(Some(_)) => true,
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

    /// The mapped file, once it has been found.
    pub fn file(&self) -> Option<FileKey> {
        match self.source()? {
            Source::Mapped(file) => Some(file),
            _ => None,
        }
    }

    /// The file's path, or a name in brackets.
    pub(super) fn name(&self) -> Text {
        let identity = self.0.identity.get();
        match identity.and_then(|identity| identity.real_path.as_deref()) {
            Some(path) => path_text(path),
            None => self.key().name(),
        }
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
