//! The thread that renders `/profiles` and the page's JSON, one request at a time.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};

use super::control::{Collection, ControlStatus};
use super::cores::CoreMeter;
use super::profile_scrapers::{ProfileScrapers, Scraper};
use super::profiles::{ProfileFinder, check_session};
use super::query::{ProfileFormat, ProfileQuery, Runs};
use super::responses::{Body, Client, RenderError, Responses};
use super::run_queue::EndedRun;
use super::server::{Connection, MAX_CONNECTIONS};
use super::service::ServiceStatus;
use super::settings::SettingsWatch;
use super::snapshots::{Freshness, Snapshots};
use super::sources::SourceReader;
use crate::config::{Config, Session, SessionKind};
use crate::export::page::{self, CgroupState, Coverage, Situation, Stacks};
use crate::export::workloads::WorkloadProfile;
use crate::export::{folded, pprof};
use crate::history::{Comparison, Contents, Interval, TimeSpan};
use crate::model::{Disclosure, Profile, Snapshot, Text, is_within};
use crate::series::Scopes;

/// The bytes of all unread responses together, and so of the largest.
const BUDGET: usize = 16 << 20;
/// A request that has waited this long for its turn is refused.
const MAX_WAIT: Duration = Duration::from_secs(5);

pub enum Page {
    Status {
        cgroup: String,
    },
    Overview {
        cgroup: String,
        span: Option<TimeSpan>,
    },
    Profile {
        query: Box<ProfileQuery>,
        awaited: Vec<Arc<Interval>>,
        coverage: oneshot::Sender<Coverage>,
    },
    /// These runs, for a store that scrapes profiles.
    Scrape(Vec<Arc<EndedRun>>),
}

struct Request {
    page: Page,
    arrived: Instant,
    client: Client,
}

#[derive(Clone)]
pub struct Pages {
    queue: mpsc::Sender<Request>,
    sources: SourceReader,
    settings: SettingsWatch,
    scrapers: Arc<ProfileScrapers>,
}

impl Pages {
    pub fn start(
        snapshots: Snapshots,
        sources: SourceReader,
        settings: SettingsWatch,
        control: watch::Receiver<ControlStatus>,
        status: ServiceStatus,
    ) -> io::Result<(Self, JoinHandle<()>)> {
        let (queue, requests) = mpsc::channel(MAX_CONNECTIONS);
        let worker = Worker {
            snapshots,
            sources: sources.clone(),
            settings: settings.clone(),
            control,
            cores: CoreMeter::default(),
            responses: Responses::new(BUDGET, BUDGET, status),
        };
        let thread = super::spawn_thread("pages", move || worker.run(requests))?;
        let pages = Self {
            queue,
            sources,
            settings,
            scrapers: Arc::default(),
        };
        Ok((pages, thread))
    }

    pub async fn render(&self, page: Page, connection: Connection) -> Result<Bytes, RenderError> {
        let (client, response) = Client::new(connection);
        let request = Request {
            page,
            arrived: Instant::now(),
            client,
        };
        let _ = self.queue.send(request).await;
        response.body().await
    }

    /// A request for runs to come waits here, and not on the thread.
    pub async fn render_profile(
        &self,
        query: ProfileQuery,
        connection: Connection,
    ) -> Result<(Bytes, Option<Coverage>), RenderError> {
        let mut awaited = Vec::new();
        if let (Runs::Next(time), Some(live)) = (query.runs, self.sources.live()) {
            check_session(&self.sources, &query.session)?;
            awaited = live.sessions.history.next_runs(&query.session, time).await;
        }
        let (coverage, covered) = oneshot::channel();
        let page = Page::Profile {
            query: Box::new(query),
            awaited,
            coverage,
        };
        let body = self.render(page, connection).await?;
        Ok((body, covered.await.ok()))
    }

    /// The first session of CPU samples that `when` has not turned off.
    fn cpu_session(&self) -> Option<Text> {
        let settings = self.settings.borrow();
        let sessions = settings.config.sessions();
        let mut names = sessions
            .filter(|session| session.kind == SessionKind::Cpu)
            .map(Session::name);
        names
            .find(|name| check_session(&self.sources, name).is_ok())
            .map(Text::from)
    }

    pub async fn render_scrape(
        &self,
        scraper: Scraper,
        time: Duration,
        connection: Connection,
    ) -> Result<Bytes, RenderError> {
        let (Some(live), Some(session)) = (self.sources.live(), self.cpu_session()) else {
            return Err(RenderError::NotFound("no `cpu` session runs here".into()));
        };
        let history = &live.sessions.history;
        let runs = self
            .scrapers
            .next_runs(history, scraper, session, time)
            .await;
        self.render(Page::Scrape(runs), connection).await
    }
}

struct Worker {
    snapshots: Snapshots,
    sources: SourceReader,
    settings: SettingsWatch,
    control: watch::Receiver<ControlStatus>,
    cores: CoreMeter,
    responses: Responses,
}

impl Worker {
    fn run(mut self, mut requests: mpsc::Receiver<Request>) {
        while let Some(Request {
            page,
            arrived,
            client,
        }) = requests.blocking_recv()
        {
            let response = if client.is_gone() {
                Err(RenderError::ClientGone)
            } else if arrived.elapsed() > MAX_WAIT {
                Err(RenderError::Busy)
            } else {
                let body = catch_unwind(AssertUnwindSafe(|| self.body(page, &client)));
                body.unwrap_or_else(|_| Err(RenderError::Failed("rendering panicked".into())))
            };
            self.responses.send(client, response);
        }
    }

    fn body(&mut self, page: Page, client: &Client) -> Result<Body, RenderError> {
        let clients = std::slice::from_ref(client);
        match page {
            Page::Status { cgroup } => {
                let snapshot = self.snapshots.take_blocking(Freshness::RECENT)?;
                let status = page::status(&snapshot, &cgroup);
                self.responses
                    .render(clients, |out| Ok(serde_json::to_writer(out, &status)?))
            }
            Page::Overview { cgroup, span } => self.overview(&cgroup, span, clients),
            Page::Scrape(runs) => {
                let profile = EndedRun::merge(&runs).unwrap_or_else(WorkloadProfile::idle);
                self.responses
                    .render(clients, |out| pprof::write_by_workload(out, &profile))
            }
            Page::Profile {
                query,
                awaited,
                coverage,
            } => {
                let finder = ProfileFinder {
                    sources: &self.sources,
                    query: &query,
                    awaited: &awaited,
                };
                let profile = finder.find(query.runs, &query.filter)?;
                let _ = coverage.send(Coverage::of_profile(&profile));
                let Some(base) = &query.base else {
                    return self
                        .responses
                        .render(clients, |out| write_profile(out, profile, query.format));
                };
                let old = finder.find(base.runs, &base.filter)?;
                let comparison = Comparison::new(old, profile, base.normalization);
                let comparison = comparison.map_err(RenderError::NotFound)?;
                let stacks = Stacks::of_comparison(&comparison);
                self.responses
                    .render(clients, |out| Ok(serde_json::to_writer(out, &stacks)?))
            }
        }
    }

    /// That a cgroup is excluded says nothing of whether it exists.
    fn cgroup_state(
        &self,
        path: &str,
        config: &Config,
        snapshot: &Snapshot,
        history: &Contents,
    ) -> CgroupState {
        let with_series = snapshot.blocks.iter().filter_map(|one| one.owner.as_ref());
        let mut known = with_series.chain(&history.cgroups);
        let is_known = path == "/" || known.any(|owner| is_within(&owner.path, path));
        let Some(live) = self.sources.live() else {
            return if is_known {
                CgroupState::Live
            } else {
                CgroupState::Unknown
            };
        };
        let directory = &live.node.directory;
        let scopes = Scopes::new(&config.cgroups, &Session::default());
        if !is_known && scopes.disclosure(directory, Some(&path.into())) != Disclosure::Named {
            CgroupState::Excluded
        } else if path == "/" || directory.tree.get(path).is_some() {
            CgroupState::Live
        } else if is_known {
            CgroupState::Ended
        } else {
            CgroupState::Unknown
        }
    }

    fn overview(
        &mut self,
        cgroup: &str,
        span: Option<TimeSpan>,
        clients: &[Client],
    ) -> Result<Body, RenderError> {
        let snapshot = self.snapshots.take_blocking(Freshness::RECENT)?;
        let history = self.sources.history();
        let settings = self.settings.borrow().clone();
        let control = self.control.borrow().clone();
        let cgroup_state = self.cgroup_state(cgroup, &settings.config, &snapshot, &history);
        let live = self.sources.live();
        let situation = Situation {
            snapshot: &snapshot,
            history: &history,
            cores: live.map(|live| self.cores.read(&live.node, &settings.config)),
            is_paused: control.collection == Collection::Paused,
            config_error: control.refusal().map(|cause| &**cause),
            cgroup,
            cgroup_state,
            span,
        };
        self.responses
            .render(clients, |out| Ok(page::overview(out, &situation)?))
    }
}

fn write_profile(
    out: &mut impl io::Write,
    profile: Profile,
    format: ProfileFormat,
) -> io::Result<()> {
    match format {
        ProfileFormat::Pprof => pprof::write(out, &[Arc::new(profile)], "/"),
        ProfileFormat::Folded => folded::write(out, &[Arc::new(profile)], "/"),
        ProfileFormat::Json => Ok(serde_json::to_writer(out, &page::flames(&profile))?),
        ProfileFormat::Stacks => Ok(serde_json::to_writer(out, &Stacks::of(&profile))?),
    }
}
