//! Address to module, function and line. Containers supply the files, so all of them are hostile.

mod cache;
mod debug_file;
mod demangle;
mod disassembly;
mod dwarf;
mod elf;
mod go;
mod holder;
mod image;
mod kallsyms;
mod label;
mod locate;
mod module;
mod perf_map;
mod plt;
mod request;
mod root;
mod store;
mod symbolizer;
mod symtab;
mod table;
mod unwind;

pub use disassembly::Instruction;
pub use holder::Holder;
pub use label::label;
pub use module::{ModuleKey, OpenModule};
pub use request::{Inspection, ModuleNames, ModuleRequest, NameRequest, Names};
pub use root::open_regular;
pub use store::{Module, ModuleStore};
pub use symbolizer::{RecordedKernel, Settings, Symbolizer};
pub use unwind::Return;

use crate::model::{Line, Text};

/// All that is known of one address.
#[derive(Clone, Debug, Default, serde::Serialize)]
pub struct Symbol {
    /// The address as the file's own tables spell it.
    pub file_address: u64,
    /// The file's path, or a name in brackets.
    pub module: Text,
    /// The root folder that the file was found under.
    pub root: Option<Text>,
    pub build_id: Option<Text>,
    pub function: Option<Text>,
    pub mangled: Option<Text>,
    /// The function's first byte and the one after its last, as file addresses.
    pub range: Option<(u64, u64)>,
    pub first_line: Option<u32>,
    /// The innermost inlined function first, and the real function last.
    pub lines: Vec<Line>,
}

impl Symbol {
    pub fn offset(&self) -> Option<u64> {
        self.range
            .map(|(start, _)| self.file_address.wrapping_sub(start))
    }

    fn name(&mut self, found: table::Found) {
        self.function = Some(demangle::demangle(&found.name));
        (self.mangled, self.range) = (Some(found.name), Some((found.start, found.end)));
    }
}
