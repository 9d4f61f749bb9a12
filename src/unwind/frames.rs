//! The stack that a walk builds, and how a language runtime takes part in the walk.

use super::registers::Frame;
use super::step::Stack;
use crate::decode::record::CpuMode;
use crate::model::Mapping;
use crate::tasks::{Location, Origin, Tasks};

/// The stack of one sample, the innermost frame first.
pub struct Frames<'a> {
    pub tasks: &'a mut Tasks,
    pub origin: Origin,
    pub locations: &'a mut Vec<Location>,
}

impl Frames<'_> {
    #[inline]
    pub fn locate(&mut self, address: u64) -> Location {
        self.tasks.locate(self.origin, CpuMode::User, address)
    }

    /// The mapping of the file that a location is in.
    pub fn mapping(&self, location: Location) -> Option<&Mapping> {
        self.tasks.tables.module(location.module).key.mapping()
    }
}

/// What is known of the code that a frame is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code {
    pub location: Location,
    pub kind: CodeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeKind {
    /// No file holds it.
    Generated,
    /// It is in a file whose unwind table has nothing for it.
    Uncovered,
    Other,
}

/// What a runtime did with a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// It left it to the unwinder.
    Native,
    /// It has added its functions, and made it its caller's.
    Caller,
    /// It has added its functions, and cannot find its caller.
    Stuck,
}

impl Step {
    /// Goes on to a frame's caller, if that was found.
    pub fn to(frame: &mut Frame, caller: Option<Frame>) -> Self {
        let Some(caller) = caller else {
            return Self::Stuck;
        };
        *frame = caller;
        Self::Caller
    }
}

pub trait RuntimeFrames {
    fn step(&mut self, frame: &mut Frame, code: Code, stack: &Stack, frames: &mut Frames) -> Step;

    /// The walk has ended. A stack that stops short has its gap.
    fn finish(&mut self, stack: &Stack, frames: &mut Frames);
}
