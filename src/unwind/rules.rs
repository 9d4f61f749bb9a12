//! The rule at each location. It gets the tables of a run's modules from the store, and caches what they say.

use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::registers::Abi;
use super::rule::{Offsets, Rule};
use crate::model::{Map, RuntimeProcess, Shortfall};
use crate::symbols::{
    Coverage, FileKey, ModuleKey, ModuleStore, Row, RowContext, UnwindAnswer, UnwindTable,
};
use crate::tasks::{Location, ModuleId, Tables};

const CACHE_BITS: u32 = 12;
/// Samples wait this long for a table, and no longer.
const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// A table that the store has dropped again is asked for this many times in a run.
const MAX_REQUESTS: u32 = 4;
/// The bytes of tables' programs that one stack may run. Real stacks need a few hundred for each new address.
const PROGRAM_BYTES_PER_STACK: usize = 24 << 10;

/// What becomes of a sample whose table has yet to be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading {
    /// It is unwound a little later, if it can be.
    InBackground,
    /// A recording waits for the table, however long that takes.
    AtOnce,
}

/// Why there is no rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The table was asked for just now.
    Coming,
    /// It cannot be had in time, or at all.
    Table,
    /// The stack has cost too much already.
    Budget,
}

enum TableState {
    Unasked,
    Asked {
        answer: Receiver<UnwindAnswer>,
        at: Instant,
    },
    Ready {
        id: u64,
        table: Weak<UnwindTable>,
    },
    /// The module is a runtime's code.
    Generated,
    Absent,
}

struct ModuleTable {
    state: TableState,
    requests: u32,
}

#[derive(Clone, Copy)]
struct CachedRule {
    /// No table has the id 0.
    table: u64,
    offset: u64,
    rule: Rule,
}

/// What the unwinding of a run took on trust, and what it lacked.
#[derive(Default)]
pub struct UnwindReport {
    /// The file whose table was first used for each module. Only opening the module shows that it is that file.
    pub assumed_files: Map<ModuleId, FileKey>,
    pub runtimes: Vec<RuntimeProcess>,
    /// The functions of runtimes that were in doubt are not to be named.
    pub has_founded_doubts: bool,
    pub shortfall: Shortfall,
}

pub struct Rules {
    store: ModuleStore,
    abi: &'static Abi,
    loading: Loading,
    /// By the id of each module that this run has met.
    modules: Map<ModuleId, ModuleTable>,
    /// The module of the last frame, and the id of its table. Most frames are in their callee's.
    last_table: Option<(ModuleId, u64)>,
    /// A recording's tables, by their ids.
    owned: Map<u64, Arc<UnwindTable>>,
    cache: Vec<CachedRule>,
    context: Box<RowContext>,
    program_bytes: usize,
    pub report: UnwindReport,
}

impl Rules {
    pub fn new(store: ModuleStore, abi: &'static Abi, loading: Loading) -> Self {
        let empty = CachedRule {
            table: 0,
            offset: 0,
            rule: Rule::Damaged,
        };
        Self {
            store,
            abi,
            loading,
            modules: Map::default(),
            last_table: None,
            owned: Map::default(),
            cache: vec![empty; 1 << CACHE_BITS],
            context: Box::new(RowContext::new_in()),
            program_bytes: 0,
            report: UnwindReport::default(),
        }
    }

    #[inline]
    pub fn begin_stack(&mut self) {
        self.program_bytes = 0;
    }

    /// Module ids may mean other modules in the next run.
    pub fn end_run(&mut self) -> UnwindReport {
        self.modules.clear();
        self.last_table = None;
        std::mem::take(&mut self.report)
    }

    fn ready(&mut self, module: ModuleId, table: Arc<UnwindTable>) -> TableState {
        let assumed = self.report.assumed_files.entry(module);
        if *assumed.or_insert(table.file) != table.file {
            return TableState::Absent;
        }
        let state = TableState::Ready {
            id: table.id,
            table: Arc::downgrade(&table),
        };
        if self.loading == Loading::AtOnce {
            self.owned.insert(table.id, table);
        }
        state
    }

    fn ask(&mut self, id: ModuleId, tables: &Tables) -> TableState {
        let module = tables.module(id);
        let mapping = match &module.key {
            ModuleKey::File { mapping, .. } => mapping,
            ModuleKey::Jit(_) => return TableState::Generated,
            _ => return TableState::Absent,
        };
        if let Some(table) = self.store.kept_unwind_table(mapping) {
            return self.ready(id, table);
        }
        TableState::Asked {
            answer: self
                .store
                .request_unwind_table(module.key.clone(), module.cgroup),
            at: Instant::now(),
        }
    }

    /// `None` while there is no answer.
    fn receive(&mut self, id: ModuleId, answer: &Receiver<UnwindAnswer>) -> Option<TableState> {
        let answer = match self.loading {
            Loading::InBackground => answer.try_recv(),
            Loading::AtOnce => answer.recv().map_err(TryRecvError::from),
        };
        Some(match answer {
            Ok(UnwindAnswer::Owned(table)) => self.ready(id, table),
            Ok(UnwindAnswer::Kept(table)) => match table.upgrade() {
                Some(table) => self.ready(id, table),
                None => TableState::Unasked,
            },
            Ok(UnwindAnswer::Lost(reason, problem)) => {
                self.report.shortfall.dropped.add(reason, 1);
                self.report.shortfall.add_problem(problem);
                TableState::Absent
            }
            Err(TryRecvError::Disconnected) => TableState::Absent,
            Err(TryRecvError::Empty) => return None,
        })
    }

    /// Takes a module's table as far towards being ready as it can be now. Returns `None` for a runtime's code.
    #[cold]
    pub fn fetch(
        &mut self,
        id: ModuleId,
        tables: &Tables,
    ) -> Result<Option<Arc<UnwindTable>>, Missing> {
        self.last_table = None;
        let mut module = self.modules.remove(&id).unwrap_or(ModuleTable {
            state: TableState::Unasked,
            requests: 0,
        });
        let outcome = loop {
            module.state = match &module.state {
                TableState::Unasked if module.requests == MAX_REQUESTS => {
                    self.report.shortfall.dropped.add("symbol_limit", 1);
                    TableState::Absent
                }
                TableState::Unasked => {
                    module.requests += 1;
                    self.ask(id, tables)
                }
                TableState::Asked { answer, at } => match self.receive(id, answer) {
                    Some(state) => state,
                    None if at.elapsed() < LONGEST_WAIT => break Err(Missing::Coming),
                    None => break Err(Missing::Table),
                },
                TableState::Ready { table, .. } => match table.upgrade() {
                    Some(table) => break Ok(Some(table)),
                    None => TableState::Unasked,
                },
                TableState::Generated => break Ok(None),
                TableState::Absent => break Err(Missing::Table),
            };
        };
        self.modules.insert(id, module);
        outcome
    }

    #[inline]
    fn slot(table: u64, offset: u64) -> usize {
        const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
        ((offset ^ table << 40).wrapping_mul(GOLDEN_RATIO) >> (u64::BITS - CACHE_BITS)) as usize
    }

    #[inline]
    pub fn at(&mut self, location: Location, tables: &Tables) -> Result<Rule, Missing> {
        let table = match self.last_table {
            Some((module, table)) if module == location.module => table,
            _ => match self
                .modules
                .get(&location.module)
                .map(|module| &module.state)
            {
                Some(TableState::Ready { id, .. }) => {
                    self.last_table.insert((location.module, *id)).1
                }
                Some(TableState::Generated) => return Ok(Rule::Generated),
                _ => return self.look_up(location, tables),
            },
        };
        let cached = &self.cache[Self::slot(table, location.offset)];
        if cached.table == table && cached.offset == location.offset {
            return Ok(cached.rule);
        }
        self.look_up(location, tables)
    }

    #[cold]
    fn look_up(&mut self, location: Location, tables: &Tables) -> Result<Rule, Missing> {
        let Some(table) = self.fetch(location.module, tables)? else {
            return Ok(Rule::Generated);
        };
        let slot = Self::slot(table.id, location.offset);
        let abi = self.abi;
        let rule = match table.coverage(location.offset) {
            Coverage::Cfi(_) => {
                let rule = self.with_row(&table, location, |row| Rule::of_row(row, abi))?;
                rule.unwrap_or(Rule::Damaged)
            }
            Coverage::Go(frame) => Rule::of_go(frame, abi),
            Coverage::Stub => Rule::Offsets(Offsets::frameless(abi)),
            Coverage::EntryPoint => Rule::Root,
            Coverage::CloneCall => Rule::CloneCall,
            Coverage::Damaged => Rule::Damaged,
            Coverage::None => Rule::Uncovered,
        };
        self.cache[slot] = CachedRule {
            table: table.id,
            offset: location.offset,
            rule,
        };
        Ok(rule)
    }

    /// `None` if the entry is damaged.
    fn with_row<T>(
        &mut self,
        table: &UnwindTable,
        location: Location,
        read: impl FnOnce(&Row) -> T,
    ) -> Result<Option<T>, Missing> {
        if self.program_bytes > PROGRAM_BYTES_PER_STACK {
            return Err(Missing::Budget);
        }
        let Coverage::Cfi(entry) = table.coverage(location.offset) else {
            return Ok(None);
        };
        let Some(row) = entry.row(&mut self.context) else {
            return Ok(None);
        };
        self.program_bytes += row.program_bytes;
        Ok(Some(read(&row)))
    }

    /// Reads the whole row at a location whose rule is [`Rule::Expressions`].
    pub fn read_row<T>(
        &mut self,
        location: Location,
        tables: &Tables,
        read: impl FnOnce(&Row) -> T,
    ) -> Result<Option<T>, Missing> {
        let table = self.fetch(location.module, tables)?;
        let table = table.ok_or(Missing::Table)?;
        self.with_row(&table, location, read)
    }
}
