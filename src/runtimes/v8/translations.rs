//! The recipes by which V8 turns an optimized frame back into interpreted ones. Only those frames' functions and
//! offsets are read. The opcodes are those of V8 13.6 and 14.6.

/// How many operands each opcode has.
#[rustfmt::skip]
const OPERANDS: [u8; 45] = [
    6, 4, 3, 3, 2, 1, 3, 4, 3, 3, 3, 1, 0, 0, 3, 3, 1, 1, 1, 0, 1, 1, 1,
    1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1, 2, 1,
];
/// The two for an interpreted frame come first.
const LAST_INTERPRETED_FRAME: u8 = 1;
const BEGIN: [u8; 2] = [14, 15];
/// So many operations are those at the same places in an earlier recipe. A byte past the opcodes says the same.
const MATCH_EARLIER: u8 = 44;
const MAX_OPERATIONS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InterpretedFrame {
    pub bytecode_offset: u64,
    /// Indexes into the code's literals and its protected literals.
    pub function: u64,
    pub bytecode: u64,
}

#[derive(Clone, Copy)]
struct Operation {
    opcode: u8,
    /// The first three.
    operands: [u64; 3],
}

impl Operation {
    fn read(bytes: &mut std::slice::Iter<u8>) -> Option<Self> {
        let opcode = *bytes.next()?;
        let Some(count) = OPERANDS.get(usize::from(opcode)) else {
            return Some(Self {
                opcode: MATCH_EARLIER,
                operands: [u64::from(opcode) - OPERANDS.len() as u64, 0, 0],
            });
        };
        let mut operands = [0; 3];
        for index in 0..usize::from(*count) {
            let operand = super::positions::unsigned(bytes)?;
            if let Some(kept) = operands.get_mut(index) {
                *kept = operand;
            }
        }
        Some(Self { opcode, operands })
    }

    fn frame(self) -> Option<InterpretedFrame> {
        // The sign is the lowest bit. Only the offset of a function's entry is negative.
        let [bytecode_offset, function, bytecode] = self
            .operands
            .map(|number| if number & 1 == 0 { number >> 1 } else { 0 });
        (self.opcode <= LAST_INTERPRETED_FRAME).then_some(InterpretedFrame {
            bytecode_offset,
            function,
            bytecode,
        })
    }
}

/// How far back the recipe that this one matches begins, and this one's own operations.
fn recipe(bytes: &[u8], start: usize) -> Option<(u64, Vec<Operation>)> {
    let mut bytes = bytes.get(start..)?.iter();
    let is_begin = |operation: &Operation| BEGIN.contains(&operation.opcode);
    let begin = Operation::read(&mut bytes).filter(is_begin)?;
    let operations =
        std::iter::from_fn(|| Operation::read(&mut bytes).filter(|one| !is_begin(one)));
    Some((begin.operands[0], operations.take(MAX_OPERATIONS).collect()))
}

/// The frames of the recipe that begins at an offset, the outermost first.
pub fn frames(bytes: &[u8], start: usize) -> Option<Vec<InterpretedFrame>> {
    let (distance, own) = recipe(bytes, start)?;
    let (_, earlier) = recipe(bytes, start.checked_sub(distance.try_into().ok()?)?)?;
    let mut operations = Vec::new();
    for operation in own {
        if operation.opcode == MATCH_EARLIER {
            let count = usize::try_from(operation.operands[0]).ok()?;
            operations.extend_from_slice(earlier.get(operations.len()..)?.get(..count)?);
        } else {
            operations.push(operation);
        }
    }
    Some(
        operations
            .into_iter()
            .filter_map(Operation::frame)
            .collect(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recipe_takes_what_it_matches_from_the_earlier_one_and_noise_gives_no_more_frames_than_bytes()
     {
        let first = [14, 0, 2, 2, 1, 10, 2, 4, 6, 38, 1, 1, 20, 6, 8, 6];
        let second = [14, first.len() as u8, 2, 2, 45 + 2, 1, 0x80, 1, 12, 14, 6];
        let bytes = [&first[..], &second].concat();
        let frame = |bytecode_offset, function, bytecode| InterpretedFrame {
            bytecode_offset,
            function,
            bytecode,
        };
        assert_eq!(
            frames(&bytes, 0).unwrap(),
            [frame(5, 1, 2), frame(10, 3, 4)]
        );
        assert_eq!(
            frames(&bytes, first.len()).unwrap(),
            [frame(5, 1, 2), frame(64, 6, 7)]
        );

        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..2000 {
            let mut noise = bytes.clone();
            noise[rng.usize(..bytes.len())] = rng.u8(..);
            assert!(frames(&noise, first.len()).is_none_or(|frames| frames.len() < noise.len()));
        }
    }
}
