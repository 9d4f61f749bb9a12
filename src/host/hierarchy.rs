//! Where the cgroup hierarchy that perf events follow is mounted.

use std::path::{Path, PathBuf};

use procfs_core::FromBufRead;
use procfs_core::process::{MountInfo, MountInfos};

use super::{Host, read};
use crate::model::{Problem, Text, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Version {
    V1,
    V2,
}

#[derive(Clone, Debug)]
pub struct Hierarchy {
    pub mount: PathBuf,
    version: Version,
    /// The path that the mount's top has for this process. In a cgroup namespace it is `/../..`.
    top: String,
    /// The v1 mounts that hold CPU time and throttling.
    pub(super) cpuacct: Option<PathBuf>,
    pub(super) cpu: Option<PathBuf>,
    /// Whether systemd keeps its units in a v1 hierarchy of its own.
    has_systemd_v1: bool,
}

/// How far below this process's cgroup root a mount starts. It is negative for one that starts above.
fn depth(mount: &MountInfo) -> i32 {
    let step = |component| match component {
        "" => 0,
        ".." => -1,
        _ => 1,
    };
    mount.root.split('/').map(step).sum()
}

fn mount_point(mount: &MountInfo) -> PathBuf {
    let escaped = mount.mount_point.to_string_lossy();
    escaped.replace("\\040", " ").into()
}

/// The mount that shows the most comes first, and among equals the last, which may cover the others.
fn cgroup_mounts(host: &Host) -> Vec<MountInfo> {
    let table = read(host.proc.join("self/mountinfo")).unwrap_or_default();
    let lines: Vec<_> = table
        .lines()
        .filter(|line| line.contains(" - cgroup"))
        .collect();
    let Ok(MountInfos(mut mounts)) = MountInfos::from_buf_read(lines.join("\n").as_bytes()) else {
        return Vec::new();
    };
    mounts.reverse();
    mounts.sort_by_key(depth);
    mounts
}

impl Hierarchy {
    /// `perf_event` is in a v1 mount if one has it, and else in v2, wherever that is mounted.
    pub fn find(host: &Host) -> Result<Self, Problem> {
        let mounts = cgroup_mounts(host);
        let v1 = |controller| {
            mounts.iter().find(|mount| {
                mount.fs_type == "cgroup" && mount.super_options.contains_key(controller)
            })
        };
        let v2 = mounts.iter().find(|mount| mount.fs_type == "cgroup2");
        let (mount, version) = match (v1("perf_event"), v2) {
            (Some(mount), _) => (mount, Version::V1),
            (None, Some(mount)) => (mount, Version::V2),
            (None, None) => {
                return Err(Problem::unsupported(
                    "no cgroup hierarchy with perf_event is mounted",
                    "mount the host's /sys/fs/cgroup, read-only",
                ));
            }
        };
        Ok(Self {
            mount: mount_point(mount),
            version,
            top: mount.root.clone(),
            cpuacct: v1("cpuacct").map(mount_point),
            cpu: v1("cpu").map(mount_point),
            has_systemd_v1: mounts.iter().any(|mount| {
                let name = mount.super_options.get("name");
                name.is_some_and(|name| name.as_deref() == Some("systemd"))
            }),
        })
    }

    /// Why systemd's services have no cgroups here. It makes none in a v1 `perf_event`, though container runtimes do.
    pub fn missing_services(&self) -> Option<Problem> {
        (self.version == Version::V1 && self.has_systemd_v1).then(|| {
            Problem::unsupported(
                "perf_event is a cgroup v1 controller here, in which systemd gives its services no cgroups; containers have them",
                "boot with systemd.unified_cgroup_hierarchy=1, or count a service with `processes`",
            )
        })
    }

    pub fn version(&self) -> &'static str {
        match self.version {
            Version::V1 => "v1",
            Version::V2 => "v2",
        }
    }

    /// How far below the mount's top this process's cgroup namespace starts.
    pub(super) fn namespace_depth(&self) -> usize {
        self.top.matches("/..").count()
    }

    /// The path on the hierarchy's line of a `/proc/PID/cgroup`, as this process's cgroup namespace spells it.
    pub(super) fn path_in(&self, file: &Path) -> Option<Text> {
        let controller = match self.version {
            Version::V1 => "perf_event",
            Version::V2 => "",
        };
        let lines = text(&std::fs::read(file).ok()?);
        for line in lines.lines() {
            if let Some((_id, rest)) = line.split_once(':')
                && let Some((controllers, path)) = rest.split_once(':')
                && controllers.split(',').any(|name| name == controller)
            {
                return Some(path.trim_end_matches(" (deleted)").into());
            }
        }
        None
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
