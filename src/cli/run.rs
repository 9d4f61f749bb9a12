//! `run`, and the serving that `replay --listen` shares with it.

use std::path::PathBuf;

use anyhow::Context;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::{Failure, Outcome};
use crate::agent::{Agent, Collectors, Command, Files, Supply, bind};
use crate::config::{Config, Listen};
use crate::kernel::Node;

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

fn signals() -> std::io::Result<mpsc::UnboundedReceiver<Command>> {
    let (sender, commands) = mpsc::unbounded_channel();
    for (kind, command) in [
        (SignalKind::terminate(), Command::Stop),
        (SignalKind::interrupt(), Command::Stop),
        (SignalKind::hangup(), Command::Reload),
        (SignalKind::user_defined1(), Command::Pause(true)),
        (SignalKind::user_defined2(), Command::Pause(false)),
    ] {
        let (mut signal, sender) = (signal(kind)?, sender.clone());
        tokio::spawn(async move {
            while signal.recv().await.is_some() && sender.send(command).is_ok() {}
        });
    }
    Ok(commands)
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

impl Serving {
    /// `start` gives what is served, and the node's name unless the config has one.
    pub fn serve(
        self,
        start: impl FnOnce(&Config) -> Result<(Supply, String), Failure>,
    ) -> Outcome {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(4)
            .build()?;
        let served = runtime.block_on(async {
            let (commands, files) = (
                signals()?,
                Files {
                    config: self.config,
                    web_config: self.web_config,
                },
            );
            let settings = files
                .load()
                .map_err(|error| Failure::Input(format!("{error:#}")))?;
            let listen = self
                .listen
                .unwrap_or_else(|| settings.config.listen.clone());
            let listener = bind(&listen).with_context(|| {
                format!("cannot listen on {listen} (choose another address with --listen)")
            })?;
            let (supply, node) = start(&settings.config)?;
            Ok(Agent::run(supply, (files, settings), node, listener, commands).await?)
        });
        runtime.shutdown_background();
        served
    }

    pub fn run_agent(self) -> Outcome {
        raise_limits();
        self.serve(|config| {
            let (node, cgroups) = Node::real();
            let name = std::env::var("NODE_NAME")
                .ok()
                .filter(|name| !name.is_empty())
                .unwrap_or_else(|| node.host.machine.hostname.clone());
            Ok((
                Supply::Live(Box::new(Collectors::start(node, cgroups, config)?)),
                name,
            ))
        })
    }
}
