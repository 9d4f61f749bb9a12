//! The distinct functions and frames of a run.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::{FinishedRun, Frame, Function, Map, Text};

/// Where a frame's code is from.
#[derive(PartialEq, Eq, Hash)]
struct CodeFile {
    path: Option<Text>,
    build_id: Option<Text>,
    /// See [`Frame::runtime_source`].
    source: Option<Text>,
}

/// What makes two frames the same. So the processes that map one file share its frames.
#[derive(PartialEq, Eq, Hash)]
struct FrameKey {
    function: u32,
    /// An index into [`FrameTable::files`].
    file: u32,
    address: u64,
    offset: Option<u64>,
}

#[derive(Default)]
pub struct FrameTable {
    functions: IndexSet<Function, RandomState>,
    files: IndexSet<CodeFile, RandomState>,
    last_file: usize,
    frames: Vec<Frame>,
    indexes: Map<FrameKey, u32>,
}

impl FrameTable {
    /// Makes room for so many more frames.
    pub fn reserve(&mut self, frames: usize) {
        self.frames.reserve(frames);
        self.indexes.reserve(frames);
    }

    /// Returns the function's index.
    pub fn add_function(&mut self, function: Function) -> u32 {
        self.functions.insert_full(function).0 as u32
    }

    fn add_file(&mut self, frame: &Frame) -> u32 {
        let source = frame.runtime_source();
        // The frames of a file often follow each other.
        let is_last = self.files.get_index(self.last_file).is_some_and(|last| {
            last.path == frame.path
                && last.build_id == frame.build_id
                && last.source.as_ref() == source
        });
        if !is_last {
            (self.last_file, _) = self.files.insert_full(CodeFile {
                path: frame.path.clone(),
                build_id: frame.build_id.clone(),
                source: source.cloned(),
            });
        }
        self.last_file as u32
    }

    /// Returns the frame's index.
    pub fn add_frame(&mut self, frame: Frame) -> u32 {
        let key = FrameKey {
            function: frame.function,
            file: self.add_file(&frame),
            address: frame.address,
            offset: frame.offset,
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
