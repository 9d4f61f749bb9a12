//! What a scrape costs, beside gzip on the same text.

use crate::sampling::cost;
use crate::support::*;
use crate::{at_most, in_turns, meter, populate, show, used, visit_all};

const EVENTS: &str = "cpu-clock, cs, migrations, faults, minor-faults, major-faults, alignment-faults, emulation-faults";
const SCRAPES: u32 = 10;

/// Each group has eight series for each cgroup below `top`. It leaves `sessions` out.
pub fn counting_config(top: &Cgroup, groups: usize) -> String {
    let groups = (0..groups).map(|index| format!("{{name: sched{index}, events: [{EVENTS}]}}"));
    format!(
        "limits: {{cgroups: 20000, series: 300000}}\ncgroups: {{include: '{}/*'}}\ncounters: [{}]\n",
        top.path,
        Vec::from_iter(groups).join(", ")
    )
}

/// The milliseconds of CPU for one scrape. They are far enough apart for each to read the counters.
pub fn scrape_cost(endpoint: &Endpoint, meter: &Cgroup, encoding: &str) -> f64 {
    let seconds = used(meter, || {
        for _ in 0..SCRAPES {
            pause(300);
            endpoint.get("/metrics", &[("accept-encoding", encoding)]);
        }
    });
    1000.0 * seconds / f64::from(SCRAPES)
}

fn scrape_from_many_threads(agent: &Agent) {
    let url = &agent.url;
    std::thread::scope(|threads| {
        for _ in 0..50 {
            threads.spawn(|| {
                for _ in 0..40 {
                    Endpoint::new(url.clone()).text("/metrics");
                }
            });
        }
    });
}

pub fn scrape() {
    let top = Cgroup::new();
    populate(&top, 2500);
    let config = counting_config(&top, 1);
    let agent = Agent::start(&format!("{config}sessions: []"));
    visit_all(&top);
    let meter = meter(&agent.process);
    show("series", agent.fresh().0.len() as f64, "");
    let text = write(agent.folder.path().join("metrics"), agent.text("/metrics"));
    let ten_times = format!("gzip -1 -c {} >/dev/null", [&*text; 10].join(" "));
    let plain = || scrape_cost(&agent, &meter, "identity");
    let gzip = || scrape_cost(&agent, &meter, "gzip");
    let peer = || 1000.0 * cost(&ten_times) / 10.0;
    let [plain, gzip, peer] = in_turns(3, [&plain, &gzip, &peer]);
    show("a scrape, with its reading", plain, "ms of CPU");
    show("with gzip", gzip, "ms of CPU");
    show("gzip -1 on the same text", peer, "ms of CPU");
    at_most("a scrape / gzip -1", plain / peer, "", 0.5);
    at_most("one with gzip / gzip -1", gzip / peer, "", 0.5);

    agent.reload(&format!(
        "{config}sessions: [{{kind: cpu, frequency: 999, duration: 2s, every: 2s}}]"
    ));
    scrape_from_many_threads(&agent);
    let metrics = agent.after_run("cpu");
    let samples = metrics.get("session_samples_total", &[]);
    at_most(
        &format!("samples lost under 50 scrapers, of {samples}"),
        metrics.dropped("lost_records"),
        "",
        0.0,
    );
}
