//! An hour of cgroups, processes and binaries coming and going, with every source and every push on.

use std::time::Instant;

use rustix::process::Signal;

use crate::support::profile_store::ProfileStore;
use crate::support::runtimes::Service;
use crate::support::*;
use crate::{at_most, show};

const MINUTES: u64 = 60;
const READINGS_A_MINUTE: usize = 4;
/// The history is full after `keep`, so memory is compared from then on.
const HISTORY: &str = "{keep: 10m}";
const GROUPS: &str =
    "{name: shared, events: [cpu-clock, faults]}, {name: kernel, engine: kernel, events: [cs]}";
/// `memory` and `branch` only try again and again, unless the machine has a PMU.
const SESSIONS: [&str; 7] = [
    "cpu, frequency: 99, stacks: true, every: 5s",
    "runqueue, every: 5s",
    "syscall, every: 20s",
    "offcpu, every: 20s",
    "function, processes: shop, functions: 'shop::checkout', every: 10s",
    "memory, every: 20s",
    "branch, every: 20s",
];
/// No reload changes these, so whatever they pile up has the whole hour to show.
const LASTING_SESSIONS: &str = "{name: lasting_cpu, kind: cpu, frequency: 19, stacks: true, duration: 5s, every: 5s}, \
    {name: lasting_runqueue, kind: runqueue, duration: 5s, every: 5s}";

struct Receivers {
    metrics: Collector,
    profiles: ProfileStore,
    pyroscope: ProfileStore,
}

impl Receivers {
    /// Returns how many requests each has had, and forgets them.
    fn take_requests(&self) -> [usize; 3] {
        let of_store = |store: &ProfileStore| std::mem::take(&mut *store.state.lock()).heads.len();
        [
            std::mem::take(&mut self.metrics.state.lock().received).len(),
            of_store(&self.profiles),
            of_store(&self.pyroscope),
        ]
    }
}

/// Each version differs from the one before, so that a reload starts each of [`SESSIONS`] anew.
fn config(top: &Cgroup, receivers: &Receivers, version: usize) -> String {
    let sessions =
        SESSIONS.map(|kind| format!("{{duration: 5s, top: {}, kind: {kind}}}", 9 + version % 2));
    format!(
        "cgroups: {{include: '{}/*', linger: 30s}}
counters: [{GROUPS}]
sessions: [{}, {LASTING_SESSIONS}]
history: {HISTORY}
otlp: {{endpoint: '{}', profiles: true, profiles_endpoint: '{}/v1development/profiles'}}
pyroscope: {{endpoint: '{}'}}",
        top.path,
        sessions.join(", "),
        receivers.metrics.url,
        receivers.profiles.url,
        receivers.pyroscope.url
    )
}

/// A program that runs through the whole hour.
struct Workload {
    name: &'static str,
    process: Process,
    _cgroup: Cgroup,
}

/// The three runtimes make and free code all the time.
fn start_workloads(top: &Cgroup) -> Vec<Workload> {
    let shop = shop();
    let services = [
        Service::java(),
        Service::python(),
        Service::node().with("--expose-gc"),
    ];
    let mut commands = vec![("shop", vec![&*shop, "family"])];
    for service in &services {
        commands.push((service.runtime, service.words(&["churn"])));
    }
    let start = |(name, command): (&'static str, Vec<&str>)| {
        let cgroup = top.child(name);
        Workload {
            name,
            process: cgroup.start(&command),
            _cgroup: cgroup,
        }
    };
    commands.into_iter().map(start).collect()
}

struct Reading {
    mebibytes: f64,
    descriptors: f64,
    threads: f64,
    /// The samples so far that have lost their cgroup or their thread.
    shed: f64,
}

/// The scrape fails if a counter has fallen.
fn read(agent: &Agent) -> Reading {
    let metrics = agent.scrape();
    for route in ["/", "/profiles/cpu?from=now-10m", "/profiles/offcpu"] {
        agent.get(route, &[]);
    }
    Reading {
        mebibytes: agent.process.mebibytes("VmRSS"),
        descriptors: agent.process.descriptors() as f64,
        threads: figure(&agent.process.proc("status"), "Threads:"),
        shed: metrics.dropped("owner_limit") + metrics.dropped("thread_limit"),
    }
}

fn assert_flat(what: &str, readings: &[Reading], figure: fn(&Reading) -> f64) {
    let mean = |minutes: std::ops::Range<usize>| {
        let part = &readings[minutes.start * READINGS_A_MINUTE..minutes.end * READINGS_A_MINUTE];
        part.iter().map(figure).sum::<f64>() / part.len() as f64
    };
    let minutes = readings.len() / READINGS_A_MINUTE;
    let early = mean(15..25);
    show(&format!("mean {what}, minutes 15 to 25"), early, "");
    let late = mean(minutes - 10..minutes);
    at_most("and in the last ten", late, "", 1.1 * early);
}

fn run_a_new_binary_in_a_new_cgroup(top: &Cgroup, folder: &std::path::Path, round: usize) {
    let program = folder.join(format!("p{round}")).display().to_string();
    let script = format!("cp {} {program}; {program} spin 0.01; rm {program}", work());
    top.child(&format!("c{round}")).run(&["sh", "-ec", &script]);
}

pub fn soak() {
    assert!(
        ["c++", "javac", "node"].map(have) == [true; 3],
        "this needs a C++ compiler, a JDK and Node.js"
    );
    let (top, folder) = (Cgroup::new(), folder());
    let receivers = Receivers {
        metrics: Collector::start(&[]),
        profiles: ProfileStore::start(),
        pyroscope: ProfileStore::start(),
    };
    let mut workloads = start_workloads(&top);
    let agent = Agent::traced(&config(&top, &receivers, 0));
    let start = Instant::now();
    let mut readings = Vec::new();
    let mut silent_minutes = 0;
    let mut round = 0;
    while start.elapsed().as_secs() < 60 * MINUTES {
        run_a_new_binary_in_a_new_cgroup(&top, folder.path(), round);
        round += 1;
        // The workloads take turns, and so are stopped and resumed in the middle of runs.
        let process = &workloads[round % workloads.len()].process;
        process.signal(Signal::CONT);
        pause(50);
        process.signal(Signal::STOP);
        pause(130);
        if start.elapsed().as_secs() as usize * READINGS_A_MINUTE / 60 <= readings.len() {
            continue;
        }
        readings.push(read(&agent));
        if readings.len() % READINGS_A_MINUTE == 0 {
            silent_minutes += usize::from(receivers.take_requests().contains(&0));
        }
        if readings.len() % (5 * READINGS_A_MINUTE) == 0 {
            agent.reload(&config(
                &top,
                &receivers,
                readings.len() / (5 * READINGS_A_MINUTE),
            ));
        }
    }
    show("cgroups and binaries", round as f64, "");
    assert_flat("memory in MiB", &readings, |one| one.mebibytes);
    show("peak memory", agent.process.mebibytes("VmHWM"), "MiB");
    assert_flat("descriptors", &readings, |one| one.descriptors);
    assert_flat("threads", &readings, |one| one.threads);
    let late = &readings[readings.len() - 10 * READINGS_A_MINUTE..];
    let shed = late[late.len() - 1].shed - late[0].shed;
    at_most("late samples without their cgroup or thread", shed, "", 0.0);
    at_most(
        "minutes with a push missing",
        silent_minutes as f64,
        "",
        0.0,
    );
    let metrics = agent.scrape();
    let failed = metrics.sum("sessions_total", &[("result", "failed")]);
    at_most("failed runs", failed, "", 0.0);
    let mut ended = 0.0;
    for Workload { name, process, .. } in &mut workloads {
        if let Some(status) = process.0.try_wait().unwrap() {
            println!("  {name} ended: {status}");
            ended += 1.0;
        }
    }
    at_most("workloads that ended", ended, "", 0.0);
    for (reason, count) in metrics.by("reason", "dropped_total", &[]) {
        show(&format!("dropped: {reason}"), count, "");
    }
}
