//! Turns a run's addresses into functions and frames. Each distinct address is looked up once.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cachelines::CacheLines;
use super::named_locations::{ModuleAnswers, NamedLocations};
use super::operation_log::OperationSums;
use super::stack_counts::{Sampled, StackCounts};
use super::tally::Tally;
use crate::config::SymbolDepth;
use crate::kernel::release_freed_memory;
use crate::model::{
    BlockReason, Detail, FinishedRun, Map, Measure, Method, StackSamples, Thread, Weights,
};
use crate::symbols::{FileKey, Module, ModuleRequest, ModuleStore, NameRequest, RecordedKernel};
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
    /// Since when events of the whole node have been open, and have reported no such change.
    pub kernel_unchanged_since: Option<Instant>,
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

impl UnnamedRun {
    /// Takes what it needs of the tables, which go on changing.
    pub fn new(method: Method, mut tally: Tally, tables: &mut Tables) -> Self {
        if let Some(cachelines) = &mut tally.cachelines {
            cachelines.end_run();
            tally.dropped.add("cacheline_limit", cachelines.forgotten);
            for touch in cachelines.lines.values().flat_map(|line| &line.touches) {
                tally.stacks.keep_location(touch.location);
            }
        }
        let locations = tally.stacks.locations().iter();
        let runtime_frames = locations
            .clone()
            .filter_map(|one| tables.runtime_frame(*one));
        let runtime_frames = runtime_frames.collect();
        let mut modules = Map::default();
        for id in (locations.map(|one| one.module)).chain(tally.stacks.log.modules()) {
            modules
                .entry(id)
                .or_insert_with(|| tables.module(id).clone());
        }
        let finished = FinishedRun {
            method,
            samples: tally.samples,
            owners: tables.owners(),
            dropped: tally.dropped,
            ..FinishedRun::default()
        };
        Self {
            finished,
            cachelines: tally.cachelines,
            stack_resolver: None,
            time_off: Duration::ZERO,
            kernel_changed: false,
            kernel_unchanged_since: None,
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
        let samples = self.stacks.own_samples().into_iter();
        let mut ranked =
            Vec::from_iter(samples.map(|(location, count)| (Reverse(count), location)));
        if ranked.len() > DISASSEMBLED {
            ranked.select_nth_unstable(DISASSEMBLED);
            ranked.truncate(DISASSEMBLED);
        }
        let mut hottest = Vec::from_iter(ranked.into_iter().map(|(_, location)| location));
        hottest.sort_unstable();
        hottest
    }

    /// For each module that has code, the sorted offsets of the cells and of the log.
    fn offsets_by_module(&self) -> BTreeMap<ModuleId, Vec<u64>> {
        let logged = self.stacks.log.addresses().map(|one| one.location);
        let mut by_module = BTreeMap::<ModuleId, Vec<u64>>::new();
        for location in logged.chain(self.stacks.locations().iter().copied()) {
            let offsets = by_module.entry(location.module).or_default();
            offsets.push(location.offset);
        }
        by_module.remove(&ModuleId::GAP);
        by_module.remove(&ModuleId::RUNTIME);
        for offsets in by_module.values_mut() {
            // The log's part is sorted already, which only the stable sort makes use of.
            offsets.sort();
            offsets.dedup();
        }
        by_module
    }

    fn look_up(
        &mut self,
        store: &ModuleStore,
        depth: SymbolDepth,
        deadline: Option<Duration>,
    ) -> NamedLocations {
        let mut named = NamedLocations::with_capacity(self.stacks.locations().len());
        for frame in &self.runtime_frames {
            named.add_runtime_frame(frame);
        }
        let hottest = self.hottest_locations();
        // For each module, the request for itself and then those for its alternatives.
        let mut requests = Vec::new();
        let mut asked = Vec::new();
        for (id, offsets) in self.offsets_by_module() {
            let opened = self.opened.remove(&id);
            let modules = opened.unwrap_or_else(|| self.modules[&id].open(store, depth));
            let hot = hottest.iter().filter(|location| location.module == id);
            requests.extend(modules.iter().map(|module| ModuleRequest {
                module: module.clone(),
                offsets: offsets.clone(),
                disassemble: hot.clone().map(|location| location.offset).collect(),
            }));
            asked.push((id, modules));
        }
        if requests.is_empty() {
            return named;
        }
        let names = store.name(NameRequest {
            modules: requests,
            depth,
            deadline,
            kernel_changed: self.kernel_changed,
            kernel_unchanged_since: self.kernel_unchanged_since,
            recorded_kernel: self.recorded_kernel.clone(),
        });
        let mut locations = Vec::from_iter(self.stacks.locations().iter().copied());
        locations.sort_unstable();
        let mut names_of_each = names.modules.into_iter();
        for (id, modules) in asked {
            let answers = ModuleAnswers {
                key: modules[0].key().clone(),
                names: names_of_each.by_ref().take(modules.len()).collect(),
            };
            let first = locations.partition_point(|location| location.module < id);
            let end = locations.partition_point(|location| location.module <= id);
            named.add_module(id, answers, &locations[first..end]);
            let assumed = self.assumed_files.get(&id).copied();
            // A recording's files do not change while it is read.
            let is_live = self.recorded_kernel.is_none();
            if is_live && assumed.is_some() && assumed != modules[0].file() {
                named.misread.insert(id);
            }
        }
        self.finished.problems.extend(names.problems);
        for (reason, count) in names.dropped {
            self.finished.dropped.add(reason, count);
        }
        named
    }

    /// Adds a row for each thread and function that the log has operations of.
    fn add_logged_functions(&mut self, named: &mut NamedLocations) {
        let log = std::mem::take(&mut self.stacks.log);
        if log.is_empty() {
            return;
        }
        // The rows are a large node's peak of memory, and do not fit the gaps that the lookup has left in the heap.
        release_freed_memory();
        let mut addresses = log.addresses().peekable();
        let mut unknown = Map::<_, OperationSums>::default();
        let mut add_row = |sampled: Sampled, sums: &OperationSums, stack: Arc<[u32]>| {
            self.finished.detail = Detail::Coarse;
            self.finished.stacks.push(StackSamples {
                owner: sampled.owner,
                thread: self.threads[sampled.thread.0 as usize].clone(),
                own: stack[0],
                stack,
                weights: sums.weights,
                levels: sums.levels.to_sparse(),
                reason: None,
            });
        };
        let mut without_instruction = 0;
        while let Some(first) = addresses.next() {
            let mut own = OperationSums::default();
            let is_admitted = self.stacks.admits_function(first.sampled.owner);
            let sums = if is_admitted {
                &mut own
            } else {
                unknown.entry(first.sampled).or_default()
            };
            sums.add(first.entries);
            let start = named.function_start(first.location);
            while let Some(next) = addresses.next_if(|next| {
                next.sampled == first.sampled
                    && next.location.module == first.location.module
                    && named.function_start(next.location) == start
            }) {
                sums.add(next.entries);
            }
            if is_admitted {
                without_instruction += own.samples();
                let frame = named.function_frame(first.location, start);
                add_row(first.sampled, &own, named.lone_frame(frame));
            }
        }
        for (sampled, sums) in unknown {
            self.stacks.note_lost_addresses(sums.samples());
            add_row(sampled, &sums, named.stack(&[Location::UNKNOWN]));
        }
        let dropped = &mut self.finished.dropped;
        dropped.add("instruction_limit", without_instruction);
    }

    /// A module that has no names by the deadline is `[unknown]`.
    pub fn name(
        mut self,
        store: &ModuleStore,
        depth: SymbolDepth,
        deadline: Option<Duration>,
    ) -> FinishedRun {
        self.stacks.take_hottest_from_log();
        let mut levels = self.stacks.take_levels().into_iter();
        let mut named = self.look_up(store, depth, deadline);
        self.add_logged_functions(&mut named);
        let mut run = self.finished;
        run.add_shortfall(self.stacks.take_shortfall());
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
