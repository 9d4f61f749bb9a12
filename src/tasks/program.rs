//! What a language runtime needs of the tasks: which program a process runs, and locations for its functions.

use std::sync::Arc;

use super::{Location, Origin, Tasks};
use crate::model::{Mapping, Pid, RuntimeFunction};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Program {
    /// A new process gets a new one, and so does one that has made an exec or may have made one unseen.
    pub id: u64,
    /// It changes when the process maps a file.
    pub files_mapped: u32,
}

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
    ) -> Location {
        let location = self.tables.runtime_location(function, line, origin.owner);
        location.unwrap_or_else(|| {
            self.shortfall.dropped.add("address_limit", 1);
            Location::UNKNOWN_FUNCTION
        })
    }
}
