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
        match owner.kind.as_str() {
            "ReplicaSet"
                if ["pod-template-hash", "rollouts-pod-template-hash"]
                    .iter()
                    .any(|key| self.labels.get(*key).is_some_and(|hash| hash == suffix)) =>
            {
                stem
            }
            "Job" if suffix.len() >= 8 && suffix.bytes().all(|byte| byte.is_ascii_digit()) => stem,
            "Node" => self
                .name
                .strip_suffix(&format!("-{}", owner.name))
                .unwrap_or(&self.name),
            _ => &owner.name,
        }
    }

    pub fn labels(&self, chosen: &[String]) -> Pairs {
        let revision = [
            "pod-template-hash",
            "rollouts-pod-template-hash",
            "controller-revision-hash",
        ]
        .iter()
        .find_map(|key| self.labels.get(*key));
        let own = [
            ("namespace", &*self.namespace),
            ("pod", &self.name),
            ("workload", self.workload()),
            ("revision", revision.map_or("", |hash| hash)),
        ];
        let name = |key: &str| {
            format!(
                "label_{}",
                key.split(|c: char| !c.is_ascii_alphanumeric())
                    .filter(|part| !part.is_empty())
                    .collect::<Vec<_>>()
                    .join("_")
            )
        };
        let chosen: BTreeMap<_, _> = chosen
            .iter()
            .filter_map(|key| Some((name(key), self.labels.get(key)?.clone())))
            .collect();
        own.into_iter()
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .chain(chosen)
            .filter(|pair| !pair.1.is_empty())
            .collect()
    }
}

/// Labels by key, each with the time since which its source no longer has it.
#[derive(Default)]
pub struct Table(Map<String, (Pairs, Option<Instant>)>);

impl Table {
    pub fn get(&self, key: &str) -> Option<&Pairs> {
        self.0.get(key).map(|entry| &entry.0)
    }

    /// Takes on all that the source has now. Says whether any name is new or changed.
    pub fn replace(&mut self, current: &Map<String, Pairs>) -> bool {
        self.0.retain(|key, (_, gone)| {
            current.contains_key(key) || gone.get_or_insert_with(Instant::now).elapsed() < REMEMBER
        });
        let changed = current.iter().filter(|(key, labels)| {
            self.0
                .insert((*key).clone(), ((*labels).clone(), None))
                .is_none_or(|old| old.0 != **labels)
        });
        changed.count() > 0
    }
}

/// Reads links such as `<pod>_<namespace>_<container>-<id>.log` to `<namespace>_<pod>_<uid>/<container>/0.log`.
/// The keys are short container ids and pod uids.
pub fn read_links(folder: &Path) -> Map<String, Pairs> {
    let mut found = Map::default();
    let link = |entry: std::fs::DirEntry| {
        let file = entry.file_name().into_string().ok()?;
        let [pod, namespace, rest] = file
            .strip_suffix(".log")?
            .splitn(3, '_')
            .collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (container, id) = rest.rsplit_once('-')?;
        let of_pod: Pairs = vec![
            ("namespace".into(), namespace.into()),
            ("pod".into(), pod.into()),
        ];
        let target = entry.path().read_link().unwrap_or_default();
        let uid = target
            .iter()
            .rev()
            .nth(2)
            .and_then(|folder| folder.to_str()?.rsplit('_').next());
        found.extend(uid.map(|uid| (uid.to_owned(), of_pod.clone())));
        found.insert(
            id.get(..SHORT_ID)?.to_owned(),
            [of_pod, vec![("container".into(), container.into())]].concat(),
        )
    };
    folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(link)
        .for_each(drop);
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
