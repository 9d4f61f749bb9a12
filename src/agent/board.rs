//! What the agent has to show: it gathers the sources' reports and its own figures into snapshots.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;

use super::counting::{CountingThread, Order};
use crate::config::Config;
use crate::export::prometheus::{self, Format};
use crate::host::Watch;
use crate::kernel::Node;
use crate::model::{
    Block, Family, Labels, Map, Problem, Report, Series, Snapshot, Source, Tier, Totals,
};
use crate::sample::Sessions;

/// Callers within this time of each other share one reading.
const SHARED_FOR: Duration = Duration::from_millis(250);
pub const PATIENCE: Duration = Duration::from_secs(1);

pub struct Collectors {
    pub node: Node,
    counting: CountingThread,
    sessions: Mutex<Sessions>,
}

impl Collectors {
    pub fn start(node: Node, cgroups: Watch, config: &Config) -> io::Result<Self> {
        node.directory.read_links(&config.kubernetes.log_links);
        let counting = CountingThread::start(node.clone(), cgroups, config.clone())?;
        Ok(Self {
            counting,
            sessions: Mutex::new(Sessions::new(node.clone(), config)?),
            node,
        })
    }

    /// This waits for the sessions that end to close their events.
    pub fn apply(&self, config: &Config) -> io::Result<()> {
        self.counting.order(Order::Apply(Box::new(config.clone())));
        self.sessions.lock().apply(config)
    }

    pub fn pause(&self, paused: bool) {
        self.counting.order(Order::Pause(paused));
        self.sessions.lock().pause(paused);
    }

    fn own_series(&self, started: SystemTime) -> Vec<Series> {
        let (machine, usage) = (&self.node.host.machine, self.node.host.usage());
        let host = Labels::new(&[
            ("arch", machine.arch),
            ("cpu_model", &machine.cpu_model),
            ("virtualized", &machine.virtualized.to_string()),
        ]);
        let gauges = [
            (
                Family::SymbolMemory,
                Some(self.sessions.lock().symbol_memory() as f64),
            ),
            (
                Family::ProcessResident,
                usage.resident.map(|bytes| bytes as f64),
            ),
            (
                Family::ProcessOpenFds,
                usage.descriptors.map(|count| count as f64),
            ),
            (
                Family::ProcessMaxFds,
                usage.max_descriptors.map(|count| count as f64),
            ),
            (
                Family::ProcessStart,
                started
                    .duration_since(SystemTime::UNIX_EPOCH)
                    .ok()
                    .map(|time| time.as_secs_f64()),
            ),
        ];
        let gauges = gauges
            .into_iter()
            .filter_map(|(family, value)| Some(Series::gauge(family, Labels::default(), value?)));
        let cpu = Series::counter(
            Family::ProcessCpuSeconds,
            Labels::default(),
            usage.cpu.as_secs_f64(),
            started,
        );
        gauges
            .chain([Series::gauge(Family::HostInfo, host, 1.0), cpu])
            .collect()
    }
}

pub enum Supply {
    Live(Box<Collectors>),
    Recorded(Vec<Report>),
}

/// What the agent's own parts report.
#[derive(Default)]
pub struct Notes {
    pub totals: Totals,
    pub gauges: BTreeMap<Family, f64>,
    /// The state of the push and of the API server, by name.
    pub services: BTreeMap<&'static str, Source>,
    pub node: String,
    pub series_limit: usize,
}

impl Notes {
    pub fn set_service(&mut self, name: &'static str, detail: String, problem: Option<Problem>) {
        self.services.insert(
            name,
            Source::new(
                "service",
                format!("[{name}]").into(),
                false,
                detail,
                problem.into_iter().collect(),
            ),
        );
    }
}

/// A snapshot, with the forms in which it has been scraped.
pub struct Edition {
    pub snapshot: Arc<Snapshot>,
    made: Instant,
    exposed: bool,
    bodies: tokio::sync::Mutex<Map<(Format, bool), Bytes>>,
}

impl Edition {
    pub async fn body(&self, format: Format, gzip: bool) -> io::Result<Bytes> {
        let mut bodies = self.bodies.lock().await;
        if let Some(body) = bodies.get(&(format, gzip)) {
            return Ok(body.clone());
        }
        let snapshot = self.snapshot.clone();
        let body = tokio::task::spawn_blocking(move || prometheus::encode(&snapshot, format, gzip))
            .await??;
        Ok(bodies.entry((format, gzip)).or_insert(body.into()).clone())
    }
}

pub struct Board {
    pub supply: Supply,
    pub notes: Mutex<Notes>,
    started: SystemTime,
    latest: tokio::sync::Mutex<Option<Arc<Edition>>>,
}

impl Board {
    pub fn new(supply: Supply) -> Self {
        Self {
            supply,
            notes: Mutex::default(),
            started: SystemTime::now(),
            latest: Default::default(),
        }
    }

    pub fn collectors(&self) -> Option<&Collectors> {
        if let Supply::Live(collectors) = &self.supply {
            Some(collectors)
        } else {
            None
        }
    }

    /// A reload holds the sessions for a moment, in which they count as they last did.
    pub fn is_healthy(&self) -> bool {
        self.collectors().is_none_or(|live| {
            live.counting.is_alive()
                && live
                    .sessions
                    .try_lock()
                    .is_none_or(|sessions| sessions.is_healthy())
        })
    }

    pub fn all_tried(&self) -> bool {
        self.collectors().is_none_or(|live| {
            live.counting.reports.borrow().is_some()
                && live
                    .sessions
                    .try_lock()
                    .is_some_and(|sessions| sessions.all_tried())
        })
    }

    /// The state of every source, without a new reading.
    pub fn sources(&self) -> Vec<Source> {
        let mut sources: Vec<_> = self.notes.lock().services.values().cloned().collect();
        if let Some(live) = self.collectors() {
            sources.extend(
                live.counting
                    .reports
                    .borrow()
                    .iter()
                    .flat_map(|reports| reports.iter())
                    .map(|report| report.source.clone()),
            );
            sources.extend(
                live.sessions
                    .try_lock()
                    .into_iter()
                    .flat_map(|sessions| sessions.sources()),
            );
        }
        sources
    }

    fn assemble(&self, groups: &[Report], exposed: bool) -> Snapshot {
        let mut own = vec![Series::gauge(
            Family::BuildInfo,
            Labels::new(&[("version", env!("CARGO_PKG_VERSION"))]),
            1.0,
        )];
        let sessions = match &self.supply {
            Supply::Live(live) => {
                own.extend(live.own_series(self.started));
                live.sessions.lock().reports(exposed)
            }
            Supply::Recorded(reports) => reports.clone(),
        };
        let mut notes = self.notes.lock();
        let services: Vec<_> = notes
            .services
            .values()
            .map(|source| Report {
                source: source.clone(),
                blocks: Vec::new(),
                profile: None,
            })
            .collect();
        let mut snapshot = Snapshot::new(
            Labels::new(&[("node", &notes.node)]),
            groups.iter().chain(&sessions).chain(&services),
        );
        own.extend(
            notes
                .gauges
                .iter()
                .map(|(family, value)| Series::gauge(*family, Labels::default(), *value)),
        );
        // One line is kept for the count of those that are shed.
        let shed = snapshot.shed(
            notes
                .series_limit
                .saturating_sub(own.len() + notes.totals.series().count() + 1),
        );
        notes.totals.dropped("[agent]", "series_limit", shed as u64);
        own.extend(notes.totals.series());
        snapshot
            .blocks
            .push(Arc::new(Block::unowned(Tier::Health, own)));
        snapshot
    }

    /// A snapshot that is `shared_for` old at most. `exposed` says that it goes to a store.
    async fn edition_within(
        self: &Arc<Self>,
        shared_for: Duration,
        patience: Duration,
        exposed: bool,
    ) -> io::Result<Arc<Edition>> {
        let mut latest = self.latest.lock().await;
        if let Some(edition) = latest
            .as_ref()
            .filter(|edition| edition.made.elapsed() < shared_for && (edition.exposed || !exposed))
        {
            return Ok(edition.clone());
        }
        *latest = None;
        let groups = match self.collectors() {
            Some(live) => live.counting.read(patience).await,
            None => Arc::default(),
        };
        let board = self.clone();
        let snapshot =
            tokio::task::spawn_blocking(move || Arc::new(board.assemble(&groups, exposed))).await?;
        Ok(latest
            .insert(Arc::new(Edition {
                snapshot,
                made: Instant::now(),
                exposed,
                bodies: Default::default(),
            }))
            .clone())
    }

    pub async fn edition(self: &Arc<Self>, exposed: bool) -> io::Result<Arc<Edition>> {
        self.edition_within(SHARED_FOR, PATIENCE, exposed).await
    }

    /// A snapshot with the very last counts.
    pub async fn last_edition(self: &Arc<Self>) -> io::Result<Arc<Edition>> {
        self.edition_within(Duration::ZERO, PATIENCE / 2, true)
            .await
    }
}
