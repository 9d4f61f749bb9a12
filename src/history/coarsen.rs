//! Makes a run smaller. Its totals stay, and the least telling detail goes first.

use std::cmp::Reverse;
use std::sync::Arc;

use super::merge::Merge;
use crate::model::{
    Detail, FinishedRun, Frame, FrameKind, Function, Labels, Map, OwnerId, SAMPLES, Thread,
};

/// So many cgroups keep their totals, however little else is kept.
const LEAST_OWNERS: usize = 16;

/// Frames become their functions.
pub fn drop_addresses(run: &mut FinishedRun) {
    run.detail = Detail::Coarse;
    run.frames = run.frames.iter().map(Frame::whole_function).collect();
}

fn add_placeholder(run: &mut FinishedRun, name: &str, kind: FrameKind) -> u32 {
    let frame = Frame {
        kind,
        function: run.functions.len() as u32,
        ..Frame::default()
    };
    let functions = run.functions.iter().cloned();
    run.functions = functions.chain([Function::placeholder(name)]).collect();
    run.frames = run.frames.iter().cloned().chain([frame]).collect();
    run.frames.len() as u32 - 1
}

/// Sorts the heaviest first. A light cgroup's stacks count for more than their weight, so that it keeps some too.
fn sort_stacks(run: &mut FinishedRun) {
    let column = run
        .method
        .rankings
        .first()
        .map_or(SAMPLES, |one| one.column);
    let mut totals = vec![1.0; run.owners.len()];
    for samples in &run.stacks {
        totals[samples.owner.index()] += samples.weights[column] as f64;
    }
    run.stacks.sort_by_cached_key(|samples| {
        let rank = samples.weights[column] as f64 / totals[samples.owner.index()].sqrt();
        // The bits of floats that are not negative sort as the floats do.
        Reverse(rank.to_bits())
    });
}

/// Adds up the stacks and measures that have become equal. A large run is in memory only twice meanwhile.
fn merge_equals(run: FinishedRun) -> FinishedRun {
    let merge = Merge::of(&run);
    drop(run);
    merge.finish()
}

/// Applies a change to all but the first `kept` stacks, and merges those that it has made equal.
fn change_light_stacks(
    mut run: FinishedRun,
    kept: usize,
    change: impl FnOnce(&mut FinishedRun, usize),
) -> FinishedRun {
    if run.stacks.len() <= kept {
        return run;
    }
    sort_stacks(&mut run);
    change(&mut run, kept);
    merge_equals(run)
}

fn drop_callers(run: &mut FinishedRun, first: usize) {
    let gap = add_placeholder(run, Function::TRUNCATED, FrameKind::Gap);
    for samples in &mut run.stacks[first..] {
        if samples.stack.len() > 1 {
            samples.stack = [samples.own, gap].into();
        }
        if let Some(thread) = &mut samples.thread
            && thread.tid != 0
        {
            *thread = Arc::new(Thread {
                tid: 0,
                ..Thread::clone(thread)
            });
        }
    }
}

fn drop_functions(run: &mut FinishedRun, first: usize) {
    let other = add_placeholder(run, Function::OTHER, FrameKind::Native);
    let stack: Arc<[u32]> = [other].into();
    for samples in &mut run.stacks[first..] {
        samples.stack = stack.clone();
        samples.own = other;
        samples.thread = None;
    }
}

/// The light measures lose their victim, and the label that a top is chosen by.
fn drop_measure_labels(run: &mut FinishedRun, kept: usize) {
    run.measures
        .sort_by(|a, b| b.value.sum().total_cmp(&a.value.sum()));
    for measure in run.measures.iter_mut().skip(kept) {
        measure.victim = measure.victim.map(|_| OwnerId::NODE);
        if let Some(label) = run.method.top_label {
            measure.labels = Labels::new(&[(label.key, Function::OTHER)]);
        }
    }
}

/// What all but the `kept` busiest cgroups have goes to the node.
fn drop_owners(run: &mut FinishedRun, kept: usize) {
    let mut activity = Map::<OwnerId, f64>::default();
    for samples in &run.stacks {
        *activity.entry(samples.owner).or_default() += samples.weights[SAMPLES] as f64;
    }
    for measure in &run.measures {
        for owner in measure.owner.into_iter().chain(measure.victim) {
            *activity.entry(owner).or_default() += measure.value.sum();
        }
    }
    let mut owners = Vec::from_iter(activity);
    owners.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    for (owner, _) in owners.into_iter().skip(kept) {
        run.owners[owner.index()].cgroup = None;
    }
    let mut times = Vec::from_iter(std::mem::take(&mut run.cgroup_times.cgroups));
    times.sort_by_key(|(_, growth)| Reverse(growth.during));
    run.cgroup_times.cgroups = times.into_iter().take(kept).collect();
}

/// The `kept` below which [`coarsen`] makes a run without addresses smaller.
pub fn kept_to_shrink(run: &FinishedRun) -> usize {
    let has_callers = run.stacks.iter().any(|samples| samples.stack.len() > 1);
    let stacks = run.stacks.len() / if has_callers { 1 } else { 2 };
    stacks.max(run.measures.len())
}

/// Leaves `kept` whole stacks, as many functions without callers, and `[other]` in each cgroup.
pub fn coarsen(mut run: FinishedRun, kept: usize) -> FinishedRun {
    drop_addresses(&mut run);
    drop_measure_labels(&mut run, kept);
    run.contended_lines.truncate(kept);
    drop_owners(&mut run, kept.saturating_mul(4).max(LEAST_OWNERS));
    let run = change_light_stacks(merge_equals(run), kept, drop_callers);
    change_light_stacks(run, kept.saturating_mul(2), drop_functions)
}
