//! Takes out of a run what the config does not let be seen.

use std::borrow::Cow;

use super::merge::{Addresses, Merge};
use crate::identity::Directory;
use crate::model::{Disclosure, FinishedRun, OwnerId, SampleOwner, StackSamples};
use crate::series::Scopes;

/// All that the history keeps of a run but its stacks, which may be too many to copy.
fn without_stacks(run: &FinishedRun) -> FinishedRun {
    FinishedRun {
        method: run.method.clone(),
        time: run.time,
        detail: run.detail,
        samples: run.samples,
        owners: run.owners.clone(),
        functions: run.functions.clone(),
        frames: run.frames.clone(),
        measures: run.measures.clone(),
        cgroup_times: run.cgroup_times.clone(),
        contended_lines: run.contended_lines.clone(),
        ..FinishedRun::default()
    }
}

/// Stacks keep their cgroups as in a profile. Measures go to the nearest selected cgroup, or else to the node.
pub fn disclose(
    whole: &FinishedRun,
    addresses: Addresses,
    scopes: &Scopes,
    directory: &Directory,
) -> FinishedRun {
    let mut run = without_stacks(whole);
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

    let stacks = whole.stacks.iter().filter(|one| !is_left_out(one.owner));
    let stacks = stacks.map(|samples| match disclosures[samples.owner.index()] {
        Disclosure::Excluded { .. } => Cow::Owned(StackSamples {
            thread: None,
            ..samples.clone()
        }),
        _ => Cow::Borrowed(samples),
    });
    let mut merge = Merge::of(&run, addresses);
    merge.reserve(whole.stacks.len());
    merge.add_stacks(&run, stacks);
    merge.finish()
}
