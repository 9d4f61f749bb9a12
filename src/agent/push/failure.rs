//! Why a request failed, and whether it may be tried again.
//!
//! No cause holds a header, a URL's user or query, or a receiver's echo of them.

use std::time::{Duration, SystemTime};

use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{StatusCode, Url};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::agent::credentials::root_cause;
use crate::model::{State, printable};

const MAX_MESSAGE_CHARACTERS: usize = 300;
/// A secret that starts in the part of a message that is shown ends within this many bytes.
const MAX_SEARCHED_BYTES: usize = 64 << 10;
/// A shorter value, such as the `1` of a header, is no secret, and would be found all over a message.
const MIN_SECRET_BYTES: usize = 4;

/// What a receiver's message must not repeat.
#[derive(Default)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of(url: &Url, headers: &HeaderMap) -> Self {
        let mut secrets = Vec::new();
        for value in headers.values() {
            // A receiver may repeat a token without the word before it.
            let value = String::from_utf8_lossy(value.as_bytes());
            secrets.extend(value.split_whitespace().last().map(String::from));
            secrets.push(value.into());
        }
        let query = url.query().unwrap_or_default().split('&');
        let values = query.map(|pair| pair.split_once('=').map_or(pair, |(_, value)| value));
        for encoded in values.chain([url.username()]).chain(url.password()) {
            secrets.push(encoded.into());
            secrets.push(percent_decode_str(encoded).decode_utf8_lossy().into());
        }
        secrets.retain(|secret| secret.len() >= MIN_SECRET_BYTES);
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        Self(secrets)
    }

    /// A receiver's message, fit for a log.
    pub fn redact(&self, message: &str) -> String {
        let searched = &message[..message.floor_char_boundary(MAX_SEARCHED_BYTES)];
        let mut message = searched.trim().to_owned();
        for secret in &self.0 {
            message = message.replace(secret, "<secret>");
        }
        printable(&String::from_iter(
            message.chars().take(MAX_MESSAGE_CHARACTERS),
        ))
    }

    /// What happened, with the receiver's message if there is one.
    pub fn explain(&self, what: String, message: &str) -> String {
        match self.redact(message) {
            message if message.is_empty() => what,
            message => format!("{what}: {message}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    /// The specification allows another try, after the time that the receiver asked for, if any.
    Temporary(Option<Duration>),
    TooLarge,
    /// The receiver will never take this data.
    BadData,
    /// Any other refusal, such as that of a wrong token or path.
    Refused,
    /// Something answered with success, but it was no receiver.
    Intercepted,
}

pub struct Failure {
    pub kind: FailureKind,
    pub cause: String,
}

fn content_type(headers: &HeaderMap) -> String {
    let value = headers.get(header::CONTENT_TYPE).map(HeaderValue::as_bytes);
    String::from_utf8_lossy(value.unwrap_or_default()).to_ascii_lowercase()
}

fn is_web_page(headers: &HeaderMap, body: &[u8]) -> bool {
    let body = body.trim_ascii_start();
    !body.is_empty() && (content_type(headers).contains("html") || body.starts_with(b"<"))
}

/// OTLP receivers answer with a `Status`, Pyroscope with JSON, and proxies with text.
fn message_in(headers: &HeaderMap, body: &[u8]) -> String {
    let content_type = content_type(headers);
    if content_type.contains("proto") {
        tonic_types::Status::decode(body)
            .unwrap_or_default()
            .message
    } else if content_type.contains("json") {
        let error: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        error["message"].as_str().unwrap_or_default().into()
    } else if is_web_page(headers, body) {
        String::new()
    } else {
        String::from_utf8_lossy(body).into()
    }
}

impl Failure {
    pub fn new(kind: FailureKind, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self { kind, cause }
    }

    /// The state of a push that has met it.
    pub fn state(&self) -> State {
        match self.kind {
            FailureKind::Intercepted => State::Degraded,
            _ => State::Failed,
        }
    }

    /// `None` for an answer that says that the request was taken.
    pub fn of_http(
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        secrets: &Secrets,
    ) -> Option<Self> {
        if status.is_success() {
            let cause = "a web page came back, as from a proxy that wants a sign-in, so nothing has arrived";
            return is_web_page(headers, body).then(|| Self::new(FailureKind::Intercepted, cause));
        }
        let kind = match status {
            StatusCode::TOO_MANY_REQUESTS
            | StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT => FailureKind::Temporary(retry_after(headers)),
            StatusCode::PAYLOAD_TOO_LARGE => FailureKind::TooLarge,
            StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => FailureKind::BadData,
            _ => FailureKind::Refused,
        };
        let what = format!("the receiver answered {status}");
        Some(Self::new(
            kind,
            secrets.explain(what, &message_in(headers, body)),
        ))
    }

    pub fn of_grpc(status: &Status, secrets: &Secrets) -> Self {
        let retry_info = status.get_details_retry_info();
        let delay = retry_info.and_then(|info| info.retry_delay);
        if let Some(broken_connection) = std::error::Error::source(status) {
            return Self::new(FailureKind::Temporary(delay), root_cause(broken_connection));
        }
        // Only the message tells a limit on size from a quota. tonic's servers use OUT_OF_RANGE for it.
        let message = status.message().to_ascii_lowercase();
        let is_about_size = message.contains("large") || message.contains("size");
        let kind = match status.code() {
            Code::ResourceExhausted if delay.is_some() => FailureKind::Temporary(delay),
            Code::ResourceExhausted | Code::OutOfRange if is_about_size => FailureKind::TooLarge,
            Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Aborted
            | Code::OutOfRange
            | Code::Unavailable
            | Code::DataLoss => FailureKind::Temporary(delay),
            Code::InvalidArgument => FailureKind::BadData,
            _ => FailureKind::Refused,
        };
        let what = format!("the receiver answered {:?}", status.code());
        Self::new(kind, secrets.explain(what, status.message()))
    }
}

/// The header holds either seconds or a date.
fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    let date = httpdate::parse_http_date(text).ok()?;
    date.duration_since(SystemTime::now()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grpc_limit_on_size_is_told_from_a_quota() {
        let kind = |status: Status| Failure::of_grpc(&status, &Secrets::default()).kind;
        let too_large = "grpc: received message larger than max (2000 vs. 1000)";
        assert_eq!(
            kind(Status::resource_exhausted(too_large)),
            FailureKind::TooLarge
        );
        assert_eq!(
            kind(Status::resource_exhausted("over quota")),
            FailureKind::Refused
        );
        assert_eq!(
            kind(Status::invalid_argument("too old")),
            FailureKind::BadData
        );
        let delay = Some(Duration::from_secs(3));
        let details = tonic_types::ErrorDetails::with_retry_info(delay);
        let throttled = Status::with_error_details(Code::ResourceExhausted, "queue size", details);
        assert_eq!(kind(throttled), FailureKind::Temporary(delay));
    }

    #[test]
    fn a_receivers_message_is_bounded_and_holds_no_secret() {
        let url = "http://name:p%40ss@host/?key=from-query".parse().unwrap();
        let token = HeaderValue::from_static("Bearer t0ken");
        let secrets = Secrets::of(
            &url,
            &HeaderMap::from_iter([(header::AUTHORIZATION, token)]),
        );
        assert_eq!(
            secrets.redact("bad\nt0ken, p@ss or p%40ss of name; from-query"),
            r"bad\n<secret>, <secret> or <secret> of <secret>; <secret>"
        );
        // The cut comes last, or the start of a secret would stay.
        let long = "é".repeat(MAX_MESSAGE_CHARACTERS - 3) + "t0ken";
        assert!(secrets.redact(&long).ends_with("é<se"));
    }

    #[test]
    fn the_message_is_found_in_each_kind_of_body() {
        let status = tonic_types::Status {
            message: "too old".into(),
            ..Default::default()
        };
        for (content_type, body, expected) in [
            (
                "application/x-protobuf",
                &*status.encode_to_vec(),
                "too old",
            ),
            (
                "application/json",
                br#"{"code": "x", "message": "too old"}"#,
                "too old",
            ),
            ("text/plain; charset=utf-8", b"too old\n", "too old"),
            ("text/html", b"<p>too old", ""),
            ("application/x-protobuf", b"\xff", ""),
        ] {
            let value = HeaderValue::from_static(content_type);
            let headers = HeaderMap::from_iter([(header::CONTENT_TYPE, value)]);
            assert_eq!(
                message_in(&headers, body).trim(),
                expected,
                "{content_type}"
            );
        }
    }
}
