//! The commands. Results go to stdout and logs to stderr.

mod check;
mod client;
mod diff;
mod doctor;
mod list;
mod output;
mod profile;
mod replay;
mod run;
mod symbolize;
mod top;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};

use crate::config::Config;
use crate::model::printable;

const EXIT_FAILED: u8 = 1;
const EXIT_BAD_INPUT: u8 = 2;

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
    /// Validate a config file and the files that it names, as the agent would
    Check(check::Check),
    /// Show what works on this host, what does not, why, and the remedy
    Doctor(doctor::Doctor),
    /// List the events and presets that are available here
    List(list::List),
    /// Sample a process, a cgroup, a command or the node now, with whole stacks
    Profile(profile::Profile),
    /// Compare two profiles, and show the functions that grew
    Diff(diff::Diff),
    /// Watch cgroups and their functions in the terminal
    Top(top::Top),
    /// Stop until continued, and then become a command. `profile` starts its command so
    #[command(hide = true)]
    Launch(profile::Launch),
    /// Run a workload of `doctor --verify`
    #[command(hide = true)]
    Workload(verify::Workload),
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
    /// All has been said, and this is the status to pass on.
    Status(u8),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

type Outcome = Result<(), Failure>;

fn execute(command: Command) -> Outcome {
    let out = &mut io::BufWriter::new(io::stdout());
    match command {
        Command::Run(serving) => serving.run_agent()?,
        Command::Check(check) => check.run(out)?,
        Command::Doctor(doctor) => doctor.run(out)?,
        Command::List(list) => list.run(out)?,
        Command::Profile(profile) => profile.run()?,
        Command::Diff(diff) => diff.run()?,
        Command::Top(top) => top.run()?,
        Command::Launch(launch) => launch.run()?,
        Command::Workload(workload) => workload.run()?,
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

fn start_logging(format: LogFormat, level: tracing::Level) {
    // Below `info` there is only the chatter of libraries, which may hold secrets.
    let level = level.min(tracing::Level::INFO);
    let logs = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    match format {
        LogFormat::Text => logs.init(),
        LogFormat::Json => logs.json().flatten_event(true).init(),
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<io::Error>();
    error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn report(format: LogFormat, message: &str) {
    match format {
        LogFormat::Text => {
            let _ = writeln!(io::stderr(), "error: {}", printable(message));
        }
        LogFormat::Json => tracing::error!("{message}"),
    }
}

pub fn main() -> ExitCode {
    crate::kernel::keep_heap_small();
    let _ = crate::agent::cryptography().install_default();
    let cli = Cli::parse();
    // Lines of a log would garble its screen.
    if !matches!(cli.command, Some(Command::Top(_))) {
        start_logging(cli.log_format, cli.log_level);
    }
    match execute(cli.command.unwrap_or(Command::Run(cli.run))) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader of the output, such as `head`, has had enough.
        Err(Failure::Other(error)) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(Failure::Other(error)) => {
            report(cli.log_format, &format!("{error:#}"));
            ExitCode::from(EXIT_FAILED)
        }
        Err(Failure::Status(status)) => ExitCode::from(status),
        Err(Failure::Input(message)) => {
            report(cli.log_format, &message);
            ExitCode::from(EXIT_BAD_INPUT)
        }
    }
}
