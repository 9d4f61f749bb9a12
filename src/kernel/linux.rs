//! The real kernel.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use perf_event_open_sys::{bindings, ioctls, perf_event_open};

use super::{Control, Event, Kernel, Target, Trial, cost};
use crate::model::Attr;
use crate::syntax::CpuList;

#[derive(Default)]
pub struct Linux {
    /// Each is measured once, and one at a time, so that none disturbs another.
    costs: Mutex<Vec<(Trial, Duration)>>,
}

/// What `perf_event_open` takes for any process, any CPU, or no leader.
const UNSPECIFIED: i32 = -1;

struct Descriptor(OwnedFd);

fn check(result: i32) -> io::Result<i32> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

fn encode(attr: &Attr) -> bindings::perf_event_attr {
    let mut raw = bindings::perf_event_attr {
        type_: attr.pmu,
        size: size_of::<bindings::perf_event_attr>() as u32,
        config: attr.config[0],
        config3: attr.config[3],
        config4: attr.config[4],
        sample_type: attr.sample_type,
        read_format: attr.read_format,
        branch_sample_type: attr.branch_sample_type,
        sample_regs_user: attr.regs_user,
        sample_stack_user: attr.stack_user,
        clockid: attr.clockid,
        ..Default::default()
    };
    raw._bitfield_1.set(0, 64, attr.flags);
    raw.__bindgen_anon_1.sample_period = attr.period;
    raw.__bindgen_anon_2.wakeup_watermark = attr.wakeup;
    raw.__bindgen_anon_3.config1 = attr.config[1];
    raw.__bindgen_anon_4.config2 = attr.config[2];
    raw
}

impl Kernel for Linux {
    fn open(
        &self,
        attr: &Attr,
        target: Target,
        leader: Option<&dyn Event>,
    ) -> io::Result<Box<dyn Event>> {
        let (pid, cpu, flags) = match target {
            Target::Cpu(cpu) => (UNSPECIFIED, Some(cpu), 0),
            Target::Cgroup(folder, cpu) => (
                folder.as_raw_fd(),
                Some(cpu),
                bindings::PERF_FLAG_PID_CGROUP,
            ),
            Target::Thread(tid, cpu) => (i32::try_from(tid).map_err(io::Error::other)?, cpu, 0),
        };
        let cpu = cpu.map_or(UNSPECIFIED, |cpu| cpu.0 as i32);
        let leader = leader.map_or(UNSPECIFIED, |leader| leader.fd().as_raw_fd());
        let flags = flags | bindings::PERF_FLAG_FD_CLOEXEC;
        // SAFETY: the attr is whole, states its own size and outlives the call.
        let fd =
            check(unsafe { perf_event_open(&mut encode(attr), pid, cpu, leader, flags.into()) })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Box::new(Descriptor(unsafe { OwnedFd::from_raw_fd(fd) })))
    }

    fn event_cost(&self, trial: &Trial, cpus: Option<&CpuList>) -> io::Result<Duration> {
        let mut costs = self.costs.lock();
        if let Some((_, cost)) = costs.iter().find(|(known, _)| known == trial) {
            return Ok(*cost);
        }
        let cost = cost::measure(self, trial, cpus)?;
        costs.push((trial.clone(), cost));
        Ok(cost)
    }
}

impl Event for Descriptor {
    fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    fn read(&self, words: &mut [u64]) -> io::Result<usize> {
        // SAFETY: the same memory, borrowed as long, and any bytes are valid words.
        let bytes = unsafe {
            std::slice::from_raw_parts_mut(words.as_mut_ptr().cast::<u8>(), size_of_val(words))
        };
        Ok(rustix::io::read(&self.0, bytes)? / size_of::<u64>())
    }

    fn control(&self, control: Control) -> io::Result<()> {
        let fd = self.0.as_raw_fd();
        // SAFETY: each request gets the argument that it is defined with, alive for the call. The kernel only reads them.
        let result = unsafe {
            match control {
                Control::Enable => ioctls::ENABLE(fd, 0),
                Control::Disable => ioctls::DISABLE(fd, 0),
                Control::Period(period) => {
                    libc::ioctl(fd, bindings::PERIOD as _, &raw const period)
                }
                Control::Output(ring) => ioctls::SET_OUTPUT(fd, ring.as_raw_fd()),
                Control::Filter(filter) => ioctls::SET_FILTER(fd, filter.as_ptr().cast_mut()),
            }
        };
        check(result).map(drop)
    }

    fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the request writes one word.
        check(unsafe { ioctls::ID(self.0.as_raw_fd(), &raw mut id) })?;
        Ok(id)
    }
}

/// The time by the clock that stamps most records.
pub fn monotonic_nanoseconds() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::try_from(now).unwrap_or_default().as_nanos() as u64
}

/// How long it is until that clock has a time.
pub fn time_until(nanoseconds: u64) -> Duration {
    Duration::from_nanos(nanoseconds.saturating_sub(monotonic_nanoseconds()))
}

pub fn instant_at(nanoseconds: u64) -> Instant {
    Instant::now() + time_until(nanoseconds)
}

/// The CPU time that the calling thread has used.
pub fn thread_time() -> Duration {
    let used = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    used.try_into().unwrap_or_default()
}

/// Hands freed heap pages back, which glibc otherwise keeps after a large symbol table is dropped.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Keeps glibc from giving each thread a heap of its own, and from keeping large blocks once they are freed.
pub fn keep_heap_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the calls only set the allocator's parameters.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Flag;

    #[test]
    fn flags_land_on_the_bits_of_the_kernel_header() {
        type Getter = fn(&bindings::perf_event_attr) -> u64;
        use bindings::perf_event_attr as Raw;
        let flags: [(Flag, Getter); 22] = [
            (Flag::Disabled, Raw::disabled),
            (Flag::Inherit, Raw::inherit),
            (Flag::ExcludeUser, Raw::exclude_user),
            (Flag::ExcludeKernel, Raw::exclude_kernel),
            (Flag::ExcludeHv, Raw::exclude_hv),
            (Flag::ExcludeIdle, Raw::exclude_idle),
            (Flag::Mmap, Raw::mmap),
            (Flag::Comm, Raw::comm),
            (Flag::Freq, Raw::freq),
            (Flag::Task, Raw::task),
            (Flag::Watermark, Raw::watermark),
            (Flag::SampleIdAll, Raw::sample_id_all),
            (Flag::ExcludeHost, Raw::exclude_host),
            (Flag::ExcludeGuest, Raw::exclude_guest),
            (Flag::ExcludeCallchainKernel, Raw::exclude_callchain_kernel),
            (Flag::Mmap2, Raw::mmap2),
            (Flag::CommExec, Raw::comm_exec),
            (Flag::UseClockid, Raw::use_clockid),
            (Flag::ContextSwitch, Raw::context_switch),
            (Flag::Ksymbol, Raw::ksymbol),
            (Flag::Cgroup, Raw::cgroup),
            (Flag::BuildId, Raw::build_id),
        ];
        for (flag, get) in flags {
            assert_eq!(get(&encode(&Attr::default().with(&[flag]))), 1, "{flag:?}");
        }
        assert_eq!(encode(&Attr::default().with_precise(2)).precise_ip(), 2);
    }
}
