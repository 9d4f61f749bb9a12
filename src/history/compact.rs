//! A run in the form in which the history merges and compresses it.
//!
//! What many frames or rows share is there once, and they hold its index. So a merge reads each name once, and
//! follows few pointers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{
    BlockReason, FinishedRun, Frame, FrameKind, FrameTable, Function, Line, Map, OwnerId,
    SparseWaits, StackSamples, Text, Thread, Weights,
};

/// Where some code is from.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CodeFile {
    /// The `module` label.
    pub module: Text,
    pub path: Option<Text>,
    pub build_id: Option<Text>,
    /// See [`Frame::runtime_source`].
    pub source: Option<Text>,
}

/// What all frames of one function in one file have in common.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Symbol {
    pub kind: FrameKind,
    pub name: Text,
    pub mangled: Option<Text>,
    pub file: u32,
}

/// What makes two frames the same.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub symbol: u32,
    pub address: u64,
    pub offset: Option<u64>,
}

impl Place {
    pub fn whole_function(symbol: u32) -> Self {
        Self {
            symbol,
            address: 0,
            offset: None,
        }
    }
}

/// The parts of a [`Frame`] that most frames lack.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Listing {
    first_line: Option<u32>,
    lines: Vec<Line>,
    pub instruction: Option<Text>,
}

impl Listing {
    fn of(frame: &Frame) -> Option<Box<Self>> {
        if frame.first_line.is_none() && frame.lines.is_empty() && frame.instruction.is_none() {
            return None;
        }
        Some(Box::new(Self {
            first_line: frame.first_line,
            lines: frame.lines.clone(),
            instruction: frame.instruction.clone(),
        }))
    }
}

/// Rows with the same key add up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RowKey {
    pub owner: OwnerId,
    pub thread: Option<u32>,
    pub stack: u32,
    /// The frame whose function the samples count for. `None` is the innermost.
    pub own: Option<u32>,
    pub reason: Option<BlockReason>,
}

/// A [`StackSamples`].
#[derive(Serialize, Deserialize)]
pub struct CompactRow {
    pub key: RowKey,
    pub weights: Weights,
    pub levels: Option<SparseWaits>,
}

/// Until it has been through a merge, a list may have an entry twice, or one that no row uses.
#[derive(Default, Serialize, Deserialize)]
pub struct Tables {
    pub files: Vec<CodeFile>,
    pub symbols: Vec<Symbol>,
    pub frames: Vec<(Place, Option<Box<Listing>>)>,
    /// Each has indexes of frames, the innermost first, and is never empty.
    pub stacks: Vec<Arc<[u32]>>,
    pub threads: Vec<Arc<Thread>>,
}

/// `==` would read both texts even where they are one allocation.
fn is_same(one: Option<&Text>, other: Option<&Text>) -> bool {
    match (one, other) {
        (Some(one), Some(other)) => Arc::ptr_eq(one, other) || one == other,
        _ => one.is_none() && other.is_none(),
    }
}

impl CodeFile {
    fn holds(&self, frame: &Frame) -> bool {
        is_same(self.path.as_ref(), frame.path.as_ref())
            && is_same(self.build_id.as_ref(), frame.build_id.as_ref())
            && is_same(self.source.as_ref(), frame.runtime_source())
    }
}

impl Tables {
    /// The frame must be of the symbol's function.
    fn is_symbol_of(&self, symbol: u32, frame: &Frame) -> bool {
        let symbol = &self.symbols[symbol as usize];
        symbol.kind == frame.kind
            && is_same(symbol.mangled.as_ref(), frame.mangled.as_ref())
            && self.files[symbol.file as usize].holds(frame)
    }

    fn add_symbol(&mut self, function: &Function, frame: &Frame) -> u32 {
        // The frames of a file mostly follow each other.
        let last = self.files.last();
        if !last.is_some_and(|last| last.module == function.module && last.holds(frame)) {
            self.files.push(CodeFile {
                module: function.module.clone(),
                path: frame.path.clone(),
                build_id: frame.build_id.clone(),
                source: frame.runtime_source().cloned(),
            });
        }
        self.symbols.push(Symbol {
            kind: frame.kind,
            name: function.name.clone(),
            mangled: frame.mangled.clone(),
            file: self.files.len() as u32 - 1,
        });
        self.symbols.len() as u32 - 1
    }

    /// The frames keep their indexes.
    fn of_frames(run: &FinishedRun) -> Self {
        let mut tables = Self::default();
        tables.frames.reserve_exact(run.frames.len());
        let mut last_symbols = vec![None; run.functions.len()];
        for frame in run.frames.iter() {
            let last = &mut last_symbols[frame.function as usize];
            let symbol = match *last {
                Some(symbol) if tables.is_symbol_of(symbol, frame) => symbol,
                _ => tables.add_symbol(&run.functions[frame.function as usize], frame),
            };
            *last = Some(symbol);
            let place = Place {
                symbol,
                address: frame.address,
                offset: frame.offset,
            };
            tables.frames.push((place, Listing::of(frame)));
        }
        tables
    }

    /// Adds the frame of one of the names in brackets, and returns its index.
    pub fn add_placeholder(&mut self, name: &str, kind: FrameKind) -> u32 {
        let frame = Frame {
            kind,
            ..Frame::default()
        };
        let symbol = self.add_symbol(&Function::placeholder(name), &frame);
        self.frames.push((Place::whole_function(symbol), None));
        self.frames.len() as u32 - 1
    }

    pub fn add_stack(&mut self, frames: Arc<[u32]>) -> u32 {
        self.stacks.push(frames);
        self.stacks.len() as u32 - 1
    }

    pub fn add_thread(&mut self, thread: Arc<Thread>) -> u32 {
        self.threads.push(thread);
        self.threads.len() as u32 - 1
    }

    pub fn stack(&self, key: &RowKey) -> &Arc<[u32]> {
        &self.stacks[key.stack as usize]
    }

    pub fn thread(&self, key: &RowKey) -> Option<&Arc<Thread>> {
        key.thread.map(|index| &self.threads[index as usize])
    }

    pub fn own_frame(&self, key: &RowKey) -> u32 {
        key.own.unwrap_or_else(|| self.stack(key)[0])
    }

    fn move_frames_into(self, run: &mut FinishedRun) {
        let mut table = FrameTable::default();
        let functions = Vec::from_iter(self.symbols.iter().map(|symbol| {
            table.add_function(Function {
                name: symbol.name.clone(),
                module: self.files[symbol.file as usize].module.clone(),
            })
        }));
        table.move_into(run);
        let frames = self.frames.into_iter().map(|(place, listing)| {
            let symbol = &self.symbols[place.symbol as usize];
            let file = &self.files[symbol.file as usize];
            let listing = listing.map_or_else(Listing::default, |listing| *listing);
            Frame {
                kind: symbol.kind,
                function: functions[place.symbol as usize],
                address: place.address,
                offset: place.offset,
                mangled: symbol.mangled.clone(),
                path: file.path.clone(),
                build_id: file.build_id.clone(),
                first_line: listing.first_line,
                lines: listing.lines,
                instruction: listing.instruction,
            }
        });
        run.frames = frames.collect();
    }
}

#[derive(Default)]
pub struct CompactRun {
    /// All but its functions, frames and stacks.
    pub head: FinishedRun,
    pub tables: Tables,
    pub rows: Vec<CompactRow>,
}

impl CompactRun {
    /// It has only what the history keeps of a run.
    pub fn of(run: &FinishedRun) -> Self {
        let mut tables = Tables::of_frames(run);
        tables.stacks.reserve_exact(run.stacks.len());
        let mut threads = Map::<*const Thread, u32>::default();
        let rows = run.stacks.iter().map(|samples| CompactRow {
            key: RowKey {
                owner: samples.owner,
                thread: samples.thread.as_ref().map(|thread| {
                    let known = threads.entry(Arc::as_ptr(thread));
                    *known.or_insert_with(|| tables.add_thread(thread.clone()))
                }),
                stack: tables.add_stack(samples.stack.clone()),
                own: (samples.own != samples.stack[0]).then_some(samples.own),
                reason: samples.reason,
            },
            weights: samples.weights,
            levels: samples.levels.clone(),
        });
        Self {
            head: FinishedRun {
                method: run.method.clone(),
                time: run.time,
                detail: run.detail,
                samples: run.samples,
                owners: run.owners.clone(),
                measures: run.measures.clone(),
                cgroup_times: run.cgroup_times.clone(),
                contended_lines: run.contended_lines.clone(),
                ..FinishedRun::default()
            },
            rows: rows.collect(),
            tables,
        }
    }

    pub fn expand(self) -> FinishedRun {
        let mut run = self.head;
        let stacks = self.rows.into_iter().map(|row| StackSamples {
            owner: row.key.owner,
            thread: self.tables.thread(&row.key).cloned(),
            stack: self.tables.stack(&row.key).clone(),
            own: self.tables.own_frame(&row.key),
            weights: row.weights,
            levels: row.levels,
            reason: row.key.reason,
        });
        run.stacks = stacks.collect();
        self.tables.move_frames_into(&mut run);
        run
    }
}
