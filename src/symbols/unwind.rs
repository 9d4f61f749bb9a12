//! Where a function keeps its return address, from `.eh_frame`. It is what frame pointers cannot tell of the C library.

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindSection,
    UnwindTableRow,
};

use super::elf::{Arch, Elf};

const MAX_SECTION: u64 = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Return {
    /// At this offset from the stack pointer, in a frame of this size.
    OnStack { offset: u64, frame: u64 },
    /// Still in arm64's link register.
    InRegister { frame: u64 },
    /// The function has a frame pointer, so the chain of those has its caller.
    InChain,
}

fn return_of(row: &UnwindTableRow<usize>, arch: Arch) -> Option<Return> {
    let (stack_pointer, return_address) = match arch {
        Arch::X86_64 => (gimli::X86_64::RSP, gimli::X86_64::RA),
        Arch::Arm64 => (gimli::AArch64::SP, gimli::AArch64::X30),
        Arch::Arm32 | Arch::Other => return None,
    };
    let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else {
        return None;
    };
    let frame = u64::try_from(offset).ok()?;
    if register != stack_pointer {
        return Some(Return::InChain);
    }
    match row.register(return_address) {
        Some(RegisterRule::Offset(from_frame)) => Some(Return::OnStack {
            offset: frame.checked_add_signed(from_frame)?,
            frame,
        }),
        None | Some(RegisterRule::SameValue) if arch == Arch::Arm64 => {
            Some(Return::InRegister { frame })
        }
        _ => None,
    }
}

/// The rule at each file address.
pub fn returns(elf: &Elf, addresses: &[u64]) -> Option<Vec<Option<Return>>> {
    let vendor = match elf.arch {
        Arch::X86_64 => gimli::Vendor::Default,
        Arch::Arm64 => gimli::Vendor::AArch64,
        Arch::Arm32 | Arch::Other => return None,
    };
    let frames_section = elf.section(".eh_frame")?;
    let index_section = elf.section(".eh_frame_hdr")?;
    let bases = BaseAddresses::default()
        .set_eh_frame(frames_section.address)
        .set_eh_frame_hdr(index_section.address);
    let frames = elf.content_within(frames_section, MAX_SECTION)?;
    let mut frames = EhFrame::new(&frames, LittleEndian);
    frames.set_vendor(vendor);
    let index = elf.content_within(index_section, MAX_SECTION)?;
    let index = EhFrameHdr::new(&index, LittleEndian)
        .parse(&bases, 8)
        .ok()?;
    let table = index.table()?;
    let mut context = gimli::UnwindContext::new();
    let rule = |address: &u64| {
        let cie = EhFrame::cie_from_offset;
        let row = table.unwind_info_for_address(&frames, &bases, &mut context, *address, cie);
        return_of(row.ok()?, elf.arch)
    };
    Some(addresses.iter().map(rule).collect())
}
