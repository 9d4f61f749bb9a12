//! Builds a file's table from the best sources that it has.

use std::cmp::Reverse;
use std::io::Read;
use std::path::PathBuf;

use super::elf::{Arch, Elf, Holds, Section, Segment};
use super::image::{Image, MAX_READ};
use super::table::{MAX_NAME, Table};
use super::{debug_file, go, plt};
use crate::decode::Reader;
use crate::model::Text;

/// String tables above this size stay in the file.
pub const INLINE_NAMES: u64 = 512 << 10;

/// What is kept of an ELF file.
#[derive(Debug)]
pub struct Functions {
    pub table: Table,
    pub segments: Vec<Segment>,
    pub arch: Arch,
    pub build_id: Option<Text>,
}

/// Adds the functions of one symbol table. If `own`, it lies in the file whose addresses are looked up.
fn add(table: &mut Table, elf: &Elf, section: &Section, own: bool) -> Option<()> {
    let strings = elf.sections.get(section.link)?;
    let in_file = own && strings.size > INLINE_NAMES && table.strings.is_none();
    let names = if in_file {
        Vec::new()
    } else {
        elf.content(strings)?
    };
    table.strings = table.strings.or(in_file.then_some(strings.offset));
    let name = |at: u32| {
        let rest = Reader::at(&names, at as usize).0;
        Reader(&rest[..rest.len().min(MAX_NAME)]).c_string()
    };
    // Arm marks code and data with local labels such as `$x`.
    let is_label = |symbol: &super::elf::RawSymbol| {
        symbol.untyped && (symbol.rank < 2 || elf.arch == Arch::X86_64)
    };
    let is_code = |index: usize| {
        elf.sections
            .get(index)
            .is_some_and(|section| section.executable)
    };
    let mut symbols: Vec<_> = elf
        .symbols(section)
        .filter(|symbol| (symbol.function || is_label(symbol)) && is_code(symbol.section))
        .collect();
    if elf.arch == Arch::Arm32 {
        symbols.iter_mut().for_each(|symbol| symbol.value &= !1);
    }
    // Among aliases: one with a size, the fewest leading underscores, the widest binding, the shortest.
    let underscores = |at| name(at).iter().take_while(|byte| **byte == b'_').count();
    symbols.sort_unstable_by_key(|symbol| symbol.value);
    let mut aliases = symbols.chunk_by(|a, b| a.value == b.value).peekable();
    let mut covered = 0;
    while let Some(same) = aliases.next() {
        let best = same.iter().min_by_key(|symbol| {
            (
                symbol.size == 0,
                underscores(symbol.name),
                symbol.rank,
                name(symbol.name).len(),
                Reverse(symbol.name),
            )
        })?;
        let mut size = best.size;
        // Only a whole table can say that nothing else lies between a label and the next symbol.
        if size == 0 && section.holds == Holds::Symbols && best.value >= covered {
            let section = &elf.sections[best.section];
            let end = section.address.saturating_add(section.size);
            size = aliases
                .peek()
                .map_or(end, |next| next[0].value.min(end))
                .saturating_sub(best.value);
        }
        covered = covered.max(best.value.saturating_add(size));
        if in_file {
            table.add_in_file(best.value, size, best.name)
        } else {
            table.add(best.value, size, name(best.name))
        }
    }
    Some(())
}

/// Fedora and its relatives keep the symbols of a stripped file in an xz-compressed ELF inside it.
fn add_mini_debug_info(table: &mut Table, elf: &Elf) -> Option<()> {
    let packed = elf.content(elf.section(".gnu_debugdata")?)?;
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new_mem_limit(&*packed, false, 2 * (MAX_READ >> 10) as u32)
        .take(MAX_READ)
        .read_to_end(&mut bytes)
        .ok()?;
    let image = Image::of_bytes(bytes);
    let inner = Elf::parse(&image)?;
    add(table, &inner, inner.holding(Holds::Symbols)?, false)
}

fn add_from_debug_file(table: &mut Table, elf: &Elf, debug_dirs: &[PathBuf]) -> Option<()> {
    let image = debug_file::find(elf, debug_dirs)?;
    let debug = Elf::parse(&image)?;
    add(table, &debug, debug.holding(Holds::Symbols)?, false)
}

impl Functions {
    pub fn load(image: &Image, debug_dirs: &[PathBuf]) -> Option<Self> {
        let elf = Elf::parse(image)?;
        let mut table = Table::default();
        plt::add(&mut table, &elf);
        let whole = elf
            .holding(Holds::Symbols)
            .and_then(|symbols| add(&mut table, &elf, symbols, true));
        if whole
            .or_else(|| add_from_debug_file(&mut table, &elf, debug_dirs))
            .is_none()
        {
            go::add(&mut table, &elf);
            elf.holding(Holds::DynamicSymbols)
                .and_then(|symbols| add(&mut table, &elf, symbols, true));
            add_mini_debug_info(&mut table, &elf);
        }
        table.finish();
        Some(Self {
            table,
            arch: elf.arch,
            build_id: elf.build_id.as_ref().map(|id| hex::encode(id).into()),
            segments: elf.segments,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_garbled_file_gives_a_sorted_table_or_none() {
        let clean = std::fs::read("/bin/sh").unwrap();
        assert!(
            !Functions::load(&Image::of_bytes(clean.clone()), &[])
                .unwrap()
                .segments
                .is_empty()
        );
        let mut rng = fastrand::Rng::with_seed(4);
        for _ in 0..300 {
            let mut bytes = clean.clone();
            for _ in 0..40 {
                // The headers and tables are at the two ends.
                let at = if rng.bool() {
                    rng.usize(16..8192)
                } else {
                    bytes.len() - rng.usize(8..2048)
                };
                bytes[at..at + rng.usize(1..8)].fill(rng.choice([0, 1, 0x7f, 0xff]).unwrap());
            }
            let loaded = Functions::load(&Image::of_bytes(bytes), &[]);
            assert!(
                loaded.is_none_or(|loaded| loaded
                    .table
                    .entries
                    .is_sorted_by(|a, b| a.start < b.start))
            );
        }
    }
}
