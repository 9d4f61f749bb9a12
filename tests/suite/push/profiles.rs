//! Profiles that leave the node: by OTLP, to Pyroscope, and to a store that scrapes.

use std::collections::BTreeMap;

use rustix::process::Signal;

use crate::support::profile_store::{ProfileStore, Stack, read_pprof};
use crate::support::*;
use crate::{config, session};

const UID: &str = "0f1e2d3c-1111-2222-3333-444455556666";
const CPU: (&str, &str) = ("session", "cpu");

/// A pod whose container runs `work spin`, beside a service.
struct Node {
    _spinner: Process,
    container: Cgroup,
    service: Cgroup,
    top: Cgroup,
    links: tempfile::TempDir,
}

impl Node {
    fn new() -> Self {
        let top = Cgroup::new();
        let links = folder();
        let id = "a".repeat(64);
        let log = format!("/var/log/pods/shop_web-1_{UID}/main/0.log");
        std::os::unix::fs::symlink(log, links.path().join(format!("web-1_shop_main-{id}.log")))
            .unwrap();
        let container = top.child(&format!("pod{UID}/{id}"));
        Self {
            _spinner: container.start(&[&work(), "spin", "120"]),
            service: top.child("db.service"),
            container,
            top,
            links,
        }
    }

    /// It starts paused, so that every sample is taken after the pushes have begun.
    fn agent(&self, sessions: &str, pushes: &str) -> Agent {
        let globs = format!("{}', '{}", self.container.path, self.service.path);
        let config =
            config(&self.top, "", sessions).replace(&format!("{}/*", self.top.path), &globs);
        let config = format!(
            "{config}kubernetes: {{log_links: {}}}\n{pushes}\n",
            self.links.path().display()
        );
        let agent = Agent::traced(&format!("{config}paused: true"));
        agent.reload(&config);
        agent
    }
}

fn sampling() -> String {
    session("cpu", "event: cpu-clock, stacks: true")
}

fn weight(stacks: &[Stack]) -> u64 {
    stacks.iter().map(|stack| stack.weight).sum()
}

/// Ends the sampling, and returns the stacks of all the session's runs as the agent itself has them.
fn all_sampled(agent: &Agent, session: &str) -> Vec<Stack> {
    agent.process.signal(Signal::USR1);
    until("the pause", || agent.process.perf_descriptors() == 0);
    let read = || {
        let answer = agent.get(&format!("/profiles/{session}?from=now-1h"), &[]);
        read_pprof(&answer.body, &BTreeMap::new())
    };
    eventually("the last run", || {
        let before = weight(&read());
        // A run may wait 2 s for its names.
        pause(2500);
        let stacks = read();
        let is_settled = weight(&stacks) == before;
        is_settled.then_some(stacks).ok_or_else(String::new)
    })
}

#[track_caller]
fn assert_all_arrived_once(store: &ProfileStore, session: &str, sampled: &[Stack]) {
    let received = || weight(&store.stacks(&[("session", session)]));
    assert!(weight(sampled) > 0);
    until("all samples", || received() >= weight(sampled));
    assert_eq!(received(), weight(sampled));
}

#[track_caller]
fn assert_spinner_is_named(stacks: &[Stack]) {
    let build_id = shell(&format!(
        "readelf -n {} | sed -n 's/.*Build ID: //p'",
        work()
    ));
    // A sample from before the unwind table is read may stop short.
    let alpha = stacks
        .iter()
        .find(|stack| stack.functions[0] == "alpha" && stack.functions.contains(&"main".into()))
        .unwrap_or_else(|| panic!("no `alpha` under `main` in {stacks:?}"));
    assert!(alpha.build_ids.contains(build_id.trim()), "{alpha:?}");
    assert_eq!(alpha.sample_type, "cpu:nanoseconds");
}

#[test]
fn a_real_collector_takes_every_sample_by_both_protocols_under_its_container() {
    need!("root", "unshare", "otelcol");
    let node = Node::new();
    let folder = folder();
    for (name, protocol) in [("grpc", "grpc"), ("http", "http/protobuf")] {
        let store = ProfileStore::start();
        let port = free_port();
        let pipeline = format!(
            "receivers: {{otlp: {{protocols: {{{name}: {{endpoint: '127.0.0.1:{port}'}}}}}}}}
exporters: {{otlp_http: {{endpoint: '{}'}}}}
service: {{telemetry: {{metrics: {{level: none}}}}, pipelines: {{profiles: {{receivers: [otlp], exporters: [otlp_http]}}}}}}",
            store.url
        );
        let file = write(folder.path().join("collector.yaml"), pipeline);
        let _collector = Process::quiet(&[
            "otelcol",
            "--config",
            &file,
            "--feature-gates=service.profilesSupport",
        ]);
        let path = if name == "http" {
            "/v1development/profiles"
        } else {
            ""
        };
        let push = format!(
            "otlp: {{profiles: true, profiles_endpoint: 'http://127.0.0.1:{port}{path}', protocol: {protocol}, compression: gzip}}"
        );
        let agent = node.agent(&sampling(), &push);
        agent.scrape_until("runs", |metrics| metrics.runs("cpu") >= 4.0);
        assert_all_arrived_once(&store, "cpu", &all_sampled(&agent, "cpu"));
        assert_spinner_is_named(&store.stacks(&[
            ("service.name", "web-1"),
            ("k8s.namespace.name", "shop"),
            ("k8s.pod.name", "web-1"),
            ("k8s.pod.uid", UID),
            ("k8s.container.name", "main"),
            ("container.id", &"a".repeat(64)),
            ("thread.name", "work"),
        ]));
        assert_eq!(agent.scrape().state("[otlp-profiles]"), "ok");
    }
}

#[test]
fn pyroscope_gets_each_kind_under_its_service_after_an_outage_that_holds_up_no_other_push() {
    need!("root", "unshare");
    let node = Node::new();
    let _sleeper = node.service.start(&[&blocked(), "poll"]);
    let [pyroscope, otlp] = [ProfileStore::start(), ProfileStore::start()];
    pyroscope.state.lock().refusal = Some(503);
    otlp.state.lock().max_size = Some(4000);
    let agent = node.agent(
        &format!("{}, {}", sampling(), session("offcpu", "")),
        &format!(
            "pyroscope: {{endpoint: '{}', tenant: shop}}\notlp: {{profiles: true, profiles_endpoint: '{}/v1development/profiles'}}",
            pyroscope.url, otlp.url
        ),
    );
    let metrics = agent.scrape_until("runs", |metrics| {
        metrics.runs("offcpu") >= 4.0 && !otlp.stacks(&[CPU]).is_empty()
    });
    assert_eq!(metrics.state("[pyroscope]"), "failed");
    pyroscope.state.lock().refusal = None;

    for session in ["cpu", "offcpu"] {
        assert_all_arrived_once(&pyroscope, session, &all_sampled(&agent, session));
    }
    // A single stack can be larger than this store takes.
    let metrics = agent.scrape_until("the same totals", |metrics| {
        let pushed = |store| metrics.sum("pushed_samples_total", &[("source", store)]);
        pushed("[otlp-profiles]") + metrics.dropped("rejected_samples") == pushed("[pyroscope]")
    });
    assert!(metrics.has(
        "profile_requests_total",
        &[("source", "[otlp-profiles]"), ("result", "failed")]
    ));
    let samples: u64 = pyroscope
        .stacks(&[CPU])
        .iter()
        .map(|stack| stack.samples)
        .sum();
    assert_eq!(samples as f64, metrics.get("session_samples_total", &[CPU]));
    assert_spinner_is_named(&pyroscope.stacks(&[
        ("__name__", "process_cpu"),
        ("service_name", "web-1"),
        ("namespace", "shop"),
    ]));
    let polling = pyroscope.stacks(&[
        ("__name__", "offcpu"),
        ("service_name", "db"),
        ("reason", "poll"),
    ]);
    assert_eq!(polling[0].sample_type, "offcpu:nanoseconds");
    assert!(pyroscope.state.lock().heads[0].contains("x-scope-orgid: shop\r"));
}

#[test]
fn what_a_store_refuses_for_good_is_counted_and_later_runs_arrive() {
    need!("root", "unshare");
    let node = Node::new();
    let store = ProfileStore::start();
    store.state.lock().refusal = Some(400);
    let agent = node.agent(
        &sampling(),
        &format!("pyroscope: {{endpoint: '{}'}}", store.url),
    );
    agent.scrape_until("a refusal", |metrics| {
        metrics.dropped("rejected_samples") > 0.0
    });
    store.state.lock().refusal = None;
    until("a later run", || !store.stacks(&[]).is_empty());
    all_sampled(&agent, "cpu");
    let metrics = agent.fresh();
    let received: u64 = store.stacks(&[]).iter().map(|stack| stack.samples).sum();
    assert_eq!(
        received as f64 + metrics.dropped("rejected_samples"),
        metrics.get("session_samples_total", &[CPU])
    );
    assert_eq!(metrics.state("[pyroscope]"), "ok");
}

#[test]
fn a_scraper_that_pauses_between_requests_gets_each_sample_once_whoever_else_asks() {
    need!("root", "unshare", "pprof");
    let node = Node::new();
    let sessions = format!("{}, {}", session("runqueue", ""), sampling());
    let config = config(&node.top, "", &sessions);
    let agent = Agent::traced(&format!("{config}paused: true"));
    let scrape = || {
        let answer = agent.get("/debug/pprof/profile?seconds=1", &[("user-agent", "Alloy")]);
        read_pprof(&answer.body, &BTreeMap::new())
    };
    let mut scraped = scrape();
    assert!(scraped.is_empty());
    agent.reload(&config);
    let url = format!("{}/debug/pprof/profile?seconds=3", agent.url);
    let saved = format!("PPROF_TMPDIR={}", agent.folder.path().display());
    let by_hand = Process::start(&["env", &saved, "pprof", "-top", "-symbolize=none", &url]);
    for _ in 0..3 {
        scraped.extend(scrape());
        pause(700);
    }
    // It goes on asking while the last runs are named.
    agent.process.signal(Signal::USR1);
    for _ in 0..6 {
        scraped.extend(scrape());
    }
    let sampled = all_sampled(&agent, "cpu");
    assert_eq!(weight(&scraped), weight(&sampled));
    assert!(by_hand.finish().contains("alpha"));
    scraped.retain(|stack| {
        stack
            .labels
            .get("cgroup")
            .is_some_and(|path| path.ends_with(UID))
    });
    assert_spinner_is_named(&scraped);

    assert_eq!(agent.get("/debug/pprof/profile?seconds=0", &[]).status, 400);
    agent.reload(crate::NOTHING);
    assert_eq!(agent.get("/debug/pprof/profile", &[]).status, 404);
}
