//! Keeps a session that traces switches or calls within the overhead budget, by resting its busy CPUs.
//!
//! A resting CPU is traced in a slice. Its first event is then only counted for a while, which tells how much the
//! tracing slowed it. For the rest of the cycle it is off.

use std::cmp::Reverse;
use std::time::Duration;

use super::cpu_events::CpuEvents;
use super::followers::Followers;
use super::pairs::{End, Tracing};
use super::pipeline::{Change, Dispatcher};
use super::plan::RestPlan;
use crate::kernel::{Control, Event, Node, monotonic_nanoseconds, time_until};
use crate::model::{CpuId, Map};
use crate::overhead::{Governor, Share, SliceShape, Slowdown, Step};

const SLICE: SliceShape = SliceShape {
    shortest: Duration::from_millis(2),
    tail: Duration::from_micros(500),
};
/// How long the first event is counted after a slice, in nanoseconds.
const COUNTING_TIME: u64 = 8_000_000;
/// So many counted hits are charged as one record.
const HITS_A_RECORD: u64 = 5;
/// The CPU stays traced while followers are opened, so only the youngest pairs get one.
const MAX_NEW_FOLLOWERS: usize = 32;
/// The rate of migrations is judged over at least this long, in nanoseconds.
const MIGRATION_WINDOW: u64 = 500_000_000;

/// The first event's count at a time.
#[derive(Clone, Copy, Default)]
struct Mark {
    hits: u64,
    time: u64,
}

#[derive(Default)]
struct RestingCpu {
    mark: Mark,
    /// While this is set, the first event is counted.
    counting_until: Option<u64>,
    /// The first since the last slice. A rest begins just when the workload has had its turn, so the rate after it
    /// would be too low where the CPU is shared.
    counted_rate: Option<f64>,
    last_counted_rate: f64,
    slowdown: Slowdown,
}

impl RestingCpu {
    /// The hits since the last call, and how many that is a second.
    fn take_hits(&mut self, events: &CpuEvents) -> (u64, f64) {
        let mark = Mark {
            hits: events.hits(),
            time: monotonic_nanoseconds(),
        };
        let before = std::mem::replace(&mut self.mark, mark);
        let hits = mark.hits.saturating_sub(before.hits);
        (
            hits,
            1e9 * hits as f64 / (mark.time - before.time).max(1) as f64,
        )
    }

    fn begin_counting(&mut self, events: &CpuEvents) {
        events.count_only();
        self.take_hits(events);
        self.counting_until = Some(self.mark.time + COUNTING_TIME);
    }

    fn end_counting(&mut self, events: &CpuEvents, governor: &mut Governor) {
        if let Some(until) = self.counting_until.take() {
            let (hits, rate) = self.take_hits(events);
            events.stop_counting();
            governor.note_events(events.cpu, hits / HITS_A_RECORD);
            // A slice that comes at once leaves too little time for a rate.
            if self.mark.time + COUNTING_TIME / 2 >= until {
                self.counted_rate.get_or_insert(rate);
            }
        }
    }
}

pub struct Resting {
    pub governor: Governor,
    share: Share,
    are_pairs_counted: bool,
    cpus: Map<CpuId, RestingCpu>,
    /// `None` if each sample is whole by itself.
    pub followers: Option<Followers>,
    /// While some CPUs rest and others do not, these tell of threads that take an open pair to a resting one.
    migration_events: Vec<Box<dyn Event>>,
    are_migrations_traced: bool,
    migrations_judged: u64,
}

impl Resting {
    pub fn new(
        node: &Node,
        plan: RestPlan,
        cost: Duration,
        migration_events: Vec<Box<dyn Event>>,
    ) -> Self {
        let followers = plan.followed_by.map(|by| Followers::new(node, by));
        let now = monotonic_nanoseconds();
        Self {
            governor: Governor::new(cost, SLICE, now, fastrand::Rng::new()),
            share: node.overhead.join(),
            are_pairs_counted: plan.are_counted,
            cpus: Map::default(),
            followers,
            migration_events,
            are_migrations_traced: false,
            migrations_judged: now,
        }
    }

    /// The time until it has something to do.
    pub fn time_to_wait(&self) -> Option<Duration> {
        let countings = self.cpus.values().filter_map(|cpu| cpu.counting_until);
        countings.chain(self.governor.due()).min().map(time_until)
    }

    fn trace_migrations(&mut self, is_wanted: bool) {
        if std::mem::replace(&mut self.are_migrations_traced, is_wanted) != is_wanted {
            for event in &self.migration_events {
                let _ = event.control(if is_wanted {
                    Control::Enable
                } else {
                    Control::Disable
                });
            }
        }
    }

    /// Migrations cannot rest. If they alone cost much, all CPUs rest together, which needs none.
    fn judge_migrations(&mut self, allowance: f64, dispatcher: &mut Dispatcher) {
        let now = monotonic_nanoseconds();
        if now - self.migrations_judged < MIGRATION_WINDOW {
            return;
        }
        let time = now - std::mem::replace(&mut self.migrations_judged, now);
        let cpus = dispatcher.traced_cpus.0.iter_mut();
        let most = cpus.map(|cpu| std::mem::take(&mut cpu.migrations)).max();
        let spent = self.governor.cost().as_nanos() as f64 * most.unwrap_or(0) as f64;
        if spent / time as f64 > allowance / 4.0 {
            self.governor.tie_cpus();
        }
    }

    /// Has the open pairs of some CPUs followed, or else ended as unseen.
    fn follow_pairs(&mut self, cpus: &[CpuId], dispatcher: &mut Dispatcher) {
        let Some(followers) = &mut self.followers else {
            return;
        };
        let mut pairs = dispatcher.mark_as_followed(cpus);
        pairs.sort_by_key(|(_, start)| Reverse(start.time));
        for (index, (tid, start)) in pairs.iter().enumerate() {
            if index < MAX_NEW_FOLLOWERS {
                followers.follow(*tid, start, dispatcher);
            } else {
                let now = monotonic_nanoseconds();
                dispatcher.schedule(now, Change::Followed(*tid, End::Unseen(now)));
            }
        }
    }

    fn stop_tracing(&mut self, events: &mut CpuEvents, dispatcher: &mut Dispatcher) {
        events.rest();
        dispatcher.schedule(monotonic_nanoseconds(), Change::Untraced(events.cpu));
        let cpu = self.cpus.entry(events.cpu).or_default();
        if self.are_pairs_counted {
            cpu.begin_counting(events);
        }
    }

    /// Returns the time from which the CPU is traced.
    fn start_tracing(&mut self, events: &CpuEvents, dispatcher: &mut Dispatcher) -> u64 {
        let cpu = self.cpus.entry(events.cpu).or_default();
        cpu.end_counting(events, &mut self.governor);
        // Counting leaves a stray record.
        dispatcher.schedule(monotonic_nanoseconds(), Change::Untraced(events.cpu));
        events.trace();
        cpu.take_hits(events);
        cpu.mark.time
    }

    fn measure_slowdown(&mut self, events: &CpuEvents, dispatcher: &mut Dispatcher) {
        if let Some(cpu) = self
            .cpus
            .get_mut(&events.cpu)
            .filter(|_| self.are_pairs_counted)
        {
            let (_, traced_rate) = cpu.take_hits(events);
            let load = self.governor.slice_load_of(events.cpu);
            cpu.last_counted_rate = cpu.counted_rate.take().unwrap_or(cpu.last_counted_rate);
            let slowdown = (cpu.slowdown).update(cpu.last_counted_rate, traced_rate, load);
            dispatcher.traced_cpus.entry(events.cpu).slowdown = slowdown as f32;
        }
    }

    /// The next step that is due, once the CPUs' records have been noted.
    pub fn next_step(&mut self, all: &[CpuEvents], dispatcher: &mut Dispatcher) -> Option<Step> {
        let allowance = self.share.allowance(self.governor.demand());
        let now = monotonic_nanoseconds();
        for events in all {
            if let Some(cpu) = self.cpus.get_mut(&events.cpu)
                && cpu.counting_until.is_some_and(|until| until <= now)
            {
                cpu.end_counting(events, &mut self.governor);
            }
        }
        self.judge_migrations(allowance, dispatcher);
        let step = self.governor.step(now, allowance)?;
        if let Step::EndSlice(cpus) = &step {
            for events in all.iter().filter(|events| cpus.contains(&events.cpu)) {
                self.measure_slowdown(events, dispatcher);
            }
        }
        Some(step)
    }

    /// For a step that stops tracing, all records that were drained must have been processed.
    pub fn take_step(&mut self, step: &Step, all: &mut [CpuEvents], dispatcher: &mut Dispatcher) {
        let resting_cpus = self.governor.overhead().resting_cpus;
        let wants_migrations = resting_cpus > 0 && resting_cpus < all.len();
        self.trace_migrations(self.are_migrations_traced || wants_migrations);
        if let Step::Rest(cpus) | Step::EndSlice(cpus) = step {
            self.follow_pairs(cpus, dispatcher);
        }
        for events in all
            .iter_mut()
            .filter(|events| step.cpus().contains(&events.cpu))
        {
            let cpu = events.cpu;
            match step {
                Step::Rest(_) | Step::EndSlice(_) => {
                    dispatcher.rest_at_once(cpu);
                    self.stop_tracing(events, dispatcher);
                }
                Step::BeginSlice { length, weight, .. } => {
                    let time = self.start_tracing(events, dispatcher);
                    let slice = Tracing::Slice {
                        weight: *weight as f32,
                    };
                    dispatcher.schedule(time, Change::Tracing(cpu, slice));
                    dispatcher.schedule(time + length, Change::Tracing(cpu, Tracing::Resting));
                }
                Step::Resume(_) => {
                    let time = self.start_tracing(events, dispatcher);
                    dispatcher.rest_at_once(cpu);
                    dispatcher.schedule(time, Change::Tracing(cpu, Tracing::Exact));
                    events.is_resting = false;
                }
            }
        }
        self.trace_migrations(wants_migrations);
    }
}
