//! `check`, `doctor`, `list`, and starting without what the agent wants.

mod check;

use std::net::TcpListener;

use crate::support::*;

fn check(config: impl AsRef<[u8]>) -> (i32, String, String) {
    let folder = folder();
    pmuscope(&[
        "check",
        "--config",
        &write(folder.path().join("c.yaml"), config),
    ])
}

/// A prefix that drops every privilege, and a copy of the binary that such a user can reach.
fn as_nobody(folder: &std::path::Path) -> Vec<String> {
    let copy = folder.join("pmuscope").display().to_string();
    run(&["cp", &binary(), &copy]);
    let drop = if rustix::process::geteuid().is_root() {
        "setpriv --reuid=65534 --regid=65534 --clear-groups"
    } else {
        ""
    };
    [
        "sh",
        "-c",
        &format!("shift; exec {drop} {copy} \"$@\""),
        "sh",
    ]
    .map(String::from)
    .to_vec()
}

#[test]
fn check_passes_what_people_save() {
    let example = std::fs::read_to_string(repository("config.example.yaml")).unwrap();
    for text in [
        example.clone(),
        format!("\u{feff}{}", example.replace('\n', "\r\n")),
        String::new(),
        "listen: \":9999\"".into(),
    ] {
        let (status, out, log) = check(&text);
        assert!(status == 0 && out.contains("ok"), "{log}");
    }
}

#[test]
fn a_bad_config_exits_2_with_its_key_and_line() {
    let (status, out, log) = check("interval: 5s\nsessions:\n  - every: 5s\n    duration: 9s\n");
    assert!(
        (status, &*out) == (2, "")
            && log.contains("sessions[0].duration")
            && log.contains("line 4"),
        "{log}"
    );
    assert!(
        matches!(check(format!("#{}", " ".repeat(1 << 20))), (2, _, log) if log.contains("1 MiB"))
    );
    assert!(matches!(check(b"\xff\xfel\x00"), (2, _, log) if log.contains("UTF-8")));
    assert!(
        matches!(check("interval: ${PMUSCOPE_UNSET}"), (2, _, log) if log.contains("PMUSCOPE_UNSET"))
    );
    assert!(
        matches!(pmuscope(&["--config", "/nonexistent.yaml"]), (2, _, log) if log.contains("/nonexistent.yaml"))
    );
    assert_eq!(pmuscope(&["--listen", "nowhere"]).0, 2);
}

#[test]
fn a_taken_port_is_a_clear_error() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let (status, _, log) = pmuscope(&["run", "--listen", &address]);
    assert!(
        status == 1 && log.contains(&address) && log.contains("in use"),
        "{log}"
    );
}

#[test]
fn without_privilege_the_agent_serves_and_says_once_what_is_missing() {
    need!("root", "setpriv");
    let folder = folder();
    let prefix = as_nobody(folder.path());
    let config = "sessions: [{kind: cpu, duration: 50ms, every: 100ms}]";
    let mut agent = Launch {
        config,
        prefix: &prefix.iter().map(String::as_str).collect::<Vec<_>>(),
        ..Launch::default()
    }
    .start();
    let metrics = agent.scrape_until("several tries", |metrics| {
        metrics.get("sessions_total", &[("result", "failed")]) > 15.0
    });
    assert_eq!(
        [metrics.state("sched"), metrics.state("cpu")],
        ["denied", "denied"]
    );
    assert!(!metrics.has("cpu_events_total", &[]) && metrics.get("process_open_fds", &[]) > 3.0);
    assert_eq!(agent.stop(), Some(0));
    let lines: Vec<_> = agent
        .log()
        .lines()
        .filter(|line| line.contains("session \"cpu\""))
        .map(str::to_owned)
        .collect();
    assert!(
        lines.len() == 1 && lines[0].contains("perf_event_paranoid") && lines[0].contains("CAP_"),
        "{lines:?}"
    );
}

#[test]
fn without_privilege_a_process_is_counted_in_user_space() {
    need!("root", "setpriv");
    let folder = folder();
    let prefix = as_nobody(folder.path());
    let config = "counters: [{name: own, events: [page-faults], per: [process], processes: [pmuscope]}]\nsessions: []";
    let agent = Launch {
        config,
        prefix: &prefix.iter().map(String::as_str).collect::<Vec<_>>(),
        ..Launch::default()
    }
    .start();
    if figure(
        &std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap(),
        "",
    ) != 2.0
    {
        return skip("perf_event_paranoid at 2");
    }
    let metrics = agent.scrape_until("a count", |metrics| {
        metrics.sum("process_events_total", &[("event", "page-faults:u")]) > 0.0
    });
    assert_eq!(metrics.state("own"), "degraded");
}

#[test]
fn doctor_gives_each_sources_state_cause_and_remedy() {
    need!("root", "setpriv", "unshare");
    let sources = |prefix: &[&str]| {
        let report: serde_json::Value =
            serde_json::from_str(&run(&[prefix, &[&binary(), "doctor", "--json"]].concat()))
                .unwrap();
        move |name: &str| {
            report["sources"]
                .as_array()
                .unwrap()
                .iter()
                .find(|source| source["name"] == name)
                .unwrap()
                .to_string()
        }
    };
    let whole = sources(Launch::TRACEFS);
    assert!(
        ["sched", "cpu", "runqueue", "syscall", "offcpu"]
            .iter()
            .all(|name| whole(name).contains(r#""state":"ok""#)),
        "{}",
        whole("runqueue")
    );
    let hidden = sources(&[
        "unshare",
        "--mount",
        "sh",
        "-ec",
        "mount -t tmpfs none /sys/kernel; exec \"$@\"",
        "sh",
    ]);
    assert!(
        hidden("runqueue").contains("unsupported")
            && hidden("runqueue").contains("mount -t tracefs")
    );
    let powerless = sources(&["setpriv", "--bounding-set=-all"]);
    assert!(
        powerless("sched").contains("denied")
            && powerless("sched").contains("perf_event_paranoid")
            && powerless("kernel").contains("CAP_SYSLOG")
    );
    assert!(pmuscope(&["doctor"]).1.contains("perf_event_paranoid"));
}

#[test]
fn list_shows_events_and_presets_and_corrects_a_misspelling() {
    let (status, all, _) = pmuscope(&["list"]);
    assert!(status == 0 && all.contains("topdown") && all.contains("context-switches"));
    let faults = pmuscope(&["list", "FAULT"]).1;
    assert!(faults.contains("page-faults") && !faults.contains("cpu-clock"));
    assert!(
        pmuscope(&["list", "page-fualts"])
            .2
            .contains("did you mean page-faults?")
    );
}

#[test]
fn the_schema_in_the_repository_is_current_and_completions_name_the_commands() {
    assert_eq!(
        pmuscope(&["schema"]).1,
        std::fs::read_to_string(repository("docs/config.schema.json")).unwrap(),
        "write `pmuscope schema` to the file"
    );
    assert!(
        ["bash", "zsh", "fish"]
            .iter()
            .all(|shell| pmuscope(&["completions", shell]).1.contains("symbolize"))
    );
}

#[test]
fn logs_can_be_json() {
    let agent = Launch {
        config: crate::NOTHING,
        arguments: &["--log-format", "json"],
        ..Launch::default()
    }
    .start();
    let line: serde_json::Value =
        serde_json::from_str(agent.log().lines().next().unwrap()).unwrap();
    assert!(line["level"] == "INFO" && line["message"].as_str().unwrap().contains("listening"));
}

/// A module imports only from those before it.
#[test]
fn data_flows_one_way_through_the_modules() {
    let rows = [
        "model", "syntax", "config", "decode", "host", "identity", "overhead", "kernel", "events",
        "symbols", "tasks", "unwind", "runtimes", "count", "sample", "series", "history", "export",
        "agent", "cli",
    ];
    let root = repository("src").display().to_string();
    let uses = run(&[
        "grep",
        "-rEo",
        r"(crate|super::super)::[{a-z_]*",
        &root,
        "--include=*.rs",
    ]);
    for (file, path) in uses
        .lines()
        .filter_map(|line| line[root.len() + 1..].split_once(':'))
    {
        let row = |name: &str| rows.iter().position(|row| *row == name);
        let (from, to) = (
            row(file.split('/').next().unwrap()),
            row(path.rsplit("::").next().unwrap()),
        );
        assert!(to.is_some() && to <= from, "{file} uses {path}");
    }
    assert!(uses.lines().count() > 100);
}
