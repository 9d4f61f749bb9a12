//! The frames, stacks and threads of several runs, each there once.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};

use super::compact::{CodeFile, Listing, Place, RowKey, Symbol, Tables};
use crate::model::Thread;

/// What a frame takes with its key in a table, its strings and its share of a function.
const FRAME_BYTES: usize = 448;
const THREAD_BYTES: usize = 160;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Addresses {
    Kept,
    /// Frames become their functions.
    Dropped,
}

#[derive(Default)]
pub struct MergedTables {
    files: IndexSet<CodeFile, RandomState>,
    symbols: IndexSet<Symbol, RandomState>,
    frames: IndexMap<Place, Option<Box<Listing>>, RandomState>,
    stacks: IndexSet<Arc<[u32]>, RandomState>,
    threads: IndexSet<Arc<Thread>, RandomState>,
}

impl MergedTables {
    /// What its frames and threads take once they are expanded.
    pub fn bytes(&self) -> usize {
        self.frames.len() * FRAME_BYTES + self.threads.len() * THREAD_BYTES
    }

    pub fn stack(&self, key: &RowKey) -> &[u32] {
        &self.stacks[key.stack as usize]
    }

    pub fn finish(self) -> Tables {
        Tables {
            files: self.files.into_iter().collect(),
            symbols: self.symbols.into_iter().collect(),
            frames: self.frames.into_iter().collect(),
            stacks: self.stacks.into_iter().collect(),
            threads: self.threads.into_iter().collect(),
        }
    }
}

/// Takes the entries of one run's tables into the merged ones, as far as its rows use them.
pub struct Renumbering<'a> {
    from: Tables,
    into: &'a mut MergedTables,
    addresses: Addresses,
    /// The new indexes by the old, of what has been met.
    files: Vec<Option<u32>>,
    symbols: Vec<Option<u32>>,
    frames: Vec<Option<u32>>,
    stacks: Vec<Option<u32>>,
    threads: Vec<Option<u32>>,
    /// The stack that is being renumbered.
    stack: Vec<u32>,
}

impl<'a> Renumbering<'a> {
    pub fn new(from: Tables, into: &'a mut MergedTables, addresses: Addresses) -> Self {
        Self {
            files: vec![None; from.files.len()],
            symbols: vec![None; from.symbols.len()],
            frames: vec![None; from.frames.len()],
            stacks: vec![None; from.stacks.len()],
            threads: vec![None; from.threads.len()],
            stack: Vec::new(),
            from,
            into,
            addresses,
        }
    }

    fn symbol(&mut self, old: u32) -> u32 {
        *self.symbols[old as usize].get_or_insert_with(|| {
            let mut symbol = self.from.symbols[old as usize].clone();
            let old_file = symbol.file as usize;
            symbol.file = *self.files[old_file].get_or_insert_with(|| {
                let mut file = self.from.files[old_file].clone();
                // Without lines, nothing tells the source files apart.
                file.source = file.source.filter(|_| self.addresses == Addresses::Kept);
                self.into.files.insert_full(file).0 as u32
            });
            self.into.symbols.insert_full(symbol).0 as u32
        })
    }

    fn add_frame(&mut self, old: u32) -> u32 {
        let (place, listing) = &mut self.from.frames[old as usize];
        let (place, listing) = (*place, listing.take());
        let symbol = self.symbol(place.symbol);
        let (place, listing) = match self.addresses {
            Addresses::Kept => (Place { symbol, ..place }, listing),
            Addresses::Dropped => (Place::whole_function(symbol), None),
        };
        let entry = self.into.frames.entry(place);
        let index = entry.index() as u32;
        // A run disassembles only its hottest addresses.
        match (entry.or_default(), listing) {
            (Some(known), Some(more)) if known.instruction.is_none() => {
                known.instruction = more.instruction;
            }
            (known @ None, listing) => *known = listing,
            _ => {}
        }
        index
    }

    fn frame(&mut self, old: u32) -> u32 {
        let new = self.frames[old as usize].unwrap_or_else(|| self.add_frame(old));
        self.frames[old as usize] = Some(new);
        new
    }

    fn add_stack(&mut self, old: u32) -> u32 {
        self.stack.clear();
        for depth in 0..self.from.stacks[old as usize].len() {
            let frame = self.frame(self.from.stacks[old as usize][depth]);
            self.stack.push(frame);
        }
        let stacks = &mut self.into.stacks;
        let known = stacks.get_index_of(self.stack.as_slice());
        known.unwrap_or_else(|| stacks.insert_full(self.stack.as_slice().into()).0) as u32
    }

    fn thread(&mut self, old: u32) -> u32 {
        *self.threads[old as usize].get_or_insert_with(|| {
            let thread = self.from.threads[old as usize].clone();
            self.into.threads.insert_full(thread).0 as u32
        })
    }

    /// Renumbers all but the owner.
    pub fn apply(&mut self, key: &mut RowKey) {
        let old = key.stack;
        key.stack = self.stacks[old as usize].unwrap_or_else(|| self.add_stack(old));
        self.stacks[old as usize] = Some(key.stack);
        key.thread = key.thread.map(|thread| self.thread(thread));
        let own = key.own.map(|own| self.frame(own));
        key.own = own.filter(|own| *own != self.into.stack(key)[0]);
    }
}
