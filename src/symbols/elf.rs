//! An ELF file's headers, and access to its sections.

use object::elf;
use object::read::elf::{
    CompressionHeader, FileHeader, NoteIterator, ProgramHeader, Rela, SectionHeader, Sym,
};
use object::{CompressedData, CompressionFormat, LittleEndian as Le, pod};

use super::image::{Image, MAX_READ};
use crate::decode::Reader;

const LE: Le = Le;
const MAX_NOTES: u64 = 64 << 10;
/// Past this many symbols or relocations in a section, the rest is left out.
const MAX_ENTRIES: u64 = 4_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Arm64,
    Arm32,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub offset: u64,
    pub address: u64,
    pub size: u64,
    pub executable: bool,
}

/// What a section holds, as far as it matters here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    Symbols,
    DynamicSymbols,
    Relocations,
    Nothing,
    Bytes,
}

#[derive(Clone, Debug)]
pub struct Section {
    name: usize,
    pub holds: Holds,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: usize,
    pub executable: bool,
    compressed: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct RawSymbol {
    pub name: u32,
    pub value: u64,
    pub size: u64,
    pub section: usize,
    pub function: bool,
    /// A label, which assembly uses for functions too.
    pub untyped: bool,
    /// Global, then weak, then local.
    pub rank: u8,
}

#[derive(Clone, Copy, Debug)]
pub struct Relocation {
    pub address: u64,
    pub symbol: u32,
    pub addend: u64,
}

pub struct Elf<'a> {
    pub image: &'a Image,
    pub arch: Arch,
    wide: bool,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    names: Vec<u8>,
    pub build_id: Option<Vec<u8>>,
}

/// The GNU build id among some notes.
pub fn build_id(notes: &[u8], align: u64) -> Option<Vec<u8>> {
    let mut notes = NoteIterator::<elf::FileHeader64<Le>>::new(LE, align, notes).ok()?;
    let is_id = |note: &object::read::elf::Note<_>| {
        note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID
    };
    std::iter::from_fn(|| notes.next().ok()?)
        .find(is_id)
        .map(|note| note.desc().to_vec())
        .filter(|id| (2..=64).contains(&id.len()))
}

fn table<T: pod::Pod>(image: &Image, offset: u64, count: u64) -> impl Iterator<Item = T> {
    let pieces = image.pieces(
        offset,
        count.min(MAX_ENTRIES) * size_of::<T>() as u64,
        size_of::<T>(),
    );
    pieces.flat_map(|piece| {
        pod::slice_from_all_bytes::<T>(&piece)
            .map(<[T]>::to_vec)
            .unwrap_or_default()
    })
}

impl<'a> Elf<'a> {
    /// `None` for anything but a little-endian ELF file.
    pub fn parse(image: &'a Image) -> Option<Self> {
        Self::parse_as::<elf::FileHeader64<Le>>(image)
            .or_else(|| Self::parse_as::<elf::FileHeader32<Le>>(image))
    }

    fn parse_as<H: FileHeader<Endian = Le>>(image: &'a Image) -> Option<Self> {
        let bytes = image.read(0, size_of::<H>() as u64)?;
        let header = H::parse(&*bytes)
            .ok()
            .filter(|header| header.is_little_endian())?;
        let (mut segments, mut notes) = (Vec::new(), Vec::new());
        for program in
            table::<H::ProgramHeader>(image, header.e_phoff(LE).into(), header.e_phnum(LE).into())
        {
            let ((offset, size), address) = (program.file_range(LE), program.p_vaddr(LE).into());
            match program.p_type(LE) {
                elf::PT_LOAD => segments.push(Segment {
                    offset,
                    address,
                    size,
                    executable: program.p_flags(LE).contains(elf::PF_X),
                }),
                elf::PT_NOTE => notes.push((offset, size, program.p_align(LE).into())),
                _ => {}
            }
        }
        segments.truncate(256);
        let section = |header: H::SectionHeader| {
            let (offset, size) = (header.sh_offset(LE).into(), header.sh_size(LE).into());
            let holds = match header.sh_type(LE) {
                elf::SHT_SYMTAB => Holds::Symbols,
                elf::SHT_DYNSYM => Holds::DynamicSymbols,
                elf::SHT_RELA => Holds::Relocations,
                elf::SHT_NOBITS => Holds::Nothing,
                elf::SHT_NOTE => {
                    notes.push((offset, size, header.sh_addralign(LE).into()));
                    Holds::Bytes
                }
                _ => Holds::Bytes,
            };
            let (name, link, flags) = (
                header.sh_name(LE) as usize,
                header.sh_link(LE) as usize,
                header.sh_flags(LE),
            );
            let (executable, compressed) = (
                flags.contains(elf::SHF_EXECINSTR),
                flags.contains(elf::SHF_COMPRESSED),
            );
            Section {
                name,
                holds,
                address: header.sh_addr(LE).into(),
                offset,
                size,
                link,
                executable,
                compressed,
            }
        };
        let sections: Vec<_> = table(image, header.e_shoff(LE).into(), header.e_shnum(LE).into())
            .map(section)
            .collect();
        let names = sections
            .get(usize::from(header.e_shstrndx(LE).0))
            .and_then(|names| image.read_within(names.offset, names.size, 4 << 20));
        let build_id = notes.iter().take(32).find_map(|(offset, size, align)| {
            build_id(&image.read_within(*offset, *size, MAX_NOTES)?, *align)
        });
        let arch = match header.e_machine(LE) {
            elf::EM_X86_64 => Arch::X86_64,
            elf::EM_AARCH64 => Arch::Arm64,
            elf::EM_ARM => Arch::Arm32,
            _ => Arch::Other,
        };
        Some(Self {
            image,
            arch,
            wide: header.is_class_64(),
            segments,
            sections,
            names: names.unwrap_or_default(),
            build_id,
        })
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        let is_named = |section: &Section| {
            Reader::at(&self.names, section.name)
                .0
                .strip_prefix(name.as_bytes())
                .is_some_and(|rest| rest.first() == Some(&0))
        };
        self.sections
            .iter()
            .find(|section| section.holds != Holds::Nothing && is_named(section))
    }

    pub fn holding(&self, holds: Holds) -> Option<&Section> {
        self.sections.iter().find(|section| section.holds == holds)
    }

    /// A section's size once it is decompressed, and how it is stored.
    fn stored(&self, section: &Section) -> Option<(u64, CompressionFormat, u64)> {
        fn header<C: CompressionHeader<Endian = Le>>(
            image: &Image,
            offset: u64,
        ) -> Option<(u64, CompressionFormat, u64)> {
            let header = table::<C>(image, offset, 1).next()?;
            let format = match header.ch_type(LE) {
                elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
                elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
                _ => return None,
            };
            Some((header.ch_size(LE).into(), format, size_of::<C>() as u64))
        }
        match (section.compressed, self.wide) {
            (false, _) => Some((section.size, CompressionFormat::None, 0)),
            (true, true) => header::<elf::CompressionHeader64<Le>>(self.image, section.offset),
            (true, false) => header::<elf::CompressionHeader32<Le>>(self.image, section.offset),
        }
    }

    pub fn size_of(&self, section: &Section) -> u64 {
        self.stored(section).map_or(0, |stored| stored.0)
    }

    /// A section's content, decompressed, if that takes at most `limit` bytes.
    pub fn content_within(&self, section: &Section, limit: u64) -> Option<Vec<u8>> {
        let (uncompressed_size, format, skip) =
            self.stored(section).filter(|stored| stored.0 <= limit)?;
        let data = self.image.read_within(
            section.offset.checked_add(skip)?,
            section.size.checked_sub(skip)?,
            limit,
        )?;
        if format == CompressionFormat::None {
            return Some(data);
        }
        CompressedData {
            format,
            data: &data,
            uncompressed_size,
        }
        .decompress()
        .ok()
        .map(|content| content.into_owned())
    }

    pub fn content(&self, section: &Section) -> Option<Vec<u8>> {
        self.content_within(section, MAX_READ)
    }

    pub fn symbols(&self, section: &Section) -> Box<dyn Iterator<Item = RawSymbol> + 'a> {
        fn read<S: Sym<Endian = Le>>(
            image: &Image,
            offset: u64,
            size: u64,
        ) -> impl Iterator<Item = RawSymbol> {
            table::<S>(image, offset, size / size_of::<S>() as u64).map(|symbol| RawSymbol {
                name: symbol.st_name(LE),
                value: symbol.st_value(LE).into(),
                size: symbol.st_size(LE).into(),
                section: symbol.st_shndx(LE).0.into(),
                function: matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC),
                untyped: symbol.st_type() == elf::STT_NOTYPE,
                rank: u8::from(symbol.is_weak()) + 2 * u8::from(symbol.is_local()),
            })
        }
        if self.wide {
            Box::new(read::<elf::Sym64<Le>>(
                self.image,
                section.offset,
                section.size,
            ))
        } else {
            Box::new(read::<elf::Sym32<Le>>(
                self.image,
                section.offset,
                section.size,
            ))
        }
    }

    /// The dynamic relocations of a 64-bit file.
    pub fn relocations(&self) -> impl Iterator<Item = Relocation> {
        let sections = self
            .sections
            .iter()
            .filter(|section| {
                section.holds == Holds::Relocations && section.address != 0 && self.wide
            })
            .take(4);
        let entries = sections.flat_map(|section| {
            table::<elf::Rela64<Le>>(self.image, section.offset, section.size / 24)
        });
        entries.map(|rela| Relocation {
            address: Rela::r_offset(&rela, LE),
            symbol: Rela::r_sym(&rela, LE, false),
            addend: Rela::r_addend(&rela, LE) as u64,
        })
    }
}

/// The address that the file's tables use for the byte at this offset.
pub fn address_of(segments: &[Segment], offset: u64) -> Option<u64> {
    let holding = segments
        .iter()
        .filter(|segment| offset.wrapping_sub(segment.offset) < segment.size);
    holding
        .max_by_key(|segment| segment.executable)
        .map(|segment| {
            segment
                .address
                .wrapping_add(offset.wrapping_sub(segment.offset))
        })
}

pub fn offset_of(segments: &[Segment], address: u64) -> Option<u64> {
    let segment = segments
        .iter()
        .find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
    segment
        .offset
        .checked_add(address.wrapping_sub(segment.address))
}
