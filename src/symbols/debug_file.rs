//! Finds the separate debug file of a stripped one, by build id or debuglink.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use super::elf::Elf;
use super::image::Image;
use super::root::{Root, open_regular};
use super::settings::Context;
use crate::decode::Reader;

const SYSTEM_FOLDER: &str = "/usr/lib/debug";
const MAX_DEBUGLINK: u64 = 4096;
/// The largest file that is checked by its CRC.
const MAX_CHECKED: u64 = 1 << 30;

struct DebugLink {
    name: PathBuf,
    crc: u32,
}

fn debuglink(elf: &Elf) -> Option<DebugLink> {
    let content = elf.content_within(elf.section(".gnu_debuglink")?, MAX_DEBUGLINK)?;
    let name = Reader(&content).c_string();
    Some(DebugLink {
        name: Path::new(OsStr::from_bytes(name)).file_name()?.into(),
        crc: Reader::at(&content, (name.len() + 1).next_multiple_of(4)).u32()?,
    })
}

fn crc(image: &Image) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    for piece in image.pieces(0, image.size(), 1) {
        hasher.update(&piece);
    }
    hasher.finalize()
}

struct Search<'a> {
    stripped: &'a Elf<'a>,
    link: Option<DebugLink>,
}

impl Search<'_> {
    fn own_folder(&self) -> &Path {
        self.stripped.image.path.parent().unwrap_or(Path::new("/"))
    }

    /// Where the file may lie within a folder of debug files.
    fn relative_paths(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if let Some(id) = &self.stripped.build_id {
            let (first, rest) = (hex::encode(&id[..1]), hex::encode(&id[1..]));
            paths.push(format!(".build-id/{first}/{rest}.debug").into());
        }
        if let Some(link) = &self.link {
            let folder = self.own_folder();
            paths.push(folder.strip_prefix("/").unwrap_or(folder).join(&link.name));
            paths.push(link.name.clone());
        }
        paths
    }

    /// Takes the file only if it belongs to the stripped one.
    fn accept(&self, file: File) -> Option<Image> {
        let image = Image::of_file(file, PathBuf::new(), None).ok()?;
        if image.key == self.stripped.image.key {
            return None;
        }
        let build_id = Elf::parse(&image, self.stripped.memory)?.build_id;
        let matches = match &self.stripped.build_id {
            Some(id) => build_id.as_ref() == Some(id),
            None => image.size() <= MAX_CHECKED && self.link.as_ref()?.crc == crc(&image),
        };
        matches.then_some(image)
    }

    /// The operator's folders may hold symlinks to anywhere. Only the part that a container chose must not climb.
    fn in_folder(&self, folder: &Path) -> Option<Image> {
        let stays_inside = |path: &PathBuf| {
            path.components()
                .all(|part| matches!(part, Component::Normal(_)))
        };
        let mut paths = self.relative_paths().into_iter().filter(stays_inside);
        paths.find_map(|path| self.accept(open_regular(&folder.join(path)).ok()?))
    }

    fn in_root(&self, root: &Root) -> Option<Image> {
        let in_system_folder = |path| Path::new(SYSTEM_FOLDER).join(path);
        let relative = self.relative_paths().into_iter();
        let mut paths: Vec<_> = relative.map(in_system_folder).collect();
        if let Some(link) = &self.link {
            paths.push(self.own_folder().join(&link.name));
            paths.push(self.own_folder().join(".debug").join(&link.name));
        }
        paths
            .iter()
            .find_map(|path| self.accept(root.open(path).ok()?))
    }
}

/// Looks in the configured folders, then in the file's own root, then on the host.
pub fn find_on_disk(elf: &Elf, debug_dirs: &[PathBuf]) -> Option<Image> {
    let search = Search {
        stripped: elf,
        link: debuglink(elf),
    };
    debug_dirs
        .iter()
        .find_map(|folder| search.in_folder(folder))
        .or_else(|| search.in_root(elf.image.root.as_ref()?))
        .or_else(|| search.in_folder(SYSTEM_FOLDER.as_ref()))
}

pub enum DebugFile {
    Found(Image),
    /// It is not in debuginfod's cache now, but may be later.
    Awaited,
    None,
}

/// Looks on disk, and then asks debuginfod if that is on.
pub fn find(elf: &Elf, context: &Context) -> DebugFile {
    if let Some(image) = find_on_disk(elf, &context.settings.debug_dirs) {
        return DebugFile::Found(image);
    }
    let (Some(debuginfod), Some(build_id)) = (&context.debuginfod, &elf.build_id) else {
        return DebugFile::None;
    };
    let Ok(path) = debuginfod.find(build_id) else {
        return DebugFile::Awaited;
    };
    let search = Search {
        stripped: elf,
        link: None,
    };
    let image = open_regular(&path)
        .ok()
        .and_then(|file| search.accept(file));
    image.map_or(DebugFile::None, DebugFile::Found)
}
