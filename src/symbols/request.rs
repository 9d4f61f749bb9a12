//! What the store is asked, and what it answers.

use std::time::{Duration, Instant};

use super::{Instruction, Module, ModuleNames};
use crate::config::SymbolDepth;
use crate::model::{Line, Problem, Text};

#[derive(Clone, Debug)]
pub struct NameRequest {
    pub modules: Vec<ModuleRequest>,
    pub depth: SymbolDepth,
    /// How long to wait for names. `None` waits for them all, however much memory they take.
    pub deadline: Option<Duration>,
    /// Kernel code, such as a BPF program, came or went since the last request.
    pub kernel_changed: bool,
    /// Since when the sender knows that none did.
    pub kernel_unchanged_since: Option<Instant>,
    /// `None` when the samples are this kernel's own.
    pub recorded_kernel: Option<RecordedKernel>,
}

/// What a recording says of the kernel that it ran on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordedKernel {
    pub build_id: Option<Vec<u8>>,
    pub release: Option<Text>,
    /// The address of `_text`, or if the flag is set, of `_stext`.
    pub anchor: Option<(u64, bool)>,
}

#[derive(Clone, Debug)]
pub struct ModuleRequest {
    pub module: Module,
    /// Sorted and distinct.
    pub offsets: Vec<u64>,
    /// The few of `offsets` whose instructions are wanted, sorted.
    pub disassemble: Vec<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Names {
    /// In the request's order.
    pub modules: Vec<ModuleNames>,
    pub problems: Vec<Problem>,
    /// For each reason of `pmuscope_dropped_total`, how many modules lost names or lines to it.
    pub dropped: Vec<(&'static str, u64)>,
}

/// All that is known of some offsets in one module, with no name cut.
#[derive(Clone, Debug, Default)]
pub struct Inspection {
    /// One for each offset.
    pub symbols: Vec<Symbol>,
    /// For each offset to disassemble, the instructions of its whole function.
    pub listings: Vec<Vec<Instruction>>,
    pub problems: Vec<Problem>,
}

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
    /// How far into its function the address lies.
    pub fn offset(&self) -> Option<u64> {
        let (start, _) = self.range?;
        Some(self.file_address.wrapping_sub(start))
    }
}
