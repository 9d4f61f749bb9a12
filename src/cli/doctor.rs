//! `doctor`: tries each source, and says what stands in the way of those that do not work.

use std::io::Write;
use std::path::PathBuf;

use rustix::process::{Resource, getrlimit};

use super::{Failure, Outcome};
use crate::config::{Config, Session, SessionKind, SymbolDepth};
use crate::count::Counting;
use crate::kernel::Node;
use crate::model::{Source, printable};
use crate::sample::Sessions;
use crate::symbols::{ModuleKey, ModuleStore, Settings};

#[derive(clap::Args)]
pub struct Doctor {
    /// The config whose sources are tried. Without one, the default and every other kind of session
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

fn facts(node: &Node) -> Vec<(&'static str, String)> {
    let (host, privilege) = (&node.host, node.host.privilege());
    let or_none = |names: Vec<String>| {
        if names.is_empty() {
            "none".into()
        } else {
            names.join(", ")
        }
    };
    let held = |flags: &[(bool, &str)]| {
        or_none(
            flags
                .iter()
                .filter(|flag| flag.0)
                .map(|flag| flag.1.to_owned())
                .collect(),
        )
    };
    let limit = |resource| {
        getrlimit(resource)
            .current
            .map_or("unlimited".into(), |limit| limit.to_string())
    };
    let sysctl = |name| {
        host.sysctl(name)
            .map_or("absent".into(), |value| value.to_string())
    };
    let hierarchy = node.directory.tree.hierarchy.as_ref();
    let (perfmon, admin, ptrace) = (
        (privilege.perfmon, "CAP_PERFMON"),
        (privilege.sys_admin, "CAP_SYS_ADMIN"),
        (privilege.sys_ptrace, "CAP_SYS_PTRACE"),
    );
    vec![
        (
            "kernel",
            rustix::system::uname()
                .release()
                .to_string_lossy()
                .into_owned(),
        ),
        (
            "cpu",
            format!(
                "{} x {} ({})",
                host.online().0.len(),
                host.machine.cpu_model,
                host.machine.arch
            ),
        ),
        ("virtualized", host.machine.virtualized.to_string()),
        (
            "hardware_pmu",
            or_none(host.core_pmus().into_iter().map(|pmu| pmu.name).collect()),
        ),
        ("perf_event_paranoid", sysctl("perf_event_paranoid")),
        (
            "capabilities",
            held(&[
                perfmon,
                admin,
                ptrace,
                (privilege.syslog, "CAP_SYSLOG"),
                (privilege.ipc_lock, "CAP_IPC_LOCK"),
            ]),
        ),
        (
            "confinement",
            held(&[
                (privilege.seccomp, "seccomp"),
                (privilege.user_namespace, "user namespace"),
                (privilege.pid_namespace, "pid namespace"),
            ]),
        ),
        ("nmi_watchdog", sysctl("nmi_watchdog")),
        ("open_files_limit", limit(Resource::Nofile)),
        ("locked_memory_limit", limit(Resource::Memlock)),
        (
            "cgroups",
            hierarchy.map_or_else(ToString::to_string, |found| {
                format!("{} at {}", found.version(), found.mount.display())
            }),
        ),
        (
            "tracefs",
            host.tracepoints()
                .map_or("not mounted".into(), |events| events.display().to_string()),
        ),
    ]
}

fn kernel_symbols(node: &Node, config: &Config) -> Source {
    let problems = match ModuleStore::start(node.host.clone(), Settings::live(config)) {
        Ok(store) => {
            let kernel = store.open(ModuleKey::Kernel, None, SymbolDepth::Elf);
            store.inspect(&kernel, &[0], &[]).problems
        }
        Err(error) => vec![crate::model::Problem::degraded(
            format!("no thread can be started: {error}"),
            "raise the limit on processes",
        )],
    };
    Source::new(
        "symbols",
        "kernel".into(),
        true,
        "kallsyms".into(),
        problems,
    )
}

impl Doctor {
    fn sources(&self, node: &Node, config: &Config) -> Vec<Source> {
        let mut sources: Vec<_> = Counting::new(node.clone(), config)
            .read()
            .into_iter()
            .map(|report| report.source)
            .collect();
        let unused = |kind: &&SessionKind| {
            self.config.is_none()
                && **kind != SessionKind::Tscpu
                && config.sessions().all(|session| session.kind != **kind)
        };
        let sessions = config.sessions().cloned().chain(
            SessionKind::ALL
                .iter()
                .filter(unused)
                .map(|kind| Session::of(*kind)),
        );
        sources.extend(sessions.filter_map(|session| Sessions::try_out(node, config, &session)));
        sources.push(kernel_symbols(node, config));
        sources
    }

    pub fn run(self, out: &mut impl Write) -> Outcome {
        super::run::raise_limits();
        let (mut config, (node, _)) = (
            Config::load(self.config.as_deref()).map_err(Failure::Input)?,
            Node::real(),
        );
        config.paused = false;
        let (facts, sources) = (facts(&node), self.sources(&node, &config));
        if self.json {
            let host: std::collections::BTreeMap<_, _> = facts.into_iter().collect();
            return Ok(writeln!(
                out,
                "{:#}",
                serde_json::json!({"host": host, "sources": sources})
            )?);
        }
        facts
            .iter()
            .try_for_each(|(name, value)| writeln!(out, "{name:<21} {}", printable(value)))?;
        writeln!(out)?;
        for source in sources {
            writeln!(
                out,
                "{}",
                printable(
                    format!(
                        "{:<12} {} {:<12} {}",
                        <&str>::from(source.state),
                        source.role,
                        source.name,
                        source.detail
                    )
                    .trim_end()
                )
            )?;
            for problem in source.problems {
                writeln!(
                    out,
                    "{:12} cause: {}\n{0:12} remedy: {}",
                    "",
                    printable(&problem.cause),
                    printable(&problem.remedy)
                )?;
            }
        }
        Ok(())
    }
}
