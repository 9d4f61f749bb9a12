//! Keeps a [`Tree`] in step with the cgroup folders. Watches are a hint; a rescan is the truth.

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};

use super::{Cgroup, Host, Tree};
use crate::model::{CgroupId, Map, Set, Text, text};

const RESCAN: Duration = Duration::from_secs(60);
const RESCAN_UNWATCHED: Duration = Duration::from_secs(1);
/// A container with its own subtree can make any number of cgroups. Those past this go unlisted.
const MAX_CGROUPS: usize = 100_000;

pub struct Watch {
    tree: Arc<Tree>,
    inotify: Option<Inotify>,
    folders: Map<WatchDescriptor, PathBuf>,
    watches: Map<PathBuf, WatchDescriptor>,
    /// Whether every folder has a watch.
    complete: bool,
    scanned: Instant,
}

impl Watch {
    /// Fills the tree.
    pub fn new(host: &Host, tree: Arc<Tree>) -> Self {
        let (folders, watches) = Default::default();
        let mut watch = Self {
            tree,
            inotify: Inotify::init().ok(),
            folders,
            watches,
            complete: false,
            scanned: Instant::now(),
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
        self.scanned
            + if self.complete {
                RESCAN
            } else {
                RESCAN_UNWATCHED
            }
    }

    fn path(&self, folder: &Path) -> Option<Text> {
        let relative = folder
            .strip_prefix(&self.tree.hierarchy.as_ref().ok()?.mount)
            .ok()?;
        Some(text(&[b"/", relative.as_os_str().as_bytes()].concat()))
    }

    /// Adds a folder and all below it, and returns their paths.
    fn scan(&mut self, top: PathBuf) -> Set<Text> {
        let (mut pending, mut seen) = (vec![top], Set::default());
        while let Some(folder) = pending.pop().filter(|_| seen.len() < MAX_CGROUPS) {
            // The watch comes first, so that a child made meanwhile is either listed or reported.
            let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::ONLYDIR;
            match self
                .inotify
                .as_ref()
                .map(|inotify| inotify.watches().add(&folder, mask))
            {
                Some(Ok(watch)) if self.folders.len() < MAX_CGROUPS => {
                    if self.watches.get(&folder) != Some(&watch) {
                        self.unwatch(&folder);
                        self.folders.insert(watch.clone(), folder.clone());
                        self.watches.insert(folder.clone(), watch);
                    }
                }
                Some(Err(error)) if error.kind() == std::io::ErrorKind::NotFound => continue,
                _ => self.complete = false,
            }
            let (Ok(metadata), Some(path)) = (folder.symlink_metadata(), self.path(&folder)) else {
                continue;
            };
            // A folder with two links has no subfolders, which saves listing its dozens of files.
            if metadata.nlink() != 2 {
                let entries = folder.read_dir().into_iter().flatten().flatten();
                pending.extend(
                    entries
                        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                        .map(|entry| entry.path()),
                );
            }
            seen.insert(path.clone());
            self.tree.insert(Cgroup {
                id: CgroupId(metadata.ino()),
                path,
                folder,
            });
        }
        seen
    }

    /// cgroupfs does not end the watch of a removed folder, which would pin its memory.
    fn unwatch(&mut self, folder: &Path) {
        if let (Some(watch), Some(inotify)) = (self.watches.remove(folder), &self.inotify) {
            self.folders.remove(&watch);
            let _ = inotify.watches().remove(watch);
        }
    }

    fn rescan(&mut self) {
        (self.scanned, self.complete) = (Instant::now(), true);
        let Ok(hierarchy) = &self.tree.hierarchy else {
            return;
        };
        let seen = self.scan(hierarchy.mount.clone());
        for gone in self
            .tree
            .all()
            .iter()
            .filter(|cgroup| !seen.contains(&cgroup.path))
        {
            self.unwatch(&gone.folder);
            self.tree.remove(&gone.path);
        }
        self.tree.forget_old();
    }

    pub fn update(&mut self) {
        let mut buffer = [0; 16 << 10];
        let mut stale = Instant::now() >= self.due();
        while let Some(Ok(events)) = self
            .inotify
            .as_mut()
            .map(|inotify| inotify.read_events(&mut buffer))
        {
            for event in events {
                stale |= event.mask.intersects(
                    EventMask::Q_OVERFLOW | EventMask::MOVED_FROM | EventMask::MOVED_TO,
                );
                let folder = self
                    .folders
                    .get(&event.wd)
                    .zip(event.name)
                    .map(|(parent, name)| parent.join(name));
                let Some(folder) = folder.filter(|_| event.mask.contains(EventMask::ISDIR)) else {
                    continue;
                };
                if event.mask.contains(EventMask::CREATE) {
                    self.scan(folder);
                } else if let Some(path) = self.path(&folder) {
                    self.unwatch(&folder);
                    self.tree.remove(&path);
                }
            }
        }
        if stale {
            self.rescan();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::Hierarchy;

    #[test]
    fn cgroups_come_and_go_with_watches_and_without() {
        for watched in [true, false] {
            let root = crate::host::fake_root([
                ("cg/a/cpu.stat", "usage_usec 1500\n"),
                ("proc/self/mountinfo", ""),
            ]);
            let mount = root.path().join("cg");
            std::fs::write(
                root.path().join("proc/self/mountinfo"),
                format!("1 0 0:1 / {} rw - cgroup2 none rw", mount.display()),
            )
            .unwrap();
            let host = Host::under(root.path());
            let tree = Arc::new(Tree::new(Hierarchy::find(&host)));
            let mut watch = Watch::new(&host, tree.clone());
            assert_eq!(tree.cpu_time("/a"), Some(Duration::from_micros(1500)));
            let removed = tree.get("/a").unwrap().id;
            std::fs::create_dir_all(mount.join("b/c")).unwrap();
            std::fs::remove_dir_all(mount.join("a")).unwrap();
            if !watched {
                (watch.inotify, watch.complete) = (None, false);
                watch.scanned -= RESCAN_UNWATCHED;
            }
            watch.update();
            assert_eq!(
                tree.all()
                    .iter()
                    .map(|cgroup| &*cgroup.path)
                    .collect::<Vec<_>>(),
                ["/", "/b", "/b/c"]
            );
            assert_eq!(
                (tree.path(removed).as_deref(), tree.below("/b").len()),
                (Some("/a"), 1)
            );
        }
    }
}
