//! The file that `--web.config.file` names, in the format that Prometheus exporters share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::value::{choice, section};
use super::{Secret, parse_yaml, read_text};

choice!(#[derive(Default)] ClientAuth {
    #[default]
    None = "NoClientCert",
    IfGiven = "VerifyClientCertIfGiven",
    Required = "RequireAndVerifyClientCert",
});
choice!(#[derive(PartialOrd)] TlsVersion { Tls12 = "TLS12", Tls13 = "TLS13" });

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Web {
    pub tls_server_config: Option<ServerTls>,
    #[serde(deserialize_with = "section")]
    pub http_server_config: HttpServer,
    /// Names, with bcrypt hashes of their passwords.
    #[serde(deserialize_with = "section")]
    pub basic_auth_users: BTreeMap<String, Secret>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    #[serde(default)]
    pub client_auth_type: ClientAuth,
    pub client_ca_file: Option<PathBuf>,
    pub min_version: Option<TlsVersion>,
    pub max_version: Option<TlsVersion>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpServer {
    /// Accepted, so that other exporters' files open. The agent speaks HTTP/1.1.
    pub http2: bool,
    /// Added to every response.
    #[serde(deserialize_with = "section")]
    pub headers: BTreeMap<String, String>,
}

impl Web {
    /// Paths in the file are relative to its folder.
    pub fn load(path: &Path) -> Result<Self, String> {
        let mut web: Self = read_text(path).and_then(|text| parse_yaml(&text))?;
        if let Some(tls) = &mut web.tls_server_config {
            let folder = path.parent().unwrap_or(Path::new(""));
            [&mut tls.cert_file, &mut tls.key_file]
                .into_iter()
                .chain(&mut tls.client_ca_file)
                .for_each(|file| *file = folder.join(&file));
            if tls.client_ca_file.is_some() == (tls.client_auth_type == ClientAuth::None) {
                return Err(
                    "tls_server_config: client_ca_file and a client_auth_type that verifies need each other".into()
                );
            }
        }
        Ok(web)
    }
}
