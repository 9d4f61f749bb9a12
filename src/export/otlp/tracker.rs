//! What a collector has been sent of each series, for deltas and to mark the series that end.

use std::sync::Arc;
use std::time::SystemTime;

use super::baselines::{Baseline, Baselines, CounterId, Recalled, heap_bytes};
use crate::config::Temporality;
use crate::model::{Family, Kind, Labels, Map, Owner, Series, Set, Snapshot, Value};

/// How many ended series wait for a collector that is down, and how much memory they may hold.
const MAX_ENDED: usize = 50_000;
const MAX_ENDED_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SeriesKey {
    pub(super) family: Family,
    pub(super) labels: Labels,
    pub(super) cgroup_labels: Option<Labels>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// It is in the latest snapshot.
    Live,
    /// It has left, and its last value has yet to be sent.
    Ended,
    /// Only the point that marks its end is left to send.
    MarkerDue,
}

struct Tracked {
    id: CounterId,
    stage: Stage,
    value: Value,
    start: SystemTime,
    /// When the value was read.
    time: SystemTime,
    sent: Option<Baseline>,
    /// What an earlier counter under the same labels had counted, but not sent, when this one replaced it.
    inherited: Option<Value>,
}

/// What a series has to send.
pub(super) struct Point {
    pub value: Value,
    pub start: SystemTime,
    pub time: SystemTime,
    pub marks_end: bool,
}

fn difference(total: &Value, earlier: &Value) -> Value {
    match (total, earlier) {
        (Value::Number(total), Value::Number(earlier)) => Value::Number(total - earlier),
        (Value::Histogram(total), Value::Histogram(earlier)) => {
            Value::Histogram(Arc::new(total.since(earlier)))
        }
        _ => total.clone(),
    }
}

fn add(total: &mut Value, more: &Value) {
    match (total, more) {
        (Value::Number(total), Value::Number(more)) => *total += more,
        (Value::Histogram(total), Value::Histogram(more)) => Arc::make_mut(total).merge(more),
        _ => {}
    }
}

impl Tracked {
    fn baseline(&self) -> Baseline {
        Baseline {
            value: self.value.clone(),
            time: self.time,
        }
    }

    fn unsent(&self) -> Value {
        let mut unsent = match &self.sent {
            Some(sent) => difference(&self.value, &sent.value),
            None => self.value.clone(),
        };
        if let Some(inherited) = &self.inherited {
            add(&mut unsent, inherited);
        }
        unsent
    }

    fn is_all_sent(&self) -> bool {
        let sent = self.sent.as_ref();
        self.inherited.is_none() && sent.is_some_and(|sent| sent.value == self.value)
    }

    fn bytes(&self, key: &SeriesKey) -> usize {
        let text: usize = key.labels.iter().map(|(_, value)| value.len()).sum();
        let labels = size_of_val(key.labels.pairs()) + text;
        size_of::<(SeriesKey, Self)>() + labels + 2 * heap_bytes(&self.value)
    }
}

/// The series that a push has to send, each list in the order of their families.
#[derive(Default)]
pub struct Due {
    /// Those whose points carry the snapshot's time.
    pub current: Vec<SeriesKey>,
    /// Those that ended before their last value was delivered. Their points may be long past.
    pub overdue: Vec<SeriesKey>,
    /// How many ended series were dropped for lack of room.
    pub given_up: u64,
    /// How many counters send their deltas from now on only, since it is not known what they have sent before.
    pub without_baseline: u64,
}

pub struct SeriesTracker {
    series: Map<SeriesKey, Tracked>,
    departed: Departed,
    /// The labels and the time of the latest snapshot.
    pub(super) node_labels: Labels,
    time: SystemTime,
}

/// Keeps the baselines of series that leave, if the temporality needs them.
struct Departed {
    baselines: Baselines,
    temporality: Temporality,
}

impl Departed {
    fn add(&mut self, key: &SeriesKey, tracked: &Tracked) {
        let Some(sent) = &tracked.sent else {
            return;
        };
        if key.family.kind() == Kind::Gauge {
            return;
        }
        match self.temporality {
            Temporality::Delta => self
                .baselines
                .remember(tracked.id, tracked.start, sent.clone()),
            Temporality::Cumulative => self.baselines.forget(tracked.start),
        }
    }

    /// Leaves a series nothing to send but its end.
    fn finish(&mut self, key: &SeriesKey, tracked: &mut Tracked) {
        self.add(key, tracked);
        tracked.stage = Stage::MarkerDue;
        tracked.sent = Some(tracked.baseline());
    }
}

impl Default for SeriesTracker {
    fn default() -> Self {
        Self {
            series: Map::default(),
            departed: Departed {
                baselines: Baselines::default(),
                temporality: Temporality::Cumulative,
            },
            node_labels: Labels::default(),
            time: SystemTime::UNIX_EPOCH,
        }
    }
}

/// A series that was not in the snapshot before, or that has started again.
struct Arrival<'a> {
    key: SeriesKey,
    id: CounterId,
    series: &'a Series,
}

impl SeriesTracker {
    /// Takes on a snapshot, and says what there is to send.
    pub fn update(&mut self, snapshot: &Snapshot, temporality: Temporality) -> Due {
        self.node_labels = snapshot.labels.clone();
        self.time = snapshot.time;
        self.departed.temporality = temporality;
        for tracked in self.series.values_mut() {
            if tracked.stage == Stage::Live {
                tracked.stage = Stage::Ended;
            }
        }
        let mut arrivals = Vec::new();
        for (owner, series) in snapshot.series() {
            arrivals.extend(self.update_known(owner.map(Arc::as_ref), series));
        }
        let mut due = Due::default();
        self.finish_ended(&arrivals);
        for arrival in arrivals {
            self.admit(arrival, &mut due);
        }
        self.list(&mut due);
        due
    }

    /// Gives a tracked series its new value, or else returns it as an arrival.
    fn update_known<'a>(
        &mut self,
        owner: Option<&Owner>,
        series: &'a Series,
    ) -> Option<Arrival<'a>> {
        let key = SeriesKey {
            family: series.family,
            labels: series.labels.clone(),
            cgroup_labels: owner.map(|owner| owner.labels.clone()),
        };
        if let Some(tracked) = self.series.get_mut(&key)
            && tracked.stage != Stage::MarkerDue
            && tracked.start == series.start
        {
            tracked.stage = Stage::Live;
            tracked.value = series.value.clone();
            tracked.time = self.time;
            return None;
        }
        let id = self.departed.baselines.id(owner, series);
        Some(Arrival { key, id, series })
    }

    /// An ended series has nothing more to send if all is sent, or if its counter goes on under new labels.
    fn finish_ended(&mut self, arrivals: &[Arrival]) {
        let arriving: Set<CounterId> = arrivals.iter().map(|arrival| arrival.id).collect();
        for (key, tracked) in &mut self.series {
            if tracked.stage == Stage::Ended
                && (tracked.is_all_sent() || arriving.contains(&tracked.id))
            {
                self.departed.finish(key, tracked);
            }
        }
    }

    fn admit(&mut self, Arrival { key, id, series }: Arrival, due: &mut Due) {
        let mut tracked = Tracked {
            id,
            stage: Stage::Live,
            value: series.value.clone(),
            start: series.start,
            time: self.time,
            sent: None,
            inherited: None,
        };
        if self.is_delta(&key) {
            match self.departed.baselines.take(id, series.start) {
                Recalled::Sent(baseline) => tracked.sent = Some(baseline),
                Recalled::NeverSent => {}
                Recalled::Unknown => {
                    tracked.sent = Some(tracked.baseline());
                    due.without_baseline += 1;
                }
            }
            if let Some(replaced) = self.series.get(&key)
                && replaced.stage == Stage::Ended
            {
                tracked.inherited = Some(replaced.unsent());
            }
        }
        self.series.insert(key, tracked);
    }

    /// Lists the series to send, and gives up the ended ones for which there is no room.
    fn list(&mut self, due: &mut Due) {
        let mut ended = 0;
        let mut ended_bytes = 0;
        self.series.retain(|key, tracked| {
            if tracked.stage != Stage::Live {
                ended += 1;
                ended_bytes += tracked.bytes(key);
                if ended > MAX_ENDED || ended_bytes > MAX_ENDED_BYTES {
                    if tracked.stage == Stage::Ended {
                        self.departed.add(key, tracked);
                    }
                    due.given_up += 1;
                    return false;
                }
            }
            match tracked.stage {
                Stage::Live | Stage::MarkerDue => due.current.push(key.clone()),
                Stage::Ended => due.overdue.push(key.clone()),
            }
            true
        });
        due.current.sort_unstable_by_key(|key| key.family);
        due.overdue.sort_unstable_by_key(|key| key.family);
    }

    fn is_delta(&self, key: &SeriesKey) -> bool {
        self.departed.temporality == Temporality::Delta && key.family.kind() != Kind::Gauge
    }

    pub(super) fn point(&self, key: &SeriesKey) -> Option<Point> {
        let tracked = self.series.get(key)?;
        let mut point = Point {
            value: tracked.value.clone(),
            start: tracked.start,
            time: tracked.time,
            marks_end: tracked.stage == Stage::MarkerDue,
        };
        if point.marks_end {
            point.time = self.time;
        }
        if self.is_delta(key) {
            point.value = tracked.unsent();
            if let Some(sent) = &tracked.sent {
                point.start = sent.time;
            }
        }
        // The wall clock may have been set back.
        point.start = point.start.min(point.time);
        Some(point)
    }

    /// Notes that the points of these series are not to be sent again: a collector took them, or never will.
    pub fn settle(&mut self, keys: &[SeriesKey]) {
        for key in keys {
            let Some(tracked) = self.series.get_mut(key) else {
                continue;
            };
            if tracked.stage == Stage::MarkerDue {
                self.series.remove(key);
            } else {
                tracked.sent = Some(tracked.baseline());
                tracked.inherited = None;
            }
        }
    }
}
