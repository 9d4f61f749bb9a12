//! `replay`: recordings, printed or served.

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::run::Serving;
use super::{Failure, Outcome};
use crate::agent::Sources;
use crate::config::{Config, SymbolDepth};
use crate::export::{folded, pprof, prometheus, table};
use crate::model::{Labels, Set, Snapshot};
use crate::sample::{self, Replayed};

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
    /// perf.data files (- is standard input), or folders of TS CPU slices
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

/// Logs each problem once, however many sessions of the recording have it.
fn log_problems(replayed: &Replayed) {
    let mut logged = Set::default();
    for report in &replayed.reports {
        for problem in &report.source.problems {
            if logged.insert(&problem.cause) {
                tracing::warn!("{problem}");
            }
        }
    }
    if replayed.unverified {
        tracing::warn!(
            "the recording is of another machine and has no build ids, so names come from this machine's files and may be wrong (use --symfs)"
        );
    }
}

impl Input {
    /// What is wrong with a recording is logged, and what could be read is returned with its machine's name.
    fn read(self, config: &Config) -> Result<(Replayed, String), Failure> {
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
        log_problems(&replayed);
        let node = replayed
            .hostname
            .as_deref()
            .filter(|name| !name.is_empty())
            .unwrap_or("replay")
            .to_owned();
        Ok((replayed, node))
    }
}

impl Replay {
    pub fn run(self, out: &mut impl Write) -> Outcome {
        if self.serving.listen.is_some() {
            return self.serving.serve(|config| {
                let (replayed, node) = self.input.read(config)?;
                Ok((Sources::Recorded(replayed.reports), node))
            });
        }
        if self.format == Format::Pprof && std::io::stdout().is_terminal() {
            return Err(Failure::Input(
                "a pprof profile is binary; send it to a file with > profile.pb.gz".into(),
            ));
        }
        let config = Config::load(self.serving.config.as_deref()).map_err(Failure::Input)?;
        let cachelines = self.input.cachelines;
        let (replayed, recorded_node) = self.input.read(&config)?;
        let node = config.node.unwrap_or(recorded_node);
        let labels = Labels::new(&[("node", &node)]);
        let snapshot = Arc::new(Snapshot::new(labels, &replayed.reports));
        match self.format {
            Format::Table if cachelines => table::write_cachelines(out, &replayed.lines)?,
            Format::Table => table::write(out, &snapshot)?,
            Format::Prometheus => {
                let text = prometheus::encode(&snapshot, prometheus::Format::Classic, false)?;
                out.write_all(&text)?;
            }
            Format::Folded => out.write_all(folded::encode(&snapshot.profiles, "/").as_bytes())?,
            Format::Pprof => out.write_all(&pprof::encode(&snapshot.profiles, "/")?)?,
        }
        Ok(())
    }
}
