//! The names of functions, which may stand at an entry's abstract origin or its declaration, in any unit.

use gimli::{Attribute, AttributeValue, DebugInfoOffset, UnitRef};

use super::units::Units;
use super::{Error, Meter, Result, Slice, bounded, skip_malformed};
use crate::model::{Map, Text, text};
use crate::symbols::demangle::demangle;

/// The longest chain of references that is followed.
const MAX_REFERENCES: usize = 8;
/// What an entry takes in the hash map and the lists, as they grow.
const ENTRY_BYTES: usize = 160;

#[derive(Clone, Default)]
pub(super) struct Declaration {
    pub name: Option<Text>,
    pub first_line: Option<u32>,
}

/// By the offset of a scope's entry.
pub(super) type Functions = Map<DebugInfoOffset, Declaration>;

/// An entry that is yet to be read for a scope.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Reference {
    target: DebugInfoOffset,
    scope: DebugInfoOffset,
}

/// Reads one entry for all the scopes that lead to it. Returns the entry that it refers to in turn.
fn read_entry(
    unit: UnitRef<Slice>,
    references: &[Reference],
    functions: &mut Functions,
    meter: &Meter,
) -> Result<Option<DebugInfoOffset>> {
    meter.step()?;
    let offset = references[0].target.to_unit_offset(&unit.header);
    let entry = unit.entry(offset.ok_or(Error::Malformed)?)?;
    let string = |name| unit.attr_string(entry.attr_value(name)?).ok();
    let mangled = string(gimli::DW_AT_linkage_name)
        .or_else(|| string(gimli::DW_AT_MIPS_linkage_name))
        .or_else(|| string(gimli::DW_AT_name));
    let line = entry
        .attr(gimli::DW_AT_decl_line)
        .and_then(Attribute::udata_value);
    let mut name = None;
    for reference in references {
        let function = functions.entry(reference.scope).or_default();
        if function.name.is_none() {
            if name.is_none()
                && let Some(mangled) = mangled
            {
                name = Some(meter.text(&demangle(&text(bounded(mangled))))?);
            }
            function.name = name.clone();
        }
        if function.first_line.is_none() {
            function.first_line = line.and_then(|line| line.try_into().ok());
        }
    }
    let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
    Ok(
        match origin.or(entry.attr_value(gimli::DW_AT_specification)) {
            Some(AttributeValue::UnitRef(next)) => next.to_debug_info_offset(&unit.header),
            Some(AttributeValue::DebugInfoRef(next)) => Some(next),
            _ => None,
        },
    )
}

/// Follows references that all lead into one unit, and adds those that they lead on to.
fn follow(
    units: &mut Units,
    references: &[Reference],
    functions: &mut Functions,
    further: &mut Vec<Reference>,
    meter: &Meter,
) -> Result<()> {
    let header = units.header(units.holding(references[0].target))?;
    let unit = units.open(header, meter)?;
    for same in references.chunk_by(|a, b| a.target == b.target) {
        let Some(target) = read_entry(unit.unit_ref(units.dwarf), same, functions, meter)? else {
            continue;
        };
        for Reference { scope, .. } in same.iter().copied() {
            let function = &functions[&scope];
            if function.name.is_none() || function.first_line.is_none() {
                further.push(Reference { target, scope });
            }
        }
    }
    Ok(())
}

/// Has a declaration for every scope. It goes in rounds, so that a unit is opened once a round.
pub(super) fn find(
    units: &mut Units,
    scopes: impl Iterator<Item = DebugInfoOffset>,
    meter: &Meter,
) -> Result<Functions> {
    let mut functions = Functions::default();
    let mut references = Vec::new();
    for scope in scopes {
        if functions.insert(scope, Declaration::default()).is_none() {
            meter.take(ENTRY_BYTES)?;
            references.push(Reference {
                target: scope,
                scope,
            });
        }
    }
    for _ in 0..MAX_REFERENCES {
        references.sort_unstable();
        let in_one_unit =
            |a: &Reference, b: &Reference| units.holding(a.target) == units.holding(b.target);
        let by_unit: Vec<_> = references.chunk_by(in_one_unit).collect();
        let mut further = Vec::new();
        for some in by_unit {
            skip_malformed(follow(units, some, &mut functions, &mut further, meter))?;
        }
        references = further;
    }
    Ok(functions)
}
