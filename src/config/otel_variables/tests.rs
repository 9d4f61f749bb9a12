use super::*;

const FILE: &str = "{endpoint: 'http://c', profiles: true}";

/// The push and its warnings. A variable's name may leave out `OTEL_EXPORTER_OTLP_`.
fn resolve(signal: Signal, yaml: &str, variables: &[(&str, &str)]) -> (Option<OtlpPush>, String) {
    let lookup = |wanted: &str| {
        let wanted = wanted.trim_start_matches("OTEL_EXPORTER_OTLP_");
        let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
        Some((*value).to_owned())
    };
    let otlp: Otlp = crate::config::parse_yaml(yaml).unwrap();
    let mut warnings = Vec::new();
    let push = otlp.push_of(signal, &lookup, &mut warnings).unwrap();
    (push, warnings.join("\n"))
}

fn metrics(yaml: &str, variables: &[(&str, &str)]) -> Option<OtlpPush> {
    resolve(Signal::Metrics, yaml, variables).0
}

#[test]
fn the_file_wins_then_the_variable_for_metrics_then_the_general_one() {
    let variables = [
        ("ENDPOINT", "http://a"),
        ("METRICS_ENDPOINT", "http://b/x"),
        ("TIMEOUT", "250"),
        ("HEADERS", "K=a%20b, j=c=d"),
    ];
    let from_variables = metrics("", &variables).unwrap().destination;
    assert_eq!(from_variables.url.as_str(), "http://b/x");
    assert_eq!(from_variables.timeout.as_millis(), 250);
    assert_eq!(from_variables.headers["K"].0, "a b");
    assert_eq!(from_variables.headers["j"].0, "c=d");

    let file = "{endpoint: 'http://c', headers: {k: own}}";
    let from_file = metrics(file, &variables).unwrap().destination;
    assert_eq!(from_file.url.as_str(), "http://c/v1/metrics");
    assert_eq!(from_file.headers.len(), 2);

    assert_eq!(metrics("", &[("ENDPOINT", "")]), None);
    assert_eq!(metrics(FILE, &[("OTEL_SDK_DISABLED", "TRUE")]), None);
}

#[test]
fn each_signal_has_its_own_url() {
    let urls = |yaml: &str| {
        [Signal::Metrics, Signal::Profiles].map(|signal| {
            let (push, _) = resolve(signal, yaml, &[]);
            push.map_or(String::new(), |push| push.destination.url.into())
        })
    };
    assert_eq!(urls("endpoint: http://c"), ["http://c/v1/metrics", ""]);
    assert_eq!(
        urls("{endpoint: 'http://c/otlp/v1/metrics', profiles: true}"),
        [
            "http://c/otlp/v1/metrics",
            "http://c/otlp/v1development/profiles"
        ]
    );
    assert_eq!(
        urls("{metrics_endpoint: 'http://c/in?k=1', endpoint: 'http://d', profiles: true}"),
        ["http://c/in?k=1", "http://d/v1development/profiles"]
    );
    assert_eq!(
        urls("{profiles_endpoint: 'http://c/in', profiles: true}"),
        ["", "http://c/in"]
    );
    let (_, warning) = resolve(
        Signal::Metrics,
        "{endpoint: 'http://c/x', protocol: grpc}",
        &[],
    );
    assert!(warning.contains("path"), "{warning}");
}

#[test]
fn a_value_that_cannot_be_used_gives_a_warning_without_secrets_and_the_default() {
    for variable in [
        ("TIMEOUT", "0"),
        ("TIMEOUT", "-1"),
        ("COMPRESSION", "zstd"),
        ("PROTOCOL", "http/json"),
        ("METRICS_TEMPORALITY_PREFERENCE", "sometimes"),
        ("METRICS_DEFAULT_HISTOGRAM_AGGREGATION", "summary"),
        ("HEADERS", "hunter2"),
        ("HEADERS", "a b=hunter2"),
        ("HEADERS", "a=hunter2%0Ab"),
        ("CLIENT_KEY", "a.key"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "1m"),
        ("OTEL_METRICS_EXPORTER", "zipkin"),
        ("OTEL_RESOURCE_ATTRIBUTES", "a=b,c"),
    ] {
        let (push, warning) = resolve(Signal::Metrics, FILE, &[variable]);
        assert_eq!(push, metrics(FILE, &[]), "{variable:?}");
        assert!(warning.contains(variable.0), "{variable:?}: {warning}");
        assert!(!warning.contains("hunter2"), "{warning}");
    }
    let (push, warning) = resolve(Signal::Metrics, "", &[("ENDPOINT", "hunter2@c:4318")]);
    assert_eq!(push, None);
    assert!(warning.contains("ENDPOINT") && !warning.contains("hunter2"));
}

#[test]
fn metrics_are_pushed_only_if_otlp_is_among_the_exporters() {
    for (exporters, is_pushed) in [
        ("prometheus", false),
        ("none", false),
        ("console,zipkin", false),
        ("Prometheus, OTLP", true),
    ] {
        let variables = [("OTEL_METRICS_EXPORTER", exporters)];
        assert_eq!(
            metrics(FILE, &variables).is_some(),
            is_pushed,
            "{exporters}"
        );
        assert!(resolve(Signal::Profiles, FILE, &variables).0.is_some());
    }
}

#[test]
fn resource_attributes_are_decoded_and_the_services_name_is_not() {
    let variables = [
        ("OTEL_RESOURCE_ATTRIBUTES", "team=a%2Cb, service.name=x"),
        ("OTEL_SERVICE_NAME", "100%25"),
    ];
    let resource = metrics(FILE, &variables).unwrap().resource;
    assert_eq!(resource["team"], "a,b");
    assert_eq!(resource["service.name"], "100%25");
}
