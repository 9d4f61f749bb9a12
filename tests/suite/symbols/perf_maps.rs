//! Perf maps that are large, grow, and are replaced.

use std::fs::File;
use std::io::Write;
use std::time::SystemTime;

use pmuscope::config::SymbolDepth;
use pmuscope::symbols::ModuleKey;

use super::Rig;
use super::store::*;
use crate::support::*;

/// A process with a `/tmp` of its own, and the path of its perf map.
fn process_after(script: &str) -> (Process, String) {
    let script = format!("mount -t tmpfs none /tmp; {script}; exec sleep 120");
    let process = Process::start(&["unshare", "--mount", "sh", "-ec", &script]);
    until("its start", || process.proc("comm") == "sleep\n");
    let path = format!("/proc/{0}/root/tmp/perf-{0}.map", process.pid());
    (process, path)
}

#[test]
fn a_map_is_followed_as_it_appears_grows_shrinks_is_replaced_and_loses_its_process() {
    need!("root", "unshare");
    let (process, path) = process_after(":");
    let store = store();
    let module = store.open(ModuleKey::Jit(process.pid()), None, SymbolDepth::Elf);
    let name = || name_at(&store, &module, 0x1008);
    assert_eq!(name(), "[unknown]");
    write(&path, "1000 10 first\n");
    assert_eq!(name(), "first");
    let mut file = File::options().append(true).open(&path).unwrap();
    file.write_all(b"1000 10 appen").unwrap();
    assert_eq!(name(), "first");
    file.write_all(b"ded\n").unwrap();
    assert_eq!(name(), "appended");
    write(&path, "2000 10 other\n");
    assert_eq!(name(), "[unknown]");
    write(&path, "1000 10 rewritten\n3000 10 longer\n");
    assert_eq!(name(), "rewritten");
    std::fs::remove_file(&path).unwrap();
    write(&path, "1000 10 replaced\n");
    assert_eq!(name(), "replaced");
    drop(process);
    assert_eq!(name(), "replaced");
}

#[test]
fn an_old_map_serves_only_a_process_that_has_it_open() {
    need!("root", "unshare");
    let store = store();
    for (script, expected) in [(":", "[unknown]"), ("exec 3>/tmp/perf-$$.map", "own")] {
        let (process, path) = process_after(script);
        write(&path, "1000 10 own\n");
        let file = File::open(&path).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let module = store.open(ModuleKey::Jit(process.pid()), None, SymbolDepth::Elf);
        assert_eq!(name_at(&store, &module, 0x1008), expected);
    }
}

#[test]
fn eight_maps_of_60_mb_are_read_once_and_then_only_where_they_grow() {
    need!("root", "unshare", "perl");
    let rig = Rig::narrowed("frequency: 1999");
    let jit = build("jit", "jit.c", r#"cc -O1 -o "$out" "$in""#);
    // The line that names the code comes first, so that a search from the end would read it all.
    let lines = r#"print "10000000 1000 early\n"; printf "%x 40 %s\n", 0x20000000 + 64 * $_, "x" x 287 for 1 .. 200000"#;
    write(rig.folder.path().join("lines.pl"), lines);
    let inside = "perl <&4 >/tmp/map; cat <&3 >/tmp/jit; chmod +x /tmp/jit; \
                  for n in $(seq 8); do /tmp/jit & ln /tmp/map /tmp/perf-$!.map; done; touch /tmp/map; \
                  read -r _; echo 10000000 1000 late >>/tmp/map; wait";
    let script = format!(
        "exec unshare --mount --pid --kill-child sh -ec 'mount -t tmpfs none /tmp; {inside}' 3<{jit} 4<lines.pl"
    );
    let (mut process, cgroup) = rig.start("jit", &script);
    let bytes_read = || figure(&rig.agent.process.proc("io"), "rchar:");
    until("all eight maps to be read", || bytes_read() > 480e6);
    rig.expect(&cgroup, "early", "[jit]");
    eventually("the reading to end", || {
        let before = bytes_read();
        rig.agent.after_run("cpu");
        let read = bytes_read() - before;
        (read < 2e6)
            .then_some(())
            .ok_or(format!("{read} bytes in a run"))
    });
    let before = bytes_read();
    process.tell();
    rig.expect(&cgroup, "late", "[jit]");
    for _ in 0..4 {
        rig.agent.after_run("cpu");
    }
    let read = bytes_read() - before;
    let kept = rig.agent.scrape().get("symbol_memory_bytes", &[]);
    println!("{read} bytes read, {kept} kept");
    assert!(read < 50e6, "{read} bytes");
    assert!(rig.agent.process.mebibytes("VmHWM") < 128.0);
}

#[test]
fn names_need_no_openat2_and_any_other_failure_to_open_files_shows() {
    need!("root", "unshare", "setpriv");
    let filter = build(
        "refuse-openat2",
        "refuse-openat2.c",
        r#"cc -o "$out" "$in""#,
    );
    let jit = build("jit", "jit.c", r#"cc -O1 -o "$out" "$in""#);
    let top = Cgroup::new();
    let job = top.child("job");
    let script = "exec 3<\"$0\"; mount -t tmpfs none /tmp; echo '10000000 80 jitted' >/tmp/perf-$$.map; exec /proc/self/fd/3";
    let _jit = job.start(&["unshare", "--mount", "sh", "-ec", script, &jit]);
    let _shell = job.start(&["sh", "-c", "while :; do :; done"]);
    let start = |errno: i32| {
        Launch {
            config: &crate::config(
                &top,
                "",
                &crate::session("cpu", "frequency: 999, stacks: true"),
            ),
            prefix: &[
                "setpriv",
                "--bounding-set=-sys_admin,-checkpoint_restore",
                &filter,
                &errno.to_string(),
            ],
            ..Launch::default()
        }
        .start()
    };
    let agent = start(libc::ENOSYS);
    until("JIT code and a library", || {
        let stacks = text(
            &agent
                .get(
                    &format!("/profiles/cpu?format=folded&cgroup={}", job.path),
                    &[],
                )
                .body,
        );
        stacks.contains("jitted") && stacks.contains("__libc_start_main")
    });
    let agent = start(libc::EIO);
    until("the failure", || {
        agent
            .problems()
            .contains("cannot be opened: Input/output error")
    });
}
