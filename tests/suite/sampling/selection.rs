//! Which cgroups and processes a session shows.

use crate::support::*;
use crate::{config, session};

#[test]
fn a_session_narrows_itself_to_cgroups_or_processes() {
    need!("root");
    let top = Cgroup::new();
    let wanted = top.child("wanted");
    let other = top.child("other");
    let _spinner = wanted.start(&[&work(), "spin", "60"]);
    let caller = other.start(&[&work(), "calls", "60"]);
    let sessions = [
        session("cpu", &format!("name: a, cgroups: '{}'", wanted.path)),
        session("cpu", &format!("name: b, processes: {}", caller.pid())),
    ];
    let agent = Agent::start(&config(&top, "", &sessions.join(", ")));
    let samples = |metrics: &Metrics, session| {
        metrics.by("cgroup", "hot_function_samples", &[("session", session)])
    };
    let metrics = agent.scrape_until("both", |metrics| {
        samples(metrics, "a").contains_key(&wanted.path)
            && samples(metrics, "b").contains_key(&other.path)
    });
    assert_eq!(
        Vec::from_iter(samples(&metrics, "a").keys()),
        [&wanted.path]
    );
    assert!(!metrics.has(
        "function_cpu_seconds_total",
        &[("session", "a"), ("cgroup", "/")]
    ));
    let of_process = samples(&metrics, "b");
    assert_eq!(of_process.len(), 2);
    assert_eq!(of_process["/"], of_process[&other.path]);
}

#[test]
fn a_cgroup_that_a_reload_excludes_has_no_profile_and_retires() {
    need!("root");
    let top = Cgroup::new();
    let kept = top.child("kept");
    let excluded = top.child("excluded");
    let both = config(&top, "", &session("cpu", ""));
    let agent = Agent::start(&both);
    let _spinners = [&kept, &excluded].map(|cgroup| cgroup.start(&[&work(), "spin", "60"]));
    let has_series = |metrics: &Metrics, cgroup: &Cgroup| {
        metrics.has(
            "function_cpu_seconds_total",
            &[cgroup.label(), ("function", "alpha")],
        )
    };
    agent.scrape_until("both", |metrics| {
        has_series(metrics, &kept) && has_series(metrics, &excluded)
    });
    let profile_status = |cgroup: &Cgroup| {
        agent
            .get(&format!("/profiles/cpu?cgroup={}", cgroup.path), &[])
            .status
    };
    assert_eq!(profile_status(&excluded), 200);

    let excluding = |linger| {
        both.replace(
            "include:",
            &format!("exclude: '{}', linger: {linger}, include:", excluded.path),
        )
    };
    agent.reload(&excluding("1h"));
    assert_eq!(
        [profile_status(&kept), profile_status(&excluded)],
        [200, 404]
    );
    assert!(has_series(&agent.after_run("cpu"), &excluded));
    assert_eq!(profile_status(&excluded), 404);

    agent.reload(&excluding("1s"));
    let metrics = agent.scrape_until("its series to go", |metrics| {
        let mut cgroups = metrics
            .0
            .iter()
            .filter_map(|sample| sample.labels.get("cgroup"));
        cgroups.all(|path| *path != excluded.path)
    });
    assert!(has_series(&metrics, &kept));
}
