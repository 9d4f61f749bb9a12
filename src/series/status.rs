//! The state of a session, from what it has reported.

use crate::model::{Contention, Method, Overhead, Problem, SessionEvent, Source, State, Text};

#[derive(Clone, Debug, Default)]
enum Phase {
    #[default]
    Untried,
    /// Its runs take place. The problems are those of opening its events.
    Sampling(Vec<Problem>),
    Skipped(Problem),
    Failed(Problem),
    Paused,
}

#[derive(Clone, Debug, Default)]
pub struct Status {
    phase: Phase,
    /// How it last sampled.
    pub method: Option<Method>,
    last_run_problems: Vec<Problem>,
    /// Of its last run.
    pub overhead: Option<Overhead>,
}

impl Status {
    pub fn note(&mut self, event: &SessionEvent) {
        match event {
            SessionEvent::Opened { method, problems } => {
                self.method = Some(method.clone());
                self.phase = Phase::Sampling(problems.clone());
            }
            SessionEvent::Finished(run) => {
                self.method.get_or_insert_with(|| run.method.clone());
                self.last_run_problems = run.problems.clone();
                self.overhead = run.overhead;
                // The run has the problems of its opening too. A later pause or failure stands.
                if matches!(self.phase, Phase::Untried | Phase::Sampling(_)) {
                    self.phase = Phase::Sampling(Vec::new());
                }
            }
            SessionEvent::Skipped(problem) => self.phase = Phase::Skipped(problem.clone()),
            SessionEvent::Failed(problem) => self.phase = Phase::Failed(problem.clone()),
            SessionEvent::Paused => self.phase = Phase::Paused,
        }
    }

    /// Adds to the problems of the last run.
    pub fn add_problems(&mut self, problems: Vec<Problem>) {
        self.last_run_problems.extend(problems);
    }

    pub fn was_tried(&self) -> bool {
        !matches!(self.phase, Phase::Untried)
    }

    pub fn source(&self, name: Text, kind: &str) -> Source {
        let problems = match &self.phase {
            Phase::Untried => Vec::new(),
            Phase::Sampling(opening) => {
                let mut problems = opening.clone();
                let later = self.last_run_problems.iter();
                problems.extend(later.filter(|problem| !opening.contains(problem)).cloned());
                problems
            }
            Phase::Skipped(problem) | Phase::Failed(problem) => vec![problem.clone()],
            Phase::Paused => vec![Problem::paused()],
        };
        let is_working = match &self.phase {
            Phase::Failed(_) => false,
            Phase::Sampling(_) => problems.iter().all(|one| one.state != State::Failed),
            Phase::Untried | Phase::Skipped(_) | Phase::Paused => true,
        };
        let mut detail = match &self.method {
            Some(method) => format!("{kind}: {} by {}", method.event, method.mechanism),
            None => kind.to_owned(),
        };
        if let Some(Contention::Unreported(reason)) =
            self.method.as_ref().map(|method| method.contention)
        {
            detail += &format!("; no contended hits: {reason}");
        }
        if let Some(overhead) = self
            .overhead
            .filter(|_| matches!(self.phase, Phase::Sampling(_)))
        {
            detail += &format!("; {overhead}");
        }
        Source::new("session", name, is_working, detail, problems)
    }
}
