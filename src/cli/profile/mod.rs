//! `profile`: samples now, through the agent's own pipeline, with no agent and no config.

mod child;
mod sampling;
mod target;

use std::ffi::OsString;
use std::io::{self, Write};
use std::pin::pin;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use child::Child;
pub use child::Launch;
use sampling::{Ending, Sampled, Sampling};
use serde_json::json;
use target::Target;

use super::output::Output;
use super::run::{forbid_core_dumps, raise_limits, stop_signal};
use super::{Failure, Outcome, client};
use crate::config::{Config, Session, SessionKind, Share, Span, SymbolDepth};
use crate::export::cachelines::{self, Addresses};
use crate::export::page::{self, Stacks};
use crate::export::{folded, functions, pprof, table};
use crate::history::Split;
use crate::kernel::Node;
use crate::model::{self, Contention, FinishedRun, Labels, Pid, Snapshot};
use crate::sample::Assignment;
use crate::series::report_recording;

const DEFAULT_DURATION: Duration = Duration::from_secs(10);
/// Every CPU is sampled, whatever the target, so a large node gets the lower one.
const FREQUENCY: u64 = 499;
const FREQUENCY_ON_MANY_CPUS: u64 = 99;
const MANY_CPUS: usize = 16;
/// Sampling has no gaps. Its runs are this long, so that each is named while its processes are fresh.
const RUN: &str = "10s";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Folded,
    Pprof,
    Html,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("target").args(["pid", "cgroup", "command"]))]
pub struct Profile {
    /// A process, with its children
    #[arg(long, short)]
    pid: Option<Pid>,
    /// A cgroup, with those below it
    #[arg(long, value_name = "PATH")]
    cgroup: Option<String>,
    /// The kind of session, as in the config: cpu, offcpu, memory, branch, runqueue or syscall
    #[arg(long, default_value = "cpu")]
    kind: SessionKind,
    /// How long to sample [default: 10s, or until the command ends]
    #[arg(long, short)]
    duration: Option<Span>,
    /// Samples a second on each CPU [default: 499, or 99 with more than 16 CPUs]
    #[arg(long, short = 'F', value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    frequency: Option<u64>,
    /// The share of each CPU's time that tracing switches or calls may take. Past it, busy CPUs are traced in slices
    #[arg(long, default_value = "10%", value_name = "SHARE")]
    overhead: Share,
    /// Make this name the root frame of each stack
    #[arg(long, ignore_case = true)]
    by: Option<Split>,
    #[arg(long, default_value = "table", ignore_case = true)]
    format: Format,
    /// How many functions a table shows
    #[arg(long, default_value_t = 20, value_name = "N")]
    top: usize,
    /// How far to name code: none, elf, or dwarf for source lines
    #[arg(long, default_value = "elf", value_name = "DEPTH")]
    symbols: SymbolDepth,
    #[command(flatten)]
    output: Output,
    /// A command to run and sample, with its children
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Profile {
    fn target(&self, node: &Node) -> Result<Target, Failure> {
        if let Some(pid) = self.pid {
            return Target::of_pid(&node.host, pid);
        }
        if let Some(path) = &self.cgroup {
            return Target::of_cgroup(node, path);
        }
        if self.command.is_empty() {
            return Ok(Target::Node);
        }
        // What the command prints would spoil a result that a program is to read.
        let stdout = match (self.output.file(), self.format) {
            (Some(_), _) | (None, Format::Table) => Stdio::inherit(),
            (None, _) => io::stderr().into(),
        };
        Ok(Target::Command(Child::launch(&self.command, stdout)?))
    }

    fn assignment(&self, node: &Node, target: &Target) -> Result<Assignment, Failure> {
        let kind = self.kind.word();
        if self.kind.has_required_keys() {
            return Err(Failure::Input(format!(
                "--kind {kind} has settings that only a config can give: run the agent with such a session"
            )));
        }
        let has_frequency = self.kind.has_key("frequency");
        if self.frequency.is_some() && !has_frequency {
            return Err(Failure::Input(format!("--kind {kind} has no --frequency")));
        }
        let usual = match node.host.online().0.len() {
            ..=MANY_CPUS => FREQUENCY,
            _ => FREQUENCY_ON_MANY_CPUS,
        };
        let session = json!({
            "kind": kind,
            "duration": RUN,
            "every": RUN,
            "stacks": true,
            "cpu_budget": "100%",
            "top": self.top.min(1000),
            "frequency": has_frequency.then(|| self.frequency.unwrap_or(usual)),
            "processes": Vec::from_iter(target.pid()),
        });
        let config = json!({
            "cgroups": {"include": "/**"},
            "counters": [],
            "sessions": [session],
            "symbols": self.symbols.word(),
        });
        let config = Arc::new(Config::parse(&config.to_string()).map_err(Failure::Input)?);
        let mut sessions = config.sessions();
        let assignment = sessions.find_map(|one| Assignment::new(&node.host, &config, one));
        let mut assignment =
            assignment.ok_or_else(|| anyhow!("--kind {kind} does not apply to this machine"))?;
        // No other cgroup's files and memory are then read, and none of their problems is reported.
        if let Target::Cgroup(path) = target
            && crate::sample::names_functions(self.kind)
        {
            let narrowed = assignment.settings.narrow_to_cgroup(path);
            narrowed.map_err(Failure::Input)?;
        }
        Ok(assignment)
    }

    fn write_profile(&self, mut profile: model::Profile, title: &str) -> Outcome {
        // Idle workers would bury every other wait.
        let has_reasons = profile.rows.iter().any(|row| row.reason.is_some());
        let is_for_people = matches!(self.format, Format::Table | Format::Html);
        let by = self
            .by
            .or((has_reasons && is_for_people).then_some(Split::Reason));
        if let Some(split) = by {
            split.apply(&mut profile);
        }
        self.output.write(|out| match self.format {
            Format::Table => {
                match by {
                    Some(_) => functions::write_by_root(out, &profile, self.top)?,
                    None => functions::write(out, &profile, self.top)?,
                }
                if profile.contention != Contention::Unrelated {
                    profile.contended_lines.truncate(self.top);
                    writeln!(out)?;
                    cachelines::write(
                        out,
                        &profile.contended_lines,
                        profile.contention,
                        Addresses::Hidden,
                    )?;
                }
                Ok(())
            }
            Format::Folded => folded::write(out, &[Arc::new(profile)], "/"),
            Format::Pprof => pprof::write(out, &[Arc::new(profile)], "/"),
            Format::Html => page::write_standalone(out, title, &Stacks::of(&profile)),
        })
    }

    /// A kind that names no functions has histograms, as in `replay`.
    fn write_measures(&self, mut run: FinishedRun, target: &Target, settings: &Session) -> Outcome {
        let counts = run
            .measures
            .iter()
            .filter_map(|measure| match &measure.value {
                model::Value::Histogram(histogram) => Some(histogram.count()),
                model::Value::Number(_) => None,
            });
        run.samples = counts.sum();
        // A cgroup that did nothing would get a table for its throttled time alone.
        let times = &mut run.cgroup_times.cgroups;
        times.retain(|_, growth| !growth.during.is_zero());
        let mut report = report_recording(settings.name(), settings, &Config::default(), run);
        report.blocks.retain(|block| {
            let owner = block.owner.as_ref();
            owner.is_none_or(|owner| target.shows_cgroup(&owner.path))
        });
        let snapshot = Snapshot::new(Labels::default(), [&report]);
        self.output.write(|out| table::write(out, &snapshot))
    }

    fn write(&self, sampled: Sampled, target: &Target, settings: &Session) -> Outcome {
        for problem in &sampled.problems {
            tracing::warn!("{problem}");
        }
        for (reason, count) in sampled.dropped.iter() {
            tracing::warn!("dropped, as {reason}: {count}");
        }
        let Some(run) = sampled.run else {
            let (kind, name) = (self.kind.word(), target.name());
            return Err(anyhow!(
                "there are no {kind} samples of {name}: it was idle, or too brief (--kind offcpu shows where threads block)"
            ).into());
        };
        let title = match &self.command[..] {
            [program, ..] => program.to_string_lossy().into_owned(),
            [] => target.name(),
        };
        match model::Profile::of_run(&settings.name().into(), &run) {
            Some(profile) => self.write_profile(profile, &title),
            None => self.write_measures(run, target, settings),
        }
    }

    fn check(&self) -> Outcome {
        let needs_functions = self.format != Format::Table || self.by.is_some();
        if needs_functions && !crate::sample::names_functions(self.kind) {
            let kind = self.kind.word();
            return Err(Failure::Input(format!(
                "--kind {kind} has no stacks, so it has only --format table, and no --by"
            )));
        }
        self.output
            .check(matches!(self.format, Format::Table | Format::Folded))
    }

    pub fn run(self) -> Outcome {
        self.check()?;
        let (node, cgroups) = Node::real();
        node.overhead.set_budget(self.overhead.0);
        let mut target = self.target(&node)?;
        // After the launch, so that the command has the limits that it would have had.
        raise_limits();
        forbid_core_dumps();
        let assignment = self.assignment(&node, &target)?;
        let settings = assignment.settings.clone();
        let by_default = Some(DEFAULT_DURATION).filter(|_| self.command.is_empty());
        client::runtime()?.block_on(async {
            let mut stop = pin!(stop_signal()?);
            let sampling = Sampling {
                node,
                cgroups,
                assignment,
                target: &mut target,
                duration: self.duration.map(|span| span.0).or(by_default),
            };
            let sampled = sampling.run(stop.as_mut()).await?;
            let (ending, has_samples) = (sampled.ending, sampled.run.is_some());
            let written = self.write(sampled, &target, &settings);
            let Target::Command(child) = &mut target else {
                return written;
            };
            let status = match ending {
                Ending::Interrupted => child.end(),
                Ending::Complete => tokio::select! {
                    status = child.ended() => Some(status),
                    () = stop => child.end(),
                },
            };
            match status {
                // It has said why it could not run.
                Some(failed @ (child::NOT_FOUND | child::NOT_RUNNABLE)) if !has_samples => {
                    Err(Failure::Status(failed))
                }
                _ => pass_on(status, written),
            }
        })
    }
}

/// A command that failed has its status passed on, whatever became of the profile.
fn pass_on(status: Option<u8>, written: Outcome) -> Outcome {
    let Some(failed @ 1..) = status else {
        return written;
    };
    if let Err(Failure::Other(error)) = written {
        let _ = writeln!(
            io::stderr(),
            "error: {}",
            model::printable(&format!("{error:#}"))
        );
    }
    Err(Failure::Status(failed))
}
