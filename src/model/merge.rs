//! Joins runs of one event: those of a session's window, or of several recordings.

use super::{ContendedLine, FinishedRun, Frame, FrameTable, OwnerId, StackSamples};

impl FinishedRun {
    /// Adds another run's samples, and what they come with. Its frames go into the table.
    fn add(&mut self, run: &Self, table: &mut FrameTable) {
        let add_function = |function: &_| table.add_function(Clone::clone(function));
        let functions: Vec<_> = run.functions.iter().map(add_function).collect();
        let mut frames = Vec::with_capacity(run.frames.len());
        for frame in run.frames.iter() {
            frames.push(table.add_frame(Frame {
                function: functions[frame.function as usize],
                ..frame.clone()
            }));
        }
        let first_owner = self.owners.len() as u32;
        let renumber = |owner: OwnerId| OwnerId(first_owner + owner.0);
        for samples in &run.stacks {
            let stack = samples.stack.iter().map(|frame| frames[*frame as usize]);
            self.stacks.push(StackSamples {
                owner: renumber(samples.owner),
                thread: samples.thread.clone(),
                stack: stack.collect(),
                own: frames[samples.own as usize],
                weights: samples.weights,
                levels: samples.levels.clone(),
                reason: samples.reason,
            });
        }
        for mut measure in run.measures.iter().cloned() {
            measure.owner = measure.owner.map(renumber);
            measure.victim = measure.victim.map(renumber);
            self.measures.push(measure);
        }
        self.owners.extend_from_slice(&run.owners);
        self.contended_lines.extend_from_slice(&run.contended_lines);
        self.samples += run.samples;
        self.time.extend(&run.time);
        self.dropped.merge(&run.dropped);
        for problem in &run.problems {
            if !self.problems.contains(problem) {
                self.problems.push(problem.clone());
            }
        }
    }

    /// One run with the samples of this one and of some later ones. It has no cgroup times.
    pub fn merged<'a>(&'a self, later: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut whole = Self {
            method: self.method.clone(),
            counts: self.counts,
            ..Self::default()
        };
        whole.time.start = self.time.start;
        let mut table = FrameTable::default();
        for run in [self].into_iter().chain(later) {
            whole.add(run, &mut table);
        }
        table.move_into(&mut whole);
        whole.contended_lines = ContendedLine::joined(whole.contended_lines);
        whole
    }
}
