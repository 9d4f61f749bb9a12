//! The thread that names one session's runs, so that waiting for names delays no ring.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::naming::UnnamedRun;
use super::session::Reporter;
use crate::config::SymbolDepth;
use crate::kernel::release_freed_memory;
use crate::model::{Problem, SessionEvent, State};
use crate::symbols::ModuleStore;

/// A file that has not given its names in this time is `[unknown]` for this run.
const DEADLINE: Duration = Duration::from_secs(2);

struct Job {
    run: UnnamedRun,
    depth: SymbolDepth,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Idle,
    Naming,
}

/// It holds one run at a time. Its thread ends when it is dropped.
pub struct Namer {
    jobs: mpsc::SyncSender<Job>,
    done: mpsc::Receiver<()>,
    activity: Activity,
}

pub fn lost_to_a_panic() -> SessionEvent {
    SessionEvent::Failed(Problem::new(
        State::Failed,
        "the last run was lost to a bug in the agent",
        "report the panic in the log",
    ))
}

impl Namer {
    pub fn start(store: ModuleStore, report: Reporter) -> io::Result<Self> {
        let (jobs, queue) = mpsc::sync_channel::<Job>(1);
        let (say_done, done) = mpsc::sync_channel(1);
        std::thread::Builder::new()
            .name("names".into())
            .spawn(move || {
                for job in queue {
                    let name = || job.run.name(&store, job.depth, Some(DEADLINE));
                    match catch_unwind(AssertUnwindSafe(name)) {
                        Ok(run) => report(SessionEvent::Finished(Arc::new(run))),
                        Err(_) => report(lost_to_a_panic()),
                    }
                    release_freed_memory();
                    let _ = say_done.send(());
                }
            })?;
        Ok(Self {
            jobs,
            done,
            activity: Activity::Idle,
        })
    }

    pub fn is_idle(&mut self) -> bool {
        if self.done.try_recv().is_ok() {
            self.activity = Activity::Idle;
        }
        self.activity == Activity::Idle
    }

    /// Hands over a run, once the one before has its names.
    pub fn name(&mut self, run: UnnamedRun, depth: SymbolDepth) {
        if self.activity == Activity::Naming {
            let _ = self.done.recv();
        }
        self.activity = Activity::Naming;
        let _ = self.jobs.send(Job { run, depth });
    }
}
