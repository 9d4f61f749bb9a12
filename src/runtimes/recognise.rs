//! Finds the runtime among a process's files, and opens the process for reading.

use std::io;
use std::sync::Arc;

use super::RUNTIMES;
use super::memory::{PageCache, Source};
use super::runtime::{Reader, Refusal, Runtime, RuntimeFile};
use crate::host::Host;
use crate::kernel::{ProcessMemory, ProcfsMemory};
use crate::model::{Arch, Language, Mapping, Pid, Problem, RuntimeProcess, State, Text};
use crate::symbols::UnwindTable;

/// No more libraries of one process are looked at.
const MAX_CANDIDATES: usize = 8;
const UNKNOWN_VERSION: &str = "unknown";

fn enabled(languages: &[Language]) -> impl Iterator<Item = &'static dyn Runtime> {
    let is_enabled = |runtime: &&dyn Runtime| languages.contains(&runtime.language());
    RUNTIMES.into_iter().filter(is_enabled)
}

/// Those of a process's executable mappings of files that may hold a runtime. Its own program comes last.
pub fn candidates<'a>(
    mappings: impl Iterator<Item = &'a Arc<Mapping>> + Clone,
    languages: &[Language],
) -> Vec<Arc<Mapping>> {
    let is_library = |mapping: &&Arc<Mapping>| {
        let name = mapping.original_path().file_name().unwrap_or_default();
        enabled(languages).any(|runtime| runtime.is_library(name))
    };
    let libraries = mappings.clone().filter(is_library).take(MAX_CANDIDATES);
    // The kernel maps a program below its libraries.
    let program = mappings.clone().min_by_key(|mapping| mapping.start);
    let mut candidates: Vec<Arc<Mapping>> = Vec::new();
    for candidate in libraries.chain(program) {
        // V8 maps a part of its file a second time. The largest mapping is the loader's.
        let of_file = mappings.clone().filter(|one| one.path == candidate.path);
        let largest = of_file.max_by_key(|one| one.end - one.start);
        candidates.extend(largest.filter(|one| !candidates.contains(one)).cloned());
    }
    candidates
}

/// A process with a reader.
pub struct OpenProcess {
    pub source: Source,
    pub reader: Box<dyn Reader>,
}

impl OpenProcess {
    /// The memory that its caches take.
    pub fn bytes(&self) -> usize {
        self.reader.bytes() + self.source.sightings.bytes()
    }

    pub fn forget(&mut self) {
        self.reader.forget();
        self.source.sightings.forget();
    }
}

/// Opens the memory of a process.
pub type OpenMemory = fn(&Host, Pid) -> io::Result<Box<dyn ProcessMemory>>;

pub fn open_procfs_memory(host: &Host, pid: Pid) -> io::Result<Box<dyn ProcessMemory>> {
    Ok(Box::new(ProcfsMemory::open(host, pid)?))
}

/// A runtime, and where a process has it.
pub struct Recognised {
    runtime: &'static dyn Runtime,
    pub mapping: Arc<Mapping>,
    table: Arc<UnwindTable>,
}

pub fn unreadable() -> Problem {
    Problem::new(
        State::Failed,
        "its memory does not hold what its runtime should",
        "if it goes on after the process has started, report the runtime's build",
    )
}

fn cannot_open(error: &io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::PermissionDenied => Problem::new(
            State::Denied,
            "its memory may not be read",
            "grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH",
        ),
        _ => Problem::new(
            State::Failed,
            format!("its memory cannot be opened: {error}"),
            "raise the limit on open files",
        ),
    }
}

/// Without the right to read a process's memory, its files may not be read either, and only its name hints at a
/// runtime.
pub fn denied_by_name(host: &Host, pid: Pid, languages: &[Language]) -> Option<RuntimeProcess> {
    let name = host.process(pid)?.name;
    let has_name = |runtime: &&dyn Runtime| {
        let version = name.strip_prefix(runtime.usual_name());
        version.is_some_and(|version| version.chars().all(|c| c.is_ascii_digit() || c == '.'))
    };
    let runtime = enabled(languages).find(has_name)?;
    let problem = cannot_open(&ProcfsMemory::open(host, pid).err()?);
    (problem.state == State::Denied).then(|| RuntimeProcess {
        pid,
        language: runtime.language(),
        version: UNKNOWN_VERSION.into(),
        problem: Some(problem),
    })
}

impl Recognised {
    /// `None` if the mapped file, whose table this is, holds no runtime.
    pub fn new(
        mapping: Arc<Mapping>,
        table: Arc<UnwindTable>,
        languages: &[Language],
    ) -> Option<Self> {
        let runtime = enabled(languages).find(|runtime| runtime.is_in(&table.exports))?;
        Some(Self {
            runtime,
            mapping,
            table,
        })
    }

    pub fn language(&self) -> Language {
        self.runtime.language()
    }

    pub fn version(&self) -> Text {
        let version = self.runtime.version(&self.table.exports);
        version.unwrap_or_else(|| UNKNOWN_VERSION.into())
    }

    /// A problem whose state is `failed` may pass.
    pub fn open(
        &self,
        host: &Host,
        pid: Pid,
        open_memory: OpenMemory,
        pages: &mut PageCache,
    ) -> Result<OpenProcess, Problem> {
        let memory = open_memory(host, pid).map_err(|error| cannot_open(&error))?;
        let mut source = Source::new(memory);
        let file = RuntimeFile {
            arch: Arch::named(host.machine.arch),
            path: self.mapping.path.clone(),
            exports: &self.table.exports,
            bias: self.table.bias(&self.mapping).ok_or_else(unreadable)?,
        };
        pages.clear();
        match self.runtime.open(&file, &mut source.for_sample(pages, 0)) {
            Ok(reader) => Ok(OpenProcess { source, reader }),
            Err(Refusal::Unreadable) => Err(unreadable()),
            Err(Refusal::Unsupported(cause)) => Err(Problem::unsupported(
                cause,
                "run a version that docs/runtimes.md lists, or have it write a perf map",
            )),
        }
    }
}
