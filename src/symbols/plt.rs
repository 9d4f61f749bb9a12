//! Names PLT stubs by the GOT slot that each one jumps through.

use super::elf::{Arch, Elf, Holds};
use super::table::Table;
use crate::decode::Reader;
use crate::model::Map;

const MAX_PLT: u64 = 4 << 20;

/// `jmp *slot(%rip)`, perhaps after `endbr64` and a `bnd` prefix.
fn x86_slot(stub: &[u8], address: u64) -> Option<u64> {
    let at = [0, 1, 4, 5]
        .into_iter()
        .find(|at| stub.get(*at..at + 2) == Some(&[0xff, 0x25]))?;
    Some(
        address
            .wrapping_add(at as u64 + 6)
            .wrapping_add_signed((Reader::at(stub, at + 2).u32()? as i32).into()),
    )
}

/// `adrp x16, page` and then `ldr x17, [x16, offset]`.
fn arm_slot(stub: &[u8], address: u64) -> Option<u64> {
    let reader = &mut Reader(stub);
    let (adrp, ldr) = (reader.u32()?, reader.u32()?);
    (adrp & 0x9f00_001f == 0x9000_0010 && ldr & 0xffc0_03ff == 0xf940_0211).then_some(())?;
    let pages = (((adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3) << 11) as i32 >> 11;
    Some(
        (address & !0xfff)
            .wrapping_add_signed(i64::from(pages) << 12)
            .wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8),
    )
}

pub fn add(table: &mut Table, elf: &Elf) -> Option<()> {
    // For each slot, its stub's address and size.
    let mut stubs = Map::default();
    for name in [".plt", ".plt.sec", ".plt.got"] {
        let Some((section, code)) = elf
            .section(name)
            .and_then(|section| Some((section, elf.content_within(section, MAX_PLT)?)))
        else {
            continue;
        };
        let short = name == ".plt.got" && code.starts_with(&[0xff, 0x25]);
        let (step, size, slot): (_, _, fn(&[u8], u64) -> _) = match elf.arch {
            Arch::X86_64 if short => (8, 8, x86_slot),
            Arch::X86_64 => (16, 16, x86_slot),
            Arch::Arm64 => (4, 16, arm_slot),
            _ => return None,
        };
        for at in (0..code.len()).step_by(step) {
            let address = section.address.wrapping_add(at as u64);
            stubs.extend(slot(&code[at..], address).map(|slot| (slot, (address, size))));
        }
    }
    let symbols = elf
        .holding(Holds::DynamicSymbols)
        .filter(|_| !stubs.is_empty())?;
    let strings = elf.sections.get(symbols.link)?.offset;
    let names: Vec<u32> = elf.symbols(symbols).map(|symbol| symbol.name).collect();
    for relocation in elf
        .relocations()
        .filter(|relocation| relocation.symbol != 0)
    {
        if let Some((address, size)) = stubs.remove(&relocation.address) {
            let name = elf.image.read_up_to(
                strings.checked_add((*names.get(relocation.symbol as usize)?).into())?,
                1024,
            )?;
            table.add(address, size, &[Reader(&name).c_string(), b"@plt"].concat());
        }
    }
    Some(())
}
