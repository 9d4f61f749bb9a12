//! Counting groups and scaling. Each group has its own cgroup engine.

mod cpus;
mod fit;
mod group;
mod kernel_engine;
mod ledger;
mod per_cpu;
mod per_process;
mod perf_group;
mod scaler;
mod shared_engine;
mod switches;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use cpus::Cpus;
pub use fit::self_test;
use group::Group;
use ledger::Ledger;

use crate::config::Config;
use crate::events::Resolver;
use crate::kernel::Node;
use crate::model::Report;

/// Descriptors left free for HTTP, symbol files and the like: a quarter of the limit, and at most this.
const RESERVE: usize = 1024;
/// The most that a session holds on each CPU.
const SESSION_DESCRIPTORS: usize = 4;

/// What a meter needs to open its events.
struct Context<'a> {
    node: &'a Node,
    cpus: &'a Cpus,
    /// How many cgroups the descriptors allow each kernel engine.
    cgroup_room: usize,
}

/// Counts one part of a group in one way: per CPU, per cgroup by either engine, or per process.
trait Meter: Send {
    /// Opens and closes events to follow the CPUs, cgroups and processes.
    fn reconcile(&mut self, context: &Context, ledger: &mut Ledger);

    fn read(&mut self, ledger: &mut Ledger);

    /// Descriptors held for each CPU, and for each cgroup on each CPU.
    fn descriptors(&self) -> (usize, usize);

    /// When [`Self::reconcile`] is wanted again, if sooner than usual.
    fn due(&self) -> Option<Instant> {
        None
    }

    /// Descriptors that turn readable when [`Self::reconcile`] is wanted.
    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

/// All groups of a node. Events are opened one at a time, by the thread that owns this.
pub struct Counting {
    node: Node,
    cpus: Cpus,
    groups: Vec<Group>,
    config: Config,
    paused: bool,
}

impl Counting {
    pub fn new(node: Node, config: &Config) -> Self {
        let mut counting = Self {
            node,
            cpus: Cpus::default(),
            groups: Vec::new(),
            config: config.clone(),
            paused: config.paused,
        };
        counting.apply(config);
        counting.pause(config.paused);
        counting
    }

    /// Takes on a config. Groups that it leaves as they were go on counting.
    pub fn apply(&mut self, config: &Config) {
        let machine = &self.node.host.machine;
        let mut old = std::mem::take(&mut self.groups);
        for settings in config
            .groups()
            .filter(|group| group.when.holds(machine.arch, &machine.cpu_model))
        {
            let kept = old
                .iter()
                .position(|group| group.is_made_from(settings, config))
                .map(|index| old.swap_remove(index));
            self.groups
                .push(kept.unwrap_or_else(|| Group::new(&self.node, settings, config)));
        }
        drop(old);
        self.config = config.clone();
        self.reconcile();
    }

    /// Closes every event, keeping the totals, or opens them again.
    pub fn pause(&mut self, paused: bool) {
        self.paused = paused;
        if paused {
            self.groups.iter_mut().for_each(Group::close);
            self.cpus = Cpus::default();
        }
        self.reconcile();
    }

    fn cgroup_room(&self) -> usize {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile)
            .current
            .unwrap_or(u64::MAX) as usize;
        let cpus = self.cpus.iter().count().max(1);
        let costs = || {
            self.groups
                .iter()
                .flat_map(Group::meters)
                .map(|meter| meter.descriptors())
        };
        let per_cpu = 1
            + SESSION_DESCRIPTORS * self.config.sessions().count()
            + costs().map(|cost| cost.0).sum::<usize>();
        let free = limit.saturating_sub((limit / 4).min(RESERVE) + per_cpu * cpus);
        free.checked_div(cpus * costs().map(|cost| cost.1).sum::<usize>())
            .unwrap_or(usize::MAX)
            .min(self.config.limits.cgroups)
    }

    pub fn reconcile(&mut self) {
        if self.paused || self.groups.is_empty() {
            return;
        }
        self.cpus.refresh(&self.node);
        // All are tried before any is opened, so that no trial waits for its turn behind our own groups.
        if self.groups.iter().any(Group::wants_plan) {
            let resolver = Resolver::new(&self.node.host, &self.config.event_files);
            self.groups
                .iter_mut()
                .filter(|group| group.wants_plan())
                .for_each(|group| group.plan(&self.node, &resolver));
        }
        let context = Context {
            node: &self.node,
            cpus: &self.cpus,
            cgroup_room: self.cgroup_room(),
        };
        self.groups
            .iter_mut()
            .for_each(|group| group.reconcile(&context));
    }

    pub fn due(&self) -> Option<Instant> {
        self.groups
            .iter()
            .flat_map(Group::meters)
            .filter_map(|meter| meter.due())
            .min()
    }

    pub fn wakeups(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.groups
            .iter()
            .flat_map(Group::meters)
            .flat_map(|meter| meter.wakeups())
    }

    /// Reads every counter.
    pub fn read(&mut self) -> Vec<Report> {
        if self.cpus.check() {
            self.reconcile();
        }
        self.groups
            .iter_mut()
            .map(|group| group.read(self.config.limits.cgroups))
            .collect()
    }
}
