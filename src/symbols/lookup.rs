//! What a worker is asked of one source, and its answer, which all the modules of that source share.

use std::sync::Arc;
use std::time::Instant;

use super::budget::{Pool, Reservation};
use super::demangle::demangle;
use super::{Instruction, ModuleNames, ModuleRequest, RecordedKernel, Return, Symbol, label};
use crate::model::{Line, Map, Text};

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
    pub return_rules: bool,
    pub recorded_kernel: Option<RecordedKernel>,
    /// When to stop, so that what was found by then still comes in time.
    pub until: Instant,
    pub answer_memory: Arc<Pool>,
}

#[derive(Debug)]
pub struct Function {
    pub name: Text,
    pub mangled: Text,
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

    pub fn function(&self, symbol: &Text, range: (u64, u64)) -> Option<Function> {
        self.memory
            .take(size_of::<Function>() + ALLOCATION_OVERHEAD)?;
        let mangled = self.text(symbol)?;
        let demangled = demangle(symbol);
        let name = if demangled == *symbol {
            mangled.clone()
        } else {
            self.text(&demangled)?
        };
        Some(Function {
            name,
            mangled,
            range,
            module: None,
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

/// What was found in one source.
#[derive(Debug, Default)]
pub struct Findings {
    /// Sorted and distinct.
    pub offsets: Vec<u64>,
    /// The file address of each offset.
    pub addresses: Vec<u64>,
    /// One for each offset.
    pub functions: Vec<Option<Arc<Function>>>,
    /// One for each offset.
    pub returns: Option<Vec<Option<Return>>>,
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

    fn symbol(&self, module: &Text, offset: u64) -> Symbol {
        let mut symbol = Symbol {
            file_address: offset,
            module: module.clone(),
            root: self.root.clone(),
            build_id: self.build_id.clone(),
            ..Symbol::default()
        };
        let Ok(index) = self.offsets.binary_search(&offset) else {
            return symbol;
        };
        symbol.file_address = self.addresses[index];
        if let Some(function) = &self.functions[index] {
            symbol.function = Some(function.name.clone());
            symbol.mangled = Some(function.mangled.clone());
            symbol.range = Some(function.range);
            if let Some(module) = &function.module {
                symbol.module = module.clone();
            }
        }
        if let Some(source) = self.lines.get(&symbol.file_address) {
            symbol.lines = source.lines.clone();
            symbol.first_line = source.first_line;
        }
        symbol
    }

    /// One module's part of the findings.
    pub fn names(&self, asked: &ModuleRequest) -> ModuleNames {
        let module = asked.module.name();
        let symbol = |offset: &u64| self.symbol(&module, *offset);
        let instruction = |offset| Some(self.code.get(offset)?.first()?.text.as_str().into());
        let rules = self.returns.as_ref();
        let returns = rules.filter(|_| asked.module.is_c_library()).map(|rules| {
            let rule = |offset| rules[self.offsets.binary_search(offset).ok()?];
            asked.offsets.iter().map(rule).collect()
        });
        ModuleNames {
            symbols: asked.offsets.iter().map(symbol).collect(),
            instructions: asked.disassemble.iter().map(instruction).collect(),
            returns,
        }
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
            | Self::ManyLines => "symbol_limit",
            Self::Panic => "symbol_failed",
        }
    }

    /// What follows the file's name in a problem.
    pub fn cause(self) -> &'static str {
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
            Self::Panic => "shows as [unknown]: reading it failed",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Deadline => "if this lasts, check the mount that it lies on",
            Self::SlowDwarf | Self::ManyUnits => "if this lasts, use `symbols: elf`",
            Self::LargeTable | Self::ManyNames | Self::LargeDwarf | Self::ManyLines => {
                "raise the limit"
            }
            Self::Panic => "report this as a bug, with the log",
        }
    }
}
