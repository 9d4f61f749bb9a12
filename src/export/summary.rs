//! One cgroup's series, regrouped for people: its hot functions, histograms and counters.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::{Family, Function, Kind, Labels, Scale, Series, Snapshot, Value};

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
    pub value: f64,
}

#[derive(Default, Serialize)]
pub struct Summary<'a> {
    pub rankings: Vec<Ranking<'a>>,
    pub distributions: Vec<Distribution<'a>>,
    pub numbers: Vec<Number<'a>>,
}

fn spelt(labels: &Labels) -> String {
    let shown = labels
        .iter()
        .filter(|(key, _)| !["session", "source", "function", "module"].contains(key));
    shown
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>()
        .join(" ")
}

impl<'a> Summary<'a> {
    /// The node's summary also has what was dropped, and the series of devices.
    pub fn of(snapshot: &'a Snapshot, cgroup: &str) -> Self {
        let (mut summary, mut hot) = (
            Self::default(),
            BTreeMap::<_, BTreeMap<_, HotFunction>>::new(),
        );
        let unowned = |series: &Series| {
            cgroup == "/" && matches!(series.family, Family::Dropped | Family::TscpuEvents)
        };
        for (_, series) in snapshot
            .series()
            .filter(|(owner, series)| owner.map_or(unowned(series), |owner| *owner.path == *cgroup))
        {
            let label = |key| series.labels.get(key).unwrap_or_default();
            let (session, labels) = (
                series.labels.get("session").unwrap_or(label("source")),
                spelt(&series.labels),
            );
            let name = series
                .family
                .stem()
                .trim_start_matches("pmuscope_")
                .replace('_', " ");
            match (&series.value, series.family) {
                (_, Family::FunctionCpuSeconds) => {}
                (
                    Value::Number(value),
                    Family::HotSamples
                    | Family::HotShare
                    | Family::HotInclusiveShare
                    | Family::HotLatency,
                ) => {
                    let (function, module) = (label("function"), label("module"));
                    let row = hot
                        .entry((session, labels))
                        .or_default()
                        .entry((function, module))
                        .or_insert(HotFunction {
                            function,
                            module,
                            ..HotFunction::default()
                        });
                    match series.family {
                        Family::HotSamples => row.samples = *value,
                        Family::HotShare => row.share = *value,
                        Family::HotInclusiveShare => row.inclusive = Some(*value),
                        _ => row.latency = Some(*value),
                    }
                }
                (Value::Number(value), _) => summary.numbers.push(Number {
                    session,
                    name,
                    labels,
                    value: *value,
                }),
                (Value::Histogram(histogram), family) => summary.distributions.push(Distribution {
                    session,
                    name,
                    labels,
                    seconds: family.kind() == Kind::Histogram(Scale::Nanoseconds),
                    count: histogram.count(),
                    sum: histogram.sum(),
                    p50: histogram.quantile(0.5),
                    p99: histogram.quantile(0.99),
                    buckets: histogram.classic().collect(),
                }),
            }
        }
        for ((session, labels), functions) in hot {
            let mut functions: Vec<_> = functions
                .into_values()
                .filter(|row| row.function != Function::OTHER || row.samples > 0.0)
                .collect();
            functions.sort_by(|a, b| {
                (a.function == Function::OTHER)
                    .cmp(&(b.function == Function::OTHER))
                    .then(b.share.total_cmp(&a.share))
            });
            summary.rankings.push(Ranking {
                session,
                labels,
                functions,
            });
        }
        summary
    }
}

/// The cgroups that have series, with their labels and how busy they are: the node, and then the busiest.
pub fn busiest(snapshot: &Snapshot) -> Vec<(&str, &Labels, f64)> {
    let mut cgroups = BTreeMap::<&str, (&Labels, f64)>::new();
    for (owner, activity) in snapshot
        .blocks
        .iter()
        .filter(|block| !block.series.is_empty())
        .filter_map(|block| Some((block.owner.as_ref()?, block.activity)))
    {
        // The first source that knows a cgroup is a counting group, if there is one, whose activity is CPU time.
        cgroups
            .entry(&owner.path)
            .or_insert((&owner.labels, activity));
    }
    let mut cgroups: Vec<_> = cgroups
        .into_iter()
        .map(|(path, (labels, activity))| (path, labels, activity))
        .collect();
    cgroups.sort_by(|a, b| (b.0 == "/").cmp(&(a.0 == "/")).then(b.2.total_cmp(&a.2)));
    cgroups
}
