//! A session's events on this kernel: it opens them on every CPU, and runs the pipeline on their records.

mod aux_pace;
mod drain;
mod rests;

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::aux_pace::AuxPace;
use self::drain::{Collect, PollTime};
use self::rests::Rests;
use super::aux_stream::Untimed;
use super::buffer_sizes::BufferSizes;
use super::cpu_events::{CpuEvents, Opener, RecordClock};
use super::decoder::TaskZero;
use super::kinds::Needs;
use super::naming::UnnamedRun;
use super::pipeline::{Dispatcher, EventTable, Pipeline};
use super::plan::{EventPlan, Output, PlannedEvent, Setup};
use super::pmu_times::PmuTimes;
use super::session::Reach;
use super::source::{Refusal, SampleSource};
use super::stacks::sample_bytes;
use super::wakeups::{POLL_INTERVAL_WITH_CODE, SampleWakeups};
use crate::host::Host;
use crate::kernel::{Control, monotonic_nanoseconds};
use crate::model::{CpuId, Flag, Method, Overhead, Problem, State};
use crate::syntax::CpuList;
use crate::tasks::Tasks;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A sample may wait this long for an unwind table, in nanoseconds. The rings are drained all the while.
const PATIENCE: u64 = 400_000_000;
const POLL_INTERVAL_WHILE_WAITING: Duration = Duration::from_millis(3);

/// The flags for events on so many threads, as far as the kernel allows them.
fn thread_flags(
    host: &Host,
    threads: usize,
    problems: &mut Vec<Problem>,
) -> Result<&'static [Flag], Problem> {
    const MAX_THREADS_TIMES_CPUS: usize = 16_384;
    if threads * host.online().0.len() > MAX_THREADS_TIMES_CPUS {
        let cause = format!("{threads} threads are too many to have events of their own");
        return Err(Problem::new(State::Failed, cause, "run as root"));
    }
    if host.privilege().paranoid < 2 {
        return Ok(&[Flag::Inherit]);
    }
    problems.push(Problem::degraded(
        "time in the kernel is not sampled",
        "run as root, or `sysctl kernel.perf_event_paranoid=1`",
    ));
    Ok(&[
        Flag::Inherit,
        Flag::ExcludeKernel,
        Flag::ExcludeHv,
        Flag::ExcludeCallchainKernel,
    ])
}

pub struct LiveEvents {
    host: Arc<Host>,
    method: Method,
    needs: Needs,
    reach: Reach,
    problems: Vec<Problem>,
    online: CpuList,
    cpus: Vec<CpuEvents>,
    pipeline: Pipeline,
    clock: RecordClock,
    last_poll: PollTime,
    /// All records up to this time have been processed.
    released: u64,
    /// A sample waits for an unwind table.
    is_waiting: bool,
    /// `None` unless each sample wakes whoever listens to its ring.
    sample_wakeups: Option<SampleWakeups>,
    /// `None` without AUX buffers.
    aux_pace: Option<AuxPace>,
    /// The time in this run in which some buffer had no room.
    lost: Duration,
    /// Since when they have been enabled, and have told of no kernel code that came or went.
    kernel_unchanged_since: Instant,
    /// When the events were disabled, by the monotonic clock.
    stopped: Option<u64>,
    rests: Rests,
}

/// A CPU that refuses degrades the session. It fails only if no CPU samples.
fn check_opened(
    cpus: &[CpuEvents],
    first_failure: Option<(CpuId, Problem)>,
    method: &Method,
    problems: &mut Vec<Problem>,
) -> Result<(), Problem> {
    let any_samples = cpus.iter().any(|cpu| !cpu.sampling.is_empty());
    match first_failure {
        None if any_samples => Ok(()),
        Some((cpu, mut problem)) if any_samples => {
            problem.state = State::Degraded;
            problems.push(problem.about(format_args!("CPU {cpu}")));
            Ok(())
        }
        Some((_, problem)) => Err(problem.about(&method.event)),
        None => Err(Problem::new(
            State::Failed,
            "none of the session's CPUs is online and has the event",
            "correct `cpus`",
        )),
    }
}

impl LiveEvents {
    pub fn open(setup: &Setup, plan: EventPlan) -> Result<Self, Refusal> {
        let host = &setup.node.host;
        let kind = plan.sampler.kind;
        let has_aux = plan.events.iter().any(|event| event.output != Output::Ring);
        let clock = if has_aux {
            RecordClock::Perf
        } else {
            RecordClock::Monotonic
        };
        // A pair can start on one CPU and end on another, so `cpus` then narrows only what is counted.
        let narrowed = setup.settings.scope().cpus;
        let narrowed = narrowed.filter(|_| !kind.needs().every_record);
        let online = host.online();
        let sampled_cpus = online.within(narrowed.as_ref());
        let sizes = BufferSizes::of(&plan, host, sampled_cpus.0.len());
        let now = monotonic_nanoseconds();
        let waking = plan.events.iter().find(|event| event.attr.wakeup == 1);
        let sample_wakeups = waking.map(|event| {
            let record = sample_bytes(&event.attr);
            let samples_per_second = plan.bytes_per_second / record;
            SampleWakeups::new(
                online.0.len(),
                sizes.ring as u64 / record,
                samples_per_second,
            )
        });
        let mut live = Self {
            host: host.clone(),
            method: plan.sampler.method.clone(),
            needs: kind.needs(),
            reach: setup.reach,
            problems: plan.problems,
            online,
            cpus: Vec::new(),
            pipeline: Pipeline::new(
                EventTable::default(),
                Dispatcher::new(vec![plan.sampler], setup.run_memory),
            ),
            clock,
            last_poll: PollTime {
                monotonic: now,
                record: if has_aux { 0 } else { now },
            },
            released: 0,
            is_waiting: false,
            sample_wakeups,
            aux_pace: has_aux.then(|| AuxPace::new(Instant::now())),
            lost: Duration::ZERO,
            kernel_unchanged_since: Instant::now(),
            stopped: None,
            rests: Rests::Never,
        };
        if host.privilege().pid_namespace {
            live.problems.push(Problem::degraded(
                "the agent is in a pid namespace of its own, so it cannot see other processes or name their functions",
                "run it with hostPID: true, or --pid=host",
            ));
        } else {
            live.pipeline.dispatcher.task_zero = TaskZero::Idle;
        }
        let mut opener = Opener {
            node: setup.node,
            kind,
            clock,
            sizes,
            pipeline: &mut live.pipeline,
            thread: None,
            flags: &[],
        };
        let mut threads = Vec::new();
        if let Reach::Process(pid) = setup.reach {
            threads = host.threads_of_family(pid);
            opener.flags = thread_flags(host, threads.len(), &mut live.problems)?;
        }
        let mut first_failure = None;
        // Mappings are made on any CPU, so even one that is not sampled reports them.
        for cpu in live.online.iter() {
            let is_on_cpu = |event: &PlannedEvent| {
                sampled_cpus.contains(cpu)
                    && event.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu))
            };
            let mut planned: Vec<_> = plan.events.iter().enumerate().collect();
            planned.retain(|(_, event)| is_on_cpu(event));
            let opened = match setup.reach {
                Reach::Node => opener.open(cpu, &planned),
                Reach::Process(_) => opener.open_on_threads(cpu, &planned, &threads),
            };
            match opened {
                Ok(events) => live.cpus.push(events),
                Err(Refusal::Failed(problem)) => {
                    first_failure = first_failure.or(Some((cpu, problem)))
                }
                Err(busy @ Refusal::Busy(_)) => return Err(busy),
            }
        }
        check_opened(&live.cpus, first_failure, &live.method, &mut live.problems)?;
        live.rests = Rests::new(
            setup,
            &mut opener,
            &live.cpus,
            &plan.events,
            plan.rests,
            &mut live.problems,
        )?;
        if plan.events.len() == 1 {
            let table = &mut live.pipeline.events;
            table.sole_sampling_event = table.first_sampling_event();
        }
        live.control(Control::Enable);
        live.kernel_unchanged_since = Instant::now();
        Ok(live)
    }

    fn process_records(&mut self, collect: Collect, tasks: &mut Tasks) {
        tasks.expire_cgroups();
        let drained = self.drain(collect, tasks);
        if self.stopped.is_some() {
            return self.pipeline.release(u64::MAX, Untimed::Count, tasks);
        }
        self.govern(drained, tasks);
        let impatient_until = self.released.saturating_sub(PATIENCE);
        let waiting =
            self.pipeline
                .release_patiently(self.released, impatient_until, Untimed::Count, tasks);
        self.is_waiting = waiting.is_some();
        self.released = waiting.unwrap_or(self.released);
        if let Some(wakeups) = &mut self.sample_wakeups {
            wakeups.note_poll(self.pipeline.dispatcher.urgency(), Instant::now());
        }
    }

    /// All CPUs report mappings before any samples. An event that refuses is that of a CPU that has gone offline.
    fn control(&self, control: Control) {
        for cpu in &self.cpus {
            let side_bands = [&cpu.side_band].into_iter().chain(&cpu.more_side_bands);
            for event in side_bands.chain(&cpu.switches) {
                let _ = event.control(control);
            }
        }
        for cpu in &self.cpus {
            for event in cpu.sampling.iter().rev() {
                let _ = event.control(control);
            }
        }
    }
}

impl SampleSource for LiveEvents {
    fn method(&self) -> Method {
        self.method.clone()
    }

    fn problems(&self) -> Vec<Problem> {
        self.problems.clone()
    }

    fn overhead(&self) -> Option<Overhead> {
        self.rests.overhead()
    }

    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        let mut wakeups = Vec::new();
        let is_listening = self
            .sample_wakeups
            .as_ref()
            .is_none_or(SampleWakeups::is_listening);
        for cpu in &self.cpus {
            if is_listening {
                wakeups.push(cpu.ring_owner().wakeup());
            }
            if cpu.copies.is_some() {
                wakeups.push(cpu.side_band.wakeup());
            }
        }
        if let Some(followers) = self.rests.followers() {
            wakeups.extend(followers.wakeups());
        }
        wakeups
    }

    fn poll_interval(&self) -> Duration {
        let mut interval = match &self.sample_wakeups {
            Some(wakeups) => wakeups.poll_interval(),
            None if self.needs.code => POLL_INTERVAL_WITH_CODE,
            None => POLL_INTERVAL,
        };
        if self.is_waiting {
            interval = interval.min(POLL_INTERVAL_WHILE_WAITING);
        }
        let for_rests = self.rests.time_to_wait();
        for_rests.map_or(interval, |wait| wait.min(interval))
    }

    fn poll(&mut self, tasks: &mut Tasks) {
        self.process_records(Collect::WhenDue, tasks);
    }

    fn stop(&mut self) {
        self.control(Control::Disable);
        for cpu in self.cpus.iter().filter(|cpu| cpu.copies.is_some()) {
            cpu.stop_sampling();
        }
        self.stopped = Some(monotonic_nanoseconds());
    }

    fn end_run(&mut self, tasks: &mut Tasks, run_memory: usize) -> UnnamedRun {
        self.process_records(Collect::Now, tasks);
        let end = match self.clock {
            RecordClock::Monotonic => Some(self.stopped.unwrap_or(self.released)),
            RecordClock::Perf => None,
        };
        let dispatcher = &mut self.pipeline.dispatcher;
        if let Some(stopped) = self.stopped {
            dispatcher.abandon_pairs(stopped, tasks);
            dispatcher.end_streams();
        }
        // The pipeline was made with one sampler.
        let mut run = dispatcher.end_runs(end, run_memory, tasks).swap_remove(0);
        if run.kernel_changed {
            self.kernel_unchanged_since = Instant::now();
        }
        // A thread's events hear only of what that thread loads.
        if self.reach == Reach::Node {
            run.kernel_unchanged_since = Some(self.kernel_unchanged_since);
        }
        run.finished.time.lost = std::mem::take(&mut self.lost);
        run.finished.problems.extend(self.problems());
        if let Some(times) = self
            .cpus
            .iter_mut()
            .filter_map(CpuEvents::take_pmu_times)
            .min_by(PmuTimes::by_coverage)
        {
            run.time_off += times.missed();
            run.finished.pmu_coverage = Some(times.coverage());
            run.finished.problems.extend(times.problem());
        }
        run
    }

    fn is_whole(&mut self) -> bool {
        // The time of a thread's events stands still whenever it does not run.
        if self.reach != Reach::Node {
            return true;
        }
        self.host.online() == self.online
            && self.cpus.len() == self.online.0.len()
            && self.cpus.iter().all(CpuEvents::is_alive)
    }
}
