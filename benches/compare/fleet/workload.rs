//! What runs on the made-up node, as the records that its kernel would write.

use crate::support::fake::{BASE, FakeEvent, Machine, NANOSECONDS_A_TICK, SPE, Tree, now};
use crate::support::records::{Fields, Spe};
use crate::support::*;

const SWITCH: &str = "name: sched_switch\nID: 1\nfield:pid_t prev_pid;offset:0;size:8;\nfield:long prev_state;offset:8;size:8;\nfield:pid_t next_pid;offset:16;size:8;";

struct Container {
    pid: u32,
    cgroup_path: String,
    cgroup: u64,
}

pub fn add_scheduler_tracepoints(tree: &Tree) {
    for (id, name) in [
        (1, "sched_switch"),
        (2, "sched_wakeup"),
        (3, "sched_wakeup_new"),
    ] {
        let format = if id == 1 {
            SWITCH.into()
        } else {
            format!("name: {name}\nID: {id}\nfield:pid_t pid;offset:0;size:8;")
        };
        let folder = format!("sys/kernel/tracing/events/sched/{name}");
        tree.file(&format!("{folder}/id"), &id.to_string())
            .file(&format!("{folder}/format"), &format);
    }
}

/// The only container of a pod. It runs the agent's own program.
fn add_container(tree: &Tree, index: u32) -> Container {
    let id = format!("{index:012x}{}", "a".repeat(52));
    let cgroup_path = format!(
        "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{index:032x}.slice/cri-containerd-{id}.scope"
    );
    let pid = 100 + index;
    let log_link = format!("links/service-{index}-7d9f-abcde_production_main-{id}.log");
    tree.thread(pid, pid, &cgroup_path, &binary())
        .file(&log_link, "");
    Container {
        pid,
        cgroup: tree.cgroup(&cgroup_path),
        cgroup_path,
    }
}

/// Each CPU runs four containers in turn, and each container has its own few hot functions and a long tail.
pub struct Workload {
    containers: Vec<Container>,
    /// The offsets of functions in the program.
    functions: Vec<u64>,
    /// By CPU. Two threads take turns on each, in whichever cgroup is picked.
    running_threads: Vec<u64>,
    rng: fastrand::Rng,
}

impl Workload {
    pub fn new(tree: &Tree, cpus: u32, containers: u32) -> Self {
        let table = shell(&format!(
            "nm {} | awk '$2 == \"t\" {{print $1}}' | head -n 3000",
            binary()
        ));
        let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
        Self {
            containers: Vec::from_iter((0..containers).map(|index| add_container(tree, index))),
            functions: table.lines().map(hex).collect(),
            running_threads: (1..=cpus).map(|cpu| 2 * u64::from(cpu)).collect(),
            rng: fastrand::Rng::with_seed(1),
        }
    }

    /// What runs on the event's CPU at some moment.
    fn pick(&mut self, event: &FakeEvent) -> Fields {
        let cpu = event.cpu.unwrap_or(0);
        let index = (cpu * 7 + self.rng.u32(..4) * 61) as usize % self.containers.len();
        let rank = 500f64.powf(self.rng.f64()) as usize;
        let function = self.functions[(index * 13 + rank) % self.functions.len()];
        let container = &self.containers[index];
        Fields {
            pid: container.pid,
            tid: container.pid,
            cgroup: container.cgroup,
            ip: BASE + function + 4 * self.rng.u64(..8),
            ..event.fields()
        }
    }

    fn trace_memory(&mut self, event: &FakeEvent, records: u64) {
        let mut bytes = Vec::new();
        for _ in 0..records {
            let running = self.pick(event);
            let record = Spe {
                pc: running.ip,
                context: Some(running.tid),
                ticks: now() / NANOSECONDS_A_TICK,
                store: running.time.is_multiple_of(4),
                source: Some([0, 0, 0, 8, 8, 9, 0xB, 0xD, 0xE][running.time as usize % 9]),
                latency: (running.time % 400) as u16,
                ..Spe::default()
            };
            record.write(&mut bytes);
        }
        event.trace(&bytes, 0);
    }

    fn switch_threads(&mut self, event: &FakeEvent) -> Vec<u8> {
        let running = self.pick(event);
        let thread = &mut self.running_threads[event.cpu.unwrap_or(0) as usize];
        let raw = records::bytes(&[*thread, 0, *thread ^ 1]);
        *thread ^= 1;
        Fields { raw, ..running }.sample(&event.attr)
    }

    /// Writes what the kernel would in that time.
    pub fn play(&mut self, machine: &Machine, milliseconds: u64) {
        const HARDWARE: u32 = 0;
        const TRACEPOINT: u32 = 2;
        const SCHED_SWITCH: u64 = 1;
        for event in machine.events(|event| event.attr.period > 0 && event.is_enabled()) {
            match (event.attr.pmu, event.attr.config[0]) {
                (SPE, _) => self.trace_memory(&event, milliseconds),
                (HARDWARE, _) => {
                    let count = (milliseconds * event.attr.period).div_ceil(1000);
                    let samples = (0..count).map(|_| self.pick(&event).sample(&event.attr));
                    event.write_all(&Vec::from_iter(samples));
                }
                (TRACEPOINT, SCHED_SWITCH) => {
                    let samples = (0..milliseconds / 10).map(|_| self.switch_threads(&event));
                    event.write_all(&Vec::from_iter(samples));
                }
                _ => {
                    let cgroups = (0..milliseconds.div_ceil(10)).map(|_| self.pick(&event).cgroup);
                    event.switch_from(&Vec::from_iter(cgroups));
                }
            }
        }
    }

    pub fn write_cpu_time(&self, tree: &Tree, second: u64) {
        let stat = format!("usage_usec {}\n", second * 500_000);
        for container in &self.containers {
            tree.file(&format!("cgroup{}/cpu.stat", container.cgroup_path), &stat);
        }
    }
}
