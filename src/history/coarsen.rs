//! Makes a run smaller. Its totals stay, and the least telling detail goes first.

use std::cmp::Reverse;
use std::sync::Arc;

use super::merge::{Addresses, Merge};
use crate::model::{
    FinishedRun, Frame, FrameKind, Function, Labels, Map, OwnerId, SAMPLES, StackSamples, Thread,
};

/// So many cgroups keep their totals, however little else is kept.
const LEAST_OWNERS: usize = 16;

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

/// For each stack, whether it is none of the `kept` heaviest. There must be more than those.
fn find_light_stacks(run: &FinishedRun, kept: usize) -> Vec<bool> {
    let column = run
        .method
        .rankings
        .first()
        .map_or(SAMPLES, |one| one.column);
    let mut totals = vec![1.0; run.owners.len()];
    for samples in &run.stacks {
        totals[samples.owner.index()] += samples.weights[column] as f64;
    }
    let ranks = run.stacks.iter().enumerate().map(|(index, samples)| {
        // A light cgroup's stacks count for more than their weight, so that it keeps some too.
        let rank = samples.weights[column] as f64 / totals[samples.owner.index()].sqrt();
        // The bits of floats that are not negative sort as the floats do.
        (Reverse(rank.to_bits()), index)
    });
    let mut ranks = Vec::from_iter(ranks);
    ranks.select_nth_unstable(kept);
    let mut is_light = vec![true; run.stacks.len()];
    for (_, index) in &ranks[..kept] {
        is_light[*index] = false;
    }
    is_light
}

/// All but the `kept` heaviest. There must be more than those.
fn light_stacks(run: &mut FinishedRun, kept: usize) -> impl Iterator<Item = &mut StackSamples> {
    let is_light = find_light_stacks(run, kept);
    let stacks = run.stacks.iter_mut().zip(is_light);
    stacks.filter_map(|(samples, is_light)| is_light.then_some(samples))
}

/// Drops addresses, and adds up what has become equal. A large run is in memory only twice meanwhile.
fn merge_equals(run: FinishedRun) -> FinishedRun {
    let merge = Merge::of(&run, Addresses::Dropped);
    drop(run);
    merge.finish()
}

/// A light stack loses its callers, and keeps its process but not its thread.
fn drop_callers(run: &mut FinishedRun, kept: usize) {
    let gap = add_placeholder(run, Function::TRUNCATED, FrameKind::Gap);
    let mut cut_stacks: Vec<Option<Arc<[u32]>>> = vec![None; run.frames.len()];
    let mut processes = Map::<Arc<Thread>, Arc<Thread>>::default();
    for samples in light_stacks(run, kept) {
        if samples.stack.len() > 1 {
            let cut = &mut cut_stacks[samples.own as usize];
            samples.stack = cut.get_or_insert_with(|| [samples.own, gap].into()).clone();
        }
        if let Some(thread) = samples.thread.take() {
            let process = processes.entry(thread).or_insert_with_key(|thread| {
                Arc::new(Thread {
                    tid: 0,
                    ..Thread::clone(thread)
                })
            });
            samples.thread = Some(process.clone());
        }
    }
}

fn drop_functions(run: &mut FinishedRun, kept: usize) {
    let other = add_placeholder(run, Function::OTHER, FrameKind::Native);
    let stack: Arc<[u32]> = [other].into();
    for samples in light_stacks(run, kept) {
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
    drop_measure_labels(&mut run, kept);
    run.contended_lines.truncate(kept);
    drop_owners(&mut run, kept.saturating_mul(4).max(LEAST_OWNERS));
    if run.stacks.len() > kept && !run.frames.iter().all(Frame::is_whole_function) {
        // A stack's weight is that of all its addresses.
        run = merge_equals(run);
    }
    if run.stacks.len() > kept {
        drop_callers(&mut run, kept);
    }
    run = merge_equals(run);
    let functions = kept.saturating_mul(2);
    if run.stacks.len() > functions {
        drop_functions(&mut run, functions);
        run = merge_equals(run);
    }
    run
}
