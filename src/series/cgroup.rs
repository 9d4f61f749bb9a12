//! The series of one cgroup in one session.

use std::collections::BTreeMap;
use std::time::Instant;

use super::Now;
use super::cpu_seconds::{CpuSeconds, UsedTime};
use super::functions::{FunctionShare, HotFunctions, RunFunctions};
use super::measures::Measures;
use super::scopes::Portions;
use super::top::{NewSeriesBudget, retention};
use crate::config::Session;
use crate::model::{CgroupClock, ClockGrowth, Family, FinishedRun, Labels, SAMPLES, Series, Value};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Visibility {
    /// No run has decided yet.
    #[default]
    Undecided,
    Shown,
    /// It is not among the `busiest`. It has CPU seconds, but no gauges, histograms or new functions.
    NotBusiest,
    /// `limits.series` leaves room only for `[other]` and `[unsampled]`.
    NoRoom,
    /// It is past `limits.cgroups`, and has no series.
    TooMany,
}

/// Whether the gauges of the last run are still published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gauges {
    Fresh,
    Stale,
}

/// A run, as it is added to each cgroup.
pub struct Update<'a> {
    pub run: &'a FinishedRun,
    pub functions: RunFunctions<'a>,
    /// Of all runs in the session's window, if that is more than this run.
    pub window: Option<RunFunctions<'a>>,
    pub settings: &'a Session,
    /// The `session` label.
    pub labels: &'a Labels,
    pub now: Now,
}

/// The series of a whole cgroup, or of one CPU or device.
#[derive(Default)]
struct PortionSeries {
    measures: Measures,
    functions: HotFunctions,
}

#[derive(Default)]
pub struct CgroupSeries {
    pub visibility: Visibility,
    /// Since when the config no longer selects it.
    pub deselected: Option<Instant>,
    portions: BTreeMap<Option<u32>, PortionSeries>,
    cpu_seconds: Option<CpuSeconds>,
}

impl CgroupSeries {
    /// Adds a run. `take_lines` is asked for the lines that the cgroup then needs, beside `[other]` and
    /// `[unsampled]`. If it refuses, those two get all the CPU time.
    pub fn add(
        &mut self,
        update: &Update,
        portions: Portions,
        growth: Option<ClockGrowth>,
        budget: &mut NewSeriesBudget,
        take_lines: impl FnOnce(usize) -> bool,
    ) {
        let mut used = None;
        match (update.run.method.clock, growth) {
            (Some(CgroupClock::Cpu(_)), Some(growth)) => {
                let whole = portions.get(&None).map_or(&[][..], |whole| &whole.stacks);
                let samples = whole.iter().map(|samples| samples.weights[SAMPLES]).sum();
                used = Some(UsedTime::of(update.run, update.settings, growth, samples));
                self.cpu_seconds
                    .get_or_insert_with(|| CpuSeconds::new(update.labels, update.now));
            }
            (Some(CgroupClock::Throttled), Some(growth)) => self.add_throttled_time(update, growth),
            _ => {}
        }
        let mut shares = Vec::new();
        if self.visibility == Visibility::Shown {
            shares = self.add_portions(update, portions, budget);
        }
        if self.visibility != Visibility::TooMany && !take_lines(self.lines_with(&shares)) {
            self.visibility = Visibility::NoRoom;
            shares.clear();
        }
        if let (Some(seconds), Some(used)) = (&mut self.cpu_seconds, used) {
            seconds.add(used, &shares, update.now);
        }
        if let Some(seconds) = &mut self.cpu_seconds {
            seconds.retire(update.now.instant, retention(update.settings.every()));
        }
    }

    /// Adds a run's histograms and counters, and replaces the gauges. Returns the shares of the whole's functions.
    fn add_portions<'a>(
        &mut self,
        update: &Update<'a>,
        mut portions: Portions,
        budget: &mut NewSeriesBudget,
    ) -> Vec<FunctionShare<'a>> {
        let method = &update.run.method;
        for processor in portions.keys() {
            self.portions.entry(*processor).or_default();
        }
        let mut whole = Vec::new();
        for (processor, series) in &mut self.portions {
            let portion = portions.remove(processor).unwrap_or_default();
            let labels = match processor {
                Some(number) => update
                    .labels
                    .and(&[(method.processors.label(), &number.to_string())]),
                None => update.labels.clone(),
            };
            if let Some(label) = method.top_label {
                let retention = retention(update.settings.every());
                let now = update.now.instant;
                series
                    .measures
                    .choose_names(label, &portion.measures, budget, now, retention);
            }
            series.measures.add(update.run, &labels, &portion.measures);
            let counters = self.cpu_seconds.as_ref();
            let has_counter = |function: &_| counters.is_some_and(|all| all.has_counter(function));
            let own_stacks = std::slice::from_ref(&portion.stacks);
            let (functions, stacks) = match &update.window {
                Some(window) => (window, portion.window_stacks.as_slice()),
                None => (&update.functions, own_stacks),
            };
            let shares = series
                .functions
                .update(functions, &labels, stacks, budget, has_counter);
            if processor.is_none() {
                whole = match update.window {
                    Some(_) => update.functions.shares(own_stacks, &shares),
                    None => shares,
                };
            }
        }
        whole
    }

    fn add_throttled_time(&mut self, update: &Update, growth: ClockGrowth) {
        let whole = self.portions.entry(None).or_default();
        whole.measures.totals.merge(
            Family::RunqueueThrottled,
            update.labels.clone(),
            &Value::Number(growth.during.as_secs_f64()),
            update.run.time.start,
        );
    }

    fn lines_with(&self, shares: &[FunctionShare]) -> usize {
        let counters = self.cpu_seconds.as_ref();
        let mut lines = counters.map_or(0, |counters| counters.function_lines_with(shares));
        if self.visibility == Visibility::Shown {
            for portion in self.portions.values() {
                let measures = portion.measures.series();
                lines += measures.map(|series| series.value.lines()).sum::<usize>();
                lines += portion.functions.gauges.len();
            }
        }
        lines
    }

    /// Its histograms, counters and functions, as far as they are shown.
    pub fn detail_series(&self, gauges: Gauges) -> Vec<Series> {
        let mut series = Vec::new();
        if self.visibility == Visibility::Shown {
            for portion in self.portions.values() {
                series.extend(portion.measures.series());
                if gauges == Gauges::Fresh {
                    series.extend_from_slice(&portion.functions.gauges);
                }
            }
        }
        if let (Visibility::Shown | Visibility::NotBusiest, Some(seconds)) =
            (self.visibility, &self.cpu_seconds)
        {
            series.extend(seconds.function_series());
        }
        series
    }

    /// The CPU seconds of `[other]` and `[unsampled]`.
    pub fn remainder_series(&self) -> Vec<Series> {
        match &self.cpu_seconds {
            Some(seconds) if self.visibility != Visibility::TooMany => seconds.remainder_series(),
            _ => Vec::new(),
        }
    }
}
