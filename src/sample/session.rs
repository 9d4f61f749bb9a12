//! A live session, as its owner sees it: a thread that is told what to sample, and that reports what happens.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use tokio::sync::watch;

use super::kinds;
use super::namer::Namer;
use super::schedule::Schedule;
use crate::config::{Config, Session, SymbolDepth};
use crate::host::Host;
use crate::kernel::{Bell, Node};
use crate::model::{Pid, SessionEvent};
use crate::symbols::ModuleStore;
use crate::tasks::{TaskMemory, Tasks};

const MIB: usize = 1 << 20;
/// The sessions that name functions share these, which grow with the number of CPUs.
const RUN_MEMORY: usize = 20 * MIB;
const RUN_MEMORY_PER_CPU: usize = 3 * MIB;
const PROCESS_MEMORY: usize = 12 * MIB;
const PROCESS_MEMORY_PER_CPU: usize = MIB / 4;
/// A session's share of either is never less than this.
const LEAST_MEMORY: usize = 4 * MIB;

/// Whose samples a session's events take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// Whatever runs on each CPU.
    Node,
    /// A process and its descendants. Their owner needs no privilege for that.
    Process(Pid),
}

/// What a session is to sample, and with how much memory.
#[derive(Clone)]
pub struct Assignment {
    pub settings: Session,
    pub config: Arc<Config>,
    pub reach: Reach,
    pub(super) run_memory: usize,
    pub(super) task_memory: TaskMemory,
}

fn applies(host: &Host, settings: &Session) -> bool {
    settings
        .when
        .holds(host.machine.arch, &host.machine.cpu_model)
}

impl Assignment {
    /// `None` if the session's `when` does not hold on this host.
    pub fn new(host: &Host, config: &Arc<Config>, settings: &Session) -> Option<Self> {
        if !applies(host, settings) {
            return None;
        }
        let shares_memory =
            |other: &&Session| applies(host, other) && kinds::of(other.kind).needs().code;
        let sharers = config.sessions().filter(shares_memory).count().max(1);
        let cpus = host.online().0.len();
        let share =
            |fixed: usize, per_cpu: usize| LEAST_MEMORY.max((fixed + per_cpu * cpus) / sharers);
        let run_memory = share(RUN_MEMORY, RUN_MEMORY_PER_CPU);
        Some(Self {
            settings: settings.clone(),
            config: config.clone(),
            reach: Reach::Node,
            run_memory,
            task_memory: TaskMemory {
                processes: share(PROCESS_MEMORY, PROCESS_MEMORY_PER_CPU),
                tables: run_memory / 2,
            },
        })
    }

    /// Whether a session can go over from one to the other with its events left open.
    pub fn has_same_events(&self, other: &Self) -> bool {
        // Stacks are copied only if files may be opened.
        let opens_files = |one: &Self| one.symbol_depth() != SymbolDepth::None;
        self.settings == other.settings
            && self.reach == other.reach
            && self.config.event_files == other.config.event_files
            && self.config.languages == other.config.languages
            && opens_files(self) == opens_files(other)
    }

    pub(super) fn symbol_depth(&self) -> SymbolDepth {
        self.settings.symbols.unwrap_or(self.config.symbols)
    }

    pub(super) fn new_tasks(&self, node: &Node) -> Tasks {
        let tree = node.directory.tree.clone();
        let mut tasks = Tasks::new(
            Some(node.host.clone()),
            tree,
            &self.settings,
            self.task_memory,
        );
        if kinds::of(self.settings.kind).needs().code {
            tasks.follow_mappings();
        }
        tasks
    }
}

/// What the owner wants of the session now. A new order replaces the last, so giving one never waits.
#[derive(Clone)]
pub(super) enum Order {
    Wait,
    Sample(Arc<Assignment>),
    Pause,
    /// Close the events, say so on this channel, and wait.
    Close(mpsc::SyncSender<()>),
    Stop,
}

/// A number that grows at least every few seconds, unless the session is stuck.
#[derive(Clone, Default)]
pub struct Heartbeat(Arc<AtomicU64>);

impl Heartbeat {
    pub(super) fn beat(&self) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

pub(super) type Reporter = Arc<dyn Fn(SessionEvent) + Send + Sync>;

/// Dropping it ends the session.
pub struct SessionThread {
    orders: watch::Sender<Order>,
    bell: Arc<Bell>,
    heartbeat: Heartbeat,
}

impl SessionThread {
    /// The session opens nothing until it is told to sample.
    pub fn start(
        name: &str,
        node: Node,
        store: ModuleStore,
        report: impl Fn(SessionEvent) + Send + Sync + 'static,
    ) -> io::Result<Self> {
        let (orders, received_orders) = watch::channel(Order::Wait);
        let bell = Arc::new(Bell::new()?);
        let heartbeat = Heartbeat::default();
        let report: Reporter = Arc::new(report);
        let schedule = Schedule {
            node,
            namer: Namer::start(store.clone(), report.clone())?,
            store,
            orders: received_orders,
            bell: bell.clone(),
            heartbeat: heartbeat.clone(),
            report,
        };
        std::thread::Builder::new()
            .name(name.to_owned())
            .spawn(|| schedule.run())?;
        Ok(Self {
            orders,
            bell,
            heartbeat,
        })
    }

    fn order(&self, order: Order) {
        self.orders.send_replace(order);
        self.bell.ring();
    }

    pub fn sample(&self, assignment: Arc<Assignment>) {
        self.order(Order::Sample(assignment));
    }

    pub fn pause(&self) {
        self.order(Order::Pause);
    }

    /// Ends the run that is under way. The channel gets a message once the events are closed.
    pub fn close(&self) -> mpsc::Receiver<()> {
        let (closed, receiver) = mpsc::sync_channel(1);
        self.order(Order::Close(closed));
        receiver
    }

    pub fn heartbeat(&self) -> Heartbeat {
        self.heartbeat.clone()
    }
}

impl Drop for SessionThread {
    fn drop(&mut self) {
        self.order(Order::Stop);
    }
}
