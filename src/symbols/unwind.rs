//! Where a function keeps its return address, from `.eh_frame`. It is what frame pointers cannot tell of the C library.

use addr2line::gimli::{
    self, BaseAddresses, CfaRule, EhFrame, EhFrameHdr, LittleEndian, RegisterRule, UnwindSection,
};

use super::elf::{Arch, Elf};
use super::image::Image;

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

/// The rule at each file address.
pub fn returns(image: &Image, addresses: &[u64]) -> Option<Vec<Option<Return>>> {
    let elf = Elf::parse(image)?;
    let (stack, link) = match elf.arch {
        Arch::X86_64 => (gimli::X86_64::RSP, gimli::X86_64::RA),
        Arch::Arm64 => (gimli::AArch64::SP, gimli::AArch64::X30),
        _ => return None,
    };
    let (frames, index) = (elf.section(".eh_frame")?, elf.section(".eh_frame_hdr")?);
    let bases = BaseAddresses::default()
        .set_eh_frame(frames.address)
        .set_eh_frame_hdr(index.address);
    let (frames, index) = (
        elf.content_within(frames, MAX_SECTION)?,
        elf.content_within(index, MAX_SECTION)?,
    );
    let (mut frames, index) = (
        EhFrame::new(&frames, LittleEndian),
        EhFrameHdr::new(&index, LittleEndian)
            .parse(&bases, 8)
            .ok()?,
    );
    frames.set_vendor(if elf.arch == Arch::Arm64 {
        gimli::Vendor::AArch64
    } else {
        gimli::Vendor::Default
    });
    let (table, mut context) = (index.table()?, gimli::UnwindContext::new());
    let rule = |address: &u64| {
        let row = table
            .unwind_info_for_address(
                &frames,
                &bases,
                &mut context,
                *address,
                EhFrame::cie_from_offset,
            )
            .ok()?;
        let CfaRule::RegisterAndOffset { register, offset } = *row.cfa() else {
            return None;
        };
        let frame = u64::try_from(offset).ok()?;
        match row.register(link) {
            _ if register != stack => Some(Return::InChain),
            Some(RegisterRule::Offset(from_frame)) => Some(Return::OnStack {
                offset: frame.checked_add_signed(from_frame)?,
                frame,
            }),
            None | Some(RegisterRule::SameValue) if elf.arch == Arch::Arm64 => {
                Some(Return::InRegister { frame })
            }
            _ => None,
        }
    };
    Some(addresses.iter().map(rule).collect())
}
