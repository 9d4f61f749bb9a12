//! The dynamic symbols by which a language runtime is known, and through which its memory is read.

use std::ops::Range;

use super::cfi::CfiSection;
use super::disassembly::x86_conditional_jumps;
use super::elf::{Elf, RawSymbol, SymbolKind, offset_of};
use super::section::SectionKind;
use super::table::name_at;
use crate::model::{Arch, Map};

/// How the names of the symbols that are kept begin.
const WANTED: [&str; 12] = [
    "gHotSpotVM",
    "_PyRuntime",
    "_PyEval_EvalFrameDefault",
    "Py_Version",
    "Py_NewRef",
    "PyCMethod_New",
    "PyCode_Type",
    "PyFrame_Type",
    "PyFunction_Type",
    "PyMethod_Type",
    "v8dbg_",
    "_ZN2v88internal7Version6m",
];
const MAX_EXPORTS: usize = 2048;
const MAX_NAME: usize = 160;
/// What an export takes beside its name, in a hash table that is half full.
const EXPORT_BYTES: usize = 2 * size_of::<(Box<str>, Export)>() + 16;
/// Only so large a function jumps to its cold part often enough to tell that part from chance.
const LARGE_FUNCTION: u64 = 8 << 10;
const LEAST_COLD_JUMPS: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Export {
    /// As the file's own tables spell them.
    pub addresses: Range<u64>,
    /// The first four bytes of a variable, as the program starts with them.
    pub initial_value: i32,
    /// Where the compiler has moved the parts of a large function that seldom run.
    pub cold_part: Option<Range<u64>>,
}

#[derive(Debug, Default)]
pub struct Exports(Map<Box<str>, Export>);

/// The other function to which most of this one's conditional jumps lead. Stripping removes its symbol.
fn cold_part(elf: &Elf, function: &RawSymbol, frames: &CfiSection) -> Option<Range<u64>> {
    if elf.arch != Arch::X86_64 {
        return None;
    }
    let offset = offset_of(&elf.segments, function.value)?;
    let code = elf.image.read(offset, function.size)?;
    let mut jumps = Map::<Range<u64>, usize>::default();
    for (_, target) in x86_conditional_jumps(&code) {
        let target = function.value.wrapping_add_signed(target);
        let later = frames.functions.partition_point(|one| one.start <= target);
        if let Some(bounds) = frames.functions[..later].last()
            && bounds.start != function.value
            && target - bounds.start < bounds.size.into()
        {
            let end = bounds.start.saturating_add(bounds.size.into());
            *jumps.entry(bounds.start..end).or_default() += 1;
        }
    }
    let (part, count) = jumps.into_iter().max_by_key(|(_, count)| *count)?;
    (count >= LEAST_COLD_JUMPS).then_some(part)
}

fn initial_value(elf: &Elf, variable: &RawSymbol) -> Option<i32> {
    let bytes = elf
        .image
        .read(offset_of(&elf.segments, variable.value)?, 4)?;
    Some(i32::from_le_bytes(*bytes.first_chunk()?))
}

impl Exports {
    /// `None` if the file has no dynamic symbols, or their names do not fit in its memory.
    pub(super) fn load(elf: &Elf, frames: Option<&CfiSection>) -> Option<Self> {
        let section = elf.section_of_kind(SectionKind::DynamicSymbols)?;
        let names = elf.content(elf.sections.get(section.link)?)?;
        let is_wanted = |symbol: &RawSymbol| {
            let name = names.get(symbol.name as usize..).unwrap_or_default();
            let mut prefixes = WANTED.iter();
            symbol.section != 0 && prefixes.any(|prefix| name.starts_with(prefix.as_bytes()))
        };
        let mut exports = Self::default();
        // Each search reads a whole function, and a runtime has only one that is large.
        let mut frames = frames;
        for symbol in elf.symbols(section).filter(is_wanted).take(MAX_EXPORTS) {
            let name = name_at(&names, symbol.name);
            let Some(name) = str::from_utf8(name).ok().filter(|_| name.len() <= MAX_NAME) else {
                continue;
            };
            let mut export = Export {
                addresses: symbol.value..symbol.value.saturating_add(symbol.size),
                ..Export::default()
            };
            if symbol.kind != SymbolKind::Function {
                export.initial_value = initial_value(elf, &symbol).unwrap_or(0);
            } else if let Some(frames) = frames.take_if(|_| symbol.size >= LARGE_FUNCTION) {
                export.cold_part = cold_part(elf, &symbol, frames);
            }
            exports.0.insert(name.into(), export);
        }
        elf.memory.give_back(names.len());
        Some(exports)
    }

    pub fn get(&self, name: &str) -> Option<&Export> {
        self.0.get(name)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Export)> {
        self.0.iter().map(|(name, export)| (&**name, export))
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.keys().map(|name| EXPORT_BYTES + name.len()).sum()
    }
}
