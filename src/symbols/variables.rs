//! The job that names the static variables at some addresses of a process. It runs on a worker.

use super::budget::Account;
use super::demangle::demangle;
use super::elf::{Elf, RawSymbol, SymbolKind};
use super::open::{self, OpenFile, Opening};
use super::section::SectionKind;
use super::settings::Context;
use super::table::name_at;
use super::{ModuleKey, label};
use crate::model::{Map, Text, text};

/// By address, each as `name+0x8`.
pub type Variables = Map<u64, Text>;

/// `addresses` are sorted. `key` is a mapping of the file's code, and `candidates` are open files, one of which may be it.
pub fn find(
    context: &Context,
    candidates: &[OpenFile],
    key: &ModuleKey,
    account: Account,
    addresses: &[u64],
) -> Option<Variables> {
    let ModuleKey::File { mapping, .. } = key else {
        return None;
    };
    let Opening::Found {
        file: Some(OpenFile::Elf(image)),
        ..
    } = open::open(context, key, account, candidates)
    else {
        return None;
    };
    let memory = context.working_memory.reservation(account);
    let elf = Elf::parse(&image, &memory)?;
    // The mapping starts at a page, which may be before the segment of code.
    let mapped = mapping.offset..mapping.offset.saturating_add(mapping.end - mapping.start);
    let is_mapped =
        |start: u64, size: u64| start < mapped.end && start.saturating_add(size) > mapped.start;
    let code = elf
        .segments
        .iter()
        .find(|segment| segment.executable && is_mapped(segment.offset, segment.size))?;
    let bias = (mapping.start.wrapping_sub(mapping.offset))
        .wrapping_sub(code.address.wrapping_sub(code.offset));

    let symbols = elf.section_of_kind(SectionKind::Symbols);
    let symbols = symbols.or_else(|| elf.section_of_kind(SectionKind::DynamicSymbols))?;
    let mut found = Map::<u64, RawSymbol>::default();
    for symbol in elf.symbols(symbols) {
        if symbol.kind != SymbolKind::Variable || symbol.section == 0 {
            continue;
        }
        let start = symbol.value.wrapping_add(bias);
        let from_start = &addresses[addresses.partition_point(|address| *address < start)..];
        for address in from_start
            .iter()
            .take_while(|address| *address - start < symbol.size)
        {
            found.entry(*address).or_insert(symbol);
        }
    }
    if found.is_empty() {
        return None;
    }
    let names = elf.content(elf.sections.get(symbols.link)?)?;
    let spell = |(address, symbol): (u64, RawSymbol)| {
        let name = label(&demangle(&text(name_at(&names, symbol.name))));
        let offset = address - symbol.value.wrapping_add(bias);
        (address, format!("{name}+{offset:#x}").into())
    };
    Some(found.into_iter().map(spell).collect())
}
