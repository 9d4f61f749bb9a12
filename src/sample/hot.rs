//! The function series of one cgroup, CPU or device: top-N gauges, and CPU seconds that add up over pods and days.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::kinds::Style;
use super::naming::{Named, NamedRow};
use super::tally::{SAMPLES, Weights, add_weights};
use super::top::{Budget, TopN};
use crate::config::Session;
use crate::model::{Family, Function, Labels, Map, Series};

/// How many functions the `watch` patterns may add to one cgroup.
const MAX_WATCHED: usize = 100;
/// A new counter stays at 0 until it was seen so, or for this long.
const ZERO_FOR: Duration = Duration::from_secs(60);
/// A counter stays for this long after its function left the top, as long as Prometheus looks back.
const RETIRE_AFTER: Duration = Duration::from_secs(300);

struct Seconds {
    total: f64,
    /// What it earned while it had to stay at 0.
    owed: f64,
    start: (Instant, SystemTime),
    in_top: Instant,
}

/// What one run gives all cgroups alike.
pub struct Round<'a> {
    pub settings: &'a Session,
    pub style: &'a Style,
    pub named: &'a Named,
    /// By function, whether a `watch` pattern matches.
    pub watched: &'a [bool],
    pub stacks: bool,
    /// When the series were last scraped or pushed.
    pub exposed: Option<Instant>,
}

#[derive(Default)]
pub struct Hot {
    tops: Map<&'static str, TopN>,
    pub gauges: Vec<Series>,
    seconds: BTreeMap<Function, Seconds>,
}

fn other() -> Function {
    Function {
        name: Function::OTHER.into(),
        module: Function::OTHER.into(),
    }
}

/// For each function, its own weights and those of all stacks that it is on.
fn weigh(round: &Round, rows: &[&NamedRow]) -> Map<u32, [Weights; 2]> {
    let (mut functions, mut on_stack) = (Map::<u32, [Weights; 2]>::default(), Vec::new());
    let function = |frame: &u32| round.named.frames[*frame as usize].function;
    for row in rows {
        add_weights(
            &mut functions.entry(function(&row.own)).or_default()[0],
            &row.weights,
        );
        if round.stacks {
            on_stack.splice(.., row.stack.iter().map(function));
            on_stack.sort_unstable();
            on_stack.dedup();
            on_stack.iter().for_each(|function| {
                add_weights(
                    &mut functions.entry(*function).or_default()[1],
                    &row.weights,
                )
            });
        }
    }
    functions
}

impl Hot {
    /// Replaces the gauges by a run's, and shares out the CPU time that was used since the run before.
    pub fn update(
        &mut self,
        round: &Round,
        labels: &Labels,
        rows: &[&NamedRow],
        cpu_time: Option<f64>,
        budget: &mut Budget,
    ) {
        self.gauges.clear();
        let (functions, name) = (weigh(round, rows), |id: &u32| {
            &round.named.functions[*id as usize]
        });
        let mut total = Weights::default();
        functions
            .values()
            .for_each(|weights| add_weights(&mut total, &weights[0]));
        let mut earned = Vec::new();
        for ranking in round
            .style
            .rankings
            .iter()
            .filter(|ranking| total[ranking.column] > 0)
        {
            let share =
                |weights: &Weights| weights[ranking.column] as f64 / total[ranking.column] as f64;
            let mut ranked: Vec<_> = functions.iter().collect();
            ranked.sort_by_key(|(id, weights)| {
                (std::cmp::Reverse(weights[0][ranking.column]), name(id))
            });
            let shares: Vec<_> = ranked
                .iter()
                .map(|(id, weights)| (name(id), share(&weights[0])))
                .take_while(|pair| pair.1 > 0.0)
                .collect();
            let series = 2
                + usize::from(round.stacks)
                + usize::from(round.style.latency.is_some())
                + usize::from(cpu_time.is_some());
            let top = self.tops.entry(ranking.by).or_default();
            top.update(&shares, round.settings.top(), series, budget);
            let mut gauges = |function: &Function, own: &Weights, inclusive: Option<&Weights>| {
                let labels = labels.and(&[
                    ("by", ranking.by),
                    ("function", &function.name),
                    ("module", &function.module),
                ]);
                let latency = round
                    .style
                    .latency
                    .filter(|(_, timed)| own[*timed] > 0)
                    .map(|(sum, timed)| own[sum] as f64 / own[timed] as f64);
                let values = [
                    (Family::HotSamples, Some(own[SAMPLES] as f64)),
                    (Family::HotShare, Some(share(own))),
                    (Family::HotInclusiveShare, inclusive.map(share)),
                    (Family::HotLatency, latency),
                ];
                self.gauges
                    .extend(values.into_iter().filter_map(|(family, value)| {
                        Some(Series::gauge(family, labels.clone(), value?))
                    }));
            };
            let (mut rest, mut watched) = (Weights::default(), 0..MAX_WATCHED);
            for (id, [own, inclusive]) in ranked {
                let shown = top.contains(name(id))
                    || (round.watched[*id as usize] && watched.next().is_some());
                if shown {
                    gauges(name(id), own, Some(inclusive).filter(|_| round.stacks))
                } else {
                    add_weights(&mut rest, own)
                }
                if cpu_time.is_some() && (shown || self.seconds.contains_key(name(id))) {
                    earned.push((name(id).clone(), share(own), shown));
                }
            }
            gauges(&other(), &rest, None);
        }
        // A cgroup that was not sampled still used its time.
        earned.push((
            other(),
            (1.0 - earned.iter().map(|earned| earned.1).sum::<f64>()).max(0.0),
            true,
        ));
        self.earn(
            round,
            cpu_time.into_iter().flat_map(|time| {
                earned
                    .iter()
                    .map(move |(function, share, shown)| (function, share * time, *shown))
            }),
        );
    }

    fn earn<'a>(&mut self, round: &Round, earned: impl Iterator<Item = (&'a Function, f64, bool)>) {
        let now = Instant::now();
        for (function, amount, shown) in earned {
            let seconds = self.seconds.entry(function.clone()).or_insert(Seconds {
                total: 0.0,
                owed: 0.0,
                start: (now, SystemTime::now()),
                in_top: now,
            });
            seconds.owed += amount;
            seconds.in_top = if shown { now } else { seconds.in_top };
        }
        for seconds in self.seconds.values_mut().filter(|seconds| {
            round.exposed > Some(seconds.start.0) && seconds.start.0 < now
                || now - seconds.start.0 >= ZERO_FOR
        }) {
            seconds.total += std::mem::take(&mut seconds.owed);
        }
        let mut left: Vec<_> = self
            .seconds
            .iter()
            .filter(|(function, seconds)| seconds.in_top < now && **function != other())
            .map(|(function, seconds)| (seconds.in_top, function.clone()))
            .collect();
        left.sort_unstable_by(|a, b| b.cmp(a));
        let expired = left.iter().enumerate().filter(|(index, (since, _))| {
            *index >= 2 * round.settings.top()
                || now - *since > RETIRE_AFTER.max(3 * round.settings.every())
        });
        let owed: f64 = expired
            .filter_map(|(_, (_, function))| self.seconds.remove(function))
            .map(|seconds| seconds.owed)
            .sum();
        self.seconds
            .entry(other())
            .and_modify(|seconds| seconds.owed += owed);
    }

    pub fn counters(&self, labels: &Labels) -> impl Iterator<Item = Series> {
        self.seconds.iter().map(move |(function, seconds)| {
            let labels = labels.and(&[("function", &function.name), ("module", &function.module)]);
            Series::counter(
                Family::FunctionCpuSeconds,
                labels,
                seconds.total,
                seconds.start.1,
            )
        })
    }
}
