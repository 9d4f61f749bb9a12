//! From one frame to its caller's, by each kind of rule.

use gimli::{
    CfaRule, Encoding, EndianSlice, Evaluation, EvaluationResult, EvaluationStorage, Format,
    LittleEndian, Location, Piece, RegisterRule, Value,
};

use super::registers::{
    Abi, Frame, Position, SAVED_FRAME_POINTER, SAVED_RETURN_ADDRESS, StackCopy,
};
use super::rule::{Offsets, UNCHANGED};
use crate::model::Arch;
use crate::symbols::Row;

type Slice<'a> = EndianSlice<'a, LittleEndian>;

/// The longest real expressions, those of OpenSSL's assembly and of PLT stubs, have about ten operations.
const MAX_OPERATIONS: u32 = 64;
const ENCODING: Encoding = Encoding {
    address_size: 8,
    format: Format::Dwarf32,
    version: 4,
};

/// Why a frame has no caller to go on with. The frame is then as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// What is needed lies outside the copy, or in a register whose value is lost.
    Unreadable,
    /// The rule cannot be true of any stack.
    Damaged,
}

struct ExpressionStorage;

impl<'a> EvaluationStorage<Slice<'a>> for ExpressionStorage {
    type Stack = [Value; 16];
    type ExpressionStack = [(Slice<'a>, Slice<'a>); 0];
    type Result = [Piece<Slice<'a>>; 1];
}

/// One sample's stack.
pub struct Stack<'a> {
    pub abi: &'static Abi,
    pub copy: StackCopy<'a>,
    /// The bits of an address. arm64 may sign a return address in the others.
    pub address_mask: u64,
}

impl Stack<'_> {
    /// Callers lie higher on the stack. Only code that was interrupted may have no frame at all.
    #[inline]
    fn check_progress(&self, frame: &Frame, caller_stack: u64) -> Result<(), Stop> {
        match (frame.get(self.abi.stack_pointer), frame.position) {
            (Some(own), Position::Calling(_)) if caller_stack <= own => Err(Stop::Damaged),
            (Some(own), Position::Interrupted(_)) if caller_stack < own => Err(Stop::Damaged),
            _ => Ok(()),
        }
    }

    /// The value of a register that a function has saved at an address.
    #[inline]
    fn restore(&self, frame: &Frame, register: u8, address: u64) -> Option<u64> {
        // Tables do not tell when an epilogue has popped a register. Its slot then lies below the stack pointer.
        if Some(address) < frame.get(self.abi.stack_pointer) {
            return frame.get(register);
        }
        self.copy.word(address)
    }

    /// Ends a step: the return address leaves its register, which the call has overwritten.
    #[inline]
    fn return_to(&self, address: u64, frame: &mut Frame) {
        frame.position = Position::Calling(address & self.address_mask);
        frame.set(self.abi.return_address(), None);
    }

    #[inline(always)]
    pub fn step_by_offsets(&self, frame: &mut Frame, rule: &Offsets) -> Result<(), Stop> {
        let abi = self.abi;
        let caller_stack = match frame.get(rule.base) {
            Some(base) => base.wrapping_add_signed(rule.offset.into()),
            // On arm64 a step by the frame pointer loses the stack pointer, and this finds it again.
            None if rule.keeps_frame_pointer(abi) => frame
                .get(abi.frame_pointer())
                .ok_or(Stop::Unreadable)?
                .wrapping_add_signed(-i64::from(rule.saved[SAVED_FRAME_POINTER])),
            None => return Err(Stop::Unreadable),
        };
        // A base other than the stack pointer may come from a stack that the program has overwritten.
        match self.check_progress(frame, caller_stack) {
            Err(_) if rule.base != abi.stack_pointer => return Err(Stop::Unreadable),
            other => other?,
        }
        let place = |offset: i16| caller_stack.wrapping_add_signed(offset.into());
        let return_address = match rule.saved[SAVED_RETURN_ADDRESS] {
            UNCHANGED => frame.get(abi.return_address()),
            offset => self.restore(frame, abi.return_address(), place(offset)),
        };
        let return_address = return_address.ok_or(Stop::Unreadable)?;
        for (register, offset) in abi.saved.iter().zip(rule.saved) {
            if offset != UNCHANGED && *register != abi.return_address() {
                frame.set(*register, self.restore(frame, *register, place(offset)));
            }
        }
        frame.keep_registers(abi.saved_mask);
        frame.set(abi.stack_pointer, Some(caller_stack));
        self.return_to(return_address, frame);
        Ok(())
    }

    /// The frame pointer points to the caller's, and the return address follows that.
    pub fn step_by_frame_pointer(&self, frame: &mut Frame) -> Result<(), Stop> {
        let abi = self.abi;
        let lowest = frame.get(abi.stack_pointer).unwrap_or(0);
        let record = frame.get(abi.frame_pointer());
        let record = record.filter(|record| *record >= lowest && record.is_multiple_of(8));
        let record = record.ok_or(Stop::Unreadable)?;
        let caller_record = self.copy.word(record).ok_or(Stop::Unreadable)?;
        let return_address = self.copy.word(record.wrapping_add(8));
        let return_address = return_address.ok_or(Stop::Unreadable)?;
        if caller_record == record {
            return Err(Stop::Unreadable);
        }
        frame.keep_registers(0);
        frame.set(abi.frame_pointer(), Some(caller_record));
        // arm64 may keep the two anywhere in a frame.
        if abi.arch == Arch::X86_64 {
            frame.set(abi.stack_pointer, Some(record.wrapping_add(16)));
        }
        self.return_to(return_address, frame);
        Ok(())
    }

    fn register(&self, frame: &Frame, register: gimli::Register) -> Result<u64, Stop> {
        let register = u8::try_from(register.0).map_err(|_| Stop::Unreadable)?;
        // On x86-64 this number also stands for the instruction pointer.
        if self.abi.arch == Arch::X86_64 && register == self.abi.return_address() {
            return Ok(frame.position.address());
        }
        frame.get(register).ok_or(Stop::Unreadable)
    }

    fn evaluate(
        &self,
        frame: &Frame,
        code: Option<&[u8]>,
        first: Option<u64>,
    ) -> Result<u64, Stop> {
        let code = Slice::new(code.ok_or(Stop::Damaged)?, LittleEndian);
        let mut evaluation = Evaluation::<_, ExpressionStorage>::new_in(code, ENCODING);
        evaluation.set_max_iterations(MAX_OPERATIONS);
        if let Some(first) = first {
            evaluation.set_initial_value(first);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| Stop::Damaged)? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    let value = self.register(frame, register)?;
                    evaluation.resume_with_register(Value::Generic(value))
                }
                EvaluationResult::RequiresMemory {
                    address,
                    size: size @ 1..=8,
                    ..
                } => {
                    let word = self.copy.word(address).ok_or(Stop::Unreadable)?;
                    let value = word & u64::MAX >> (64 - 8 * size);
                    evaluation.resume_with_memory(Value::Generic(value))
                }
                _ => return Err(Stop::Damaged),
            };
        }
        match evaluation.as_result().first().map(|piece| &piece.location) {
            Some(Location::Address { address }) => Ok(*address),
            _ => Err(Stop::Damaged),
        }
    }

    /// A register's value in the caller. `None` if it is lost.
    fn value_by_rule(
        &self,
        frame: &Frame,
        row: &Row,
        register: u8,
        caller_stack: u64,
    ) -> Result<Option<u64>, Stop> {
        let evaluate = |place| match self.evaluate(frame, row.expression(place), Some(caller_stack))
        {
            Err(Stop::Unreadable) => Ok(None),
            other => other.map(Some),
        };
        let restore = |address| self.restore(frame, register, address);
        Ok(match row.rules.register(gimli::Register(register.into())) {
            None if register == self.abi.stack_pointer => Some(caller_stack),
            None | Some(RegisterRule::SameValue) => frame.get(register),
            Some(RegisterRule::Offset(offset)) => restore(caller_stack.wrapping_add_signed(offset)),
            Some(RegisterRule::ValOffset(offset)) => Some(caller_stack.wrapping_add_signed(offset)),
            Some(RegisterRule::Register(other)) => self.register(frame, other).ok(),
            Some(RegisterRule::Expression(place)) => evaluate(place)?.and_then(restore),
            Some(RegisterRule::ValExpression(place)) => evaluate(place)?,
            Some(_) => None,
        })
    }

    pub fn step_by_row(&self, frame: &mut Frame, row: &Row) -> Result<(), Stop> {
        let abi = self.abi;
        let caller_stack = match *row.rules.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.register(frame, register)?.wrapping_add_signed(offset)
            }
            CfaRule::Expression(place) => self.evaluate(frame, row.expression(place), None)?,
        };
        let mut caller = Frame::at(frame.position);
        for register in abi.saved.iter().chain([&abi.stack_pointer]) {
            let value = self.value_by_rule(frame, row, *register, caller_stack)?;
            caller.set(*register, value);
        }
        let stack = caller.get(abi.stack_pointer).ok_or(Stop::Unreadable)?;
        self.check_progress(frame, stack)
            .map_err(|_| Stop::Unreadable)?;
        let return_address = caller.get(abi.return_address()).ok_or(Stop::Unreadable)?;
        *frame = caller;
        self.return_to(return_address, frame);
        Ok(())
    }
}
