//! Joins what a sample shows to the frames that were read after it.
//!
//! The sample has each call of the interpreter's loop, and the function that each was running. From 3.11 on, one loop
//! runs many frames, and the callers within a loop are only in the late read.

use std::rc::Rc;

use super::code::Code;
use crate::runtimes::cache::Cache;

/// In place of a caller's id, for code with which a loop began.
const NATIVE_CALLER: u64 = 0;

#[derive(Clone)]
pub struct Position {
    pub code: Rc<Code>,
    pub line: Option<u32>,
}

pub struct LateFrame {
    pub position: Position,
    /// It and all its callers were also in the thread's last read, which was before the sample.
    pub was_there_before: bool,
}

/// The frames of each loop. The innermost comes first in both.
#[derive(Default)]
pub struct LateStack {
    pub loops: Vec<Vec<LateFrame>>,
}

/// What the sample shows of its loops, the innermost first.
pub struct SampledLoops {
    /// `None` where no register or word tells the function.
    pub positions: Vec<Option<Position>>,
    /// The walk reached its root, so there are no further loops.
    pub is_whole: bool,
    /// The innermost loop had called code outside the interpreter.
    pub is_in_foreign_code: bool,
}

/// A frame, or with `None` a gap.
pub type Joined = Option<Position>;

#[derive(Default)]
pub struct JoinedStack {
    /// For each of the sample's loops.
    pub loops: Vec<Vec<Joined>>,
    /// The frames of the loops that lie past the copy of the stack.
    pub beyond: Vec<Joined>,
}

#[derive(PartialEq, Eq, Hash)]
struct Call {
    callee: u64,
    caller: u64,
}

/// The calls that late reads have shown, each with its line.
#[derive(Default)]
pub struct Calls(Cache<Call, Option<u32>>);

fn positions(frames: &[LateFrame]) -> impl Iterator<Item = Joined> {
    frames.iter().map(|frame| Some(frame.position.clone()))
}

/// A gap, and the frames that were there both before and after the sample.
fn gap_under(frames: &[LateFrame]) -> impl Iterator<Item = Joined> {
    let lasting = frames
        .iter()
        .take_while(|one| !one.was_there_before)
        .count();
    [None].into_iter().chain(positions(&frames[lasting..]))
}

impl LateStack {
    /// The loop that stands where the sample's loop of this index did.
    fn counterpart(&self, index: usize, shift: isize) -> &[LateFrame] {
        let frames = index
            .checked_add_signed(shift)
            .and_then(|index| self.loops.get(index));
        frames.map_or(&[], Vec::as_slice)
    }

    fn agrees(&self, sampled: &SampledLoops, index: usize, shift: isize) -> bool {
        match (
            &sampled.positions[index],
            self.counterpart(index, shift).first(),
        ) {
            (Some(own), Some(late)) => own.code.id == late.position.code.id,
            _ => false,
        }
    }

    /// How many more loops the thread has entered since the sample. It is the number by which the most loops agree.
    fn shift(&self, sampled: &SampledLoops) -> isize {
        let count = sampled.positions.len();
        let likeliest = match sampled.is_whole {
            true => self.loops.len() as isize - count as isize,
            false => 0,
        };
        let agreeing = |shift| {
            (0..count)
                .filter(|index| self.agrees(sampled, *index, shift))
                .count()
        };
        if agreeing(likeliest) + 1 >= count {
            return likeliest;
        }
        let shifts = -(count as isize)..self.loops.len() as isize;
        let best = shifts.max_by_key(|shift| (agreeing(*shift), -(shift - likeliest).abs()));
        best.unwrap_or(likeliest)
    }
}

impl Calls {
    pub fn learn(&mut self, late: &LateStack) {
        for frames in &late.loops {
            for (index, frame) in frames.iter().enumerate() {
                let caller = frames.get(index + 1).map(|caller| &caller.position);
                let call = Call {
                    callee: frame.position.code.id,
                    caller: caller.map_or(NATIVE_CALLER, |caller| caller.code.id),
                };
                if self.0.get(&call).is_none() {
                    self.0
                        .insert(call, caller.and_then(|caller| caller.line), 0);
                }
            }
        }
    }

    /// The sampled function and its callers in its loop.
    fn callers_of(&self, own: &Position, late: &[LateFrame]) -> Vec<Joined> {
        let mut joined = vec![Some(own.clone())];
        let callee = own.code.id;
        if let Some(index) = late.iter().position(|one| one.position.code.id == callee) {
            let line = own.line.or(late[index].position.line);
            joined[0] = Some(Position {
                line,
                ..own.clone()
            });
            joined.extend(positions(&late[index + 1..]));
            return joined;
        }
        // It has returned. A frame that is still there, and that is known to call it, is taken for its caller.
        for (index, frame) in late.iter().enumerate() {
            let code = frame.position.code.clone();
            if let Some(line) = self.0.get(&Call {
                callee,
                caller: code.id,
            }) {
                joined.push(Some(Position { code, line: *line }));
                joined.extend(positions(&late[index + 1..]));
                return joined;
            }
        }
        let caller = NATIVE_CALLER;
        if self.0.get(&Call { callee, caller }).is_none() {
            joined.extend(gap_under(late));
        }
        joined
    }

    /// `has_one_frame_a_loop` holds before 3.11.
    pub fn join(
        &self,
        sampled: &SampledLoops,
        late: &LateStack,
        has_one_frame_a_loop: bool,
    ) -> JoinedStack {
        let shift = late.shift(sampled);
        let mut joined = JoinedStack::default();
        for (index, own) in sampled.positions.iter().enumerate() {
            let frames = late.counterpart(index, shift);
            joined.loops.push(match own {
                Some(own) if has_one_frame_a_loop => {
                    let late_line = frames
                        .first()
                        .filter(|_| late.agrees(sampled, index, shift));
                    let line = own.line.or(late_line.and_then(|one| one.position.line));
                    vec![Some(Position {
                        line,
                        ..own.clone()
                    })]
                }
                Some(own) => self.callers_of(own, frames),
                // With no native frames to put under it, the late read is as fair a sample.
                None if index == 0 && !sampled.is_in_foreign_code => positions(frames).collect(),
                None if index > 0
                    && !frames.is_empty()
                    && late.agrees(sampled, index - 1, shift) =>
                {
                    positions(frames).collect()
                }
                None => gap_under(frames).collect(),
            });
        }
        let count = sampled.positions.len();
        if !sampled.is_whole && late.agrees(sampled, count - 1, shift) {
            let further = late.loops.iter().skip(count.saturating_add_signed(shift));
            joined.beyond = further.flat_map(|frames| positions(frames)).collect();
        }
        joined
    }

    pub fn bytes(&self) -> usize {
        self.0.bytes()
    }
}
