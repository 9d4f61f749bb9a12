//! Registers and a copy of the stack to frames: by a file's unwind table, and where that has nothing, by the frame
//! pointer. Only addresses of code come out, and a stack that stops short ends in a gap.

mod frames;
mod registers;
mod rule;
mod rules;
mod signal;
mod step;

use std::sync::Arc;

pub use frames::{Code, CodeKind, Frames, RuntimeFrames, Step};
use registers::{Abi, StackCopy};
pub use registers::{Frame, Position, Register};
pub use rule::Offsets;
use rule::Rule;
pub use rules::{Loading, UnwindReport};
use rules::{Missing, Rules};
pub use step::Stack;
use step::Stop;

use crate::decode::Words;
use crate::decode::record::CpuMode;
use crate::model::Arch;
use crate::symbols::{ModuleStore, Row, UnwindTable};
use crate::tasks::{Location, ModuleId, Origin, Tasks};

/// The deepest stack that is kept.
pub const MAX_DEPTH: usize = 256;
/// The size of an arm64 address on most kernels.
const USUAL_ARM64_ADDRESS_BITS: u32 = 48;
/// Where a system call returns its result, on both instruction sets.
const RESULT_REGISTER: Register = 0;

/// The registers that a sample must have on this instruction set. `None` if its stacks cannot be unwound.
pub fn register_mask(arch: Arch) -> Option<u64> {
    Some(Abi::of(arch)?.perf_mask)
}

/// What a sample holds of its thread's user side.
#[derive(Clone, Copy)]
pub struct UserState<'a> {
    pub registers: Words<'a>,
    pub stack: &'a [u8],
    /// The return addresses that the kernel found by frame pointers. They go on past the copy.
    pub chain: Words<'a>,
}

/// A table that the stack needs is being read. The stack is left as it would be without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TableComing;

/// How a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Root,
    Short,
    /// A table is at fault.
    Damaged,
    TableComing,
}

impl From<Missing> for Ending {
    fn from(missing: Missing) -> Self {
        match missing {
            Missing::Coming => Self::TableComing,
            Missing::Table => Self::Short,
            Missing::Budget => Self::Damaged,
        }
    }
}

pub struct Unwinder {
    abi: &'static Abi,
    register_mask: u64,
    address_mask: u64,
    rules: Rules,
}

/// The bits of a user address. This kernel's are known, since it puts a thread's stack near the highest.
fn address_mask(arch: Arch, loading: Loading) -> u64 {
    let on_own_stack = std::ptr::from_ref(&arch).addr() as u64;
    match (arch, loading) {
        (Arch::Arm64, Loading::InBackground) => u64::MAX >> on_own_stack.leading_zeros(),
        (Arch::Arm64, Loading::AtOnce) => (1 << USUAL_ARM64_ADDRESS_BITS) - 1,
        _ => u64::MAX,
    }
}

impl Unwinder {
    /// `register_mask` says which registers the samples have. `None` for an instruction set that is not known.
    pub fn new(
        store: ModuleStore,
        arch: Arch,
        register_mask: u64,
        loading: Loading,
    ) -> Option<Self> {
        let abi = Abi::of(arch)?;
        Some(Self {
            abi,
            register_mask,
            address_mask: address_mask(arch, loading),
            rules: Rules::new(store, abi, loading),
        })
    }

    /// Appends a sample's user frames, the innermost first. A kernel thread has none.
    pub fn unwind(
        &mut self,
        tasks: &mut Tasks,
        origin: Origin,
        user: UserState,
        mut runtime: Option<&mut dyn RuntimeFrames>,
        frames: &mut Vec<Location>,
    ) -> Result<(), TableComing> {
        let Some(first) = Frame::sampled(self.abi, self.register_mask, user.registers) else {
            return Ok(());
        };
        self.rules.begin_stack();
        let copy = StackCopy {
            start: first.get(self.abi.stack_pointer).unwrap_or(0),
            bytes: user.stack,
        };
        let mut walk = Walk {
            stack: Stack {
                abi: self.abi,
                copy,
                address_mask: self.address_mask,
            },
            first_record: first.get(self.abi.frame_pointer()),
            chain: user.chain,
            rules: &mut self.rules,
            frames: Frames {
                tasks,
                origin,
                locations: frames,
            },
        };
        let ending = match &mut runtime {
            Some(runtime) => walk.run_with(first, *runtime),
            None => walk.run(first),
        };
        if ending != Ending::Root {
            walk.frames.locations.push(Location::GAP);
        }
        if let Some(runtime) = runtime {
            runtime.finish(&walk.stack, &mut walk.frames);
        }
        match ending {
            Ending::TableComing => return Err(TableComing),
            Ending::Damaged => self
                .rules
                .report
                .shortfall
                .dropped
                .add("bad_unwind_table", 1),
            Ending::Root | Ending::Short => {}
        }
        Ok(())
    }

    /// The table of the file that is mapped at an address, if it has one.
    pub fn table_at(
        &mut self,
        tasks: &mut Tasks,
        origin: Origin,
        address: u64,
    ) -> Result<Option<Arc<UnwindTable>>, TableComing> {
        let location = tasks.locate(origin, CpuMode::User, address);
        match self.rules.fetch(location.module, &tasks.tables) {
            Err(Missing::Coming) => Err(TableComing),
            fetched => Ok(fetched.ok().flatten()),
        }
    }

    pub fn end_run(&mut self) -> UnwindReport {
        self.rules.end_run()
    }
}

/// The unwinding of one sample.
struct Walk<'a> {
    stack: Stack<'a>,
    /// The sampled frame pointer, from which the kernel's chain began.
    first_record: Option<u64>,
    chain: Words<'a>,
    rules: &'a mut Rules,
    frames: Frames<'a>,
}

impl<'a> Walk<'a> {
    /// Adds a frame, and returns it with its rule.
    #[inline(always)]
    fn add(&mut self, position: Position) -> Result<(Location, Rule), Ending> {
        let location = self.frames.locate(position.code());
        let is_call = matches!(position, Position::Calling(_));
        // What returns to no code was no return address.
        if (location == Location::UNKNOWN && is_call) || self.frames.locations.len() >= MAX_DEPTH {
            return Err(Ending::Short);
        }
        self.frames.locations.push(location);
        Ok((
            location,
            self.rules.at(location, &self.frames.tasks.tables)?,
        ))
    }

    /// Offers a frame to a runtime, and steps over it if the runtime leaves it.
    fn step_with(
        &mut self,
        frame: &mut Frame,
        runtime: &mut dyn RuntimeFrames,
    ) -> Result<(), Ending> {
        let (location, rule) = self.add(frame.position)?;
        self.frames.locations.pop();
        let kind = match rule {
            Rule::Generated => CodeKind::Generated,
            Rule::Uncovered => CodeKind::Uncovered,
            _ => CodeKind::Other,
        };
        match runtime.step(
            frame,
            Code { location, kind },
            &self.stack,
            &mut self.frames,
        ) {
            Step::Caller => Ok(()),
            Step::Stuck => Err(Ending::Short),
            Step::Native => {
                self.frames.locations.push(location);
                self.step(frame, location, rule)
            }
        }
    }

    /// A runtime's step may add no frame, so the steps are counted.
    fn run_with(&mut self, mut frame: Frame, runtime: &mut dyn RuntimeFrames) -> Ending {
        let mut endings = (0..2 * MAX_DEPTH).map(|_| self.step_with(&mut frame, runtime));
        endings.find_map(Result::err).unwrap_or(Ending::Short)
    }

    fn run(&mut self, mut frame: Frame) -> Ending {
        loop {
            let stepped = self
                .add(frame.position)
                .and_then(|(location, rule)| self.step(&mut frame, location, rule));
            if let Err(ending) = stepped {
                return ending;
            }
        }
    }

    /// Makes a frame its caller's.
    #[inline(always)]
    fn step(&mut self, frame: &mut Frame, location: Location, rule: Rule) -> Result<(), Ending> {
        let (stack, abi) = (&self.stack, self.stack.abi);
        let is_interrupted = matches!(frame.position, Position::Interrupted(_));
        let stepped = match rule {
            Rule::Root => return Err(Ending::Root),
            Rule::Damaged => Err(Stop::Damaged),
            Rule::CloneCall if frame.get(RESULT_REGISTER) == Some(0) => return Err(Ending::Root),
            Rule::CloneCall => stack.step_by_offsets(frame, &Offsets::frameless(abi)),
            Rule::Offsets(offsets) => stack.step_by_offsets(frame, &offsets),
            Rule::Expressions => {
                let step = |row: &Row| stack.step_by_row(frame, row);
                let stepped = self
                    .rules
                    .read_row(location, &self.frames.tasks.tables, step)?;
                stepped.unwrap_or(Err(Stop::Damaged))
            }
            Rule::GoPrologue if is_interrupted => {
                stack.step_by_offsets(frame, &Offsets::sized(abi, 16))
            }
            Rule::GoFrame | Rule::GoPrologue if frame.get(abi.frame_pointer()) == Some(0) => {
                return Err(Ending::Root);
            }
            Rule::GoFrame | Rule::GoPrologue | Rule::Generated => {
                stack.step_by_frame_pointer(frame)
            }
            Rule::Uncovered | Rule::SignalReturn => match signal::interrupted_frame(stack, frame) {
                Some(interrupted) => {
                    *frame = interrupted;
                    Ok(())
                }
                None if rule == Rule::Uncovered => {
                    match self.caller_in_link_register(frame, location) {
                        Some(caller) => {
                            *frame = caller;
                            Ok(())
                        }
                        None => self.stack.step_by_frame_pointer(frame),
                    }
                }
                None => Err(Stop::Unreadable),
            },
        };
        match stepped {
            Ok(()) => Ok(()),
            Err(Stop::Unreadable) if rule.is_in_chain(abi) => Err(self.follow_chain(frame)),
            Err(Stop::Unreadable) => Err(Ending::Short),
            Err(Stop::Damaged) => Err(Ending::Damaged),
        }
    }

    /// arm64's vdso has no table, and its functions may make no frame record. A link register that points into another
    /// file is still the return address, since any call would have left it pointing into this one.
    fn caller_in_link_register(&mut self, frame: &Frame, location: Location) -> Option<Frame> {
        let (abi, mask) = (self.stack.abi, self.stack.address_mask);
        let address = frame.get(abi.return_address())? & mask;
        let record = frame.get(abi.frame_pointer())?;
        let in_record = self.stack.copy.word(record.wrapping_add(8));
        let module = self.frames.locate(address).module;
        if in_record.is_some_and(|saved| saved & mask == address)
            || [location.module, ModuleId::UNKNOWN].contains(&module)
        {
            return None;
        }
        // How far it has lowered the stack pointer is not known.
        let mut caller = Frame::at(Position::Calling(address));
        caller.set(abi.frame_pointer(), Some(record));
        Some(caller)
    }

    /// The part of the kernel's chain from a frame pointer on. `None` unless the copy shows that it passed there.
    fn chain_from(&self, wanted: u64) -> Option<Words<'a>> {
        let mut record = self.first_record?;
        let mut rest = self.chain;
        while record != wanted {
            let saved = self.stack.copy.word(record.checked_add(8)?)?;
            if (saved ^ rest.get(0)?) & self.stack.address_mask != 0 {
                return None;
            }
            record = self.stack.copy.word(record)?;
            rest = Words(&rest.0[1..]);
        }
        Some(rest)
    }

    /// Goes on past the copy, for as long as each function keeps a frame pointer.
    #[cold]
    fn follow_chain(&mut self, frame: &Frame) -> Ending {
        let abi = self.stack.abi;
        let record = frame.get(abi.frame_pointer());
        let chain = record.and_then(|record| self.chain_from(record));
        for address in chain.unwrap_or_default().iter() {
            match self.add(Position::Calling(address & self.stack.address_mask)) {
                Ok((_, Rule::Root)) => return Ending::Root,
                Ok((_, rule)) if rule.is_in_chain(abi) => {}
                Ok(_) => break,
                Err(ending) => return ending,
            }
        }
        Ending::Short
    }
}
