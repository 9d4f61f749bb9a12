//! Asks an agent for one of its routes.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use reqwest::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BODY: usize = 64 << 20;
const MAX_MESSAGE: usize = 400;

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
}

/// A URL without its name and password, for messages.
pub fn shown(url: &Url) -> Url {
    let mut shown = url.clone();
    let _ = shown.set_username("");
    let _ = shown.set_password(None);
    shown
}

/// The body of an answer, or an error with the reason that it gives.
pub fn accepted(status: reqwest::StatusCode, body: Vec<u8>) -> Result<Vec<u8>> {
    if !status.is_success() {
        let message = String::from_utf8_lossy(&body[..body.len().min(MAX_MESSAGE)]);
        bail!("{status}: {}", message.trim());
    }
    Ok(body)
}

pub async fn get(url: Url, timeout: Duration) -> Result<Vec<u8>> {
    let plain = |error: reqwest::Error| {
        let error = anyhow::Error::from(error.without_url());
        anyhow!("{}", error.root_cause())
    };
    let mut client = reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .timeout(timeout);
    if url.scheme() == "http" {
        // A machine may have no certificates at all.
        client = client.tls_certs_only([]);
    }
    let mut response = client.build()?.get(url).send().await.map_err(plain)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(plain)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY {
            bail!(
                "the answer is larger than the limit of {} MiB",
                MAX_BODY >> 20
            );
        }
    }
    accepted(response.status(), body)
}
