//! The chart, the manifests, the package and the rules.

use serde_json::Value;

use crate::support::*;

pub fn path(file: &str) -> String {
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
        [0, 8, 1]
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
fn the_chart_takes_the_usual_values_also_as_a_subchart() {
    need!("helm");
    let parent = folder();
    let digest = format!("sha256:{}", "0".repeat(64));
    shell(&format!(
        "mkdir {0}/charts; cp -rL {1} {0}/charts",
        parent.path().display(),
        path("deploy/helm/pmuscope")
    ));
    let dependency = "{name: pmuscope, version: '*', condition: pmuscope.enabled}";
    write(
        parent.path().join("Chart.yaml"),
        format!("{{apiVersion: v2, name: all, version: 1.0.0, dependencies: [{dependency}]}}"),
    );
    let values = format!(
        "global: {{cluster: a}}
pmuscope:
  enabled: true
  fullnameOverride: agent
  image: {{digest: '{digest}'}}
  seccompProfile: {{type: Unconfined}}
  securityContext: {{readOnlyRootFilesystem: false}}
  updateStrategy: {{rollingUpdate: {{maxUnavailable: 25%}}}}
  config: {{debuginfod: {{urls: ['https://debug.example']}}, pyroscope: {{endpoint: 'http://pyroscope:4040'}}}}
  podMonitor: {{enabled: true, endpoint: {{interval: 1m, relabelings: [{{targetLabel: zone, replacement: a}}]}}}}"
    );
    write(parent.path().join("values.yaml"), values);
    let all = objects(&run(&["helm", "template", parent.path().to_str().unwrap()]));
    let of = |kind: &str| all.iter().find(|object| object["kind"] == kind).unwrap();
    let daemons = of("DaemonSet");
    let container = &daemons["spec"]["template"]["spec"]["containers"][0];
    assert_eq!(daemons["metadata"]["name"], "agent");
    assert_eq!(
        daemons["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"],
        "25%"
    );
    assert!(
        container["image"]
            .as_str()
            .unwrap()
            .ends_with(&format!("@{digest}"))
    );
    assert_eq!(
        container["securityContext"]["seccompProfile"]["type"],
        "Unconfined"
    );
    assert_eq!(
        container["securityContext"]["readOnlyRootFilesystem"],
        false
    );
    assert_eq!(
        container["securityContext"]["capabilities"]["add"][0],
        "PERFMON"
    );
    let endpoint = &of("PodMonitor")["spec"]["podMetricsEndpoints"][0];
    assert_eq!(endpoint["interval"], "1m");
    assert_eq!(endpoint["relabelings"][0]["action"], "labeldrop");
    assert_eq!(endpoint["relabelings"][2]["targetLabel"], "zone");
    let config = of("ConfigMap")["data"]["config.yaml"].as_str().unwrap();
    let cache = pmuscope::config::Config::parse(config)
        .unwrap()
        .debuginfod
        .cache
        .unwrap();
    assert!(
        container["volumeMounts"]
            .to_string()
            .contains(cache.to_str().unwrap())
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
        6
    );
}
