//! Address to module, function and line. Containers supply the files, so all of them are hostile.

mod budget;
mod debug_file;
mod demangle;
mod disassembly;
mod dwarf;
mod elf;
mod go;
mod image;
mod kallsyms;
mod label;
mod locate;
mod lookup;
mod module;
mod open;
mod perf_map;
mod plt;
mod read;
mod request;
mod root;
mod section;
mod settings;
mod store;
mod symtab;
mod table;
mod unwind;

pub use disassembly::Instruction;
pub use label::label;
pub use module::{Module, ModuleKey};
pub use request::{
    Inspection, ModuleNames, ModuleRequest, NameRequest, Names, RecordedKernel, Symbol,
};
pub use root::open_regular;
pub use settings::Settings;
pub use store::ModuleStore;
pub use unwind::Return;
