//! Functions' CPU seconds against what the kernel and the workloads themselves say.

use std::collections::BTreeMap;

use rustix::process::Signal;

use crate::support::*;
use crate::{config, session};

const CONTINUOUS: &str = "event: cpu-clock, frequency: 999";

fn seconds(metrics: &Metrics, cgroup: &Cgroup) -> BTreeMap<String, f64> {
    metrics.by("function", "function_cpu_seconds_total", &[cgroup.label()])
}

fn total_seconds(metrics: &Metrics, cgroup: &Cgroup) -> f64 {
    seconds(metrics, cgroup).values().sum()
}

#[test]
fn a_burst_between_two_runs_is_unsampled() {
    need!("root");
    let _alone = alone();
    let top = Cgroup::new();
    let job = top.child("job");
    let workload = job.start(&[&changes(), "burst"]);
    let agent = Agent::start(&config(
        &top,
        "",
        "{kind: cpu, event: cpu-clock, frequency: 1999, duration: 1s, every: 7s}",
    ));
    agent.scrape_until("the first run", |metrics| metrics.runs("cpu") == 1.0);
    workload.signal(Signal::USR1);
    let metrics = agent.scrape_until("the second run", |metrics| metrics.runs("cpu") == 2.0);
    let seconds = seconds(&metrics, &job);
    assert_near("the burst", seconds["[unsampled]"], 1.5, 0.25);
    let both = seconds["steady"] + seconds["[unsampled]"];
    assert_near("the burst and the rest", both, job.cpu_seconds(), 0.25);
}

#[test]
fn only_the_sampled_mode_of_cpu_time_is_shared_out() {
    need!("root");
    let top = Cgroup::new();
    let job = top.child("job");
    let sessions = [
        session("cpu", "name: user, event: 'cpu-clock:u', frequency: 1999"),
        session("cpu", "name: kernel, event: 'cpu-clock:k', frequency: 1999"),
    ];
    let agent = Agent::start(&config(&top, "", &sessions.join(", ")));
    let workload = job.start(&[&changes(), "kernel"]);
    until("two seconds of work", || job.cpu_seconds() > 2.0);
    drop(workload);
    agent.after_run("user");
    let metrics = agent.after_run("kernel");
    let stat = std::fs::read_to_string(job.folder.join("cpu.stat")).unwrap();
    assert!(
        figure(&stat, "user_usec") < figure(&stat, "system_usec") / 2.0,
        "{stat}"
    );
    for (name, key) in [("user", "user_usec"), ("kernel", "system_usec")] {
        let shared_out = metrics.sum(
            "function_cpu_seconds_total",
            &[job.label(), ("session", name)],
        );
        assert!(
            (shared_out - figure(&stat, key) / 1e6).abs() < 0.01,
            "{name}: {shared_out} of {stat}"
        );
    }
}

#[test]
fn a_cgroup_counts_from_when_it_is_selected_and_goes_on_when_it_is_made_again() {
    need!("root");
    let top = Cgroup::new();
    let job = top.child("job");
    let selecting = config(&top, "", &session("cpu", CONTINUOUS));
    let agent = Agent::start(&selecting.replace("/*'", "/other'"));
    job.run(&[&work(), "spin", "2"]);
    let unselected = job.cpu_seconds();
    agent.reload(&selecting);
    agent.after_run("cpu");
    job.run(&[&work(), "spin", "0.5"]);
    let first_life = job.cpu_seconds() - unselected;
    assert_near(
        "since selection",
        total_seconds(&agent.after_run("cpu"), &job),
        first_life,
        0.02,
    );

    drop(job);
    let job = top.child("job");
    job.run(&[&work(), "spin", "3"]);
    let both_lives = first_life + job.cpu_seconds();
    assert_near(
        "both lives",
        total_seconds(&agent.after_run("cpu"), &job),
        both_lives,
        0.02,
    );
}

#[test]
fn no_cpu_time_is_lost_to_reloads() {
    need!("root");
    let top = Cgroup::new();
    let job = top.child("job");
    let first = config(
        &top,
        "",
        "{kind: cpu, event: cpu-clock, duration: 300ms, every: 1s}",
    );
    let agent = Agent::start(&first);
    let spinner = job.start(&[&work(), "spin", "60"]);
    let reloads = [
        first.clone() + "limits: {cgroups: 99}",
        first.replace("include:", "exclude: /nothing, include:"),
        first.replace("every: 1s", "every: 900ms, frequency: 199"),
    ];
    for reload in reloads {
        pause(700);
        agent.scrape();
        agent.reload(&reload);
    }
    drop(spinner);
    assert_near(
        "all",
        total_seconds(&agent.after_run("cpu"), &job),
        job.cpu_seconds(),
        0.01,
    );
}

#[test]
fn functions_that_take_turns_in_a_top_of_one_keep_their_totals() {
    need!("root");
    let _alone = alone();
    let top = Cgroup::new();
    let job = top.child("job");
    let sampling = "{kind: cpu, event: cpu-clock, frequency: 999, top: 1, duration: 200ms, every: 200ms, cpu_budget: 100%}";
    let agent = Agent::start(&config(&top, "", sampling));
    // The first run waits longest for its names, and so the second grows longer than a turn.
    agent.after_run("cpu");
    job.run(&[&changes(), "turns"]);
    let seconds = seconds(&agent.after_run("cpu"), &job);
    for turn in 0..5 {
        assert_near("a function", seconds[&format!("turn{turn}")], 1.6, 0.2);
    }
}

#[test]
fn a_cgroup_that_a_limit_hides_keeps_its_seconds_in_other() {
    need!("root");
    let limits = [
        ("busiest: 1", "", "busiest_limit"),
        ("top: 10", "limits: {series: 45}", "series_limit"),
    ];
    for (setting, limit, reason) in limits {
        let top = Cgroup::new();
        let jobs = ["a", "b", "c"].map(|name| top.child(name));
        let sampling = session("cpu", &format!("{CONTINUOUS}, {setting}"));
        let agent = Agent::start(&(config(&top, "", &sampling) + limit));
        let spinners = jobs
            .each_ref()
            .map(|job| job.start(&[&work(), "spin", "60"]));
        agent.scrape_until("the shedding", |metrics| {
            metrics.dropped(reason) > 0.0 && metrics.state("cpu") == "degraded"
        });
        let before = agent.after_run("cpu");
        let hidden = jobs
            .iter()
            .filter(|job| !before.has("hot_function_samples", &[job.label()]));
        assert!(hidden.count() >= 2, "{reason}");
        drop(spinners);
        let after = agent.after_run("cpu");
        for job in &jobs {
            assert_near(reason, total_seconds(&after, job), job.cpu_seconds(), 0.01);
        }
    }
}

#[test]
fn the_time_for_which_the_agent_was_stopped_is_not_active_time() {
    need!("root");
    let _alone = alone();
    let top = Cgroup::new();
    let job = top.child("job");
    let agent = Agent::start(&config(
        &top,
        "",
        "{kind: cpu, event: cpu-clock, frequency: 1999, duration: 1h, every: 1h}",
    ));
    let _spinner = job.start(&[&work(), "spin", "60"]);
    pause(500);
    agent.process.signal(Signal::STOP);
    pause(6000);
    agent.process.signal(Signal::CONT);
    pause(200);
    agent.process.signal(Signal::USR1);
    agent.scrape_until("the run", |metrics| metrics.runs("cpu") == 1.0);
    let metrics = agent.fresh();
    let sampled = metrics.sum("hot_function_samples", &[job.label()]) / 1999.0;
    let seconds = seconds(&metrics, &job);
    assert!(
        seconds["alpha"] <= sampled + 1e-6,
        "{seconds:?} from {sampled} s of samples"
    );
    assert!(seconds["[unsampled]"] > 0.5, "{seconds:?}");
    let active = metrics.get("session_active_seconds_total", &[]);
    assert!(active < 5.0, "{active} s");
    // A pause hides the problems of the last run.
    agent.process.signal(Signal::USR2);
    until("the problem", || {
        agent.problems().contains("samples were lost")
    });
    assert_eq!(agent.scrape().state("cpu"), "degraded");
}
