//! Takes out of a run what the config does not let be seen.

use super::merge::Merge;
use crate::identity::Directory;
use crate::model::{FinishedRun, OwnerId, SampleOwner};
use crate::series::{Disclosure, Scopes};

/// Stacks keep their cgroups as in a profile. Measures go to the nearest selected cgroup, or else to the node.
pub fn disclose(mut run: FinishedRun, scopes: &Scopes, directory: &Directory) -> FinishedRun {
    let mut disclosures = Vec::new();
    let mut nearest = Vec::new();
    for owner in &mut run.owners {
        let disclosure = scopes.disclosure(directory, owner.cgroup.as_ref());
        nearest.push(SampleOwner {
            cgroup: scopes.nearest(directory, owner.cgroup.as_ref()),
            processor: None,
        });
        if let Disclosure::Excluded { ancestor } = &disclosure {
            owner.cgroup = ancestor.clone();
        }
        disclosures.push(disclosure);
    }
    run.stacks.retain_mut(|samples| {
        let disclosure = &disclosures[samples.owner.index()];
        if matches!(disclosure, Disclosure::Excluded { .. }) {
            samples.thread = None;
        }
        *disclosure != Disclosure::LeftOut
    });

    let first_nearest = run.owners.len() as u32;
    run.owners.append(&mut nearest);
    let is_left_out = |owner: OwnerId| disclosures[owner.index()] == Disclosure::LeftOut;
    run.measures
        .retain(|measure| !measure.owner.is_some_and(is_left_out));
    for measure in &mut run.measures {
        for owner in measure.owner.iter_mut().chain(&mut measure.victim) {
            owner.0 += first_nearest;
        }
    }
    run.contended_lines
        .retain(|line| scopes.disclosure(directory, line.cgroup.as_ref()) == Disclosure::Named);
    let times = &mut run.cgroup_times.cgroups;
    times.retain(|path, _| scopes.disclosure(directory, Some(path)) == Disclosure::Named);
    Merge::of(&run).finish()
}
