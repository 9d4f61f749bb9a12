//! A budget of bytes for the response that a thread is rendering, and those that its clients have yet to read.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, SyncSender, TryRecvError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::server::Connection;
use super::service::ServiceStatus;

/// How long a client may take over a response whose memory another one needs.
const GRACE: Duration = Duration::from_secs(1);
/// How often a render that waits for memory looks whether its own client has gone.
const CLIENT_CHECK: Duration = Duration::from_millis(20);
/// A render takes memory from the budget in steps of this many bytes.
const STEP: usize = 64 << 10;

/// Why a request gets no body.
#[derive(Clone, Debug)]
pub enum RenderError {
    BadRequest(String),
    NotFound(String),
    /// The request has waited too long for its turn.
    Busy,
    /// The response would have more than this many bytes.
    TooLarge(usize),
    ClientGone,
    Failed(String),
}

impl From<io::Error> for RenderError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// A client that waits for a response.
pub struct Client {
    connection: Connection,
    reply: oneshot::Sender<Result<Bytes, RenderError>>,
}

/// Dropping it, as the server does when a client hangs up, cancels the request.
pub struct PendingResponse(oneshot::Receiver<Result<Bytes, RenderError>>);

impl Client {
    pub fn new(connection: Connection) -> (Self, PendingResponse) {
        let (reply, response) = oneshot::channel();
        (Self { connection, reply }, PendingResponse(response))
    }

    pub fn is_gone(&self) -> bool {
        self.reply.is_closed()
    }
}

impl PendingResponse {
    pub async fn body(self) -> Result<Bytes, RenderError> {
        match self.0.await {
            Ok(body) => body,
            Err(_) => Err(RenderError::Failed("the rendering thread has ended".into())),
        }
    }
}

/// Clients that ask for the same thing may share one.
pub type Body = Arc<Vec<u8>>;

/// A body in the server's hands, which drops it once it is written or its connection is closed.
struct LentBody {
    body: Body,
    _until_dropped: SyncSender<Infallible>,
}

impl AsRef<[u8]> for LentBody {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// A response that its client has not read to the end.
struct Unread {
    body: Weak<Vec<u8>>,
    size: usize,
    sent: Instant,
    /// `None` once it has been told to close.
    connection: Option<Connection>,
    /// Disconnects when the [`LentBody`] is dropped.
    dropped: Receiver<Infallible>,
}

pub struct Responses {
    budget: usize,
    /// A response that is larger than the budget, but no larger than this, is rendered when no other is unread.
    max_size: usize,
    /// The oldest first. Those that share a body are next to each other.
    unread: VecDeque<Unread>,
    status: ServiceStatus,
}

impl Responses {
    pub fn new(budget: usize, max_size: usize, status: ServiceStatus) -> Self {
        Self {
            budget,
            max_size,
            unread: VecDeque::new(),
            status,
        }
    }

    /// Runs `write`, which waits whenever the budget is used up, and fails once all the clients have gone.
    pub fn render(
        &mut self,
        clients: &[Client],
        write: impl FnOnce(&mut BodyWriter) -> io::Result<()>,
    ) -> Result<Body, RenderError> {
        self.render_into(Vec::new(), clients, write)
    }

    /// The same, in the memory of an earlier body.
    pub fn render_into(
        &mut self,
        mut body: Vec<u8>,
        clients: &[Client],
        write: impl FnOnce(&mut BodyWriter) -> io::Result<()>,
    ) -> Result<Body, RenderError> {
        body.clear();
        self.make_room(0, clients)?;
        let mut writer = BodyWriter {
            responses: self,
            clients,
            body,
            reserved: 0,
            stopped: None,
        };
        let written = catch_unwind(AssertUnwindSafe(|| write(&mut writer)));
        if let Some(error) = writer.stopped {
            return Err(error);
        }
        written.map_err(|_| RenderError::Failed("rendering panicked".into()))??;
        writer.body.shrink_to_fit();
        Ok(Arc::new(writer.body))
    }

    pub fn send(&mut self, client: Client, response: Result<Body, RenderError>) {
        let drop_reason = match &response {
            _ if client.is_gone() => Some("abandoned_requests"),
            Err(RenderError::Busy) => Some("request_wait"),
            Err(RenderError::TooLarge(_)) => Some("response_size"),
            _ => None,
        };
        if let Some(reason) = drop_reason {
            self.status.count_dropped(reason, 1);
        }
        let response = response.map(|body| self.lend(body, client.connection));
        let _ = client.reply.send(response);
    }

    fn lend(&mut self, body: Body, connection: Connection) -> Bytes {
        self.forget_read_responses();
        let (until_dropped, dropped) = mpsc::sync_channel(0);
        self.unread.push_back(Unread {
            body: Arc::downgrade(&body),
            size: body.len(),
            sent: Instant::now(),
            connection: Some(connection),
            dropped,
        });
        Bytes::from_owner(LentBody {
            body,
            _until_dropped: until_dropped,
        })
    }

    fn forget_read_responses(&mut self) {
        self.unread
            .retain(|unread| unread.dropped.try_recv() == Err(TryRecvError::Empty));
    }

    fn unread_bytes(&mut self) -> usize {
        self.unread
            .make_contiguous()
            .chunk_by(|a, b| a.body.ptr_eq(&b.body))
            .map(|sharing| sharing[0].size)
            .sum()
    }

    /// Waits until a body of this size fits, and closes the connections of slow clients to that end.
    fn make_room(&mut self, size: usize, clients: &[Client]) -> Result<(), RenderError> {
        loop {
            if clients.iter().all(Client::is_gone) {
                return Err(RenderError::ClientGone);
            }
            self.forget_read_responses();
            if self.unread_bytes().saturating_add(size) <= self.budget {
                return Ok(());
            }
            let Some(oldest) = self.unread.front_mut() else {
                return Ok(());
            };
            if oldest.sent.elapsed() >= GRACE
                && let Some(connection) = oldest.connection.take()
            {
                connection.close();
                self.status.count_dropped("response_memory", 1);
            }
            let _ = oldest.dropped.recv_timeout(CLIENT_CHECK);
        }
    }
}

/// The body of a response while it is rendered.
pub struct BodyWriter<'a> {
    responses: &'a mut Responses,
    clients: &'a [Client],
    body: Vec<u8>,
    /// The size for which there is room in the budget.
    reserved: usize,
    /// Why a write failed. Encoders do not all pass the cause on.
    stopped: Option<RenderError>,
}

impl BodyWriter<'_> {
    #[cold]
    fn reserve(&mut self, size: usize) -> Result<(), RenderError> {
        let max_size = self.responses.max_size;
        if size > max_size {
            return Err(RenderError::TooLarge(max_size));
        }
        let wanted = size.next_multiple_of(STEP).min(max_size);
        self.responses.make_room(wanted, self.clients)?;
        self.reserved = wanted;
        Ok(())
    }
}

impl Write for BodyWriter<'_> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes)?;
        Ok(bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let size = self.body.len() + bytes.len();
        if size > self.reserved
            && let Err(error) = self.reserve(size)
        {
            self.stopped = Some(error);
            return Err(io::ErrorKind::Other.into());
        }
        self.body.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
