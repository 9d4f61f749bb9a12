//! What the store is asked, and what it answers.

use std::time::Duration;

use super::{Instruction, Module, RecordedKernel, Return, Symbol};
use crate::config::SymbolDepth;
use crate::model::{Problem, Text};

#[derive(Clone, Debug)]
pub struct NameRequest {
    pub modules: Vec<ModuleRequest>,
    pub depth: SymbolDepth,
    /// How long to wait for names. `None` waits for them all.
    pub deadline: Option<Duration>,
    /// Kernel code, such as a BPF program, came or went since the last request.
    pub kernel_changed: bool,
    /// `None` when the samples are this kernel's own.
    pub recorded_kernel: Option<RecordedKernel>,
    /// Whether to fill in [`ModuleNames::returns`].
    pub return_rules: bool,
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

#[derive(Clone, Debug, Default)]
pub struct ModuleNames {
    /// One for each offset.
    pub symbols: Vec<Symbol>,
    /// One for each offset of `disassemble`.
    pub instructions: Vec<Option<Text>>,
    /// For a C library, where the code at each offset keeps its return address.
    pub returns: Option<Vec<Option<Return>>>,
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
