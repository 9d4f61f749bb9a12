//! The names of pods and containers: from the kubelet's log links, and from what the API server says of pods.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use serde::Deserialize;

use crate::model::Map;

/// How long a name outlives its link or its pod, while the cgroup may still be there.
const REMEMBER: Duration = Duration::from_secs(600);
/// The kubelet cuts a long link's name, and with it the id. Containers are known by this much of theirs.
pub const SHORT_ID: usize = 12;

/// The labels that name a pod's revision. A Deployment's ReplicaSet has a template hash at the end of its name.
const TEMPLATE_HASH_LABELS: [&str; 2] = ["pod-template-hash", "rollouts-pod-template-hash"];
const CONTROLLER_HASH_LABEL: &str = "controller-revision-hash";
/// A CronJob's Job ends with its time in minutes since 1970, which has this many digits.
const CRON_SUFFIX_DIGITS: usize = 8;

/// Label names and values.
pub type Pairs = Vec<(String, String)>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodMetadata {
    name: String,
    namespace: String,
    uid: String,
    pub resource_version: String,
    labels: BTreeMap<String, String>,
    annotations: BTreeMap<String, String>,
    owner_references: Vec<OwnerReference>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct OwnerReference {
    kind: String,
    name: String,
    controller: bool,
}

impl PodMetadata {
    /// A static pod's cgroup is named by the hash of its file.
    pub fn cgroup_uid(&self) -> &str {
        self.annotations
            .get("kubernetes.io/config.mirror")
            .unwrap_or(&self.uid)
    }

    /// The Deployment behind a ReplicaSet and the CronJob behind a Job show in their names, so pods are all we read.
    fn workload(&self) -> &str {
        let Some(owner) = self.owner_references.iter().find(|owner| owner.controller) else {
            return &self.name;
        };
        let (stem, suffix) = owner.name.rsplit_once('-').unwrap_or_default();
        let is_template_hash = self.template_hashes().any(|hash| hash == suffix);
        let is_cron_time =
            suffix.len() >= CRON_SUFFIX_DIGITS && suffix.bytes().all(|byte| byte.is_ascii_digit());
        match owner.kind.as_str() {
            "ReplicaSet" if is_template_hash => stem,
            "Job" if is_cron_time => stem,
            "Node" => self
                .name
                .strip_suffix(&format!("-{}", owner.name))
                .unwrap_or(&self.name),
            _ => &owner.name,
        }
    }

    fn template_hashes(&self) -> impl Iterator<Item = &String> {
        let keys = TEMPLATE_HASH_LABELS.iter();
        keys.filter_map(|key| self.labels.get(*key))
    }

    fn revision(&self) -> &str {
        let template_hash = self.template_hashes().next();
        let hash = template_hash.or(self.labels.get(CONTROLLER_HASH_LABEL));
        hash.map_or("", String::as_str)
    }

    /// The labels of the pod's series. `chosen` names those of the pod's own labels that are copied.
    pub fn labels(&self, chosen: &[String]) -> Pairs {
        let mut pairs: Pairs = vec![
            ("namespace".into(), self.namespace.clone()),
            ("pod".into(), self.name.clone()),
            ("workload".into(), self.workload().into()),
            ("revision".into(), self.revision().into()),
        ];
        let mut copied = BTreeMap::new();
        for key in chosen {
            if let Some(value) = self.labels.get(key) {
                copied.insert(label_name(key), value.clone());
            }
        }
        pairs.extend(copied);
        pairs.retain(|(_, value)| !value.is_empty());
        pairs
    }
}

/// `app.kubernetes.io/name` becomes `label_app_kubernetes_io_name`.
fn label_name(key: &str) -> String {
    let words = key.split(|c: char| !c.is_ascii_alphanumeric());
    let words: Vec<_> = words.filter(|word| !word.is_empty()).collect();
    format!("label_{}", words.join("_"))
}

struct Entry {
    labels: Pairs,
    /// Since when its source no longer has it.
    gone: Option<Instant>,
}

/// The labels from one source, by container id or pod uid.
#[derive(Default)]
pub struct Table(Map<String, Entry>);

impl Table {
    pub fn get(&self, key: &str) -> Option<&Pairs> {
        self.0.get(key).map(|entry| &entry.labels)
    }

    /// Takes on all that the source has now. Says whether any name is new or changed.
    pub fn replace(&mut self, current: &Map<String, Pairs>) -> bool {
        self.0.retain(|key, entry| {
            current.contains_key(key)
                || entry.gone.get_or_insert_with(Instant::now).elapsed() < REMEMBER
        });
        let mut has_changed = false;
        for (key, labels) in current {
            has_changed |= self.get(key) != Some(labels);
            let labels = labels.clone();
            self.0.insert(key.clone(), Entry { labels, gone: None });
        }
        has_changed
    }
}

/// What a link's name says: `<pod>_<namespace>_<container>-<id>.log`.
struct LinkName<'a> {
    pod: &'a str,
    namespace: &'a str,
    container: &'a str,
    id: &'a str,
}

impl<'a> LinkName<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let (pod, rest) = name.strip_suffix(".log")?.split_once('_')?;
        let (namespace, rest) = rest.split_once('_')?;
        let (container, id) = rest.rsplit_once('-')?;
        Some(Self {
            pod,
            namespace,
            container,
            id,
        })
    }
}

/// The pod's uid in a link's target: `<namespace>_<pod>_<uid>/<container>/0.log`.
fn pod_uid(target: &Path) -> Option<&str> {
    let pod_folder = target.parent()?.parent()?.file_name()?;
    pod_folder.to_str()?.rsplit('_').next()
}

/// Reads the kubelet's log links. The keys are short container ids and pod uids.
pub fn read_links(folder: &Path) -> Map<String, Pairs> {
    let mut found = Map::default();
    let Ok(entries) = folder.read_dir() else {
        return found;
    };
    for entry in entries.flatten() {
        let file_name = entry.file_name();
        let Some(name) = file_name.to_str().and_then(LinkName::parse) else {
            continue;
        };
        let mut labels: Pairs = vec![
            ("namespace".into(), name.namespace.into()),
            ("pod".into(), name.pod.into()),
        ];
        let target = entry.path().read_link().unwrap_or_default();
        if let Some(uid) = pod_uid(&target) {
            found.insert(uid.to_owned(), labels.clone());
        }
        if let Some(short_id) = name.id.get(..SHORT_ID) {
            labels.push(("container".into(), name.container.into()));
            found.insert(short_id.to_owned(), labels);
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workload_is_found_behind_each_kind_of_owner() {
        for (kind, owner, workload) in [
            ("ReplicaSet", "web-api-7d9f", "web-api"),
            ("ReplicaSet", "bare-set", "bare-set"),
            ("Job", "backup-29012345", "backup"),
            ("Job", "migrate-2", "migrate-2"),
            ("StatefulSet", "db", "db"),
            ("Node", "node-1", "etcd"),
        ] {
            let pod = serde_json::json!({
                "name": "etcd-node-1", "namespace": "n", "labels": {"pod-template-hash": "7d9f", "app.kubernetes.io/name": "x"},
                "ownerReferences": [{"kind": "Other", "name": "o"}, {"kind": kind, "name": owner, "controller": true}],
            });
            let labels = PodMetadata::deserialize(pod)
                .unwrap()
                .labels(&["app.kubernetes.io/name".into(), "absent".into()]);
            let spelt: Vec<_> = labels
                .iter()
                .map(|(key, value)| format!("{key}={value}"))
                .collect();
            assert_eq!(
                spelt.join(" "),
                format!(
                    "namespace=n pod=etcd-node-1 workload={workload} revision=7d9f label_app_kubernetes_io_name=x"
                )
            );
        }
    }
}
