//! The standard `OTEL_*` variables, which stand in for the keys that the `otlp` section leaves out.
//!
//! They are often set for a whole cluster, and for other programs. So, as the specification says, a value that cannot
//! be used gives a warning and the default.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use reqwest::header::{HeaderName, HeaderValue};

use super::variables::Lookup;
use super::{ClientTls, Otlp, OtlpPush, Protocol, Secret, Signal};

/// What the specification lets `OTEL_METRICS_EXPORTER` hold.
const EXPORTERS: [&str; 6] = [
    "otlp",
    "prometheus",
    "console",
    "logging",
    "otlp/stdout",
    "none",
];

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

    fn items(&self) -> impl Iterator<Item = &str> {
        let items = self.value.split(',').map(str::trim);
        items.filter(|item| !item.is_empty())
    }

    /// Reads `a=b,c=d%2Ce`. `None` if any of it is malformed.
    fn pairs(&self) -> Option<Vec<(String, String)>> {
        let decode = |text: &str| Some(percent_decode_str(text.trim()).decode_utf8().ok()?.into());
        let mut pairs = Vec::new();
        for item in self.items() {
            let (key, value) = item.split_once('=').filter(|(key, _)| !key.is_empty())?;
            pairs.push((decode(key)?, decode(value)?));
        }
        Some(pairs)
    }
}

struct Environment<'a> {
    lookup: Lookup<'a>,
    /// As it stands in the names of variables.
    signal: &'static str,
    warnings: &'a mut Vec<String>,
}

impl Environment<'_> {
    fn named(&self, name: &str) -> Option<Variable> {
        let value = (self.lookup)(name)?.trim().to_owned();
        (!value.is_empty()).then(|| Variable {
            name: name.to_owned(),
            value,
        })
    }

    fn for_signal(&self, suffix: &str) -> Option<Variable> {
        self.named(&format!("OTEL_EXPORTER_OTLP_{}_{suffix}", self.signal))
    }

    fn for_all_signals(&self, suffix: &str) -> Option<Variable> {
        self.named(&format!("OTEL_EXPORTER_OTLP_{suffix}"))
    }

    fn get(&self, suffix: &str) -> Option<Variable> {
        self.for_signal(suffix)
            .or_else(|| self.for_all_signals(suffix))
    }

    fn ignore(&mut self, name: &str, reason: impl Display) {
        self.warnings.push(format!("{name} is ignored: {reason}"));
    }

    /// Gives a setting that the file left out the value of a variable.
    fn fill<T: FromStr<Err: Display>>(&mut self, setting: &mut Option<T>, from: Option<Variable>) {
        if setting.is_none()
            && let Some(Variable { name, value }) = from
        {
            match value.parse() {
                Ok(parsed) => *setting = Some(parsed),
                Err(error) => self.ignore(&name, error),
            }
        }
    }

    fn disables_push(&mut self) -> bool {
        let disabled = self.named("OTEL_SDK_DISABLED");
        if disabled.is_some_and(|flag| flag.is("true")) {
            return true;
        }
        let Some(exporters) = self.named(&format!("OTEL_{}_EXPORTER", self.signal)) else {
            return false;
        };
        let mut chosen = Vec::new();
        for exporter in exporters.items().map(str::to_ascii_lowercase) {
            if EXPORTERS.contains(&exporter.as_str()) {
                chosen.push(exporter);
            } else {
                let name = format!("{exporter:?} in {}", exporters.name);
                self.ignore(&name, "there is no such exporter");
            }
        }
        !chosen.is_empty() && !chosen.contains(&"otlp".into())
    }

    /// An endpoint for gRPC may lack its scheme.
    fn with_scheme(&self, endpoint: Variable, protocol: Option<Protocol>) -> Variable {
        if protocol != Some(Protocol::Grpc) || endpoint.value.contains("://") {
            return endpoint;
        }
        let insecure = self.get("INSECURE").is_some_and(|flag| flag.is("true"));
        let scheme = if insecure { "http" } else { "https" };
        endpoint.respell(|address| format!("{scheme}://{address}"))
    }

    fn fill_endpoint(&mut self, otlp: &mut Otlp, signal: Signal) {
        if otlp.endpoint.is_some() || otlp.whole_url(signal).is_some() {
            return;
        }
        let protocol = otlp.protocol;
        if let Some(whole) = self.for_signal("ENDPOINT") {
            let whole = self.with_scheme(whole, protocol);
            self.fill(otlp.whole_url(signal), Some(whole));
        }
        if let Some(base) = self.for_all_signals("ENDPOINT") {
            let base = self.with_scheme(base, protocol);
            self.fill(&mut otlp.endpoint, Some(base));
        }
    }

    fn fill_metrics(&mut self, otlp: &mut Otlp) {
        let interval = self.named("OTEL_METRIC_EXPORT_INTERVAL");
        self.fill(&mut otlp.interval, interval.map(Variable::in_milliseconds));
        let temporality = self.get("TEMPORALITY_PREFERENCE").map(|preference| {
            preference.respell(|word| word.to_lowercase().replace("lowmemory", "delta"))
        });
        self.fill(&mut otlp.temporality, temporality);
        let histograms = self.get("DEFAULT_HISTOGRAM_AGGREGATION").map(|style| {
            style.respell(|word| {
                word.to_lowercase()
                    .replace("base2_", "")
                    .replace("_bucket_histogram", "")
            })
        });
        self.fill(&mut otlp.histograms, histograms);
    }

    fn fill_tls(&mut self, tls: &mut ClientTls) -> Result<(), String> {
        let is_half_in_the_file = tls.has_half_an_identity();
        self.fill(&mut tls.ca_file, self.get("CERTIFICATE"));
        self.fill(&mut tls.cert_file, self.get("CLIENT_CERTIFICATE"));
        self.fill(&mut tls.key_file, self.get("CLIENT_KEY"));
        if !tls.has_half_an_identity() {
            return Ok(());
        }
        if is_half_in_the_file {
            return Err(format!("otlp.tls: {}", ClientTls::HALF_AN_IDENTITY));
        }
        let reason = "a client's certificate and key need each other";
        let name = match tls.cert_file {
            Some(_) => "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE",
            None => "OTEL_EXPORTER_OTLP_CLIENT_KEY",
        };
        self.ignore(name, reason);
        tls.cert_file = None;
        tls.key_file = None;
        Ok(())
    }

    /// The warning leaves the text out, since it may be a secret.
    fn pairs(&mut self, variable: &Variable) -> Vec<(String, String)> {
        variable.pairs().unwrap_or_else(|| {
            let reason = "it must be a list of key=value, split by commas";
            self.ignore(&variable.name, reason);
            Vec::new()
        })
    }

    fn fill_headers(&mut self, headers: &mut BTreeMap<String, Secret>) {
        let Some(variable) = self.get("HEADERS") else {
            return;
        };
        let in_file: Vec<_> = headers.keys().map(|name| name.to_lowercase()).collect();
        for (name, value) in self.pairs(&variable) {
            if HeaderName::try_from(&name).is_err() || HeaderValue::from_str(value.trim()).is_err()
            {
                let header = format!("a header in {}", variable.name);
                self.ignore(&header, "it holds a character that is not allowed");
            } else if !in_file.contains(&name.to_lowercase()) {
                headers.insert(name, Secret(value));
            }
        }
    }

    fn resource(&mut self) -> BTreeMap<String, String> {
        let mut attributes = BTreeMap::new();
        if let Some(variable) = self.named("OTEL_RESOURCE_ATTRIBUTES") {
            attributes.extend(self.pairs(&variable));
        }
        if let Some(name) = self.named("OTEL_SERVICE_NAME") {
            attributes.insert("service.name".into(), name.value);
        }
        attributes
    }
}

impl Otlp {
    /// The push of a signal, with the variables filled in. `None` if it is off. Only the file can cause an error.
    pub fn push_of(
        &self,
        signal: Signal,
        lookup: Lookup,
        warnings: &mut Vec<String>,
    ) -> Result<Option<OtlpPush>, String> {
        let mut env = Environment {
            lookup,
            signal: match signal {
                Signal::Metrics => "METRICS",
                Signal::Profiles => "PROFILES",
            },
            warnings,
        };
        if (signal == Signal::Profiles && !self.profiles) || env.disables_push() {
            return Ok(None);
        }
        let mut otlp = self.clone();
        let is_in_file = otlp.endpoint.is_some() || otlp.whole_url(signal).is_some();
        if !is_in_file && env.get("ENDPOINT").is_none() {
            if signal == Signal::Profiles {
                env.ignore("otlp.profiles", "there is no endpoint for profiles");
            }
            return Ok(None);
        }
        env.fill(&mut otlp.protocol, env.get("PROTOCOL"));
        env.fill_endpoint(&mut otlp, signal);
        let timeout = env.get("TIMEOUT");
        env.fill(&mut otlp.timeout, timeout.map(Variable::in_milliseconds));
        env.fill(&mut otlp.compression, env.get("COMPRESSION"));
        if signal == Signal::Metrics {
            env.fill_metrics(&mut otlp);
        }
        env.fill_tls(&mut otlp.tls)?;
        env.fill_headers(&mut otlp.headers);
        let resource = env.resource();
        let destination = otlp.destination(signal, warnings);
        Ok(destination.map(|destination| OtlpPush {
            settings: otlp,
            destination,
            resource,
        }))
    }
}

#[cfg(test)]
mod tests;
