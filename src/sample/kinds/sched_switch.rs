//! The `sched_switch` tracepoint, which `runqueue` and `offcpu` both read.

use std::ffi::CStr;

use crate::decode::tracepoint::{Field, Format};
use crate::model::{Pid, Problem};
use crate::sample::plan::required_field;

/// What one busy CPU is expected to write.
pub const BYTES_PER_SECOND: u64 = 2 << 20;
pub const IDLE_TASK: Pid = 0;
/// The kernel's filters for the states of [`Leaving::Blocked`] and [`Leaving::Uninterruptible`], and for all others.
pub const BLOCKS: &CStr = c"prev_state & 15";
pub const DOES_NOT_BLOCK: &CStr = c"!(prev_state & 15)";

/// Why a thread leaves its CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leaving {
    /// It could go on running.
    Preempted,
    Blocked,
    /// It is blocked, and a signal would not wake it.
    Uninterruptible,
    /// It has exited, is parked, or is a kernel thread with no work.
    Done,
}

pub struct Switch {
    pub previous: Pid,
    pub leaving: Leaving,
    pub next: Pid,
}

#[derive(Clone, Copy)]
pub struct SwitchFields {
    previous: Field,
    previous_state: Field,
    next: Field,
}

impl SwitchFields {
    pub fn new(format: &Format) -> Result<Self, Problem> {
        Ok(Self {
            previous: required_field(format, "prev_pid")?,
            previous_state: required_field(format, "prev_state")?,
            next: required_field(format, "next_pid")?,
        })
    }

    #[inline]
    pub fn read(self, raw: &[u8]) -> Option<Switch> {
        // The bit that marks a preemption has moved between kernels, but always lies above the states.
        let leaving = match self.previous_state.read(raw)? & 0xFF {
            0 => Leaving::Preempted,
            2 => Leaving::Uninterruptible,
            1..0x10 => Leaving::Blocked,
            _ => Leaving::Done,
        };
        Some(Switch {
            previous: self.previous.read(raw)? as Pid,
            leaving,
            next: self.next.read(raw)? as Pid,
        })
    }
}
