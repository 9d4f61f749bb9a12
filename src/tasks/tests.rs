use std::path::Path;

use super::records::KEPT_EXITS;
use super::*;
use crate::decode::record::CpuMode;
use crate::host::{Hierarchy, fake_root};
use crate::model::{Drops, Mapping};
use crate::symbols::ModuleKey;

const MEMORY: TaskMemory = TaskMemory {
    processes: 1 << 20,
    tables: 1 << 20,
};
const ADDRESS: u64 = 0x1008;

fn task(pid: Pid) -> Task {
    Task { pid, tid: pid }
}

fn file_at(start: u64, path: &str) -> Mapping {
    Mapping {
        start,
        end: start + 0x1000,
        offset: 0x40,
        path: path.into(),
        ..Mapping::default()
    }
}

fn origin(tasks: &mut Tasks, pid: Pid) -> Origin {
    tasks.origin(Some(task(pid)), None, None).unwrap()
}

/// The path of the file that a process has at [`ADDRESS`].
fn program(tasks: &mut Tasks, pid: Pid) -> Option<String> {
    let origin = origin(tasks, pid);
    let location = tasks.locate(origin, CpuMode::User, ADDRESS);
    match &tasks.tables.module(location.module).key {
        ModuleKey::File { mapping, .. } => Some(mapping.path.display().to_string()),
        _ => None,
    }
}

fn recorded_tasks() -> Tasks {
    let tree = Arc::new(Tree::of_recording());
    let mut tasks = Tasks::new(None, tree, &config::Session::default(), MEMORY);
    tasks.follow_mappings();
    tasks
}

/// A made-up procfs.
struct Procfs(tempfile::TempDir);

impl Procfs {
    fn new() -> Self {
        let root = fake_root([("cg/cgroup.procs", ""), ("proc/self/x", "")]);
        let mounts = format!(
            "1 0 0:1 / {}/cg rw - cgroup2 none rw",
            root.path().display()
        );
        std::fs::write(root.path().join("proc/self/mountinfo"), mounts).unwrap();
        Self(root)
    }

    fn folder(&self, pid: Pid) -> std::path::PathBuf {
        self.0.path().join(format!("proc/{pid}"))
    }

    fn start(&self, pid: Pid, started: u64, cgroup: &str, program: &str) {
        let name = Path::new(program).file_name().unwrap().display();
        let files = [
            (
                "stat",
                format!("{pid} ({name}) R 0 {}{started} 0", "0 ".repeat(17)),
            ),
            ("status", format!("Tgid:\t{pid}\n")),
            ("cgroup", format!("0::{cgroup}\n")),
            (
                "maps",
                format!("1000-2000 r-xp 00000000 08:01 5 {program}\n"),
            ),
        ];
        std::fs::create_dir_all(self.folder(pid)).unwrap();
        for (name, content) in files {
            std::fs::write(self.folder(pid).join(name), content).unwrap();
        }
    }

    fn end(&self, pid: Pid) {
        std::fs::remove_dir_all(self.folder(pid)).unwrap();
    }

    fn tasks(&self) -> Tasks {
        let host = Arc::new(Host::under(self.0.path()));
        let tree = Arc::new(Tree::new(Hierarchy::find(&host)));
        let mut tasks = Tasks::new(Some(host), tree, &config::Session::default(), MEMORY);
        tasks.follow_mappings();
        tasks
    }
}

#[test]
fn a_reused_pid_and_an_exec_never_keep_the_old_code() {
    let mut tasks = recorded_tasks();
    tasks.map(1, file_at(0x1000, "/sh"));
    tasks.fork(task(2), task(1));
    let child = origin(&mut tasks, 2);
    assert_eq!(tasks.locate(child, CpuMode::User, ADDRESS).offset, 0x48);
    assert_eq!(program(&mut tasks, 2).unwrap(), "/sh");
    tasks.exec(2);
    assert_eq!(program(&mut tasks, 2), None);
    tasks.map(2, file_at(0x1000, "/cc"));
    tasks.exit(task(2));
    assert_eq!(program(&mut tasks, 2).unwrap(), "/cc");
    tasks.fork(task(2), task(1));
    for pid in 10..10 + 2 * KEPT_EXITS as Pid {
        tasks.exit(task(pid));
    }
    assert_eq!(program(&mut tasks, 2).unwrap(), "/sh");
}

#[test]
fn a_lost_record_keeps_a_process_that_has_exited_and_finds_one_that_took_over_a_pid() {
    let procfs = Procfs::new();
    procfs.start(7, 100, "/a", "/short");
    procfs.start(8, 100, "/a", "/first");
    let mut tasks = procfs.tasks();
    assert_eq!(program(&mut tasks, 7).unwrap(), "/short");
    assert_eq!(program(&mut tasks, 8).unwrap(), "/first");
    procfs.end(7);
    procfs.start(8, 200, "/a", "/second");
    tasks.records_lost();
    assert_eq!(program(&mut tasks, 7).unwrap(), "/short");
    assert_eq!(program(&mut tasks, 8).unwrap(), "/second");
}

#[test]
fn a_process_outlives_a_run_unless_its_pid_may_have_been_anothers() {
    let procfs = Procfs::new();
    procfs.start(7, 100, "/a", "/short");
    let mut tasks = procfs.tasks();
    program(&mut tasks, 7);
    procfs.end(7);
    tasks.end_run();
    tasks.clear_tables();
    assert_eq!(program(&mut tasks, 7).unwrap(), "/short");
    tasks.end_run();
    tasks.events_opened();
    assert_eq!(program(&mut tasks, 7), None);
}

#[test]
fn a_sample_keeps_the_thread_and_the_names_of_its_time() {
    let procfs = Procfs::new();
    procfs.start(7, 100, "/a", "/server");
    let mut tasks = procfs.tasks();
    let worker = Task { pid: 7, tid: 9 };
    tasks.fork(worker, task(7));
    let sample_as = |tasks: &mut Tasks, name: &str| {
        tasks.rename(worker, name.as_bytes());
        let origin = tasks.origin(Some(worker), None, None).unwrap();
        tasks.thread_id(origin)
    };
    let ids = ["reader", "writer"].map(|name| sample_as(&mut tasks, name));
    let threads = tasks.tables.threads();
    for (id, name) in ids.into_iter().zip(["reader", "writer"]) {
        let expected = Thread {
            pid: 7,
            started: Some(100),
            tid: 9,
            process_name: Some("server".into()),
            name: Some(name.into()),
        };
        assert_eq!(threads[id.0 as usize].as_deref(), Some(&expected));
    }
}

#[test]
fn a_cgroup_that_maps_without_end_sheds_its_own_processes_and_no_others() {
    let procfs = Procfs::new();
    procfs.start(7, 100, "/modest", "/modest");
    let mut tasks = procfs.tasks();
    program(&mut tasks, 7);
    // From now on it could not be read again.
    std::fs::remove_file(procfs.folder(7).join("maps")).unwrap();
    for pid in 20..30 {
        procfs.start(pid, 100, "/greedy", "/greedy");
        for page in 16..5000 {
            tasks.map(pid, file_at(page << 12, "/data"));
        }
        let spaces = tasks.processes.values().map(|process| &process.space);
        let used: usize = spaces.map(|space| space.proportional_bytes()).sum();
        assert!(used <= MEMORY.processes, "{used}");
    }
    assert_eq!(program(&mut tasks, 7).unwrap(), "/modest");
    assert_eq!(program(&mut tasks, 20).unwrap(), "/greedy");
    assert!(tasks.end_run().dropped.get("process_limit") >= 10);
}

#[test]
fn threads_without_end_are_bounded_too() {
    let procfs = Procfs::new();
    procfs.start(7, 100, "/greedy", "/greedy");
    let mut tasks = procfs.tasks();
    for tid in 100..100_000 {
        tasks.fork(Task { pid: 7, tid }, task(7));
    }
    assert!(tasks.threads.len() * shedding::THREAD_BYTES <= MEMORY.processes);
    assert_eq!(program(&mut tasks, 7).unwrap(), "/greedy");
}

#[test]
fn endless_cgroups_with_long_paths_count_for_the_node_and_leave_room_for_files() {
    let mut tasks = recorded_tasks();
    for id in 1..10_000 {
        tasks.tree().learn(CgroupId(id), &[b'x'; 4000]);
        tasks.origin(Some(task(1)), Some(CgroupId(id)), None);
    }
    let owners = tasks.tables.owners();
    assert!(owners.len() * 4000 < MEMORY.tables);
    tasks.map(1, file_at(0x1000, "/bin/a"));
    assert_eq!(program(&mut tasks, 1).as_deref(), Some("/bin/a"));
    let shed = tasks.end_run().dropped.get("owner_limit");
    assert_eq!(shed as usize, 10_000 - owners.len());

    assert_eq!(tasks.owner(Some(CgroupId(9_999)), None), OwnerId::NODE);
    assert_eq!(tasks.end_run().dropped.get("owner_limit"), 1);
}

/// Makes short runs as a continuous session does, and returns what they shed. `sample` is given the run's number.
fn shed_over_many_runs(mut sample: impl FnMut(&mut Tasks, u32)) -> Drops {
    let mut tasks = recorded_tasks();
    let mut shed = Drops::default();
    for run in 1..10_000 {
        sample(&mut tasks, run);
        shed.merge(&tasks.end_run().dropped);
        if tasks.tables.is_crowded() {
            tasks.clear_tables();
        }
    }
    shed
}

#[test]
fn the_cgroups_of_earlier_runs_never_keep_out_a_new_one() {
    for path_length in [10, 250, 1000] {
        let shed = shed_over_many_runs(|tasks, run| {
            let id = CgroupId(run.into());
            tasks.tree().learn(id, &vec![b'x'; path_length]);
            tasks.origin(Some(task(1)), Some(id), None);
        });
        assert_eq!(shed, Drops::default(), "paths of {path_length} bytes");
    }
}

#[test]
fn the_threads_of_earlier_runs_never_keep_out_a_new_one() {
    let shed = shed_over_many_runs(|tasks, run| {
        let origin = origin(tasks, run);
        tasks.thread_id(origin);
        tasks.exit(task(run));
    });
    assert_eq!(shed, Drops::default());
}
