//! Makes a run smaller. Its totals stay, and the least telling detail goes first.

use std::cmp::Reverse;
use std::sync::Arc;

use super::compact::{CompactRun, Place, RowKey, Tables};
use super::merge::Merge;
use super::merged_tables::Addresses;
use crate::model::{FinishedRun, FrameKind, Function, Labels, Map, OwnerId, SAMPLES, Thread};

/// So many cgroups keep their totals, however little else is kept.
const LEAST_OWNERS: usize = 16;

/// For each row, whether it is none of the `kept` heaviest. There must be more than those.
fn find_light_rows(run: &CompactRun, kept: usize) -> Vec<bool> {
    let rankings = &run.head.method.rankings;
    let column = rankings.first().map_or(SAMPLES, |one| one.column);
    let mut totals = vec![1.0; run.head.owners.len()];
    for row in &run.rows {
        totals[row.key.owner.index()] += row.weights[column] as f64;
    }
    let ranks = run.rows.iter().enumerate().map(|(index, row)| {
        // A light cgroup's stacks count for more than their weight, so that it keeps some too.
        let rank = row.weights[column] as f64 / totals[row.key.owner.index()].sqrt();
        // Rows are sorted by cgroup, so their order must not decide a tie.
        let tie_break = (index as u32).reverse_bits();
        // The bits of floats that are not negative sort as the floats do.
        (Reverse(rank.to_bits()), tie_break, index as u32)
    });
    let mut ranks = Vec::from_iter(ranks);
    ranks.select_nth_unstable(kept);
    let mut is_light = vec![true; run.rows.len()];
    for (_, _, index) in &ranks[..kept] {
        is_light[*index as usize] = false;
    }
    is_light
}

/// Changes all rows but the `kept` heaviest. There must be more than those.
fn change_light_rows(
    run: &mut CompactRun,
    kept: usize,
    mut change: impl FnMut(&mut RowKey, &mut Tables),
) {
    let is_light = find_light_rows(run, kept);
    for (row, is_light) in run.rows.iter_mut().zip(is_light) {
        if is_light {
            change(&mut row.key, &mut run.tables);
        }
    }
}

/// Drops addresses, and adds up what has become equal.
fn merge_equals(run: CompactRun) -> CompactRun {
    Merge::of(run, Addresses::Dropped).finish()
}

/// A light stack loses its callers, and keeps its process but not its thread.
fn drop_callers(run: &mut CompactRun, kept: usize) {
    let gap = run
        .tables
        .add_placeholder(Function::TRUNCATED, FrameKind::Gap);
    let mut cut_stacks = vec![None; run.tables.frames.len()];
    let mut processes = vec![None; run.tables.threads.len()];
    change_light_rows(run, kept, |key, tables| {
        if tables.stack(key).len() > 1 {
            let own = tables.own_frame(key);
            key.stack = *cut_stacks[own as usize]
                .get_or_insert_with(|| tables.add_stack([own, gap].into()));
        }
        if let Some(thread) = &mut key.thread {
            let index = *thread as usize;
            *thread = *processes[index].get_or_insert_with(|| {
                tables.add_thread(Arc::new(Thread {
                    tid: 0,
                    ..Thread::clone(&tables.threads[index])
                }))
            });
        }
    });
}

fn drop_functions(run: &mut CompactRun, kept: usize) {
    let other = run
        .tables
        .add_placeholder(Function::OTHER, FrameKind::Native);
    let stack = run.tables.add_stack([other].into());
    change_light_rows(run, kept, |key, _| {
        key.stack = stack;
        key.own = None;
        key.thread = None;
    });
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
fn drop_owners(whole: &mut CompactRun, kept: usize) {
    let mut activity = Map::<OwnerId, f64>::default();
    for row in &whole.rows {
        *activity.entry(row.key.owner).or_default() += row.weights[SAMPLES] as f64;
    }
    let run = &mut whole.head;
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

fn has_addresses(tables: &Tables) -> bool {
    let mut places = tables.frames.iter().map(|(place, _)| *place);
    places.any(|place| place != Place::whole_function(place.symbol))
}

/// The `kept` below which [`coarsen`] makes a run without addresses smaller.
pub fn kept_to_shrink(run: &CompactRun) -> usize {
    let has_callers = run.tables.stacks.iter().any(|stack| stack.len() > 1);
    let rows = run.rows.len() / if has_callers { 1 } else { 2 };
    rows.max(run.head.measures.len())
}

/// Leaves `kept` whole stacks, as many functions without callers, and `[other]` in each cgroup.
pub fn coarsen(mut run: CompactRun, kept: usize) -> CompactRun {
    drop_measure_labels(&mut run.head, kept);
    run.head.contended_lines.truncate(kept);
    drop_owners(&mut run, kept.saturating_mul(4).max(LEAST_OWNERS));
    if run.rows.len() > kept && has_addresses(&run.tables) {
        // A stack's weight is that of all its addresses.
        run = merge_equals(run);
    }
    if run.rows.len() > kept {
        drop_callers(&mut run, kept);
    }
    run = merge_equals(run);
    let functions = kept.saturating_mul(2);
    if run.rows.len() > functions {
        drop_functions(&mut run, functions);
        run = merge_equals(run);
    }
    run
}
