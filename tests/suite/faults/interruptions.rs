//! The agent, its workloads and its receivers are stopped, resumed and killed in the middle of runs.

use std::os::unix::fs::FileExt;

use pmuscope::host::Host;
use rustix::process::Signal;

use super::GROUPS;
use crate::support::runtimes::Service;
use crate::support::*;
use crate::{config, session};

const CALLS: &str = "function_latency_seconds_count";

fn every_kind(top: &Cgroup) -> String {
    let probed = format!("cgroups: '{}/*', functions: 'shop::checkout'", top.path);
    let sessions = [
        session("cpu", "event: cpu-clock, stacks: true"),
        session("runqueue", ""),
        session("syscall", ""),
        session("offcpu", ""),
        session("function", &probed),
    ];
    config(top, GROUPS, &sessions.join(", "))
}

/// The bytes of a program's code that differ from its file, as each probe does.
fn patched_bytes(process: &Process, program: &str) -> usize {
    let mappings = Host::under("/".as_ref()).mappings(process.pid()).unwrap();
    let code = mappings.iter().find(|one| one.path.as_os_str() == program);
    let code = code.unwrap();
    let mut in_memory = vec![0; (code.end - code.start) as usize];
    let memory = std::fs::File::open(format!("/proc/{}/mem", process.pid())).unwrap();
    memory.read_exact_at(&mut in_memory, code.start).unwrap();
    let in_file = std::fs::read(program).unwrap();
    let pairs = in_memory.iter().zip(&in_file[code.offset as usize..]);
    pairs.filter(|(now, original)| now != original).count()
}

#[track_caller]
fn assert_goes_on(cgroup: &Cgroup) {
    let before = cgroup.cpu_seconds();
    until("the workload to run", || {
        cgroup.cpu_seconds() > before + 0.005
    });
}

#[test]
fn a_stopped_agent_holds_up_no_workload_and_a_killed_one_leaves_no_probe_or_file() {
    need!("root", "unshare", "c++", "python3");
    let top = Cgroup::new();
    let (native, python) = (top.child("native"), top.child("python"));
    // Other tests probe the shared build.
    let files = folder();
    let program = files.path().join("shop").display().to_string();
    run(&["cp", &shop(), &program]);
    let probed = native.start(&[&program, "checkout"]);
    let _read = python.start(&Service::python().words(&["split"]));
    for signal in [Signal::KILL, Signal::TERM] {
        let scratch = folder();
        let place = scratch.path().display().to_string();
        let mut agent = Launch {
            config: &every_kind(&top),
            prefix: &[Launch::TRACEFS, &["env", "-C", &place]].concat(),
            variables: &[("TMPDIR", &place), ("HOME", &place)],
            ..Launch::default()
        }
        .start();
        agent.scrape_until("both workloads to be seen", |metrics| {
            metrics.sum(CALLS, &[]) > 0.0
                && metrics.has("hot_function_samples", &[("function", "Shop.heavy")])
        });
        agent.process.signal(Signal::STOP);
        assert!(patched_bytes(&probed, &program) > 0);
        assert_goes_on(&native);
        assert_goes_on(&python);

        agent.process.signal(signal);
        agent.process.signal(Signal::CONT);
        agent.process.0.wait().unwrap();
        until("the probes to go", || patched_bytes(&probed, &program) == 0);
        assert_goes_on(&native);
        assert_goes_on(&python);
        assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_workload_that_is_stopped_frozen_and_killed_has_only_the_time_that_it_ran_or_waited() {
    need!("root", "unshare", "nice");
    with_every_switch(|| {
        let (_alone, top) = (alone(), Cgroup::new());
        let job = top.child("job");
        let agent = Agent::traced(&every_kind(&top));
        agent.after_run("cpu");
        let spinner = job.start(&["nice", "-n", "-20", &work(), "spin", "60"]);
        let freeze = |state| std::fs::write(job.folder.join("cgroup.freeze"), state).unwrap();
        pause(700);
        spinner.signal(Signal::STOP);
        pause(2000);
        spinner.signal(Signal::CONT);
        pause(700);
        freeze("1");
        pause(2000);
        freeze("0");
        pause(700);
        drop(spinner);

        agent.after_run("runqueue");
        let metrics = agent.after_run("cpu");
        let clock = [job.label(), ("event", "cpu-clock")];
        let counted = metrics.get("cgroup_events_total", &clock) / 1e9;
        job.assert_clock_near("counted", counted, 0.05);
        let sampled = metrics.sum("function_cpu_seconds_total", &[job.label()]);
        job.assert_clock_near("sampled", sampled, 0.15);
        let waited = metrics.sum("runqueue_latency_seconds_sum", &[job.label()]);
        assert!(waited < 1.0, "a stop read as {waited} s on the run queue");
    });
}

#[test]
fn calls_that_the_agent_slept_through_are_timed_truly_or_not_at_all() {
    need!("root", "unshare", "c++", "nice");
    let (_alone, top) = (alone(), Cgroup::new());
    let job = top.child("job");
    let _process = job.start(&["nice", "-n", "-20", &shop(), "checkout"]);
    let agent = Agent::traced(&every_kind(&top));
    let before = agent.scrape_until("calls", |metrics| metrics.sum(CALLS, &[]) > 0.0);
    agent.process.signal(Signal::STOP);
    pause(4000);
    agent.process.signal(Signal::CONT);

    agent.after_run("syscall");
    let metrics = agent.after_run("function");
    assert!(metrics.sum(CALLS, &[]) > before.sum(CALLS, &[]));
    for family in ["function", "syscall", "runqueue"] {
        let buckets = format!("{family}_latency_seconds_bucket");
        let up_to = |bound| metrics.sum(&buckets, &[job.label(), ("le", bound)]);
        assert!(up_to("+Inf") > 0.0);
        assert_eq!(up_to("1.048576"), up_to("+Inf"), "{family}");
    }
}

#[test]
fn a_real_collector_that_is_stopped_killed_and_started_again_ends_with_the_true_total() {
    need!("root", "otelcol");
    let (top, folder) = (Cgroup::new(), folder());
    let job = top.child("job");
    let store = Collector::start(&[]);
    let port = free_port();
    let pipeline = format!(
        "receivers: {{otlp: {{protocols: {{grpc: {{endpoint: '127.0.0.1:{port}'}}}}}}}}
exporters: {{otlp_http: {{endpoint: '{}'}}}}
service: {{telemetry: {{metrics: {{level: none}}}}, pipelines: {{metrics: {{receivers: [otlp], exporters: [otlp_http]}}}}}}",
        store.url
    );
    let file = write(folder.path().join("collector.yaml"), pipeline);
    let start_collector = || Process::quiet(&["otelcol", "--config", &file]);
    let collector = start_collector();
    let agent = Agent::start(&format!(
        "{}otlp: {{endpoint: 'http://127.0.0.1:{port}', protocol: grpc, interval: 1s, timeout: 1s}}",
        config(&top, GROUPS, "")
    ));
    let work_through_an_outage = || {
        let failed = agent.fresh().dropped("failed_pushes");
        job.run(&[&work(), "spin", "0.2"]);
        agent.scrape_until("a push to fail", |metrics| {
            metrics.dropped("failed_pushes") > failed
        });
    };
    let assert_the_store_catches_up = || {
        let clock = [job.label(), ("event", "cpu-clock")];
        let total = agent.fresh().get("cgroup_events_total", &clock);
        until("the total to arrive", || {
            let taken = store.taken();
            let points = taken.all("cgroup_events_total", &clock);
            assert!(points.iter().all(|point| point.value <= total));
            points.last().is_some_and(|point| point.value == total)
        });
        agent.scrape_until("the push to be well", |metrics| {
            metrics.state("[otlp]") == "ok"
        });
    };
    store.wait_for(1);

    collector.signal(Signal::STOP);
    work_through_an_outage();
    collector.signal(Signal::CONT);
    assert_the_store_catches_up();

    drop(collector);
    work_through_an_outage();
    let _collector = start_collector();
    assert_the_store_catches_up();
}
