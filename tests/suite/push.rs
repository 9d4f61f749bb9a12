//! OTLP: against a receiver that misbehaves on request, and against a real Collector and store.

mod conventions;
mod deltas;
mod profiles;
mod refusals;

use std::collections::BTreeSet;
use std::time::Duration;

use opentelemetry_proto::tonic::metrics::v1::NumberDataPoint;

use crate::support::*;
use crate::{NOTHING, config, session};

/// The flag of a point that marks its series' end.
const NO_RECORDED_VALUE: u32 = 1;

/// One group that counts faults, in cgroups whose series linger for this long.
fn counting_faults(top: &Cgroup, engine: &str, linger: &str) -> String {
    format!(
        "cgroups: {{include: ['{}/*'], linger: {linger}}}\n\
         counters: [{{name: sched, events: faults, engine: {engine}}}]\n\
         sessions: []\n",
        top.path
    )
}

fn pushing(url: &str, options: &str) -> String {
    format!("otlp: {{endpoint: '{url}', {options}}}\n")
}

#[test]
fn the_standard_variables_are_followed_and_no_secret_is_shown() {
    let collector = Collector::start(&[Reply::Refused(401, "")]);
    let folder = folder();
    let token = write(folder.path().join("token"), "from-file-1\n");
    let url = collector.url.replace("//", "//user:from-url@") + "/base";
    let variables = &[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*url),
        ("OTEL_EXPORTER_OTLP_HEADERS", "x-key=from%20variable"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "200"),
        ("OTEL_RESOURCE_ATTRIBUTES", "zone=north"),
        ("NODE_NAME", "node-1"),
    ];
    let config =
        format!("{NOTHING}otlp: {{header_files: {{x-token: {token}}}, attribute_names: semconv}}");
    let agent = Launch {
        config: &config,
        variables,
        ..Launch::default()
    }
    .start();
    let first = collector.wait_for(2).remove(0);
    for part in [
        "post /base/v1/metrics ",
        "x-key: from variable\r",
        "x-token: from-file-1\r",
        "encoding: gzip",
    ] {
        assert!(first.head.contains(part), "{}", first.head);
    }
    let resource = first.resource();
    let instance = agent.address().replace("127.0.0.1", "node-1");
    assert_eq!(resource["service.name"], "pmuscope");
    assert_eq!(resource["service.instance.id"], instance);
    assert_eq!(resource["zone"], "north");
    assert!(
        collector
            .taken()
            .has("build_info", &[("k8s.node.name", "node-1")])
    );
    write(&token, "from-file-2");
    until("the new token", || {
        collector
            .wait_for(1)
            .last()
            .unwrap()
            .head
            .contains("from-file-2")
    });
    collector.state.lock().usual = Some(Reply::Reset);
    until("the failure in the log", || {
        agent.log().contains("reset") || agent.log().contains("closed")
    });
    assert!(
        !(agent.log() + &agent.text("/status.json") + &agent.text("/metrics")).contains("from"),
        "{}",
        agent.log()
    );
}

#[test]
fn a_temporary_refusal_is_tried_again_and_retry_after_is_obeyed() {
    let collector = Collector::start(&[
        Reply::Refused(503, ""),
        Reply::Reset,
        Reply::Refused(429, "retry-after: 3\r\n"),
        Reply::Taken(2),
    ]);
    let agent = Agent::start(&(NOTHING.to_owned() + &pushing(&collector.url, "interval: 1h")));
    agent.scrape_until("the rejected points", |metrics| {
        metrics.dropped("rejected_points") == 2.0
    });
    let tries = collector.wait_for(4);
    assert_eq!(tries.len(), 4);
    assert!(tries.iter().all(|one| one.request == tries[0].request));
    assert!(tries[3].time - tries[2].time >= Duration::from_secs(3));
}

#[test]
fn a_lasting_refusal_is_not_tried_again() {
    let collector = Collector::start(&[Reply::Refused(400, ""), Reply::Refused(500, "")]);
    let agent = Agent::start(&(NOTHING.to_owned() + &pushing(&collector.url, "interval: 2s")));
    let mut snapshot_times = BTreeSet::new();
    for received in &collector.wait_for(3)[..3] {
        let points = received.points();
        snapshot_times.insert(points.iter().map(|(_, point)| point.time_unix_nano).max());
    }
    assert_eq!(snapshot_times.len(), 3);
    assert_eq!(agent.fresh().dropped("failed_pushes"), 2.0);
}

#[test]
fn a_collector_that_hangs_resets_or_answers_junk_holds_nothing_up() {
    let collector = Collector::start(&[Reply::Hang, Reply::Reset, Reply::Junk]);
    let mut agent = Agent::start(&format!(
        "{NOTHING}{}",
        pushing(&collector.url, "interval: 200ms, timeout: 2s")
    ));
    collector.wait_for(1);
    assert!(agent.scrape().has("build_info", &[]));
    let metrics = agent.scrape_until("a push", |metrics| {
        metrics.has("otlp_pushes_total", &[("result", "ok")])
    });
    assert_eq!(metrics.dropped("failed_pushes"), 3.0);
    assert_eq!(metrics.state("[otlp]"), "ok");
    collector.state.lock().usual = Some(Reply::Hang);
    assert_eq!(agent.stop(), Some(0));
}

#[test]
fn each_series_has_its_own_start_and_its_end_is_marked_and_the_last_counts_are_pushed() {
    need!("root");
    with_every_switch(|| {
        let top = Cgroup::new();
        let collector = Collector::start(&[]);
        let counting = counting_faults(&top, "auto", "1s");
        let mut agent =
            Agent::start(&(counting.clone() + &pushing(&collector.url, "interval: 300ms")));
        collector.wait_for(2);
        let path = top.child("brief").path.clone();
        top.child("brief").run(&[&work(), "faults", "1000"]);
        let points = |cgroup: Option<&String>| -> Vec<NumberDataPoint> {
            let received = collector.wait_for(1);
            let all = received
                .iter()
                .flat_map(|one| one.points())
                .filter(|(sample, _)| {
                    sample.name.ends_with("events_total") && sample.labels.get("cgroup") == cgroup
                });
            all.map(|(_, point)| point.clone()).collect()
        };
        let marks_end = |point: &NumberDataPoint| point.flags == NO_RECORDED_VALUE;
        until("the stale marker", || {
            points(Some(&path)).last().is_some_and(marks_end)
        });
        let own = points(Some(&path));
        let start = own[0].start_time_unix_nano;
        assert!(start > points(None)[0].start_time_unix_nano);
        assert!(own.iter().all(|point| point.start_time_unix_nano == start));
        assert_eq!(own.into_iter().filter(marks_end).count(), 1);
        agent.reload(&(counting + &pushing(&collector.url, "interval: 1h")));
        pause(1500);
        let last = top.child("last");
        last.run(&[&work(), "faults", "20000"]);
        assert_eq!(agent.stop(), Some(0));
        assert_near(
            "the last push",
            collector
                .taken()
                .get("cgroup_events_total", &[last.label()]),
            20_000.0,
            0.02,
        );
    });
}

#[test]
fn a_collector_that_is_down_for_a_minute_loses_no_counts() {
    need!("root");
    with_every_switch(|| {
        let top = Cgroup::new();
        let ports = [free_port(), free_port()];
        let start = |port, temporality| {
            let url = format!("http://127.0.0.1:{port}");
            let push = pushing(&url, &format!("interval: 1s, temporality: {temporality}"));
            Agent::start(&(counting_faults(&top, "auto", "5s") + &push))
        };
        let agents = [start(ports[0], "cumulative"), start(ports[1], "delta")];
        let steady = top.child("steady");
        // This one is long gone from /metrics when the collector returns.
        top.child("gone").run(&[&work(), "faults", "20000"]);
        for _ in 0..6 {
            steady.run(&[&work(), "faults", "5000"]);
            pause(10_000);
        }
        let collectors = ports.map(|port| Collector::on(port, &[]));
        for collector in &collectors {
            collector.wait_for(3);
        }
        assert!(agents[0].scrape().dropped("failed_pushes") > 30.0);
        let [cumulative, delta] = collectors.each_ref().map(Collector::taken);
        for (name, faults) in [("gone", 20_000.0), ("steady", 30_000.0)] {
            let path = format!("{}/{name}", top.path);
            let label = [("cgroup", path.as_str())];
            let totals = cumulative.all("cgroup_events_total", &label);
            assert_near(name, totals.last().unwrap().value, faults, 0.04);
            assert_near(name, delta.sum("cgroup_events_total", &label), faults, 0.04);
        }
    });
}

/// The names and labels of series, without those that a store adds or spells in its own way.
fn identities(metrics: &Metrics) -> BTreeSet<String> {
    const ADDED_PREFIXES: [&str; 3] = ["service_", "telemetry_", "scope_"];
    let mut identities = BTreeSet::new();
    for sample in &metrics.0 {
        let mut labels = sample.labels.clone();
        labels.retain(|key, _| !ADDED_PREFIXES.iter().any(|prefix| key.starts_with(prefix)));
        if let Some(bound) = labels.get_mut("le") {
            *bound = bound.parse::<f64>().unwrap().to_string();
        }
        identities.insert(format!("{} {labels:?}", sample.name));
    }
    identities
}

#[test]
fn a_server_that_shows_an_authoritys_certificate_is_refused_with_the_remedy() {
    need!("openssl");
    let folder = folder();
    let file = crate::serving::certificates(folder.path());
    let web = write(
        file("web.yaml"),
        "tls_server_config: {cert_file: ca.crt, key_file: ca.key}",
    );
    let server = Launch {
        config: crate::NOTHING,
        arguments: &["--web.config.file", &web],
        ..Launch::default()
    }
    .start();
    let url = format!("https://{}", server.address());
    for protocol in ["grpc", "http/protobuf"] {
        let settings = format!(
            "protocol: {protocol}, interval: 300ms, tls: {{ca_file: {}}}",
            file("ca.crt")
        );
        let agent = Agent::start(&format!("{}\n{}", crate::NOTHING, pushing(&url, &settings)));
        until("the remedy", || agent.problems().contains("CA:FALSE"));
    }
}

#[test]
fn a_real_collector_takes_both_protocols_and_the_store_gets_what_a_scrape_does() {
    need!("root", "unshare", "otelcol", "victoria-metrics", "openssl");
    let top = Cgroup::new();
    let folder = folder();
    let store = Prometheus::victoria();
    let grpc = free_port();
    let http = free_port();
    let file = crate::serving::certificates(folder.path());
    let tls = format!(
        "tls: {{cert_file: {}, key_file: {}, client_ca_file: {}}}",
        file("server.crt"),
        file("server.key"),
        file("ca.crt")
    );
    let pipeline = format!(
        "receivers: {{otlp: {{protocols: {{grpc: {{endpoint: '127.0.0.1:{grpc}', {tls}}}, http: {{endpoint: '127.0.0.1:{http}', {tls}}}}}}}}}\n\
         exporters: {{otlp_http: {{endpoint: '{}/opentelemetry'}}}}\n\
         service: {{telemetry: {{metrics: {{level: none}}}}, pipelines: {{metrics: {{receivers: [otlp], exporters: [otlp_http]}}}}}}",
        store.endpoint.url
    );
    let _collector = Process::quiet(&[
        "otelcol",
        "--config",
        &write(file("collector.yaml"), pipeline),
    ]);
    let job = top.child("q\"uo\\te-é");
    for (node, protocol, port) in [
        ("by-grpc", "grpc", grpc),
        ("by-http", "http/protobuf", http),
    ] {
        let tls = format!(
            "tls: {{ca_file: {}, cert_file: {}, key_file: {}}}",
            file("ca.crt"),
            file("client.crt"),
            file("client.key")
        );
        let sessions = format!(
            "{{kind: cpu, duration: 1h, every: 1h}}, {}",
            session("runqueue", "")
        );
        let push = pushing(
            &format!("https://127.0.0.1:{port}"),
            &format!("protocol: {protocol}, interval: 500ms, compression: gzip, {tls}"),
        );
        let agent = Agent::traced(&format!(
            "{}{push}node: {node}",
            config(&top, "{name: sched, events: [cs, faults]}", &sessions)
        ));
        job.run(&[&work(), "spin", "0.5"]);
        agent.process.signal(rustix::process::Signal::USR1);
        agent.scrape_until("the run", |metrics| {
            metrics.has("hot_function_samples", &[job.label()])
                && metrics.has("otlp_pushes_total", &[("result", "ok")])
        });
        eventually("the same series", || {
            store.endpoint.text("/internal/force_flush");
            let scraped = identities(&agent.scrape());
            let stored = identities(&store.query(&format!("{{node='{node}'}}")));
            let differences: Vec<_> = scraped.symmetric_difference(&stored).take(20).collect();
            if differences.is_empty() {
                Ok(())
            } else {
                Err(format!("{differences:#?}"))
            }
        });
    }
}
