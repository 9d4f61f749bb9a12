//! The totals of one CPU, cgroup, process or uncore PMU, and formulas over their last minute.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use super::fit::Part;
use crate::model::{Family, Labels, Series};
use crate::syntax::Formula;

/// How far back formulas look.
const WINDOW: Duration = Duration::from_secs(60);
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(5);
/// Over less than this, the time that it takes to open and read events would distort a rate.
const MIN_DURATION: Duration = Duration::from_millis(100);

/// A point in time, by each of the clocks that totals need.
#[derive(Clone, Copy)]
pub struct Moment {
    pub instant: Instant,
    pub wall: SystemTime,
    /// For how long the group's events had been open by then.
    pub counted: Duration,
}

/// A group's formulas, and the events that they may name.
#[derive(Default)]
pub struct Formulas {
    pub event_names: Vec<String>,
    pub list: Vec<(Labels, Formula)>,
}

impl Formulas {
    pub fn event_named(&self, name: &str) -> Option<usize> {
        let mut names = self.event_names.iter();
        names.position(|event| event.eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Copy)]
struct EventTotal {
    value: f64,
    /// The value at the last [`Counts::settle`].
    settled: f64,
    /// When the interval of its first count began.
    start: SystemTime,
    last_ran: Instant,
}

/// The totals at one time. A formula's inputs are the growth since one of these.
struct Checkpoint {
    taken: Instant,
    /// [`Moment::counted`], unless there has been a gap since.
    counted: Option<Duration>,
    values: Box<[f64]>,
}

#[derive(Default)]
pub struct Counts {
    /// By the event's place in the group. `None` until it has run.
    totals: Vec<Option<EventTotal>>,
    checkpoints: VecDeque<Checkpoint>,
    /// Whether [`Self::mark_gap`] was called since the formulas were last evaluated.
    has_gap: bool,
}

impl Counts {
    pub fn is_empty(&self) -> bool {
        self.totals.iter().all(Option::is_none)
    }

    /// Adds the scaled counts of a part, which fell in the interval that began at `interval_start`.
    pub fn add(&mut self, part: &Part, values: &[f64], interval_start: Moment) {
        let now = Instant::now();
        for (counter, value) in part.counters.iter().zip(values) {
            self.running_total(counter.event, interval_start, now).value += value * counter.scale;
        }
    }

    /// The total of an event that has run until now.
    fn running_total(
        &mut self,
        event: usize,
        interval_start: Moment,
        now: Instant,
    ) -> &mut EventTotal {
        if self.checkpoints.is_empty() {
            self.add_checkpoint(interval_start);
        }
        if self.totals.len() <= event {
            self.totals.resize(event + 1, None);
        }
        let total = self.totals[event].get_or_insert(EventTotal {
            value: 0.0,
            settled: 0.0,
            start: interval_start.wall,
            last_ran: now,
        });
        total.last_ran = now;
        total
    }

    /// Makes all that was added so far final.
    pub fn settle(&mut self) {
        for total in self.totals.iter_mut().flatten() {
            total.settled = total.value;
        }
    }

    /// Replaces what was added to an event since it was settled. None of that may have been published.
    pub fn correct(&mut self, event: usize, growth: f64, interval_start: Moment) {
        let total = self.running_total(event, interval_start, Instant::now());
        total.value = total.settled + growth;
    }

    /// Notes that some of this interval went uncounted here, although the group's events were open. Ratios of events
    /// still hold. Formulas over `duration_time` start afresh at the interval's end.
    pub fn mark_gap(&mut self) {
        self.has_gap = true;
    }

    /// Makes all formulas start afresh.
    pub fn restart_window(&mut self, now: Moment) {
        self.checkpoints.clear();
        self.add_checkpoint(now);
    }

    /// Follows a change of the group's events. `old_places` has the former place of each, if it had one.
    pub fn reorder_events(&mut self, old_places: &[Option<usize>]) {
        let old = std::mem::take(&mut self.totals);
        let old_total = |place: &Option<usize>| *old.get((*place)?)?;
        self.totals = old_places.iter().map(old_total).collect();
    }

    /// A counter for each event that has run. `labels` are by the events' places in the group.
    pub fn push_counters(
        &self,
        family: Family,
        labels: impl IntoIterator<Item = Labels>,
        out: &mut Vec<Series>,
    ) {
        for (labels, total) in labels.into_iter().zip(&self.totals) {
            if let Some(total) = total {
                out.push(Series::counter(family, labels, total.value, total.start));
            }
        }
    }

    fn add_checkpoint(&mut self, moment: Moment) {
        let value = |total: &Option<EventTotal>| total.map_or(0.0, |total| total.value);
        self.checkpoints.push_back(Checkpoint {
            taken: moment.instant,
            counted: Some(moment.counted),
            values: self.totals.iter().map(value).collect(),
        });
    }

    /// Drops the checkpoints that have left the window, and those times that a gap has made useless.
    fn expire_checkpoints(&mut self, now: Moment) {
        while self.checkpoints.len() > 1 && now.instant - self.checkpoints[0].taken > WINDOW {
            self.checkpoints.pop_front();
        }
        if !self.has_gap {
            return;
        }
        // The last gap's checkpoint gives way to this one's, so that frequent readings cannot pile them up.
        if let [.., before, last] = self.checkpoints.make_contiguous()
            && last.taken - before.taken < CHECKPOINT_INTERVAL
        {
            self.checkpoints.pop_back();
        }
        for checkpoint in &mut self.checkpoints {
            checkpoint.counted = None;
        }
    }

    /// An event that did not run in the window is missing, not 0.
    fn evaluate(&self, formula: &Formula, formulas: &Formulas, now: Moment) -> Option<f64> {
        let since = if formula.inputs().any(|name| name == Formula::DURATION) {
            let mut checkpoints = self.checkpoints.iter();
            checkpoints.find(|checkpoint| checkpoint.counted.is_some())?
        } else {
            self.checkpoints.front()?
        };
        formula.evaluate(|name: &str| {
            if name == Formula::DURATION {
                let duration = now.counted.saturating_sub(since.counted?);
                return (duration >= MIN_DURATION).then_some(duration.as_secs_f64());
            }
            let event = formulas.event_named(name)?;
            let total = (*self.totals.get(event)?)?;
            let before = since.values.get(event).unwrap_or(&0.0);
            (total.last_ran > since.taken).then_some(total.value - before)
        })
    }

    /// A gauge for each formula that has a value. This ends the interval for these counts.
    pub fn push_derived(
        &mut self,
        formulas: &Formulas,
        more_labels: &[(&'static str, &str)],
        now: Moment,
        out: &mut Vec<Series>,
    ) {
        if formulas.list.is_empty() {
            return;
        }
        self.expire_checkpoints(now);
        for (labels, formula) in &formulas.list {
            if !self.is_empty()
                && let Some(value) = self.evaluate(formula, formulas, now)
            {
                let labels = match more_labels {
                    [] => labels.clone(),
                    more => labels.and(more),
                };
                out.push(Series::gauge(Family::Derived, labels, value));
            }
        }
        let last = self.checkpoints.back();
        let is_due = last.is_some_and(|last| now.instant - last.taken >= CHECKPOINT_INTERVAL);
        if is_due || self.has_gap {
            self.add_checkpoint(now);
        }
        self.has_gap = false;
    }
}
