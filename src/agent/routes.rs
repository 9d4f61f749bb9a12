//! The agent's routes. None takes a file's path or a pid.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use serde::Deserialize;
use tokio::sync::watch;

use super::board::Board;
use super::guard::Guard;
use super::server::Channel;
use crate::export::prometheus::{Format, preferred};
use crate::export::{folded, page, pprof};
use crate::model::Snapshot;

const JSON: &str = "application/json";

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ProfileFormat {
    #[default]
    Pprof,
    Folded,
    Json,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    cgroup: Option<String>,
    format: ProfileFormat,
}

impl Choice {
    fn cgroup(&self) -> &str {
        self.cgroup
            .as_deref()
            .map(|path| path.trim_end_matches('/'))
            .filter(|path| !path.is_empty())
            .unwrap_or("/")
    }
}

fn text(headers: &HeaderMap, name: HeaderName) -> String {
    headers
        .get_all(name)
        .iter()
        .filter_map(|value| value.to_str().ok())
        .collect::<Vec<_>>()
        .join(",")
}

fn typed(kind: &'static str, body: impl IntoResponse) -> Response {
    ([(header::CONTENT_TYPE, kind)], body).into_response()
}

fn or_failure(response: io::Result<Response>) -> Response {
    response.unwrap_or_else(|error| {
        (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")).into_response()
    })
}

async fn metrics(State(board): State<Arc<Board>>, headers: HeaderMap) -> Response {
    let format = Format::negotiate(&text(&headers, header::ACCEPT));
    let coding = |name: &str, _: &str| {
        ["identity", "gzip"]
            .contains(&name)
            .then_some(name == "gzip")
    };
    let gzip = preferred(&text(&headers, header::ACCEPT_ENCODING), coding).unwrap_or(false);
    let body = async { board.edition(true).await?.body(format, gzip).await }.await;
    let encoding = gzip.then_some([(header::CONTENT_ENCODING, "gzip")]);
    or_failure(body.map(|body| {
        typed(
            format.content_type(),
            (encoding, [(header::VARY, "Accept, Accept-Encoding")], body),
        )
    }))
}

/// Renders a snapshot off the network thread.
async fn render(
    board: &Arc<Board>,
    render: impl FnOnce(&Snapshot) -> io::Result<Response> + Send + 'static,
) -> Response {
    let rendered = async {
        let edition = board.edition(false).await?;
        tokio::task::spawn_blocking(move || render(&edition.snapshot)).await?
    };
    or_failure(rendered.await)
}

async fn status(State(board): State<Arc<Board>>, Query(choice): Query<Choice>) -> Response {
    render(&board, move |snapshot| {
        Ok(typed(
            JSON,
            page::status(snapshot, choice.cgroup()).to_string(),
        ))
    })
    .await
}

async fn profile(
    State(board): State<Arc<Board>>,
    Path(session): Path<String>,
    Query(choice): Query<Choice>,
) -> Response {
    render(&board, move |snapshot| {
        let Some(profile) = snapshot
            .profiles
            .iter()
            .find(|profile| *profile.session == *session)
        else {
            let known: Vec<_> = snapshot
                .profiles
                .iter()
                .map(|profile| &*profile.session)
                .collect();
            return Ok((
                StatusCode::NOT_FOUND,
                format!(
                    "that session has no finished run with a profile; these have: {}\n",
                    known.join(", ")
                ),
            )
                .into_response());
        };
        let profiles = std::slice::from_ref(profile);
        Ok(match choice.format {
            ProfileFormat::Pprof => {
                let name = [(
                    header::CONTENT_DISPOSITION,
                    "attachment; filename=\"profile.pb.gz\"",
                )];
                typed(
                    "application/octet-stream",
                    (name, pprof::encode(profiles, choice.cgroup())?),
                )
            }
            ProfileFormat::Folded => folded::encode(profiles, choice.cgroup()).into_response(),
            ProfileFormat::Json => typed(JSON, page::profile(profile, choice.cgroup()).to_string()),
        })
    })
    .await
}

fn probe(passes: bool, otherwise: &'static str) -> Response {
    if passes {
        "ok\n".into_response()
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, otherwise).into_response()
    }
}

async fn check(
    State(guard): State<watch::Receiver<Arc<Guard>>>,
    Extension(channel): Extension<Channel>,
    request: Request,
    next: Next,
) -> Response {
    let guard = guard.borrow().clone();
    let mut response = if guard.tls.is_some() && !channel.encrypted {
        (StatusCode::BAD_REQUEST, "this route needs HTTPS\n").into_response()
    } else if guard.needs_certificate && !channel.certified {
        (
            StatusCode::FORBIDDEN,
            "this route needs a client certificate\n",
        )
            .into_response()
    } else if !guard
        .admits(&text(request.headers(), header::AUTHORIZATION))
        .await
    {
        (
            StatusCode::UNAUTHORIZED,
            [(header::WWW_AUTHENTICATE, "Basic realm=\"pmuscope\"")],
            "this route needs a name and a password\n",
        )
            .into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    response.headers_mut().extend(guard.headers.clone());
    response
}

pub fn routes(board: Arc<Board>, guard: watch::Receiver<Arc<Guard>>) -> Router {
    let mut routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/status.json", get(status))
        .route("/profiles/{*session}", get(profile));
    for (path, kind, body) in page::FILES {
        routes = routes.route(
            path,
            get(async move || {
                typed(
                    kind,
                    ([(header::CONTENT_SECURITY_POLICY, page::POLICY)], body),
                )
            }),
        );
    }
    // Once ready, the agent stays so through reloads.
    let was_ready = Arc::new(AtomicBool::new(false));
    let ready = async move |State(board): State<Arc<Board>>| {
        was_ready.fetch_or(board.all_tried(), Ordering::Relaxed);
        probe(
            was_ready.load(Ordering::Relaxed),
            "not every source has been tried yet\n",
        )
    };
    let healthy = async |State(board): State<Arc<Board>>| {
        probe(board.is_healthy(), "a collecting thread has died\n")
    };
    routes
        .layer(from_fn_with_state(guard, check))
        .route("/healthz", get(healthy))
        .route("/readyz", get(ready))
        .with_state(board)
}
