//! Pushes the profile of each run that ends. While the store is down, runs wait in a bounded queue.

use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceResponse;
use prost::Message;
use tokio::time::sleep_until;

use super::MIN_REQUEST_SIZE;
use super::backoff::Backoff;
use super::failure::{Failure, FailureKind};
use super::interruptions::{Interruption, Interruptions};
use super::transport::Transport;
use crate::agent::history::HistoryThread;
use crate::agent::run_queue::{EndedRun, Interest, RunQueue};
use crate::agent::service::ServiceStatus;
use crate::agent::settings::ActiveSettings;
use crate::export::otlp::{Origin, encode_profile};
use crate::export::pyroscope;
use crate::export::workloads::{EncodedRows, WorkloadProfile};
use crate::model::{Family, Labels, Problem};

/// Pyroscope takes 16,000 by default. Fewer keep the agent's own memory small.
const MAX_STACKS_IN_A_REQUEST: usize = 4000;
/// By default Pyroscope takes a profile of 4 MiB, and 2 MB at once.
const PYROSCOPE_REQUEST_SIZE: usize = 1_000_000;
/// A run is given up at this age, so that one which a store keeps putting off cannot hold up the rest for good.
const MAX_AGE: Duration = Duration::from_secs(15 * 60);

#[derive(Clone, Copy, PartialEq)]
pub enum Store {
    Otlp,
    Pyroscope,
}

struct Encoder {
    store: Store,
    origin: Origin,
}

impl Encoder {
    fn encode(
        &self,
        profile: &WorkloadProfile,
        rows: Range<usize>,
        part: u32,
    ) -> io::Result<EncodedRows> {
        match self.store {
            Store::Otlp => Ok(encode_profile(profile, rows, &self.origin)),
            Store::Pyroscope => pyroscope::encode(profile, rows, part, &self.origin.node.label),
        }
    }
}

/// A store, as one set of settings names it.
struct Receiver {
    transport: Transport,
    encoder: Arc<Encoder>,
    configured_request_size: usize,
    /// Less than that, if the store has found it too large.
    request_size: usize,
    backoff: Backoff,
}

impl Receiver {
    fn of(store: Store, settings: &ActiveSettings) -> Option<Self> {
        let mut origin = Origin {
            node: settings.node.clone(),
            ..Origin::default()
        };
        let (destination, request_size) = match store {
            Store::Otlp => {
                let push = settings.pushes.otlp_profiles.as_ref()?;
                origin.attributes = push.resource.clone();
                (&push.destination, push.settings.max_request_size.0 as usize)
            }
            Store::Pyroscope => (settings.pushes.pyroscope.as_ref()?, PYROSCOPE_REQUEST_SIZE),
        };
        Some(Self {
            transport: Transport::new(destination.clone()),
            encoder: Arc::new(Encoder { store, origin }),
            configured_request_size: request_size,
            request_size,
            backoff: Backoff::default(),
        })
    }
}

/// A run, and how far it has been sent.
#[derive(Clone)]
struct Progress {
    profile: Arc<WorkloadProfile>,
    settled_rows: usize,
    settled_requests: u32,
}

struct Request {
    encoded: EncodedRows,
    rows: usize,
}

impl Progress {
    fn rows_left(&self) -> usize {
        self.profile.profile.rows.len() - self.settled_rows
    }

    /// A request for as many of the next rows as fit in `max_size` bytes, and for one at least.
    fn next_request(&self, encoder: &Encoder, max_size: usize) -> io::Result<Request> {
        let mut rows = self.rows_left().min(MAX_STACKS_IN_A_REQUEST);
        loop {
            let range = self.settled_rows..self.settled_rows + rows;
            let encoded = encoder.encode(&self.profile, range, self.settled_requests)?;
            if encoded.size <= max_size || rows <= 1 {
                return Ok(Request { encoded, rows });
            }
            rows = (rows * max_size / encoded.size).clamp(1, rows * 3 / 4);
        }
    }

    /// Marks the next rows as done with, and returns their samples.
    fn settle(&mut self, rows: usize) -> u64 {
        let settled = &self.profile.profile.rows[self.settled_rows..][..rows];
        self.settled_rows += rows;
        self.settled_requests += 1;
        settled.iter().map(|row| row.samples).sum()
    }

    fn is_too_old(&self) -> bool {
        self.profile
            .profile
            .end
            .elapsed()
            .is_ok_and(|age| age > MAX_AGE)
    }
}

/// It outlives reloads, so that what waits goes to the new endpoint.
pub struct ProfilePusher {
    store: Store,
    history: HistoryThread,
    status: ServiceStatus,
    /// The run that has left the queue, and is not yet sent whole.
    current: Option<Progress>,
}

impl ProfilePusher {
    pub fn new(store: Store, history: HistoryThread, status: ServiceStatus) -> Self {
        Self {
            store,
            history,
            status,
            current: None,
        }
    }

    /// Pushes until the agent stops, and then what still waits.
    pub async fn run(mut self, mut interruptions: Interruptions) {
        let mut kept_queue = None;
        loop {
            let Some(mut receiver) = Receiver::of(self.store, &interruptions.in_use) else {
                kept_queue = None;
                self.current = None;
                self.status.clear_state();
                match interruptions.next().await {
                    Interruption::Reload => continue,
                    Interruption::Stop => return,
                }
            };
            let queue =
                kept_queue.get_or_insert_with(|| self.history.subscribe(Interest::Profiles));
            self.set_state(&receiver, None);
            let Err(interruption) = self
                .push_all(&mut receiver, queue, &mut interruptions)
                .await;
            if interruption == Interruption::Stop {
                let _ = self
                    .send_current(&mut receiver, queue, &mut interruptions)
                    .await;
                while let Some(run) = queue.pop() {
                    self.begin(run).await;
                    let _ = self
                        .send_current(&mut receiver, queue, &mut interruptions)
                        .await;
                }
                return;
            }
        }
    }

    async fn push_all(
        &mut self,
        receiver: &mut Receiver,
        queue: &RunQueue,
        interruptions: &mut Interruptions,
    ) -> Result<Infallible, Interruption> {
        loop {
            self.send_current(receiver, queue, interruptions).await?;
            let run = interruptions.unless(queue.next()).await?;
            self.begin(run).await;
        }
    }

    async fn begin(&mut self, run: Arc<EndedRun>) {
        let merged = tokio::task::spawn_blocking(|| EndedRun::merge(&[run])).await;
        self.current = merged.ok().flatten().map(|profile| Progress {
            profile: Arc::new(profile),
            settled_rows: 0,
            settled_requests: 0,
        });
    }

    async fn send_current(
        &mut self,
        receiver: &mut Receiver,
        queue: &RunQueue,
        interruptions: &mut Interruptions,
    ) -> Result<(), Interruption> {
        while let Some(mut progress) = self.current.take().filter(|one| one.rows_left() > 0) {
            self.status
                .count_dropped("queued_samples", queue.take_dropped_samples());
            if progress.is_too_old() {
                self.status
                    .count_dropped("queued_samples", progress.settle(progress.rows_left()));
                break;
            }
            // A request is never cut short. It might have been taken, and its samples would then be sent twice.
            let retry_after = self.send_next(receiver, &mut progress).await.err();
            self.current = Some(progress);
            match retry_after {
                Some(wait) => {
                    let next_try = receiver.backoff.next_try(wait);
                    interruptions.unless(sleep_until(next_try)).await?;
                }
                None => receiver.backoff.reset(),
            }
        }
        Ok(())
    }

    /// Sends one request. An error is a temporary failure, with the time that the store asked to be left alone for.
    async fn send_next(
        &self,
        receiver: &mut Receiver,
        progress: &mut Progress,
    ) -> Result<(), Option<Duration>> {
        let encoder = receiver.encoder.clone();
        let max_size = receiver.request_size;
        let unsent = progress.clone();
        let encoding = tokio::task::spawn_blocking(move || unsent.next_request(&encoder, max_size));
        let Ok(Ok(Request { encoded, rows })) = encoding.await else {
            self.status
                .count_dropped("rejected_samples", progress.settle(progress.rows_left()));
            return Ok(());
        };
        let failure = match receiver.transport.send(encoded.body.into()).await {
            Ok(answer) => {
                self.note_success(receiver, &answer, progress.settle(rows));
                return Ok(());
            }
            Err(failure) => failure,
        };
        self.count_request("failed");
        match failure.kind {
            FailureKind::Temporary(retry_after) => {
                self.set_failure(
                    receiver,
                    &failure,
                    "check the store; runs wait for up to 15 minutes",
                );
                return Err(retry_after);
            }
            FailureKind::TooLarge if rows > 1 && encoded.size > MIN_REQUEST_SIZE => {
                receiver.request_size = encoded.size / 2;
            }
            FailureKind::BadData => {
                self.status
                    .count_dropped("rejected_samples", progress.settle(rows));
                self.set_failure(
                    receiver,
                    &failure,
                    "see the store's log; what it refused is dropped",
                );
            }
            // The rest of the run would fare no better.
            FailureKind::TooLarge | FailureKind::Refused | FailureKind::Intercepted => {
                receiver.request_size = receiver.configured_request_size;
                self.status
                    .count_dropped("rejected_samples", progress.settle(progress.rows_left()));
                let remedy = match self.store {
                    Store::Otlp => {
                        "check `otlp`, and that the Collector has a profiles pipeline and --feature-gates=service.profilesSupport"
                    }
                    Store::Pyroscope => "check `pyroscope`",
                };
                self.set_failure(receiver, &failure, remedy);
            }
        }
        Ok(())
    }

    fn note_success(&self, receiver: &Receiver, answer: &[u8], samples: u64) {
        self.count_request("ok");
        let labels = Labels::new(&[("source", self.status.name)]);
        self.status
            .add(Family::PushedSamples, labels, samples as f64);
        // Pyroscope's answer is an empty message.
        let response = ExportProfilesServiceResponse::decode(answer).unwrap_or_default();
        let partial = response.partial_success.unwrap_or_default();
        let rejected = partial.rejected_profiles.max(0) as u64;
        self.status.count_dropped("rejected_profiles", rejected);
        let problem = (rejected > 0).then(|| {
            let what = "the receiver rejected some profiles".into();
            let cause = receiver
                .transport
                .secrets
                .explain(what, &partial.error_message);
            Problem::degraded(cause, "see its log")
        });
        self.set_state(receiver, problem);
    }

    fn count_request(&self, result: &str) {
        let labels = Labels::new(&[("source", self.status.name), ("result", result)]);
        self.status.add(Family::ProfileRequests, labels, 1.0);
    }

    fn set_failure(&self, receiver: &Receiver, failure: &Failure, remedy: &str) {
        self.set_state(
            receiver,
            Some(Problem::new(failure.state(), &failure.cause, remedy)),
        );
    }

    fn set_state(&self, receiver: &Receiver, problem: Option<Problem>) {
        let detail = format!("each run's profile to {}", receiver.transport.origin());
        self.status.set_state(detail, problem);
    }
}
