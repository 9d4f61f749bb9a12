//! The source lines of a Go binary that has no DWARF. Inlined code has its own file and line, but no name.

use std::time::Instant;

use super::{Function, GoTable};
use crate::decode::Reader;
use crate::model::{Line, Map, Text, text};
use crate::symbols::dwarf::{ANSWER_BYTES, FoundLines, Limits};
use crate::symbols::elf::Elf;
use crate::symbols::lookup::{Loss, SourceLines};

const LONGEST_PATH: u64 = 4096;

impl GoTable<'_> {
    fn function_at(&mut self, address: u64) -> Option<Function> {
        let offset = address.checked_sub(self.text)?;
        let (pairs, _) = self.index.as_chunks::<8>();
        let has_begun = |pair: &[u8; 8]| Reader(pair).u32().map(u64::from) <= Some(offset);
        let function = self.function(pairs.partition_point(has_begun).checked_sub(1)?)?;
        function.code.contains(&address).then_some(function)
    }

    /// A program's value at each of some sorted addresses.
    fn values(&mut self, function: &Function, program: u32, addresses: &[u64]) -> Vec<u32> {
        let mut values = Vec::with_capacity(addresses.len());
        self.run(function, program, |code, value| {
            while code.contains(addresses.get(values.len())?) {
                values.push(u32::try_from(value).ok()?);
            }
            Some(())
        });
        values
    }

    /// `file` counts through the files of all compilation units.
    fn path(&self, file: u64) -> Option<Text> {
        let offset = Reader(&self.image.read(self.units + 4 * file, 4)?).u32()?;
        let start = self.files + u64::from(offset);
        let bytes = self.image.read_up_to(start, LONGEST_PATH)?;
        Some(text(Reader(&bytes).c_string()))
    }
}

fn search(
    table: &mut GoTable,
    mut addresses: &[u64],
    limits: &Limits,
    found: &mut Map<u64, SourceLines>,
) -> Result<(), Loss> {
    let mut paths = Map::<u64, Option<Text>>::default();
    while let Some(first) = addresses.first() {
        if Instant::now() > limits.until {
            return Err(Loss::SlowDwarf);
        }
        let Some(function) = table.function_at(*first) else {
            addresses = &addresses[1..];
            continue;
        };
        let count = addresses.partition_point(|address| *address < function.code.end);
        let (within, rest) = addresses.split_at(count);
        addresses = rest;
        let files = table.values(&function, function.file_program, within);
        let lines = table.values(&function, function.line_program, within);
        for ((address, file), line) in within.iter().zip(files).zip(lines) {
            let file = u64::from(function.unit) + u64::from(file);
            let kept_path = || limits.answer.text(&table.path(file)?);
            let line = Line {
                function: None,
                file: paths.entry(file).or_insert_with(kept_path).clone(),
                line: Some(line),
            };
            let taken = limits.answer.memory.take(ANSWER_BYTES + size_of::<Line>());
            taken.ok_or(Loss::ManyLines)?;
            let source = SourceLines {
                lines: vec![line],
                first_line: function.first_line,
            };
            found.insert(*address, source);
        }
    }
    Ok(())
}

/// The lines at some file addresses. A file that is not Go's has none.
pub fn find_lines(elf: &Elf, mut addresses: Vec<u64>, limits: &Limits) -> FoundLines {
    let mut found = FoundLines::default();
    if let Some(mut table) = GoTable::open(elf) {
        addresses.sort_unstable();
        addresses.dedup();
        found.loss = search(&mut table, &addresses, limits, &mut found.lines).err();
    }
    found
}
