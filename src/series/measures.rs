//! The counters and histograms of one cgroup, CPU or device, summed over runs.

use std::time::{Duration, Instant};

use super::retiring::Retiring;
use super::top::{NewSeriesBudget, TopN};
use crate::model::{
    FinishedRun, Function, Labels, Map, Measure, Series, Text, TopLabel, Totals, Value,
};

/// How much a measure weighs beside others of its run.
pub fn weight(measure: &Measure) -> f64 {
    match &measure.value {
        Value::Number(number) => *number,
        Value::Histogram(histogram) => histogram.sum(),
    }
}

#[derive(Default)]
pub struct Measures {
    pub totals: Totals,
    top: TopN<Text>,
    /// The series of each value of the run's [`TopLabel`], such as one system call.
    named: Retiring<Text, Totals>,
}

impl Measures {
    /// Picks the values of the label that have series of their own. One that has left the top keeps its series for
    /// `retention`.
    pub fn choose_names(
        &mut self,
        label: TopLabel,
        measures: &[&Measure],
        budget: &mut NewSeriesBudget,
        now: Instant,
        retention: Duration,
    ) {
        let mut weights = Map::<Text, f64>::default();
        let mut lines = 1;
        for measure in measures {
            if let Some(name) = measure.labels.get(label.key) {
                *weights.entry(name.into()).or_default() += weight(measure);
                lines = measure.value.lines();
            }
        }
        let total = weights.values().sum::<f64>().max(f64::MIN_POSITIVE);
        let mut shares: Vec<_> = weights
            .iter()
            .map(|(name, weight)| (name, weight / total))
            .collect();
        shares.sort_by(|(name, share), (other_name, other_share)| {
            other_share.total_cmp(share).then(name.cmp(other_name))
        });
        // Only a change of members costs budget. The first ones are what the config asks for.
        let mut vacancies = label.values.saturating_sub(self.named.published().len());
        self.top.update(&shares, label.values, |name, heat| {
            if self.named.is_published(name) {
                true
            } else if vacancies > 0 {
                vacancies -= 1;
                true
            } else {
                budget.spend(lines, heat)
            }
        });
        let published = self.named.published().map(|(name, _)| name);
        let names = Vec::from_iter(weights.keys().chain(published).cloned());
        for name in names.iter().filter(|name| self.top.contains(name)) {
            self.named.keep(name, now, Totals::default);
        }
        self.named.retire(now, retention);
    }

    /// `labels` are those that come before each measure's own.
    pub fn add(&mut self, run: &FinishedRun, labels: &Labels, measures: &[&Measure]) {
        let start = run.time.start;
        for measure in measures {
            let mut totals = &mut self.totals;
            let mut own_labels = labels.joined(&measure.labels);
            if let Some(label) = run.method.top_label
                && let Some(name) = measure.labels.get(label.key)
            {
                match self.named.get_mut(name) {
                    Some(named) => totals = named,
                    None => own_labels = labels.and(&[(label.key, Function::OTHER)]),
                }
            }
            totals.merge(measure.family, own_labels, &measure.value, start);
        }
        if !measures.is_empty() {
            for family in run.method.zeroed {
                self.totals
                    .merge(*family, labels.clone(), &Value::Number(0.0), start);
            }
        }
    }

    pub fn series(&self) -> impl Iterator<Item = Series> {
        let named = self
            .named
            .published()
            .flat_map(|(_, totals)| totals.series());
        self.totals.series().chain(named)
    }
}
