//! A profile whose samples are told apart by workload, for the stores that hold a whole fleet's.

use std::sync::Arc;
use std::time::SystemTime;

use crate::model::{FrameTable, Map, Owner, Profile, Row, SampleType, Text};

/// The service of what ran outside every selected cgroup.
const NODE_SERVICE: &str = "host";

/// For each cgroup that was sampled, the nearest selected one.
pub type Workloads = Map<Text, Arc<Owner>>;

pub struct WorkloadProfile {
    /// The rows of a workload follow each other.
    pub profile: Profile,
    workloads: Workloads,
}

fn workload_of<'a>(workloads: &'a Workloads, row: &Row) -> Option<&'a Owner> {
    let owner = workloads.get(row.cgroup.as_ref()?)?;
    (&*owner.path != "/").then_some(owner)
}

impl WorkloadProfile {
    pub fn new(mut profile: Profile, workloads: Workloads) -> Self {
        profile
            .rows
            .sort_by_key(|row| workload_of(&workloads, row).map(|owner| &owner.path));
        Self { profile, workloads }
    }

    /// One with no samples, taken now.
    pub fn idle() -> Self {
        let mut profile = Profile::of_rows(SampleType::CPU_TIME, FrameTable::default(), Vec::new());
        profile.start = SystemTime::now();
        Self::new(profile, Workloads::default())
    }

    /// `None` is the node.
    pub fn workload(&self, row: &Row) -> Option<&Owner> {
        workload_of(&self.workloads, row)
    }

    /// Splits some of its rows by workload.
    pub fn split<'a>(
        &'a self,
        rows: &'a [Row],
    ) -> impl Iterator<Item = (Option<&'a Owner>, &'a [Row])> {
        rows.chunk_by(|one, next| self.workload(one) == self.workload(next))
            .map(|rows| (self.workload(&rows[0]), rows))
    }
}

/// The name that all replicas of a workload share, or else the nearest to that.
pub fn service_name(workload: Option<&Owner>) -> &str {
    let Some(owner) = workload else {
        return NODE_SERVICE;
    };
    let label = |key| owner.labels.get(key);
    let unit = || label("unit").map(|unit| unit.trim_end_matches(".service"));
    let name = label("workload").or(label("pod")).or(label("container"));
    name.or_else(unit)
        .filter(|name| !name.is_empty())
        .unwrap_or(&owner.path)
}

/// What a store may index a sample by. Threads and ids are left out, since each value makes a series there.
pub fn task_labels(row: &Row) -> Vec<(&str, &str)> {
    let process = row
        .thread
        .as_ref()
        .and_then(|one| one.process_name.as_deref());
    let mut labels = Vec::new();
    labels.extend(process.map(|name| ("process", name)));
    labels.extend(row.reason.map(|reason| ("reason", reason.into())));
    labels
}

/// A request that holds some rows of a profile.
pub struct EncodedRows {
    pub body: Vec<u8>,
    /// What the receiver holds against its limit: the size without any compression.
    pub size: usize,
}
