//! Keeps the records of switches, by which an AUX stream knows its threads, within the overhead budget.
//!
//! A resting CPU has both its hardware's sampling and those records on only in slices. The records bear perf's own
//! clock, which cannot be read. So a slice is timed from its first record, which the kernel writes as sampling starts.

use std::time::Duration;

use super::cpu_events::CpuEvents;
use super::pairs::Tracing;
use super::pipeline::{Change, Dispatcher, NextTracing};
use crate::kernel::{Node, monotonic_nanoseconds, time_until};
use crate::overhead::{Governor, Share, SliceShape, Step};

pub struct SwitchRests {
    pub governor: Governor,
    share: Share,
}

impl SwitchRests {
    /// `cost` is that of one record.
    pub fn new(node: &Node, cost: Duration) -> Self {
        let shape = SliceShape::WITHOUT_TAIL;
        Self {
            governor: Governor::new(cost, shape, monotonic_nanoseconds(), fastrand::Rng::new()),
            share: node.overhead.join(),
        }
    }

    pub fn time_to_wait(&self) -> Option<Duration> {
        self.governor.due().map(time_until)
    }

    /// Takes the steps that are due, just after all buffers were drained.
    pub fn govern(&mut self, all: &mut [CpuEvents], dispatcher: &mut Dispatcher) {
        let allowance = self.share.allowance(self.governor.demand());
        while let Some(step) = self.governor.step(monotonic_nanoseconds(), allowance) {
            let cpus = all
                .iter_mut()
                .filter(|events| step.cpus().contains(&events.cpu));
            let next = match step {
                Step::BeginSlice { length, weight, .. } => NextTracing {
                    tracing: Tracing::Slice {
                        weight: weight as f32,
                    },
                    length: Some(length),
                },
                Step::Resume(_) => NextTracing {
                    tracing: Tracing::Exact,
                    length: None,
                },
                // Their last records must be drained before they start again.
                Step::Rest(_) | Step::EndSlice(_) => {
                    for events in cpus {
                        events.rest_aux();
                    }
                    return;
                }
            };
            for events in cpus {
                let change = Change::AtNextSwitch(events.cpu, next);
                dispatcher.schedule(events.last_record + 1, change);
                events.resume_aux();
            }
        }
    }
}
