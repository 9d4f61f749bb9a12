//! The chart, the manifests, the package, the rules and the dashboards.

use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use crate::support::fake::{BASE, INTEL_CORE, Machine, Tree};
use crate::support::records::Fields;
use crate::support::*;

const DASHBOARDS: [&str; 5] = ["fleet", "workloads", "memory", "functions", "health"];

fn path(file: &str) -> String {
    repository(file).display().to_string()
}

fn helm(options: &str) -> String {
    shell(&format!(
        "helm template pmuscope {} --namespace pmuscope {options}",
        path("deploy/helm/pmuscope")
    ))
}

fn objects(text: &str) -> Vec<Value> {
    let mut objects: Vec<Value> = text
        .split("\n---")
        .map(|part| pmuscope::config::parse_yaml(part).unwrap())
        .filter(|object: &Value| !object.is_null())
        .collect();
    objects.sort_by_key(|object| format!("{} {}", object["kind"], object["metadata"]["name"]));
    objects
}

#[test]
fn the_plain_manifests_are_the_chart_at_either_paranoid_level() {
    need!("helm", "kustomize");
    let copy = folder();
    shell(&format!(
        "cp {}/* {1}; sed -i 's/^# patches/patches/' {1}/kustomization.yaml",
        path("deploy/kubernetes"),
        copy.path().display()
    ));
    for (folder, options) in [
        (&*path("deploy/kubernetes"), ""),
        (copy.path().to_str().unwrap(), "--set paranoid3=true"),
    ] {
        let mut plain = objects(&run(&["kustomize", "build", folder]));
        plain.retain(|object| object["kind"] != "Namespace");
        assert_eq!(
            plain,
            objects(&helm(options)),
            "render deploy/kubernetes/pmuscope.yaml again, as kustomization.yaml says"
        );
    }
}

#[test]
fn the_chart_gives_a_confined_pod_a_valid_config_and_its_options() {
    need!("helm");
    let options = "--set podMonitor.enabled=true,rules.enabled=true,dashboards.enabled=true,apiServer.enabled=false,config.limits.series=2000000,webConfigSecret=w";
    let all = objects(&helm(options));
    let of = |kind: &str| {
        all.iter()
            .filter(|object| object["kind"] == kind)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        ["ClusterRole", "ConfigMap", "PrometheusRule"].map(|kind| of(kind).len()),
        [0, 6, 1]
    );
    let config = pmuscope::config::Config::parse(
        of("ConfigMap")[0]["data"]["config.yaml"].as_str().unwrap(),
    )
    .unwrap();
    assert!(
        !config.kubernetes.api
            && config.limits.series == 2_000_000
            && of("PrometheusRule")[0]["spec"]["groups"].is_array()
    );
    let (container, endpoint) = (
        &of("DaemonSet")[0]["spec"]["template"]["spec"]["containers"][0],
        &of("PodMonitor")[0]["spec"]["podMetricsEndpoints"][0],
    );
    assert!(
        container["securityContext"]["privileged"].is_null()
            && !container["securityContext"]
                .to_string()
                .contains("SYS_ADMIN")
    );
    assert!(
        container["volumeMounts"]
            .as_array()
            .unwrap()
            .iter()
            .all(|mount| mount["readOnly"] == true)
            && container["image"]
                .as_str()
                .unwrap()
                .ends_with(env!("CARGO_PKG_VERSION"))
    );
    assert!(
        endpoint["honorLabels"] == true
            && endpoint["relabelings"][0]["regex"] == "namespace|pod|container"
    );
    assert!(
        text(
            &output(&[
                "helm",
                "template",
                &path("deploy/helm/pmuscope"),
                "--set",
                "paranoid=true"
            ])
            .stderr
        )
        .contains("paranoid")
    );
}

#[test]
fn the_package_holds_a_working_agent_and_a_sound_unit() {
    need!("dpkg-deb", "systemd-analyze", "strip");
    let folder = folder();
    let place = folder.path().display();
    let package = shell(&format!(
        "strip -o {place}/stripped {}; BINARY={place}/stripped OUT={place} {}",
        binary(),
        path("deploy/build-deb")
    ));
    assert!(
        shell(&format!(
            "dpkg-deb -x {} {place}; {place}/usr/bin/pmuscope check --config {place}/etc/pmuscope/config.yaml",
            package.trim()
        ))
        .contains("ok")
    );
    let unit = format!("{place}/lib/systemd/system/pmuscope.service");
    assert_eq!(
        shell(&format!(
            "sed -i 's|=/usr/bin/pmuscope|={place}/stripped|; s|=/bin/kill|=/bin/true|' {unit}; systemd-analyze verify --man=no {unit} 2>&1"
        )),
        ""
    );
    run(&[
        "systemd-analyze",
        "security",
        "--offline=true",
        "--threshold=35",
        &unit,
    ]);
}

#[test]
fn the_rules_pass_their_tests_and_compose_has_a_valid_prometheus() {
    need!("promtool");
    run(&[
        "promtool",
        "test",
        "rules",
        &path("tests/fixtures/rules-test.yaml"),
    ]);
    run(&[
        "promtool",
        "check",
        "config",
        "--syntax-only",
        &path("deploy/compose/prometheus.yml"),
    ]);
    let compose: Value = pmuscope::config::parse_yaml(
        &std::fs::read_to_string(path("deploy/compose/compose.yaml")).unwrap(),
    )
    .unwrap();
    let mounts = compose["services"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|service| service["volumes"].as_array().unwrap())
        .map(|mount| mount.as_str().unwrap());
    assert_eq!(
        mounts
            .filter(|mount| mount.starts_with('.')
                && repository("deploy/compose")
                    .join(mount.split(':').next().unwrap())
                    .exists())
            .count(),
        5
    );
}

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

/// Plays a Sapphire Rapids on which one pod runs and loads from DRAM, until told to stop.
fn play(tree: &Tree, machine: &Machine, path: &str, stop: &AtomicBool) {
    let (cgroup, ip) = (tree.cgroup(path), BASE + symbol(&work(), "alpha").0);
    for round in (1..).take_while(|_| !stop.load(Ordering::Relaxed)) {
        write(
            tree.path("next"),
            format!("usage_usec {}\nthrottled_usec {round}\n", round * 5000),
        );
        std::fs::rename(
            tree.path("next"),
            tree.path(&format!("cgroup{path}/cpu.stat")),
        )
        .unwrap();
        for event in machine
            .events(|event| event.attr.period > 0 && event.attr.is_hardware() && event.is_enabled())
        {
            event.write(
                &Fields {
                    pid: 10,
                    tid: 10,
                    ip,
                    cgroup,
                    weight: 300,
                    data_source: 0xD << 33 | 2,
                    ..event.fields()
                }
                .sample(&event.attr),
            );
        }
        pause(20);
    }
}

#[test]
fn every_panel_returns_data_from_classic_and_from_native_histograms() {
    need!("root", "unshare", "prometheus", "taskset");
    // The PMU's part comes from a fake kernel, and the rest from this one.
    let (tree, machine, top, uid, id) = (
        Tree::x86("0", "GenuineIntel", 6, 0x8f),
        Machine::new(8, |attr| 100.0 + attr.config[0] as f64 % 7.0),
        Cgroup::new(),
        "1".repeat(32),
        "a".repeat(64),
    );
    let container = format!("/kubepods/pod{uid}/{id}");
    tree.pmu(
        "cpu",
        4,
        "",
        INTEL_CORE,
        &format!(
            "{} mem-loads=event=0xcd,umask=1",
            crate::presets::TOPDOWN_ALIASES
        ),
    )
    .pmu("uncore_imc_0", 20, "cpumask=0", INTEL_CORE, "");
    tree.thread(10, 10, &container, &work());
    let sessions = ["cpu", "memory"]
        .map(|kind| crate::session(kind, ""))
        .join(", ");
    let fake = tree.agent(&machine, &format!("cgroups: {{engine: kernel}}\ncounters: [{{preset: ipc}}, {{preset: topdown}}, {{preset: memory-bandwidth}}]\nsessions: [{sessions}]"));
    let labels = [
        ("namespace", "shop"),
        ("pod", "web-1"),
        ("workload", "web"),
        ("revision", "r1"),
    ]
    .map(|(key, value)| (key.to_owned(), value.to_owned()));
    fake.directory
        .set_pods(&[(uid, labels.to_vec())].into_iter().collect());
    let (cgroups, sessions) = (
        ["a.service", "b.service"].map(|name| top.child(name)),
        ["cpu", "runqueue"]
            .map(|kind| crate::session(kind, ""))
            .join(", "),
    );
    let quota = cgroups[0].limit(&top);
    let real = Agent::traced(&format!(
        "cgroups: {{include: '{}/*'}}\nsessions: [{sessions}]",
        top.path
    ));
    let spinners = cgroups
        .each_ref()
        .map(|cgroup| cgroup.start(&["taskset", "-c", "0", &work(), "spin", "120"]));
    quota.iter().for_each(|quota| quota.adopt(&spinners[0]));
    let (rules, stop) = (
        path("dashboards/rules.yaml"),
        std::sync::Arc::new(AtomicBool::new(false)),
    );
    let player = std::thread::spawn({
        let stop = stop.clone();
        move || play(&tree, &machine, &container, &stop)
    });
    for prometheus in [false, true]
        .map(|native| Prometheus::scraping(&[fake.address(), real.address()], native, &[&rules]))
    {
        for board in DASHBOARDS.map(|name| serde_json::from_str::<Value>(&dashboard(name)).unwrap())
        {
            for target in board["panels"]
                .as_array()
                .unwrap()
                .iter()
                .flat_map(|panel| panel["targets"].as_array().unwrap())
            {
                let spans = ["$__rate_interval", "$__range", "$window"].iter().fold(
                    target["expr"].as_str().unwrap().to_owned(),
                    |query, name| query.replace(name, "1m"),
                );
                prometheus.value(
                    &["$node", "$namespace", "$workload", "$pod"]
                        .iter()
                        .fold(spans, |query, name| query.replace(name, ".*")),
                );
            }
        }
        prometheus.value("cgroup:pmuscope_runqueue_waiting_tasks:rate15m > 0");
    }
    stop.store(true, Ordering::Relaxed);
    player.join().unwrap();
}
