//! Sends one OTLP request, by HTTP or gRPC, and says what kind of failure it met.
//!
//! No message made here holds a header, a URL's user or query, or a collector's echo of them.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest as Request, ExportMetricsServiceResponse as Response,
};
use prost::Message;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use reqwest::{StatusCode, Url};
use tonic::codec::CompressionEncoding;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::credentials::{Credentials, USER_AGENT, root_cause};
use crate::config::{Compression, Otlp, Protocol};

const MAX_RESPONSE: usize = 4 << 20;
const METRICS_PATH: &str = "/v1/metrics";
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    /// The specification allows another try, after the time that the collector asked for, if any.
    Temporary(Option<Duration>),
    TooLarge,
    /// The collector will never take these points.
    BadData,
    /// Any other refusal, such as that of a wrong token or path.
    Refused,
}

pub struct Failure {
    pub kind: FailureKind,
    pub cause: String,
}

impl Failure {
    pub fn new(kind: FailureKind, cause: impl Into<String>) -> Self {
        let cause = cause.into();
        Self { kind, cause }
    }

    fn of_http(status: StatusCode, headers: &HeaderMap) -> Self {
        let kind = match status {
            StatusCode::TOO_MANY_REQUESTS
            | StatusCode::BAD_GATEWAY
            | StatusCode::SERVICE_UNAVAILABLE
            | StatusCode::GATEWAY_TIMEOUT => FailureKind::Temporary(retry_after(headers)),
            StatusCode::PAYLOAD_TOO_LARGE => FailureKind::TooLarge,
            StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY => FailureKind::BadData,
            _ => FailureKind::Refused,
        };
        Self::new(kind, format!("the collector answered {status}"))
    }

    fn of_grpc(status: &Status) -> Self {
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
        Self::new(kind, format!("the collector answered {:?}", status.code()))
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

#[derive(Clone)]
enum Client {
    Http(reqwest::Client, Url),
    Grpc(MetricsServiceClient<Channel>),
}

impl Client {
    fn new(settings: &Otlp, credentials: &Credentials) -> Result<Self> {
        let url = settings.endpoint.clone().context("there is no endpoint")?.0;
        match settings.protocol {
            Some(Protocol::Grpc) => Self::grpc(settings, credentials, &url),
            Some(Protocol::Http) | None => Self::http(settings, credentials, url),
        }
    }

    fn http(settings: &Otlp, credentials: &Credentials, mut url: Url) -> Result<Self> {
        if !settings.whole_url {
            let base = url.path().trim_end_matches('/');
            let base = base.trim_end_matches(METRICS_PATH);
            url.set_path(&format!("{base}{METRICS_PATH}"));
        }
        Ok(Self::Http(credentials.http_client(&url)?.build()?, url))
    }

    fn grpc(settings: &Otlp, credentials: &Credentials, url: &Url) -> Result<Self> {
        let mut endpoint = Channel::from_shared(url.origin().ascii_serialization())?
            .user_agent(USER_AGENT)?
            .connect_timeout(settings.timeout());
        if url.scheme() == "https" {
            endpoint = endpoint.tls_config(credentials.grpc_tls())?;
        }
        let mut client = MetricsServiceClient::new(endpoint.connect_lazy())
            .max_decoding_message_size(MAX_RESPONSE);
        if settings.compression == Some(Compression::Gzip) {
            client = client
                .send_compressed(CompressionEncoding::Gzip)
                .accept_compressed(CompressionEncoding::Gzip);
        }
        Ok(Self::Grpc(client))
    }
}

fn insert_header(headers: &mut HeaderMap, name: &str, value: &str) -> Result<()> {
    let name = HeaderName::try_from(name)
        .map_err(|_| anyhow!("a header's name holds a character that is not allowed"))?;
    let mut value = HeaderValue::from_str(value.trim_start_matches(BYTE_ORDER_MARK).trim())
        .map_err(|_| anyhow!("the value of the header {name} holds a control character"))?;
    value.set_sensitive(true);
    headers.try_insert(name, value)?;
    Ok(())
}

fn read_headers(settings: &Otlp) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    for (name, value) in &settings.headers {
        insert_header(&mut headers, name, &value.0)?;
    }
    for (name, path) in &settings.header_files {
        let value = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        insert_header(&mut headers, name, &value)?;
    }
    Ok(headers)
}

#[derive(Clone)]
pub struct Transport {
    pub settings: Otlp,
    credentials: Credentials,
    headers: HeaderMap,
    client: Client,
}

impl Transport {
    /// Nothing is connected yet, but every file is read.
    pub fn new(settings: &Otlp) -> Result<Self> {
        let credentials = Credentials::read(&settings.tls)?;
        Ok(Self {
            headers: read_headers(settings)?,
            client: Client::new(settings, &credentials)?,
            settings: settings.clone(),
            credentials,
        })
    }

    /// Reads the files again, since tokens and certificates are rotated.
    pub fn refresh(&mut self) -> Result<()> {
        self.headers = read_headers(&self.settings)?;
        let credentials = Credentials::read(&self.settings.tls)?;
        if credentials != self.credentials {
            self.client = Client::new(&self.settings, &credentials)?;
            self.credentials = credentials;
        }
        Ok(())
    }

    /// Returns how many points the collector rejected.
    pub async fn send(&mut self, request: Request) -> Result<u64, Failure> {
        let exchange = async {
            match &self.client {
                Client::Http(client, url) => self.send_http(client, url, request).await,
                Client::Grpc(client) => self.send_grpc(client.clone(), request).await,
            }
        };
        let Ok(response) = tokio::time::timeout(self.settings.timeout(), exchange).await else {
            // The connection may be dead for good, and gRPC would go on using it.
            if let Ok(client) = Client::new(&self.settings, &self.credentials) {
                self.client = client;
            }
            let cause = "the collector did not answer in time";
            return Err(Failure::new(FailureKind::Temporary(None), cause));
        };
        let partial_success = response?.partial_success.unwrap_or_default();
        Ok(partial_success.rejected_data_points.max(0) as u64)
    }

    async fn send_grpc(
        &self,
        mut client: MetricsServiceClient<Channel>,
        request: Request,
    ) -> Result<Response, Failure> {
        let mut request = tonic::Request::new(request);
        *request.metadata_mut() = MetadataMap::from_headers(self.headers.clone());
        match client.export(request).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) => Err(Failure::of_grpc(&status)),
        }
    }

    async fn send_http(
        &self,
        client: &reqwest::Client,
        url: &Url,
        request: Request,
    ) -> Result<Response, Failure> {
        let mut body = request.encode_to_vec();
        drop(request);
        let mut post = client
            .post(url.clone())
            .headers(self.headers.clone())
            .header(header::CONTENT_TYPE, "application/x-protobuf");
        if self.settings.compression == Some(Compression::Gzip) {
            body = crate::export::gzip(&body)
                .map_err(|error| Failure::new(FailureKind::Refused, error.to_string()))?;
            post = post.header(header::CONTENT_ENCODING, "gzip");
        }
        let mut response = post.body(body).send().await.map_err(|error| {
            let cause = root_cause(&error.without_url());
            Failure::new(FailureKind::Temporary(None), cause)
        })?;
        if !response.status().is_success() {
            return Err(Failure::of_http(response.status(), response.headers()));
        }
        let mut answer = Vec::new();
        while answer.len() <= MAX_RESPONSE
            && let Ok(Some(chunk)) = response.chunk().await
        {
            answer.extend_from_slice(&chunk);
        }
        // The status has said that the points were taken, whatever the body is.
        Ok(Response::decode(&*answer).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grpc_limit_on_size_is_told_from_a_quota() {
        let kind = |status: Status| Failure::of_grpc(&status).kind;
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
}
