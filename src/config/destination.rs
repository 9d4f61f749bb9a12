//! Where a push goes, and how it is let in.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use reqwest::Url;
use schemars::JsonSchema;
use serde::Deserialize;

use super::read::{choice, text_settings};

pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

choice!(Protocol { Http = "http/protobuf", Grpc = "grpc" });
choice!(Compression { None = "none", Gzip = "gzip" });

#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    /// The whole URL. With gRPC, its path is that of the method.
    pub url: Url,
    pub protocol: Protocol,
    /// That of a request over HTTP.
    pub content_type: &'static str,
    pub compression: Compression,
    pub timeout: Duration,
    pub headers: BTreeMap<String, Secret>,
    pub header_files: BTreeMap<String, PathBuf>,
    pub tls: ClientTls,
}

/// PEM files, which are read again when they change.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ClientTls {
    /// Trusted instead of the system's authorities.
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
}

impl ClientTls {
    pub(super) const HALF_AN_IDENTITY: &str = "cert_file and key_file need each other";

    pub(super) fn has_half_an_identity(&self) -> bool {
        self.cert_file.is_some() != self.key_file.is_some()
    }

    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let files = [&mut self.ca_file, &mut self.cert_file, &mut self.key_file];
        files.into_iter().flatten()
    }
}

/// Text that is never printed.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<secret>")
    }
}

impl FromStr for Secret {
    type Err = std::convert::Infallible;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(Self(text.to_owned()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint(pub Url);

impl Endpoint {
    /// The URL of a path below this one. If it ends in that path already, it is not added again.
    pub fn joined(&self, path: &str) -> Url {
        let mut url = self.0.clone();
        let base = self.0.path().trim_end_matches('/').trim_end_matches(path);
        url.set_path(&format!("{base}{path}"));
        url
    }
}

impl FromStr for Endpoint {
    type Err = &'static str;

    /// The error leaves the text out, since a URL may hold a password.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Url::parse(text.trim()) {
            Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(Self(url)),
            _ => Err(
                "must be a URL that starts with http:// or https://, such as http://127.0.0.1:4318",
            ),
        }
    }
}

text_settings!(Endpoint: {"type": "string"}, Secret: {"type": "string"});
