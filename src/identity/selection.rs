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

fn is_container(path: &str) -> bool {
    Shape::of(path).kind == CgroupKind::Container
}

/// Every container and system service, and never both a cgroup and its descendant.
fn is_selected_by_default(directory: &Directory, path: &str) -> bool {
    if is_container(path) {
        return !ancestors(path).any(is_container);
    }
    path.starts_with("/system.slice/")
        && path.ends_with(".service")
        && ancestors(path).all(|ancestor| ancestor.ends_with(".slice"))
        && !directory
            .tree
            .below(path)
            .iter()
            .any(|cgroup| is_container(&cgroup.path))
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
