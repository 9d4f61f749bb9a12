//! The thread that renders `/status.json` and `/profiles`, one request at a time.

use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::Deserialize;
use tokio::sync::mpsc;

use super::responses::{Body, Client, RenderError, Responses};
use super::server::{Connection, MAX_CONNECTIONS};
use super::service::ServiceStatus;
use super::snapshots::{Freshness, Snapshots};
use super::sources::SourceReader;
use crate::export::{folded, page, pprof};
use crate::model::Profile;

/// The bytes of all unread responses together, and so of the largest.
const BUDGET: usize = 16 << 20;
/// A request that has waited this long for its turn is refused.
const MAX_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProfileFormat {
    #[default]
    Pprof,
    Folded,
    Json,
}

pub enum Page {
    Status,
    Profile {
        session: String,
        format: ProfileFormat,
    },
}

struct Request {
    page: Page,
    cgroup: String,
    arrived: Instant,
    client: Client,
}

#[derive(Clone)]
pub struct Pages {
    queue: mpsc::Sender<Request>,
}

impl Pages {
    pub fn start(
        snapshots: Snapshots,
        sources: SourceReader,
        status: ServiceStatus,
    ) -> io::Result<(Self, JoinHandle<()>)> {
        let (queue, requests) = mpsc::channel(MAX_CONNECTIONS);
        let worker = Worker {
            snapshots,
            sources,
            responses: Responses::new(BUDGET, BUDGET, status),
        };
        let thread = super::spawn_thread("pages", move || worker.run(requests))?;
        Ok((Self { queue }, thread))
    }

    pub async fn render(
        &self,
        page: Page,
        cgroup: &str,
        connection: Connection,
    ) -> Result<Bytes, RenderError> {
        let (client, response) = Client::new(connection);
        let request = Request {
            page,
            cgroup: cgroup.to_owned(),
            arrived: Instant::now(),
            client,
        };
        let _ = self.queue.send(request).await;
        response.body().await
    }
}

struct Worker {
    snapshots: Snapshots,
    sources: SourceReader,
    responses: Responses,
}

impl Worker {
    fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        while let Some(request) = requests.blocking_recv() {
            let response = self.body(&request);
            self.responses.send(request.client, response);
        }
    }

    fn body(&mut self, request: &Request) -> Result<Body, RenderError> {
        if request.client.is_gone() {
            return Err(RenderError::ClientGone);
        }
        if request.arrived.elapsed() > MAX_WAIT {
            return Err(RenderError::Busy);
        }
        let clients = std::slice::from_ref(&request.client);
        let cgroup = &request.cgroup;
        match &request.page {
            Page::Status => {
                let snapshot = self.snapshots.take_blocking(Freshness::RECENT)?;
                self.responses.render(clients, |out| {
                    Ok(serde_json::to_writer(
                        out,
                        &page::status(&snapshot, cgroup),
                    )?)
                })
            }
            Page::Profile { session, format } => {
                let profile = self.profile_of(session)?;
                if profile.excludes(cgroup) {
                    let cause = "the config excludes that cgroup from this session";
                    return Err(RenderError::NotFound(cause.into()));
                }
                self.responses
                    .render(clients, |out| write_profile(out, &profile, cgroup, *format))
            }
        }
    }

    fn profile_of(&self, session: &str) -> Result<Arc<Profile>, RenderError> {
        let reports = self.sources.sessions();
        let profiles = || reports.iter().filter_map(|report| report.profile.as_ref());
        if let Some(profile) = profiles().find(|profile| &*profile.session == session) {
            return Ok(profile.clone());
        }
        let known: Vec<&str> = profiles().map(|profile| &*profile.session).collect();
        Err(RenderError::NotFound(format!(
            "that session has no finished run with a profile; these have: {}",
            known.join(", ")
        )))
    }
}

fn write_profile(
    out: &mut impl io::Write,
    profile: &Arc<Profile>,
    cgroup: &str,
    format: ProfileFormat,
) -> io::Result<()> {
    let profiles = std::slice::from_ref(profile);
    match format {
        ProfileFormat::Pprof => pprof::write(out, profiles, cgroup),
        ProfileFormat::Folded => folded::write(out, profiles, cgroup),
        ProfileFormat::Json => Ok(serde_json::to_writer(out, &page::profile(profile, cgroup))?),
    }
}
