//! Files that block, as on a hung mount. fanotify holds up their opening.

use std::io::{BufRead, BufReader};
use std::time::Duration;

use pmuscope::config::SymbolDepth;
use pmuscope::symbols::{Module, ModuleStore, NameRequest, Names};

use super::Rig;
use super::store::*;
use crate::support::*;

const DEADLINE: Duration = Duration::from_secs(2);

fn stall_program() -> String {
    build("stall", "stall.c", r#"cc -o "$out" "$in""#)
}

/// The files block until the process is dropped.
fn start_stalling(command: &[&str]) -> Process {
    let mut process = Process::start(command);
    let mut line = String::new();
    let mut output = BufReader::new(process.0.stdout.as_mut().unwrap());
    output.read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n");
    process
}

fn name_all(store: &ModuleStore, modules: &[&Module], deadline: Duration) -> Names {
    let offset = alpha();
    let asked = modules.iter().map(|module| at(module, &[offset]));
    store.name(request(asked.collect(), deadline))
}

#[test]
fn a_stalled_file_costs_only_its_own_names_until_it_answers() {
    need!("root");
    let (store, folder) = (store(), folder());
    let stalled_path = copy_of_work(&folder, "stalled");
    let stall = start_stalling(&[&stall_program(), &stalled_path]);
    let stalled = open(&store, &stalled_path, 1);
    for name in ["first", "second", "third"] {
        let other = open(&store, &copy_of_work(&folder, name), 1);
        let names = name_all(&store, &[&stalled, &other], DEADLINE);
        assert_eq!(functions(&names), ["[unknown]", "alpha"]);
        assert_eq!(names.dropped, [("symbol_timeout", 1)]);
        assert!(names.problems[0].cause.starts_with(&stalled_path));
    }
    drop(stall);
    until("its names", || {
        functions(&name_all(&store, &[&stalled], DEADLINE)) == ["alpha"]
    });
}

#[test]
fn a_hung_mount_with_files_of_many_cgroups_leaves_workers_for_other_mounts() {
    need!("root", "unshare");
    let (store, mount, folder) = (store(), folder(), folder());
    let script = format!(
        "mount -t tmpfs none {0}; cd {0}; for n in $(seq 40); do cp {1} $n; done; exec {2} *",
        mount.path().display(),
        work(),
        stall_program()
    );
    let container = start_stalling(&["unshare", "--mount", "sh", "-ec", &script]);
    let open_hung = |index: u64| {
        let path = format!("{}/{index}", mount.path().display());
        open_in(&store, container.pid(), &path, index % 10)
    };
    let hung: Vec<_> = (1..=40).map(open_hung).collect();
    for name in ["first", "second"] {
        let other = open(&store, &copy_of_work(&folder, name), 1);
        let all: Vec<_> = hung.iter().chain([&other]).collect();
        let names = name_all(&store, &all, 2 * DEADLINE);
        assert_eq!(functions(&names)[40], "alpha");
        assert_eq!(names.dropped, [("symbol_timeout", 40)]);
    }
    // Each stuck worker holds the path of one file.
    assert_eq!(descriptors_of(&mount), 6);
}

#[test]
fn while_a_table_takes_long_a_brief_file_is_caught_and_the_table_serves_later() {
    need!("root", "objcopy");
    let (store, folder) = (store(), folder());
    let path = copy_of_work(&folder, "app");
    shell(&format!(
        "objcopy --only-keep-debug {path} {path}.debug; strip {path}; objcopy --add-gnu-debuglink={path}.debug {path}"
    ));
    let stall = start_stalling(&[&stall_program(), &format!("{path}.debug")]);
    let slow = open(&store, &path, 1);
    let names = name_all(&store, &[&slow], DEADLINE);
    assert_eq!(names.dropped, [("symbol_timeout", 1)]);

    let brief_path = copy_of_work(&folder, "brief");
    let brief = open(&store, &brief_path, 1);
    until("the brief file to be opened", || brief.is_open());
    std::fs::remove_file(brief_path).unwrap();
    let names = name_all(&store, &[&slow, &brief], DEADLINE);
    assert_eq!(functions(&names), ["[unknown]", "alpha"]);

    let memory_before = store.memory();
    drop(stall);
    until("the table to be kept", || store.memory() > memory_before);
    std::fs::remove_file(format!("{path}.debug")).unwrap();
    assert_eq!(name_at(&store, &slow, alpha()), "alpha");
}

#[test]
fn a_stalled_debug_file_costs_only_lines() {
    need!("root", "objcopy");
    let (store, folder) = (store(), folder());
    let path = copy_of_work(&folder, "app");
    shell(&format!(
        "objcopy --only-keep-debug {path} {path}.debug; objcopy --strip-debug --add-gnu-debuglink={path}.debug {path}"
    ));
    let _stall = start_stalling(&[&stall_program(), &format!("{path}.debug")]);
    let module = open(&store, &path, 1);
    let other = open(&store, &copy_of_work(&folder, "other"), 1);
    let asked = vec![at(&module, &[alpha()]), at(&other, &[alpha()])];
    for _ in 0..2 {
        let names = store.name(NameRequest {
            depth: SymbolDepth::Dwarf,
            ..request(asked.clone(), DEADLINE)
        });
        assert_eq!(functions(&names), ["alpha", "alpha"]);
        assert!(!names.modules[1].symbol(alpha()).lines.is_empty());
        assert_eq!(names.dropped, [("symbol_timeout", 1)]);
    }
}

#[test]
fn the_agent_goes_on_and_says_so_when_a_sampled_file_stalls() {
    need!("root");
    let rig = Rig::narrowed("frequency: 499");
    let path = copy_of_work(&rig.folder, "stalled");
    let outside = Process::start(&[&path, "spin", "120"]);
    let _stall = start_stalling(&[&stall_program(), &path]);
    let cgroup = rig.top.child("stalled");
    cgroup.adopt(&outside);
    rig.agent
        .scrape_until("a drop", |metrics| metrics.dropped("symbol_timeout") > 0.0);
    until("the problem", || rig.agent.problems().contains(&path));
    rig.check("other", "exec $work spin 60", "alpha", "work");
}
