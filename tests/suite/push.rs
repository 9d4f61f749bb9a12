//! OTLP: against a receiver that misbehaves on request, and against a real Collector and store.

mod deltas;
mod refusals;

use std::collections::BTreeSet;
use std::time::Duration;

use crate::support::*;
use crate::{NOTHING, config, session};

fn pushing(url: &str, options: &str) -> String {
    format!("otlp: {{endpoint: '{url}', {options}}}\n")
}

#[test]
fn the_standard_variables_are_followed_and_no_secret_is_shown() {
    let (collector, folder) = (Collector::start(&[Reply::Refused(401, "")]), folder());
    let (token, url) = (
        write(folder.path().join("token"), "from-file-1\n"),
        collector.url.replace("//", "//user:from-url@") + "/base",
    );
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
    assert!(
        [
            "post /base/v1/metrics ",
            "x-key: from variable\r",
            "x-token: from-file-1\r",
            "encoding: gzip"
        ]
        .iter()
        .all(|part| first.head.contains(part)),
        "{}",
        first.head
    );
    let resource = first.resource();
    assert_eq!(
        [
            &resource["service.name"],
            &resource["zone"],
            &resource["service.instance.id"]
        ],
        [
            "pmuscope",
            "north",
            &agent.address().replace("127.0.0.1", "node-1")
        ]
    );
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
fn only_what_the_specification_allows_is_tried_again() {
    let script = [
        Reply::Refused(503, ""),
        Reply::Reset,
        Reply::Refused(429, "retry-after: 3\r\n"),
        Reply::Taken(2),
    ];
    let (patient, refusing) = (
        Collector::start(&script),
        Collector::start(&[
            Reply::Refused(400, ""),
            Reply::Refused(500, ""),
            Reply::Taken(0),
        ]),
    );
    let agents = [(&patient, "1h"), (&refusing, "2s")].map(|(collector, interval)| {
        Agent::start(&format!(
            "{NOTHING}{}",
            pushing(&collector.url, &format!("interval: {interval}"))
        ))
    });
    let tries = patient.wait_for(4);
    assert!(
        tries.iter().all(|one| one.request == tries[0].request)
            && tries[3].time - tries[2].time >= Duration::from_secs(3)
    );
    agents[0].scrape_until("the rejected points", |metrics| {
        metrics.dropped("rejected_points") == 2.0
    });
    let times: BTreeSet<_> = refusing
        .wait_for(3)
        .iter()
        .take(3)
        .map(|one| {
            one.points()
                .iter()
                .map(|(_, point)| point.time_unix_nano)
                .max()
        })
        .collect();
    assert_eq!(
        (
            times.len(),
            patient.wait_for(4).len(),
            agents[1].fresh().dropped("failed_pushes")
        ),
        (3, 4, 2.0)
    );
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
    assert_eq!(
        (metrics.dropped("failed_pushes"), metrics.state("[otlp]")),
        (3.0, "ok".into())
    );
    collector.state.lock().usual = Some(Reply::Hang);
    assert_eq!(agent.stop(), Some(0));
}

#[test]
fn each_series_has_its_own_start_and_its_end_is_marked_and_the_last_counts_are_pushed() {
    need!("root");
    with_every_switch(|| {
        let (top, collector) = (Cgroup::new(), Collector::start(&[]));
        let counting =
            config(&top, "{name: sched, events: faults}", "").replace("]}\nc", "], linger: 1s}\nc");
        let mut agent =
            Agent::start(&(counting.clone() + &pushing(&collector.url, "interval: 300ms")));
        collector.wait_for(2);
        let path = top.child("brief").path.clone();
        top.child("brief").run(&[&work(), "faults", "1000"]);
        let points = |cgroup: Option<&String>| -> Vec<_> {
            let received = collector.wait_for(1);
            let all = received
                .iter()
                .flat_map(|one| one.points())
                .filter(|(sample, _)| {
                    sample.name.ends_with("events_total") && sample.labels.get("cgroup") == cgroup
                });
            all.map(|(_, point)| (point.start_time_unix_nano, point.flags))
                .collect()
        };
        until("the stale marker", || {
            points(Some(&path)).last().is_some_and(|point| point.1 == 1)
        });
        let (own, of_cpus) = (points(Some(&path)), points(None));
        assert!(
            own.iter()
                .all(|point| point.0 == own[0].0 && point.0 > of_cpus[0].0)
                && own.iter().filter(|point| point.1 == 1).count() == 1
        );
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
        let (top, ports) = (Cgroup::new(), [free_port(), free_port()]);
        let counting =
            config(&top, "{name: sched, events: faults}", "").replace("]}\nc", "], linger: 5s}\nc");
        let start = |port, temporality| {
            Agent::start(
                &(counting.clone()
                    + &pushing(
                        &format!("http://127.0.0.1:{port}"),
                        &format!("interval: 1s, temporality: {temporality}"),
                    )),
            )
        };
        let (agents, steady) = (
            [start(ports[0], "cumulative"), start(ports[1], "delta")],
            top.child("steady"),
        );
        // This one is long gone from /metrics when the collector returns.
        top.child("gone").run(&[&work(), "faults", "20000"]);
        for _ in 0..6 {
            steady.run(&[&work(), "faults", "5000"]);
            pause(10_000);
        }
        let collectors = ports.map(|port| Collector::on(port, &[]));
        collectors
            .iter()
            .for_each(|collector| _ = collector.wait_for(3));
        assert!(agents[0].scrape().dropped("failed_pushes") > 30.0);
        for (name, faults) in [("gone", 20_000.0), ("steady", 30_000.0)] {
            let (path, [cumulative, delta]) = (
                format!("{}/{name}", top.path),
                collectors.each_ref().map(Collector::taken),
            );
            assert_near(
                name,
                cumulative
                    .all("cgroup_events_total", &[("cgroup", &path)])
                    .last()
                    .unwrap()
                    .value,
                faults,
                0.04,
            );
            assert_near(
                name,
                delta.sum("cgroup_events_total", &[("cgroup", &path)]),
                faults,
                0.04,
            );
        }
    });
}

/// The names and labels of series, without those that a store adds or spells in its own way.
fn identities(metrics: &Metrics) -> BTreeSet<String> {
    let own = |key: &&String| {
        !["service_", "telemetry_", "scope_"]
            .iter()
            .any(|added| key.starts_with(added))
    };
    let spell = |key: &String, value: &String| {
        if key == "le" {
            value.parse::<f64>().unwrap().to_string()
        } else {
            value.clone()
        }
    };
    let identity = |sample: &Sample| {
        format!(
            "{} {:?}",
            sample.name,
            sample
                .labels
                .iter()
                .filter(|pair| own(&pair.0))
                .map(|(key, value)| (key, spell(key, value)))
                .collect::<Vec<_>>()
        )
    };
    metrics.0.iter().map(identity).collect()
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
    let (top, folder, store, [grpc, http]) = (
        Cgroup::new(),
        folder(),
        Prometheus::victoria(),
        [free_port(), free_port()],
    );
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
            let (scraped, stored) = (
                identities(&agent.scrape()),
                identities(&store.query(&format!("{{node='{node}'}}"))),
            );
            (scraped == stored).then_some(()).ok_or_else(|| {
                format!(
                    "{:#?}",
                    scraped
                        .symmetric_difference(&stored)
                        .take(20)
                        .collect::<Vec<_>>()
                )
            })
        });
    }
}
