//! Takes out of a run what the config does not let be seen.

use super::compact::CompactRun;
use super::merge::Merge;
use super::merged_tables::Addresses;
use crate::identity::Directory;
use crate::model::{Disclosure, OwnerId, SampleOwner};
use crate::series::Scopes;

/// Stacks keep their cgroups as in a profile. Measures go to the nearest selected cgroup, or else to the node.
pub fn disclose(
    mut whole: CompactRun,
    addresses: Addresses,
    scopes: &Scopes,
    directory: &Directory,
) -> CompactRun {
    let run = &mut whole.head;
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

    whole.rows.retain(|row| !is_left_out(row.key.owner));
    for row in &mut whole.rows {
        if let Disclosure::Excluded { .. } = disclosures[row.key.owner.index()] {
            row.key.thread = None;
        }
    }
    Merge::of(whole, addresses).finish()
}
