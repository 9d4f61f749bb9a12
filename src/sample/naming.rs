//! Turns a run's addresses into functions and frames. Each distinct address is looked up once.

use std::sync::Arc;
use std::time::Duration;

use super::blocked::{self, Rules};
use super::leaves::LeafId;
use super::run::Run;
use super::space::{PlaceId, Spot};
use super::tally::{SAMPLES, Weights, add_weights};
use crate::config::SymbolDepth;
use crate::model::{Frame, Function, Map, Problem};
use crate::symbols::{Module, ModuleKey, ModuleRequest, ModuleStore, NameRequest, Symbol, label};

/// How many of a run's hottest addresses are disassembled.
const INSTRUCTIONS: usize = 256;

/// The samples that share an owner and a stack of frames.
pub struct NamedRow {
    pub leaf: LeafId,
    pub stack: Arc<[u32]>,
    pub own: u32,
    pub weights: Weights,
}

#[derive(Default)]
pub struct Named {
    pub functions: Vec<Function>,
    pub frames: Vec<Frame>,
    pub rows: Vec<NamedRow>,
    pub frame_of: Map<Spot, u32>,
    pub problems: Vec<Problem>,
    function_ids: Map<Function, u32>,
}

impl Named {
    fn add_frame(&mut self, symbol: Symbol, kernel: bool, firmware: bool) {
        let unnamed = || {
            if firmware {
                format!("{:#x}", symbol.file_address).into()
            } else {
                Function::UNKNOWN.into()
            }
        };
        // Neighbouring addresses are mostly of one function, and then share its name's memory.
        let same = self.frames.last().filter(|last| {
            last.mangled
                .as_ref()
                .zip(symbol.mangled.as_ref())
                .is_some_and(|(a, b)| Arc::ptr_eq(a, b))
                && last.path.as_ref() == Some(&symbol.module)
        });
        let function = same.map(|last| last.function).unwrap_or_else(|| {
            let module = label(&symbol.module.rsplit('/').next().unwrap_or_default().into());
            let function = Function {
                name: symbol.function.clone().unwrap_or_else(unnamed),
                module,
            };
            *self
                .function_ids
                .entry(function)
                .or_insert_with_key(|function| {
                    self.functions.push(function.clone());
                    self.functions.len() as u32 - 1
                })
        });
        let offset = symbol.offset();
        let address = if kernel {
            offset.unwrap_or(0)
        } else {
            symbol.file_address
        };
        let Symbol {
            mangled,
            module,
            build_id,
            first_line,
            lines,
            ..
        } = symbol;
        self.frames.push(Frame {
            function,
            address,
            offset,
            mangled,
            path: Some(module),
            build_id,
            first_line,
            lines,
            instruction: None,
        });
    }

    fn add_rows(&mut self, run: &mut Run, rules: &Rules) {
        let mut callers = vec![Box::default(); run.tally.callers.len() + 1];
        std::mem::take(&mut run.tally.callers)
            .into_iter()
            .for_each(|(spots, id)| callers[id as usize] = spots);
        let is_scheduler = |spot: &Spot| {
            let name =
                &self.functions[self.frames[self.frame_of[spot] as usize].function as usize].name;
            ["schedule", "__schedule", "io_schedule", "preempt_schedule"].contains(&&**name)
                || name.contains("sched_switch")
        };
        let mut rows = Map::<(LeafId, Arc<[u32]>, u32), Weights>::default();
        for (key, weights) in std::mem::take(&mut run.tally.cells) {
            let sampled = [&[key.spot], &*callers[key.callers as usize]].concat();
            let (stack, own) = if run.style.blocking {
                blocked::resolve(&sampled, rules, is_scheduler)
            } else {
                (sampled, key.spot)
            };
            add_weights(
                rows.entry((
                    key.leaf,
                    stack.iter().map(|spot| self.frame_of[spot]).collect(),
                    self.frame_of[&own],
                ))
                .or_default(),
                &weights,
            );
        }
        self.rows = rows
            .into_iter()
            .map(|((leaf, stack, own), weights)| NamedRow {
                leaf,
                stack,
                own,
                weights,
            })
            .collect();
    }

    /// Takes the cells and stacks out of the run. `opened` are the places that were opened while it ran.
    pub fn of(
        run: &mut Run,
        mut opened: Map<PlaceId, Module>,
        depth: SymbolDepth,
        store: &ModuleStore,
        deadline: Option<Duration>,
    ) -> Self {
        let mut heat =
            Map::<Spot, u64>::from_iter(run.tally.callers.keys().flatten().map(|spot| (*spot, 0)));
        run.tally
            .cells
            .iter()
            .for_each(|(key, weights)| *heat.entry(key.spot).or_default() += weights[SAMPLES]);
        let mut spots: Vec<_> = heat.into_iter().collect();
        spots.sort_unstable_by_key(|(spot, samples)| (std::cmp::Reverse(*samples), *spot));
        let mut spots: Vec<_> = spots
            .iter()
            .enumerate()
            .map(|(rank, (spot, samples))| (*spot, rank < INSTRUCTIONS && *samples > 0))
            .collect();
        spots.sort_unstable();
        let places: Vec<_> = spots.chunk_by(|a, b| a.0.place == b.0.place).collect();
        let request = |spots: &&[(Spot, bool)]| {
            let place = spots[0].0.place;
            let hot = spots.iter().filter(|(_, hot)| *hot);
            ModuleRequest {
                module: opened
                    .remove(&place)
                    .unwrap_or_else(|| store.open(run.places[place as usize].clone(), None, depth)),
                offsets: spots.iter().map(|(spot, _)| spot.offset).collect(),
                disassemble: hot.map(|(spot, _)| spot.offset).collect(),
            }
        };
        let names = store.name(NameRequest {
            modules: places.iter().map(request).collect(),
            depth,
            deadline,
            kernel_changed: run.kernel_changed,
            recorded_kernel: run.recorded_kernel.clone(),
            return_rules: run.style.blocking,
        });
        let (mut named, mut rules) = (Self::default(), Rules::default());
        let mut frames = Map::<_, u32>::default();
        for (spots, module) in places.into_iter().zip(names.modules) {
            let key = &run.places[spots[0].0.place as usize];
            let mut instructions = module.instructions.into_iter();
            for (index, ((spot, hot), symbol)) in spots.iter().zip(module.symbols).enumerate() {
                // The processes that map one file share its frames.
                let function = symbol.function.as_ref().map(|name| name.as_ptr());
                let frame = *frames
                    .entry((
                        symbol.module.clone(),
                        symbol.build_id.clone(),
                        function,
                        spot.offset,
                    ))
                    .or_insert_with(|| {
                        let kernel = matches!(key, ModuleKey::Kernel);
                        named.add_frame(symbol, kernel, matches!(key, ModuleKey::Firmware(_)));
                        named.frames.len() as u32 - 1
                    });
                named.frame_of.insert(*spot, frame);
                rules.extend(
                    module
                        .returns
                        .as_ref()
                        .map(|returns| (*spot, returns[index])),
                );
                if *hot {
                    named.frames[frame as usize].instruction = instructions.next().flatten();
                }
            }
        }
        named.add_rows(run, &rules);
        named.problems = names.problems;
        for (reason, count) in names.dropped {
            run.tally.drop(reason, count);
        }
        named
    }
}
