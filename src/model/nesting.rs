//! Which published cgroups lie in others, so that a sum over cgroups can leave them out.

use std::cell::LazyCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Family, Labels, Owner, Report, Series, Set};

/// It keeps its last answer, since the cgroups seldom change from one snapshot to the next.
#[derive(Default)]
pub struct Nesting {
    /// For each source.
    owners: Vec<Vec<Arc<Owner>>>,
    limit: usize,
    series: Vec<Series>,
}

fn owners_of(report: &Report) -> impl Iterator<Item = &Arc<Owner>> {
    let blocks = report.blocks.iter();
    blocks.filter_map(|block| block.owner.as_ref())
}

/// Each of the paths that lies below another of them, with the nearest such.
fn nearest_ancestors<'a>(paths: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    // Most paths have no ancestor that is as long as any of the others, and then none is hashed.
    let lengths: Set<usize> = paths.iter().map(|path| path.len()).collect();
    let known = LazyCell::new(|| Set::from_iter(paths.iter().copied()));
    let nearest = |path: &&'a str| {
        let ends = path.rmatch_indices('/').map(|(end, _)| end);
        let mut ancestors = ends
            .filter(|end| lengths.contains(end))
            .map(|end| &path[..end]);
        Some((*path, ancestors.find(|ancestor| known.contains(ancestor))?))
    };
    paths.iter().filter_map(nearest).collect()
}

impl Nesting {
    fn has_owners_of(&self, reports: &[Report]) -> bool {
        let is_same = |(known, report): (&Vec<Arc<Owner>>, &Report)| {
            let known = known.iter().map(Arc::as_ptr);
            known.eq(owners_of(report).map(Arc::as_ptr))
        };
        self.owners.len() == reports.len() && self.owners.iter().zip(reports).all(is_same)
    }

    /// A series for each cgroup that lies in another of the same source, and at most `limit`. The node is in none of
    /// them, since it holds every cgroup.
    pub fn series(&mut self, reports: &[Report], limit: usize) -> &[Series] {
        if self.limit == limit && self.has_owners_of(reports) {
            return &self.series;
        }
        self.limit = limit;
        let all_owners = |report| owners_of(report).cloned().collect();
        self.owners = reports.iter().map(all_owners).collect();
        let mut pairs = BTreeSet::new();
        for owners in &self.owners {
            let paths: Vec<&str> = owners.iter().map(|owner| &*owner.path).collect();
            pairs.extend(nearest_ancestors(&paths));
        }
        let series = |(cgroup, parent)| {
            let labels = Labels::new(&[("cgroup", cgroup), ("parent", parent)]);
            Series::gauge(Family::CgroupNesting, labels, 1.0)
        };
        self.series = pairs.into_iter().take(limit).map(series).collect();
        &self.series
    }
}
