//! The methods at an address of compiled code: the one that was compiled, and those inlined into it.

use std::ops::Range;
use std::rc::Rc;

use super::code_cache::{Blob, BlobAddress};
use super::methods::Methods;
use super::stream::Stream;
use super::structs::{Integer, Structs};
use crate::model::Arch;
use crate::runtimes::cache::Cache;
use crate::runtimes::jumps::jumps;
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::{Refusal, SourceFrame};

const MAX_INLINED: usize = 64;
/// How far code is followed to its next entry.
const MAX_JUMPS: usize = 4;
const MAX_FOLLOWED_BYTES: u64 = 2048;
/// A scope begins with three numbers of at most five bytes.
const SCOPE_HEAD: usize = 15;
/// The offset of the scope around the outermost one.
const NO_SCOPE: u64 = 0;

/// Where the table of addresses and the scopes lie.
enum DebugInfo {
    InBlob {
        addresses: Integer,
        addresses_end: Integer,
        scopes: u64,
    },
    /// From version 23 on. The addresses end where the scopes begin.
    Apart {
        data: u64,
        addresses: Integer,
        scopes: Integer,
    },
}

/// Where the pointers to inlined methods lie.
enum Metadata {
    /// After this offset, which counts from the blob, or in versions 23 and 24 from its data.
    InBlob {
        data: Option<Integer>,
        offset: Integer,
    },
    /// After the relocations.
    Apart { data: u64, offset: Integer },
}

struct Layout {
    method: u64,
    compile_id: Integer,
    deoptimization_handlers: Vec<BlobAddress>,
    original_address_offset: Integer,
    debug_info: DebugInfo,
    metadata: Metadata,
    entry_size: u64,
    entry_address: Integer,
    entry_scope: Integer,
}

impl Layout {
    fn new(structs: &Structs) -> Result<Self, Refusal> {
        let addresses = structs.integer("nmethod::_scopes_pcs_offset")?;
        let debug_info = match structs.place("nmethod::_immutable_data") {
            Ok(data) => DebugInfo::Apart {
                data,
                addresses,
                scopes: structs.integer("nmethod::_scopes_data_offset")?,
            },
            Err(_) => DebugInfo::InBlob {
                addresses,
                addresses_end: structs.integer("nmethod::_dependencies_offset")?,
                scopes: structs.place("CompiledMethod::_scopes_data_begin")?,
            },
        };
        let metadata = match structs.place("CodeBlob::_mutable_data") {
            Ok(data) => Metadata::Apart {
                data,
                offset: structs.integer("CodeBlob::_relocation_size")?,
            },
            Err(_) => Metadata::InBlob {
                data: match debug_info {
                    DebugInfo::InBlob { .. } => None,
                    DebugInfo::Apart { .. } => Some(structs.integer("CodeBlob::_data_offset")?),
                },
                offset: structs.integer("nmethod::_metadata_offset")?,
            },
        };
        let handler = |name: &str| {
            let pointer = format!("CompiledMethod::{name}_begin");
            BlobAddress::new(structs, &pointer, &format!("nmethod::{name}_offset"))
        };
        let mut deoptimization_handlers = vec![handler("_deopt_handler")?];
        deoptimization_handlers.extend(handler("_deopt_mh_handler").ok());
        let method = structs.place("nmethod::_method");
        Ok(Self {
            method: method.or_else(|_| structs.place("CompiledMethod::_method"))?,
            compile_id: structs.integer("nmethod::_compile_id")?,
            deoptimization_handlers,
            original_address_offset: structs.integer("nmethod::_orig_pc_offset")?,
            debug_info,
            metadata,
            entry_size: structs.size("PcDesc")?.max(1),
            entry_address: structs.integer("PcDesc::_pc_offset")?,
            entry_scope: structs.integer("PcDesc::_scope_decode_offset")?,
        })
    }

    /// The table of addresses, and the start of the scopes.
    fn debug_info(&self, memory: &mut Memory, blob: u64) -> Option<(Range<u64>, u64)> {
        match self.debug_info {
            DebugInfo::InBlob {
                addresses,
                addresses_end,
                scopes,
            } => {
                let start = blob + addresses.unsigned(memory, blob)?;
                let end = blob + addresses_end.unsigned(memory, blob)?;
                Some((start..end, memory.pointer(blob + scopes)?))
            }
            DebugInfo::Apart {
                data,
                addresses,
                scopes,
            } => {
                let data = memory.pointer(blob + data)?;
                let scopes = data + scopes.unsigned(memory, blob)?;
                Some((data + addresses.unsigned(memory, blob)?..scopes, scopes))
            }
        }
    }

    fn metadata(&self, memory: &mut Memory, blob: u64) -> Option<u64> {
        let (start, offset) = match self.metadata {
            Metadata::InBlob { data: None, offset } => (blob, offset),
            Metadata::InBlob {
                data: Some(data),
                offset,
            } => (blob + data.unsigned(memory, blob)?, offset),
            Metadata::Apart { data, offset } => (memory.pointer(blob + data)?, offset),
        };
        Some(start + offset.unsigned(memory, blob)?)
    }

    /// The first entry at or after an offset in the code. Only calls and safepoints have entries, and a last one stands
    /// past the code.
    fn entry_at(&self, memory: &mut Memory, table: &Range<u64>, offset: u64) -> Option<Entry> {
        let count = table.end.checked_sub(table.start)? / self.entry_size;
        let entry = |index: u64| table.start + index * self.entry_size;
        let (mut low, mut high) = (0, count);
        while low < high {
            let middle = low.midpoint(high);
            if self.entry_address.signed(memory, entry(middle))? < offset as i64 {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        Some(Entry {
            offset: self
                .entry_address
                .unsigned(memory, entry(low))
                .filter(|_| low < count)?,
            scope: self.entry_scope.unsigned(memory, entry(low))?,
        })
    }

    /// The entry that interrupted code comes to next. A loop's safepoint may lie before its body.
    fn entry_reached_from(
        &self,
        memory: &mut Memory,
        arch: Arch,
        table: &Range<u64>,
        code_start: u64,
        mut offset: u64,
    ) -> Option<Entry> {
        let mut next = self.entry_at(memory, table, offset)?;
        for _ in 0..MAX_JUMPS {
            let length = next.offset.checked_sub(offset)?.min(MAX_FOLLOWED_BYTES);
            let code = memory.bytes(code_start + offset, length as usize)?;
            // A condition is taken to hold only if it closes a loop with an entry in it.
            let taken = jumps(arch, &code, offset).find(|jump| {
                !jump.is_conditional
                    || self
                        .entry_at(memory, table, jump.target)
                        .is_some_and(|entry| entry.offset < offset)
            });
            let reached = taken
                .and_then(|jump| Some((jump.target, self.entry_at(memory, table, jump.target)?)));
            let Some(reached) = reached else { break };
            (offset, next) = reached;
        }
        Some(next)
    }
}

#[derive(Clone, Copy)]
struct Entry {
    offset: u64,
    scope: u64,
}

/// No two compilations have one id, so new code in an old blob's place has other keys.
#[derive(PartialEq, Eq, Hash)]
struct Key {
    compile_id: u64,
    address: u64,
}

pub struct Compiled {
    arch: Arch,
    layout: Layout,
    version: u32,
    known: Cache<Key, Rc<[SourceFrame]>>,
}

impl Compiled {
    pub fn new(structs: &Structs, arch: Arch, version: u32) -> Result<Self, Refusal> {
        Ok(Self {
            arch,
            layout: Layout::new(structs)?,
            version,
            known: Cache::default(),
        })
    }

    /// A frame that is to be deoptimized returns to a handler. It then keeps its true address at this offset from its
    /// stack pointer.
    pub fn original_address_offset(
        &self,
        memory: &mut Memory,
        blob: &Blob,
        address: u64,
    ) -> Option<u64> {
        let mut handlers = self.layout.deoptimization_handlers.iter();
        handlers.find(|handler| handler.read(memory, blob.address) == Some(address))?;
        let offset = self.layout.original_address_offset;
        offset.unsigned(memory, blob.address)
    }

    fn read_scopes(
        &self,
        memory: &mut Memory,
        methods: &mut Methods,
        blob: &Blob,
        address: u64,
    ) -> Option<Vec<SourceFrame>> {
        let layout = &self.layout;
        let (table, scopes) = layout.debug_info(memory, blob.address)?;
        let offset = address.checked_sub(blob.code_start)?;
        let entry = layout.entry_reached_from(memory, self.arch, &table, blob.code_start, offset);
        let mut scope = entry?.scope;
        let mut frames = Vec::new();
        while scope != NO_SCOPE {
            let head: [u8; SCOPE_HEAD] = memory.array(scopes + scope)?;
            let mut stream = Stream::new(&head, self.version);
            scope = stream.unsigned()?.into();
            // Both count from 1. A bytecode index of 0 is the method's entry.
            let method_index = u64::from(stream.unsigned()?).checked_sub(1)?;
            let bytecode_index = u64::from(stream.unsigned()?).saturating_sub(1);
            let slot = layout.metadata(memory, blob.address)? + 8 * method_index;
            let method = memory.pointer(slot)?;
            frames.push(methods.get(memory, method)?.at(Some(bytecode_index)));
            if frames.len() > MAX_INLINED {
                return None;
            }
        }
        Some(frames)
    }

    /// The innermost comes first. `has_scopes` is false for the wrapper of a native method.
    pub fn frames_at(
        &mut self,
        memory: &mut Memory,
        methods: &mut Methods,
        blob: &Blob,
        address: u64,
        has_scopes: bool,
    ) -> Option<Rc<[SourceFrame]>> {
        let key = Key {
            compile_id: self.layout.compile_id.unsigned(memory, blob.address)?,
            address,
        };
        if let Some(known) = self.known.get(&key) {
            return Some(known.clone());
        }
        let mut frames = Vec::new();
        if has_scopes {
            frames = self.read_scopes(memory, methods, blob, address)?;
        }
        if frames.is_empty() {
            let method = memory.pointer(blob.address + self.layout.method)?;
            frames.push(methods.get(memory, method)?.at(None));
        }
        let bytes = frames.iter().map(|frame| frame.function.bytes()).sum();
        let frames: Rc<[_]> = frames.into();
        self.known.insert(key, frames.clone(), bytes);
        Some(frames)
    }

    pub fn bytes(&self) -> usize {
        self.known.bytes()
    }

    pub fn forget(&mut self) {
        self.known = Cache::default();
    }
}
