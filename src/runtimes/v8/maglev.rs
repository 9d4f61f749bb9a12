//! Where Maglev's code is in its functions. It keeps no table of positions, but each call and each check has a recipe
//! for deoptimizing there. An address takes the frames of the nearest.

use super::heap::{Object, small_integer};
use super::layout::Layout;
use super::translations::{self, InterpretedFrame};
use crate::decode::little_endian;
use crate::model::{Arch, Map};
use crate::runtimes::jumps::jumps;
use crate::runtimes::memory::Memory;
use crate::symbols::x86_conditional_jumps;

/// Indexes into the data for deoptimizing. Its entries follow, with three words each.
const RECIPES: u64 = 0;
pub const PROTECTED_LITERALS: u64 = 2;
const CHECK_COUNT: u64 = 10;
const FIRST_ENTRY: u64 = 12;
const ENTRY_RECIPE: u64 = 1;
const ENTRY_EXIT: u64 = 2;
const MAX_ENTRIES: u64 = 4096;
const MAX_RECIPE_BYTES: usize = 128 << 10;

/// The table of safepoints follows the instructions.
const SAFEPOINT_COUNT: u64 = 4;
const SAFEPOINT_FORMAT: u64 = 8;
const SAFEPOINTS: u64 = 16;

/// A call or a check.
struct Point {
    /// Where its instruction ends.
    offset: u32,
    /// Where its recipe begins.
    recipe: u32,
}

pub struct DeoptimizationPoints {
    /// By their offsets.
    points: Vec<Point>,
    recipes: Vec<u8>,
}

fn entry_field(memory: &mut Memory, data: Object, entry: u64, field: u64) -> Option<u32> {
    let word = data.element(memory, FIRST_ENTRY + 3 * entry + field)?;
    small_integer(word)?.try_into().ok()
}

/// Where each conditional jump ends, and where it leads. On x86-64 some are only bytes that look like one.
fn conditional_jumps(arch: Arch, code: &[u8]) -> Vec<(usize, i64)> {
    if arch == Arch::X86_64 {
        return x86_conditional_jumps(code).collect();
    }
    let conditional = jumps(arch, code, 0).filter(|jump| jump.is_conditional);
    let ends_and_targets = conditional.map(|jump| (jump.end as usize, jump.target as i64));
    ends_and_targets.collect()
}

/// A check jumps to an exit of its own, at the end of the code.
fn checks(memory: &mut Memory, arch: Arch, data: Object, code: &[u8]) -> Option<Vec<Point>> {
    let count = u64::try_from(small_integer(data.element(memory, CHECK_COUNT)?)?).ok()?;
    let mut recipes = Map::default();
    for entry in 0..count.min(MAX_ENTRIES) {
        let exit = entry_field(memory, data, entry, ENTRY_EXIT)?;
        recipes.insert(
            i64::from(exit),
            entry_field(memory, data, entry, ENTRY_RECIPE)?,
        );
    }
    let check = |(end, target)| {
        Some(Point {
            offset: end as u32,
            recipe: *recipes.get(&target)?,
        })
    };
    Some(
        conditional_jumps(arch, code)
            .into_iter()
            .filter_map(check)
            .collect(),
    )
}

/// A safepoint is its offset, its entry counted from 1, another offset, a byte, and the registers that hold objects.
fn calls(memory: &mut Memory, data: Object, table: u64) -> Option<Vec<Point>> {
    let count = u64::from(memory.u32(table + SAFEPOINT_COUNT)?).min(MAX_ENTRIES);
    let format = memory.u32(table + SAFEPOINT_FORMAT)? as usize;
    let [register_bytes, offset_bytes, entry_bytes] = [1, 4, 7].map(|shift| format >> shift & 7);
    let mut calls = Vec::new();
    let has_entries = format & 1 == 1;
    if !has_entries {
        return Some(calls);
    }
    let size = 2 * offset_bytes + entry_bytes + 1 + register_bytes;
    for safepoint in memory
        .bytes(table + SAFEPOINTS, count as usize * size)?
        .chunks(size)
    {
        let (offset, rest) = safepoint.split_at(offset_bytes);
        if let Some(entry) = little_endian(&rest[..entry_bytes]).checked_sub(1) {
            calls.push(Point {
                offset: little_endian(offset) as u32,
                recipe: entry_field(memory, data, entry, ENTRY_RECIPE)?,
            });
        }
    }
    Some(calls)
}

impl DeoptimizationPoints {
    /// `instructions` are the addresses of the code, and `data` its data for deoptimizing.
    pub fn read(
        memory: &mut Memory,
        arch: Arch,
        layout: &Layout,
        data: Object,
        instructions: std::ops::Range<u64>,
    ) -> Option<Self> {
        let recipes = data
            .object_at(memory, RECIPES)?
            .of_kind(&layout.types.bytes)?;
        let code = memory.bytes(
            instructions.start,
            (instructions.end - instructions.start) as usize,
        )?;
        let mut points = checks(memory, arch, data, &code)?;
        points.extend(calls(memory, data, instructions.end)?);
        points.sort_by_key(|point| point.offset);
        Some(Self {
            points,
            recipes: recipes.bytes(memory, MAX_RECIPE_BYTES)?,
        })
    }

    /// The outermost comes first. `None` if the code has no point, or its recipe was not read.
    pub fn frames_at(&self, offset: u64) -> Option<Vec<InterpretedFrame>> {
        let later = self
            .points
            .partition_point(|point| u64::from(point.offset) <= offset);
        let around = &self.points[later.saturating_sub(1)..self.points.len().min(later + 1)];
        let nearest = around
            .iter()
            .rev()
            .min_by_key(|point| u64::from(point.offset).abs_diff(offset + 1))?;
        translations::frames(&self.recipes, nearest.recipe as usize)
    }

    pub fn bytes(&self) -> usize {
        self.points.capacity() * size_of::<Point>() + self.recipes.len()
    }
}
