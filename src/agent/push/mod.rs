//! The pushes: of metrics and of profiles by OTLP, and of profiles to Pyroscope. Each is a task of its own, so a store
//! that is down delays no other.

mod backoff;
mod failure;
mod grpc;
mod interruptions;
mod metrics;
mod profiles;
mod transport;

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::service::{ServiceStatus, Services};
use super::settings::SettingsWatch;
use super::snapshots::Snapshots;
use super::sources::SourceReader;
use crate::config::{Config, Destination, OtlpPush, Signal};
use crate::model::printable;
use interruptions::Interruptions;
use metrics::MetricsPusher;
use profiles::{ProfilePusher, Store};
use transport::Transport;

/// How long the last pushes may take, so that the agent is gone within 2 s.
const LAST_PUSH: Duration = Duration::from_millis(1400);
/// A receiver that finds this many bytes too large takes nothing, so splitting further is of no use.
const MIN_REQUEST_SIZE: usize = 1024;

/// Each is `None` if it is off.
pub struct Pushes {
    otlp_metrics: Option<OtlpPush>,
    otlp_profiles: Option<OtlpPush>,
    pyroscope: Option<Destination>,
}

/// A file or header that the config names must be usable. One from a variable can only fail the push.
fn otlp_push(
    config: &Config,
    signal: Signal,
    warnings: &mut Vec<String>,
) -> Result<Option<OtlpPush>> {
    let variable = |name: &str| std::env::var(name).ok();
    let push = config.otlp.push_of(signal, &variable, warnings);
    let push = push.map_err(anyhow::Error::msg)?;
    if let Some(push) = &push {
        let without_variables = Destination {
            headers: config.otlp.headers.clone(),
            tls: config.otlp.tls.clone(),
            ..push.destination.clone()
        };
        Transport::check(without_variables).context("otlp")?;
    }
    Ok(push)
}

impl Pushes {
    /// Logs the warnings. It needs a Tokio runtime, but connects to nothing.
    pub fn of(config: &Config) -> Result<Self> {
        let mut warnings = Vec::new();
        let pushes = Self {
            otlp_metrics: otlp_push(config, Signal::Metrics, &mut warnings)?,
            otlp_profiles: otlp_push(config, Signal::Profiles, &mut warnings)?,
            pyroscope: config.pyroscope.destination().map_err(anyhow::Error::msg)?,
        };
        if let Some(destination) = &pushes.pyroscope {
            Transport::check(destination.clone()).context("pyroscope")?;
        }
        warnings.sort();
        warnings.dedup();
        for warning in warnings {
            tracing::warn!("{}", printable(&warning));
        }
        Ok(pushes)
    }
}

pub struct PushStatuses {
    otlp_metrics: ServiceStatus,
    otlp_profiles: ServiceStatus,
    pyroscope: ServiceStatus,
}

impl PushStatuses {
    pub fn add_to(services: &mut Services) -> Self {
        Self {
            otlp_metrics: services.add("[otlp]"),
            otlp_profiles: services.add("[otlp-profiles]"),
            pyroscope: services.add("[pyroscope]"),
        }
    }
}

pub struct Pushers {
    tasks: JoinSet<()>,
    /// Dropping it tells the tasks to stop.
    running: watch::Sender<()>,
}

impl Pushers {
    /// `port` is the one that the agent listens on.
    pub fn start(
        settings: &SettingsWatch,
        sources: &SourceReader,
        snapshots: Snapshots,
        statuses: PushStatuses,
        port: u16,
    ) -> Self {
        let running = watch::Sender::new(());
        let interruptions =
            |differs| Interruptions::new(settings.clone(), differs, running.subscribe());
        let mut tasks = JoinSet::new();
        let metrics = MetricsPusher::new(snapshots, sources, statuses.otlp_metrics, port);
        tasks.spawn(metrics.run(interruptions(|old, new| {
            old.otlp_metrics != new.otlp_metrics
        })));
        if let Some(live) = sources.live() {
            let pusher =
                |store, status| ProfilePusher::new(store, live.sessions.history.clone(), status);
            let otlp = pusher(Store::Otlp, statuses.otlp_profiles);
            tasks.spawn(otlp.run(interruptions(|old, new| {
                old.otlp_profiles != new.otlp_profiles
            })));
            let pyroscope = pusher(Store::Pyroscope, statuses.pyroscope);
            tasks.spawn(pyroscope.run(interruptions(|old, new| old.pyroscope != new.pyroscope)));
        }
        Self { tasks, running }
    }

    /// Returns when each has made its last push, or the time for that is up.
    pub async fn stop(mut self) {
        drop(self.running);
        let all_ended = async { while self.tasks.join_next().await.is_some() {} };
        let _ = tokio::time::timeout(LAST_PUSH, all_ended).await;
    }
}
