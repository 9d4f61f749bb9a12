//! A unit's line program: the file and line at each address.

use gimli::{LineInstruction, LineProgramHeader, LineRow, UnitRef};

use super::{Error, Meter, Position, Result, Slice, Wanted, bounded};
use crate::model::{Map, Text, text};

/// The paths of a unit's source files, each made once.
pub(super) struct Files<'a> {
    unit: UnitRef<'a, Slice<'a>>,
    paths: Map<u64, Text>,
}

/// An absolute part replaces what came before it.
fn push_path(path: &mut Vec<u8>, part: &[u8]) {
    let has_drive_letter = matches!(part, [_, b':', b'/' | b'\\', ..]);
    if part.starts_with(b"/") || has_drive_letter {
        path.clear();
    } else if !path.is_empty() && !path.ends_with(b"/") {
        path.push(b'/');
    }
    path.extend(part);
}

impl<'a> Files<'a> {
    pub fn new(unit: UnitRef<'a, Slice<'a>>) -> Self {
        Self {
            unit,
            paths: Map::default(),
        }
    }

    fn whole_path(&self, index: u64) -> Option<Text> {
        let header = self.unit.line_program.as_ref()?.header();
        let file = header.file(index)?;
        let mut path = self.unit.comp_dir.map_or(&[][..], bounded).to_vec();
        // Directory 0 is the unit's own.
        if file.directory_index() != 0
            && let Some(directory) = file.directory(header)
        {
            push_path(&mut path, bounded(self.unit.attr_string(directory).ok()?));
        }
        push_path(
            &mut path,
            bounded(self.unit.attr_string(file.path_name()).ok()?),
        );
        Some(text(&path))
    }

    pub fn path(&mut self, index: u64, meter: &Meter) -> Result<Option<Text>> {
        if let Some(path) = self.paths.get(&index) {
            return Ok(Some(path.clone()));
        }
        let Some(whole) = self.whole_path(index) else {
            return Ok(None);
        };
        let path = meter.text(&whole)?;
        self.paths.insert(index, path.clone());
        Ok(Some(path))
    }
}

/// Before DWARF 5, a program could add files to its header without end. No compiler does.
fn defines_files(header: &LineProgramHeader<Slice>, meter: &Meter) -> Result<bool> {
    if header.version() >= 5 {
        return Ok(false);
    }
    let mut instructions = header.instructions();
    while let Some(instruction) = instructions.next_instruction(header)? {
        meter.step()?;
        if let LineInstruction::DefineFile(_) = instruction {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gives a position to each wanted address that the unit's line program covers.
pub(super) fn find(
    unit: UnitRef<Slice>,
    files: &mut Files,
    wanted: &mut Wanted,
    meter: &Meter,
) -> Result<()> {
    let Some(program) = unit.line_program.clone() else {
        return Ok(());
    };
    if defines_files(program.header(), meter)? {
        return Err(Error::Malformed);
    }
    let mut rows = program.rows();
    let mut previous: Option<LineRow> = None;
    let mut sequence_start = 0;
    while let Some((_, row)) = rows.next_row()? {
        meter.step()?;
        let Some(covering) = previous else {
            sequence_start = row.address();
            previous = (!row.end_sequence()).then_some(*row);
            continue;
        };
        previous = (!row.end_sequence()).then_some(*row);
        if wanted.is_discarded(sequence_start) {
            continue;
        }
        // A row holds from its own address up to that of the next.
        for index in wanted.within(covering.address(), row.address()) {
            let position = &mut wanted.descriptions[index].position;
            if position.is_none() {
                *position = Some(Position {
                    file: files.path(covering.file_index(), meter)?,
                    line: covering.line().map(|line| line.get() as u32),
                });
            }
        }
    }
    Ok(())
}
