//! Reads the records of one CPU's [`SwitchSampler`](super::switch_sampler::SwitchSampler), as its rests call for.

use super::rests::{Rests, activity};
use super::switches::{Attribution, Switches, Trigger};
use crate::decode::record::{self, Record, Sample};
use crate::host::Tree;
use crate::kernel::Ring;
use crate::model::{Attr, CgroupId};

/// The size of a tracker's sample: a header, an id, a time and a cgroup.
const TRACKER_SAMPLE_SIZE: usize = 32;

/// What one drain of the ring found, apart from counts.
pub struct Drained {
    pub samples: u64,
    pub lost_records: u64,
    /// Whether counts went to no cgroup, because the ring was full.
    pub has_gap: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Exact,
    /// The leaders count switches without sampling them.
    Resting,
    /// Only what lies between two of the timer's samples is evidence. The first and the last switch of a slice would
    /// favour the cgroups that switch most.
    SliceBeforeTick,
    SliceAfterTick,
}

/// When the kernel throttles the timer, Linux 6.16 and later stop its whole group, and say so under the leader's id. The
/// group's running time goes on, though it counts nothing.
struct Throttling {
    leader_id: u64,
    since: Option<u64>,
    /// The nanoseconds of it since the group was last read.
    since_reading: u64,
}

impl Throttling {
    fn of_group(leader_id: u64) -> Self {
        Self {
            leader_id,
            since: None,
            since_reading: 0,
        }
    }

    fn begin(&mut self, time: u64, id: u64) {
        if id == self.leader_id {
            self.since = Some(time);
        }
    }

    /// Returns for how long the group was stopped.
    fn end(&mut self, time: u64) -> u64 {
        let stopped = self
            .since
            .take()
            .map_or(0, |since| time.saturating_sub(since));
        self.since_reading += stopped;
        stopped
    }
}

/// What tells a sampler's records apart, and how they are laid out.
pub struct Layouts {
    pub group: Attr,
    pub tracker: Attr,
    pub has_tracker: bool,
    pub leader_id: u64,
    pub timer_id: u64,
}

pub struct SwitchRecords {
    layouts: Layouts,
    throttling: Throttling,
    pub switches: Switches,
    pub mode: Mode,
    /// What a resting CPU has counted since the timer's last sample.
    since_tick: Attribution,
    pub rests: Rests,
}

impl SwitchRecords {
    pub fn new(layouts: Layouts) -> Self {
        Self {
            throttling: Throttling::of_group(layouts.leader_id),
            layouts,
            switches: Switches::default(),
            mode: Mode::Exact,
            since_tick: Attribution::default(),
            rests: Rests::default(),
        }
    }

    /// The nanoseconds for which the group was throttled since the last call.
    pub fn take_throttled(&mut self) -> u64 {
        std::mem::take(&mut self.throttling.since_reading)
    }

    pub fn drain(&mut self, ring: &mut Ring, tree: &Tree, totals: &mut Attribution) -> Drained {
        let mut samples = 0;
        let mut lost_records = 0;
        let was_full = ring.drain(|bytes| {
            if record::is_sample(bytes) {
                samples += u64::from(self.read_sample(bytes, totals).is_some());
            } else {
                lost_records += self.read_side_band(bytes, tree);
            }
            if self.mode == Mode::Resting {
                self.lose_track_for_rest();
            }
        });
        Drained {
            samples,
            lost_records,
            has_gap: was_full || lost_records > 0,
        }
    }

    /// `None` if it is damaged.
    #[inline]
    fn read_sample(&mut self, bytes: &[u8], totals: &mut Attribution) -> Option<()> {
        let mut sample = Sample::default();
        // Linux 6.12, among others, gives all samples of one software event the id of whoever sampled it first.
        // So the group's samples are known by their size, and only the timer's by its id.
        if bytes.len() > TRACKER_SAMPLE_SIZE {
            record::read_sample(&self.layouts.group, bytes, &mut sample)?;
            self.add_group_sample(sample.cgroup?, &sample, totals);
        } else {
            record::read_sample(&self.layouts.tracker, bytes, &mut sample)?;
            self.switches.tracker_sample(sample.cgroup?, sample.time);
        }
        Some(())
    }

    #[inline]
    fn add_group_sample(&mut self, cgroup: CgroupId, sample: &Sample, totals: &mut Attribution) {
        let trigger = if sample.id == self.layouts.timer_id {
            Trigger::Timer
        } else {
            Trigger::Switch
        };
        let time = self.layouts.has_tracker.then_some(sample.time);
        if self.mode == Mode::Exact && !self.switches.has_rested {
            return self
                .switches
                .group_sample(cgroup, time, sample.read, trigger, totals);
        }
        self.switches
            .group_sample(cgroup, time, sample.read, trigger, &mut self.since_tick);
        let is_in_slice = matches!(self.mode, Mode::SliceBeforeTick | Mode::SliceAfterTick);
        if trigger == Trigger::Timer || !is_in_slice {
            self.hand_over(self.mode == Mode::SliceAfterTick, totals);
        }
        if trigger == Trigger::Timer && is_in_slice {
            self.mode = Mode::SliceAfterTick;
        }
    }

    /// Returns how many records it says were lost.
    fn read_side_band(&mut self, bytes: &[u8], tree: &Tree) -> u64 {
        match record::parse(&self.layouts.group, bytes) {
            Some(Record::Throttle { time, id }) => self.throttling.begin(time, id),
            Some(Record::Unthrottle { time }) => {
                self.switches.throttled += self.throttling.end(time);
            }
            Some(Record::Cgroup { id, path }) => tree.learn(id, path),
            Some(Record::Lost(count)) => {
                self.switches.lose_track();
                return count;
            }
            _ => {}
        }
        0
    }

    /// Passes on what a resting CPU has counted: what has an owner to the totals, and the rest to be shared out.
    fn hand_over(&mut self, is_evidence: bool, totals: &mut Attribution) {
        let (counted, rests) = (&mut self.since_tick, &mut self.rests);
        let switches_in_rests = std::mem::take(&mut counted.switches_in_rests);
        let switches = std::mem::take(&mut counted.switches);
        let in_rests = std::mem::take(&mut counted.in_rests);
        rests.unshared.add(&activity(&in_rests, switches_in_rests));
        if is_evidence {
            rests.evidence.whole.switches += switches.saturating_sub(switches_in_rests) as f64;
            for (cgroup, delta) in counted.by_cgroup.iter().filter(|(_, delta)| delta.ran > 0) {
                let seen = activity(delta, 0);
                rests.evidence.whole.add(&seen);
                rests.evidence.add_cgroup(*cgroup, &seen);
            }
        }
        totals.take_from(counted);
    }

    fn lose_track_for_rest(&mut self) {
        self.switches.lose_track();
        self.switches.has_rested = true;
    }

    /// The ring must have been drained.
    pub fn begin_rest(&mut self, totals: &mut Attribution) {
        self.hand_over(false, totals);
        self.mode = Mode::Resting;
        self.lose_track_for_rest();
    }
}
