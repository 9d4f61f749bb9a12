//! Sends one request of any push, by HTTP or gRPC, with its TLS and its headers.

use anyhow::{Context, Result, anyhow};
use base64::Engine;
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};

use super::failure::{Failure, FailureKind, Secrets};
use super::grpc::GrpcClient;
use crate::agent::credentials::{Credentials, root_cause};
use crate::config::{Compression, Destination, Protocol};

pub const MAX_RESPONSE: usize = 4 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

enum Client {
    Http(reqwest::Client),
    Grpc(Box<GrpcClient>),
}

impl Client {
    fn new(destination: &Destination, credentials: &Credentials) -> Result<Self> {
        Ok(match destination.protocol {
            Protocol::Http => Self::Http(credentials.http_client(&destination.url)?.build()?),
            Protocol::Grpc => Self::Grpc(Box::new(GrpcClient::new(destination, credentials)?)),
        })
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

/// The value of `Authorization` for the user in a URL.
fn basic_authorization(url: &Url) -> Option<String> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let encoded = format!("{}:{}", url.username(), url.password().unwrap_or_default());
    let decoded: Vec<u8> = percent_decode_str(&encoded).collect();
    Some(format!(
        "Basic {}",
        base64::prelude::BASE64_STANDARD.encode(decoded)
    ))
}

fn read_headers(destination: &Destination) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    if let Some(value) = basic_authorization(&destination.url) {
        insert_header(&mut headers, header::AUTHORIZATION.as_str(), &value)?;
    }
    for (name, value) in &destination.headers {
        insert_header(&mut headers, name, &value.0)?;
    }
    for (name, path) in &destination.header_files {
        let value = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
        insert_header(&mut headers, name, &value)?;
    }
    Ok(headers)
}

/// A client, and the certificates that it was made with.
struct Prepared {
    credentials: Credentials,
    client: Client,
}

pub struct Transport {
    destination: Destination,
    prepared: Option<Prepared>,
    /// Those of the last request.
    pub secrets: Secrets,
}

impl Transport {
    pub fn new(destination: Destination) -> Self {
        Self {
            destination,
            prepared: None,
            secrets: Secrets::default(),
        }
    }

    /// Reads every file, and connects to nothing.
    pub fn check(destination: Destination) -> Result<()> {
        read_headers(&destination)?;
        let credentials = Credentials::read(&destination.tls)?;
        // Either client finds a bad certificate, but gRPC's would also refuse a proxy, which is no fault of the config.
        credentials.http_client(&destination.url)?.build()?;
        Ok(())
    }

    /// The scheme, host and port.
    pub fn origin(&self) -> String {
        self.destination.url.origin().ascii_serialization()
    }

    /// The files are read for each request, since tokens and certificates are rotated.
    fn prepare(&mut self) -> Result<(Prepared, HeaderMap)> {
        let headers = read_headers(&self.destination)?;
        self.secrets = Secrets::of(&self.destination.url, &headers);
        let credentials = Credentials::read(&self.destination.tls)?;
        let prepared = match self.prepared.take() {
            Some(prepared) if prepared.credentials == credentials => prepared,
            _ => Prepared {
                client: Client::new(&self.destination, &credentials)?,
                credentials,
            },
        };
        Ok((prepared, headers))
    }

    /// Returns the body of the answer.
    pub async fn send(&mut self, body: Bytes) -> Result<Bytes, Failure> {
        let temporary = |cause| Failure::new(FailureKind::Temporary(None), cause);
        let (prepared, headers) = self
            .prepare()
            .map_err(|error| temporary(format!("{error:#}")))?;
        let exchange = async {
            match &prepared.client {
                Client::Http(client) => self.send_http(client, headers, body).await,
                Client::Grpc(client) => {
                    let answer = client.call(headers, body).await;
                    answer.map_err(|status| Failure::of_grpc(&status, &self.secrets))
                }
            }
        };
        // After a timeout the client is not kept. Its connection may be dead for good, and gRPC would go on using it.
        let answer = tokio::time::timeout(self.destination.timeout, exchange).await;
        let answer = answer.map_err(|_| temporary("the receiver did not answer in time".into()))?;
        self.prepared = Some(prepared);
        answer
    }

    async fn send_http(
        &self,
        client: &reqwest::Client,
        headers: HeaderMap,
        mut body: Bytes,
    ) -> Result<Bytes, Failure> {
        let mut post = client
            .post(self.destination.url.clone())
            .headers(headers)
            .header(header::CONTENT_TYPE, self.destination.content_type);
        if self.destination.compression == Compression::Gzip {
            let packed = crate::export::gzip(&body);
            body = packed
                .map_err(|error| Failure::new(FailureKind::Refused, error.to_string()))?
                .into();
            post = post.header(header::CONTENT_ENCODING, "gzip");
        }
        let mut response = post.body(body).send().await.map_err(|error| {
            let cause = root_cause(&error.without_url());
            Failure::new(FailureKind::Temporary(None), cause)
        })?;
        let mut answer = Vec::new();
        while answer.len() <= MAX_RESPONSE
            && let Ok(Some(chunk)) = response.chunk().await
        {
            answer.extend_from_slice(&chunk);
        }
        match Failure::of_http(
            response.status(),
            response.headers(),
            &answer,
            &self.secrets,
        ) {
            Some(failure) => Err(failure),
            None => Ok(answer.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Otlp, Signal, parse_yaml};

    #[test]
    fn the_user_of_a_grpc_endpoint_becomes_a_header_unless_there_is_one() {
        let authorization = |more: &str| {
            let yaml = format!("{{endpoint: 'http://me:p%40@c', protocol: grpc, {more}}}");
            let otlp: Otlp = parse_yaml(&yaml).unwrap();
            let push = otlp.push_of(Signal::Metrics, &|_| None, &mut Vec::new());
            let headers = read_headers(&push.unwrap().unwrap().destination).unwrap();
            headers[header::AUTHORIZATION].clone()
        };
        assert_eq!(authorization(""), "Basic bWU6cEA=");
        assert_eq!(authorization("headers: {Authorization: own}"), "own");
    }
}
