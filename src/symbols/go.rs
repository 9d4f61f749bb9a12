//! The function table that every Go binary keeps, even stripped. The layout is that of Go 1.18 and later, on 64 bits.

use super::elf::{Elf, Section};
use super::symtab::INLINE_NAMES;
use super::table::Table;
use crate::decode::{Reader, Words};

const MAGICS: [u32; 2] = [0xffff_fff0, 0xffff_fff1];
const MAX_FUNCTIONS: u64 = 4_000_000;
const WINDOW: u64 = 4096;
/// The word of the header, and the word of the runtime's module data, that hold where Go's code starts.
const HEADER_TEXT: u64 = 3;
const MODULE_TEXT: u64 = 22;

/// A pointer in a section. In a position-independent file it may be only in a relocation.
fn pointer(elf: &Elf, section: &Section, word: u64) -> Option<u64> {
    let stored = Reader(&elf.image.read(section.offset.checked_add(8 * word)?, 8)?)
        .u64()
        .filter(|value| *value != 0);
    let address = section.address.checked_add(8 * word)?;
    stored.or_else(|| {
        elf.relocations()
            .find(|relocation| relocation.address == address)
            .map(|relocation| relocation.addend)
    })
}

/// From Go 1.26 the header no longer says. The start of `.text` would be wrong with cgo, so it is never assumed.
fn text_start(elf: &Elf, section: &Section) -> Option<u64> {
    pointer(elf, section, HEADER_TEXT).or_else(|| {
        let module = elf
            .section(".go.module")
            .filter(|module| pointer(elf, module, 0) == Some(section.address))?;
        pointer(elf, module, MODULE_TEXT)
    })
}

pub fn add(table: &mut Table, elf: &Elf) -> Option<()> {
    let section = elf
        .section(".gopclntab")
        .or_else(|| elf.section(".data.rel.ro.gopclntab"))?;
    let header = elf.image.read(section.offset, 72)?;
    (MAGICS.contains(&Reader(&header).u32()?) && header[7] == 8).then_some(())?;
    let header = Words::new(&header);
    let at = |word| section.offset.checked_add(header.get(word)?);
    let (count, text) = (
        header.get(1).filter(|count| *count <= MAX_FUNCTIONS)?,
        text_start(elf, section)?,
    );
    let (names_at, names_len, functions_at) = (at(4)?, at(5)?.checked_sub(at(4)?)?, at(8)?);
    let names = if names_len <= INLINE_NAMES {
        elf.image.read(names_at, names_len)
    } else {
        None
    };
    table.strings = names.is_none().then_some(names_at);
    // Pairs of a code offset and the offset of a description, then the offset at which the code ends.
    let index = elf.image.read(functions_at, count * 8 + 4)?;
    let mut window = (0, Vec::new());
    for pair in (0..count as usize).map(|function| Reader::at(&index, function * 8)) {
        let mut pair = pair;
        let (start, description, end) = (pair.u32()?, u64::from(pair.u32()?), pair.u32()?);
        if description < window.0 || description + 8 > window.0 + window.1.len() as u64 {
            window = (
                description,
                elf.image.read_up_to(functions_at + description, WINDOW)?,
            );
        }
        let name = Reader::at(&window.1, (description - window.0) as usize + 4).u32()?;
        let (address, size) = (
            text.checked_add(start.into())?,
            end.checked_sub(start)?.into(),
        );
        match &names {
            Some(names) => table.add(
                address,
                size,
                Reader::at(
                    &names[..names.len().min(name as usize + 1024)],
                    name as usize,
                )
                .c_string(),
            ),
            None => table.add_in_file(address, size, name),
        }
    }
    Some(())
}
