//! The certificates with which the agent connects to a collector or the API server.

use std::error::Error;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use tonic::transport::ClientTlsConfig;

use crate::config::ClientTls;

pub const USER_AGENT: &str = concat!("pmuscope/", env!("CARGO_PKG_VERSION"));

/// The innermost cause of a failed connection, which names no URL.
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    let cause = error.to_string();
    // What `openssl req -x509` makes by default. The TLS library has no public type for this refusal.
    if cause.contains("CaUsedAsEndEntity") {
        return "the server's certificate is that of an authority: issue it one with basicConstraints=CA:FALSE".into();
    }
    cause
}

/// A client certificate and its key, as PEM text.
#[derive(Clone, PartialEq)]
struct Identity {
    certificate: Vec<u8>,
    key: Vec<u8>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Credentials {
    /// PEM text of the authorities that are trusted instead of the system's.
    pub authority: Option<Vec<u8>>,
    identity: Option<Identity>,
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| path.display().to_string())
}

impl Credentials {
    pub fn read(files: &ClientTls) -> Result<Self> {
        let mut credentials = Self::default();
        if let Some(authority) = &files.ca_file {
            credentials.authority = Some(read_file(authority)?);
        }
        if let (Some(certificate), Some(key)) = (&files.cert_file, &files.key_file) {
            credentials.identity = Some(Identity {
                certificate: read_file(certificate)?,
                key: read_file(key)?,
            });
        }
        Ok(credentials)
    }

    /// Redirects are not followed, since they would take the headers elsewhere.
    pub fn http_client(&self, url: &reqwest::Url) -> Result<reqwest::ClientBuilder> {
        let mut client = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .redirect(reqwest::redirect::Policy::none());
        if let Some(authority) = &self.authority {
            let roots = reqwest::Certificate::from_pem_bundle(authority)?;
            ensure!(!roots.is_empty(), "the CA file holds no PEM certificate");
            client = client.tls_certs_only(roots);
        } else if url.scheme() == "http" {
            // Plain HTTP must work where the system has no authorities to load.
            client = client.tls_certs_only([]);
        }
        if let Some(Identity { certificate, key }) = &self.identity {
            let pem = [certificate, &b"\n"[..], key].concat();
            let identity = reqwest::Identity::from_pem(&pem)
                .map_err(|_| anyhow!("the client certificate or key is not PEM"))?;
            client = client.identity(identity);
        }
        Ok(client)
    }

    pub fn grpc_tls(&self) -> ClientTlsConfig {
        let mut tls = ClientTlsConfig::new();
        tls = match &self.authority {
            Some(pem) => tls.ca_certificate(tonic::transport::Certificate::from_pem(pem)),
            None => tls.with_native_roots(),
        };
        if let Some(Identity { certificate, key }) = &self.identity {
            tls = tls.identity(tonic::transport::Identity::from_pem(certificate, key));
        }
        tls
    }
}
