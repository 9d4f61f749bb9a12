//! Tries again what a plan could not count, without disturbing what it does count.

use std::time::{Duration, Instant};

use super::fit::{Part, TRIAL, trial_target};
use super::perf_group::PerfGroup;
use super::plan::Plan;
use super::switch_sampler::Probe;
use crate::kernel::Node;
use crate::model::{Attr, CpuId, State};

/// The wait before the first attempt. It doubles with each attempt.
const FIRST_DELAY: Duration = Duration::from_secs(2);
const MAX_DELAY: Duration = Duration::from_secs(30);
/// One attempt tries at most this many obstacles. The next one goes on with the others.
const MAX_TRIED: usize = 16;

/// Something that failed for a reason that may pass, such as another tool's pinned counters.
pub enum Obstacle {
    /// An event that did not open or did not run, on a CPU or else in the agent's own thread.
    Event {
        attr: Attr,
        cpu: Option<CpuId>,
    },
    SharedEngine {
        part: Part,
        cpu: CpuId,
    },
}

/// An obstacle that is being tried again.
enum Trial {
    Event(PerfGroup),
    SharedEngine(Box<Probe>),
}

impl Trial {
    /// `None` if its events do not open.
    fn start(node: &Node, obstacle: &Obstacle) -> Option<Self> {
        match obstacle {
            Obstacle::Event { attr, cpu } => {
                let event = PerfGroup::open(&*node.kernel, [*attr], trial_target(*cpu));
                Some(Self::Event(event.ok()?))
            }
            Obstacle::SharedEngine { part, cpu } => {
                let probe = Probe::start(node, part, *cpu).ok()?;
                Some(Self::SharedEngine(Box::new(probe)))
            }
        }
    }

    fn has_passed(&mut self, node: &Node) -> bool {
        match self {
            Self::Event(event) => event.delta().ran > 0,
            Self::SharedEngine(probe) => probe.has_passed(node),
        }
    }
}

pub struct Retry {
    delay: Duration,
    due: Instant,
    /// They last until `due`. The thread does not wait for them, since it has rings to drain.
    on_trial: Vec<Trial>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            delay: FIRST_DELAY,
            due: Instant::now(),
            on_trial: Vec::new(),
        }
    }
}

impl Retry {
    /// Schedules the next attempt.
    pub fn wait(&mut self) {
        self.due = Instant::now() + self.delay;
    }

    pub fn end_trial(&mut self) {
        self.on_trial.clear();
    }

    pub fn trial_end(&self) -> Option<Instant> {
        (!self.on_trial.is_empty()).then_some(self.due)
    }

    /// Takes the next step, if one is due, and says whether a new plan is worth making.
    pub fn can_count_more(&mut self, node: &Node, plan: &mut Plan) -> bool {
        if Instant::now() < self.due {
            return false;
        }
        if !self.on_trial.is_empty() {
            let any_passed = self.on_trial.iter_mut().any(|trial| trial.has_passed(node));
            self.end_trial();
            self.wait();
            return any_passed;
        }
        if plan.obstacles.is_empty() {
            // Planning again disturbs nothing while nothing is counted.
            let mut states = plan.problems.iter().map(|problem| problem.state);
            let has_failed = plan.counts_nothing() && states.any(|state| state == State::Failed);
            if has_failed {
                self.back_off();
            }
            return has_failed;
        }
        self.back_off();
        let tried = plan.obstacles.len().min(MAX_TRIED);
        for obstacle in &plan.obstacles[..tried] {
            if let Some(trial) = Trial::start(node, obstacle) {
                self.on_trial.push(trial);
                self.due = Instant::now() + TRIAL;
            }
        }
        plan.obstacles.rotate_left(tried);
        false
    }

    fn back_off(&mut self) {
        self.delay = MAX_DELAY.min(2 * self.delay);
        self.wait();
    }
}
