//! Split DWARF. The file keeps a skeleton of each unit with its lines, and the functions are in a `.dwo` file for the
//! unit or in one `.dwp` package for all.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::{Dwarf, DwarfPackage, LittleEndian, SectionId, UnitRef};

use super::lines::{self, Files};
use super::units::Units;
use super::{
    Error, Meter, Result, Sections, Slice, Wanted, add_answers, bounded, read_sections, scopes,
    skip_malformed, slice_of,
};
use crate::model::Map;
use crate::symbols::elf::Elf;
use crate::symbols::image::Image;
use crate::symbols::lookup::SourceLines;
use crate::symbols::root::open_regular;
use crate::symbols::settings::Settings;

const UNIT_SECTIONS: [SectionId; 5] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

/// A package's index also points into these, and is refused if they are missing.
const PACKAGE_SECTIONS: [SectionId; 6] = [
    SectionId::DebugCuIndex,
    SectionId::DebugLine,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
];

/// The split files of one program or library.
pub(super) struct SplitFiles<'a> {
    image: &'a Image,
    settings: &'a Settings,
    package: OnceCell<Sections>,
}

impl<'a> SplitFiles<'a> {
    pub fn new(image: &'a Image, settings: &'a Settings) -> Self {
        Self {
            image,
            settings,
            package: OnceCell::new(),
        }
    }

    /// The files that a path may mean: the path itself and its name beside the program, both in the program's root,
    /// and its name in the folders of debug files.
    fn candidates(&self, path: &Path) -> impl Iterator<Item = Image> {
        let name = PathBuf::from(path.file_name().unwrap_or_default());
        let in_root = [path.to_owned(), self.image.path.with_file_name(&name)];
        let in_root = in_root.into_iter();
        let folders = self.settings.debug_dirs.iter();
        in_root
            .filter_map(|path| self.image.root.as_ref()?.open(&path).ok())
            .chain(folders.filter_map(move |folder| open_regular(&folder.join(&name)).ok()))
            .filter_map(|file| Image::of_file(file, PathBuf::new(), None).ok())
    }

    fn read(&self, image: &Image, ids: &[SectionId], meter: &Meter) -> Result<Sections> {
        let elf = Elf::parse(image, meter.limits.working_memory).ok_or(Error::Malformed)?;
        read_sections(&elf, ids, SectionId::dwo_name, self.settings.memory)
    }

    /// It has no sections if there is no package.
    fn package(&self, meter: &Meter) -> Result<&Sections> {
        if let Some(sections) = self.package.get() {
            return Ok(sections);
        }
        let path = self.image.path.with_added_extension("dwp");
        let ids = [&UNIT_SECTIONS[..], &PACKAGE_SECTIONS].concat();
        let sections = match self.candidates(&path).next() {
            Some(image) => match self.read(&image, &ids, meter) {
                Err(Error::Malformed) => Sections::default(),
                other => other?,
            },
            None => Sections::default(),
        };
        Ok(self.package.get_or_init(|| sections))
    }

    /// Adds the lines of some addresses in a skeleton's code. It adds none if the unit's other half is not found.
    pub fn search(
        &self,
        skeleton: UnitRef<Slice>,
        wanted: &Wanted,
        meter: &Meter,
        answers: &mut Map<u64, SourceLines>,
    ) -> Result<()> {
        let id = skeleton.dwo_id.ok_or(Error::Malformed)?;
        let sections = self.package(meter)?;
        let load = |id| gimli::Result::Ok(slice_of(sections, id));
        let package = DwarfPackage::load(load, Slice::new(&[], LittleEndian));
        if let Ok(package) = package
            && let Ok(Some(split)) = package.find_cu(id, skeleton.dwarf)
        {
            search_pair(skeleton, &split, wanted, meter, answers)?;
            return Ok(());
        }

        let name = skeleton.dwo_name()?.ok_or(Error::Malformed)?;
        let as_path = |string| Path::new(OsStr::from_bytes(bounded(string)));
        let folder = skeleton.comp_dir.map_or(Path::new("/"), as_path);
        let memory = meter.limits.working_memory;
        for image in self.candidates(&folder.join(as_path(skeleton.attr_string(name)?))) {
            let held_before = memory.used();
            let sections = self.read(&image, &UNIT_SECTIONS, meter)?;
            let mut split = Dwarf::load(|id| gimli::Result::Ok(slice_of(&sections, id)))?;
            split.make_dwo(skeleton.dwarf);
            let is_its_half = search_pair(skeleton, &split, wanted, meter, answers)?;
            memory.give_back(memory.used() - held_before);
            if is_its_half {
                break;
            }
        }
        Ok(())
    }
}

/// Returns false if `split` has no unit with the skeleton's id, as when it was built again since.
fn search_pair<'a, 'program: 'a>(
    skeleton: UnitRef<'a, Slice<'program>>,
    split: &'a Dwarf<Slice<'a>>,
    wanted: &Wanted,
    meter: &Meter,
    answers: &mut Map<u64, SourceLines>,
) -> Result<bool> {
    // Taken apart and put together, since a `UnitRef` cannot be lent for less time than it has.
    let skeleton: UnitRef<Slice<'a>> = UnitRef::new(skeleton.dwarf, skeleton.unit);
    let mut units = Units::new(split, meter)?;
    for index in 0..units.count() {
        let mut unit = units.open(units.header(index)?, meter)?;
        if unit.dwo_id != skeleton.dwo_id {
            continue;
        }
        unit.copy_relocated_attributes(&skeleton);
        let mut own = wanted.in_unit(skeleton, meter)?;
        let mut files = Files::new(skeleton);
        skip_malformed(lines::find(skeleton, &mut files, &mut own, meter))?;
        scopes::find(unit.unit_ref(split), &mut files, &mut own, meter)?;
        add_answers(&mut units, own, meter, answers)?;
        return Ok(true);
    }
    Ok(false)
}
