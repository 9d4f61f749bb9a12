//! What happens to a resting session's CPUs and pairs between two records. It is applied in time order with them.

use super::Dispatcher;
use crate::decode::record::Sample;
use crate::decode::tracepoint::Field;
use crate::model::{CpuId, Pid};
use crate::sample::aux_stream::Untimed;
use crate::sample::pairs::{End, Start, Tracing};
use crate::tasks::Tasks;

/// The role of `sched_migrate_task`, which no decoder reads.
pub const MIGRATION: usize = usize::MAX;

#[derive(Clone, Copy)]
pub struct MigrationFields {
    pub thread: Field,
    pub destination: Field,
}

#[derive(Clone, Copy)]
pub struct NextTracing {
    pub tracing: Tracing,
    /// The CPU rests after so long.
    pub length: Option<u64>,
}

pub enum Change {
    Tracing(CpuId, Tracing),
    AtNextSwitch(CpuId, NextTracing),
    /// The CPU's records so far do not go on from here.
    Untraced(CpuId),
    /// What became of a thread's pair, if that is one that is followed.
    Followed(Pid, End),
}

impl Dispatcher {
    pub fn schedule(&mut self, time: u64, change: Change) {
        let index = self.changes.partition_point(|(later, _)| *later > time);
        self.changes.insert(index, (time, change));
    }

    /// Nothing that starts on this CPU from the next record on is timed, whatever was scheduled.
    pub fn rest_at_once(&mut self, cpu: CpuId) {
        self.changes
            .retain(|(_, change)| !matches!(change, Change::Tracing(of, _) if *of == cpu));
        self.traced_cpus.entry(cpu).tracing = Tracing::Resting;
    }

    /// Applies the changes up to a time.
    #[inline]
    pub(super) fn apply_changes(&mut self, until: u64, tasks: &mut Tasks) {
        while let Some((time, change)) = self.changes.pop_if(|(time, _)| *time <= until) {
            self.apply_change(time, change, tasks);
        }
    }

    fn apply_change(&mut self, time: u64, change: Change, tasks: &mut Tasks) {
        match change {
            Change::Tracing(cpu, tracing) => {
                self.advance_streams(Some(cpu), time, Untimed::Wait, tasks);
                self.traced_cpus.entry(cpu).tracing = tracing;
            }
            Change::AtNextSwitch(cpu, next) => self.traced_cpus.entry(cpu).next = Some(next),
            Change::Untraced(cpu) => {
                let (decoder, mut sink) = self.decoder(0, tasks);
                decoder.note_untraced(cpu, &mut sink);
            }
            Change::Followed(tid, end) => {
                let (decoder, mut sink) = self.decoder(0, tasks);
                if decoder
                    .open_pair(tid)
                    .is_some_and(|start| start.is_followed)
                {
                    decoder.end_pair(tid, end, &mut sink);
                }
            }
        }
    }

    /// Begins the tracing that waited for a switch on this CPU.
    pub(super) fn begin_next_tracing(&mut self, cpu: CpuId, time: u64) {
        if let Some(traced) = self.traced_cpus.0.get_mut(cpu.0 as usize)
            && let Some(next) = traced.next.take()
        {
            traced.tracing = next.tracing;
            if let Some(length) = next.length {
                self.schedule(time + length, Change::Tracing(cpu, Tracing::Resting));
            }
        }
    }

    pub(super) fn apply_migration(&mut self, sample: &Sample, tasks: &mut Tasks) -> Option<()> {
        let fields = self.migration_fields?;
        self.traced_cpus.entry(sample.cpu?).migrations += 1;
        let tid = fields.thread.read(sample.raw)? as Pid;
        let destination = CpuId(fields.destination.read(sample.raw)? as u32);
        let (decoder, mut sink) = self.decoder(0, tasks);
        let start = decoder.open_pair(tid)?;
        match sink.cpus.moved(*start, Some(destination)) {
            Some(moved) => *start = moved,
            None => decoder.end_pair(tid, End::Void, &mut sink),
        }
        Some(())
    }

    /// Marks the open pairs on some CPUs that are not followed yet, and returns them.
    pub fn mark_as_followed(&mut self, cpus: &[CpuId]) -> Vec<(Pid, Start)> {
        let mut marked = Vec::new();
        for (tid, start) in self.first_decoder().open_pairs() {
            if !start.is_followed && start.cpu.is_some_and(|cpu| cpus.contains(&cpu)) {
                start.is_followed = true;
                marked.push((tid, *start));
            }
        }
        marked
    }

    /// Ends all open pairs as unseen, since the events were closed at this time.
    pub fn abandon_pairs(&mut self, time: u64, tasks: &mut Tasks) {
        let (decoder, mut sink) = self.decoder(0, tasks);
        let threads = Vec::from_iter(decoder.open_pairs().into_iter().map(|(tid, _)| tid));
        for tid in threads {
            decoder.end_pair(tid, End::Unseen(time), &mut sink);
        }
    }
}
