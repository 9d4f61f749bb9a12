//! /metrics in its formats, TLS and passwords, reloads and pauses.

mod slow_clients;
mod snapshots;
mod web_config;

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;

use crate::support::*;
use crate::{NOTHING, config, session};

/// Makes an authority, and for each name a certificate and a key, in the folder.
pub fn certificates(folder: &std::path::Path) -> impl Fn(&str) -> String + use<> {
    let key = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let leaf = "-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1";
    let folder = folder.display().to_string();
    shell(&format!(
        "cd {folder}; {key} -subj /CN=ca -keyout ca.key -out ca.crt; for n in server client; do {key} {leaf} -subj /CN=$n -keyout $n.key -out $n.crt; done"
    ));
    move |name| format!("{folder}/{name}")
}

#[test]
fn metrics_are_negotiated_and_pass_promtool() {
    need!("root", "promtool", "unshare");
    let top = Cgroup::new();
    let agent = Agent::traced(&config(
        &top,
        "{name: sched, events: [cs, faults], derived: {ratio: cs / faults}}",
        &["cpu", "runqueue", "syscall"]
            .map(|kind| session(kind, ""))
            .join(", "),
    ));
    top.child("job").run(&[&work(), "spin", "0.3"]);
    agent.after_run("cpu");
    let classic = agent.get("/metrics", &[]);
    shell(&format!(
        "promtool check metrics <{}",
        write(agent.folder.path().join("metrics"), &classic.body)
    ));
    assert!(
        classic.headers["content-type"]
            .to_str()
            .unwrap()
            .starts_with("text/plain; version=0.0.4")
    );
    let open = agent.get(
        "/metrics",
        &[
            ("accept", "application/openmetrics-text;version=1.0.0"),
            ("accept-encoding", "gzip"),
        ],
    );
    let unpacked = std::io::read_to_string(flate2::read::GzDecoder::new(&*open.body)).unwrap();
    assert!(
        open.headers["content-type"]
            .to_str()
            .unwrap()
            .contains("openmetrics")
            && open.headers["content-encoding"] == "gzip"
            && unpacked.ends_with("# EOF\n")
    );
    let metrics = Metrics::parse(&unpacked);
    assert!(
        metrics
            .0
            .iter()
            .all(|sample| sample.labels.contains_key("node"))
            && metrics.has("runqueue_latency_seconds_bucket", &[])
    );
    assert!(
        !agent
            .get("/metrics", &[("accept-encoding", "gzip;q=0")])
            .headers
            .contains_key("content-encoding")
    );
}

#[test]
fn what_a_cgroup_used_before_its_first_scrape_is_seen_by_its_created_time() {
    need!("root", "prometheus");
    let top = Cgroup::new();
    let job = top.child("job");
    let agent = Agent::start(&config(
        &top,
        "{name: g, events: faults, engine: kernel}",
        "",
    ));
    let prometheus = Prometheus::with_created_times(agent.address());
    prometheus.value("pmuscope_build_info");
    // No scrape sees the cgroup until it has done all its work.
    prometheus.signal(Signal::STOP);
    pause(500);
    job.run(&[&work(), "faults", "20000"]);
    prometheus.signal(Signal::CONT);
    let series = format!("pmuscope_cgroup_events_total{{cgroup='{}'}}[1m]", job.path);
    let seen = prometheus.value(&format!(
        "max_over_time({series}) - min_over_time({series}) > 0"
    ));
    assert_near("faults", seen, 20_000.0, 0.02);
}

#[test]
fn the_agent_reports_itself_and_ends_cleanly() {
    let mut agent = Launch {
        config: "counters: []\nsessions: []\nnode: \"${ZONE}-1\"",
        variables: &[("ZONE", "north")],
        ..Launch::default()
    }
    .start();
    let metrics = agent.scrape();
    assert_eq!(
        metrics.get(
            "build_info",
            &[("version", env!("CARGO_PKG_VERSION")), ("node", "north-1")]
        ),
        1.0
    );
    assert_near(
        "memory",
        metrics.get("process_resident_memory_bytes", &[]) / 1048576.0,
        agent.process.mebibytes("VmRSS"),
        0.5,
    );
    assert!(
        metrics.has("host_info", &[("arch", std::env::consts::ARCH)])
            && metrics.get("process_cpu_seconds_total", &[]) > 0.0
    );
    assert_eq!(
        [
            agent.get("/healthz", &[]).status,
            agent.get("/nothing", &[]).status
        ],
        [200, 404]
    );
    assert_eq!(agent.stop(), Some(0));
}

#[test]
fn every_route_but_the_probes_is_behind_tls_a_certificate_and_a_password() {
    need!("openssl", "curl");
    let folder = folder();
    let file = certificates(folder.path());
    let web = |password: &str| {
        let tls = "{cert_file: server.crt, key_file: server.key, client_ca_file: ca.crt, client_auth_type: RequireAndVerifyClientCert}";
        write(
            file("web.yaml"),
            format!(
                "tls_server_config: {tls}\nbasic_auth_users: {{scraper: '{}'}}",
                bcrypt::hash(password, 4).unwrap()
            ),
        )
    };
    let agent = Launch {
        config: NOTHING,
        arguments: &["--web.config.file", &web("hunter2")],
        ..Launch::default()
    }
    .start();
    let status = |path: &str, options: &str| {
        shell(&format!(
            "curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' --cacert {} {options} https://{}{path}",
            file("ca.crt"),
            agent.address()
        ))
    };
    let certified = format!("--cert {} --key {}", file("client.crt"), file("client.key"));
    for path in ["/metrics", "/", "/status.json", "/page.js", "/profiles/cpu"] {
        let tries = [
            "-u scraper:hunter2".into(),
            certified.clone(),
            format!("{certified} -u scraper:wrong"),
            format!("{certified} -u other:hunter2"),
        ];
        assert_eq!(
            tries.map(|options| status(path, &options)),
            ["403", "401", "401", "401"]
        );
        assert_eq!(
            (
                agent.get(path, &[]).status,
                &*status(path, &format!("{certified} -u scraper:hunter2"))
            ),
            (400, if path.contains("cpu") { "404" } else { "200" })
        );
    }
    assert_eq!(
        [status("/healthz", ""), status("/readyz", "")],
        ["200", "200"]
    );
    web("rotated");
    until("the new password", || {
        status("/metrics", &format!("{certified} -u scraper:rotated")) == "200"
    });
    assert_eq!(
        status("/metrics", &format!("{certified} -u scraper:hunter2")),
        "401"
    );
    let (status, _, log) = pmuscope(&[
        "--listen",
        "127.0.0.1:0",
        "--web.config.file",
        &write(file("web.yaml"), "basic_auth_users: {scraper: hunter2}"),
    ]);
    assert!(
        status == 2 && log.contains("bcrypt") && !log.contains("hunter2"),
        "{log}"
    );
}

#[test]
fn clients_that_hang_keep_no_one_out_and_are_dropped() {
    let agent = Agent::start(NOTHING);
    let hang = |index| {
        let mut stream = TcpStream::connect(agent.address()).unwrap();
        stream
            .write_all(if index % 2 == 0 {
                b""
            } else {
                b"GET /metrics HTTP/1.1\r\nHo"
            })
            .unwrap();
        stream
    };
    let mut hanging: Vec<_> = (0..300).map(hang).collect();
    assert!(
        agent.scrape().dropped("connection_limit") >= 172.0 && agent.process.descriptors() < 160
    );
    for stream in &mut hanging[298..] {
        stream
            .set_read_timeout(Some(std::time::Duration::from_secs(60)))
            .unwrap();
        stream.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_reload_keeps_what_is_unchanged_and_a_bad_file_changes_nothing() {
    need!("root");
    let (top, kept) = (Cgroup::new(), "{name: kept, events: cpu-clock}");
    let agent = Agent::start(&config(
        &top,
        &format!("{kept}, {{name: old, events: cs}}"),
        &session("cpu", ""),
    ));
    let before = agent.after_run("cpu");
    agent.reload(&config(
        &top,
        &format!("{{name: new, events: cs}}, {kept}"),
        "{kind: cpu, top: 3}",
    ));
    let after = agent.scrape_until("the new group", |metrics| {
        metrics.state("new") == "ok" && metrics.runs("cpu") > before.runs("cpu")
    });
    assert!(
        after.state("old").is_empty()
            && after.sum("cpu_events_total", &[("group", "kept")])
                > before.sum("cpu_events_total", &[("group", "kept")])
    );
    agent.reload("intervall: 1s");
    let refused = agent.fresh();
    assert_eq!(
        (
            refused.get("config_last_reload_successful", &[]),
            refused.state("new")
        ),
        (0.0, "ok".into())
    );
    // As the kubelet updates a ConfigMap: the file is a link through a link that is swapped.
    let folder = agent.folder.path().display();
    for version in ["one", "two"] {
        write(
            agent.folder.path().join(version).join("config.yaml"),
            config(
                &top,
                &format!("{kept}, {{name: {version}, events: cs}}"),
                "",
            ),
        );
        shell(&format!(
            "cd {folder}; ln -s {version} next; mv -T next data; [ -L config.yaml ] || ln -sf data/config.yaml ."
        ));
        agent.scrape_until(version, |metrics| {
            metrics.state(version) == "ok"
                && metrics.get("config_last_reload_successful", &[]) == 1.0
        });
    }
}

#[test]
fn a_pause_closes_every_event_and_keeps_the_totals() {
    need!("root");
    with_every_switch(|| {
        let top = Cgroup::new();
        let (job, agent) = (
            top.child("job"),
            Agent::start(&config(
                &top,
                "{name: sched, events: faults}",
                &session("cpu", ""),
            )),
        );
        let faults = || {
            job.run(&[&work(), "faults", "10000"]);
            agent.fresh().get("cgroup_events_total", &[job.label()])
        };
        let first = faults();
        agent.process.signal(Signal::USR1);
        until("all to close", || agent.process.perf_descriptors() == 0);
        assert_eq!((faults(), agent.scrape().get("paused", &[])), (first, 1.0));
        agent.process.signal(Signal::USR2);
        agent.scrape_until("the return", |metrics| {
            metrics.state("sched") == "ok" && metrics.state("cpu") == "ok"
        });
        assert_near("faults", faults(), 2.0 * first, 0.02);
    });
}
