//! Turns a run's addresses into functions and frames. Each distinct address is looked up once.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::cachelines::{CacheLines, Touch};
use super::stack_counts::StackCounts;
use super::tally::Tally;
use crate::config::SymbolDepth;
use crate::model::{
    BlockReason, ContendedLine, FinishedRun, Frame, FrameKind, FrameTable, Function, Line, LineUse,
    Map, Measure, Method, SampleOwner, Set, StackSamples, Text, Thread, Weights,
};
use crate::symbols::{
    FileKey, Module, ModuleKey, ModuleNames, ModuleRequest, ModuleStore, NameRequest,
    RecordedKernel, Symbol, label,
};
use crate::tasks::{Certainty, Location, ModuleId, ModuleUse, RuntimeFrame, Tables};

/// How many of a run's hottest addresses are disassembled.
const DISASSEMBLED: usize = 256;

/// What a kind does with its stacks once their locations have names.
#[derive(Clone, Copy)]
pub struct StackResolver {
    pub rewrite: fn(&[Location], &Weights, &NamedLocations) -> ResolvedStack,
    /// The measures that follow from the rewritten stacks.
    pub measure: fn(&[StackSamples]) -> Vec<Measure>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ResolvedStack {
    pub locations: Vec<Location>,
    /// The location whose function the samples count for.
    pub own: Location,
    pub reason: Option<BlockReason>,
}

/// A run that has ended, and whose stacks are still addresses.
pub struct UnnamedRun {
    /// All but its functions, frames, stacks and contended lines.
    pub finished: FinishedRun,
    pub cachelines: Option<CacheLines>,
    pub stack_resolver: Option<StackResolver>,
    /// The time in which it had no events, and so lost nothing either.
    pub time_off: Duration,
    /// Kernel code came or went.
    pub kernel_changed: bool,
    /// `None` for this kernel's own samples.
    pub recorded_kernel: Option<RecordedKernel>,
    /// The modules that were opened while it ran, each with its alternatives.
    pub opened: Map<ModuleId, Vec<Module>>,
    /// The file whose unwind table was used for each module.
    pub assumed_files: Map<ModuleId, FileKey>,
    stacks: StackCounts,
    modules: Map<ModuleId, ModuleUse>,
    runtime_frames: Vec<RuntimeFrame>,
    threads: Vec<Option<Arc<Thread>>>,
}

#[derive(Default)]
pub struct NamedLocations {
    table: FrameTable,
    frames: Map<Location, u32>,
    /// The stacks of one frame. A run without callers has no others, and many cgroups and threads share each.
    lone_frames: Map<Location, Arc<[u32]>>,
    /// The modules that did not turn out to be the file whose unwind table was used, so their callers are not known.
    misread: Set<ModuleId>,
}

/// The function of the last symbol. Neighbouring addresses are mostly of one function, and share its name's memory.
struct LastFunction {
    name: Text,
    index: u32,
}

fn function_of(symbol: &Symbol, key: &ModuleKey) -> Function {
    let name = match (&symbol.function, key) {
        (Some(name), _) => name.clone(),
        (None, ModuleKey::Firmware(_)) => format!("{:#x}", symbol.file_address).into(),
        (None, _) => Function::UNKNOWN.into(),
    };
    let file_name = symbol.module.rsplit('/').next().unwrap_or_default();
    Function {
        name,
        module: label(&file_name.into()),
    }
}

fn frame_of(symbol: Symbol, key: &ModuleKey, function: u32, instruction: Option<Text>) -> Frame {
    let offset = symbol.offset();
    let (kind, address) = match key {
        ModuleKey::Kernel => (FrameKind::Kernel, offset.unwrap_or(0)),
        ModuleKey::Jit(_) => (FrameKind::Runtime, symbol.file_address),
        _ => (FrameKind::Native, symbol.file_address),
    };
    Frame {
        kind,
        function,
        address,
        offset,
        mangled: symbol.mangled,
        path: Some(symbol.module),
        build_id: symbol.build_id,
        first_line: symbol.first_line,
        lines: symbol.lines,
        instruction,
    }
}

/// Fills in what one module's names lack from those of an alternative.
fn fill_in(names: &mut ModuleNames, alternative: ModuleNames) {
    for (symbol, other) in names.symbols.iter_mut().zip(alternative.symbols) {
        if symbol.function.is_none() {
            *symbol = other;
        }
    }
}

impl NamedLocations {
    pub fn function(&self, location: &Location) -> Option<&Function> {
        Some(self.table.function_of(*self.frames.get(location)?))
    }

    /// Takes in the store's answer for one module, whose `locations` are in the order of the request's offsets.
    fn add_module(&mut self, locations: &[Location], request: &ModuleRequest, names: ModuleNames) {
        let key = request.module.key();
        let mut instructions: Map<_, _> =
            request.disassemble.iter().zip(names.instructions).collect();
        let mut last: Option<LastFunction> = None;
        for (location, symbol) in locations.iter().zip(names.symbols) {
            let function = match (&last, &symbol.function) {
                (Some(last), Some(name)) if Arc::ptr_eq(&last.name, name) => last.index,
                _ => self.table.add_function(function_of(&symbol, key)),
            };
            last = symbol.function.clone().map(|name| LastFunction {
                name,
                index: function,
            });
            let instruction = instructions.remove(&location.offset).flatten();
            let frame = self
                .table
                .add_frame(frame_of(symbol, key, function, instruction));
            self.frames.insert(*location, frame);
        }
    }

    fn add_runtime_frame(&mut self, frame: &RuntimeFrame) {
        let function = &frame.function;
        let module = function.language.module();
        let index = self.table.add_function(Function {
            name: function.name.clone(),
            module: module.clone(),
        });
        let index = self.table.add_frame(Frame {
            kind: FrameKind::Runtime,
            function: index,
            address: frame.line.unwrap_or(0).into(),
            offset: Some(0),
            path: Some(module),
            first_line: function.first_line,
            lines: vec![Line {
                function: Some(function.name.clone()),
                file: function.file.clone(),
                line: frame.line,
            }],
            ..Frame::default()
        });
        self.frames.insert(frame.location, index);
    }

    /// The frame of a location. One that is no code, or that the store gave no answer for, gets a placeholder.
    fn frame(&mut self, location: Location) -> u32 {
        *self.frames.entry(location).or_insert_with(|| {
            let (kind, name) = match location.module {
                ModuleId::GAP => (FrameKind::Gap, Function::TRUNCATED),
                _ => (FrameKind::Native, Function::UNKNOWN),
            };
            let function = self.table.add_function(Function::placeholder(name));
            self.table.add_frame(Frame {
                kind,
                function,
                ..Frame::default()
            })
        })
    }

    fn stack(&mut self, locations: &[Location]) -> Arc<[u32]> {
        if let [alone] = locations
            && let Some(known) = self.lone_frames.get(alone)
        {
            return known.clone();
        }
        let stack: Arc<[u32]> = locations.iter().map(|one| self.frame(*one)).collect();
        if let [alone] = locations {
            self.lone_frames.insert(*alone, stack.clone());
        }
        stack
    }

    fn line_use(&mut self, touch: &Touch, variable: Option<Text>) -> LineUse {
        let index = self.frame(touch.location);
        let frame = self.table.frame(index);
        LineUse {
            offset: touch.offset,
            function: self.table.function_of(index).clone(),
            code: frame.offset.unwrap_or(frame.address),
            store: touch.store,
            variable,
            samples: touch.samples,
            contended: touch.contended,
        }
    }

    /// Without a store, no variable is named.
    fn contended_lines(
        &mut self,
        cachelines: &CacheLines,
        owners: &[SampleOwner],
        store: Option<&ModuleStore>,
    ) -> Vec<ContendedLine> {
        let variables = store
            .map(|store| cachelines.variables(store))
            .unwrap_or_default();
        let mut lines = Vec::new();
        for (line, counts) in cachelines
            .lines
            .iter()
            .filter(|(_, counts)| !counts.touches.is_empty())
        {
            let mut uses = Vec::new();
            for touch in &counts.touches {
                let address = line.address + u64::from(touch.offset);
                let variable = variables.get(&line.pid).and_then(|own| own.get(&address));
                uses.push(self.line_use(touch, variable.cloned()));
            }
            uses.sort();
            lines.push(ContendedLine {
                pid: line.pid,
                address: line.address,
                cgroup: owners[counts.owner.index()].cgroup.clone(),
                contended: counts.contended,
                uses,
            });
        }
        ContendedLine::joined(lines)
    }
}

impl UnnamedRun {
    /// Takes what it needs of the tables, which go on changing.
    pub fn new(method: Method, mut tally: Tally, tables: &mut Tables) -> Self {
        let mut modules = Map::default();
        let mut runtime_frames = Vec::new();
        for location in tally.stacks.locations() {
            runtime_frames.extend(tables.runtime_frame(*location));
            modules
                .entry(location.module)
                .or_insert_with(|| tables.module(location.module).clone());
        }
        if let Some(cachelines) = &mut tally.cachelines {
            cachelines.end_run();
            tally.dropped.add("cacheline_limit", cachelines.forgotten);
        }
        let mut finished = FinishedRun {
            method,
            samples: tally.samples,
            owners: tables.owners(),
            dropped: tally.dropped,
            ..FinishedRun::default()
        };
        finished.add_shortfall(tally.stacks.take_shortfall());
        Self {
            finished,
            cachelines: tally.cachelines,
            stack_resolver: None,
            time_off: Duration::ZERO,
            kernel_changed: false,
            recorded_kernel: None,
            opened: Map::default(),
            assumed_files: Map::default(),
            stacks: tally.stacks,
            modules,
            runtime_frames,
            threads: tables.threads(),
        }
    }

    /// Makes those functions `[unknown]`.
    pub fn forget_functions_in_doubt(&mut self) {
        self.runtime_frames
            .retain(|frame| frame.certainty == Certainty::Sure);
    }

    /// The locations with the most samples of their own, sorted by location.
    fn hottest_locations(&self) -> Vec<Location> {
        let samples = self.stacks.own_samples();
        let mut hottest: Vec<_> = samples.keys().copied().collect();
        hottest.sort_by_cached_key(|location| (Reverse(samples[location]), *location));
        hottest.truncate(DISASSEMBLED);
        hottest.sort_unstable();
        hottest
    }

    fn look_up(
        &mut self,
        store: &ModuleStore,
        depth: SymbolDepth,
        deadline: Option<Duration>,
    ) -> NamedLocations {
        let mut named = NamedLocations::default();
        for frame in &self.runtime_frames {
            named.add_runtime_frame(frame);
        }
        let mut locations: Vec<_> = self.stacks.locations().iter().copied().collect();
        locations.retain(|location| ![ModuleId::GAP, ModuleId::RUNTIME].contains(&location.module));
        if locations.is_empty() {
            return named;
        }
        locations.sort_unstable();
        let by_module: Vec<_> = locations
            .chunk_by(|one, next| one.module == next.module)
            .collect();
        let hottest = self.hottest_locations();
        // For each module, the request for itself and then those for its alternatives.
        let mut requests = Vec::new();
        for locations in &by_module {
            let id = locations[0].module;
            let opened = self.opened.remove(&id);
            let modules = opened.unwrap_or_else(|| self.modules[&id].open(store, depth));
            let hot = hottest.iter().filter(|location| location.module == id);
            let request = |module| ModuleRequest {
                module,
                offsets: locations.iter().map(|location| location.offset).collect(),
                disassemble: hot.clone().map(|location| location.offset).collect(),
            };
            requests.push(Vec::from_iter(modules.into_iter().map(request)));
        }
        let names = store.name(NameRequest {
            modules: requests.concat(),
            depth,
            deadline,
            kernel_changed: self.kernel_changed,
            recorded_kernel: self.recorded_kernel.clone(),
        });
        let mut answers = names.modules.into_iter();
        for (locations, requests) in by_module.iter().zip(&requests) {
            let mut names = answers.next().unwrap_or_default();
            for alternative in answers.by_ref().take(requests.len() - 1) {
                fill_in(&mut names, alternative);
            }
            named.add_module(locations, &requests[0], names);
            let id = locations[0].module;
            let assumed = self.assumed_files.get(&id).copied();
            // A recording's files do not change while it is read.
            let is_live = self.recorded_kernel.is_none();
            if is_live && assumed.is_some() && assumed != requests[0].module.file() {
                named.misread.insert(id);
            }
        }
        self.finished.problems.extend(names.problems);
        for (reason, count) in names.dropped {
            self.finished.dropped.add(reason, count);
        }
        named
    }

    /// A module that has no names by the deadline is `[unknown]`.
    pub fn name(
        mut self,
        store: &ModuleStore,
        depth: SymbolDepth,
        deadline: Option<Duration>,
    ) -> FinishedRun {
        let mut levels = self.stacks.take_levels().into_iter();
        let mut named = self.look_up(store, depth, deadline);
        let mut run = self.finished;
        let cells = self.stacks.cells();
        run.stacks.reserve_exact(cells.len());
        let mut locations = Vec::new();
        for cell in cells {
            locations.clear();
            locations.push(cell.location);
            locations.extend_from_slice(cell.callers);
            let is_misread = |location: &Location| named.misread.contains(&location.module);
            if let Some(last_true) = locations.iter().position(is_misread) {
                locations.truncate(last_true + 1);
                locations.push(Location::GAP);
            }
            let mut own = cell.location;
            let mut reason = None;
            if let Some(resolver) = self.stack_resolver {
                ResolvedStack {
                    locations,
                    own,
                    reason,
                } = (resolver.rewrite)(&locations, &cell.weights, &named);
            }
            run.stacks.push(StackSamples {
                owner: cell.sampled.owner,
                thread: self.threads[cell.sampled.thread.0 as usize].clone(),
                stack: named.stack(&locations),
                own: named.frame(own),
                weights: cell.weights,
                levels: levels.next().flatten(),
                reason,
            });
        }
        drop(self.stacks);
        if let Some(resolver) = self.stack_resolver {
            run.measures.extend((resolver.measure)(&run.stacks));
        }
        if let Some(cachelines) = &self.cachelines {
            let store = (depth != SymbolDepth::None).then_some(store);
            run.contended_lines = named.contended_lines(cachelines, &run.owners, store);
        }
        named.table.move_into(&mut run);
        run
    }
}
