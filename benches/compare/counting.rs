//! What counting costs the agent and the machine.

use std::cell::Cell;

use crate::scrape::scrape_cost;
use crate::support::*;
use crate::{at_most, in_turns, load, meter, populate, scrape_each, show, visit_all};

const EVENTS: &str = "cpu-clock,context-switches,cpu-migrations,page-faults";

fn counting(top: &Cgroup, engine: &str) -> Agent {
    let limits = "limits: {cgroups: 20000, series: 100000, overhead: 100%}";
    Agent::start(&format!(
        "interval: 1s\n{limits}\ncgroups: {{include: '{}/*', engine: {engine}}}\ncounters: [{{name: sched, events: [{EVENTS}]}}]\nsessions: []",
        top.path
    ))
}

pub struct Usage {
    pub percent_of_core: f64,
    pub peak_mebibytes: f64,
    pub descriptors: f64,
}

/// Of an agent that reads cgroups which have all run.
pub fn steady_usage(top: &Cgroup) -> Usage {
    let agent = counting(top, "shared");
    visit_all(top);
    let meter = meter(&agent.process);
    pause(1500);
    let usage = Usage {
        percent_of_core: load(&meter, || pause(6000)),
        peak_mebibytes: agent.process.mebibytes("VmHWM"),
        descriptors: agent.process.descriptors() as f64,
    };
    assert_eq!(
        agent
            .scrape()
            .by("cgroup", "cgroup_events_total", &[])
            .len(),
        top.folder
            .read_dir()
            .unwrap()
            .flatten()
            .filter(|entry| entry.path().is_dir())
            .count()
    );
    usage
}

pub fn thousand_cgroups() {
    let (top, descriptors) = (Cgroup::new(), Cell::new(0.0));
    populate(&top, 1000);
    let ours = || {
        let usage = steady_usage(&top);
        descriptors.set(usage.descriptors);
        usage.percent_of_core
    };
    let perf = || {
        let (list, meter): (Vec<_>, _) = (
            (0..1000)
                .map(|index| format!("{}/c{index}", &top.path[1..]))
                .collect(),
            Cgroup::new(),
        );
        let command = format!(
            "ulimit -n $(ulimit -Hn); exec perf stat -a -I 1000 -x, -o /dev/null -e '{{{EVENTS}}}' --for-each-cgroup {}",
            list.join(",")
        );
        let perf = meter.start(&["sh", "-c", &command]);
        until("perf to open its events", || {
            perf.descriptors() > 4000 * std::thread::available_parallelism().unwrap().get()
        });
        pause(1500);
        load(&meter, || pause(6000))
    };
    let [ours, perf] = in_turns(3, [&ours, &perf]);
    show(
        "1,000 cgroups, 4 events, read each second: agent",
        ours,
        "% of a core",
    );
    show("perf stat --for-each-cgroup", perf, "% of a core");
    at_most("agent / perf", ours / perf, "", 0.05);
    at_most("descriptors", descriptors.get(), "", 99.0);
}

pub fn switch_cost() {
    let (top, folder) = (Cgroup::new(), folder());
    populate(&top, 1000);
    let (ping, pong, pipes) = (
        top.child("ping"),
        top.child("pong"),
        folder.path().display().to_string(),
    );
    shell(&format!("mkfifo {pipes}/a {pipes}/b"));
    let switch = |engine: Option<&str>| {
        // The agent keeps to the other CPUs, and its own work is shown apart.
        let agent = engine
            .map(|engine| counting(&top, engine))
            .inspect(|agent| _ = run(&["taskset", "-apc", "1", &agent.process.pid().to_string()]));
        let relay = |mode, from, to| {
            format!(
                "exec 2>&1; exec taskset -c 0 {} {mode} 150000 0<>{pipes}/{from} 1<>{pipes}/{to}",
                work()
            )
        };
        let (first, second) = (
            ping.start(&["sh", "-c", &relay("ping", "a", "b")]),
            pong.start(&["sh", "-c", &relay("pong", "b", "a")]),
        );
        let microseconds = figure(&second.finish(), "round") * 1e6 / 2.0;
        first.finish();
        assert!(agent.is_none_or(|agent| agent.scrape().dropped("duty_cycle") == 0.0));
        microseconds
    };
    let [bare, shared, kernel] = in_turns(
        9,
        [&|| switch(None), &|| switch(Some("shared")), &|| {
            switch(Some("kernel"))
        }],
    );
    show("a switch between two cgroups, with no agent", bare, "µs");
    show("added by the shared engine", shared - bare, "µs");
    show("added by the kernel engine", kernel - bare, "µs");
    at_most(
        "shared / kernel",
        (shared - bare) / (kernel - bare),
        "",
        0.7,
    );
}

pub fn node_exporter() {
    let address = format!("127.0.0.1:{}", free_port());
    let peer = Process::quiet(&[
        "prometheus-node-exporter",
        "--collector.disable-defaults",
        "--collector.perf",
        "--web.listen-address",
        &address,
    ]);
    let theirs = Endpoint::new(format!("http://{address}"));
    theirs.wait_for("/metrics");
    let agent = Agent::start(
        "counters: [{preset: ipc, per: cpu}, {name: software, per: cpu, events: [page-faults, cs, migrations, minor-faults, major-faults]}]\nsessions: []",
    );
    assert!(
        theirs
            .text("/metrics")
            .contains("node_perf_page_faults_total")
    );
    let meters = [meter(&agent.process), meter(&peer)];
    let ours = || scrape_cost(&agent, &meters[0], "gzip");
    let peers = || scrape_cost(&theirs, &meters[1], "gzip");
    let [ours, theirs] = in_turns(3, [&ours, &peers]);
    scrape_each(&agent, 1, 1);
    show(
        "a scrape of node_exporter's perf collector",
        theirs,
        "ms of CPU",
    );
    at_most(
        "a scrape of the same events from the agent",
        ours,
        "ms of CPU",
        theirs,
    );
    show(
        "node_exporter's peak memory",
        peer.mebibytes("VmHWM"),
        "MiB",
    );
    at_most(
        "the agent's",
        agent.process.mebibytes("VmHWM"),
        "MiB",
        peer.mebibytes("VmHWM"),
    );
}
