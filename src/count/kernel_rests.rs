//! What the kernel engine needs on one CPU in order to rest: the rate of its switches, and the CPU's own counts.

use std::io;
use std::os::fd::BorrowedFd;

use perf_event_open_sys::bindings::{
    PERF_COUNT_SW_CGROUP_SWITCHES, PERF_COUNT_SW_CONTEXT_SWITCHES,
};

use super::fit::Part;
use super::perf_group::PerfGroup;
use super::rests::{Rests, activity};
use crate::kernel::{Control, NEVER, Node, Ring, Target};
use crate::model::{Attr, CpuId};
use crate::overhead::Activity;

/// The engine is woken after so many switches.
const SWITCHES_A_WAKEUP: u64 = 2048;

pub struct CpuRests {
    /// Its records only wake the engine.
    switches: PerfGroup,
    ring: Ring,
    /// The part's events on the whole CPU, while it rests. Its cgroups' events are then disabled between slices.
    whole: Option<PerfGroup>,
    /// Those that were read in this slice, and are not yet part of an [`Activity`].
    slice_switches: u64,
    pub rests: Rests,
}

impl CpuRests {
    /// Before Linux 5.13 all context switches stand in for those between cgroups.
    pub fn open(node: &Node, cpu: CpuId) -> io::Result<Self> {
        let open = |event| {
            let attr = Attr {
                period: SWITCHES_A_WAKEUP,
                wakeup: 1,
                ..Attr::software(event)
            };
            PerfGroup::open(&*node.kernel, [attr], Target::Cpu(cpu))
        };
        let switches = open(PERF_COUNT_SW_CGROUP_SWITCHES)
            .or_else(|_| open(PERF_COUNT_SW_CONTEXT_SWITCHES))?;
        let smallest_ring = 0;
        Ok(Self {
            ring: Ring::map(switches.leader(), smallest_ring)?,
            switches,
            whole: None,
            slice_switches: 0,
            rests: Rests::default(),
        })
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.switches.leader().wakeup()
    }

    pub fn is_resting(&self) -> bool {
        self.whole.is_some()
    }

    /// The switches since the last call, of a CPU that does not rest.
    pub fn drain(&mut self) -> u64 {
        let mut records = 0;
        self.ring.drain(|_| records += 1);
        if self.is_resting() {
            0
        } else {
            records * SWITCHES_A_WAKEUP
        }
    }

    /// The same, of a CPU that is in a slice.
    pub fn switches_in_slice(&mut self) -> u64 {
        if !self.is_resting() {
            return 0;
        }
        let switches: u64 = self.switches.delta().counts.iter().sum();
        self.slice_switches += switches;
        switches
    }

    pub fn rest(&mut self, node: &Node, part: &Part, cpu: CpuId) -> io::Result<()> {
        self.whole = Some(PerfGroup::open(
            &*node.kernel,
            part.attrs(),
            Target::Cpu(cpu),
        )?);
        self.switches.delta();
        self.switches.leader().control(Control::Period(NEVER))
    }

    pub fn resume(&mut self) {
        self.whole = None;
        let _ = self
            .switches
            .leader()
            .control(Control::Period(SWITCHES_A_WAKEUP));
    }

    /// What a resting CPU has done since the last call.
    pub fn take_activity(&mut self) -> Activity {
        let Some(whole) = &mut self.whole else {
            return Activity::default();
        };
        let switches: u64 = self.switches.delta().counts.iter().sum();
        activity(
            &whole.delta(),
            switches + std::mem::take(&mut self.slice_switches),
        )
    }
}
