//! One cgroup's series, regrouped for people: its hot functions, histograms and counters.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::{Family, Function, Histogram, Kind, Labels, Scale, Series, Snapshot, Value};

/// The labels that have a column or a heading of their own.
const LABELS_SHOWN_APART: [&str; 4] = ["session", "source", "function", "module"];

#[derive(Default, Serialize)]
pub struct HotFunction<'a> {
    pub function: &'a str,
    pub module: &'a str,
    pub samples: f64,
    pub share: f64,
    pub inclusive: Option<f64>,
    pub latency: Option<f64>,
}

/// The functions of one session and ranking, the hottest first.
#[derive(Serialize)]
pub struct Ranking<'a> {
    pub session: &'a str,
    /// The labels that tell it from the session's other rankings.
    pub labels: String,
    pub functions: Vec<HotFunction<'a>>,
}

#[derive(Serialize)]
pub struct Distribution<'a> {
    pub session: &'a str,
    pub name: String,
    pub labels: String,
    /// Whether the values are seconds, and not cycles.
    pub seconds: bool,
    pub count: u64,
    pub sum: f64,
    pub p50: f64,
    pub p99: f64,
    /// Each bucket's upper bound and count.
    pub buckets: Vec<(f64, u64)>,
}

#[derive(Serialize)]
pub struct Number<'a> {
    pub session: &'a str,
    pub name: String,
    pub labels: String,
    /// As in the catalog, or `ns`.
    pub unit: &'static str,
    pub is_total: bool,
    pub value: f64,
}

#[derive(Default, Serialize)]
pub struct Summary<'a> {
    pub rankings: Vec<Ranking<'a>>,
    pub distributions: Vec<Distribution<'a>>,
    pub numbers: Vec<Number<'a>>,
}

fn session_of(series: &Series) -> &str {
    let labels = &series.labels;
    labels
        .get("session")
        .or(labels.get("source"))
        .unwrap_or_default()
}

fn other_labels(labels: &Labels) -> String {
    let pairs: Vec<String> = labels
        .iter()
        .filter(|(key, _)| !LABELS_SHOWN_APART.contains(key))
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    pairs.join(" ")
}

/// Of the series that have no cgroup, the node's summary has what was dropped and the counts of devices.
fn is_shown_with_the_node(series: &Series) -> bool {
    series.family == Family::Dropped || series.labels.get("device").is_some()
}

/// The events of the kernel's clocks are nanoseconds.
fn unit_of(series: &Series) -> &'static str {
    let event = series.labels.get("event").unwrap_or_default();
    let is_clock = event.starts_with("cpu-clock") || event.starts_with("task-clock");
    match series.family.unit() {
        "{event}" if is_clock && series.family.kind() == Kind::Counter => "ns",
        unit => unit,
    }
}

fn name_in_words(family: Family) -> String {
    family
        .stem()
        .trim_start_matches("pmuscope_")
        .replace('_', " ")
}

impl<'a> Distribution<'a> {
    fn new(series: &'a Series, histogram: &Histogram) -> Self {
        Self {
            session: session_of(series),
            ..Self::of(series.family, &series.labels, histogram)
        }
    }

    /// Without its session.
    pub fn of(family: Family, labels: &Labels, histogram: &Histogram) -> Self {
        Self {
            session: "",
            name: name_in_words(family),
            labels: match labels.get("function") {
                Some(function) => format!("function={function}"),
                None => other_labels(labels),
            },
            seconds: family.kind() == Kind::Histogram(Scale::Nanoseconds),
            count: histogram.count(),
            sum: histogram.sum(),
            p50: histogram.quantile(0.5),
            p99: histogram.quantile(0.99),
            buckets: histogram.classic().collect(),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RankingKey<'a> {
    session: &'a str,
    labels: String,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FunctionKey<'a> {
    function: &'a str,
    module: &'a str,
}

/// Gathers the gauges of each hot function into one row.
#[derive(Default)]
struct HotFunctions<'a>(BTreeMap<RankingKey<'a>, BTreeMap<FunctionKey<'a>, HotFunction<'a>>>);

impl<'a> HotFunctions<'a> {
    fn row(&mut self, series: &'a Series) -> &mut HotFunction<'a> {
        let ranking = RankingKey {
            session: session_of(series),
            labels: other_labels(&series.labels),
        };
        let function = series.labels.get("function").unwrap_or_default();
        let module = series.labels.get("module").unwrap_or_default();
        let rows = self.0.entry(ranking).or_default();
        rows.entry(FunctionKey { function, module })
            .or_insert(HotFunction {
                function,
                module,
                ..HotFunction::default()
            })
    }

    fn into_rankings(self) -> Vec<Ranking<'a>> {
        let is_other = |row: &HotFunction| row.function == Function::OTHER;
        let mut rankings = Vec::new();
        for (RankingKey { session, labels }, rows) in self.0 {
            let mut functions: Vec<_> = rows.into_values().collect();
            functions.retain(|row| !is_other(row) || row.samples > 0.0);
            functions.sort_by(|a, b| b.share.total_cmp(&a.share));
            functions.sort_by_key(is_other);
            rankings.push(Ranking {
                session,
                labels,
                functions,
            });
        }
        rankings
    }
}

impl<'a> Summary<'a> {
    pub fn of(snapshot: &'a Snapshot, cgroup: &str) -> Self {
        let mut summary = Self::default();
        let mut hot = HotFunctions::default();
        for (owner, series) in snapshot.series() {
            let belongs = match owner {
                Some(owner) => *owner.path == *cgroup,
                None => cgroup == "/" && is_shown_with_the_node(series),
            };
            if !belongs {
                continue;
            }
            let value = match &series.value {
                Value::Number(value) => *value,
                Value::Histogram(histogram) => {
                    summary
                        .distributions
                        .push(Distribution::new(series, histogram));
                    continue;
                }
            };
            match series.family {
                // These are totals for a store to take rates of. A ranking describes the last run.
                Family::FunctionCpuSeconds => {}
                Family::HotSamples => hot.row(series).samples = value,
                Family::HotShare => hot.row(series).share = value,
                Family::HotInclusiveShare => hot.row(series).inclusive = Some(value),
                Family::HotLatency => hot.row(series).latency = Some(value),
                family => summary.numbers.push(Number {
                    session: session_of(series),
                    name: name_in_words(family),
                    labels: other_labels(&series.labels),
                    unit: unit_of(series),
                    is_total: family.kind() == Kind::Counter,
                    value,
                }),
            }
        }
        summary.rankings = hot.into_rankings();
        summary
    }
}

pub struct CgroupActivity<'a> {
    pub path: &'a str,
    pub labels: &'a Labels,
    pub activity: f64,
}

/// The cgroups that have series: the node, and then the busiest first.
pub fn busiest(snapshot: &Snapshot) -> Vec<CgroupActivity<'_>> {
    let mut by_path = BTreeMap::new();
    for block in &snapshot.blocks {
        // The first source that knows a cgroup is a counting group, if there is one, whose activity is CPU time.
        if let Some(owner) = &block.owner
            && !block.series.is_empty()
        {
            by_path.entry(&owner.path).or_insert(CgroupActivity {
                path: &owner.path,
                labels: &owner.labels,
                activity: block.activity,
            });
        }
    }
    let mut cgroups: Vec<_> = by_path.into_values().collect();
    cgroups.sort_by(|a, b| b.activity.total_cmp(&a.activity));
    cgroups.sort_by_key(|cgroup| cgroup.path != "/");
    cgroups
}
