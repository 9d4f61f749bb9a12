//! A session's events on this kernel: one ring for each CPU, and an AUX buffer for SPE.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use perf_event_open_sys::bindings::*;
use rustix::io::Errno;

use super::kinds::{Plan, Probe, Style};
use super::pipeline::Pipeline;
use super::run::{Feed, Run};
use super::space::PlaceId;
use super::tasks::Tasks;
use super::trace::{Chunk, Trace};
use crate::config::{Session, SessionKind};
use crate::decode::record::{self, Record};
use crate::decode::spe_access::Dialect;
use crate::kernel::{AuxBuffer, Control, Event, Node, Ring, Target};
use crate::model::{Attr, CpuId, Flag, Problem, State};
use crate::symbols::ModuleKey as Place;
use crate::syntax::CpuList;

/// Files are opened within this time of their first sample, so that even a short process is still there.
const TICK: Duration = Duration::from_millis(100);
/// How long after taking its time a record may still be unwritten, in nanoseconds.
const LATE: u64 = 2_000_000;
/// The buffers of one session share this much, within the bounds for each.
const BUFFER_MEMORY: u64 = 8 << 20;
const BUFFER_BOUNDS: (u64, u64) = (32 << 10, 2 << 20);
/// Room for the records of a burst of new processes.
const SIDE_BAND: u64 = 128 << 10;

/// Why a session did not open.
pub struct Refusal {
    pub problem: Problem,
    /// Another tool holds the PMU.
    pub busy: bool,
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self {
            problem,
            busy: false,
        }
    }
}

/// One CPU's events and buffers.
struct Tap {
    cpu: CpuId,
    /// The first owns the ring, and the last writes the records of mappings and tasks.
    events: Vec<Box<dyn Event>>,
    ring: Ring,
    /// The buffer, and the index of its trace.
    aux: Option<(AuxBuffer, usize)>,
    /// It reports context switches, until SPE turns out to name threads itself.
    switches: Option<Box<dyn Event>>,
    /// The time of its last record.
    last: u64,
}

pub struct Live {
    node: Node,
    style: Style,
    taps: Vec<Tap>,
    pipeline: Pipeline,
    problems: Vec<Problem>,
    online: CpuList,
    /// All records up to this time have been processed.
    released: u64,
    /// Whether records are stamped by the monotonic clock. SPE's are stamped by perf's own.
    monotonic: bool,
    stopped: Option<u64>,
}

fn monotonic() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic)
        .try_into()
        .unwrap_or_default()
}

/// What kernels before 5.7 and 5.1 refuse.
fn for_old_kernel(attr: Attr) -> Attr {
    Attr {
        sample_type: attr.sample_type & !u64::from(PERF_SAMPLE_CGROUP),
        ..attr
    }
    .without(Flag::Cgroup)
    .without(Flag::Ksymbol)
}

impl Live {
    pub fn open(node: &Node, settings: &Session, plan: Plan) -> Result<Self, Refusal> {
        let (style, online, privilege) = (
            plan.lane.style.clone(),
            node.host.online(),
            node.host.privilege(),
        );
        let mut pipeline = Pipeline::new(
            Tasks::new(
                Some(node.host.clone()),
                node.directory.tree.clone(),
                settings,
            ),
            vec![plan.lane],
        );
        pipeline.state.skip_idle = !privilege.pid_namespace;
        let monotonic = plan.probes.iter().all(|probe| probe.spe.is_none());
        let mut live = Self {
            node: node.clone(),
            style,
            taps: Vec::new(),
            pipeline,
            problems: plan.problems,
            online,
            released: 0,
            monotonic,
            stopped: None,
        };
        if privilege.pid_namespace {
            let cause = "the agent is in a pid namespace of its own, so it cannot see other processes or name their functions";
            live.problems.push(Problem::degraded(
                cause,
                "run it with hostPID: true, or --pid=host",
            ));
        }
        // A pair can start on one CPU and end on another, so `cpus` then narrows only what is counted.
        let narrowed = settings
            .scope()
            .cpus
            .filter(|_| live.style.mechanism != "tracepoint");
        let cpus = live.online.within(narrowed.as_ref());
        let share =
            (BUFFER_MEMORY / cpus.0.len().max(1) as u64).clamp(BUFFER_BOUNDS.0, BUFFER_BOUNDS.1);
        let share = share.min(node.host.buffer_limit());
        let size = |wanted: u64| 1 << wanted.clamp(BUFFER_BOUNDS.0, share).ilog2();
        let sizes = if monotonic {
            (size(SIDE_BAND + plan.rate / 2), 0)
        } else {
            (size(SIDE_BAND), size(plan.rate).max(64 << 10))
        };
        let mut refusal = None;
        // Mappings are made on any CPU, so every one reports them.
        for cpu in live.online.clone().iter() {
            let on_cpu = |(_, probe): &(usize, &Probe)| {
                cpus.contains(cpu) && probe.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
            };
            let probes: Vec<_> = plan.probes.iter().enumerate().filter(on_cpu).collect();
            match live.open_cpu(cpu, &probes, sizes) {
                Ok(tap) => live.taps.push(tap),
                Err(busy @ Refusal { busy: true, .. }) => return Err(busy),
                Err(Refusal { problem, .. }) => _ = refusal.get_or_insert((cpu, problem)),
            }
        }
        if live
            .pipeline
            .events
            .all
            .iter()
            .all(|(_, lanes)| lanes.is_empty())
            || live.taps.is_empty()
        {
            let none = Problem::new(
                State::Failed,
                "none of the session's CPUs is online and has the event",
                "correct `cpus`",
            );
            return Err(refusal
                .map_or(none, |(_, problem)| problem.about(&live.style.event))
                .into());
        }
        live.problems
            .extend(refusal.map(|(cpu, problem)| problem.about(format_args!("CPU {cpu}"))));
        let events = &mut live.pipeline.events;
        events.sole = events
            .all
            .iter()
            .position(|(_, lanes)| !lanes.is_empty())
            .filter(|_| plan.probes.len() == 1);
        live.control(Control::Enable);
        Ok(live)
    }

    fn refusal(&self, attr: &Attr, error: &io::Error) -> Refusal {
        let (mut problem, errno) = (self.node.explain(attr, error), Errno::from_io_error(error));
        if self.style.kind == SessionKind::Branch
            && errno == Some(Errno::OPNOTSUPP)
            && problem.cause.contains("lacks it")
        {
            problem = Problem::unsupported(
                "the CPU does not record these branches",
                "use a CPU with LBR or BRBE, and a `branch_filter` that it has",
            );
        }
        Refusal {
            problem,
            busy: errno == Some(Errno::BUSY),
        }
    }

    /// Opens an event whose records the pipeline will know.
    fn open_event(
        &mut self,
        attr: Attr,
        role: Option<usize>,
        cpu: CpuId,
        leader: Option<&dyn Event>,
    ) -> Result<Box<dyn Event>, Refusal> {
        let mut attr = attr
            .sampling(PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_TID | PERF_SAMPLE_TIME | PERF_SAMPLE_CPU)
            .with(&[Flag::SampleIdAll]);
        if self.monotonic {
            attr = Attr {
                clockid: libc::CLOCK_MONOTONIC,
                ..attr
            }
            .with(&[Flag::UseClockid]);
        }
        if leader.is_none() {
            attr = attr.with(&[Flag::Disabled]);
        }
        let open = |attr: Attr| {
            self.node
                .kernel
                .open(&attr, Target::Cpu(cpu), leader)
                .map(|event| (attr, event))
        };
        let opened = open(attr).or_else(|error| {
            if error.kind() == io::ErrorKind::InvalidInput {
                open(for_old_kernel(attr))
            } else {
                Err(error)
            }
        });
        let (attr, event) = opened.map_err(|error| self.refusal(&attr, &error))?;
        let (id, events) = (
            event.id().map_err(|error| self.refusal(&attr, &error))?,
            &mut self.pipeline.events,
        );
        let entry = (attr, role.map(|role| (0, role)).into_iter().collect());
        let index = events
            .all
            .iter()
            .position(|known| *known == entry)
            .unwrap_or_else(|| {
                events.all.push(entry);
                events.all.len() - 1
            });
        events.ids.insert(id, index);
        Ok(event)
    }

    fn open_cpu(
        &mut self,
        cpu: CpuId,
        probes: &[(usize, &Probe)],
        (ring_size, aux_size): (usize, usize),
    ) -> Result<Tap, Refusal> {
        let dummy = Attr {
            read_format: PERF_FORMAT_TOTAL_TIME_ENABLED.into(),
            ..Attr::software(PERF_COUNT_SW_DUMMY)
        };
        let names: &[_] = if self.style.rankings.is_empty() {
            &[]
        } else {
            &[Flag::Mmap, Flag::Mmap2, Flag::Ksymbol]
        };
        let mut events = Vec::new();
        for (role, probe) in probes {
            let leader = probe
                .leader
                .map(|attr| self.open_event(attr, None, cpu, None))
                .transpose()?;
            let attr = if probe.spe.is_some() {
                probe.attr
            } else {
                probe.attr.sampling(PERF_SAMPLE_CGROUP)
            };
            let event = self.open_event(attr, Some(*role), cpu, leader.as_deref())?;
            if let Some(filter) = &probe.filter {
                event
                    .control(Control::Filter(filter))
                    .map_err(|error| self.refusal(&attr, &error))?;
            }
            events.extend([event].into_iter().chain(leader));
        }
        events.push(
            self.open_event(
                dummy
                    .with(&[Flag::Comm, Flag::CommExec, Flag::Task, Flag::Cgroup])
                    .with(names),
                None,
                cpu,
                None,
            )?,
        );
        let spe = probes.first().and_then(|(_, probe)| probe.spe);
        let switches = spe
            .map(|_| self.open_event(dummy.with(&[Flag::ContextSwitch]), None, cpu, None))
            .transpose()?;
        let ring =
            Ring::map(&*events[0], ring_size).map_err(|error| Problem::unmappable(&error))?;
        for event in events[1..].iter().chain(&switches) {
            event
                .control(Control::Output(events[0].fd()))
                .map_err(|error| self.refusal(&dummy, &error))?;
        }
        let mut aux = None;
        if let Some(counter_bits) = spe {
            let buffer = AuxBuffer::map(&*events[0], &ring, aux_size)
                .map_err(|error| Problem::unmappable(&error))?;
            let traces = &mut self.pipeline.state.traces;
            traces.push(Trace::new(
                Some(cpu),
                0,
                Dialect::new(self.node.host.midr(cpu), counter_bits),
                ring.time_conversion(),
            ));
            aux = Some((buffer, traces.len() - 1));
        }
        Ok(Tap {
            cpu,
            events,
            ring,
            aux,
            switches,
            last: 0,
        })
    }

    /// All CPUs report mappings before any samples.
    fn control(&self, control: Control) {
        let side_band = self
            .taps
            .iter()
            .flat_map(|tap| tap.events.last().into_iter().chain(&tap.switches));
        let sampling = self
            .taps
            .iter()
            .flat_map(|tap| tap.events.iter().rev().skip(1));
        side_band
            .chain(sampling)
            .for_each(|event| _ = event.control(control));
    }

    /// Drains every ring. With `aux` it drains the AUX buffers too, which the hardware hands over only when stopped.
    fn drain(&mut self, aux: bool, full_since: &mut Option<u64>) {
        for tap in &mut self.taps {
            let mut aux = tap
                .aux
                .as_mut()
                .filter(|_| aux)
                .inspect(|_| _ = tap.events[0].control(Control::Disable));
            let (pipeline, last) = (&mut self.pipeline, &mut tap.last);
            let full = tap.ring.drain(|bytes| {
                if record::header(bytes).is_some_and(|header| header.0 == PERF_RECORD_AUX)
                    && let Some(Record::Aux {
                        offset,
                        size,
                        flags,
                    }) = record::parse(&Attr::default(), bytes)
                    && flags & u64::from(PERF_AUX_FLAG_PARTIAL) != 0
                {
                    pipeline
                        .state
                        .traces
                        .iter_mut()
                        .filter(|trace| trace.cpu == Some(tap.cpu))
                        .for_each(|trace| trace.break_at(offset + size));
                }
                *last = pipeline.push(bytes).unwrap_or(*last);
            });
            if full {
                *full_since = Some(full_since.map_or(tap.last, |since| since.min(tap.last)));
            }
            if let Some((buffer, trace)) = aux.take() {
                let (position, bytes) = buffer.drain(&tap.ring);
                // This also brings back an event that the kernel disabled for want of room.
                if self.stopped.is_none() {
                    let _ = tap.events[0].control(Control::Enable);
                }
                let trace = &mut self.pipeline.state.traces[*trace];
                trace.push(position, Chunk::Bytes(bytes));
                tap.switches.take_if(|_| trace.has_context);
            }
        }
    }
}

impl Feed for Live {
    fn style(&self) -> Style {
        self.style.clone()
    }

    fn problems(&self) -> Vec<Problem> {
        self.problems.clone()
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        self.taps.iter().map(|tap| tap.events[0].wakeup()).collect()
    }

    fn tick(&self) -> Duration {
        if self.style.rankings.is_empty() {
            5 * TICK
        } else {
            TICK
        }
    }

    fn poll(&mut self) -> Vec<(PlaceId, Place)> {
        let (mut full_since, before) = (None, self.pipeline.latest());
        // Whatever is older than the moment between the two rounds has been drained by their end.
        self.drain(false, &mut full_since);
        let now = monotonic();
        let between = if self.monotonic {
            now.as_nanos() as u64
        } else {
            self.pipeline.latest()
        };
        self.drain(true, &mut full_since);
        if let Some(since) = full_since {
            self.pipeline.state.gap(
                since,
                if self.monotonic {
                    monotonic().as_nanos() as u64
                } else {
                    self.pipeline.latest()
                },
            );
        }
        self.released = between.saturating_sub(LATE).max(before);
        self.pipeline.release(
            if self.stopped.is_some() {
                u64::MAX
            } else {
                self.released
            },
            true,
        );
        self.pipeline.state.tasks.places.take_fresh()
    }

    fn stop(&mut self) {
        self.control(Control::Disable);
        self.stopped = Some(monotonic().as_nanos() as u64);
    }

    fn harvest(&mut self) -> Run {
        self.poll();
        let end = Some(self.stopped.unwrap_or(self.released)).filter(|_| self.monotonic);
        let mut run = self
            .pipeline
            .harvest(end, self.stopped.is_some())
            .pop()
            .unwrap_or_else(|| Run::new(self.style(), Default::default()));
        run.problems.extend(self.problems());
        run
    }

    /// The events of a CPU that went offline stay dead after it is back, and their time stands still.
    fn is_whole(&mut self) -> bool {
        let enabled = |tap: &Tap| {
            let mut words = [0; 2];
            tap.events
                .last()
                .and_then(|event| event.read(&mut words).ok())
                .map(|_| words[1])
        };
        self.node.host.online() == self.online
            && self.taps.len() == self.online.0.len()
            && self.taps.iter().all(|tap| enabled(tap) != enabled(tap))
    }
}
