//! Measures what events cost on this host, by timing a small workload of the agent's own with them and without.

use std::io::{self, Read, Write};
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::PERF_SAMPLE_STACK_USER;
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::{Control, Event, Kernel, Ring, Target};
use crate::host::Host;
use crate::model::{Attr, CpuId, Flag, Pid};
use crate::syntax::CpuList;

/// The quickest of so many rounds counts, since others' work only ever adds to one.
const ROUNDS: usize = 12;
const TRIPS_IN_A_ROUND: u64 = 24;
const RING_SIZE: usize = 64 << 10;
const RING_SIZE_FOR_COPIES: usize = 1 << 20;
/// A smaller difference is lost in the noise.
const LEAST_COST: Duration = Duration::from_nanos(50);

/// What to measure. In a group the leader comes first.
#[derive(Clone, Debug, PartialEq)]
pub enum Trial {
    /// A record of any of these groups, which sample switches or system calls on a CPU.
    Record(Vec<Vec<Attr>>),
    /// A switch between two tasks that each have this group.
    Switch(Vec<Attr>),
    /// A hit of a probe at an address that so many events share.
    Probe { attr: Attr, events: usize },
}

/// The kernel reads a probe's path while the event is opened, and at no other time.
pub fn open_probe(
    kernel: &dyn Kernel,
    mut attr: Attr,
    path: &std::ffi::CStr,
    offset: u64,
    tid: Pid,
) -> io::Result<Box<dyn Event>> {
    attr.config[1] = path.as_ptr().expose_provenance() as u64;
    attr.config[2] = offset;
    kernel.open(&attr, Target::Thread(tid, None), None)
}

/// Disabled groups, of which those that sample share a ring.
#[derive(Default)]
struct Bench {
    groups: Vec<Vec<Box<dyn Event>>>,
    ring: Option<Ring>,
}

impl Bench {
    fn add_group(&mut self, kernel: &dyn Kernel, attrs: &[Attr], target: Target) -> io::Result<()> {
        let mut events: Vec<Box<dyn Event>> = Vec::new();
        for attr in attrs {
            let leader = events.first().map(Box::as_ref);
            let flags: &[Flag] = if leader.is_none() {
                &[Flag::Disabled]
            } else {
                &[]
            };
            events.push(kernel.open(&attr.with(flags), target, leader)?);
        }
        self.groups.push(events);
        Ok(())
    }

    fn leaders(&self) -> impl Iterator<Item = &dyn Event> {
        self.groups
            .iter()
            .flat_map(|group| group.first())
            .map(Box::as_ref)
    }

    fn map_ring(&mut self, size: usize) -> io::Result<()> {
        let owner = self.leaders().next().ok_or(io::ErrorKind::InvalidInput)?;
        let ring = Ring::map(owner, size)?;
        for leader in self.leaders().skip(1) {
            leader.control(Control::Output(owner.fd()))?;
        }
        self.ring = Some(ring);
        Ok(())
    }

    /// The time of a round, and the records that it wrote.
    fn round(
        &mut self,
        control: Control,
        work: &mut impl FnMut() -> io::Result<()>,
    ) -> io::Result<(Duration, u32)> {
        self.leaders()
            .try_for_each(|leader| leader.control(control))?;
        work()?;
        let mut records = 0;
        self.ring.as_mut().map(|ring| ring.drain(|_| ()));
        let start = Instant::now();
        (0..TRIPS_IN_A_ROUND).try_for_each(|_| work())?;
        let time = start.elapsed();
        self.ring.as_mut().map(|ring| ring.drain(|_| records += 1));
        Ok((time, records))
    }

    /// The time that being enabled adds to a round, and the records of one.
    fn added_time(
        &mut self,
        mut work: impl FnMut() -> io::Result<()>,
    ) -> io::Result<(Duration, u32)> {
        let mut without = Duration::MAX;
        let mut with = (Duration::MAX, 0);
        for _ in 0..ROUNDS {
            with = with.min(self.round(Control::Enable, &mut work)?);
            without = without.min(self.round(Control::Disable, &mut work)?.0);
        }
        Ok((with.0.saturating_sub(without), with.1))
    }
}

/// Two threads pass a byte to and fro on one of some CPUs. `open` is given that CPU and the two.
fn time_round_trips(
    cpus: Option<&CpuList>,
    open: impl FnOnce(CpuId, [Pid; 2]) -> io::Result<Bench>,
) -> io::Result<(Duration, u32)> {
    let own_id = || gettid().as_raw_nonzero().get().cast_unsigned();
    let allowed = sched_getaffinity(None)?;
    let is_usable = |cpu: &usize| {
        allowed.is_set(*cpu) && cpus.is_none_or(|cpus| cpus.contains(CpuId(*cpu as u32)))
    };
    let mut candidates = [sched_getcpu()].into_iter().chain(0..CpuSet::MAX_CPU);
    let cpu = candidates.find(|cpu| *cpu < CpuSet::MAX_CPU && is_usable(cpu));
    let cpu = cpu.ok_or_else(|| io::Error::other("the agent may run on none of its CPUs"))?;
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only)?;
    let (mut asked, mut ask) = io::pipe()?;
    let (mut answers, mut answer) = io::pipe()?;
    // It ends when `ask` is closed.
    std::thread::Builder::new()
        .name("cost".into())
        .spawn(move || {
            let _ = answer.write_all(&own_id().to_ne_bytes());
            while asked.read_exact(&mut [0]).is_ok() && answer.write_all(&[0]).is_ok() {}
        })?;
    let mut other = [0; 4];
    answers.read_exact(&mut other)?;
    let mut bench = open(CpuId(cpu as u32), [own_id(), Pid::from_ne_bytes(other)])?;
    bench.added_time(|| {
        ask.write_all(&[0])
            .and_then(|()| answers.read_exact(&mut [0]))
    })
}

#[inline(never)]
extern "C" fn probed_function() {
    std::hint::black_box(());
}

fn time_probe(kernel: &dyn Kernel, attr: Attr, events: usize) -> io::Result<Duration> {
    let function: extern "C" fn() = std::hint::black_box(probed_function);
    let address = function as usize as u64;
    let mut mappings = Host::own_mappings().into_iter();
    let mapping = mappings.find(|one| (one.start..one.end).contains(&address));
    let mapping = mapping.ok_or(io::ErrorKind::NotFound)?;
    let path = c"/proc/self/exe";
    let offset = address - mapping.start + mapping.offset;
    let mut bench = Bench::default();
    let work = || {
        function();
        Ok(())
    };
    // A probe traps while it is open, enabled or not.
    let (without, _) = bench.round(Control::Enable, &mut { work })?;
    bench
        .groups
        .push(vec![open_probe(kernel, attr, path, offset, 0)?]);
    bench.map_ring(RING_SIZE)?;
    let idle = attr.with(&[Flag::Disabled]);
    let others = (1..events).map(|_| open_probe(kernel, idle, path, offset, 0));
    let _others = others.collect::<io::Result<Vec<_>>>()?;
    let mut with = Duration::MAX;
    for _ in 0..ROUNDS {
        with = with.min(bench.round(Control::Enable, &mut { work })?.0);
    }
    Ok(with.saturating_sub(without) / TRIPS_IN_A_ROUND as u32)
}

fn run(kernel: &dyn Kernel, trial: &Trial, cpus: Option<&CpuList>) -> io::Result<Duration> {
    let mut bench = Bench::default();
    match trial {
        Trial::Record(groups) => {
            let (added, records) = time_round_trips(cpus, |cpu, _| {
                for group in groups {
                    bench.add_group(kernel, group, Target::Cpu(cpu))?;
                }
                let has_copies = groups
                    .concat()
                    .iter()
                    .any(|attr| attr.samples(PERF_SAMPLE_STACK_USER));
                bench.map_ring(if has_copies {
                    RING_SIZE_FOR_COPIES
                } else {
                    RING_SIZE
                })?;
                Ok(bench)
            })?;
            let cost = added.checked_div(records);
            cost.ok_or_else(|| io::Error::other("its events did not run"))
        }
        Trial::Switch(group) => {
            let (added, _) = time_round_trips(cpus, |_, threads| {
                for tid in threads {
                    bench.add_group(kernel, group, Target::Thread(tid, None))?;
                }
                Ok(bench)
            })?;
            Ok(added / (2 * TRIPS_IN_A_ROUND as u32))
        }
        Trial::Probe { attr, events } => time_probe(kernel, *attr, *events),
    }
}

/// It takes some milliseconds, on a thread of its own, since that is bound to one CPU.
pub fn measure(kernel: &dyn Kernel, trial: &Trial, cpus: Option<&CpuList>) -> io::Result<Duration> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("cost".into());
        let measured = thread
            .spawn_scoped(scope, || run(kernel, trial, cpus))?
            .join();
        let cost = measured.map_err(|_| io::Error::other("measuring panicked"))??;
        Ok(cost.max(LEAST_COST))
    })
}
