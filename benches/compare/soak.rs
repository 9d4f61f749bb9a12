//! Half an hour of cgroups, processes and binaries coming and going, with every source on.

use std::time::Instant;

use crate::support::*;
use crate::{at_most, show};

const MINUTES: u64 = 30;

pub fn soak() {
    let (top, folder, collector) = (Cgroup::new(), folder(), Collector::start(&[]));
    let sessions = [
        "cpu, stacks: true, every: 5s",
        "runqueue, every: 5s",
        "syscall, every: 20s",
        "offcpu, every: 20s",
    ]
    .map(|kind| format!("{{duration: 5s, kind: {kind}}}"));
    let counters = "[{name: shared, events: [cpu-clock, faults]}, {name: kernel, engine: kernel, events: [cs]}]";
    let config = format!(
        "cgroups: {{include: '{}/*', linger: 30s}}\ncounters: {counters}\nsessions: [{}]\notlp: {{endpoint: '{}'}}",
        top.path,
        sessions.join(", "),
        collector.url
    );
    let (agent, start, mut readings) = (Agent::traced(&config), Instant::now(), Vec::new());
    for round in (0..).take_while(|_| start.elapsed().as_secs() < 60 * MINUTES) {
        let program = folder
            .path()
            .join(format!("p{round}"))
            .display()
            .to_string();
        top.child(&format!("c{round}")).run(&[
            "sh",
            "-ec",
            &format!("cp {} {program}; {program} spin 0.01; rm {program}", work()),
        ]);
        pause(180);
        if start.elapsed().as_secs() / 15 > readings.len() as u64 {
            agent.scrape();
            collector.state.lock().received.clear();
            readings.push([
                agent.process.mebibytes("VmRSS"),
                agent.process.descriptors() as f64,
            ]);
        }
        if round % 1000 == 999 {
            agent.reload(&config);
        }
    }
    for (index, what) in ["memory in MiB", "descriptors"].iter().enumerate() {
        let mean = |readings: &[[f64; 2]]| {
            readings.iter().map(|reading| reading[index]).sum::<f64>() / readings.len() as f64
        };
        let [early, late] = [&readings[40..60], &readings[readings.len() - 20..]].map(mean);
        show(&format!("mean {what}, minutes 10 to 15"), early, "");
        at_most("and in the last five", late, "", 1.1 * early);
    }
    let metrics = agent.scrape();
    at_most(
        "failed runs",
        metrics.sum("sessions_total", &[("result", "failed")]),
        "",
        0.0,
    );
}
