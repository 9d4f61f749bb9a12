//! The job that reads a source's tables and looks addresses up in them. It runs on a worker, since any step may block.

mod jit;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use super::budget::{Account, Reservation, Shortage};
use super::debuginfod::Absence;
use super::disassembly::{Instruction, disassemble};
use super::dwarf;
use super::elf::{address_of, offset_of};
use super::image::{Image, Stamp};
use super::jitdump::JitDumpIndex;
use super::kallsyms::{self, Kallsyms};
use super::lookup::{Allowance, Detail, Findings, Function, Lookup, Loss, Pass};
use super::module::{ModuleKey, Source};
use super::open::{self, OpenFile, Opening};
use super::perf_map::PerfMapIndex;
use super::settings::Context;
use super::symtab::Functions;
use super::table::{Entry, Table};
use super::unwind_table::UnwindTable;
use crate::model::Problem;

const LONGEST_INSTRUCTION: u64 = 15;
const LONGEST_LISTING: u64 = 1 << 20;

/// What is kept of an ELF file.
pub struct ElfTables {
    /// `None` for a file that is not ELF.
    functions: Option<Functions>,
    /// The file as it was when the tables were read.
    stamp: Stamp,
    /// Why functions are missing, if some are.
    shortage: Option<Shortage>,
}

/// What is kept of a source between requests.
pub enum Tables {
    Kernel(Kallsyms),
    Elf(ElfTables),
    PerfMap(PerfMapIndex),
    JitDump(JitDumpIndex),
    Unwind(Arc<UnwindTable>),
}

impl Tables {
    pub fn bytes(&self) -> usize {
        match self {
            Self::Kernel(kallsyms) => kallsyms.bytes(),
            Self::Elf(tables) => tables.functions.as_ref().map_or(0, Functions::bytes),
            Self::PerfMap(index) => index.bytes(),
            Self::JitDump(index) => index.bytes(),
            Self::Unwind(table) => table.bytes(),
        }
    }
}

pub struct ReadJob {
    pub context: Arc<Context>,
    pub source: Source,
    pub account: Account,
    /// Some modules of the source, by which its file can be found again.
    pub keys: Vec<ModuleKey>,
    pub file: Option<OpenFile>,
    pub tables: Option<Tables>,
    /// Kernel code came or went since the kernel's tables were last used.
    pub kernel_changed: bool,
}

#[derive(Default)]
pub struct ReadResult {
    pub tables: Option<Tables>,
    /// The file, if the job had to open it again.
    pub reopened: Option<OpenFile>,
    pub findings: Findings,
    pub losses: Vec<Loss>,
    pub problem: Option<Problem>,
}

impl ReadJob {
    /// Only reads the tables, so that the file can be closed.
    pub fn preload(mut self) -> ReadResult {
        let memory = self.context.working_memory.reservation(self.account);
        let kept = self.tables.take();
        let Some(OpenFile::Elf(image)) = &self.file else {
            return ReadResult::default();
        };
        ReadResult {
            tables: self.elf_tables(kept, Some(image), &memory).map(Tables::Elf),
            ..ReadResult::default()
        }
    }

    pub fn run(mut self, mut lookup: Lookup) -> ReadResult {
        let kept = self.tables.take();
        let reopened = self.reopen();
        let mut reading = Reading {
            job: &self,
            memory: self.context.working_memory.reservation(self.account),
            allowance: Allowance {
                detail: lookup.detail,
                memory: lookup.answer_memory.reservation(self.account),
            },
            result: ReadResult {
                findings: Findings::of(std::mem::take(&mut lookup.offsets)),
                ..ReadResult::default()
            },
            lookup: &lookup,
        };
        match (self.source, reopened.as_ref().or(self.file.as_ref())) {
            (Source::Kernel, _) => reading.read_kernel(kept),
            (Source::JitDump(_), Some(OpenFile::Growing(file))) => {
                reading.read_jit_dump(kept, file)
            }
            (_, Some(OpenFile::Growing(file))) => reading.read_perf_map(kept, file),
            (_, Some(OpenFile::Elf(image))) => match lookup.pass {
                Pass::Names => reading.read_elf(kept, Some(image)),
                Pass::Lines => reading.read_lines(image),
            },
            (_, None) if lookup.pass == Pass::Lines => {}
            (_, None) => reading.read_elf(kept, None),
        }
        let mut result = reading.result;
        if lookup.pass == Pass::Names && reading.allowance.memory.shortage().is_some() {
            result.losses.push(Loss::ManyNames);
        }
        reading.allowance.memory.keep();
        result.reopened = reopened;
        result
    }

    /// Opens a file that was closed, or a perf map that is new. Only the very same source is taken.
    fn reopen(&self) -> Option<OpenFile> {
        if self.file.is_some() && !matches!(self.source, Source::PerfMap { .. }) {
            return None;
        }
        for key in &self.keys {
            let opening = open::open(&self.context, key, self.account, self.file.as_slice());
            if let Opening::Found { identity, file } = opening
                && identity.source == self.source
            {
                let is_held = |file: &OpenFile| self.file.iter().any(|held| held.is_clone_of(file));
                return file.filter(|file| !is_held(file));
            }
        }
        None
    }

    /// What has become of the debug file that debuginfod did not have when the tables were read.
    fn awaited_debug_file(&self, tables: &ElfTables) -> Option<Result<PathBuf, Absence>> {
        let build_id = tables.functions.as_ref()?.awaited_debug_file.as_ref()?;
        Some(self.context.debuginfod.as_ref()?.find(build_id))
    }

    /// The kept tables if they still hold, or else new ones. A file that is closed or overwritten has only the former.
    fn elf_tables(
        &self,
        kept: Option<Tables>,
        image: Option<&Image>,
        memory: &Reservation,
    ) -> Option<ElfTables> {
        let kept = match kept {
            Some(Tables::Elf(tables)) => Some(tables),
            _ => None,
        };
        let Some(stamp) = image.and_then(Image::verify) else {
            return kept;
        };
        let holds = |kept: &ElfTables| {
            kept.stamp == stamp
                && kept.shortage != Some(Shortage::Crowded)
                && !matches!(self.awaited_debug_file(kept), Some(Ok(_)))
        };
        if let Some(kept) = kept.filter(holds) {
            return Some(kept);
        }
        let functions = Functions::load(image?, &self.context, memory);
        image?.verify()?;
        let still_held = functions.as_ref().map_or(0, Functions::bytes);
        memory.give_back(memory.used().saturating_sub(still_held));
        Some(ElfTables {
            functions,
            stamp,
            shortage: memory.shortage(),
        })
    }
}

/// One job under way.
struct Reading<'a> {
    job: &'a ReadJob,
    lookup: &'a Lookup,
    /// For DWARF, or for new tables until they are handed to the cache.
    memory: Reservation,
    allowance: Allowance,
    result: ReadResult,
}

/// The function at each address. Neighbours in one function share it.
fn functions_at(
    table: &Table,
    addresses: impl Iterator<Item = Option<u64>>,
    mut describe: impl FnMut(&Entry) -> Option<Function>,
) -> Vec<Option<Arc<Function>>> {
    let mut functions = Vec::new();
    let mut last_entry = None;
    let mut last_function = None;
    for address in addresses {
        let entry = address.and_then(|address| table.entry(address));
        if entry != last_entry {
            last_entry = entry;
            last_function = entry.and_then(&mut describe).map(Arc::new);
        }
        functions.push(last_function.clone());
    }
    functions
}

/// The instructions in a range of file addresses.
fn instructions(
    image: &Image,
    functions: &Functions,
    (start, end): (u64, u64),
    most: usize,
) -> Option<Vec<Instruction>> {
    let offset = offset_of(&functions.segments, start)?;
    let in_file = image.size().checked_sub(offset)?;
    let len = end.checked_sub(start)?.min(LONGEST_LISTING).min(in_file);
    let code: Vec<u8> = image.pieces(offset, len, 1).flatten().collect();
    Some(
        disassemble(functions.arch, &code, start)
            .take(most)
            .collect(),
    )
}

impl Reading<'_> {
    fn read_kernel(&mut self, kept: Option<Tables>) {
        let host = &self.job.context.host;
        let recorded = self.lookup.recorded_kernel.as_ref();
        if recorded.is_some_and(|recorded| !kallsyms::is_running(host, recorded)) {
            self.result.problem = Some(kallsyms::another_kernel());
            return;
        }
        match self.current_kallsyms(kept) {
            Ok(Some(kallsyms)) => {
                match recorded.map_or(Some(0), |recorded| kallsyms.shift_from(recorded)) {
                    Some(shift) => self.name_in_kernel(&kallsyms, shift),
                    None => self.result.problem = Some(kallsyms::another_kernel()),
                }
                self.result.tables = Some(Tables::Kernel(kallsyms));
            }
            Ok(None) => self.result.losses.push(Loss::LargeTable),
            Err(problem) => self.result.problem = Some(problem),
        }
    }

    fn current_kallsyms(&self, kept: Option<Tables>) -> Result<Option<Kallsyms>, Problem> {
        let host = &self.job.context.host;
        if let Some(Tables::Kernel(mut kallsyms)) = kept {
            if self.job.kernel_changed {
                kallsyms.note_change();
            }
            let addresses = &self.result.findings.offsets;
            if kallsyms.is_current(host, addresses, self.lookup.kernel_unchanged_since) {
                return Ok(Some(kallsyms));
            }
        }
        Kallsyms::load(host, &self.memory)
    }

    fn name_in_kernel(&mut self, kallsyms: &Kallsyms, shift: u64) {
        let is_live = self.lookup.recorded_kernel.is_none();
        let running_address = |recorded: &u64| {
            let address = recorded.wrapping_add(shift);
            // Modules and BPF programs may have lain elsewhere when a recording was made.
            (is_live || kallsyms.text.contains(&address)).then_some(address)
        };
        let mut finder = kallsyms.finder();
        let mut describe = |address: u64| {
            let (row, range) = finder.find(address)?;
            let Some((name, module)) = row.split_once('\t') else {
                return self.allowance.function(&row, range);
            };
            Some(Function {
                module: Some(self.allowance.text(&module.into())?),
                ..self.allowance.function(&name.into(), range)?
            })
        };
        let findings = &mut self.result.findings;
        // Neighbours in one function share it.
        let mut last: Option<Arc<Function>> = None;
        let functions = findings.offsets.iter().map(|recorded| {
            let address = running_address(recorded)?;
            let holds_it = |last: &Arc<Function>| (last.range.0..last.range.1).contains(&address);
            last = last
                .take()
                .filter(holds_it)
                .or_else(|| describe(address).map(Arc::new));
            last.clone()
        });
        findings.functions = functions.collect();
        for (address, function) in findings.addresses.iter_mut().zip(&findings.functions) {
            if function.is_some() {
                *address = address.wrapping_add(shift);
            }
        }
    }

    fn read_elf(&mut self, kept: Option<Tables>, image: Option<&Image>) {
        let Some(tables) = self.job.elf_tables(kept, image, &self.memory) else {
            return;
        };
        if tables.shortage.is_some() {
            self.result.losses.push(Loss::LargeTable);
        }
        if self.job.awaited_debug_file(&tables) == Some(Err(Absence::Failed)) {
            self.result.losses.push(Loss::Download);
        }
        if let Some(functions) = &tables.functions {
            let image = image.filter(|image| image.verify().is_some());
            self.name_in_file(functions, image);
            if let Some(image) = image {
                self.add_code(functions, image);
                if image.verify().is_none() {
                    // It was overwritten meanwhile, so only what the tables hold themselves is true.
                    let offsets = std::mem::take(&mut self.result.findings.offsets);
                    self.result.findings = Findings::of(offsets);
                    self.name_in_file(functions, None);
                }
            }
        }
        self.result.tables = Some(Tables::Elf(tables));
    }

    fn name_in_file(&mut self, functions: &Functions, image: Option<&Image>) {
        let findings = &mut self.result.findings;
        findings.build_id = functions.build_id.clone();
        findings.root = image.and_then(|image| Some(image.root.as_ref()?.name.clone()));
        if let Source::Mapped(_) = self.job.source {
            for address in &mut findings.addresses {
                *address = address_of(&functions.segments, *address).unwrap_or(u64::MAX);
            }
        }
        let mut is_late = false;
        let describe = |entry: &Entry| {
            is_late = Instant::now() > self.lookup.until;
            if is_late || self.allowance.memory.shortage().is_some() {
                return None;
            }
            let range = (entry.start, entry.end());
            if !entry.has_name() {
                return self.allowance.unnamed_function(range);
            }
            let name = functions.table.name(entry, image)?;
            self.allowance.function(&name, range)
        };
        let addresses = findings.addresses.iter().copied().map(Some);
        findings.functions = functions_at(&functions.table, addresses, describe);
        if is_late {
            self.result.losses.push(Loss::Deadline);
        }
    }

    fn add_code(&mut self, functions: &Functions, image: &Image) {
        let findings = &mut self.result.findings;
        for offset in &self.lookup.disassemble {
            let Ok(index) = findings.offsets.binary_search(offset) else {
                continue;
            };
            let address = findings.addresses[index];
            let code = match (self.lookup.detail, &findings.functions[index]) {
                (Detail::Labels, _) => {
                    let range = (address, address.saturating_add(LONGEST_INSTRUCTION));
                    instructions(image, functions, range, 1)
                }
                (Detail::Whole, Some(function)) => {
                    instructions(image, functions, function.range, usize::MAX)
                }
                (Detail::Whole, None) => None,
            };
            findings.code.insert(*offset, code.unwrap_or_default());
        }
    }

    fn read_lines(&mut self, image: &Image) {
        let limits = dwarf::Limits {
            working_memory: &self.memory,
            answer: &self.allowance,
            until: self.lookup.until,
        };
        let addresses = self.result.findings.addresses.clone();
        let found = dwarf::find_lines(image, &self.job.context, addresses, &limits);
        if image.verify().is_some() {
            self.result.findings.lines = found.lines;
            self.result.losses.extend(found.loss);
        }
    }
}
