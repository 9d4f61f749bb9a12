//! Which CPUs are online, and whether one was offline meanwhile, which kills its events for good.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_FORMAT_TOTAL_TIME_ENABLED};
use rustix::io::Errno;

use crate::kernel::{Event, Node, Target};
use crate::model::{Attr, CpuId};

/// A little less than the second at which the counting thread wakes.
const LIST_INTERVAL: Duration = Duration::from_millis(900);

/// One unbroken period of a CPU being online. Events live no longer than the period that they were opened in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OnlinePeriod {
    pub cpu: CpuId,
    serial: u64,
}

/// An event whose enabled time stops for good when its CPU goes offline, however briefly.
enum Sentinel {
    Open { event: Box<dyn Event>, enabled: u64 },
    AwaitsDescriptor,
    Refused,
}

impl Sentinel {
    fn open(node: &Node, cpu: CpuId) -> Self {
        let attr = Attr {
            read_format: PERF_FORMAT_TOTAL_TIME_ENABLED.into(),
            ..Attr::software(PERF_COUNT_SW_DUMMY)
        };
        match node.kernel.open(&attr, Target::Cpu(cpu), None) {
            Ok(event) => Self::Open { event, enabled: 0 },
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::MFILE | Errno::NFILE) => Self::AwaitsDescriptor,
                _ => Self::Refused,
            },
        }
    }

    fn has_stopped(&mut self) -> bool {
        let Self::Open { event, enabled } = self else {
            return false;
        };
        let mut words = [0; 2];
        if event.read(&mut words).is_err() {
            return true;
        }
        let [_count, enabled_now] = words;
        let has_stopped = enabled_now <= *enabled;
        *enabled = enabled_now;
        has_stopped
    }
}

struct OnlineCpu {
    period: OnlinePeriod,
    sentinel: Sentinel,
}

#[derive(Default)]
pub struct Cpus {
    online: BTreeMap<CpuId, OnlineCpu>,
    arrivals: u64,
    departures: u64,
    listed: Option<Instant>,
}

impl Cpus {
    pub fn iter(&self) -> impl Iterator<Item = OnlinePeriod> {
        self.online.values().map(|online| online.period)
    }

    pub fn count(&self) -> usize {
        self.online.len()
    }

    pub fn is_current(&self, period: OnlinePeriod) -> bool {
        self.online
            .get(&period.cpu)
            .is_some_and(|online| online.period == period)
    }

    /// How many periods have begun.
    pub fn arrivals(&self) -> u64 {
        self.arrivals
    }

    /// Changes whenever a period begins or ends.
    pub fn generation(&self) -> u64 {
        self.arrivals + self.departures
    }

    pub fn refresh(&mut self, node: &Node) {
        if self
            .listed
            .is_some_and(|listed| listed.elapsed() < LIST_INTERVAL)
        {
            return;
        }
        self.listed = Some(Instant::now());
        let listed = node.host.online();
        // With no descriptor free the list reads as empty, which it never is.
        if listed.0.is_empty() {
            return;
        }
        let before = self.count();
        self.online.retain(|cpu, _| listed.contains(*cpu));
        self.departures += (before - self.count()) as u64;
        for cpu in listed.iter() {
            let online = self.online.entry(cpu).or_insert_with(|| {
                self.arrivals += 1;
                let serial = self.arrivals;
                OnlineCpu {
                    period: OnlinePeriod { cpu, serial },
                    sentinel: Sentinel::AwaitsDescriptor,
                }
            });
            if matches!(online.sentinel, Sentinel::AwaitsDescriptor) {
                online.sentinel = Sentinel::open(node, cpu);
            }
        }
    }

    /// Ends the periods of CPUs that have been offline, and says whether there were any.
    pub fn drop_interrupted(&mut self) -> bool {
        let before = self.count();
        self.online
            .retain(|_, online| !online.sentinel.has_stopped());
        let ended = before - self.count();
        if ended > 0 {
            self.departures += ended as u64;
            self.listed = None;
        }
        ended > 0
    }
}
