//! Text that a workload or a client chooses: a cgroup's path, a process's files in procfs, headers and times.
#![no_main]

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use pmuscope::export::prometheus::Encoding;
use pmuscope::history::parse_time;
use pmuscope::host::{Hierarchy, Host, Tree};
use pmuscope::identity::Directory;

const FILES: [&str; 6] = [
    "1/cgroup",
    "1/comm",
    "1/maps",
    "1/stat",
    "1/status",
    "self/mountinfo",
];

/// Each of [`FILES`] is a link to the one file that holds the input.
static ROOT: LazyLock<(Host, tempfile::TempDir)> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    for file in FILES {
        let path = root.path().join("proc").join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::os::unix::fs::symlink("../input", path).unwrap();
    }
    (Host::under(root.path()), root)
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let host = &ROOT.0;
    std::fs::write(host.proc.join("input"), bytes).unwrap();
    host.process(1);
    host.process_of(1);
    host.own_pid(1);
    host.user_of(1);
    host.thread_name(1);
    let _ = host.mappings(1);
    let tree = Arc::new(Tree::new(Hierarchy::find(host)));
    tree.of_thread(host, 1);

    let text = String::from_utf8_lossy(bytes);
    let owner = Directory::new(tree).owner(&text.as_ref().into());
    assert_eq!(*owner.path, *text);
    Encoding::negotiate(&text, &text);
    if let Err(reason) = parse_time(&text, SystemTime::now()) {
        assert!(!reason.is_empty());
    }
});
