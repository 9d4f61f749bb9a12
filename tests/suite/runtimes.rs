//! The functions of real language runtimes, on the real kernel. This file has what is asked of all of them.

mod failures;
mod java;
mod locks;
mod node;
mod python;

use crate::stacks::Rig;
use crate::support::runtimes::Service;
use crate::support::stacks::Stacks;
use crate::support::*;

/// Runs a command in pid and mount namespaces of its own.
const CONTAINED: [&str; 4] = ["unshare", "--pid", "--kill-child", "--mount-proc"];

fn rig() -> Rig {
    Rig::of("event: cpu-clock, frequency: 199, stacks: true")
}

/// Waits until some processes have been in a function, and then samples them in a cgroup that has none of their start.
#[track_caller]
fn once_warm(rig: &Rig, start: &Cgroup, function: &str, samples: f64) -> (Cgroup, Stacks) {
    rig.stacks_once(start, |stacks| stacks.with(function).weight() >= 100.0);
    let name = start.folder.file_name().unwrap().display();
    let warm = rig.top.child(&format!("{name}-warm"));
    let processes = std::fs::read_to_string(start.folder.join("cgroup.procs")).unwrap();
    for pid in processes.lines() {
        // A child may have ended.
        let _ = std::fs::write(warm.folder.join("cgroup.procs"), pid);
    }
    let stacks = rig.stacks_once(&warm, |stacks| stacks.weight() >= samples);
    (warm, stacks)
}

#[track_caller]
fn warm_stacks(rig: &Rig, name: &str, words: &[&str], function: &str, samples: f64) -> Stacks {
    let start = rig.top.child(name);
    let _process = start.start(words);
    once_warm(rig, &start, function, samples).1
}

#[track_caller]
fn assert_split(service: &Service, stacks: &Stacks) {
    for (function, expected) in [(service.heavy, 0.75), (service.light, 0.25)] {
        let share = stacks.share(|stack| stack.calls(service.caller, function));
        assert!(
            (share - expected).abs() <= 0.07,
            "{function} has {share}: {stacks:?}"
        );
    }
    // The built-ins of a stripped Node.js have no names.
    let is_stripped =
        service.runtime == "node" && std::env::var_os("PMUSCOPE_STRIPPED_NODE").is_some();
    let named = stacks.share(|stack| stack.is_whole() && (is_stripped || !stack.has("[unknown]")));
    assert!(named >= 0.95, "{named} are whole and named: {stacks:?}");
}

/// The service is in a container, and is there before the agent.
fn splits_its_time_75_to_25(service: &Service) {
    let before = Cgroup::new();
    let process = before.start(&[&CONTAINED[..], &service.words(&["split"])].concat());
    until("the service to be at work", || before.cpu_seconds() > 1.0);
    let rig = rig();
    let start = rig.top.child("service");
    for pid in std::fs::read_to_string(before.folder.join("cgroup.procs"))
        .unwrap()
        .lines()
    {
        write(start.folder.join("cgroup.procs"), pid);
    }
    let (warm, stacks) = once_warm(&rig, &start, service.heavy, 700.0);
    assert_split(service, &stacks);

    let metrics = rig.agent.after_run("s");
    let module = format!("[{}]", service.runtime);
    let heavy = [
        warm.label(),
        ("function", service.heavy),
        ("module", &module),
    ];
    assert!(metrics.get("hot_function_share_ratio", &heavy) > 0.6);
    assert!(metrics.get("function_cpu_seconds_total", &heavy) > 1.0);
    let working = [("runtime", service.runtime), ("state", "ok")];
    assert!(metrics.sum("runtime_processes", &working) >= 1.0);

    let url = format!(
        "http://{}/profiles/s?cgroup={}",
        rig.agent.address(),
        warm.path
    );
    let lines = shell(&format!(
        "PPROF_TMPDIR={} pprof -symbolize=none -top -cum -lines '{url}' 2>/dev/null",
        folder().path().display()
    ));
    for (function, comment) in [
        (service.heavy, "heavy"),
        (service.light, "light"),
        (service.caller, "calls heavy"),
    ] {
        let hottest = lines
            .lines()
            .find(|line| line.contains(&format!(" {function} ")));
        let place = format!("{}:{}", service.source, service.line_marked(comment));
        assert!(
            hottest.is_some_and(|line| line.ends_with(&place)),
            "{place} in {lines}"
        );
    }
    drop(process);
}

fn waits_in(service: &Service, function: &str) {
    let rig = Rig::of("kind: offcpu");
    let words = service.words(&["wait"]);
    let cgroup = rig.top.child("service");
    let _process = cgroup.start(&words);
    let second = 1e9;
    rig.stacks_once(&cgroup, |stacks| stacks.with(function).weight() >= second);
    let module = format!("[{}]", service.runtime);
    rig.agent
        .scrape_until("the function among the hottest", |metrics| {
            metrics.has(
                "hot_function_share_ratio",
                &[cgroup.label(), ("module", &module)],
            )
        });
}

/// `churn` calls `plugin_N` from `even` or `odd`, as N is, and then frees it. The next often gets its memory.
fn lends_no_freed_name(service: &Service, even: &str, odd: &str) {
    // The first samples are read late, and the run lasts until the agent has seen memory reused.
    let rig = Rig::with_runs_of("5s", "event: cpu-clock, frequency: 199, stacks: true");
    let cgroup = rig.top.child("service");
    let _process = cgroup.start(&service.words(&["churn"]));
    let number = |frame: &String| frame.rsplit_once("plugin_")?.1.parse::<u32>().ok();
    let plugins = |stacks: &Stacks| {
        let numbers = stacks
            .0
            .iter()
            .filter_map(|stack| stack.frames.iter().find_map(number));
        std::collections::BTreeSet::from_iter(numbers).len()
    };
    let is_in_plugin =
        |stack: &stacks::Stack| stack.frames.iter().any(|frame| number(frame).is_some());
    let stacks = rig.stacks_once(&cgroup, |stacks| {
        plugins(stacks) >= 60 && stacks.with(odd).share(is_in_plugin) > 0.4
    });
    for stack in &stacks.0 {
        if let Some(number) = stack.frames.iter().find_map(number) {
            let wrong_caller = if number % 2 == 0 { odd } else { even };
            assert!(!stack.has(wrong_caller), "{stack:?}");
        }
    }
}

/// Other samples go on being named, and the agent neither panics nor grows.
fn survives_corrupt_memory(service: &Service) {
    let rot = build(
        "rot.so",
        "runtimes/rot.c",
        r#"cc -O1 -shared -fPIC -Wl,-z,now -o "$out" "$in""#,
    );
    // What else runs on the machine is not to count in the agent's memory.
    let runtimes = "processes: [java, 'python*', 'node*', MainThread]";
    let rig = Rig::of(&format!(
        "event: cpu-clock, frequency: 499, stacks: true, {runtimes}"
    ));
    let victim = rig.top.child("victim");
    let script = format!("while :; do LD_PRELOAD={rot} \"$@\"; done >/dev/null 2>&1");
    let _process =
        victim.start(&[&["sh", "-c", &script, "sh"][..], &service.words(&["split"])].concat());
    rig.stacks_once(&victim, |stacks| {
        let rotting = stacks.with("rot");
        let is_named = rotting.with(service.caller).weight();
        is_named >= 20.0 && rotting.weight() - is_named >= 1000.0
    });
    let healthy = warm_stacks(
        &rig,
        "healthy",
        &service.words(&["split"]),
        service.heavy,
        100.0,
    );
    assert!(
        healthy.share(|stack| stack.has(service.caller)) > 0.8,
        "{healthy:?}"
    );
    assert!(!rig.agent.log().contains("panicked"), "{}", rig.agent.log());
    assert!(rig.agent.process.mebibytes("VmHWM") < 128.0);
}
