//! The interface of the first release, in `fixtures/release-1`. Anything may be added to it, and nothing may go.

mod families;

use std::time::Duration;

use pmuscope::config::{Config, Per};

use crate::session;
use crate::support::fake::{Machine, Tree};
use crate::support::*;

fn fixture(name: &str) -> String {
    std::fs::read_to_string(repository("tests/fixtures/release-1").join(name)).unwrap()
}

/// The lines of a fixture, without its comments.
fn rows(name: &str) -> Vec<String> {
    fixture(name)
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(str::to_owned)
        .collect()
}

/// Runs `check` on a config, and returns its log if it refuses.
fn check(config: &str) -> Result<(), String> {
    let folder = folder();
    let path = write(folder.path().join("config.yaml"), config);
    match pmuscope(&["check", "--config", &path]) {
        (0, _, _) => Ok(()),
        (_, _, log) => Err(log),
    }
}

#[test]
fn every_command_and_flag_is_accepted() {
    // Arguments are parsed in order, so a last `--help` is reached only if all before it are valid.
    let parse = |line: &str| {
        let words: Vec<_> = line.split(' ').chain(["--help"]).collect();
        pmuscope(&words)
    };
    for line in rows("commands.txt") {
        let (status, _, log) = parse(&line);
        assert_eq!(status, 0, "{line}: {log}");
    }
    for line in ["gone", "doctor --gone", "replay a.data --format gone"] {
        let (status, _, _) = parse(line);
        assert_eq!(status, 2, "{line}");
    }
}

#[test]
fn every_route_answers_in_its_formats() {
    need!("root");
    let top = Cgroup::new();
    let job = top.child("job");
    let agent = Agent::start(&crate::config(&top, "", &session("cpu", "")));
    let _spinner = job.start(&[&work(), "spin", "60"]);
    let of_job = format!("/profiles/cpu?format=folded&cgroup={}", job.path);
    until("the job's profile", || {
        text(&agent.get(&of_job, &[]).body).contains("alpha")
    });

    let protobuf = "application/vnd.google.protobuf";
    let accept_protobuf =
        format!("{protobuf};proto=io.prometheus.client.MetricFamily;encoding=delimited");
    let openmetrics = "application/openmetrics-text";
    for (path, accept, content_type) in [
        ("/", "*/*", "text/html"),
        ("/page.js", "*/*", "text/javascript"),
        ("/page.css", "*/*", "text/css"),
        ("/healthz", "*/*", "text/plain"),
        ("/readyz", "*/*", "text/plain"),
        ("/metrics", "*/*", "text/plain"),
        ("/metrics", openmetrics, openmetrics),
        ("/metrics", &accept_protobuf, protobuf),
        ("/status.json", "*/*", "application/json"),
        ("/status.json?cgroup=/", "*/*", "application/json"),
        ("/profiles/cpu", "*/*", "application/octet-stream"),
        ("/profiles/cpu?format=pprof", "*/*", "application/octet"),
        ("/profiles/cpu?format=folded", "*/*", "text/plain"),
        ("/profiles/cpu?format=json", "*/*", "application/json"),
    ] {
        let answer = agent.get(path, &[("accept", accept)]);
        assert_eq!(answer.status, 200, "{path}");
        let found = answer.headers["content-type"].to_str().unwrap();
        assert!(found.starts_with(content_type), "{path} is {found}");
    }
    let compressed = agent.get("/metrics", &[("accept-encoding", "gzip")]);
    assert_eq!(compressed.headers["content-encoding"], "gzip");
    assert_eq!(agent.get("/gone", &[]).status, 404);
    assert_eq!(agent.get("/profiles/gone", &[]).status, 404);
}

#[test]
fn the_example_config_starts_with_all_its_sources() {
    let example = fixture("config.example.yaml");
    assert_eq!(check(&example), Ok(()));
    let agent = Agent::start(&example);
    let groups = ["ipc", "topdown", "memory-bandwidth", "sched"];
    let sessions = ["cpu", "memory", "runqueue", "disk"];
    agent.scrape_until("a state for each source", |metrics| {
        let mut sources = groups.iter().chain(&sessions);
        sources.all(|source| !metrics.state(source).is_empty())
    });
}

#[test]
fn every_key_of_the_config_and_the_web_config_is_accepted() {
    need!("openssl");
    let folder = folder();
    shell(&format!(
        "cd {}; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
         -subj /CN=localhost -keyout tls.key -out tls.crt",
        folder.path().display()
    ));
    write(folder.path().join("token"), "Bearer secret\n");
    write(folder.path().join("events.json"), "[]");
    let config = write(folder.path().join("c.yaml"), fixture("every-key.yaml"));
    let web = fixture("web.yaml");
    for web in [
        web.clone(),
        web.replace("RequireAndVerifyClientCert", "VerifyClientCertIfGiven"),
        web.replace("RequireAndVerifyClientCert", "NoClientCert")
            .replace("client_ca_file", "# client_ca_file"),
    ] {
        let web = write(folder.path().join("web.yaml"), web);
        let (status, _, log) = pmuscope(&["check", "--config", &config, "--web.config.file", &web]);
        assert_eq!(status, 0, "{log}");
    }
    assert!(check("gone: 1").is_err(), "unknown keys must be refused");
}

#[test]
fn every_word_of_each_choice_is_accepted() {
    for row in rows("choices.txt") {
        let (config, words) = row.split_once(" | ").unwrap();
        for word in words.split(' ') {
            assert_eq!(check(&config.replace("WORD", word)), Ok(()));
        }
        assert!(check(&config.replace("WORD", "gone")).is_err(), "{config}");
    }
}

#[test]
fn keys_that_are_left_out_keep_their_defaults() {
    let empty = Config::parse("").unwrap();
    assert_eq!(Config::parse(&fixture("defaults.yaml")).unwrap(), empty);
    assert_eq!(empty.otlp.interval(), Duration::from_secs(15));
    assert_eq!(empty.otlp.timeout(), Duration::from_secs(10));
    for group in empty.groups() {
        assert!(group.per(Per::Cpu) && group.per(Per::Cgroup) && !group.per(Per::Process));
    }
    let names: Vec<_> = empty.sessions().map(|session| session.name()).collect();
    for name in ["cpu", "memory", "runqueue"] {
        assert!(names.contains(&name), "{names:?}");
    }

    for (keys, name, every, stacks) in [
        ("", "cpu", 60, false),
        ("kind: memory", "memory", 60, false),
        ("kind: branch", "branch", 60, false),
        ("kind: runqueue", "runqueue", 60, false),
        ("kind: syscall", "syscall", 60, false),
        ("kind: offcpu", "offcpu", 60, true),
        ("kind: tscpu, path: slices", "tscpu", 10, true),
    ] {
        let config = Config::parse(&format!("sessions: [{{{keys}}}]")).unwrap();
        let session = config.sessions().next().unwrap();
        assert_eq!(session.name(), name);
        assert_eq!(session.duration(), Duration::from_secs(10), "{name}");
        assert_eq!(session.every(), Duration::from_secs(every), "{name}");
        assert_eq!(session.stacks(), stacks, "{name}");
        assert_eq!(session.top(), 10, "{name}");
        assert_eq!(session.cpu_budget(), 0.25, "{name}");
        assert!(session.per(Per::Cgroup) && !session.per(Per::Cpu), "{name}");
    }
}

#[test]
fn a_cpu_session_samples_cycles_99_times_a_second_by_default() {
    let tree = Tree::arm(1, capture::MIDR);
    let machine = Machine::new(6, |_| 100.0);
    let config = format!("counters: []\nsessions: [{}]", session("cpu", ""));
    let agent = tree.agent(&machine, &config);
    agent.scrape_until("a session on cycles", |metrics| {
        metrics.has("session_info", &[("event", "cycles")])
    });
    until("an event at 99 Hz", || {
        let sampling = machine.events(|event| event.attr.is_hardware() && event.attr.period == 99);
        !sampling.is_empty()
    });
}
