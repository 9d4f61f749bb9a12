//! Which CPUs are online, and whether one was offline meanwhile, which kills its events for good.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use perf_event_open_sys::bindings::{PERF_COUNT_SW_DUMMY, PERF_FORMAT_TOTAL_TIME_ENABLED};

use crate::kernel::{Event, Node, Target};
use crate::model::{Attr, CpuId};

const RELIST: Duration = Duration::from_millis(900);

/// One spell of a CPU being online.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spell {
    pub cpu: CpuId,
    serial: u64,
}

struct Online {
    serial: u64,
    /// An event whose enabled time stops for good when the CPU goes offline, however briefly.
    sentinel: Option<Box<dyn Event>>,
    enabled: u64,
}

#[derive(Default)]
pub struct Cpus {
    online: BTreeMap<CpuId, Online>,
    serial: u64,
    listed: Option<Instant>,
}

impl Cpus {
    pub fn iter(&self) -> impl Iterator<Item = Spell> {
        self.online.iter().map(|(cpu, online)| Spell {
            cpu: *cpu,
            serial: online.serial,
        })
    }

    pub fn holds(&self, spell: Spell) -> bool {
        self.online
            .get(&spell.cpu)
            .is_some_and(|online| online.serial == spell.serial)
    }

    /// Changes whenever a spell begins or ends.
    pub fn generation(&self) -> (u64, usize) {
        (self.serial, self.online.len())
    }

    pub fn refresh(&mut self, node: &Node) {
        if self.listed.is_some_and(|listed| listed.elapsed() < RELIST) {
            return;
        }
        self.listed = Some(Instant::now());
        let online = node.host.online();
        // With no descriptor free the list reads as empty, which it never is.
        self.online
            .retain(|cpu, _| online.contains(*cpu) || online.0.is_empty());
        for cpu in online.iter() {
            self.online.entry(cpu).or_insert_with(|| {
                self.serial += 1;
                let attr = Attr {
                    read_format: PERF_FORMAT_TOTAL_TIME_ENABLED.into(),
                    ..Attr::software(PERF_COUNT_SW_DUMMY)
                };
                Online {
                    serial: self.serial,
                    sentinel: node.kernel.open(&attr, Target::Cpu(cpu), None).ok(),
                    enabled: 0,
                }
            });
        }
    }

    /// Ends the spells of CPUs that have been offline, and says whether there were any.
    pub fn check(&mut self) -> bool {
        let before = self.online.len();
        self.online.retain(|_, online| {
            let mut words = [0; 2];
            let read = online
                .sentinel
                .as_ref()
                .map(|sentinel| sentinel.read(&mut words));
            read.is_none() || std::mem::replace(&mut online.enabled, words[1]) < words[1]
        });
        let ended = self.online.len() < before;
        self.listed.take_if(|_| ended);
        ended
    }
}
