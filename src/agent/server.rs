//! Accepts connections, within limits that no client can use to lock others out.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use rustix::process::{Resource, getrlimit};
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::guard::GuardWatch;
use super::server_tls::alternative_names;
use super::service::ServiceStatus;
use crate::config::Listen;

pub const MAX_CONNECTIONS: usize = 128;
const MIN_CONNECTIONS: usize = 2;
/// Connections may take one in this many of the agent's descriptors.
const DESCRIPTORS_PER_CONNECTION: u64 = 8;
const MAX_HEADER: usize = 32 << 10;
/// The kernel would let each socket's buffer grow to megabytes, and charge them to the agent's cgroup.
const SEND_BUFFER: usize = 128 << 10;
/// How long a client may take over a handshake or a header, or leave a response unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(50);
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

#[derive(Clone, PartialEq)]
pub enum Security {
    Plain,
    Tls,
    /// With the certificate's alternative names.
    TlsWithClientCertificate(Arc<[String]>),
}

/// The connection on which a request came.
#[derive(Clone)]
pub struct Connection {
    pub peer: IpAddr,
    pub security: Security,
    close: Arc<Notify>,
}

impl Connection {
    /// That of a request from within the agent's own process.
    pub fn internal() -> Self {
        Self::plain(Ipv4Addr::UNSPECIFIED.into())
    }

    fn plain(peer: IpAddr) -> Self {
        Self {
            peer,
            security: Security::Plain,
            close: Arc::default(),
        }
    }

    /// Resets the connection, and frees what it has not sent.
    pub fn close(&self) {
        self.close.notify_one();
    }
}

pub fn bind(listen: &Listen) -> io::Result<std::net::TcpListener> {
    let listener = if listen.host.is_empty() {
        bind_every_interface(listen.port)?
    } else {
        std::net::TcpListener::bind((listen.host.as_str(), listen.port))?
    };
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// IPv6 takes IPv4 too, but a host may have it turned off.
fn bind_every_interface(port: u16) -> io::Result<std::net::TcpListener> {
    match std::net::TcpListener::bind(("::", port)) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            std::net::TcpListener::bind(("0.0.0.0", port))
        }
        bound => bound,
    }
}

fn connection_limit() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let affordable = (descriptors / DESCRIPTORS_PER_CONNECTION) as usize;
    affordable.clamp(MIN_CONNECTIONS, MAX_CONNECTIONS)
}

pub async fn serve(
    listener: TcpListener,
    routes: Router,
    guard: GuardWatch,
    status: ServiceStatus,
) {
    let limit = connection_limit();
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|task| !task.is_finished());
        // The oldest connection gives way, so clients that hang cannot keep a scraper out.
        if (accepted.is_err() || open.len() >= limit)
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            status.count_dropped("connection_limit", 1);
        }
        let Ok((stream, _)) = accepted else {
            tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            continue;
        };
        let tls = guard.borrow().tls.clone();
        open.push_back(tokio::spawn(serve_until_closed(
            stream,
            routes.clone(),
            tls,
        )));
        // Connections whose clients have hung up get to end, before a burst of new ones pushes out a live one.
        tokio::task::yield_now().await;
    }
}

async fn serve_until_closed(
    mut stream: TcpStream,
    routes: Router,
    tls: Option<Arc<ServerConfig>>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_tcp_user_timeout(&stream, CLIENT_TIMEOUT.as_millis() as u32)?;
    sockopt::set_socket_send_buffer_size(&stream, SEND_BUFFER)?;
    let connection = Connection::plain(stream.peer_addr()?.ip());
    let close = connection.close.clone();
    tokio::select! {
        served = serve_plain_or_tls(&mut stream, routes, tls, connection) => served,
        () = close.notified() => Ok(sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?),
    }
}

/// The port also takes plain HTTP when TLS is on, for the probes. The routes refuse the rest.
async fn serve_plain_or_tls(
    stream: &mut TcpStream,
    routes: Router,
    tls: Option<Arc<ServerConfig>>,
    mut connection: Connection,
) -> io::Result<()> {
    let mut first_byte = [0];
    timeout(CLIENT_TIMEOUT, stream.peek(&mut first_byte)).await??;
    match tls {
        Some(tls) if first_byte == [TLS_HANDSHAKE] => {
            let stream = timeout(CLIENT_TIMEOUT, TlsAcceptor::from(tls).accept(stream)).await??;
            let (_, session) = stream.get_ref();
            connection.security = match session.peer_certificates() {
                Some([own, ..]) => {
                    Security::TlsWithClientCertificate(alternative_names(own).into())
                }
                _ => Security::Tls,
            };
            serve_http(stream, routes, connection).await
        }
        _ => serve_http(stream, routes, connection).await,
    }
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    routes: Router,
    connection: Connection,
) -> io::Result<()> {
    let service = TowerToHyperService::new(routes.layer(Extension(connection)));
    let mut http = hyper::server::conn::http1::Builder::new();
    // With vectored writes, hyper keeps a body as it is, and makes no copy outside the budget of responses.
    http.timer(TokioTimer::new())
        .header_read_timeout(CLIENT_TIMEOUT)
        .max_buf_size(MAX_HEADER)
        .writev(true);
    http.serve_connection(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}
