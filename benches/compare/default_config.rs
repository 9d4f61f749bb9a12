//! What the default config costs on this machine.

use rustix::process::Signal;

use crate::support::*;
use crate::{at_most, in_turns, load, meter, populate, scrape_each, show, visit_all};

/// The default sessions, but `cpu` has only its kind's own defaults.
const PERIODIC_SESSIONS: &str =
    "sessions: [{kind: cpu}, {kind: memory}, {kind: runqueue, duration: 5s}]";

pub fn default_config() {
    let top = Cgroup::new();
    populate(&top, 100);
    let (config, busy) = (
        format!("cgroups: {{include: '{}/*'}}\n", top.path),
        [top.child("c0"), top.child("c1")],
    );
    let spinners = busy
        .each_ref()
        .map(|cgroup| cgroup.start(&[&work(), "shares", "600"]));
    let cost = |config: &str| {
        let agent = Agent::traced(config);
        let meter = meter(&agent.process);
        visit_all(&top);
        let cpu = load(&meter, || scrape_each(&agent, 15, 8));
        (cpu, agent.process.mebibytes("VmHWM"))
    };
    let (cpu, memory) = cost(&config);
    let work_done = "100 cgroups, both cores busy, over 2 minutes";
    at_most(work_done, cpu, "% of a core", 0.3);
    at_most("peak memory", memory, "MiB", 48.0);
    let (cpu, memory) = cost(&format!("{config}{PERIODIC_SESSIONS}"));
    show("with a periodic cpu session, no stacks", cpu, "% of a core");
    show("peak memory", memory, "MiB");
    drop(spinners);
    // A fixed job's time varies by a fifth on a shared machine, so the workload reports the time taken from it.
    let agent = Agent::traced(&config);
    let lost = |signal| {
        agent.process.signal(signal);
        pause(300);
        let jobs = [0, 1].map(|cpu| {
            busy[cpu].start(&["taskset", "-c", &cpu.to_string(), &work(), "gaps", "60"])
        });
        scrape_each(&agent, 15, 4);
        jobs.into_iter()
            .map(|job| figure(&job.finish(), ""))
            .sum::<f64>()
            / 2.0
    };
    let [paused, running] = in_turns(3, [&|| lost(Signal::USR1), &|| lost(Signal::USR2)]);
    show(
        "time taken from the workload while the agent is paused",
        paused,
        "%",
    );
    at_most(
        "and how much more while it runs",
        running - paused,
        "%",
        1.0,
    );
}
