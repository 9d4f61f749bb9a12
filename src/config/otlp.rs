//! The settings of OTLP push, and the standard `OTEL_*` variables that stand in for those left out.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::value::{choice, section, text_settings};
use super::{Bytes, Span};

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
    #[serde(deserialize_with = "section")]
    pub headers: BTreeMap<String, Secret>,
    /// Headers whose values are in files, which are read at each push.
    #[serde(deserialize_with = "section")]
    pub header_files: BTreeMap<String, PathBuf>,
    #[serde(deserialize_with = "section")]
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
        let url = reqwest::Url::parse(text.trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or(
            "must be a URL that starts with http:// or https://, such as http://127.0.0.1:4318",
        )
    }
}

text_settings!(Endpoint: {"type": "string"}, Secret: {"type": "string"});

struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    /// The variable for metrics, else the one for all signals, with its name.
    fn get(&self, suffix: &str) -> Option<(String, String)> {
        let names = [
            format!("OTEL_EXPORTER_OTLP_METRICS_{suffix}"),
            format!("OTEL_EXPORTER_OTLP_{suffix}"),
        ];
        names.into_iter().find_map(|name| self.named(name))
    }

    fn named(&self, name: String) -> Option<(String, String)> {
        self.0(&name)
            .map(|value| (name, value.trim().to_owned()))
            .filter(|(_, value)| !value.is_empty())
    }
}

/// Gives a setting that the file left out the value of a variable.
fn fill<T: FromStr<Err: std::fmt::Display>>(
    setting: &mut Option<T>,
    variable: Option<(String, String)>,
    spell: impl Fn(String) -> String,
) -> Result<(), String> {
    if let Some((name, value)) = variable.filter(|_| setting.is_none()) {
        *setting = Some(
            spell(value)
                .parse()
                .map_err(|reason| format!("{name}: {reason}"))?,
        );
    }
    Ok(())
}

impl Otlp {
    /// These settings with the variables filled in. `None` if push is off.
    pub fn with_environment(
        &self,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>, String> {
        let (mut all, env, same) = (self.clone(), Environment(variable), std::convert::identity);
        let says = |variable: Option<(String, String)>, word: &str| {
            variable.is_some_and(|(_, value)| value.eq_ignore_ascii_case(word))
        };
        let off = says(env.named("OTEL_SDK_DISABLED".into()), "true")
            || says(env.named("OTEL_METRICS_EXPORTER".into()), "none");
        if off || (all.endpoint.is_none() && env.get("ENDPOINT").is_none()) {
            return Ok(None);
        }
        all.whole_url = all.endpoint.is_none()
            && env
                .get("ENDPOINT")
                .is_some_and(|(name, _)| name.contains("METRICS"));
        fill(&mut all.protocol, env.get("PROTOCOL"), same)?;
        let (bare, scheme) = (
            all.protocol == Some(Protocol::Grpc),
            if says(env.get("INSECURE"), "true") {
                "http"
            } else {
                "https"
            },
        );
        fill(&mut all.endpoint, env.get("ENDPOINT"), |url| {
            if bare && !url.contains("://") {
                format!("{scheme}://{url}")
            } else {
                url
            }
        })?;
        fill(
            &mut all.interval,
            env.named("OTEL_METRIC_EXPORT_INTERVAL".into()),
            |number| number + "ms",
        )?;
        fill(&mut all.timeout, env.get("TIMEOUT"), |number| number + "ms")?;
        fill(&mut all.compression, env.get("COMPRESSION"), same)?;
        fill(
            &mut all.temporality,
            env.get("TEMPORALITY_PREFERENCE"),
            |word| word.to_lowercase().replace("lowmemory", "delta"),
        )?;
        let style = |word: String| {
            word.to_lowercase()
                .replace("base2_", "")
                .replace("_bucket_histogram", "")
        };
        fill(
            &mut all.histograms,
            env.get("DEFAULT_HISTOGRAM_AGGREGATION"),
            style,
        )?;
        fill(&mut all.tls.ca_file, env.get("CERTIFICATE"), same)?;
        fill(&mut all.tls.cert_file, env.get("CLIENT_CERTIFICATE"), same)?;
        fill(&mut all.tls.key_file, env.get("CLIENT_KEY"), same)?;
        if let Some((name, list)) = env.get("HEADERS") {
            for pair in list.split(',').filter(|pair| !pair.trim().is_empty()) {
                let (key, value) = pair.split_once('=').ok_or_else(|| {
                    format!("{name}: must be a list of key=value, split by commas")
                })?;
                if !self
                    .headers
                    .keys()
                    .any(|own| own.eq_ignore_ascii_case(key.trim()))
                {
                    all.headers.insert(
                        key.trim().to_owned(),
                        Secret(
                            percent_encoding::percent_decode_str(value.trim())
                                .decode_utf8_lossy()
                                .into(),
                        ),
                    );
                }
            }
        }
        if all.tls.cert_file.is_some() != all.tls.key_file.is_some() {
            return Err("otlp.tls: cert_file and key_file need each other".into());
        }
        Ok(Some(all))
    }

    pub fn interval(&self) -> Duration {
        self.interval.map_or(Duration::from_secs(15), |span| span.0)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(10), |span| span.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(yaml: &str, variables: &[(&str, &str)]) -> Result<Option<Otlp>, String> {
        let variable = |name: &str| {
            variables
                .iter()
                .find(|pair| name.ends_with(&format!("OTLP_{}", pair.0)) || name == pair.0)
                .map(|pair| pair.1.to_owned())
        };
        crate::config::parse_yaml::<Otlp>(yaml)
            .unwrap()
            .with_environment(&variable)
    }

    #[test]
    fn the_file_wins_then_the_variable_for_metrics_then_the_general_one() {
        let variables = [
            ("ENDPOINT", "http://a"),
            ("METRICS_ENDPOINT", "http://b/x"),
            ("TIMEOUT", "250"),
            ("HEADERS", "K=a%20b, j=c=d"),
        ];
        let from_variables = resolved("", &variables).unwrap().unwrap();
        assert_eq!(
            (
                from_variables.endpoint.as_ref().unwrap().0.as_str(),
                from_variables.whole_url
            ),
            ("http://b/x", true)
        );
        assert_eq!(
            (
                from_variables.timeout().as_millis(),
                &*from_variables.headers["K"].0,
                &*from_variables.headers["j"].0
            ),
            (250, "a b", "c=d")
        );
        let from_file = resolved("{endpoint: 'http://c', headers: {k: own}}", &variables)
            .unwrap()
            .unwrap();
        assert_eq!(
            (
                from_file.endpoint.unwrap().0.as_str(),
                from_file.whole_url,
                from_file.headers.len()
            ),
            ("http://c/", false, 2)
        );
        assert_eq!(resolved("", &[("ENDPOINT", "")]), Ok(None));
        assert_eq!(
            resolved("endpoint: http://c", &[("OTEL_SDK_DISABLED", "TRUE")]),
            Ok(None)
        );
    }

    #[test]
    fn a_request_is_1_mb_by_default_and_at_least_4_kb() {
        let size = |yaml| crate::config::parse_yaml::<Otlp>(yaml).map(|otlp| otlp.max_request_size);
        assert_eq!(size(""), Ok(Bytes(1_000_000)));
        assert_eq!(size("max_request_size: 4KiB"), Ok(Bytes(4096)));
        let error = size("\nmax_request_size: 100").unwrap_err();
        assert!(error.contains("4KB") && error.contains("line 2"), "{error}");
    }

    #[test]
    fn a_bad_variable_is_named_and_a_secret_is_not() {
        let error = resolved("endpoint: http://c", &[("HEADERS", "hunter2")]).unwrap_err();
        assert!(
            error.contains("OTEL_EXPORTER_OTLP_HEADERS") && !error.contains("hunter2"),
            "{error}"
        );
        assert!(
            resolved("endpoint: http://c", &[("PROTOCOL", "http/json")])
                .unwrap_err()
                .contains("http/protobuf, grpc")
        );
    }
}
