//! Pod and container names, on real cgroups, from log links and from a stand-in for the API server.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;

use serde_json::json;

use crate::support::*;

const UID: &str = "0f1e2d3c-1111-2222-3333-444455556666";

fn link(folder: &std::path::Path, namespace: &str, uid: &str, id: &str) {
    std::os::unix::fs::symlink(
        format!("/var/log/pods/{namespace}_web-7d9f-x_{uid}/main/0.log"),
        folder.join(format!("web-7d9f-x_{namespace}_main-{id}.log")),
    )
    .unwrap();
}

fn config(top: &Cgroup, kubernetes: &str, cgroups: &str) -> String {
    format!(
        "kubernetes: {{{kubernetes}}}\ncgroups: {{include: '{}/**', {cgroups}}}\ncounters: [{{name: g, events: faults}}]\nsessions: []",
        top.path
    )
}

/// The values of the labels that name a cgroup. Empty if it has no series.
fn names_of(metrics: &Metrics, cgroup: &Cgroup) -> String {
    let mut names = Vec::new();
    for sample in metrics.all("cgroup_events_total", &[cgroup.label()]) {
        for key in ["cgroup_kind", "namespace", "pod", "container", "unit"] {
            names.extend(sample.labels.get(key).cloned());
        }
    }
    names.join(" ")
}

#[test]
fn containers_of_each_runtime_and_driver_are_named_and_chosen_by_namespace() {
    need!("root");
    let top = Cgroup::new();
    let links = folder();
    let [a, b, c, d, e] = ["a", "b", "c", "d", "e"].map(|digit| digit.repeat(64));
    let other = UID.replace('0', "9");
    let slice = format!("kubepods-burstable-pod{}.slice", UID.replace('-', "_"));
    let paths = [
        format!("{slice}/cri-containerd-{a}.scope"),
        format!("pod{other}/crio-{b}"),
        format!("{slice}/crio-{c}.scope"),
        format!("docker-{d}.scope"),
        format!("libpod-{e}"),
        "ssh.service".into(),
    ];
    link(links.path(), "shop", UID, &a);
    link(links.path(), "kube-system", &other, &b);
    let cgroups = paths.map(|path| top.child(&path));
    let kubernetes = format!("log_links: {}", links.path().display());
    let agents = ["", "namespaces: 'sh*'", "exclude_namespaces: [shop]"]
        .map(|choice| Agent::start(&config(&top, &kubernetes, choice)));
    for cgroup in &cgroups {
        cgroup.run(&["true"]);
    }
    let names = agents.each_ref().map(|agent| {
        let metrics = agent.fresh();
        cgroups.each_ref().map(|cgroup| names_of(&metrics, cgroup))
    });
    let all = [
        "container shop web-7d9f-x main",
        "container kube-system web-7d9f-x main",
        "container shop web-7d9f-x",
        "container dddddddddddd",
        "container eeeeeeeeeeee",
        "unit ssh.service",
    ];
    assert_eq!(
        names,
        [
            all,
            [all[0], "", all[2], "", "", ""],
            ["", all[1], "", all[3], all[4], all[5]]
        ]
    );
}

/// Answers a list with no pods, and then the watch with what it is sent.
struct ApiServer {
    url: String,
    /// Parts of the watch's body.
    events: mpsc::Sender<String>,
    /// The request line and the headers of each request.
    requests: mpsc::Receiver<String>,
}

impl ApiServer {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let (events, queued_events) = mpsc::channel();
        let (request_sender, requests) = mpsc::channel();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let _ = answer(stream, &queued_events, &request_sender);
            }
        });
        Self {
            url,
            events,
            requests,
        }
    }
}

fn answer(
    mut stream: TcpStream,
    events: &mpsc::Receiver<String>,
    requests: &mpsc::Sender<String>,
) -> io::Result<()> {
    let head: String = BufReader::new(&stream)
        .lines()
        .map_while(Result::ok)
        .take_while(|line| !line.is_empty())
        .collect();
    let is_watch = head.contains("watch=1");
    let _ = requests.send(head);
    stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n")?;
    if !is_watch {
        let list = json!({"metadata": {"resourceVersion": "7"}, "items": null});
        return stream.write_all(list.to_string().as_bytes());
    }
    for event in events {
        stream.write_all(event.as_bytes())?;
    }
    Ok(())
}

/// Runs a small program in the container until its series has this label, and returns the series' value.
#[track_caller]
fn first_value_with(agent: &Agent, container: &Cgroup, label: (&str, &str)) -> f64 {
    eventually("the name", || {
        container.run(&["true"]);
        let metrics = agent.fresh();
        let found = metrics.all("cgroup_events_total", &[container.label(), label]);
        let first = found.first().ok_or_else(|| names_of(&metrics, container))?;
        Ok(first.value)
    })
}

#[test]
fn a_name_that_arrives_late_starts_its_series_from_zero() {
    need!("root");
    let top = Cgroup::new();
    let id = "a".repeat(64);
    let container = top.child(&format!("pod{UID}/{id}"));
    let server = ApiServer::start();
    let folder = folder();
    write(folder.path().join("token"), "the-token\n");
    let settings = format!(
        "log_links: {0}, credentials: {0}, api: true, api_server: '{1}', pod_labels: [team]",
        folder.path().display(),
        server.url
    );
    let agent = Agent::start(&(config(&top, &settings, "") + "\nnode: node-1"));
    let list = server.requests.recv().unwrap();
    for part in [
        "spec.nodeName%3Dnode-1",
        "Bearer the-token",
        "PartialObjectMetadata",
    ] {
        assert!(list.contains(part), "{list}");
    }
    let watch = server.requests.recv().unwrap();
    assert!(watch.contains("resourceVersion=7"), "{watch}");
    until("the doubt", || agent.problems().contains("knows no pod"));
    let count_under_the_old_name = || {
        container.run(&[&work(), "faults", "30000"]);
        agent.fresh();
    };

    count_under_the_old_name();
    link(folder.path(), "shop", UID, &id);
    assert!(first_value_with(&agent, &container, ("container", "main")) < 3000.0);

    count_under_the_old_name();
    let metadata = json!({
        "name": "web-7d9f-x",
        "namespace": "shop",
        "uid": UID,
        "labels": {"pod-template-hash": "7d9f", "team": "a\"b"},
        "ownerReferences": [{"kind": "ReplicaSet", "name": "web-7d9f", "controller": true}],
    });
    let event = json!({"type": "ADDED", "object": {"metadata": metadata}}).to_string() + "\n";
    for part in [&event[..40], &event[40..]] {
        server.events.send(part.into()).unwrap();
        pause(100);
    }
    assert!(first_value_with(&agent, &container, ("workload", "web")) < 3000.0);
    let metrics = agent.scrape();
    let series = metrics.all("cgroup_events_total", &[container.label()]);
    assert_eq!(series.len(), 1);
    assert_eq!(series[0].labels["revision"], "7d9f");
    assert_eq!(series[0].labels["label_team"], "a\"b");
    assert_eq!(series[0].labels["container"], "main");
    assert_eq!(metrics.state("[kubernetes]"), "ok");

    agent.reload(&config(
        &top,
        &settings.replace("api: true", "api: false"),
        "",
    ));
    agent.scrape_until("the API server's labels to go", |metrics| {
        container.run(&["true"]);
        metrics.has(
            "cgroup_events_total",
            &[("workload", ""), ("container", "main")],
        )
    });
}

#[test]
fn pods_are_asked_for_by_the_real_node_under_the_servers_path_and_again_after_a_410() {
    need!("root");
    let (heads, requests) = mpsc::channel();
    let url = http::serve(0, move |request, stream| {
        let body = if !request.head.contains("watch=1") {
            json!({"metadata": {"resourceVersion": "7"}, "items": [{"metadata": {"uid": UID}}]})
        } else {
            json!({"type": "ERROR", "object": {"kind": "Status", "code": 410, "metadata": {}}})
        };
        heads.send(request.head).ok()?;
        stream
            .write_all(&http::response(
                200,
                "application/json",
                format!("{body}\n").as_bytes(),
            ))
            .ok()
    });
    let folder = folder();
    write(folder.path().join("token"), "token");
    let settings = format!(
        "credentials: {}, api: true, api_server: '{url}/k8s/clusters/c1'",
        folder.path().display()
    );
    let top = Cgroup::new();
    let agent = Launch {
        config: &(config(&top, &settings, "") + "\nnode: eu1-${NODE_NAME}"),
        variables: &[("NODE_NAME", "n1")],
        ..Launch::default()
    }
    .start();
    let [list, _watch, second_list] = [(); 3].map(|()| requests.recv().unwrap());
    let wanted = "get /k8s/clusters/c1/api/v1/pods?fieldselector=spec.nodename%3dn1";
    assert!(
        list.starts_with(&format!("{wanted}&resourceversion=0 ")),
        "{list}"
    );
    assert!(
        second_list.starts_with(&format!("{wanted} ")),
        "{second_list}"
    );
    assert_eq!(agent.fresh().state("[kubernetes]"), "ok");
    assert!(!agent.log().contains("410"));
}
