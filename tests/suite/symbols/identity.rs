//! A file keeps its names whatever happens to its times, and never lends them to another.

use pmuscope::config::SymbolDepth;
use pmuscope::kernel::inode_generation;
use pmuscope::model::Inode;

use super::Rig;
use super::store::*;
use crate::support::*;

/// The same size, build id and addresses as the workload, with `gamma` for `alpha`.
fn impostor() -> Vec<u8> {
    let mut bytes = std::fs::read(work()).unwrap();
    while let Some(at) = bytes.windows(6).position(|word| word == b"alpha\0") {
        bytes[at..at + 5].copy_from_slice(b"gamma");
    }
    bytes
}

#[test]
fn chmod_touch_and_a_new_link_keep_the_names_of_a_running_program() {
    need!("root");
    let rig = Rig::new();
    let (_process, cgroup) = rig.start("app", "cp $work app; exec ./app spin 120");
    rig.expect(&cgroup, "alpha", "app");
    for change in [
        "chmod 700 app",
        "touch app",
        "touch -d tomorrow app",
        "ln app link",
    ] {
        shell(&format!("cd {}; {change}", rig.folder.path().display()));
        rig.agent.after_run("cpu");
        rig.agent.after_run("cpu");
        rig.expect(&cgroup, "alpha", "app");
    }
}

#[test]
fn a_touched_file_is_read_again_when_no_table_was_kept() {
    let (store, folder) = (store_of(0), folder());
    let path = copy_of_work(&folder, "app");
    let module = open(&store, &path, 1);
    assert_eq!(name_at(&store, &module, alpha()), "alpha");
    run(&["touch", "-d", "tomorrow", &path]);
    assert_eq!(name_at(&store, &module, alpha()), "alpha");
    assert_eq!(store.memory(), 0);
}

#[test]
fn a_file_overwritten_with_its_size_and_time_kept_shares_no_names_with_what_it_was() {
    for (memory, old_name) in [(24 << 20, "alpha"), (0, "[unknown]")] {
        let (store, folder) = (store_of(memory), folder());
        let path = copy_of_work(&folder, "app");
        let old = open(&store, &path, 1);
        assert_eq!(name_at(&store, &old, alpha()), "alpha");
        let modified = std::fs::metadata(&path).unwrap().modified().unwrap();
        write(&path, impostor());
        let file = std::fs::File::open(&path).unwrap();
        file.set_modified(modified).unwrap();
        let new = open(&store, &path, 1);
        assert_eq!(name_at(&store, &new, alpha()), "gamma");
        assert_eq!(name_at(&store, &old, alpha()), old_name);
    }
}

#[test]
fn a_file_with_the_inode_number_of_another_lends_no_names() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let path = copy_of_work(&folder, "app");
    let Some(generation) = inode_generation(&std::fs::File::open(&path).unwrap()) else {
        return skip("a file system with inode generations");
    };
    let store = store();
    let name_as = |generation| {
        let inode = Inode {
            generation: Some(generation),
            ..inode_of(&path)
        };
        let module = store.open(
            key(std::process::id(), &path, inode),
            None,
            SymbolDepth::Elf,
        );
        name_at(&store, &module, alpha())
    };
    assert_eq!(name_as(generation ^ 1), "[unknown]");
    assert_eq!(name_as(generation), "alpha");
    assert_eq!(name_as(generation ^ 1), "[unknown]");
}

#[test]
fn a_file_on_another_mount_with_the_same_path_and_number_lends_no_names() {
    need!("root", "unshare");
    let folder = folder();
    let path = format!("{}/app", folder.path().display());
    let container = || {
        let script = format!(
            "mount -t tmpfs none {}; cp {} {path}; exec sleep 120",
            folder.path().display(),
            work()
        );
        let process = Process::start(&["unshare", "--mount", "sh", "-ec", &script]);
        until("its start", || process.proc("comm") == "sleep\n");
        let inode = inode_of(format!("/proc/{}/root{path}", process.pid()));
        (process, inode)
    };
    let ((process, own), (_other_process, other)) = (container(), container());
    let store = store();
    let name_as = |device| {
        let key = key(process.pid(), &path, Inode { device, ..own });
        name_at(&store, &store.open(key, None, SymbolDepth::Elf), alpha())
    };
    assert_eq!(name_as(other.device), "[unknown]");
    assert_eq!(name_as(own.device), "alpha");
}

#[test]
fn a_program_on_an_overlay_is_named_after_it_exits() {
    need!("root", "unshare");
    let rig = Rig::new();
    let mount = "mount -t tmpfs none box; cd box; mkdir up work all; \
                 mount -t overlay -o lowerdir=../low,upperdir=up,workdir=work none all";
    let script = format!(
        "mkdir low box; cp $work low/app; exec unshare --mount sh -ec '{mount}; exec all/app spin 0.4'"
    );
    rig.check("overlay", &script, "alpha", "app");
}
