//! What all ways of counting have in common.

use std::os::fd::BorrowedFd;
use std::time::Instant;

use rustix::process::{Resource, getrlimit};

use super::cpus::Cpus;
use super::totals::GroupTotals;
use crate::identity::Selection;
use crate::kernel::Node;
use crate::model::{Overhead, Problem};

/// What a meter needs to open its events.
pub struct Context<'a> {
    pub node: &'a Node,
    pub cpus: &'a Cpus,
    /// How many cgroups each kernel engine may open.
    pub cgroup_room: usize,
}

/// The settings of the cgroup engines that can change while their events stay open.
#[derive(Clone)]
pub struct EngineSettings {
    pub selection: Selection,
    pub max_switch_rate: u64,
}

/// The descriptors that a meter holds.
#[derive(Default)]
pub struct Descriptors {
    pub per_cpu: usize,
    pub per_cgroup_and_cpu: usize,
}

/// Counts a group's events in one way: per CPU, per cgroup by either engine, or per process.
pub trait Meter: Send {
    /// Opens and closes events to follow the CPUs, cgroups and processes.
    fn reconcile(&mut self, context: &Context, totals: &mut GroupTotals);

    /// Adds what was counted since the last call.
    fn read(&mut self, totals: &mut GroupTotals);

    fn problems(&self) -> Vec<Problem>;

    fn descriptors(&self) -> Descriptors;

    /// `None` if it never rests.
    fn overhead(&self) -> Option<Overhead> {
        None
    }

    /// Takes on the settings of a reload.
    fn configure_engine(&mut self, _settings: &EngineSettings) {}

    /// When [`Self::reconcile`] is wanted again, if sooner than usual.
    fn due(&self) -> Option<Instant> {
        None
    }

    /// Descriptors that turn readable when [`Self::reconcile`] is wanted.
    fn wakeups(&self) -> Vec<BorrowedFd<'_>> {
        Vec::new()
    }
}

/// The limit on open files.
pub fn descriptor_limit() -> usize {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) as usize
}
