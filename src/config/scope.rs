//! The settings with which a group or session narrows itself.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::list::{OneOrMany, word_globs};
use super::read::text_settings;
use crate::model::Pid;
use crate::syntax::{CpuList, NameGlob, PathGlob};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];
/// The bytes of a process name that the kernel keeps.
const COMM_LEN: usize = 15;

/// Applies a group or session only on matching hosts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct When {
    /// `x86_64` or `aarch64`; `amd64` and `arm64` are the same.
    #[serde(deserialize_with = "word_globs")]
    pub arch: OneOrMany<NameGlob>,
    /// A part of the `cpu_model` label of `pmuscope_host_info`, in any letter case.
    pub cpu_model: OneOrMany<NameGlob>,
}

fn matches_arch(pattern: &NameGlob, arch: &str) -> bool {
    let pattern = pattern.as_str().to_lowercase();
    let pattern = pattern
        .replace("amd64", "x86_64")
        .replace("arm64", "aarch64");
    NameGlob::new(&pattern).matches(arch)
}

fn matches_cpu_model(pattern: &NameGlob, cpu_model: &str) -> bool {
    let anywhere = format!("*{}*", pattern.as_str().to_lowercase());
    NameGlob::new(&anywhere).matches(&cpu_model.to_lowercase())
}

impl When {
    pub fn holds(&self, arch: &str, cpu_model: &str) -> bool {
        let arch_fits =
            self.arch.is_empty() || self.arch.iter().any(|glob| matches_arch(glob, arch));
        let model_fits = self.cpu_model.is_empty()
            || self
                .cpu_model
                .iter()
                .any(|glob| matches_cpu_model(glob, cpu_model));
        arch_fits && model_fits
    }

    /// The patterns that match no architecture on which the agent runs.
    pub(super) fn unknown_architectures(&self) -> impl Iterator<Item = &NameGlob> {
        let is_known = |glob| ARCHITECTURES.iter().any(|arch| matches_arch(glob, arch));
        self.arch.iter().filter(move |glob| !is_known(*glob))
    }
}

/// A process id, or a pattern for process names.
#[derive(Clone, Debug, PartialEq)]
pub enum Process {
    Pid(Pid),
    Name(NameGlob),
}

impl Process {
    /// A name that is longer than the kernel keeps matches by its start.
    pub fn matches(&self, pid: Pid, name: &str) -> bool {
        match self {
            Self::Pid(chosen) => *chosen == pid,
            Self::Name(glob) => {
                glob.matches(name) || (name.len() == COMM_LEN && glob.as_str().starts_with(name))
            }
        }
    }
}

impl FromStr for Process {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(pid) => Ok(Self::Pid(pid)),
            Err(_) => text.parse().map(Self::Name),
        }
    }
}

text_settings!(Process: {"type": ["string", "integer"]});

/// The narrowing keys of one group or session.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Scope {
    pub cgroups: Option<Vec<PathGlob>>,
    pub cpus: Option<CpuList>,
    pub processes: Vec<Process>,
}

impl Scope {
    pub(super) fn new(
        cgroups: Option<&OneOrMany<PathGlob>>,
        cpus: Option<&OneOrMany<CpuList>>,
        processes: &[Process],
    ) -> Self {
        Self {
            cgroups: cgroups.map(|globs| globs.to_vec()),
            cpus: cpus.map(|lists| CpuList(lists.iter().flat_map(CpuList::iter).collect())),
            processes: processes.to_vec(),
        }
    }
}
