//! Keeps the events of chosen processes within the overhead budget, by resting those of the threads that switch most.
//!
//! A thread's events go with it from CPU to CPU. So the governor sees one CPU, which stands for the busiest.

use std::time::{Duration, Instant};

use super::rests;
use super::thread_events::ThreadEvents;
use crate::kernel::{Node, instant_at, monotonic_nanoseconds};
use crate::model::{CpuId, Overhead};
use crate::overhead::{Activity, Board, Governor, Mode, Share};

const BUSIEST_CPU: CpuId = CpuId(0);
/// A thread's events cannot wake the agent, so their switches are read this often.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// With many threads, the time between two checks is this many times what one takes.
const CHECK_SPACING: u32 = 200;
/// The threads that stay exact while others rest take at most this part of the allowance.
const QUIET_PART: f64 = 0.5;

pub struct ProcessRests {
    governor: Governor,
    board: Board,
    share: Share,
    checked: Instant,
    next_check: Instant,
}

/// The switches on the busiest CPU in so many nanoseconds. Threads that ran for longer than that had several CPUs.
fn busiest_switches(threads: &[Activity], time: f64) -> f64 {
    let mut all = Activity::default();
    for thread in threads {
        all.add(thread);
    }
    let on_one_cpu = |activity: &Activity| activity.switches / (activity.time / time).max(1.0);
    let each = threads.iter().chain([&all]).map(on_one_cpu);
    each.fold(0.0, f64::max)
}

impl ProcessRests {
    /// `cost` is what the events take of one switch.
    pub fn new(node: &Node, cost: Duration) -> Self {
        let now = Instant::now();
        Self {
            governor: rests::governor(cost),
            board: node.overhead.clone(),
            share: node.overhead.join(),
            checked: now,
            next_check: now,
        }
    }

    pub fn cost(&self) -> Duration {
        self.governor.cost()
    }

    pub fn overhead(&self) -> Overhead {
        self.governor.overhead()
    }

    /// When [`Self::govern`] has something to do.
    pub fn due(&self) -> Option<Instant> {
        let has_checks = self.board.has_budget() || self.governor.is_resting();
        let step = self.governor.due().map(instant_at);
        let check = has_checks.then_some(self.next_check);
        step.into_iter().chain(check).min()
    }

    /// Each change interrupts the CPU that runs the thread, which is charged for it.
    fn change(&mut self, threads: &mut [&mut ThreadEvents], mode: Mode) {
        let start = Instant::now();
        for thread in threads {
            if thread.mode() != Mode::Exact {
                thread.set_mode(mode);
            }
        }
        self.governor.note_time(BUSIEST_CPU, start.elapsed());
    }

    pub fn govern(&mut self, threads: &mut [&mut ThreadEvents]) {
        let start = Instant::now();
        let traced = Vec::from_iter(threads.iter_mut().map(|thread| thread.take_traced()));
        self.next_check = start + CHECK_INTERVAL.max(start.elapsed() * CHECK_SPACING);
        let time = (start - std::mem::replace(&mut self.checked, start)).as_nanos() as f64;
        let switches = busiest_switches(&traced, time);
        self.governor.note_events(BUSIEST_CPU, switches as u64);
        let allowance = self.share.allowance(self.governor.demand());
        while self
            .governor
            .step(monotonic_nanoseconds(), allowance)
            .is_some()
        {
            self.change(threads, self.governor.mode_of(BUSIEST_CPU));
        }
        let mode = self.governor.mode_of(BUSIEST_CPU);
        if mode == Mode::Exact {
            return;
        }
        let cost = self.governor.cost().as_nanos() as f64;
        let quiet_switches = time * allowance * QUIET_PART / cost / threads.len() as f64;
        for (thread, traced) in threads.iter_mut().zip(&traced) {
            // One switch in a short time says nothing of a rate.
            if thread.mode() == Mode::Exact && traced.switches > quiet_switches.max(1.0) {
                thread.set_mode(mode);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_are_spread_over_the_cpus_that_ran_them_and_no_idle_neighbour_hides_a_busy_thread() {
        let thread = |time, switches| Activity {
            time,
            switches,
            ..Activity::default()
        };
        let busiest = |threads: &[Activity]| busiest_switches(threads, 100.0);
        assert_eq!(busiest(&vec![thread(1.0, 10.0); 50]), 500.0);
        assert_eq!(busiest(&vec![thread(50.0, 10.0); 50]), 20.0);
        assert_eq!(busiest(&[thread(50.0, 900.0), thread(6400.0, 0.0)]), 900.0);
    }
}
