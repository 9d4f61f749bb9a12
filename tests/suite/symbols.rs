//! Names for the code of real processes, and the files that hostile ones supply.

mod command;
mod debuginfod;
mod identity;
mod memory;
mod odd_processes;
mod perf_maps;
mod stalls;
mod store;
mod stripped;

use crate::support::*;
use crate::{config, session};

struct Rig {
    agent: Agent,
    top: Cgroup,
    folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        Self::start_agent(Cgroup::new(), "event: cpu-clock, frequency: 499")
    }

    /// Samples only the user code of the test's own cgroups, so that other tests add nothing to what the agent reads.
    fn narrowed(options: &str) -> Self {
        let top = Cgroup::new();
        let options = format!(
            "event: 'cpu-clock:u', cgroups: ['{}/*'], {options}",
            top.path
        );
        Self::start_agent(top, &options)
    }

    fn start_agent(top: Cgroup, options: &str) -> Self {
        let folder = folder();
        let config = config(&top, "", &session("cpu", &format!("top: 30, {options}")))
            + &format!("debug_dirs: [{}/debug]", folder.path().display());
        Self {
            agent: Agent::start(&config),
            top,
            folder,
        }
    }

    /// Runs a script in a cgroup of its own and in the folder, with the workload as `$work`.
    fn start(&self, name: &str, script: &str) -> (Process, Cgroup) {
        let cgroup = self.top.child(name);
        (
            cgroup.start(&[
                "sh",
                "-ec",
                &format!(
                    "cd {}; work={}; {script}",
                    self.folder.path().display(),
                    work()
                ),
            ]),
            cgroup,
        )
    }

    /// Waits for a function whose name and module hold these parts.
    #[track_caller]
    fn expect(&self, cgroup: &Cgroup, function: &str, module: &str) {
        self.expect_in(&["hot_function_samples"], cgroup, function, module);
    }

    #[track_caller]
    fn expect_in(&self, families: &[&str], cgroup: &Cgroup, function: &str, module: &str) {
        let matches = |sample: &&Sample| {
            sample.labels["function"].contains(function)
                && sample.labels["module"].contains(module)
                && sample.value > 0.0
        };
        self.agent
            .scrape_until(&format!("{function} in {}", cgroup.path), |metrics| {
                let series = |family: &&str| metrics.all(family, &[cgroup.label()]);
                families.iter().flat_map(series).any(|one| matches(&one))
            });
    }

    #[track_caller]
    fn check(&self, name: &str, script: &str, function: &str, module: &str) {
        // The gauges of a brief script may come and go between two scrapes.
        let families = ["hot_function_samples", "function_cpu_seconds_total"];
        self.expect_in(&families, &self.start(name, script).1, function, module);
    }
}

fn cpp() -> String {
    build("words", "words.cpp", r#"c++ -O2 -g -o "$out" "$in""#)
}

#[test]
fn programs_libraries_the_vdso_and_the_kernel_are_named() {
    need!("root", "c++");
    let rig = Rig::new();
    let fixed = build("fixed", "work.c", r#"cc -O1 -no-pie -o "$out" "$in""#);
    let shared = build(
        "libwork.so",
        "work.c",
        r#"cc -O1 -shared -fPIC -o "$out" "$in" && cc -o "$out.run" "$out""#,
    );
    rig.check("fixed", &format!("exec {fixed} spin 60"), "alpha", "fixed");
    rig.check(
        "shared",
        &format!("exec {shared}.run spin 60"),
        "alpha",
        "libwork.so",
    );
    rig.check(
        "cpp",
        &format!("exec {}", cpp()),
        "words::Counter<long>::spin",
        "words",
    );
    rig.check(
        "rust",
        &format!("while :; do {} schema >/dev/null; done", binary()),
        "core::",
        "pmuscope",
    );
    rig.check("kernel", "exec $work calls 60", "syscall", "[kernel]");
    rig.check("clock", "exec $work clock 60", "clock_gettime", "[vdso]");
}

#[test]
fn a_bpf_program_is_named() {
    need!("root");
    let (rig, filter) = (
        Rig::new(),
        build("filter", "filter.c", r#"cc -o "$out" "$in""#),
    );
    // The agent has read kallsyms before the program is loaded.
    rig.agent.scrape_until("a kernel function", |metrics| {
        let in_kernel = metrics.all("hot_function_samples", &[("module", "[kernel]")]);
        !in_kernel.is_empty()
    });
    rig.check("bpf", &format!("exec {filter}"), "bpf_prog_", "[bpf]");
}

#[test]
fn a_container_is_named_from_its_own_files_even_after_it_exits() {
    need!("root", "unshare");
    let rig = Rig::new();
    let enter = |seconds| {
        format!(
            "mkdir -p box; exec unshare --mount --pid --kill-child sh -ec \"mount -t tmpfs none box; cp $work box/app; exec box/app spin {seconds}\""
        )
    };
    rig.check("running", &enter(60.0), "alpha", "app");
    rig.check("brief", &enter(0.4), "alpha", "app");
}

#[test]
fn a_deleted_or_replaced_binary_keeps_its_own_names() {
    need!("root", "objcopy");
    let rig = Rig::new();
    rig.agent.process.signal(rustix::process::Signal::USR1);
    let jobs = ["deleted", "replaced"]
        .map(|name| rig.start(name, &format!("cp $work {name}; exec ./{name} spin 60")));
    until("both to run", || {
        jobs.iter()
            .all(|(process, _)| !process.proc("comm").starts_with("sh"))
    });
    shell(&format!(
        "cd {}; rm deleted; objcopy --redefine-sym alpha=impostor replaced new; mv new replaced",
        rig.folder.path().display()
    ));
    rig.agent.process.signal(rustix::process::Signal::USR2);
    rig.expect(&jobs[0].1, "alpha", "deleted");
    rig.expect(&jobs[1].1, "alpha", "replaced");
}

#[test]
fn a_stripped_file_is_named_by_each_kind_of_debug_file_and_else_not_at_all() {
    need!("root", "objcopy", "xz");
    let rig = Rig::new();
    let strip = |name: &str, id: &str| {
        format!(
            "cc -O1 -Wl,--build-id={id} -o {name} {}; objcopy --only-keep-debug {name} {name}.dbg; strip {name}",
            repository("tests/fixtures/work.c").display()
        )
    };
    rig.check(
        "id",
        &format!(
            "{}; mkdir -p debug/.build-id/ab; mv a.dbg debug/.build-id/ab/cdef01.debug; exec ./a spin 60",
            strip("a", "0xabcdef01")
        ),
        "alpha",
        "a",
    );
    rig.check(
        "link",
        &format!(
            "{}; objcopy --add-gnu-debuglink=b.dbg b; exec ./b spin 60",
            strip("b", "none")
        ),
        "alpha",
        "b",
    );
    rig.check(
        "mini",
        &format!(
            "{}; xz c.dbg; objcopy --add-section .gnu_debugdata=c.dbg.xz c; exec ./c spin 60",
            strip("c", "0x02")
        ),
        "alpha",
        "c",
    );
    rig.check(
        "stale",
        &format!(
            "{}; objcopy --add-gnu-debuglink=d.dbg d; cp b.dbg d.dbg; exec ./d spin 60",
            strip("d", "0x0303")
        ),
        "d+0x",
        "d",
    );
}

#[test]
fn stripped_go_is_named_with_and_without_c() {
    need!("root", "go");
    let rig = Rig::new();
    for (name, mode) in [("pure", "internal"), ("mixed", "external")] {
        let program = build(
            name,
            "spin.go",
            &format!(
                r#"CGO_ENABLED=1 CC=cc GOCACHE="$out.cache" go build -buildmode=pie -ldflags '-s -w -linkmode {mode}' -o "$out" "$in""#
            ),
        );
        rig.check(name, &format!("exec {program}"), "main.grind", name);
    }
}

/// Runs Node.js with namespaces and a `/tmp` of its own. The script is opened first, since that may hide it.
fn contained_node(before: &str, options: &str) -> String {
    format!(
        "exec unshare --mount --pid --kill-child sh -ec 'mount -t tmpfs none /tmp; cd /tmp; cat <&3 >spin.js; {before}; exec node {options} spin.js' 3<{}",
        repository("tests/fixtures/spin.js").display()
    )
}

#[test]
fn node_is_named_from_a_perf_map_that_grows_in_its_own_namespaces() {
    need!("root", "node", "unshare");
    let rig = Rig::new();
    let (mut process, cgroup) = rig.start("node", &contained_node(":", "--perf-basic-prof"));
    rig.expect(&cgroup, "grindEarly", "[jit]");
    process.tell();
    rig.expect(&cgroup, "grindLate", "[jit]");
}

#[test]
fn java_is_named_from_its_perf_map() {
    need!("root", "java", "jcmd");
    let rig = Rig::new();
    let (process, cgroup) = rig.start(
        "java",
        &format!(
            "exec java -XX:CompileCommand=dontinline,Spin::grind {}",
            repository("tests/fixtures/Spin.java").display()
        ),
    );
    rig.expect(&cgroup, "[unknown]", "[jit]");
    let map = format!("/tmp/perf-{}.map", process.pid());
    until("the map", || {
        output(&["jcmd", &process.pid().to_string(), "Compiler.perfmap"])
            .status
            .success()
            && std::fs::read_to_string(&map)
                .unwrap()
                .contains("Spin.grind")
    });
    rig.expect(&cgroup, "Spin.grind", "[jit]");
    std::fs::remove_file(map).unwrap();
}

#[test]
fn a_link_or_a_fifo_in_a_container_leads_nowhere() {
    need!("root", "node", "unshare");
    let rig = Rig::new();
    // The container hides this folder, so its link names a file that only the host has.
    let host_file = write(rig.folder.path().join("secret"), "0 ffffffffffff leaked\n");
    for (name, plant) in [
        ("link", format!("ln -s {host_file}")),
        ("fifo", "mkfifo".into()),
    ] {
        let before = format!(
            "mount -t tmpfs -o X-mount.mkdir none {}; {plant} perf-1.map",
            rig.folder.path().display()
        );
        let (_process, cgroup) = rig.start(name, &contained_node(&before, ""));
        rig.expect(&cgroup, "[unknown]", "[jit]");
        assert!(
            !rig.agent
                .after_run("cpu")
                .has("hot_function_samples", &[("function", "leaked")])
        );
    }
}

#[test]
fn a_mapped_file_that_is_truncated_or_garbled_harms_nothing() {
    need!("root");
    let rig = Rig::new();
    let shared = build(
        "libwork.so",
        "work.c",
        r#"cc -O1 -shared -fPIC -o "$out" "$in" && cc -o "$out.run" "$out""#,
    );
    let storm = format!(
        "cp {shared} lib.so; cc -o app ./lib.so; for i in $(seq 20); do cp {shared} lib.so; ./app spin 0.1 & sleep 0.05; : >lib.so; wait $! || :; done 2>/dev/null"
    );
    rig.start("storm", &storm).0.finish();
    rig.check("after", "exec $work spin 60", "alpha", "work");
    let (whole, mut rng, address) = (
        std::fs::read(work()).unwrap(),
        fastrand::Rng::with_seed(2),
        format!("{:x}", symbol(&work(), "alpha").0),
    );
    for _ in 0..40 {
        let mut bytes = whole.clone();
        (0..60).for_each(|_| {
            bytes[if rng.bool() {
                rng.usize(..1000)
            } else {
                whole.len() - 1 - rng.usize(..12_000)
            }] = rng.u8(..)
        });
        let (status, _, log) = pmuscope(&[
            "symbolize",
            "--asm",
            "--elf",
            &write(rig.folder.path().join("garbled"), bytes),
            &address,
        ]);
        assert!(status == 0 || status == 2, "{log}");
    }
    assert_eq!(
        rig.agent
            .scrape()
            .sum("sessions_total", &[("result", "failed")]),
        0.0
    );
}

#[test]
fn hidden_kernel_addresses_give_unknown_and_a_reason() {
    need!("root", "unshare");
    let (folder, config) = (
        folder(),
        format!("counters: []\nsessions: [{}]", session("cpu", "")),
    );
    let hide = format!(
        "mount --bind {} /proc/kallsyms; exec \"$@\"",
        write(
            folder.path().join("kallsyms"),
            "0000000000000000 T _stext\n"
        )
    );
    let agent = Launch {
        config: &config,
        prefix: &["unshare", "--mount", "sh", "-ec", &hide, "sh"],
        ..Launch::default()
    }
    .start();
    let _calls = Process::start(&[&work(), "calls", "60"]);
    let metrics = agent.scrape_until("kernel samples", |metrics| {
        metrics.has(
            "hot_function_samples",
            &[("module", "[kernel]"), ("function", "[unknown]")],
        )
    });
    assert!(
        metrics.get("session_named_ratio", &[]) < 1.0 && agent.problems().contains("CAP_SYSLOG")
    );
}
