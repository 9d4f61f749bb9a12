//! Where sampled code lies, before and after its file is opened.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::image::{Image, Key};
use super::{Return, locate, unwind};
use crate::model::{Mapping, Pid, Text, text};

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

/// A place, opened.
#[derive(Clone, Debug)]
pub struct OpenModule {
    /// The file's path, or a name in brackets.
    pub name: Text,
    pub(super) content: Content,
}

#[derive(Clone, Debug)]
pub(super) enum Content {
    Nothing,
    Kernel,
    Elf(Key, Option<Arc<Image>>),
    PerfMap(Arc<File>),
    /// The perf map was not there yet, or there was no room to hold it.
    LatePerfMap(Pid),
}

impl OpenModule {
    pub(super) fn of_file(mapping: &Mapping, content: Content) -> Self {
        Self {
            name: text(locate::plain_path(mapping).as_os_str().as_bytes()),
            content,
        }
    }

    pub(super) fn of_jit(content: Content) -> Self {
        Self {
            name: "[jit]".into(),
            content,
        }
    }

    /// Modules with equal identities can be looked up together.
    pub fn identity(&self) -> Option<impl Ord + Clone + use<>> {
        if let Content::Elf(key, _) = self.content {
            Some((key, self.name.clone()))
        } else {
            None
        }
    }

    pub fn is_kernel(&self) -> bool {
        matches!(self.content, Content::Kernel)
    }

    /// For a C library, where the code at each file address keeps its return address.
    pub fn c_library_returns(&self, addresses: &[u64]) -> Option<Vec<Option<Return>>> {
        let Content::Elf(_, Some(image)) = &self.content else {
            return None;
        };
        let is_c_library = ["/libc.so", "/libc-", "/libpthread", "/ld-musl-"]
            .iter()
            .any(|name| self.name.contains(name));
        is_c_library
            .then(|| unwind::returns(image, addresses))
            .flatten()
    }
}
