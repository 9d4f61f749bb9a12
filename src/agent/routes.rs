//! The agent's routes. None takes a file's path, and none starts any sampling.

use std::time::Duration;

use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use bytesize::ByteSize;

use super::guard::{Guard, GuardWatch};
use super::health::{Health, Readiness};
use super::pages::{Page, Pages};
use super::profile_scrapers::Scraper;
use super::query::{Parameters, ProfileFormat};
use super::responses::RenderError;
use super::scrapes::Scrapes;
use super::server::{Connection, Security};
use crate::export::page::{self, Coverage};
use crate::export::prometheus::{ContentCoding, Encoding};
use crate::export::units;

const JSON: &str = "application/json";
const TEXT: &str = "text/plain; charset=utf-8";
const BINARY: &str = "application/octet-stream";
const PPROF_ATTACHMENT: (HeaderName, &str) = (
    header::CONTENT_DISPOSITION,
    "attachment; filename=\"profile.pb.gz\"",
);
const RETRY_AFTER_SECONDS: &str = "5";
/// As in Go's own handler of `/debug/pprof/profile`.
const DEFAULT_PROFILE_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Backends {
    pub scrapes: Scrapes,
    pub pages: Pages,
    pub health: Health,
}

pub fn routes(backends: Backends, guard: GuardWatch) -> Router {
    let mut routes = Router::new()
        .route("/metrics", get(metrics))
        .route("/status.json", get(status))
        .route("/overview.json", get(overview))
        .route("/profiles/{*session}", get(profile))
        .route("/debug/pprof/profile", get(scraped_profile));
    for file in page::FILES {
        let headers = [
            (header::CONTENT_TYPE, file.content_type),
            (header::CONTENT_SECURITY_POLICY, page::POLICY),
        ];
        routes = routes.route(file.route, get((headers, file.text)));
    }
    // The probes come after the guard's layer, so it does not cover them.
    routes
        .layer(from_fn_with_state(guard, guard_route))
        .route("/healthz", get(healthz))
        .route("/readyz", get(readyz))
        .with_state(backends)
}

/// All values of a header, joined by commas.
fn header_text(headers: &HeaderMap, name: HeaderName) -> String {
    let values = headers.get_all(name).iter();
    let texts: Vec<&str> = values.filter_map(|value| value.to_str().ok()).collect();
    texts.join(",")
}

impl IntoResponse for RenderError {
    fn into_response(self) -> Response {
        match self {
            Self::BadRequest(text) => (StatusCode::BAD_REQUEST, text + "\n").into_response(),
            Self::NotFound(text) => (StatusCode::NOT_FOUND, text + "\n").into_response(),
            Self::Failed(text) => (StatusCode::INTERNAL_SERVER_ERROR, text + "\n").into_response(),
            Self::Busy | Self::ClientGone => {
                let retry = [(header::RETRY_AFTER, RETRY_AFTER_SECONDS)];
                let text = "the agent is busy with other requests\n";
                (StatusCode::SERVICE_UNAVAILABLE, retry, text).into_response()
            }
            Self::TooLarge(limit) => {
                let text = format!(
                    "the response is larger than {} (narrow it with cgroup=, or use format=pprof)\n",
                    ByteSize(limit as u64)
                );
                (StatusCode::INSUFFICIENT_STORAGE, text).into_response()
            }
        }
    }
}

async fn metrics(
    State(backends): State<Backends>,
    Extension(connection): Extension<Connection>,
    request: HeaderMap,
) -> Result<Response, RenderError> {
    let encoding = Encoding::negotiate(
        &header_text(&request, header::ACCEPT),
        &header_text(&request, header::ACCEPT_ENCODING),
    );
    let body = backends.scrapes.render(encoding, connection).await?;
    let headers = [
        (header::CONTENT_TYPE, encoding.format.content_type()),
        (header::VARY, "Accept, Accept-Encoding"),
    ];
    let coding = match encoding.coding {
        ContentCoding::Gzip => Some([(header::CONTENT_ENCODING, "gzip")]),
        ContentCoding::Identity => None,
    };
    Ok((headers, coding, body).into_response())
}

async fn status(
    State(Backends { pages, .. }): State<Backends>,
    Extension(connection): Extension<Connection>,
    Query(parameters): Query<Parameters>,
) -> Result<Response, RenderError> {
    let cgroup = parameters.cgroup();
    let body = pages.render(Page::Status { cgroup }, connection).await?;
    Ok(([(header::CONTENT_TYPE, JSON)], body).into_response())
}

async fn overview(
    State(Backends { pages, .. }): State<Backends>,
    Extension(connection): Extension<Connection>,
    Query(parameters): Query<Parameters>,
) -> Result<Response, RenderError> {
    let page = Page::Overview {
        cgroup: parameters.cgroup(),
        span: parameters.span().map_err(RenderError::BadRequest)?,
    };
    let body = pages.render(page, connection).await?;
    Ok(([(header::CONTENT_TYPE, JSON)], body).into_response())
}

fn coverage_headers(coverage: Coverage) -> [(&'static str, String); 4] {
    [
        ("pmuscope-from", units::time(coverage.from)),
        ("pmuscope-until", units::time(coverage.until)),
        (
            "pmuscope-sampled-seconds",
            format!("{:.3}", coverage.seconds),
        ),
        ("pmuscope-detail", <&str>::from(coverage.detail).into()),
    ]
}

async fn profile(
    State(Backends { pages, .. }): State<Backends>,
    Extension(connection): Extension<Connection>,
    Path(session): Path<String>,
    Query(parameters): Query<Parameters>,
) -> Result<Response, RenderError> {
    let query = parameters.profile_query(session);
    let query = query.map_err(RenderError::BadRequest)?;
    let (content_type, disposition) = match query.format {
        ProfileFormat::Pprof => (BINARY, Some([PPROF_ATTACHMENT])),
        ProfileFormat::Folded => (TEXT, None),
        ProfileFormat::Json | ProfileFormat::Stacks => (JSON, None),
    };
    let (body, coverage) = pages.render_profile(query, connection).await?;
    let content_type = [(header::CONTENT_TYPE, content_type)];
    Ok((
        content_type,
        disposition,
        coverage.map(coverage_headers),
        body,
    )
        .into_response())
}

async fn scraped_profile(
    State(Backends { pages, .. }): State<Backends>,
    Extension(connection): Extension<Connection>,
    Query(parameters): Query<Parameters>,
    request: HeaderMap,
) -> Result<Response, RenderError> {
    let time = parameters.seconds().map_err(RenderError::BadRequest)?;
    let scraper = Scraper::new(connection.peer, &header_text(&request, header::USER_AGENT));
    let time = time.unwrap_or(DEFAULT_PROFILE_TIME);
    let body = pages.render_scrape(scraper, time, connection).await?;
    Ok(([(header::CONTENT_TYPE, BINARY), PPROF_ATTACHMENT], body).into_response())
}

async fn healthz(State(backends): State<Backends>) -> Response {
    match backends.health.stalled() {
        None => "ok\n".into_response(),
        Some(cause) => (StatusCode::SERVICE_UNAVAILABLE, cause + "\n").into_response(),
    }
}

async fn readyz(State(backends): State<Backends>) -> Response {
    match backends.health.readiness() {
        Readiness::Ready => "ok\n".into_response(),
        Readiness::Starting => {
            let text = "not every source has been tried yet\n";
            (StatusCode::SERVICE_UNAVAILABLE, text).into_response()
        }
    }
}

/// The answer to a request that the web config does not let in.
async fn refusal(guard: &Guard, security: &Security, authorization: &str) -> Option<Response> {
    if guard.tls.is_some() && *security == Security::Plain {
        return Some((StatusCode::BAD_REQUEST, "this route needs HTTPS\n").into_response());
    }
    let lacking = match security {
        Security::TlsWithClientCertificate(names) if guard.admits_names(names) => None,
        Security::TlsWithClientCertificate(_) => Some("this certificate has no allowed name\n"),
        Security::Plain | Security::Tls => Some("this route needs a client certificate\n"),
    };
    if let Some(text) = lacking.filter(|_| guard.needs_certificate) {
        return Some((StatusCode::FORBIDDEN, text).into_response());
    }
    if !guard.has_room_for_request() {
        let text = "the web config's rate_limit is reached\n";
        return Some((StatusCode::TOO_MANY_REQUESTS, text).into_response());
    }
    if !guard.admits(authorization).await {
        let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"pmuscope\"")];
        let text = "this route needs a name and a password\n";
        return Some((StatusCode::UNAUTHORIZED, challenge, text).into_response());
    }
    None
}

async fn guard_route(
    State(guard): State<GuardWatch>,
    Extension(connection): Extension<Connection>,
    request: Request,
    next: Next,
) -> Response {
    let guard = guard.borrow().clone();
    let authorization = header_text(request.headers(), header::AUTHORIZATION);
    let mut response = match refusal(&guard, &connection.security, &authorization).await {
        Some(refusal) => refusal,
        None => next.run(request).await,
    };
    let headers = response.headers_mut();
    headers.insert(
        header::X_CONTENT_TYPE_OPTIONS,
        HeaderValue::from_static("nosniff"),
    );
    headers.extend(guard.headers.clone());
    response
}
