//! The content of an ELF section, which may be compressed.

use flate2::{Decompress, FlushDecompress};
use object::read::elf::CompressionHeader;
use object::{LittleEndian as Le, elf};

use super::elf::{Elf, records};
use super::image::Image;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SectionKind {
    Symbols,
    DynamicSymbols,
    Relocations,
    NoBits,
    Other,
}

#[derive(Clone, Debug)]
pub struct Section {
    /// An offset in the table of section names.
    pub name: usize,
    pub kind: SectionKind,
    pub address: u64,
    pub offset: u64,
    pub size: u64,
    pub link: usize,
    pub executable: bool,
    pub compressed: bool,
}

enum Format {
    Zlib,
    Zstd,
}

struct Compression {
    format: Format,
    header_size: u64,
    content_size: u64,
}

fn read_compression<C: CompressionHeader<Endian = Le>>(
    image: &Image,
    offset: u64,
) -> Option<Compression> {
    let header = records::<C>(image, offset, 1).next()?;
    Some(Compression {
        format: match header.ch_type(Le) {
            elf::ELFCOMPRESS_ZLIB => Format::Zlib,
            elf::ELFCOMPRESS_ZSTD => Format::Zstd,
            _ => return None,
        },
        header_size: size_of::<C>() as u64,
        content_size: header.ch_size(Le).into(),
    })
}

impl Elf<'_> {
    fn compression(&self, section: &Section) -> Option<Compression> {
        if self.is_64_bit {
            read_compression::<elf::CompressionHeader64<Le>>(self.image, section.offset)
        } else {
            read_compression::<elf::CompressionHeader32<Le>>(self.image, section.offset)
        }
    }

    /// A section's size once it is decompressed.
    pub fn content_size(&self, section: &Section) -> u64 {
        if !section.compressed {
            return section.size;
        }
        self.compression(section)
            .map_or(0, |compression| compression.content_size)
    }

    /// A section's content, if it is at most `limit` bytes long.
    pub fn content_within(&self, section: &Section, limit: u64) -> Option<Vec<u8>> {
        if self.content_size(section) > limit {
            return None;
        }
        self.content(section)
    }

    pub fn content(&self, section: &Section) -> Option<Vec<u8>> {
        let memory = self.memory;
        if !section.compressed {
            return self
                .image
                .read_reserved(section.offset, section.size, memory);
        }
        let compression = self.compression(section)?;
        let size = usize::try_from(compression.content_size).ok()?;
        memory.could_take(size)?;
        let packed = self.image.read_reserved(
            section.offset.checked_add(compression.header_size)?,
            section.size.checked_sub(compression.header_size)?,
            memory,
        )?;
        memory.take(size)?;
        let mut content = Vec::with_capacity(size);
        match compression.format {
            Format::Zlib => {
                Decompress::new(true)
                    .decompress_vec(&packed, &mut content, FlushDecompress::Finish)
                    .ok()?;
            }
            Format::Zstd => {
                let mut decoder = zstd::bulk::Decompressor::new().ok()?;
                decoder.decompress_to_buffer(&packed, &mut content).ok()?;
            }
        }
        memory.give_back(packed.len());
        (content.len() == size).then_some(content)
    }
}
