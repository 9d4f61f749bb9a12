//! How much slower workloads run beside the agent, by their own throughput, and how near the truth it then counts.

use std::time::Instant;

use rustix::process::Signal;

use crate::support::ping_pong::{PingPong, switches, writes};
use crate::support::*;
use crate::{at_most, show};

const ROUNDS: usize = 25;
/// For the agent to open or close its events, and to begin resting.
const SETTLING_MILLISECONDS: u64 = 300;
/// The kernel keeps its hook for events on threads for a second after the last is closed.
const UNHOOKING_MILLISECONDS: u64 = 1000;
const ROUND_MILLISECONDS: u64 = 300;
const DEFAULT_CPU: &str =
    "{kind: cpu, frequency: 19, duration: 10s, every: 10s, window: 1m, stacks: true}";
/// The default config's `runqueue` session is on for this share of the time.
const RUNQUEUE_SHARE: f64 = 5.0 / 60.0;

fn throughput(done: &dyn Fn() -> f64) -> f64 {
    pause(SETTLING_MILLISECONDS);
    let (before, start) = (done(), Instant::now());
    pause(ROUND_MILLISECONDS);
    (done() - before) / start.elapsed().as_secs_f64()
}

fn undisturbed_throughput(done: &dyn Fn() -> f64) -> f64 {
    pause(UNHOOKING_MILLISECONDS);
    throughput(done)
}

/// Pauses and resumes the agent in turns.
fn slowdown_under(what: &str, config: &str, done: &dyn Fn() -> f64) -> f64 {
    let agent = Agent::traced(config);
    let running = || {
        agent.process.signal(Signal::USR2);
        throughput(done)
    };
    let paused = || {
        agent.process.signal(Signal::USR1);
        undisturbed_throughput(done)
    };
    pause(1000);
    compare_rounds(what, &running, &paused)
}

/// The same, with one more session beside the default counters and `cpu` session.
fn slowdown(what: &str, top: &Cgroup, session: &str, done: &dyn Fn() -> f64) -> f64 {
    let config = format!(
        "cgroups: {{include: '{}/*'}}\nsessions: [{DEFAULT_CPU}, {session}]",
        top.path
    );
    slowdown_under(what, &config, done)
}

/// What the kernel takes from a workload for events that perf has open, and that only count.
fn slowdown_by_hooks(options: &str, done: &dyn Fn() -> f64) {
    let perf = format!("perf stat -o /dev/null {options}");
    let perf = Vec::from_iter(perf.split(' '));
    let with = || {
        let _perf = Process::quiet(&[Launch::TRACEFS, &perf].concat());
        throughput(done)
    };
    let what = format!("no agent: perf stat {options}");
    compare_rounds(&what, &with, &|| undisturbed_throughput(done));
}

/// Each round with something is compared with the two around it.
fn compare_rounds(what: &str, with: &dyn Fn() -> f64, without: &dyn Fn() -> f64) -> f64 {
    let mut before = without();
    let mut ratios = Vec::new();
    for _ in 0..ROUNDS {
        let (slowed, after) = (with(), without());
        ratios.push((before + after) / 2.0 / slowed);
        before = after;
    }
    ratios.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| ratios[quarter * ROUNDS / 4]);
    show(
        what,
        median,
        &format!("times slower; quartiles {low:.3} and {high:.3}"),
    );
    median
}

fn beside(name: &str, top: &Cgroup, default_target: f64, more: &[&str], done: &dyn Fn() -> f64) {
    let between_runs = slowdown(
        &format!("{name}: the default config, between runqueue runs"),
        top,
        "",
        done,
    );
    let mut worst: f64 = 0.0;
    for kind in ["runqueue", "syscall", "offcpu"].iter().chain(more) {
        let session = format!("{{duration: 10s, every: 10s, kind: {kind}}}");
        let slowdown = slowdown(&format!("with {kind} left on"), top, &session, done);
        worst = worst.max(slowdown);
        if *kind == "runqueue" {
            let mean = between_runs + RUNQUEUE_SHARE * (slowdown - between_runs);
            at_most(
                "the default config, over its whole minute",
                mean,
                "times",
                default_target,
            );
        }
    }
    at_most("the worst kind", worst, "times", 1.10);
}

pub fn overhead() {
    assert!(have("redis-benchmark"), "this needs redis");
    let top = Cgroup::new();
    let ping_pong = PingPong::start(&top, 1);
    let trips = || ping_pong.trips();
    let on_tracepoint = "cpu, name: hits, event: 'sched:sched_switch', period: 1, stacks: true";
    beside("ping-pong", &top, 1.05, &[on_tracepoint], &trips);
    let [ping, pong] = ping_pong.processes.each_ref().map(Process::pid);
    let per_process = format!(
        "counters: [{{name: own, per: process, processes: [{ping}, {pong}], \
         events: [task-clock, cs, migrations, faults]}}]\nsessions: []"
    );
    slowdown_under("per: [process] alone", &per_process, &trips);
    slowdown_by_hooks("-C 0 -e cs,cgroup-switches", &trips);
    slowdown_by_hooks("-a -e cs,cgroup-switches", &trips);
    slowdown_by_hooks("-C 0 -e sched:sched_switch,sched:sched_wakeup", &trips);
    slowdown_by_hooks("-C 0 -e raw_syscalls:*", &trips);
    // The sessions above have followed the two, which leaves each with an empty context for events.
    let bystander = Process::start(&["sleep", "600"]);
    slowdown_by_hooks(&format!("-e task-clock -p {}", bystander.pid()), &trips);
    slowdown_by_hooks(&format!("-D -1 -e cs -p {ping},{pong}"), &trips);
    drop(ping_pong);
    beside_redis("redis and its client on one CPU", &top, "1");
    beside_redis("redis and its client on two CPUs", &top, "0");
}

/// The client has CPU 1.
fn beside_redis(name: &str, top: &Cgroup, server_cpu: &str) {
    let port = free_port().to_string();
    let (server_cgroup, client_cgroup) = (top.child("server"), top.child("client"));
    // Left to the scheduler, the two share a CPU in some rounds and not in others, which outweighs the agent.
    let server = server_cgroup.start(&[
        "taskset",
        "-c",
        server_cpu,
        "redis-server",
        "--bind",
        "127.0.0.1",
        "--port",
        &port,
        "--save",
        "",
        "--logfile",
        "/dev/null",
    ]);
    until("redis", || {
        std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok()
    });
    let client = format!(
        "exec taskset -c 1 redis-benchmark -p {port} -t get -c 4 -n 2000000000 -q >/dev/null"
    );
    let _client = client_cgroup.start(&["sh", "-c", &client]);
    let function = "function, processes: redis-server, functions: zmalloc";
    beside(name, top, 1.02, &[function], &|| writes(&server));
}

/// What two sessions and the counting group estimate, as they share the default budget.
fn estimates_of(what: &str, top: &Cgroup, ping_pong: &PingPong) {
    let agent = Agent::traced(&format!(
        "cgroups: {{include: '{}/*'}}\n\
         sessions: [{{kind: syscall, duration: 1s, every: 1s}}, {{kind: runqueue, duration: 1s, every: 1s}}]",
        top.path
    ));
    let (pong, cgroup) = (&ping_pong.processes[1], ping_pong.cgroups[1].label());
    // Each is read just after its run has ended, and has its true value beside it.
    let read = || {
        let calls = agent.after_run("syscall");
        let calls = calls.sum(
            "syscall_latency_seconds_count",
            &[cgroup, ("syscall", "write")],
        );
        let calls = (calls, writes(pong));
        let metrics = agent.after_run("runqueue");
        let waits = metrics.sum("runqueue_latency_seconds_count", &[cgroup]);
        let counted = metrics.sum(
            "cgroup_events_total",
            &[cgroup, ("event", "context-switches")],
        );
        [calls, (waits, switches(pong)), (counted, switches(pong))]
    };
    pause(3000);
    let before = read();
    pause(120_000);
    let names = ["calls", "waits", "switches"];
    for ((name, now), then) in names.into_iter().zip(read()).zip(before) {
        let ratio = (now.0 - then.0) / (now.1 - then.1);
        show(&format!("{what}: {name}"), ratio, "times the truth");
        at_most("its error", (ratio - 1.0).abs(), "", 0.1);
    }
}

pub fn estimates() {
    let top = Cgroup::new();
    let ping_pong = PingPong::start(&top, 1);
    estimates_of("ping-pong", &top, &ping_pong);
    let hog = top.child("hog");
    let _hog = hog.start(&["taskset", "-c", "1", &work(), "spin", "600"]);
    estimates_of("beside a program that never sleeps", &top, &ping_pong);
}
