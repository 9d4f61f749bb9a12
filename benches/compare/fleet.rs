//! The default config on a made-up large node, and on one ten times as large.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::Instant;

use crate::scale::{Cost, show_growth};
use crate::support::fake::{
    BASE, FakeAgent, FakeEvent, Machine, NANOSECONDS_A_TICK, SPE, Tree, now,
};
use crate::support::records::{Fields, Spe};
use crate::support::*;
use crate::{at_most, show};

const CPUS: u32 = 128;
const CONTAINERS: u32 = 230;
const SECONDS: u64 = 300;
/// Set in the process that plays a node: how many times larger than the above it is.
const TIMES: &str = "PMUSCOPE_FLEET_TIMES";
/// A fake kernel that leaves out a larger percentage of its work flatters the agent.
const MAX_UNPLAYED: f64 = 5.0;
const UNPLAYED_LINE: &str = "work that the fake kernel left out";
const CPU_LINE: &str = "the agent's time";
const MEMORY_LINE: &str = "peak memory, with its rings";

/// The CPU seconds of this process's threads but the first, which plays the kernel.
pub fn agent_cpu_seconds() -> f64 {
    let seconds = |clock| {
        std::time::Duration::try_from(rustix::time::clock_gettime(clock))
            .unwrap()
            .as_secs_f64()
    };
    seconds(rustix::time::ClockId::ProcessCPUTime) - seconds(rustix::time::ClockId::ThreadCPUTime)
}

const SWITCH: &str = "name: sched_switch\nID: 1\nfield:pid_t prev_pid;offset:0;size:8;\nfield:long prev_state;offset:8;size:8;\nfield:pid_t next_pid;offset:16;size:8;";

struct Container {
    pid: u32,
    cgroup_path: String,
    cgroup: u64,
}

fn add_scheduler_tracepoints(tree: &Tree) {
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
struct Workload {
    containers: Vec<Container>,
    /// The offsets of functions in the program.
    functions: Vec<u64>,
    /// By CPU. Two threads take turns on each, in whichever cgroup is picked.
    running_threads: Vec<u64>,
    rng: fastrand::Rng,
}

impl Workload {
    fn new(tree: &Tree, cpus: u32, containers: u32) -> Self {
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
            bytes.extend(record.times(1));
        }
        event.trace(&bytes, 0);
    }

    fn switch_threads(&mut self, event: &FakeEvent) {
        let running = self.pick(event);
        let thread = &mut self.running_threads[event.cpu.unwrap_or(0) as usize];
        let raw = records::bytes(&[*thread, 0, *thread ^ 1]);
        event.write(&Fields { raw, ..running }.sample(&event.attr));
        *thread ^= 1;
    }

    /// Writes what the kernel would in that time.
    fn play(&mut self, machine: &Machine, milliseconds: u64) {
        const HARDWARE: u32 = 0;
        const TRACEPOINT: u32 = 2;
        const SCHED_SWITCH: u64 = 1;
        for event in machine.events(|event| event.attr.period > 0 && event.is_enabled()) {
            match (event.attr.pmu, event.attr.config[0]) {
                (SPE, _) => self.trace_memory(&event, milliseconds),
                (HARDWARE, _) => {
                    for _ in 0..(milliseconds * event.attr.period).div_ceil(1000) {
                        event.write(&self.pick(&event).sample(&event.attr));
                    }
                }
                (TRACEPOINT, SCHED_SWITCH) => {
                    for _ in 0..milliseconds / 10 {
                        self.switch_threads(&event);
                    }
                }
                _ => {
                    for _ in 0..milliseconds.div_ceil(10) {
                        event.switch_from(self.pick(&event).cgroup);
                    }
                }
            }
        }
    }

    fn write_cpu_time(&self, tree: &Tree, second: u64) {
        let stat = format!("usage_usec {}\n", second * 500_000);
        for container in &self.containers {
            tree.file(&format!("cgroup{}/cpu.stat", container.cgroup_path), &stat);
        }
    }
}

/// A checksum of the name and labels of each series. The text is never held whole, since this process's memory is measured.
fn scrape_series(agent: &FakeAgent) -> Vec<u32> {
    let body = agent.get("/metrics", &[("accept-encoding", "gzip")]).body;
    let lines = BufReader::new(flate2::read::GzDecoder::new(&*body)).lines();
    let samples = lines
        .map(Result::unwrap)
        .filter(|line| !line.starts_with('#'));
    let checksum = |line: String| crc32fast::hash(line.rsplit_once(' ').unwrap().0.as_bytes());
    samples.map(checksum).collect()
}

fn own_mebibytes(line: &str) -> f64 {
    figure(&std::fs::read_to_string("/proc/self/status").unwrap(), line) / 1024.0
}

/// The agent's probes need a kernel that runs while it starts.
fn start_agent(tree: &Tree, machine: &Arc<Machine>, workload: &mut Workload) -> FakeAgent {
    std::thread::scope(|threads| {
        let starting = threads.spawn(|| tree.agent(machine, ""));
        while !starting.is_finished() {
            workload.play(machine, 1);
            pause(5);
        }
        starting.join().unwrap()
    })
}

fn play_node(times: u32) {
    pmuscope::kernel::keep_heap_small();
    let (cpus, containers) = (times * CPUS, times * CONTAINERS);
    let tree = Tree::arm(cpus, capture::MIDR);
    tree.spe(0, &format!("0-{}", cpus - 1));
    add_scheduler_tracepoints(&tree);
    let mut workload = Workload::new(&tree, cpus, containers);
    let machine = Machine::new(6, |_| 100.0);
    let fake_kernel_memory = own_mebibytes("RssAnon:");
    let agent = start_agent(&tree, &machine, &mut workload);

    let start = Instant::now();
    let cpu_before = agent_cpu_seconds();
    let mut seen = BTreeSet::new();
    let mut seen_in_two_minutes = 0;
    let mut most_series = 0;
    let mut played_seconds = 0.0;
    for second in 1..=SECONDS {
        while start.elapsed().as_secs() < second {
            workload.play(&machine, 100);
            played_seconds += 0.1;
            pause(100 - start.elapsed().as_millis() as u64 % 100);
        }
        // The fake kernel's log would count as the agent's memory.
        machine.opened.lock().clear();
        if second % 15 == 0 {
            workload.write_cpu_time(&tree, second);
            let series = scrape_series(&agent);
            most_series = most_series.max(series.len());
            seen.extend(series);
        }
        if second == 120 {
            seen_in_two_minutes = seen.len();
        }
    }
    let cpu = 100.0 * (agent_cpu_seconds() - cpu_before) / SECONDS as f64;
    let memory = own_mebibytes("VmHWM:") - fake_kernel_memory;

    // Only the smaller node has targets of its own.
    let report = |what: &str, figure: f64, unit: &str, target: f64| match times {
        1 => at_most(what, figure, unit, target),
        _ => show(what, figure, unit),
    };
    let node = format!("{cpus} CPUs with SPE, {containers} cgroups: series");
    report(&node, most_series as f64, "", 20_000.0);
    let unplayed = 100.0 * (1.0 - played_seconds / SECONDS as f64);
    at_most(UNPLAYED_LINE, unplayed, "%", MAX_UNPLAYED);
    report(CPU_LINE, cpu, "% of a core", 3.0);
    report(MEMORY_LINE, memory, "MiB", 128.0);
    show(
        "new series an hour, at the pace of minutes 3 to 5",
        (seen.len() - seen_in_two_minutes) as f64 * 20.0,
        "",
    );
    let metrics = agent.scrape();
    for (session, count) in metrics.by("session", "session_samples_total", &[]) {
        show(&format!("samples: {session}"), count, "");
    }
    for (reason, count) in metrics.by("reason", "dropped_total", &[]) {
        show(&format!("dropped: {reason}"), count, "");
    }
}

/// In a process of its own, so that its memory is the agent's, and what the fake kernel took before.
/// `None` if the fake kernel fell behind.
fn measure_node(times: u32) -> Option<Cost> {
    let own = std::env::current_exe().unwrap().display().to_string();
    let report = run(&["env", &format!("{TIMES}={times}"), &own, "fleet"]);
    print!("{}", report.trim_start_matches("fleet\n"));
    let shown = |line| figure(&report, &format!("  {line}"));
    (shown(UNPLAYED_LINE) <= MAX_UNPLAYED).then(|| Cost {
        cpu: shown(CPU_LINE),
        mebibytes: shown(MEMORY_LINE),
    })
}

pub fn large_node() {
    if let Ok(times) = std::env::var(TIMES) {
        return play_node(times.parse().unwrap());
    }
    match [1, 10].map(measure_node) {
        [Some(small), Some(large)] => show_growth([small, large]),
        _ => println!("  growth is not judged, since the fake kernel fell behind"),
    }
}
