//! Which processes have events, their own or inherited, and which ended without any although they were chosen.

use super::task_records::{Change, ProcessChange};
use crate::model::{Map, Pid, Set, Text};

/// Bounds the memory, at about 2 MiB. A chosen process that finds no room is taken as missed.
const MAX_TRACKED: usize = 16_384;

pub enum Status {
    /// It has had the label's events since this record time.
    Counted { label: Text, since: u64 },
    /// Since this record time it has had a chosen name, or descended from a chosen process. It has no events yet.
    Awaited { since: u64 },
}

/// A chosen process that ended without having been counted.
#[derive(Debug, PartialEq)]
pub struct Missed {
    pub parent: Option<Pid>,
}

#[derive(Default)]
pub struct ProcessCoverage {
    statuses: Map<Pid, Status>,
    /// The parents of all processes that were born since the last scan.
    parents: Map<Pid, Pid>,
    scan_start: u64,
}

impl ProcessCoverage {
    pub fn status(&self, pid: Pid) -> Option<&Status> {
        self.statuses.get(&pid)
    }

    /// Says whether there was room.
    fn set(&mut self, pid: Pid, status: Status) -> bool {
        let has_room = self.statuses.len() < MAX_TRACKED || self.statuses.contains_key(&pid);
        if has_room {
            self.statuses.insert(pid, status);
        }
        has_room
    }

    pub fn set_counted(&mut self, pid: Pid, label: &Text, since: u64) {
        let label = label.clone();
        self.set(pid, Status::Counted { label, since });
    }

    /// Notes that the events of some labels were closed.
    pub fn close(&mut self, is_closed: impl Fn(&Text) -> bool) {
        for status in self.statuses.values_mut() {
            if let Status::Counted { label, since } = status
                && is_closed(label)
            {
                *status = Status::Awaited { since: *since };
            }
        }
    }

    /// Notes that the last scan has found this process alive and not chosen. It may have taken a chosen name since.
    pub fn forget(&mut self, pid: Pid) {
        if !matches!(self.status(pid), Some(Status::Awaited { since }) if *since > self.scan_start)
        {
            self.statuses.remove(&pid);
        }
    }

    /// Drops what a scan makes needless: parents, and counted processes that ended before the scan began.
    pub fn prune(&mut self, scan_start: u64, alive: &Set<Pid>) {
        self.scan_start = scan_start;
        self.parents.clear();
        self.statuses.retain(|pid, status| match status {
            Status::Counted { since, .. } => *since > scan_start || alive.contains(pid),
            Status::Awaited { .. } => true,
        });
    }

    fn missed(&self, pid: Pid) -> Missed {
        Missed {
            parent: self.parents.get(&pid).copied(),
        }
    }

    fn wait_for(&mut self, pid: Pid, since: u64) -> Option<Missed> {
        if self.set(pid, Status::Awaited { since }) {
            None
        } else {
            Some(self.missed(pid))
        }
    }

    fn fork(&mut self, pid: Pid, parent: Pid, time: u64) -> Option<Missed> {
        if self.parents.len() < MAX_TRACKED {
            self.parents.insert(pid, parent);
        }
        // A scan may have been quicker than the record.
        if matches!(self.status(pid), Some(Status::Counted { since, .. }) if *since > time) {
            return None;
        }
        // Whatever else is known by this pid was another process.
        self.statuses.remove(&pid);
        match self.status(parent)? {
            Status::Counted { label, since } if *since <= time => {
                self.set_counted(pid, &label.clone(), time);
                None
            }
            Status::Counted { .. } | Status::Awaited { .. } => self.wait_for(pid, time),
        }
    }

    pub fn apply(
        &mut self,
        ProcessChange { time, pid, change }: ProcessChange,
        is_chosen_name: impl Fn(&str) -> bool,
    ) -> Option<Missed> {
        match change {
            Change::Forked { parent } => self.fork(pid, parent, time),
            Change::Named(name) if self.status(pid).is_none() && is_chosen_name(&name) => {
                self.wait_for(pid, time)
            }
            Change::Named(_) => None,
            Change::Exited => {
                let missed = match self.statuses.remove(&pid) {
                    Some(Status::Awaited { .. }) => Some(self.missed(pid)),
                    Some(Status::Counted { .. }) | None => None,
                };
                self.parents.remove(&pid);
                missed
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHELL: Pid = 1;
    const COUNTED: Pid = 2;
    const COUNTED_SINCE: u64 = 100;

    /// Whether a process is missed that is born, takes these names and ends.
    fn is_missed(coverage: &mut ProcessCoverage, parent: Pid, time: u64, names: &[&str]) -> bool {
        let mut changes = vec![Change::Forked { parent }];
        changes.extend(names.iter().map(|name| Change::Named((*name).into())));
        changes.push(Change::Exited);
        let mut missed = 0;
        for change in changes {
            let change = ProcessChange {
                time,
                pid: 9,
                change,
            };
            if coverage.apply(change, |name| name == "job").is_some() {
                missed += 1;
            }
        }
        assert!(missed <= 1, "missed {missed} times");
        missed == 1
    }

    #[test]
    fn a_chosen_process_is_missed_once_unless_it_inherited_events() {
        let coverage = &mut ProcessCoverage::default();
        coverage.set_counted(COUNTED, &"job".into(), COUNTED_SINCE);
        let later = COUNTED_SINCE + 1;
        assert!(is_missed(coverage, SHELL, later, &["job", "other", "job"]));
        assert!(!is_missed(coverage, SHELL, later, &["other"]));
        assert!(!is_missed(coverage, COUNTED, later, &["job"]));
        assert!(is_missed(coverage, COUNTED, COUNTED_SINCE - 1, &[]));
    }

    #[test]
    fn a_process_that_takes_its_name_just_after_a_scan_listed_it_is_missed() {
        const SCAN_START: u64 = 500;
        for (named_at, is_missed) in [(SCAN_START + 1, true), (SCAN_START - 1, false)] {
            let mut coverage = ProcessCoverage::default();
            let at = |time, change| ProcessChange {
                time,
                pid: 9,
                change,
            };
            coverage.apply(at(named_at, Change::Named("job".into())), |_| true);
            coverage.prune(SCAN_START, &Set::from_iter([9]));
            coverage.forget(9);
            let missed = coverage.apply(at(900, Change::Exited), |_| true);
            assert_eq!(missed.is_some(), is_missed);
        }
    }

    #[test]
    fn past_the_bound_a_chosen_process_is_missed_at_once() {
        let mut coverage = ProcessCoverage::default();
        let mut missed = 0;
        for pid in 0..MAX_TRACKED as Pid + 5 {
            let change = Change::Named("job".into());
            let change = ProcessChange {
                time: 0,
                pid,
                change,
            };
            missed += usize::from(coverage.apply(change, |_| true).is_some());
        }
        assert_eq!(missed, 5);
        assert_eq!(coverage.statuses.len(), MAX_TRACKED);
    }
}
