//! An ELF file's headers, symbols and relocations.

use object::elf;
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian as Le, pod};

use super::budget::Reservation;
use super::image::Image;
use super::section::{Section, SectionKind};
use crate::decode::Reader;
use crate::model::Arch;

const LE: Le = Le;
const MAX_SEGMENTS: usize = 256;
const MAX_SECTION_NAMES: u64 = 4 << 20;
/// How many notes are searched for a build id, and the size of the largest.
const MAX_NOTES: usize = 32;
const MAX_NOTE_SIZE: u64 = 64 << 10;
const MAX_RELOCATION_SECTIONS: usize = 4;
/// Past this many symbols or relocations in a section, the rest is left out.
const MAX_ENTRIES: u64 = 4_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub offset: u64,
    pub address: u64,
    pub size: u64,
    pub executable: bool,
}

/// The widest comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Binding {
    Global,
    Weak,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Function,
    /// It has no type. Assembly names its functions so.
    Label,
    Variable,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct RawSymbol {
    pub value: u64,
    pub size: u64,
    /// An offset in the string table.
    pub name: u32,
    pub section: u16,
    pub kind: SymbolKind,
    pub binding: Binding,
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub address: u64,
    pub symbol: u32,
    pub addend: u64,
}

/// Where some notes lie in the file.
struct Notes {
    offset: u64,
    size: u64,
    align: u64,
}

pub struct Elf<'a> {
    pub image: &'a Image,
    /// All that is read from the file is charged to this.
    pub memory: &'a Reservation,
    pub arch: Arch,
    pub is_64_bit: bool,
    pub entry_point: u64,
    pub segments: Vec<Segment>,
    /// Where `.eh_frame_hdr` lies, which even a file without section headers tells.
    pub eh_frame_header: Option<Segment>,
    pub sections: Vec<Section>,
    section_names: Vec<u8>,
    pub build_id: Option<Vec<u8>>,
}

/// The GNU build id among some notes.
pub fn build_id(notes: &[u8], align: u64) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<elf::FileHeader64<Le>>::new(LE, align, notes).ok()?;
    while let Ok(Some(note)) = notes.next() {
        if note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID {
            let id = note.desc();
            return (2..=64).contains(&id.len()).then(|| id.to_vec());
        }
    }
    None
}

/// An array of records in the file, read a piece at a time.
pub fn records<T: pod::Pod>(image: &Image, offset: u64, count: u64) -> impl Iterator<Item = T> {
    let len = count.min(MAX_ENTRIES) * size_of::<T>() as u64;
    image.pieces(offset, len, size_of::<T>()).flat_map(|piece| {
        pod::slice_from_all_bytes::<T>(&piece)
            .map(<[T]>::to_vec)
            .unwrap_or_default()
    })
}

fn read_segments<H: FileHeader<Endian = Le>>(
    image: &Image,
    header: &H,
    notes: &mut Vec<Notes>,
    eh_frame_header: &mut Option<Segment>,
) -> Vec<Segment> {
    let mut segments = Vec::new();
    let count = header.e_phnum(LE).into();
    for program in records::<H::ProgramHeader>(image, header.e_phoff(LE).into(), count) {
        let (offset, size) = program.file_range(LE);
        let segment = Segment {
            offset,
            address: program.p_vaddr(LE).into(),
            size,
            executable: program.p_flags(LE).contains(elf::PF_X),
        };
        match program.p_type(LE) {
            elf::PT_LOAD if segments.len() < MAX_SEGMENTS => segments.push(segment),
            elf::PT_GNU_EH_FRAME => *eh_frame_header = Some(segment),
            elf::PT_NOTE if notes.len() < MAX_NOTES => notes.push(Notes {
                offset,
                size,
                align: program.p_align(LE).into(),
            }),
            _ => {}
        }
    }
    segments
}

fn read_sections<H: FileHeader<Endian = Le>>(
    image: &Image,
    header: &H,
    notes: &mut Vec<Notes>,
) -> Vec<Section> {
    let mut sections = Vec::new();
    let count = header.e_shnum(LE).into();
    for section in records::<H::SectionHeader>(image, header.e_shoff(LE).into(), count) {
        let offset = section.sh_offset(LE).into();
        let size = section.sh_size(LE).into();
        if section.sh_type(LE) == elf::SHT_NOTE && notes.len() < MAX_NOTES {
            notes.push(Notes {
                offset,
                size,
                align: section.sh_addralign(LE).into(),
            });
        }
        sections.push(Section {
            name: section.sh_name(LE) as usize,
            kind: match section.sh_type(LE) {
                elf::SHT_SYMTAB => SectionKind::Symbols,
                elf::SHT_DYNSYM => SectionKind::DynamicSymbols,
                elf::SHT_RELA => SectionKind::Relocations,
                elf::SHT_NOBITS => SectionKind::NoBits,
                _ => SectionKind::Other,
            },
            address: section.sh_addr(LE).into(),
            offset,
            size,
            link: section.sh_link(LE) as usize,
            executable: section.sh_flags(LE).contains(elf::SHF_EXECINSTR),
            compressed: section.sh_flags(LE).contains(elf::SHF_COMPRESSED),
        });
    }
    sections
}

fn read_symbols<S: Sym<Endian = Le>>(
    image: &Image,
    offset: u64,
    size: u64,
) -> impl Iterator<Item = RawSymbol> {
    records::<S>(image, offset, size / size_of::<S>() as u64).map(|symbol| RawSymbol {
        name: symbol.st_name(LE),
        value: symbol.st_value(LE).into(),
        size: symbol.st_size(LE).into(),
        section: symbol.st_shndx(LE).0,
        kind: match symbol.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC => SymbolKind::Function,
            elf::STT_NOTYPE => SymbolKind::Label,
            elf::STT_OBJECT => SymbolKind::Variable,
            _ => SymbolKind::Other,
        },
        binding: match symbol.st_bind() {
            elf::STB_LOCAL => Binding::Local,
            elf::STB_WEAK => Binding::Weak,
            _ => Binding::Global,
        },
    })
}

impl<'a> Elf<'a> {
    /// `None` for anything but a little-endian ELF file.
    pub fn parse(image: &'a Image, memory: &'a Reservation) -> Option<Self> {
        Self::parse_as::<elf::FileHeader64<Le>>(image, memory)
            .or_else(|| Self::parse_as::<elf::FileHeader32<Le>>(image, memory))
    }

    fn parse_as<H: FileHeader<Endian = Le>>(
        image: &'a Image,
        memory: &'a Reservation,
    ) -> Option<Self> {
        let bytes = image.read(0, size_of::<H>() as u64)?;
        let header = H::parse(&*bytes).ok()?;
        if !header.is_little_endian() {
            return None;
        }
        memory.take(usize::from(header.e_shnum(LE)) * size_of::<Section>())?;
        let mut notes = Vec::new();
        let mut eh_frame_header = None;
        let segments = read_segments(image, header, &mut notes, &mut eh_frame_header);
        let sections = read_sections(image, header, &mut notes);
        let section_names = sections
            .get(usize::from(header.e_shstrndx(LE).0))
            .filter(|names| names.size <= MAX_SECTION_NAMES)
            .and_then(|names| image.read_reserved(names.offset, names.size, memory));
        let build_id = notes
            .iter()
            .filter(|notes| notes.size <= MAX_NOTE_SIZE)
            .find_map(|notes| build_id(&image.read(notes.offset, notes.size)?, notes.align));
        Some(Self {
            image,
            memory,
            arch: match header.e_machine(LE) {
                elf::EM_X86_64 => Arch::X86_64,
                elf::EM_AARCH64 => Arch::Arm64,
                elf::EM_ARM => Arch::Arm32,
                _ => Arch::Other,
            },
            is_64_bit: header.is_class_64(),
            entry_point: header.e_entry(LE).into(),
            segments,
            eh_frame_header,
            sections,
            section_names: section_names.unwrap_or_default(),
            build_id,
        })
    }

    /// The section of this name, if it has content in the file.
    pub fn section(&self, name: &str) -> Option<&Section> {
        let is_named = |section: &Section| {
            Reader::at(&self.section_names, section.name)
                .0
                .strip_prefix(name.as_bytes())
                .is_some_and(|rest| rest.first() == Some(&0))
        };
        self.sections
            .iter()
            .find(|section| section.kind != SectionKind::NoBits && is_named(section))
    }

    pub fn section_of_kind(&self, kind: SectionKind) -> Option<&Section> {
        self.sections.iter().find(|section| section.kind == kind)
    }

    pub fn symbols(&self, section: &Section) -> Box<dyn Iterator<Item = RawSymbol> + 'a> {
        let Section { offset, size, .. } = *section;
        if self.is_64_bit {
            Box::new(read_symbols::<elf::Sym64<Le>>(self.image, offset, size))
        } else {
            Box::new(read_symbols::<elf::Sym32<Le>>(self.image, offset, size))
        }
    }

    /// The dynamic relocations of a 64-bit file.
    pub fn relocations(&self) -> impl Iterator<Item = Relocation> {
        let is_dynamic = |section: &&Section| {
            self.is_64_bit && section.kind == SectionKind::Relocations && section.address != 0
        };
        let entries_of = |section: &Section| {
            let count = section.size / size_of::<elf::Rela64<Le>>() as u64;
            records::<elf::Rela64<Le>>(self.image, section.offset, count)
        };
        self.sections
            .iter()
            .filter(is_dynamic)
            .take(MAX_RELOCATION_SECTIONS)
            .flat_map(entries_of)
            .map(|rela| Relocation {
                address: Rela::r_offset(&rela, LE),
                symbol: Rela::r_sym(&rela, LE, false),
                addend: Rela::r_addend(&rela, LE) as u64,
            })
    }
}

/// The address that the file's tables use for the byte at this offset.
pub fn address_of(segments: &[Segment], offset: u64) -> Option<u64> {
    let segment = segments
        .iter()
        .filter(|segment| offset.wrapping_sub(segment.offset) < segment.size)
        .max_by_key(|segment| segment.executable)?;
    let within = offset.wrapping_sub(segment.offset);
    Some(segment.address.wrapping_add(within))
}

pub fn offset_of(segments: &[Segment], address: u64) -> Option<u64> {
    let segment = segments
        .iter()
        .find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
    let within = address.wrapping_sub(segment.address);
    segment.offset.checked_add(within)
}
