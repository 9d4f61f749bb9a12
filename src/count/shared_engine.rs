//! Per-cgroup counts from one group for each CPU, sampled at cgroup switches. It gives the per-CPU counts too.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::*;

use super::cpus::Spell;
use super::fit::{Part, starved, within_trial};
use super::ledger::{Ledger, Party};
use super::perf_group::{PerfGroup, READ_FORMAT};
use super::scaler::Scaler;
use super::switches::{Earnings, FLUSH, OWN_EVENTS, Switches};
use super::{Context, Meter};
use crate::decode::record::{self, Record};
use crate::host::{Chip, Tree};
use crate::identity::{Directory, Selection};
use crate::kernel::{Control, Node, Ring, Target};
use crate::model::{Attr, CgroupId, CpuId, Flag, Map, Problem, Text};

/// The shortest time over which the switch rate is judged.
const RATE_WINDOW: Duration = Duration::from_millis(50);
const MAX_REST: Duration = Duration::from_secs(5);
/// How long after its last rest the engine still reports a duty cycle.
const DUTY_NOTICE: Duration = Duration::from_secs(10);
/// A period that switches never reach: the leader then counts without sampling.
const NEVER: u64 = 1 << 62;
/// The rings of one part share this much, within the bounds for each.
const RING_MEMORY: usize = 4 << 20;
const RING_BOUNDS: (usize, usize) = (32 << 10, 512 << 10);

/// A header, an id, a time and a cgroup.
const TRACKER_SAMPLE: usize = 32;

/// One CPU's events and ring.
struct Tap {
    group: PerfGroup,
    tracker: Option<PerfGroup>,
    ring: Ring,
    /// The attrs by which the group's and the tracker's samples are laid out.
    layouts: [Attr; 2],
    /// The id of the group's timer.
    timer: u64,
    flush: Duration,
    switches: Switches,
    scaler: Scaler,
    /// [`Switches::progress`] when the rate was last judged.
    judged: (u64, u64),
    resting_until: Option<Instant>,
}

impl Tap {
    fn open(
        node: &Node,
        part: &Part,
        cpu: CpuId,
        flush: Duration,
        ring_size: usize,
    ) -> Result<Self, Problem> {
        let refused = |error| node.explain(&Attr::software(PERF_COUNT_SW_CGROUP_SWITCHES), &error);
        let fields = PERF_SAMPLE_IDENTIFIER
            | PERF_SAMPLE_CGROUP
            | if part.is_hardware() {
                PERF_SAMPLE_TIME
            } else {
                0
            };
        let pair = |fields| {
            let switches = Attr {
                period: 1,
                read_format: READ_FORMAT,
                ..Attr::software(PERF_COUNT_SW_CGROUP_SWITCHES)
            };
            let timer = Attr {
                period: flush.as_nanos() as u64,
                ..Attr::software(PERF_COUNT_SW_CPU_CLOCK)
            };
            [switches.sampling(fields), timer.sampling(fields)]
        };
        let (mut sampled, mut tracking) = (pair(fields | PERF_SAMPLE_READ), pair(fields));
        // CGROUP records name the cgroups that live too briefly to be listed. Only a running event writes them,
        // and only if it asks for another kind of record too: that of kernel symbols is the rarest.
        let announcer = if part.is_hardware() {
            &mut tracking[0]
        } else {
            &mut sampled[0]
        };
        *announcer = announcer.with(&[Flag::Cgroup, Flag::Ksymbol]);
        let open = |attrs: Vec<Attr>| {
            PerfGroup::open_disabled(&*node.kernel, attrs, Target::Cpu(cpu)).map_err(refused)
        };
        let group = open(sampled.into_iter().chain(part.attrs()).collect())?;
        let tracker = part
            .is_hardware()
            .then(|| open(tracking.to_vec()))
            .transpose()?;
        let ring =
            Ring::map(group.leader(), ring_size).map_err(|error| Problem::unmappable(&error))?;
        for event in group.events[1..OWN_EVENTS]
            .iter()
            .chain(tracker.iter().flat_map(|tracker| &tracker.events))
        {
            event
                .control(Control::Output(group.leader().fd()))
                .map_err(refused)?;
        }
        let timer = group.events[1].id().map_err(refused)?;
        let (switches, scaler, judged) = Default::default();
        let tap = Self {
            group,
            tracker,
            ring,
            layouts: [sampled[0], tracking[0]],
            timer,
            flush,
            switches,
            scaler,
            judged,
            resting_until: None,
        };
        tap.control(Control::Enable).map_err(refused)?;
        Ok(tap)
    }

    fn control(&self, control: Control) -> std::io::Result<()> {
        self.tracker
            .iter()
            .chain([&self.group])
            .try_for_each(|group| group.leader().control(control))
    }

    /// Returns how many records were lost.
    fn drain(&mut self, tree: &Tree, earnings: &mut Earnings) -> u64 {
        let (mut lost, tracked, resting) =
            (0, self.tracker.is_some(), self.resting_until.is_some());
        self.ring.drain(|bytes| {
            // Linux 6.12, among others, gives all samples of one software event the id of whoever sampled it first.
            // So the group's are known by their reading, and only the timer's by its id.
            let own = bytes.len() > TRACKER_SAMPLE;
            match record::parse(&self.layouts[usize::from(!own)], bytes) {
                Some(Record::Sample(record::Sample {
                    cgroup: Some(cgroup),
                    id,
                    time,
                    read,
                    ..
                })) if own => {
                    self.switches.reading(
                        cgroup,
                        tracked.then_some(time),
                        read,
                        id != self.timer,
                        earnings,
                    );
                }
                Some(Record::Sample(record::Sample {
                    cgroup: Some(cgroup),
                    time,
                    ..
                })) => self.switches.turn(cgroup, time),
                Some(Record::Cgroup { id, path }) => tree.learn(id, path),
                Some(Record::Lost(count)) => {
                    lost += count;
                    self.switches.lose_track();
                }
                _ => {}
            }
            if resting {
                self.switches.lose_track();
            }
        });
        lost
    }

    fn retime(&mut self) {
        let flush = self.switches.next_flush(self.flush);
        if flush != self.flush
            && self.group.events[1]
                .control(Control::Period(flush.as_nanos() as u64))
                .is_ok()
        {
            self.flush = flush;
        }
    }

    /// Stops sampling switches for long enough to bring their mean rate down to the limit. Says whether it stopped.
    fn pace(&mut self, max_rate: u64) -> bool {
        let (now, progress) = (Instant::now(), self.switches.progress());
        let window = Duration::from_nanos(progress.1.saturating_sub(self.judged.1));
        if self.resting_until.take_if(|until| now >= *until).is_some() {
            let _ = self.control(Control::Period(1));
            self.switches.lose_track();
            self.judged = progress;
        } else if self.resting_until.is_none() && window >= RATE_WINDOW {
            let switches = progress
                .0
                .saturating_sub(std::mem::replace(&mut self.judged, progress).0);
            let rest = Duration::from_nanos(switches.saturating_mul(1_000_000_000) / max_rate)
                .saturating_sub(window);
            if !rest.is_zero() && self.control(Control::Period(NEVER)).is_ok() {
                self.resting_until = Some(now + rest.min(MAX_REST));
                return true;
            }
        }
        false
    }
}

/// Shows on one CPU that the engine works for this part: a sample must arrive, whole and with a cgroup.
pub fn probe(node: &Node, part: &Part, cpu: CpuId) -> Result<(), Problem> {
    let remedy = "use `engine: auto` or `engine: kernel`";
    let is_slots = |attr: Attr| attr.is_hardware() && attr.config[0] == 0x400;
    if matches!(node.host.machine.chip, Chip::Intel { .. }) && part.attrs().any(is_slots) {
        return Err(Problem::unsupported(
            "top-down events need `slots` to lead their group",
            remedy,
        ));
    }
    let opened = Tap::open(node, part, cpu, Duration::from_millis(1), 0);
    let mut tap = opened.map_err(|problem| Problem {
        remedy: remedy.into(),
        ..problem.about("the shared engine needs Linux 5.13")
    })?;
    let mut earnings = Earnings::default();
    let counted = within_trial(|| {
        tap.drain(&node.directory.tree, &mut earnings);
        earnings
            .by_cgroup
            .values()
            .any(|delta| delta.counts.len() == part.counters.len())
    });
    if counted { Ok(()) } else { Err(starved(node)) }
}

pub struct SharedEngine {
    part: Part,
    selection: Selection,
    directory: Arc<Directory>,
    per_cpu: bool,
    max_rate: u64,
    taps: BTreeMap<Spell, Tap>,
    earnings: Earnings,
    /// For each cgroup that has run: its scaler, and the selected cgroups that it counts in.
    leaves: Map<CgroupId, (Scaler, Option<Vec<Text>>)>,
    generation: u64,
    rested: Option<Instant>,
    problem: Option<Problem>,
}

impl SharedEngine {
    pub fn new(
        node: &Node,
        part: Part,
        selection: Selection,
        per_cpu: bool,
        max_rate: u64,
    ) -> Self {
        let (taps, earnings, leaves) = Default::default();
        let directory = node.directory.clone();
        Self {
            part,
            selection,
            directory,
            per_cpu,
            max_rate,
            taps,
            earnings,
            leaves,
            generation: 0,
            rested: None,
            problem: None,
        }
    }

    fn drain(&mut self, ledger: &mut Ledger) {
        for tap in self.taps.values_mut() {
            ledger.dropped(
                "lost_records",
                tap.drain(&self.directory.tree, &mut self.earnings),
            );
            tap.retime();
            if tap.pace(self.max_rate) {
                self.rested = tap.resting_until.max(self.rested);
                ledger.dropped("duty_cycle", 1);
            }
        }
    }

    fn on_duty_cycle(&self) -> bool {
        self.rested
            .is_some_and(|rested| rested.elapsed() < DUTY_NOTICE)
    }
}

impl Meter for SharedEngine {
    fn reconcile(&mut self, context: &Context, ledger: &mut Ledger) {
        self.drain(ledger);
        if self.taps.keys().any(|spell| !context.cpus.holds(*spell)) {
            self.read(ledger);
            self.taps.retain(|spell, _| context.cpus.holds(*spell));
        }
        self.problem = None;
        let ring_size =
            (RING_MEMORY / context.cpus.generation().1.max(1)).clamp(RING_BOUNDS.0, RING_BOUNDS.1);
        for spell in context
            .cpus
            .iter()
            .filter(|spell| self.part.runs_on(spell.cpu))
        {
            let Entry::Vacant(slot) = self.taps.entry(spell) else {
                continue;
            };
            let ring_size = context.node.host.buffer_limit().min(ring_size as u64) as usize;
            match Tap::open(context.node, &self.part, spell.cpu, FLUSH, ring_size) {
                Ok(tap) => _ = slot.insert(tap),
                Err(problem) => {
                    self.problem = Some(problem.about(format_args!("CPU {}", spell.cpu)))
                }
            }
        }
    }

    fn read(&mut self, ledger: &mut Ledger) {
        self.drain(ledger);
        for (spell, tap) in self.taps.iter_mut().filter(|_| self.per_cpu) {
            let mut delta = tap.group.delta();
            delta.counts.drain(..OWN_EVENTS.min(delta.counts.len()));
            ledger.credit(Party::Cpu(spell.cpu), &self.part, &mut tap.scaler, &delta);
        }
        if std::mem::replace(&mut self.generation, self.directory.generation()) != self.generation {
            self.leaves.retain(|id, (_, owners)| {
                owners.take().is_some() || self.directory.tree.path(*id).is_some()
            });
        }
        ledger.cover("cgroup", 0, std::mem::take(&mut self.earnings.unowned));
        ledger.dropped(
            "unsampled_switches",
            std::mem::take(&mut self.earnings.unsampled),
        );
        for (id, delta) in self.earnings.by_cgroup.drain() {
            let (scaler, owners) = self.leaves.entry(id).or_default();
            if owners.is_none() {
                *owners = self
                    .directory
                    .tree
                    .path(id)
                    .map(|path| self.selection.owners(&self.directory, &path));
            }
            match owners {
                Some(owners) => ledger.credit(Party::Cgroups(owners), &self.part, scaler, &delta),
                None => ledger.cover("cgroup", 0, delta.ran + delta.missed),
            }
        }
        ledger.problems.extend(self.problem.clone());
        if self.on_duty_cycle() {
            let cause = "cgroups switch faster than cgroups.max_switch_rate, so the engine is on a duty cycle and counts a part of the time";
            ledger.problems.push(Problem::degraded(
                cause,
                "divide by pmuscope_coverage_ratio, or raise the rate",
            ));
        }
    }

    fn descriptors(&self) -> (usize, usize) {
        (
            self.part.counters.len() + OWN_EVENTS * (1 + usize::from(self.part.is_hardware())),
            0,
        )
    }

    fn due(&self) -> Option<Instant> {
        self.on_duty_cycle().then(|| Instant::now() + RATE_WINDOW)
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.taps
            .values()
            .map(|tap| tap.group.leader().wakeup())
            .collect()
    }
}
