//! Counting groups and scaling.
//!
//! A configured group is planned (its events are resolved and tried), and then counted by meters: one for each way
//! of counting. Meters come and go with pauses, reloads and new plans. The group's totals outlive them.

mod cgroup_totals;
mod chosen_processes;
mod counts;
mod cpus;
mod exact_time;
mod fit;
mod group;
mod kernel_engine;
mod kernel_rests;
mod meter;
mod per_cpu;
mod per_process;
mod perf_group;
mod plan;
mod process_coverage;
mod process_rests;
mod rests;
mod retry;
mod scaler;
mod shared_engine;
mod switch_records;
mod switch_sampler;
mod switches;
mod task_records;
mod thread_events;
mod totals;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use cpus::Cpus;
pub use fit::self_test;
use group::Group;
use meter::{Context, Meter, descriptor_limit};

use crate::config::Config;
use crate::events::Resolver;
use crate::kernel::Node;
use crate::model::Report;

/// Descriptors left free for HTTP, symbol files and the like: a quarter of the limit, and at most this.
const RESERVED_DESCRIPTORS: usize = 1024;
/// The most that a usual session holds on each CPU.
const SESSION_DESCRIPTORS: usize = 5;
/// What [`Cpus`] holds on each CPU.
const HOTPLUG_DESCRIPTORS: usize = 1;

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
        counting
    }

    /// Takes on a config. A group is known by its name, and the totals of its unchanged events go on.
    ///
    /// This cannot fail halfway. Every group has its new settings before any event is opened, and one that cannot
    /// open its events reports that and is tried again.
    pub fn apply(&mut self, config: &Config) {
        let machine = &self.node.host.machine;
        let mut old_groups = std::mem::take(&mut self.groups);
        for settings in config.groups() {
            if !settings.when.holds(machine.arch, &machine.cpu_model) {
                continue;
            }
            let has_name = |group: &Group| group.name() == settings.name();
            let mut group = match old_groups.iter().position(has_name) {
                Some(index) => old_groups.swap_remove(index),
                None => Group::new(&self.node, settings.name()),
            };
            group.configure(&self.node, settings, config);
            self.groups.push(group);
        }
        // Their descriptors and counters are free before the new groups are tried.
        drop(old_groups);
        self.config = config.clone();
        self.pause(self.paused);
    }

    /// Closes every event, keeping the totals, or opens them again.
    pub fn pause(&mut self, paused: bool) {
        self.paused = paused;
        if paused {
            for group in &mut self.groups {
                group.pause();
            }
        }
        if paused || self.groups.is_empty() {
            self.cpus = Cpus::default();
        }
        self.reconcile();
    }

    fn meters(&self) -> impl Iterator<Item = &dyn Meter> {
        self.groups.iter().flat_map(Group::meters)
    }

    /// How many cgroups the descriptors and the config allow each kernel engine.
    fn cgroup_room(&self) -> usize {
        let mut per_cpu =
            HOTPLUG_DESCRIPTORS + SESSION_DESCRIPTORS * self.config.sessions().count();
        let mut per_cgroup_and_cpu = 0;
        for meter in self.meters() {
            let descriptors = meter.descriptors();
            per_cpu += descriptors.per_cpu;
            per_cgroup_and_cpu += descriptors.per_cgroup_and_cpu;
        }
        let limit = descriptor_limit();
        let cpus = self.cpus.count().max(1);
        let reserved = (limit / 4).min(RESERVED_DESCRIPTORS);
        let free = limit.saturating_sub(reserved + per_cpu * cpus);
        let room = free.checked_div(cpus * per_cgroup_and_cpu);
        room.unwrap_or(usize::MAX).min(self.config.limits.cgroups)
    }

    /// Opens and closes events to follow the config, the CPUs, the cgroups and the processes.
    pub fn reconcile(&mut self) {
        if self.paused || self.groups.is_empty() {
            return;
        }
        self.cpus.refresh(&self.node);
        // All are tried before any is opened, so that no trial waits for its turn behind our own groups.
        let resolver =
            std::cell::LazyCell::new(|| Resolver::new(&self.node.host, &self.config.event_files));
        for group in &mut self.groups {
            group.plan_if_needed(&self.node, &self.cpus, || &resolver);
        }
        let context = Context {
            node: &self.node,
            cpus: &self.cpus,
            cgroup_room: self.cgroup_room(),
        };
        for group in &mut self.groups {
            group.reconcile(&context);
        }
    }

    /// When [`Self::reconcile`] is wanted again, if sooner than usual.
    pub fn due(&self) -> Option<Instant> {
        let trials = self.groups.iter().filter_map(Group::trial_end);
        self.meters().filter_map(Meter::due).chain(trials).min()
    }

    /// Descriptors that turn readable when [`Self::reconcile`] is wanted.
    pub fn wakeups(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.meters().flat_map(Meter::wakeups)
    }

    /// Reads every counter.
    pub fn read(&mut self) -> Vec<Report> {
        if self.cpus.drop_interrupted() {
            self.reconcile();
        }
        self.groups.iter_mut().map(Group::report).collect()
    }
}
