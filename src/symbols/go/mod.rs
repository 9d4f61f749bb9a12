//! The function table that every Go binary keeps, even stripped. The layout is that of Go 1.18 and later, on 64 bits.

mod frames;
mod lines;

use std::ops::Range;

pub use frames::{GoFrame, GoFrames};
pub use lines::find_lines;

use super::elf::Elf;
use super::image::Image;
use super::section::Section;
use super::symtab::MAX_COPIED_NAMES;
use super::table::{Table, name_at};
use crate::decode::{Reader, Words};

const MAGIC_OF_1_18: u32 = 0xffff_fff0;
const MAGIC_OF_1_20: u32 = 0xffff_fff1;
const MAX_FUNCTIONS: u64 = 4_000_000;
const HEADER_SIZE: u64 = 72;
const INSTRUCTION_SIZE_BYTE: usize = 6;
const POINTER_SIZE_BYTE: usize = 7;

// The words of the header.
const FUNCTION_COUNT: usize = 1;
const TEXT_START: u64 = 3;
const NAMES_OFFSET: usize = 4;
const UNITS_OFFSET: usize = 5;
const FILES_OFFSET: usize = 6;
const PROGRAMS_OFFSET: usize = 7;
const FUNCTIONS_OFFSET: usize = 8;

/// The word of the runtime's module data that holds where Go's code starts.
const MODULE_TEXT_START: u64 = 22;
const DESCRIPTION_SIZE: u64 = 44;
const WINDOW_SIZE: u64 = 4096;
/// Two numbers of at most five bytes each.
const LONGEST_STEP: u64 = 10;
/// The steps that all programs of one file may take together. The largest binaries need a tenth of them.
const MAX_STEPS: usize = 20_000_000;

/// A pointer in a section. In a position-independent file it may be only in a relocation.
fn pointer(elf: &Elf, section: &Section, word: u64) -> Option<u64> {
    let bytes = elf.image.read(section.offset.checked_add(8 * word)?, 8)?;
    let stored = Reader(&bytes).u64()?;
    if stored != 0 {
        return Some(stored);
    }
    let address = section.address.checked_add(8 * word)?;
    let relocation = elf.relocations().find(|one| one.address == address)?;
    Some(relocation.addend)
}

/// From Go 1.26 the header no longer says. The start of `.text` would be wrong with cgo, so it is never assumed.
fn text_start(elf: &Elf, section: &Section) -> Option<u64> {
    pointer(elf, section, TEXT_START).or_else(|| {
        let module = elf
            .section(".go.module")
            .filter(|module| pointer(elf, module, 0) == Some(section.address))?;
        pointer(elf, module, MODULE_TEXT_START)
    })
}

/// A part of the file, which saves a read for each function.
#[derive(Default)]
struct Window {
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    /// Reads from an offset on: at least `len` bytes, unless the file ends.
    fn at(&mut self, image: &Image, offset: u64, len: u64) -> Option<Reader<'_>> {
        let end = offset.checked_add(len)?;
        if offset < self.start || end > self.start + self.bytes.len() as u64 {
            self.bytes = image.read_up_to(offset, WINDOW_SIZE)?;
            self.start = offset;
        }
        Some(Reader::at(&self.bytes, (offset - self.start) as usize))
    }
}

/// What the table says of one function. A program gives a value for each of its instructions, and 0 is no program.
struct Function {
    code: Range<u64>,
    name: u32,
    frame_size_program: u32,
    file_program: u32,
    line_program: u32,
    /// Where its compilation unit's files begin in the list of all units' files.
    unit: u32,
    first_line: Option<u32>,
    flags: u8,
}

/// The offsets are those of the table's parts in the file.
struct GoTable<'a> {
    image: &'a Image,
    has_first_lines: bool,
    instruction_size: u64,
    text: u64,
    names: u64,
    units: u64,
    files: u64,
    programs: u64,
    functions: u64,
    /// Pairs of a code offset and the offset of a description, then the offset at which the code ends.
    index: Vec<u8>,
    descriptions_window: Window,
    programs_window: Window,
    steps: usize,
}

impl<'a> GoTable<'a> {
    fn open(elf: &Elf<'a>) -> Option<Self> {
        let section = elf
            .section(".gopclntab")
            .or_else(|| elf.section(".data.rel.ro.gopclntab"))?;
        let header = elf.image.read(section.offset, HEADER_SIZE)?;
        let magic = Reader(&header).u32()?;
        if ![MAGIC_OF_1_18, MAGIC_OF_1_20].contains(&magic) || header[POINTER_SIZE_BYTE] != 8 {
            return None;
        }
        let words = Words::new(&header);
        let file_offset = |word| {
            let offset = section.offset.checked_add(words.get(word)?)?;
            (offset <= elf.image.size()).then_some(offset)
        };
        let count = words.get(FUNCTION_COUNT).filter(|n| *n <= MAX_FUNCTIONS)?;
        let functions = file_offset(FUNCTIONS_OFFSET)?;
        Some(Self {
            image: elf.image,
            has_first_lines: magic == MAGIC_OF_1_20,
            instruction_size: header[INSTRUCTION_SIZE_BYTE].into(),
            text: text_start(elf, section)?,
            names: file_offset(NAMES_OFFSET)?,
            units: file_offset(UNITS_OFFSET)?,
            files: file_offset(FILES_OFFSET)?,
            programs: file_offset(PROGRAMS_OFFSET)?,
            functions,
            index: elf
                .image
                .read_reserved(functions, count * 8 + 4, elf.memory)?,
            descriptions_window: Window::default(),
            programs_window: Window::default(),
            steps: 0,
        })
    }

    fn count(&self) -> usize {
        self.index.len() / 8
    }

    fn function(&mut self, number: usize) -> Option<Function> {
        let mut entry = Reader::at(&self.index, number * 8);
        let start = self.text.checked_add(entry.u32()?.into())?;
        let description = self.functions + u64::from(entry.u32()?);
        let end = self.text.checked_add(entry.u32()?.into())?;
        let window = &mut self.descriptions_window;
        let mut fields = window.at(self.image, description, DESCRIPTION_SIZE)?;
        let _start = fields.u32()?;
        let name = fields.u32()?;
        let _arguments_and_deferred_return = fields.u64()?;
        let frame_size_program = fields.u32()?;
        let file_program = fields.u32()?;
        let line_program = fields.u32()?;
        let _other_programs = fields.u32()?;
        let unit = fields.u32()?;
        let first_line = if self.has_first_lines {
            Some(fields.u32()?)
        } else {
            None
        };
        let [_role, flags] = fields.u16()?.to_le_bytes();
        (start <= end).then_some(Function {
            code: start..end,
            name,
            frame_size_program,
            file_program,
            line_program,
            unit,
            first_line,
            flags,
        })
    }

    /// Hands over each value of one of a function's programs, with the code that has it.
    fn run(
        &mut self,
        function: &Function,
        program: u32,
        mut each: impl FnMut(Range<u64>, i32) -> Option<()>,
    ) -> Option<()> {
        let mut offset = self.programs + u64::from(program);
        let mut address = function.code.start;
        let mut value = -1i32;
        while program != 0 && address < function.code.end {
            self.steps += 1;
            if self.steps > MAX_STEPS {
                return None;
            }
            let mut step = self.programs_window.at(self.image, offset, LONGEST_STEP)?;
            let len_before = step.0.len();
            // The lowest bit of the change is its sign.
            let change = prost::encoding::decode_varint(&mut step.0).ok()? as u32;
            if change == 0 && address > function.code.start {
                break;
            }
            let instructions = prost::encoding::decode_varint(&mut step.0).ok()?;
            offset += (len_before - step.0.len()) as u64;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            let end = address.checked_add(instructions.checked_mul(self.instruction_size)?)?;
            each(address..end.min(function.code.end), value)?;
            address = end;
        }
        Some(())
    }
}

pub fn add_names(table: &mut Table, elf: &Elf) -> Option<()> {
    let memory = elf.memory;
    if table.strings.is_some() {
        return None;
    }
    let mut go = GoTable::open(elf)?;
    let names_size = go.units.checked_sub(go.names)?;
    let names = if names_size <= MAX_COPIED_NAMES {
        Some(elf.image.read_reserved(go.names, names_size, memory)?)
    } else {
        table.strings = Some(go.names);
        None
    };
    for number in 0..go.count() {
        let Function { code, name, .. } = go.function(number)?;
        let size = code.end - code.start;
        match &names {
            Some(names) => table.add(code.start, size, name_at(names, name), memory)?,
            None => table.add_in_file(code.start, size, name, memory)?,
        }
    }
    Some(())
}
