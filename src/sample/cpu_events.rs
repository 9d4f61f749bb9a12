//! Opens one CPU's events for a session, with their ring and AUX buffer.

use std::io;
use std::time::Instant;

use perf_event_open_sys::bindings::*;
use rustix::io::Errno;

use super::aux_stream::AuxSetup;
use super::buffer_sizes::BufferSizes;
use super::kinds::Kind;
use super::pipeline::{KnownEvent, MIGRATION, Pipeline, Reader};
use super::plan::{Output, PlannedEvent};
use super::pmu_times::{self, PmuTimes};
use super::source::Refusal;
use super::stack_copies::{CopyGovernor, CopySize, SHORT_COPY};
use crate::kernel::{AuxBuffer, Control, Event, NEVER, Node, Ring, Target};
use crate::model::{Attr, CpuId, Flag, Pid, Problem, State};

/// The fields that every sample needs.
pub const COMMON_FIELDS: u32 =
    PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_CPU;

/// The clock that stamps a session's records.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordClock {
    Monotonic,
    /// perf's own, which is the only one that the times in AUX data convert to.
    Perf,
}

/// What a CPU has if its samples copy the stack.
pub struct StackCopies {
    /// The records of mappings and tasks have this ring to themselves, so no flood of samples can cost one.
    pub side_band_ring: Ring,
    /// The planned events again, with short copies. Either these or those are enabled.
    pub short: Vec<Box<dyn Event>>,
    pub governor: CopyGovernor,
}

pub struct Aux {
    pub buffer: AuxBuffer,
    /// The index of its stream in the pipeline.
    pub stream: usize,
    /// The hardware is to write nothing to it until the next slice.
    pub is_resting: bool,
}

pub struct CpuEvents {
    pub cpu: CpuId,
    /// The planned events, each followed by its leader if it has one. The first owns the buffers.
    pub sampling: Vec<Box<dyn Event>>,
    /// The first one's period.
    period: u64,
    /// It writes the records of mappings and tasks.
    pub side_band: Box<dyn Event>,
    /// The same for each further thread, if the events are those of threads.
    pub more_side_bands: Vec<Box<dyn Event>>,
    /// It reports context switches, until the AUX stream turns out to name threads itself.
    pub switches: Option<Box<dyn Event>>,
    pub ring: Ring,
    pub aux: Option<Aux>,
    pub copies: Option<StackCopies>,
    /// The time of its last record.
    pub last_record: u64,
    /// Its sampling events are on only in slices.
    pub is_resting: bool,
    /// As they were when the last run ended.
    pmu_times: PmuTimes,
}

impl CpuEvents {
    pub fn ring_owner(&self) -> &dyn Event {
        &**self.sampling.first().unwrap_or(&self.side_band)
    }

    /// Changes over to the events with this size of copy. Those start first, so that no switch goes unseen.
    pub fn copy_stacks(&self, size: CopySize) {
        let short = self.copies.as_ref().map_or(&[][..], |copies| &copies.short);
        let (starting, stopping) = match size {
            CopySize::Whole => (&self.sampling[..], short),
            CopySize::Short => (short, &self.sampling[..]),
        };
        for (events, control) in [(starting, Control::Enable), (stopping, Control::Disable)] {
            for event in events.iter().rev() {
                let _ = event.control(control);
            }
        }
    }

    pub fn stop_sampling(&self) {
        let short = self.copies.iter().flat_map(|copies| &copies.short);
        for event in self.sampling.iter().rev().chain(short) {
            let _ = event.control(Control::Disable);
        }
    }

    /// A CPU that is busy enough to rest has short copies in its slices.
    pub fn rest(&mut self) {
        self.stop_sampling();
        self.is_resting = true;
        if let Some(copies) = &mut self.copies {
            copies.governor.note(0, true, Instant::now());
        }
    }

    /// Starts the events of a CPU that has rested.
    pub fn trace(&self) {
        let short = self.copies.as_ref().map(|copies| &copies.short);
        for event in short.unwrap_or(&self.sampling).iter().rev() {
            let _ = event.control(Control::Enable);
        }
    }

    /// Stops the hardware, and then the records of switches.
    pub fn rest_aux(&mut self) {
        if let Some(aux) = &mut self.aux {
            aux.is_resting = true;
        }
        for event in self.sampling.iter().chain(&self.switches) {
            let _ = event.control(Control::Disable);
        }
    }

    pub fn resume_aux(&mut self) {
        if let Some(aux) = &mut self.aux {
            aux.is_resting = false;
        }
        for event in self.switches.iter().chain(&self.sampling) {
            let _ = event.control(Control::Enable);
        }
    }

    fn control_first(&self, controls: [Control; 2]) {
        for control in controls {
            let _ = self.ring_owner().control(control);
        }
    }

    /// Has the first event of a resting CPU count without sampling.
    pub fn count_only(&self) {
        self.control_first([Control::Period(NEVER), Control::Enable]);
    }

    pub fn stop_counting(&self) {
        self.control_first([Control::Disable, Control::Period(self.period)]);
    }

    /// The first event, and its twin with short copies.
    fn first_events(&self) -> impl Iterator<Item = &dyn Event> {
        let short = self.copies.as_ref().and_then(|copies| copies.short.first());
        let first = self.sampling.first().into_iter();
        first.chain(short).map(AsRef::as_ref)
    }

    /// The times of the first event since the last call. `None` unless it has a fixed period on a counter of the PMU.
    pub fn take_pmu_times(&mut self) -> Option<PmuTimes> {
        let now = PmuTimes::read(self.first_events());
        now.since(std::mem::replace(&mut self.pmu_times, now))
    }

    /// The first event's count.
    pub fn hits(&self) -> u64 {
        let mut words = [0; 2];
        let count = |event: &dyn Event| event.read(&mut words).map_or(0, |_| words[0]);
        self.first_events().map(count).sum()
    }

    /// The events of a CPU that went offline stay dead after it is back, and their time stands still.
    pub fn is_alive(&self) -> bool {
        let time_enabled = || {
            let mut words = [0; 2];
            self.side_band.read(&mut words).ok()?;
            Some(words[1])
        };
        let before = time_enabled();
        time_enabled() != before
    }
}

/// Leaves out what kernels before 5.7 and 5.1 refuse.
fn for_old_kernel(mut attr: Attr) -> Attr {
    attr.sample_type &= !u64::from(PERF_SAMPLE_CGROUP);
    attr.without(Flag::Cgroup).without(Flag::Ksymbol)
}

fn dummy_event() -> Attr {
    Attr {
        read_format: PERF_FORMAT_TOTAL_TIME_ENABLED.into(),
        ..Attr::software(PERF_COUNT_SW_DUMMY)
    }
}

pub fn switches_event() -> Attr {
    dummy_event().with(&[Flag::ContextSwitch])
}

/// The events of one CPU, or of one thread on it, before they have buffers.
struct OpenedEvents {
    sampling: Vec<Box<dyn Event>>,
    short: Vec<Box<dyn Event>>,
    side_band: Box<dyn Event>,
}

/// Opens events, and tells the pipeline of each.
pub struct Opener<'a> {
    pub node: &'a Node,
    pub kind: &'static dyn Kind,
    pub clock: RecordClock,
    pub sizes: BufferSizes,
    pub pipeline: &'a mut Pipeline,
    /// The thread to open events on, whose descendants inherit them. `None` is whatever runs on the CPU.
    pub thread: Option<Pid>,
    /// Flags that every event gets.
    pub flags: &'static [Flag],
}

impl Opener<'_> {
    /// Like [`Self::open`], on each of some threads. One that has ended meanwhile is left out.
    pub fn open_on_threads(
        &mut self,
        cpu: CpuId,
        planned: &[(usize, &PlannedEvent)],
        threads: &[Pid],
    ) -> Result<CpuEvents, Refusal> {
        let mut events = None;
        for tid in threads {
            self.thread = Some(*tid);
            let opened = match &mut events {
                Some(events) => self.add_thread(events, cpu, planned),
                None => self.open(cpu, planned).map(|first| events = Some(first)),
            };
            let thread = self.node.host.process(*tid);
            if thread.is_some_and(|thread| !thread.has_left) {
                opened?;
            }
        }
        let ended = Problem::new(State::Failed, "the process has ended", "choose another");
        events.ok_or(ended.into())
    }

    fn refusal(&self, attr: &Attr, error: &io::Error) -> Refusal {
        let problem = self.kind.explain(error, self.node.explain(attr, error));
        match Errno::from_io_error(error) {
            Some(Errno::BUSY) => Refusal::Busy(problem),
            _ => Refusal::Failed(problem),
        }
    }

    /// An event with a `role` is one whose samples the decoder reads.
    fn open_event(
        &mut self,
        attr: Attr,
        role: Option<usize>,
        cpu: CpuId,
        leader: Option<&dyn Event>,
    ) -> Result<Box<dyn Event>, Refusal> {
        let mut attr = attr.sampling(COMMON_FIELDS).with(&[Flag::SampleIdAll]);
        if self.clock == RecordClock::Monotonic {
            attr.clockid = libc::CLOCK_MONOTONIC;
            attr = attr.with(&[Flag::UseClockid]);
        }
        if leader.is_none() {
            attr = attr.with(&[Flag::Disabled]);
        }
        attr = attr.with(self.flags);
        let target = match self.thread {
            Some(tid) => Target::Thread(tid, Some(cpu)),
            None => Target::Cpu(cpu),
        };
        let open = |attr: &Attr| self.node.kernel.open(attr, target, leader);
        let mut opened_attr = attr;
        let mut opened = open(&opened_attr);
        if opened
            .as_ref()
            .is_err_and(|error| error.kind() == io::ErrorKind::InvalidInput)
        {
            opened_attr = for_old_kernel(attr);
            opened = open(&opened_attr);
        }
        let event = opened.map_err(|error| self.refusal(&attr, &error))?;
        let id = event.id().map_err(|error| self.refusal(&attr, &error))?;
        let readers = Vec::from_iter(role.map(|role| Reader { sampler: 0, role }));
        self.pipeline.events.add(
            id,
            KnownEvent {
                attr: opened_attr,
                readers,
            },
        );
        Ok(event)
    }

    /// Opens a planned event, and returns it and then its leader.
    fn open_planned(
        &mut self,
        planned: &PlannedEvent,
        role: usize,
        cpu: CpuId,
    ) -> Result<Vec<Box<dyn Event>>, Refusal> {
        let leader = match planned.leader {
            Some(attr) => Some(self.open_event(attr, None, cpu, None)?),
            None => None,
        };
        let mut attr = planned.attr;
        if planned.output == Output::Ring {
            attr = attr.sampling(PERF_SAMPLE_CGROUP);
            // The number of such samples is a count. A thread's event also waits while the thread is on another CPU.
            if attr.is_hardware() && attr.fixed_period().is_some() && self.thread.is_none() {
                attr.read_format = pmu_times::READ_FORMAT.into();
            }
        }
        let event = self.open_event(attr, Some(role), cpu, leader.as_deref())?;
        if let Some(filter) = &planned.filter {
            let filtered = event.control(Control::Filter(filter));
            filtered.map_err(|error| self.refusal(&attr, &error))?;
        }
        Ok([event].into_iter().chain(leader).collect())
    }

    fn open_side_band(&mut self, cpu: CpuId) -> Result<Box<dyn Event>, Refusal> {
        let mut attr = dummy_event().with(&[Flag::Comm, Flag::CommExec, Flag::Task, Flag::Cgroup]);
        if self.kind.needs().code {
            attr = attr.with(&[Flag::Mmap, Flag::Mmap2, Flag::Ksymbol]);
        }
        self.open_event(attr, None, cpu, None)
    }

    fn open_all(
        &mut self,
        cpu: CpuId,
        planned: &[(usize, &PlannedEvent)],
    ) -> Result<OpenedEvents, Refusal> {
        let mut sampling = Vec::new();
        let mut short = Vec::new();
        let copies_stack = |event: &PlannedEvent| event.attr.samples(PERF_SAMPLE_STACK_USER);
        let has_copies = planned.iter().any(|(_, event)| copies_stack(event));
        for (role, event) in planned {
            sampling.extend(self.open_planned(event, *role, cpu)?);
            // The two sets take turns, so an event that copies nothing is in both.
            if has_copies {
                let mut twin = (*event).clone();
                if copies_stack(event) {
                    twin.attr.stack_user = SHORT_COPY;
                }
                short.extend(self.open_planned(&twin, *role, cpu)?);
            }
        }
        Ok(OpenedEvents {
            sampling,
            short,
            side_band: self.open_side_band(cpu)?,
        })
    }

    fn redirect(&self, event: &dyn Event, owner: &dyn Event) -> Result<(), Refusal> {
        let redirected = event.control(Control::Output(owner.fd()));
        redirected.map_err(|error| self.refusal(&dummy_event(), &error))
    }

    /// Opens the event that reports migrations. It is not yet enabled.
    pub fn open_migrations(
        &mut self,
        planned: &PlannedEvent,
        events: &CpuEvents,
    ) -> Result<Box<dyn Event>, Refusal> {
        let event = self.open_event(planned.attr, Some(MIGRATION), events.cpu, None)?;
        self.redirect(&*event, events.ring_owner())?;
        Ok(event)
    }

    /// Opens the same events on another thread. They write to the CPU's rings.
    fn add_thread(
        &mut self,
        events: &mut CpuEvents,
        cpu: CpuId,
        planned: &[(usize, &PlannedEvent)],
    ) -> Result<(), Refusal> {
        let opened = self.open_all(cpu, planned)?;
        for event in opened.sampling.iter().chain(&opened.short) {
            self.redirect(&**event, events.ring_owner())?;
        }
        let side_band_owner = match events.copies {
            Some(_) => &*events.side_band,
            None => events.ring_owner(),
        };
        self.redirect(&*opened.side_band, side_band_owner)?;
        events.sampling.extend(opened.sampling);
        events.more_side_bands.push(opened.side_band);
        if let Some(copies) = &mut events.copies {
            copies.short.extend(opened.short);
        }
        Ok(())
    }

    /// Opens the planned events that this CPU has, each with its role. They are not yet enabled.
    pub fn open(
        &mut self,
        cpu: CpuId,
        planned: &[(usize, &PlannedEvent)],
    ) -> Result<CpuEvents, Refusal> {
        let OpenedEvents {
            sampling,
            short,
            side_band,
        } = self.open_all(cpu, planned)?;
        let output = planned
            .first()
            .map_or(Output::Ring, |(_, event)| event.output);
        let switches = match output {
            Output::Aux { .. } => Some(self.open_event(switches_event(), None, cpu, None)?),
            Output::Ring => None,
        };
        let owner = &**sampling.first().unwrap_or(&side_band);
        let ring =
            Ring::map(owner, self.sizes.ring).map_err(|error| Problem::unmappable(&error))?;
        let sharing_side_band = short.is_empty().then_some(&side_band);
        let writers = sampling.iter().chain(&short).chain(sharing_side_band);
        for event in writers.chain(&switches).skip(1) {
            self.redirect(&**event, owner)?;
        }
        let mut aux = None;
        if let Output::Aux { counter_bits } = output {
            let buffer = AuxBuffer::map(owner, &ring, self.sizes.aux)
                .map_err(|error| Problem::unmappable(&error))?;
            let stream = self.pipeline.dispatcher.add_stream(AuxSetup {
                cpu: Some(cpu),
                thread: None,
                midr: self.node.host.midr(cpu),
                counter_bits,
                time: ring.time_conversion(),
            });
            aux = stream.map(|stream| Aux {
                buffer,
                stream,
                is_resting: false,
            });
        }
        let mut copies = None;
        if !short.is_empty() {
            copies = Some(StackCopies {
                side_band_ring: Ring::map(&*side_band, self.sizes.side_band_ring)
                    .map_err(|error| Problem::unmappable(&error))?,
                short,
                governor: CopyGovernor::new(self.sizes.copies_per_second, Instant::now()),
            });
        }
        Ok(CpuEvents {
            cpu,
            is_resting: false,
            pmu_times: PmuTimes::default(),
            copies,
            sampling,
            period: planned.first().map_or(1, |(_, event)| event.attr.period),
            side_band,
            more_side_bands: Vec::new(),
            // Without a time, no AUX record can be placed between two switches.
            switches: switches.filter(|_| ring.time_conversion().is_some()),
            ring,
            aux,
            last_record: 0,
        })
    }
}
