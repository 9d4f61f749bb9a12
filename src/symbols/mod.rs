//! Address to module, function and line. Containers supply the files, so all of them are hostile.

mod budget;
mod cfi;
mod debug_file;
mod debuginfod;
mod demangle;
mod disassembly;
mod dwarf;
mod elf;
mod exports;
mod go;
mod image;
mod jitdump;
mod kallsyms;
mod label;
mod locate;
mod lookup;
mod module;
mod open;
mod perf_map;
mod plt;
mod probe_file;
mod probe_sites;
mod read;
mod request;
mod root;
mod section;
mod settings;
mod store;
mod symtab;
mod table;
mod unwind_table;
mod variables;

pub use cfi::{Row, RowContext};
pub use disassembly::{Instruction, x86_conditional_jumps};
pub use exports::{Export, Exports};
pub use go::GoFrame;
pub use image::FileKey;
pub use label::label;
pub use locate::vdso_build_id;
pub use module::{Module, ModuleKey, VDSO};
pub use probe_file::{MAX_PROBED_FUNCTIONS, ProbeAnswer, ProbeFile};
pub use probe_sites::find_sites;
pub use request::{
    Inspection, ModuleNames, ModuleRequest, NameRequest, Names, RecordedKernel, Symbol,
};
pub use root::open_regular;
pub use settings::Settings;
pub use store::{ModuleStore, UnwindAnswer};
pub use unwind_table::{Coverage, UnwindTable};
pub use variables::Variables;
