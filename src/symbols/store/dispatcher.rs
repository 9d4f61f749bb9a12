//! The thread that owns the store's state. It hands jobs to workers and takes in their outcomes, and never blocks.

mod jobs;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::open_files::{HeldFile, OpenFiles};
use super::pending::{Answer, PendingRequest};
use super::queue::{Claim, Queue, STAGES, Stage};
use super::rereads::Rereads;
use super::unwind_tables::{Loaded, UnwindRequest, UnwindTables};
use super::workers::{WorkerId, Workers};
use crate::host::Host;
use crate::model::Map;
use crate::symbols::lookup::{Detail, Loss};
use crate::symbols::module::{Source, WeakModule};
use crate::symbols::open::{OpenFile, Opening};
use crate::symbols::read::ReadResult;
use crate::symbols::settings::Context;
use crate::symbols::store::search::Search;
use crate::symbols::{NameRequest, Settings};

/// How often the clock is looked at while a deadline or a job's turn depends on it.
const SHORT_SLEEP: Duration = Duration::from_millis(10);
/// How often unused files are closed: at most while there is other work, and at least.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
const IDLE_SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// Past these, a file is opened only when its names are asked for.
const MAX_QUEUED: usize = 16_384;
const MAX_QUEUED_PER_LANE: usize = 1024;
/// How many evicted files may wait, in each lane and in all, for their tables to be read.
const MAX_PRELOADS_PER_LANE: usize = 16;
const MAX_PRELOADS: usize = 32;
/// DWARF that ran out of time is left alone for this many times as long as it took.
const SLOW_DWARF_REST: u32 = 10;
/// A job that took longer was stalled, not working.
const LONGEST_COUNTED_TIME: Duration = Duration::from_secs(10);

/// The inbox has room for thousands, so large ones are boxed.
pub enum Message {
    Configure(Box<Settings>),
    Open(WeakModule),
    Unwind(Box<UnwindRequest>),
    Search(Box<Search>),
    Name {
        request: Arc<NameRequest>,
        detail: Detail,
        reply: SyncSender<Answer>,
    },
    Done(WorkerId, Box<Outcome>),
    Stop,
}

/// A module or a batch of a request.
#[derive(Clone, Copy)]
pub struct Part {
    request: u64,
    index: usize,
}

enum Task {
    Open(WeakModule, Option<Part>),
    Read(Part),
    /// Reads the tables of a file that cannot stay open.
    Preload(Source, OpenFile),
    Close(OpenFile),
    Unwind(UnwindRequest),
    Search(Search),
}

pub enum Outcome {
    Opened {
        module: WeakModule,
        part: Option<Part>,
        opening: Opening,
    },
    Read {
        source: Source,
        /// `None` for a preload.
        part: Option<Part>,
        context: Arc<Context>,
        result: Box<ReadResult>,
    },
    Closed,
    /// The job has sent its answer itself.
    Answered,
    Unwind {
        request: UnwindRequest,
        loaded: Box<Loaded>,
    },
}

pub struct Dispatcher {
    context: Arc<Context>,
    cache: Cache,
    unwind_tables: UnwindTables,
    files: OpenFiles,
    queue: Queue<Task>,
    workers: Workers,
    requests: Map<u64, PendingRequest>,
    requests_received: u64,
    /// How many files are no longer held, but still open.
    preloading: usize,
    closing: usize,
    kernel_changed: bool,
    no_lines_until: Map<Source, Instant>,
    last_sweep: Instant,
    memory: Arc<AtomicUsize>,
}

impl Dispatcher {
    pub fn new(
        host: Arc<Host>,
        settings: Settings,
        inbox: SyncSender<Message>,
        memory: Arc<AtomicUsize>,
        unwind_tables: UnwindTables,
    ) -> io::Result<Self> {
        Ok(Self {
            cache: Cache::new(settings.memory),
            context: Context::new(host, settings),
            unwind_tables,
            files: OpenFiles::default(),
            queue: Queue::new(),
            workers: Workers::new(inbox)?,
            requests: Map::default(),
            requests_received: 0,
            preloading: 0,
            closing: 0,
            kernel_changed: false,
            no_lines_until: Map::default(),
            last_sweep: Instant::now(),
            memory,
        })
    }

    pub fn run(mut self, messages: &Receiver<Message>) {
        let mut sleep = Duration::MAX;
        loop {
            match messages.recv_timeout(sleep) {
                Ok(Message::Stop) => return,
                Ok(Message::Configure(settings)) => self.configure(*settings),
                Ok(Message::Open(module)) => self.queue_open(module),
                Ok(Message::Unwind(request)) => self.queue_unwind(*request),
                Ok(Message::Search(search)) => self.queue_search(*search),
                Ok(Message::Name {
                    request,
                    detail,
                    reply,
                }) => self.add_request(request, detail, reply),
                Ok(Message::Done(worker, outcome)) => self.finish_job(worker, *outcome),
                Err(_) => {}
            }
            let now = Instant::now();
            self.memory.store(self.cache.bytes(), Ordering::Relaxed);
            if now >= self.last_sweep + SWEEP_INTERVAL {
                self.sweep(now);
            }
            self.advance_requests(now);
            for stage in STAGES {
                self.start_job(stage, now);
            }
            sleep = self.time_to_sleep(now);
        }
    }

    fn time_to_sleep(&self, now: Instant) -> Duration {
        let has_recent_job = |stage| self.workers.has_recent_job(stage, now);
        let jobs_wait_for_turn = self.queue.len() > 0 && STAGES.into_iter().any(has_recent_job);
        if !self.requests.is_empty() || jobs_wait_for_turn {
            SHORT_SLEEP
        } else if self.queue.len() > 0 {
            SWEEP_INTERVAL
        } else if self.files.count() > 0 {
            IDLE_SWEEP_INTERVAL
        } else {
            Duration::MAX
        }
    }

    fn configure(&mut self, settings: Settings) {
        if settings != self.context.settings {
            self.cache.reset(settings.memory);
            self.unwind_tables.rereads = Rereads::default();
            self.context = Context::new(self.context.host.clone(), settings);
        }
    }

    fn queue_open(&mut self, module: WeakModule) {
        let Some(claim) = module.upgrade().as_ref().map(Claim::to_open) else {
            return;
        };
        self.queue_if_room(claim, Task::Open(module, None));
    }

    fn queue_unwind(&mut self, request: UnwindRequest) {
        let claim = Claim::to_find(Stage::Unwind, request.account, &request.key);
        self.queue_if_room(claim, Task::Unwind(request));
    }

    /// It takes its turn with the jobs for lines, which are as slow and as little in a hurry.
    fn queue_search(&mut self, search: Search) {
        let claim = Claim::to_find(Stage::Lines, Search::ACCOUNT, &search.key);
        self.queue_if_room(claim, Task::Search(search));
    }

    fn queue_if_room(&mut self, claim: Claim, task: Task) {
        if self.queue.len() < MAX_QUEUED && self.queue.len_of(claim.lane) < MAX_QUEUED_PER_LANE {
            self.queue.push(claim, task);
        }
    }

    fn add_request(
        &mut self,
        request: Arc<NameRequest>,
        detail: Detail,
        reply: SyncSender<Answer>,
    ) {
        self.kernel_changed |= request.kernel_changed;
        self.requests_received += 1;
        let pending = PendingRequest::new(request, detail, reply, &self.context.settings);
        for (index, claim) in pending.unopened() {
            let part = Part {
                request: self.requests_received,
                index,
            };
            let task = Task::Open(pending.module(index).downgrade(), Some(part));
            self.queue.push(claim, task);
        }
        self.requests.insert(self.requests_received, pending);
    }

    /// Queues the batches that are ready, and answers the requests that are over.
    fn advance_requests(&mut self, now: Instant) {
        let mut over = Vec::new();
        for (&request, pending) in &mut self.requests {
            let deadline = pending.deadline().unwrap_or(Duration::MAX);
            let stuck = self.workers.load(deadline);
            for (index, claim) in pending.start_batches(now, &stuck) {
                self.queue.push(claim, Task::Read(Part { request, index }));
            }
            if pending.is_over(now, &stuck) {
                over.push(request);
            }
        }
        for request in over {
            if let Some(pending) = self.requests.remove(&request) {
                pending.answer();
            }
            self.drop_unwanted_tasks();
        }
    }

    fn drop_unwanted_tasks(&mut self) {
        self.queue.retain(|task| match task {
            Task::Open(_, Some(part)) | Task::Read(part) => {
                self.requests.contains_key(&part.request)
            }
            Task::Open(module, None) => module.upgrade().is_some(),
            Task::Preload(..) | Task::Close(_) | Task::Unwind(_) | Task::Search(_) => true,
        });
    }

    fn sweep(&mut self, now: Instant) {
        self.last_sweep = now;
        self.no_lines_until.retain(|_, until| now < *until);
        self.unwind_tables.rereads.forget_old(now);
        self.drop_unwanted_tasks();
        for held in self.files.take_unused(now) {
            self.close(held);
        }
    }

    fn close(&mut self, held: HeldFile) {
        self.closing += 1;
        self.queue
            .push(held.claim.to_close(), Task::Close(held.file));
    }

    fn hold(&mut self, source: Source, file: OpenFile, claim: Claim) {
        if let Some(replaced) = self.files.hold(source, HeldFile::new(file, claim)) {
            self.close(replaced);
        }
    }

    /// A file that is yet to be named from has its tables read first, as it may be gone by then.
    fn close_excess_files(&mut self) {
        while let Some((source, held)) = self.files.take_excess() {
            let claim = Claim::to_read(source, held.claim.lane.account);
            let needs_tables = matches!(source, Source::Mapped(_))
                && held.awaits_naming()
                && !self.cache.contains(source);
            let has_room = self.preloading < MAX_PRELOADS.min(OpenFiles::limit())
                && self.queue.len_of(claim.lane) < MAX_PRELOADS_PER_LANE;
            if needs_tables && has_room {
                self.preloading += 1;
                self.queue.push(claim, Task::Preload(source, held.file));
            } else {
                self.close(held);
            }
        }
    }

    fn start_job(&mut self, stage: Stage, now: Instant) {
        if self.queue.len() == 0 || self.workers.has_recent_job(stage, now) {
            return;
        }
        // If no thread can be started, the tasks wait for a worker that is busy.
        let Ok(worker) = self.workers.take_idle() else {
            return;
        };
        let load = self.workers.load(Duration::ZERO);
        while let Some((claim, task)) = self.queue.pop(stage, &load) {
            if let Some(job) = self.job_for(claim, task) {
                self.workers.assign(worker, claim, job);
                return;
            }
        }
        self.workers.put_idle(worker);
    }

    fn finish_job(&mut self, worker: WorkerId, outcome: Outcome) {
        let Some((claim, took)) = self.workers.release(worker) else {
            return;
        };
        match outcome {
            Outcome::Opened {
                module,
                part,
                opening,
            } => self.finish_opening(claim, &module, part, opening),
            Outcome::Read {
                source,
                part,
                context,
                mut result,
            } => {
                if claim.lane.stage == Stage::Read {
                    let is_current = Arc::ptr_eq(&context, &self.context);
                    let tables = result.tables.take().filter(|_| is_current);
                    self.cache
                        .put_back(source, claim.lane.account, tables, Instant::now());
                } else if result.losses.contains(&Loss::SlowDwarf) {
                    let rest = took.min(LONGEST_COUNTED_TIME) * SLOW_DWARF_REST;
                    self.no_lines_until.insert(source, Instant::now() + rest);
                }
                match part {
                    Some(part) => self.finish_lookup(claim, source, part, *result),
                    None => self.preloading -= 1,
                }
            }
            Outcome::Closed => self.closing -= 1,
            Outcome::Answered => {}
            Outcome::Unwind { request, loaded } => {
                self.unwind_tables
                    .finish(&request, *loaded, &mut self.cache, &self.context);
            }
        }
        self.close_excess_files();
    }

    fn finish_opening(
        &mut self,
        claim: Claim,
        module: &WeakModule,
        part: Option<Part>,
        opening: Opening,
    ) {
        let mut problem = None;
        match opening {
            Opening::Found { identity, file } => {
                if let Some(file) = file {
                    self.hold(identity.source, file, claim);
                }
                if let Some(module) = module.upgrade() {
                    if let Source::Mapped(file) = identity.source {
                        self.unwind_tables.note_identity(module.key(), file);
                    }
                    module.identify(identity);
                    self.files.add_user(&module, None);
                }
            }
            Opening::Missing => {}
            Opening::Failed(failure) => problem = Some(failure),
        }
        if let Some(part) = part
            && let Some(pending) = self.requests.get_mut(&part.request)
        {
            pending.finish_opening(part.index, problem);
        }
    }

    fn finish_lookup(&mut self, claim: Claim, source: Source, part: Part, result: ReadResult) {
        if let Some(file) = result.reopened {
            self.hold(source, file, claim);
        }
        let now = Instant::now();
        if let Source::Mapped(file) = source {
            self.cache
                .touch(Source::Unwind(file), claim.lane.account, now);
        }
        let Some(pending) = self.requests.get_mut(&part.request) else {
            return;
        };
        for module in pending.modules_of(part.index) {
            self.files.add_user(module, Some(now));
        }
        if let Some(problem) = result.problem {
            pending.add_problem(problem);
        }
        pending.finish_pass(part.index, result.findings, result.losses);
    }
}
