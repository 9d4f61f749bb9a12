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
use super::rests::{Rests, activity};
use super::scaler::Delta;
use super::switches::{Attribution, FLUSH, OWN_EVENTS, Switches, Trigger};
use crate::decode::record::{self, Record};
use crate::host::{Chip, Tree};
use crate::kernel::{Control, Event, NEVER, Node, Ring, Target, Trial};
use crate::model::{Attr, CpuId, Flag, Problem};

/// The most that a sampler holds besides the counted events: a leader and a timer, for the group and for the tracker.
pub const MAX_OWN_DESCRIPTORS: usize = 2 * OWN_EVENTS;
/// The timer's period in a slice.
const SLICE_TICK: Duration = Duration::from_micros(500);
/// The size of a tracker's sample: a header, an id, a time and a cgroup.
const TRACKER_SAMPLE_SIZE: usize = 32;
/// The timer's place in its perf group.
const TIMER: usize = 1;
/// The `config` of Intel's `slots` event.
const INTEL_SLOTS: u64 = 0x400;
/// The timer's period in a probe.
const PROBE_FLUSH: Duration = Duration::from_millis(1);

/// What one drain of the ring found, apart from counts.
pub struct Drained {
    pub samples: u64,
    pub lost_records: u64,
    /// Whether counts went to no cgroup, because the ring was full.
    pub has_gap: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Exact,
    /// The leaders count switches without sampling them.
    Resting,
    /// Only what lies between two of the timer's samples is evidence. The first and the last switch of a slice would
    /// favour the cgroups that switch most.
    SliceBeforeTick,
    SliceAfterTick,
}

/// When the kernel throttles the timer, Linux 6.16 and later stop its whole group, and say so under the leader's id. The
/// group's running time goes on, though it counts nothing.
struct Throttling {
    leader_id: u64,
    since: Option<u64>,
    /// The nanoseconds of it since the group was last read.
    since_reading: u64,
}

impl Throttling {
    fn of_group(leader_id: u64) -> Self {
        Self {
            leader_id,
            since: None,
            since_reading: 0,
        }
    }

    fn begin(&mut self, time: u64, id: u64) {
        if id == self.leader_id {
            self.since = Some(time);
        }
    }

    /// Returns for how long the group was stopped.
    fn end(&mut self, time: u64) -> u64 {
        let stopped = self
            .since
            .take()
            .map_or(0, |since| time.saturating_sub(since));
        self.since_reading += stopped;
        stopped
    }
}

pub struct SwitchSampler {
    group: PerfGroup,
    tracker: Option<PerfGroup>,
    ring: Ring,
    /// The attrs by which the samples are laid out.
    group_layout: Attr,
    tracker_layout: Attr,
    timer_id: u64,
    throttling: Throttling,
    timer_period: Duration,
    switches: Switches,
    mode: Mode,
    /// What a resting CPU has counted since the timer's last sample.
    since_tick: Attribution,
    pub rests: Rests,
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

/// Passes on what a resting CPU has counted: what has an owner to the totals, and the rest to be shared out.
fn hand_over(
    counted: &mut Attribution,
    is_evidence: bool,
    rests: &mut Rests,
    totals: &mut Attribution,
) {
    let switches_in_rests = std::mem::take(&mut counted.switches_in_rests);
    let switches = std::mem::take(&mut counted.switches);
    let in_rests = std::mem::take(&mut counted.in_rests);
    rests.unshared.add(&activity(&in_rests, switches_in_rests));
    if is_evidence {
        rests.evidence.whole.switches += switches.saturating_sub(switches_in_rests) as f64;
        for (cgroup, delta) in counted.by_cgroup.iter().filter(|(_, delta)| delta.ran > 0) {
            let seen = activity(delta, 0);
            rests.evidence.whole.add(&seen);
            rests.evidence.add_cgroup(*cgroup, &seen);
        }
    }
    totals.take_from(counted);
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
        let sampler = Self {
            timer_id: timer.id().map_err(explain)?,
            throttling: Throttling::of_group(group.leader().id().map_err(explain)?),
            group,
            tracker,
            ring,
            group_layout: group_attrs[0],
            tracker_layout: tracker_attrs[0],
            timer_period,
            switches: Switches::default(),
            mode: Mode::Exact,
            since_tick: Attribution::default(),
            rests: Rests::default(),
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
        delta.move_to_missed(std::mem::take(&mut self.throttling.since_reading));
        delta
    }

    pub fn drain(&mut self, tree: &Tree, attribution: &mut Attribution) -> Drained {
        let has_tracker = self.tracker.is_some();
        let mut samples = 0;
        let mut lost_records = 0;
        let was_full = self.ring.drain(|bytes| {
            // Linux 6.12, among others, gives all samples of one software event the id of whoever sampled it first.
            // So the group's samples are known by their size, and only the timer's by its id.
            let is_from_group = bytes.len() > TRACKER_SAMPLE_SIZE;
            let layout = if is_from_group {
                &self.group_layout
            } else {
                &self.tracker_layout
            };
            let mut sample = record::Sample::default();
            if record::is_sample(bytes)
                && record::read_sample(layout, bytes, &mut sample).is_some()
                && let Some(cgroup) = sample.cgroup
            {
                let record::Sample { id, time, read, .. } = sample;
                samples += 1;
                if is_from_group {
                    let trigger = if id == self.timer_id {
                        Trigger::Timer
                    } else {
                        Trigger::Switch
                    };
                    let time = has_tracker.then_some(time);
                    if self.mode == Mode::Exact && !self.switches.has_rested {
                        return self.switches.group_sample(
                            cgroup,
                            time,
                            read,
                            trigger,
                            attribution,
                        );
                    }
                    self.switches
                        .group_sample(cgroup, time, read, trigger, &mut self.since_tick);
                    let is_in_slice =
                        matches!(self.mode, Mode::SliceBeforeTick | Mode::SliceAfterTick);
                    if trigger == Trigger::Timer || !is_in_slice {
                        let is_evidence = self.mode == Mode::SliceAfterTick;
                        hand_over(
                            &mut self.since_tick,
                            is_evidence,
                            &mut self.rests,
                            attribution,
                        );
                    }
                    if trigger == Trigger::Timer && is_in_slice {
                        self.mode = Mode::SliceAfterTick;
                    }
                } else {
                    self.switches.tracker_sample(cgroup, time);
                }
            } else {
                match record::parse(layout, bytes) {
                    Some(Record::Throttle { time, id }) => self.throttling.begin(time, id),
                    Some(Record::Unthrottle { time }) => {
                        self.switches.throttled += self.throttling.end(time)
                    }
                    Some(Record::Cgroup { id, path }) => tree.learn(id, path),
                    Some(Record::Lost(count)) => {
                        lost_records += count;
                        self.switches.lose_track();
                    }
                    _ => {}
                }
            }
            if self.mode == Mode::Resting {
                self.switches.lose_track();
                self.switches.has_rested = true;
            }
        });
        Drained {
            samples,
            lost_records,
            has_gap: was_full || lost_records > 0,
        }
    }

    fn set_timer(&mut self, period: Duration) {
        let control = Control::Period(period.as_nanos() as u64);
        if period != self.timer_period && self.timer().control(control).is_ok() {
            self.timer_period = period;
        }
    }

    pub fn adjust_timer(&mut self) {
        let period = self.switches.next_timer_period(self.timer_period);
        if self.mode == Mode::Exact {
            self.set_timer(period);
        }
    }

    /// This and the next two fail only if the CPU has gone, and then the sampler is about to be closed.
    pub fn rest(&mut self, tree: &Tree, attribution: &mut Attribution) -> Drained {
        let _ = self.control_leaders(Control::Period(NEVER));
        self.set_timer(FLUSH);
        let drained = self.drain(tree, attribution);
        hand_over(&mut self.since_tick, false, &mut self.rests, attribution);
        self.mode = Mode::Resting;
        self.switches.lose_track();
        self.switches.has_rested = true;
        drained
    }

    pub fn begin_slice(&mut self) {
        self.mode = Mode::SliceBeforeTick;
        let _ = self.control_leaders(Control::Period(1));
        self.set_timer(SLICE_TICK);
    }

    pub fn resume(&mut self) {
        self.mode = Mode::Exact;
        let _ = self.control_leaders(Control::Period(1));
    }
}

/// Shows on one CPU that the shared engine works for this part: a sample must arrive, whole and with a cgroup.
pub fn probe(node: &Node, part: &Part, cpu: CpuId) -> Result<(), Problem> {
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
    let mut sampler = opened.map_err(|problem| Problem {
        remedy: remedy.into(),
        ..problem.about("the shared engine needs Linux 5.13")
    })?;
    let mut attribution = Attribution::default();
    let counted = within_trial(|| {
        sampler.drain(&node.directory.tree, &mut attribution);
        let mut deltas = attribution.by_cgroup.values();
        deltas.any(|delta| delta.counts.len() == part.counters.len())
    });
    if counted { Ok(()) } else { Err(starved(node)) }
}
