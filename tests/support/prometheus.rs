//! A real Prometheus, or VictoriaMetrics, which answers the same queries.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Endpoint, Metrics, Process, Sample, eventually, folder, free_port, write};

pub struct Prometheus {
    process: Process,
    _folder: tempfile::TempDir,
    pub endpoint: Endpoint,
}

impl Prometheus {
    /// Scrapes each target twice a second. `native` chooses the form of histograms, and `rules` are files.
    pub fn scraping(targets: &[&str], native: bool, rules: &[&str]) -> Self {
        // Native histograms take a feature flag before 3.8, and a key of the job from then on.
        let by_key = super::figure(
            &super::run(&["prometheus", "--version"]).replace('.', " "),
            "prometheus, version 3 ",
        ) >= 8.0;
        let options = if native && by_key {
            "scrape_native_histograms: true"
        } else {
            ""
        };
        let features = if native && !by_key {
            "--enable-feature=native-histograms"
        } else {
            "--enable-feature="
        };
        Self::start(targets, features, options, rules)
    }

    /// One that takes the time at which a counter was created for a sample of 0.
    pub fn with_created_times(target: &str) -> Self {
        Self::start(
            &[target],
            "--enable-feature=created-timestamp-zero-ingestion",
            "",
            &[],
        )
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        self.process.signal(signal);
    }

    fn start(targets: &[&str], features: &str, options: &str, rules: &[&str]) -> Self {
        let (folder, address) = (folder(), format!("127.0.0.1:{}", free_port()));
        let config = format!(
            "global: {{scrape_interval: 500ms, evaluation_interval: 1s}}\nrule_files: {rules:?}\n\
             scrape_configs: [{{job_name: pmuscope, static_configs: [{{targets: {targets:?}}}], {options}}}]"
        );
        let (config, store) = (
            write(folder.path().join("prometheus.yml"), config),
            folder.path().join("store").display().to_string(),
        );
        let words = [
            "prometheus",
            features,
            "--config.file",
            &config,
            "--storage.tsdb.path",
            &store,
            "--web.listen-address",
            &address,
        ];
        let prometheus = Self {
            process: Process::quiet(&words),
            _folder: folder,
            endpoint: Endpoint::new(format!("http://{address}")),
        };
        prometheus.endpoint.wait_for("/-/ready");
        prometheus
    }

    /// A store that takes OTLP under `/opentelemetry`, and names series as Prometheus does.
    pub fn victoria() -> Self {
        let (folder, address) = (folder(), format!("127.0.0.1:{}", free_port()));
        let store = folder.path().display().to_string();
        let words = [
            "victoria-metrics",
            "-storageDataPath",
            &store,
            "-httpListenAddr",
            &address,
            "-opentelemetry.usePrometheusNaming",
            "-search.latencyOffset",
            "1ms",
        ];
        let victoria = Self {
            process: Process::quiet(&words),
            _folder: folder,
            endpoint: Endpoint::new(format!("http://{address}")),
        };
        victoria.endpoint.wait_for("/health");
        victoria
    }

    #[track_caller]
    pub fn query(&self, query: &str) -> Metrics {
        let answer = self.endpoint.text(&format!(
            "/api/v1/query?nocache=1&query={}",
            utf8_percent_encode(query, NON_ALPHANUMERIC)
        ));
        let answer: serde_json::Value = serde_json::from_str(&answer).unwrap();
        let sample = |series: &serde_json::Value| {
            let mut labels: std::collections::BTreeMap<String, String> =
                serde_json::from_value(series["metric"].clone()).unwrap();
            let value = series["value"][1]
                .as_str()
                .or(series["histogram"][1]["count"].as_str())
                .unwrap()
                .parse()
                .unwrap();
            Sample {
                name: labels.remove("__name__").unwrap_or_default(),
                labels,
                value,
            }
        };
        Metrics(
            answer["data"]["result"]
                .as_array()
                .unwrap()
                .iter()
                .map(sample)
                .collect(),
        )
    }

    /// The first value of a query, once it has one that is a number.
    #[track_caller]
    pub fn value(&self, query: &str) -> f64 {
        eventually(query, || {
            self.query(query)
                .0
                .iter()
                .map(|sample| sample.value)
                .find(|value| value.is_finite())
                .ok_or_else(String::new)
        })
    }
}
