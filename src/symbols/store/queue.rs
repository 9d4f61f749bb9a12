//! Which job runs next. Any job may block for good, so no file, mount or cgroup gets more than a few workers.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use foldhash::fast::FixedState;

use crate::model::{Device, FileId, Map};
use crate::symbols::budget::Account;
use crate::symbols::module::{Module, ModuleKey, Source};

/// One job of each stage runs at a time. Once it has taken this long, the next starts beside it.
pub const SLOW: Duration = Duration::from_millis(50);
// How many jobs of one stage may run at once.
const MAX_JOBS: usize = 16;
const MAX_PER_MOUNT: usize = 6;
const MAX_PER_ACCOUNT: usize = 6;
const MAX_PER_LANE: usize = 3;
/// The way to a file may be blocked in one container's root and free in another's.
const MAX_OPENS_PER_FILE: usize = 2;

/// The stages have workers of their own, so that opening never waits for a large table, nor names for DWARF.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stage {
    /// Opening and closing.
    Open,
    Read,
    Lines,
    /// Reading unwind tables, which samples wait for.
    Unwind,
}

pub const STAGES: [Stage; 4] = [Stage::Open, Stage::Read, Stage::Lines, Stage::Unwind];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mount {
    Device(Device),
    /// Perf maps and the files of recordings.
    Unknown,
    Kernel,
}

/// Jobs wait in lanes, which take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lane {
    pub stage: Stage,
    pub account: Account,
    mount: Mount,
}

/// What a job may block on.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub lane: Lane,
    /// A hash of the file's identity. Two files with one hash merely take turns.
    file: u64,
}

impl Claim {
    fn new(stage: Stage, account: Account, mount: Mount, file: impl Hash) -> Self {
        Self {
            lane: Lane {
                stage,
                account,
                mount,
            },
            file: FixedState::default().hash_one(file),
        }
    }

    /// For a job that begins by finding the file.
    pub fn to_find(stage: Stage, account: Account, key: &ModuleKey) -> Self {
        let Some(mapping) = key.mapping() else {
            return Self::new(stage, account, Mount::Unknown, key.description());
        };
        match &mapping.file {
            FileId::Inode(inode) => {
                let file = (inode.device, inode.number);
                Self::new(stage, account, Mount::Device(inode.device), file)
            }
            _ => Self::new(stage, account, Mount::Unknown, &mapping.path),
        }
    }

    pub fn to_open(module: &Module) -> Self {
        Self::to_find(Stage::Open, module.account(), module.key())
    }

    pub fn to_read(source: Source, account: Account) -> Self {
        let mount = match source {
            Source::Kernel => Mount::Kernel,
            Source::Mapped(key) | Source::Firmware(key) | Source::Unwind(key) => {
                Mount::Device(key.inode.device)
            }
            Source::JitDump(inode) => Mount::Device(inode.device),
            Source::PerfMap { .. } => Mount::Unknown,
        };
        Self::new(Stage::Read, account, mount, source)
    }

    /// A search for lines takes no tables, so the file's names can be read while it is stuck.
    pub fn to_find_lines(self) -> Self {
        Self {
            lane: Lane {
                stage: Stage::Lines,
                ..self.lane
            },
            ..self
        }
    }

    /// Closing goes in the lane of opening, so a mount on which closing blocks gets no more files opened.
    pub fn to_close(mut self) -> Self {
        self.lane.stage = Stage::Open;
        self
    }
}

/// The claims of some running jobs.
pub struct Load(pub Vec<Claim>);

impl Load {
    fn of_stage(&self, stage: Stage) -> impl Iterator<Item = &Claim> + Clone {
        self.0.iter().filter(move |claim| claim.lane.stage == stage)
    }

    fn has_room_in(&self, lane: Lane) -> bool {
        let lanes = self.of_stage(lane.stage).map(|claim| claim.lane);
        let on_mount = lanes.clone().filter(|other| other.mount == lane.mount);
        let of_account = lanes.clone().filter(|other| other.account == lane.account);
        let in_lane = lanes.clone().filter(|other| *other == lane);
        lanes.count() < MAX_JOBS
            && on_mount.count() < MAX_PER_MOUNT
            && of_account.count() < MAX_PER_ACCOUNT
            && in_lane.count() < MAX_PER_LANE
    }

    fn has_room_on_file(&self, claim: &Claim) -> bool {
        let others = self.of_stage(claim.lane.stage);
        let mut on_file = others.filter(|other| other.file == claim.file);
        match claim.lane.stage {
            // A job that reads has the file's tables to itself.
            Stage::Read | Stage::Lines | Stage::Unwind => on_file.count() == 0,
            Stage::Open => {
                on_file.clone().count() < MAX_OPENS_PER_FILE
                    && on_file.all(|other| other.lane != claim.lane)
            }
        }
    }

    pub fn has_room_for(&self, claim: &Claim) -> bool {
        self.has_room_in(claim.lane) && self.has_room_on_file(claim)
    }
}

pub struct Queue<T> {
    lanes: Map<Lane, VecDeque<(Claim, T)>>,
    /// The lanes that have jobs, the next to be served first.
    turns: VecDeque<Lane>,
    len: usize,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self {
            lanes: Map::default(),
            turns: VecDeque::new(),
            len: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn len_of(&self, lane: Lane) -> usize {
        self.lanes.get(&lane).map_or(0, VecDeque::len)
    }

    pub fn push(&mut self, claim: Claim, job: T) {
        let jobs = self.lanes.entry(claim.lane).or_default();
        if jobs.is_empty() {
            self.turns.push_back(claim.lane);
        }
        jobs.push_back((claim, job));
        self.len += 1;
    }

    /// The next job of a stage that the load leaves room for.
    pub fn pop(&mut self, stage: Stage, load: &Load) -> Option<(Claim, T)> {
        let (turn, position) = self.turns.iter().enumerate().find_map(|(turn, lane)| {
            if lane.stage != stage || !load.has_room_in(*lane) {
                return None;
            }
            let mut jobs = self.lanes[lane].iter();
            Some((
                turn,
                jobs.position(|(claim, _)| load.has_room_on_file(claim))?,
            ))
        })?;
        let lane = self.turns.remove(turn)?;
        let jobs = self.lanes.get_mut(&lane)?;
        let job = jobs.remove(position);
        if jobs.is_empty() {
            self.lanes.remove(&lane);
        } else {
            self.turns.push_back(lane);
        }
        self.len -= 1;
        job
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&T) -> bool) {
        for jobs in self.lanes.values_mut() {
            jobs.retain(|(_, job)| is_wanted(job));
        }
        self.lanes.retain(|_, jobs| !jobs.is_empty());
        self.turns.retain(|lane| self.lanes.contains_key(lane));
        self.len = self.lanes.values().map(VecDeque::len).sum();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::CgroupId;

    fn claim(cgroup: u64, minor: u32, file: u32) -> Claim {
        let account = Account::Cgroup(Some(CgroupId(cgroup)));
        let mount = Mount::Device(Device { major: 0, minor });
        Claim::new(Stage::Open, account, mount, (minor, file))
    }

    /// The load once every job that can start has started, and none has ended.
    fn all_stuck(claims: impl Iterator<Item = Claim>) -> Load {
        let mut queue = Queue::new();
        for claim in claims {
            queue.push(claim, ());
        }
        let mut load = Load(Vec::new());
        while let Some((claim, ())) = queue.pop(Stage::Open, &load) {
            load.0.push(claim);
        }
        load
    }

    #[test]
    fn a_stalled_file_leaves_room_on_its_mount() {
        let load = all_stuck((0..100).map(|cgroup| claim(cgroup, 1, 1)));
        assert!(load.has_room_for(&claim(0, 1, 2)));
    }

    #[test]
    fn a_hung_mount_leaves_room_for_other_mounts() {
        let load = all_stuck((0..100).map(|file| claim(u64::from(file % 10), 1, file)));
        assert!(load.has_room_for(&claim(0, 2, 1)));
    }

    #[test]
    fn a_cgroup_with_many_hung_mounts_leaves_room_for_other_cgroups() {
        let load = all_stuck((0..100).map(|file| claim(1, file % 10, file)));
        assert!(load.has_room_for(&claim(2, 0, 1000)));
    }

    #[test]
    fn stuck_jobs_are_bounded() {
        let load = all_stuck((0..100).map(|file| claim(file.into(), file, file)));
        assert_eq!(load.0.len(), MAX_JOBS);
    }
}
