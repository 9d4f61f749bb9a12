//! `cpu` sessions on the real kernel.

mod cpu_seconds;
mod greedy;
mod selection;

use crate::support::*;
use crate::{config, session};

const FUNCTIONS: [&str; 3] = ["alpha", "beta", "delta"];

/// One run, which the test ends by pausing the agent.
fn one_run(options: &str) -> String {
    format!("{{kind: cpu, event: cpu-clock, duration: 1h, every: 1h, frequency: 999, {options}}}")
}

fn end_run(agent: &Agent) -> Metrics {
    agent.process.signal(rustix::process::Signal::USR1);
    agent.scrape_until("the run", |metrics| metrics.runs("cpu") == 1.0)
}

#[test]
fn three_functions_get_the_shares_that_they_measured_themselves() {
    need!("root");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let agent = Agent::start(&config(
        &top,
        "",
        &one_run("top: 2, watch: 'del*', per: [cpu, cgroup]"),
    ));
    let own = job.run(&[&work(), "shares", "4"]);
    let (metrics, total) = (
        end_run(&agent),
        FUNCTIONS.iter().map(|name| figure(&own, name)).sum::<f64>(),
    );
    let shares = metrics.by("function", "hot_function_share_ratio", &[job.label()]);
    assert!(
        FUNCTIONS
            .iter()
            .all(|name| (shares[*name] - figure(&own, name) / total).abs() < 0.03)
            && shares.len() == 4,
        "{shares:?} against {own}"
    );
    assert_near("all shares", shares.values().sum(), 1.0, 1e-9);
    let of_node = metrics.by("cpu", "hot_function_samples", &[("cgroup", "/")]);
    assert_eq!(
        2.0 * of_node[""],
        of_node.values().sum::<f64>(),
        "the CPUs add up to the node"
    );
    assert!(metrics.has(
        "hot_function_samples",
        &[
            ("cgroup", "/"),
            ("cpu", ""),
            ("function", "alpha"),
            ("module", "work")
        ]
    ));
    assert!(metrics.get("session_named_ratio", &[]) > 0.2 && agent.process.perf_descriptors() == 0);
}

#[test]
fn short_lived_processes_are_named() {
    need!("root");
    let top = Cgroup::new();
    let job = top.child("job");
    let agent = Agent::start(&config(&top, "", &one_run("top: 50")));
    job.run(&[
        "sh",
        "-c",
        &format!("for i in $(seq 150); do {} fixed 2; done", work()),
    ]);
    let metrics = end_run(&agent);
    let samples = |function| {
        metrics.sum(
            "hot_function_samples",
            &[job.label(), ("function", function)],
        )
    };
    assert!(
        samples("alpha") > 50.0
            && !metrics.has(
                "hot_function_samples",
                &[job.label(), ("module", "[unknown]")]
            ),
        "{:?}",
        metrics.all("hot_function_samples", &[job.label()])
    );
}

#[test]
fn events_are_closed_between_runs_and_old_gauges_go() {
    need!("root");
    let top = Cgroup::new();
    let agent = Agent::start(&config(
        &top,
        "",
        "{kind: cpu, duration: 200ms, every: 600ms}",
    ));
    let _spinner = Process::start(&[&work(), "spin", "60"]);
    until("a run", || agent.process.perf_descriptors() > 0);
    until("its end", || agent.process.perf_descriptors() == 0);
    let metrics = agent.scrape_until("three runs", |metrics| {
        metrics.runs("cpu") >= 3.0 && metrics.has("hot_function_samples", &[])
    });
    assert!(metrics.get("session_active_seconds_total", &[]) >= 0.2 * metrics.runs("cpu"));
    agent.process.signal(rustix::process::Signal::USR1);
    assert!(
        agent
            .scrape_until("the gauges to go", |metrics| !metrics
                .has("hot_function_samples", &[]))
            .has("function_cpu_seconds_total", &[])
    );
}

#[test]
fn pprof_and_folded_stacks_agree_with_metrics() {
    need!("root", "pprof");
    let top = Cgroup::new();
    let job = top.child("job");
    let agent = Agent::start(&config(
        &top,
        "",
        &one_run("stacks: true, symbols: dwarf, watch: outer"),
    ));
    job.run(&["sh", "-c", &format!("{0} shares 1; {0} spin 0.5", work())]);
    let metrics = end_run(&agent);
    let path = write(
        agent.folder.path().join("profile"),
        agent
            .get(&format!("/profiles/cpu?cgroup={}", job.path), &[])
            .body,
    );
    let table = run(&[
        "pprof",
        "-top",
        "-noinlines",
        "-nodefraction=0",
        "-sample_index=samples",
        &path,
    ]);
    let row = |name: &str| {
        table
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>())
            .find(|row| row.get(5) == Some(&name))
            .unwrap()
    };
    for name in FUNCTIONS {
        assert_eq!(
            row(name)[0].parse(),
            Ok(metrics.get("hot_function_samples", &[job.label(), ("function", name)])),
            "{table}"
        );
    }
    let (inclusive, all) = (
        metrics.get(
            "hot_function_inclusive_share_ratio",
            &[job.label(), ("function", "outer")],
        ),
        metrics.sum("hot_function_samples", &[job.label()]),
    );
    assert_near(
        "outer",
        inclusive * all,
        row("outer")[3].parse().unwrap(),
        1e-6,
    );
    assert!(inclusive > 0.1 && run(&["pprof", "-top", "-lines", &path]).contains("work.c:"));
    let folded = agent.text(&format!("/profiles/cpu?format=folded&cgroup={}", job.path));
    assert!(folded.contains("main;outer;alpha "), "{folded}");
    assert_eq!(
        [
            agent.get("/profiles/none", &[]).status,
            agent.get("/profiles/cpu?format=svg", &[]).status
        ],
        [404, 400]
    );
}

#[test]
fn increase_on_prometheus_gives_a_functions_cpu_time_from_a_fifth_of_the_time() {
    need!("root", "prometheus");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let agent = Agent::start(&config(
        &top,
        "{name: sched, events: cpu-clock}",
        "{kind: cpu, frequency: 1999, duration: 300ms, every: 1500ms, cpu_budget: 100%}",
    ));
    let prometheus = Prometheus::scraping(&[agent.address()], false, &[]);
    prometheus.value("pmuscope_session_samples_total");
    let workload = job.start(&[&work(), "shares", "30"]);
    let rate = format!(
        "rate(pmuscope_cgroup_events_total{{cgroup='{}'}}[5s]) / 1e9 > 0.3",
        job.path
    );
    assert!(prometheus.value(&rate) < 1.1);
    let own = workload.finish();
    agent.after_run("cpu");
    pause(1500);
    let increase = |filter: &str| {
        prometheus.value(&format!(
            "sum(increase(pmuscope_function_cpu_seconds_total{{cgroup='{}'{filter}}}[10m]))",
            job.path
        ))
    };
    assert_near(
        "alpha",
        increase(",function='alpha'"),
        figure(&own, "alpha"),
        0.1,
    );
    job.assert_clock_near("all", increase(""), 0.05);
    assert_eq!(
        prometheus.value(&format!(
            "min_over_time(pmuscope_function_cpu_seconds_total{{cgroup='{}',function='alpha'}}[10m])",
            job.path
        )),
        0.0
    );
}

#[test]
fn odd_names_arrive_intact_by_scrape_and_by_push() {
    need!("root", "objcopy");
    let (top, folder, collector, name) = (
        Cgroup::new(),
        folder(),
        Collector::start(&[]),
        r#"q"uo\te-é世"#,
    );
    let (job, program) = (
        top.child(name),
        folder.path().join(name).display().to_string(),
    );
    run(&[
        "objcopy",
        "--redefine-sym",
        &format!("alpha={name}"),
        &work(),
        &program,
    ]);
    let push = format!("otlp: {{endpoint: '{}', interval: 300ms}}", collector.url);
    let agent = Agent::start(
        &(config(
            &top,
            "{name: sched, events: cpu-clock}",
            &session("cpu", ""),
        ) + &push),
    );
    let _spinner = job.start(&[&program, "spin", "60"]);
    let intact = |metrics: &Metrics| {
        metrics.has(
            "hot_function_samples",
            &[job.label(), ("function", name), ("module", name)],
        ) && metrics.has("cgroup_events_total", &[job.label()])
    };
    agent.scrape_until("the names", intact);
    until("their push", || intact(&collector.taken()));
}

#[test]
fn in_its_own_pid_namespace_the_agent_says_what_is_wrong() {
    need!("root", "unshare");
    let prefix = &["unshare", "--pid", "--kill-child", "--mount-proc"];
    let agent = Launch {
        config: "counters: []\nsessions: [{kind: cpu}]",
        prefix,
        ..Launch::default()
    }
    .start();
    assert!(agent.scrape().state("cpu") == "degraded" && agent.problems().contains("hostPID"));
}
