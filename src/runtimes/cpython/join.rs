//! Joins what a sample shows to the frames that were read after it.
//!
//! The sample has each call of the interpreter's loop, and the function that each was running. From 3.11 on, one loop
//! runs many frames, and the callers within a loop are only in the late read.

use std::rc::Rc;

use super::code::Code;
use crate::runtimes::cache::Cache;

/// In place of a caller's id, for code with which a loop began.
const NATIVE_CALLER: u64 = 0;
const MAX_CALLERS: usize = 8;
const MAX_ANCESTORS: usize = 64;

#[derive(Clone)]
pub struct Position {
    pub code: Rc<Code>,
    pub line: Option<u32>,
}

/// The frames of each loop. The innermost comes first in both.
#[derive(Default)]
pub struct LateStack {
    pub loops: Vec<Vec<Position>>,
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

struct Caller {
    id: u64,
    line: Option<u32>,
}

/// The callers that late reads have shown, by the id of the code that they called.
#[derive(Default)]
pub struct Calls(Cache<u64, Vec<Caller>>);

fn positions(frames: &[Position]) -> impl Iterator<Item = Joined> {
    frames.iter().cloned().map(Some)
}

impl LateStack {
    /// The loop that stands where the sample's loop of this index did.
    fn counterpart(&self, index: usize, shift: isize) -> &[Position] {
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
            (Some(own), Some(late)) => own.code.id == late.code.id,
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
                let caller = frames.get(index + 1);
                let caller = Caller {
                    id: caller.map_or(NATIVE_CALLER, |caller| caller.code.id),
                    line: caller.and_then(|caller| caller.line),
                };
                match self.0.get_mut(&frame.code.id) {
                    Some(known) if known.iter().any(|other| other.id == caller.id) => {}
                    Some(known) if known.len() == MAX_CALLERS => {
                        known[fastrand::usize(..MAX_CALLERS)] = caller
                    }
                    Some(known) => known.push(caller),
                    None => self.0.insert(
                        frame.code.id,
                        vec![caller],
                        MAX_CALLERS * size_of::<Caller>(),
                    ),
                }
            }
        }
    }

    fn known_callers(&self, id: u64) -> &[Caller] {
        self.0.get(&id).map_or(&[], Vec::as_slice)
    }

    /// Some code, and the nearest of all that are known to lead to it.
    fn ancestors(&self, id: u64) -> Vec<u64> {
        let mut ancestors = vec![id];
        let mut next = 0;
        while next < ancestors.len() && ancestors.len() < MAX_ANCESTORS {
            for caller in self.known_callers(ancestors[next]) {
                if !ancestors.contains(&caller.id) {
                    ancestors.push(caller.id);
                }
            }
            next += 1;
        }
        ancestors
    }

    /// The sampled function and its callers in its loop.
    fn callers_of(&self, own: &Position, late: &[Position]) -> Vec<Joined> {
        let mut own = own.clone();
        if let Some(index) = late.iter().position(|one| one.code.id == own.code.id) {
            own.line = own.line.or(late[index].line);
            return [Some(own)]
                .into_iter()
                .chain(positions(&late[index + 1..]))
                .collect();
        }
        // It has returned. A frame that is still there, and that is known to call it, is taken for its caller.
        let callers = self.known_callers(own.code.id);
        let ancestors = self.ancestors(own.code.id);
        let mut joined = vec![Some(own)];
        for (index, frame) in late.iter().enumerate() {
            if let Some(caller) = callers.iter().find(|caller| caller.id == frame.code.id) {
                let line = caller.line;
                joined.push(Some(Position {
                    line,
                    ..frame.clone()
                }));
                joined.extend(positions(&late[index + 1..]));
                return joined;
            }
        }
        // It is known only as the first of its loop, as a callback is.
        if let [
            Caller {
                id: NATIVE_CALLER, ..
            },
        ] = callers
        {
            return joined;
        }
        // Its callers have returned too. The frames from the first that is known to lead to it are kept.
        joined.push(None);
        let kept = late
            .iter()
            .position(|frame| ancestors.contains(&frame.code.id));
        joined.extend(positions(&late[kept.unwrap_or(late.len())..]));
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
                    let line = own.line.or(late_line.and_then(|one| one.line));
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
                None => vec![None],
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
