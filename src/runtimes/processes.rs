//! One session's processes: which have a runtime, and the reader of each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::memory::{Memory, PageCache};
use super::recognise::{
    OpenMemory, OpenProcess, Recognised, candidates, denied_by_name, open_procfs_memory, unreadable,
};
use super::runtime::{Reader, Walk};
use crate::host::Host;
use crate::kernel::monotonic_nanoseconds;
use crate::model::{Language, Map, Pid, Problem, RuntimeProcess, Shortfall, State};
use crate::tasks::{Location, ModuleId, Origin, Program, Tasks};
use crate::unwind::{
    Code, Frame, Frames, RuntimeFrames, Stack, Step, TableComing, UnwindReport, Unwinder, UserState,
};

const MAX_PROCESSES: usize = 8192;
/// Each takes two descriptors. Past this, the one that was sampled longest ago is closed.
const MAX_OPEN: usize = 256;
/// For the caches of all readers.
const CACHE_BYTES: usize = 6 << 20;
/// A process is searched for a runtime again whenever it has mapped a file, this many times in a run.
const MAX_SEARCHES: u32 = 16;
/// A process that could not be opened is tried again after this time, and then after twice as long.
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A runtime that is still unreadable after so many tries, over more than a second, is not merely starting.
const STARTING_TRIES: u32 = 8;
/// Samples are wanted at once for this long after the last one of a runtime.
const HURRY_FOR: Duration = Duration::from_secs(60);
/// And soon for this long after a program's first sample, since programs that come and go may be short.
const EXPECT_PROGRAMS_FOR: Duration = Duration::from_secs(10);
/// A process has failed if more than half of a run's samples did, and at least this many.
const LEAST_FAILURES: u32 = 4;

/// How soon a sample should be decoded after it is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// A runtime's memory changes while it waits.
    AtOnce,
    /// Its process may end before its files are opened.
    Soon,
    /// The same programs have been running for a while.
    Low,
}

enum Phase {
    /// No runtime was found when it had mapped so many files.
    Native {
        files_mapped: Option<u32>,
    },
    Open(Box<OpenProcess>),
    /// It is searched and opened at its next sample after this time. `None` is never.
    Closed {
        retry: Option<Instant>,
    },
}

struct Process {
    program: Program,
    phase: Phase,
    /// `None` until a runtime is found.
    status: Option<RuntimeProcess>,
    failed_opens: u32,
    last_sampled: Instant,
    this_run: RunCounts,
}

#[derive(Default)]
struct RunCounts {
    searches: u32,
    samples: u32,
    failures: u32,
}

/// Whose pages are in the cache, and the time before which none of them was read.
struct CacheContent {
    program: u64,
    since: u64,
}

pub struct Runtimes {
    host: Arc<Host>,
    languages: Vec<Language>,
    open_memory: OpenMemory,
    processes: Map<Pid, Process>,
    pages: PageCache,
    cache_content: Option<CacheContent>,
    cache_bytes: usize,
    last_runtime_sample: Option<Instant>,
    /// The highest id of a sampled program, and when it was first sampled.
    newest_program: u64,
    newest_program_met: Instant,
    shortfall: Shortfall,
}

/// Lends a reader to the unwinder for one sample.
struct Reading<'a> {
    reader: &'a mut dyn Reader,
    memory: Memory<'a>,
    has_failed: bool,
}

impl RuntimeFrames for Reading<'_> {
    fn step(&mut self, frame: &mut Frame, code: Code, stack: &Stack, frames: &mut Frames) -> Step {
        let walk = &mut Walk { stack, frames };
        let step = self.reader.step(frame, code, walk, &mut self.memory);
        self.has_failed |= step.is_none();
        step.unwrap_or(Step::Native)
    }

    fn finish(&mut self, stack: &Stack, frames: &mut Frames) {
        let walk = &mut Walk { stack, frames };
        self.has_failed |= self.reader.finish(walk, &mut self.memory).is_none();
    }
}

fn retry_time(failures: u32) -> Instant {
    let wait = FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures));
    Instant::now() + wait.min(LONGEST_RETRY)
}

impl Process {
    fn new(program: Program) -> Self {
        Self {
            program,
            phase: Phase::Native { files_mapped: None },
            status: None,
            failed_opens: 0,
            last_sampled: Instant::now(),
            this_run: RunCounts::default(),
        }
    }

    fn wants_opening(&self) -> bool {
        match self.phase {
            Phase::Native { files_mapped } => {
                files_mapped != Some(self.program.files_mapped)
                    && self.this_run.searches < MAX_SEARCHES
            }
            Phase::Open(_) => false,
            Phase::Closed { retry } => retry.is_some_and(|retry| retry <= self.last_sampled),
        }
    }

    fn note_opening(&mut self, pid: Pid, found: &Recognised, opened: Result<OpenProcess, Problem>) {
        let mut status = RuntimeProcess {
            pid,
            language: found.language(),
            version: found.version(),
            problem: None,
        };
        match opened {
            Ok(process) => {
                status.version = process.reader.version();
                self.phase = Phase::Open(Box::new(process));
                self.failed_opens = 0;
            }
            Err(problem) => {
                let may_pass = problem.state == State::Failed;
                self.phase = Phase::Closed {
                    retry: may_pass.then(|| retry_time(self.failed_opens)),
                };
                self.failed_opens += 1;
                if may_pass && self.failed_opens < STARTING_TRIES {
                    return;
                }
                status.problem = Some(problem);
            }
        }
        self.status = Some(status);
    }

    /// The bytes that closing it would free.
    fn cache_bytes(&self) -> usize {
        match &self.phase {
            Phase::Open(open) => open.bytes(),
            Phase::Native { .. } | Phase::Closed { .. } => 0,
        }
    }

    /// Returns whether it is to be remembered.
    fn end_run(&mut self, pid: Pid, host: &Host, tasks: &Tasks) -> bool {
        let counts = std::mem::take(&mut self.this_run);
        match (&self.phase, &mut self.status) {
            (Phase::Open(open), Some(status)) => {
                if counts.samples > 0 {
                    let has_failed =
                        counts.failures >= LEAST_FAILURES && 2 * counts.failures > counts.samples;
                    status.problem = has_failed.then(unreadable);
                }
                !open.source.memory.has_ended()
            }
            (_, Some(_)) => {
                tasks.still_runs(pid, self.program)
                    && host.process(pid).is_some_and(|process| !process.zombie)
            }
            (_, None) => counts.samples > 0,
        }
    }
}

impl Runtimes {
    /// `None` if no language is wanted.
    pub fn new(host: Arc<Host>, languages: &[Language]) -> Option<Self> {
        (!languages.is_empty()).then(|| Self {
            host,
            languages: languages.to_vec(),
            open_memory: open_procfs_memory,
            processes: Map::default(),
            pages: PageCache::new(),
            cache_content: None,
            cache_bytes: 0,
            last_runtime_sample: None,
            newest_program: 0,
            newest_program_met: Instant::now(),
            shortfall: Shortfall::default(),
        })
    }

    /// Reads processes through something other than procfs, as the fuzzer does.
    pub fn reading_with(self, open_memory: OpenMemory) -> Self {
        Self {
            open_memory,
            ..self
        }
    }

    pub fn urgency(&self, now: Instant) -> Urgency {
        let last = self.last_runtime_sample;
        if last.is_some_and(|last| now - last < HURRY_FOR) {
            Urgency::AtOnce
        } else if now - self.newest_program_met < EXPECT_PROGRAMS_FOR {
            Urgency::Soon
        } else {
            Urgency::Low
        }
    }

    /// Looks for a runtime in a process, and opens the process if it has one.
    #[cold]
    fn search(
        &mut self,
        pid: Pid,
        origin: Origin,
        unwinder: &mut Unwinder,
        tasks: &mut Tasks,
    ) -> Result<(), TableComing> {
        let mut found = None;
        let candidates = candidates(tasks.mapped_files(pid), &self.languages);
        let mut is_final = !candidates.is_empty();
        for mapping in candidates {
            let Some(table) = unwinder.table_at(tasks, origin, mapping.start)? else {
                // A table that is slow to come may be there for a later sample.
                is_final = false;
                continue;
            };
            found = Recognised::new(mapping, table, &self.languages);
            if found.is_some() {
                self.make_room_to_open();
                break;
            }
        }
        let Some(process) = self.processes.get_mut(&pid) else {
            return Ok(());
        };
        process.this_run.searches += 1;
        match found {
            Some(found) => {
                self.cache_content = None;
                let opened = found.open(&self.host, pid, self.open_memory, &mut self.pages);
                process.note_opening(pid, &found, opened);
            }
            None if is_final => {
                let files_mapped = Some(process.program.files_mapped);
                process.phase = Phase::Native { files_mapped };
            }
            None => {
                let retry = Some(retry_time(process.this_run.searches));
                process.phase = Phase::Closed { retry };
                if process.status.is_none() {
                    process.status = denied_by_name(&self.host, pid, &self.languages);
                }
            }
        }
        Ok(())
    }

    fn make_room_to_open(&mut self) {
        let is_open = |process: &&mut Process| matches!(process.phase, Phase::Open(_));
        if self.processes.values_mut().filter(is_open).count() < MAX_OPEN {
            return;
        }
        let open = self.processes.values_mut().filter(is_open);
        if let Some(idlest) = open.min_by_key(|process| process.last_sampled) {
            idlest.phase = Phase::Closed {
                retry: Some(idlest.last_sampled),
            };
        }
    }

    /// The readers with the largest caches start again, until half of the memory is free.
    #[cold]
    fn shrink_caches(&mut self) {
        let mut processes: Vec<_> = self.processes.values_mut().collect();
        processes.sort_by_cached_key(|process| process.cache_bytes());
        self.cache_bytes = processes.iter().map(|one| one.cache_bytes()).sum();
        while self.cache_bytes > CACHE_BYTES / 2
            && let Some(largest) = processes.pop()
            && let Phase::Open(open) = &mut largest.phase
        {
            self.cache_bytes -= open.bytes();
            open.forget();
        }
    }

    /// Notes a sample of a process, and opens the process if it is time to.
    #[inline]
    fn meet(
        &mut self,
        pid: Pid,
        origin: Origin,
        unwinder: &mut Unwinder,
        tasks: &mut Tasks,
    ) -> Result<(), TableComing> {
        let program = tasks.program(pid);
        if self.processes.len() >= MAX_PROCESSES {
            self.processes.retain(|_, one| one.status.is_some());
            if self.processes.len() >= MAX_PROCESSES / 2 {
                self.processes
                    .retain(|_, one| matches!(one.phase, Phase::Open(_)));
            }
        }
        let entry = self.processes.entry(pid);
        let process = entry.or_insert_with(|| Process::new(program));
        if process.program.id != program.id {
            *process = Process::new(program);
        }
        process.program = program;
        process.last_sampled = Instant::now();
        process.this_run.samples += 1;
        if program.id > self.newest_program {
            self.newest_program = program.id;
            self.newest_program_met = process.last_sampled;
        }
        if process.wants_opening() {
            self.search(pid, origin, unwinder, tasks)?;
        }
        Ok(())
    }

    /// Like [`Unwinder::unwind`], with the frames of the process's runtime. `time` is the sample's.
    pub fn unwind(
        &mut self,
        unwinder: &mut Unwinder,
        tasks: &mut Tasks,
        origin: Origin,
        user: UserState,
        time: u64,
        frames: &mut Vec<Location>,
    ) -> Result<(), TableComing> {
        let Some(task) = origin.task.filter(|_| !user.stack.is_empty()) else {
            return unwinder.unwind(tasks, origin, user, None, frames);
        };
        let searched = self.meet(task.pid, origin, unwinder, tasks);
        let Some(Process {
            phase: Phase::Open(open),
            program,
            last_sampled,
            this_run,
            ..
        }) = self.processes.get_mut(&task.pid)
        else {
            return searched.and(unwinder.unwind(tasks, origin, user, None, frames));
        };
        // Pages that were read after the sample was taken are as good as any that could be read now.
        let content = self.cache_content.as_ref();
        if !content.is_some_and(|content| content.program == program.id && time <= content.since) {
            self.pages.clear();
            self.cache_content = Some(CacheContent {
                program: program.id,
                since: monotonic_nanoseconds(),
            });
        }
        let bytes_before = open.bytes();
        let mut reading = Reading {
            reader: &mut *open.reader,
            memory: open.source.for_sample(&mut self.pages, time),
            has_failed: false,
        };
        reading.reader.begin();
        let unwound = unwinder.unwind(tasks, origin, user, Some(&mut reading), frames);
        // A program may link a runtime that it never runs, as perf and gdb do with Python.
        if reading.has_failed || frames.iter().any(|one| one.module == ModuleId::RUNTIME) {
            self.last_runtime_sample = Some(*last_sampled);
        }
        if reading.has_failed && unwound.is_ok() {
            this_run.failures += 1;
            self.shortfall.dropped.add("runtime_read", 1);
        }
        self.cache_bytes += open.bytes().saturating_sub(bytes_before);
        if self.cache_bytes > CACHE_BYTES {
            self.shrink_caches();
        }
        unwound
    }

    pub fn end_run(&mut self, tasks: &Tasks, report: &mut UnwindReport) {
        for process in self.processes.values_mut() {
            if let Phase::Open(open) = &mut process.phase {
                report.has_founded_doubts |= open.source.sightings.end_run();
            }
        }
        self.processes
            .retain(|pid, process| process.end_run(*pid, &self.host, tasks));
        let statuses = self.processes.values();
        report.runtimes = statuses.filter_map(|one| one.status.clone()).collect();
        let shortfall = std::mem::take(&mut self.shortfall);
        report.shortfall.dropped.merge(&shortfall.dropped);
    }
}
