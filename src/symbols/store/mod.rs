//! The handle through which files are opened and addresses named.
//!
//! One thread, the dispatcher, owns the open files, the tables and the requests. It never touches a file itself:
//! whatever can block is a job for a worker.

mod cache;
mod dispatcher;
mod fair_lru;
mod open_files;
mod pending;
mod queue;
mod rereads;
mod search;
mod unwind_tables;
mod workers;

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use tokio::sync::watch;

use self::dispatcher::{Dispatcher, Message};
use self::pending::Answer;
use self::search::Search;
pub use self::unwind_tables::UnwindAnswer;
use self::unwind_tables::{MappedName, Published, UnwindRequest, UnwindTables};
use super::budget::Account;
use super::lookup::{Detail, Loss};
use super::probe_file::{ProbeAnswer, ProbeRequest};
use super::variables::{self, Variables};
use super::{
    Inspection, Module, ModuleKey, ModuleNames, ModuleRequest, NameRequest, Names, Settings,
    UnwindTable,
};
use crate::config::SymbolDepth;
use crate::host::Host;
use crate::model::{CgroupId, Mapping};
use crate::syntax::NameGlob;

const INBOX_LENGTH: usize = 4096;

/// Stops the dispatcher when it is dropped.
struct Connection {
    inbox: mpsc::SyncSender<Message>,
    memory: Arc<AtomicUsize>,
    unwind_tables: watch::Receiver<Published>,
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.inbox.send(Message::Stop);
    }
}

/// The store's threads end with the last clone.
#[derive(Clone)]
pub struct ModuleStore(Arc<Connection>);

impl ModuleStore {
    pub fn start(host: Arc<Host>, settings: Settings) -> io::Result<Self> {
        let (inbox, messages) = mpsc::sync_channel(INBOX_LENGTH);
        let memory = Arc::new(AtomicUsize::new(0));
        let (publish, unwind_tables) = watch::channel(Published::default());
        let dispatcher = Dispatcher::new(
            host,
            settings,
            inbox.clone(),
            memory.clone(),
            UnwindTables::new(publish),
        )?;
        std::thread::Builder::new()
            .name("symbols".into())
            .spawn(move || dispatcher.run(&messages))?;
        Ok(Self(Arc::new(Connection {
            inbox,
            memory,
            unwind_tables,
        })))
    }

    pub fn configure(&self, settings: Settings) {
        let _ = self.0.inbox.send(Message::Configure(Box::new(settings)));
    }

    /// Has the module's file opened soon, while its process is likely to run still. This never blocks.
    pub fn open(&self, key: ModuleKey, cgroup: Option<CgroupId>, depth: SymbolDepth) -> Module {
        let module = Module::new(key, cgroup);
        if depth != SymbolDepth::None && module.needs_opening() {
            // If the inbox is full, the file is opened when its names are asked for.
            let _ = self.0.inbox.try_send(Message::Open(module.downgrade()));
        }
        module
    }

    /// The table that was last read for a mapping like this one. Whether the file is still the same shows once it is
    /// opened: see [`Module::file`].
    pub fn kept_unwind_table(&self, mapping: &Mapping) -> Option<Arc<UnwindTable>> {
        let published = self.0.unwind_tables.borrow();
        published.get(&MappedName::of(mapping))?.upgrade()
    }

    /// Has a file's unwind table read. This never blocks, and the channel closes if no answer will come.
    pub fn request_unwind_table(
        &self,
        key: ModuleKey,
        cgroup: Option<CgroupId>,
    ) -> mpsc::Receiver<UnwindAnswer> {
        let (reply, answer) = mpsc::sync_channel(1);
        let request = UnwindRequest {
            key,
            account: Account::Cgroup(cgroup),
            reply,
        };
        let _ = self.0.inbox.try_send(Message::Unwind(Box::new(request)));
        answer
    }

    /// Has a file searched for functions to probe. This never blocks, and the channel closes if no answer will come.
    pub fn find_functions(
        &self,
        key: ModuleKey,
        patterns: Arc<[NameGlob]>,
    ) -> mpsc::Receiver<ProbeAnswer> {
        let (search, answer) = Search::new(key, move |context, candidates, key| {
            let request = ProbeRequest {
                key,
                account: Search::ACCOUNT,
                patterns,
            };
            let found = catch_unwind(AssertUnwindSafe(|| request.find(context, candidates)));
            found.unwrap_or_else(|_| Err(Loss::Panic.problem(&key.description())))
        });
        let _ = self.0.inbox.try_send(Message::Search(Box::new(search)));
        answer
    }

    /// The same, for the static variables at some sorted addresses of the process that has this mapping of a file.
    pub fn find_variables(&self, key: ModuleKey, addresses: Vec<u64>) -> mpsc::Receiver<Variables> {
        let (search, answer) = Search::new(key, move |context, candidates, key| {
            variables::find(context, candidates, key, Search::ACCOUNT, &addresses)
                .unwrap_or_default()
        });
        let _ = self.0.inbox.try_send(Message::Search(Box::new(search)));
        answer
    }

    fn ask(&self, request: &Arc<NameRequest>, detail: Detail) -> Answer {
        let (reply, answer) = mpsc::sync_channel(1);
        let _ = self.0.inbox.send(Message::Name {
            request: request.clone(),
            detail,
            reply,
        });
        answer.recv().unwrap_or_default()
    }

    /// Returns by the request's deadline, with what has been found by then.
    pub fn name(&self, request: NameRequest) -> Names {
        let request = Arc::new(request);
        let mut answer = self.ask(&request, Detail::Labels);
        let mut modules = Vec::with_capacity(request.modules.len());
        for (index, asked) in request.modules.iter().enumerate() {
            modules.push(ModuleNames {
                module: asked.module.name(),
                findings: answer.findings.remove(&index).unwrap_or_default(),
            });
        }
        Names {
            modules,
            problems: answer.problems,
            dropped: answer.dropped.into_iter().collect(),
        }
    }

    /// Waits for as long as it takes. `disassemble` are some of `offsets`.
    pub fn inspect(&self, module: &Module, offsets: &[u64], disassemble: &[u64]) -> Inspection {
        let request = Arc::new(NameRequest {
            modules: vec![ModuleRequest {
                module: module.clone(),
                offsets: offsets.to_vec(),
                disassemble: disassemble.to_vec(),
            }],
            depth: SymbolDepth::Dwarf,
            deadline: None,
            kernel_changed: false,
            kernel_unchanged_since: None,
            recorded_kernel: None,
        });
        let mut answer = self.ask(&request, Detail::Whole);
        let names = ModuleNames {
            module: module.name(),
            findings: answer.findings.remove(&0).unwrap_or_default(),
        };
        let listing = |offset: &u64| names.listing(*offset).to_vec();
        Inspection {
            symbols: offsets.iter().map(|one| names.symbol(*one)).collect(),
            listings: disassemble.iter().map(listing).collect(),
            problems: answer.problems,
        }
    }

    /// The bytes of the tables that are kept.
    pub fn memory(&self) -> usize {
        self.0.memory.load(Ordering::Relaxed)
    }
}
