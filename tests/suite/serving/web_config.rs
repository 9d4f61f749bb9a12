//! Web config files as they are written for other exporters.

use super::certificates;
use crate::NOTHING;
use crate::support::*;

fn guarded_by(web_config: &str) -> Agent {
    Launch {
        config: NOTHING,
        arguments: &["--web.config.file", web_config],
        ..Launch::default()
    }
    .start()
}

/// `000` if the handshake fails.
fn status(url: &str, options: &str) -> String {
    shell(&format!(
        "curl -s --noproxy '*' -o /dev/null -w '%{{http_code}}' {options} {url} || :"
    ))
}

#[test]
fn inline_certificates_suites_curves_and_allowed_names_are_obeyed() {
    need!("openssl", "curl");
    let folder = folder();
    let file = certificates(folder.path());
    let inline = |name| {
        std::fs::read_to_string(file(name))
            .unwrap()
            .replace('\n', "\n    ")
    };
    let web = |auth: &str, name: &str| {
        let text = format!(
            "tls_server_config:
  cert: |
    {}
  key: |
    {}
  client_ca: |
    {}
  client_auth_type: {auth}
  client_allowed_sans: [{name}]
  min_version: TLS10
  prefer_server_cipher_suites: true
  cipher_suites: [TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, TLS_ECDHE_RSA_WITH_AES_128_CBC_SHA]
  curve_preferences: [CurveP521, CurveP256]
",
            inline("server.crt"),
            inline("server.key"),
            inline("ca.crt")
        );
        write(file("web.yaml"), text)
    };
    let agent = guarded_by(&web("RequireAndVerifyClientCert", "127.0.0.1"));
    let url = format!("https://{}/metrics", agent.address());
    let trust = format!("--cacert {}", file("ca.crt"));
    let client = format!(
        "{trust} --cert {} --key {}",
        file("client.crt"),
        file("client.key")
    );
    for (options, expected) in [
        ("", "200"),
        (
            "--tls-max 1.2 --ciphers ECDHE-ECDSA-AES256-GCM-SHA384",
            "200",
        ),
        (
            "--tls-max 1.2 --ciphers ECDHE-ECDSA-AES128-GCM-SHA256",
            "000",
        ),
        ("--curves X25519", "000"),
    ] {
        assert_eq!(
            status(&url, &format!("{client} {options}")),
            expected,
            "{options}"
        );
    }
    web("RequireAndVerifyClientCert", "prometheus.example");
    until("the other name", || status(&url, &client) == "403");
    web("RequireAnyClientCert", "127.0.0.1");
    until("any certificate", || status(&url, &client) == "200");
    assert_eq!(status(&url, &trust), "403");
}

#[test]
fn the_rate_limit_spares_the_probes_and_a_blank_header_sets_nothing() {
    let folder = folder();
    let text = "rate_limit: {interval: 1h, burst: 2}\nhttp_server_config: {headers: {Content-Security-Policy: ' '}}";
    let agent = guarded_by(&write(folder.path().join("web.yaml"), text));
    let policy = agent.get("/", &[]).headers["content-security-policy"].clone();
    assert!(policy.to_str().unwrap().contains("default-src"));
    let statuses = ["/metrics", "/metrics", "/healthz"].map(|path| agent.get(path, &[]).status);
    assert_eq!(statuses, [200, 429, 200]);
}

#[test]
fn a_password_changes_while_the_config_is_refused_and_the_other_way_round() {
    need!("curl");
    let folder = folder();
    let file = folder.path().join("web.yaml");
    let users = |password| {
        format!(
            "basic_auth_users: {{me: '{}'}}",
            bcrypt::hash(password, 4).unwrap()
        )
    };
    let agent = guarded_by(&write(&file, users("old")));
    let url = format!("{}/metrics", agent.url);
    let config = agent.folder.path().join("config.yaml");
    write(&config, "intervall: 1s");
    until("the refusal", || agent.log().contains("intervall"));
    write(&file, users("new"));
    until("the new password", || status(&url, "-u me:new") == "200");
    assert_eq!(status(&url, "-u me:old"), "401");

    write(&file, "basic_auth_users: {me: plain}");
    write(&config, format!("{NOTHING}node: renamed"));
    until("the new config", || {
        let metrics = Metrics::parse(&shell(&format!("curl -s --noproxy '*' -u me:new {url}")));
        metrics
            .all("config_last_reload_successful", &[("node", "renamed")])
            .iter()
            .any(|one| one.value == 0.0)
    });
}
