//! The functions of language runtimes, and the processes that run them.

use super::{Pid, Problem, State, Text};

/// A runtime whose functions are read from the memory of its processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Language {
    Jvm,
    Python,
    Node,
}

impl Language {
    pub const ALL: [Self; 3] = [Self::Jvm, Self::Python, Self::Node];

    pub fn word(self) -> &'static str {
        self.into()
    }

    /// The `module` label of its functions.
    pub fn module(self) -> Text {
        format!("[{}]", self.word()).into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeFunction {
    pub language: Language,
    pub name: Text,
    pub file: Option<Text>,
    pub first_line: Option<u32>,
}

impl RuntimeFunction {
    /// The memory that it takes, with its entry in a table.
    pub fn bytes(&self) -> usize {
        160 + self.name.len() + self.file.as_ref().map_or(0, |file| file.len())
    }
}

/// A process that was found to have a runtime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RuntimeProcess {
    pub pid: Pid,
    pub language: Language,
    pub version: Text,
    /// Why its functions cannot be read.
    pub problem: Option<Problem>,
}

impl RuntimeProcess {
    pub fn state(&self) -> State {
        self.problem.as_ref().map_or(State::Ok, |one| one.state)
    }
}
