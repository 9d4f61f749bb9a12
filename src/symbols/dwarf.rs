//! Source lines and inlined frames.

use std::path::PathBuf;

use addr2line::Context;
use addr2line::gimli::{self, AttributeValue, EndianSlice, LittleEndian, SectionId};

use super::demangle::demangle;
use super::elf::Elf;
use super::image::Image;
use super::{Symbol, debug_file};
use crate::model::{Line, text};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

const NEEDED: [SectionId; 10] = [
    SectionId::DebugInfo,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
const MAX_INLINED: usize = 64;

pub struct TooLarge;

/// A function's `DW_AT_decl_line`, which may stand at its abstract origin or its declaration.
fn first_line(context: &Context<Slice>, address: u64, mut die: gimli::UnitOffset) -> Option<u32> {
    let unit = context.find_dwarf_and_unit(address).skip_all_loads()?;
    for _ in 0..3 {
        let entry = unit.entry(die).ok()?;
        if let Some(line) = entry.attr_value(gimli::DW_AT_decl_line) {
            return line.udata_value()?.try_into().ok();
        }
        let AttributeValue::UnitRef(next) = entry
            .attr_value(gimli::DW_AT_abstract_origin)
            .or(entry.attr_value(gimli::DW_AT_specification))?
        else {
            return None;
        };
        die = next;
    }
    None
}

fn describe(context: &Context<Slice>, symbol: &mut Symbol) -> Option<()> {
    // addr2line adds one to the address.
    symbol.file_address.checked_add(1)?;
    let mut frames = context
        .find_frames(symbol.file_address)
        .skip_all_loads()
        .ok()?;
    let mut outermost = None;
    for frame in std::iter::from_fn(|| frames.next().ok()?).take(MAX_INLINED) {
        let location = frame.location.as_ref();
        symbol.lines.push(Line {
            function: frame
                .function
                .map(|function| demangle(&text(function.name.slice()))),
            file: location.and_then(|location| location.file).map(Into::into),
            line: location.and_then(|location| location.line),
        });
        outermost = frame.dw_die_offset;
    }
    symbol.first_line = first_line(context, symbol.file_address, outermost?);
    Some(())
}

/// Fills in the lines, from the file or its debug file, if the sections take at most `limit` bytes.
pub fn add_lines(
    image: &Image,
    debug_dirs: &[PathBuf],
    limit: u64,
    symbols: &mut [Symbol],
) -> Result<(), TooLarge> {
    let Some(own) = Elf::parse(image) else {
        return Ok(());
    };
    let separate = own
        .section(".debug_info")
        .is_none()
        .then(|| debug_file::find(&own, debug_dirs))
        .flatten();
    let elf = separate.as_ref().and_then(Elf::parse).unwrap_or(own);
    let sections = NEEDED.map(|id| elf.section(id.name()));
    if sections.iter().flatten().fold(0u64, |total, section| {
        total.saturating_add(elf.size_of(section))
    }) > limit
    {
        return Err(TooLarge);
    }
    let contents = sections.map(|section| {
        section
            .and_then(|section| elf.content_within(section, limit))
            .unwrap_or_default()
    });
    let content = |id| {
        NEEDED
            .iter()
            .position(|needed| *needed == id)
            .map_or(&[][..], |index| &contents[index])
    };
    let dwarf =
        gimli::Dwarf::load(|id| Ok::<_, gimli::Error>(Slice::new(content(id), LittleEndian)));
    if let Ok(context) = dwarf.and_then(Context::from_dwarf) {
        symbols
            .iter_mut()
            .for_each(|symbol| _ = describe(&context, symbol));
    }
    Ok(())
}
