//! Pushes a snapshot at each interval. Nothing is queued: a push that fails is replaced by the next, which holds
//! its counts too.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceResponse;
use prost::Message;
use tokio::time::{Instant, sleep_until};

use super::backoff::Backoff;
use super::failure::{Failure, FailureKind};
use super::interruptions::{Interruption, Interruptions};
use super::transport::Transport;
use super::{LAST_PUSH, MIN_REQUEST_SIZE};
use crate::agent::service::ServiceStatus;
use crate::agent::snapshots::{Freshness, Snapshots};
use crate::agent::sources::SourceReader;
use crate::config::{Otlp, Temporality};
use crate::export::new_counters::NewCounters;
use crate::export::otlp::{Encoder, Origin, SeriesKey, SeriesTracker};
use crate::model::{Family, Labels, Problem, Snapshot, State};

/// The longest wait for the first push with new settings.
const FIRST_PUSH: Duration = Duration::from_secs(1);

/// A collector, as one set of settings names it.
struct Collector {
    settings: Otlp,
    transport: Transport,
    encoder: Encoder,
    /// `otlp.max_request_size`, or less if the collector has found that too large.
    request_size: usize,
    backoff: Backoff,
}

impl Collector {
    fn is_delta(&self) -> bool {
        self.settings.temporality == Some(Temporality::Delta)
    }

    fn configured_request_size(&self) -> usize {
        self.settings.max_request_size.0 as usize
    }
}

/// Why a push ended before its last request.
enum Unfinished {
    Failed(Failure),
    Interrupted(Interruption),
}

/// The points of a push that the collector did not take, and that will not be sent again.
#[derive(Default)]
struct Losses {
    /// The cause, if a request was taken in part.
    rejection: Option<String>,
    /// The cause, if a whole request was refused.
    refusal: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Points {
    Current,
    /// The last values of series that have ended, which carry the time at which they were read.
    Overdue,
}

/// It outlives reloads, so that deltas go on from what was delivered, whatever the endpoint is called.
pub struct MetricsPusher {
    snapshots: Snapshots,
    status: ServiceStatus,
    /// The agent's port, which is part of `service.instance.id`.
    port: u16,
    series: SeriesTracker,
    /// `None` for a recording, whose counters are sent as they are.
    new_counters: Option<NewCounters>,
}

impl MetricsPusher {
    pub fn new(
        snapshots: Snapshots,
        sources: &SourceReader,
        status: ServiceStatus,
        port: u16,
    ) -> Self {
        Self {
            snapshots,
            status,
            port,
            series: SeriesTracker::default(),
            new_counters: sources.live().map(|_| NewCounters::default()),
        }
    }

    /// Pushes until the agent stops, and then once more.
    pub async fn run(mut self, mut interruptions: Interruptions) {
        while self.follow_settings(&mut interruptions).await == Interruption::Reload {}
    }

    async fn follow_settings(&mut self, interruptions: &mut Interruptions) -> Interruption {
        let Some(push) = interruptions.in_use.pushes.otlp_metrics.clone() else {
            self.status.clear_state();
            return interruptions.next().await;
        };
        let origin = Origin {
            node: interruptions.in_use.node.clone(),
            port: self.port,
            attributes: push.resource,
        };
        let mut collector = Collector {
            transport: Transport::new(push.destination),
            encoder: Encoder::new(&push.settings, &origin),
            request_size: push.settings.max_request_size.0 as usize,
            backoff: Backoff::default(),
            settings: push.settings,
        };
        self.set_state(&collector, None);
        let interruption = self.push_regularly(&mut collector, interruptions).await;
        if interruption == Interruption::Stop {
            let deadline = Instant::now() + LAST_PUSH;
            let snapshot = self.snapshots.take(Freshness::FINAL).await;
            let _ = self
                .push(snapshot, &mut collector, deadline, interruptions)
                .await;
        }
        interruption
    }

    async fn push_regularly(
        &mut self,
        collector: &mut Collector,
        interruptions: &mut Interruptions,
    ) -> Interruption {
        let interval = collector.settings.interval();
        let mut due = Instant::now() + interval.min(FIRST_PUSH);
        loop {
            let sleep = sleep_until(due.max(collector.backoff.quiet_until));
            if let Err(interruption) = interruptions.unless(sleep).await {
                return interruption;
            }
            due = Instant::now() + interval;
            let snapshot = self.snapshots.take(Freshness::RECENT).await;
            let snapshot = snapshot.map(|snapshot| self.zero_new_counters(snapshot, collector));
            let pushed = self.push(snapshot, collector, due, interruptions).await;
            if let ControlFlow::Break(interruption) = pushed {
                return interruption;
            }
        }
    }

    fn zero_new_counters(
        &mut self,
        snapshot: Arc<Snapshot>,
        collector: &Collector,
    ) -> Arc<Snapshot> {
        let Some(new_counters) = &mut self.new_counters else {
            return snapshot;
        };
        let shown = if collector.is_delta() {
            snapshot
        } else {
            new_counters.at_zero(&snapshot)
        };
        new_counters.mark_sent(&shown);
        shown
    }

    fn set_state(&self, collector: &Collector, problem: Option<Problem>) {
        let origin = collector.transport.origin();
        let interval = humantime::format_duration(collector.settings.interval());
        self.status
            .set_state(format!("push to {origin} every {interval}"), problem);
    }

    /// Sends a snapshot, trying again until the deadline, and reports how it went.
    async fn push(
        &mut self,
        snapshot: std::io::Result<Arc<Snapshot>>,
        collector: &mut Collector,
        deadline: Instant,
        interruptions: &mut Interruptions,
    ) -> ControlFlow<Interruption> {
        collector.backoff.reset();
        let mut attempt = Attempt {
            series: &mut self.series,
            status: &self.status,
            collector,
            interruptions,
            deadline,
            losses: Losses::default(),
        };
        let sent = match snapshot {
            Ok(snapshot) => attempt.send_snapshot(snapshot).await,
            Err(error) => Err(Unfinished::Failed(Failure::new(
                FailureKind::Refused,
                error.to_string(),
            ))),
        };
        let losses = attempt.losses;
        let failure = match (sent, losses.refusal) {
            (Err(Unfinished::Interrupted(interruption)), _) => {
                return ControlFlow::Break(interruption);
            }
            (Err(Unfinished::Failed(failure)), _) => Some(Problem::new(
                failure.state(),
                failure.cause,
                "check the collector and `otlp`; the next push that arrives makes up the counts",
            )),
            (Ok(()), Some(cause)) => Some(Problem::new(
                State::Failed,
                cause,
                "see the collector's log; the points that it refused are dropped",
            )),
            (Ok(()), None) => None,
        };
        self.status
            .count_dropped("failed_pushes", failure.is_some().into());
        let result = if failure.is_some() { "failed" } else { "ok" };
        self.status
            .add(Family::Pushes, Labels::new(&[("result", result)]), 1.0);
        let rejection = losses
            .rejection
            .map(|cause| Problem::degraded(cause, "see its log"));
        let problem = failure.or(rejection);
        self.set_state(collector, problem);
        ControlFlow::Continue(())
    }
}

/// The requests of one push.
struct Attempt<'a> {
    series: &'a mut SeriesTracker,
    status: &'a ServiceStatus,
    collector: &'a mut Collector,
    interruptions: &'a mut Interruptions,
    /// No request is tried again after this.
    deadline: Instant,
    losses: Losses,
}

impl Attempt<'_> {
    async fn send_snapshot(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Unfinished> {
        let temporality = self.collector.encoder.temporality();
        let due = self.series.update(&snapshot, temporality);
        drop(snapshot);
        self.status.count_dropped("ended_series", due.given_up);
        self.status
            .count_dropped("delta_baselines", due.without_baseline);
        // Old points go in requests of their own, so that a store that refuses them still gets the rest.
        self.send_points(&due.current, Points::Current).await?;
        self.send_points(&due.overdue, Points::Overdue).await
    }

    async fn send_points(
        &mut self,
        mut keys: &[SeriesKey],
        points: Points,
    ) -> Result<(), Unfinished> {
        while !keys.is_empty() {
            let collector = &mut *self.collector;
            let batch = collector
                .encoder
                .batch(self.series, keys, collector.request_size);
            let (sent, rest) = keys.split_at(batch.points);
            let body = batch.request.encode_to_vec();
            drop(batch);
            let size = body.len();
            let is_delta = collector.is_delta();
            let exchange = collector.transport.send(body.into());
            let answer = if is_delta {
                // A request that is cut short may have been taken, and its counts would then be sent twice.
                exchange.await
            } else {
                let answer = self.interruptions.unless(exchange).await;
                answer.map_err(Unfinished::Interrupted)?
            };
            let rejected_points = match answer {
                Ok(answer) => self.read_answer(&answer),
                Err(failure) => match self.recover(failure, points, sent.len(), size).await? {
                    Recovery::SendAgain => continue,
                    Recovery::DropPoints => sent.len() as u64,
                },
            };
            self.status
                .count_dropped("rejected_points", rejected_points);
            self.series.settle(sent);
            keys = rest;
        }
        Ok(())
    }

    /// Decides what becomes of a failed request, which had `count` points in `size` bytes.
    async fn recover(
        &mut self,
        failure: Failure,
        points: Points,
        count: usize,
        size: usize,
    ) -> Result<Recovery, Unfinished> {
        match failure.kind {
            FailureKind::Temporary(retry_after) => {
                self.back_off(retry_after, failure).await?;
                Ok(Recovery::SendAgain)
            }
            FailureKind::TooLarge if size <= MIN_REQUEST_SIZE => {
                self.collector.request_size = self.collector.configured_request_size();
                Err(Unfinished::Failed(failure))
            }
            FailureKind::TooLarge if count > 1 => {
                self.collector.request_size = size / 2;
                Ok(Recovery::SendAgain)
            }
            FailureKind::Intercepted => Err(Unfinished::Failed(failure)),
            FailureKind::Refused if points == Points::Current => Err(Unfinished::Failed(failure)),
            // Overdue points follow current ones that got through, so the fault is theirs, whatever the status.
            FailureKind::TooLarge | FailureKind::BadData | FailureKind::Refused => {
                self.losses.refusal = Some(failure.cause);
                Ok(Recovery::DropPoints)
            }
        }
    }

    /// Waits for the next try, or ends with the failure if that would be past the deadline.
    async fn back_off(
        &mut self,
        retry_after: Option<Duration>,
        failure: Failure,
    ) -> Result<(), Unfinished> {
        let next_try = self.collector.backoff.next_try(retry_after);
        if next_try >= self.deadline {
            return Err(Unfinished::Failed(failure));
        }
        let slept = self.interruptions.unless(sleep_until(next_try)).await;
        slept.map_err(Unfinished::Interrupted)
    }

    /// Returns how many points the collector has rejected of a request that it took.
    fn read_answer(&mut self, answer: &[u8]) -> u64 {
        // The status has said that the points were taken, whatever the body is.
        let response = ExportMetricsServiceResponse::decode(answer).unwrap_or_default();
        let partial = response.partial_success.unwrap_or_default();
        if partial.rejected_data_points > 0 {
            let what = "the collector rejected some points".into();
            let secrets = &self.collector.transport.secrets;
            self.losses.rejection = Some(secrets.explain(what, &partial.error_message));
        }
        partial.rejected_data_points.max(0) as u64
    }
}

enum Recovery {
    SendAgain,
    DropPoints,
}
