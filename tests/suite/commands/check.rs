//! `check` and the agent agree on what they refuse, and on what they warn of.

use crate::NOTHING;
use crate::support::*;

#[test]
fn check_refuses_what_the_agent_refuses_in_the_same_words() {
    let otlp = |keys: &str| format!("otlp: {{endpoint: 'https://127.0.0.1:1', {keys}}}");
    let missing_certificate = "tls_server_config: {cert_file: no.crt, key_file: no.key}";
    for (config, web_config, cause) in [
        (String::new(), "basic_auth_users: {a: hunter2}", "bcrypt"),
        (String::new(), missing_certificate, "no.key"),
        (
            String::new(),
            "http_server_config: {headers: {'a b': c}}",
            "header",
        ),
        (otlp("headers: {'a b': hunter2}"), "", "header"),
        (otlp("header_files: {a: no.token}"), "", "no.token"),
        (otlp("protocol: grpc, tls: {ca_file: no.crt}"), "", "no.crt"),
    ] {
        let folder = folder();
        let config = write(folder.path().join("c.yaml"), config);
        let web_config = write(folder.path().join("w.yaml"), web_config);
        let files = ["--config", &config, "--web.config.file", &web_config];
        let (status, out, log) = pmuscope(&[&["check"][..], &files].concat());
        assert_eq!((status, out.as_str()), (2, ""), "{cause}");
        assert!(log.contains(cause) && !log.contains("hunter2"), "{log}");
        let of_agent = pmuscope(&[&["run", "--listen", "127.0.0.1:0"][..], &files].concat());
        assert_eq!(of_agent, (status, out, log));
    }
}

#[test]
fn a_warning_is_given_by_check_at_start_and_at_each_reload() {
    let config = format!("{NOTHING}limits: {{series: 0}}");
    let warning = "limits.series: 0 does not lift the limit";
    let (status, out, log) = super::check(&config);
    assert!(status == 0 && out.contains("ok"), "{log}");
    assert!(log.contains(warning), "{log}");

    let agent = Agent::start(&config);
    assert_eq!(agent.log().matches(warning).count(), 1);
    agent.reload(&config);
    assert!(agent.log().matches(warning).count() > 1);
}

#[test]
fn the_node_label_is_never_empty_or_the_name_of_a_variable() {
    for (node, expected) in [("$N", "from-n"), ("\"\"", "from-node-name")] {
        let agent = Launch {
            config: &format!("{NOTHING}node: {node}"),
            variables: &[("N", "from-n"), ("NODE_NAME", "from-node-name")],
            ..Launch::default()
        }
        .start();
        assert!(agent.scrape().has("build_info", &[("node", expected)]));
    }
}

#[test]
fn an_excluded_tree_is_not_published() {
    need!("root");
    let top = Cgroup::new();
    let kept = top.child("kept");
    let excluded = top.child("x/inner");
    let agent = Agent::start(&format!(
        "cgroups: {{include: '{0}/**', exclude: [{0}/x/]}}
counters: {{name: g, events: faults}}
sessions: []",
        top.path
    ));
    let metrics = eventually("counts", || {
        excluded.run(&["true"]);
        kept.run(&["true"]);
        let metrics = agent.fresh();
        if metrics.has("cgroup_events_total", &[kept.label()]) {
            Ok(metrics)
        } else {
            Err(agent.problems())
        }
    });
    let published = metrics.by("cgroup", "cgroup_events_total", &[]);
    assert_eq!(Vec::from_iter(published.keys()), [&kept.path]);
}
