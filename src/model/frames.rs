//! The distinct functions and frames of a run.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::{FinishedRun, Frame, FrameKind, Function, Map, Text};

/// What makes two frames the same. So the processes that map one file share its frames.
#[derive(PartialEq, Eq, Hash)]
struct FrameKey {
    function: u32,
    address: u64,
    offset: Option<u64>,
    path: Option<Text>,
    build_id: Option<Text>,
    /// A runtime's functions have no file that is mapped, and those of two source files may have one name.
    source_file: Option<Text>,
}

#[derive(Default)]
pub struct FrameTable {
    functions: IndexSet<Function, RandomState>,
    frames: Vec<Frame>,
    indexes: Map<FrameKey, u32>,
}

impl FrameTable {
    /// Returns the function's index.
    pub fn add_function(&mut self, function: Function) -> u32 {
        self.functions.insert_full(function).0 as u32
    }

    /// Returns the frame's index.
    pub fn add_frame(&mut self, frame: Frame) -> u32 {
        let key = FrameKey {
            function: frame.function,
            address: frame.address,
            offset: frame.offset,
            path: frame.path.clone(),
            build_id: frame.build_id.clone(),
            source_file: match (frame.kind, frame.lines.first()) {
                (FrameKind::Runtime, Some(line)) => line.file.clone(),
                _ => None,
            },
        };
        let next = self.frames.len() as u32;
        let index = *self.indexes.entry(key).or_insert(next);
        match self.frames.get_mut(index as usize) {
            Some(known) if known.instruction.is_none() => known.instruction = frame.instruction,
            Some(_) => {}
            None => self.frames.push(frame),
        }
        index
    }

    pub fn frame_count(&self) -> usize {
        self.frames.len()
    }

    pub fn frame(&self, index: u32) -> &Frame {
        &self.frames[index as usize]
    }

    pub fn function_of(&self, frame: u32) -> &Function {
        &self.functions[self.frame(frame).function as usize]
    }

    pub fn into_lists(self) -> (Arc<[Function]>, Arc<[Frame]>) {
        drop(self.indexes);
        (self.functions.into_iter().collect(), self.frames.into())
    }

    pub fn move_into(self, run: &mut FinishedRun) {
        (run.functions, run.frames) = self.into_lists();
    }
}
