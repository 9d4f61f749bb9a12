//! The most contended cache lines of a run, and the code that touches them.
//!
//! A live run follows a line from its first contended hit. A recording is read twice, so that no earlier touch is missed.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::model::{Access, MAX_USES, Map, Op, OwnerId, Pid};
use crate::symbols::{ModuleKey, ModuleStore, Variables};
use crate::tasks::{Location, Origin, Tasks};

const LINE_BYTES: u64 = 64;
/// Past these, the less contended half of the lines is forgotten.
const MAX_LIVE_LINES: usize = 1024;
const MAX_RECORDED_LINES: usize = 200_000;
/// A live run keeps so many lines of each cgroup, and of all.
const KEPT_FOR_OWNER: usize = 16;
const KEPT_IN_ALL: usize = 128;
/// A run has so many files searched for variables.
const MAX_SEARCHED_FILES: usize = 8;
const MAX_SEARCH_TIME: Duration = Duration::from_secs(2);

/// A physical line, or a process's virtual one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CacheLine {
    pub pid: Option<Pid>,
    pub address: u64,
}

impl CacheLine {
    /// The line of an access, and the offset in it.
    fn of(pid: Pid, access: &Access) -> Option<(Self, u8)> {
        let (pid, address) = match (access.physical, access.address) {
            (Some(physical), _) => (None, physical),
            // The kernel's half of the address space is the same in every process.
            (None, Some(address)) if address >> 63 == 1 => (Some(0), address),
            (None, address) => (Some(pid), address?),
        };
        let offset = address % LINE_BYTES;
        let address = address - offset;
        Some((Self { pid, address }, offset as u8))
    }
}

/// One instruction's accesses to one offset of a line.
#[derive(Clone, Copy)]
pub struct Touch {
    pub offset: u8,
    pub location: Location,
    pub store: bool,
    pub samples: u64,
    pub contended: u64,
}

#[derive(Clone)]
pub struct LineCounts {
    pub owner: OwnerId,
    pub contended: u64,
    pub touches: Vec<Touch>,
    /// The file whose static data it may be.
    file: Option<ModuleKey>,
}

impl LineCounts {
    fn add_touch(&mut self, touch: Touch) {
        let is_like = |own: &&mut Touch| {
            own.offset == touch.offset && own.location == touch.location && own.store == touch.store
        };
        if let Some(own) = self.touches.iter_mut().find(is_like) {
            own.samples += touch.samples;
            own.contended += touch.contended;
        } else if self.touches.len() < MAX_USES {
            self.touches.push(touch);
        }
    }
}

/// The addresses at which a process may have touched one file's static data.
struct TouchedFile<'a> {
    pid: Option<Pid>,
    key: &'a ModuleKey,
    addresses: Vec<u64>,
}

fn is_same_mapping(one: &ModuleKey, other: &ModuleKey) -> bool {
    matches!(
        (one, other),
        (ModuleKey::File { mapping: one, .. }, ModuleKey::File { mapping: other, .. })
            if one.start == other.start
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Live,
    /// It counts only contended hits.
    First,
    /// It takes on no new line.
    Second,
}

#[derive(Clone)]
pub struct CacheLines {
    pass: Pass,
    pub lines: Map<CacheLine, LineCounts>,
    /// Contended hits of the lines that were forgotten for lack of room.
    pub forgotten: u64,
}

impl CacheLines {
    fn new(pass: Pass) -> Self {
        Self {
            pass,
            lines: Map::default(),
            forgotten: 0,
        }
    }

    pub fn live() -> Self {
        Self::new(Pass::Live)
    }

    pub fn first_pass() -> Self {
        Self::new(Pass::First)
    }

    /// Follows the `top` lines that the first pass found, over all its events.
    pub fn second_pass(first: impl IntoIterator<Item = Self>, top: usize) -> Self {
        let mut second = Self::new(Pass::Second);
        for (line, counts) in first.into_iter().flat_map(|of_event| of_event.lines) {
            let contended = counts.contended;
            let entry = second.lines.entry(line);
            entry
                .and_modify(|known| known.contended += contended)
                .or_insert(counts);
        }
        second.keep_top(top, top);
        for counts in second.lines.values_mut() {
            counts.contended = 0;
        }
        second
    }

    /// Keeps the most contended lines, and returns the contended hits of the others.
    fn keep_top(&mut self, in_all: usize, for_owner: usize) -> u64 {
        let mut lines = Vec::from_iter(self.lines.drain());
        lines.sort_unstable_by_key(|(line, counts)| (Reverse(counts.contended), *line));
        let mut kept_by_owner = Map::<OwnerId, usize>::default();
        let mut others = 0;
        for (line, counts) in lines {
            let kept = kept_by_owner.entry(counts.owner).or_default();
            if self.lines.len() < in_all && *kept < for_owner {
                *kept += 1;
                self.lines.insert(line, counts);
            } else {
                others += counts.contended;
            }
        }
        others
    }

    fn make_room(&mut self) {
        let (most, for_owner) = match self.pass {
            // One cgroup that contends all over its heap leaves room for the others.
            Pass::Live => (MAX_LIVE_LINES, MAX_LIVE_LINES / 8),
            Pass::First | Pass::Second => (MAX_RECORDED_LINES, usize::MAX),
        };
        if self.lines.len() >= most {
            self.forgotten += self.keep_top(most / 2, for_owner);
        }
    }

    pub fn add(&mut self, origin: Origin, location: Location, access: &Access, tasks: &Tasks) {
        let Some((line, offset)) = CacheLine::of(origin.task.map_or(0, |task| task.pid), access)
        else {
            return;
        };
        let is_contended = access.ranks_its_line();
        if is_contended && self.pass != Pass::Second && !self.lines.contains_key(&line) {
            self.make_room();
            let counts = LineCounts {
                owner: origin.owner,
                contended: 0,
                touches: Vec::new(),
                file: None,
            };
            self.lines.insert(line, counts);
        }
        let Some(counts) = self.lines.get_mut(&line) else {
            return;
        };
        counts.contended += u64::from(is_contended);
        if self.pass == Pass::First {
            return;
        }
        if counts.touches.is_empty() {
            // The first pass had owners of its own.
            counts.owner = origin.owner;
            counts.file = line
                .pid
                .and_then(|pid| tasks.file_for_data(pid, line.address));
        }
        counts.add_touch(Touch {
            offset,
            location,
            store: access.op == Op::Store,
            samples: 1,
            contended: is_contended.into(),
        });
    }

    /// Leaves the lines that a run reports.
    pub fn end_run(&mut self) {
        if self.pass == Pass::Live {
            self.keep_top(KEPT_IN_ALL, KEPT_FOR_OWNER);
        }
    }

    /// The static variables that were touched, by process. The files of the most contended lines are searched.
    pub fn variables(&self, store: &ModuleStore) -> Map<Option<Pid>, Variables> {
        let mut lines = Vec::from_iter(&self.lines);
        lines.sort_unstable_by_key(|(line, counts)| (Reverse(counts.contended), **line));
        let mut searches = Vec::<TouchedFile>::new();
        for (line, counts) in lines {
            let Some(file) = &counts.file else { continue };
            let touched = counts
                .touches
                .iter()
                .map(|touch| line.address + u64::from(touch.offset));
            match searches
                .iter()
                .position(|one| one.pid == line.pid && is_same_mapping(one.key, file))
            {
                Some(index) => searches[index].addresses.extend(touched),
                None if searches.len() < MAX_SEARCHED_FILES => searches.push(TouchedFile {
                    pid: line.pid,
                    key: file,
                    addresses: touched.collect(),
                }),
                None => {}
            }
        }
        let mut answers = Vec::new();
        for TouchedFile {
            pid,
            key,
            mut addresses,
        } in searches
        {
            addresses.sort_unstable();
            answers.push((pid, store.find_variables(key.clone(), addresses)));
        }
        let deadline = Instant::now() + MAX_SEARCH_TIME;
        let mut by_process = Map::<Option<Pid>, Variables>::default();
        for (pid, answer) in answers {
            let found = answer.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            by_process
                .entry(pid)
                .or_default()
                .extend(found.unwrap_or_default());
        }
        by_process
    }
}
