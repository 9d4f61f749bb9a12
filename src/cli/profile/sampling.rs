//! Runs one session on a target until its time is up, and adds up the runs.

use std::io::{self, IsTerminal};
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use tokio::sync::mpsc;

use super::target::Target;
use crate::history::BoundedMerge;
use crate::host::Watch;
use crate::kernel::Node;
use crate::model::{Drops, FinishedRun, Problem, SessionEvent, State, printable};
use crate::sample::{Assignment, Reach, SessionThread};
use crate::symbols::{ModuleStore, Settings};

const TICK: Duration = Duration::from_millis(50);
const MERGE_BYTES: usize = 256 << 20;
const QUEUE_LENGTH: usize = 4;
/// Back to the start of the line, which is cleared.
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Sampling<'a> {
    pub node: Node,
    pub cgroups: Watch,
    pub assignment: Assignment,
    pub target: &'a mut Target,
    /// `None` is until the target ends.
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Complete,
    Interrupted,
}

pub struct Sampled {
    /// `None` if there are no samples.
    pub run: Option<FinishedRun>,
    pub problems: Vec<Problem>,
    pub dropped: Drops,
    pub ending: Ending,
}

/// What the session has reported so far.
struct Reports {
    merge: BoundedMerge,
    problems: Vec<Problem>,
    dropped: Drops,
}

impl Reports {
    fn add_problem(&mut self, problem: Problem) {
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    fn note(&mut self, event: SessionEvent, target: &Target) {
        match event {
            SessionEvent::Finished(run) => {
                self.merge.add(&run, &target.filter());
                self.dropped.merge(&run.dropped);
                if run.overhead.is_some_and(|overhead| overhead.coverage < 1.0) {
                    let cause =
                        "busy CPUs were traced only in slices, so their figures are estimates";
                    self.add_problem(Problem::degraded(cause, "raise --overhead"));
                }
                for problem in &run.problems {
                    self.add_problem(problem.clone());
                }
            }
            SessionEvent::Failed(problem) | SessionEvent::Skipped(problem) => {
                self.add_problem(problem);
            }
            SessionEvent::Opened { .. } | SessionEvent::Paused => {}
        }
    }
}

impl Sampling<'_> {
    /// Without the privilege to sample CPUs, a user may still sample a process of their own.
    async fn open(
        &mut self,
        thread: &SessionThread,
        events: &mut mpsc::Receiver<SessionEvent>,
    ) -> Result<()> {
        loop {
            thread.sample(Arc::new(self.assignment.clone()));
            let Some(SessionEvent::Failed(mut problem) | SessionEvent::Skipped(mut problem)) =
                events.recv().await
            else {
                return Ok(());
            };
            match (problem.state, self.assignment.reach, self.target.pid()) {
                (State::Denied, Reach::Node, Some(pid)) => {
                    self.assignment.reach = Reach::Process(pid);
                    continue;
                }
                (State::Denied, ..) if self.node.host.privilege().paranoid <= 2 => {
                    problem.remedy +=
                        "; without that, --pid or a command samples your own processes";
                }
                _ => {}
            }
            return Err(anyhow!("cannot sample {}: {problem}", self.target.name()));
        }
    }

    fn show_progress(&self, elapsed: Duration) {
        let of = self
            .duration
            .map(|whole| format!(" of {}", humantime::format_duration(whole)));
        eprint!(
            "{ERASE_LINE}sampling {}: {}s{} (Ctrl-C ends it now)\r",
            printable(&self.target.name()),
            elapsed.as_secs(),
            of.unwrap_or_default()
        );
    }

    pub async fn run(mut self, mut stop: Pin<&mut impl Future<Output = ()>>) -> Result<Sampled> {
        let settings = Settings::of_command(&self.assignment.config);
        let store = ModuleStore::start(self.node.host.clone(), settings)?;
        let (sender, mut events) = mpsc::channel(QUEUE_LENGTH);
        let report = move |event| drop(sender.blocking_send(event));
        let thread = SessionThread::start("profile", self.node.clone(), store, report)?;
        self.open(&thread, &mut events).await?;
        if let Target::Command(child) = self.target {
            child.release();
        }
        let mut reports = Reports {
            merge: BoundedMerge::within(MERGE_BYTES),
            problems: Vec::new(),
            dropped: Drops::default(),
        };
        let start = Instant::now();
        let mut shown = None;
        let ending = loop {
            let elapsed = start.elapsed();
            let left = self
                .duration
                .map_or(TICK, |whole| whole.saturating_sub(elapsed));
            if left.is_zero() || self.target.has_ended(&self.node.host) {
                break Ending::Complete;
            }
            if io::stderr().is_terminal()
                && shown.replace(elapsed.as_secs()) != Some(elapsed.as_secs())
            {
                self.show_progress(elapsed);
            }
            self.cgroups.update();
            tokio::select! {
                () = &mut stop => break Ending::Interrupted,
                Some(event) = events.recv() => reports.note(event, self.target),
                () = tokio::time::sleep(left.min(TICK)) => {}
            }
        };
        if shown.is_some() {
            eprint!("{ERASE_LINE}");
        }
        // The channel closes once the last run has its names.
        drop(thread);
        while let Some(event) = events.recv().await {
            reports.note(event, self.target);
        }
        let has_samples = |run: &FinishedRun| !run.stacks.is_empty() || !run.measures.is_empty();
        Ok(Sampled {
            run: reports.merge.finish().filter(has_samples),
            problems: reports.problems,
            dropped: reports.dropped,
            ending,
        })
    }
}
