//! The file that `--web.config.file` names, in the format that Prometheus exporters share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, de};

use super::read::{choice, entries, or_default};
use super::{Secret, log_warnings, parse_yaml, quotes, read_text};

choice!(#[derive(Default)] ClientAuth {
    #[default]
    None = "NoClientCert",
    IfGiven = "VerifyClientCertIfGiven",
    Required = "RequireAndVerifyClientCert",
});
choice!(#[derive(PartialOrd)] TlsVersion { Tls12 = "TLS12", Tls13 = "TLS13" });

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Web {
    pub tls_server_config: Option<ServerTls>,
    #[serde(deserialize_with = "or_default")]
    pub http_server_config: HttpServer,
    /// Names, with bcrypt hashes of their passwords.
    #[serde(deserialize_with = "passwords")]
    pub basic_auth_users: BTreeMap<String, Secret>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    #[serde(default, deserialize_with = "or_default")]
    pub client_auth_type: ClientAuth,
    pub client_ca_file: Option<PathBuf>,
    pub min_version: Option<TlsVersion>,
    pub max_version: Option<TlsVersion>,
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
    /// Makes relative paths start from a folder.
    fn resolve_paths(&mut self, folder: &Path) {
        self.cert_file = folder.join(&self.cert_file);
        self.key_file = folder.join(&self.key_file);
        if let Some(file) = &mut self.client_ca_file {
            *file = folder.join(&file);
        }
    }

    fn validate(&self) -> Result<(), String> {
        let verifies_clients = self.client_auth_type != ClientAuth::None;
        if self.client_ca_file.is_some() != verifies_clients {
            let reason = "client_ca_file and a client_auth_type that verifies need each other";
            return Err(format!("tls_server_config: {reason}"));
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
        let web: Self = parse_yaml(&quotes::unquote(text, warnings)?)?;
        if let Some(tls) = &web.tls_server_config {
            tls.validate()?;
        }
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
http_server_config: {http2: "true", headers: {x: "0", y: ""}}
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
