//! The `otlp` section: the settings of OTLP push.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::read::{choice, entries, or_default, text_settings};
use super::{Bytes, Span};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(15);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_REQUEST_SIZE: Bytes = Bytes(1_000_000);
/// Room for the resource's attributes and a few points.
const MIN_REQUEST_SIZE: Bytes = Bytes(4_000);

choice!(Protocol { Http = "http/protobuf", Grpc = "grpc" });
choice!(HistogramStyle { Explicit = "explicit", Exponential = "exponential" });
choice!(Compression { None = "none", Gzip = "gzip" });
choice!(Temporality { Cumulative = "cumulative", Delta = "delta" });
choice!(AttributeNames { Prometheus = "prometheus", Semconv = "semconv" });

/// Off unless an endpoint is set here or by `OTEL_EXPORTER_OTLP_*`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Otlp {
    /// A base URL: over HTTP, `/v1/metrics` is appended.
    pub endpoint: Option<Endpoint>,
    pub protocol: Option<Protocol>,
    pub interval: Option<Span>,
    /// The limit for one request.
    pub timeout: Option<Span>,
    /// The size of one request before compression, at least 4KB. A larger push is split.
    #[serde(deserialize_with = "request_size")]
    pub max_request_size: Bytes,
    pub histograms: Option<HistogramStyle>,
    pub compression: Option<Compression>,
    pub temporality: Option<Temporality>,
    /// `semconv` gives attributes OpenTelemetry's names, such as `k8s.pod.name`.
    pub attribute_names: Option<AttributeNames>,
    /// Take secret values from the environment, as `${NAME}`, or use `header_files`.
    #[serde(deserialize_with = "entries")]
    pub headers: BTreeMap<String, Secret>,
    /// Headers whose values are in files, which are read at each push.
    #[serde(deserialize_with = "entries")]
    pub header_files: BTreeMap<String, PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub tls: ClientTls,
    /// Set if `endpoint` is the whole URL already.
    #[serde(skip)]
    pub whole_url: bool,
}

impl Default for Otlp {
    fn default() -> Self {
        Self {
            endpoint: None,
            protocol: None,
            interval: None,
            timeout: None,
            max_request_size: DEFAULT_REQUEST_SIZE,
            histograms: None,
            compression: None,
            temporality: None,
            attribute_names: None,
            headers: BTreeMap::new(),
            header_files: BTreeMap::new(),
            tls: ClientTls::default(),
            whole_url: false,
        }
    }
}

fn request_size<'de, D: Deserializer<'de>>(yaml: D) -> Result<Bytes, D::Error> {
    let size = Option::<Bytes>::deserialize(yaml)?;
    match size {
        None => Ok(DEFAULT_REQUEST_SIZE),
        Some(size) if size.0 >= MIN_REQUEST_SIZE.0 => Ok(size),
        Some(_) => Err(de::Error::custom("must be at least 4KB, such as 1MB")),
    }
}

/// PEM files, which are read again when they change.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClientTls {
    /// Trusted instead of the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

/// Text that is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

impl FromStr for Secret {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.to_owned()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint(pub reqwest::Url);

impl FromStr for Endpoint {
    type Err = &'static str;

    /// The error leaves the text out, since a URL may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match reqwest::Url::parse(text.trim()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            _ => Err(
                "must be a URL that starts with http:// or https://, such as http://127.0.0.1:4318",
            ),
        }
    }
}

text_settings!(Endpoint: {"type": "string"}, Secret: {"type": "string"});

impl Otlp {
    pub fn interval(&self) -> Duration {
        self.interval.map_or(DEFAULT_INTERVAL, |span| span.0)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_1_mb_by_default_and_at_least_4_kb() {
        let size = |yaml| crate::config::parse_yaml::<Otlp>(yaml).map(|otlp| otlp.max_request_size);
        assert_eq!(size(""), Ok(Bytes(1_000_000)));
        assert_eq!(size("max_request_size: 4KiB"), Ok(Bytes(4096)));
        let error = size("\nmax_request_size: 100").unwrap_err();
        assert!(error.contains("4KB") && error.contains("line 2"), "{error}");
    }
}
