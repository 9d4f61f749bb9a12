//! The names and lines of Java methods.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use super::stream::Stream;
use super::structs::{Integer, Structs};
use crate::kernel::monotonic_nanoseconds;
use crate::model::{Language, RuntimeFunction, text};
use crate::runtimes::cache::Cache;
use crate::runtimes::lines::{LineTable, MAX_TABLE_BYTES};
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::{Refusal, SourceFrame};
use crate::symbols::label;

const MAX_NAME: u16 = 1024;
/// A bit of a `ConstMethod`'s flags.
const HAS_LINES: u64 = 1;

/// Which structure says where a class came from.
enum SourceFile {
    InPool(u64),
    InClass(u64),
}

struct Layout {
    const_method: u64,
    const_method_size: u64,
    const_method_words: Integer,
    flags: Integer,
    code_size: u64,
    name_index: u64,
    pool: u64,
    pool_size: u64,
    pool_holder: u64,
    source_file: SourceFile,
    class_name: u64,
    symbol_length: u64,
    symbol_body: u64,
    /// The address of the pointer to the heap, and where the heap counts its collections.
    heap: u64,
    collections: u64,
}

impl Layout {
    fn new(structs: &Structs) -> Result<Self, Refusal> {
        let flags = structs.integer("ConstMethod::_flags._flags");
        let source_file = match structs.place("ConstantPool::_source_file_name_index") {
            Ok(offset) => SourceFile::InPool(offset),
            Err(_) => SourceFile::InClass(structs.place("InstanceKlass::_source_file_name_index")?),
        };
        Ok(Self {
            const_method: structs.place("Method::_constMethod")?,
            const_method_size: structs.size("ConstMethod")?,
            const_method_words: structs.integer("ConstMethod::_constMethod_size")?,
            flags: flags.or_else(|_| structs.integer("ConstMethod::_flags"))?,
            code_size: structs.place("ConstMethod::_code_size")?,
            name_index: structs.place("ConstMethod::_name_index")?,
            pool: structs.place("ConstMethod::_constants")?,
            pool_size: structs.size("ConstantPool")?,
            pool_holder: structs.place("ConstantPool::_pool_holder")?,
            source_file,
            class_name: structs.place("Klass::_name")?,
            symbol_length: structs.place("Symbol::_length")?,
            symbol_body: structs.place("Symbol::_body")?,
            heap: structs.place("Universe::_collectedHeap")?,
            collections: structs.place("CollectedHeap::_total_collections")?,
        })
    }

    /// The text of the `Symbol` whose pointer lies at an address.
    fn symbol(&self, memory: &mut Memory, slot: u64) -> Option<Vec<u8>> {
        let symbol = memory.pointer(slot)?;
        let length = memory.u16(symbol + self.symbol_length)?.min(MAX_NAME);
        let bytes = memory.bytes(symbol + self.symbol_body, length.into())?;
        // Java's UTF-8 has no zero byte.
        (!bytes.is_empty() && !bytes.contains(&0)).then_some(bytes)
    }

    /// The text in a constant pool whose index lies at an address.
    fn constant(&self, memory: &mut Memory, pool: u64, index: u64) -> Option<Vec<u8>> {
        let index = memory.u16(index).filter(|index| *index != 0)?;
        self.symbol(memory, pool + self.pool_size + 8 * u64::from(index))
    }
}

#[derive(PartialEq, Eq)]
pub struct Method {
    function: Arc<RuntimeFunction>,
    /// Their addresses. A native method has none.
    pub bytecodes: Range<u64>,
    lines: LineTable,
}

impl Method {
    pub fn at(&self, bytecode_index: Option<u64>) -> SourceFrame {
        SourceFrame {
            function: self.function.clone(),
            line: bytecode_index.and_then(|index| self.lines.line_at(index)),
        }
    }
}

/// `pkg.Class.method`. A hidden class, as of a lambda, loses the address that ends its name.
fn full_name(class: &[u8], method: &[u8]) -> String {
    let class = text(class);
    let class = class.split_once("+0x").map_or(&*class, |(start, _)| start);
    format!("{}.{}", class.replace('/', "."), text(method))
}

struct KnownMethod {
    method: Rc<Method>,
    /// How many collections had begun when it was last known to be on a stack.
    collections: Option<u32>,
}

pub struct Methods {
    layout: Layout,
    version: u32,
    /// By the address of each. Only a collection unloads a class, and lets another method have that address.
    known: Cache<u64, KnownMethod>,
    /// How many collections have begun, and when that number was first read.
    collections: Option<u32>,
    counted_at: u64,
}

impl Methods {
    pub fn new(structs: &Structs, version: u32) -> Result<Self, Refusal> {
        Ok(Self {
            layout: Layout::new(structs)?,
            version,
            known: Cache::default(),
            collections: None,
            counted_at: 0,
        })
    }

    fn read_lines(&self, memory: &mut Memory, method: u64, start: u64) -> Option<LineTable> {
        if self.layout.flags.unsigned(memory, method)? & HAS_LINES == 0 {
            return None;
        }
        let end = method + 8 * self.layout.const_method_words.unsigned(memory, method)?;
        let length = usize::try_from(end.checked_sub(start)?).ok()?;
        let bytes = memory.bytes(start, length.min(MAX_TABLE_BYTES))?;
        Some(Stream::new(&bytes, self.version).lines())
    }

    fn read(&self, memory: &mut Memory, address: u64) -> Option<Method> {
        let layout = &self.layout;
        let method = memory.pointer(address + layout.const_method)?;
        let pool = memory.pointer(method + layout.pool)?;
        let class = memory.pointer(pool + layout.pool_holder)?;
        let class_name = layout.symbol(memory, class + layout.class_name)?;
        let name = layout.constant(memory, pool, method + layout.name_index)?;
        let file_index = match layout.source_file {
            SourceFile::InPool(offset) => pool + offset,
            SourceFile::InClass(offset) => class + offset,
        };
        let file = layout.constant(memory, pool, file_index);
        let start = method + layout.const_method_size;
        let bytecodes = start..start + u64::from(memory.u16(method + layout.code_size)?);
        let lines = self.read_lines(memory, method, bytecodes.end);
        let lines = lines.unwrap_or_default();
        Some(Method {
            function: Arc::new(RuntimeFunction {
                language: Language::Jvm,
                name: label(&full_name(&class_name, &name).into()),
                file: file.map(|file| text(&file)),
                first_line: lines.first_line(),
            }),
            bytecodes,
            lines,
        })
    }

    /// The method whose pointer this is. It must be on a stack, which keeps its class loaded.
    pub fn get(&mut self, memory: &mut Memory, address: u64) -> Option<Rc<Method>> {
        let heap = memory.pointer(self.layout.heap)?;
        let collections = memory.u32(heap + self.layout.collections)?;
        if self.collections != Some(collections) {
            self.collections = Some(collections);
            self.counted_at = monotonic_nanoseconds();
        }
        if let Some(known) = self.known.get(&address)
            && known.collections == Some(collections)
        {
            return Some(known.method.clone());
        }
        let method = Rc::new(self.read(memory, address)?);
        // A collection that began after the sample may be about to unload it.
        let collections = Some(collections).filter(|_| self.counted_at <= memory.sample_time);
        let known = KnownMethod {
            method: method.clone(),
            collections,
        };
        match self.known.get_mut(&address) {
            Some(before) if *before.method == *method => before.collections = collections,
            before => {
                if before.is_some() {
                    memory.note_reuse();
                }
                let bytes = size_of::<Method>() + method.function.bytes() + method.lines.bytes();
                self.known.insert(address, known, bytes);
            }
        }
        Some(method)
    }

    pub fn bytes(&self) -> usize {
        self.known.bytes()
    }

    pub fn forget(&mut self) {
        self.known = Cache::default();
    }
}
