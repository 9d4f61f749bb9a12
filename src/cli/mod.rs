//! The commands. Results go to stdout and logs to stderr.

mod doctor;
mod list;
mod replay;
mod run;
mod symbolize;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

use crate::config::{Config, Web};
use crate::model::printable;

#[derive(Parser)]
#[command(version, about, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    run: run::Serving,
    /// The form of log lines
    #[arg(long, global = true, default_value = "text", alias = "log.format")]
    log_format: LogFormat,
    /// The least severe level that is logged: error, warn or info
    #[arg(
        long,
        global = true,
        default_value = "info",
        alias = "log.level",
        value_name = "LEVEL"
    )]
    log_level: tracing::Level,
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent (the default)
    Run(run::Serving),
    /// Validate a config file, with no privilege and on any machine
    Check {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
        /// Validate this web config file too
        #[arg(long = "web.config.file", value_name = "FILE")]
        web_config: Option<PathBuf>,
    },
    /// Show what works on this host, what does not, why, and the remedy
    Doctor(doctor::Doctor),
    /// List the events and presets that are available here
    List(list::List),
    /// Put perf.data files or TS CPU folders through the live pipeline
    Replay(replay::Replay),
    /// Show the symbol at each address
    Symbolize(symbolize::Symbolize),
    /// Print the JSON Schema of the config file
    Schema,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Why a command failed, which decides its exit status.
enum Failure {
    /// Bad usage, config or input.
    Input(String),
    Other(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

type Outcome = Result<(), Failure>;

fn check(out: &mut impl Write, path: &std::path::Path, web_config: Option<PathBuf>) -> Outcome {
    let config = Config::load(Some(path)).map_err(Failure::Input)?;
    config
        .otlp
        .with_environment(&|name| std::env::var(name).ok())
        .map_err(Failure::Input)?;
    web_config
        .map(|path| {
            Web::load(&path)
                .map_err(|reason| Failure::Input(format!("{}: {reason}", path.display())))
        })
        .transpose()?;
    Ok(writeln!(
        out,
        "{}: ok (groups: {}, sessions: {})",
        path.display(),
        config.groups().count(),
        config.sessions().count()
    )?)
}

fn execute(command: Command) -> Outcome {
    let out = &mut io::BufWriter::new(io::stdout());
    match command {
        Command::Run(serving) => serving.run_agent()?,
        Command::Check { config, web_config } => check(out, &config, web_config)?,
        Command::Doctor(doctor) => doctor.run(out)?,
        Command::List(list) => list.run(out)?,
        Command::Replay(replay) => replay.run(out)?,
        Command::Symbolize(symbolize) => symbolize.run(out)?,
        Command::Schema => writeln!(out, "{:#}", schemars::schema_for!(Config).as_value())?,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "pmuscope", &mut script);
            out.write_all(&script)?;
        }
    }
    Ok(out.flush()?)
}

pub fn main() -> ExitCode {
    crate::kernel::keep_heap_small();
    let cli = Cli::parse();
    let logs = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(
            cli.log_level
                .max(tracing::Level::ERROR)
                .min(tracing::Level::INFO),
        );
    let logs = logs.with_target(false).log_internal_errors(false);
    match cli.log_format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
    let (status, message) = match execute(cli.command.unwrap_or(Command::Run(cli.run))) {
        Ok(()) => return ExitCode::SUCCESS,
        // Whoever read the output, `head` for one, has had enough.
        Err(Failure::Other(error))
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Other(error)) => (1, format!("{error:#}")),
        Err(Failure::Input(message)) => (2, message),
    };
    match cli.log_format {
        LogFormat::Text => _ = writeln!(io::stderr(), "error: {}", printable(&message)),
        LogFormat::Json => tracing::error!("{message}"),
    }
    ExitCode::from(status)
}
