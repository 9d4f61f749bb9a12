//! The workload that suits the agent least: two processes, in two cgroups, pass a byte to and fro on one CPU.

use super::{Cgroup, Process, figure, folder, shell, until, work};

pub struct PingPong {
    pub processes: [Process; 2],
    pub cgroups: [Cgroup; 2],
    _pipes: tempfile::TempDir,
}

impl PingPong {
    /// Its cgroups are `ping` and `pong`, below `top`.
    pub fn start(top: &Cgroup, cpu: u32) -> Self {
        Self::served_by("ping", top, cpu)
    }

    /// Each trip takes 300 µs. A build without optimization keeps up with tracing that.
    pub fn slow(top: &Cgroup, cpu: u32) -> Self {
        Self::served_by("slow-ping", top, cpu)
    }

    fn served_by(first_mode: &str, top: &Cgroup, cpu: u32) -> Self {
        let pipes = folder();
        let place = pipes.path().display();
        shell(&format!("mkfifo {place}/a {place}/b"));
        let cgroups = [top.child("ping"), top.child("pong")];
        let start = |index: usize, mode: &str, from: &str, to: &str| {
            let relay = format!(
                "exec taskset -c {cpu} {} {mode} 1e12 0<>{place}/{from} 1<>{place}/{to}",
                work()
            );
            cgroups[index].start(&["sh", "-c", &relay])
        };
        let processes = [start(0, first_mode, "a", "b"), start(1, "pong", "b", "a")];
        until("the first trip", || writes(&processes[1]) > 10.0);
        Self {
            processes,
            cgroups,
            _pipes: pipes,
        }
    }

    pub fn trips(&self) -> f64 {
        writes(&self.processes[1])
    }
}

/// The calls of `write` that a process has made, by the kernel's count.
pub fn writes(process: &Process) -> f64 {
    figure(&process.proc("io"), "syscw:")
}

/// The times that a process has left its CPU, by the kernel's count.
pub fn switches(process: &Process) -> f64 {
    let status = process.proc("status");
    figure(&status, "voluntary_ctxt_switches:") + figure(&status, "nonvoluntary_ctxt_switches:")
}
