//! Call frame information, as `.eh_frame` and `.debug_frame` hold it: an entry for each function, which is a program
//! that gives the rules for finding the caller at each of its instructions.

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, LittleEndian,
    ReaderOffset, Register, RegisterRule, UnwindContext, UnwindContextStorage, UnwindExpression,
    UnwindSection, UnwindTableRow, Vendor,
};

use super::budget::Reservation;
use super::elf::{Elf, offset_of};
use crate::model::{Arch, Map};

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// Compilers write a few dozen bytes for the part that entries share, and a few hundred for an entry.
const MAX_SHARED_PART: usize = 1 << 10;
const MAX_ENTRY: usize = 32 << 10;
/// What a shared part takes in a hash map that is growing.
const SHARED_PART_BYTES: usize = 384;

/// Room for the rules of every register that arm64 saves.
pub struct RowStorage;

impl<T: ReaderOffset> UnwindContextStorage<T> for RowStorage {
    type Rules = [(Register, RegisterRule<T>); 64];
    type Stack = [UnwindTableRow<T, Self>; 4];
}

/// Where a program runs. It is reused, so that running one allocates nothing.
pub type RowContext = UnwindContext<usize, RowStorage>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    EhFrame,
    DebugFrame,
}

/// The code that one entry covers.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub start: u64,
    pub size: u32,
    /// Where the entry lies in its section.
    offset: u32,
}

#[derive(Debug)]
pub struct CfiSection {
    format: Format,
    vendor: Vendor,
    bases: BaseAddresses,
    bytes: Vec<u8>,
    /// By their starts.
    pub functions: Vec<Bounds>,
    /// Whether an entry could not be read.
    pub is_damaged: bool,
}

/// The rules at one address.
pub struct Row<'a> {
    pub rules: &'a UnwindTableRow<usize, RowStorage>,
    /// The function is the stub that a signal handler returns to.
    pub is_signal_return: bool,
    /// The length of the program that gave them.
    pub program_bytes: usize,
    section: &'a [u8],
}

impl<'a> Row<'a> {
    pub fn expression(&self, place: UnwindExpression<usize>) -> Option<&'a [u8]> {
        self.section.get(place.offset..)?.get(..place.length)
    }
}

#[derive(Default)]
struct Index {
    functions: Vec<Bounds>,
    is_damaged: bool,
}

/// `None` if there is no memory for it.
fn index<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    memory: &Reservation,
) -> Option<Index> {
    let mut index = Index::default();
    let mut shared_parts = Map::default();
    let mut entries = section.entries(bases);
    loop {
        let partial = match entries.next() {
            Ok(Some(CieOrFde::Fde(partial))) => partial,
            Ok(Some(CieOrFde::Cie(shared))) => {
                if shared.entry_len() <= MAX_SHARED_PART {
                    memory.take(SHARED_PART_BYTES)?;
                    shared_parts.insert(shared.offset(), shared);
                }
                continue;
            }
            Ok(None) => break,
            Err(_) => {
                index.is_damaged = true;
                break;
            }
        };
        let entry = partial.parse(|_, _, offset| {
            let shared = shared_parts.get(&gimli::UnwindOffset::into(offset));
            shared.cloned().ok_or(gimli::Error::OffsetOutOfBounds(0))
        });
        let bounds = entry.ok().and_then(|entry| {
            Some(Bounds {
                start: entry.initial_address(),
                size: entry.len().try_into().ok()?,
                offset: entry.offset().try_into().ok()?,
            })
        });
        match bounds {
            // Linkers move the entries of code that they discard to address 0.
            Some(bounds) if bounds.start == 0 || bounds.size == 0 => {}
            Some(bounds) => {
                memory.take(2 * size_of::<Bounds>())?;
                index.functions.push(bounds);
            }
            None => index.is_damaged = true,
        }
    }
    index.functions.sort_unstable_by_key(|bounds| bounds.start);
    index.functions.shrink_to_fit();
    memory.give_back(size_of_val(&*index.functions) + shared_parts.len() * SHARED_PART_BYTES);
    Some(index)
}

/// The address and the bytes of `.eh_frame` in a file without section headers, up to the end of its segment.
fn eh_frame_by_segment(elf: &Elf) -> Option<(u64, Vec<u8>)> {
    let place = elf.eh_frame_header?;
    let header = elf
        .image
        .read_reserved(place.offset, place.size, elf.memory)?;
    let bases = BaseAddresses::default().set_eh_frame_hdr(place.address);
    let header = EhFrameHdr::new(&header, LittleEndian).parse(&bases, 8);
    let address = header.ok()?.eh_frame_ptr().direct().ok()?;
    let mut segments = elf.segments.iter();
    let segment = segments.find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
    let size = segment.size - address.wrapping_sub(segment.address);
    let offset = offset_of(&elf.segments, address)?;
    Some((address, elf.image.read_reserved(offset, size, elf.memory)?))
}

impl CfiSection {
    /// `None` if the file has none, or there is no memory for it.
    pub fn eh_frame(elf: &Elf) -> Option<Self> {
        let (address, bytes) = match elf.section(".eh_frame") {
            Some(section) => (section.address, elf.content(section)?),
            None => eh_frame_by_segment(elf)?,
        };
        let bases = BaseAddresses::default().set_eh_frame(address);
        Self::new(elf, Format::EhFrame, bases, bytes)
    }

    pub fn debug_frame(elf: &Elf) -> Option<Self> {
        let bytes = elf.content(elf.section(".debug_frame")?)?;
        Self::new(elf, Format::DebugFrame, BaseAddresses::default(), bytes)
    }

    fn new(elf: &Elf, format: Format, bases: BaseAddresses, bytes: Vec<u8>) -> Option<Self> {
        let vendor = match elf.arch {
            Arch::X86_64 => Vendor::Default,
            Arch::Arm64 => Vendor::AArch64,
            Arch::Arm32 | Arch::Other => return None,
        };
        let mut section = Self {
            format,
            vendor,
            bases,
            bytes,
            functions: Vec::new(),
            is_damaged: false,
        };
        let index = match format {
            Format::EhFrame => index(&section.as_eh_frame(), &section.bases, elf.memory),
            Format::DebugFrame => index(&section.as_debug_frame(), &section.bases, elf.memory),
        }?;
        section.functions = index.functions;
        section.is_damaged = index.is_damaged;
        Some(section)
    }

    fn as_eh_frame(&self) -> EhFrame<Slice<'_>> {
        let mut section = EhFrame::new(&self.bytes, LittleEndian);
        section.set_vendor(self.vendor);
        section
    }

    fn as_debug_frame(&self) -> DebugFrame<Slice<'_>> {
        let mut section = DebugFrame::new(&self.bytes, LittleEndian);
        section.set_vendor(self.vendor);
        section
    }

    pub fn memory(&self) -> usize {
        self.bytes.capacity() + size_of_val(&*self.functions)
    }

    /// The entry that covers a file address.
    pub fn entry(&self, address: u64) -> Option<CfiEntry<'_>> {
        let after = self.functions.partition_point(|one| one.start <= address);
        let bounds = self.functions[..after].last()?;
        (address - bounds.start < u64::from(bounds.size)).then_some(CfiEntry {
            section: self,
            offset: bounds.offset as usize,
            address,
        })
    }
}

/// An entry, and an address that it covers.
#[derive(Clone, Copy)]
pub struct CfiEntry<'a> {
    section: &'a CfiSection,
    offset: usize,
    address: u64,
}

impl<'a> CfiEntry<'a> {
    /// Runs the entry's program up to the address. `None` if it is malformed or too long.
    pub fn row(self, context: &'a mut RowContext) -> Option<Row<'a>> {
        match self.section.format {
            Format::EhFrame => self.row_in(&self.section.as_eh_frame(), context),
            Format::DebugFrame => self.row_in(&self.section.as_debug_frame(), context),
        }
    }

    fn row_in<S: UnwindSection<Slice<'a>>>(
        self,
        section: &S,
        context: &'a mut RowContext,
    ) -> Option<Row<'a>> {
        let bases = &self.section.bases;
        let entry = section.fde_from_offset(bases, self.offset.into(), S::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.entry_len() <= MAX_ENTRY)?;
        let rules = entry.unwind_info_for_address(section, bases, context, self.address);
        Some(Row {
            rules: rules.ok()?,
            is_signal_return: entry.is_signal_trampoline(),
            program_bytes: entry.entry_len() + entry.cie().entry_len(),
            section: &self.section.bytes,
        })
    }
}
