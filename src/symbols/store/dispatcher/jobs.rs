//! Makes the job that a worker runs for each task, from what the dispatcher holds at that moment.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::{Dispatcher, Outcome, Part, Task};
use crate::kernel::thread_time;
use crate::symbols::lookup::{Findings, Loss};
use crate::symbols::module::{Source, WeakModule};
use crate::symbols::open::{self, OpenFile, Opening};
use crate::symbols::read::{ReadJob, ReadResult};
use crate::symbols::store::open_files::OpenFiles;
use crate::symbols::store::queue::{Claim, Stage};
use crate::symbols::store::search::Search;
use crate::symbols::store::unwind_tables::{Loaded, UnwindRequest};
use crate::symbols::store::workers::Job;

/// How many of a batch's modules are tried, to open its file again.
const MAX_REOPEN_KEYS: usize = 4;

/// A parser's panic costs only its file.
fn read_or_fail(read: impl FnOnce() -> ReadResult) -> Box<ReadResult> {
    let result = catch_unwind(AssertUnwindSafe(read)).unwrap_or_else(|_| ReadResult {
        losses: vec![Loss::Panic],
        ..ReadResult::default()
    });
    Box::new(result)
}

impl Dispatcher {
    /// `None` if there is nothing left to do for the task.
    pub(super) fn job_for(&mut self, claim: Claim, task: Task) -> Option<Job> {
        match task {
            Task::Open(module, part) => self.open_job(module, part),
            Task::Read(part) => self.lookup_job(claim, part),
            Task::Unwind(request) => self.unwind_job(request),
            Task::Search(search) => Some(self.search_job(search)),
            Task::Preload(source, file) => {
                let job = self.read_job(source, claim, Some(file));
                Some(Box::new(move || Outcome::Read {
                    source,
                    part: None,
                    context: job.context.clone(),
                    result: read_or_fail(|| job.preload()),
                }))
            }
            Task::Close(file) => Some(Box::new(move || {
                drop(file);
                Outcome::Closed
            })),
        }
    }

    fn open_job(&mut self, module: WeakModule, part: Option<Part>) -> Option<Job> {
        let strong = module.upgrade()?;
        if strong.is_open() {
            let part = part?;
            let pending = self.requests.get_mut(&part.request)?;
            pending.finish_opening(part.index, None);
            return None;
        }
        let context = self.context.clone();
        let key = strong.key().clone();
        let account = strong.account();
        let candidates = self.files.candidates(&key);
        Some(Box::new(move || {
            let open = AssertUnwindSafe(|| open::open(&context, &key, account, &candidates));
            Outcome::Opened {
                module,
                part,
                opening: catch_unwind(open).unwrap_or(Opening::Missing),
            }
        }))
    }

    fn unwind_job(&mut self, request: UnwindRequest) -> Option<Job> {
        if self.unwind_tables.answer_at_once(&request, &self.context) {
            return None;
        }
        let context = self.context.clone();
        let candidates = self.files.candidates(&request.key);
        Some(Box::new(move || {
            let before = thread_time();
            let load = AssertUnwindSafe(|| request.load(&context, &candidates));
            let loaded = Box::new(Loaded {
                table: catch_unwind(load).unwrap_or(Err(Loss::Panic)),
                cpu_time: thread_time() - before,
            });
            Outcome::Unwind { request, loaded }
        }))
    }

    fn search_job(&mut self, Search { key, work }: Search) -> Job {
        let context = self.context.clone();
        let candidates = self.files.candidates(&key);
        Box::new(move || {
            let _ = catch_unwind(AssertUnwindSafe(|| work(&context, &candidates, &key)));
            Outcome::Answered
        })
    }

    fn read_job(&mut self, source: Source, claim: Claim, file: Option<OpenFile>) -> ReadJob {
        ReadJob {
            context: self.context.clone(),
            source,
            account: claim.lane.account,
            keys: Vec::new(),
            file,
            tables: match claim.lane.stage {
                Stage::Read => self.cache.lend(source),
                Stage::Open | Stage::Lines | Stage::Unwind => None,
            },
            kernel_changed: source == Source::Kernel && std::mem::take(&mut self.kernel_changed),
        }
    }

    fn lookup_job(&mut self, claim: Claim, part: Part) -> Option<Job> {
        let pending = self.requests.get_mut(&part.request)?;
        let source = pending.source_of(part.index);
        if claim.lane.stage == Stage::Lines && self.no_lines_until.contains_key(&source) {
            pending.finish_pass(part.index, Findings::default(), vec![Loss::SlowDwarf]);
            return None;
        }
        let lookup = pending.lookup(part.index);
        let modules = pending.modules_of(part.index).take(MAX_REOPEN_KEYS);
        let keys = modules.map(|module| module.key().clone()).collect();
        let job = ReadJob {
            keys,
            ..self.read_job(source, claim, self.files.get(source).cloned())
        };
        let can_hold = self.files.count() + self.closing < OpenFiles::limit();
        Some(Box::new(move || {
            let context = job.context.clone();
            let mut result = read_or_fail(|| job.run(lookup));
            if !can_hold {
                result.reopened = None;
            }
            Outcome::Read {
                source,
                part: Some(part),
                context,
                result,
            }
        }))
    }
}
