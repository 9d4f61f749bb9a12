//! Names PLT stubs by the GOT slot that each one jumps through.

use super::elf::Elf;
use super::section::SectionKind;
use super::table::Table;
use crate::decode::Reader;
use crate::model::{Arch, Map};

const MAX_PLT: u64 = 4 << 20;
const MAX_STUB_NAME: u64 = 1024;
/// What a stub takes in a hash map that is growing.
const STUB_BYTES: usize = 96;
const X86_INDIRECT_JUMP: [u8; 2] = [0xff, 0x25];

struct Stub {
    address: u64,
    size: u64,
}

/// How the stubs of one section are laid out.
struct Layout {
    /// A stub may start at any multiple of this.
    alignment: usize,
    size: u64,
    /// The slot that the code at an address jumps through.
    slot: fn(&[u8], u64) -> Option<u64>,
}

/// `jmp *slot(%rip)`, perhaps after `endbr64` and a `bnd` prefix.
fn x86_slot(stub: &[u8], address: u64) -> Option<u64> {
    let jump = [0, 1, 4, 5]
        .into_iter()
        .find(|at| stub.get(*at..at + 2) == Some(&X86_INDIRECT_JUMP))?;
    let displacement = Reader::at(stub, jump + 2).u32()? as i32;
    let next_instruction = address.wrapping_add(jump as u64 + 6);
    Some(next_instruction.wrapping_add_signed(displacement.into()))
}

/// `adrp x16, page` and then `ldr x17, [x16, offset]`.
fn arm_slot(stub: &[u8], address: u64) -> Option<u64> {
    let mut reader = Reader(stub);
    let adrp = reader.u32()?;
    let ldr = reader.u32()?;
    if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
        return None;
    }
    // A signed number of 21 bits, in two fields.
    let immediate = (adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3;
    let pages = (immediate << 11) as i32 >> 11;
    let page = (address & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
    Some(page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8))
}

fn layout(arch: Arch, section_name: &str, code: &[u8]) -> Option<Layout> {
    let is_short = section_name == ".plt.got" && code.starts_with(&X86_INDIRECT_JUMP);
    match arch {
        Arch::X86_64 => {
            let size = if is_short { 8 } else { 16 };
            Some(Layout {
                alignment: size as usize,
                size,
                slot: x86_slot,
            })
        }
        Arch::Arm64 => Some(Layout {
            alignment: 4,
            size: 16,
            slot: arm_slot,
        }),
        Arch::Arm32 | Arch::Other => None,
    }
}

fn stubs_by_slot(elf: &Elf) -> Option<Map<u64, Stub>> {
    let mut stubs = Map::default();
    for name in [".plt", ".plt.sec", ".plt.got"] {
        let Some(section) = elf.section(name) else {
            continue;
        };
        let code = elf.content_within(section, MAX_PLT).unwrap_or_default();
        let layout = layout(elf.arch, name, &code)?;
        for offset in (0..code.len()).step_by(layout.alignment) {
            let address = section.address.wrapping_add(offset as u64);
            if let Some(slot) = (layout.slot)(&code[offset..], address) {
                elf.memory.take(STUB_BYTES)?;
                let size = layout.size;
                stubs.insert(slot, Stub { address, size });
            }
        }
    }
    Some(stubs)
}

pub fn add(table: &mut Table, elf: &Elf) -> Option<()> {
    let mut stubs = stubs_by_slot(elf).filter(|stubs| !stubs.is_empty())?;
    let symbols = elf.section_of_kind(SectionKind::DynamicSymbols)?;
    let strings = elf.sections.get(symbols.link)?.offset;
    let mut names = Vec::new();
    for symbol in elf.symbols(symbols) {
        elf.memory.take(size_of_val(&symbol.name))?;
        names.push(symbol.name);
    }
    for relocation in elf.relocations() {
        if relocation.symbol != 0
            && let Some(stub) = stubs.remove(&relocation.address)
        {
            let name = *names.get(relocation.symbol as usize)?;
            let offset = strings.checked_add(name.into())?;
            let bytes = elf.image.read_up_to(offset, MAX_STUB_NAME)?;
            let name = [Reader(&bytes).c_string(), b"@plt"].concat();
            table.add(stub.address, stub.size, &name, elf.memory)?;
        }
    }
    Some(())
}
