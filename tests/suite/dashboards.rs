//! The dashboards: their form, and what their queries give on a real Prometheus.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use crate::deploy::path;
use crate::session;
use crate::support::fake::{BASE, FakeAgent, INTEL_CORE, Machine, Tree};
use crate::support::profile_store::ProfileStore;
use crate::support::records::Fields;
use crate::support::*;

const DASHBOARDS: [&str; 7] = [
    "fleet",
    "workloads",
    "functions",
    "waits",
    "memory",
    "changes",
    "health",
];

fn dashboard(name: &str) -> String {
    std::fs::read_to_string(repository(&format!("dashboards/{name}.json"))).unwrap()
}

#[test]
fn the_dashboards_are_what_their_generator_writes() {
    need!("python3");
    let folder = folder();
    run(&[
        "python3",
        &path("tools/dashboards.py"),
        folder.path().to_str().unwrap(),
    ]);
    assert!(DASHBOARDS.iter().all(|name| {
        std::fs::read_to_string(folder.path().join(format!("{name}.json"))).unwrap()
            == dashboard(name)
    }));
}

#[test]
fn the_dashboards_type_check_against_grafanas_schema() {
    need!("grafana-check");
    DASHBOARDS
        .iter()
        .for_each(|name| _ = run(&["grafana-check", &path(&format!("dashboards/{name}.json"))]));
    let folder = folder();
    assert!(
        !output(&[
            "grafana-check",
            &write(
                folder.path().join("bad.json"),
                dashboard("fleet").replace("gridPos", "gridPosition")
            )
        ])
        .status
        .success()
    );
}

fn panels(name: &str) -> Vec<Value> {
    let board: Value = serde_json::from_str(&dashboard(name)).unwrap();
    board["panels"].as_array().unwrap().clone()
}

fn panel(dashboard: &str, title: &str) -> Value {
    let mut panels = panels(dashboard).into_iter();
    panels.find(|panel| panel["title"] == title).unwrap()
}

/// A query as Grafana would send it. Variables that are not chosen are at `All`.
fn expand(target: &Value, chosen: &[(&str, &str)]) -> String {
    let spans = ["$__rate_interval", "$__range", "$window"].map(|name| (name, "10s"));
    let labels = [
        "$node",
        "$namespace",
        "$workload",
        "$pod",
        "$container",
        "$unit",
        "$cgroup",
    ];
    let mut query = target["expr"].as_str().unwrap().replace("$since", "2s");
    for (name, value) in [chosen, &spans, &labels.map(|name| (name, ".*"))].concat() {
        query = query.replace(name, value);
    }
    query
}

/// Plays a Sapphire Rapids on which one pod runs, loads from DRAM and mispredicts, until told to stop.
fn play(tree: &Tree, machine: &Machine, path: &str, stop: &AtomicBool) {
    let cgroup = tree.cgroup(path);
    let ip = BASE + symbol(&work(), "alpha").0;
    for round in (1..).take_while(|_| !stop.load(Ordering::Relaxed)) {
        let stat = format!("usage_usec {}\nthrottled_usec {round}\n", round * 5000);
        std::fs::rename(
            write(tree.path("next"), stat),
            tree.path(&format!("cgroup{path}/cpu.stat")),
        )
        .unwrap();
        for event in machine
            .events(|event| event.attr.period > 0 && event.attr.is_hardware() && event.is_enabled())
        {
            let fields = Fields {
                pid: 10,
                tid: 10,
                ip,
                cgroup,
                weight: 300,
                data_source: 0xD << 33 | 2,
                branches: vec![[ip, ip, 1]],
                ..event.fields()
            };
            event.write(&fields.sample(&event.attr));
        }
        pause(20);
    }
}

/// An agent on a fake kernel, for all that needs a PMU.
fn node_with_a_pmu(pushes: &str, stop: Arc<AtomicBool>) -> FakeAgent {
    let tree = Tree::x86("0", "GenuineIntel", 6, 0x8f);
    let machine = Machine::new(8, |attr| 100.0 + attr.config[0] as f64 % 7.0);
    let uid = "1".repeat(32);
    let container = format!("/kubepods/pod{uid}/{}", "a".repeat(64));
    let aliases = format!(
        "{} mem-loads=event=0xcd,umask=1",
        crate::presets::TOPDOWN_ALIASES
    );
    tree.pmu("cpu", 4, "", INTEL_CORE, &aliases).pmu(
        "uncore_imc_0",
        20,
        "cpumask=0",
        INTEL_CORE,
        "",
    );
    tree.thread(10, 10, &container, &work());
    let sessions = ["cpu", "memory", "branch"]
        .map(|kind| session(kind, ""))
        .join(", ");
    let presets = "{preset: ipc}, {preset: topdown}, {preset: memory-bandwidth}, {name: sched, events: cpu-clock}";
    let config = format!(
        "cgroups: {{engine: kernel}}\ncounters: [{presets}]\nsessions: [{sessions}]\n{pushes}"
    );
    let agent = tree.agent(&machine, &config);
    let labels = [
        ("namespace", "shop"),
        ("pod", "web-1"),
        ("workload", "web"),
        ("revision", "r1"),
    ];
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned()));
    agent
        .directory
        .set_pods(&[(uid, labels.to_vec())].into_iter().collect());
    std::thread::spawn(move || play(&tree, &machine, &container, &stop));
    agent
}

#[test]
fn every_panel_returns_data_from_classic_and_from_native_histograms() {
    need!("root", "unshare", "prometheus", "taskset", "python3");
    let _alone = alone();
    let store = ProfileStore::start();
    let collector = Collector::start(&[]);
    let pushes = format!(
        "pyroscope: {{endpoint: '{}'}}\notlp: {{endpoint: '{}', interval: 1s}}",
        store.url, collector.url
    );
    let stop = Arc::<AtomicBool>::default();
    let fake = node_with_a_pmu(&pushes, stop.clone());

    let top = Cgroup::new();
    let [a, b] = ["a.service", "b.service"].map(|name| top.child(name));
    let quota = a.limit(&top);
    let timed = format!("cgroups: '{}', functions: [alpha]", b.path);
    let kinds = [
        ("cpu", "stacks: true"),
        ("runqueue", ""),
        ("offcpu", ""),
        ("syscall", "syscalls: [poll]"),
        ("function", &timed),
    ];
    let sessions = kinds.map(|(kind, more)| session(kind, more)).join(", ");
    let real = Agent::traced(&format!(
        "cgroups: {{include: '{}/*'}}\nsessions: [{sessions}]",
        top.path
    ));
    let spinners =
        [&a, &b].map(|cgroup| cgroup.start(&["taskset", "-c", "0", &work(), "spin", "300"]));
    if let Some(quota) = &quota {
        quota.adopt(&spinners[0]);
    }
    let _polling = b.start(&[&blocked(), "poll"]);
    let python = runtimes::Service::python();
    let _python = b.start(&[&["taskset", "-c", "0"], &python.words(&["split"])[..]].concat());

    let rules = path("dashboards/rules.yaml");
    for prometheus in [false, true]
        .map(|native| Prometheus::scraping(&[fake.address(), real.address()], native, &[&rules]))
    {
        for panel in DASHBOARDS.into_iter().flat_map(panels) {
            for target in panel["targets"].as_array().unwrap() {
                prometheus.value(&expand(target, &[]));
            }
        }
        prometheus.value("cgroup:pmuscope_runqueue_waiting_tasks:rate15m > 0");
        prometheus
            .value("workload_function:pmuscope_function_cpu_seconds:rate15m{unit='b.service'} > 0");
    }
    stop.store(true, Ordering::Relaxed);
    assert_eq!(
        store.stacks(&[("session", "memory")])[0].sample_type,
        "latency:cycles"
    );
}

#[test]
fn two_sessions_and_nested_cgroups_count_nothing_twice_and_a_row_leads_to_its_flame_graph() {
    need!("root", "prometheus");
    let _alone = alone();
    let top = Cgroup::new();
    let service = top.child("web.service");
    let inner = service.child("pool/worker");
    let sessions = ["name: one", "name: two"]
        .map(|name| session("cpu", name))
        .join(", ");
    let agent = Agent::start(&format!(
        "cgroups: {{include: '{}/**'}}\nsessions: [{sessions}]",
        top.path
    ));
    let _spinner = inner.start(&[&work(), "spin", "300"]);
    let prometheus = Prometheus::scraping(&[agent.address()], false, &[]);
    let service_only = [("$unit", "web.service")];
    let truth = format!(
        "rate(pmuscope_cgroup_events_total{{cgroup='{}', event='cpu-clock'}}[10s]) / 1e9",
        inner.path
    );
    prometheus.value("count_over_time(pmuscope_function_cpu_seconds_total[1m]) > 24");
    for (dashboard, title, chosen) in [
        ("fleet", "CPU used by containers and services", &[][..]),
        ("fleet", "Busiest services and other containers", &[]),
        ("functions", "CPU by function", &[]),
        ("functions", "CPU by function", &service_only),
        ("functions", "CPU by function", &[("$cgroup", &inner.path)]),
    ] {
        let query = expand(&panel(dashboard, title)["targets"][0], chosen);
        assert_near(
            title,
            prometheus.value(&format!("sum({query}) / sum({truth})")),
            1.0,
            0.2,
        );
    }

    let table = panel("functions", "Where they run");
    let rows = prometheus.query(&expand(&table["targets"][0], &service_only));
    let row = rows
        .0
        .iter()
        .find(|row| row.labels["function"] == "alpha")
        .unwrap();
    let mut link = table["fieldConfig"]["defaults"]["links"][0]["url"]
        .as_str()
        .unwrap()
        .replace("${scheme}", "http");
    for (label, value) in &row.labels {
        for format in ["raw", "percentencode"] {
            link = link.replace(&format!("${{__data.fields.{label}:{format}}}"), value);
        }
    }
    let view = format!(
        "session={}&cgroup={}&function=alpha&module=work",
        row.labels["session"], service.path
    );
    assert_eq!(link, format!("{}/#{view}", agent.url));
}
