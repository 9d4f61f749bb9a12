//! Names for the code of real processes, and the files that hostile ones supply.

use serde_json::Value;

use crate::support::*;
use crate::{config, session};

struct Rig {
    agent: Agent,
    top: Cgroup,
    folder: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let (top, folder) = (Cgroup::new(), folder());
        let config = config(
            &top,
            "",
            &session("cpu", "event: cpu-clock, frequency: 499, top: 30"),
        ) + &format!("debug_dirs: [{}/debug]", folder.path().display());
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
        let matches = |sample: &&Sample| {
            sample.labels["function"].contains(function)
                && sample.labels["module"].contains(module)
                && sample.value > 0.0
        };
        self.agent
            .scrape_until(&format!("{function} in {}", cgroup.path), |metrics| {
                metrics
                    .all("hot_function_samples", &[cgroup.label()])
                    .iter()
                    .any(matches)
            });
    }

    #[track_caller]
    fn check(&self, name: &str, script: &str, function: &str, module: &str) {
        self.expect(&self.start(name, script).1, function, module);
    }
}

fn cpp() -> String {
    build("words", "words.cpp", r#"c++ -O2 -g -o "$out" "$in""#)
}

fn symbolize(arguments: &[&str]) -> Vec<Value> {
    serde_json::from_str(&run(
        &[&[&*binary(), "symbolize", "--json"], arguments].concat()
    ))
    .unwrap()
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

/// Some processors never take an interrupt in a stub, so this asks by address.
#[test]
fn a_plt_stub_is_named() {
    let stub = shell(&format!(
        "objdump -d {} | awk '/<clock_gettime@plt>:/ {{ print $1 }}'",
        work()
    ));
    assert_eq!(
        symbolize(&["--elf", &work(), &format!("0x{}", stub.trim())])[0]["function"],
        "clock_gettime@plt"
    );
}

#[test]
fn the_last_address_of_all_has_no_name_and_no_lines() {
    let symbol = &symbolize(&["--elf", &work(), "0xffffffffffffffff"])[0];
    assert_eq!(
        (&symbol["function"], &symbol["frames"]),
        (&Value::Null, &serde_json::json!([]))
    );
}

#[test]
fn a_bpf_program_is_named() {
    need!("root");
    let (rig, filter) = (
        Rig::new(),
        build("filter", "filter.c", r#"cc -o "$out" "$in""#),
    );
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
        "[unknown]",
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

#[test]
fn symbolize_gives_the_whole_symbol_of_a_process() {
    let (program, process) = (work(), Process::start(&[&work(), "naps", "100000"]));
    until("its start", || process.proc("maps").contains("libc"));
    let (base, (start, size)) = (
        u64::from_str_radix(process.proc("maps").split('-').next().unwrap(), 16).unwrap(),
        symbol(&program, "alpha"),
    );
    let found = symbolize(&[
        "--asm",
        "--pid",
        &process.pid().to_string(),
        &format!("{:#x}", base + start + size / 2),
        "1",
    ]);
    let (one, source) = (
        &found[0],
        std::fs::read_to_string(repository("tests/fixtures/work.c")).unwrap(),
    );
    let line_of = |text| source.lines().position(|line| line.contains(text)).unwrap() + 1;
    let expected = serde_json::json!({
        "function": "alpha", "mangled": "alpha", "module": program, "offset": size / 2, "end": format!("{:#x}", start + size),
        "file_address": format!("{:#x}", start + size / 2), "first_line": line_of("void alpha"), "line": line_of("sink += round"),
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(&one[key], value, "{key}"));
    assert!(
        one["frames"][0]["function"] == "churn"
            && one["frames"][1]["line"] == line_of("void alpha")
            && one["root"].is_string(),
        "{one}"
    );
    let code = one["instructions"].as_array().unwrap();
    assert_eq!(
        code.iter()
            .map(|one| one["bytes"].as_str().unwrap().len() as u64 / 2)
            .sum::<u64>(),
        size
    );
    assert!(
        code.iter()
            .any(|one| one["text"] == "ret" && one["line"].is_u64())
            && found[1]["function"].is_null()
    );
    assert!(
        pmuscope(&["symbolize", "--elf", &program, &format!("{start:x}")])
            .1
            .contains("alpha+0x0")
    );
    assert_eq!(
        [
            pmuscope(&["symbolize", "--elf", "/dev/null", "1"]).0,
            pmuscope(&["symbolize", "--kernel", "xyz"]).0
        ],
        [2, 2]
    );
}

#[test]
fn arm64_code_is_named_and_disassembled_on_any_machine() {
    need!("aarch64-linux-gnu-gcc");
    let program = build(
        "work-arm64",
        "work.c",
        r#"aarch64-linux-gnu-gcc -O1 -g -o "$out" "$in""#,
    );
    let listing = pmuscope(&[
        "symbolize",
        "--asm",
        "--elf",
        &program,
        &format!("{:x}", symbol(&program, "instructions").0),
    ])
    .1;
    assert!(
        ["instructions+0x0", "subs x", "b.ne", "work.c:"]
            .iter()
            .all(|part| listing.contains(part)),
        "{listing}"
    );
}

#[test]
fn the_running_kernel_is_named_as_kallsyms_has_it() {
    need!("root");
    let address = u64::from_str_radix(
        shell("awk '$3 == \"schedule_timeout\" {print $1}' /proc/kallsyms").trim(),
        16,
    )
    .unwrap();
    let found = &symbolize(&["--kernel", &format!("{:x}", address + 4)])[0];
    assert!(
        found["function"] == "schedule_timeout" && found["offset"] == 4,
        "{found}"
    );
}

#[test]
fn names_files_and_lines_agree_with_llvm_on_ten_thousand_addresses() {
    need!("llvm-symbolizer", "c++");
    for program in [binary(), cpp()] {
        let table = shell(&format!(
            "nm -S --defined-only {program} | awk 'NF == 4 && $3 ~ /[tTwW]/'"
        ));
        let hex = |digits| u64::from_str_radix(digits, 16).unwrap();
        let functions: Vec<_> = table
            .lines()
            .map(|line| line.split(' ').collect::<Vec<_>>())
            .map(|row| (hex(row[0]), hex(row[1]), row[3]))
            .collect();
        let mut rng = fastrand::Rng::with_seed(3);
        let addresses: Vec<_> = (0..10_000)
            .map(|_| {
                let (start, size, _) = functions[rng.usize(..functions.len())];
                format!("{:#x}", start + rng.u64(..size))
            })
            .collect();
        let addresses: Vec<_> = addresses.iter().map(String::as_str).collect();
        let theirs: Vec<Value> = serde_json::from_str(&run(&[
            &[
                "llvm-symbolizer",
                "--output-style=JSON",
                "--no-demangle",
                "--obj",
                &program,
            ],
            &addresses[..],
        ]
        .concat()))
        .unwrap();
        let starts: std::collections::BTreeSet<_> = functions
            .iter()
            .map(|(start, _, name)| (format!("{start:#x}"), *name))
            .collect();
        let agrees = |(ours, theirs): &(&Value, &Value)| {
            let frames = theirs["Symbol"].as_array().unwrap();
            // One function can have several names.
            let named = [&ours["mangled"], &frames[frames.len() - 1]["FunctionName"]]
                .iter()
                .all(|name| {
                    starts.contains(&(
                        ours["start"].as_str().unwrap_or_default().into(),
                        name.as_str().unwrap_or_default(),
                    ))
                });
            let place = |file: &Value, line: &Value| {
                line.as_u64().filter(|line| *line > 0).map(|line| {
                    (
                        file.as_str()
                            .unwrap()
                            .rsplit('/')
                            .next()
                            .unwrap()
                            .to_owned(),
                        line,
                    )
                })
            };
            let own = ours["frames"]
                .as_array()
                .unwrap()
                .iter()
                .filter_map(|frame| place(&frame["file"], &frame["line"]));
            named
                && own.eq(frames
                    .iter()
                    .filter_map(|frame| place(&frame["FileName"], &frame["Line"])))
        };
        let ours = symbolize(&[&["--elf", &program], &addresses[..]].concat());
        let differing: Vec<_> = ours
            .iter()
            .zip(&theirs)
            .filter(|pair| !agrees(pair))
            .collect();
        println!("{program}: {} of 10000 differ", differing.len());
        assert!(
            ours.len() == 10_000 && differing.len() <= 10,
            "{} differ in {program}, such as {:#?}",
            differing.len(),
            &differing[..3]
        );
        assert!(ours.iter().filter(|one| one["line"].is_u64()).count() > 3000);
    }
}
