//! CPUs, PMUs, cgroups and processes, read under injectable `/sys` and `/proc` roots.

mod cgroups;
mod hierarchy;
mod machine;
mod maps;
mod pmu;
mod process;
mod watch;

use std::path::{Path, PathBuf};

pub use cgroups::{Cgroup, Tree};
pub use hierarchy::Hierarchy;
pub use machine::{Chip, Machine, Privilege};
pub use pmu::Pmu;
pub use process::{ProcessInfo, Usage};
pub use watch::Watch;

use crate::model::CpuId;
use crate::syntax::CpuList;

#[derive(Debug)]
pub struct Host {
    pub sys: PathBuf,
    pub proc: PathBuf,
    pub machine: Machine,
}

/// A small file of sysfs or procfs, trimmed. Their absence is ordinary.
fn read(path: impl AsRef<Path>) -> Option<String> {
    std::fs::read(path)
        .ok()
        .map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
}

/// The names in a folder, sorted.
fn list(path: impl AsRef<Path>) -> Vec<String> {
    let entries = std::fs::read_dir(path).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

/// The value of a `key: value` or `key value` line.
fn keyed<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(key)?;
        if let Some(value) = rest.trim_start().strip_prefix(':') {
            return Some(value.trim());
        }
        // With a colon further on, this is a longer key that starts with ours.
        let value = rest.strip_prefix(' ')?;
        (!value.contains(':')).then_some(value.trim())
    })
}

impl Host {
    /// The host whose `sys` and `proc` are in this folder: `/` for the real one.
    pub fn under(root: &Path) -> Self {
        let sys = root.join("sys");
        let proc = root.join("proc");
        Self {
            machine: Machine::read(&sys, &proc),
            sys,
            proc,
        }
    }

    pub fn online(&self) -> CpuList {
        read(self.sys.join("devices/system/cpu/online"))
            .and_then(|list| list.parse().ok())
            .unwrap_or_default()
    }

    pub fn socket(&self, cpu: CpuId) -> String {
        read(self.sys.join(format!(
            "devices/system/cpu/cpu{cpu}/topology/physical_package_id"
        )))
        .unwrap_or_else(|| "0".into())
    }

    pub fn midr(&self, cpu: CpuId) -> Option<u64> {
        machine::midr(&self.sys, cpu)
    }

    /// A number under `/proc/sys/kernel`.
    pub fn sysctl(&self, name: &str) -> Option<i64> {
        read(self.proc.join("sys/kernel").join(name))?.parse().ok()
    }

    /// The folder of tracepoints, if tracefs is mounted and readable.
    pub fn tracepoints(&self) -> Option<PathBuf> {
        ["kernel/tracing/events", "kernel/debug/tracing/events"]
            .iter()
            .map(|path| self.sys.join(path))
            .find(|path| path.is_dir())
    }

    /// Every tracepoint, as `system:name`.
    pub fn tracepoint_names(&self) -> Vec<String> {
        let names = self
            .tracepoints()
            .and_then(|events| read(events.with_file_name("available_events")));
        names
            .unwrap_or_default()
            .lines()
            .map(str::to_owned)
            .collect()
    }
}

/// Writes a made-up tree of files, for tests.
#[cfg(test)]
pub(crate) fn fake_root<P: AsRef<Path>, T: AsRef<[u8]>>(
    files: impl IntoIterator<Item = (P, T)>,
) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
    root
}
