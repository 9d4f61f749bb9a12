//! The default config on a made-up large node, and on one ten times as large.

mod workload;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::sync::Arc;
use std::time::Instant;

use self::workload::{Workload, add_scheduler_tracepoints};
use crate::scale::{Cost, show_growth};
use crate::support::fake::{FakeAgent, Machine, Tree};
use crate::support::*;
use crate::{at_most, show};

const CPUS: u32 = 128;
const CONTAINERS: u32 = 230;
const SECONDS: u64 = 300;
/// The fake kernel plays this many milliseconds at once. When it is late it plays more, and past a limit leaves some out.
const STEP: u64 = 100;
const MAX_STEPS_AT_ONCE: u64 = 10;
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

/// The series of the scrapes so far.
#[derive(Default)]
struct SeriesCounts {
    most_at_once: usize,
    seen: BTreeSet<u32>,
    seen_in_two_minutes: usize,
}

impl SeriesCounts {
    fn add_scrape(&mut self, series: Vec<u32>, second: u64) {
        self.most_at_once = self.most_at_once.max(series.len());
        self.seen.extend(series);
        if second <= 120 {
            self.seen_in_two_minutes = self.seen.len();
        }
    }
}

struct PlayedNode {
    /// Its CPU is a percentage of a core.
    cost: Cost,
    most_ring_mebibytes: f64,
    unplayed_percent: f64,
    series: SeriesCounts,
    last_scrape: Metrics,
}

fn play_node(times: u32) -> PlayedNode {
    pmuscope::kernel::keep_heap_small();
    let cpus = times * CPUS;
    let tree = Tree::arm(cpus, capture::MIDR);
    tree.spe(0, &format!("0-{}", cpus - 1));
    // With CAP_IPC_LOCK, as packages run it, its rings have their whole size.
    tree.file("proc/self/status", "CapEff:\t1ffffffffff\n");
    add_scheduler_tracepoints(&tree);
    let mut workload = Workload::new(&tree, cpus, times * CONTAINERS);
    let machine = Machine::new(6, |_| 100.0);
    let fake_kernel_memory = own_mebibytes("RssAnon:");
    let agent = start_agent(&tree, &machine, &mut workload);

    let start = Instant::now();
    let milliseconds = || start.elapsed().as_millis() as u64;
    let cpu_before = agent_cpu_seconds();
    let mut series = SeriesCounts::default();
    let mut most_ring_mebibytes: f64 = 0.0;
    let mut past_steps = 0;
    let mut played_steps = 0;
    for second in 1..=SECONDS {
        while milliseconds() < 1000 * second {
            let due_steps = 1 + milliseconds() / STEP - past_steps;
            let steps = due_steps.min(MAX_STEPS_AT_ONCE);
            workload.play(&machine, steps * STEP);
            past_steps += due_steps;
            played_steps += steps;
            pause((past_steps * STEP).saturating_sub(milliseconds()));
        }
        // The fake kernel's log would count as the agent's memory.
        machine.opened.lock().clear();
        most_ring_mebibytes = most_ring_mebibytes.max(own_mebibytes("RssShmem:"));
        if second % 15 == 0 {
            workload.write_cpu_time(&tree, second);
            series.add_scrape(scrape_series(&agent), second);
        }
    }
    PlayedNode {
        cost: Cost {
            cpu: 100.0 * (agent_cpu_seconds() - cpu_before) / SECONDS as f64,
            mebibytes: own_mebibytes("VmHWM:") - fake_kernel_memory,
        },
        most_ring_mebibytes,
        unplayed_percent: 100.0 * (1.0 - played_steps as f64 / past_steps as f64),
        series,
        last_scrape: agent.scrape(),
    }
}

fn show_node(times: u32, played: &PlayedNode) {
    // Only the smaller node has targets of its own.
    let report = |what: &str, figure: f64, unit: &str, target: f64| match times {
        1 => at_most(what, figure, unit, target),
        _ => show(what, figure, unit),
    };
    let (cpus, containers) = (times * CPUS, times * CONTAINERS);
    let node = format!("{cpus} CPUs with SPE, {containers} cgroups: series");
    let series = &played.series;
    report(&node, series.most_at_once as f64, "", 20_000.0);
    at_most(UNPLAYED_LINE, played.unplayed_percent, "%", MAX_UNPLAYED);
    report(CPU_LINE, played.cost.cpu, "% of a core", 3.0);
    report(MEMORY_LINE, played.cost.mebibytes, "MiB", 128.0);
    show(
        "its rings at their fullest",
        played.most_ring_mebibytes,
        "MiB",
    );
    show(
        "new series an hour, at the pace of minutes 3 to 5",
        (series.seen.len() - series.seen_in_two_minutes) as f64 * 20.0,
        "",
    );
    let metrics = &played.last_scrape;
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
        let times = times.parse().unwrap();
        return show_node(times, &play_node(times));
    }
    match [1, 10].map(measure_node) {
        [Some(small), Some(large)] => show_growth([small, large]),
        _ => println!("  growth is not judged, since the fake kernel fell behind"),
    }
}
