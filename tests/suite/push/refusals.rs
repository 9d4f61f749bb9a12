//! Collectors that refuse old points or large requests.

use std::time::Duration;

use prost::Message;

use super::{counting_faults, pushing};
use crate::NOTHING;
use crate::support::*;

fn pushes(metrics: &Metrics, result: &str) -> f64 {
    metrics.sum("otlp_pushes_total", &[("result", result)])
}

#[test]
fn points_that_are_too_old_are_dropped_and_counted_and_later_pushes_arrive() {
    need!("root");
    for status in [400, 500] {
        let top = Cgroup::new();
        let brief = top.child("brief");
        let collector = Collector::start(&[]);
        collector.state.lock().usual = Some(Reply::Refused(503, ""));
        let counting = counting_faults(&top, "kernel", "1s");
        let agent = Agent::start(&(counting + &pushing(&collector.url, "interval: 300ms")));
        let path = brief.path.clone();
        let label = [("cgroup", path.as_str())];
        brief.run(&[&work(), "faults", "1000"]);
        until("a push of the cgroup", || {
            let received = collector.wait_for(1);
            let mut points = received.iter().flat_map(|one| one.points());
            points.any(|(sample, _)| sample.labels.get("cgroup") == Some(&path))
        });
        drop(brief);
        agent.scrape_until("the cgroup's end", |metrics| {
            !metrics.has("cgroup_events_total", &label)
        });
        pause(4000);
        {
            let mut state = collector.state.lock();
            state.max_age = Some((Duration::from_secs(3), status));
            state.usual = None;
        }
        let metrics = agent.scrape_until("pushes that arrive", |metrics| {
            pushes(metrics, "ok") >= 2.0 && metrics.state("[otlp]") == "ok"
        });
        let received = collector.wait_for(1);
        let refused = received
            .iter()
            .filter(|one| one.reply == Reply::Refused(status, ""));
        let refused_points: usize = refused.map(|one| one.points().len()).sum();
        assert!(refused_points > 0);
        assert_eq!(metrics.dropped("rejected_points"), refused_points as f64);
        assert!(collector.taken().has("build_info", &[]));
    }
}

/// An agent of about ten series, which its long name makes over 1000 bytes each.
fn agent_with_large_points(collector: &Collector, options: &str) -> Agent {
    let push = pushing(&collector.url, &format!("interval: 1h, {options}"));
    Agent::start(&format!("{NOTHING}{push}node: {}", "n".repeat(1000)))
}

#[track_caller]
fn assert_every_series_arrived_once(agent: &Agent, collector: &Collector) {
    let scraped = agent.scrape_until("a push", |metrics| pushes(metrics, "ok") == 1.0);
    let names = |metrics: &Metrics| {
        let mut names: Vec<_> = metrics.0.iter().map(|sample| sample.name.clone()).collect();
        names.retain(|name| name != "pmuscope_otlp_pushes_total");
        names.sort();
        names
    };
    assert_eq!(names(&collector.taken()), names(&scraped));
}

#[test]
fn no_request_is_larger_than_max_request_size() {
    let collector = Collector::start(&[]);
    let agent = agent_with_large_points(&collector, "max_request_size: 4KiB");
    assert_every_series_arrived_once(&agent, &collector);
    for received in collector.wait_for(2) {
        assert!(received.request.encoded_len() <= 4096);
    }
}

#[test]
fn requests_are_split_until_the_collector_stops_answering_413() {
    let collector = Collector::start(&[]);
    collector.state.lock().max_size = Some(4000);
    let agent = agent_with_large_points(&collector, "");
    assert_every_series_arrived_once(&agent, &collector);
    assert_eq!(collector.wait_for(1)[0].reply, Reply::Refused(413, ""));
}

#[test]
fn a_point_that_is_too_large_by_itself_is_dropped_and_counted() {
    let collector = Collector::start(&[]);
    collector.state.lock().max_size = Some(1500);
    let agent = agent_with_large_points(&collector, "");
    let metrics = agent.scrape_until("a push", |metrics| pushes(metrics, "failed") == 1.0);
    let points = collector.wait_for(1)[0].points().len();
    assert_eq!(metrics.dropped("rejected_points"), points as f64);
}

#[test]
fn requests_are_split_for_a_real_collectors_limit_on_grpc_messages() {
    need!("otelcol");
    let folder = folder();
    let collector = Collector::start(&[]);
    let port = free_port();
    let pipeline = format!(
        "receivers: {{otlp: {{protocols: {{grpc: {{endpoint: '127.0.0.1:{port}', max_recv_msg_size_mib: 1}}}}}}}}\n\
         exporters: {{otlp_http: {{endpoint: '{}'}}}}\n\
         service: {{telemetry: {{metrics: {{level: none}}}}, pipelines: {{metrics: {{receivers: [otlp], exporters: [otlp_http]}}}}}}",
        collector.url
    );
    let file = write(folder.path().join("collector.yaml"), pipeline);
    let _otelcol = Process::quiet(&["otelcol", "--config", &file]);
    let push = pushing(
        &format!("http://127.0.0.1:{port}"),
        "protocol: grpc, interval: 1h, max_request_size: 4MiB",
    );
    let agent = Agent::start(&format!("{NOTHING}{push}node: {}", "n".repeat(150_000)));
    let scraped = agent.scrape_until("a push", |metrics| pushes(metrics, "ok") == 1.0);
    assert!(scraped.0.len() * 150_000 > 1 << 20);
    until("the Collector to pass all on", || {
        collector.taken().0.len() == scraped.0.len() - 1
    });
    assert_every_series_arrived_once(&agent, &collector);
}
