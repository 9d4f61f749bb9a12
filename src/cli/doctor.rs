//! `doctor`: tries each source, and says what stands in the way of those that do not work.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

use super::verify::{self, Verdict};
use super::{Failure, Outcome};
use crate::config::{Config, Session, SessionKind, SymbolDepth};
use crate::count::Counting;
use crate::kernel::{Node, wait};
use crate::model::{Source, printable};
use crate::runtimes;
use crate::sample::{self, Assignment};
use crate::series::{Status, report_runtimes};
use crate::symbols::{ModuleKey, ModuleStore, Settings};

#[derive(clap::Args)]
pub struct Doctor {
    /// The config whose sources are tried. Without one, the default and every other kind of session
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Run workloads with known answers, and fail unless the sources measure them rightly
    #[arg(long, conflicts_with = "config")]
    verify: bool,
    #[arg(long)]
    json: bool,
}

fn list_or_none<S: std::borrow::Borrow<str>>(names: &[S]) -> String {
    if names.is_empty() {
        "none".into()
    } else {
        names.join(", ")
    }
}

/// Lists the names whose condition holds.
fn those_that_hold(conditions: &[(&str, bool)]) -> String {
    let held = conditions.iter().filter(|(_, holds)| *holds);
    let names: Vec<_> = held.map(|(name, _)| *name).collect();
    list_or_none(&names)
}

fn resource_limit(resource: Resource) -> String {
    match getrlimit(resource).current {
        Some(limit) => limit.to_string(),
        None => "unlimited".into(),
    }
}

/// What decides which sources can work here, by name.
fn facts(node: &Node) -> Vec<(&'static str, String)> {
    let host = &node.host;
    let machine = &host.machine;
    let sysctl = |name| match host.sysctl(name) {
        Some(value) => value.to_string(),
        None => "absent".into(),
    };
    let uname = rustix::system::uname();
    let cpus = host.online().0.len();
    let cpu = format!("{cpus} x {} ({})", machine.cpu_model, machine.arch);
    let core_pmus: Vec<_> = host.core_pmus().into_iter().map(|pmu| pmu.name).collect();
    let privilege = host.privilege();
    let capabilities = those_that_hold(&[
        ("CAP_PERFMON", privilege.perfmon),
        ("CAP_SYS_ADMIN", privilege.sys_admin),
        ("CAP_SYS_PTRACE", privilege.sys_ptrace),
        ("CAP_SYSLOG", privilege.syslog),
        ("CAP_IPC_LOCK", privilege.ipc_lock),
    ]);
    let confinement = those_that_hold(&[
        ("seccomp", privilege.seccomp),
        ("user namespace", privilege.user_namespace),
        ("pid namespace", privilege.pid_namespace),
    ]);
    let cgroups = match &node.directory.tree.hierarchy {
        Ok(hierarchy) => {
            let place = format!("{} at {}", hierarchy.version(), hierarchy.mount.display());
            match hierarchy.missing_services() {
                Some(problem) => format!("{place}; {problem}"),
                None => place,
            }
        }
        Err(problem) => problem.to_string(),
    };
    let tracefs = match host.tracepoints() {
        Some(folder) => folder.display().to_string(),
        None => "not mounted".into(),
    };
    vec![
        ("kernel", uname.release().to_string_lossy().into_owned()),
        ("cpu", cpu),
        ("virtualized", machine.virtualized.to_string()),
        ("hardware_pmu", list_or_none(&core_pmus)),
        ("perf_event_paranoid", sysctl("perf_event_paranoid")),
        ("capabilities", capabilities),
        ("confinement", confinement),
        ("nmi_watchdog", sysctl("nmi_watchdog")),
        ("open_files_limit", resource_limit(Resource::Nofile)),
        ("locked_memory_limit", resource_limit(Resource::Memlock)),
        ("cgroups", cgroups),
        ("tracefs", tracefs),
    ]
}

fn write_facts(out: &mut impl Write, facts: &[(&str, String)]) -> io::Result<()> {
    for (name, value) in facts {
        writeln!(out, "{name:<21} {}", printable(value))?;
    }
    writeln!(out)
}

fn write_source(out: &mut impl Write, source: &Source) -> io::Result<()> {
    let state = <&str>::from(source.state);
    let heading = format!(
        "{state:<12} {} {:<12} {}",
        source.role, source.name, source.detail
    );
    writeln!(out, "{}", printable(heading.trim_end()))?;
    for problem in &source.problems {
        writeln!(out, "{:12} cause: {}", "", printable(&problem.cause))?;
        writeln!(out, "{:12} remedy: {}", "", printable(&problem.remedy))?;
    }
    Ok(())
}

fn kernel_symbols(store: &ModuleStore) -> Source {
    let kernel = store.open(ModuleKey::Kernel, None, SymbolDepth::Elf);
    let problems = store.inspect(&kernel, &[0], &[]).problems;
    Source::new(
        "symbols",
        "kernel".into(),
        true,
        "kallsyms".into(),
        problems,
    )
}

/// They count for a moment, so that they can tell their overhead.
fn try_groups(node: &Node, config: &Config) -> Vec<Source> {
    const TRIAL: Duration = Duration::from_millis(300);
    let mut counting = Counting::new(node.clone(), config);
    let end = Instant::now() + TRIAL;
    while config.groups().next().is_some() && Instant::now() < end {
        let due = counting.due().map_or(end, |due| due.min(end));
        wait(
            counting.wakeups(),
            due.saturating_duration_since(Instant::now()),
        );
        counting.reconcile();
    }
    counting
        .read()
        .into_iter()
        .map(|report| report.source)
        .collect()
}

impl Doctor {
    /// The config's sessions. Without a file, every other kind that needs no settings is tried too.
    fn sessions_to_try(&self, config: &Config) -> Vec<Session> {
        let mut sessions: Vec<_> = config.sessions().cloned().collect();
        if self.config.is_some() {
            return sessions;
        }
        for kind in SessionKind::ALL {
            let is_listed = sessions.iter().any(|session| session.kind == *kind);
            if !is_listed && !kind.has_required_keys() {
                sessions.push(Session::of(*kind));
            }
        }
        sessions
    }

    fn sources(&self, node: &Node, store: &ModuleStore, config: &Config) -> Vec<Source> {
        let mut sources = Vec::new();
        node.overhead.set_budget(config.limits.overhead.0);
        sources.extend(try_groups(node, config));
        let shared_config = Arc::new(config.clone());
        for session in self.sessions_to_try(config) {
            if let Some(assignment) = Assignment::new(&node.host, &shared_config, &session) {
                let mut status = Status::default();
                let (event, overhead) = sample::try_out(node, store, &assignment);
                status.note(&event);
                status.overhead = overhead;
                sources.push(status.source(session.name().into(), session.kind.word()));
            }
        }
        sources.push(kernel_symbols(store));
        let processes = runtimes::survey(&node.host, store, &config.languages);
        for report in report_runtimes(processes.iter()) {
            sources.push(report.source);
        }
        sources
    }

    fn verify(&self, out: &mut impl Write) -> Outcome {
        let (node, _cgroup_watch) = Node::real();
        let facts = facts(&node);
        let checks = verify::run_checks(&node);
        if self.json {
            let version = env!("CARGO_PKG_VERSION");
            let report = serde_json::json!({"version": version, "host": BTreeMap::from_iter(facts), "checks": checks});
            writeln!(out, "{report:#}")?;
        } else {
            write_facts(out, &facts)?;
            verify::write(out, &checks)?;
        }
        out.flush()?;
        if checks.iter().any(|check| check.verdict == Verdict::Failed) {
            return Err(Failure::Status(super::EXIT_FAILED));
        }
        Ok(())
    }

    pub fn run(self, out: &mut impl Write) -> Outcome {
        super::run::raise_limits();
        if self.verify {
            return self.verify(out);
        }
        let mut config = Config::load(self.config.as_deref()).map_err(Failure::Input)?;
        config.paused = false;
        let (node, _cgroup_watch) = Node::real();
        let facts = facts(&node);
        let store = ModuleStore::start(node.host.clone(), Settings::live(&config))?;
        let sources = self.sources(&node, &store, &config);
        if self.json {
            let host = BTreeMap::from_iter(facts);
            let report = serde_json::json!({"host": host, "sources": sources});
            writeln!(out, "{report:#}")?;
            return Ok(());
        }
        write_facts(out, &facts)?;
        for source in &sources {
            write_source(out, source)?;
        }
        Ok(())
    }
}
