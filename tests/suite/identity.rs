//! Pod and container names, on real cgroups, from log links and from a stand-in for the API server.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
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

#[test]
fn containers_of_each_runtime_and_driver_are_named_and_chosen_by_namespace() {
    need!("root");
    let (top, links) = (Cgroup::new(), folder());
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
    let (cgroups, links) = (
        paths.map(|path| top.child(&path)),
        format!("log_links: {}", links.path().display()),
    );
    let agents = ["", "namespaces: 'sh*'", "exclude_namespaces: [shop]"]
        .map(|choice| Agent::start(&config(&top, &links, choice)));
    for cgroup in &cgroups {
        cgroup.run(&["true"]);
    }
    let names = agents.each_ref().map(|agent| agent.fresh()).map(|metrics| {
        let spell = |sample: &&Sample| {
            ["cgroup_kind", "namespace", "pod", "container", "unit"]
                .iter()
                .filter_map(|key| sample.labels.get(*key).cloned())
                .collect::<Vec<_>>()
                .join(" ")
        };
        cgroups.each_ref().map(|cgroup| {
            metrics
                .all("cgroup_events_total", &[cgroup.label()])
                .iter()
                .map(spell)
                .collect::<String>()
        })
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

/// Answers a list with no pods, and then the watch with each line that it is sent. It passes on the requests.
fn api_server() -> (String, mpsc::Sender<String>, mpsc::Receiver<String>) {
    let (listener, (events, queue), (heads, requests)) = (
        TcpListener::bind("127.0.0.1:0").unwrap(),
        mpsc::channel::<String>(),
        mpsc::channel(),
    );
    let url = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let head: String = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty())
                .collect();
            let watch = head.contains("watch=1");
            let _ = heads.send(head);
            let list = json!({"metadata": {"resourceVersion": "7"}, "items": null}).to_string();
            stream
                .write_all(
                    format!(
                        "HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n{}",
                        if watch { "" } else { &list }
                    )
                    .as_bytes(),
                )
                .unwrap();
            watch.then(|| {
                queue
                    .iter()
                    .try_for_each(|event| stream.write_all(event.as_bytes()))
            });
        }
    });
    (url, events, requests)
}

#[test]
fn a_name_that_arrives_late_starts_its_series_from_zero() {
    need!("root");
    let (top, folder, id, (url, events, requests)) =
        (Cgroup::new(), folder(), "a".repeat(64), api_server());
    write(folder.path().join("token"), "the-token\n");
    let settings = format!(
        "log_links: {0}, credentials: {0}, api: true, api_server: '{url}', pod_labels: [team]",
        folder.path().display()
    );
    let (container, agent) = (
        top.child(&format!("pod{UID}/{id}")),
        Agent::start(&(config(&top, &settings, "") + "\nnode: node-1")),
    );
    let (list, watch) = (requests.recv().unwrap(), requests.recv().unwrap());
    assert!(
        [
            "spec.nodeName%3Dnode-1",
            "Bearer the-token",
            "PartialObjectMetadata"
        ]
        .iter()
        .all(|part| list.contains(part))
            && watch.contains("resourceVersion=7"),
        "{list}"
    );
    let first_value_with = |label: (&str, &str)| {
        container.run(&[&work(), "faults", "30000"]);
        agent.fresh();
        let label =
            [container.label(), label].map(|(key, value)| (key.to_owned(), value.to_owned()));
        let (agent, container) = (&agent, &container);
        move || {
            let label = label
                .each_ref()
                .map(|(key, value)| (key.as_str(), value.as_str()));
            eventually("the name", || {
                container
                    .run(&["true"])
                    .is_empty()
                    .then(|| {
                        agent
                            .fresh()
                            .all("cgroup_events_total", &label)
                            .first()
                            .map(|sample| sample.value)
                    })
                    .flatten()
                    .ok_or_else(String::new)
            })
        }
    };
    let by_link = first_value_with(("container", "main"));
    link(folder.path(), "shop", UID, &id);
    assert!(by_link() < 3000.0);
    let by_api = first_value_with(("workload", "web"));
    let labels = json!({"pod-template-hash": "7d9f", "team": "a\"b"});
    let metadata = json!({"name": "web-7d9f-x", "namespace": "shop", "uid": UID, "labels": labels, "ownerReferences": [{"kind": "ReplicaSet", "name": "web-7d9f", "controller": true}]});
    let event = json!({"type": "ADDED", "object": {"metadata": metadata}}).to_string() + "\n";
    [&event[..40], &event[40..]]
        .iter()
        .for_each(|part| _ = (events.send((*part).into()), pause(100)));
    assert!(by_api() < 3000.0);
    let metrics = agent.scrape();
    assert_eq!(
        metrics
            .all("cgroup_events_total", &[container.label()])
            .len(),
        1
    );
    assert!(
        metrics.has(
            "cgroup_events_total",
            &[
                ("revision", "7d9f"),
                ("label_team", "a\"b"),
                ("container", "main")
            ]
        ) && metrics.state("[kubernetes]") == "ok"
    );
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
