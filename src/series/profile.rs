//! The profile of a run, with only the cgroups that the config lets be seen.

use super::scopes::{Disclosure, Scopes};
use crate::identity::Directory;
use crate::model::{FinishedRun, Map, Profile, Row, SAMPLES, Text};

/// `None` if the run names no functions.
pub fn of_run(session: &Text, run: &FinishedRun) -> Option<Profile> {
    let ranking = run.method.rankings.first()?;
    let mut rows = Vec::with_capacity(run.stacks.len());
    for samples in &run.stacks {
        rows.push(Row {
            cgroup: run.owners[samples.owner.index()].cgroup.clone(),
            thread: samples.thread.clone(),
            stack: samples.stack.clone(),
            own: samples.own,
            samples: samples.weights[SAMPLES],
            weight: samples.weights[ranking.column],
            levels: samples.levels.clone(),
            reason: samples.reason,
        });
    }
    Some(Profile {
        session: session.clone(),
        sample_type: ranking.sample_type,
        start: run.time.start,
        end: run.time.end(),
        duration: run.time.covered(),
        detail: run.detail,
        functions: run.functions.clone(),
        frames: run.frames.clone(),
        rows,
        excluded: Vec::new(),
        contention: run.method.contention,
        contended_lines: run.contended_lines.clone(),
    })
}

/// Takes out the rows that the session leaves out, and the names of excluded cgroups.
pub fn restrict(profile: &mut Profile, scopes: &Scopes, directory: &Directory) {
    let mut disclosures = Map::<Option<Text>, Disclosure>::default();
    profile.rows.retain_mut(|row| {
        let disclosure = disclosures
            .entry(row.cgroup.clone())
            .or_insert_with(|| scopes.disclosure(directory, row.cgroup.as_ref()));
        if let Disclosure::Excluded { ancestor } = disclosure {
            row.cgroup = ancestor.clone();
            row.thread = None;
        }
        *disclosure != Disclosure::LeftOut
    });
    profile
        .contended_lines
        .retain(|line| scopes.disclosure(directory, line.cgroup.as_ref()) == Disclosure::Named);
    for (cgroup, disclosure) in disclosures {
        if disclosure != Disclosure::Named {
            profile.excluded.extend(cgroup);
        }
    }
}
