//! Runs the agent beside perf and node_exporter, in turns, and prints figures and ratios. It needs root.
//!
//! `cargo bench` runs all but the soak, and `cargo bench -- NAME...` those named.

#[path = "../../tests/support/mod.rs"]
mod support;

mod counting;
mod default_config;
mod fleet;
mod hostile;
mod overhead;
mod runtimes;
mod sampling;
mod scale;
mod scrape;
mod soak;
mod unwinding;

use std::time::Instant;

use support::{Agent, Cgroup, pause};

const BENCHMARKS: [(&str, fn()); 17] = [
    ("default", default_config::default_config),
    ("overhead", overhead::overhead),
    ("estimates", overhead::estimates),
    ("node-exporter", counting::node_exporter),
    ("scrape", scrape::scrape),
    ("cgroups", counting::thousand_cgroups),
    ("switch", counting::switch_cost),
    ("scale", scale::scale),
    ("fleet", fleet::large_node),
    ("spe", sampling::spe_replay),
    ("stacks", sampling::stacks),
    ("unwinding", unwinding::unwinding),
    ("runtimes", runtimes::runtimes),
    ("binaries", sampling::many_binaries),
    ("hostile", hostile::hostile),
    ("events", sampling::cost_of_each_kind),
    ("soak", soak::soak),
];

fn show(what: &str, figure: f64, unit: &str) {
    println!("  {what:<58} {figure:>10.3} {unit}");
}

fn at_most(what: &str, figure: f64, unit: &str, target: f64) {
    show(
        what,
        figure,
        &format!(
            "{unit:<12} target {target:.3}: {}",
            if figure <= target { "met" } else { "MISSED" }
        ),
    );
}

/// Measures each contender in turn, several times over, and returns their medians.
fn in_turns<const N: usize>(rounds: usize, contenders: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds: Vec<_> = (0..rounds)
        .map(|_| contenders.map(|measure| measure()))
        .collect();
    std::array::from_fn(|index| {
        let mut figures: Vec<_> = rounds.iter().map(|round| round[index]).collect();
        figures.sort_by(f64::total_cmp);
        figures[figures.len() / 2]
    })
}

/// A cgroup for a process that runs already, whose `cpu.stat` then has all that its threads use.
fn meter(process: &support::Process) -> Cgroup {
    let cgroup = Cgroup::new();
    cgroup.adopt(process);
    cgroup
}

/// The CPU seconds that a cgroup uses while something is done.
fn used(meter: &Cgroup, work: impl FnOnce()) -> f64 {
    let before = meter.cpu_seconds();
    work();
    meter.cpu_seconds() - before
}

/// The percentage of one core that a cgroup uses while something is done.
fn load(meter: &Cgroup, work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    100.0 * used(meter, work) / start.elapsed().as_secs_f64()
}

/// As Prometheus does.
fn scrape_each(agent: &Agent, seconds: u64, times: usize) {
    for _ in 0..times {
        pause(1000 * seconds);
        agent.get(
            "/metrics",
            &[
                ("accept", "application/openmetrics-text"),
                ("accept-encoding", "gzip"),
            ],
        );
    }
}

/// Makes cgroups below one.
fn populate(top: &Cgroup, count: usize) {
    (0..count).for_each(|index| std::fs::create_dir(top.folder.join(format!("c{index}"))).unwrap());
}

/// Runs something in each of them, so that all have series. It sleeps, since counts need a switch to get an owner.
/// It does so twice, since the kernel leaves a few switches unsampled.
fn visit_all(top: &Cgroup) {
    support::shell(&format!(
        "for c in {}/c*/; do echo $$ >\"$c/cgroup.procs\"; sleep 0.0001; sleep 0.0001; done",
        top.folder.display()
    ));
}

fn main() {
    let asked: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    let names = BENCHMARKS.map(|benchmark| benchmark.0);
    assert!(
        asked.iter().all(|name| names.contains(&&**name)),
        "the benchmarks are {names:?}"
    );
    assert!(
        ["root", "perf", "prometheus-node-exporter", "time"].map(support::have) == [true; 4],
        "this needs root, perf, prometheus-node-exporter and GNU time"
    );
    for (name, run) in BENCHMARKS.iter().filter(|(name, _)| {
        asked.iter().any(|asked| asked == name) || (asked.is_empty() && *name != "soak")
    }) {
        println!("{name}");
        run();
    }
}
