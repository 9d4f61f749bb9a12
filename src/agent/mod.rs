//! Wiring: the collecting threads, the server and the push, and what happens on a reload, a pause and a stop.

mod board;
mod counting;
mod guard;
mod pods;
mod push;
mod routes;
mod server;
mod settings;
mod transport;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use board::Board;
pub use board::{Collectors, Supply};
use guard::Guard;
use pods::Pods;
use push::Pusher;
pub use server::bind;
use settings::Stamps;
pub use settings::{Files, Settings};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use crate::config::{Config, Kubernetes, Listen};
use crate::model::{Family, Set, State, printable};

/// How long the last push may take, so that the agent is gone within 2 s.
const LAST_PUSH: Duration = Duration::from_millis(1400);
const MAX_LOGGED: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub enum Command {
    Stop,
    Reload,
    Pause(bool),
}

pub struct Agent {
    board: Arc<Board>,
    files: Files,
    /// The node's name unless the config gives one.
    default_node: String,
    port: u16,
    listen: Listen,
    guard: watch::Sender<Arc<Guard>>,
    pusher: Option<Pusher>,
    /// Dropping the set ends the watch on pods.
    pods: Option<((Kubernetes, String), JoinSet<()>)>,
    /// By the config, and by a signal.
    paused: [bool; 2],
    /// The files as they were loaded, and as they were last seen.
    stamps: [Stamps; 2],
    logged: Set<String>,
}

impl Agent {
    /// Serves and pushes what a supply yields, until it is told to stop.
    pub async fn run(
        supply: Supply,
        (files, settings): (Files, Settings),
        default_node: String,
        listener: std::net::TcpListener,
        mut commands: mpsc::UnboundedReceiver<Command>,
    ) -> Result<()> {
        let (board, address) = (Arc::new(Board::new(supply)), listener.local_addr()?);
        let (guard, guarded) = watch::channel(Arc::new(Guard::load(None)?));
        let (paused, stamps, logged, listen) = (
            [settings.config.paused, false],
            Default::default(),
            Set::default(),
            settings.config.listen.clone(),
        );
        let mut agent = Self {
            board: board.clone(),
            files,
            default_node,
            port: address.port(),
            listen,
            guard,
            pusher: None,
            pods: None,
            paused,
            stamps,
            logged,
        };
        agent.adopt(settings).await;
        let routes = routes::routes(board.clone(), guarded.clone());
        tracing::info!(
            "listening on {}://{address}",
            if guarded.borrow().tls.is_some() {
                "https"
            } else {
                "http"
            }
        );
        tokio::spawn(server::serve(
            tokio::net::TcpListener::from_std(listener)?,
            routes,
            guarded,
            board.clone(),
        ));
        loop {
            let tick = if board.all_tried() {
                Duration::from_secs(1)
            } else {
                Duration::from_millis(20)
            };
            agent.log_problems();
            match tokio::time::timeout(tick, commands.recv()).await {
                Ok(None | Some(Command::Stop)) => break,
                Ok(Some(Command::Reload)) => agent.reload().await,
                Ok(Some(Command::Pause(paused))) => agent.pause([agent.paused[0], paused]),
                Err(_) if agent.files_have_changed() => agent.reload().await,
                Err(_) => {}
            }
        }
        if let Some(pusher) = agent.pusher.take() {
            pusher.finish(LAST_PUSH).await;
        }
        agent.log_problems();
        Ok(())
    }

    /// Each problem is logged once, however often it recurs.
    fn log_problems(&mut self) {
        for source in self.board.sources() {
            for problem in &source.problems {
                let line = format!("{} {:?}: {problem}", source.role, printable(&source.name));
                if self.logged.len() < MAX_LOGGED && self.logged.insert(line.clone()) {
                    if problem.state == State::Unsupported {
                        tracing::info!("{line}")
                    } else {
                        tracing::warn!("{line}")
                    }
                }
            }
        }
    }

    /// A file that is still being written is left until it has stood still for a tick.
    fn files_have_changed(&mut self) -> bool {
        let now = self.stamps[0].again();
        std::mem::replace(&mut self.stamps[1], now.clone()) == now && now != self.stamps[0]
    }

    fn pause(&mut self, by: [bool; 2]) {
        let (was, paused) = (
            std::mem::replace(&mut self.paused, by).contains(&true),
            by.contains(&true),
        );
        let Some(collectors) = self.board.collectors() else {
            return;
        };
        self.board
            .notes
            .lock()
            .gauges
            .insert(Family::Paused, u8::from(paused).into());
        if was != paused {
            collectors.pause(paused);
            tracing::info!(
                "collection is {}",
                if paused { "paused" } else { "resumed" }
            );
        }
    }

    fn follow_pods(&mut self, config: &Config, node: &str) {
        let wanted = (config.kubernetes.clone(), node.to_owned());
        if self
            .pods
            .take_if(|(running, _)| *running != wanted)
            .is_some()
        {
            self.board.notes.lock().services.remove("kubernetes");
        }
        let Some(directory) = self
            .board
            .collectors()
            .map(|collectors| collectors.node.directory.clone())
        else {
            return;
        };
        if !config.kubernetes.api {
            directory.forget_pods();
        } else if self.pods.is_none() {
            let mut task = JoinSet::new();
            task.spawn(
                Pods {
                    settings: wanted.0.clone(),
                    node: node.into(),
                    directory,
                    board: self.board.clone(),
                }
                .run(),
            );
            self.pods = Some((wanted, task));
        }
    }

    /// Takes on all of the settings but those of groups and sessions.
    async fn adopt(
        &mut self,
        Settings {
            config,
            guard,
            push,
            stamps,
        }: Settings,
    ) {
        let node = config
            .node
            .clone()
            .unwrap_or_else(|| self.default_node.clone());
        self.stamps = [stamps.clone(), stamps];
        self.guard.send_replace(Arc::new(guard));
        self.pause([config.paused, self.paused[1]]);
        self.follow_pods(&config, &node);
        {
            let mut notes = self.board.notes.lock();
            (notes.node, notes.series_limit) = (node.clone(), config.limits.series);
            notes.gauges.insert(Family::ConfigReloadSuccessful, 1.0);
        }
        self.pusher = match (push, self.pusher.take()) {
            (Some((otlp, _)), Some(same)) if same.settings == otlp => Some(same),
            (Some((otlp, transport)), before) => Some(
                Pusher::start(
                    self.board.clone(),
                    otlp,
                    transport,
                    &format!("{node}:{}", self.port),
                    before,
                )
                .await,
            ),
            (None, _) => {
                self.board.notes.lock().services.remove("otlp");
                None
            }
        };
    }

    async fn try_reload(&mut self) -> Result<()> {
        let settings = self.files.load()?;
        if settings.config.listen != self.listen {
            tracing::warn!("`listen` has changed, which takes a restart");
        }
        let (board, config) = (self.board.clone(), settings.config.clone());
        tokio::task::spawn_blocking(move || {
            board
                .collectors()
                .map_or(Ok(()), |collectors| collectors.apply(&config))
        })
        .await??;
        self.adopt(settings).await;
        Ok(())
    }

    async fn reload(&mut self) {
        self.stamps[0] = self.stamps[0].again();
        match self.try_reload().await {
            Ok(()) => tracing::info!("reloaded the config"),
            Err(error) => {
                self.board
                    .notes
                    .lock()
                    .gauges
                    .insert(Family::ConfigReloadSuccessful, 0.0);
                tracing::error!(
                    "the old config goes on, since the new one is refused: {}",
                    printable(&format!("{error:#}"))
                );
            }
        }
    }
}
