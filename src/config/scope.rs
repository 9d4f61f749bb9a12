//! The settings with which a group or session narrows itself.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::value::{OneOrMany, text_settings};
use crate::model::Pid;
use crate::syntax::{CpuList, NameGlob, PathGlob};

/// Applies a group or session only on matching hosts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct When {
    /// `x86_64` or `aarch64`; `amd64` and `arm64` are the same.
    pub arch: OneOrMany<NameGlob>,
    /// A part of the `cpu_model` label of `pmuscope_host_info`, in any letter case.
    pub cpu_model: OneOrMany<NameGlob>,
}

impl When {
    pub fn holds(&self, arch: &str, cpu_model: &str) -> bool {
        let any = |globs: &[NameGlob], matches: &dyn Fn(String) -> bool| {
            globs.is_empty()
                || globs
                    .iter()
                    .any(|glob| matches(glob.as_str().to_lowercase()))
        };
        any(&self.arch, &|glob| {
            NameGlob::new(&glob.replace("amd64", "x86_64").replace("arm64", "aarch64"))
                .matches(arch)
        }) && any(&self.cpu_model, &|glob| {
            NameGlob::new(&format!("*{glob}*")).matches(&cpu_model.to_lowercase())
        })
    }
}

/// A process id, or a pattern for process names.
#[derive(Clone, Debug, PartialEq)]
pub enum Process {
    Pid(Pid),
    Name(NameGlob),
}

impl Process {
    /// The kernel keeps 15 bytes of a name, so a longer one matches by those.
    pub fn matches(&self, pid: Pid, name: &str) -> bool {
        match self {
            Self::Pid(chosen) => *chosen == pid,
            Self::Name(glob) => {
                glob.matches(name) || (name.len() == 15 && glob.as_str().starts_with(name))
            }
        }
    }
}

impl FromStr for Process {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse()
            .map(Self::Pid)
            .or_else(|_| text.parse().map(Self::Name))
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
