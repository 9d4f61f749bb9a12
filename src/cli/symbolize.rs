//! `symbolize`: all that is known of some addresses.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::{Failure, Outcome};
use crate::config::{Config, SymbolDepth};
use crate::host::Host;
use crate::model::{Line, Mapping, Pid, printable};
use crate::symbols::{Instruction, ModuleKey, ModuleStore, Settings, Symbol};

/// One command may read far more DWARF than the agent should hold.
const MEMORY: usize = 2 << 30;

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Target {
    /// The addresses are in this process
    #[arg(long)]
    pid: Option<Pid>,
    /// The addresses are this file's own, as nm and addr2line spell them
    #[arg(long, value_name = "FILE")]
    elf: Option<PathBuf>,
    /// The addresses are the running kernel's
    #[arg(long)]
    kernel: bool,
}

#[derive(clap::Args)]
pub struct Symbolize {
    #[command(flatten)]
    target: Target,
    /// Print an array of objects
    #[arg(long)]
    json: bool,
    /// Disassemble each address's function, with source lines
    #[arg(long)]
    asm: bool,
    /// A config file, for its debug_dirs and debuginfod
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// In hexadecimal, with or without 0x
    #[arg(required = true, value_name = "ADDR", value_parser = parse_address)]
    addresses: Vec<u64>,
}

fn parse_address(text: &str) -> Result<u64, std::num::ParseIntError> {
    u64::from_str_radix(text.to_lowercase().trim_start_matches("0x"), 16)
}

struct Answer {
    address: u64,
    symbol: Symbol,
    code: Vec<Instruction>,
}

/// The addresses that lie in one module.
struct Batch {
    key: ModuleKey,
    addresses: Vec<u64>,
    /// What to add to an address to get its offset in the module.
    shift: u64,
}

fn hex(number: u64) -> String {
    format!("{number:#x}")
}

fn file_and_line(line: &Line) -> String {
    let file = line.file.as_deref().unwrap_or("?");
    match line.line {
        Some(number) => format!("{file}:{number}"),
        None => format!("{file}:?"),
    }
}

fn instruction_json(instruction: &Instruction) -> serde_json::Value {
    let line = instruction.line.clone().unwrap_or_default();
    serde_json::json!({
        "file_address": hex(instruction.file_address),
        "bytes": instruction.bytes,
        "text": instruction.text,
        "file": line.file,
        "line": line.line,
    })
}

impl Answer {
    fn json(&self) -> serde_json::Value {
        let symbol = &self.symbol;
        serde_json::json!({
            "address": hex(self.address),
            "file_address": hex(symbol.file_address),
            "module": symbol.module,
            "root": symbol.root,
            "build_id": symbol.build_id,
            "function": symbol.function,
            "mangled": symbol.mangled,
            "offset": symbol.offset(),
            "start": symbol.range.map(|(start, _)| hex(start)),
            "end": symbol.range.map(|(_, end)| hex(end)),
            "file": symbol.lines.first().map(|line| &line.file),
            "line": symbol.lines.first().map(|line| line.line),
            "first_line": symbol.first_line,
            "frames": symbol.lines,
            "instructions": self.code.iter().map(instruction_json).collect::<Vec<_>>(),
        })
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let name = match (&self.symbol.function, self.symbol.offset()) {
            (Some(function), Some(offset)) => format!("{function}+{offset:#x}"),
            _ => "[unknown]".into(),
        };
        writeln!(out, "{:#x} {}", self.address, printable(&name))?;
        self.write_fields(out)?;
        self.write_code(out)
    }

    fn write_fields(&self, out: &mut impl Write) -> io::Result<()> {
        let symbol = &self.symbol;
        let mut field = |key: &str, value: &str| writeln!(out, "  {key:<13} {}", printable(value));
        field("module", &symbol.module)?;
        field("file address", &hex(symbol.file_address))?;
        if let Some(mangled) = &symbol.mangled {
            field("mangled", mangled)?;
        }
        if let Some(root) = &symbol.root {
            field("root", root)?;
        }
        if let Some(build_id) = &symbol.build_id {
            field("build id", build_id)?;
        }
        if let Some((start, end)) = symbol.range {
            field("range", &format!("{start:#x}..{end:#x}"))?;
        }
        if let Some(line) = symbol.first_line {
            field("first line", &line.to_string())?;
        }
        for (index, line) in symbol.lines.iter().enumerate() {
            let key = if index == 0 { "source" } else { "inlined at" };
            let function = line.function.as_deref().unwrap_or("?");
            field(key, &format!("{} in {function}", file_and_line(line)))?;
        }
        Ok(())
    }

    fn write_code(&self, out: &mut impl Write) -> io::Result<()> {
        let mut last_heading = String::new();
        for instruction in &self.code {
            if let Some(heading) = instruction.line.as_ref().map(file_and_line)
                && heading != last_heading
            {
                writeln!(out, "  {}", printable(&heading))?;
                last_heading = heading;
            }
            let address = instruction.file_address;
            let is_asked = address == self.symbol.file_address;
            let marker = if is_asked { "=>" } else { "  " };
            let Instruction { bytes, text, .. } = instruction;
            writeln!(out, "  {marker} {address:#x}  {bytes:<22} {text}")?;
        }
        Ok(())
    }
}

/// Splits sorted addresses by the mapping that they lie in.
fn batches_in_process(pid: Pid, mappings: &[Mapping], addresses: &[u64]) -> Vec<Batch> {
    let is_kernel = |address: u64| address >> 63 == 1;
    let mapping_at = |address: u64| {
        let mut mappings = mappings.iter();
        mappings.find(|mapping| (mapping.start..mapping.end).contains(&address))
    };
    let in_one_module =
        |a: &u64, b: &u64| mapping_at(*a) == mapping_at(*b) && is_kernel(*a) == is_kernel(*b);
    let mut batches = Vec::new();
    for addresses in addresses.chunk_by(in_one_module) {
        let mut shift = 0;
        let key = match mapping_at(addresses[0]) {
            Some(mapping) if mapping.is_anonymous() => ModuleKey::Jit(pid),
            Some(mapping) => {
                shift = mapping.offset.wrapping_sub(mapping.start);
                ModuleKey::File {
                    mapping: Arc::new(mapping.clone()),
                    lineage: vec![pid],
                }
            }
            None if is_kernel(addresses[0]) => ModuleKey::Kernel,
            None => ModuleKey::Opaque("[unmapped]".into()),
        };
        batches.push(Batch {
            key,
            addresses: addresses.to_vec(),
            shift,
        });
    }
    batches
}

impl Symbolize {
    fn batches(&self, host: &Host) -> Result<Vec<Batch>, String> {
        let mut addresses = self.addresses.clone();
        addresses.sort_unstable();
        addresses.dedup();
        let key = match (&self.target.elf, self.target.pid) {
            // Like firmware, such a file is asked by its own addresses.
            (Some(path), _) => ModuleKey::Firmware(Some(path.clone())),
            (None, None) => ModuleKey::Kernel,
            (None, Some(pid)) => {
                let mappings = host
                    .mappings(pid)
                    .map_err(|error| format!("process {pid}: {error}"))?;
                return Ok(batches_in_process(pid, &mappings, &addresses));
            }
        };
        Ok(vec![Batch {
            key,
            addresses,
            shift: 0,
        }])
    }

    fn answers(
        &self,
        store: &ModuleStore,
        batches: Vec<Batch>,
    ) -> Result<BTreeMap<u64, Answer>, String> {
        let mut answers = BTreeMap::new();
        let mut problems = Vec::new();
        for batch in batches {
            let module = store.open(batch.key, None, SymbolDepth::Dwarf);
            let offset = |address: &u64| address.wrapping_add(batch.shift);
            let offsets: Vec<_> = batch.addresses.iter().map(offset).collect();
            let disassemble = if self.asm { &offsets[..] } else { &[] };
            let inspection = store.inspect(&module, &offsets, disassemble);
            for problem in inspection.problems {
                if self.target.elf.is_some() && !module.is_open() {
                    return Err(problem.cause);
                }
                if !problems.contains(&problem) {
                    tracing::warn!("{problem}");
                    problems.push(problem);
                }
            }
            let mut listings = inspection.listings.into_iter();
            for (address, symbol) in batch.addresses.into_iter().zip(inspection.symbols) {
                let code = listings.next().unwrap_or_default();
                if self.asm && code.is_empty() {
                    tracing::warn!(
                        "no instructions at {:#x}: only functions in x86-64 and arm64 files are disassembled",
                        symbol.file_address
                    );
                }
                let answer = Answer {
                    address,
                    symbol,
                    code,
                };
                answers.insert(address, answer);
            }
        }
        Ok(answers)
    }

    pub fn run(self, out: &mut impl Write) -> Outcome {
        let config = Config::load(self.config.as_deref()).map_err(Failure::Input)?;
        let host = Arc::new(Host::under("/".as_ref()));
        let batches = self.batches(&host).map_err(Failure::Input)?;
        let settings = Settings {
            memory: MEMORY,
            ..Settings::of_command(&config)
        };
        let store = ModuleStore::start(host, settings)?;
        let answers = self.answers(&store, batches).map_err(Failure::Input)?;
        let in_order = self.addresses.iter().map(|address| &answers[address]);
        if self.json {
            let array: serde_json::Value = in_order.map(Answer::json).collect();
            writeln!(out, "{array:#}")?;
        } else {
            for answer in in_order {
                answer.write(out)?;
            }
        }
        Ok(())
    }
}
