//! What the specification and the platforms expect of an exporter.

use std::io::Write;
use std::net::TcpStream;
use std::sync::Arc;

use parking_lot::Mutex;

use super::pushing;
use crate::NOTHING;
use crate::support::*;

#[test]
fn variables_that_cannot_be_used_leave_the_agent_serving_and_pushing() {
    let collector = Collector::start(&[]);
    let variables = &[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "0"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_RESOURCE_ATTRIBUTES", "team=a%2Cb"),
    ];
    let start = |variables| {
        Launch {
            config: NOTHING,
            variables,
            ..Launch::default()
        }
        .start()
    };
    let agent = start(variables);
    assert_eq!(collector.wait_for(1)[0].resource()["team"], "a,b");
    assert_eq!(agent.log().matches("is ignored").count(), 3);

    let variables = [
        variables[0],
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "/no/such.crt"),
    ];
    let agent = start(&variables);
    until("the cause", || agent.problems().contains("/no/such.crt"));
}

#[test]
fn semconv_gives_the_host_and_the_real_node_and_numbers_cpus() {
    need!("root");
    let collector = Collector::start(&[]);
    let config = "node: eu1-${NODE_NAME}\nsessions: []\ncounters: [{name: g, events: cpu-clock}]\n"
        .to_owned()
        + &pushing(&collector.url, "attribute_names: semconv");
    let _agent = Launch {
        config: &config,
        variables: &[("NODE_NAME", "n1")],
        ..Launch::default()
    }
    .start();
    let resource = collector.wait_for(1)[0].resource();
    assert_eq!(
        [&resource["host.name"], &resource["k8s.node.name"]],
        ["n1"; 2]
    );
    assert!(collector.taken().has(
        "cpu_events_total",
        &[("cpu.logical_number", "Some(IntValue(0))")]
    ));
}

#[test]
fn a_sign_in_page_is_no_delivery_and_a_refusals_message_is_shown_without_secrets() {
    let collector = Collector::start(&[]);
    collector.state.lock().usual = Some(Reply::Saying(200, "text/html", b"<!doctype html>Sign in"));
    let push = pushing(
        &collector.url,
        "interval: 200ms, headers: {authorization: Bearer hunter2}",
    );
    let agent = Agent::start(&format!("{NOTHING}{push}"));
    let metrics = agent.scrape_until("the state", |metrics| metrics.state("[otlp]") == "degraded");
    assert!(!metrics.has("otlp_pushes_total", &[("result", "ok")]));

    let status = b"\x12\x0ehunter2 is\nold";
    collector.state.lock().usual = Some(Reply::Saying(400, "application/x-protobuf", status));
    until("the message", || agent.log().contains(r"<secret> is\nold"));
    assert!(!(agent.log() + &agent.problems()).contains("hunter2"));
}

#[test]
fn both_transports_go_through_the_proxy_and_send_the_user_of_the_endpoint() {
    need!("otelcol");
    let collector = Collector::start(&[]);
    let port = free_port();
    let pipeline = format!(
        "receivers: {{otlp: {{protocols: {{grpc: {{endpoint: '127.0.0.1:{port}'}}}}}}}}
exporters: {{otlp_http: {{endpoint: '{}'}}}}
service: {{telemetry: {{metrics: {{level: none}}}}, pipelines: {{metrics: {{receivers: [otlp], exporters: [otlp_http]}}}}}}",
        collector.url
    );
    let folder = folder();
    let _otelcol = Process::quiet(&[
        "otelcol",
        "--config",
        &write(folder.path().join("otelcol.yaml"), pipeline),
    ]);
    let heads = Arc::new(Mutex::new(String::new()));
    let seen = heads.clone();
    let proxy = http::serve(0, move |request, client| {
        seen.lock().push_str(&request.head);
        if !request.head.starts_with("connect") {
            return client
                .write_all(&http::response(200, "application/x-protobuf", b""))
                .ok();
        }
        let server = TcpStream::connect(("127.0.0.1", port)).ok()?;
        client.write_all(b"HTTP/1.1 200 -\r\n\r\n").ok()?;
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &server, &mut &*client));
            let _ = std::io::copy(&mut &*client, &mut &server);
        });
        None
    });
    // Nothing listens at the endpoint, so a push arrives only through the proxy.
    let address = format!("127.0.0.1:{}", free_port());
    for protocol in ["grpc", "http/protobuf"] {
        let push = pushing(
            &format!("http://me:pw@{address}"),
            &format!("protocol: {protocol}, interval: 300ms"),
        );
        let config = format!("{NOTHING}{push}");
        let agent = Launch {
            config: &config,
            variables: &[("HTTP_PROXY", &proxy)],
            ..Launch::default()
        }
        .start();
        agent.scrape_until("a push", |metrics| {
            metrics.has("otlp_pushes_total", &[("result", "ok")])
        });
    }
    collector.wait_for(1);
    let heads = heads.lock();
    for part in [
        &format!("connect {address} "),
        &format!("post http://{address}/v1/metrics "),
        "authorization: basic bwu6chc=",
    ] {
        assert!(heads.contains(part), "{heads}");
    }
}
