//! The job that finds and opens a module's file. It runs on a worker, since any step may block.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use rustix::io::Errno;

use super::budget::{Account, Reservation};
use super::elf::Elf;
use super::image::Image;
use super::locate::{self, Locator};
use super::module::{Identity, ModuleKey, Source, VDSO};
use super::root::{RegularFile, Root, open_regular};
use super::settings::Context;
use crate::model::{Mapping, Pid, Problem, text};

/// Dropping the last clone closes the file, which can block.
#[derive(Clone, Debug)]
pub enum OpenFile {
    Elf(Arc<Image>),
    /// A perf map or a jitdump.
    Growing(Arc<File>),
}

impl OpenFile {
    pub fn is_clone_of(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Elf(one), Self::Elf(other)) => Arc::ptr_eq(one, other),
            (Self::Growing(one), Self::Growing(other)) => Arc::ptr_eq(one, other),
            _ => false,
        }
    }
}

pub enum Opening {
    Found {
        identity: Identity,
        /// A process may write its perf map later.
        file: Option<OpenFile>,
    },
    /// The file is gone, as is common once a process has exited.
    Missing,
    Failed(Problem),
}

impl Opening {
    fn of_mapped(image: Arc<Image>) -> Self {
        Self::Found {
            identity: Identity {
                source: Source::Mapped(image.key),
                real_path: None,
            },
            file: Some(OpenFile::Elf(image)),
        }
    }

    fn into_jit_dump(self) -> Self {
        let Self::Found {
            file: Some(OpenFile::Elf(image)),
            ..
        } = self
        else {
            return self;
        };
        Self::Found {
            identity: Identity {
                source: Source::JitDump(image.key.inode),
                real_path: None,
            },
            file: image.duplicate_file().map(Arc::new).map(OpenFile::Growing),
        }
    }
}

/// `candidates` are open files, one of which may be the module's.
pub fn open(
    context: &Context,
    key: &ModuleKey,
    account: Account,
    candidates: &[OpenFile],
) -> Opening {
    let memory = context.working_memory.reservation(account);
    match key {
        ModuleKey::File { mapping, lineage } => {
            open_mapped(context, mapping, lineage, candidates, &memory)
        }
        ModuleKey::JitDump { mapping, lineage } => {
            open_mapped(context, mapping, lineage, &[], &memory).into_jit_dump()
        }
        ModuleKey::Jit(pid) => open_perf_map(context, *pid, candidates),
        ModuleKey::Firmware(Some(path)) => open_firmware(path, &memory).unwrap_or_else(|error| {
            let cause = format!("{}: {error}", path.display());
            Opening::Failed(Problem::degraded(cause, "correct `firmware`"))
        }),
        ModuleKey::Kernel | ModuleKey::Firmware(None) | ModuleKey::Opaque(_) => Opening::Missing,
    }
}

fn open_mapped(
    context: &Context,
    mapping: &Mapping,
    lineage: &[Pid],
    candidates: &[OpenFile],
    memory: &Reservation,
) -> Opening {
    let image_of = |file: &OpenFile| match file {
        OpenFile::Elf(image) => Some(image.clone()),
        OpenFile::Growing(_) => None,
    };
    let images: Vec<_> = candidates.iter().filter_map(image_of).collect();
    let locator = Locator {
        mapping,
        open: &images,
        memory,
    };
    let in_perf_cache = || locator.in_build_id_cache(&context.settings.build_id_caches);
    if mapping.path == Path::new(VDSO) {
        let image = match context.settings.symfs {
            Some(_) => locator.recorded_vdso().or_else(in_perf_cache),
            None => locator.live_vdso(),
        };
        return image.map_or(Opening::Missing, Opening::of_mapped);
    }
    let found = match &context.settings.symfs {
        Some(symfs) => locator
            .recorded(symfs)
            .or_else(|error| in_perf_cache().ok_or(error)),
        None => locator.live(&context.host, lineage),
    };
    match found {
        Ok(image) => Opening::of_mapped(image),
        Err(error) => {
            problem_of(context, mapping, lineage, &error).map_or(Opening::Missing, Opening::Failed)
        }
    }
}

/// `None` for what the operator can do nothing about.
fn problem_of(
    context: &Context,
    mapping: &Mapping,
    lineage: &[Pid],
    error: &io::Error,
) -> Option<Problem> {
    let path = super::label(&text(mapping.path.as_os_str().as_encoded_bytes()));
    let lacks_descriptors = matches!(
        Errno::from_io_error(error),
        Some(Errno::MFILE | Errno::NFILE)
    );
    // A process can put any path in the way. EPERM is what `map_files` gives without CAP_CHECKPOINT_RESTORE.
    let is_ordinary = matches!(
        Errno::from_io_error(error),
        None | Some(
            Errno::NOENT
                | Errno::NOTDIR
                | Errno::LOOP
                | Errno::NAMETOOLONG
                | Errno::SRCH
                | Errno::PERM
        )
    );
    // The links of a process that is just ending give EACCES.
    let is_alive = || {
        lineage
            .first()
            .is_some_and(|pid| context.host.process(*pid).is_some())
    };
    match error.kind() {
        ErrorKind::InvalidData => Some(Problem::degraded(
            format!("{path} is not the recorded file: its build id differs"),
            "point --symfs at a copy of the recorded machine's files",
        )),
        ErrorKind::PermissionDenied if !context.host.privilege().sys_ptrace => {
            Some(Problem::degraded(
                "the files of other users' processes cannot be read",
                "grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
            ))
        }
        ErrorKind::WouldBlock => Some(Problem::degraded(
            format!("{path} shows as [unknown]: another process holds a lease on it"),
            "wait for the lease to end",
        )),
        _ if lacks_descriptors => Some(Problem::degraded(
            format!("sampled files cannot be opened: {error}"),
            "raise the limit on open files",
        )),
        _ if !is_ordinary && context.settings.symfs.is_none() && is_alive() => {
            Some(Problem::degraded(
                format!("{path} shows as [unknown], since it cannot be opened: {error}"),
                "grant CAP_DAC_READ_SEARCH, and see whether a security module or a seccomp filter refuses",
            ))
        }
        _ => None,
    }
}

fn open_firmware(path: &Path, memory: &Reservation) -> io::Result<Opening> {
    let path = path.canonicalize()?;
    let root = Arc::new(Root::new("/".as_ref())?);
    let image = Image::of_file(open_regular(&path)?, path.clone(), Some(root))?;
    if Elf::parse(&image, memory).is_none() {
        return Err(io::Error::other("not a little-endian ELF file"));
    }
    Ok(Opening::Found {
        identity: Identity {
            source: Source::Firmware(image.key),
            real_path: Some(path),
        },
        file: Some(OpenFile::Elf(Arc::new(image))),
    })
}

fn open_perf_map(context: &Context, pid: Pid, candidates: &[OpenFile]) -> Opening {
    let (started, found) = match &context.settings.symfs {
        Some(symfs) => {
            let path = symfs.join(format!("tmp/perf-{pid}.map"));
            (0, RegularFile::at(&path).ok())
        }
        None => match context.host.process(pid) {
            Some(process) => (process.started, locate::perf_map(&context.host, &process)),
            None => return Opening::Missing,
        },
    };
    Opening::Found {
        identity: Identity {
            source: Source::PerfMap { pid, started },
            real_path: None,
        },
        file: found.and_then(|found| reuse_or_open(&found, candidates)),
    }
}

fn reuse_or_open(perf_map: &RegularFile, candidates: &[OpenFile]) -> Option<OpenFile> {
    for candidate in candidates {
        if let OpenFile::Growing(file) = candidate
            && let Ok(open) = file.metadata()
            && open.dev() == perf_map.metadata.dev()
            && open.ino() == perf_map.metadata.ino()
        {
            return Some(candidate.clone());
        }
    }
    Some(OpenFile::Growing(Arc::new(perf_map.open().ok()?)))
}
