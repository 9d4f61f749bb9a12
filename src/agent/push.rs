//! Pushes a snapshot at each interval. Nothing is queued: a push that fails is replaced by the next, which holds its counts too.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};

use super::board::{Board, Edition};
use super::transport::{Failure, Transport};
use crate::config::Otlp;
use crate::export::otlp::Encoder;
use crate::model::{Family, Labels, Problem, State};

const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The longest that a collector can ask to be left alone.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);

struct Link {
    board: Arc<Board>,
    encoder: Encoder,
    transport: Transport,
    /// The time before which the collector wants nothing.
    quiet_until: Instant,
}

impl Link {
    fn dropped(&self, reason: &str, count: u64) {
        self.board
            .notes
            .lock()
            .totals
            .dropped("[otlp]", reason, count);
    }

    /// Sends a snapshot, trying again until the deadline. Returns how many points were rejected.
    async fn send(&mut self, edition: Arc<Edition>, deadline: Instant) -> Result<u64, String> {
        self.transport
            .refresh()
            .map_err(|error| format!("{error:#}"))?;
        let (keys, given_up) = self.encoder.update(&edition.snapshot);
        drop(edition);
        self.dropped("ended_series", given_up);
        let (mut rest, mut backoff, mut rejected) = (&keys[..], FIRST_BACKOFF, 0);
        while !rest.is_empty() {
            let (request, taken) = self.encoder.request(rest);
            match self.transport.send(request).await {
                Ok(refused) => {
                    self.encoder
                        .delivered(rest.split_off(..taken).unwrap_or_default());
                    self.dropped("rejected_points", refused);
                    rejected = refused.saturating_add(rejected);
                }
                Err(Failure {
                    cause,
                    retry,
                    after,
                }) => {
                    self.quiet_until =
                        Instant::now() + after.unwrap_or_default().min(MAX_RETRY_AFTER);
                    let again = self
                        .quiet_until
                        .max(Instant::now() + backoff.mul_f64(0.5 + fastrand::f64() / 2.0));
                    if !retry || again >= deadline {
                        return Err(cause);
                    }
                    sleep_until(again).await;
                    backoff = (2 * backoff).min(MAX_BACKOFF);
                }
            }
        }
        Ok(rejected)
    }

    fn note(&self, problem: Option<Problem>) {
        let settings = &self.encoder.settings;
        let origin = settings
            .endpoint
            .as_ref()
            .map(|endpoint| endpoint.0.origin().ascii_serialization())
            .unwrap_or_default();
        self.board.notes.lock().set_service(
            "otlp",
            format!(
                "push to {origin} every {}",
                humantime::format_duration(settings.interval())
            ),
            problem,
        );
    }

    async fn push(&mut self, edition: std::io::Result<Arc<Edition>>, deadline: Instant) {
        let sent = match edition {
            Ok(edition) => self.send(edition, deadline).await,
            Err(error) => Err(error.to_string()),
        };
        self.board.notes.lock().totals.add(
            Family::Pushes,
            Labels::new(&[("result", if sent.is_ok() { "ok" } else { "failed" })]),
            1.0,
        );
        self.dropped("failed_pushes", sent.is_err().into());
        self.note(match sent {
            Ok(0) => None,
            Ok(_) => Some(Problem::degraded(
                "the collector rejected some points",
                "see its log",
            )),
            Err(cause) => Some(Problem::new(
                State::Failed,
                cause,
                "check the collector and `otlp`; the next push that arrives makes up the counts",
            )),
        });
    }
}

pub struct Pusher {
    pub settings: Otlp,
    link: Arc<Mutex<Link>>,
    task: JoinHandle<()>,
}

async fn run(link: Arc<Mutex<Link>>) {
    let mut link = link.lock().await;
    let (board, interval) = (link.board.clone(), link.encoder.settings.interval());
    link.note(None);
    let mut due = Instant::now() + interval.min(Duration::from_secs(1));
    loop {
        sleep_until(due.max(link.quiet_until)).await;
        due = Instant::now() + interval;
        link.push(board.edition(true).await, due).await;
    }
}

impl Pusher {
    /// `before` is the pusher that this one replaces. If the endpoint is the same, deltas go on from what it delivered.
    pub async fn start(
        board: Arc<Board>,
        settings: Otlp,
        transport: Transport,
        instance: &str,
        before: Option<Self>,
    ) -> Self {
        let mut encoder = Encoder::new(settings.clone(), instance);
        if let Some(before) = before.filter(|before| before.settings.endpoint == settings.endpoint)
        {
            before.task.abort();
            std::mem::swap(&mut encoder, &mut before.link.lock().await.encoder);
            encoder.settings = settings.clone();
        }
        let link = Arc::new(Mutex::new(Link {
            board,
            encoder,
            transport,
            quiet_until: Instant::now(),
        }));
        Self {
            settings,
            task: tokio::spawn(run(link.clone())),
            link,
        }
    }

    /// Makes a last push, or gives up after a time.
    pub async fn finish(self, within: Duration) {
        let deadline = Instant::now() + within;
        self.task.abort();
        let last = async {
            let mut link = self.link.lock().await;
            let edition = link.board.last_edition().await;
            link.push(edition, deadline).await;
        };
        let _ = tokio::time::timeout_at(deadline, last).await;
    }
}

impl Drop for Pusher {
    fn drop(&mut self) {
        self.task.abort();
    }
}
