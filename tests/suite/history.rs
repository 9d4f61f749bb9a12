//! `/profiles` with a span, on the real kernel.

use std::time::SystemTime;

use serde_json::Value;

use crate::support::stacks::Stacks;
use crate::support::*;
use crate::{config, session};

fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

fn folded(agent: &Agent, query: &str) -> Stacks {
    Stacks::parse(&agent.text(&format!("/profiles/cpu?format=folded&{query}")))
}

fn sampling(top: &Cgroup) -> Agent {
    Agent::start(&config(
        top,
        "",
        &session("cpu", "frequency: 499, stacks: true"),
    ))
}

#[test]
fn a_function_that_ran_a_minute_ago_in_an_ended_cgroup_is_in_that_span_and_not_in_the_last() {
    need!("root");
    let top = Cgroup::new();
    let agent = sampling(&top);
    let (ended, living) = (top.child("ended"), top.child("living"));
    let start = now();
    ended.run(&[&work(), "delta", "2"]);
    agent.after_run("cpu");
    let path = ended.path.clone();
    drop(ended);
    pause(((start + 60.0 - now()) * 1000.0) as u64);
    let between = now() - 5.0;
    living.run(&[&work(), "spin", "2"]);
    agent.after_run("cpu");

    let within = format!("cgroup={}", top.path);
    let then = folded(&agent, &format!("{within}&from=now-5m&until={between}"));
    let lately = folded(&agent, &format!("{within}&from={between}"));
    assert!(then.share(|stack| stack.has("delta")) > 0.9 && then.with("alpha").0.is_empty());
    assert!(lately.share(|stack| stack.has("alpha")) > 0.9 && lately.with("delta").0.is_empty());
    assert_eq!(
        folded(&agent, &format!("cgroup={path}&from=0")).weight(),
        then.weight()
    );

    let url = |span: &str| format!("{}/profiles/cpu?{within}&{span}", agent.url);
    let json = run(&[
        &binary(),
        "diff",
        "--format",
        "json",
        &url(&format!("until={between}")),
        &url(&format!("from={between}")),
    ]);
    assert_eq!(
        serde_json::from_str::<Value>(&json).unwrap()[0]["function"],
        "alpha"
    );
}

#[test]
fn merged_totals_are_the_sum_of_the_runs_and_an_answer_says_what_it_covers() {
    need!("root");
    let top = Cgroup::new();
    let text = config(&top, "", &session("cpu", "frequency: 499, stacks: true"));
    let agent = Agent::start(&format!("{text}history: {{memory: 16KiB}}"));
    let start = now();
    top.child("job").run(&[&work(), "shares", "8"]);
    agent.process.signal(rustix::process::Signal::USR1);
    pause(1000);
    eventually("the last run", || {
        let (kept, metrics) = (folded(&agent, "from=0").weight(), agent.fresh());
        let counted = metrics.get("session_samples_total", &[]);
        assert!(metrics.get("history_memory_bytes", &[]) <= 16384.0);
        (kept == counted)
            .then_some(())
            .ok_or(format!("{kept} of {counted}"))
    });
    let answer = agent.get("/profiles/cpu?from=now-1h", &[]);
    let header = |name: &str| answer.headers[name].to_str().unwrap();
    let from = humantime::parse_rfc3339(header("pmuscope-from")).unwrap();
    let from = from
        .duration_since(SystemTime::UNIX_EPOCH)
        .unwrap()
        .as_secs_f64();
    assert!((start - 30.0..start + 1.0).contains(&from));
    assert_eq!(header("pmuscope-detail"), "coarse");
    // A run that waits for its names may end between the two requests.
    eventually("the time sampled", || {
        let answer = agent.get("/profiles/cpu?from=now-1h", &[]);
        let sampled = answer.headers["pmuscope-sampled-seconds"].to_str().unwrap();
        let active = agent.fresh().get("session_active_seconds_total", &[]);
        let is_same = (figure(sampled, "") / active - 1.0).abs() < 0.001;
        is_same
            .then_some(())
            .ok_or(format!("{sampled} of {active}"))
    });
}

#[test]
fn a_profile_is_narrowed_and_split_by_process_and_thread_and_waits_for_runs_to_come() {
    need!("root");
    let top = Cgroup::new();
    let agent = sampling(&top);
    let job = top.child("job");
    let process = job.start(&[&work(), "threads", "60"]);
    let _other = job.start(&[&work(), "delta", "60"]);
    let pid = format!("pid={}", process.pid());
    agent.after_run("cpu");
    let next = folded(&agent, &format!("seconds=3&{pid}&by=thread"));
    assert!(next.with("delta").0.is_empty());
    for (function, thread) in [("alpha", "reader"), ("beta", "writer")] {
        assert_eq!(
            next.with(function).share(|stack| stack.frames[0] == thread),
            1.0
        );
    }
    let reader = folded(&agent, &format!("from=0&{pid}&thread=reader"));
    assert!(reader.share(|stack| stack.has("alpha")) > 0.9 && reader.with("beta").0.is_empty());
    let named = folded(
        &agent,
        &format!("from=0&cgroup={}&process=work&by=process", job.path),
    );
    assert!(
        named.share(|stack| stack.frames[0] == "work") == 1.0 && named.with("delta").weight() > 0.0
    );
}

#[test]
fn a_span_without_data_or_a_bad_time_is_an_error_that_names_the_cause() {
    need!("root");
    let top = Cgroup::new();
    let agent = sampling(&top);
    agent.after_run("cpu");
    for (query, status, cause) in [
        ("from=now-2h&until=now-1h", 404, "its history reaches from"),
        (
            "from=0&process=nothing",
            404,
            "have no samples of that cgroup, process or thread",
        ),
        ("from=yesterday", 400, "from: \"yesterday\" is not a time"),
        ("from=now&until=now-5m", 400, "is not before until"),
        ("from=1700000000000", 400, "milliseconds"),
        ("seconds=601", 400, "at most 600"),
        ("seconds=1&from=now-1m", 400, "not both"),
        ("by=core", 400, "process, thread"),
    ] {
        let answer = agent.get(&format!("/profiles/cpu?{query}"), &[]);
        let body = text(&answer.body);
        assert!(
            answer.status == status && body.contains(cause),
            "{query}: {body}"
        );
    }
}
