//! A `perf_event_open` for hardware that is not here. Its rings and AUX buffers are real shared memory.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use perf_event_open_sys::bindings::{perf_event_mmap_page as Page, *};
use pmuscope::kernel::{Control, Event, Kernel, Target, Trial};
use pmuscope::model::{Attr, Flag};
use pmuscope::syntax::CpuList;

use super::memory::Memory;
use crate::support::records::{Fields, bytes, pair};

pub const NANOSECONDS_A_TICK: u64 = 40;

/// The event bits that the first version of SPE can filter by. Its driver refuses the others.
const SPE_EVENT_FILTERS: u64 = 0b1010_1010;

pub fn now() -> u64 {
    std::time::Duration::try_from(rustix::time::clock_gettime(
        rustix::time::ClockId::Monotonic,
    ))
    .unwrap()
    .as_nanos() as u64
}

/// AUX bytes that the hardware has written and the driver not yet announced.
#[derive(Default, PartialEq)]
struct Traced {
    size: u64,
    flags: u32,
}

#[derive(Default)]
struct State {
    enabled_since: Option<u64>,
    enabled: u64,
    members: Vec<Attr>,
    output: Option<Arc<FakeEvent>>,
    traced: Traced,
    switches: u64,
}

pub struct FakeEvent {
    pub attr: Attr,
    pub cpu: Option<u32>,
    id: u64,
    leader: Option<Arc<FakeEvent>>,
    machine: Arc<Machine>,
    memory: OnceLock<Memory>,
    state: Mutex<State>,
}

impl FakeEvent {
    fn memory(&self) -> &Memory {
        self.memory.get_or_init(|| {
            let memory = Memory::new(
                rustix::fs::memfd_create("event", rustix::fs::MemfdFlags::CLOEXEC)
                    .unwrap()
                    .into(),
            );
            memory.file.set_len(64 << 20).unwrap();
            memory.set(offset_of!(Page, __bindgen_anon_1), 1 << 4);
            memory.set(
                offset_of!(Page, pmc_width),
                pair(21 << 16, (NANOSECONDS_A_TICK << 21) as u32),
            );
            memory
        })
    }

    pub fn is_enabled(&self) -> bool {
        self.leader
            .as_deref()
            .unwrap_or(self)
            .state
            .lock()
            .enabled_since
            .is_some()
    }

    /// The fields that the kernel would give a record of this event now.
    pub fn fields(&self) -> Fields {
        Fields {
            id: self.id,
            cpu: self.cpu.unwrap_or(0),
            time: now(),
            ..Fields::default()
        }
    }

    pub fn write(&self, record: &[u8]) {
        self.write_all(&[record.to_vec()]);
    }

    pub fn write_all(&self, records: &[Vec<u8>]) {
        let output = self.state.lock().output.clone();
        let lost = |count| {
            self.fields()
                .other(&self.attr, PERF_RECORD_LOST, 0, &bytes(&[self.id, count]))
        };
        output
            .as_deref()
            .unwrap_or(self)
            .memory()
            .append(records, lost);
    }

    /// What `read()` gives. A hardware event counts at the machine's rate, if its group fits.
    fn reading(&self) -> Vec<u64> {
        let state = self.state.lock();
        let enabled = state.enabled + state.enabled_since.map_or(0, |since| now() - since);
        let group = || [&self.attr].into_iter().chain(&state.members);
        let free = self.machine.counters - self.machine.pinned.load(Ordering::Relaxed);
        let fits = group().filter(|attr| attr.is_hardware()).count() <= free;
        let running = if fits { enabled } else { 0 };
        if self.attr.read_format & u64::from(PERF_FORMAT_GROUP) == 0 {
            let has_running =
                self.attr.read_format & u64::from(PERF_FORMAT_TOTAL_TIME_RUNNING) != 0;
            return [0, enabled]
                .into_iter()
                .chain(has_running.then_some(running))
                .collect();
        }
        let count = |attr: &Attr| {
            if is_switch(attr) {
                state.switches
            } else {
                (running as f64 * (self.machine.rate)(attr)) as u64
            }
        };
        [group().count() as u64, enabled, running]
            .into_iter()
            .chain(group().map(count))
            .collect()
    }

    /// Reports that each of these cgroups has left the CPU, if this is an event that samples that.
    pub fn switch_from(&self, cgroups: &[u64]) {
        if !is_switch(&self.attr) || !self.is_enabled() {
            return;
        }
        let mut samples = Vec::new();
        for cgroup in cgroups {
            self.state.lock().switches += 1;
            let fields = Fields {
                cgroup: *cgroup,
                read: self.reading(),
                ..self.fields()
            };
            samples.push(fields.sample(&self.attr));
        }
        self.write_all(&samples);
    }

    /// As the driver does when the event stops: only now does the head move.
    fn announce(&self, state: &mut State) {
        let memory = self.memory();
        let Traced { size, flags } = std::mem::take(&mut state.traced);
        let head = memory.get(offset_of!(Page, aux_head));
        memory.set(offset_of!(Page, aux_head), head + size);
        let body = bytes(&[head, size, flags.into()]);
        let record = self.fields().other(&self.attr, PERF_RECORD_AUX, 0, &body);
        memory.append(&[record], |_| Vec::new());
    }

    /// Writes SPE data, and says whether the event was running. What has no room truncates the stream and stops the event.
    pub fn trace(&self, data: &[u8], mut flags: u32) -> bool {
        let (mut state, memory) = (self.state.lock(), self.memory());
        if state.enabled_since.is_none() {
            return false;
        }
        // Finding the ring's size is slow. Left to `announce`, it would count as the time of the agent's thread.
        drop(memory.ring());
        let [start, size, head, tail] = [
            offset_of!(Page, aux_offset),
            offset_of!(Page, aux_size),
            offset_of!(Page, aux_head),
            offset_of!(Page, aux_tail),
        ]
        .map(|offset| memory.get(offset));
        let len = (data.len() as u64).min(size - (head + state.traced.size - tail));
        flags |= if len < data.len() as u64 {
            PERF_AUX_FLAG_TRUNCATED
        } else {
            0
        };
        memory.write_around(start, size, head + state.traced.size, &data[..len as usize]);
        state.traced.size += len;
        state.traced.flags |= flags;
        if flags & PERF_AUX_FLAG_TRUNCATED != 0 {
            state.enabled_since = None;
            self.announce(&mut state);
        }
        true
    }

    /// As the driver does when the CPU goes offline: the head jumps by terabytes, over the old data.
    pub fn go_offline(&self) {
        let mut state = self.state.lock();
        state.traced.size = 1 << 42;
        self.announce(&mut state);
    }

    pub fn aux_size(&self) -> usize {
        self.memory().get(offset_of!(Page, aux_size)) as usize
    }

    /// Whether the agent has taken all the AUX data.
    pub fn is_drained(&self) -> bool {
        self.state.lock().traced.size == 0
            && self.memory().get(offset_of!(Page, aux_head))
                == self.memory().get(offset_of!(Page, aux_tail))
    }
}

fn is_switch(attr: &Attr) -> bool {
    (attr.pmu, attr.config[0]) == (PERF_TYPE_SOFTWARE, PERF_COUNT_SW_CGROUP_SWITCHES.into())
}

struct Descriptor(Arc<FakeEvent>);

impl Event for Descriptor {
    fn fd(&self) -> BorrowedFd<'_> {
        self.0.memory().file.as_fd()
    }

    fn wakeup(&self) -> BorrowedFd<'_> {
        self.0.machine.silence.as_fd()
    }

    fn read(&self, words: &mut [u64]) -> io::Result<usize> {
        assert!(
            !self.0.machine.panics.load(Ordering::Relaxed),
            "the test asked for this panic"
        );
        let reading = self.0.reading();
        words[..reading.len()].copy_from_slice(&reading);
        Ok(reading.len())
    }

    fn control(&self, control: Control) -> io::Result<()> {
        let (event, traces) = (&self.0, self.0.aux_size_if_mapped() > 0);
        match control {
            Control::Enable if !event.is_enabled() => {
                if let Some((pid, tid)) = event.machine.running.lock().filter(|_| traces) {
                    event.write(
                        &Fields {
                            pid,
                            tid,
                            ..event.fields()
                        }
                        .other(
                            &event.attr,
                            PERF_RECORD_ITRACE_START,
                            0,
                            &bytes(&[pair(pid, tid)]),
                        ),
                    );
                }
                event.state.lock().enabled_since = Some(now());
            }
            Control::Disable => {
                let mut state = event.state.lock();
                state.enabled += state.enabled_since.take().map_or(0, |since| now() - since);
                if state.traced != Traced::default() {
                    event.announce(&mut state);
                }
            }
            Control::Output(ring) => {
                let owns = |other: &FakeEvent| {
                    other
                        .memory
                        .get()
                        .is_some_and(|memory| memory.file.as_raw_fd() == ring.as_raw_fd())
                };
                event.state.lock().output = event.machine.newest_event(owns);
            }
            _ => {}
        }
        Ok(())
    }

    fn id(&self) -> io::Result<u64> {
        Ok(self.0.id)
    }
}

impl FakeEvent {
    fn aux_size_if_mapped(&self) -> usize {
        self.memory.get().map_or(0, |_| self.aux_size())
    }
}

/// An attr that opened, with its CPU and its leader's attr.
pub type Opening = (Attr, Option<u32>, Option<Attr>);

pub struct Machine {
    /// The hardware events that one group can hold. A larger one opens, and never runs.
    pub counters: usize,
    /// How many of the counters other tools hold.
    pub pinned: AtomicUsize,
    /// Counts in a nanosecond.
    pub rate: fn(&Attr) -> f64,
    /// The error with which to refuse an attr.
    pub refuse: Mutex<fn(&Attr) -> Option<i32>>,
    /// The task that every CPU runs when tracing starts.
    pub running: Mutex<Option<(u32, u32)>>,
    pub panics: AtomicBool,
    pub opened: Mutex<Vec<Opening>>,
    open: Mutex<Vec<Weak<FakeEvent>>>,
    ids: AtomicU64,
    silence: OwnedFd,
}

impl Machine {
    pub fn new(counters: usize, rate: fn(&Attr) -> f64) -> Arc<Self> {
        let silence = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC).unwrap();
        Arc::new(Self {
            counters,
            rate,
            refuse: Mutex::new(|_| None),
            pinned: AtomicUsize::new(0),
            running: Mutex::default(),
            panics: AtomicBool::new(false),
            opened: Mutex::default(),
            open: Mutex::default(),
            ids: AtomicU64::new(1),
            silence,
        })
    }

    /// A group's leader and a ring's owner are among the newest, so the search for them is short.
    fn newest_event(&self, test: impl Fn(&FakeEvent) -> bool) -> Option<Arc<FakeEvent>> {
        let open = self.open.lock();
        let mut newest_first = open.iter().rev().filter_map(Weak::upgrade);
        newest_first.find(|event| test(event))
    }

    /// The open events that pass a test.
    pub fn events(&self, test: impl Fn(&FakeEvent) -> bool) -> Vec<Arc<FakeEvent>> {
        let mut open = self.open.lock();
        open.retain(|event| event.strong_count() > 0);
        open.iter()
            .filter_map(Weak::upgrade)
            .filter(|event| test(event))
            .collect()
    }
}

pub struct FakeKernel(pub Arc<Machine>);

impl Kernel for FakeKernel {
    fn open(
        &self,
        attr: &Attr,
        target: Target,
        leader: Option<&dyn Event>,
    ) -> io::Result<Box<dyn Event>> {
        let machine = self.0.clone();
        if let Some(errno) = (*machine.refuse.lock())(attr) {
            return Err(io::Error::from_raw_os_error(errno));
        }
        if attr.pmu == super::SPE && attr.config[1] & !SPE_EVENT_FILTERS != 0 {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        }
        let cpu = match target {
            Target::Cpu(cpu) | Target::Cgroup(_, cpu) => Some(cpu.0),
            Target::Thread(_, cpu) => cpu.map(|cpu| cpu.0),
        };
        let leader_id = leader.map(|leader| leader.id().unwrap());
        let leader = leader_id.and_then(|id| machine.newest_event(|event| event.id == id));
        if let Some(leader) = &leader {
            leader.state.lock().members.push(*attr);
        }
        machine
            .opened
            .lock()
            .push((*attr, cpu, leader.as_ref().map(|leader| leader.attr)));
        let state = Mutex::new(State {
            enabled_since: (!attr.has(Flag::Disabled)).then(now),
            ..State::default()
        });
        let event = Arc::new(FakeEvent {
            attr: *attr,
            cpu,
            id: machine.ids.fetch_add(1, Ordering::Relaxed),
            leader,
            machine,
            memory: OnceLock::new(),
            state,
        });
        self.0.open.lock().push(Arc::downgrade(&event));
        Ok(Box::new(Descriptor(event)))
    }

    fn event_cost(&self, _: &Trial, _: Option<&CpuList>) -> io::Result<std::time::Duration> {
        Ok(std::time::Duration::from_nanos(500))
    }
}
