//! Reloads under groups that count on the real kernel.

use super::{ENGINES, both, count};
use crate::support::*;

fn config(top: &Cgroup, cgroups: &str, rest: &str) -> String {
    format!(
        "cgroups: {{include: '{}/*', {cgroups}}}\ncounters: [{}]\nsessions: []\n{rest}",
        top.path,
        both()
    )
}

#[test]
fn counts_go_on_through_reloads_that_leave_the_events_as_they_are() {
    need!("root");
    with_every_switch(|| {
        let top = Cgroup::new();
        let job = top.child("job");
        let agent = Agent::start(&config(&top, "", ""));
        let reloads = [
            config(&top, "exclude: /nothing", ""),
            config(&top, "linger: 7s, max_switch_rate: 400000", ""),
            config(&top, "", "limits: {cgroups: 99}"),
            config(&top, "", "").replace("faults_a_second", "renamed"),
        ];
        for reload in &reloads {
            job.run(&[&work(), "faults", "10000"]);
            agent.reload(reload);
        }
        let metrics = agent.fresh();
        for engine in ENGINES {
            let faults = count(&metrics, engine, "page-faults", &job);
            assert_near(engine, faults, 40_000.0, 0.02);
            let renamed = [("group", engine), ("metric", "renamed"), job.label()];
            assert!(metrics.has("derived", &renamed));
        }
    });
}

#[test]
fn a_cgroup_that_a_reload_excludes_lingers_and_retires() {
    need!("root");
    let top = Cgroup::new();
    let kept = top.child("kept");
    let excluded = top.child("excluded");
    let agent = Agent::start(&config(&top, "", ""));
    let _nappers = [&kept, &excluded].map(|cgroup| cgroup.start(&[&work(), "naps", "1e6"]));
    let series_of = |metrics: &Metrics, cgroup: &Cgroup| {
        let labels = [cgroup.label(), ("event", "cpu-clock")];
        metrics.by("group", "cgroup_events_total", &labels)
    };
    agent.scrape_until("both engines", |metrics| {
        series_of(metrics, &excluded).len() == 2 && series_of(metrics, &kept).len() == 2
    });

    let exclude = format!("exclude: '{}'", excluded.path);
    agent.reload(&config(&top, &exclude, ""));
    let lingering = agent.scrape_until("its formulas to go", |metrics| {
        !metrics.has("derived", &[excluded.label()])
    });
    assert_eq!(series_of(&lingering, &excluded).len(), 2);
    let final_values = series_of(&agent.fresh(), &excluded);
    assert_eq!(series_of(&agent.fresh(), &excluded), final_values);

    agent.reload(&config(&top, &format!("{exclude}, linger: 1s"), ""));
    let metrics = agent.scrape_until("its series to go", |metrics| {
        series_of(metrics, &excluded).is_empty()
    });
    assert_eq!(series_of(&metrics, &kept).len(), 2);
}

#[test]
fn a_cgroup_counts_from_when_it_is_selected_and_goes_on_when_it_is_made_again() {
    need!("root");
    with_every_switch(|| {
        let top = Cgroup::new();
        let job = top.child("job");
        let agent = Agent::start(&config(&top, &format!("exclude: '{}'", job.path), ""));
        let work_and_expect = |job: &Cgroup, total: f64| {
            // A cgroup's events open a little after it is made.
            pause(1000);
            agent.fresh();
            job.run(&[&work(), "faults", "10000"]);
            let metrics = agent.fresh();
            for engine in ENGINES {
                let faults = count(&metrics, engine, "page-faults", job);
                assert_near(engine, faults, total, 0.03);
            }
        };
        job.run(&[&work(), "faults", "30000"]);
        agent.fresh();
        agent.reload(&config(&top, "", ""));
        work_and_expect(&job, 10_000.0);

        drop(job);
        work_and_expect(&top.child("job"), 20_000.0);
    });
}
