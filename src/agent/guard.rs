//! Who is let in, as the web config file says: by a client certificate, a password and a rate of requests.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use axum::http::HeaderMap;
use base64::Engine;
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::sync::{Semaphore, watch};

use super::server_tls::server_config;
use crate::config::{RateLimit, Secret, Web};
use crate::model::Set;

/// How many credentials are remembered as having passed.
const MAX_ADMITTED: usize = 128;

pub struct Guard {
    pub tls: Option<Arc<ServerConfig>>,
    pub needs_certificate: bool,
    allowed_names: Option<Vec<String>>,
    requests: Mutex<TokenBucket>,
    pub headers: HeaderMap,
    /// The files that it was made from.
    pub files: Vec<PathBuf>,
    users: BTreeMap<String, Secret>,
    /// Credentials that have passed, since bcrypt is slow by design.
    admitted: Mutex<Set<BasicCredentials>>,
    /// One check at a time, so that wrong passwords cannot take more than a core.
    checking: Arc<Semaphore>,
}

pub type GuardWatch = watch::Receiver<Arc<Guard>>;

/// A token for each request that may still be made at once.
struct TokenBucket {
    limit: RateLimit,
    tokens: f64,
    filled: Instant,
}

impl TokenBucket {
    fn full(limit: RateLimit) -> Self {
        Self {
            limit,
            tokens: limit.burst.into(),
            filled: Instant::now(),
        }
    }

    fn take(&mut self) -> bool {
        if self.limit.interval.is_zero() {
            return true;
        }
        let now = Instant::now();
        let earned = (now - self.filled).div_duration_f64(self.limit.interval);
        self.tokens = (self.tokens + earned).min(self.limit.burst.into());
        self.filled = now;
        if self.tokens < 1.0 {
            return false;
        }
        self.tokens -= 1.0;
        true
    }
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
            allowed_names: None,
            requests: Mutex::new(TokenBucket::full(web.rate_limit)),
            headers: HeaderMap::try_from(&headers).context("http_server_config.headers")?,
            files,
            users: web.basic_auth_users,
            admitted: Mutex::default(),
            checking: Arc::new(Semaphore::new(1)),
        };
        if let Some(tls) = web.tls_server_config {
            guard.tls = Some(Arc::new(server_config(&tls).context("tls_server_config")?));
            guard.needs_certificate = tls.client_auth_type.needs_certificate();
            guard.allowed_names = tls.client_allowed_sans;
            let files = [tls.cert_file, tls.key_file, tls.client_ca_file];
            guard.files.extend(files.into_iter().flatten());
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

    /// Counts a request, and says whether it is within the rate limit.
    pub fn has_room_for_request(&self) -> bool {
        self.requests.lock().take()
    }

    /// Whether a client's certificate with these alternative names lets it in.
    pub fn admits_names(&self, names: &[String]) -> bool {
        let allowed = self.allowed_names.as_ref();
        allowed.is_none_or(|allowed| names.iter().any(|name| allowed.contains(name)))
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
