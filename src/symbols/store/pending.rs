//! A request that waits for its files to be opened and read.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::SyncSender;
use std::time::{Duration, Instant};

use super::queue::{Claim, Load};
use crate::config::SymbolDepth;
use crate::model::{Map, Problem, Set};
use crate::symbols::budget::{Account, Pool};
use crate::symbols::lookup::{Detail, Findings, Lookup, Loss, Pass};
use crate::symbols::module::{Module, ModuleKey, Source};
use crate::symbols::{NameRequest, Settings};

const MAX_PROBLEMS: usize = 16;
/// The modules of one file are looked up together, so reading waits this long for more of them to be opened.
const GATHERING_TIME: Duration = Duration::from_millis(50);
/// Lines are looked for once all names are found, or this share of the deadline has passed.
const LINES_START: f64 = 0.5;
/// Jobs hand in what they have once this share of the deadline has passed.
const LOOKUP_END: f64 = 0.9;
/// How long one job looks addresses up for a request that has no deadline.
const LONGEST_LOOKUP: Duration = Duration::from_secs(120);
/// A request with no deadline is a command's, whose answer is not bounded.
const UNBOUNDED: usize = usize::MAX / 16;

#[derive(Default)]
pub struct Answer {
    /// By the index of the module in the request.
    pub findings: Map<usize, Arc<Findings>>,
    pub problems: Vec<Problem>,
    pub dropped: BTreeMap<&'static str, u64>,
}

/// Modules that one job looks up.
struct Batch {
    source: Source,
    claim: Claim,
    /// Indexes in the request.
    modules: Vec<usize>,
    /// What the first pass found. `None` until that is over.
    names: Option<Findings>,
    losses: Vec<Loss>,
}

pub struct PendingRequest {
    request: Arc<NameRequest>,
    detail: Detail,
    reply: SyncSender<Answer>,
    answer: Answer,
    received: Instant,
    name_memory: Arc<Pool>,
    line_memory: Arc<Pool>,
    /// The modules that are being opened, by index.
    opening: Map<usize, Claim>,
    /// The modules that are open, and not yet in a batch.
    gathered: Map<Source, Vec<usize>>,
    gathering_since: Instant,
    /// The batches that are being read, by the index of their first module.
    reading: Map<usize, Batch>,
    /// The batches that have their names, and wait for their turn at lines.
    named: Vec<Batch>,
}

impl PendingRequest {
    pub fn new(
        request: Arc<NameRequest>,
        detail: Detail,
        reply: SyncSender<Answer>,
        settings: &Settings,
    ) -> Self {
        let modules = request.modules.iter();
        let mut accounts: Set<_> = modules.map(|asked| asked.module.account()).collect();
        accounts.insert(Account::Shared);
        let pool = |size| match request.deadline {
            Some(_) => Pool::for_answer(size, accounts.len()),
            None => Pool::for_answer(UNBOUNDED, accounts.len()),
        };
        let mut pending = Self {
            name_memory: pool(settings.name_memory()),
            line_memory: pool(settings.line_memory()),
            request: request.clone(),
            detail,
            reply,
            answer: Answer::default(),
            received: Instant::now(),
            opening: Map::default(),
            gathered: Map::default(),
            gathering_since: Instant::now(),
            reading: Map::default(),
            named: Vec::new(),
        };
        for (index, asked) in request.modules.iter().enumerate() {
            // Firmware is opened even for no names, since its path is the name of its module.
            let is_wanted = request.depth != SymbolDepth::None
                || matches!(asked.module.key(), ModuleKey::Firmware(_));
            if is_wanted && asked.module.needs_opening() {
                pending.opening.insert(index, Claim::to_open(&asked.module));
            } else {
                pending.gather(index);
            }
        }
        pending
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.request.deadline
    }

    pub fn module(&self, index: usize) -> &Module {
        &self.request.modules[index].module
    }

    /// The modules that are to be opened, in the request's order.
    pub fn unopened(&self) -> impl Iterator<Item = (usize, Claim)> {
        (0..self.request.modules.len())
            .filter_map(|index| Some((index, *self.opening.get(&index)?)))
    }

    fn gather(&mut self, index: usize) {
        if self.request.depth != SymbolDepth::None
            && let Some(source) = self.module(index).source()
        {
            self.gathered.entry(source).or_default().push(index);
        }
    }

    /// The attempt to open a module is over, whatever came of it.
    pub fn finish_opening(&mut self, index: usize, problem: Option<Problem>) {
        self.opening.remove(&index);
        self.gather(index);
        if let Some(problem) = problem {
            self.add_problem(problem);
        }
    }

    pub fn add_problem(&mut self, problem: Problem) {
        let problems = &mut self.answer.problems;
        if problems.len() < MAX_PROBLEMS && !problems.contains(&problem) {
            problems.push(problem);
        }
    }

    /// Counts each of these modules, which have one file, once for each reason.
    fn add_losses(&mut self, modules: &[usize], losses: &[Loss]) {
        for loss in losses {
            let file = self.module(modules[0]).key().description();
            self.add_problem(loss.problem(&file));
        }
        let reasons: Set<_> = losses.iter().map(|loss| loss.reason()).collect();
        for reason in reasons {
            *self.answer.dropped.entry(reason).or_default() += modules.len() as u64;
        }
    }

    fn has_used(&self, share_of_deadline: f64, now: Instant) -> bool {
        let waited = now.saturating_duration_since(self.received);
        self.deadline()
            .is_some_and(|deadline| waited >= deadline.mul_f64(share_of_deadline))
    }

    /// Whether all that is under way waits behind the `stuck` jobs.
    fn is_at_a_standstill(&self, stuck: &Load) -> bool {
        let reading = self.reading.values().map(|batch| &batch.claim);
        let mut claims = self.opening.values().chain(reading);
        self.gathered.is_empty() && claims.all(|claim| !stuck.has_room_for(claim))
    }

    /// Makes batches of the open modules, unless more are about to join them.
    fn make_batches(&mut self, now: Instant) -> Vec<Batch> {
        let has_waited = self.deadline().is_some() && now >= self.gathering_since + GATHERING_TIME;
        if self.gathered.is_empty() || !(self.opening.is_empty() || has_waited) {
            return Vec::new();
        }
        self.gathering_since = now;
        let mut batches = Vec::new();
        for (source, modules) in std::mem::take(&mut self.gathered) {
            let first = self.module(modules[0]).account();
            let mut accounts = modules.iter().map(|index| self.module(*index).account());
            let is_shared = accounts.any(|account| account != first);
            batches.push(Batch {
                source,
                claim: Claim::to_read(source, if is_shared { Account::Shared } else { first }),
                modules,
                names: None,
                losses: Vec::new(),
            });
        }
        batches.sort_unstable_by_key(|batch| batch.modules[0]);
        batches
    }

    /// The numbers and claims of the batches that are ready for a job. `stuck` are the jobs that have already run for
    /// longer than the deadline.
    pub fn start_batches(&mut self, now: Instant, stuck: &Load) -> Vec<(usize, Claim)> {
        let mut batches = Vec::new();
        if self.is_at_a_standstill(stuck) || self.has_used(LINES_START, now) {
            batches.append(&mut self.named);
        }
        batches.extend(self.make_batches(now));
        let mut started = Vec::new();
        for batch in batches {
            started.push((batch.modules[0], batch.claim));
            self.reading.insert(batch.modules[0], batch);
        }
        started
    }

    pub fn source_of(&self, batch: usize) -> Source {
        self.reading[&batch].source
    }

    pub fn modules_of(&self, batch: usize) -> impl Iterator<Item = &Module> {
        let modules = self.reading[&batch].modules.iter();
        modules.map(|index| self.module(*index))
    }

    pub fn lookup(&self, number: usize) -> Lookup {
        let request = &self.request;
        let batch = &self.reading[&number];
        let mut lookup = Lookup {
            pass: Pass::Names,
            offsets: Vec::new(),
            disassemble: Vec::new(),
            detail: self.detail,
            kernel_unchanged_since: request.kernel_unchanged_since,
            recorded_kernel: request.recorded_kernel.clone(),
            until: match request.deadline {
                Some(deadline) => self.received + deadline.mul_f64(LOOKUP_END),
                None => Instant::now() + LONGEST_LOOKUP,
            },
            answer_memory: self.name_memory.clone(),
        };
        if let Some(names) = &batch.names {
            lookup.pass = Pass::Lines;
            lookup.offsets = names.all_addresses();
            lookup.answer_memory = self.line_memory.clone();
            return lookup;
        }
        // The processes that share a file mostly hit the same addresses in it.
        let mut offsets = Set::<u64>::default();
        for index in &batch.modules {
            let asked = &request.modules[*index];
            offsets.extend(asked.offsets.iter().copied());
            lookup.disassemble.extend(&asked.disassemble);
        }
        lookup.offsets = offsets.into_iter().collect();
        lookup
    }

    /// Takes the outcome of a batch's job.
    pub fn finish_pass(&mut self, number: usize, findings: Findings, losses: Vec<Loss>) {
        let Some(mut batch) = self.reading.remove(&number) else {
            return;
        };
        batch.losses.extend(losses);
        if let Some(names) = &mut batch.names {
            names.set_lines(findings.lines);
            return self.add_to_answer(batch);
        }
        batch.names = Some(findings);
        let is_elf = matches!(batch.source, Source::Mapped(_) | Source::Firmware(_));
        if is_elf && self.request.depth == SymbolDepth::Dwarf {
            batch.claim = batch.claim.to_find_lines();
            self.named.push(batch);
        } else {
            self.add_to_answer(batch);
        }
    }

    fn add_to_answer(&mut self, batch: Batch) {
        self.add_losses(&batch.modules, &batch.losses);
        let findings = Arc::new(batch.names.unwrap_or_default());
        for index in batch.modules {
            self.answer.findings.insert(index, findings.clone());
        }
    }

    /// Whether it is time to answer. What waits behind the `stuck` jobs is not waited for, or a hung mount would hold
    /// up every request.
    pub fn is_over(&self, now: Instant, stuck: &Load) -> bool {
        self.has_used(1.0, now) || (self.named.is_empty() && self.is_at_a_standstill(stuck))
    }

    /// Answers with what there is.
    pub fn answer(mut self) {
        let mut unread: Vec<_> = self.opening.keys().map(|index| vec![*index]).collect();
        unread.extend(self.gathered.drain().map(|(_, modules)| modules));
        for modules in unread {
            self.add_losses(&modules, &[Loss::Deadline]);
        }
        let mut late = std::mem::take(&mut self.named);
        late.extend(self.reading.drain().map(|(_, batch)| batch));
        for mut batch in late {
            batch.losses.push(match batch.names {
                Some(_) => Loss::SlowDwarf,
                None => Loss::Deadline,
            });
            self.add_to_answer(batch);
        }
        let _ = self.reply.send(self.answer);
    }
}
