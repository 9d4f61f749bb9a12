//! `function` sessions, on the real kernel.

use std::net::TcpStream;

use crate::support::ping_pong::writes;
use crate::support::*;
use crate::{config, session};

const LATENCY: &str = "function_latency_seconds";

fn timing(top: &Cgroup, functions: &str) -> String {
    let keys = format!("cgroups: '{}/*', functions: [{functions}]", top.path);
    config(top, "", &session("function", &keys))
}

/// The calls of a function so far, and their mean in milliseconds.
fn calls(metrics: &Metrics, function: &str) -> (f64, f64) {
    let sum = |part: &str| metrics.sum(&format!("{LATENCY}_{part}"), &[("function", function)]);
    (sum("count"), 1e3 * sum("sum") / sum("count"))
}

/// The share of a function's calls that took between 4.1 and 16.4 ms.
fn share_near_5_ms(metrics: &Metrics, function: &str) -> f64 {
    let up_to = |bound| {
        metrics.sum(
            &format!("{LATENCY}_bucket"),
            &[("function", function), ("le", bound)],
        )
    };
    assert_eq!(up_to("0.004096"), 0.0);
    up_to("0.016384") / calls(metrics, function).0
}

#[track_caller]
fn after_calls(agent: &Agent, function: &str, count: f64) -> Metrics {
    agent.scrape_until(function, |metrics| calls(metrics, function).0 >= count)
}

#[test]
fn a_5_ms_function_that_throws_reads_5_to_6_ms_and_its_program_lives_through_forks_and_restarts() {
    need!("root", "c++", "nice");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let start = |mode| job.start(&["nice", "-n", "-20", &shop(), mode]);
    let mut process = start("checkout");
    let agent = Agent::start(&timing(&top, "'shop::checkout'").replace("overhead: 100%", ""));
    let metrics = after_calls(&agent, "shop::checkout(int)", 400.0);
    let (count, mean) = calls(&metrics, "shop::checkout(int)");
    assert!((5.0..6.0).contains(&mean), "{mean}");
    assert_near(
        "the throws",
        metrics.dropped("unfinished_pairs"),
        count / 9.0,
        0.1,
    );
    assert_eq!(
        (
            metrics.state("function").as_str(),
            process.0.try_wait().unwrap()
        ),
        ("ok", None)
    );

    drop(process);
    let mut family = start("family");
    let metrics = after_calls(&agent, "shop::checkout(int)", count + 600.0);
    assert!(share_near_5_ms(&metrics, "shop::checkout(int)") > 0.9);
    drop(agent);
    pause(100);
    assert_eq!(family.0.try_wait().unwrap(), None);
}

#[test]
fn recursion_is_timed_at_each_level_and_a_tail_call_is_a_counted_miss() {
    need!("root", "c++", "nice");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let _process = job.start(&["nice", "-n", "-20", &shop(), "shapes"]);
    let agent = Agent::start(&timing(&top, "'shop::d*'"));
    let metrics = after_calls(&agent, "shop::dispatch(int)", 60.0);
    let (descents, mean) = calls(&metrics, "shop::descend(int)");
    assert!((4.0..5.5).contains(&mean), "{mean}");
    let (dispatches, mean) = calls(&metrics, "shop::dispatch(int)");
    assert!((1.0..3.0).contains(&mean), "{mean}");
    assert_near("the calls", descents, 6.0 * dispatches, 0.1);
    assert_near(
        "the tail calls",
        metrics.dropped("unfinished_pairs"),
        dispatches,
        0.1,
    );
}

#[test]
fn a_function_without_a_return_is_timed_through_its_tail_calls_and_takes_no_other_callers_time() {
    need!("root", "c++", "nice");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let _process = job.start(&["nice", "-n", "-20", &shop(), "tails"]);
    let agent = Agent::start(&timing(
        &top,
        "'shop::submit', 'shop::relay', 'shop::charge'",
    ));
    let metrics = after_calls(&agent, "shop::submit(int)", 60.0);
    let (orders, mean) = calls(&metrics, "shop::submit(int)");
    assert!((5.0..7.0).contains(&mean), "{mean}");
    for (function, calls_an_order) in [("shop::relay(int)", 1.0), ("shop::charge(int)", 3.0)] {
        let (count, mean) = calls(&metrics, function);
        assert!((3.0..5.0).contains(&mean), "{function}: {mean}");
        assert_near(function, count, calls_an_order * orders, 0.1);
    }
    let misses = metrics.dropped("unfinished_pairs");
    assert_near("the throws, through all three", misses, 3.0 * orders, 0.1);
}

#[test]
fn a_command_of_redis_takes_as_long_as_redis_says() {
    need!("root", "redis-server");
    let (_alone, top) = (alone(), Cgroup::new());
    let (job, port) = (top.child("job"), free_port());
    let server = format!("exec redis-server --bind 127.0.0.1 --port {port} --save '' >/dev/null");
    let _server = job.start(&["sh", "-c", &server]);
    until("redis", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let ask = |command: &str| shell(&format!("redis-cli -p {port} {command}"));
    ask("eval 'for key = 1, 50000 do redis.call(\"set\", key, 1) end' 0");
    // In Debian's build it ends in a chain of tail calls.
    let agent = Agent::start(&timing(&top, "keysCommand"));
    agent.scrape_until("the probes", |metrics| {
        ask("keys absent");
        calls(metrics, "keysCommand").0 > 0.0
    });
    agent.after_run("function");
    let (count, mean) = calls(&agent.after_run("function"), "keysCommand");
    ask("config resetstat");
    ask("-r 50 keys absent");
    let metrics = after_calls(&agent, "keysCommand", count + 50.0);
    let (later_count, later_mean) = calls(&metrics, "keysCommand");
    assert_eq!(later_count, count + 50.0);
    let stats = ask("info commandstats").replace(',', " ");
    let microseconds = figure(&stats, "cmdstat_keys:calls=50 usec=");
    let milliseconds = later_count * later_mean - count * mean;
    assert_near("their time", 1e3 * milliseconds, microseconds, 0.1);
}

#[test]
fn go_and_rust_functions_are_timed_and_so_is_one_in_a_container() {
    need!("root", "go", "rustc", "unshare", "c++");
    let (_alone, top, folder) = (alone(), Cgroup::new(), folder());
    let go = build(
        "shop-go",
        "shop.go",
        r#"GOCACHE="${out%/*/*}/go-cache" go build -ldflags=-s -o "$out" "$in""#,
    );
    let source = "#[inline(never)] fn checkout() -> u32 { std::thread::sleep(std::time::Duration::from_millis(5)); std::process::id() / 2 }
                  fn main() { while checkout() > 0 {} }";
    let rust = write(folder.path().join("store.rs"), source);
    shell(&format!("rustc -O -o {rust}.out {rust}"));
    // Its program is on a file system that only it has mounted.
    let place = folder.path().join("hidden").display().to_string();
    let hidden = format!(
        "mkdir {place}; mount -t tmpfs none {place}; cp {} {place}; exec {place}/shop checkout",
        shop()
    );
    let job = top.child("job");
    let mut processes = [
        job.start(&[&go]),
        job.start(&[&format!("{rust}.out")]),
        job.start(&[
            "unshare",
            "--mount",
            "--pid",
            "--fork",
            "--kill-child",
            "sh",
            "-ec",
            &hidden,
        ]),
    ];
    let agent = Agent::start(&timing(&top, "main.checkout, '*::checkout'"));
    for function in ["main.checkout", "store::checkout", "shop::checkout(int)"] {
        let share = share_near_5_ms(&after_calls(&agent, function, 300.0), function);
        assert!(share > 0.9, "{function}: {share}");
    }
    assert!(
        processes
            .iter_mut()
            .all(|process| process.0.try_wait().unwrap().is_none())
    );
}

#[test]
fn naming_malloc_times_a_few_calls_and_then_rests_with_no_probe_open() {
    need!("root", "c++");
    let top = Cgroup::new();
    let job = top.child("job");
    let process = job.start(&[&shop(), "malloc"]);
    let agent = Agent::start(&timing(&top, "malloc").replace("overhead: 100%", ""));
    after_calls(&agent, "malloc", 100.0);
    agent.scrape_until("a rest", |metrics| {
        metrics.sum("resting_cpus", &[]) > 0.0 && agent.process.perf_descriptors() == 0
    });
    let (before, timed) = (writes(&process), calls(&agent.fresh(), "malloc").0);
    pause(5000);
    let timed = calls(&agent.fresh(), "malloc").0 - timed;
    assert!(
        timed < 0.01 * 10_000.0 * (writes(&process) - before),
        "{timed}"
    );
}

#[test]
fn no_match_too_many_matches_and_a_missing_capability_each_have_a_state_and_a_remedy() {
    need!("root", "c++", "setpriv");
    let top = Cgroup::new();
    let agent = Agent::start(&timing(&top, "absent"));
    let expect = |agent: &Agent, state: &str, words: &str| {
        agent.scrape_until(words, |metrics| {
            metrics.state("function") == state && agent.problems().contains(words)
        });
    };
    expect(&agent, "degraded", "no running process matches");
    let job = top.child("job");
    let _process = job.start(&[&shop(), "checkout"]);
    expect(&agent, "failed", "no function that can be timed matches");
    agent.reload(&timing(&top, "'*'"));
    expect(&agent, "failed", "narrow `functions`");
    agent.reload(&timing(&top, "'shop::checkout', _start"));
    expect(&agent, "degraded", "_start cannot be timed");
    agent.reload(&timing(&top, "'shop::checkout', 'shop::chekout'"));
    expect(&agent, "degraded", "matches shop::chekout");
    assert!(!agent.problems().contains("matches shop::checkout"));
    let _forwarding = job.start(&[&shop(), "forwarded"]);
    agent.reload(&timing(&top, "'shop::checkout', 'shop::dispatch'"));
    expect(&agent, "degraded", "most calls of shop::dispatch(int)");
    assert!(!agent.problems().contains("most calls of shop::checkout"));
    let unprivileged = Launch {
        config: &timing(&top, "main"),
        prefix: &["setpriv", "--bounding-set=-sys_admin,-perfmon"],
        ..Launch::default()
    };
    expect(&unprivileged.start(), "denied", "grant CAP_SYS_ADMIN");
}
