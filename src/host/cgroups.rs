//! The cgroups that exist, and the paths of those that lately did.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::RwLock;

use super::{Hierarchy, Host, keyed, read};
use crate::model::{CgroupClock, CgroupId, CpuTime, Map, Pid, Problem, Text, text};

/// How long the id of a removed cgroup keeps its path, for records that are still on their way.
const REMEMBER: Duration = Duration::from_secs(60);
/// Past this, the paths that have been remembered longest are forgotten early.
const MAX_REMEMBERED_BYTES: usize = 4 << 20;
/// What a remembered path takes apart from its text.
const REMEMBERED_OVERHEAD: usize = 128;
/// What a listed cgroup takes in the tree and in the watch, apart from the text of its path and folder.
const LISTED_OVERHEAD: usize = 320;

#[derive(Debug, PartialEq, Eq)]
pub struct Cgroup {
    pub id: CgroupId,
    /// From the hierarchy's root.
    pub path: Text,
    pub folder: PathBuf,
}

impl Cgroup {
    /// Whether the folder is still this cgroup's: it has not been removed, or made again under its name.
    pub fn exists(&self) -> bool {
        let metadata = self.folder.symlink_metadata();
        metadata.is_ok_and(|metadata| CgroupId(metadata.ino()) == self.id)
    }

    /// The memory that listing it takes.
    pub(super) fn bytes(&self) -> usize {
        LISTED_OVERHEAD + self.path.len() + self.folder.as_os_str().len()
    }
}

/// The paths of cgroups whose folders are not known to exist.
#[derive(Default)]
struct Remembered {
    paths: Map<CgroupId, Text>,
    /// Since when each has been remembered, the oldest first.
    order: VecDeque<(Instant, CgroupId)>,
    bytes: usize,
}

impl Remembered {
    fn insert(&mut self, id: CgroupId, path: Text) {
        if self.paths.contains_key(&id) {
            return;
        }
        self.bytes += REMEMBERED_OVERHEAD + path.len();
        self.paths.insert(id, path);
        self.order.push_back((Instant::now(), id));
        while self.bytes > MAX_REMEMBERED_BYTES {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((_, id)) = self.order.pop_front()
            && let Some(path) = self.paths.remove(&id)
        {
            self.bytes -= REMEMBERED_OVERHEAD + path.len();
        }
    }
}

#[derive(Default)]
struct Known {
    live: BTreeMap<Text, Arc<Cgroup>>,
    live_paths: Map<CgroupId, Text>,
    live_bytes: usize,
    remembered: Remembered,
    /// The path of this process's cgroup namespace.
    namespace: Option<String>,
}

impl Known {
    /// Says whether there was such a cgroup.
    fn remove(&mut self, path: &str) -> bool {
        let Some(old) = self.live.remove(path) else {
            return false;
        };
        self.live_bytes -= old.bytes();
        // In v1 a cgroup can be renamed, and its id may be listed under the new path already.
        if self.live_paths.get(&old.id) == Some(&old.path) {
            self.live_paths.remove(&old.id);
        }
        self.remembered.insert(old.id, old.path.clone());
        true
    }
}

/// The cgroups that exist, shared by all threads. A recording's tree has no hierarchy and only learns.
pub struct Tree {
    pub hierarchy: Result<Hierarchy, Problem>,
    known: RwLock<Known>,
    generation: AtomicU64,
    unlisted: AtomicU64,
}

impl Tree {
    pub fn new(hierarchy: Result<Hierarchy, Problem>) -> Self {
        Self {
            hierarchy,
            known: RwLock::default(),
            generation: AtomicU64::new(0),
            unlisted: AtomicU64::new(0),
        }
    }

    pub fn of_recording() -> Self {
        Self::new(Err(Problem::unsupported(
            "this is a recording",
            "run the agent",
        )))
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
        let known = self.known.read();
        let live = known.live_paths.get(&id);
        live.or_else(|| known.remembered.paths.get(&id)).cloned()
    }

    /// Takes note of a CGROUP record, which names even a cgroup that is gone before its folder is seen.
    pub fn learn(&self, id: CgroupId, path: &[u8]) {
        let mut known = self.known.write();
        if !known.live_paths.contains_key(&id) {
            known.remembered.insert(id, text(path));
        }
    }

    /// At least this many cgroups exist and are not listed, for lack of room.
    pub fn unlisted(&self) -> u64 {
        self.unlisted.load(Ordering::Relaxed)
    }

    pub(super) fn set_unlisted(&self, count: u64) {
        self.unlisted.store(count, Ordering::Relaxed);
    }

    pub(super) fn listed_bytes(&self) -> usize {
        self.known.read().live_bytes
    }

    /// Returns the cgroup as the tree holds it.
    pub(super) fn insert(&self, cgroup: Cgroup) -> Arc<Cgroup> {
        let mut known = self.known.write();
        if let Some(old) = known.live.get(&cgroup.path)
            && **old == cgroup
        {
            return old.clone();
        }
        let cgroup = Arc::new(cgroup);
        known.remove(&cgroup.path);
        known.live_bytes += cgroup.bytes();
        known.live_paths.insert(cgroup.id, cgroup.path.clone());
        known.live.insert(cgroup.path.clone(), cgroup.clone());
        self.generation.fetch_add(1, Ordering::Release);
        cgroup
    }

    pub(super) fn remove(&self, path: &str) {
        if self.known.write().remove(path) {
            self.generation.fetch_add(1, Ordering::Release);
        }
    }

    pub(super) fn forget_old(&self) {
        let remembered = &mut self.known.write().remembered;
        while let Some((since, _)) = remembered.order.front()
            && since.elapsed() >= REMEMBER
        {
            remembered.forget_oldest();
        }
    }

    /// Finds where this process's cgroup namespace starts, by looking for the process in the cgroups at that depth.
    pub(super) fn find_namespace(&self, host: &Host) {
        let Ok(hierarchy) = &self.hierarchy else {
            return;
        };
        let own_path = hierarchy.path_in(&host.proc.join("self/cgroup"));
        let own_path = own_path.unwrap_or_default();
        let own_pid = std::process::id().to_string();
        for cgroup in self.below("/") {
            if cgroup.path.matches('/').count() != hierarchy.namespace_depth() {
                continue;
            }
            let own_folder = cgroup.folder.join(own_path.trim_start_matches('/'));
            let pids = read(own_folder.join("cgroup.procs")).unwrap_or_default();
            if pids.lines().any(|pid| pid == own_pid) {
                self.known.write().namespace = Some(cgroup.path.to_string());
                return;
            }
        }
    }

    /// The path of a thread's cgroup.
    pub fn of_thread(&self, host: &Host, tid: Pid) -> Option<Text> {
        let hierarchy = self.hierarchy.as_ref().ok()?;
        let path = hierarchy.path_in(&host.process_file(tid, "cgroup"))?;
        if hierarchy.namespace_depth() == 0 {
            return Some(path);
        }
        let whole = format!("{}{path}", self.known.read().namespace.as_ref()?);
        let mut components = Vec::new();
        for component in whole.split('/') {
            match component {
                "" => {}
                ".." => {
                    components.pop();
                }
                name => components.push(name),
            }
        }
        Some(format!("/{}", components.join("/")).into())
    }

    /// Reads a cgroup's own file, or the one at the same path in a v1 controller's mount.
    /// What is read always belongs to this cgroup, never to a newer one of its name.
    fn read_file(&self, cgroup: &Cgroup, v1_mount: Option<&PathBuf>, file: &str) -> Option<String> {
        let folder = match v1_mount {
            Some(v1_mount) => {
                let mount = &self.hierarchy.as_ref().ok()?.mount;
                &v1_mount.join(cgroup.folder.strip_prefix(mount).ok()?)
            }
            None => &cgroup.folder,
        };
        read(folder.join(file)).filter(|_| cgroup.exists())
    }

    /// `None` if the cgroup is gone, even if another has its name.
    pub fn read_clock(&self, cgroup: &Cgroup, clock: CgroupClock) -> Option<Duration> {
        match clock {
            CgroupClock::Cpu(part) => self.cpu_time(cgroup, part),
            CgroupClock::Throttled => self.throttled_time(cgroup),
        }
    }

    /// The CPU time of a cgroup and its descendants.
    pub fn cpu_time(&self, cgroup: &Cgroup, part: CpuTime) -> Option<Duration> {
        let (key, v1_file) = match part {
            CpuTime::All => ("usage_usec", "cpuacct.usage"),
            CpuTime::User => ("user_usec", "cpuacct.usage_user"),
            CpuTime::Kernel => ("system_usec", "cpuacct.usage_sys"),
        };
        let stat = self.read_file(cgroup, None, "cpu.stat").unwrap_or_default();
        if let Some(microseconds) = keyed(&stat, key) {
            return microseconds.parse().ok().map(Duration::from_micros);
        }
        let cpuacct = self.hierarchy.as_ref().ok()?.cpuacct.as_ref()?;
        let nanoseconds = self.read_file(cgroup, Some(cpuacct), v1_file)?;
        nanoseconds.parse().ok().map(Duration::from_nanos)
    }

    /// The time that a cgroup's own quota held it back.
    fn throttled_time(&self, cgroup: &Cgroup) -> Option<Duration> {
        let v1_mount = self.hierarchy.as_ref().ok()?.cpu.as_ref();
        let stat = self.read_file(cgroup, v1_mount, "cpu.stat")?;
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
    fn learnt_paths_are_bounded_in_bytes_and_the_newest_stay() {
        let tree = Tree::of_recording();
        let path = [b'x'; 4000];
        for id in 0..5000 {
            tree.learn(CgroupId(id), &path);
        }
        let kept: Vec<_> = (0..5000)
            .filter(|id| tree.path(CgroupId(*id)).is_some())
            .collect();
        assert!(kept.len() * path.len() <= MAX_REMEMBERED_BYTES);
        assert!(kept.ends_with(&Vec::from_iter(4000..5000)));
    }
}
