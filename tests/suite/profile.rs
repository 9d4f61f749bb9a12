//! `pmuscope profile`, on the real kernel.

use std::os::unix::fs::PermissionsExt;

use inotify::{Inotify, WatchMask};
use rustix::process::Signal;

use crate::support::stacks::Stacks;
use crate::support::*;

#[track_caller]
fn folded(arguments: &[&str]) -> Stacks {
    Stacks::parse(&run(&[
        &[&*binary(), "profile", "--format", "folded"],
        arguments,
    ]
    .concat()))
}

#[test]
fn by_thread_puts_each_function_under_its_thread() {
    need!("root");
    let stacks = folded(&["--by", "thread", "--", &work(), "threads", "1.5"]);
    for (function, thread) in [("alpha", "reader"), ("beta", "writer")] {
        let its = stacks.with(function);
        assert!(its.weight() > 20.0, "{stacks:?}");
        assert_eq!(its.share(|stack| stack.frames[0] == thread), 1.0, "{its:?}");
    }
}

#[test]
fn a_pid_a_cgroup_and_the_node_each_give_their_own_samples() {
    need!("root");
    let top = Cgroup::new();
    let one = top.child("one");
    let spinning = one.start(&[&work(), "spin", "60"]);
    let _other = Process::quiet(&[&work(), "delta", "60"]);
    let (pid, folder) = (spinning.pid().to_string(), top.folder.display().to_string());
    for target in [
        ["--pid", &pid],
        ["--cgroup", &top.path],
        ["--cgroup", &folder],
    ] {
        let stacks = folded(&[&target[..], &["--duration", "1s"]].concat());
        let alpha = stacks.share(|stack| stack.calls("outer", "alpha"));
        assert!(
            alpha > 0.8 && stacks.with("delta").0.is_empty(),
            "{stacks:?}"
        );
    }
    let node = folded(&["--duration", "1s", "--by", "process"]);
    assert!(node.with("delta").share(|stack| stack.frames[0] == "work") > 0.5);
}

#[test]
fn no_file_of_another_cgroup_is_opened_whatever_the_targets_name() {
    need!("root");
    // Other tests' agents sample the whole node.
    let (_alone, top, folder) = (alone(), Cgroup::new(), folder());
    let (target, neighbour) = (top.child("[n]*"), top.child("neighbour"));
    let program = folder.path().join("other").display().to_string();
    shell(&format!("cp {} {program}", work()));
    let _own = target.start(&[&work(), "spin", "60"]);
    let other = neighbour.start(&[&program, "delta", "60"]);
    until("its start", || other.proc("maps").contains(&program));
    let mut openings = Inotify::init().unwrap();
    openings.watches().add(&program, WatchMask::OPEN).unwrap();
    let mut is_opened_for = |cgroup: &Cgroup| {
        let stacks = folded(&["--cgroup", &cgroup.path, "--duration", "1s"]);
        assert!(stacks.with("alpha").weight() > 0.0, "{stacks:?}");
        openings.read_events(&mut [0; 1024]).is_ok()
    };
    assert!(!is_opened_for(&target));
    assert!(is_opened_for(&top));
}

#[test]
fn a_commands_status_is_passed_on_and_what_is_missing_is_named() {
    need!("root");
    let script = format!("{} spin 0.3; exit 7", work());
    let (status, table, _) = pmuscope(&["profile", "--", "sh", "-c", &script]);
    assert!(status == 7 && table.contains("alpha"), "{status}: {table}");
    let sleeper = Process::start(&["sleep", "60"]);
    until("it to sleep", || sleeper.proc("stat").contains("(sleep) S"));
    let idle = sleeper.pid().to_string();
    let cases: [(&[&str], i32, &str); 7] = [
        (&["--", "sh", "-c", "kill -TERM $$"], 143, ""),
        (
            &["--", "/no/such/program"],
            127,
            "cannot run /no/such/program",
        ),
        (&["--pid", "4194304"], 2, "no process has the pid 4194304"),
        (&["--cgroup", "/no/such"], 2, "there is no cgroup /no/such"),
        (
            &["--pid", &idle, "--duration", "300ms"],
            1,
            "there are no cpu samples of sleep",
        ),
        (
            &["--output", "/no/such/file"],
            2,
            "/no/such/file: its folder",
        ),
        (
            &["--kind", "syscall", "--format", "pprof"],
            2,
            "has no stacks",
        ),
    ];
    for (arguments, expected, cause) in cases {
        let (status, _, log) = pmuscope(&[&["profile"], arguments].concat());
        assert!(
            status == expected && log.contains(cause),
            "{arguments:?}: {status}, {log}"
        );
        assert!(log.matches("error:").count() <= 1, "{log}");
    }
}

#[test]
fn a_terminal_shows_progress_and_ctrl_c_gives_what_there_is() {
    need!("root", "setsid");
    let job = Process::quiet(&[&work(), "spin", "60"]);
    let pid = job.pid().to_string();
    let mut terminal = Terminal::start(&[&binary(), "profile", "--pid", &pid, "--duration", "1h"]);
    terminal.wait_for("2s of 1h");
    terminal.press("\x03");
    terminal.wait_for("alpha");
    assert_eq!(terminal.status(), Some(0));
}

#[test]
fn an_interrupted_profile_leaves_no_command_behind() {
    need!("root");
    let top = Cgroup::new();
    let profiler = top.start(&[&binary(), "profile", "--", &work(), "spin", "600"]);
    let processes = || std::fs::read_to_string(top.folder.join("cgroup.procs")).unwrap();
    until("the command to run", || {
        let is_work = |pid: &str| {
            std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"work\n")
        };
        processes().lines().any(is_work)
    });
    profiler.signal(Signal::TERM);
    until("both to end", || processes().is_empty());
}

#[test]
fn without_root_it_samples_the_users_own_command_and_says_why_not_the_node() {
    need!("root", "setpriv");
    let paranoid = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap();
    if !["1", "2"].contains(&paranoid.trim()) {
        return skip("perf_event_paranoid at 1 or 2");
    }
    let folder = folder();
    let [agent, program] = [("pmuscope", binary()), ("work", work())].map(|(name, source)| {
        let copy = folder.path().join(name);
        std::fs::copy(source, &copy).unwrap();
        std::fs::set_permissions(&copy, PermissionsExt::from_mode(0o755)).unwrap();
        copy.display().to_string()
    });
    let nobody = [
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        &agent,
        "profile",
    ];
    let command = ["--format", "folded", "--", &program, "threads", "1"];
    let stacks = Stacks::parse(&run(&[&nobody[..], &command].concat()));
    for function in ["alpha", "beta"] {
        assert!(
            stacks.share(|stack| stack.calls("named_thread", function)) > 0.2,
            "{stacks:?}"
        );
    }
    let node = output(&nobody);
    assert_eq!(node.status.code(), Some(1));
    assert!(
        text(&node.stderr).contains("samples your own processes"),
        "{node:?}"
    );
}

#[test]
fn other_kinds_tell_where_a_command_waits() {
    need!("root", "unshare");
    let profile = |kind| {
        let command = [
            &*binary(),
            "profile",
            "--kind",
            kind,
            "--",
            &work(),
            "naps",
            "200",
        ];
        run(&[Launch::TRACEFS, &command].concat())
    };
    let blocked = profile("offcpu");
    let first = blocked
        .lines()
        .skip_while(|line| !line.ends_with("function"))
        .nth(1);
    assert!(
        first.is_some_and(|line| line.ends_with("napper")),
        "{blocked}"
    );
    assert_eq!(profile("syscall").matches("clock_nanosleep").count(), 1);
}

#[test]
fn a_python_function_is_named_under_its_caller() {
    need!("root", "python3");
    let script = "import time\ndef slow():\n  end = time.time() + 2.5\n  while time.time() < end: sum(range(99))\ndef handle(): slow()\nhandle()";
    let stacks = folded(&["--", "/usr/bin/python3", "-c", script]);
    assert!(
        stacks.share(|stack| stack.calls("handle", "slow")) > 0.5,
        "{stacks:?}"
    );
}
