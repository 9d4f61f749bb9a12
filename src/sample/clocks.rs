//! Readings of the time that the kernel keeps for each cgroup, from which a run's CPU seconds come.

use std::time::{Duration, Instant};

use super::session::Assignment;
use crate::identity::Selection;
use crate::kernel::Node;
use crate::model::{CgroupClock, CgroupId, CgroupTimes, Map, Set, Text};

/// The node's time is that of all CPUs, and not that of the root cgroup. No cgroup has this id.
const NODE: CgroupId = CgroupId(0);

struct CgroupTime {
    path: Text,
    time: Duration,
}

pub struct Reading {
    clock: CgroupClock,
    taken: Instant,
    /// Of the selected cgroups. They are known by id, since a cgroup can be made again under its name.
    times: Map<CgroupId, CgroupTime>,
    /// All cgroups, whether selected or not.
    existing: Set<CgroupId>,
}

impl Reading {
    pub fn take(node: &Node, assignment: &Assignment, clock: CgroupClock) -> Self {
        let directory = &node.directory;
        let scope = assignment.settings.scope();
        let selection = Selection::new(&assignment.config.cgroups, &scope);
        let mut reading = Self {
            clock,
            taken: Instant::now(),
            times: Map::default(),
            existing: Set::from_iter([NODE]),
        };
        if let (CgroupClock::Cpu(part), None) = (clock, &scope.cgroups)
            && let Some(time) = node.host.busy_time(part)
        {
            reading.times.insert(
                NODE,
                CgroupTime {
                    path: "/".into(),
                    time,
                },
            );
        }
        for cgroup in directory.tree.all() {
            reading.existing.insert(cgroup.id);
            let is_read = &*cgroup.path == "/" && reading.times.contains_key(&NODE);
            if !is_read
                && selection.selects(directory, &cgroup.path)
                && let Some(time) = directory.tree.read_clock(&cgroup, clock)
            {
                reading.times.insert(
                    cgroup.id,
                    CgroupTime {
                        path: cgroup.path.clone(),
                        time,
                    },
                );
            }
        }
        reading
    }

    /// A cgroup that was made since began at zero. An older one that was not read then has no growth.
    fn growth_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = (&'a Text, Duration)> {
        self.times.iter().filter_map(|(id, now)| {
            let baseline = match earlier.times.get(id) {
                Some(then) => then.time,
                None if earlier.existing.contains(id) => return None,
                None => Duration::ZERO,
            };
            Some((&now.path, now.time.saturating_sub(baseline)))
        })
    }
}

/// `previous` is the reading at the end of the run before.
pub fn cgroup_times(previous: Option<&Reading>, start: &Reading, end: &Reading) -> CgroupTimes {
    let mut times = CgroupTimes::default();
    if let Some(previous) = previous.filter(|previous| previous.clock == start.clock) {
        times.gap = start.taken - previous.taken;
        for (path, growth) in start.growth_since(previous) {
            times.cgroups.entry(path.clone()).or_default().before = growth;
        }
    }
    for (path, growth) in end.growth_since(start) {
        times.cgroups.entry(path.clone()).or_default().during = growth;
    }
    times
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::CpuTime;

    /// Each cgroup has an id, a path, and its seconds if it is selected.
    fn reading(cgroups: &[(u64, &str, Option<u64>)]) -> Reading {
        let mut times = Map::default();
        for (id, path, seconds) in cgroups {
            if let Some(seconds) = seconds {
                times.insert(
                    CgroupId(*id),
                    CgroupTime {
                        path: (*path).into(),
                        time: Duration::from_secs(*seconds),
                    },
                );
            }
        }
        Reading {
            clock: CgroupClock::Cpu(CpuTime::All),
            taken: Instant::now(),
            times,
            existing: cgroups.iter().map(|(id, ..)| CgroupId(*id)).collect(),
        }
    }

    #[test]
    fn a_baseline_belongs_to_the_id_of_its_cgroup() {
        let previous = reading(&[
            (1, "/steady", Some(10)),
            (2, "/late", None),
            (3, "/remade", Some(4)),
        ]);
        let start = reading(&[
            (1, "/steady", Some(12)),
            (2, "/late", Some(500)),
            (4, "/remade", Some(5)),
        ]);
        let end = reading(&[
            (1, "/steady", Some(15)),
            (2, "/late", Some(501)),
            (4, "/remade", Some(7)),
            (5, "/new", Some(6)),
        ]);
        let times = cgroup_times(Some(&previous), &start, &end);
        let seconds = |path: &str| {
            (
                times.cgroups[path].before.as_secs(),
                times.cgroups[path].during.as_secs(),
            )
        };
        assert_eq!(seconds("/steady"), (2, 3));
        assert_eq!(seconds("/late"), (0, 1));
        assert_eq!(seconds("/remade"), (5, 2));
        assert_eq!(seconds("/new"), (0, 6));
    }
}
