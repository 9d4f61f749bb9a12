//! The shared engine's bookkeeping: which cgroup one CPU's counts belong to.
//!
//! A sample names the cgroup that was running, and holds the group's totals. The group's leader counts cgroup
//! switches, so a sample proves by itself that none was missed, as long as the group never left the PMU.
//! While it is off the PMU it sees no switches. A second, software-only leader then says who ran and for how long.

use std::time::Duration;

use super::perf_group::HEADER_WORDS;
use super::scaler::Delta;
use crate::decode::Words;
use crate::model::{CgroupId, Map};

/// The leader and the timer come before the counted events.
pub const OWN_EVENTS: usize = 2;
/// A CPU that stays in one cgroup is sampled this often.
pub const FLUSH: Duration = Duration::from_millis(100);
/// Short enough for two samples to fall within one cgroup's turn on a PMU that is shared.
const QUICK_FLUSH: Duration = Duration::from_millis(1);

/// What the cgroups earned since it was last taken.
#[derive(Debug, Default)]
pub struct Earnings {
    pub by_cgroup: Map<CgroupId, Delta>,
    /// Nanoseconds whose owner is unknown.
    pub unowned: u64,
    /// Switches that the kernel counted and wrote no sample for, though the ring had room.
    pub unsampled: u64,
}

#[derive(Debug, Default)]
pub struct Switches {
    /// The group's last reading.
    last: Vec<u64>,
    /// Who ran since then and for how long, by the tracker.
    turns: Vec<(CgroupId, u64)>,
    /// Whether `turns` is whole.
    tracked: bool,
    /// Whether samples are known to be missing since the last reading.
    gap: bool,
    time: Option<u64>,
    /// The tracker reports each switch too, just before or just after the group does.
    echo: Option<CgroupId>,
    /// Nanoseconds on the PMU since the timer's period was last chosen, and those whose counts had several owners.
    ran: u64,
    mixed: u64,
}

impl Switches {
    /// The switches so far, and the nanoseconds in which they were counted.
    pub fn progress(&self) -> (u64, u64) {
        self.last
            .get(HEADER_WORDS)
            .map_or((0, 0), |switches| (*switches, self.last[2]))
    }

    /// The timer's period from now on. Cgroups that switch in step with the PMU's rotation may never do so in view of
    /// this group, and then only the timer gives counts with one owner.
    pub fn next_flush(&mut self, period: Duration) -> Duration {
        let (ran, mixed) = (
            std::mem::take(&mut self.ran),
            std::mem::take(&mut self.mixed),
        );
        if mixed > ran / 2 {
            QUICK_FLUSH
        } else if mixed < ran / 8 {
            FLUSH.min(2 * period)
        } else {
            period
        }
    }

    /// Some samples are missing.
    pub fn lose_track(&mut self) {
        (self.tracked, self.gap) = (false, true);
    }

    /// A sample of the tracker: `cgroup` ran until `time`.
    pub fn turn(&mut self, cgroup: CgroupId, time: u64) {
        let length = time.saturating_sub(self.time.replace(time).unwrap_or(time));
        if self.echo.take() != Some(cgroup) {
            match self.turns.iter_mut().find(|turn| turn.0 == cgroup) {
                Some(turn) => turn.1 += length,
                None => self.turns.push((cgroup, length)),
            }
        }
    }

    /// A sample of the group, from its leader if `switch`, else from its timer. It has a time if there is a tracker.
    #[inline]
    pub fn reading(
        &mut self,
        cgroup: CgroupId,
        time: Option<u64>,
        words: Words,
        switch: bool,
        earnings: &mut Earnings,
    ) {
        if words.0.len() < HEADER_WORDS + OWN_EVENTS {
            return;
        }
        self.last.resize(words.0.len(), 0);
        if let Some(time) = time {
            self.echo = None;
            self.turn(cgroup, time);
            self.echo = switch.then_some(cgroup);
        }
        let growth =
            |index: usize| u64::from_le_bytes(words.0[index]).saturating_sub(self.last[index]);
        let (enabled, ran) = (growth(1), growth(2));
        let missed = enabled.saturating_sub(ran);
        let all_seen = growth(HEADER_WORDS) == u64::from(switch);
        if !std::mem::take(&mut self.gap) {
            earnings.unsampled += growth(HEADER_WORDS).saturating_sub(switch.into());
        }
        if all_seen && (missed == 0 || (self.tracked && self.turns.len() == 1)) {
            let counts = (HEADER_WORDS + OWN_EVENTS..words.0.len()).map(growth);
            earnings
                .by_cgroup
                .entry(cgroup)
                .or_default()
                .add(counts, ran, missed);
        } else if all_seen && self.tracked {
            // The counts could be anyone's, so they are nobody's. Each cgroup's own rate stands in for its turn.
            self.mixed += ran;
            self.turns.iter().for_each(|(cgroup, length)| {
                earnings.by_cgroup.entry(*cgroup).or_default().missed += length
            });
        } else {
            earnings.unowned += enabled;
        }
        self.ran += ran;
        self.last
            .iter_mut()
            .zip(words.iter())
            .for_each(|(last, word)| *last = word);
        self.turns.clear();
        self.tracked = time.is_some();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: CgroupId = CgroupId(1);
    const B: CgroupId = CgroupId(2);

    #[derive(Default)]
    struct Cpu(Switches, Earnings);

    impl Cpu {
        fn reading(
            &mut self,
            cgroup: CgroupId,
            switch: bool,
            [enabled, ran, switches, count]: [u64; 4],
        ) {
            let words = [3, enabled, ran, switches, 0, count].map(u64::to_le_bytes);
            self.0
                .reading(cgroup, Some(enabled), Words(&words), switch, &mut self.1);
        }

        fn earned(&self, cgroup: CgroupId) -> (u64, u64, u64) {
            self.1.by_cgroup.get(&cgroup).map_or((0, 0, 0), |delta| {
                (delta.counts.iter().sum(), delta.ran, delta.missed)
            })
        }
    }

    #[test]
    fn counts_across_a_missed_switch_are_nobodys() {
        let mut cpu = Cpu::default();
        cpu.reading(A, true, [10, 10, 1, 100]);
        cpu.reading(B, false, [20, 20, 1, 130]);
        cpu.reading(B, true, [50, 50, 4, 900]);
        cpu.reading(A, false, [60, 60, 5, 990]);
        assert_eq!(
            (cpu.earned(A), cpu.earned(B), cpu.1.unowned),
            ((100, 10, 0), (30, 10, 0), 40)
        );
        cpu.0.lose_track();
        cpu.reading(A, true, [70, 70, 50, 999]);
        assert_eq!(
            cpu.1.unsampled, 3,
            "a known gap is reported by its own cause"
        );
    }

    #[test]
    fn the_timer_quickens_while_most_counts_have_no_one_owner() {
        let mut cpu = Cpu::default();
        cpu.reading(A, false, [10, 10, 0, 100]);
        assert_eq!(cpu.0.next_flush(FLUSH), FLUSH);
        cpu.0.turn(B, 20);
        cpu.reading(A, false, [40, 20, 0, 200]);
        assert_eq!(cpu.0.next_flush(FLUSH), QUICK_FLUSH);
        assert_eq!(cpu.0.next_flush(QUICK_FLUSH), QUICK_FLUSH);
        cpu.reading(A, false, [70, 30, 0, 300]);
        assert_eq!(cpu.0.next_flush(QUICK_FLUSH), 2 * QUICK_FLUSH);
    }

    #[test]
    fn time_off_the_pmu_goes_to_whoever_ran_in_either_order_of_the_two_leaders() {
        for tracker_first in [true, false] {
            let mut cpu = Cpu::default();
            let switch = |cpu: &mut Cpu, cgroup, words: [u64; 4]| {
                tracker_first.then(|| cpu.0.turn(cgroup, words[0]));
                cpu.reading(cgroup, true, words);
                (!tracker_first).then(|| cpu.0.turn(cgroup, words[0]));
            };
            switch(&mut cpu, A, [10, 10, 1, 100]);
            switch(&mut cpu, B, [40, 20, 2, 130]);
            assert_eq!(cpu.earned(B), (30, 10, 20));
            cpu.0.turn(A, 55);
            switch(&mut cpu, B, [60, 30, 3, 999]);
            assert_eq!(
                (cpu.earned(A), cpu.earned(B)),
                ((100, 10, 15), (30, 10, 25))
            );
            cpu.0.lose_track();
            switch(&mut cpu, A, [90, 40, 4, 2000]);
            assert_eq!((cpu.earned(A), cpu.1.unowned), ((100, 10, 15), 30));
        }
    }
}
