//! What a language runtime needs of the tasks: which program a process runs, and locations for its functions.

use std::sync::Arc;

use super::{Location, ModuleId, Origin, Tables, Tasks};
use crate::model::{Mapping, Pid, RuntimeFunction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program {
    /// A new process gets a new one, and so does one that has made an exec or may have made one unseen.
    pub id: u64,
    /// It changes when the process maps a file.
    pub files_mapped: u32,
}

/// Whether a function that was read after a sample is sure to be the one that was sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Certainty {
    Sure,
    InDoubt,
}

/// A location whose function was read from a language runtime, and so has its name already.
pub struct RuntimeFrame {
    pub location: Location,
    pub function: Arc<RuntimeFunction>,
    pub line: Option<u32>,
    pub certainty: Certainty,
}

/// Such a location's offset has the line, above that a bit for doubt, and then the function's number.
const DOUBT_SHIFT: u32 = 32;
const NUMBER_SHIFT: u32 = 33;

impl Tasks {
    #[inline]
    pub fn program(&mut self, pid: Pid) -> Program {
        self.read_mappings_if_unread(pid);
        self.last_program += 1;
        let unused_id = self.last_program;
        let process = self.process(pid);
        Program {
            id: *process.program.get_or_insert(unused_id),
            files_mapped: process.space.files_mapped,
        }
    }

    /// Whether a process has become no other program, as far as its records tell.
    pub fn still_runs(&self, pid: Pid, program: Program) -> bool {
        let process = self.processes.get(&pid);
        process.is_some_and(|process| process.program == Some(program.id))
    }

    pub fn mapped_files(&self, pid: Pid) -> impl Iterator<Item = &Arc<Mapping>> + Clone {
        let process = self.processes.get(&pid).into_iter();
        process.flat_map(|process| process.space.files())
    }

    pub fn locate_function(
        &mut self,
        origin: Origin,
        function: &Arc<RuntimeFunction>,
        line: Option<u32>,
        certainty: Certainty,
    ) -> Location {
        let Some(number) = self.tables.add_runtime_function(function, origin.owner) else {
            self.shortfall.dropped.add("address_limit", 1);
            return Location::UNKNOWN_FUNCTION;
        };
        let doubt = u64::from(certainty == Certainty::InDoubt);
        Location {
            module: ModuleId::RUNTIME,
            offset: (number as u64) << NUMBER_SHIFT
                | doubt << DOUBT_SHIFT
                | u64::from(line.unwrap_or(0)),
        }
    }
}

impl Tables {
    /// `None` for any location but that of a runtime's known function.
    pub fn runtime_frame(&self, location: Location) -> Option<RuntimeFrame> {
        if location.module != ModuleId::RUNTIME {
            return None;
        }
        let number = (location.offset >> NUMBER_SHIFT) as usize;
        Some(RuntimeFrame {
            location,
            function: self.runtime_functions.get_index(number)?.clone(),
            line: Some(location.offset as u32).filter(|line| *line != 0),
            certainty: match location.offset >> DOUBT_SHIFT & 1 {
                0 => Certainty::Sure,
                _ => Certainty::InDoubt,
            },
        })
    }
}
