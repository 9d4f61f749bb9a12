//! What a cgroup's path alone says about it. Paths are matched by component, since distributions nest them differently.

use crate::model::CgroupKind;

/// What runtimes put before a container's id. CRI-O's and Podman's monitors (`crio-conmon-`) match none.
const RUNTIMES: [&str; 6] = [
    "cri-containerd-",
    "crio-",
    "docker-",
    "libpod-",
    "nerdctl-",
    "",
];

const CONTAINER_ID_DIGITS: usize = 64;
const POD_UID_DIGITS: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shape<'a> {
    pub kind: CgroupKind,
    /// As the API server spells it.
    pub pod_uid: Option<String>,
    /// Of the container that this cgroup is, or is in.
    pub container_id: Option<&'a str>,
    pub unit: Option<&'a str>,
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn is_unit(component: &str) -> bool {
    component.ends_with(".service") || component.ends_with(".scope")
}

fn container_id(component: &str) -> Option<&str> {
    // When the kubelet and the runtime disagree on the driver, the name is `pod.slice:runtime:id`.
    let name = component.rsplit(':').next()?;
    let name = name.strip_suffix(".scope").unwrap_or(name);
    RUNTIMES
        .iter()
        .filter_map(|prefix| name.strip_prefix(prefix))
        .find(|id| id.len() == CONTAINER_ID_DIGITS && is_hex(id))
}

fn pod_uid(component: &str) -> Option<String> {
    let name = component.split(':').next()?;
    let uid = match name.strip_suffix(".slice") {
        Some(slice) => {
            let (_parent, uid) = slice.rsplit_once("-pod")?;
            uid.replace('_', "-")
        }
        None => name.strip_prefix("pod")?.to_owned(),
    };
    // A static pod's uid has no dashes.
    let digits = uid.replace('-', "");
    (digits.len() == POD_UID_DIGITS && is_hex(&digits)).then_some(uid)
}

impl<'a> Shape<'a> {
    pub fn of(path: &'a str) -> Self {
        let mut shape = Self {
            kind: CgroupKind::Node,
            pod_uid: None,
            container_id: None,
            unit: None,
        };
        for component in path.split('/').filter(|component| !component.is_empty()) {
            shape.kind = CgroupKind::Other;
            if let Some(uid) = pod_uid(component) {
                shape = Self {
                    kind: CgroupKind::Pod,
                    pod_uid: Some(uid),
                    container_id: None,
                    unit: None,
                };
            }
            if let Some(id) = container_id(component) {
                shape.kind = CgroupKind::Container;
                shape.container_id = Some(id);
                shape.unit = None;
            } else if shape.container_id.is_none() && is_unit(component) {
                shape.kind = CgroupKind::Unit;
                shape.unit = Some(component);
            }
        }
        shape
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_runtime_and_driver_is_recognised() {
        use CgroupKind::*;
        let id = "ab12".repeat(16);
        let uid = "0f1e2d3c-1111-2222-3333-444455556666";
        let slice = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for (path, kind, in_pod, in_container) in [
            ("/".into(), Node, false, false),
            (format!("/kubepods/besteffort/pod{uid}"), Pod, true, false),
            (format!("/kubepods/pod{uid}/{id}"), Container, true, true),
            (
                format!("/kubepods/pod{uid}/crio-{id}"),
                Container,
                true,
                true,
            ),
            (
                format!("/kubelet.slice/kubepods.slice/{slice}/cri-containerd-{id}.scope"),
                Container,
                true,
                true,
            ),
            (
                format!("/kubepods.slice/{slice}/crio-{id}.scope/container"),
                Other,
                true,
                true,
            ),
            (
                format!("/kubepods.slice/{slice}/crio-conmon-{id}.scope"),
                Unit,
                true,
                false,
            ),
            (
                format!("/system.slice/containerd.service/{slice}:cri-containerd:{id}"),
                Container,
                true,
                true,
            ),
            (
                format!("/system.slice/docker-{id}.scope"),
                Container,
                false,
                true,
            ),
            (format!("/docker/{id}"), Container, false, true),
            (
                format!("/user.slice/user@1000.service/libpod-{id}.scope"),
                Container,
                false,
                true,
            ),
            ("/system.slice/ssh.service".into(), Unit, false, false),
            ("/podcast".into(), Other, false, false),
        ] {
            let shape = Shape::of(&path);
            let expected = (kind, in_pod.then_some(uid), in_container.then_some(&*id));
            assert_eq!(
                (shape.kind, shape.pod_uid.as_deref(), shape.container_id),
                expected,
                "{path}"
            );
        }
    }
}
