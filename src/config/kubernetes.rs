//! Where the names of pods come from.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::read::{or_default, section_defaults};
use super::{Endpoint, OneOrMany};

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Kubernetes {
    /// The kubelet's links to container logs, which name namespace, pod and container. No log is read.
    #[serde(deserialize_with = "default_of::log_links")]
    pub log_links: PathBuf,
    /// Ask the API server about this node's pods, for `workload`, `revision` and `pod_labels`.
    #[serde(deserialize_with = "or_default")]
    pub api: bool,
    /// The Node object whose pods are asked for. The default is `$NODE_NAME`, else `node`.
    pub node: Option<String>,
    /// The default is the address that every pod is given.
    pub api_server: Option<Endpoint>,
    /// The folder with the service account's `token` and `ca.crt`.
    #[serde(deserialize_with = "default_of::credentials")]
    pub credentials: PathBuf,
    /// Pod labels to publish, as `label_<name>`.
    pub pod_labels: OneOrMany<String>,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            log_links: "/var/log/containers".into(),
            api: false,
            node: None,
            api_server: None,
            credentials: "/var/run/secrets/kubernetes.io/serviceaccount".into(),
            pod_labels: OneOrMany::default(),
        }
    }
}

section_defaults!(mod default_of for Kubernetes {
    log_links: PathBuf,
    credentials: PathBuf,
});
