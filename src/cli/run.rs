//! `run`, and the serving that `replay --listen` shares with it.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use super::{Failure, Outcome};
use crate::agent::{Agent, Collectors, Command, Files, Settings, Sources, bind};
use crate::config::{Config, Listen};
use crate::kernel::Node;

/// How many signals may wait for a reload to end.
const WAITING_COMMANDS: usize = 64;
/// Tokio's blocking threads only check passwords and look up host names.
const BLOCKING_THREADS: usize = 4;

#[derive(clap::Args)]
pub struct Serving {
    /// The YAML config file. Without one, the embedded default
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Where to serve, as host:port or :port
    #[arg(long, value_name = "ADDR", alias = "web.listen-address")]
    pub listen: Option<Listen>,
    /// TLS and basic auth, in the format that Prometheus exporters share
    #[arg(long = "web.config.file", value_name = "FILE")]
    web_config: Option<PathBuf>,
}

fn commands_from_signals() -> io::Result<mpsc::Receiver<Command>> {
    let (sender, commands) = mpsc::sync_channel(WAITING_COMMANDS);
    for (kind, command) in [
        (SignalKind::hangup(), Command::Reload),
        (SignalKind::user_defined1(), Command::Pause),
        (SignalKind::user_defined2(), Command::Resume),
    ] {
        let mut signal = signal(kind)?;
        let sender = sender.clone();
        tokio::spawn(async move {
            while signal.recv().await.is_some() {
                if sender.try_send(command).is_err() {
                    tracing::warn!(
                        "a signal ({command:?}) is ignored, since earlier ones still wait"
                    );
                }
            }
        });
    }
    Ok(commands)
}

/// Is ready once SIGTERM or SIGINT has come.
pub fn stop_signal() -> io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Descriptors and locked memory are there to be used up to the hard limits.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        let _ = setrlimit(
            resource,
            Rlimit {
                current: maximum,
                maximum,
            },
        );
    }
}

/// Copies of other processes' stacks pass through the agent's memory. A limit of one byte is the one that the kernel
/// honours also when core dumps go to a program.
pub fn forbid_core_dumps() {
    let limit = Some(getrlimit(Resource::Core).maximum.unwrap_or(1).min(1));
    let _ = setrlimit(
        Resource::Core,
        Rlimit {
            current: limit,
            maximum: limit,
        },
    );
}

/// Whatever is refused here is refused by `check` too, which calls it. It needs a Tokio runtime.
pub fn load_settings(files: &Files) -> Result<Settings, Failure> {
    files
        .load()
        .map_err(|error| Failure::Input(format!("{error:#}")))
}

/// The `node` label, unless the config sets one.
pub fn default_node_name(node: &Node) -> String {
    match std::env::var("NODE_NAME") {
        Ok(name) if !name.is_empty() => name,
        _ => node.host.machine.hostname.clone(),
    }
}

impl Serving {
    /// `start` gives what is served, and the node's name unless the config has one.
    pub fn serve(
        self,
        start: impl FnOnce(&Config) -> Result<(Sources, String), Failure>,
    ) -> Outcome {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(BLOCKING_THREADS)
            .build()?;
        let served = runtime.block_on(async {
            let stop = stop_signal()?;
            let commands = commands_from_signals()?;
            let files = Files {
                config: self.config,
                web_config: self.web_config,
            };
            let settings = load_settings(&files)?;
            let listen = self
                .listen
                .unwrap_or_else(|| settings.main.config.listen.clone());
            let listener = bind(&listen).with_context(|| {
                format!("cannot listen on {listen} (choose another address with --listen)")
            })?;
            let (sources, default_node) = start(&settings.main.config)?;
            let agent = Agent {
                sources,
                files,
                settings,
                default_node,
                commands,
            };
            Ok(agent.run(listener, stop).await?)
        });
        runtime.shutdown_background();
        served
    }

    pub fn run_agent(self) -> Outcome {
        raise_limits();
        forbid_core_dumps();
        self.serve(|config| {
            let (node, cgroups) = Node::real();
            let name = default_node_name(&node);
            let collectors = Collectors::start(node, cgroups, config)?;
            Ok((Sources::Live(Box::new(collectors)), name))
        })
    }
}
