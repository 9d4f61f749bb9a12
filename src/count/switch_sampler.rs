//! The shared engine's events and ring on one CPU.
//!
//! The counted events follow a leader that samples every cgroup switch, and a timer that samples a CPU which stays in
//! one cgroup. Hardware events can be rotated off the PMU, and their leader with them. So they get a tracker too: the
//! same leader and timer alone, which always run.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use perf_event_open_sys::bindings::*;

use super::fit::{Part, starved, within_trial};
use super::perf_group::{PerfGroup, READ_FORMAT};
use super::scaler::Delta;
use super::switch_records::{Drained, Layouts, Mode, SwitchRecords};
use super::switches::{Attribution, FLUSH, OWN_EVENTS};
use crate::host::{Chip, Tree};
use crate::kernel::{Control, Event, NEVER, Node, Ring, Target, Trial};
use crate::model::{Attr, CpuId, Flag, Problem};

/// The most that a sampler holds besides the counted events: a leader and a timer, for the group and for the tracker.
pub const MAX_OWN_DESCRIPTORS: usize = 2 * OWN_EVENTS;
/// The timer's period in a slice.
const SLICE_TICK: Duration = Duration::from_micros(500);
/// The timer's place in its perf group.
const TIMER: usize = 1;
/// The `config` of Intel's `slots` event.
const INTEL_SLOTS: u64 = 0x400;
/// The timer's period in a probe.
const PROBE_FLUSH: Duration = Duration::from_millis(1);

pub struct SwitchSampler {
    group: PerfGroup,
    tracker: Option<PerfGroup>,
    ring: Ring,
    timer_period: Duration,
    pub records: SwitchRecords,
}

/// A leader that samples each cgroup switch, and a timer.
fn leader_and_timer(fields: u32, timer_period: Duration) -> Vec<Attr> {
    let leader = Attr {
        period: 1,
        read_format: READ_FORMAT,
        ..Attr::software(PERF_COUNT_SW_CGROUP_SWITCHES)
    };
    let timer = Attr {
        period: timer_period.as_nanos() as u64,
        ..Attr::software(PERF_COUNT_SW_CPU_CLOCK)
    };
    vec![leader.sampling(fields), timer.sampling(fields)]
}

/// The attrs of the group, and of the tracker.
fn attrs_of(part: &Part, timer_period: Duration) -> (Vec<Attr>, Vec<Attr>) {
    let mut fields = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_CGROUP;
    if part.is_hardware() {
        fields |= PERF_SAMPLE_TIME;
    }
    let mut group = leader_and_timer(fields | PERF_SAMPLE_READ, timer_period);
    group.extend(part.attrs());
    (group, leader_and_timer(fields, timer_period))
}

/// The same events at every context switch, since the agent has only one cgroup to switch in.
pub fn cost_trial(part: &Part) -> Trial {
    let (group, tracker) = attrs_of(part, FLUSH);
    let mut groups = vec![group];
    groups.extend(part.is_hardware().then_some(tracker));
    for group in &mut groups {
        group[0].config[0] = PERF_COUNT_SW_CONTEXT_SWITCHES.into();
    }
    Trial::Record(groups)
}

impl SwitchSampler {
    pub fn open(node: &Node, part: &Part, cpu: CpuId, ring_size: usize) -> Result<Self, Problem> {
        Self::open_with_timer(node, part, cpu, ring_size, FLUSH)
    }

    fn open_with_timer(
        node: &Node,
        part: &Part,
        cpu: CpuId,
        ring_size: usize,
        timer_period: Duration,
    ) -> Result<Self, Problem> {
        let needs_tracker = part.is_hardware();
        let (mut group_attrs, mut tracker_attrs) = attrs_of(part, timer_period);
        // CGROUP records name the cgroups that live too briefly to be listed. Only a running event writes them,
        // and only if it asks for another kind of record too: that of kernel symbols is the rarest.
        let always_running = if needs_tracker {
            &mut tracker_attrs[0]
        } else {
            &mut group_attrs[0]
        };
        *always_running = always_running.with(&[Flag::Cgroup, Flag::Ksymbol]);

        let explain = |error| node.explain(&Attr::software(PERF_COUNT_SW_CGROUP_SWITCHES), &error);
        let open = |attrs: &[Attr]| {
            PerfGroup::open_disabled(&*node.kernel, attrs.iter().copied(), Target::Cpu(cpu))
                .map_err(explain)
        };
        let group = open(&group_attrs)?;
        let tracker = if needs_tracker {
            Some(open(&tracker_attrs)?)
        } else {
            None
        };
        let ring =
            Ring::map(group.leader(), ring_size).map_err(|error| Problem::unmappable(&error))?;
        let timer = &group.events[TIMER];
        let tracker_events = tracker.iter().flat_map(|tracker| &tracker.events);
        for event in std::iter::once(timer).chain(tracker_events) {
            let output = Control::Output(group.leader().fd());
            event.control(output).map_err(explain)?;
        }
        let layouts = Layouts {
            group: group_attrs[0],
            tracker: tracker_attrs[0],
            has_tracker: needs_tracker,
            leader_id: group.leader().id().map_err(explain)?,
            timer_id: timer.id().map_err(explain)?,
        };
        let sampler = Self {
            group,
            tracker,
            ring,
            timer_period,
            records: SwitchRecords::new(layouts),
        };
        sampler.control_leaders(Control::Enable).map_err(explain)?;
        Ok(sampler)
    }

    fn control_leaders(&self, control: Control) -> io::Result<()> {
        if let Some(tracker) = &self.tracker {
            tracker.leader().control(control)?;
        }
        self.group.leader().control(control)
    }

    fn timer(&self) -> &dyn Event {
        &*self.group.events[TIMER]
    }

    pub fn wakeup(&self) -> BorrowedFd<'_> {
        self.group.leader().wakeup()
    }

    /// What the counted events counted on the whole CPU since the last call.
    pub fn cpu_delta(&mut self) -> Delta {
        let mut delta = self.group.delta();
        delta.counts.drain(..OWN_EVENTS.min(delta.counts.len()));
        delta.move_to_missed(self.records.take_throttled());
        delta
    }

    pub fn drain(&mut self, tree: &Tree, attribution: &mut Attribution) -> Drained {
        self.records.drain(&mut self.ring, tree, attribution)
    }

    fn set_timer(&mut self, period: Duration) {
        let control = Control::Period(period.as_nanos() as u64);
        if period != self.timer_period && self.timer().control(control).is_ok() {
            self.timer_period = period;
        }
    }

    pub fn adjust_timer(&mut self) {
        let period = self.records.switches.next_timer_period(self.timer_period);
        if self.records.mode == Mode::Exact {
            self.set_timer(period);
        }
    }

    /// This and the next two fail only if the CPU has gone, and then the sampler is about to be closed.
    pub fn rest(&mut self, tree: &Tree, attribution: &mut Attribution) -> Drained {
        let _ = self.control_leaders(Control::Period(NEVER));
        self.set_timer(FLUSH);
        let drained = self.drain(tree, attribution);
        self.records.begin_rest(attribution);
        drained
    }

    pub fn begin_slice(&mut self) {
        self.records.mode = Mode::SliceBeforeTick;
        let _ = self.control_leaders(Control::Period(1));
        self.set_timer(SLICE_TICK);
    }

    pub fn resume(&mut self) {
        self.records.mode = Mode::Exact;
        let _ = self.control_leaders(Control::Period(1));
    }
}

/// Shows on one CPU that the shared engine works for a part: a sample must arrive, whole and with a cgroup.
pub struct Probe {
    sampler: SwitchSampler,
    counters: usize,
}

impl Probe {
    pub fn start(node: &Node, part: &Part, cpu: CpuId) -> Result<Self, Problem> {
        let remedy = "use `engine: auto` or `engine: kernel`";
        let is_slots = |attr: Attr| attr.is_hardware() && attr.config[0] == INTEL_SLOTS;
        if matches!(node.host.machine.chip, Chip::Intel { .. }) && part.attrs().any(is_slots) {
            return Err(Problem::unsupported(
                "top-down events need `slots` to lead their group",
                remedy,
            ));
        }
        let smallest_ring = 0;
        let opened = SwitchSampler::open_with_timer(node, part, cpu, smallest_ring, PROBE_FLUSH);
        let sampler = opened.map_err(|problem| Problem {
            remedy: remedy.into(),
            ..problem.about("the shared engine needs Linux 5.13")
        })?;
        Ok(Self {
            sampler,
            counters: part.counters.len(),
        })
    }

    /// Whether such a sample has arrived since the last call.
    pub fn has_passed(&mut self, node: &Node) -> bool {
        let mut attribution = Attribution::default();
        self.sampler.drain(&node.directory.tree, &mut attribution);
        let mut deltas = attribution.by_cgroup.values();
        deltas.any(|delta| delta.counts.len() == self.counters)
    }

    /// Waits for the sample, for at most the time of a trial.
    pub fn wait(mut self, node: &Node) -> Result<(), Problem> {
        if within_trial(|| self.has_passed(node)) {
            Ok(())
        } else {
            Err(starved(node))
        }
    }
}
