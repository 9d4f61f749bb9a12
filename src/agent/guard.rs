//! TLS, client certificates and basic auth, as the web config file sets them.

use std::collections::{BTreeMap, HashMap};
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
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig, SupportedProtocolVersion, version};
use tokio::sync::Semaphore;

use crate::config::{ClientAuth, Secret, ServerTls, TlsVersion, Web};
use crate::model::Set;

/// How many credentials are remembered as having passed.
const MAX_ADMITTED: usize = 128;

pub struct Guard {
    pub tls: Option<Arc<ServerConfig>>,
    pub needs_certificate: bool,
    pub headers: HeaderMap,
    /// The files that it was made from.
    pub files: Vec<PathBuf>,
    users: BTreeMap<String, Secret>,
    /// Credentials that have passed, since bcrypt is slow by design.
    admitted: Mutex<Set<BasicCredentials>>,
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

fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    let pem = std::fs::read(path).with_context(|| path.display().to_string())?;
    PrivateKeyDer::from_pem_slice(&pem)
        .map_err(|_| anyhow!("{} holds no PEM private key", path.display()))
}

fn protocol_versions(tls: &ServerTls) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let min = tls.min_version.unwrap_or(TlsVersion::Tls12);
    let max = tls.max_version.unwrap_or(TlsVersion::Tls13);
    let mut versions = Vec::new();
    if (min..=max).contains(&TlsVersion::Tls12) {
        versions.push(&version::TLS12);
    }
    if (min..=max).contains(&TlsVersion::Tls13) {
        versions.push(&version::TLS13);
    }
    ensure!(!versions.is_empty(), "min_version is above max_version");
    Ok(versions)
}

fn client_verifier(tls: &ServerTls) -> Result<Arc<dyn ClientCertVerifier>> {
    let Some(path) = &tls.client_ca_file else {
        return Ok(WebPkiClientVerifier::no_client_auth());
    };
    let mut roots = RootCertStore::empty();
    for certificate in certificates(path)? {
        roots.add(certificate)?;
    }
    // The kubelet's probes have no certificate, so one is demanded by the routes and not by the handshake.
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography().into());
    Ok(verifier.allow_unauthenticated().build()?)
}

fn server_config(tls: &ServerTls) -> Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(cryptography().into())
        .with_protocol_versions(&protocol_versions(tls)?)?
        .with_client_cert_verifier(client_verifier(tls)?);
    let key = private_key(&tls.key_file)?;
    Ok(builder.with_single_cert(certificates(&tls.cert_file)?, key)?)
}

#[derive(PartialEq, Eq, Hash)]
struct BasicCredentials {
    user: Vec<u8>,
    password: Vec<u8>,
}

impl BasicCredentials {
    fn parse(authorization: &str) -> Option<Self> {
        let (scheme, encoded) = authorization.split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return None;
        }
        let decoded = base64::prelude::BASE64_STANDARD
            .decode(encoded.trim())
            .ok()?;
        let colon = decoded.iter().position(|byte| *byte == b':')?;
        Some(Self {
            user: decoded[..colon].to_vec(),
            password: decoded[colon + 1..].to_vec(),
        })
    }
}

impl Guard {
    fn new(web: Web, files: Vec<PathBuf>) -> Result<Self> {
        for (user, hash) in &web.basic_auth_users {
            ensure!(
                hash.0.parse::<bcrypt::HashParts>().is_ok(),
                "basic_auth_users: the password of {user:?} must be a bcrypt hash"
            );
        }
        let headers: HashMap<_, _> = web.http_server_config.headers.into_iter().collect();
        let mut guard = Self {
            tls: None,
            needs_certificate: false,
            headers: HeaderMap::try_from(&headers).context("http_server_config.headers")?,
            files,
            users: web.basic_auth_users,
            admitted: Mutex::default(),
            checking: Arc::new(Semaphore::new(1)),
        };
        if let Some(tls) = web.tls_server_config {
            guard.tls = Some(Arc::new(server_config(&tls).context("tls_server_config")?));
            guard.needs_certificate = tls.client_auth_type == ClientAuth::Required;
            guard.files.extend([tls.cert_file, tls.key_file]);
            guard.files.extend(tls.client_ca_file);
        }
        Ok(guard)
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
        let Some(credentials) = BasicCredentials::parse(authorization) else {
            return false;
        };
        if self.admitted.lock().contains(&credentials) {
            return true;
        }
        // An unknown name takes as long as a wrong password, so the time does not tell which names exist.
        let users_hash = self.users.get(&*String::from_utf8_lossy(&credentials.user));
        let matches = self
            .verify(&credentials.password, users_hash.unwrap_or(any_hash))
            .await;
        if users_hash.is_none() || !matches {
            return false;
        }
        let mut admitted = self.admitted.lock();
        if admitted.len() < MAX_ADMITTED {
            admitted.insert(credentials);
        }
        true
    }

    async fn verify(&self, password: &[u8], hash: &Secret) -> bool {
        let Ok(permit) = self.checking.clone().acquire_owned().await else {
            return false;
        };
        let password = password.to_vec();
        let hash = hash.clone();
        let check = tokio::task::spawn_blocking(move || {
            // The check goes on if its client hangs up, so it holds the permit itself.
            let _permit = permit;
            bcrypt::verify(password, &hash.0).unwrap_or(false)
        });
        check.await.unwrap_or(false)
    }
}
