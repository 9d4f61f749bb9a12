//! The function table that every Go binary keeps, even stripped. The layout is that of Go 1.18 and later, on 64 bits.

use super::elf::Elf;
use super::image::Image;
use super::section::Section;
use super::symtab::MAX_COPIED_NAMES;
use super::table::{Table, name_at};
use crate::decode::{Reader, Words};

const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
const MAX_FUNCTIONS: u64 = 4_000_000;
const HEADER_SIZE: u64 = 72;
const POINTER_SIZE_BYTE: usize = 7;
// The words of the header.
const FUNCTION_COUNT: usize = 1;
const TEXT_START: u64 = 3;
const NAMES_OFFSET: usize = 4;
const UNITS_OFFSET: usize = 5;
const FUNCTIONS_OFFSET: usize = 8;
/// The word of the runtime's module data that holds where Go's code starts.
const MODULE_TEXT_START: u64 = 22;
const WINDOW_SIZE: u64 = 4096;

/// A pointer in a section. In a position-independent file it may be only in a relocation.
fn pointer(elf: &Elf, section: &Section, word: u64) -> Option<u64> {
    let bytes = elf.image.read(section.offset.checked_add(8 * word)?, 8)?;
    let stored = Reader(&bytes).u64()?;
    if stored != 0 {
        return Some(stored);
    }
    let address = section.address.checked_add(8 * word)?;
    let relocation = elf.relocations().find(|one| one.address == address)?;
    Some(relocation.addend)
}

/// From Go 1.26 the header no longer says. The start of `.text` would be wrong with cgo, so it is never assumed.
fn text_start(elf: &Elf, section: &Section) -> Option<u64> {
    pointer(elf, section, TEXT_START).or_else(|| {
        let module = elf
            .section(".go.module")
            .filter(|module| pointer(elf, module, 0) == Some(section.address))?;
        pointer(elf, module, MODULE_TEXT_START)
    })
}

/// A part of the file, which saves a read for each function.
#[derive(Default)]
struct Window {
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    fn u32_at(&mut self, image: &Image, offset: u64) -> Option<u32> {
        if offset < self.start || offset + 4 > self.start + self.bytes.len() as u64 {
            self.bytes = image.read_up_to(offset, WINDOW_SIZE)?;
            self.start = offset;
        }
        Reader::at(&self.bytes, (offset - self.start) as usize).u32()
    }
}

pub fn add(table: &mut Table, elf: &Elf) -> Option<()> {
    let (image, memory) = (elf.image, elf.memory);
    let section = elf
        .section(".gopclntab")
        .or_else(|| elf.section(".data.rel.ro.gopclntab"))?;
    let header = image.read(section.offset, HEADER_SIZE)?;
    if !MAGICS.contains(&Reader(&header).u32()?) || header[POINTER_SIZE_BYTE] != 8 {
        return None;
    }
    let header = Words::new(&header);
    let file_offset = |word| section.offset.checked_add(header.get(word)?);
    let count = header.get(FUNCTION_COUNT)?;
    if count > MAX_FUNCTIONS || table.strings.is_some() {
        return None;
    }
    let text = text_start(elf, section)?;
    let names_offset = file_offset(NAMES_OFFSET)?;
    let names_size = file_offset(UNITS_OFFSET)?.checked_sub(names_offset)?;
    let names = if names_size <= MAX_COPIED_NAMES {
        Some(image.read_reserved(names_offset, names_size, memory)?)
    } else {
        table.strings = Some(names_offset);
        None
    };
    // Pairs of a code offset and the offset of a description, then the offset at which the code ends.
    let functions_offset = file_offset(FUNCTIONS_OFFSET)?;
    let index = image.read_reserved(functions_offset, count * 8 + 4, memory)?;
    let mut window = Window::default();
    for function in 0..count as usize {
        let mut entry = Reader::at(&index, function * 8);
        let start = entry.u32()?;
        let description = functions_offset + u64::from(entry.u32()?);
        let end = entry.u32()?;
        // The name's offset is the description's second field.
        let name = window.u32_at(image, description + 4)?;
        let address = text.checked_add(start.into())?;
        let size = end.checked_sub(start)?.into();
        match &names {
            Some(names) => table.add(address, size, name_at(names, name), memory)?,
            None => table.add_in_file(address, size, name, memory)?,
        }
    }
    Some(())
}
