//! `top`: a live view of cgroups and their functions, from an agent or by itself.

mod agent;
mod screen;

use std::io::{self, IsTerminal};
use std::pin::pin;
use std::time::Duration;

use agent::Routes;
use anyhow::Context;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
use reqwest::Url;
use screen::{Next, Opened, Screen, Update};
use tokio::sync::{mpsc, watch};

use super::run::{default_node_name, forbid_core_dumps, load_settings, raise_limits, stop_signal};
use super::{Failure, Outcome, client};
use crate::agent::{Agent, Collectors, Command, Files, Sources};
use crate::config::Config;
use crate::kernel::Node;

const REFRESH_INTERVAL: Duration = Duration::from_secs(1);
const QUEUE_LENGTH: usize = 16;

#[derive(clap::Args)]
pub struct Top {
    /// An agent to ask, such as http://127.0.0.1:10164. Without one, it collects by itself
    #[arg(long, value_parser = base_url)]
    url: Option<Url>,
}

/// The URL may lack its scheme, or be that of `/metrics`.
fn base_url(text: &str) -> Result<Url, String> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let mut url = Url::parse(&format!("{scheme}{text}")).map_err(|error| error.to_string())?;
    let path = url
        .path()
        .trim_end_matches('/')
        .trim_end_matches("/metrics");
    url.set_path(&format!("{path}/"));
    Ok(url)
}

/// It collects for as long as a sender of commands lives.
fn start_agent(commands: std::sync::mpsc::Receiver<Command>) -> Result<Routes, Failure> {
    raise_limits();
    forbid_core_dumps();
    let files = Files {
        config: None,
        web_config: None,
    };
    let mut settings = load_settings(&files)?;
    settings.main.config = Config::parse(include_str!("config.yaml")).map_err(Failure::Input)?;
    let (node, cgroups) = Node::real();
    let default_node = default_node_name(&node);
    let collectors = Collectors::start(node, cgroups, &settings.main.config)?;
    let agent = Agent {
        sources: Sources::Live(Box::new(collectors)),
        files,
        settings,
        default_node,
        commands,
    };
    Ok(Routes::Local(agent.run_privately()?))
}

/// Asks again and again, and at once when another cgroup is opened. A slow agent so delays no key.
async fn follow(
    routes: Routes,
    mut opened: watch::Receiver<Option<Opened>>,
    updates: mpsc::Sender<Update>,
) {
    let message = |error: anyhow::Error| format!("{error:#}");
    loop {
        let wanted = opened.borrow_and_update().clone();
        if let Some(wanted) = wanted.filter(|one| !one.session.is_empty()) {
            let functions = routes.functions(&wanted.session, &wanted.cgroup).await;
            let _ = updates
                .send(Update::Functions(wanted, functions.map_err(message)))
                .await;
        }
        let overview = routes.overview().await.map_err(message);
        let _ = updates.send(Update::Overview(overview)).await;
        let _ = tokio::time::timeout(REFRESH_INTERVAL, opened.changed()).await;
    }
}

/// The channel closes if the terminal goes away.
fn terminal_events() -> io::Result<mpsc::Receiver<Event>> {
    let (sender, events) = mpsc::channel(QUEUE_LENGTH);
    std::thread::Builder::new()
        .name("keys".into())
        .spawn(move || {
            while let Ok(event) = event::read()
                && sender.blocking_send(event).is_ok()
            {}
        })?;
    Ok(events)
}

async fn show(terminal: &mut DefaultTerminal, routes: Routes, mut screen: Screen) -> Outcome {
    let mut stop = pin!(stop_signal()?);
    let mut events = terminal_events()?;
    let (opened, wanted) = watch::channel(None);
    let (sender, mut updates) = mpsc::channel(QUEUE_LENGTH);
    tokio::spawn(follow(routes, wanted, sender));
    loop {
        terminal.draw(|frame| screen.draw(frame))?;
        tokio::select! {
            () = &mut stop => return Ok(()),
            Some(update) = updates.recv() => screen.update(update),
            event = events.recv() => match event {
                Some(Event::Key(key)) if screen.press(key) == Next::Quit => return Ok(()),
                Some(_) => {}
                None => return Ok(()),
            },
        }
        if *opened.borrow() != screen.opened {
            opened.send_replace(screen.opened.clone());
        }
    }
}

impl Top {
    pub fn run(self) -> Outcome {
        if !io::stdout().is_terminal() {
            let cause = "top needs a terminal; `pmuscope profile` prints a table";
            return Err(Failure::Input(cause.into()));
        }
        let runtime = client::runtime()?;
        let (_commands, received_commands) = std::sync::mpsc::sync_channel(1);
        let shown = runtime.block_on(async {
            let mut screen = Screen::default();
            let routes = match self.url {
                Some(url) => {
                    let cause = format!("no agent answers at {}", client::shown(&url));
                    let routes = Routes::Remote(url);
                    screen.update(Update::Overview(Ok(routes
                        .overview()
                        .await
                        .context(cause)?)));
                    routes
                }
                None => start_agent(received_commands)?,
            };
            let shown = show(&mut ratatui::try_init()?, routes, screen).await;
            ratatui::restore();
            shown
        });
        runtime.shutdown_background();
        shown
    }
}
