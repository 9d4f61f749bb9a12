//! The settings of OTLP push.

use std::str::FromStr;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Span;
use super::value::{choice, text_settings};

choice!(Protocol { Http = "http/protobuf" });
choice!(HistogramStyle { Explicit = "explicit", Exponential = "exponential" });

/// Off unless an endpoint is set here or by `OTEL_EXPORTER_OTLP_*`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Otlp {
    /// A base URL: over HTTP, `/v1/metrics` is appended.
    pub endpoint: Option<Endpoint>,
    pub protocol: Option<Protocol>,
    pub interval: Option<Span>,
    /// The limit for one request.
    pub timeout: Option<Span>,
    pub histograms: Option<HistogramStyle>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint(pub reqwest::Url);

impl FromStr for Endpoint {
    type Err = &'static str;

    /// The error leaves the text out, since a URL may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let url = reqwest::Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or("must be a URL that starts with http:// or https://, such as http://127.0.0.1:4318")
    }
}

text_settings!(Endpoint: {"type": "string"});
