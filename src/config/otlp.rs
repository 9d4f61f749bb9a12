//! The `otlp` section: the settings of OTLP push.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::destination::DEFAULT_TIMEOUT;
use super::read::{choice, entries, or_default};
use super::{Bytes, ClientTls, Compression, Destination, Endpoint, Protocol, Secret, Span};

const DEFAULT_INTERVAL: Duration = Duration::from_secs(15);
const DEFAULT_REQUEST_SIZE: Bytes = Bytes(1_000_000);
/// Room for the resource's attributes and a few points.
const MIN_REQUEST_SIZE: Bytes = Bytes(4_000);

choice!(HistogramStyle { Explicit = "explicit", Exponential = "exponential" });
choice!(Temporality { Cumulative = "cumulative", Delta = "delta" });
choice!(AttributeNames { Prometheus = "prometheus", Semconv = "semconv" });

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signal {
    Metrics,
    Profiles,
}

impl Signal {
    fn http_path(self) -> &'static str {
        match self {
            Self::Metrics => "/v1/metrics",
            Self::Profiles => "/v1development/profiles",
        }
    }

    fn grpc_method(self) -> &'static str {
        match self {
            Self::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
            Self::Profiles => {
                "/opentelemetry.proto.collector.profiles.v1development.ProfilesService/Export"
            }
        }
    }
}

/// The push of one signal, as the file and the variables set it together.
#[derive(Clone, Debug, PartialEq)]
pub struct OtlpPush {
    pub settings: Otlp,
    pub destination: Destination,
    /// From `OTEL_RESOURCE_ATTRIBUTES` and `OTEL_SERVICE_NAME`.
    pub resource: BTreeMap<String, String>,
}

/// Off unless an endpoint is set here or by `OTEL_EXPORTER_OTLP_*`.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Otlp {
    /// A base URL: over HTTP, `/v1/metrics` or `/v1development/profiles` is appended.
    pub endpoint: Option<Endpoint>,
    /// The whole URL for metrics, in place of `endpoint`.
    pub metrics_endpoint: Option<Endpoint>,
    /// The whole URL for profiles, in place of `endpoint`.
    pub profiles_endpoint: Option<Endpoint>,
    /// Push the stacks of each run too. A Collector needs `--feature-gates=service.profilesSupport`.
    #[serde(deserialize_with = "or_default")]
    pub profiles: bool,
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
}

impl Default for Otlp {
    fn default() -> Self {
        Self {
            endpoint: None,
            metrics_endpoint: None,
            profiles_endpoint: None,
            profiles: false,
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

impl Otlp {
    pub fn interval(&self) -> Duration {
        self.interval.map_or(DEFAULT_INTERVAL, |span| span.0)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0)
    }

    pub(super) fn whole_url(&mut self, signal: Signal) -> &mut Option<Endpoint> {
        match signal {
            Signal::Metrics => &mut self.metrics_endpoint,
            Signal::Profiles => &mut self.profiles_endpoint,
        }
    }

    /// `None` if the signal has no endpoint.
    pub(super) fn destination(
        &mut self,
        signal: Signal,
        warnings: &mut Vec<String>,
    ) -> Option<Destination> {
        let mut url = match (self.whole_url(signal).clone(), &self.endpoint) {
            (Some(Endpoint(whole)), _) => whole,
            (None, Some(endpoint)) => {
                // An endpoint may end in the path for metrics, whichever signal is sent.
                let mut base = endpoint.clone();
                let path = endpoint.0.path().trim_end_matches('/');
                base.0
                    .set_path(path.trim_end_matches(Signal::Metrics.http_path()));
                base.joined(signal.http_path())
            }
            (None, None) => return None,
        };
        let protocol = self.protocol.unwrap_or(Protocol::Http);
        if protocol == Protocol::Grpc {
            if !["/", signal.http_path()].contains(&url.path()) || url.query().is_some() {
                let reason =
                    "gRPC has no place for an endpoint's path or query, so they are left out";
                warnings.push(format!("otlp: {reason}"));
            }
            url.set_path(signal.grpc_method());
            url.set_query(None);
        }
        Some(Destination {
            url,
            protocol,
            content_type: "application/x-protobuf",
            compression: self.compression.unwrap_or(Compression::None),
            timeout: self.timeout(),
            headers: self.headers.clone(),
            header_files: self.header_files.clone(),
            tls: self.tls.clone(),
        })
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
