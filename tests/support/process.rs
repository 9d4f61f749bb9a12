//! Processes and cgroups that end with the test that made them.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use pmuscope::host::{Hierarchy, Host};
use rustix::process::{Pid, Signal, kill_process};

use super::{assert_near, figure, pause, share_the_machine};

pub struct Process(pub Child);

impl Process {
    pub fn start(words: &[&str]) -> Self {
        Self::of(
            Command::new(words[0])
                .args(&words[1..])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped()),
        )
    }

    pub fn quiet(words: &[&str]) -> Self {
        Self::of(
            Command::new(words[0])
                .args(&words[1..])
                .stdout(Stdio::null())
                .stderr(Stdio::null()),
        )
    }

    pub fn of(command: &mut Command) -> Self {
        share_the_machine();
        Self(command.spawn().unwrap())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.0), signal).unwrap();
    }

    pub fn proc(&self, file: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{file}", self.pid())).unwrap()
    }

    /// A line of `status`, such as `VmHWM`, in MiB.
    pub fn mebibytes(&self, line: &str) -> f64 {
        figure(&self.proc("status"), &format!("{line}:")) / 1024.0
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.pid()))
            .unwrap()
            .count()
    }

    pub fn perf_descriptors(&self) -> usize {
        let links = std::fs::read_dir(format!("/proc/{}/fd", self.pid()))
            .unwrap()
            .flatten()
            .filter_map(|entry| entry.path().read_link().ok());
        links
            .filter(|link| link.as_os_str() == "anon_inode:[perf_event]")
            .count()
    }

    pub fn tell(&mut self) {
        self.0.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Waits for it to succeed, and returns its output.
    #[track_caller]
    pub fn finish(mut self) -> String {
        let mut text = String::new();
        self.0
            .stdout
            .take()
            .unwrap()
            .read_to_string(&mut text)
            .unwrap();
        assert!(self.0.wait().unwrap().success(), "{text}");
        text
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Cgroup {
    /// From the hierarchy's root.
    pub path: String,
    pub folder: PathBuf,
    stolen_before: f64,
}

/// The seconds for which a hypervisor has kept this machine's CPUs waiting.
fn stolen() -> f64 {
    let ticks: f64 = std::fs::read_to_string("/proc/stat")
        .unwrap()
        .split_whitespace()
        .nth(8)
        .unwrap()
        .parse()
        .unwrap();
    ticks / rustix::param::clock_ticks_per_second() as f64
}

impl Cgroup {
    fn at(path: String, folder: PathBuf) -> Self {
        Self {
            path,
            folder,
            stolen_before: stolen(),
        }
    }

    pub fn try_new() -> Option<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "pmuscope-test-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        );
        let folder = Hierarchy::find(&Host::under("/".as_ref()))
            .ok()?
            .mount
            .join(&name);
        std::fs::create_dir(&folder)
            .ok()
            .map(|()| Self::at(format!("/{name}"), folder))
    }

    pub fn new() -> Self {
        Self::try_new().unwrap()
    }

    pub fn child(&self, name: &str) -> Self {
        std::fs::create_dir_all(self.folder.join(name)).unwrap();
        Self::at(format!("{}/{name}", self.path), self.folder.join(name))
    }

    pub fn adopt(&self, process: &Process) {
        std::fs::write(self.folder.join("cgroup.procs"), process.pid().to_string()).unwrap();
    }

    /// The process is moved in while it sleeps, so all that the command does is the cgroup's.
    pub fn start(&self, words: &[&str]) -> Process {
        let mut process =
            Process::start(&[&["sh", "-c", "read -r _ && exec \"$@\"", "sh"], words].concat());
        while !process.proc("stat").contains(") S ") {
            pause(2);
        }
        self.adopt(&process);
        process.tell();
        process
    }

    #[track_caller]
    pub fn run(&self, words: &[&str]) -> String {
        self.start(words).finish()
    }

    pub fn cpu_seconds(&self) -> f64 {
        figure(
            &std::fs::read_to_string(self.folder.join("cpu.stat")).unwrap(),
            "usage_usec",
        ) / 1e6
    }

    /// The most that `cpu-clock` can truly read: unlike `cpu.stat`, it runs on while the hypervisor holds the CPU.
    pub fn most_clock_seconds(&self) -> f64 {
        self.cpu_seconds() + stolen() - self.stolen_before
    }

    #[track_caller]
    pub fn assert_clock_near(&self, what: &str, seconds: f64, share: f64) {
        assert_near(
            what,
            seconds,
            seconds.clamp(self.cpu_seconds(), self.most_clock_seconds() + 1e-9),
            share,
        );
    }

    /// Holds this child of `top` to a fifth of a CPU. Returns the cgroup with the quota, which a process must join:
    /// one at the same path in the v1 controller's hierarchy, if that is where the controller is.
    pub fn limit(&self, top: &Self) -> Option<Self> {
        let v1 = std::path::Path::new("/sys/fs/cgroup/cpu");
        if v1.join("cpu.cfs_quota_us").exists() {
            let twin = Self::at(self.path.clone(), v1.join(&self.path[1..]));
            return std::fs::create_dir_all(&twin.folder)
                .and_then(|()| std::fs::write(twin.folder.join("cpu.cfs_quota_us"), "20000"))
                .ok()
                .map(|()| twin);
        }
        let set = std::fs::write(top.folder.join("cgroup.subtree_control"), "+cpu")
            .and_then(|()| std::fs::write(self.folder.join("cpu.max"), "20000"));
        set.ok()
            .map(|()| Self::at(self.path.clone(), self.folder.clone()))
    }

    /// The label that selects its series.
    pub fn label(&self) -> (&'static str, &str) {
        ("cgroup", &self.path)
    }
}

fn remove(folder: &std::path::Path) -> bool {
    let children = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.for_each(|child| _ = remove(&child.path()));
    std::fs::remove_dir(folder).is_ok() || !folder.exists()
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for _ in 0..100 {
            if remove(&self.folder) {
                // The parent of a twin in a v1 hierarchy has no owner of its own.
                let twin = self.folder.parent().filter(|parent| {
                    parent
                        .parent()
                        .is_some_and(|root| root.ends_with("cgroup/cpu"))
                });
                twin.map(std::fs::remove_dir);
                return;
            }
            // Only what the test started is in here.
            let _ = std::fs::write(self.folder.join("cgroup.kill"), "1");
            pause(20);
        }
    }
}
