//! Joins the runs of one event from several recordings.

use super::frames::FrameTable;
use crate::model::{FinishedRun, Frame, OwnerId};

/// Adds a run's frames to the table, and makes its stacks refer to them there.
fn move_frames(run: &mut FinishedRun, table: &mut FrameTable) {
    let mut new_indexes = Vec::with_capacity(run.frames.len());
    for frame in run.frames.iter() {
        let function = table.add_function(run.functions[frame.function as usize].clone());
        new_indexes.push(table.add_frame(Frame {
            function,
            ..frame.clone()
        }));
    }
    for samples in &mut run.stacks {
        samples.stack = samples
            .stack
            .iter()
            .map(|frame| new_indexes[*frame as usize])
            .collect();
        samples.own = new_indexes[samples.own as usize];
    }
}

pub fn merge(mut whole: FinishedRun, others: Vec<FinishedRun>) -> FinishedRun {
    if others.is_empty() {
        return whole;
    }
    let mut table = FrameTable::default();
    move_frames(&mut whole, &mut table);
    for mut run in others {
        move_frames(&mut run, &mut table);
        let first_owner = whole.owners.len() as u32;
        let renumber = |owner: OwnerId| OwnerId(first_owner + owner.0);
        for mut samples in run.stacks {
            samples.owner = renumber(samples.owner);
            whole.stacks.push(samples);
        }
        for mut measure in run.measures {
            measure.owner = measure.owner.map(renumber);
            measure.victim = measure.victim.map(renumber);
            whole.measures.push(measure);
        }
        whole.owners.extend(run.owners);
        whole.contended_lines.extend(run.contended_lines);
        whole.samples += run.samples;
        whole.time.duration += run.time.duration;
        whole.time.lost += run.time.lost;
        whole.dropped.merge(&run.dropped);
        for problem in run.problems {
            if !whole.problems.contains(&problem) {
                whole.problems.push(problem);
            }
        }
    }
    table.move_into(&mut whole);
    whole
}
