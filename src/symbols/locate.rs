//! Finds the very file that a process mapped, or none.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

use super::budget::Reservation;
use super::elf::Elf;
use super::image::{Image, device_of};
use super::module::VDSO;
use super::root::{RegularFile, Root};
use crate::host::{Host, ProcessInfo};
use crate::model::{FileId, Inode, Mapping, Pid};

const OVERLAYFS: u32 = 0x794c_7630;
const BTRFS: u32 = 0x9123_683e;
const BCACHEFS: u32 = 0xca45_1a4e;
/// On these, `stat` gives another device number than a mapping has.
const RENUMBERING_FILE_SYSTEMS: [u32; 3] = [OVERLAYFS, BTRFS, BCACHEFS];
/// The length of the build ids that perf records.
const RECORDED_BUILD_ID: usize = 20;
/// File times and start times are both cut to a clock tick.
const CLOCK_SLACK: Duration = Duration::from_millis(20);
/// How many of a process's descriptors are searched for its perf map.
const SEARCHED_DESCRIPTORS: usize = 1024;

/// Old perf pads build ids with zeros, and cuts longer ones.
pub fn same_build(recorded: &[u8], actual: &[u8]) -> bool {
    (0..RECORDED_BUILD_ID)
        .all(|index| recorded.get(index).unwrap_or(&0) == actual.get(index).unwrap_or(&0))
}

fn same_generation(mapped: &Inode, found: &Inode) -> bool {
    match (mapped.generation, found.generation) {
        (Some(mapped), Some(found)) => mapped == found,
        _ => true,
    }
}

fn is_on_device(file: &RegularFile, mapped: &Inode) -> bool {
    device_of(&file.metadata) == mapped.device
        || file
            .file_system()
            .is_ok_and(|magic| RENUMBERING_FILE_SYSTEMS.contains(&magic))
}

/// How a file was reached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Route {
    /// It may lead to any file system.
    Path,
    /// The kernel's link from the mapping itself.
    MapFiles,
}

/// Looks for the file of one mapping.
pub struct Locator<'a> {
    pub mapping: &'a Mapping,
    /// Files that are open already. If one of them is the file, it is not opened again.
    pub open: &'a [Arc<Image>],
    pub memory: &'a Reservation,
}

impl Locator<'_> {
    fn has_build(&self, image: &Image, id: &[u8]) -> bool {
        Elf::parse(image, self.memory)
            .and_then(|elf| elf.build_id)
            .is_some_and(|actual| same_build(id, &actual))
    }

    fn image_of(&self, file: &RegularFile, root: Option<&Arc<Root>>) -> io::Result<Arc<Image>> {
        let is_this_file = |image: &&Arc<Image>| {
            image.key.inode.device == device_of(&file.metadata)
                && image.key.inode.number == file.metadata.ino()
                && image.verify().is_some()
        };
        if let Some(image) = self.open.iter().find(is_this_file) {
            return Ok(image.clone());
        }
        let path = self.mapping.original_path().into();
        Ok(Arc::new(Image::of_file(file.open()?, path, root.cloned())?))
    }

    /// Opens the file, unless it is not the one that is mapped.
    fn accept(
        &self,
        file: RegularFile,
        route: Route,
        root: Option<&Arc<Root>>,
    ) -> io::Result<Arc<Image>> {
        if let FileId::Inode(mapped) = &self.mapping.file {
            let is_right_device = route == Route::MapFiles || is_on_device(&file, mapped);
            if mapped.number != file.metadata.ino() || !is_right_device {
                return Err(ErrorKind::NotFound.into());
            }
        }
        let image = self.image_of(&file, root)?;
        let is_mapped = match &self.mapping.file {
            FileId::Inode(mapped) => same_generation(mapped, &image.key.inode),
            FileId::Build(id) => self.has_build(&image, id),
            FileId::Unknown => true,
        };
        if !is_mapped {
            return Err(ErrorKind::NotFound.into());
        }
        Ok(image)
    }

    /// The file, if it was opened for another process, though no path may lead to it any more.
    fn already_open(&self) -> Option<Arc<Image>> {
        let FileId::Inode(mapped) = &self.mapping.file else {
            return None;
        };
        let is_mapped = |image: &&Arc<Image>| {
            let inode = &image.key.inode;
            inode.device == mapped.device
                && inode.number == mapped.number
                && same_generation(mapped, inode)
                && image.verify().is_some()
        };
        self.open.iter().find(is_mapped).cloned()
    }

    /// `lineage` is the process and then its ancestors, whose roots serve once it has exited.
    pub fn live(&self, host: &Host, lineage: &[Pid]) -> io::Result<Arc<Image>> {
        if let Some(image) = self.already_open() {
            return Ok(image);
        }
        let mut failure = io::Error::from(ErrorKind::NotFound);
        let mut note_failure = |error: io::Error| {
            if failure.kind() == ErrorKind::NotFound {
                failure = error;
            }
        };
        let root_at = |path: &Path| Root::new(path).ok().map(Arc::new);
        let pid = host.living_thread(lineage.first().copied().unwrap_or(0));
        let own_root = root_at(&host.process_file(pid, "root"));
        let ancestors = lineage.iter().skip(1);
        let other_roots = ancestors
            .map(|pid| host.process_file(*pid, "root"))
            .chain([PathBuf::from("/")])
            .filter_map(|path| root_at(&path));
        for root in own_root.clone().into_iter().chain(other_roots) {
            let file = root.find(self.mapping.original_path());
            match file.and_then(|file| self.accept(file, Route::Path, Some(&root))) {
                Ok(image) => return Ok(image),
                Err(error) => note_failure(error),
            }
        }
        // These links reach even a deleted file. The first needs CAP_CHECKPOINT_RESTORE.
        let map_file = format!("map_files/{:x}-{:x}", self.mapping.start, self.mapping.end);
        for (link, route) in [(&*map_file, Route::MapFiles), ("exe", Route::Path)] {
            let file = RegularFile::at(&host.process_file(pid, link));
            match file.and_then(|file| self.accept(file, route, own_root.as_ref())) {
                Ok(image) => return Ok(image),
                Err(error) => note_failure(error),
            }
        }
        Err(failure)
    }

    /// The file of a recording: the one with its build id, or without one, whatever is at the recorded path.
    pub fn recorded(&self, symfs: &Path) -> io::Result<Arc<Image>> {
        let root = Arc::new(Root::new(symfs)?);
        let path = self.mapping.original_path();
        let relative = path.strip_prefix("/").unwrap_or(path);
        let file = root
            .find(path)
            .or_else(|_| RegularFile::at(&symfs.join(relative)))?;
        let image = self.image_of(&file, Some(&root))?;
        let was_deleted = path != self.mapping.path;
        match &self.mapping.file {
            FileId::Build(id) if self.has_build(&image, id) => Ok(image),
            FileId::Build(_) => Err(ErrorKind::InvalidData.into()),
            _ if was_deleted => Err(ErrorKind::NotFound.into()),
            _ => Ok(image),
        }
    }

    /// The copy that `perf record` has kept of a recording's file.
    pub fn in_build_id_cache(&self, caches: &[PathBuf]) -> Option<Arc<Image>> {
        let FileId::Build(id) = &self.mapping.file else {
            return None;
        };
        let (first, rest) = id.split_at_checked(1)?;
        let entry = format!(".build-id/{}/{}", hex::encode(first), hex::encode(rest));
        let root = Root::new("/".as_ref()).ok().map(Arc::new);
        // An entry is a folder, or with an old perf the file itself.
        let paths =
            |cache: &PathBuf| ["/elf", "/vdso", ""].map(|end| cache.join(entry.clone() + end));
        caches
            .iter()
            .flat_map(paths)
            .filter_map(|path| {
                self.image_of(&RegularFile::at(&path).ok()?, root.as_ref())
                    .ok()
            })
            .find(|image| self.has_build(image, id))
    }

    /// All 64-bit processes share the vdso, so ours serves.
    pub fn live_vdso(&self) -> Option<Arc<Image>> {
        if self.mapping.start <= u32::MAX.into() {
            return None;
        }
        if let Some(image) = self.open.iter().find(|image| image.is_in_memory()) {
            return Some(image.clone());
        }
        own_vdso().map(Arc::new)
    }

    /// Our vdso, if it has the recorded build id.
    pub fn recorded_vdso(&self) -> Option<Arc<Image>> {
        let FileId::Build(id) = &self.mapping.file else {
            return None;
        };
        self.live_vdso().filter(|image| self.has_build(image, id))
    }
}

fn own_vdso() -> Option<Image> {
    let mut mappings = Host::own_mappings().into_iter();
    let own = mappings.find(|own| own.path == Path::new(VDSO))?;
    let mut bytes = vec![0; (own.end - own.start) as usize];
    let memory = File::open("/proc/self/mem").ok()?;
    memory.read_exact_at(&mut bytes, own.start).ok()?;
    Some(Image::of_bytes(bytes))
}

/// The build id of the vdso of a kernel's release, if that is the one that runs.
pub fn vdso_build_id(release: &str) -> Option<Vec<u8>> {
    const HEADER_MEMORY: usize = 1 << 20;
    if rustix::system::uname().release().to_bytes() != release.as_bytes() {
        return None;
    }
    Elf::parse(&own_vdso()?, &Reservation::of(HEADER_MEMORY))?.build_id
}

fn was_written_since_start(metadata: &Metadata, process: &ProcessInfo) -> Option<bool> {
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    let ticks_per_second = rustix::param::clock_ticks_per_second();
    let started = Duration::from_millis(process.started * 1000 / ticks_per_second);
    let since_write = metadata.modified().ok()?.elapsed().unwrap_or_default();
    Some(since_write <= uptime.saturating_sub(started) + CLOCK_SLACK)
}

fn has_open(host: &Host, pid: Pid, path: &Path) -> bool {
    let Ok(descriptors) = host.process_file(pid, "fd").read_dir() else {
        return false;
    };
    descriptors
        .flatten()
        .take(SEARCHED_DESCRIPTORS)
        .any(|entry| entry.path().read_link().is_ok_and(|target| target == path))
}

/// A live process's perf map. One that was left by an earlier holder of the pid, or written by another user, is
/// not its own. A map does not say who wrote it, so of one that the process does not keep open, only the age tells.
pub fn perf_map(host: &Host, process: &ProcessInfo) -> Option<RegularFile> {
    let thread = host.living_thread(process.pid);
    let path = PathBuf::from(format!("/tmp/perf-{}.map", host.own_pid(process.pid)?));
    let root = Root::new(&host.process_file(thread, "root")).ok()?;
    let file = root.find(&path).ok()?;
    if ![0, host.user_of(process.pid)?].contains(&file.metadata.uid()) {
        return None;
    }
    let is_own = was_written_since_start(&file.metadata, process)? || has_open(host, thread, &path);
    is_own.then_some(file)
}
