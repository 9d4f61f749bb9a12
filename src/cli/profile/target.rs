//! What `profile` samples.

use std::path::Path;

use super::child::Child;
use crate::cli::Failure;
use crate::history::Filter;
use crate::host::{Host, ProcessInfo};
use crate::kernel::Node;
use crate::model::Pid;

pub enum Target {
    Node,
    /// By its path from the hierarchy's root.
    Cgroup(String),
    Process(ProcessInfo),
    Command(Child),
}

impl Target {
    /// Whether a cgroup gets a table. Those around a target would only repeat its figures.
    pub fn shows_cgroup(&self, path: &str) -> bool {
        match self {
            Self::Node => true,
            Self::Cgroup(own) => std::path::Path::new(path).starts_with(own),
            Self::Process(_) | Self::Command(_) => path == "/",
        }
    }

    /// A thread's id stands for its process.
    pub fn of_pid(host: &Host, pid: Pid) -> Result<Self, Failure> {
        let process = host.process_of(pid).and_then(|pid| host.process(pid));
        match process.filter(|process| !process.zombie) {
            Some(process) => Ok(Self::Process(process)),
            None => Err(Failure::Input(format!("no process has the pid {pid}"))),
        }
    }

    /// The path may be the cgroup's folder too.
    pub fn of_cgroup(node: &Node, given: &str) -> Result<Self, Failure> {
        let tree = &node.directory.tree;
        let hierarchy = tree.hierarchy.as_ref();
        let hierarchy = hierarchy.map_err(|problem| anyhow::anyhow!("{problem}"))?;
        let given_path = Path::new(given);
        let relative = given_path
            .strip_prefix(&hierarchy.mount)
            .unwrap_or(given_path);
        let path = format!("/{}", relative.to_string_lossy().trim_matches('/'));
        if tree.get(&path).is_none() {
            let mount = hierarchy.mount.display();
            return Err(Failure::Input(format!(
                "there is no cgroup {path} under {mount}; /proc/PID/cgroup has a process's"
            )));
        }
        Ok(Self::Cgroup(path))
    }

    pub fn pid(&self) -> Option<Pid> {
        match self {
            Self::Process(process) => Some(process.pid),
            Self::Command(child) => Some(child.pid()),
            Self::Node | Self::Cgroup(_) => None,
        }
    }

    pub fn filter(&self) -> Filter {
        match self {
            Self::Cgroup(path) => Filter::of_cgroup(path),
            _ => Filter::of_cgroup("/"),
        }
    }

    pub fn has_ended(&mut self, host: &Host) -> bool {
        match self {
            Self::Process(process) => host
                .process(process.pid)
                .is_none_or(|now| now.zombie || now.started != process.started),
            Self::Command(child) => child.status().is_some(),
            Self::Node | Self::Cgroup(_) => false,
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Node => "the node".into(),
            Self::Cgroup(path) => format!("cgroup {path}"),
            Self::Process(process) => format!("{} (pid {})", process.name, process.pid),
            Self::Command(_) => "the command".into(),
        }
    }
}
