//! Finds the separate debug file of a stripped one, by build id or debuglink.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::elf::Elf;
use super::image::Image;
use super::root::Root;
use crate::decode::Reader;

const SYSTEM: &str = "/usr/lib/debug";
/// The largest file that is checked by its CRC.
const MAX_CHECKED: u64 = 1 << 30;

/// The debug file's name and CRC.
fn debuglink(elf: &Elf) -> Option<(PathBuf, u32)> {
    let link = elf.content_within(elf.section(".gnu_debuglink")?, 4096)?;
    let name = Reader(&link).c_string();
    Some((
        Path::new(OsStr::from_bytes(name)).file_name()?.into(),
        Reader::at(&link, (name.len() + 1).next_multiple_of(4)).u32()?,
    ))
}

fn crc(image: &Image) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    image
        .pieces(0, image.size(), 1)
        .for_each(|piece| hasher.update(&piece));
    hasher.finalize()
}

/// Looks in the configured folders, then in the file's own root, then on the host. Only a file that matches is taken.
pub fn find(elf: &Elf, debug_dirs: &[PathBuf]) -> Option<Image> {
    let link = debuglink(elf);
    let folder = elf.image.path.parent().unwrap_or(Path::new("/"));
    let by_id = elf.build_id.as_ref().map(|id| {
        PathBuf::from(format!(
            ".build-id/{}/{}.debug",
            hex::encode(&id[..1]),
            hex::encode(&id[1..])
        ))
    });
    let names = || link.iter().map(|link| &link.0);
    let mirrored = names().map(|name| folder.strip_prefix("/").unwrap_or(folder).join(name));
    let in_debug_dir: Vec<_> = by_id
        .into_iter()
        .chain(mirrored)
        .chain(names().cloned())
        .collect();
    let beside = names().flat_map(|name| [folder.join(name), folder.join(".debug").join(name)]);
    let in_own_root: Vec<_> = in_debug_dir
        .iter()
        .map(|path| Path::new(SYSTEM).join(path))
        .chain(beside)
        .collect();

    let matches = |image: &Image| match (&elf.build_id, Elf::parse(image)) {
        (_, None) => false,
        (Some(id), Some(debug)) => debug.build_id.as_ref() == Some(id),
        (None, _) => {
            image.size() <= MAX_CHECKED && link.as_ref().is_some_and(|link| link.1 == crc(image))
        }
    };
    let accept = |file| {
        Image::of_file(file, PathBuf::new(), None)
            .ok()
            .filter(|image| image.key != elf.image.key && matches(image))
    };
    // The operator's folders may hold symlinks to anywhere. Only the part that a container chose must not climb.
    let plain = |path: &&PathBuf| {
        path.components()
            .all(|part| matches!(part, std::path::Component::Normal(_)))
    };
    let in_folder = |folder: &Path| {
        in_debug_dir
            .iter()
            .filter(plain)
            .find_map(|path| accept(super::root::open_regular(&folder.join(path)).ok()?))
    };
    let in_root = |root: &Root| {
        in_own_root
            .iter()
            .find_map(|path| accept(root.open(path).ok()?))
    };
    debug_dirs
        .iter()
        .find_map(|folder| in_folder(folder))
        .or_else(|| in_root(elf.image.root.as_ref()?))
        .or_else(|| in_folder(SYSTEM.as_ref()))
}
