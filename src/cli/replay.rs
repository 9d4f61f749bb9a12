//! `replay`: recordings, printed or served.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::run::Serving;
use super::{Failure, Outcome};
use crate::agent::{Recording, Sources};
use crate::config::{Config, SymbolDepth};
use crate::export::cachelines::{self, Addresses};
use crate::export::{folded, pprof, prometheus, table};
use crate::history::Contents;
use crate::model::{ContendedLine, Contention, Labels, Report, Set, Snapshot};
use crate::sample::{self, Replayed};
use crate::series::{Scopes, report_recording};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Table,
    Prometheus,
    Folded,
    Pprof,
}

#[derive(clap::Args)]
pub struct Replay {
    #[command(flatten)]
    input: Input,
    #[arg(long, default_value = "table", conflicts_with = "listen")]
    format: Format,
    #[command(flatten)]
    serving: Serving,
}

#[derive(clap::Args)]
struct Input {
    /// perf.data files, gzipped or not (- is standard input), or folders of `perf record --threads` or of TS CPU slices
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// How many functions, system calls or cache lines to show [default: 10]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=1_000_000))]
    top: Option<u32>,
    /// The folder that the recording's paths start from
    #[arg(long, value_name = "DIR", default_value = "/")]
    symfs: PathBuf,
    /// How far to name code: none, elf, or dwarf for source lines [default: elf]
    #[arg(long, value_name = "DEPTH")]
    symbols: Option<SymbolDepth>,
    /// The ELF file that names the functions of TS CPU slices
    #[arg(long, value_name = "FILE")]
    firmware: Option<PathBuf>,
    /// List the most contended cache lines instead, to find false sharing
    #[arg(long, conflicts_with_all = ["format", "listen"])]
    cachelines: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Printing,
    Serving,
}

/// What the recordings have to show.
struct Findings {
    reports: Vec<Report>,
    /// Empty unless they are served.
    history: Contents,
    /// The most contended first.
    contended_lines: Vec<ContendedLine>,
    contention: Contention,
    /// The name of the machine that made them.
    node: String,
}

impl Findings {
    fn of(replayed: Replayed, config: &Config, purpose: Purpose) -> Self {
        let mut history = Contents::default();
        let mut reports = Vec::new();
        let mut contended_lines = Vec::new();
        let mut contentions = replayed.runs.iter().map(|one| one.run.method.contention);
        let contention = contentions
            .find(|one| *one != Contention::Unrelated)
            .unwrap_or_default();
        for mut one in replayed.runs {
            contended_lines.append(&mut one.run.contended_lines);
            if purpose == Purpose::Serving {
                let scopes = Scopes::new(&config.clone().for_recording().cgroups, &one.settings);
                history.add_recording(&one.name, scopes, &one.run);
            }
            reports.push(report_recording(&one.name, &one.settings, config, one.run));
        }
        let hostname = replayed.hostname.as_deref().filter(|name| !name.is_empty());
        Self {
            reports,
            history,
            contended_lines: ContendedLine::joined(contended_lines),
            contention,
            node: hostname.unwrap_or("replay").to_owned(),
        }
    }

    /// Logs each problem once, however many sessions of the recording have it.
    fn log_problems(&self) {
        let mut logged = Set::default();
        for report in &self.reports {
            for problem in &report.source.problems {
                if logged.insert(&problem.cause) {
                    tracing::warn!("{problem}");
                }
            }
        }
    }
}

impl Input {
    /// What is wrong with a recording is logged, and what could be read is returned.
    fn read(self, config: &Config, purpose: Purpose) -> Result<Findings, Failure> {
        if !self.symfs.is_dir() {
            return Err(Failure::Input(format!(
                "--symfs: {} is not a folder",
                self.symfs.display()
            )));
        }
        let Self {
            paths,
            top,
            symfs,
            symbols,
            firmware,
            cachelines,
        } = self;
        let replay = sample::Replay {
            paths: &paths,
            config,
            top: top.map(|top| top as usize),
            symfs,
            symbols,
            firmware,
            cachelines,
        };
        let replayed = replay.run().map_err(Failure::Input)?;
        if replayed.unverified {
            tracing::warn!(
                "the recording is of another machine and has no build ids, so names come from this machine's files and may be wrong (use --symfs)"
            );
        }
        let findings = Findings::of(replayed, config, purpose);
        findings.log_problems();
        Ok(findings)
    }
}

impl Replay {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        if self.serving.listen.is_some() {
            return self.serving.serve(|config| {
                let findings = self.input.read(config, Purpose::Serving)?;
                let recording = Recording {
                    reports: Arc::new(findings.reports),
                    history: Arc::new(findings.history),
                };
                Ok((Sources::Recorded(recording), findings.node))
            });
        }
        if self.format == Format::Pprof && std::io::stdout().is_terminal() {
            return Err(Failure::Input(
                "a pprof profile is binary; send it to a file with > profile.pb.gz".into(),
            ));
        }
        // The default sessions have no setting that a recording would take, so they are not read.
        let config = match self.serving.config.as_deref() {
            None => Config::default(),
            file => Config::load(file).map_err(Failure::Input)?,
        };
        let cachelines = self.input.cachelines;
        let findings = self.input.read(&config, Purpose::Printing)?;
        let node = config.node.unwrap_or(findings.node);
        let labels = Labels::new(&[("node", &node)]);
        let snapshot = Arc::new(Snapshot::new(labels, &findings.reports));
        match self.format {
            Format::Table if cachelines => {
                cachelines::write(
                    out,
                    &findings.contended_lines,
                    findings.contention,
                    Addresses::Shown,
                )?;
            }
            Format::Table => table::write(out, &snapshot)?,
            Format::Prometheus => prometheus::write(out, &snapshot, prometheus::Format::Classic)?,
            Format::Folded => {
                out.write_all(folded::encode(&snapshot.profiles(), "/").as_bytes())?
            }
            Format::Pprof => out.write_all(&pprof::encode(&snapshot.profiles(), "/")?)?,
        }
        Ok(())
    }
}
