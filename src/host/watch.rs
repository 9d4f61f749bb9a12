//! Keeps a [`Tree`] in step with the cgroup folders. Watches are a hint; a rescan is the truth.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustix::io::Errno;

use super::{Cgroup, Host, Tree};
use crate::model::{CgroupId, Map, Set, Text, text};

const RESCAN: Duration = Duration::from_secs(60);
/// While a folder has no watch, or could not be listed.
const RESCAN_UNWATCHED: Duration = Duration::from_secs(1);
/// While new cgroups find no room. A rescan shares the room out anew.
const RESCAN_FULL: Duration = Duration::from_secs(10);
/// A workload with its own subtree can make any number of cgroups. This holds about 15,000 of Kubernetes's.
const MAX_LISTED_BYTES: usize = 12 << 20;
/// What a [`Candidate`] takes apart from the text of its folder.
const CANDIDATE_OVERHEAD: usize = 96;

/// A folder that waits to be listed.
///
/// When not all cgroups fit, those with the smallest shares of the room are left out. The root has all of it, and a
/// cgroup splits its share evenly among itself and its children. So a crowded subtree pushes out its own cgroups first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// Its share is the room divided by this.
    divisor: u128,
    folder: PathBuf,
}

impl Candidate {
    fn bytes(&self) -> usize {
        CANDIDATE_OVERHEAD + self.folder.as_os_str().len()
    }
}

/// The candidates with the largest shares that fit a number of bytes.
#[derive(Default)]
struct Candidates {
    sorted: BTreeSet<Candidate>,
    bytes: usize,
    left_out: u64,
}

impl Candidates {
    fn push(&mut self, candidate: Candidate, room: usize) {
        self.bytes += candidate.bytes();
        self.sorted.insert(candidate);
        while self.bytes > room
            && let Some(weakest) = self.sorted.pop_last()
        {
            self.bytes -= weakest.bytes();
            self.left_out += 1;
        }
    }

    fn pop(&mut self) -> Option<Candidate> {
        let strongest = self.sorted.pop_first()?;
        self.bytes -= strongest.bytes();
        Some(strongest)
    }
}

#[derive(Default)]
struct Scan {
    listed: Set<Text>,
    left_out: u64,
    /// Whether a folder could not be read for lack of descriptors, so that a cgroup may exist although not listed.
    is_partial: bool,
}

fn subfolders(folder: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    let entries = folder.read_dir()?.flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(folders.map(|entry| entry.path()))
}

pub struct Watch {
    tree: Arc<Tree>,
    inotify: Option<Inotify>,
    cgroups: Map<WatchDescriptor, Arc<Cgroup>>,
    watches: Map<Text, WatchDescriptor>,
    /// [`MAX_LISTED_BYTES`].
    room: usize,
    scanned: Instant,
    rescan_after: Duration,
}

impl Watch {
    /// Fills the tree.
    pub fn new(host: &Host, tree: Arc<Tree>) -> Self {
        let mut watch = Self {
            tree,
            inotify: Inotify::init().ok(),
            cgroups: Map::default(),
            watches: Map::default(),
            room: MAX_LISTED_BYTES,
            scanned: Instant::now(),
            rescan_after: RESCAN,
        };
        watch.rescan();
        watch.tree.find_namespace(host);
        watch
    }

    /// Readable when [`Self::update`] has news.
    pub fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        self.inotify.as_ref().map(AsFd::as_fd)
    }

    /// When [`Self::update`] is due without news.
    pub fn due(&self) -> Instant {
        self.scanned + self.rescan_after
    }

    fn rescan_within(&mut self, time: Duration) {
        self.rescan_after = self.rescan_after.min(time);
    }

    fn path(&self, folder: &Path) -> Option<Text> {
        let mount = &self.tree.hierarchy.as_ref().ok()?.mount;
        let relative = folder.strip_prefix(mount).ok()?;
        Some(text(&[b"/", relative.as_os_str().as_bytes()].concat()))
    }

    fn watch(&mut self, cgroup: &Arc<Cgroup>) {
        let Some(inotify) = &self.inotify else {
            return self.rescan_within(RESCAN_UNWATCHED);
        };
        let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::ONLYDIR;
        match inotify.watches().add(&cgroup.folder, mask) {
            Ok(watch) => {
                if self.watches.get(&cgroup.path) != Some(&watch) {
                    self.unwatch(&cgroup.path);
                }
                // A folder that was renamed keeps its watch, which must not end with its old path.
                if let Some(old) = self.cgroups.insert(watch.clone(), cgroup.clone()) {
                    self.watches.remove(&old.path);
                }
                self.watches.insert(cgroup.path.clone(), watch);
            }
            // Its parent's watch reports the removal.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(_) => self.rescan_within(RESCAN_UNWATCHED),
        }
    }

    /// cgroupfs does not end the watch of a removed folder, which would pin its memory.
    fn unwatch(&mut self, path: &str) {
        if let Some(watch) = self.watches.remove(path)
            && let Some(inotify) = &self.inotify
        {
            self.cgroups.remove(&watch);
            let _ = inotify.watches().remove(watch);
        }
    }

    fn remove(&mut self, path: &str) {
        self.unwatch(path);
        self.tree.remove(path);
    }

    /// Lists a folder and those below it, as far as they fit in `room` bytes.
    fn scan(&mut self, top: PathBuf, mut room: usize) -> Scan {
        let mut scan = Scan::default();
        let mut candidates = Candidates::default();
        let top = Candidate {
            divisor: 1,
            folder: top,
        };
        candidates.push(top, room);
        while let Some(Candidate { divisor, folder }) = candidates.pop() {
            let (Ok(metadata), Some(path)) = (folder.symlink_metadata(), self.path(&folder)) else {
                continue;
            };
            let id = CgroupId(metadata.ino());
            let cgroup = Cgroup { id, path, folder };
            let Some(room_left) = room.checked_sub(cgroup.bytes()) else {
                scan.left_out += 1;
                continue;
            };
            room = room_left;
            let cgroup = self.tree.insert(cgroup);
            scan.listed.insert(cgroup.path.clone());
            // The watch comes first, so that a child made meanwhile is either listed or reported.
            self.watch(&cgroup);
            let added = add_children(&mut candidates, &cgroup.folder, divisor, room);
            let errno = added.err().and_then(|error| Errno::from_io_error(&error));
            scan.is_partial |= matches!(errno, Some(Errno::MFILE | Errno::NFILE));
        }
        scan.left_out += candidates.left_out;
        if scan.is_partial {
            self.rescan_within(RESCAN_UNWATCHED);
        }
        scan
    }

    fn rescan(&mut self) {
        self.scanned = Instant::now();
        self.rescan_after = RESCAN;
        let Ok(hierarchy) = &self.tree.hierarchy else {
            return;
        };
        let scan = self.scan(hierarchy.mount.clone(), self.room);
        for cgroup in self.tree.all() {
            let may_be_missed = scan.is_partial && cgroup.exists();
            if !scan.listed.contains(&cgroup.path) && !may_be_missed {
                self.remove(&cgroup.path);
            }
        }
        self.tree.set_unlisted(scan.left_out);
        self.tree.forget_old();
    }

    fn add(&mut self, folder: PathBuf) {
        let room = self.room.saturating_sub(self.tree.listed_bytes());
        let scan = self.scan(folder, room);
        if scan.left_out > 0 {
            self.tree.set_unlisted(self.tree.unlisted() + scan.left_out);
            self.rescan_within(RESCAN_FULL);
        }
    }

    pub fn update(&mut self) {
        let needs_rescan = EventMask::Q_OVERFLOW | EventMask::MOVED_FROM | EventMask::MOVED_TO;
        let mut buffer = [0; 16 << 10];
        let mut is_stale = Instant::now() >= self.due();
        while let Some(inotify) = &mut self.inotify
            && let Ok(events) = inotify.read_events(&mut buffer)
        {
            for event in events {
                is_stale |= event.mask.intersects(needs_rescan);
                if event.mask.contains(EventMask::ISDIR)
                    && let Some(parent) = self.cgroups.get(&event.wd)
                    && let Some(name) = event.name
                {
                    let folder = parent.folder.join(name);
                    if event.mask.contains(EventMask::CREATE) {
                        self.add(folder);
                    } else if let Some(path) = self.path(&folder) {
                        self.remove(&path);
                    }
                }
            }
        }
        if is_stale {
            self.rescan();
        }
    }
}

/// Makes candidates of the subfolders of a folder whose share has this divisor.
fn add_children(
    candidates: &mut Candidates,
    folder: &Path,
    divisor: u128,
    room: usize,
) -> io::Result<()> {
    // A folder has two links and one for each subfolder, which saves listing the dozens of files of most cgroups.
    let children = match folder.symlink_metadata()?.nlink().checked_sub(2) {
        Some(children) => children,
        None => subfolders(folder)?.count() as u64,
    };
    if children > 0 {
        let divisor = divisor.saturating_mul(u128::from(children) + 1);
        for folder in subfolders(folder)? {
            candidates.push(Candidate { divisor, folder }, room);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Hierarchy;

    struct FakeHierarchy {
        root: tempfile::TempDir,
        tree: Arc<Tree>,
        watch: Watch,
    }

    impl FakeHierarchy {
        /// It has the cgroup `/a`.
        fn new() -> Self {
            let root = crate::host::fake_root([
                ("cg/a/cpu.stat", "usage_usec 1500\n"),
                ("proc/self/mountinfo", ""),
            ]);
            let mounts = format!(
                "1 0 0:1 / {}/cg rw - cgroup2 none rw",
                root.path().display()
            );
            std::fs::write(root.path().join("proc/self/mountinfo"), mounts).unwrap();
            let host = Host::under(root.path());
            let tree = Arc::new(Tree::new(Hierarchy::find(&host)));
            let watch = Watch::new(&host, tree.clone());
            Self { root, tree, watch }
        }

        fn folder(&self, path: &str) -> PathBuf {
            self.root.path().join(format!("cg{path}"))
        }

        fn make(&self, path: &str) {
            std::fs::create_dir_all(self.folder(path)).unwrap();
        }
    }

    fn cpu_time(tree: &Tree, path: &str) -> Option<Duration> {
        tree.cpu_time(&*tree.get(path)?, crate::model::CpuTime::All)
    }

    #[test]
    fn cgroups_come_and_go_with_watches_and_without() {
        for watched in [true, false] {
            let mut fake = FakeHierarchy::new();
            assert_eq!(
                cpu_time(&fake.tree, "/a"),
                Some(Duration::from_micros(1500))
            );
            let removed = fake.tree.get("/a").unwrap().id;
            fake.make("/b/c");
            std::fs::remove_dir_all(fake.folder("/a")).unwrap();
            if !watched {
                fake.watch.inotify = None;
                fake.watch.rescan_after = Duration::ZERO;
            }
            fake.watch.update();
            let cgroups = fake.tree.all();
            let paths: Vec<_> = cgroups.iter().map(|cgroup| &*cgroup.path).collect();
            assert_eq!(paths, ["/", "/b", "/b/c"]);
            assert_eq!(fake.tree.path(removed).as_deref(), Some("/a"));
            assert_eq!(fake.tree.below("/b").len(), 1);
        }
    }

    #[test]
    fn a_cgroup_made_again_is_not_read_as_the_old_one() {
        let mut fake = FakeHierarchy::new();
        // Moved away, so that the new folder cannot get the same inode number.
        std::fs::rename(fake.folder("/a"), fake.root.path().join("old")).unwrap();
        fake.make("/a");
        std::fs::write(fake.folder("/a/cpu.stat"), "usage_usec 7\n").unwrap();
        assert_eq!(cpu_time(&fake.tree, "/a"), None);
        fake.watch.update();
        assert_eq!(cpu_time(&fake.tree, "/a"), Some(Duration::from_micros(7)));
    }

    #[test]
    fn a_crowded_subtree_stays_within_the_bound_and_pushes_out_only_its_own() {
        let mut fake = FakeHierarchy::new();
        fake.watch.room = 64 << 10;
        let long = "x".repeat(200);
        for index in 0..300 {
            fake.make(&format!("/a/{long}{}/{long}{index}", index % 10));
        }
        fake.watch.update();
        fake.make("/pods/burstable/pod/container");
        fake.watch.update();
        assert!(fake.tree.listed_bytes() <= fake.watch.room);
        assert!(fake.watch.rescan_after <= RESCAN_FULL);
        fake.watch.rescan();
        assert!(fake.tree.listed_bytes() <= fake.watch.room);
        assert!(fake.tree.get("/pods/burstable/pod/container").is_some());
        let listed = fake.tree.all().len();
        assert_eq!(listed as u64 + fake.tree.unlisted(), 2 + 310 + 4);
        assert_eq!(fake.watch.watches.len(), listed);
    }
}
