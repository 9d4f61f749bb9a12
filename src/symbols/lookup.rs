//! What a worker is asked of one source, and its answer, which all the modules of that source share.

use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::time::Instant;

use super::budget::{Pool, Reservation};
use super::demangle::demangle;
use super::{Instruction, RecordedKernel, Symbol, label};
use crate::model::{Line, Map, Problem, Text};

/// What a shared allocation takes beside its content.
const ALLOCATION_OVERHEAD: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Names are cut to the length of a label, and single instructions are disassembled.
    Labels,
    /// Names are whole, and so are the functions that are disassembled.
    Whole,
}

/// Lines cost far more than names, so they are looked for once all files have had their turn at names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pass {
    Names,
    Lines,
}

pub struct Lookup {
    pub pass: Pass,
    /// For lines, these are file addresses.
    pub offsets: Vec<u64>,
    pub disassemble: Vec<u64>,
    pub detail: Detail,
    pub kernel_unchanged_since: Option<Instant>,
    pub recorded_kernel: Option<RecordedKernel>,
    /// When to stop, so that what was found by then still comes in time.
    pub until: Instant,
    pub answer_memory: Arc<Pool>,
}

#[derive(Debug)]
pub struct Function {
    /// `None` if only its bounds are known.
    pub name: Option<Text>,
    pub mangled: Option<Text>,
    pub range: (u64, u64),
    /// The kernel module that it lies in.
    pub module: Option<Text>,
}

/// Cuts the names that go into an answer, and charges their memory. Each method gives `None` once that runs out.
pub struct Allowance {
    pub detail: Detail,
    pub memory: Reservation,
}

impl Allowance {
    pub fn text(&self, whole: &Text) -> Option<Text> {
        let kept = match self.detail {
            Detail::Labels => label(whole),
            Detail::Whole => whole.clone(),
        };
        self.memory.take(kept.len() + ALLOCATION_OVERHEAD)?;
        Some(kept)
    }

    pub fn unnamed_function(&self, range: (u64, u64)) -> Option<Function> {
        self.memory
            .take(size_of::<Function>() + ALLOCATION_OVERHEAD)?;
        Some(Function {
            name: None,
            mangled: None,
            range,
            module: None,
        })
    }

    pub fn function(&self, symbol: &Text, range: (u64, u64)) -> Option<Function> {
        let unnamed = self.unnamed_function(range)?;
        let mangled = self.text(symbol)?;
        let demangled = demangle(symbol);
        let name = if demangled == *symbol {
            mangled.clone()
        } else {
            self.text(&demangled)?
        };
        Some(Function {
            name: Some(name),
            mangled: Some(mangled),
            ..unnamed
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct SourceLines {
    /// The innermost inlined function first.
    pub lines: Vec<Line>,
    /// Where the outermost function is declared.
    pub first_line: Option<u32>,
}

/// The name of a function without a symbol, such as `nginx+0x4a2f0`. It is the same wherever that build runs.
fn name_by_start(path: &str, start: u64) -> Text {
    let file_name = path.rsplit('/').next().unwrap_or_default();
    label(&format!("{file_name}+{start:#x}").into())
}

/// What was found in one source.
#[derive(Debug, Default)]
pub struct Findings {
    /// Sorted and distinct.
    pub offsets: Vec<u64>,
    /// The file address of each offset.
    pub addresses: Vec<u64>,
    /// One for each offset.
    pub functions: Vec<Option<Arc<Function>>>,
    /// By file address.
    pub lines: Map<u64, SourceLines>,
    /// By offset.
    pub code: Map<u64, Vec<Instruction>>,
    pub root: Option<Text>,
    pub build_id: Option<Text>,
}

impl Findings {
    /// Nothing is known yet of these offsets.
    pub fn of(mut offsets: Vec<u64>) -> Self {
        offsets.sort_unstable();
        offsets.dedup();
        Self {
            addresses: offsets.clone(),
            functions: vec![None; offsets.len()],
            offsets,
            ..Self::default()
        }
    }

    /// The file addresses of the offsets, and of the instructions.
    pub fn all_addresses(&self) -> Vec<u64> {
        let instructions = self.code.values().flatten();
        let listed = instructions.map(|instruction| instruction.file_address);
        self.addresses.iter().copied().chain(listed).collect()
    }

    pub fn set_lines(&mut self, lines: Map<u64, SourceLines>) {
        for instruction in self.code.values_mut().flatten() {
            let source = lines.get(&instruction.file_address);
            instruction.line = source.and_then(|source| source.lines.first().cloned());
        }
        self.lines = lines;
    }
}

/// One module's part of the findings. An offset that was not asked for, or not answered in time, has no function.
#[derive(Clone, Debug)]
pub struct ModuleNames {
    pub(super) module: Text,
    pub(super) findings: Arc<Findings>,
}

/// Two are equal if they are one answer under one path, as for the processes that map one file.
impl PartialEq for ModuleNames {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.findings, &other.findings) && self.module == other.module
    }
}

impl Eq for ModuleNames {}

impl Hash for ModuleNames {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.findings).hash(state);
    }
}

impl ModuleNames {
    /// The file address at which the function at an offset starts. It is far cheaper than [`Self::symbol`].
    pub fn function_start(&self, offset: u64) -> Option<u64> {
        let index = self.findings.offsets.binary_search(&offset).ok()?;
        Some(self.findings.functions[index].as_ref()?.range.0)
    }

    pub fn symbol(&self, offset: u64) -> Symbol {
        let findings = &*self.findings;
        let mut symbol = Symbol {
            file_address: offset,
            module: self.module.clone(),
            root: findings.root.clone(),
            build_id: findings.build_id.clone(),
            ..Symbol::default()
        };
        let Ok(index) = findings.offsets.binary_search(&offset) else {
            return symbol;
        };
        symbol.file_address = findings.addresses[index];
        if let Some(function) = &findings.functions[index] {
            let by_start = || name_by_start(&self.module, function.range.0);
            symbol.function = Some(function.name.clone().unwrap_or_else(by_start));
            symbol.mangled = function.mangled.clone();
            symbol.range = Some(function.range);
            if let Some(module) = &function.module {
                symbol.module = module.clone();
            }
        }
        if let Some(source) = findings.lines.get(&symbol.file_address) {
            symbol.lines = source.lines.clone();
            symbol.first_line = source.first_line;
        }
        symbol
    }

    /// What was disassembled from an offset on.
    pub fn listing(&self, offset: u64) -> &[Instruction] {
        self.findings.code.get(&offset).map_or(&[], Vec::as_slice)
    }
}

/// Why a source lost names or lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Deadline,
    LargeTable,
    ManyNames,
    LargeDwarf,
    ManyUnits,
    ManyLines,
    SlowDwarf,
    LargeUnwindTable,
    DamagedJitDump,
    Download,
    Panic,
}

impl Loss {
    /// The reason in `pmuscope_dropped_total`.
    pub fn reason(self) -> &'static str {
        match self {
            Self::Deadline | Self::SlowDwarf => "symbol_timeout",
            Self::LargeTable
            | Self::ManyNames
            | Self::LargeDwarf
            | Self::ManyUnits
            | Self::ManyLines
            | Self::LargeUnwindTable => "symbol_limit",
            Self::DamagedJitDump | Self::Panic => "symbol_failed",
            Self::Download => "download_failed",
        }
    }

    pub fn problem(self, file: &str) -> Problem {
        Problem::degraded(format!("{file} {}", self.cause()), self.remedy())
    }

    fn cause(self) -> &'static str {
        match self {
            Self::Deadline => "lacks names: it was not read in time",
            Self::LargeTable => "lacks names: its symbols do not fit in limits.symbol_memory",
            Self::ManyNames => {
                "lacks names: those sampled take more than its cgroup's share of limits.symbol_memory"
            }
            Self::LargeDwarf => {
                "has no lines: its DWARF is larger than limits.symbol_memory allows"
            }
            Self::ManyLines => {
                "lacks lines: those sampled take more than its cgroup's share of limits.symbol_memory"
            }
            Self::ManyUnits => "has no lines: its DWARF has more than 200,000 units",
            Self::SlowDwarf => "lacks lines: its DWARF was not read in time",
            Self::LargeUnwindTable => {
                "cuts stacks short: its unwind table does not fit in limits.symbol_memory"
            }
            Self::DamagedJitDump => "names nothing: it is damaged",
            Self::Download => "lacks names: its debug file could not be fetched from debuginfod",
            Self::Panic => "shows as [unknown]: reading it failed",
        }
    }

    fn remedy(self) -> &'static str {
        match self {
            Self::Deadline => "if this lasts, check the mount that it lies on",
            Self::SlowDwarf | Self::ManyUnits => "if this lasts, use `symbols: elf`",
            Self::DamagedJitDump => "have the JIT write a perf map instead",
            Self::Download => "see the log for the cause",
            Self::LargeTable
            | Self::ManyNames
            | Self::LargeDwarf
            | Self::ManyLines
            | Self::LargeUnwindTable => "raise the limit",
            Self::Panic => "report this as a bug, with the log",
        }
    }
}
