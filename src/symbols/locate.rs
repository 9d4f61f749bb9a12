//! Finds the very file that a process mapped, or none.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::elf::Elf;
use super::image::Image;
use super::root::{Root, open_regular};
use crate::host::Host;
use crate::model::{FileId, Mapping, Pid};

/// The path as it was before the file was deleted.
pub fn plain_path(mapping: &Mapping) -> &Path {
    let bytes = mapping.path.as_os_str().as_bytes();
    OsStr::from_bytes(bytes.strip_suffix(b" (deleted)").unwrap_or(bytes)).as_ref()
}

/// Old perf pads build ids with zeros to 20 bytes, and cuts longer ones.
pub fn same_build(recorded: &[u8], actual: &[u8]) -> bool {
    (0..20).all(|index| recorded.get(index).unwrap_or(&0) == actual.get(index).unwrap_or(&0))
}

fn has_build(image: &Image, id: &[u8]) -> bool {
    Elf::parse(image)
        .and_then(|elf| elf.build_id)
        .is_some_and(|actual| same_build(id, &actual))
}

fn is_mapped_file(file: &File, mapping: &Mapping) -> bool {
    file.metadata().is_ok_and(
        |metadata| !matches!(mapping.file, FileId::Inode(inode) if inode.number != metadata.ino()),
    )
}

/// `lineage` is the process and then its ancestors, whose root serves once it has exited.
pub fn live(host: &Host, lineage: &[Pid], mapping: &Mapping) -> io::Result<Image> {
    let (path, pid) = (plain_path(mapping), lineage.first().copied().unwrap_or(0));
    let mut denied = false;
    let mut attempt = |opened: io::Result<File>, root: Option<Arc<Root>>| {
        let file = opened
            .inspect_err(|error| denied |= error.kind() == ErrorKind::PermissionDenied)
            .ok()?;
        let image = is_mapped_file(&file, mapping)
            .then(|| Image::of_file(file, path.into(), root).ok())??;
        (!matches!(&mapping.file, FileId::Build(id) if !has_build(&image, id))).then_some(image)
    };
    let root_of = |pid: Pid| Root::new(&host.process_file(pid, "root")).map(Arc::new);
    let own = root_of(pid).ok();
    // These links reach even a deleted file. The first needs CAP_CHECKPOINT_RESTORE.
    let links = [
        format!("map_files/{:x}-{:x}", mapping.start, mapping.end),
        "exe".into(),
    ];
    let roots = own
        .clone()
        .into_iter()
        .chain(lineage.iter().skip(1).filter_map(|pid| root_of(*pid).ok()));
    let found = roots
        .chain(std::iter::once_with(|| Root::new("/".as_ref()).map(Arc::new)).flatten())
        .find_map(|root| attempt(root.open(path), Some(root)));
    let found = found.or_else(|| {
        links
            .iter()
            .find_map(|link| attempt(open_regular(&host.process_file(pid, link)), own.clone()))
    });
    found.ok_or_else(|| {
        if denied {
            ErrorKind::PermissionDenied
        } else {
            ErrorKind::NotFound
        }
        .into()
    })
}

/// The file of a recording: the one with its build id, or without one, whatever is at the recorded path.
pub fn recorded(symfs: &Path, mapping: &Mapping) -> io::Result<Image> {
    let (root, path) = (Arc::new(Root::new(symfs)?), plain_path(mapping));
    let file = root
        .open(path)
        .or_else(|_| open_regular(&symfs.join(path.strip_prefix("/").unwrap_or(path))))?;
    let image = Image::of_file(file, path.into(), Some(root))?;
    match &mapping.file {
        FileId::Build(id) if !has_build(&image, id) => Err(io::Error::new(
            ErrorKind::InvalidData,
            "its build id differs from the recorded one",
        )),
        _ if path != mapping.path && !matches!(mapping.file, FileId::Build(_)) => {
            Err(ErrorKind::NotFound.into())
        }
        _ => Ok(image),
    }
}

/// All 64-bit processes share the vdso, so ours serves. A recording's must have the same build id.
pub fn vdso(mapping: &Mapping, recorded: bool) -> Option<Image> {
    let own = Host::own_mappings()
        .into_iter()
        .find(|own| own.path == mapping.path)
        .filter(|_| mapping.start > u32::MAX.into())?;
    let mut bytes = vec![0; (own.end - own.start) as usize];
    File::open("/proc/self/mem")
        .ok()?
        .read_exact_at(&mut bytes, own.start)
        .ok()?;
    let image = Image::of_bytes(bytes);
    (!recorded || matches!(&mapping.file, FileId::Build(id) if has_build(&image, id)))
        .then_some(image)
}

/// A live process's perf map. One left by an earlier holder of the pid, or written by another user, is not its own.
pub fn perf_map(host: &Host, pid: Pid) -> Option<File> {
    let file = Root::new(&host.process_file(pid, "root"))
        .ok()?
        .open(format!("/tmp/perf-{}.map", host.own_pid(pid)?).as_ref())
        .ok()?;
    let (metadata, owner) = (file.metadata().ok()?, host.user_of(pid)?);
    let uptime =
        Duration::try_from(rustix::time::clock_gettime(rustix::time::ClockId::Boottime)).ok()?;
    let age = uptime.saturating_sub(Duration::from_millis(
        host.process(pid)?.started * 1000 / rustix::param::clock_ticks_per_second(),
    ));
    let fresh =
        metadata.modified().ok()?.elapsed().unwrap_or_default() <= age + Duration::from_millis(20);
    (fresh && [0, owner].contains(&metadata.uid())).then_some(file)
}
