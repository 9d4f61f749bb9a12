//! While an engine rests, a cgroup's `cpu-clock` follows the CPU time that the kernel keeps, and not an estimate.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::identity::{Directory, Selection};
use crate::model::{CgroupId, CpuTime, Map, Text};

/// The CPU times of the selected cgroups at one moment. The root's is left out, since its clock counts idle time too.
pub struct CpuTimes {
    by_path: Map<Text, (CgroupId, Duration)>,
    /// A cgroup with a higher id was made later.
    newest: CgroupId,
}

impl CpuTimes {
    pub fn read(directory: &Directory, selection: &Selection) -> Self {
        let mut times = Self {
            by_path: Map::default(),
            newest: CgroupId(0),
        };
        for cgroup in directory.tree.all() {
            times.newest = times.newest.max(cgroup.id);
            if &*cgroup.path != "/"
                && selection.selects(directory, &cgroup.path)
                && let Some(time) = directory.tree.cpu_time(&cgroup, CpuTime::All)
            {
                times.by_path.insert(cgroup.path.clone(), (cgroup.id, time));
            }
        }
        times
    }

    /// Of each path whose whole growth is known. One whose cgroup was made again has lost the old one's last part.
    pub fn growth_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (&'a Text, Duration)> {
        self.by_path.iter().filter_map(|(path, (id, now))| {
            let then = match earlier.by_path.get(path) {
                Some((same, then)) if same == id => *then,
                None if *id > earlier.newest => Duration::ZERO,
                _ => return None,
            };
            Some((path, now.saturating_sub(then)))
        })
    }
}

/// It lasts from a group's first rest until a whole interval has passed without one.
pub struct ExactTime {
    /// The places of the group's clocks among its events.
    pub clocks: BTreeSet<usize>,
    /// When the totals were last settled.
    pub times: CpuTimes,
    pub has_rested_in_interval: bool,
}
