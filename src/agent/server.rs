//! Accepts connections, within limits that no client can use to lock others out.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::timeout;

use super::board::Board;
use super::guard::Guard;
use crate::config::Listen;

const MAX_CONNECTIONS: usize = 128;
const MAX_HEADER: usize = 32 << 10;
/// How long a client may take over a handshake or a header, or leave a response unread.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const TLS_HANDSHAKE: u8 = 0x16;

/// How a request came.
#[derive(Clone, Copy, Default)]
pub struct Channel {
    pub encrypted: bool,
    pub certified: bool,
}

pub fn bind(listen: &Listen) -> io::Result<std::net::TcpListener> {
    let bind = |host: &str| std::net::TcpListener::bind((host, listen.port));
    let every = |error: io::Error| {
        if error.kind() == io::ErrorKind::AddrInUse {
            Err(error)
        } else {
            bind("0.0.0.0")
        }
    };
    let listener = if listen.host.is_empty() {
        bind("::").or_else(every)
    } else {
        bind(&listen.host)
    }?;
    listener.set_nonblocking(true).map(|()| listener)
}

async fn speak(stream: impl AsyncRead + AsyncWrite + Unpin, routes: Router, channel: Channel) {
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new())
        .header_read_timeout(CLIENT_TIMEOUT)
        .max_buf_size(MAX_HEADER);
    let _ = http
        .serve_connection(
            TokioIo::new(stream),
            TowerToHyperService::new(routes.layer(Extension(channel))),
        )
        .await;
}

/// The port also takes plain HTTP when TLS is on, for the probes. The routes refuse the rest.
async fn connection(stream: TcpStream, routes: Router, guard: Arc<Guard>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    rustix::net::sockopt::set_tcp_user_timeout(&stream, CLIENT_TIMEOUT.as_millis() as u32)?;
    let mut first = [0];
    timeout(CLIENT_TIMEOUT, stream.peek(&mut first)).await??;
    match guard.tls.clone().filter(|_| first == [TLS_HANDSHAKE]) {
        Some(tls) => {
            let stream = timeout(
                CLIENT_TIMEOUT,
                tokio_rustls::TlsAcceptor::from(tls).accept(stream),
            )
            .await??;
            let certified = stream.get_ref().1.peer_certificates().is_some();
            speak(
                stream,
                routes,
                Channel {
                    encrypted: true,
                    certified,
                },
            )
            .await;
        }
        None => speak(stream, routes, Channel::default()).await,
    }
    Ok(())
}

pub async fn serve(
    listener: TcpListener,
    routes: Router,
    guard: watch::Receiver<Arc<Guard>>,
    board: Arc<Board>,
) {
    let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile)
        .current
        .unwrap_or(u64::MAX);
    let (most, mut open) = (
        MAX_CONNECTIONS.min(descriptors as usize / 8).max(2),
        VecDeque::<tokio::task::JoinHandle<_>>::new(),
    );
    loop {
        let accepted = listener.accept().await;
        open.retain(|task| !task.is_finished());
        // The oldest connection gives way, so clients that hang cannot keep a scraper out.
        if let Some(oldest) = open
            .pop_front_if(|_| accepted.is_err())
            .or_else(|| (open.len() >= most).then(|| open.pop_front()).flatten())
        {
            oldest.abort();
            board
                .notes
                .lock()
                .totals
                .dropped("[agent]", "connection_limit", 1);
        }
        match accepted {
            Ok((stream, _)) => open.push_back(tokio::spawn(connection(
                stream,
                routes.clone(),
                guard.borrow().clone(),
            ))),
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
