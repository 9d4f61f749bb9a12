//! Counting groups on the real kernel.

mod processes;
mod reloads;

use crate::config;
use crate::support::*;

const ENGINES: [&str; 2] = ["shared", "kernel"];

fn group(engine: &str) -> String {
    format!(
        "{{name: {engine}, engine: {engine}, events: [CPU-Clock, page-faults], derived: {{faults_a_second: page-faults / cpu-clock * 1e9}}}}"
    )
}

fn both() -> String {
    ENGINES.map(group).join(", ")
}

fn count(metrics: &Metrics, engine: &str, event: &str, cgroup: &Cgroup) -> f64 {
    metrics.sum(
        "cgroup_events_total",
        &[("group", engine), ("event", event), cgroup.label()],
    )
}

#[test]
fn a_cgroup_reads_its_faults_and_its_cpu_time_on_both_engines() {
    need!("root", "taskset");
    with_every_switch(|| {
        let _alone = alone();
        let top = Cgroup::new();
        let (busy, neighbour, idle) =
            (top.child("busy"), top.child("neighbour"), top.child("idle"));
        let agent = Agent::start(&config(&top, &both(), ""));
        let _noise = neighbour.start(&["taskset", "-c", "0", &work(), "spin", "60"]);
        busy.child("below").run(&[&work(), "faults", "50000"]);
        let faulted = agent.fresh();
        busy.run(&["taskset", "-c", "0", &work(), "spin", "1.5"]);
        let metrics = agent.fresh();
        for engine in ENGINES {
            assert_near(
                engine,
                count(&faulted, engine, "page-faults", &busy),
                50_000.0,
                0.01,
            );
            busy.assert_clock_near(
                engine,
                count(&metrics, engine, "cpu-clock", &busy) / 1e9,
                0.03,
            );
            let rate = count(&metrics, engine, "page-faults", &busy)
                / count(&metrics, engine, "cpu-clock", &busy)
                * 1e9;
            assert_near(
                "the formula",
                metrics.get("derived", &[("group", engine), busy.label()]),
                rate,
                1e-6,
            );
            assert!(
                metrics.sum(
                    "cpu_events_total",
                    &[("group", engine), ("event", "page-faults")]
                ) > 50_000.0
            );
            assert_near(
                engine,
                metrics.get("coverage_ratio", &[("group", engine), ("scope", "cgroup")]),
                1.0,
                0.01,
            );
            assert_eq!(
                (
                    metrics.get("group_info", &[("group", engine), ("engine", engine)]),
                    metrics.state(engine)
                ),
                (1.0, "ok".into())
            );
        }
        assert!(
            !metrics.has("cgroup_events_total", &[idle.label()]),
            "what never ran has no series"
        );
    });
}

#[test]
fn cgroups_come_linger_and_go_and_their_descriptors_with_them() {
    need!("root");
    let top = Cgroup::new();
    let agent =
        Agent::start(&config(&top, &group("kernel"), "").replace("]}\nc", "], linger: 3s}\nc"));
    let before = agent.process.perf_descriptors();
    let late = top.child("late");
    until("its events", || agent.process.perf_descriptors() > before);
    pause(100);
    late.run(&[&work(), "faults", "5000"]);
    let path = late.path.clone();
    let label = [("cgroup", &*path), ("event", "page-faults")];
    drop(late);
    until("its descriptors to close", || {
        agent.process.perf_descriptors() == before
    });
    assert_near(
        "the final value",
        agent.scrape().get("cgroup_events_total", &label),
        5000.0,
        0.05,
    );
    agent.scrape_until("its series to go", |metrics| {
        !metrics.has("cgroup_events_total", &label)
    });
}

#[test]
fn the_shared_engine_needs_no_descriptor_for_a_cgroup_and_misses_no_short_one() {
    need!("root");
    with_every_switch(|| {
        let top = Cgroup::new();
        let parent = top.child("parent");
        let agent = Agent::start(&config(&top, &group("shared"), ""));
        let before = agent.process.perf_descriptors();
        let _many: Vec<_> = (0..50)
            .map(|index| top.child(&format!("idle-{index}")))
            .collect();
        for index in 0..10 {
            let brief = parent.child(&format!("brief-{index}"));
            brief.run(&[&work(), "faults", "5000"]);
        }
        assert_near(
            "faults",
            count(&agent.fresh(), "shared", "page-faults", &parent),
            50_000.0,
            0.04,
        );
        assert_eq!(agent.process.perf_descriptors(), before);
    });
}

#[test]
fn a_cgroup_that_never_switches_is_credited_while_it_runs() {
    need!("root", "taskset");
    with_every_switch(|| {
        let _alone = alone();
        let top = Cgroup::new();
        let hog = top.child("hog");
        let agent = Agent::start(&config(&top, &group("shared"), ""));
        let _hog = hog.start(&["taskset", "-c", "0", &work(), "spin", "60"]);
        pause(1500);
        let before = hog.cpu_seconds();
        let counted = count(&agent.scrape(), "shared", "cpu-clock", &hog) / 1e9;
        assert!(
            counted > 0.97 * before - 0.11 && counted < 1.03 * hog.most_clock_seconds(),
            "{counted} of {before}"
        );
    });
}

#[test]
fn past_the_switch_rate_the_engine_goes_to_a_duty_cycle_and_says_so() {
    need!("root", "taskset");
    let top = Cgroup::new();
    let agent = Agent::start(
        &config(&top, &group("shared"), "").replace("]}\nc", "], max_switch_rate: 2000}\nc"),
    );
    let ping_pong = ping_pong::PingPong::start(&top, 0);
    let ping = &ping_pong.cgroups[0];
    let partial = |metrics: &Metrics| {
        metrics
            .all("coverage_ratio", &[("scope", "cgroup")])
            .iter()
            .any(|sample| sample.value < 0.9)
    };
    let metrics = agent.scrape_until("a duty cycle", |metrics| {
        metrics.dropped("duty_cycle") > 0.0 && partial(metrics)
    });
    assert!(metrics.state("shared") == "degraded" && agent.problems().contains("max_switch_rate"));
    assert!(count(&metrics, "shared", "cpu-clock", ping) / 1e9 < 1.5 * ping.most_clock_seconds());
}

#[test]
fn an_event_that_the_host_lacks_costs_only_itself() {
    need!("root");
    let top = Cgroup::new();
    let agent = Agent::start(&config(
        &top,
        "{name: mixed, events: [page-fualts, nopmu/event=1/, software/config=99/, 'cs:k', 'faults:u']}",
        "",
    ));
    let metrics = agent.fresh();
    assert_eq!(
        metrics
            .by("event", "cpu_events_total", &[])
            .into_keys()
            .collect::<Vec<_>>(),
        ["cs:k", "faults:u"]
    );
    assert!(
        metrics.state("mixed") == "degraded"
            && agent.problems().contains("did you mean page-faults?")
    );
}

#[test]
fn tracepoints_and_pmu_terms_count_and_groups_narrow_themselves() {
    need!("root", "unshare");
    with_every_switch(|| {
        let top = Cgroup::new();
        let (inside, outside) = (top.child("inside"), top.child("outside"));
        let groups = format!(
            "{{name: execs, events: ['sched:sched_process_exec', 'software/config=2,name=faults/'], cgroups: '{}'}},
         {{name: first, events: cs, cpus: 0, per: cpu}}, {{name: elsewhere, events: cs, when: {{arch: s390x}}}}",
            inside.path
        );
        let agent = Agent::traced(&config(&top, &groups, ""));
        for cgroup in [&inside, &inside, &outside] {
            cgroup.run(&["true"]);
        }
        let metrics = agent.fresh();
        assert_eq!(
            metrics.get(
                "cgroup_events_total",
                &[("event", "sched:sched_process_exec")]
            ),
            2.0
        );
        assert!(
            metrics.get(
                "cgroup_events_total",
                &[("event", "faults"), inside.label()]
            ) > 10.0
        );
        assert_eq!(
            metrics
                .by("cpu", "cpu_events_total", &[("group", "first")])
                .into_keys()
                .collect::<Vec<_>>(),
            ["0"]
        );
        assert_eq!(metrics.state("elsewhere"), "");
    });
}

#[test]
fn a_process_counts_with_its_threads_and_children() {
    need!("root");
    let top = Cgroup::new();
    let folder = folder();
    let name = format!("family{}", std::process::id());
    let copy = folder.path().join(&name).display().to_string();
    run(&["cp", &work(), &copy]);
    let mut family = Process::start(&[&copy, "family", "10000"]);
    let group = |label: &str, chosen: &str| {
        format!("{{name: {label}, events: page-faults, per: process, processes: {chosen}}}")
    };
    let agent = Agent::start(&config(
        &top,
        &[
            group("by-pid", &family.pid().to_string()),
            group("by-name", &name),
        ]
        .join(", "),
        "",
    ));
    family.tell();
    for label in ["by-pid", "by-name"] {
        let faults = |metrics: &Metrics| metrics.sum("process_events_total", &[("group", label)]);
        agent.scrape_until("both", |metrics| faults(metrics) > 20_000.0);
        assert_near(label, faults(&agent.fresh()), 20_000.0, 0.02);
    }
}

#[test]
fn over_a_limit_the_busiest_cgroups_are_kept_and_the_rest_counted() {
    need!("root", "prlimit");
    let top = Cgroup::new();
    let idle: Vec<_> = (0..60)
        .map(|index| top.child(&format!("a{index}")))
        .collect();
    let busy = top.child("z");
    let _spinner = busy.start(&[&work(), "spin", "60"]);
    let limited = |engine, limits: &str| config(&top, &group(engine), "") + limits;
    let descriptors = format!(
        "--nofile={0}:{0}",
        60 + 16 * std::thread::available_parallelism().unwrap().get()
    );
    for (config, prefix, most) in [
        (limited("shared", "limits: {cgroups: 5}"), &[][..], 5),
        (limited("kernel", "limits: {cgroups: 5}"), &[], 5),
        (limited("kernel", ""), &["prlimit", &descriptors], 30),
    ] {
        let agent = Launch {
            config: &config,
            prefix,
            ..Launch::default()
        }
        .start();
        for cgroup in &idle[..10] {
            cgroup.run(&["true"]);
        }
        let metrics = agent.scrape_until("the busy one", |metrics| {
            metrics.has("cgroup_events_total", &[busy.label()])
                && metrics.dropped("cgroup_limit") + metrics.dropped("descriptor_limit") > 0.0
        });
        assert!(
            metrics.by("cgroup", "cgroup_events_total", &[]).len() <= most
                && agent.problems().contains("busiest"),
            "{}",
            agent.problems()
        );
    }
    let lines = 30 + 2 * std::thread::available_parallelism().unwrap().get();
    let agent = Agent::start(&limited("shared", &format!("limits: {{series: {lines}}}")));
    for cgroup in &idle[..20] {
        cgroup.run(&["true"]);
    }
    let metrics = agent.scrape_until("the busy one among those that fit", |metrics| {
        metrics.dropped("series_limit") > 0.0 && metrics.has("cgroup_events_total", &[busy.label()])
    });
    assert!(metrics.0.len() <= lines, "{metrics:?}");
}

#[test]
fn the_soft_limit_on_descriptors_is_raised() {
    need!("prlimit");
    let agent = Launch {
        config: crate::NOTHING,
        prefix: &["prlimit", "--nofile=32:1000"],
        ..Launch::default()
    }
    .start();
    assert_eq!(agent.scrape().get("process_max_fds", &[]), 1000.0);
}

#[test]
fn in_its_own_cgroup_namespace_the_agent_sees_the_hosts_paths() {
    need!("root", "unshare");
    let top = Cgroup::new();
    let (own, other) = (top.child("agent"), top.child("other"));
    let enter = format!(
        "echo $$ >{}/cgroup.procs; exec unshare --cgroup \"$@\"",
        own.folder.display()
    );
    let config = config(&top, &both(), &crate::session("cpu", "frequency: 499"));
    let agent = Launch {
        config: &config,
        prefix: &["sh", "-ec", &enter, "sh"],
        ..Launch::default()
    }
    .start();
    let _spinner = other.start(&[&work(), "spin", "60"]);
    let metrics = agent.scrape_until("its function", |metrics| {
        metrics.has(
            "hot_function_samples",
            &[other.label(), ("function", "alpha")],
        )
    });
    assert!(
        ENGINES
            .iter()
            .all(|engine| count(&metrics, engine, "cpu-clock", &other) > 0.0)
    );
}
