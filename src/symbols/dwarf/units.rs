//! Opens the units of a file one at a time, with memory reserved for what the parser builds of each.

use std::sync::Arc;

use gimli::{
    Abbreviations, AttributeValue, DebugAbbrevOffset, DebugInfoOffset, DebugLineOffset, Dwarf,
    Reader, Section, Unit, UnitHeader,
};

use super::{Error, Meter, Result, Slice};
use crate::symbols::lookup::Loss;

/// Several times as many as the largest programs have.
const MAX_UNITS: usize = 200_000;
/// The most that the parser builds from one byte of abbreviations, and of a line program's header.
const BYTES_PER_ABBREVIATION_BYTE: usize = 48;
const BYTES_PER_LINE_HEADER_BYTE: usize = size_of::<gimli::FileEntry<Slice>>();

/// The length of the table of abbreviations that these bytes start with.
fn abbreviations_length(table: Slice) -> Result<usize> {
    let mut rest = table;
    while !rest.is_empty() && rest.read_uleb128()? != 0 {
        let _tag = rest.read_uleb128()?;
        let _has_children = rest.read_u8()?;
        loop {
            let name = rest.read_uleb128()?;
            let form = rest.read_uleb128()?;
            if form == u64::from(gimli::DW_FORM_implicit_const.0) {
                rest.read_sleb128()?;
            }
            if name == 0 && form == 0 {
                break;
            }
        }
    }
    Ok(table.len() - rest.len())
}

fn line_header_length(mut section: Slice, offset: DebugLineOffset) -> Result<usize> {
    section.skip(offset.0)?;
    let (_, format) = section.read_initial_length()?;
    if section.read_u16()? >= 5 {
        // The sizes of an address and of a segment selector.
        section.skip(2)?;
    }
    Ok(section.read_length(format)?.min(section.len()))
}

pub(super) struct Units<'a> {
    pub dwarf: &'a Dwarf<Slice<'a>>,
    offsets: Vec<DebugInfoOffset>,
    /// Units often share their abbreviations, so the last ones are kept.
    abbreviations: Option<(DebugAbbrevOffset, Arc<Abbreviations>)>,
    reserved_for_abbreviations: usize,
    reserved_for_line_header: usize,
}

/// Only one unit is open at a time, so what is reserved for the largest serves them all.
fn reserve_at_least(reserved: &mut usize, bytes: usize, meter: &Meter) -> Result<()> {
    meter.take(bytes.saturating_sub(*reserved))?;
    *reserved = bytes.max(*reserved);
    Ok(())
}

impl<'a> Units<'a> {
    pub fn new(dwarf: &'a Dwarf<Slice<'a>>, meter: &Meter) -> Result<Self> {
        let mut offsets = Vec::new();
        let mut headers = dwarf.units();
        while let Ok(Some(header)) = headers.next() {
            if offsets.len() == MAX_UNITS {
                return Err(Error::Limit(Loss::ManyUnits));
            }
            offsets.extend(header.debug_info_offset());
        }
        meter.take(size_of_val(&*offsets))?;
        Ok(Self {
            dwarf,
            offsets,
            abbreviations: None,
            reserved_for_abbreviations: 0,
            reserved_for_line_header: 0,
        })
    }

    pub fn count(&self) -> usize {
        self.offsets.len()
    }

    /// The index of the unit that holds an entry.
    pub fn holding(&self, entry: DebugInfoOffset) -> usize {
        let after = self.offsets.partition_point(|start| *start <= entry);
        after.saturating_sub(1)
    }

    pub fn header(&self, index: usize) -> Result<UnitHeader<Slice<'a>>> {
        Ok(self
            .dwarf
            .debug_info
            .header_from_offset(self.offsets[index])?)
    }

    fn abbreviations(
        &mut self,
        offset: DebugAbbrevOffset,
        meter: &Meter,
    ) -> Result<Arc<Abbreviations>> {
        if let Some((kept_offset, kept)) = &self.abbreviations
            && *kept_offset == offset
        {
            return Ok(kept.clone());
        }
        self.abbreviations = None;
        let mut table = *self.dwarf.debug_abbrev.reader();
        table.skip(offset.0)?;
        let bytes = abbreviations_length(table)? * BYTES_PER_ABBREVIATION_BYTE;
        reserve_at_least(&mut self.reserved_for_abbreviations, bytes, meter)?;
        let parsed = Arc::new(self.dwarf.debug_abbrev.abbreviations(offset)?);
        self.abbreviations = Some((offset, parsed.clone()));
        Ok(parsed)
    }

    pub fn open(
        &mut self,
        header: UnitHeader<Slice<'a>>,
        meter: &Meter,
    ) -> Result<Unit<Slice<'a>>> {
        meter.check_time()?;
        let abbreviations = self.abbreviations(header.debug_abbrev_offset(), meter)?;
        let root = header.entry(&abbreviations, header.root_offset())?;
        for attribute in root.attrs() {
            if let AttributeValue::DebugLineRef(offset) = attribute.value() {
                let length = line_header_length(*self.dwarf.debug_line.reader(), offset)?;
                // Running the line program takes a second copy of its header.
                let bytes = 2 * length * BYTES_PER_LINE_HEADER_BYTE;
                reserve_at_least(&mut self.reserved_for_line_header, bytes, meter)?;
            }
        }
        Ok(Unit::new_with_abbreviations(
            self.dwarf,
            header,
            abbreviations,
        )?)
    }
}
