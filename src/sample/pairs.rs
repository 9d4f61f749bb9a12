//! Waits and calls, which have a start and an end, on CPUs that may rest.
//!
//! On a resting CPU only the pairs that start in a slice are timed, and each stands for many. One that outlasts its
//! slice is followed to its end, so a long pair is as likely to be timed as a short one.

use super::pipeline::NextTracing;
use crate::model::CpuId;

/// Tracing slows only threads whose pairs are short, and so come in quick succession.
const LONGEST_SLOWED_PAIR: u64 = 64_000;

#[derive(Clone, Copy, Debug)]
pub struct Start {
    pub time: u64,
    /// Where its thread is.
    pub cpu: Option<CpuId>,
    /// The pairs that it stands for, by time alone.
    pub weight: f32,
    pub slowdown: f32,
    pub end_event: u8,
    pub is_followed: bool,
}

/// A whole number whose mean is this.
#[inline]
pub fn round_at_random(number: f32) -> u64 {
    if number == 1.0 {
        1
    } else {
        (number + fastrand::f32()) as u64
    }
}

impl Start {
    /// How many pairs it counts as, given its length.
    #[inline]
    pub fn times(&self, length: u64) -> u64 {
        let slowdown = if length < LONGEST_SLOWED_PAIR {
            self.slowdown
        } else {
            1.0
        };
        round_at_random(self.weight * slowdown)
    }
}

/// What became of a pair, if its decoder did not see the end itself.
#[derive(Clone, Copy, Debug)]
pub enum End {
    At(u64),
    /// It was still open at this time, and its end will not be seen.
    Unseen(u64),
    /// It was no pair, or the pairs of the slices stand for it.
    Void,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tracing {
    #[default]
    Exact,
    Resting,
    Slice {
        weight: f32,
    },
}

#[derive(Clone, Copy, Default)]
pub struct TracedCpu {
    pub tracing: Tracing,
    /// See [`crate::overhead::Slowdown`].
    pub slowdown: f32,
    /// Those that it has reported.
    pub migrations: u64,
    /// It begins with the next record of a switch.
    pub next: Option<NextTracing>,
}

/// How each CPU is traced at the time of the current record.
#[derive(Default)]
pub struct TracedCpus(pub Vec<TracedCpu>);

impl TracedCpus {
    pub fn entry(&mut self, cpu: CpuId) -> &mut TracedCpu {
        let index = cpu.0 as usize;
        self.0
            .resize(self.0.len().max(index + 1), TracedCpu::default());
        &mut self.0[index]
    }

    #[inline]
    fn get(&self, cpu: Option<CpuId>) -> TracedCpu {
        let traced = cpu.and_then(|cpu| self.0.get(cpu.0 as usize));
        traced.copied().unwrap_or_default()
    }

    /// How many samples one stands for that is taken on this CPU now. `None` while it rests.
    #[inline]
    pub fn sample_weight(&self, cpu: Option<CpuId>) -> Option<f32> {
        let traced = self.get(cpu);
        match traced.tracing {
            Tracing::Exact => Some(1.0),
            Tracing::Resting => None,
            Tracing::Slice { weight } => Some(weight * traced.slowdown.max(1.0)),
        }
    }

    /// `None` if what starts now on this CPU is not timed.
    #[inline]
    pub fn start(&self, time: u64, cpu: Option<CpuId>) -> Option<Start> {
        let exact = Start {
            time,
            cpu,
            weight: 1.0,
            slowdown: 1.0,
            end_event: 0,
            is_followed: false,
        };
        self.moved(exact, cpu)
    }

    /// A pair whose thread goes to a CPU now. `None` if it is no longer timed.
    #[inline]
    pub fn moved(&self, start: Start, cpu: Option<CpuId>) -> Option<Start> {
        let traced = self.get(cpu);
        match traced.tracing {
            _ if start.is_followed => Some(start),
            Tracing::Exact => Some(Start { cpu, ..start }),
            Tracing::Resting => None,
            Tracing::Slice { weight } => Some(Start {
                cpu,
                weight: weight.max(start.weight),
                slowdown: traced.slowdown.max(1.0),
                ..start
            }),
        }
    }
}
