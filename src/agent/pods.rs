//! Lists and watches this node's pods on the API server. It asks for their metadata only, never their specs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::board::Board;
use super::transport::{Credentials, root_cause};
use crate::config::Kubernetes;
use crate::identity::{Directory, Pairs, PodMetadata};
use crate::model::{Map, Problem, State};

const WATCH_SECONDS: u64 = 300;
const MAX_BYTES: usize = 64 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: PodMetadata,
    /// Those of a list.
    items: Option<Vec<Object>>,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

pub struct Pods {
    pub settings: Kubernetes,
    pub node: String,
    pub directory: Arc<Directory>,
    pub board: Arc<Board>,
}

impl Pods {
    fn url(&self) -> Result<reqwest::Url> {
        let base = match &self.settings.api_server {
            Some(endpoint) => endpoint.0.clone(),
            None => {
                let variable = |name| {
                    std::env::var(name).with_context(|| {
                        format!("{name} is not set, and nor is kubernetes.api_server")
                    })
                };
                let (host, port) = (
                    variable("KUBERNETES_SERVICE_HOST")?,
                    variable("KUBERNETES_SERVICE_PORT")?,
                );
                if host.contains(':') {
                    format!("https://[{host}]:{port}")
                } else {
                    format!("https://{host}:{port}")
                }
                .parse()?
            }
        };
        Ok(base.join("api/v1/pods")?)
    }

    /// The token is read for each request, since the kubelet rotates it.
    async fn get(&self, kind: &str, query: &[(&str, &str)]) -> Result<reqwest::Response> {
        let mut url = self.url()?;
        url.query_pairs_mut()
            .append_pair("fieldSelector", &format!("spec.nodeName={}", self.node))
            .extend_pairs(query);
        let file = |name| {
            std::fs::read_to_string(self.settings.credentials.join(name))
                .with_context(|| self.settings.credentials.join(name).display().to_string())
        };
        let credentials = Credentials::trusting(
            (url.scheme() == "https")
                .then(|| file("ca.crt"))
                .transpose()?
                .map(String::into_bytes),
        );
        let client = credentials
            .http_client(&url)?
            .no_proxy()
            .connect_timeout(Duration::from_secs(10))
            .timeout(Duration::from_secs(WATCH_SECONDS + 30))
            .build()?;
        let request = client.get(url).bearer_auth(file("token")?.trim()).header(
            "accept",
            format!("application/json;as={kind};g=meta.k8s.io;v=v1"),
        );
        let response = request
            .send()
            .await
            .map_err(|error| anyhow::Error::msg(root_cause(&error.without_url())))?;
        ensure!(
            response.status().is_success(),
            "the API server answered {}",
            response.status()
        );
        Ok(response)
    }

    fn note(&self, problem: Option<Problem>) {
        self.board.notes.lock().set_service(
            "kubernetes",
            "workloads and pod labels from the API server".into(),
            problem,
        );
    }

    /// One list, and one watch until the server ends it.
    async fn follow(&self) -> Result<()> {
        let entry = |pod: &PodMetadata| {
            (
                pod.cgroup_uid().to_owned(),
                pod.labels(&self.settings.pod_labels),
            )
        };
        // Version 0 lets the server answer from its cache, which a fleet's worth of agents needs.
        let (mut response, mut bytes) = (
            self.get("PartialObjectMetadataList", &[("resourceVersion", "0")])
                .await?,
            Vec::new(),
        );
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(reqwest::Error::without_url)?
        {
            ensure!(
                bytes.len() < MAX_BYTES,
                "the list of pods is larger than 64 MiB"
            );
            bytes.extend(chunk);
        }
        let list: Object = serde_json::from_slice(&std::mem::take(&mut bytes))?;
        let mut pods: Map<String, Pairs> = list
            .items
            .into_iter()
            .flatten()
            .map(|pod| entry(&pod.metadata))
            .collect();
        self.directory.set_pods(&pods);
        let query = [
            ("watch", "1"),
            ("resourceVersion", &list.metadata.resource_version),
            ("timeoutSeconds", &WATCH_SECONDS.to_string()),
        ];
        let mut response = self.get("PartialObjectMetadata", &query).await?;
        self.note(None);
        while let Some(chunk) = response
            .chunk()
            .await
            .map_err(reqwest::Error::without_url)?
        {
            ensure!(bytes.len() < MAX_BYTES, "a pod is larger than 64 MiB");
            bytes.extend(&chunk);
            let whole = chunk
                .iter()
                .rposition(|byte| *byte == b'\n')
                .map_or(0, |end| bytes.len() - chunk.len() + end + 1);
            for event in serde_json::Deserializer::from_slice(bytes.drain(..whole).as_slice())
                .into_iter::<Event>()
            {
                let Event { r#type, object } = event?;
                match r#type.as_str() {
                    "ADDED" | "MODIFIED" => pods.extend([entry(&object.metadata)]),
                    "DELETED" => _ = pods.remove(object.metadata.cgroup_uid()),
                    "BOOKMARK" => {}
                    _ => bail!("the API server ended the watch with an error"),
                }
            }
            self.directory.set_pods(&pods);
        }
        Ok(())
    }

    pub async fn run(self) {
        let mut rest = Duration::from_secs(1);
        loop {
            rest = match self.follow().await {
                Ok(()) => Duration::from_secs(1),
                Err(error) => {
                    let remedy = "let the service account list and watch pods, or set kubernetes.api to false";
                    self.note(Some(Problem::new(
                        State::Failed,
                        format!("{error:#}"),
                        remedy,
                    )));
                    (2 * rest).min(Duration::from_secs(60))
                }
            };
            tokio::time::sleep(rest.mul_f64(0.5 + fastrand::f64())).await;
        }
    }
}
