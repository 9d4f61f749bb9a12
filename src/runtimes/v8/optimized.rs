//! The functions at an address of optimized code: the one that was compiled, and those inlined into it.

use std::rc::Rc;

use super::functions::Functions;
use super::heap::{Object, small_integer};
use super::layout::{ARRAY_DATA, CODE_STREAM, Layout, STREAM_CODE, WRAPPED_FUNCTION};
use super::maglev::{DeoptimizationPoints, PROTECTED_LITERALS};
use super::positions::{PositionTable, SourcePosition, source_offset};
use super::translations::InterpretedFrame;
use crate::model::Arch;
use crate::runtimes::cache::Cache;
use crate::runtimes::lines::MAX_TABLE_BYTES;
use crate::runtimes::memory::Memory;
use crate::runtimes::runtime::SourceFrame;

/// Machine code begins at a multiple of this.
const CODE_ALIGNMENT: u64 = 32;
/// The header of larger code is not found.
const LARGEST_CODE: u64 = 256 << 10;
const MAX_INLINED: usize = 64;
/// An inlined call is its position, and then the index of its function among the literals.
const INLINING_BYTES: u64 = 16;

/// Machine code on the heap.
pub struct MachineCode {
    pub start: u64,
    end: u64,
    /// The `Code` object that describes it.
    object: Object,
}

struct KnownCode {
    /// No two optimizations of one heap have one id, so it tells new code in old code's place.
    optimization_id: i32,
    positions: Rc<Positions>,
}

/// What tells where in its functions each part of some code is.
enum Positions {
    Table(PositionTable),
    Points(DeoptimizationPoints),
}

pub struct Optimized {
    arch: Arch,
    layout: Layout,
    /// The first word of every `InstructionStream`, once one has been found.
    stream_map: Option<u64>,
    /// By the start of each.
    known: Cache<u64, KnownCode>,
}

impl Optimized {
    pub fn new(arch: Arch, layout: Layout) -> Self {
        Self {
            arch,
            layout,
            stream_map: None,
            known: Cache::default(),
        }
    }

    /// The `Code` of the `InstructionStream` at an address, if there is one. Each points to the other.
    fn code_of_stream(&self, memory: &mut Memory, address: u64) -> Option<Object> {
        let stream = Object::of_unknown(memory, address | 1)?;
        let code = stream
            .of_kind(&[self.layout.types.stream])?
            .field(memory, STREAM_CODE)?;
        (code.word(memory, CODE_STREAM)? == address | 1).then_some(code)
    }

    /// Searches backwards for the header of the code that holds an address.
    pub fn code_at(&mut self, memory: &mut Memory, address: u64) -> Option<MachineCode> {
        let nearest = address - address % CODE_ALIGNMENT;
        for distance in (0..LARGEST_CODE).step_by(CODE_ALIGNMENT as usize) {
            let start = nearest.checked_sub(distance)?;
            let header = start.checked_sub(self.layout.stream_start)?;
            if !memory.is_resident(header) {
                return None;
            }
            let map = memory.u64(header)?;
            if self.stream_map.is_none_or(|known| known == map)
                && let Some(object) = self.code_of_stream(memory, header)
            {
                self.stream_map = Some(map);
                // If the address's own code was freed, this is its neighbour.
                let size = memory.u32(object.address + self.layout.code_size)?;
                let end = start + u64::from(size);
                return (address < end).then_some(MachineCode { start, end, object });
            }
        }
        None
    }

    /// `None` for code that no optimizing compiler made.
    pub fn deoptimization_data(&self, memory: &mut Memory, code: &MachineCode) -> Option<Object> {
        let data = code
            .object
            .field(memory, self.layout.release.code_deoptimization)?;
        let data = data.of_kind(&self.layout.types.arrays)?;
        data.element(memory, self.layout.deoptimization.inlinings)?;
        Some(data)
    }

    fn positions(
        &mut self,
        memory: &mut Memory,
        code: &MachineCode,
        data: Object,
    ) -> Option<Rc<Positions>> {
        let id = data.element(memory, self.layout.deoptimization.optimization_id)?;
        let optimization_id = small_integer(id)?;
        match self.known.get(&code.start) {
            Some(known) if known.optimization_id == optimization_id => {
                return Some(known.positions.clone());
            }
            Some(_) => memory.note_reuse(),
            None => {}
        }
        let release = self.layout.release;
        let table = code.object.field(memory, release.code_positions)?;
        let bytes = table
            .of_kind(&self.layout.types.bytes)?
            .bytes(memory, 2 * MAX_TABLE_BYTES)?;
        let table = PositionTable::decode(&bytes, release.has_flags_in_offsets);
        let has_points =
            table.is_empty() && release.has_maglev && code.end - code.start <= LARGEST_CODE;
        let points = has_points.then(|| {
            DeoptimizationPoints::read(memory, self.arch, &self.layout, data, code.start..code.end)
        });
        let (bytes, positions) = match points.flatten() {
            Some(points) => (points.bytes(), Rc::new(Positions::Points(points))),
            None => (table.bytes(), Rc::new(Positions::Table(table))),
        };
        let known = KnownCode {
            optimization_id,
            positions: positions.clone(),
        };
        self.known.insert(code.start, known, bytes);
        Some(positions)
    }

    fn outer_function(&self, memory: &mut Memory, data: Object) -> Option<Object> {
        let shared = [self.layout.types.shared_function];
        let function = data.object_at(memory, self.layout.deoptimization.function)?;
        let unwrapped = || function.field(memory, WRAPPED_FUNCTION)?.of_kind(&shared);
        function.of_kind(&shared).or_else(unwrapped)
    }

    /// The function of an inlined call, and where the call is.
    fn inlined_call(
        &self,
        memory: &mut Memory,
        data: Object,
        inlining: usize,
    ) -> Option<(Object, SourcePosition)> {
        let calls = data.object_at(memory, self.layout.deoptimization.inlinings)?;
        let calls = calls.of_kind(&self.layout.types.bytes)?;
        let call = ARRAY_DATA + INLINING_BYTES * inlining as u64;
        let position = SourcePosition(calls.word(memory, call)?);
        let function = match u64::try_from(calls.word(memory, call + 8)? as i32) {
            Ok(index) => {
                let literals = data.object_at(memory, self.layout.deoptimization.literals)?;
                literals
                    .object_at(memory, index)?
                    .of_kind(&[self.layout.types.shared_function])?
            }
            // The function is inlined into itself.
            Err(_) => self.outer_function(memory, data)?,
        };
        Some((function, position))
    }

    fn frame_of_recipe(
        &self,
        memory: &mut Memory,
        functions: &mut Functions,
        data: Object,
        frame: InterpretedFrame,
    ) -> Option<SourceFrame> {
        let types = self.layout.types;
        let literals = data.object_at(memory, self.layout.deoptimization.literals)?;
        let function = literals
            .object_at(memory, frame.function)?
            .of_kind(&[types.shared_function])?;
        let literals = data.object_at(memory, PROTECTED_LITERALS)?;
        let bytecode = literals
            .object_at(memory, frame.bytecode)?
            .of_kind(&[types.bytecode])?;
        let offset = source_offset(memory, &self.layout, bytecode, frame.bytecode_offset);
        functions.frame(memory, function, offset)
    }

    /// The innermost comes first.
    pub fn frames_at(
        &mut self,
        memory: &mut Memory,
        functions: &mut Functions,
        code: &MachineCode,
        data: Object,
        address: u64,
    ) -> Option<Vec<SourceFrame>> {
        let offset = address - code.start;
        let mut position = match &*self.positions(memory, code, data)? {
            Positions::Table(table) => table.at(offset),
            Positions::Points(points) => match points.frames_at(offset) {
                Some(frames) if (1..=MAX_INLINED).contains(&frames.len()) => {
                    let name = |frame| self.frame_of_recipe(memory, functions, data, frame);
                    return frames.into_iter().rev().map(name).collect();
                }
                _ => None,
            },
        };
        let mut frames = Vec::new();
        while let Some(inner) = position
            && let Some(inlining) = inner.inlining()
        {
            let (function, call) = self.inlined_call(memory, data, inlining)?;
            frames.push(functions.frame(memory, function, inner.offset())?);
            position = Some(call);
            if frames.len() > MAX_INLINED {
                return None;
            }
        }
        let outer = self.outer_function(memory, data)?;
        frames.push(functions.frame(memory, outer, position.and_then(SourcePosition::offset))?);
        Some(frames)
    }

    pub fn bytes(&self) -> usize {
        self.known.bytes()
    }
}
