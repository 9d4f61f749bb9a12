//! TLS, client certificates and basic auth, as the web config file sets them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use axum::http::HeaderMap;
use base64::Engine;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, version};
use tokio::sync::Semaphore;

use crate::config::{ClientAuth, Secret, ServerTls, TlsVersion, Web};
use crate::model::Set;

const REMEMBERED: usize = 128;

pub struct Guard {
    pub tls: Option<Arc<ServerConfig>>,
    pub needs_certificate: bool,
    pub headers: HeaderMap,
    /// The files that it was made from.
    pub files: Vec<PathBuf>,
    users: BTreeMap<String, Secret>,
    /// Credentials that have passed, since bcrypt is slow by design.
    admitted: Mutex<Set<Vec<u8>>>,
    /// One check at a time, so that wrong passwords cannot take more than a core.
    checking: Arc<Semaphore>,
}

#[expect(
    deprecated,
    reason = "the provider with post-quantum key exchange is a far larger C build"
)]
pub fn cryptography() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect)
        .with_context(|| path.display().to_string())?;
    ensure!(
        !found.is_empty(),
        "{} holds no PEM certificate",
        path.display()
    );
    Ok(found)
}

fn server_config(tls: &ServerTls) -> Result<ServerConfig> {
    let allowed =
        tls.min_version.unwrap_or(TlsVersion::Tls12)..=tls.max_version.unwrap_or(TlsVersion::Tls13);
    let versions = [
        (TlsVersion::Tls12, &version::TLS12),
        (TlsVersion::Tls13, &version::TLS13),
    ];
    let versions: Vec<_> = versions
        .into_iter()
        .filter(|version| allowed.contains(&version.0))
        .map(|version| version.1)
        .collect();
    ensure!(!versions.is_empty(), "min_version is above max_version");
    let verifier = match &tls.client_ca_file {
        Some(path) => {
            let mut roots = RootCertStore::empty();
            certificates(path)?
                .into_iter()
                .try_for_each(|certificate| roots.add(certificate))?;
            // The kubelet's probes have no certificate, so one is demanded by the routes and not by the handshake.
            WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography().into())
                .allow_unauthenticated()
                .build()?
        }
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let key = std::fs::read(&tls.key_file).with_context(|| tls.key_file.display().to_string())?;
    let key = PrivateKeyDer::from_pem_slice(&key)
        .map_err(|_| anyhow!("{} holds no PEM private key", tls.key_file.display()))?;
    Ok(ServerConfig::builder_with_provider(cryptography().into())
        .with_protocol_versions(&versions)?
        .with_client_cert_verifier(verifier)
        .with_single_cert(certificates(&tls.cert_file)?, key)?)
}

impl Guard {
    fn new(web: Web, mut files: Vec<PathBuf>) -> Result<Self> {
        for (user, hash) in &web.basic_auth_users {
            ensure!(
                hash.0.parse::<bcrypt::HashParts>().is_ok(),
                "basic_auth_users: the password of {user:?} must be a bcrypt hash"
            );
        }
        let tls = web.tls_server_config.as_ref();
        files.extend(
            tls.iter()
                .flat_map(|tls| {
                    [&tls.cert_file, &tls.key_file]
                        .into_iter()
                        .chain(&tls.client_ca_file)
                })
                .cloned(),
        );
        let headers: std::collections::HashMap<_, _> =
            web.http_server_config.headers.into_iter().collect();
        Ok(Self {
            tls: tls
                .map(server_config)
                .transpose()
                .context("tls_server_config")?
                .map(Arc::new),
            needs_certificate: tls.is_some_and(|tls| tls.client_auth_type == ClientAuth::Required),
            headers: HeaderMap::try_from(&headers).context("http_server_config.headers")?,
            files,
            users: web.basic_auth_users,
            admitted: Mutex::default(),
            checking: Arc::new(Semaphore::new(1)),
        })
    }

    /// Without a file, everyone is let in.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else {
            return Self::new(Web::default(), Vec::new());
        };
        Web::load(path)
            .map_err(anyhow::Error::msg)
            .and_then(|web| Self::new(web, vec![path.into()]))
            .with_context(|| path.display().to_string())
    }

    /// Whether an `Authorization` header lets its sender in.
    pub async fn admits(&self, authorization: &str) -> bool {
        let Some(any_hash) = self.users.values().next() else {
            return true;
        };
        let encoded = authorization
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"));
        let Some(pair) = encoded
            .and_then(|(_, encoded)| base64::prelude::BASE64_STANDARD.decode(encoded.trim()).ok())
        else {
            return false;
        };
        let Some(colon) = pair.iter().position(|byte| *byte == b':') else {
            return false;
        };
        if self.admitted.lock().contains(&pair) {
            return true;
        }
        // An unknown name takes as long as a wrong password, so the time does not tell which names exist.
        let known = self.users.get(&*String::from_utf8_lossy(&pair[..colon]));
        let (hash, password, turn) = (
            known.unwrap_or(any_hash).0.clone(),
            pair[colon + 1..].to_vec(),
            self.checking.clone().acquire_owned().await,
        );
        let checked = tokio::task::spawn_blocking(move || {
            turn.is_ok() && bcrypt::verify(password, &hash).unwrap_or(false)
        })
        .await;
        let passed = known.is_some() && checked.unwrap_or(false);
        let mut admitted = self.admitted.lock();
        if passed && admitted.len() < REMEMBERED {
            admitted.insert(pair);
        }
        passed
    }
}
