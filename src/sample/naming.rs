//! Turns a run's addresses into functions and frames. Each distinct address is looked up once.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::blocked::{self, Rules};
use super::leaves::LeafId;
use super::run::Run;
use super::space::{PlaceId, Spot};
use super::tally::{SAMPLES, Weights, add_weights};
use crate::config::SymbolDepth;
use crate::model::{Frame, Function, Map, Problem, Text};
use crate::symbols::{Module, Place, Symbol, Symbolizer};

/// The longest `function` or `module` label, in bytes.
const MAX_LABEL: usize = 200;
/// How many of a run's hottest addresses are disassembled.
const INSTRUCTIONS: usize = 256;
const LONGEST_INSTRUCTION: u64 = 15;

/// Cuts a long name, and ends it with a checksum of the whole so that it stays apart from others.
fn label(name: &Text) -> Text {
    if name.len() <= MAX_LABEL {
        return name.clone();
    }
    format!(
        "{}~{:08x}",
        &name[..name.floor_char_boundary(MAX_LABEL - 9)],
        crc32fast::hash(name.as_bytes())
    )
    .into()
}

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
                name: symbol.function.as_ref().map_or_else(unnamed, label),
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
        symbolizer: &mut Symbolizer,
    ) -> Self {
        symbolizer.recorded_kernel = run.recorded_kernel.clone();
        if run.kernel_changed {
            symbolizer.note_kernel_change();
        }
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
        // The places of one file, in however many processes, are looked up together.
        let mut files = BTreeMap::<_, (PlaceId, Module, Vec<(Spot, bool)>)>::new();
        for spots in spots.chunk_by(|a, b| a.0.place == b.0.place) {
            let place = spots[0].0.place;
            let module = opened
                .remove(&place)
                .unwrap_or_else(|| symbolizer.open(&run.places[place as usize], depth));
            files
                .entry(module.identity().ok_or(place))
                .or_insert((place, module, Vec::new()))
                .2
                .extend(spots);
        }
        let (mut named, mut rules) = (Self::default(), Rules::default());
        for (id, module, spots) in files.into_values() {
            let place = &run.places[id as usize];
            let (module, firmware) = (
                symbolizer.reopen(place, module),
                matches!(place, Place::Firmware(_)),
            );
            let mut offsets: Vec<_> = spots.iter().map(|(spot, _)| spot.offset).collect();
            offsets.sort_unstable();
            offsets.dedup();
            let first = named.frames.len();
            let symbols = if firmware {
                symbolizer.lookup_addresses(&module, &offsets, depth)
            } else {
                symbolizer.lookup(&module, &offsets, depth)
            };
            let returns = run
                .style
                .blocking
                .then(|| {
                    module.c_library_returns(
                        &symbols
                            .iter()
                            .map(|symbol| symbol.file_address)
                            .collect::<Vec<_>>(),
                    )
                })
                .flatten();
            symbols
                .into_iter()
                .for_each(|symbol| named.add_frame(symbol, module.is_kernel(), firmware));
            for (spot, hot) in spots {
                let index = first + offsets.partition_point(|offset| *offset < spot.offset);
                named.frame_of.insert(spot, index as u32);
                rules.extend(
                    returns
                        .as_ref()
                        .map(|returns| (spot, returns[index - first])),
                );
                let frame = &mut named.frames[index];
                if hot && frame.instruction.is_none() {
                    let code = symbolizer.disassemble(
                        &module,
                        (
                            frame.address,
                            frame.address.saturating_add(LONGEST_INSTRUCTION),
                        ),
                        1,
                    );
                    frame.instruction = code
                        .and_then(|mut code| code.pop())
                        .map(|instruction| instruction.text.into());
                }
            }
        }
        named.add_rows(run, &rules);
        named.problems = symbolizer.take_problems();
        named
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_names_are_cut_without_merging() {
        let [a, b] = ["a", "b"].map(|end| label(&format!("{}{end}", "é".repeat(300)).into()));
        assert!(a != b && a.len() <= MAX_LABEL && a.starts_with("éé"));
    }
}
