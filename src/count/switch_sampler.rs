//! The shared engine's events and ring on one CPU.
//!
//! The counted events follow a leader that samples every cgroup switch, and a timer that samples a CPU which stays in
//! one cgroup. Hardware events can be rotated off the PMU, and their leader with them. So they get a tracker too: the
//! same leader and timer alone, which always run.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::*;

use super::fit::{Part, starved, within_trial};
use super::perf_group::{PerfGroup, READ_FORMAT};
use super::scaler::Delta;
use super::switches::{Attribution, FLUSH, OWN_EVENTS, Progress, Switches, Trigger};
use crate::decode::record::{self, Record};
use crate::host::{Chip, Tree};
use crate::kernel::{Control, Event, Node, Ring, Target};
use crate::model::{Attr, CpuId, Flag, Problem};

/// The most that a sampler holds besides the counted events: a leader and a timer, for the group and for the tracker.
pub const MAX_OWN_DESCRIPTORS: usize = 2 * OWN_EVENTS;
/// The shortest time over which the switch rate is judged.
pub const RATE_WINDOW: Duration = Duration::from_millis(50);
/// The longest that the duty cycle stops sampling for.
const MAX_SUSPENSION: Duration = Duration::from_secs(5);
/// A period that switches never reach: the leader then counts without sampling.
const NEVER: u64 = 1 << 62;
/// The size of a tracker's sample: a header, an id, a time and a cgroup.
const TRACKER_SAMPLE_SIZE: usize = 32;
/// The timer's place in its perf group.
const TIMER: usize = 1;
/// The `config` of Intel's `slots` event.
const INTEL_SLOTS: u64 = 0x400;
/// The timer's period in a probe.
const PROBE_FLUSH: Duration = Duration::from_millis(1);
const NANOSECONDS_A_SECOND: u64 = 1_000_000_000;

/// What one drain of the ring found, apart from counts.
pub struct Drained {
    pub lost_records: u64,
    /// Whether counts went to no cgroup, because the ring was full or sampling was suspended.
    pub has_gap: bool,
}

pub struct SwitchSampler {
    group: PerfGroup,
    tracker: Option<PerfGroup>,
    ring: Ring,
    /// The attrs by which the samples are laid out.
    group_layout: Attr,
    tracker_layout: Attr,
    timer_id: u64,
    timer_period: Duration,
    switches: Switches,
    /// The progress when the switch rate was last judged.
    judged: Progress,
    /// While this is set, the duty cycle has stopped the sampling of switches.
    suspended_until: Option<Instant>,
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
        let mut fields = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_CGROUP;
        if needs_tracker {
            fields |= PERF_SAMPLE_TIME;
        }
        let mut group_attrs = leader_and_timer(fields | PERF_SAMPLE_READ, timer_period);
        group_attrs.extend(part.attrs());
        let mut tracker_attrs = leader_and_timer(fields, timer_period);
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
            group,
            tracker,
            ring,
            group_layout: group_attrs[0],
            tracker_layout: tracker_attrs[0],
            timer_period,
            switches: Switches::default(),
            judged: Progress::default(),
            suspended_until: None,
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
        delta
    }

    pub fn drain(&mut self, tree: &Tree, attribution: &mut Attribution) -> Drained {
        let has_tracker = self.tracker.is_some();
        let is_suspended = self.suspended_until.is_some();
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
            match record::parse(layout, bytes) {
                Some(Record::Sample(record::Sample {
                    cgroup: Some(cgroup),
                    id,
                    time,
                    read,
                    ..
                })) => {
                    if is_from_group {
                        let trigger = if id == self.timer_id {
                            Trigger::Timer
                        } else {
                            Trigger::Switch
                        };
                        let time = has_tracker.then_some(time);
                        self.switches
                            .group_sample(cgroup, time, read, trigger, attribution);
                    } else {
                        self.switches.tracker_sample(cgroup, time);
                    }
                }
                Some(Record::Cgroup { id, path }) => tree.learn(id, path),
                Some(Record::Lost(count)) => {
                    lost_records += count;
                    self.switches.lose_track();
                }
                _ => {}
            }
            if is_suspended {
                self.switches.lose_track();
            }
        });
        Drained {
            lost_records,
            has_gap: was_full || lost_records > 0 || is_suspended,
        }
    }

    pub fn adjust_timer(&mut self) {
        let period = self.switches.next_timer_period(self.timer_period);
        let control = Control::Period(period.as_nanos() as u64);
        if period != self.timer_period && self.timer().control(control).is_ok() {
            self.timer_period = period;
        }
    }

    /// The duty cycle: suspends the sampling of switches for long enough to bring their mean rate down to `max_rate`,
    /// and then resumes it. If this call suspends it, the result says until when.
    pub fn limit_rate(&mut self, max_rate: u64) -> Option<Instant> {
        let now = Instant::now();
        let progress = self.switches.progress();
        if let Some(until) = self.suspended_until {
            if now >= until {
                self.suspended_until = None;
                // This fails only if the CPU has gone, and then the sampler is about to be closed.
                let _ = self.control_leaders(Control::Period(1));
                self.switches.lose_track();
                self.judged = progress;
            }
            return None;
        }
        let window = Duration::from_nanos(progress.ran.saturating_sub(self.judged.ran));
        if window < RATE_WINDOW {
            return None;
        }
        let switches = progress.switches.saturating_sub(self.judged.switches);
        self.judged = progress;
        let time_at_max_rate =
            Duration::from_nanos(switches.saturating_mul(NANOSECONDS_A_SECOND) / max_rate);
        let suspension = time_at_max_rate.saturating_sub(window).min(MAX_SUSPENSION);
        if !suspension.is_zero() && self.control_leaders(Control::Period(NEVER)).is_ok() {
            self.suspended_until = Some(now + suspension);
        }
        self.suspended_until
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
