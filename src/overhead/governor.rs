//! Decides on which CPUs a source rests, and when those have their slices.
//!
//! While any CPU rests, time is cut into cycles. Each has one slice, at a random place, which all resting CPUs share.
//! A cycle's length is fixed before it begins, so every moment in it has the same known chance to be in the slice.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Credit;
use crate::model::{CpuId, Overhead};

/// Slices are planned to take this part of the allowance. The rest is for what a measured cost leaves out, such as
/// the workload's colder caches.
const PLANNED_PART: f64 = 0.5;
/// A cycle wakes the agent a few times, so it is never shorter than this.
const SHORTEST_CYCLE: f64 = 100e6;
const LONGEST_CYCLE: f64 = 60e9;
const LARGEST_DUTY: f64 = 0.5;
/// A CPU stops resting once its load would be this part of the allowance.
const QUIET_PART: f64 = 0.8;

#[derive(Clone, Copy)]
pub struct SliceShape {
    pub shortest: Duration,
    /// How long the source stays on after a slice, to see the end of what began in it.
    pub tail: Duration,
}

impl SliceShape {
    /// For a source that waits for the end of nothing.
    pub const WITHOUT_TAIL: Self = Self {
        shortest: Duration::from_millis(3),
        tail: Duration::ZERO,
    };
}

/// What the source is to do now.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Rest(Vec<CpuId>),
    Resume(Vec<CpuId>),
    /// What begins within `length` stands for `weight` times as much.
    BeginSlice {
        cpus: Vec<CpuId>,
        length: u64,
        weight: f64,
    },
    EndSlice(Vec<CpuId>),
}

impl Step {
    pub fn cpus(&self) -> &[CpuId] {
        match self {
            Self::Rest(cpus)
            | Self::Resume(cpus)
            | Self::EndSlice(cpus)
            | Self::BeginSlice { cpus, .. } => cpus,
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Exact,
    Resting,
    InSlice,
}

#[derive(Default)]
struct Cpu {
    mode: Mode,
    credit: Credit,
    /// Since the last step.
    spent: f64,
    /// Since the slice began.
    spent_in_slice: f64,
    /// What the source took of the last slice.
    slice_load: f64,
    /// What the source would take if it never rested.
    demand: f64,
}

#[derive(Clone, Copy)]
enum Phase {
    BeforeSlice {
        start: u64,
    },
    /// It counts from the step after the one that began it, since turning many CPUs on takes a while.
    Beginning,
    InSlice {
        since: u64,
    },
    AfterSlice,
}

#[derive(Clone, Copy)]
struct Cycle {
    phase: Phase,
    slice_length: u64,
    weight: f64,
    end: u64,
}

pub struct Governor {
    cost: Duration,
    shape: SliceShape,
    cpus: BTreeMap<CpuId, Cpu>,
    /// `None` while no CPU rests.
    cycle: Option<Cycle>,
    /// All CPUs rest as soon as one does.
    are_cpus_tied: bool,
    now: u64,
    rng: fastrand::Rng,
}

impl Governor {
    /// `cost` is the time that one event takes from its CPU.
    pub fn new(cost: Duration, shape: SliceShape, now: u64, rng: fastrand::Rng) -> Self {
        Self {
            cost,
            shape,
            cpus: BTreeMap::new(),
            cycle: None,
            are_cpus_tied: false,
            now,
            rng,
        }
    }

    pub fn cost(&self) -> Duration {
        self.cost
    }

    pub fn note_events(&mut self, cpu: CpuId, events: u64) {
        self.note_time(cpu, self.cost.mul_f64(events as f64));
    }

    /// Notes time that was taken from a CPU in some other way.
    pub fn note_time(&mut self, cpu: CpuId, time: Duration) {
        self.cpus.entry(cpu).or_default().spent += time.as_nanos() as f64;
    }

    /// For a CPU whose events were closed. If it comes back, it is not resting.
    pub fn forget(&mut self, cpu: CpuId) {
        self.cpus.remove(&cpu);
    }

    /// The load on the busiest CPU, if the source never rested.
    pub fn demand(&self) -> f64 {
        self.cpus.values().map(|cpu| cpu.demand).fold(0.0, f64::max)
    }

    pub fn mode_of(&self, cpu: CpuId) -> Mode {
        self.cpus.get(&cpu).map_or(Mode::Exact, |cpu| cpu.mode)
    }

    /// The load on a CPU in its last slice.
    pub fn slice_load_of(&self, cpu: CpuId) -> f64 {
        self.cpus.get(&cpu).map_or(0.0, |cpu| cpu.slice_load)
    }

    /// From now on all CPUs rest and resume together.
    pub fn tie_cpus(&mut self) {
        self.are_cpus_tied = true;
    }

    pub fn is_resting(&self) -> bool {
        self.cycle.is_some()
    }

    pub fn is_in_slice(&self) -> bool {
        self.cpus.values().any(|cpu| cpu.mode == Mode::InSlice)
    }

    pub fn overhead(&self) -> Overhead {
        let cpus = || self.cpus.values();
        Overhead {
            cost: self.cost,
            ratio: cpus().map(|cpu| cpu.credit.mean_load()).fold(0.0, f64::max),
            coverage: cpus().map(|cpu| cpu.credit.coverage()).fold(1.0, f64::min),
            resting_cpus: cpus().filter(|cpu| cpu.mode != Mode::Exact).count(),
        }
    }

    /// When the next step is due, unless events bring one on sooner.
    pub fn due(&self) -> Option<u64> {
        let cycle = self.cycle?;
        Some(match cycle.phase {
            Phase::BeforeSlice { start } => start,
            Phase::Beginning => self.now,
            Phase::InSlice { since } => {
                since + cycle.slice_length + self.shape.tail.as_nanos() as u64
            }
            Phase::AfterSlice => cycle.end,
        })
    }

    /// Puts the CPUs that pass a test into a mode, and returns them.
    fn change(&mut self, mode: Mode, test: impl Fn(&Cpu) -> bool) -> Vec<CpuId> {
        let mut changed = Vec::new();
        for (id, cpu) in &mut self.cpus {
            if cpu.mode != mode && test(cpu) {
                cpu.mode = mode;
                changed.push(*id);
            }
        }
        changed
    }

    fn pass_time(&mut self, now: u64, allowance: f64) {
        let time = now.saturating_sub(self.now) as f64;
        self.now = self.now.max(now);
        for cpu in self.cpus.values_mut() {
            let spent = std::mem::take(&mut cpu.spent);
            let rested = if cpu.mode == Mode::Resting { time } else { 0.0 };
            cpu.credit.pass(time, spent, rested, allowance);
            match cpu.mode {
                Mode::Exact => cpu.demand = cpu.credit.present_load(),
                Mode::InSlice => cpu.spent_in_slice += spent,
                Mode::Resting => cpu.spent_in_slice = 0.0,
            }
        }
    }

    /// `None` if no CPU rests.
    fn plan_cycle(&mut self, allowance: f64) -> Option<Cycle> {
        let resting = || self.cpus.values().filter(|cpu| cpu.mode != Mode::Exact);
        let demand = resting().map(|cpu| cpu.demand).reduce(f64::max)?;
        let debt = resting()
            .map(|cpu| cpu.credit.debt(allowance))
            .fold(0.0, f64::max);
        let planned = allowance * PLANNED_PART;
        let duty = (planned / demand).min(LARGEST_DUTY);
        let tail = self.shape.tail.as_nanos() as f64;
        let time_on = (self.shape.shortest.as_nanos() as f64 + tail).max(duty * SHORTEST_CYCLE);
        let length = (time_on / duty + debt / planned).min(LONGEST_CYCLE);
        let start = self.now + (self.rng.f64() * (length - time_on)) as u64;
        Some(Cycle {
            phase: Phase::BeforeSlice { start },
            slice_length: (time_on - tail) as u64,
            weight: length / (time_on - tail),
            end: self.now + length as u64,
        })
    }

    fn advance_cycle(&mut self, mut cycle: Cycle, allowance: f64) -> Option<Step> {
        let step = match cycle.phase {
            Phase::BeforeSlice { .. } => {
                cycle.phase = Phase::Beginning;
                Step::BeginSlice {
                    cpus: self.change(Mode::InSlice, |cpu| cpu.mode == Mode::Resting),
                    length: cycle.slice_length,
                    weight: cycle.weight,
                }
            }
            Phase::Beginning => {
                cycle.phase = Phase::InSlice { since: self.now };
                self.cycle = Some(cycle);
                return None;
            }
            Phase::InSlice { since } => {
                cycle.phase = Phase::AfterSlice;
                for cpu in self
                    .cpus
                    .values_mut()
                    .filter(|cpu| cpu.mode == Mode::InSlice)
                {
                    cpu.slice_load = (cpu.spent_in_slice / (self.now - since) as f64).min(1.0);
                    // A workload that shares its CPU misses some slices whole. Taken for quiet after one of those,
                    // the CPU would run into debt, and the long cycles that pay for it have few slices.
                    cpu.demand = cpu.demand.midpoint(cpu.slice_load);
                }
                Step::EndSlice(self.change(Mode::Resting, |cpu| cpu.mode == Mode::InSlice))
            }
            Phase::AfterSlice => {
                let is_quiet = |cpu: &Cpu| {
                    cpu.demand <= allowance * QUIET_PART && cpu.credit.debt(allowance) == 0.0
                };
                let may_resume = !self.are_cpus_tied || self.cpus.values().all(is_quiet);
                let quiet = self.change(Mode::Exact, |cpu| may_resume && is_quiet(cpu));
                self.cycle = self.plan_cycle(allowance);
                return (!quiet.is_empty()).then_some(Step::Resume(quiet));
            }
        };
        self.cycle = Some(cycle);
        Some(step)
    }

    /// The source notes its events, and then takes steps until there is none. `allowance` is the load that it may
    /// put on each CPU.
    pub fn step(&mut self, now: u64, allowance: f64) -> Option<Step> {
        self.pass_time(now, allowance);
        if allowance.is_infinite() {
            self.cycle.take()?;
            return Some(Step::Resume(self.change(Mode::Exact, |_| true)));
        }
        let all_rest = self.are_cpus_tied && self.is_resting();
        let spent = self.change(Mode::Resting, |cpu| {
            cpu.mode == Mode::Exact && (all_rest || cpu.credit.debt(allowance) > 0.0)
        });
        if !spent.is_empty() {
            self.cycle = self.cycle.or_else(|| self.plan_cycle(allowance));
            return Some(Step::Rest(spent));
        }
        let cycle = self.cycle.filter(|_| self.due() <= Some(self.now))?;
        self.advance_cycle(cycle, allowance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;
    const TICK: u64 = MS / 4;
    const BUDGET: f64 = 0.01;
    /// A source looks at its rings this often, unless a step is due.
    const POLL_INTERVAL: u64 = 40 * MS;

    /// What became of one CPU.
    #[derive(Clone, Default)]
    struct Outcome {
        events: f64,
        estimate: f64,
        traced: f64,
        first_rest: Option<u64>,
        is_exact: bool,
    }

    /// Each event costs 1 µs. `rate` gives a CPU's events a second at a time.
    fn simulate(
        seconds: u64,
        seed: u64,
        cpus: u32,
        rate: impl Fn(u32, u64) -> u64,
    ) -> Vec<Outcome> {
        let shape = SliceShape {
            shortest: Duration::from_millis(2),
            tail: Duration::from_micros(500),
        };
        let rng = fastrand::Rng::with_seed(seed);
        let mut governor = Governor::new(Duration::from_micros(1), shape, 0, rng);
        let exact = Outcome {
            is_exact: true,
            ..Outcome::default()
        };
        let mut outcomes = vec![exact; cpus as usize];
        // For a CPU that is on, until when its events count, and for how many.
        let mut windows = vec![Some((u64::MAX, 1.0)); cpus as usize];
        for now in (0..seconds * 1000 * MS).step_by(TICK as usize) {
            let is_awake = now % POLL_INTERVAL == 0 || governor.due().is_some_and(|due| due <= now);
            while is_awake && let Some(step) = governor.step(now, BUDGET) {
                let (cpus, window) = match &step {
                    Step::Rest(cpus) | Step::EndSlice(cpus) => (cpus, None),
                    Step::Resume(cpus) => (cpus, Some((u64::MAX, 1.0))),
                    Step::BeginSlice {
                        cpus,
                        length,
                        weight,
                    } => (cpus, Some((now + length, *weight))),
                };
                for cpu in cpus {
                    windows[cpu.0 as usize] = window;
                    outcomes[cpu.0 as usize].first_rest.get_or_insert(now);
                    outcomes[cpu.0 as usize].is_exact = matches!(step, Step::Resume(_));
                }
            }
            for (cpu, outcome) in (0..).zip(&mut outcomes) {
                let events = rate(cpu, now) * TICK / (1000 * MS);
                outcome.events += events as f64;
                if let Some((until, weight)) = windows[cpu as usize] {
                    governor.note_events(CpuId(cpu), events);
                    outcome.traced += events as f64;
                    let part = until.saturating_sub(now).min(TICK) as f64 / TICK as f64;
                    outcome.estimate += events as f64 * weight * part;
                }
            }
        }
        outcomes
    }

    #[test]
    fn each_cpu_stays_within_the_budget_and_is_estimated_by_itself_and_a_quiet_one_is_exact() {
        let outcomes = simulate(20, 1, 3, |cpu, _| [8000, 40_000, 600_000][cpu as usize]);
        assert_eq!(
            (outcomes[0].first_rest, outcomes[0].estimate),
            (None, outcomes[0].events)
        );
        for busy in &outcomes[1..] {
            assert!(busy.traced * 1e-6 / 20.0 <= BUDGET, "{}", busy.traced);
            assert!(
                (busy.estimate / busy.events - 1.0).abs() < 0.03,
                "{}",
                busy.estimate / busy.events
            );
        }
    }

    #[test]
    fn it_rests_within_100_ms_of_a_workload_turning_busy_and_is_exact_again_after_it() {
        let busy = 1000 * MS..3000 * MS;
        let outcomes = simulate(
            5,
            2,
            1,
            |_, now| if busy.contains(&now) { 100_000 } else { 0 },
        );
        assert!((1000 * MS..1100 * MS).contains(&outcomes[0].first_rest.unwrap()));
        assert!(outcomes[0].is_exact);
    }

    #[test]
    fn a_workload_that_takes_turns_with_one_that_never_switches_is_estimated_within_a_tenth() {
        let turns = |_, now: u64| 600_000 * (now / (4 * MS) % 2);
        for seed in 0..12 {
            let outcome = &simulate(120, seed, 1, turns)[0];
            let ratio = outcome.estimate / outcome.events;
            assert!((ratio - 1.0).abs() < 0.1, "seed {seed}: {ratio}");
        }
    }

    #[test]
    fn a_workload_that_comes_in_regular_bursts_is_estimated_without_bias() {
        let bursts = |_, now: u64| {
            if now % (100 * MS) < 30 * MS {
                200_000
            } else {
                0
            }
        };
        let outcomes: Vec<_> = (0..8)
            .flat_map(|seed| simulate(30, seed, 1, bursts))
            .collect();
        let sum = |of: fn(&Outcome) -> f64| outcomes.iter().map(of).sum::<f64>();
        let ratio = sum(|one| one.estimate) / sum(|one| one.events);
        assert!((ratio - 1.0).abs() < 0.1, "{ratio}");
        assert!(sum(|one| one.traced) * 1e-6 / 240.0 <= BUDGET * 1.05);
    }
}
