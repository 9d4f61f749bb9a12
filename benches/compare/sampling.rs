//! What sampling, naming and replaying cost.

use std::cell::Cell;

use rustix::process::Signal;

use crate::support::capture::Capture;
use crate::support::*;
use crate::{at_most, in_turns, show};

/// The CPU seconds of a command and its children.
pub fn cost(script: &str) -> f64 {
    let meter = Cgroup::new();
    meter.run(&["sh", "-ec", script]);
    meter.cpu_seconds()
}

/// A generated recording.
pub struct SpeRecording {
    path: String,
    _folder: tempfile::TempDir,
}

impl SpeRecording {
    pub fn new(records: usize) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("perf.data").display().to_string();
        let capture = Capture {
            records,
            program: work(),
            context_packets: true,
            ..Capture::default()
        };
        capture.write(path.as_ref());
        let replayed = replay(&[&path]).get("session_samples_total", &[]);
        assert_eq!(replayed, records as f64);
        Self {
            path,
            _folder: folder,
        }
    }

    pub fn replay_seconds(&self) -> f64 {
        cost(&format!("{} replay {} >/dev/null", binary(), self.path))
    }

    pub fn replay_mebibytes(&self) -> f64 {
        let command = format!("env time -f %M {} replay {}", binary(), self.path);
        let kibibytes = shell(&format!("{command} 2>&1 >/dev/null | tail -n 1"));
        figure(&kibibytes, "") / 1024.0
    }
}

pub fn spe_replay() {
    let recording = SpeRecording::new(4_000_000);
    let report = format!(
        "perf report -f -i {} --itrace=M --sort sym --stdio >/dev/null 2>&1",
        recording.path
    );
    let [ours, perf] = in_turns(5, [&|| recording.replay_seconds(), &|| cost(&report)]);
    show("4 million SPE records: replay", ours, "s of CPU");
    show("perf report --itrace=M --sort sym", perf, "s of CPU");
    at_most("replay / perf", ours / perf, "", 1.0 / 20.0);
    at_most("peak memory", recording.replay_mebibytes(), "MiB", 48.0);
}

/// One run, ended by a pause. Returns the agent's CPU seconds from its start, and its last series.
pub fn one_run(session: &str, work: impl FnOnce()) -> (f64, Metrics, Agent) {
    let agent = Agent::traced(&format!(
        "limits: {{overhead: 100%}}\ncounters: []\nsessions: [{{name: one, duration: 1h, every: 1h, {session}}}]"
    ));
    work();
    agent.process.signal(Signal::USR1);
    let metrics = agent.scrape_until("the run", |metrics| metrics.runs("one") == 1.0);
    (
        metrics.get("process_cpu_seconds_total", &[]),
        metrics,
        agent,
    )
}

pub fn stacks() {
    stacks_for(30, 3);
    // Here the agent's start, with its reading of kallsyms, weighs as much as all the samples.
    stacks_for(10, 1);
}

fn stacks_for(seconds: u64, rounds: usize) {
    let (folder, lost) = (folder(), Cell::new(0.0));
    let path = folder.path().join("perf.data").display().to_string();
    let _busy = [(); 2].map(|()| Process::start(&[&work(), "shares", "600"]));
    let ours = || {
        let (used, metrics, _) = one_run(
            "event: cpu-clock, frequency: 9999, stacks: true, unwind: frame-pointers",
            || pause(1000 * seconds),
        );
        lost.set(lost.get() + metrics.dropped("lost_records") + metrics.dropped("lost_samples"));
        used / metrics.get("session_samples_total", &[]) * 1e6
    };
    let perf = || {
        let used = cost(&format!(
            "perf record -N -q -a -g -e cpu-clock -F 9999 -o {path} sleep {seconds}; perf report -f -i {path} --stdio >/dev/null 2>&1"
        ));
        used / replay(&[&path]).get("session_samples_total", &[]) * 1e6
    };
    let [ours, perf] = in_turns(rounds, [&ours, &perf]);
    show(
        &format!("{seconds} s at 9,999 Hz with stacks: agent, from its start"),
        ours,
        "µs a sample",
    );
    show("perf record -g and perf report", perf, "µs a sample");
    at_most("agent / perf", ours / perf, "", 1.0 / 8.0);
    at_most("samples lost", lost.get(), "", 0.0);
}

pub fn many_binaries() {
    let (top, folder) = (Cgroup::new(), folder());
    // Two thousand functions more make each table worth evicting.
    let functions: String = (0..2000)
        .map(|index| format!("void a_function_with_a_name_of_usual_length_{index}(void) {{}}\n"))
        .collect();
    let (source, place) = (
        write(folder.path().join("more.c"), functions),
        folder.path().display().to_string(),
    );
    shell(&format!(
        "cc -O1 -o {place}/first {source} {}",
        repository("tests/fixtures/work.c").display()
    ));
    let agent = Agent::start(&format!(
        "cgroups: {{include: '{}'}}\ncounters: []\nsessions: [{{kind: cpu, frequency: 999, duration: 2s, every: 2s}}]",
        top.path
    ));
    let mut named: f64 = 1.0;
    for batch in 0..10 {
        top.run(&[
            "sh",
            "-ec",
            &format!("cd {place}; for i in $(seq 200); do cp first b{batch}-$i; ./b{batch}-$i spin 0.008; done"),
        ]);
        named = named.min(
            agent
                .scrape()
                .all("session_named_ratio", &[])
                .first()
                .map_or(1.0, |sample| sample.value),
        );
    }
    at_most(
        "symbol tables after 2,000 binaries",
        agent.after_run("cpu").get("symbol_memory_bytes", &[]) / 1048576.0,
        "MiB",
        24.0,
    );
    show(
        "the agent's peak memory",
        agent.process.mebibytes("VmHWM"),
        "MiB",
    );
    show("the least share of samples that were named", named, "");
}

pub fn cost_of_each_kind() {
    let folder = folder();
    let place = folder.path().display().to_string();
    shell(&format!("mkfifo {place}/a {place}/b"));
    let relay = format!(
        "taskset -c 0 {0} ping 100000 0<>{place}/a 1<>{place}/b 2>/dev/null & taskset -c 0 {0} pong 100000 0<>{place}/b 1<>{place}/a 2>/dev/null; wait",
        work()
    );
    let bare = in_turns(3, [&|| cost(&relay)])[0];
    for (kind, event) in [
        ("runqueue", "wait"),
        ("syscall", "call"),
        ("offcpu, symbols: none", "sleep"),
        ("offcpu", "sleep"),
    ] {
        let traced = Cell::new(0.0);
        let (seconds, metrics, _) = one_run(&format!("kind: {kind}"), || traced.set(cost(&relay)));
        let events = metrics.get("session_samples_total", &[]);
        let added = format!(
            "µs a {event} in the agent, {:.2} in the kernel, {} records lost",
            (traced.get() - bare) / events * 1e6,
            metrics.dropped("lost_records")
        );
        show(kind, seconds / events * 1e6, &added);
    }
    let slices = folder.path().join("slices");
    let record = |index: u64| {
        records::bytes(&std::array::from_fn::<_, 38, _>(|word| {
            [(0, 0xABAB_ABAB), (22, index % 500), (24, 0x11), (25, 9)]
                .iter()
                .find(|pair| pair.0 == word)
                .map_or(0, |pair| pair.1)
        }))
    };
    write(
        slices.join("tscpu.data.0.slice_0"),
        (0..500_000).flat_map(record).collect::<Vec<_>>(),
    );
    show(
        "tscpu",
        cost(&format!(
            "{} replay {} >/dev/null",
            binary(),
            slices.display()
        )) / 0.5,
        "µs a record",
    );
    show(
        "branch",
        branch_cost(),
        "µs a sample of 32 branches, on a fake kernel",
    );
}

fn branch_cost() -> f64 {
    let (tree, machine) = (
        fake::Tree::x86("0", "GenuineIntel", 6, 0x8f),
        fake::Machine::new(4, |_| 100.0),
    );
    tree.pmu("cpu", 4, "", fake::INTEL_CORE, "")
        .thread(10, 10, "/a", &work());
    let agent = tree.agent(
        &machine,
        "counters: []\nsessions: [{kind: branch, period: 1000, duration: 1s, every: 1s}]",
    );
    let (event, start) = (
        machine.events(|event| event.attr.period > 0).remove(0),
        fake::BASE + symbol(&work(), "alpha").0,
    );
    let before = crate::fleet::agent_cpu_seconds();
    for sample in 0..50_000 {
        let branches = (0..32)
            .map(|index| [start + (sample * 7 + index) % 400, start, 2])
            .collect();
        event.write(
            &records::Fields {
                pid: 10,
                tid: 10,
                branches,
                ..event.fields()
            }
            .sample(&event.attr),
        );
        pause(u64::from(sample % 10 == 0));
    }
    // Time for the last run to end and be named. Asking for it again and again would cost more than the samples.
    pause(2500);
    let used = crate::fleet::agent_cpu_seconds() - before;
    let samples = agent.scrape().get("session_samples_total", &[]);
    used / samples * 1e6
}
