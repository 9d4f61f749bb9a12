//! The standard `OTEL_*` variables, which stand in for the keys that the `otlp` section leaves out.

use std::fmt::Display;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use super::variables::Lookup;
use super::{Otlp, Protocol, Secret};

/// A variable that is set and not empty.
struct Variable {
    name: String,
    value: String,
}

impl Variable {
    /// Translates the value to the way that the config file spells it.
    fn respell(self, respell: impl FnOnce(&str) -> String) -> Self {
        Self {
            value: respell(&self.value),
            ..self
        }
    }

    fn in_milliseconds(self) -> Self {
        self.respell(|number| format!("{number}ms"))
    }

    fn is(&self, word: &str) -> bool {
        self.value.eq_ignore_ascii_case(word)
    }
}

struct Environment<'a>(Lookup<'a>);

impl Environment<'_> {
    fn named(&self, name: &str) -> Option<Variable> {
        let value = self.0(name)?.trim().to_owned();
        (!value.is_empty()).then(|| Variable {
            name: name.to_owned(),
            value,
        })
    }

    fn for_metrics(&self, suffix: &str) -> Option<Variable> {
        self.named(&format!("OTEL_EXPORTER_OTLP_METRICS_{suffix}"))
    }

    /// The exporter's variable for metrics, else the one for all signals.
    fn get(&self, suffix: &str) -> Option<Variable> {
        self.for_metrics(suffix)
            .or_else(|| self.named(&format!("OTEL_EXPORTER_OTLP_{suffix}")))
    }

    fn disables_push(&self) -> bool {
        let says = |name, word| self.named(name).is_some_and(|variable| variable.is(word));
        says("OTEL_SDK_DISABLED", "true") || says("OTEL_METRICS_EXPORTER", "none")
    }

    /// An endpoint for gRPC may lack its scheme.
    fn endpoint(&self, protocol: Option<Protocol>) -> Option<Variable> {
        let endpoint = self.get("ENDPOINT")?;
        if protocol != Some(Protocol::Grpc) || endpoint.value.contains("://") {
            return Some(endpoint);
        }
        let insecure = self.get("INSECURE").is_some_and(|flag| flag.is("true"));
        let scheme = if insecure { "http" } else { "https" };
        Some(endpoint.respell(|address| format!("{scheme}://{address}")))
    }

    fn temporality(&self) -> Option<Variable> {
        let preference = self.get("TEMPORALITY_PREFERENCE")?;
        Some(preference.respell(|word| word.to_lowercase().replace("lowmemory", "delta")))
    }

    fn histograms(&self) -> Option<Variable> {
        let aggregation = self.get("DEFAULT_HISTOGRAM_AGGREGATION")?;
        Some(aggregation.respell(|word| {
            word.to_lowercase()
                .replace("base2_", "")
                .replace("_bucket_histogram", "")
        }))
    }
}

/// Gives a setting that the file left out the value of a variable.
fn fill<T: FromStr<Err: Display>>(
    setting: &mut Option<T>,
    variable: Option<Variable>,
) -> Result<(), String> {
    if setting.is_none()
        && let Some(Variable { name, value }) = variable
    {
        let parsed = value.parse().map_err(|error| format!("{name}: {error}"))?;
        *setting = Some(parsed);
    }
    Ok(())
}

impl Otlp {
    /// These settings with the variables filled in. `None` if push is off.
    pub fn with_environment(&self, lookup: Lookup) -> Result<Option<Self>, String> {
        let env = Environment(lookup);
        if env.disables_push() || (self.endpoint.is_none() && env.get("ENDPOINT").is_none()) {
            return Ok(None);
        }
        let mut otlp = self.clone();
        otlp.whole_url = self.endpoint.is_none() && env.for_metrics("ENDPOINT").is_some();
        fill(&mut otlp.protocol, env.get("PROTOCOL"))?;
        fill(&mut otlp.endpoint, env.endpoint(otlp.protocol))?;
        let interval = env.named("OTEL_METRIC_EXPORT_INTERVAL");
        fill(&mut otlp.interval, interval.map(Variable::in_milliseconds))?;
        let timeout = env.get("TIMEOUT");
        fill(&mut otlp.timeout, timeout.map(Variable::in_milliseconds))?;
        fill(&mut otlp.compression, env.get("COMPRESSION"))?;
        fill(&mut otlp.temporality, env.temporality())?;
        fill(&mut otlp.histograms, env.histograms())?;
        fill(&mut otlp.tls.ca_file, env.get("CERTIFICATE"))?;
        fill(&mut otlp.tls.cert_file, env.get("CLIENT_CERTIFICATE"))?;
        fill(&mut otlp.tls.key_file, env.get("CLIENT_KEY"))?;
        if let Some(headers) = env.get("HEADERS") {
            otlp.headers.extend(self.other_headers(&headers)?);
        }
        if otlp.tls.cert_file.is_some() != otlp.tls.key_file.is_some() {
            return Err("otlp.tls: cert_file and key_file need each other".into());
        }
        Ok(Some(otlp))
    }

    /// The headers of a variable that the file does not set.
    fn other_headers(&self, variable: &Variable) -> Result<Vec<(String, Secret)>, String> {
        let mut headers = Vec::new();
        for pair in variable.value.split(',') {
            if pair.trim().is_empty() {
                continue;
            }
            let Some((name, value)) = pair.split_once('=') else {
                return Err(format!(
                    "{}: must be a list of key=value, split by commas",
                    variable.name
                ));
            };
            let name = name.trim();
            if !self
                .headers
                .keys()
                .any(|own| own.eq_ignore_ascii_case(name))
            {
                let value = percent_decode_str(value.trim()).decode_utf8_lossy();
                headers.push((name.to_owned(), Secret(value.into())));
            }
        }
        Ok(headers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A variable's name may leave out `OTEL_EXPORTER_OTLP_`.
    fn resolved(yaml: &str, variables: &[(&str, &str)]) -> Result<Option<Otlp>, String> {
        let lookup = |wanted: &str| {
            let wanted = wanted.trim_start_matches("OTEL_EXPORTER_OTLP_");
            let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
            Some((*value).to_owned())
        };
        let otlp: Otlp = crate::config::parse_yaml(yaml).unwrap();
        otlp.with_environment(&lookup)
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
        assert_eq!(from_variables.endpoint, "http://b/x".parse().ok());
        assert!(from_variables.whole_url);
        assert_eq!(from_variables.timeout().as_millis(), 250);
        assert_eq!(from_variables.headers["K"].0, "a b");
        assert_eq!(from_variables.headers["j"].0, "c=d");

        let file = "{endpoint: 'http://c', headers: {k: own}}";
        let from_file = resolved(file, &variables).unwrap().unwrap();
        assert_eq!(from_file.endpoint, "http://c/".parse().ok());
        assert!(!from_file.whole_url);
        assert_eq!(from_file.headers.len(), 2);

        assert_eq!(resolved("", &[("ENDPOINT", "")]), Ok(None));
        assert_eq!(
            resolved("endpoint: http://c", &[("OTEL_SDK_DISABLED", "TRUE")]),
            Ok(None)
        );
    }

    #[test]
    fn a_bad_variable_is_named_and_a_secret_is_not() {
        let error = resolved("endpoint: http://c", &[("HEADERS", "hunter2")]).unwrap_err();
        assert!(error.contains("OTEL_EXPORTER_OTLP_HEADERS"), "{error}");
        assert!(!error.contains("hunter2"), "{error}");
        let error = resolved("endpoint: http://c", &[("PROTOCOL", "http/json")]).unwrap_err();
        assert!(error.contains("http/protobuf, grpc"), "{error}");
    }
}
