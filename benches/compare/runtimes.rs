//! What the functions of language runtimes cost.

use crate::sampling::one_run;
use crate::support::runtimes::Service;
use crate::support::*;
use crate::{at_most, load, meter, scrape_each, show};

/// The microseconds that the agent spends on a sample of a process, from its start.
fn cost_of_a_sample(process: &Process) -> f64 {
    let session = format!(
        "event: cpu-clock, frequency: 999, stacks: true, processes: [{}]",
        process.pid()
    );
    let (seconds, metrics, _) = one_run(&session, || pause(10_000));
    seconds / metrics.get("session_samples_total", &[]) * 1e6
}

pub fn runtimes() {
    assert!(
        ["javac", "node", "py-spy"].map(have) == [true; 3],
        "this needs a JDK, Node.js and py-spy"
    );
    let services = [Service::java(), Service::python(), Service::node()];
    for service in &services {
        let process = Process::quiet(&service.words(&["split"]));
        pause(2000);
        show(service.runtime, cost_of_a_sample(&process), "µs a sample");
    }

    // Its stacks are a hundred frames deep, or go through generators and coroutines.
    let process = Process::quiet(&services[1].words(&["threads"]));
    show(
        "python, three threads",
        cost_of_a_sample(&process),
        "µs a sample",
    );
    let spy = format!(
        "py-spy record -p {} --nonblocking --gil -r 999 -d 10 -o /dev/null >/dev/null",
        process.pid()
    );
    show(
        "py-spy on the same, with no native frames",
        crate::sampling::cost(&spy) / 9990.0 * 1e6,
        "µs a sample",
    );
    drop(process);

    let top = Cgroup::new();
    let cgroups = services
        .each_ref()
        .map(|service| top.child(service.runtime));
    let running = services.iter().zip(&cgroups);
    let _processes =
        Vec::from_iter(running.map(|(service, cgroup)| cgroup.start(&service.words(&["split"]))));
    let agent = Agent::traced(&format!("cgroups: {{include: '{}/*'}}\n", top.path));
    let meter = meter(&agent.process);
    let [first, second] = [(); 2].map(|()| load(&meter, || scrape_each(&agent, 15, 4)));
    at_most(
        "all three, the default config, over 2 minutes",
        (first + second) / 2.0,
        "% of a core",
        0.5,
    );
    show(
        "in the second, once their tables are read",
        second,
        "% of a core",
    );
    at_most("peak memory", agent.process.mebibytes("VmHWM"), "MiB", 64.0);
    let metrics = agent.fresh();
    show(
        "the share of samples that are named",
        metrics.get("session_named_ratio", &[]),
        "",
    );
    for (service, cgroup) in services.iter().zip(&cgroups) {
        let heavy = [cgroup.label(), ("function", service.heavy)];
        let what = format!(
            "{}: the share of the function that has 0.75",
            service.runtime
        );
        show(&what, metrics.get("hot_function_share_ratio", &heavy), "");
    }
}
