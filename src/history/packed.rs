//! A run's stacks in the form in which they are compressed. What many of them share is there once.

use std::hash::Hash;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::{Deserialize, Serialize};

use crate::model::{
    BlockReason, ContendedLine, FinishedRun, Frame, FrameKind, Function, Line, OwnerId,
    SampleOwner, SparseWaits, StackSamples, Text, Thread, Weights,
};

/// A [`Frame`], with indexes into [`PackedStacks::texts`].
#[derive(Serialize, Deserialize)]
struct PackedFrame {
    kind: FrameKind,
    function: u32,
    address: u64,
    offset: Option<u64>,
    mangled: Option<u32>,
    path: Option<u32>,
    build_id: Option<u32>,
    first_line: Option<u32>,
    lines: Vec<Line>,
    instruction: Option<Text>,
}

/// A [`StackSamples`], with indexes into [`PackedStacks::threads`] and [`PackedStacks::stacks`].
#[derive(Serialize, Deserialize)]
struct PackedSamples {
    owner: OwnerId,
    thread: Option<u32>,
    stack: u32,
    /// `None` is the innermost frame.
    own: Option<u32>,
    weights: Weights,
    levels: Option<SparseWaits>,
    reason: Option<BlockReason>,
}

#[derive(Serialize, Deserialize)]
pub struct PackedStacks {
    owners: Vec<SampleOwner>,
    functions: Arc<[Function]>,
    texts: Vec<Text>,
    frames: Vec<PackedFrame>,
    threads: Vec<Arc<Thread>>,
    stacks: Vec<Arc<[u32]>>,
    samples: Vec<PackedSamples>,
    contended_lines: Vec<ContendedLine>,
}

/// Gives each distinct value an index.
struct Distinct<'a, T>(IndexSet<&'a T, RandomState>);

impl<'a, T: Clone + Eq + Hash> Distinct<'a, T> {
    fn new() -> Self {
        Self(IndexSet::default())
    }

    fn index(&mut self, value: &'a T) -> u32 {
        self.0.insert_full(value).0 as u32
    }

    fn index_if_any(&mut self, value: &'a Option<T>) -> Option<u32> {
        value.as_ref().map(|value| self.index(value))
    }

    fn into_list(self) -> Vec<T> {
        self.0.into_iter().cloned().collect()
    }
}

impl PackedStacks {
    pub fn of(run: &FinishedRun) -> Self {
        let mut texts = Distinct::new();
        let mut threads = Distinct::new();
        let mut stacks = Distinct::new();
        let frames = run.frames.iter().map(|frame| PackedFrame {
            kind: frame.kind,
            function: frame.function,
            address: frame.address,
            offset: frame.offset,
            mangled: texts.index_if_any(&frame.mangled),
            path: texts.index_if_any(&frame.path),
            build_id: texts.index_if_any(&frame.build_id),
            first_line: frame.first_line,
            lines: frame.lines.clone(),
            instruction: frame.instruction.clone(),
        });
        let samples = run.stacks.iter().map(|samples| PackedSamples {
            owner: samples.owner,
            thread: threads.index_if_any(&samples.thread),
            stack: stacks.index(&samples.stack),
            own: (samples.own != samples.stack[0]).then_some(samples.own),
            weights: samples.weights,
            levels: samples.levels.clone(),
            reason: samples.reason,
        });
        Self {
            owners: run.owners.clone(),
            functions: run.functions.clone(),
            frames: frames.collect(),
            samples: samples.collect(),
            texts: texts.into_list(),
            threads: threads.into_list(),
            stacks: stacks.into_list(),
            contended_lines: run.contended_lines.clone(),
        }
    }

    pub fn move_into(self, run: &mut FinishedRun) {
        let text = |index: Option<u32>| index.map(|index| self.texts[index as usize].clone());
        let frames = self.frames.into_iter().map(|frame| Frame {
            kind: frame.kind,
            function: frame.function,
            address: frame.address,
            offset: frame.offset,
            mangled: text(frame.mangled),
            path: text(frame.path),
            build_id: text(frame.build_id),
            first_line: frame.first_line,
            lines: frame.lines,
            instruction: frame.instruction,
        });
        let stacks = self.samples.into_iter().map(|samples| {
            let stack = self.stacks[samples.stack as usize].clone();
            StackSamples {
                owner: samples.owner,
                thread: samples
                    .thread
                    .map(|index| self.threads[index as usize].clone()),
                own: samples.own.unwrap_or(stack[0]),
                stack,
                weights: samples.weights,
                levels: samples.levels,
                reason: samples.reason,
            }
        });
        run.owners = self.owners;
        run.functions = self.functions;
        run.frames = frames.collect();
        run.stacks = stacks.collect();
        run.contended_lines = self.contended_lines;
    }
}
