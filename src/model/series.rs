//! Series, and the blocks in which sources hand them over.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Deref;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Family, Function, Histogram, Text};

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Labels(Arc<[(Cow<'static, str>, Text)]>);

impl Labels {
    pub fn new(pairs: &[(&'static str, &str)]) -> Self {
        Self::default().and(pairs)
    }

    #[must_use]
    pub fn and(&self, pairs: &[(&'static str, &str)]) -> Self {
        let more = pairs
            .iter()
            .map(|(key, value)| (Cow::Borrowed(*key), Text::from(*value)));
        self.0.iter().cloned().chain(more).collect()
    }

    #[must_use]
    pub fn joined(&self, more: &Self) -> Self {
        if more.0.is_empty() {
            return self.clone();
        }
        self.0.iter().chain(more.pairs()).cloned().collect()
    }

    /// These labels, with a function's `function` and `module`.
    #[must_use]
    pub fn of_function(&self, function: &Function) -> Self {
        let more = [
            (Cow::Borrowed("function"), function.name.clone()),
            (Cow::Borrowed("module"), function.module.clone()),
        ];
        self.0.iter().cloned().chain(more).collect()
    }

    pub fn pairs(&self) -> &[(Cow<'static, str>, Text)] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (&**key, &**value))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let (_, value) = self.iter().find(|(own_key, _)| *own_key == key)?;
        Some(value)
    }
}

impl FromIterator<(Cow<'static, str>, Text)> for Labels {
    fn from_iter<I: IntoIterator<Item = (Cow<'static, str>, Text)>>(pairs: I) -> Self {
        Self(pairs.into_iter().collect())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum CgroupKind {
    Node,
    Pod,
    Container,
    Unit,
    Other,
}

/// A cgroup, with the labels that all its series carry.
#[derive(Debug, PartialEq, Eq)]
pub struct Owner {
    pub path: Text,
    pub labels: Labels,
}

impl Owner {
    /// The memory that it takes.
    pub fn bytes(&self) -> usize {
        const LABEL_BYTES: usize = 96;
        let labels = self.labels.iter();
        labels.map(|(_, value)| LABEL_BYTES + value.len()).sum()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Value {
    Number(f64),
    Histogram(Arc<Histogram>),
}

impl Value {
    /// Adds a value of the same type.
    pub fn add(&mut self, more: &Self) {
        match (self, more) {
            (Self::Number(total), Self::Number(more)) => *total += more,
            (Self::Histogram(total), Self::Histogram(more)) => Arc::make_mut(total).merge(more),
            _ => {}
        }
    }

    /// The number, or the sum of what the histogram has recorded.
    pub fn sum(&self) -> f64 {
        match self {
            Self::Number(number) => *number,
            Self::Histogram(histogram) => histogram.sum(),
        }
    }

    /// The lines that it takes on `/metrics`.
    pub fn lines(&self) -> usize {
        match self {
            Self::Number(_) => 1,
            Self::Histogram(histogram) => histogram.lines(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Series {
    pub family: Family,
    pub labels: Labels,
    pub value: Value,
    /// When a counter or histogram began at zero.
    pub start: SystemTime,
}

impl Series {
    pub fn counter(family: Family, labels: Labels, value: f64, start: SystemTime) -> Self {
        Self {
            family,
            labels,
            value: Value::Number(value),
            start,
        }
    }

    pub fn gauge(family: Family, labels: Labels, value: f64) -> Self {
        Self::counter(family, labels, value, SystemTime::UNIX_EPOCH)
    }

    pub fn number(&self) -> Option<f64> {
        match self.value {
            Value::Number(number) => Some(number),
            Value::Histogram(_) => None,
        }
    }
}

/// The order of shedding at the series limit: the first goes first, and `Health` never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Lingering,
    Detail,
    Counts,
    Health,
}

/// Series, with what each scrape asks of them as a whole. That is worked out while they are still in the CPU's cache.
#[derive(Clone, Debug)]
pub struct SeriesList {
    series: Vec<Series>,
    lines: usize,
    /// A bit for each family that they have.
    families: u128,
}

const _: () = assert!(Family::ALL.len() <= u128::BITS as usize);

impl SeriesList {
    pub fn has_family(&self, family: Family) -> bool {
        self.families >> family as u32 & 1 == 1
    }
}

impl From<Vec<Series>> for SeriesList {
    fn from(series: Vec<Series>) -> Self {
        let mut lines = 0;
        let mut families = 0;
        for one in &series {
            lines += one.value.lines();
            families |= 1 << one.family as u32;
        }
        Self {
            series,
            lines,
            families,
        }
    }
}

impl Deref for SeriesList {
    type Target = [Series];

    fn deref(&self) -> &[Series] {
        &self.series
    }
}

/// Series that are kept or shed together.
#[derive(Clone, Debug)]
pub struct Block {
    pub owner: Option<Arc<Owner>>,
    pub tier: Tier,
    /// How busy the owner is, as a share of what its source saw.
    pub activity: f64,
    pub series: SeriesList,
}

impl Block {
    /// Series that belong to no cgroup.
    pub fn unowned(tier: Tier, series: Vec<Series>) -> Self {
        Self {
            owner: None,
            tier,
            activity: 1.0,
            series: series.into(),
        }
    }

    /// The lines that it takes on `/metrics`.
    pub fn lines(&self) -> usize {
        self.series.lines
    }
}

#[derive(Clone, Debug)]
struct Total {
    value: Value,
    start: SystemTime,
}

/// Counters and histograms that only grow, each with its own start time.
#[derive(Clone, Debug, Default)]
pub struct Totals(BTreeMap<(Family, Labels), Total>);

impl Totals {
    pub fn add(&mut self, family: Family, labels: Labels, amount: f64) {
        self.merge(family, labels, &Value::Number(amount), SystemTime::now());
    }

    /// `since` becomes the start time of a series that is new.
    pub fn merge(&mut self, family: Family, labels: Labels, more: &Value, since: SystemTime) {
        let total = match self.0.entry((family, labels)) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                entry.insert(Total {
                    value: more.clone(),
                    start: since,
                });
                return;
            }
        };
        total.value.add(more);
    }

    pub fn dropped(&mut self, source: &str, reason: &str, count: u64) {
        if count > 0 {
            self.add(
                Family::Dropped,
                Labels::new(&[("source", source), ("reason", reason)]),
                count as f64,
            );
        }
    }

    pub fn series(&self) -> impl Iterator<Item = Series> {
        self.0.iter().map(|((family, labels), total)| Series {
            family: *family,
            labels: labels.clone(),
            value: total.value.clone(),
            start: total.start,
        })
    }
}
