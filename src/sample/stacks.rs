//! The stack of a sample: what its event must record for it, and how it is read.

use std::time::Instant;

use perf_event_open_sys::bindings::*;

use super::decoder::{Postponed, Sink};
use super::plan::Setup;
use super::recording::Recorded;
use crate::config::{SymbolDepth, Unwind};
use crate::decode::Words;
use crate::decode::record::{CpuMode, Sample};
use crate::model::{Arch, Attr};
use crate::runtimes::{Runtimes, Urgency};
use crate::tasks::{Location, ModuleId, Origin, Tasks};
use crate::unwind::{self, Loading, MAX_DEPTH, UnwindReport, Unwinder, UserState};

/// What a sample takes in a ring with no callers, with the kernel's chain, and with that and the registers.
const SAMPLE_BYTES: u64 = 64;
const SAMPLE_BYTES_WITH_CHAIN: u64 = 320;
const SAMPLE_BYTES_WITH_REGISTERS: u64 = 600;

/// Where a sample's callers come from.
pub enum Callers {
    None,
    /// The kernel's chain.
    FramePointers,
    /// The kernel's chain for its own frames, and the unwinder for the user's.
    Unwound(Box<Unwinding>),
}

pub struct Unwinding {
    unwinder: Unwinder,
    /// `None` for a recording, and if no language is wanted.
    runtimes: Option<Runtimes>,
}

/// The bytes that a sample of this event takes in a ring.
pub fn sample_bytes(attr: &Attr) -> u64 {
    if attr.samples(PERF_SAMPLE_STACK_USER) {
        SAMPLE_BYTES_WITH_REGISTERS + u64::from(attr.stack_user)
    } else if attr.samples(PERF_SAMPLE_CALLCHAIN) {
        SAMPLE_BYTES_WITH_CHAIN
    } else {
        SAMPLE_BYTES
    }
}

/// Adds what unwinding needs to an event that records the kernel's chain, if the session unwinds.
pub fn with_stack_copies(mut attr: Attr, setup: &Setup) -> Attr {
    // A session without symbols opens no file, and so has no tables.
    let is_wanted = attr.samples(PERF_SAMPLE_CALLCHAIN)
        && setup.settings.unwind() == Unwind::Auto
        && setup.symbols != SymbolDepth::None;
    let mask = unwind::register_mask(Arch::named(setup.node.host.machine.arch));
    if let Some(mask) = mask.filter(|_| is_wanted) {
        attr = attr.sampling(PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER);
        attr.regs_user = mask;
        attr.stack_user = setup.settings.stack_size();
    }
    attr
}

fn has_stack_copies(attr: &Attr) -> bool {
    attr.samples(PERF_SAMPLE_REGS_USER) && attr.samples(PERF_SAMPLE_STACK_USER)
}

/// The kernel's chain: its own part, and then the user's, each with its marker.
fn split_chain(chain: Words) -> (Words, Words) {
    let user = chain.iter().position(|word| word == PERF_CONTEXT_USER);
    let (kernel, user) = chain.0.split_at(user.unwrap_or(chain.0.len()));
    (Words(kernel), Words(user))
}

impl Callers {
    pub fn frame_pointers_if(is_wanted: bool) -> Self {
        if is_wanted {
            Self::FramePointers
        } else {
            Self::None
        }
    }

    fn unwound(unwinder: Option<Unwinder>, runtimes: Option<Runtimes>) -> Self {
        match unwinder {
            Some(unwinder) => Self::Unwound(Box::new(Unwinding { unwinder, runtimes })),
            None => Self::FramePointers,
        }
    }

    /// The best that a live event's samples allow.
    pub fn live(attr: &Attr, setup: &Setup) -> Self {
        if !has_stack_copies(attr) {
            return Self::frame_pointers_if(attr.samples(PERF_SAMPLE_CALLCHAIN));
        }
        let arch = Arch::named(setup.node.host.machine.arch);
        let store = setup.store.clone();
        let unwinder = Unwinder::new(store, arch, attr.regs_user, Loading::InBackground);
        Self::unwound(
            unwinder,
            Runtimes::new(setup.node.host.clone(), setup.languages),
        )
    }

    /// The best that a recorded event's samples allow. One that does not name its machine is taken for this one's.
    pub fn recorded(attr: &Attr, recorded: &Recorded) -> Self {
        if !has_stack_copies(attr) {
            return Self::FramePointers;
        }
        let machine = recorded.metadata.arch.as_deref();
        let arch = Arch::named(machine.unwrap_or(std::env::consts::ARCH));
        let store = recorded.store.clone();
        Self::unwound(
            Unwinder::new(store, arch, attr.regs_user, Loading::AtOnce),
            None,
        )
    }

    pub fn are_unwound(&self) -> bool {
        matches!(self, Self::Unwound(_))
    }

    pub fn urgency(&self) -> Urgency {
        let Self::Unwound(unwinding) = self else {
            return Urgency::Soon;
        };
        let runtimes = unwinding.runtimes.as_ref();
        runtimes.map_or(Urgency::Soon, |runtimes| runtimes.urgency(Instant::now()))
    }

    pub fn end_run(&mut self, tasks: &Tasks) -> UnwindReport {
        let Self::Unwound(unwinding) = self else {
            return UnwindReport::default();
        };
        let mut report = unwinding.unwinder.end_run();
        if let Some(runtimes) = &mut unwinding.runtimes {
            runtimes.end_run(tasks, &mut report);
        }
        report
    }

    /// Replaces `stack` by the sample's address and its callers.
    #[inline]
    pub fn read(
        &mut self,
        origin: Origin,
        sample: &Sample,
        sink: &mut Sink,
        stack: &mut Vec<Location>,
    ) -> Result<(), Postponed> {
        stack.clear();
        match self {
            Self::None => {}
            Self::FramePointers => read_chain(sample.callchain, origin, sample, sink, stack),
            Self::Unwound(unwinding) => read_unwound(unwinding, origin, sample, sink, stack)?,
        }
        if sample.ip == 0 && !stack.is_empty() {
            return Ok(());
        }
        let in_kernel = sample.mode == CpuMode::Kernel;
        // A runtime's function, or a gap under one, stands in place of the code that was running it.
        let mut code = stack.iter().filter(|location| **location != Location::GAP);
        if !in_kernel
            && code
                .next()
                .is_some_and(|top| top.module == ModuleId::RUNTIME)
        {
            return Ok(());
        }
        // A precise sample's address is not where the interrupt, and so the chain, began.
        let own = sink.tasks.locate(origin, sample.mode, sample.ip);
        match stack.first_mut() {
            Some(top) if (top.module == ModuleId::KERNEL) == in_kernel && *top != Location::GAP => {
                *top = own;
            }
            _ => stack.insert(0, own),
        }
        Ok(())
    }
}

fn read_unwound(
    unwinding: &mut Unwinding,
    origin: Origin,
    sample: &Sample,
    sink: &mut Sink,
    stack: &mut Vec<Location>,
) -> Result<(), Postponed> {
    // A guest's samples have the registers of the thread that runs it, which called none of its code.
    if sample.mode == CpuMode::Foreign {
        return Ok(());
    }
    if sample.is_32_bit {
        read_chain(sample.callchain, origin, sample, sink, stack);
        stack.push(Location::GAP);
        return Ok(());
    }
    let (kernel, user) = split_chain(sample.callchain);
    read_chain(kernel, origin, sample, sink, stack);
    let user = UserState {
        registers: sample.registers,
        stack: sample.stack,
        // The marker and the sampled address come first.
        chain: Words(user.0.get(2..).unwrap_or_default()),
    };
    let Unwinding { unwinder, runtimes } = unwinding;
    let unwound = match runtimes {
        Some(runtimes) => runtimes.unwind(unwinder, sink.tasks, origin, user, sample.time, stack),
        None => unwinder.unwind(sink.tasks, origin, user, None, stack),
    };
    match unwound {
        Err(unwind::TableComing) if sink.may_postpone => Err(Postponed),
        _ => Ok(()),
    }
}

#[inline]
pub fn read_chain(
    chain: Words,
    origin: Origin,
    sample: &Sample,
    sink: &mut Sink,
    stack: &mut Vec<Location>,
) {
    let mut mode = sample.mode;
    // The first address after each marker is where that mode was interrupted. The others are return addresses.
    let mut is_return_address = false;
    for word in chain.iter().take(MAX_DEPTH) {
        if word >= PERF_CONTEXT_MAX {
            mode = match word {
                PERF_CONTEXT_KERNEL => CpuMode::Kernel,
                PERF_CONTEXT_USER => CpuMode::User,
                _ => CpuMode::Foreign,
            };
            is_return_address = false;
            continue;
        }
        // A return address lies past its call, perhaps in the next function.
        let address = word.wrapping_sub(u64::from(is_return_address));
        let location = sink.tasks.locate(origin, mode, address);
        if location == Location::UNKNOWN && is_return_address {
            // Code without frame pointers has led the walk astray.
            break;
        }
        stack.push(location);
        is_return_address = true;
    }
}
