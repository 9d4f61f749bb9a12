//! The file that `--web.config.file` names, in the format that Prometheus exporters share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};

use super::read::{choice, entries, from_text, or_default};
use super::{OneOrMany, Secret, log_warnings, parse_yaml, quotes, read_text};

choice!(#[derive(Default)] ClientAuth {
    #[default]
    None = "NoClientCert",
    Requested = "RequestClientCert",
    Any = "RequireAnyClientCert",
    AnyByOldName = "RequireClientCert",
    IfGiven = "VerifyClientCertIfGiven",
    Required = "RequireAndVerifyClientCert",
});
choice!(#[derive(PartialOrd)] TlsVersion {
    Tls10 = "TLS10",
    Tls11 = "TLS11",
    Tls12 = "TLS12",
    Tls13 = "TLS13",
});
choice!(Curve { P256 = "CurveP256", P384 = "CurveP384", P521 = "CurveP521", X25519 = "X25519" });

impl ClientAuth {
    pub fn needs_certificate(self) -> bool {
        matches!(self, Self::Any | Self::AnyByOldName | Self::Required)
    }

    pub fn verifies(self) -> bool {
        matches!(self, Self::IfGiven | Self::Required)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Web {
    pub tls_server_config: Option<ServerTls>,
    #[serde(deserialize_with = "or_default")]
    pub http_server_config: HttpServer,
    /// Names, with bcrypt hashes of their passwords.
    #[serde(deserialize_with = "passwords")]
    pub basic_auth_users: BTreeMap<String, Secret>,
    #[serde(deserialize_with = "or_default")]
    pub rate_limit: RateLimit,
}

/// `burst` requests at once, and then one in each `interval`. With an interval of zero there is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimit {
    #[serde(deserialize_with = "duration_or_zero")]
    pub interval: Duration,
    #[serde(deserialize_with = "or_default")]
    pub burst: u32,
}

fn duration_or_zero<'de, D: Deserializer<'de>>(yaml: D) -> Result<Duration, D::Error> {
    #[derive(Deserialize)]
    struct Written(#[serde(deserialize_with = "from_text")] humantime::Duration);
    let written = Option::<Written>::deserialize(yaml)?;
    Ok(written.map_or(Duration::ZERO, |written| written.0.into()))
}

/// Where a certificate or a key is.
#[derive(Clone, Copy)]
pub enum Pem<'a> {
    File(&'a Path),
    Inline { key: &'static str, text: &'a str },
}

impl<'a> Pem<'a> {
    /// As in other exporters, the file wins.
    fn of(key: &'static str, file: &'a Option<PathBuf>, text: &'a Option<Secret>) -> Option<Self> {
        match (file, text) {
            (Some(file), _) => Some(Self::File(file)),
            (None, Some(Secret(text))) => Some(Self::Inline { key, text }),
            (None, None) => None,
        }
    }
}

impl std::fmt::Display for Pem<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(f),
            Self::Inline { key, .. } => f.write_str(key),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ServerTls {
    cert: Option<Secret>,
    pub cert_file: Option<PathBuf>,
    key: Option<Secret>,
    pub key_file: Option<PathBuf>,
    client_ca: Option<Secret>,
    pub client_ca_file: Option<PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub client_auth_type: ClientAuth,
    /// A client's certificate must have one of these alternative names. With `[]`, none can.
    pub client_allowed_sans: Option<Vec<String>>,
    pub min_version: Option<TlsVersion>,
    pub max_version: Option<TlsVersion>,
    /// Those of TLS 1.2, by Go's names, which are IANA's.
    pub cipher_suites: OneOrMany<String>,
    pub curve_preferences: OneOrMany<Curve>,
    /// Accepted, and without effect, as in Go.
    prefer_server_cipher_suites: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpServer {
    /// Accepted, so that other exporters' files open. The agent speaks HTTP/1.1.
    #[serde(deserialize_with = "or_default")]
    pub http2: bool,
    /// Added to every response.
    #[serde(deserialize_with = "entries")]
    pub headers: BTreeMap<String, String>,
}

/// A user without a hash is refused. Were it left out like other empty values, the routes might be open to all.
fn passwords<'de, D: Deserializer<'de>>(yaml: D) -> Result<BTreeMap<String, Secret>, D::Error> {
    let written: BTreeMap<String, Option<Secret>> = or_default(yaml)?;
    let mut passwords = BTreeMap::new();
    for (user, hash) in written {
        // YAML reads `{user:hash}` as one name, so the error leaves the name out.
        let hash = hash.ok_or_else(|| de::Error::custom("each user needs a bcrypt hash"))?;
        passwords.insert(user, hash);
    }
    Ok(passwords)
}

impl ServerTls {
    pub fn certificate(&self) -> Result<Pem<'_>, &'static str> {
        Pem::of("cert", &self.cert_file, &self.cert).ok_or("cert_file or cert is missing")
    }

    pub fn private_key(&self) -> Result<Pem<'_>, &'static str> {
        Pem::of("key", &self.key_file, &self.key).ok_or("key_file or key is missing")
    }

    pub fn client_authority(&self) -> Option<Pem<'_>> {
        Pem::of("client_ca", &self.client_ca_file, &self.client_ca)
    }

    /// Makes relative paths start from a folder.
    fn resolve_paths(&mut self, folder: &Path) {
        let files = [
            &mut self.cert_file,
            &mut self.key_file,
            &mut self.client_ca_file,
        ];
        for file in files.into_iter().flatten() {
            *file = folder.join(&file);
        }
    }

    fn validate(&self) -> Result<(), &'static str> {
        self.certificate()?;
        self.private_key()?;
        let is_sound = match self.client_authority() {
            Some(_) => self.client_auth_type != ClientAuth::None,
            None => !self.client_auth_type.verifies(),
        };
        if !is_sound {
            return Err("client_ca_file and a client_auth_type that verifies need each other");
        }
        if self.client_allowed_sans.is_some() && !self.client_auth_type.needs_certificate() {
            return Err("client_allowed_sans needs client_auth_type: RequireAndVerifyClientCert");
        }
        Ok(())
    }
}

impl Web {
    /// Paths in the file are relative to its folder. It has no variables, since a bcrypt hash is full of `$`.
    pub fn load(path: &Path) -> Result<Self, String> {
        let mut warnings = Vec::new();
        let mut web = Self::parse(&read_text(path)?, &mut warnings)?;
        log_warnings(path, &warnings);
        if let Some(tls) = &mut web.tls_server_config {
            tls.resolve_paths(path.parent().unwrap_or(Path::new("")));
        }
        Ok(web)
    }

    fn parse(text: &str, warnings: &mut Vec<String>) -> Result<Self, String> {
        let mut web: Self = parse_yaml(&quotes::unquote(text, warnings)?)?;
        if let Some(tls) = &web.tls_server_config {
            tls.validate()
                .map_err(|reason| format!("tls_server_config: {reason}"))?;
        }
        if !web.rate_limit.interval.is_zero() && web.rate_limit.burst == 0 {
            return Err("rate_limit: without a burst of 1 or more, no request would pass".into());
        }
        let headers = &mut web.http_server_config.headers;
        headers.retain(|_, value| !value.trim().is_empty());
        Ok(web)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Web, String> {
        Web::parse(text, &mut Vec::new())
    }

    #[test]
    fn quotes_empty_values_and_a_closing_marker_change_nothing() {
        let tidy = "
tls_server_config: {cert_file: a, key_file: b}
http_server_config: {http2: true, headers: {x: 0}}
";
        let typed = r#"
tls_server_config:
  cert_file: "a"
  key_file: b
  client_auth_type: ""
  client_ca_file: ""
  min_version:
http_server_config: {http2: "true", headers: {x: "0", y: "", z: " "}}
basic_auth_users:
---
"#;
        assert_eq!(parse(typed), Ok(parse(tidy).unwrap()));
    }

    #[test]
    fn an_empty_value_never_turns_a_protection_off() {
        for (text, reason) in [
            ("basic_auth_users: {a: ''}", "needs a bcrypt hash"),
            ("basic_auth_users:\n  a:", "needs a bcrypt hash"),
            ("basic_auth_users: {a:hunter2}", "add a space"),
            ("basic_auth_users: ''", "basic_auth_users"),
            ("tls_server_config: ''", "tls_server_config"),
            ("rate_limit: {interval: 1s}", "burst"),
            (
                "tls_server_config: {cert: a, key: hunter2, client_allowed_sans: [a]}",
                "RequireAndVerifyClientCert",
            ),
            (
                "tls_server_config: {cert_file: '', key_file: ''}",
                "cert_file",
            ),
            (
                "tls_server_config: {cert_file: a, key_file: b, client_ca_file: c, client_auth_type: ''}",
                "need each other",
            ),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(reason), "{text}: {error}");
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
