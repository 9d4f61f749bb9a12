//! Builds a file's table of functions from the best sources that it has.

use std::cmp::Reverse;
use std::io::Read;

use super::budget::Reservation;
use super::cfi::CfiSection;
use super::debug_file::{self, DebugFile};
use super::elf::{Binding, Elf, RawSymbol, Segment, SymbolKind};
use super::image::Image;
use super::section::{Section, SectionKind};
use super::settings::Context;
use super::table::{Table, name_at};
use super::{go, plt};
use crate::model::{Arch, Text};

/// String tables above this size stay in the file.
pub const MAX_COPIED_NAMES: u64 = 512 << 10;
/// Enough for the dictionary of `xz -9`, which grows only with the output.
const XZ_MEMORY_KIB: u32 = 128 << 10;
const XZ_PIECE: usize = 64 << 10;

/// What is kept of an ELF file.
#[derive(Debug)]
pub struct Functions {
    pub table: Table,
    pub segments: Vec<Segment>,
    pub arch: Arch,
    pub build_id: Option<Text>,
    /// The build id, if debuginfod may yet bring the file's symbols.
    pub awaited_debug_file: Option<Vec<u8>>,
}

/// Where a symbol table lies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    /// The file that stays open, so that names can be read from it later.
    MappedFile,
    DebugFile,
}

fn is_function(elf: &Elf, symbol: &RawSymbol) -> bool {
    let has_function_type = match symbol.kind {
        SymbolKind::Function => true,
        // Arm marks code and data with local labels such as `$x`.
        SymbolKind::Label => symbol.binding != Binding::Local || elf.arch == Arch::X86_64,
        SymbolKind::Variable | SymbolKind::Other => false,
    };
    let section = elf.sections.get(usize::from(symbol.section));
    has_function_type && section.is_some_and(|section| section.executable)
}

/// The functions of a symbol table, by address.
fn sorted_functions(elf: &Elf, section: &Section) -> Option<Vec<RawSymbol>> {
    let mut functions = Vec::new();
    for mut symbol in elf.symbols(section) {
        if !is_function(elf, &symbol) {
            continue;
        }
        if elf.memory.take(size_of::<RawSymbol>()).is_none() {
            elf.memory.give_back(size_of_val(&*functions));
            return None;
        }
        if elf.arch == Arch::Arm32 {
            // The lowest bit marks Thumb code.
            symbol.value &= !1;
        }
        functions.push(symbol);
    }
    functions.sort_unstable_by_key(|symbol| symbol.value);
    Some(functions)
}

/// Prefers one with a size, then the fewest leading underscores, the widest binding, and the shortest name.
fn best_alias<'a>(aliases: &'a [RawSymbol], names: &[u8]) -> Option<&'a RawSymbol> {
    if let [only] = aliases {
        return Some(only);
    }
    aliases.iter().min_by_key(|symbol| {
        let name = name_at(names, symbol.name);
        let underscores = name.iter().take_while(|byte| **byte == b'_').count();
        (
            symbol.size == 0,
            underscores,
            symbol.binding,
            name.len(),
            Reverse(symbol.name),
        )
    })
}

/// Adds the functions of the file's symbol table of this kind.
fn add_symbols(table: &mut Table, elf: &Elf, kind: SectionKind, origin: Origin) -> Option<()> {
    let section = elf.section_of_kind(kind)?;
    let strings = elf.sections.get(section.link)?;
    let names_stay_in_file =
        origin == Origin::MappedFile && strings.size > MAX_COPIED_NAMES && table.strings.is_none();
    let names = if names_stay_in_file {
        Vec::new()
    } else {
        elf.content(strings)?
    };
    let functions = sorted_functions(elf, section)?;
    if names_stay_in_file {
        table.strings = Some(strings.offset);
    }
    let mut addresses = functions.chunk_by(|a, b| a.value == b.value).peekable();
    let mut covered_until = 0;
    while let Some(aliases) = addresses.next() {
        let best = best_alias(aliases, &names)?;
        let mut size = best.size;
        // Only a whole table can say that nothing else lies between a label and the next symbol.
        if size == 0 && kind == SectionKind::Symbols && best.value >= covered_until {
            let code = &elf.sections[usize::from(best.section)];
            let code_end = code.address.saturating_add(code.size);
            let next = addresses.peek().map_or(code_end, |next| next[0].value);
            size = next.min(code_end).saturating_sub(best.value);
        }
        covered_until = covered_until.max(best.value.saturating_add(size));
        if names_stay_in_file {
            table.add_in_file(best.value, size, best.name, elf.memory)?;
        } else {
            table.add(best.value, size, name_at(&names, best.name), elf.memory)?;
        }
    }
    Some(())
}

/// Fedora and its relatives keep the symbols of a stripped file in an xz-compressed ELF inside it.
fn add_mini_debug_info(table: &mut Table, elf: &Elf) -> Option<()> {
    let packed = elf.content(elf.section(".gnu_debugdata")?)?;
    let mut decoder = lzma_rust2::XzReader::new_mem_limit(&*packed, false, XZ_MEMORY_KIB);
    let mut bytes = Vec::new();
    loop {
        // Each byte is held here, and in the dictionary, which grows by doubling.
        elf.memory.take(3 * XZ_PIECE)?;
        let mut piece = decoder.by_ref().take(XZ_PIECE as u64);
        if piece.read_to_end(&mut bytes).ok()? < XZ_PIECE {
            break;
        }
    }
    drop(decoder);
    elf.memory.give_back(2 * bytes.len());
    let image = Image::of_bytes(bytes);
    let inner = Elf::parse(&image, elf.memory)?;
    add_symbols(table, &inner, SectionKind::Symbols, Origin::DebugFile)
}

fn add_from_debug_file(table: &mut Table, image: &Image, memory: &Reservation) -> Option<()> {
    let debug = Elf::parse(image, memory)?;
    add_symbols(table, &debug, SectionKind::Symbols, Origin::DebugFile)
}

/// `strip -x` leaves a symbol table with only the global functions.
fn lacks_local_functions(elf: &Elf) -> bool {
    let is_local =
        |symbol: RawSymbol| symbol.binding == Binding::Local && symbol.kind == SymbolKind::Function;
    let section = elf.section_of_kind(SectionKind::Symbols);
    section.is_some_and(|section| !elf.symbols(section).any(is_local))
}

impl Functions {
    /// `None` for a file that is not ELF. Functions for which `memory` has no room are left out.
    pub fn load(image: &Image, context: &Context, memory: &Reservation) -> Option<Self> {
        let elf = Elf::parse(image, memory)?;
        let mut table = Table::default();
        plt::add(&mut table, &elf);
        let mut awaited_debug_file = None;
        let mut symbols = add_symbols(&mut table, &elf, SectionKind::Symbols, Origin::MappedFile);
        if symbols.is_none() {
            match debug_file::find(&elf, context) {
                DebugFile::Found(debug) => {
                    symbols = add_from_debug_file(&mut table, &debug, memory);
                }
                DebugFile::Awaited => awaited_debug_file = elf.build_id.clone(),
                DebugFile::None => {}
            }
        }
        if symbols.is_none() {
            go::add_names(&mut table, &elf);
            add_symbols(
                &mut table,
                &elf,
                SectionKind::DynamicSymbols,
                Origin::MappedFile,
            );
            add_mini_debug_info(&mut table, &elf);
        }
        table.finish();
        if (symbols.is_none() || lacks_local_functions(&elf))
            && let Some(frames) = CfiSection::eh_frame(&elf)
        {
            table.add_unnamed(&frames.functions, memory);
        }
        Some(Self {
            table,
            arch: elf.arch,
            build_id: elf.build_id.as_ref().map(|id| hex::encode(id).into()),
            awaited_debug_file,
            segments: elf.segments,
        })
    }

    pub fn bytes(&self) -> usize {
        self.table.bytes() + self.segments.capacity() * size_of::<Segment>()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(bytes: Vec<u8>) -> Option<Functions> {
        let settings = crate::symbols::Settings::live(&crate::config::Config::default());
        let context = Context::new(crate::host::Host::under("/".as_ref()).into(), settings);
        Functions::load(
            &Image::of_bytes(bytes),
            &context,
            &Reservation::of(24 << 20),
        )
    }

    #[test]
    fn a_garbled_file_gives_a_sorted_table_or_none() {
        let clean = std::fs::read("/bin/sh").unwrap();
        assert!(!load(clean.clone()).unwrap().segments.is_empty());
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
            let loaded = load(bytes);
            assert!(
                loaded.is_none_or(|loaded| loaded
                    .table
                    .entries
                    .is_sorted_by(|a, b| a.start < b.start))
            );
        }
    }
}
