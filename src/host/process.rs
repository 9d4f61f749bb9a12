//! Processes, as procfs shows them. Any of them may be gone by the time it is read.

use std::io;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use super::maps::{MapsRead, all_mappings, read_maps};
use super::{Host, keyed, list, read};
use crate::model::{CpuTime, Mapping, Pid, Text, text};

#[derive(Clone, Debug)]
pub struct ProcessInfo {
    pub pid: Pid,
    pub parent: Pid,
    pub name: Text,
    /// In ticks since boot. With the pid, it names one process for good.
    pub started: u64,
    pub zombie: bool,
    /// The thread of this id has a CPU, or waits for one.
    pub is_running: bool,
    /// Its last thread will run none of its own code again.
    pub is_exiting: bool,
    /// The thread of this id will run none of its own code again, whatever the others do.
    pub has_left: bool,
    has_execed: bool,
    /// Where its first stack began, which an exec picks at random. It is 0 if that may not be read.
    stack_start: u64,
}

impl ProcessInfo {
    /// An orphan has a parent that it was not forked from, and a parent may have become another program.
    pub fn is_fork_of(&self, parent: &Self) -> bool {
        !self.has_execed && self.stack_start != 0 && self.stack_start == parent.stack_start
    }
}

/// What the agent itself uses.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub cpu: Duration,
    pub resident: Option<u64>,
    pub descriptors: Option<usize>,
    pub max_descriptors: Option<u64>,
}

/// The places of fields in `/proc/PID/stat`, counted from the first after the name.
mod stat {
    pub const STATE: usize = 0;
    pub const PARENT: usize = 1;
    pub const FLAGS: usize = 6;
    pub const THREADS: usize = 17;
    pub const START_TIME: usize = 19;
    pub const STACK_START: usize = 25;

    /// `PF_EXITING` and `PF_FORKNOEXEC`, among the flags.
    pub const IS_EXITING: u64 = 0x4;
    pub const HAS_NOT_EXECED: u64 = 0x40;
}

impl Host {
    pub fn process_file(&self, pid: Pid, name: &str) -> PathBuf {
        self.proc.join(format!("{pid}/{name}"))
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        list(&self.proc)
            .iter()
            .filter_map(|name| self.process(name.parse().ok()?))
            .collect()
    }

    pub fn process(&self, pid: Pid) -> Option<ProcessInfo> {
        let line = std::fs::read(self.process_file(pid, "stat")).ok()?;
        // The name may hold anything, parentheses too.
        let open = line.iter().position(|byte| *byte == b'(')?;
        let close = line.iter().rposition(|byte| *byte == b')')?;
        let after_name = std::str::from_utf8(&line[close + 1..]).ok()?;
        let fields: Vec<_> = after_name.split_whitespace().collect();
        let number = |place: usize| fields.get(place).and_then(|field| field.parse().ok());
        let flags = number(stat::FLAGS).unwrap_or(0);
        Some(ProcessInfo {
            pid,
            parent: fields.get(stat::PARENT)?.parse().ok()?,
            name: text(line.get(open + 1..close)?),
            started: fields.get(stat::START_TIME)?.parse().ok()?,
            // A first thread that has exited is a zombie while the others still run.
            zombie: fields[stat::STATE] == "Z" && fields[stat::THREADS] == "1",
            is_running: fields[stat::STATE] == "R",
            is_exiting: flags & stat::IS_EXITING != 0 && fields[stat::THREADS] == "1",
            has_left: flags & stat::IS_EXITING != 0,
            has_execed: flags & stat::HAS_NOT_EXECED == 0,
            stack_start: number(stat::STACK_START).unwrap_or(0),
        })
    }

    pub fn thread_name(&self, tid: Pid) -> Option<Text> {
        let line = std::fs::read(self.process_file(tid, "comm")).ok()?;
        Some(text(line.strip_suffix(b"\n")?))
    }

    pub fn threads(&self, pid: Pid) -> Vec<Pid> {
        list(self.process_file(pid, "task"))
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect()
    }

    /// The threads of a process and of its descendants.
    pub fn threads_of_family(&self, pid: Pid) -> Vec<Pid> {
        let mut others = self.processes();
        let mut family = vec![pid];
        let mut threads = Vec::new();
        while let Some(parent) = family.pop() {
            threads.extend(self.threads(parent));
            let children = others.extract_if(.., |other| other.parent == parent);
            family.extend(children.map(|child| child.pid));
        }
        threads
    }

    /// A thread through which procfs shows a process's memory and root. It does not through a first thread that has
    /// exited.
    pub fn living_thread(&self, pid: Pid) -> Pid {
        let has_exited = |tid| {
            let root = self.process_file(tid, "root").read_link();
            root.is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        };
        if !has_exited(pid) {
            return pid;
        }
        let mut threads = self.threads(pid).into_iter();
        threads.find(|tid| !has_exited(*tid)).unwrap_or(pid)
    }

    /// The last number of a line of `status`.
    fn status(&self, pid: Pid, key: &str) -> Option<Pid> {
        keyed(&read(self.process_file(pid, "status"))?, key)?
            .split_whitespace()
            .last()?
            .parse()
            .ok()
    }

    pub fn process_of(&self, tid: Pid) -> Option<Pid> {
        self.status(tid, "Tgid")
    }

    /// The id that a process has in its own pid namespace.
    pub fn own_pid(&self, pid: Pid) -> Option<Pid> {
        self.status(pid, "NSpid")
    }

    /// Hands over the executable mappings, until `each` breaks or more than `text_limit` bytes of `maps` are read.
    pub fn read_mappings(
        &self,
        pid: Pid,
        text_limit: u64,
        each: impl FnMut(Mapping) -> ControlFlow<()>,
    ) -> io::Result<MapsRead> {
        let path = self.process_file(self.living_thread(pid), "maps");
        read_maps(&path, text_limit, each)
    }

    /// All executable mappings.
    pub fn mappings(&self, pid: Pid) -> io::Result<Vec<Mapping>> {
        all_mappings(&self.process_file(self.living_thread(pid), "maps"))
    }

    /// The agent's own executable mappings.
    pub fn own_mappings() -> Vec<Mapping> {
        all_mappings("/proc/self/maps".as_ref()).unwrap_or_default()
    }

    /// The user that owns the files which a process makes.
    pub fn user_of(&self, pid: Pid) -> Option<u32> {
        self.status(pid, "Uid")
    }

    /// The time that all CPUs spent on anything but idling.
    pub fn busy_time(&self, part: CpuTime) -> Option<Duration> {
        let stat = read(self.proc.join("stat"))?;
        let ticks: Vec<u64> = stat
            .lines()
            .next()?
            .split_whitespace()
            .filter_map(|field| field.parse().ok())
            .collect();
        let [user, nice, system, _idle, _iowait, irq, softirq, ..] = ticks[..] else {
            return None;
        };
        let in_user = user + nice;
        let in_kernel = system + irq + softirq;
        let busy = match part {
            CpuTime::All => in_user + in_kernel,
            CpuTime::User => in_user,
            CpuTime::Kernel => in_kernel,
        };
        Some(Duration::from_millis(
            busy * 1000 / rustix::param::clock_ticks_per_second(),
        ))
    }

    pub fn usage(&self) -> Usage {
        let pages = read(self.proc.join("self/statm"))
            .and_then(|statm| statm.split(' ').nth(1)?.parse::<u64>().ok());
        Usage {
            cpu: rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime)
                .try_into()
                .unwrap_or_default(),
            resident: pages.map(|pages| pages * rustix::param::page_size() as u64),
            // The listing's own descriptor is not counted.
            descriptors: std::fs::read_dir(self.proc.join("self/fd"))
                .ok()
                .map(|entries| entries.count().saturating_sub(1)),
            max_descriptors: rustix::process::getrlimit(rustix::process::Resource::Nofile).current,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;

    #[test]
    fn hostile_names_and_paths_are_read_whole() {
        let stat = format!("7 (a) S 9 (\n) R 3 {} 55 0", "0 ".repeat(17));
        let maps = b"1000-2000 r-xp 00003000 08:01 12     /a b/\xff (deleted)\n2000-3000 rw-p 0 08:01 12 /data\n5000-6000 rwxp 0 00:00 0 \n";
        let root =
            crate::host::fake_root([("proc/7/stat", stat.as_bytes()), ("proc/7/maps", maps)]);
        let host = Host::under(root.path());
        let process = host.process(7).unwrap();
        assert_eq!(
            (&*process.name, process.parent, process.started),
            ("a) S 9 (\n", 3, 55)
        );
        let mappings = host.mappings(7).unwrap();
        assert_eq!((mappings.len(), mappings[0].offset), (2, 0x3000));
        assert_eq!(
            mappings[0].path.as_os_str().as_bytes(),
            b"/a b/\xff (deleted)"
        );
    }
}
