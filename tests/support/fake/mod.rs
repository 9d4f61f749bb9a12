//! Made-up hosts: a tree of `/sys` and `/proc`, a fake kernel, and the whole agent running on both.

mod kernel;
mod memory;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

pub use kernel::{FakeEvent, FakeKernel, Machine, NANOSECONDS_A_TICK, now};
use pmuscope::agent::{Agent, Collectors, Command, Files, Sources, bind};
use pmuscope::host::Host;
use pmuscope::kernel::Node;
use tokio::sync::oneshot;

use super::{Endpoint, write};

/// Where made-up processes map their program.
pub const BASE: u64 = 0x5555_0000_0000;
pub const SPE: u32 = 9;
pub const INTEL_CORE: &str = "event=config:0-7 umask=config:8-15 edge=config:18 inv=config:23 cmask=config:24-31 ldlat=config1:0-15";

pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn new(online: &str, cpuinfo: &str) -> Self {
        let tree = Self(super::folder());
        tree.file("sys/devices/system/cpu/online", online)
            .file("proc/cpuinfo", cpuinfo)
            .file("cgroup/cgroup.procs", "");
        tree.file(
            "proc/self/mountinfo",
            &format!(
                "1 0 0:1 / {} rw - cgroup2 none rw\n",
                tree.path("cgroup").display()
            ),
        );
        tree.file(
            "proc/kallsyms",
            "ffff800000001000 T _stext\nffff800000001000 T copy_page\nffff800000002000 T _etext\n",
        );
        tree
    }

    pub fn x86(online: &str, vendor: &str, family: u32, model: u32) -> Self {
        Self::new(
            online,
            &format!(
                "vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}\nmodel name\t: Made up\n"
            ),
        )
    }

    /// A core PMU that counts all the common events.
    pub fn arm(cpus: u32, midr: u64) -> Self {
        let (online, events) = (
            format!("0-{}", cpus - 1),
            (1..0x40)
                .map(|code| format!("e{code}=event={code:#x} "))
                .collect::<String>(),
        );
        let tree = Self::new(&online, "processor\t: 0\n");
        (0..cpus).for_each(|cpu| {
            _ = tree.file(
                &format!("sys/devices/system/cpu/cpu{cpu}/regs/identification/midr_el1"),
                &format!("{midr:#018x}"),
            )
        });
        tree.pmu(
            "armv8_pmuv3_0",
            8,
            &format!("cpus={online}"),
            "event=config:0-15",
            &events,
        );
        tree
    }

    pub fn spe(&self, number: u32, cpus: &str) -> &Self {
        let formats = "ts_enable=config:0 pa_enable=config:1 jitter=config:16 branch_filter=config:32 load_filter=config:33 \
                       store_filter=config:34 event_filter=config1:0-63 min_latency=config2:0-11";
        self.pmu(
            &format!("arm_spe_{number}"),
            SPE + number,
            &format!("cpumask={cpus} caps/min_interval=1024 caps/count_size=12"),
            formats,
            "",
        )
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    pub fn file(&self, path: &str, text: &str) -> &Self {
        write(self.path(path), text);
        self
    }

    /// Each list is of `name=text`, split by spaces.
    pub fn pmu(&self, name: &str, kind: u32, files: &str, formats: &str, events: &str) -> &Self {
        for (folder, list) in [
            ("", &*format!("type={kind} {files}")),
            ("format/", formats),
            ("events/", events),
        ] {
            for (file, text) in list
                .split_whitespace()
                .filter_map(|pair| pair.split_once('='))
            {
                self.file(
                    &format!("sys/bus/event_source/devices/{name}/{folder}{file}"),
                    text,
                );
            }
        }
        self
    }

    /// Makes a cgroup, and returns its id.
    pub fn cgroup(&self, path: &str) -> u64 {
        self.file(&format!("cgroup{path}/cpu.stat"), "usage_usec 0\n")
            .path(&format!("cgroup{path}"))
            .metadata()
            .unwrap()
            .ino()
    }

    /// A thread of a process that runs a real program.
    pub fn thread(&self, pid: u32, tid: u32, cgroup: &str, program: &str) -> &Self {
        let file = Path::new(program).metadata().unwrap();
        let inode = file.ino();
        let (major, minor) = (rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
        self.cgroup(cgroup);
        self.file(&format!("proc/{tid}/status"), &format!("Tgid:\t{pid}\n"))
            .file(&format!("proc/{tid}/cgroup"), &format!("0::{cgroup}\n"));
        self.file(
            &format!("proc/{pid}/maps"),
            &format!(
                "{BASE:x}-{:x} r-xp 00000000 {major:02x}:{minor:02x} {inode} {program}\n",
                BASE + (1 << 30)
            ),
        )
    }

    pub fn in_own_pid_namespace(&self) -> &Self {
        std::fs::create_dir_all(self.path("proc/self/ns")).unwrap();
        std::os::unix::fs::symlink("pid:[4026532999]", self.path("proc/self/ns/pid")).unwrap();
        self
    }

    pub fn host(&self) -> Host {
        Host::under(self.0.path())
    }

    /// Runs the agent in this process, until the result is dropped.
    pub fn agent(&self, machine: &Arc<Machine>, config: &str) -> FakeAgent {
        let listener = bind(&"127.0.0.1:0".parse().unwrap()).unwrap();
        let (command_sender, commands) = mpsc::sync_channel(1);
        let (stop, stopped) = oneshot::channel();
        let endpoint = Endpoint::new(format!("http://{}", listener.local_addr().unwrap()));
        let config = format!(
            "kubernetes: {{log_links: {}}}\n{config}",
            self.path("links").display()
        );
        let files = Files {
            config: Some(write(self.path("config.yaml"), config).into()),
            web_config: None,
        };
        let (node, cgroups) = Node::new(self.host(), Arc::new(FakeKernel(machine.clone())));
        let directory = node.directory.clone();
        let run = async move {
            let settings = files.load().unwrap();
            let collectors = Collectors::start(node, cgroups, &settings.main.config).unwrap();
            let agent = Agent {
                sources: Sources::Live(Box::new(collectors)),
                files,
                settings,
                default_node: "fake".into(),
                commands,
            };
            let stop = async { stopped.await.unwrap_or_default() };
            agent.run(listener, stop).await.unwrap();
        };
        let thread = std::thread::Builder::new().name("agent".into());
        thread
            .spawn(|| {
                tokio::runtime::Builder::new_current_thread()
                    .enable_all()
                    .build()
                    .unwrap()
                    .block_on(run)
            })
            .unwrap();
        endpoint.wait_for("/readyz");
        FakeAgent {
            endpoint,
            directory,
            commands: command_sender,
            _stop: stop,
        }
    }
}

pub struct FakeAgent {
    pub endpoint: Endpoint,
    pub directory: Arc<pmuscope::identity::Directory>,
    /// What signals would send.
    pub commands: mpsc::SyncSender<Command>,
    _stop: oneshot::Sender<()>,
}

impl std::ops::Deref for FakeAgent {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}
