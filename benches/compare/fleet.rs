//! The default config, on this machine and on a made-up large one, and the cost of a scrape.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rustix::process::Signal;

use crate::support::fake::{BASE, Machine, NANOSECONDS_A_TICK, SPE, Tree, now};
use crate::support::records::{Fields, Spe};
use crate::support::*;
use crate::{at_most, in_turns, load, meter, populate, scrape_each, show, used, visit_all};

/// The default sessions, but `cpu` has only its kind's own defaults.
const PERIODIC_SESSIONS: &str =
    "sessions: [{kind: cpu}, {kind: memory}, {kind: runqueue, duration: 5s}]";

pub fn default_config() {
    let top = Cgroup::new();
    populate(&top, 100);
    let (config, busy) = (
        format!("cgroups: {{include: '{}/*'}}\n", top.path),
        [top.child("c0"), top.child("c1")],
    );
    let spinners = busy
        .each_ref()
        .map(|cgroup| cgroup.start(&[&work(), "shares", "600"]));
    let cost = |config: &str| {
        let agent = Agent::traced(config);
        let meter = meter(&agent.process);
        visit_all(&top);
        let cpu = load(&meter, || scrape_each(&agent, 15, 8));
        (cpu, agent.process.mebibytes("VmHWM"))
    };
    let (cpu, memory) = cost(&config);
    let work_done = "100 cgroups, both cores busy, over 2 minutes";
    at_most(work_done, cpu, "% of a core", 0.3);
    at_most("peak memory", memory, "MiB", 48.0);
    let (cpu, memory) = cost(&format!("{config}{PERIODIC_SESSIONS}"));
    show("with a periodic cpu session, no stacks", cpu, "% of a core");
    show("peak memory", memory, "MiB");
    drop(spinners);
    // A fixed job's time varies by a fifth on a shared machine, so the workload reports the time taken from it.
    let agent = Agent::traced(&config);
    let lost = |signal| {
        agent.process.signal(signal);
        pause(300);
        let jobs = [0, 1].map(|cpu| {
            busy[cpu].start(&["taskset", "-c", &cpu.to_string(), &work(), "gaps", "60"])
        });
        scrape_each(&agent, 15, 4);
        jobs.into_iter()
            .map(|job| figure(&job.finish(), ""))
            .sum::<f64>()
            / 2.0
    };
    let [paused, running] = in_turns(3, [&|| lost(Signal::USR1), &|| lost(Signal::USR2)]);
    show(
        "time taken from the workload while the agent is paused",
        paused,
        "%",
    );
    at_most(
        "and how much more while it runs",
        running - paused,
        "%",
        1.0,
    );
}

pub fn scrape() {
    let top = Cgroup::new();
    populate(&top, 2500);
    let events = "cpu-clock, cs, migrations, faults, minor-faults, major-faults, alignment-faults, emulation-faults";
    let config = format!(
        "limits: {{cgroups: 3000}}\ncgroups: {{include: '{}/*'}}\ncounters: [{{name: sched, events: [{events}]}}]\n",
        top.path
    );
    let agent = Agent::start(&format!("{config}sessions: []"));
    visit_all(&top);
    let meter = meter(&agent.process);
    show("series", agent.fresh().0.len() as f64, "");
    let cost = |encoding| {
        used(&meter, || {
            (0..10).for_each(|_| {
                _ = (
                    pause(300),
                    agent.get("/metrics", &[("accept-encoding", encoding)]),
                )
            })
        }) * 100.0
    };
    let text = write(agent.folder.path().join("metrics"), agent.text("/metrics"));
    let ten_times = format!("gzip -1 -c {} >/dev/null", [&*text; 10].join(" "));
    let [plain, gzip, peer] = in_turns(
        3,
        [&|| cost("identity"), &|| cost("gzip"), &|| {
            crate::sampling::cost(&ten_times) * 100.0
        }],
    );
    show("a scrape, with its reading", plain, "ms of CPU");
    show("with gzip", gzip, "ms of CPU");
    show("gzip -1 on the same text", peer, "ms of CPU");
    at_most("a scrape / gzip -1", plain / peer, "", 0.5);
    at_most("one with gzip / gzip -1", gzip / peer, "", 0.5);
    agent.reload(&format!(
        "{config}sessions: [{{kind: cpu, frequency: 999, duration: 2s, every: 2s}}]"
    ));
    let url = &agent.url;
    std::thread::scope(|threads| {
        (0..50).for_each(|_| {
            _ = threads
                .spawn(|| (0..40).for_each(|_| _ = Endpoint::new(url.clone()).text("/metrics")))
        })
    });
    let metrics = agent.after_run("cpu");
    at_most(
        &format!(
            "samples lost under 50 scrapers, of {}",
            metrics.get("session_samples_total", &[])
        ),
        metrics.dropped("lost_records"),
        "",
        0.0,
    );
}

/// The CPU seconds of this process's threads but the first, which plays the kernel.
pub fn agent_cpu_seconds() -> f64 {
    let seconds = |clock| {
        std::time::Duration::try_from(rustix::time::clock_gettime(clock))
            .unwrap()
            .as_secs_f64()
    };
    seconds(rustix::time::ClockId::ProcessCPUTime) - seconds(rustix::time::ClockId::ThreadCPUTime)
}

const SWITCH: &str = "name: sched_switch\nID: 1\nfield:pid_t prev_pid;offset:0;size:8;\nfield:long prev_state;offset:8;size:8;\nfield:pid_t next_pid;offset:16;size:8;";

/// 128 CPUs with SPE and tracefs, and 230 pods' containers. Returns their paths and ids.
fn large_tree(program: &str) -> (Tree, Vec<(String, u64)>) {
    let tree = Tree::arm(128, capture::MIDR);
    tree.spe(0, "0-127");
    for (id, name) in [
        (1, "sched_switch"),
        (2, "sched_wakeup"),
        (3, "sched_wakeup_new"),
    ] {
        let format = if id == 1 {
            SWITCH.into()
        } else {
            format!("name: {name}\nID: {id}\nfield:pid_t pid;offset:0;size:8;")
        };
        tree.file(
            &format!("sys/kernel/tracing/events/sched/{name}/id"),
            &id.to_string(),
        )
        .file(
            &format!("sys/kernel/tracing/events/sched/{name}/format"),
            &format,
        );
    }
    let container = |index: u32| {
        let id = format!("{index:012x}{}", "a".repeat(52));
        let path = format!(
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{index:032x}.slice/cri-containerd-{id}.scope"
        );
        tree.thread(100 + index, 100 + index, &path, program).file(
            &format!("links/service-{index}-7d9f-abcde_production_main-{id}.log"),
            "",
        );
        (path.clone(), tree.cgroup(&path))
    };
    let ids = (0..230).map(container).collect();
    (tree, ids)
}

pub fn large_node() {
    if std::env::var_os("PMUSCOPE_ALONE").is_none() {
        // In a process of its own, so that its memory is the agent's, and what the fake kernel took before.
        let own = std::env::current_exe().unwrap().display().to_string();
        return print!(
            "{}",
            run(&["env", "PMUSCOPE_ALONE=1", &own, "fleet"]).trim_start_matches("fleet\n")
        );
    }
    pmuscope::kernel::keep_heap_small();
    let table = shell(&format!(
        "nm {} | awk '$2 == \"t\" {{print $1}}' | head -n 3000",
        binary()
    ));
    let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
    let code: Vec<_> = table.lines().map(hex).collect();
    let ((tree, cgroups), machine, mut rng) = (
        large_tree(&binary()),
        Machine::new(6, |_| 100.0),
        fastrand::Rng::with_seed(1),
    );
    let own_memory = |line| figure(&std::fs::read_to_string("/proc/self/status").unwrap(), line);
    let fake_kernel_memory = own_memory("RssAnon:");
    let (ready, agent) = (AtomicBool::new(false), std::sync::OnceLock::new());
    let mut running: Vec<u64> = (1..=128).map(|cpu| 2 * cpu).collect();
    // Each CPU runs four containers in turn, and each container has its own few hot functions and a long tail.
    let mut play = |milliseconds: u64| {
        for event in machine.events(|event| event.attr.period > 0 && event.is_enabled()) {
            let mut pick = || {
                let index = (event.cpu.unwrap_or(0) * 7 + rng.u32(..4) * 61) % 230;
                let ip = BASE
                    + code[(index as usize * 13 + 500f64.powf(rng.f64()) as usize) % code.len()]
                    + 4 * rng.u64(..8);
                Fields {
                    pid: 100 + index,
                    tid: 100 + index,
                    cgroup: cgroups[index as usize].1,
                    ip,
                    ..event.fields()
                }
            };
            match (event.attr.pmu, event.attr.config[0]) {
                (SPE, _) => {
                    let load = |one: Fields| Spe {
                        pc: one.ip,
                        context: Some(one.tid),
                        ticks: now() / NANOSECONDS_A_TICK,
                        store: one.time.is_multiple_of(4),
                        source: Some([0, 0, 0, 8, 8, 9, 0xB, 0xD, 0xE][one.time as usize % 9]),
                        latency: (one.time % 400) as u16,
                        ..Spe::default()
                    };
                    event.trace(
                        &(0..milliseconds)
                            .flat_map(|_| load(pick()).times(1))
                            .collect::<Vec<_>>(),
                        0,
                    );
                }
                (0, _) => {
                    let samples = (milliseconds * event.attr.period).div_ceil(1000);
                    (0..samples).for_each(|_| event.write(&pick().sample(&event.attr)))
                }
                (2, 1) => (0..milliseconds / 10).for_each(|_| {
                    // Two threads take turns on each CPU, in whichever cgroup is picked.
                    let thread = &mut running[event.cpu.unwrap_or(0) as usize];
                    event.write(
                        &Fields {
                            raw: records::bytes(&[*thread, 0, *thread ^ 1]),
                            ..pick()
                        }
                        .sample(&event.attr),
                    );
                    *thread ^= 1;
                }),
                _ => (0..milliseconds.div_ceil(10)).for_each(|_| event.switch_from(pick().cgroup)),
            }
        }
    };
    std::thread::scope(|threads| {
        threads.spawn(|| {
            ready.store(
                agent
                    .set(parking_lot::Mutex::new(tree.agent(&machine, "")))
                    .is_ok(),
                Ordering::Relaxed,
            )
        });
        while !ready.load(Ordering::Relaxed) {
            play(1);
            pause(5);
        }
    });
    let (agent, start, before) = (
        agent.get().unwrap().lock(),
        Instant::now(),
        agent_cpu_seconds(),
    );
    let (mut seen, mut at_first, mut most) = (BTreeSet::new(), None, 0);
    for second in 1..=300 {
        while start.elapsed().as_secs() < second {
            play(100);
            pause(100 - start.elapsed().as_millis() as u64 % 100);
        }
        if second % 15 == 0 {
            cgroups.iter().for_each(|(path, _)| {
                _ = tree.file(
                    &format!("cgroup{path}/cpu.stat"),
                    &format!("usage_usec {}\n", second * 500_000),
                )
            });
            let body = agent.get("/metrics", &[("accept-encoding", "gzip")]).body;
            let lines = std::io::BufRead::lines(std::io::BufReader::new(
                flate2::read::GzDecoder::new(&*body),
            ))
            .map(Result::unwrap)
            .filter(|line| !line.starts_with('#'));
            most = most.max(
                lines
                    .map(|line| {
                        seen.insert(crc32fast::hash(line.rsplit_once(' ').unwrap().0.as_bytes()))
                    })
                    .count(),
            );
            at_first = at_first.or((second == 120).then_some(seen.len()));
        }
    }
    at_most(
        "128 CPUs with SPE, 230 cgroups: series",
        most as f64,
        "",
        20_000.0,
    );
    let cpu = 100.0 * (agent_cpu_seconds() - before) / 300.0;
    at_most("CPU", cpu, "% of a core", 3.0);
    let memory = (own_memory("VmHWM:") - fake_kernel_memory) / 1024.0;
    at_most("peak memory, with its rings", memory, "MiB", 128.0);
    show(
        "new series an hour, at the pace of minutes 3 to 5",
        (seen.len() - at_first.unwrap()) as f64 * 20.0,
        "",
    );
    for (reason, count) in agent.scrape().by("reason", "dropped_total", &[]) {
        show(&format!("dropped: {reason}"), count, "");
    }
}
