//! A unit's entries: the function at each address, and the functions that were inlined there.

use gimli::{Attribute, AttributeValue, DebugInfoOffset, DebuggingInformationEntry, UnitRef};

use super::lines::Files;
use super::{Error, Meter, Position, Result, Scope, Slice, Wanted};

/// A scope that holds a wanted address, and whose children are being read.
struct Ancestor {
    depth: isize,
    entry: DebugInfoOffset,
}

fn call_position(
    entry: &DebuggingInformationEntry<Slice>,
    files: &mut Files,
    meter: &Meter,
) -> Result<Position> {
    let file = match entry.attr_value(gimli::DW_AT_call_file) {
        Some(AttributeValue::FileIndex(index)) => files.path(index, meter)?,
        _ => None,
    };
    let line = entry
        .attr(gimli::DW_AT_call_line)
        .and_then(Attribute::udata_value);
    Ok(Position {
        file,
        line: line.filter(|line| *line != 0).map(|line| line as u32),
    })
}

/// Adds the entry to each address in its ranges whose innermost scope so far is `parent`. Returns its offset
/// if there was such an address.
fn add_scope<'a>(
    unit: UnitRef<Slice<'a>>,
    entry: &DebuggingInformationEntry<Slice<'a>>,
    parent: Option<DebugInfoOffset>,
    files: &mut Files,
    wanted: &mut Wanted,
    meter: &Meter,
) -> Result<Option<DebugInfoOffset>> {
    let offset = entry.offset().to_debug_info_offset(&unit.header);
    let offset = offset.ok_or(Error::Malformed)?;
    let mut added = None;
    let mut ranges = unit.die_ranges(entry)?;
    while let Some(range) = ranges.next()? {
        meter.step()?;
        if wanted.is_discarded(range.begin) {
            continue;
        }
        for index in wanted.within(range.begin, range.end) {
            let scopes = &mut wanted.descriptions[index].scopes;
            if scopes.last().map(|scope| scope.entry) == parent {
                meter.take(size_of::<Scope>())?;
                scopes.reserve_exact(1);
                scopes.push(Scope {
                    entry: offset,
                    call: call_position(entry, files, meter)?,
                });
                added = Some(offset);
            }
        }
    }
    Ok(added)
}

/// Gives its scopes to each wanted address in the unit.
pub(super) fn find(
    unit: UnitRef<Slice>,
    files: &mut Files,
    wanted: &mut Wanted,
    meter: &Meter,
) -> Result<()> {
    let mut ancestors: Vec<Ancestor> = Vec::new();
    let mut entries = unit.entries_raw(None)?;
    let mut attributes = Vec::new();
    while !entries.is_empty() {
        meter.step()?;
        let offset = entries.next_offset();
        let depth = entries.next_depth();
        let Some(abbreviation) = entries.read_abbreviation()? else {
            continue;
        };
        while ancestors.last().is_some_and(|last| last.depth >= depth) {
            ancestors.pop();
        }
        let parent = match (abbreviation.tag(), ancestors.last()) {
            (gimli::DW_TAG_subprogram, _) => None,
            (gimli::DW_TAG_inlined_subroutine, Some(caller)) => Some(caller.entry),
            _ => {
                entries.skip_attributes(abbreviation.attributes())?;
                continue;
            }
        };
        entries.read_attributes(abbreviation.attributes(), &mut attributes)?;
        let entry = DebuggingInformationEntry::new(
            abbreviation.tag(),
            abbreviation.has_children(),
            attributes,
            offset,
        );
        if let Some(added) = add_scope(unit, &entry, parent, files, wanted, meter)? {
            ancestors.push(Ancestor {
                depth,
                entry: added,
            });
        }
        attributes = entry.attrs;
    }
    Ok(())
}
