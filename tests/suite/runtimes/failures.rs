//! What an operator sees of a runtime that cannot be read, or that is not to be.

use super::*;

const SESSION: &str =
    "{name: s, event: cpu-clock, stacks: true, duration: 1s, every: 1s, cpu_budget: 100%}";

#[test]
fn an_unknown_version_keeps_its_native_stack_and_shows_with_its_cause_until_it_ends() {
    need!("root", "unshare");
    let program = build(
        "future",
        "runtimes/future.c",
        r#"cc -O1 -rdynamic -o "$out" "$in""#,
    );
    let rig = rig();
    let cgroup = rig.top.child("future");
    let process = cgroup.start(&[&program]);
    rig.stacks_once(&cgroup, |stacks| {
        stacks.share(|stack| stack.calls("main", "_PyEval_EvalFrameDefault")) > 0.5
    });
    let labels = [
        ("runtime", "python"),
        ("version", "3.99"),
        ("state", "unsupported"),
    ];
    rig.agent.scrape_until("the process", |metrics| {
        metrics.sum("runtime_processes", &labels) == 1.0
    });
    let cause = format!(
        "process {}: CPython 3.99 is not a known version",
        process.pid()
    );
    assert!(rig.agent.problems().contains(&cause));
    assert!(pmuscope(&["doctor"]).1.contains(&cause));
    drop(process);
    rig.agent.scrape_until("its end", |metrics| {
        !metrics.has("runtime_processes", &labels)
    });
}

#[test]
fn a_missing_capability_shows_with_its_remedy() {
    need!("root", "setpriv", "python3");
    let top = Cgroup::new();
    let busy = [
        "setpriv",
        "--reuid=65534",
        "/usr/bin/python3",
        "-c",
        "while True: pass",
    ];
    let _process = top.start(&busy);
    let prefix = ["setpriv", "--bounding-set=-sys_ptrace"];
    let agent = Launch {
        config: &crate::config(&top, "", SESSION),
        prefix: &prefix,
        ..Launch::default()
    }
    .start();
    let denied = [("runtime", "python"), ("state", "denied")];
    agent.scrape_until("the process", |metrics| {
        metrics.has("runtime_processes", &denied)
    });
    let remedy = "grant CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";
    assert!(agent.problems().contains(remedy));
    assert!(run(&[&prefix[..], &[&binary(), "doctor"]].concat()).contains(remedy));
}

#[test]
fn with_no_languages_no_memory_is_open_and_a_reload_turns_them_on_and_off() {
    need!("root", "python3");
    let (top, service) = (Cgroup::new(), Service::python());
    let job = top.child("job");
    let _process = job.start(&service.words(&["split"]));
    let config = |languages| {
        format!(
            "languages: {languages}\n{}",
            crate::config(&top, "", SESSION)
        )
    };
    let agent = Agent::start(&config("[]"));
    let has_memory_open =
        || shell(&format!("ls -l /proc/{}/fd || true", agent.process.pid())).contains("/mem\n");
    let has_python =
        |metrics: &Metrics| metrics.has("hot_function_samples", &[("module", "[python]")]);

    let metrics = agent.after_run("s");
    assert!(metrics.has("hot_function_samples", &[job.label()]));
    assert!(!has_python(&metrics) && !metrics.has("runtime_processes", &[]) && !has_memory_open());

    agent.reload(&config("Java, python"));
    agent.scrape_until("Python's functions", has_python);
    assert!(has_memory_open());

    agent.reload(&config("[]"));
    agent.scrape_until("their end", |metrics| !has_python(metrics));
    assert!(!has_memory_open());
}
