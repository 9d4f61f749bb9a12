//! Hands unwind tables to sessions. A session cannot wait for one, so those that are kept are published by mapping.

use std::hash::BuildHasher;
use std::sync::mpsc::SyncSender;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use foldhash::fast::FixedState;
use tokio::sync::watch;

use super::cache::Cache;
use super::rereads::Rereads;
use crate::model::{FileId, Map, Mapping, Problem};
use crate::symbols::budget::Account;
use crate::symbols::image::FileKey;
use crate::symbols::lookup::Loss;
use crate::symbols::module::{ModuleKey, Source};
use crate::symbols::open::{self, OpenFile, Opening};
use crate::symbols::read::Tables;
use crate::symbols::settings::Context;
use crate::symbols::unwind_table::UnwindTable;

/// Past this, a session gets a table only by asking for it in each run.
const MAX_PUBLISHED: usize = 4096;

/// What a mapping says of its file. Only opening the file shows whether it still holds what a table was read from.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MappedName {
    file: FileId,
    path_hash: u64,
}

impl MappedName {
    pub fn of(mapping: &Mapping) -> Self {
        Self {
            file: mapping.file.clone(),
            path_hash: FixedState::default().hash_one(mapping.original_path()),
        }
    }
}

pub type Published = Map<MappedName, Weak<UnwindTable>>;

/// A file that cannot be opened gets no answer.
pub enum UnwindAnswer {
    /// It lasts until the store needs the room.
    Kept(Weak<UnwindTable>),
    /// A recording's tables are not bounded.
    Owned(Arc<UnwindTable>),
    /// With the reason for `pmuscope_dropped_total`.
    Lost(&'static str, Problem),
}

pub struct UnwindRequest {
    pub key: ModuleKey,
    pub account: Account,
    pub reply: SyncSender<UnwindAnswer>,
}

impl UnwindRequest {
    /// The job of a worker. `candidates` are open files, one of which may be the one.
    pub fn load(
        &self,
        context: &Context,
        candidates: &[OpenFile],
    ) -> Result<Option<UnwindTable>, Loss> {
        let Opening::Found {
            file: Some(OpenFile::Elf(image)),
            ..
        } = open::open(context, &self.key, self.account, candidates)
        else {
            return Ok(None);
        };
        let memory = context.working_memory.reservation(self.account);
        let table = UnwindTable::load(&image, &context.settings.debug_dirs, &memory);
        match memory.shortage() {
            Some(_) => Err(Loss::LargeUnwindTable),
            None => Ok(table),
        }
    }

    fn answer(&self, answer: UnwindAnswer) {
        let _ = self.reply.try_send(answer);
    }

    fn answer_loss(&self, loss: Loss) {
        let problem = loss.problem(&self.key.description());
        self.answer(UnwindAnswer::Lost(loss.reason(), problem));
    }

    fn answer_table(&self, table: Arc<UnwindTable>, context: &Context) {
        self.answer(match context.settings.symfs {
            Some(_) => UnwindAnswer::Owned(table),
            None => UnwindAnswer::Kept(Arc::downgrade(&table)),
        });
    }
}

/// What a worker has made of a request.
pub struct Loaded {
    pub table: Result<Option<UnwindTable>, Loss>,
    pub cpu_time: Duration,
}

pub struct UnwindTables {
    published: watch::Sender<Published>,
    pub rereads: Rereads<MappedName>,
}

impl UnwindTables {
    pub fn new(published: watch::Sender<Published>) -> Self {
        Self {
            published,
            rereads: Rereads::default(),
        }
    }

    fn published(&self, key: &ModuleKey) -> Option<Arc<UnwindTable>> {
        let name = MappedName::of(key.mapping()?);
        self.published.borrow().get(&name)?.upgrade()
    }

    /// Returns false if the table has to be read.
    pub fn answer_at_once(&self, request: &UnwindRequest, context: &Context) -> bool {
        if let Some(table) = self.published(&request.key) {
            request.answer_table(table, context);
            return true;
        }
        let name = request.key.mapping().map(MappedName::of);
        let is_resting = name.is_some_and(|name| self.rereads.is_resting(&name, Instant::now()));
        if is_resting {
            request.answer_loss(Loss::LargeUnwindTable);
        }
        is_resting
    }

    /// Takes in what a worker has read.
    pub fn finish(
        &mut self,
        request: &UnwindRequest,
        loaded: Loaded,
        cache: &mut Cache,
        context: &Context,
    ) {
        // A recording waits for every table, and a file that could not be opened was not read.
        if let (Some(mapping), None) = (request.key.mapping(), &context.settings.symfs)
            && !matches!(loaded.table, Ok(None))
        {
            let name = MappedName::of(mapping);
            self.rereads.note(name, loaded.cpu_time, Instant::now());
        }
        let mut table = match loaded.table {
            Ok(Some(table)) => Arc::new(table),
            Ok(None) => return,
            Err(loss) => return request.answer_loss(loss),
        };
        let source = Source::Unwind(table.file);
        // Another mapping may have led to the same file, and sessions use that table already.
        if let Some(Tables::Unwind(kept)) = cache.lend(source) {
            table = kept;
        }
        let tables = Tables::Unwind(table.clone());
        cache.put_back(source, request.account, Some(tables), Instant::now());
        if !cache.contains(source) && context.settings.symfs.is_none() {
            return request.answer_loss(Loss::LargeUnwindTable);
        }
        if let Some(mapping) = request.key.mapping() {
            self.publish(MappedName::of(mapping), &table);
        }
        request.answer_table(table, context);
    }

    fn publish(&self, name: MappedName, table: &Arc<UnwindTable>) {
        self.published.send_modify(|published| {
            if published.len() >= MAX_PUBLISHED {
                published.retain(|_, table| table.strong_count() > 0);
            }
            if published.len() < MAX_PUBLISHED {
                published.insert(name, Arc::downgrade(table));
            }
        });
    }

    /// A mapping has turned out to be of this file. The table of any other is withdrawn.
    pub fn note_identity(&self, key: &ModuleKey, file: FileKey) {
        if let Some(mapping) = key.mapping()
            && self.published(key).is_some_and(|table| table.file != file)
        {
            self.published.send_modify(|published| {
                published.remove(&MappedName::of(mapping));
            });
        }
    }
}
