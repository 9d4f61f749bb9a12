//! Produces real series of every released metric family, and checks their types and labels.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::json;

use super::rows;
use crate::support::fake::{BASE, INTEL_CORE, Machine, NANOSECONDS_A_TICK, SPE, Tree, now};
use crate::support::records::Spe;
use crate::support::*;
use crate::{config, session};

const POD_UID: &str = "0f1e2d3c-1111-2222-3333-444455556666";

/// Says what an exposition lacks of the families that `families.txt` lists for a test.
fn verify(test: &str, exposition: &str) -> Result<(), String> {
    let metrics = Metrics::parse(exposition);
    let mut faults = Vec::new();
    let rows = rows("families.txt");
    let rows: Vec<_> = rows.iter().filter(|row| row.starts_with(test)).collect();
    assert!(!rows.is_empty(), "no family is listed for {test}");
    for row in rows {
        let words: Vec<_> = row.split(' ').collect();
        let [_, family, metric_type, labels @ ..] = &words[..] else {
            panic!("{row}");
        };
        if !exposition.contains(&format!("# TYPE {family} {metric_type}\n")) {
            faults.push(format!("there is no {metric_type} {family}"));
            continue;
        }
        let suffixes: &[&str] = match *metric_type {
            "histogram" => &["_bucket", "_count", "_sum"],
            _ => &[""],
        };
        for suffix in suffixes {
            let name = format!("{family}{suffix}");
            let series: Vec<_> = metrics.0.iter().filter(|one| one.name == name).collect();
            for label in labels.iter().chain(&["node"]) {
                if !has_label(&series, label) {
                    faults.push(format!("{name} lacks {label}"));
                }
            }
        }
    }
    if faults.is_empty() {
        Ok(())
    } else {
        Err(faults.join("\n"))
    }
}

fn has_label(series: &[&Sample], label: &str) -> bool {
    match label.strip_suffix('?') {
        Some(label) => series.iter().any(|one| one.labels.contains_key(label)),
        None => !series.is_empty() && series.iter().all(|one| one.labels.contains_key(label)),
    }
}

fn wait_for_families(test: &str, agent: &Endpoint) {
    eventually("the released families", || {
        verify(test, &agent.text("/metrics"))
    });
}

/// Starts an API server that lists one pod of a Deployment, and returns its URL.
fn api_server() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let pod = json!({
        "name": "web-7d9f-x",
        "namespace": "shop",
        "uid": POD_UID,
        "labels": {"pod-template-hash": "7d9f", "team": "a"},
        "ownerReferences": [{"kind": "ReplicaSet", "name": "web-7d9f", "controller": true}],
    });
    let list = json!({"metadata": {"resourceVersion": "7"}, "items": [{"metadata": pod}]});
    std::thread::spawn(move || {
        let mut open_watches = Vec::new();
        for mut stream in listener.incoming().flatten() {
            let head: String = BufReader::new(&stream)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n");
            if head.contains("watch=") {
                open_watches.push(stream);
            } else {
                let _ = stream.write_all(list.to_string().as_bytes());
            }
        }
    });
    url
}

#[test]
fn a_real_kernel_gives_the_families_of_groups_sessions_and_the_agent() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let container_id = "a".repeat(64);
    let pod = top.child(&format!("pod{POD_UID}"));
    let container = pod.child(&container_id);
    let unit = top.child("db.service");

    let folder = folder();
    write(folder.path().join("token"), "token");
    let log = format!("/var/log/pods/shop_web-7d9f-x_{POD_UID}/main/0.log");
    let link = format!("web-7d9f-x_shop_main-{container_id}.log");
    std::os::unix::fs::symlink(log, folder.path().join(link)).unwrap();

    // Each sleeps often, so that it makes system calls and waits for a CPU.
    let script = format!("while :; do {} spin 0.02; sleep 0.02; done", work());
    let workloads = [&container, &unit].map(|cgroup| cgroup.start(&["sh", "-c", &script]));
    let collector = Collector::start(&[]);
    let counted = "events: [cpu-clock, page-faults], derived: {rate: page-faults / cpu-clock}";
    let agent = Agent::traced(&format!(
        "interval: 500ms
cgroups: {{include: '{top}/**'}}
kubernetes: {{log_links: {folder}, credentials: {folder}, api: true, api_server: '{api}', pod_labels: [team]}}
otlp: {{endpoint: '{collector}', interval: 1s}}
counters:
  - {{name: all, {counted}}}
  - {{name: chosen, {counted}, processes: [{pid}]}}
sessions: [{cpu}, {runqueue}, {syscall}]",
        top = top.path,
        folder = folder.path().display(),
        api = api_server(),
        collector = collector.url,
        pid = workloads[0].pid(),
        cpu = session("cpu", "stacks: true, per: [cpu, cgroup]"),
        runqueue = session("runqueue", "per: [cpu, cgroup]"),
        syscall = session("syscall", "syscalls: [clock_nanosleep]"),
    ));
    wait_for_families("live", &agent);
}

#[test]
fn a_cgroup_at_its_quota_gives_the_family_of_throttling() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let job = top.child("job");
    let Some(limited) = job.limit(&top) else {
        return skip("CPU quotas");
    };
    let agent = Agent::traced(&config(&top, "", &session("runqueue", "")));
    let spinner = job.start(&[&work(), "spin", "60"]);
    limited.adopt(&spinner);
    wait_for_families("quota", &agent);
}

#[test]
fn a_memory_controller_gives_the_uncore_families() {
    let tree = Tree::x86("0-1", "GenuineIntel", 6, 0x8f);
    tree.pmu("uncore_imc_0", 20, "cpumask=0", INTEL_CORE, "");
    let agent = tree.agent(
        &Machine::new(4, |_| 100.0),
        "sessions: []
counters: [{name: imc, events: ['imc/event=5,name=reads/'], derived: {bytes: reads * 64}}]",
    );
    wait_for_families("uncore", &agent);
}

#[test]
fn spe_gives_the_memory_families() {
    const MISPREDICTED: u16 = 1 << 7;
    let tree = Tree::arm(1, capture::MIDR);
    tree.spe(0, "0");
    tree.thread(10, 10, "/system.slice/web.service", &work());
    let machine = Machine::new(6, |_| 100.0);
    let config = format!("counters: []\nsessions: [{}]", session("memory", ""));
    let agent = tree.agent(&machine, &config);
    let (alpha, _) = symbol(&work(), "alpha");
    eventually("the released families", || {
        let load = Spe {
            pc: BASE + alpha,
            latency: 300,
            source: Some(0xE),
            context: Some(10),
            events: MISPREDICTED,
            ticks: now() / NANOSECONDS_A_TICK + 1,
            ..Spe::default()
        };
        for event in machine.events(|event| event.attr.pmu == SPE && event.attr.period > 0) {
            event.trace(&load.times(10), 0);
        }
        verify("spe", &agent.text("/metrics"))
    });
}

#[test]
fn a_replayed_folder_gives_the_families_of_the_ts_cpu_and_of_drops() {
    const CPU_CYCLES: u64 = 0x11;
    const INVALID_CODE: u64 = 0xED;
    let record = |event_code| {
        let mut words = [0; 38];
        words[0] = 0xABAB_ABAB; // the magic number
        words[22] = 7; // the PC
        words[24] = event_code;
        words[25] = 10; // the count
        records::bytes(&words)
    };
    let folder = folder();
    let slice = [record(CPU_CYCLES), record(INVALID_CODE)].concat();
    write(folder.path().join("tscpu.data.0.slice_0"), slice);
    let path = folder.path().to_str().unwrap();
    let exposition = run(&[&binary(), "replay", "--format", "prometheus", path]);
    assert_eq!(verify("tscpu", &exposition), Ok(()));

    for lost in ["tscpu_events_total", " counter", "device=", "node="] {
        let changed = exposition.replace(lost, &lost.to_uppercase());
        assert!(verify("tscpu", &changed).is_err(), "{lost}");
    }
}
