//! The cgroup hierarchy that perf events follow, and the cgroups known to be in it.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use procfs_core::FromBufRead;
use procfs_core::process::{MountInfo, MountInfos};

use super::{Host, keyed, read};
use crate::model::{CgroupId, Map, Pid, Problem, Text, text};

/// How long the id of a removed cgroup keeps its path, for records that are still on their way.
const REMEMBER: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Hierarchy {
    pub mount: PathBuf,
    /// How the hierarchy's line in `/proc/PID/cgroup` names it: nothing for v2.
    controller: &'static str,
    /// The path that the mount's top has for this process. In a cgroup namespace it is `/../..`.
    top: String,
    /// The v1 mounts that hold CPU time and throttling.
    cpuacct: Option<PathBuf>,
    cpu: Option<PathBuf>,
}

impl Hierarchy {
    /// `perf_event` is in a v1 mount if one has it, and else in v2, wherever that is mounted.
    pub fn find(host: &Host) -> Result<Self, Problem> {
        let table = read(host.proc.join("self/mountinfo")).unwrap_or_default();
        let lines: Vec<_> = table
            .lines()
            .filter(|line| line.contains(" - cgroup"))
            .collect();
        let mut mounts = MountInfos::from_buf_read(lines.join("\n").as_bytes())
            .map(|mounts| mounts.0)
            .unwrap_or_default();
        // The mount that shows the most comes first, and among equals the last, which may cover the others.
        mounts.reverse();
        mounts.sort_by_key(|mount| {
            mount
                .root
                .split('/')
                .map(|part| match part {
                    "" => 0,
                    ".." => -1,
                    _ => 1,
                })
                .sum::<i32>()
        });
        let v1 = |controller| {
            mounts.iter().find(|mount| {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(controller)
            })
        };
        let point = |mount: &MountInfo| {
            PathBuf::from(mount.mount_point.to_string_lossy().replace("\\040", " "))
        };
        let v2 = || {
            mounts
                .iter()
                .find(|mount| mount.fs_type == "cgroup2")
                .map(|mount| (mount, ""))
        };
        let (mount, controller) = v1("perf_event")
            .map(|mount| (mount, "perf_event"))
            .or_else(v2)
            .ok_or_else(|| {
                Problem::unsupported(
                    "no cgroup hierarchy with perf_event is mounted",
                    "mount the host's /sys/fs/cgroup, read-only",
                )
            })?;
        Ok(Self {
            mount: point(mount),
            controller,
            top: mount.root.clone(),
            cpuacct: v1("cpuacct").map(point),
            cpu: v1("cpu").map(point),
        })
    }

    pub fn version(&self) -> &'static str {
        if self.controller.is_empty() {
            "v2"
        } else {
            "v1"
        }
    }

    /// The path on the hierarchy's line of a `/proc/PID/cgroup`, as this process's cgroup namespace spells it.
    fn listed(&self, file: &Path) -> Option<Text> {
        let lines = std::fs::read(file).ok()?;
        text(&lines).lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers
                .split(',')
                .any(|name| name == self.controller)
                .then(|| path.trim_end_matches(" (deleted)").into())
        })
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Cgroup {
    pub id: CgroupId,
    /// From the hierarchy's root.
    pub path: Text,
    pub folder: PathBuf,
}

#[derive(Default)]
struct Known {
    live: BTreeMap<Text, Arc<Cgroup>>,
    /// Each id's path, and since when its folder is not known to exist.
    paths: Map<CgroupId, (Text, Option<Instant>)>,
    /// The path of this process's cgroup namespace.
    namespace: Option<String>,
}

/// The cgroups that exist, shared by all threads. A recording's tree has no hierarchy and only learns.
pub struct Tree {
    pub hierarchy: Result<Hierarchy, Problem>,
    known: RwLock<Known>,
    generation: AtomicU64,
}

impl Tree {
    pub fn new(hierarchy: Result<Hierarchy, Problem>) -> Self {
        Self {
            hierarchy,
            known: RwLock::default(),
            generation: AtomicU64::new(0),
        }
    }

    /// Changes whenever a cgroup comes or goes.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn all(&self) -> Vec<Arc<Cgroup>> {
        self.known.read().live.values().cloned().collect()
    }

    pub fn get(&self, path: &str) -> Option<Arc<Cgroup>> {
        self.known.read().live.get(path).cloned()
    }

    /// The cgroups below a path, at any depth.
    pub fn below(&self, path: &str) -> Vec<Arc<Cgroup>> {
        let prefix = format!("{}/", path.trim_end_matches('/'));
        let known = self.known.read();
        let after = known
            .live
            .range::<str, _>((Bound::Excluded(prefix.as_str()), Bound::Unbounded));
        after
            .take_while(|(path, _)| path.starts_with(&prefix))
            .map(|(_, cgroup)| cgroup.clone())
            .collect()
    }

    pub fn path(&self, id: CgroupId) -> Option<Text> {
        self.known
            .read()
            .paths
            .get(&id)
            .map(|entry| entry.0.clone())
    }

    /// Takes note of a CGROUP record, which names even a cgroup that is gone before its folder is seen.
    pub fn learn(&self, id: CgroupId, path: &[u8]) {
        self.known
            .write()
            .paths
            .entry(id)
            .or_insert_with(|| (text(path), Some(Instant::now())));
    }

    pub(super) fn insert(&self, cgroup: Cgroup) {
        let mut known = self.known.write();
        if known
            .live
            .get(&cgroup.path)
            .is_none_or(|old| **old != cgroup)
        {
            let (id, path) = (cgroup.id, cgroup.path.clone());
            if let Some(old) = known.live.insert(path.clone(), Arc::new(cgroup)) {
                known
                    .paths
                    .insert(old.id, (old.path.clone(), Some(Instant::now())));
            }
            known.paths.insert(id, (path, None));
            self.generation.fetch_add(1, Ordering::Release);
        }
    }

    pub(super) fn remove(&self, path: &str) {
        let mut known = self.known.write();
        if let Some(old) = known.live.remove(path) {
            known
                .paths
                .insert(old.id, (old.path.clone(), Some(Instant::now())));
            self.generation.fetch_add(1, Ordering::Release);
        }
    }

    pub(super) fn forget_old(&self) {
        self.known
            .write()
            .paths
            .retain(|_, (_, since)| since.is_none_or(|since| since.elapsed() < REMEMBER));
    }

    /// Finds where this process's cgroup namespace starts, by looking for the process in the cgroups at that depth.
    pub(super) fn find_namespace(&self, host: &Host) {
        let Ok(hierarchy) = &self.hierarchy else {
            return;
        };
        let depth = hierarchy.top.matches("/..").count();
        let own = hierarchy
            .listed(&host.proc.join("self/cgroup"))
            .unwrap_or_default();
        let pid = std::process::id().to_string();
        let holds_us = |cgroup: &Arc<Cgroup>| {
            let procs = read(
                cgroup
                    .folder
                    .join(own.trim_start_matches('/'))
                    .join("cgroup.procs"),
            );
            procs.is_some_and(|procs| procs.lines().any(|line| line == pid))
        };
        let mut candidates = self
            .below("/")
            .into_iter()
            .filter(|cgroup| cgroup.path.matches('/').count() == depth);
        self.known.write().namespace = candidates
            .find(holds_us)
            .map(|cgroup| cgroup.path.to_string());
    }

    /// The path of a thread's cgroup.
    pub fn of_thread(&self, host: &Host, tid: Pid) -> Option<Text> {
        let hierarchy = self.hierarchy.as_ref().ok()?;
        let listed = hierarchy.listed(&host.process_file(tid, "cgroup"))?;
        if !hierarchy.top.starts_with("/..") {
            return Some(listed);
        }
        let whole = format!("{}{listed}", self.known.read().namespace.as_ref()?);
        let mut parts = Vec::new();
        for part in whole.split('/').filter(|part| !part.is_empty()) {
            if part == ".." {
                _ = parts.pop()
            } else {
                parts.push(part)
            }
        }
        Some(format!("/{}", parts.join("/")).into())
    }

    /// A cgroup's own file, or the one at the same path in a v1 controller's mount.
    fn stat(&self, path: &str, mount: Option<&PathBuf>, file: &str) -> Option<String> {
        let folder = &self.get(path)?.folder;
        read(match mount {
            Some(mount) => mount
                .join(
                    folder
                        .strip_prefix(&self.hierarchy.as_ref().ok()?.mount)
                        .ok()?,
                )
                .join(file),
            None => folder.join(file),
        })
    }

    /// The CPU time of a cgroup and its descendants.
    pub fn cpu_time(&self, path: &str) -> Option<Duration> {
        let v2 = || {
            keyed(&self.stat(path, None, "cpu.stat")?, "usage_usec")?
                .parse()
                .ok()
                .map(Duration::from_micros)
        };
        let cpuacct = self.hierarchy.as_ref().ok()?.cpuacct.as_ref();
        v2().or_else(|| {
            self.stat(path, Some(cpuacct?), "cpuacct.usage")?
                .parse()
                .ok()
                .map(Duration::from_nanos)
        })
    }

    /// The time that a cgroup's own quota held it back.
    pub fn throttled_time(&self, path: &str) -> Option<Duration> {
        let stat = self.stat(path, self.hierarchy.as_ref().ok()?.cpu.as_ref(), "cpu.stat")?;
        let value = |key| keyed(&stat, key)?.parse().ok();
        value("throttled_usec")
            .map(Duration::from_micros)
            .or_else(|| value("throttled_time").map(Duration::from_nanos))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hierarchy_with_perf_event_is_found_in_every_layout() {
        let line = |root: &str, point: &str, kind: &str, options: &str| {
            format!("1 0 0:1 {root} {point} rw - {kind} cgroup rw{options}\n")
        };
        let cpu = line("/", "/cg/cpu", "cgroup", ",cpu,cpuacct");
        let unified = line("/", "/cg/unified", "cgroup2", "");
        for (table, expected) in [
            (line("/", "/cg", "cgroup2", ""), Some(("/cg", "v2"))),
            (cpu.clone() + &unified, Some(("/cg/unified", "v2"))),
            (
                line("/", "/cg/perf", "cgroup", ",perf_event") + &unified,
                Some(("/cg/perf", "v1")),
            ),
            (
                line("/../..", "/host\\040cg", "cgroup2", "") + &unified,
                Some(("/host cg", "v2")),
            ),
            (cpu, None),
        ] {
            let root = crate::host::fake_root([("proc/self/mountinfo", &table)]);
            let found = Hierarchy::find(&Host::under(root.path())).ok();
            assert_eq!(
                found
                    .as_ref()
                    .map(|found| (found.mount.to_str().unwrap(), found.version())),
                expected,
                "{table}"
            );
        }
    }
}
