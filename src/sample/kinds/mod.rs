//! The kinds of session. Each is one file that implements [`Kind`], and one line in [`KINDS`].

mod branch;
mod cpu;
mod false_sleeps;
mod function;
mod memory;
mod offcpu;
mod runqueue;
mod sched_switch;
mod syscall;
mod tscpu;

use std::io;
use std::path::Path;

use super::decoder::Sampler;
use super::naming::UnnamedRun;
use super::plan::{Plan, Setup};
use super::recording::{Recorded, RecordedSampler};
use crate::config::{Session, SessionKind};
use crate::model::{Attr, Problem};
use crate::tasks::Tasks;

/// An event of a recording goes to the first kind that takes it. `cpu` takes any, so it is the last.
pub const KINDS: &[&dyn Kind] = &[
    &runqueue::Runqueue,
    &offcpu::OffCpu,
    &syscall::Syscall,
    &memory::Memory,
    &branch::Branch,
    &function::Function,
    &tscpu::TsCpu,
    &cpu::Cpu,
];

/// What a kind needs of the pipeline.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// It names functions, so mappings are followed.
    pub code: bool,
    /// It pairs records. So its events are opened on every CPU, and it gets no sample from a time of lost records.
    pub every_record: bool,
}

pub trait Kind: Sync {
    /// Its word in the config.
    fn word(&self) -> SessionKind;

    fn needs(&self) -> Needs;

    /// Its events on this host, with their decoder.
    fn plan(&self, setup: &Setup) -> Result<Plan, Problem>;

    /// Improves on the general explanation of why one of its events did not open.
    fn explain(&self, _error: &io::Error, general: Problem) -> Problem {
        general
    }

    /// Finds the tracepoints that it reads together, if a recording has them.
    fn find_tracepoints(&self, _recorded: &Recorded) -> Option<RecordedSampler> {
        None
    }

    /// Takes one event of a recording, if it is of this kind.
    fn take_event(&self, _recorded: &Recorded, _attr: &Attr, _name: &str) -> Option<Sampler> {
        None
    }

    /// Reads a recording that is a folder, if this kind makes such.
    fn read_folder(
        &self,
        _path: &Path,
        _settings: &Session,
        _tasks: &mut Tasks,
        _run_memory: usize,
    ) -> Option<Result<UnnamedRun, String>> {
        None
    }
}

pub fn of(word: SessionKind) -> &'static dyn Kind {
    let kind = KINDS.iter().find(|kind| kind.word() == word);
    *kind.expect("every kind of the config is in KINDS")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_the_config_is_registered_once() {
        for word in SessionKind::ALL {
            let registered = KINDS.iter().filter(|kind| kind.word() == *word);
            assert_eq!(registered.count(), 1, "{}", word.word());
        }
    }
}
