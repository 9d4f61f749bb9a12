//! Deltas add up to the total exactly once, whatever a reload does.

use super::{NO_RECORDED_VALUE, pushing};
use crate::support::*;
use crate::{NOTHING, config, session};

const EVENTS: &str = "cgroup_events_total";
const SECONDS: &str = "function_cpu_seconds_total";

/// The series must have stopped rising. A delta that was sent twice keeps the sum too high for good.
#[track_caller]
fn assert_deltas_add_up(agent: &Agent, collector: &Collector, name: &str, labels: &[(&str, &str)]) {
    eventually("the deltas to add up to the total", || {
        let total = agent.fresh().sum(name, labels);
        let sum = collector.taken().sum(name, labels);
        if total > 0.0 && (sum - total).abs() < 1e-6 {
            Ok(())
        } else {
            Err(format!("{sum} for {total}"))
        }
    });
}

#[track_caller]
fn wait_for_end_marker(collector: &Collector, name: &str, cgroup: &Cgroup) {
    until("the series to end", || {
        let received = collector.wait_for(1);
        let mut points = received.iter().flat_map(|one| one.points());
        points.any(|(sample, point)| {
            sample.name.ends_with(name)
                && sample.labels.get("cgroup") == Some(&cgroup.path)
                && point.flags == NO_RECORDED_VALUE
        })
    });
}

#[test]
fn deltas_add_up_once_when_a_cgroup_leaves_the_busiest_and_returns() {
    need!("root");
    let top = Cgroup::new();
    let first = top.child("first");
    let second = top.child("second");
    let collector = Collector::start(&[]);
    let sampling = config(&top, "", &session("cpu", "busiest: 1"));
    let push = pushing(&collector.url, "interval: 200ms, temporality: delta");
    let agent = Agent::start(&(sampling + &push));
    let alpha = [first.label(), ("function", "alpha")];
    let pushed = || collector.taken().sum(SECONDS, &alpha);
    let spin_in = |cgroup: &Cgroup| cgroup.start(&[&work(), "spin", "600"]);

    let spinner = spin_in(&first);
    until("the first seconds", || pushed() > 0.5);
    drop(spinner);

    let spinner = spin_in(&second);
    agent.scrape_until("the other cgroup to take its place", |metrics| {
        metrics.has(SECONDS, &[second.label(), ("function", "alpha")])
    });
    wait_for_end_marker(&collector, "hot_function_samples", &first);
    let pushed_before = pushed();
    drop(spinner);

    let spinner = spin_in(&first);
    until("its return", || pushed() > pushed_before);
    drop(spinner);
    assert_deltas_add_up(&agent, &collector, SECONDS, &alpha);
}

#[test]
fn deltas_add_up_once_when_the_series_limit_hides_a_series_and_the_endpoint_is_respelt() {
    need!("root");
    let top = Cgroup::new();
    let job = top.child("job");
    let collector = Collector::start(&[]);
    let version = |path: &str, series: usize| {
        let url = format!("{}{path}", collector.url);
        let counting = config(&top, "{name: sched, events: faults, engine: kernel}", "");
        let push = pushing(&url, "interval: 200ms, temporality: delta");
        format!("{counting}{push}limits: {{series: {series}}}")
    };
    let agent = Agent::start(&version("", 1000));
    let work_and_compare = |least_total: f64| {
        job.run(&[&work(), "faults", "5000"]);
        agent.scrape_until("the faults", |metrics| {
            metrics.sum(EVENTS, &[job.label()]) >= least_total
        });
        assert_deltas_add_up(&agent, &collector, EVENTS, &[job.label()]);
    };
    work_and_compare(5000.0);

    agent.reload(&version("", 1));
    wait_for_end_marker(&collector, EVENTS, &job);
    job.run(&[&work(), "faults", "5000"]);
    agent.reload(&version("", 1000));
    work_and_compare(15_000.0);

    agent.reload(&version("/v1/metrics", 1000));
    work_and_compare(20_000.0);
}

#[test]
fn a_reload_in_the_middle_of_a_request_sends_no_delta_twice() {
    const CPU: &str = "process_cpu_seconds_total";
    let collector = Collector::start(&[]);
    let version = |path: &str| {
        let url = format!("{}{path}", collector.url);
        NOTHING.to_owned() + &pushing(&url, "interval: 1h, timeout: 1m, temporality: delta")
    };
    collector.state.lock().holds_answers = true;
    let agent = Agent::start(&version(""));
    collector.wait_for(1);
    agent.reload(&version("/v1/metrics"));
    collector.state.lock().holds_answers = false;

    let received = collector.wait_for(2);
    let [first, second] = [&received[0], &received[1]].map(|one| {
        let points = one.points();
        let (_, point) = points
            .iter()
            .find(|(sample, _)| sample.name == CPU)
            .unwrap();
        point.start_time_unix_nano..point.time_unix_nano
    });
    assert_eq!(second.start, first.end);
}
