//! `symbolize`: all that is known of some addresses.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::{Failure, Outcome};
use crate::config::{Config, SymbolDepth::Dwarf};
use crate::host::Host;
use crate::model::{Line, Pid, printable};
use crate::symbols::{Instruction, ModuleKey, OpenModule, Settings, Symbol, Symbolizer};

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
    /// A config file, for its debug_dirs
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// In hexadecimal, with or without 0x
    #[arg(required = true, value_name = "ADDR", value_parser = |text: &str| u64::from_str_radix(text.to_lowercase().trim_start_matches("0x"), 16))]
    addresses: Vec<u64>,
}

struct Answer {
    address: u64,
    symbol: Symbol,
    code: Vec<Instruction>,
}

/// A module, and the addresses in it with what its tables know them by.
type Batch = (OpenModule, Vec<(u64, u64)>);

fn place(line: &Line) -> String {
    format!(
        "{}:{}",
        line.file.as_deref().unwrap_or("?"),
        line.line.map_or("?".into(), |line| line.to_string())
    )
}

impl Answer {
    fn json(&self) -> serde_json::Value {
        let (symbol, hex) = (&self.symbol, |number: u64| format!("{number:#x}"));
        let instruction = |one: &Instruction| {
            let line = one.line.clone().unwrap_or_default();
            serde_json::json!({"file_address": hex(one.file_address), "bytes": one.bytes, "text": one.text, "file": line.file, "line": line.line})
        };
        serde_json::json!({
            "address": hex(self.address),
            "file_address": hex(symbol.file_address),
            "module": symbol.module,
            "root": symbol.root,
            "build_id": symbol.build_id,
            "function": symbol.function,
            "mangled": symbol.mangled,
            "offset": symbol.offset(),
            "start": symbol.range.map(|range| hex(range.0)),
            "end": symbol.range.map(|range| hex(range.1)),
            "file": symbol.lines.first().map(|line| &line.file),
            "line": symbol.lines.first().map(|line| line.line),
            "first_line": symbol.first_line,
            "frames": symbol.lines,
            "instructions": self.code.iter().map(instruction).collect::<Vec<_>>(),
        })
    }

    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let symbol = &self.symbol;
        let name = symbol
            .function
            .as_ref()
            .zip(symbol.offset())
            .map_or("[unknown]".into(), |(name, offset)| {
                format!("{name}+{offset:#x}")
            });
        writeln!(out, "{:#x} {}", self.address, printable(&name))?;
        let mut fields = vec![
            ("module", Some(symbol.module.to_string())),
            ("file address", Some(format!("{:#x}", symbol.file_address))),
        ];
        fields.extend(
            [
                ("mangled", &symbol.mangled),
                ("root", &symbol.root),
                ("build id", &symbol.build_id),
            ]
            .map(|(key, text)| (key, text.as_deref().map(str::to_owned))),
        );
        fields.push((
            "range",
            symbol
                .range
                .map(|(start, end)| format!("{start:#x}..{end:#x}")),
        ));
        fields.push(("first line", symbol.first_line.map(|line| line.to_string())));
        for (index, line) in symbol.lines.iter().enumerate() {
            fields.push((
                if index == 0 { "source" } else { "inlined at" },
                Some(format!(
                    "{} in {}",
                    place(line),
                    line.function.as_deref().unwrap_or("?")
                )),
            ));
        }
        fields
            .into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .try_for_each(|(key, value)| writeln!(out, "  {key:<13} {}", printable(&value)))?;
        let mut shown = None;
        for one in &self.code {
            if let Some(line) = one
                .line
                .as_ref()
                .map(place)
                .filter(|line| shown.replace(line.clone()).as_ref() != Some(line))
            {
                writeln!(out, "  {}", printable(&line))?;
            }
            writeln!(
                out,
                "  {} {:#x}  {:<22} {}",
                if one.file_address == symbol.file_address {
                    "=>"
                } else {
                    "  "
                },
                one.file_address,
                one.bytes,
                one.text
            )?;
        }
        Ok(())
    }
}

impl Symbolize {
    fn batches(&self, host: &Host, symbolizer: &mut Symbolizer) -> Result<Vec<Batch>, String> {
        let mut addresses = self.addresses.clone();
        addresses.sort_unstable();
        let same = || {
            addresses
                .iter()
                .map(|address| (*address, *address))
                .collect()
        };
        let pid = match (&self.target.elf, self.target.pid) {
            (Some(path), _) => {
                return Ok(vec![(
                    symbolizer
                        .open_file(path)
                        .map_err(|error| format!("{}: {error}", path.display()))?,
                    same(),
                )]);
            }
            (None, None) => return Ok(vec![(symbolizer.open(&ModuleKey::Kernel, Dwarf), same())]),
            (None, Some(pid)) => pid,
        };
        let mappings = host
            .mappings(pid)
            .map_err(|error| format!("process {pid}: {error}"))?;
        let holder = |address: &u64| {
            mappings
                .iter()
                .find(|mapping| (mapping.start..mapping.end).contains(address))
        };
        let batch = |addresses: &[u64]| {
            let (place, shift) = match holder(&addresses[0]) {
                Some(mapping) if mapping.is_anonymous() => (ModuleKey::Jit(pid), 0),
                Some(mapping) => (
                    ModuleKey::File {
                        mapping: Arc::new(mapping.clone()),
                        lineage: vec![pid],
                    },
                    mapping.offset.wrapping_sub(mapping.start),
                ),
                None if addresses[0] >> 63 == 1 => (ModuleKey::Kernel, 0),
                None => (ModuleKey::Opaque("[unmapped]".into()), 0),
            };
            (
                symbolizer.open(&place, Dwarf),
                addresses
                    .iter()
                    .map(|address| (*address, address.wrapping_add(shift)))
                    .collect(),
            )
        };
        Ok(addresses
            .chunk_by(|a, b| holder(a) == holder(b) && a >> 63 == b >> 63)
            .map(batch)
            .collect())
    }

    fn code(symbolizer: &mut Symbolizer, module: &OpenModule, symbol: &Symbol) -> Vec<Instruction> {
        let mut code = symbol
            .range
            .and_then(|range| symbolizer.disassemble(module, range, usize::MAX))
            .unwrap_or_default();
        let symbols = symbolizer.lookup_addresses(
            module,
            &code.iter().map(|one| one.file_address).collect::<Vec<_>>(),
            Dwarf,
        );
        code.iter_mut()
            .zip(symbols)
            .for_each(|(one, symbol)| one.line = symbol.lines.into_iter().next());
        if code.is_empty() {
            tracing::warn!(
                "no instructions at {:#x}: only functions in x86-64 and arm64 files are disassembled",
                symbol.file_address
            );
        }
        code
    }

    pub fn run(self, out: &mut impl Write) -> Outcome {
        let (config, host) = (
            Config::load(self.config.as_deref()).map_err(Failure::Input)?,
            Arc::new(Host::under("/".as_ref())),
        );
        let mut symbolizer = Symbolizer::new(
            host.clone(),
            Settings {
                memory: MEMORY,
                ..Settings::live(&config)
            },
        );
        let mut answers = std::collections::BTreeMap::new();
        for (module, pairs) in self
            .batches(&host, &mut symbolizer)
            .map_err(Failure::Input)?
        {
            let keys: Vec<_> = pairs.iter().map(|pair| pair.1).collect();
            let symbols = if self.target.elf.is_some() {
                symbolizer.lookup_addresses(&module, &keys, Dwarf)
            } else {
                symbolizer.lookup(&module, &keys, Dwarf)
            };
            for ((address, _), symbol) in pairs.into_iter().zip(symbols) {
                let code = if self.asm {
                    Self::code(&mut symbolizer, &module, &symbol)
                } else {
                    Vec::new()
                };
                answers.insert(
                    address,
                    Answer {
                        address,
                        symbol,
                        code,
                    },
                );
            }
        }
        symbolizer
            .take_problems()
            .iter()
            .for_each(|problem| tracing::warn!("{problem}"));
        let mut answers = self
            .addresses
            .iter()
            .filter_map(|address| answers.get(address));
        if self.json {
            return Ok(writeln!(
                out,
                "{:#}",
                answers.map(Answer::json).collect::<serde_json::Value>()
            )?);
        }
        Ok(answers.try_for_each(|answer| answer.write(out))?)
    }
}
