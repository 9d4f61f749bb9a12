//! The `pyroscope` section: the settings of the push of profiles to Pyroscope.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::destination::DEFAULT_TIMEOUT;
use super::read::{entries, or_default};
use super::{ClientTls, Compression, Destination, Endpoint, Protocol, Secret, Span};

const PUSH_PATH: &str = "/push.v1.PusherService/Push";
const TENANT_HEADER: &str = "x-scope-orgid";

/// Off unless an endpoint is set.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pyroscope {
    /// The server's base URL, such as `http://pyroscope:4040`.
    pub endpoint: Option<Endpoint>,
    /// Sent as `X-Scope-OrgID`, for a server with several tenants.
    pub tenant: Option<String>,
    /// The limit for one request.
    pub timeout: Option<Span>,
    /// Take secret values from the environment, as `${NAME}`, or use `header_files`.
    #[serde(deserialize_with = "entries")]
    pub headers: BTreeMap<String, Secret>,
    /// Headers whose values are in files, which are read at each push.
    #[serde(deserialize_with = "entries")]
    pub header_files: BTreeMap<String, PathBuf>,
    #[serde(deserialize_with = "or_default")]
    pub tls: ClientTls,
}

impl Pyroscope {
    /// `None` if the push is off.
    pub fn destination(&self) -> Result<Option<Destination>, String> {
        let Some(endpoint) = &self.endpoint else {
            return Ok(None);
        };
        if self.tls.has_half_an_identity() {
            return Err(format!("pyroscope.tls: {}", ClientTls::HALF_AN_IDENTITY));
        }
        let mut headers = self.headers.clone();
        if let Some(tenant) = &self.tenant {
            let mut names = self.headers.keys().chain(self.header_files.keys());
            if names.any(|name| name.eq_ignore_ascii_case(TENANT_HEADER)) {
                return Err("pyroscope: give `tenant` or its header, but not both".into());
            }
            headers.insert(TENANT_HEADER.into(), Secret(tenant.clone()));
        }
        Ok(Some(Destination {
            url: endpoint.joined(PUSH_PATH),
            protocol: Protocol::Http,
            content_type: "application/proto",
            // Each profile in a request is gzipped already.
            compression: Compression::None,
            timeout: self.timeout.map_or(DEFAULT_TIMEOUT, |span| span.0),
            headers,
            header_files: self.header_files.clone(),
            tls: self.tls.clone(),
        }))
    }
}
