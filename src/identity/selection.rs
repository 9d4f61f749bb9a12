//! Which cgroups a group or session publishes.

use std::sync::Arc;

use super::{Directory, Shape};
use crate::config::{Cgroups, Scope};
use crate::host::Cgroup;
use crate::model::{CgroupKind, Text};
use crate::syntax::{NameGlob, PathGlob};

/// A longer path is never selected, since every series of its cgroup would repeat it.
const MAX_PATH_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    include: Option<Vec<PathGlob>>,
    exclude: Vec<PathGlob>,
    namespaces: Vec<NameGlob>,
    exclude_namespaces: Vec<NameGlob>,
}

/// The paths above a cgroup, without the root.
fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('/').skip(1).map(|(end, _)| &path[..end])
}

/// Whether a glob matches a cgroup, or one above it.
pub fn matches_lineage(globs: &[PathGlob], path: &str) -> bool {
    let mut lineage = ancestors(path).chain(["/", path]);
    lineage.any(|path| globs.iter().any(|glob| glob.matches(path)))
}

fn is_container(path: &str) -> bool {
    Shape::of(path).kind == CgroupKind::Container
}

/// A unit that systemd, or a manager of machines or jobs, runs a workload in.
fn is_workload_unit(components: &[&str]) -> bool {
    let are_slices = |names: &[&str]| names.iter().all(|name| name.ends_with(".slice"));
    let is_service = |name: &str| name.ends_with(".service");
    match components {
        ["system.slice", slices @ .., unit] => are_slices(slices) && is_service(unit),
        // A user's own services, which rootless Quadlet makes. A desktop's are in other slices.
        ["user.slice", _, manager, unit] | ["user.slice", _, manager, "app.slice", unit] => {
            manager.starts_with("user@") && is_service(unit)
        }
        // libvirt and systemd-nspawn, Proxmox, and Nomad.
        [
            "machine.slice" | "qemu.slice" | "nomad.slice",
            slices @ ..,
            unit,
        ] => {
            let is_monitor = unit.contains("-conmon-");
            are_slices(slices) && (is_service(unit) || unit.ends_with(".scope")) && !is_monitor
        }
        _ => false,
    }
}

/// A container, machine or job whose manager makes its cgroup without systemd.
fn is_plain_workload(components: &[&str]) -> bool {
    match components {
        [name] => name.starts_with("lxc.payload."),
        ["lxc" | "lxc.payload", _] => true,
        ["machine", name] => name.contains(".libvirt-"),
        // Nomad's name for a task is that of its allocation, a dot, and its own.
        ["nomad", name] | ["nomad", "share" | "shared" | "reserve" | "reserved", name] => {
            name.contains('.')
        }
        _ => false,
    }
}

/// Every container, service, machine and job, and never both a cgroup and its descendant.
fn is_selected_by_default(directory: &Directory, path: &str) -> bool {
    if is_container(path) {
        return !ancestors(path).any(is_container);
    }
    let components: Vec<_> = path.split('/').skip(1).collect();
    let holds_containers = || {
        let below = directory.tree.below(path);
        below.iter().any(|cgroup| is_container(&cgroup.path))
    };
    (is_workload_unit(&components) || is_plain_workload(&components)) && !holds_containers()
}

impl Selection {
    pub fn new(cgroups: &Cgroups, scope: &Scope) -> Self {
        let include = scope
            .cgroups
            .clone()
            .or_else(|| cgroups.include.as_ref().map(|globs| globs.to_vec()));
        Self {
            include,
            exclude: cgroups.exclude.to_vec(),
            namespaces: cgroups.namespaces.to_vec(),
            exclude_namespaces: cgroups.exclude_namespaces.to_vec(),
        }
    }

    pub fn selects(&self, directory: &Directory, path: &str) -> bool {
        if path.len() > MAX_PATH_BYTES {
            return false;
        }
        let matches_any = |globs: &[PathGlob]| globs.iter().any(|glob| glob.matches(path));
        let is_included = match &self.include {
            Some(globs) => matches_any(globs),
            None => is_selected_by_default(directory, path),
        };
        is_included && !matches_any(&self.exclude) && self.allows_namespace(directory, path)
    }

    /// A pod waits for its namespace to be known, if that decides.
    fn allows_namespace(&self, directory: &Directory, path: &str) -> bool {
        if self.namespaces.is_empty() && self.exclude_namespaces.is_empty() {
            return true;
        }
        let owner = directory.owner(&path.into());
        let Some(namespace) = owner.labels.get("namespace") else {
            return self.namespaces.is_empty() && Shape::of(path).pod_uid.is_none();
        };
        let any = |globs: &[NameGlob]| globs.iter().any(|glob| glob.matches(namespace));
        (self.namespaces.is_empty() || any(&self.namespaces)) && !any(&self.exclude_namespaces)
    }

    /// The selected cgroups that exist.
    pub fn selected(&self, directory: &Directory) -> Vec<Arc<Cgroup>> {
        directory
            .tree
            .all()
            .into_iter()
            .filter(|cgroup| self.selects(directory, &cgroup.path))
            .collect()
    }

    /// The selected cgroups whose figures include this one's: itself and its ancestors.
    pub fn owners(&self, directory: &Directory, path: &Text) -> Vec<Text> {
        let mut owners = Vec::new();
        if &**path != "/" && self.selects(directory, "/") {
            owners.push("/".into());
        }
        for ancestor in ancestors(path) {
            if self.selects(directory, ancestor) {
                owners.push(ancestor.into());
            }
        }
        if self.selects(directory, path) {
            owners.push(path.clone());
        }
        owners
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::{Hierarchy, Host, Tree, Watch, fake_root};

    #[test]
    fn the_default_is_containers_and_services_that_do_not_overlap() {
        let id = "0".repeat(64);
        let inner = format!("/system.slice/k3s.service/{id}");
        let outer = format!("/system.slice/docker-{id}.scope");
        let getty = "/system.slice/system-getty.slice/getty@1.service";
        let paths = [
            &inner,
            &format!("{outer}/docker/{id}"),
            &format!("{getty}/sub.service"),
            "/user.slice/user@0.service",
        ];
        let root = fake_root(
            paths
                .map(|path| (format!("cg{path}/cgroup.procs"), ""))
                .into_iter()
                .chain([("proc/self/x".into(), "")]),
        );
        let mounts = format!(
            "1 0 0:1 / {}/cg rw - cgroup2 none rw",
            root.path().display()
        );
        std::fs::write(root.path().join("proc/self/mountinfo"), mounts).unwrap();
        let host = Host::under(root.path());
        let directory = Directory::new(Arc::new(Tree::new(Hierarchy::find(&host))));
        Watch::new(&host, directory.tree.clone());
        let selection = Selection::new(&Cgroups::default(), &Scope::default());
        let selected: Vec<_> = selection
            .selected(&directory)
            .iter()
            .map(|cgroup| cgroup.path.to_string())
            .collect();
        assert_eq!(selected, [&outer, &inner, getty]);
        assert_eq!(
            selection.owners(&directory, &format!("{getty}/a/b").into()),
            [getty.into()]
        );
    }

    #[test]
    fn the_default_finds_the_workloads_of_quadlet_lxc_libvirt_and_nomad() {
        let directory = Directory::new(Arc::new(Tree::of_recording()));
        let selection = Selection::new(&Cgroups::default(), &Scope::default());
        let owners = |path: String| selection.owners(&directory, &path.into());
        let id = "0".repeat(64);
        let user = "/user.slice/user-1000.slice/user@1000.service";
        let task = "8a1b2c3d-1111-2222-3333-444455556666.web";
        for (workload, inner) in [
            (
                &*format!("{user}/app.slice/web.service"),
                &*format!("/libpod-payload-{id}"),
            ),
            (
                "/system.slice/web.service",
                &format!("/libpod-payload-{id}"),
            ),
            ("/lxc.payload.db", "/system.slice/cron.service"),
            ("/lxc/100", "/ns/init.scope"),
            (
                r"/machine.slice/machine-qemu\x2d1\x2dvm.scope",
                "/libvirt/vcpu0",
            ),
            ("/machine/qemu-1-vm.libvirt-qemu", "/emulator"),
            (
                "/machine.slice/systemd-nspawn@a.service",
                "/payload/init.scope",
            ),
            ("/qemu.slice/100.scope", ""),
            (&format!("/nomad.slice/share.slice/{task}.scope"), ""),
            (&format!("/nomad/{task}"), ""),
        ] {
            assert_eq!(owners(format!("{workload}{inner}")), [workload.into()]);
        }
        for other in [
            format!("{user}/session.slice/pipewire.service"),
            format!("{user}/app.slice/app-firefox.scope"),
            format!("/machine.slice/libpod-conmon-{id}.scope"),
            "/lxc.monitor.db".into(),
        ] {
            assert_eq!(owners(other), []);
        }
    }

    #[test]
    fn a_cgroup_with_an_overlong_path_counts_only_in_its_ancestors() {
        let tree = Tree::new(Err(crate::model::Problem::unsupported(
            "a recording",
            "none",
        )));
        let directory = Directory::new(Arc::new(tree));
        let config = crate::config::Config::parse("cgroups: {include: ['/**']}").unwrap();
        let selection = Selection::new(&config.cgroups, &Scope::default());
        let level = format!("/{}", "x".repeat(255));
        let owners = selection.owners(&directory, &level.repeat(10).into());
        assert_eq!(owners.last(), Some(&level.repeat(4).into()));
    }
}
