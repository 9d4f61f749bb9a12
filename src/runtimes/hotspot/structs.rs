//! The tables in which HotSpot describes its own structures to debuggers.

use crate::model::{Map, Text, text};
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::{Refusal, RuntimeFile};

/// Each table has about a thousand entries.
const MAX_ENTRIES: u64 = 4096;
const MAX_NAME: usize = 80;
/// No structure that is read, and no entry of a table, is as large.
const MAX_OFFSET: u64 = 1 << 16;

/// The structures whose fields are kept.
const WANTED: [&str; 23] = [
    "Abstract_VM_Version",
    "AbstractInterpreter",
    "CodeBlob",
    "CodeCache",
    "CodeHeap",
    "CollectedHeap",
    "CompiledMethod",
    "ConstMethod",
    "ConstantPool",
    "GenericGrowableArray",
    "GrowableArray<int>",
    "GrowableArrayBase",
    "HeapBlock::Header",
    "InstanceKlass",
    "Klass",
    "Method",
    "PcDesc",
    "StubQueue",
    "StubRoutines",
    "Symbol",
    "Universe",
    "VirtualSpace",
    "nmethod",
];

/// An integer in a structure. Its width differs between versions.
#[derive(Clone, Copy, Debug)]
pub struct Integer {
    offset: u64,
    is_short: bool,
}

impl Integer {
    pub fn unsigned(self, memory: &mut Memory, structure: u64) -> Option<u64> {
        if self.is_short {
            memory.u16(structure + self.offset).map(u64::from)
        } else {
            memory.u32(structure + self.offset).map(u64::from)
        }
    }

    pub fn signed(self, memory: &mut Memory, structure: u64) -> Option<i64> {
        let value = self.unsigned(memory, structure)?;
        Some(if self.is_short {
            (value as i16).into()
        } else {
            (value as i32).into()
        })
    }
}

struct Field {
    /// An address if the field is static, and else an offset.
    place: u64,
    type_name: Text,
}

pub struct Structs {
    /// By `Structure::field`.
    fields: Map<String, Field>,
    sizes: Map<Text, u64>,
}

/// One of the tables. It ends at an entry without a type's name.
struct Table<'a> {
    file: &'a RuntimeFile<'a>,
    /// How the symbols that describe its entries begin.
    prefix: &'static str,
}

impl Table<'_> {
    fn number(&self, name: &str, memory: &mut Memory) -> Option<u64> {
        let address = self.file.address(&format!("{}Entry{name}", self.prefix))?;
        memory.u64(address).filter(|value| *value < MAX_OFFSET)
    }

    /// The address of each entry, and that of its type's name.
    fn entries(&self, memory: &mut Memory) -> Option<Vec<(u64, u64)>> {
        let first = memory.pointer(self.file.address(&format!("{}s", self.prefix))?)?;
        // It is 0 until the library's constructors have run.
        let stride = self.number("ArrayStride", memory).filter(|one| *one > 0)?;
        let name_offset = self.number("TypeNameOffset", memory)?;
        let mut entries = Vec::new();
        for entry in (0..MAX_ENTRIES).map(|index| first + index * stride) {
            match memory.u64(entry + name_offset)? {
                0 => return Some(entries),
                name => entries.push((entry, name)),
            }
        }
        None
    }
}

fn name_at(memory: &mut Memory, address: u64) -> Option<Text> {
    Some(text(&memory.c_string(address, MAX_NAME)?))
}

fn read_fields(file: &RuntimeFile, memory: &mut Memory) -> Option<Map<String, Field>> {
    let prefix = "gHotSpotVMStruct";
    let table = Table { file, prefix };
    let field_name = table.number("FieldNameOffset", memory)?;
    let type_string = table.number("TypeStringOffset", memory)?;
    let is_static = table.number("IsStaticOffset", memory)?;
    let offset = table.number("OffsetOffset", memory)?;
    let address = table.number("AddressOffset", memory)?;
    let mut fields = Map::default();
    for (entry, structure) in table.entries(memory)? {
        let structure = name_at(memory, structure)?;
        if !WANTED.contains(&&*structure) {
            continue;
        }
        let name = memory.pointer(entry + field_name)?;
        let name = name_at(memory, name)?;
        let place = match memory.u32(entry + is_static)? {
            0 => memory.u64(entry + offset).filter(|one| *one < MAX_OFFSET),
            _ => memory.pointer(entry + address),
        };
        let type_name = match memory.pointer(entry + type_string) {
            Some(type_name) => name_at(memory, type_name)?,
            None => Text::default(),
        };
        if let Some(place) = place {
            fields.insert(format!("{structure}::{name}"), Field { place, type_name });
        }
    }
    Some(fields)
}

fn read_sizes(file: &RuntimeFile, memory: &mut Memory) -> Option<Map<Text, u64>> {
    let prefix = "gHotSpotVMType";
    let table = Table { file, prefix };
    let size = table.number("SizeOffset", memory)?;
    let mut sizes = Map::default();
    for (entry, name) in table.entries(memory)? {
        let size = memory.u64(entry + size)?;
        if size < MAX_OFFSET {
            sizes.insert(name_at(memory, name)?, size);
        }
    }
    Some(sizes)
}

fn lacks(name: &str) -> Refusal {
    Refusal::Unsupported(format!("its HotSpot does not describe {name}"))
}

impl Structs {
    pub fn read(file: &RuntimeFile, memory: &mut Memory) -> Option<Self> {
        Some(Self {
            fields: read_fields(file, memory)?,
            sizes: read_sizes(file, memory)?,
        })
    }

    /// A field's offset, or a static field's address.
    pub fn place(&self, name: &str) -> Result<u64, Refusal> {
        let field = self.fields.get(name).ok_or_else(|| lacks(name))?;
        Ok(field.place)
    }

    pub fn integer(&self, name: &str) -> Result<Integer, Refusal> {
        let field = self.fields.get(name).ok_or_else(|| lacks(name))?;
        let is_short =
            self.sizes.get(&field.type_name) == Some(&2) || &*field.type_name == "int16_t";
        Ok(Integer {
            offset: field.place,
            is_short,
        })
    }

    pub fn size(&self, name: &str) -> Result<u64, Refusal> {
        self.sizes.get(name).copied().ok_or_else(|| lacks(name))
    }
}
