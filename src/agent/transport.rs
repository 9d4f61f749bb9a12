//! Sends one OTLP request, by HTTP or gRPC, and says whether the specification allows another try.
//!
//! No message made here holds a header, a URL's user or query, or a collector's echo of them.

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use prost::Message;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::config::{Compression, Otlp, Protocol};

const MAX_RESPONSE: usize = 4 << 20;
const USER_AGENT: &str = concat!("pmuscope/", env!("CARGO_PKG_VERSION"));

pub struct Failure {
    pub cause: String,
    pub retry: bool,
    /// How long the collector asked to be left alone.
    pub after: Option<Duration>,
}

impl Failure {
    fn new(cause: impl Into<String>, retry: bool) -> Self {
        Self {
            cause: cause.into(),
            retry,
            after: None,
        }
    }
}

/// The innermost cause, which names no URL.
pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error)
        .to_string();
    // What `openssl req -x509` makes by default. The TLS library has no public type for this refusal.
    if cause.contains("CaUsedAsEndEntity") {
        return "the server's certificate is that of an authority: issue it one with basicConstraints=CA:FALSE".into();
    }
    cause
}

/// The PEM text of an authority, and of a certificate and its key.
#[derive(Default, PartialEq)]
pub struct Credentials {
    pub authority: Option<Vec<u8>>,
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Credentials {
    pub fn trusting(authority: Option<Vec<u8>>) -> Self {
        Self {
            authority,
            identity: None,
        }
    }

    fn read(settings: &Otlp) -> Result<Self> {
        let read = |path: &Option<PathBuf>| {
            path.as_ref()
                .map(|path| std::fs::read(path).with_context(|| path.display().to_string()))
                .transpose()
        };
        Ok(Self {
            authority: read(&settings.tls.ca_file)?,
            identity: read(&settings.tls.cert_file)?.zip(read(&settings.tls.key_file)?),
        })
    }

    /// Redirects are not followed, since they would take the headers elsewhere.
    pub fn http_client(&self, url: &reqwest::Url) -> Result<reqwest::ClientBuilder> {
        let mut client = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .redirect(reqwest::redirect::Policy::none());
        // Plain HTTP must work where the system has no authorities to load.
        if self.authority.is_some() || url.scheme() == "http" {
            let roots = reqwest::Certificate::from_pem_bundle(
                self.authority.as_deref().unwrap_or_default(),
            )?;
            anyhow::ensure!(
                self.authority.is_none() || !roots.is_empty(),
                "the CA file holds no PEM certificate"
            );
            client = client.tls_certs_only(roots);
        }
        if let Some((certificate, key)) = &self.identity {
            let pem = [certificate, &b"\n"[..], key].concat();
            client = client.identity(
                reqwest::Identity::from_pem(&pem)
                    .map_err(|_| anyhow!("the client certificate or key is not PEM"))?,
            );
        }
        Ok(client)
    }
}

enum Client {
    Http(reqwest::Client, reqwest::Url),
    Grpc(MetricsServiceClient<Channel>),
}

pub struct Transport {
    settings: Otlp,
    credentials: Credentials,
    headers: HeaderMap,
    client: Client,
}

fn headers(settings: &Otlp) -> Result<HeaderMap> {
    let inline = settings
        .headers
        .iter()
        .map(|(name, value)| Ok((name, value.0.clone())));
    let filed = settings.header_files.iter().map(|(name, path)| {
        std::fs::read_to_string(path)
            .map(|value| (name, value))
            .with_context(|| path.display().to_string())
    });
    let mut headers = HeaderMap::new();
    for pair in inline.chain(filed) {
        let (name, value) = pair?;
        let name = HeaderName::try_from(name)
            .map_err(|_| anyhow!("a header's name holds a character that is not allowed"))?;
        let mut value = HeaderValue::from_str(value.trim_start_matches('\u{feff}').trim())
            .map_err(|_| anyhow!("the value of the header {name} holds a control character"))?;
        value.set_sensitive(true);
        headers.try_insert(name, value)?;
    }
    Ok(headers)
}

fn client(settings: &Otlp, credentials: &Credentials) -> Result<Client> {
    let mut url = settings.endpoint.clone().context("there is no endpoint")?.0;
    if settings.protocol != Some(Protocol::Grpc) {
        if !settings.whole_url {
            url.set_path(&format!(
                "{}/v1/metrics",
                url.path()
                    .trim_end_matches('/')
                    .trim_end_matches("/v1/metrics")
            ));
        }
        return Ok(Client::Http(credentials.http_client(&url)?.build()?, url));
    }
    let mut endpoint = Channel::from_shared(url.origin().ascii_serialization())?
        .user_agent(USER_AGENT)?
        .connect_timeout(settings.timeout());
    if url.scheme() == "https" {
        let tls = ClientTlsConfig::new();
        let tls = credentials
            .authority
            .as_ref()
            .map_or(tls.clone().with_native_roots(), |pem| {
                tls.ca_certificate(Certificate::from_pem(pem))
            });
        endpoint = endpoint.tls_config(
            credentials
                .identity
                .iter()
                .fold(tls, |tls, (certificate, key)| {
                    tls.identity(Identity::from_pem(certificate, key))
                }),
        )?;
    }
    let client =
        MetricsServiceClient::new(endpoint.connect_lazy()).max_decoding_message_size(MAX_RESPONSE);
    let gzip = tonic::codec::CompressionEncoding::Gzip;
    Ok(Client::Grpc(
        if settings.compression == Some(Compression::Gzip) {
            client.send_compressed(gzip).accept_compressed(gzip)
        } else {
            client
        },
    ))
}

fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let text = headers.get(header::RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().ok().map(Duration::from_secs).or_else(|| {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    })
}

fn grpc_failure(status: &Status) -> Failure {
    let after = status
        .get_details_retry_info()
        .and_then(|info| info.retry_delay);
    let broken = std::error::Error::source(status);
    let retry = match status.code() {
        Code::Cancelled
        | Code::DeadlineExceeded
        | Code::Aborted
        | Code::OutOfRange
        | Code::Unavailable
        | Code::DataLoss => true,
        Code::ResourceExhausted => after.is_some(),
        _ => broken.is_some(),
    };
    Failure {
        cause: broken.map_or_else(
            || format!("the collector answered {:?}", status.code()),
            root_cause,
        ),
        retry,
        after,
    }
}

impl Transport {
    /// Nothing is connected yet, but every file is read.
    pub fn new(settings: &Otlp) -> Result<Self> {
        let credentials = Credentials::read(settings)?;
        Ok(Self {
            headers: headers(settings)?,
            client: client(settings, &credentials)?,
            settings: settings.clone(),
            credentials,
        })
    }

    /// Reads the files again, since tokens and certificates are rotated.
    pub fn refresh(&mut self) -> Result<()> {
        self.headers = headers(&self.settings)?;
        if Credentials::read(&self.settings)? != self.credentials {
            *self = Self::new(&self.settings)?;
        }
        Ok(())
    }

    async fn post(
        &self,
        client: &reqwest::Client,
        url: &reqwest::Url,
        request: ExportMetricsServiceRequest,
    ) -> Result<ExportMetricsServiceResponse, Failure> {
        let broken = |error: reqwest::Error| Failure::new(root_cause(&error.without_url()), true);
        let (mut body, mut post) = (
            request.encode_to_vec(),
            client
                .post(url.clone())
                .headers(self.headers.clone())
                .header(header::CONTENT_TYPE, "application/x-protobuf"),
        );
        drop(request);
        if self.settings.compression == Some(Compression::Gzip) {
            body = crate::export::gzip(&body)
                .map_err(|error| Failure::new(error.to_string(), false))?;
            post = post.header(header::CONTENT_ENCODING, "gzip");
        }
        let mut response = post.body(body).send().await.map_err(broken)?;
        if !response.status().is_success() {
            let retry = [429, 502, 503, 504].contains(&response.status().as_u16());
            return Err(Failure {
                after: retry_after(response.headers()).filter(|_| retry),
                ..Failure::new(
                    format!("the collector answered {}", response.status()),
                    retry,
                )
            });
        }
        let mut answer = Vec::new();
        while let Ok(Some(chunk)) = response.chunk().await {
            answer.extend(chunk);
            if answer.len() > MAX_RESPONSE {
                break;
            }
        }
        // The status has said that the points were taken, whatever the body is.
        Ok(ExportMetricsServiceResponse::decode(&*answer).unwrap_or_default())
    }

    /// Returns how many points the collector rejected.
    pub async fn send(&mut self, request: ExportMetricsServiceRequest) -> Result<u64, Failure> {
        let exchange = async {
            match &self.client {
                Client::Http(client, url) => self.post(client, url, request).await,
                Client::Grpc(client) => {
                    let request = tonic::Request::from_parts(
                        tonic::metadata::MetadataMap::from_headers(self.headers.clone()),
                        Default::default(),
                        request,
                    );
                    client
                        .clone()
                        .export(request)
                        .await
                        .map(tonic::Response::into_inner)
                        .map_err(|status| grpc_failure(&status))
                }
            }
        };
        let Ok(response) = tokio::time::timeout(self.settings.timeout(), exchange).await else {
            // The connection may be dead for good, and gRPC would go on using it.
            Self::new(&self.settings)
                .into_iter()
                .for_each(|fresh| *self = fresh);
            return Err(Failure::new("the collector did not answer in time", true));
        };
        Ok(response?
            .partial_success
            .map_or(0, |partial| partial.rejected_data_points.max(0) as u64))
    }
}
