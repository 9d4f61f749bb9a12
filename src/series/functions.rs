//! The hottest functions of one cgroup, CPU or device in the last run or the session's window, as gauges.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::top::{NewSeriesBudget, TopN};
use crate::config::Session;
use crate::model::{
    Family, FinishedRun, Function, Labels, Map, Method, Ranking, SAMPLES, Series, Set,
    StackSamples, Weights, add_weights,
};

/// How many functions the `watch` patterns may add to one cgroup.
const MAX_WATCHED: usize = 100;

/// The stacks of one cgroup, CPU or device, in a list for each run. The last runs may have no list.
type StacksByRun<'a> = [Vec<&'a StackSamples>];

/// One run or several alike, with what is worked out once for all their cgroups.
pub struct RunFunctions<'a> {
    /// Never empty.
    pub runs: &'a [Arc<FinishedRun>],
    top: usize,
    /// Those of all the runs, each once.
    functions: IndexSet<&'a Function, RandomState>,
    /// For each run, its frames' functions. Frames are large, and are looked at for every stack of every cgroup.
    frame_functions: Vec<Vec<u32>>,
    /// By function, whether a `watch` pattern matches.
    is_watched: Vec<bool>,
    has_stacks: bool,
}

impl<'a> RunFunctions<'a> {
    pub fn new(runs: &'a [Arc<FinishedRun>], settings: &Session) -> Self {
        let mut functions = IndexSet::default();
        let mut frame_functions = Vec::new();
        for run in runs {
            let add = |function| functions.insert_full(function).0 as u32;
            let indexes = Vec::from_iter(run.functions.iter().map(add));
            let frames = run.frames.iter();
            frame_functions.push(frames.map(|one| indexes[one.function as usize]).collect());
        }
        let is_watched = |function: &&Function| {
            let mut patterns = settings.watch.iter();
            patterns.any(|pattern| pattern.matches(&function.name))
        };
        let mut stacks = runs.iter().flat_map(|run| &run.stacks);
        Self {
            runs,
            top: settings.top(),
            is_watched: functions.iter().map(is_watched).collect(),
            functions,
            frame_functions,
            has_stacks: settings.stacks() && stacks.any(|samples| samples.stack.len() > 1),
        }
    }

    fn method(&self) -> &'a Method {
        &self.runs[0].method
    }

    /// Each stack, with the functions of its run's frames.
    fn each<'s>(
        &'s self,
        stacks: &'s StacksByRun,
    ) -> impl Iterator<Item = (&'s StackSamples, &'s [u32])> {
        let runs = stacks.iter().zip(&self.frame_functions);
        runs.flat_map(|(stacks, functions)| stacks.iter().map(|one| (*one, &functions[..])))
    }

    /// The series that one more function in a top takes: its samples, its share, and what else the run has.
    fn series_per_function(&self) -> usize {
        let method = self.method();
        let optional = [
            self.has_stacks,
            method.latency.is_some(),
            method.clock.is_some(),
        ];
        2 + optional.into_iter().filter(|is_there| *is_there).count()
    }

    /// The shares of the functions in this run alone. Those that the window has published count as published.
    pub fn shares(
        &self,
        stacks: &StacksByRun,
        in_window: &[FunctionShare],
    ) -> Vec<FunctionShare<'a>> {
        let published = in_window.iter().filter(|share| share.is_published);
        let published: Set<_> = published.map(|share| share.function).collect();
        let column = self
            .method()
            .rankings
            .first()
            .map_or(SAMPLES, |first| first.column);
        let mut weights = Map::<u32, f64>::default();
        for (samples, functions) in self.each(stacks) {
            if samples.weights[column] > 0 {
                let function = functions[samples.own as usize];
                *weights.entry(function).or_default() += samples.weights[column] as f64;
            }
        }
        let total: f64 = weights.values().sum();
        let share = |(index, weight)| {
            let function = self.functions[index as usize];
            FunctionShare {
                function,
                share: weight / total,
                is_published: published.contains(function),
            }
        };
        weights.into_iter().map(share).collect()
    }

    fn weigh(&self, stacks: &StacksByRun) -> Vec<Weighed<'a>> {
        let blank = |index: usize| Weighed {
            function: self.functions[index],
            is_watched: self.is_watched[index],
            own: Weights::default(),
            inclusive: Weights::default(),
        };
        let mut functions = Map::<usize, Weighed>::default();
        let mut on_stack = Vec::new();
        for (samples, frame_functions) in self.each(stacks) {
            let function_of = |frame: &u32| frame_functions[*frame as usize] as usize;
            let own = function_of(&samples.own);
            let weighed = functions.entry(own).or_insert_with(|| blank(own));
            add_weights(&mut weighed.own, &samples.weights);
            if !self.has_stacks {
                continue;
            }
            on_stack.clear();
            on_stack.extend(samples.stack.iter().map(function_of));
            // A function that recurses counts once.
            on_stack.sort_unstable();
            on_stack.dedup();
            for index in &on_stack {
                let weighed = functions.entry(*index).or_insert_with(|| blank(*index));
                add_weights(&mut weighed.inclusive, &samples.weights);
            }
        }
        functions.into_values().collect()
    }
}

struct Weighed<'a> {
    function: &'a Function,
    is_watched: bool,
    own: Weights,
    /// The weights of all stacks that it is on.
    inclusive: Weights,
}

/// A function's part of its cgroup's samples, by the run's first ranking.
pub struct FunctionShare<'a> {
    pub function: &'a Function,
    pub share: f64,
    /// Whether it is in the top, or watched.
    pub is_published: bool,
}

/// Makes the gauges of one ranking.
struct GaugeWriter<'a> {
    method: &'a Method,
    ranking: &'a Ranking,
    labels: Labels,
    /// The weight of all functions.
    total: u64,
    gauges: &'a mut Vec<Series>,
}

impl GaugeWriter<'_> {
    fn share(&self, weights: &Weights) -> f64 {
        weights[self.ranking.column] as f64 / self.total as f64
    }

    fn write(&mut self, function: &Function, own: &Weights, inclusive: Option<&Weights>) {
        let labels = self.labels.of_function(function);
        let latency = self.method.latency;
        let mean_latency = latency
            .filter(|columns| own[columns.count] > 0)
            .map(|columns| own[columns.sum] as f64 / own[columns.count] as f64);
        let inclusive_share = inclusive.map(|weights| self.share(weights));
        let values = [
            (Family::HotSamples, Some(own[SAMPLES] as f64)),
            (Family::HotShare, Some(self.share(own))),
            (Family::HotInclusiveShare, inclusive_share),
            (Family::HotLatency, mean_latency),
        ];
        for (family, value) in values {
            if let Some(value) = value {
                let gauge = Series::gauge(family, labels.clone(), value);
                self.gauges.push(gauge);
            }
        }
    }
}

#[derive(Default)]
pub struct HotFunctions {
    /// By the `by` label.
    tops: Map<&'static str, TopN<Function>>,
    pub gauges: Vec<Series>,
}

impl HotFunctions {
    /// Replaces the gauges by a run's. A function for which `has_counter` holds is not new, and costs no budget.
    pub fn update<'a>(
        &mut self,
        functions: &RunFunctions<'a>,
        labels: &Labels,
        stacks: &StacksByRun,
        budget: &mut NewSeriesBudget,
        has_counter: impl Fn(&Function) -> bool,
    ) -> Vec<FunctionShare<'a>> {
        self.gauges.clear();
        let mut weighed = functions.weigh(stacks);
        let mut first_shares = Vec::new();
        for (index, ranking) in functions.method().rankings.iter().enumerate() {
            let weights = weighed.iter().map(|one| one.own[ranking.column]);
            let mut writer = GaugeWriter {
                method: functions.method(),
                ranking,
                labels: labels.and(&[("by", ranking.by)]),
                total: weights.fold(0, u64::saturating_add),
                gauges: &mut self.gauges,
            };
            if writer.total == 0 {
                continue;
            }
            weighed.sort_unstable_by_key(|one| (Reverse(one.own[ranking.column]), one.function));
            let candidates: Vec<_> = weighed
                .iter()
                .take_while(|one| one.own[ranking.column] > 0)
                .map(|one| (one.function, writer.share(&one.own)))
                .collect();
            let top = self.tops.entry(ranking.by).or_default();
            top.update(&candidates, functions.top, |function, heat| {
                has_counter(function) || budget.spend(functions.series_per_function(), heat)
            });
            let shares = publish(&weighed, top, functions.has_stacks, &mut writer);
            if index == 0 {
                first_shares = shares;
            }
        }
        first_shares
    }
}

/// Writes the gauges of the top, of the watched functions and of `[other]`.
fn publish<'a>(
    weighed: &[Weighed<'a>],
    top: &TopN<Function>,
    has_stacks: bool,
    writer: &mut GaugeWriter,
) -> Vec<FunctionShare<'a>> {
    let mut shares = Vec::with_capacity(weighed.len());
    let mut other = Weights::default();
    let mut watched = 0;
    for one in weighed {
        let mut is_published = top.contains(one.function);
        if !is_published && one.is_watched && watched < MAX_WATCHED {
            watched += 1;
            is_published = true;
        }
        if is_published {
            writer.write(one.function, &one.own, has_stacks.then_some(&one.inclusive));
        } else {
            add_weights(&mut other, &one.own);
        }
        shares.push(FunctionShare {
            function: one.function,
            share: writer.share(&one.own),
            is_published,
        });
    }
    writer.write(&Function::placeholder(Function::OTHER), &other, None);
    shares
}
