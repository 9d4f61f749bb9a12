//! The job that finds a file's functions by name, with the places to probe them. It runs on a worker.

use std::fs::File;
use std::sync::Arc;

use super::budget::Account;
use super::demangle::demangle;
use super::elf::{Elf, offset_of};
use super::image::Image;
use super::lookup::Loss;
use super::open::{self, OpenFile, Opening};
use super::probe_plan::{Role, plan_probes};
use super::probe_sites::{Sites, find_sites};
use super::settings::Context;
use super::symtab::Functions;
use super::table::Entry;
use super::{ModuleKey, label};
use crate::model::{Problem, Text};
use crate::syntax::NameGlob;

/// A session times at most so many functions.
pub const MAX_PROBED_FUNCTIONS: usize = 32;
const UNREADABLE: &str = "its code is too large, or cannot be read";

pub struct FoundFunction {
    pub name: Text,
    /// The places of the patterns that match it.
    pub patterns: Vec<usize>,
    pub is_go: bool,
    /// In the order in which they are to be opened, or why it cannot be timed.
    pub probes: Result<Vec<FileProbe>, &'static str>,
}

pub struct FileProbe {
    pub offset: u64,
    pub roles: Vec<Role>,
}

/// A file with some matching functions.
pub struct ProbeFile {
    pub file: File,
    /// The search ends with the first one past the limit.
    pub functions: Vec<FoundFunction>,
}

pub type ProbeAnswer = Result<Option<ProbeFile>, Problem>;

pub struct ProbeRequest<'a> {
    pub key: &'a ModuleKey,
    pub account: Account,
    pub patterns: Arc<[NameGlob]>,
}

fn sites_of(
    image: &Image,
    functions: &Functions,
    entry: &Entry,
    is_go: bool,
) -> Result<Sites, &'static str> {
    let start = offset_of(&functions.segments, entry.start);
    let code = start.and_then(|start| image.read(start, entry.size.into()));
    find_sites(functions.arch, &code.ok_or(UNREADABLE)?, is_go)
}

fn probes_for(
    image: &Image,
    functions: &Functions,
    entry: &Entry,
    is_go: bool,
) -> Result<Vec<FileProbe>, &'static str> {
    let sites_at = |address| {
        let callee = functions.table.entry(address)?;
        (callee.start == address).then(|| sites_of(image, functions, callee, is_go))
    };
    let sites = sites_of(image, functions, entry, is_go)?;
    let mut probes = Vec::new();
    for probe in plan_probes(entry.start, &sites, &sites_at)? {
        probes.push(FileProbe {
            offset: offset_of(&functions.segments, probe.address).ok_or(UNREADABLE)?,
            roles: probe.roles,
        });
    }
    Ok(probes)
}

impl ProbeRequest<'_> {
    /// A pattern need not spell out a C++ function's parameters. Stubs and the cold parts of functions never match.
    fn matching_patterns(&self, symbol: &str, name: &str) -> Vec<usize> {
        if symbol.ends_with("@plt") || symbol.contains(".cold") {
            return Vec::new();
        }
        let spellings = [
            name,
            name.split_once('(').map_or(name, |(bare, _)| bare),
            symbol,
        ];
        let matches_any = |place: &usize| {
            let pattern = &self.patterns[*place];
            spellings.iter().any(|spelling| pattern.matches(spelling))
        };
        (0..self.patterns.len()).filter(matches_any).collect()
    }

    /// `candidates` are open files, one of which may be the one.
    pub fn find(&self, context: &Context, candidates: &[OpenFile]) -> ProbeAnswer {
        let image = match open::open(context, self.key, self.account, candidates) {
            Opening::Found {
                file: Some(OpenFile::Elf(image)),
                ..
            } => image,
            Opening::Failed(problem) => return Err(problem),
            _ => return Ok(None),
        };
        let memory = context.working_memory.reservation(self.account);
        let Some((table, elf)) =
            Functions::load(&image, context, &memory).zip(Elf::parse(&image, &memory))
        else {
            return Ok(None);
        };
        if memory.shortage().is_some() {
            return Err(Loss::LargeTable.problem(&self.key.description()));
        }
        let has_go = elf.section(".go.buildinfo").is_some();
        let mut functions = Vec::new();
        for entry in table.table.entries.iter().filter(|entry| entry.has_name()) {
            let Some(symbol) = table.table.name(entry, Some(&image)) else {
                continue;
            };
            let name = demangle(&symbol);
            let patterns = self.matching_patterns(&symbol, &name);
            if !patterns.is_empty() {
                let is_go = has_go && name.contains('.');
                let probes = probes_for(&image, &table, entry, is_go);
                functions.push(FoundFunction {
                    name: label(&name),
                    patterns,
                    is_go,
                    probes,
                });
            }
            if functions.len() > MAX_PROBED_FUNCTIONS {
                break;
            }
        }
        let is_wanted = !functions.is_empty() && image.verify().is_some();
        let file = image.duplicate_file().filter(|_| is_wanted);
        Ok(file.map(|file| ProbeFile { file, functions }))
    }
}
