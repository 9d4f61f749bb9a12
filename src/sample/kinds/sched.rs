//! The `sched_switch` tracepoint, which `runqueue` and `offcpu` both read.

use super::field;
use crate::decode::tracepoint::{Field, Format};
use crate::model::{Pid, Problem};

/// What one busy CPU is expected to write, in bytes a second.
pub const RATE: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leaving {
    /// It could go on running.
    Preempted,
    Blocked,
    /// It has exited, is parked, or is a kernel thread with no work.
    Done,
}

#[derive(Clone, Copy)]
pub struct Switch([Field; 3]);

impl Switch {
    pub fn new(format: &Format) -> Result<Self, Problem> {
        Ok(Self([
            field(format, "prev_pid")?,
            field(format, "prev_state")?,
            field(format, "next_pid")?,
        ]))
    }

    /// The thread that leaves, why, and the one that comes.
    #[inline]
    pub fn read(self, raw: &[u8]) -> Option<(Pid, Leaving, Pid)> {
        // The bit that marks a preemption has moved between kernels, but always lies above the states.
        let leaving = match self.0[1].read(raw)? & 0xFF {
            0 => Leaving::Preempted,
            1..0x10 => Leaving::Blocked,
            _ => Leaving::Done,
        };
        Some((
            self.0[0].read(raw)? as Pid,
            leaving,
            self.0[2].read(raw)? as Pid,
        ))
    }
}
