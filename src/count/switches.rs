//! Which cgroup one CPU's counts belong to, in the shared engine.
//!
//! A sample names the cgroup that was running, and holds the group's totals. The group's leader counts cgroup
//! switches, so a sample proves by itself that none was missed, as long as the group never left the PMU.
//! While it is off the PMU it sees no switches. The tracker, a software-only leader, then says who ran and for how long.

use std::time::Duration;

use super::perf_group::{ENABLED_WORD, HEADER_WORDS, RUNNING_WORD};
use super::scaler::Delta;
use crate::decode::Words;
use crate::model::{CgroupId, Map};

/// The leader and the timer come before the counted events.
pub const OWN_EVENTS: usize = 2;
/// Where a reading has the leader's count, and the first counted event's.
const SWITCHES_WORD: usize = HEADER_WORDS;
const FIRST_COUNT_WORD: usize = HEADER_WORDS + OWN_EVENTS;
/// A CPU that stays in one cgroup is sampled this often.
pub const FLUSH: Duration = Duration::from_millis(100);
/// Short enough for two samples to fall within one cgroup's turn on a PMU that is shared.
const QUICK_FLUSH: Duration = Duration::from_millis(1);
/// The most cgroups that are told apart while the group is off the PMU.
const MAX_TURNS: usize = 1024;

/// Counts and time, by whom they belong to.
#[derive(Debug, Default)]
pub struct Attribution {
    pub by_cgroup: Map<CgroupId, Delta>,
    /// Nanoseconds whose owner is unknown.
    pub unowned: u64,
    /// Switches that the kernel counted and wrote no sample for, though the ring had room.
    pub unsampled: u64,
    /// All switches that the group counted.
    pub switches: u64,
    /// The counts of the unowned time, on a CPU that rests.
    pub in_rests: Delta,
    pub switches_in_rests: u64,
}

impl Attribution {
    /// Takes over all that another holds.
    pub fn take_from(&mut self, other: &mut Self) {
        for (cgroup, delta) in other.by_cgroup.drain() {
            let total = self.by_cgroup.entry(cgroup).or_default();
            total.add(delta.counts.into_iter(), delta.ran, delta.missed);
        }
        self.unowned += std::mem::take(&mut other.unowned);
        self.unsampled += std::mem::take(&mut other.unsampled);
    }
}

/// Which of the group's events wrote a sample.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Switch,
    Timer,
}

/// The time for which one cgroup held the CPU.
#[derive(Debug)]
struct Turn {
    cgroup: CgroupId,
    nanoseconds: u64,
}

/// What is known of the time since the group's last sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Tracking {
    /// There is no tracker, or no last sample.
    #[default]
    Untracked,
    /// The turns are complete.
    Tracked,
    /// Samples are missing, for a reason that is reported elsewhere.
    Lost,
}

#[derive(Debug, Default)]
pub struct Switches {
    /// The reading in the group's last sample.
    last: Vec<u64>,
    /// Who ran since then, by the tracker.
    turns: Vec<Turn>,
    tracking: Tracking,
    /// The time of the last sample, the group's or the tracker's.
    time: Option<u64>,
    /// The switch that the group has just reported. The tracker reports it too, just before or just after.
    duplicate: Option<CgroupId>,
    /// Switches may have gone unsampled on purpose since the last sample.
    pub has_rested: bool,
    /// The nanoseconds since the last sample in which the kernel had stopped the group.
    pub throttled: u64,
    /// Nanoseconds on the PMU since the timer's period was last chosen.
    ran: u64,
    /// Those of them whose counts had several owners.
    mixed: u64,
}

impl Switches {
    /// The timer's period from now on. Cgroups that switch in step with the PMU's rotation may never do so in view of
    /// this group, and then only the timer gives counts with one owner.
    pub fn next_timer_period(&mut self, period: Duration) -> Duration {
        let ran = std::mem::take(&mut self.ran);
        let mixed = std::mem::take(&mut self.mixed);
        if mixed > ran / 2 {
            QUICK_FLUSH
        } else if mixed < ran / 8 {
            FLUSH.min(2 * period)
        } else {
            period
        }
    }

    /// Notes that some samples are missing.
    pub fn lose_track(&mut self) {
        self.tracking = Tracking::Lost;
    }

    /// `cgroup` ran until `time`.
    pub fn tracker_sample(&mut self, cgroup: CgroupId, time: u64) {
        let nanoseconds = time.saturating_sub(self.time.unwrap_or(time));
        self.time = Some(time);
        if self.duplicate.take() == Some(cgroup) {
            return;
        }
        if let Some(turn) = self.turns.iter_mut().find(|turn| turn.cgroup == cgroup) {
            turn.nanoseconds += nanoseconds;
        } else if self.turns.len() < MAX_TURNS {
            self.turns.push(Turn {
                cgroup,
                nanoseconds,
            });
        } else {
            self.lose_track();
        }
    }

    /// `cgroup` ran until the group had this reading. The sample has a time if there is a tracker.
    #[inline]
    pub fn group_sample(
        &mut self,
        cgroup: CgroupId,
        time: Option<u64>,
        reading: Words,
        trigger: Trigger,
        attribution: &mut Attribution,
    ) {
        let words = reading.0;
        if words.len() < FIRST_COUNT_WORD {
            return;
        }
        self.last.resize(words.len(), 0);
        let is_switch = trigger == Trigger::Switch;
        if let Some(time) = time {
            self.duplicate = None;
            self.tracker_sample(cgroup, time);
            if is_switch {
                self.duplicate = Some(cgroup);
            }
        }
        let growth = |word: usize| u64::from_le_bytes(words[word]).saturating_sub(self.last[word]);
        let enabled = growth(ENABLED_WORD);
        let ran = growth(RUNNING_WORD).saturating_sub(self.throttled);
        let missed = enabled.saturating_sub(ran);
        let switches = growth(SWITCHES_WORD);
        let sampled_switches = u64::from(is_switch);
        if self.tracking != Tracking::Lost && !self.has_rested {
            attribution.unsampled += switches.saturating_sub(sampled_switches);
        }
        let saw_every_switch = switches == sampled_switches;
        let is_tracked = self.tracking == Tracking::Tracked;
        if saw_every_switch && (missed == 0 || (is_tracked && self.turns.len() == 1)) {
            let counts = (FIRST_COUNT_WORD..words.len()).map(growth);
            let delta = attribution.by_cgroup.entry(cgroup).or_default();
            delta.add(counts, ran, missed);
        } else if saw_every_switch && is_tracked {
            // The counts could be anyone's, so they are nobody's. Each cgroup's own rate stands in for its turn.
            self.mixed += ran;
            for turn in &self.turns {
                let delta = attribution.by_cgroup.entry(turn.cgroup).or_default();
                delta.missed += turn.nanoseconds;
            }
        } else {
            attribution.unowned += enabled;
            if self.has_rested {
                let counts = (FIRST_COUNT_WORD..words.len()).map(growth);
                attribution.in_rests.add(counts, ran, missed);
                attribution.switches_in_rests += switches;
            }
        }
        attribution.switches += switches;
        self.has_rested = false;
        self.throttled = 0;
        self.ran += ran;
        for (last, word) in self.last.iter_mut().zip(reading.iter()) {
            *last = word;
        }
        self.turns.clear();
        self.tracking = match time {
            Some(_) => Tracking::Tracked,
            None => Tracking::Untracked,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::Trigger::{Switch, Timer};
    use super::*;

    const A: CgroupId = CgroupId(1);
    const B: CgroupId = CgroupId(2);

    #[derive(Default)]
    struct Cpu {
        switches: Switches,
        attribution: Attribution,
    }

    impl Cpu {
        fn sample(
            &mut self,
            cgroup: CgroupId,
            trigger: Trigger,
            [enabled, ran, switches, count]: [u64; 4],
        ) {
            let words = [3, enabled, ran, switches, 0, count].map(u64::to_le_bytes);
            let attribution = &mut self.attribution;
            self.switches
                .group_sample(cgroup, Some(enabled), Words(&words), trigger, attribution);
        }

        fn of(&self, cgroup: CgroupId) -> Delta {
            self.attribution.by_cgroup[&cgroup].clone()
        }
    }

    fn delta(count: u64, ran: u64, missed: u64) -> Delta {
        let counts = vec![count];
        Delta {
            counts,
            ran,
            missed,
        }
    }

    #[test]
    fn counts_across_a_missed_switch_are_nobodys() {
        let mut cpu = Cpu::default();
        cpu.sample(A, Switch, [10, 10, 1, 100]);
        cpu.sample(B, Timer, [20, 20, 1, 130]);
        cpu.sample(B, Switch, [50, 50, 4, 900]);
        cpu.sample(A, Timer, [60, 60, 5, 990]);
        assert_eq!(cpu.of(A), delta(100, 10, 0));
        assert_eq!(cpu.of(B), delta(30, 10, 0));
        assert_eq!(cpu.attribution.unowned, 40);
        cpu.switches.lose_track();
        cpu.sample(A, Switch, [70, 70, 50, 999]);
        assert_eq!(
            cpu.attribution.unsampled, 3,
            "a known gap is reported by its own cause"
        );
    }

    #[test]
    fn the_timer_quickens_while_most_counts_have_no_one_owner() {
        let mut cpu = Cpu::default();
        cpu.sample(A, Timer, [10, 10, 0, 100]);
        assert_eq!(cpu.switches.next_timer_period(FLUSH), FLUSH);
        cpu.switches.tracker_sample(B, 20);
        cpu.sample(A, Timer, [40, 20, 0, 200]);
        assert_eq!(cpu.switches.next_timer_period(FLUSH), QUICK_FLUSH);
        assert_eq!(cpu.switches.next_timer_period(QUICK_FLUSH), QUICK_FLUSH);
        cpu.sample(A, Timer, [70, 30, 0, 300]);
        assert_eq!(cpu.switches.next_timer_period(QUICK_FLUSH), 2 * QUICK_FLUSH);
    }

    #[test]
    fn time_off_the_pmu_goes_to_whoever_ran_in_either_order_of_the_two_leaders() {
        for tracker_first in [true, false] {
            let mut cpu = Cpu::default();
            let switch = |cpu: &mut Cpu, cgroup, words: [u64; 4]| {
                let [time, ..] = words;
                if tracker_first {
                    cpu.switches.tracker_sample(cgroup, time);
                    cpu.sample(cgroup, Switch, words);
                } else {
                    cpu.sample(cgroup, Switch, words);
                    cpu.switches.tracker_sample(cgroup, time);
                }
            };
            switch(&mut cpu, A, [10, 10, 1, 100]);
            switch(&mut cpu, B, [40, 20, 2, 130]);
            assert_eq!(cpu.of(B), delta(30, 10, 20));
            cpu.switches.tracker_sample(A, 55);
            switch(&mut cpu, B, [60, 30, 3, 999]);
            assert_eq!(cpu.of(A), delta(100, 10, 15));
            assert_eq!(cpu.of(B), delta(30, 10, 25));
            cpu.switches.lose_track();
            switch(&mut cpu, A, [90, 40, 4, 2000]);
            assert_eq!(cpu.of(A), delta(100, 10, 15));
            assert_eq!(cpu.attribution.unowned, 30);
        }
    }

    #[test]
    fn a_group_that_stays_off_the_pmu_keeps_a_bounded_list_of_cgroups() {
        let mut cpu = Cpu::default();
        cpu.sample(A, Timer, [10, 10, 0, 100]);
        for id in 0..2 * MAX_TURNS as u64 {
            cpu.switches.tracker_sample(CgroupId(id), 10 + id);
        }
        assert_eq!(cpu.switches.turns.len(), MAX_TURNS);
        cpu.sample(A, Timer, [5010, 20, 0, 200]);
        assert_eq!(cpu.attribution.unowned, 5000);
    }
}
