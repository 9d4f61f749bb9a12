//! Lists and watches this node's pods on the API server. It asks for their metadata only, never their specs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::Bytes;
use reqwest::{Response, StatusCode};
use serde::Deserialize;

use super::credentials::{Credentials, root_cause};
use super::service::ServiceStatus;
use super::settings::{ActiveSettings, SettingsWatch};
use crate::config::{Endpoint, Kubernetes};
use crate::identity::{Directory, Pairs, PodMetadata};
use crate::model::{Map, Problem, State};

/// The server ends a watch after this time.
const WATCH_TIME: Duration = Duration::from_secs(300);
const REQUEST_TIMEOUT: Duration = WATCH_TIME.saturating_add(Duration::from_secs(30));
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 64 << 20;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Object {
    metadata: PodMetadata,
    /// Only a list has these.
    items: Option<Vec<Object>>,
    /// Only an error has this: an HTTP status.
    code: u16,
}

/// An answer of the API server that is no success.
#[derive(Debug)]
struct Refusal(StatusCode);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the API server answered {}", self.0)
    }
}

fn status_of(error: &anyhow::Error) -> Option<StatusCode> {
    error.downcast_ref::<Refusal>().map(|refusal| refusal.0)
}

fn problem_of(error: &anyhow::Error) -> Problem {
    let remedy = match status_of(error) {
        Some(StatusCode::FORBIDDEN) => {
            "let the service account list and watch pods, or set kubernetes.api to false"
        }
        Some(StatusCode::UNAUTHORIZED) => "check the token in kubernetes.credentials",
        _ => "check kubernetes.api_server, kubernetes.credentials and the way to that server",
    };
    Problem::new(State::Failed, format!("{error:#}"), remedy)
}

/// Where the API server takes a list from.
#[derive(Clone, Copy, PartialEq)]
enum ListSource {
    /// What a fleet's worth of agents needs.
    Cache,
    /// For when the cache was too old to watch from.
    Storage,
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
    object: Object,
}

/// The labels of pods, by the uid in their cgroups' names.
type PodLabels = Map<String, Pairs>;

/// Keeps the directory's pods current, and starts again when a reload changes how.
pub async fn follow(mut settings: SettingsWatch, directory: Arc<Directory>, status: ServiceStatus) {
    loop {
        let active = settings.borrow().clone();
        let watcher = PodWatcher {
            settings: &active.config.kubernetes,
            node: active.node.kubernetes.as_deref().unwrap_or_default(),
            directory: &directory,
            status: &status,
        };
        let differs = |new: &Arc<ActiveSettings>| {
            new.config.kubernetes != active.config.kubernetes || new.node != active.node
        };
        tokio::select! {
            never = watcher.run() => match never {},
            reloaded = settings.wait_for(differs) => {
                if reloaded.is_err() {
                    return;
                }
            }
        }
        status.clear_state();
    }
}

struct PodWatcher<'a> {
    settings: &'a Kubernetes,
    node: &'a str,
    directory: &'a Directory,
    status: &'a ServiceStatus,
}

/// The API server's address, as the kubelet tells it to every pod.
fn in_cluster_server() -> Result<Endpoint> {
    let variable = |name| {
        std::env::var(name)
            .with_context(|| format!("{name} is not set, and nor is kubernetes.api_server"))
    };
    let host = variable("KUBERNETES_SERVICE_HOST")?;
    let port = variable("KUBERNETES_SERVICE_PORT")?;
    let url = if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    };
    url.parse().map_err(anyhow::Error::msg)
}

async fn next_chunk(response: &mut Response) -> Result<Option<Bytes>> {
    let chunk = response.chunk().await;
    Ok(chunk.map_err(reqwest::Error::without_url)?)
}

impl PodWatcher<'_> {
    async fn run(&self) -> Infallible {
        if !self.settings.api {
            self.directory.forget_pods();
            return std::future::pending().await;
        }
        let mut backoff = FIRST_BACKOFF;
        let mut source = ListSource::Cache;
        loop {
            let outcome = self.list_and_watch(source).await;
            source = ListSource::Cache;
            match outcome {
                Ok(()) => backoff = FIRST_BACKOFF,
                // The watch has fallen behind what the server keeps, which is routine.
                Err(error) if status_of(&error) == Some(StatusCode::GONE) => {
                    source = ListSource::Storage;
                }
                Err(error) => {
                    self.set_state(Some(problem_of(&error)));
                    backoff = (2 * backoff).min(MAX_BACKOFF);
                }
            }
            // The jitter keeps a fleet's agents out of step.
            tokio::time::sleep(backoff.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    fn set_state(&self, problem: Option<Problem>) {
        let detail = "workloads and pod labels from the API server";
        self.status.set_state(detail.into(), problem);
    }

    /// An agent's own pod is among its node's, so a node with none most likely has another name.
    fn report(&self, pods: &PodLabels) {
        self.set_state(pods.is_empty().then(|| {
            Problem::degraded(
                format!("the API server knows no pod on the node {:?}", self.node),
                "set NODE_NAME or kubernetes.node to the name that `kubectl get nodes` shows",
            )
        }));
    }

    fn read_credential(&self, name: &str) -> Result<String> {
        let path = self.settings.credentials.join(name);
        std::fs::read_to_string(&path).with_context(|| path.display().to_string())
    }

    /// The token is read for each request, since the kubelet rotates it.
    async fn get(&self, kind: &str, query: &[(&str, &str)]) -> Result<Response> {
        let server = match &self.settings.api_server {
            Some(endpoint) => endpoint.clone(),
            None => in_cluster_server()?,
        };
        let mut url = server.joined("/api/v1/pods");
        url.query_pairs_mut()
            .append_pair("fieldSelector", &format!("spec.nodeName={}", self.node))
            .extend_pairs(query);
        let mut credentials = Credentials::default();
        if url.scheme() == "https" {
            credentials.authority = Some(self.read_credential("ca.crt")?.into_bytes());
        }
        let client = credentials
            .http_client(&url)?
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            .build()?;
        let accept = format!("application/json;as={kind};g=meta.k8s.io;v=v1");
        let response = client
            .get(url)
            .bearer_auth(self.read_credential("token")?.trim())
            .header("accept", accept)
            .send()
            .await
            .map_err(|error| anyhow::Error::msg(root_cause(&error.without_url())))?;
        let status = response.status();
        ensure!(status.is_success(), Refusal(status));
        Ok(response)
    }

    fn insert(&self, pods: &mut PodLabels, pod: &PodMetadata) {
        let labels = pod.labels(&self.settings.pod_labels);
        pods.insert(pod.cgroup_uid().to_owned(), labels);
    }

    async fn list(&self, source: ListSource) -> Result<Object> {
        let query: &[_] = match source {
            ListSource::Cache => &[("resourceVersion", "0")],
            ListSource::Storage => &[],
        };
        let mut response = self.get("PartialObjectMetadataList", query).await?;
        let mut body = Vec::new();
        while let Some(chunk) = next_chunk(&mut response).await? {
            ensure!(
                body.len() < MAX_BYTES,
                "the list of pods is larger than 64 MiB"
            );
            body.extend_from_slice(&chunk);
        }
        Ok(serde_json::from_slice(&body)?)
    }

    /// One list, and one watch until the server ends it.
    async fn list_and_watch(&self, source: ListSource) -> Result<()> {
        let list = self.list(source).await?;
        let mut pods = PodLabels::default();
        for pod in list.items.into_iter().flatten() {
            self.insert(&mut pods, &pod.metadata);
        }
        self.directory.set_pods(&pods);

        let query = [
            ("watch", "1"),
            ("resourceVersion", &list.metadata.resource_version),
            ("timeoutSeconds", &WATCH_TIME.as_secs().to_string()),
        ];
        let mut response = self.get("PartialObjectMetadata", &query).await?;
        self.report(&pods);
        // Each event is a line, which may come in several chunks.
        let mut unparsed = Vec::new();
        while let Some(chunk) = next_chunk(&mut response).await? {
            ensure!(unparsed.len() < MAX_BYTES, "a pod is larger than 64 MiB");
            let chunk_start = unparsed.len();
            unparsed.extend_from_slice(&chunk);
            let Some(last_newline) = chunk.iter().rposition(|byte| *byte == b'\n') else {
                continue;
            };
            let whole_lines = ..=chunk_start + last_newline;
            self.apply_events(&mut pods, &unparsed[whole_lines])?;
            unparsed.drain(whole_lines);
            self.directory.set_pods(&pods);
            self.report(&pods);
        }
        Ok(())
    }

    fn apply_events(&self, pods: &mut PodLabels, lines: &[u8]) -> Result<()> {
        for event in serde_json::Deserializer::from_slice(lines).into_iter::<Event>() {
            let Event { r#type, object } = event?;
            match r#type.as_str() {
                "ADDED" | "MODIFIED" => self.insert(pods, &object.metadata),
                "DELETED" => {
                    pods.remove(object.metadata.cgroup_uid());
                }
                "BOOKMARK" => {}
                _ => match StatusCode::from_u16(object.code) {
                    Ok(status) => return Err(anyhow!(Refusal(status))),
                    Err(_) => bail!("the API server ended the watch with an error"),
                },
            }
        }
        Ok(())
    }
}
