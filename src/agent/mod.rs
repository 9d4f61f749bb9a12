//! The running agent: its threads and tasks, and the channels between them.
//!
//! | owner | state |
//! | --- | --- |
//! | the `control` thread | the config, the sessions, and whether collection is paused |
//! | the `counting` thread | cgroups and counting groups |
//! | a thread for each session | its events, tasks and schedule |
//! | the `series` thread | the series of all sessions |
//! | the `history` thread | finished runs |
//! | the `snapshots` thread | the latest snapshot, and the count of lines shed |
//! | the `scrapes` and `pages` threads | the responses that clients have yet to read |
//! | Tokio tasks | connections, the pushes, the watch on pods, and health |

mod control;
mod cores;
mod counting;
mod credentials;
mod guard;
mod health;
mod history;
mod own_series;
mod pages;
mod pods;
mod problem_log;
mod profile_scrapers;
mod profiles;
mod push;
mod query;
mod responses;
mod routes;
mod run_queue;
mod scrapes;
mod server;
mod server_tls;
mod service;
mod session_series;
mod sessions;
mod settings;
mod snapshots;
mod sources;

use std::io;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::Result;
use axum::{Extension, Router};

pub use control::Command;
use control::Control;
use guard::GuardWatch;
use pages::Pages;
use push::{PushStatuses, Pushers};
use routes::Backends;
use scrapes::Scrapes;
pub use server::bind;
pub use server_tls::cryptography;
use service::{ServiceStatus, Services};
use settings::SettingsWatch;
pub use settings::{Files, Settings};
use snapshots::Snapshots;
use sources::SourceReader;
pub use sources::{Collectors, Recording, Sources};

/// How long the last problems may take to be logged.
const LAST_LOG: Duration = Duration::from_millis(200);

pub struct Agent {
    pub sources: Sources,
    pub files: Files,
    /// What was loaded from `files`.
    pub settings: Settings,
    /// The node's name unless the config gives one.
    pub default_node: String,
    /// Collection ends when the last sender is dropped.
    pub commands: mpsc::Receiver<Command>,
}

/// An agent whose threads run, and that neither listens nor pushes yet.
struct Started {
    routes: Router,
    settings: SettingsWatch,
    snapshots: Snapshots,
    reader: SourceReader,
    guard: GuardWatch,
    push_statuses: PushStatuses,
    server_status: ServiceStatus,
}

impl Agent {
    fn start(self) -> Result<Started> {
        let reader = self.sources.reader();
        let control = Control::new(self.sources, self.files, self.settings, self.default_node);
        let settings = control.settings();
        let guard = control.guard();

        let mut services = Services::default();
        let pods_status = services.add("[kubernetes]");
        let push_statuses = PushStatuses::add_to(&mut services);
        let server_status = services.add("[agent]");
        let scrapes_status = services.add("[scrapes]");
        let pages_status = services.add("[pages]");

        let (snapshots, snapshots_thread) =
            Snapshots::start(reader.clone(), settings.clone(), control.status(), services)?;
        let (scrapes, scrapes_thread) = Scrapes::start(snapshots.clone(), &reader, scrapes_status)?;
        let (pages, pages_thread) = Pages::start(
            snapshots.clone(),
            reader.clone(),
            settings.clone(),
            control.status(),
            pages_status,
        )?;
        let control_thread = control.start(self.commands)?;
        let threads = vec![
            control_thread,
            snapshots_thread,
            scrapes_thread,
            pages_thread,
        ];

        if let Some(live) = reader.live() {
            let directory = live.node.directory.clone();
            tokio::spawn(pods::follow(settings.clone(), directory, pods_status));
        }
        let backends = Backends {
            scrapes,
            pages,
            health: health::monitor(reader.clone(), threads),
        };
        Ok(Started {
            routes: routes::routes(backends, guard.clone()),
            settings,
            snapshots,
            reader,
            guard,
            push_statuses,
            server_status,
        })
    }

    /// Collects with no port and no push, and returns the routes for this process to call. It needs a Tokio runtime.
    pub fn run_privately(self) -> Result<Router> {
        let connection = server::Connection::internal();
        Ok(self.start()?.routes.layer(Extension(connection)))
    }

    /// Serves and pushes until `stop` is ready, and then makes a last push.
    pub async fn run(
        self,
        listener: std::net::TcpListener,
        stop: impl Future<Output = ()>,
    ) -> Result<()> {
        let address = listener.local_addr()?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let Started {
            routes,
            settings,
            snapshots,
            reader,
            guard,
            push_statuses,
            server_status,
        } = self.start()?;
        let port = address.port();
        let pushers = Pushers::start(&settings, &reader, snapshots.clone(), push_statuses, port);
        let scheme = match guard.borrow().tls {
            Some(_) => "https",
            None => "http",
        };
        tracing::info!("listening on {scheme}://{address}");
        tokio::spawn(server::serve(listener, routes, guard, server_status));

        stop.await;
        pushers.stop().await;
        let _ = tokio::time::timeout(LAST_LOG, snapshots.log_problems()).await;
        Ok(())
    }
}

fn spawn_thread(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new().name(name.into()).spawn(run)
}
