//! The thread that renders `/metrics`. It does nothing else, so a scrape never waits behind a profile or the page.

use std::io;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use bytes::Bytes;
use indexmap::IndexMap;
use tokio::sync::mpsc;

use super::responses::{Body, BodyWriter, Client, RenderError, Responses};
use super::server::{Connection, MAX_CONNECTIONS};
use super::service::ServiceStatus;
use super::snapshots::{Freshness, Snapshots};
use super::sources::SourceReader;
use crate::export::new_counters::NewCounters;
use crate::export::prometheus::{Encoder, Encoding};
use crate::model::Snapshot;

/// The bytes of all unread scrapes together. One alone may be larger, since `limits.series` bounds it.
const BUDGET: usize = 8 << 20;

struct Scrape {
    encoding: Encoding,
    client: Client,
}

#[derive(Clone)]
pub struct Scrapes {
    queue: mpsc::Sender<Scrape>,
}

impl Scrapes {
    pub fn start(
        snapshots: Snapshots,
        sources: &SourceReader,
        status: ServiceStatus,
    ) -> io::Result<(Self, JoinHandle<()>)> {
        let (queue, requests) = mpsc::channel(MAX_CONNECTIONS);
        let worker = Worker {
            snapshots,
            new_counters: sources.live().map(|_| NewCounters::default()),
            responses: Responses::new(BUDGET, usize::MAX, status),
            encoder: Encoder::default(),
            last: None,
        };
        let thread = super::spawn_thread("scrapes", move || worker.run(requests))?;
        Ok((Self { queue }, thread))
    }

    pub async fn render(
        &self,
        encoding: Encoding,
        connection: Connection,
    ) -> Result<Bytes, RenderError> {
        let (client, response) = Client::new(connection);
        let _ = self.queue.send(Scrape { encoding, client }).await;
        response.body().await
    }
}

struct EncodedSnapshot {
    snapshot: Weak<Snapshot>,
    encoding: Encoding,
    body: Body,
}

struct Worker {
    snapshots: Snapshots,
    /// `None` for a recording, whose counters are shown as they are.
    new_counters: Option<NewCounters>,
    responses: Responses,
    encoder: Encoder,
    /// Only the newest body is kept, so no scraper is sent a lower count than it has seen.
    last: Option<EncodedSnapshot>,
}

impl Worker {
    fn run(mut self, mut requests: mpsc::Receiver<Scrape>) {
        let mut waiting = Vec::new();
        while requests.blocking_recv_many(&mut waiting, MAX_CONNECTIONS) > 0 {
            let mut by_encoding = IndexMap::<Encoding, Vec<Client>>::new();
            for Scrape { encoding, client } in waiting.drain(..) {
                if client.is_gone() {
                    self.responses.send(client, Err(RenderError::ClientGone));
                } else {
                    by_encoding.entry(encoding).or_default().push(client);
                }
            }
            for (encoding, clients) in by_encoding {
                let response = self.body(encoding, &clients);
                for client in clients {
                    self.responses.send(client, response.clone());
                }
            }
        }
    }

    fn body(&mut self, encoding: Encoding, clients: &[Client]) -> Result<Body, RenderError> {
        let snapshot = self.snapshots.take_blocking(Freshness::RECENT)?;
        if let Some(last) = &self.last
            && last.snapshot.ptr_eq(&Arc::downgrade(&snapshot))
            && last.encoding == encoding
        {
            return Ok(last.body.clone());
        }
        // Fresh pages would cost more than the encoding.
        let buffer = self.last.take().and_then(|last| Arc::into_inner(last.body));
        let shown = match &self.new_counters {
            Some(new_counters) => new_counters.at_zero(&snapshot),
            None => snapshot.clone(),
        };
        let write = |out: &mut BodyWriter| self.encoder.write(out, &shown, encoding);
        let buffer = buffer.unwrap_or_default();
        let body = self.responses.render_into(buffer, clients, write)?;
        if let Some(new_counters) = &mut self.new_counters {
            new_counters.mark_sent(&snapshot);
        }
        self.last = Some(EncodedSnapshot {
            snapshot: Arc::downgrade(&snapshot),
            encoding,
            body: body.clone(),
        });
        Ok(body)
    }
}
