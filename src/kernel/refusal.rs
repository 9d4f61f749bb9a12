//! Why the kernel refused an event, and the remedy.

use std::io;

use rustix::io::Errno;

use crate::host::{Host, Privilege};
use crate::model::{Attr, Problem, State};

fn denied(cause: &str, remedy: &str) -> Problem {
    Problem::new(State::Denied, format!("permission denied: {cause}"), remedy)
}

/// The default profiles of container runtimes allow the call by the container's capabilities.
fn explain_seccomp(privilege: Privilege) -> Problem {
    let cause = "a seccomp filter blocks perf_event_open";
    let other_profile = "use a profile that allows the call (the chart's value `seccompProfile`)";
    let lacking = match (privilege.perfmon, privilege.sys_admin) {
        (true, true) => return denied(cause, other_profile),
        (false, false) => {
            let remedy = "add CAP_PERFMON to the container, which most default profiles then allow";
            return denied(cause, &format!("{remedy}, or {other_profile}"));
        }
        (true, false) => "CAP_SYS_ADMIN",
        (false, true) => "CAP_PERFMON",
    };
    let reason = "older CRI-O and Podman allow it only with both";
    denied(
        cause,
        &format!("{other_profile}, or add {lacking} too: {reason}"),
    )
}

fn explain_denial(host: &Host, errno: Errno) -> Problem {
    let privilege = host.privilege();
    let paranoid = format!("perf_event_paranoid is {}", privilege.paranoid);
    if errno == Errno::PERM && privilege.seccomp {
        return explain_seccomp(privilege);
    }
    if privilege.user_namespace {
        return denied(
            &format!("{paranoid}, and capabilities in a user namespace do not count"),
            "run in the host's user namespace",
        );
    }
    if privilege.paranoid >= 3 && !privilege.sys_admin {
        return denied(
            &format!("{paranoid}, which needs CAP_SYS_ADMIN"),
            "run as root with CAP_SYS_ADMIN, or `sysctl kernel.perf_event_paranoid=2` and grant CAP_PERFMON",
        );
    }
    if !privilege.sys_admin && !privilege.perfmon {
        return denied(
            &format!("{paranoid}, which needs CAP_PERFMON"),
            "run as root, or `setcap cap_perfmon,cap_sys_ptrace,cap_syslog,cap_dac_read_search,cap_ipc_lock+ep` on the binary",
        );
    }
    denied(
        "the agent has the capability, so a security module or lockdown refuses",
        "see the audit log",
    )
}

fn lacks_pmu_for(host: &Host, attr: &Attr) -> bool {
    attr.is_hardware()
        && host.core_pmus().is_empty()
        && !host.pmus().iter().any(|pmu| pmu.kind == attr.pmu)
}

fn explain_missing_pmu(host: &Host) -> Problem {
    let machine = if host.machine.virtualized {
        "this virtual machine"
    } else {
        "this machine"
    };
    Problem::unsupported(
        format!("{machine} has no hardware PMU"),
        "use an instance type or hypervisor setting that exposes the PMU; software events work without one",
    )
}

pub(super) fn explain(host: &Host, attr: &Attr, error: &io::Error) -> Problem {
    let failed = |remedy: &str| Problem::new(State::Failed, error.to_string(), remedy);
    match Errno::from_io_error(error) {
        // This comes first, since without a free descriptor the list of PMUs reads as empty.
        Some(Errno::MFILE | Errno::NFILE) => {
            failed("raise the limit on open files, or select fewer cgroups")
        }
        _ if lacks_pmu_for(host, attr) => explain_missing_pmu(host),
        Some(errno @ (Errno::ACCESS | Errno::PERM)) => explain_denial(host, errno),
        // Podman's profile answers so for a call that it does not list.
        Some(Errno::NOSYS)
            if host.privilege().seccomp && host.sysctl("perf_event_paranoid").is_some() =>
        {
            explain_seccomp(host.privilege())
        }
        Some(Errno::NOSYS) => Problem::unsupported(
            "the kernel has no perf events",
            "use a kernel with CONFIG_PERF_EVENTS",
        ),
        Some(Errno::BUSY) => failed("another tool holds this PMU exclusively; wait for it to end"),
        Some(
            Errno::NOENT
            | Errno::NODEV
            | Errno::OPNOTSUPP
            | Errno::INVAL
            | Errno::TOOBIG
            | Errno::NODATA,
        ) => Problem::unsupported(
            format!("this CPU or kernel lacks it: {error}"),
            "`pmuscope list` shows the events that it has",
        ),
        _ => failed("run `pmuscope doctor`"),
    }
}

impl Problem {
    /// Explains an error of mapping a ring or an AUX buffer.
    pub fn unmappable(error: &io::Error) -> Self {
        let remedy = "grant CAP_IPC_LOCK, or raise the locked-memory limit (`ulimit -l`) or kernel.perf_event_mlock_kb";
        Self::new(
            State::Failed,
            format!("cannot map even the smallest ring: {error}"),
            remedy,
        )
    }
}
