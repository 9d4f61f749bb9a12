//! Pushes a snapshot at each interval. Nothing is queued: a push that fails is replaced by the next, which holds
//! its counts too.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::service::ServiceStatus;
use super::settings::{ActiveSettings, SettingsWatch};
use super::snapshots::{Freshness, Snapshots};
use super::sources::SourceReader;
use super::transport::{Failure, FailureKind, Transport};
use crate::config::Temporality;
use crate::export::new_counters::NewCounters;
use crate::export::otlp::{Encoder, SeriesKey, SeriesTracker};
use crate::model::{Family, Labels, Problem, Snapshot, State};

/// The longest wait for the first push with new settings.
const FIRST_PUSH: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The longest that a collector can ask to be left alone.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A collector that finds this many bytes too large takes nothing, so splitting further is of no use.
const MIN_REQUEST_SIZE: usize = 1024;

/// What ends the pushing with one set of settings.
#[derive(Clone, Copy, PartialEq)]
enum Interruption {
    Reload,
    Stop,
}

struct Interruptions {
    settings: SettingsWatch,
    in_use: Arc<ActiveSettings>,
    /// `None` once the agent has begun to stop. Nothing interrupts the last push.
    stop: Option<oneshot::Receiver<()>>,
}

impl Interruptions {
    async fn next(&mut self) -> Interruption {
        let Some(stop) = &mut self.stop else {
            return std::future::pending().await;
        };
        let in_use = &self.in_use;
        let differs = |new: &Arc<ActiveSettings>| {
            let new_push = new.push.as_ref().map(|push| &push.settings);
            let old_push = in_use.push.as_ref().map(|push| &push.settings);
            new_push != old_push || new.node != in_use.node
        };
        let interruption = tokio::select! {
            biased;
            Ok(_) = self.settings.wait_for(differs) => Interruption::Reload,
            _ = stop => Interruption::Stop,
        };
        if interruption == Interruption::Stop {
            self.stop = None;
        }
        interruption
    }

    /// Runs `work`, unless an interruption comes first.
    async fn unless<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Interruption> {
        tokio::select! {
            biased;
            interruption = self.next() => Err(interruption),
            output = work => Ok(output),
        }
    }
}

/// A collector, as one set of settings names it.
struct Destination {
    transport: Transport,
    encoder: Encoder,
    /// `otlp.max_request_size`, or less if the collector has found that too large.
    request_size: usize,
    /// The time before which the collector wants nothing.
    quiet_until: Instant,
}

impl Destination {
    fn is_delta(&self) -> bool {
        self.transport.settings.temporality == Some(Temporality::Delta)
    }

    fn configured_request_size(&self) -> usize {
        self.transport.settings.max_request_size.0 as usize
    }
}

/// Why a push ended before its last request.
enum Unfinished {
    Failed(String),
    Interrupted(Interruption),
}

/// The points of a push that the collector did not take, and that will not be sent again.
#[derive(Default)]
struct Losses {
    rejected_points: u64,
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
pub struct Pusher {
    snapshots: Snapshots,
    status: ServiceStatus,
    /// The agent's port, which is part of `service.instance.id`.
    port: u16,
    series: SeriesTracker,
    /// `None` for a recording, whose counters are sent as they are.
    new_counters: Option<NewCounters>,
}

impl Pusher {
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

    /// Pushes until `stop`, and then once more.
    pub async fn run(mut self, settings: SettingsWatch, stop: oneshot::Receiver<()>) {
        let in_use = settings.borrow().clone();
        let mut interruptions = Interruptions {
            settings,
            in_use,
            stop: Some(stop),
        };
        while self.follow_settings(&mut interruptions).await == Interruption::Reload {
            interruptions.in_use = interruptions.settings.borrow().clone();
        }
    }

    async fn follow_settings(&mut self, interruptions: &mut Interruptions) -> Interruption {
        let Some(transport) = interruptions.in_use.push.clone() else {
            self.status.clear_state();
            return interruptions.next().await;
        };
        let instance = format!("{}:{}", interruptions.in_use.node, self.port);
        let mut destination = Destination {
            encoder: Encoder::new(&transport.settings, &instance),
            request_size: transport.settings.max_request_size.0 as usize,
            quiet_until: Instant::now(),
            transport,
        };
        self.set_state(&destination, None);
        let interruption = self.push_regularly(&mut destination, interruptions).await;
        if interruption == Interruption::Stop {
            let deadline = Instant::now() + super::LAST_PUSH;
            let snapshot = self.snapshots.take(Freshness::FINAL).await;
            let _ = self
                .push(snapshot, &mut destination, deadline, interruptions)
                .await;
        }
        interruption
    }

    async fn push_regularly(
        &mut self,
        destination: &mut Destination,
        interruptions: &mut Interruptions,
    ) -> Interruption {
        let interval = destination.transport.settings.interval();
        let mut due = Instant::now() + interval.min(FIRST_PUSH);
        loop {
            let sleep = sleep_until(due.max(destination.quiet_until));
            if let Err(interruption) = interruptions.unless(sleep).await {
                return interruption;
            }
            due = Instant::now() + interval;
            let snapshot = self.snapshots.take(Freshness::RECENT).await;
            let snapshot = snapshot.map(|snapshot| self.zero_new_counters(snapshot, destination));
            let pushed = self.push(snapshot, destination, due, interruptions).await;
            if let ControlFlow::Break(interruption) = pushed {
                return interruption;
            }
        }
    }

    fn zero_new_counters(
        &mut self,
        snapshot: Arc<Snapshot>,
        destination: &Destination,
    ) -> Arc<Snapshot> {
        let Some(new_counters) = &mut self.new_counters else {
            return snapshot;
        };
        let shown = if destination.is_delta() {
            snapshot
        } else {
            new_counters.at_zero(&snapshot)
        };
        new_counters.mark_sent(&shown);
        shown
    }

    fn set_state(&self, destination: &Destination, problem: Option<Problem>) {
        let settings = &destination.transport.settings;
        let origin = match &settings.endpoint {
            Some(endpoint) => endpoint.0.origin().ascii_serialization(),
            None => String::new(),
        };
        let interval = humantime::format_duration(settings.interval());
        self.status
            .set_state(format!("push to {origin} every {interval}"), problem);
    }

    /// Sends a snapshot, trying again until the deadline, and reports how it went.
    async fn push(
        &mut self,
        snapshot: std::io::Result<Arc<Snapshot>>,
        destination: &mut Destination,
        deadline: Instant,
        interruptions: &mut Interruptions,
    ) -> ControlFlow<Interruption> {
        let mut attempt = Attempt {
            series: &mut self.series,
            status: &self.status,
            destination,
            interruptions,
            deadline,
            backoff: FIRST_BACKOFF,
            losses: Losses::default(),
        };
        let sent = match snapshot {
            Ok(snapshot) => attempt.send_snapshot(snapshot).await,
            Err(error) => Err(Unfinished::Failed(error.to_string())),
        };
        let losses = attempt.losses;
        let problem = match (sent, losses.refusal) {
            (Err(Unfinished::Interrupted(interruption)), _) => {
                return ControlFlow::Break(interruption);
            }
            (Err(Unfinished::Failed(cause)), _) => Some(Problem::new(
                State::Failed,
                cause,
                "check the collector and `otlp`; the next push that arrives makes up the counts",
            )),
            (Ok(()), Some(cause)) => Some(Problem::new(
                State::Failed,
                cause,
                "see the collector's log; the points that it refused are dropped",
            )),
            (Ok(()), None) if losses.rejected_points > 0 => Some(Problem::degraded(
                "the collector rejected some points",
                "see its log",
            )),
            (Ok(()), None) => None,
        };
        let result = match &problem {
            Some(problem) if problem.state == State::Failed => {
                self.status.count_dropped("failed_pushes", 1);
                "failed"
            }
            _ => "ok",
        };
        self.status
            .increment(Family::Pushes, Labels::new(&[("result", result)]));
        self.set_state(destination, problem);
        ControlFlow::Continue(())
    }
}

/// The requests of one push.
struct Attempt<'a> {
    series: &'a mut SeriesTracker,
    status: &'a ServiceStatus,
    destination: &'a mut Destination,
    interruptions: &'a mut Interruptions,
    /// No request is tried again after this.
    deadline: Instant,
    backoff: Duration,
    losses: Losses,
}

impl Attempt<'_> {
    async fn send_snapshot(&mut self, snapshot: Arc<Snapshot>) -> Result<(), Unfinished> {
        if let Err(error) = self.destination.transport.refresh() {
            return Err(Unfinished::Failed(format!("{error:#}")));
        }
        let temporality = self.destination.encoder.temporality();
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
            let destination = &mut *self.destination;
            let batch = destination
                .encoder
                .batch(self.series, keys, destination.request_size);
            let (sent, rest) = keys.split_at(batch.points);
            let size = batch.request.encoded_len();
            let is_delta = destination.is_delta();
            let exchange = destination.transport.send(batch.request);
            let answer = if is_delta {
                // A request that is cut short may have been taken, and its counts would then be sent twice.
                exchange.await
            } else {
                let answer = self.interruptions.unless(exchange).await;
                answer.map_err(Unfinished::Interrupted)?
            };
            let rejected_points = match answer {
                Ok(rejected_points) => rejected_points,
                Err(failure) => match self.recover(failure, points, sent.len(), size).await? {
                    Recovery::SendAgain => continue,
                    Recovery::DropPoints => sent.len() as u64,
                },
            };
            self.status
                .count_dropped("rejected_points", rejected_points);
            self.losses.rejected_points =
                self.losses.rejected_points.saturating_add(rejected_points);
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
                self.back_off(retry_after, failure.cause).await?;
                Ok(Recovery::SendAgain)
            }
            FailureKind::TooLarge if size <= MIN_REQUEST_SIZE => {
                self.destination.request_size = self.destination.configured_request_size();
                Err(Unfinished::Failed(failure.cause))
            }
            FailureKind::TooLarge if count > 1 => {
                self.destination.request_size = size / 2;
                Ok(Recovery::SendAgain)
            }
            FailureKind::Refused if points == Points::Current => {
                Err(Unfinished::Failed(failure.cause))
            }
            // Overdue points follow current ones that got through, so the fault is theirs, whatever the status.
            FailureKind::TooLarge | FailureKind::BadData | FailureKind::Refused => {
                self.losses.refusal = Some(failure.cause);
                Ok(Recovery::DropPoints)
            }
        }
    }

    /// Waits for the next try, or fails with `cause` if that would be past the deadline.
    async fn back_off(
        &mut self,
        retry_after: Option<Duration>,
        cause: String,
    ) -> Result<(), Unfinished> {
        let now = Instant::now();
        self.destination.quiet_until = now + retry_after.unwrap_or_default().min(MAX_RETRY_AFTER);
        let jittered = self.backoff.mul_f64(0.5 + fastrand::f64() / 2.0);
        let next_try = self.destination.quiet_until.max(now + jittered);
        if next_try >= self.deadline {
            return Err(Unfinished::Failed(cause));
        }
        self.backoff = (2 * self.backoff).min(MAX_BACKOFF);
        let slept = self.interruptions.unless(sleep_until(next_try)).await;
        slept.map_err(Unfinished::Interrupted)
    }
}

enum Recovery {
    SendAgain,
    DropPoints,
}
