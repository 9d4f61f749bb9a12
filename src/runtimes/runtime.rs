//! What each language runtime implements: recognise a process, step over its frames, name them.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::memory::{Memory, as_pointer};
use crate::model::{Arch, Language, RuntimeFunction, Text};
use crate::symbols::Exports;
use crate::tasks::Location;
use crate::unwind::{Code, Frame, Frames, Stack, Step};

pub trait Runtime: Sync {
    fn language(&self) -> Language;

    /// Whether a shared library of this name may hold it. A process's own program is looked at whatever its name.
    fn is_library(&self, file_name: &OsStr) -> bool;

    /// How the names of its processes usually begin.
    fn usual_name(&self) -> &'static str;

    fn is_in(&self, exports: &Exports) -> bool;

    /// Its version, if the file tells it.
    fn version(&self, exports: &Exports) -> Option<Text>;

    /// Learns the layouts of one process.
    fn open(&self, file: &RuntimeFile, memory: &mut Memory) -> Result<Box<dyn Reader>, Refusal>;
}

/// The file that holds a runtime, as one process has it mapped.
pub struct RuntimeFile<'a> {
    pub arch: Arch,
    pub path: PathBuf,
    pub exports: &'a Exports,
    /// What to add to an address of the file to get the process's.
    pub bias: u64,
}

impl RuntimeFile<'_> {
    pub fn address(&self, symbol: &str) -> Option<u64> {
        let export = self.exports.get(symbol)?;
        as_pointer(export.addresses.start.wrapping_add(self.bias))
    }

    pub fn in_process(&self, addresses: &Range<u64>) -> Range<u64> {
        addresses.start.wrapping_add(self.bias)..addresses.end.wrapping_add(self.bias)
    }
}

/// Why a process has no reader.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Its runtime has yet to start, or its memory could not be read. It is tried again.
    Unreadable,
    /// With what the runtime is, or lacks.
    Unsupported(String),
}

/// A runtime's function, and where it is in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFrame {
    pub function: Arc<RuntimeFunction>,
    pub line: Option<u32>,
}

/// The walk of one sample's stack.
pub struct Walk<'a, 'b> {
    pub stack: &'a Stack<'a>,
    pub frames: &'a mut Frames<'b>,
}

impl Walk<'_, '_> {
    pub fn push(&mut self, frame: &SourceFrame, memory: &mut Memory) {
        let Frames { tasks, origin, .. } = self.frames;
        let location = match memory.judge(&frame.function) {
            Some(certainty) => {
                tasks.locate_function(*origin, &frame.function, frame.line, certainty)
            }
            None => Location::UNKNOWN_FUNCTION,
        };
        self.frames.locations.push(location);
    }
}

/// Reads the frames of one process. A method gives `None` if the memory was not what it should be.
pub trait Reader {
    fn version(&self) -> Text;

    /// Comes before a sample's first frame.
    fn begin(&mut self) {}

    /// Is offered each frame, the innermost first. It adds the functions of one that is its own, and makes it its
    /// caller's. On failure it leaves the frame as it was.
    fn step(
        &mut self,
        frame: &mut Frame,
        code: Code,
        walk: &mut Walk,
        memory: &mut Memory,
    ) -> Option<Step>;

    /// Comes after the last frame, and may rewrite the stack.
    fn finish(&mut self, _walk: &mut Walk, _memory: &mut Memory) -> Option<()> {
        Some(())
    }

    /// The memory that its caches take.
    fn bytes(&self) -> usize;

    /// Empties its caches.
    fn forget(&mut self);
}
