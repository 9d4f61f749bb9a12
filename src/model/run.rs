//! What one run of a session found, as plain data. Series and profiles are made from this alone.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    BlockReason, ContendedLine, Contention, Family, Frame, Function, Labels, Overhead, Problem,
    RuntimeProcess, SampleType, SparseWaits, Text, Thread, Value,
};

/// What a shared allocation takes beside its content.
const ALLOCATION_OVERHEAD: usize = 32;

/// The number of samples, and then weights whose meaning the session's kind gives.
pub type Weights = [u64; 6];
/// The column of [`Weights`] that counts samples.
pub const SAMPLES: usize = 0;

#[inline]
pub fn add_weights(total: &mut Weights, more: &Weights) {
    for (total, more) in total.iter_mut().zip(more) {
        *total = total.saturating_add(*more);
    }
}

/// A weight by which functions are ordered.
#[derive(Clone, Copy, Debug)]
pub struct Ranking {
    /// The `by` label.
    pub by: &'static str,
    /// Its column of [`Weights`].
    pub column: usize,
    pub sample_type: SampleType,
}

/// The columns of [`Weights`] from which a function's mean latency comes.
#[derive(Clone, Copy, Debug)]
pub struct LatencyColumns {
    pub sum: usize,
    /// The samples that had a latency.
    pub count: usize,
}

/// A label of which a cgroup shows only the values with the most weight. The rest are `[other]`.
#[derive(Clone, Copy, Debug)]
pub struct TopLabel {
    pub key: &'static str,
    pub values: usize,
}

/// The processors that [`SampleOwner::processor`] numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Processors {
    #[default]
    Cpus,
    /// Their samples do not add up to the node's.
    Devices,
}

impl Processors {
    pub fn label(self) -> &'static str {
        match self {
            Self::Cpus => "cpu",
            Self::Devices => "device",
        }
    }
}

/// A part of a cgroup's CPU time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CpuTime {
    All,
    User,
    Kernel,
}

/// A time that the kernel keeps for each cgroup, and that is read before and after a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CgroupClock {
    /// It is shared out among functions, by the first ranking.
    Cpu(CpuTime),
    /// Its growth during runs is published as it is.
    Throttled,
}

/// How a session samples, and what its samples mean.
#[derive(Clone, Debug, Default)]
pub struct Method {
    /// The `kind`, `mechanism` and `event` labels.
    pub kind: &'static str,
    pub mechanism: &'static str,
    pub event: String,
    /// The events that one sample stands for, if that is fixed.
    pub period: Option<u64>,
    /// The CPU time that one sample stands for, if that is known.
    pub time_per_sample: Option<Duration>,
    /// Empty if the session names no functions. A profile has the first one's weight.
    pub rankings: Vec<Ranking>,
    /// The column of [`Weights`] that says how busy a cgroup is.
    pub activity_column: usize,
    /// Its user stacks are unwound, so one that stops short ends in a gap.
    pub unwinds: bool,
    pub latency: Option<LatencyColumns>,
    pub contention: Contention,
    pub clock: Option<CgroupClock>,
    /// Counters that start at 0 for every cgroup that was sampled.
    pub zeroed: &'static [Family],
    pub top_label: Option<TopLabel>,
    /// How many cgroups get series unless the config says. `None` is all.
    pub busiest: Option<usize>,
    pub processors: Processors,
}

impl Method {
    /// Whether the weights of their runs add up.
    pub fn is_like(&self, other: &Self) -> bool {
        let columns = |method: &Self| Vec::from_iter(method.rankings.iter().map(|one| one.by));
        self.kind == other.kind
            && self.event == other.event
            && self.period == other.period
            && self.time_per_sample == other.time_per_sample
            && self.unwinds == other.unwinds
            && columns(self) == columns(other)
    }
}

/// An index into [`FinishedRun::owners`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OwnerId(pub u32);

impl OwnerId {
    /// The owner of what belongs to no known cgroup, and so counts for the node alone.
    pub const NODE: Self = Self(0);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Whom samples count for.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SampleOwner {
    /// The cgroup that the task was in.
    pub cgroup: Option<Text>,
    /// The number of the CPU or device, if the session tells them apart.
    pub processor: Option<u32>,
}

/// The samples that share an owner, a thread and a stack.
#[derive(Clone, Debug)]
pub struct StackSamples {
    pub owner: OwnerId,
    pub thread: Option<Arc<Thread>>,
    /// Indexes into [`FinishedRun::frames`], the innermost first. Never empty.
    pub stack: Arc<[u32]>,
    /// The frame whose function the samples count for.
    pub own: u32,
    pub weights: Weights,
    /// `None` unless they are of memory operations.
    pub levels: Option<SparseWaits>,
    /// `None` unless they are of blocked threads.
    pub reason: Option<BlockReason>,
}

impl StackSamples {
    pub fn bytes(&self) -> usize {
        Self::bytes_with(&self.stack, self.levels.as_ref())
    }

    pub fn bytes_with(stack: &[u32], levels: Option<&SparseWaits>) -> usize {
        let levels = levels.map_or(0, |levels| ALLOCATION_OVERHEAD + levels.bytes());
        size_of::<Self>() + ALLOCATION_OVERHEAD + size_of_val(stack) + levels
    }
}

/// What a run adds to one counter or histogram.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Measure {
    /// `None` for a series that has no cgroup label.
    pub owner: Option<OwnerId>,
    /// Who suffered what the owner is blamed for. A cgroup that holds both is not blamed.
    pub victim: Option<OwnerId>,
    pub family: Family,
    pub labels: Labels,
    pub value: Value,
}

/// How one cgroup's clock grew.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClockGrowth {
    /// From the end of the run before to the start of this one.
    pub before: Duration,
    pub during: Duration,
}

/// The growth of the [`CgroupClock`] of each selected cgroup.
#[derive(Clone, Debug, Default)]
pub struct CgroupTimes {
    /// The time from the end of the run before to the start of this one.
    pub gap: Duration,
    pub cgroups: BTreeMap<Text, ClockGrowth>,
}

/// What was lost or shed, by the `reason` label.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drops(BTreeMap<&'static str, u64>);

impl Drops {
    pub fn add(&mut self, reason: &'static str, count: u64) {
        if count > 0 {
            let total = self.0.entry(reason).or_default();
            *total = total.saturating_add(count);
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (reason, count) in other.iter() {
            self.add(reason, count);
        }
    }

    pub fn get(&self, reason: &str) -> u64 {
        self.0.get(reason).copied().unwrap_or(0)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().map(|(reason, count)| (*reason, *count))
    }
}

/// What could not be done: counts for `pmuscope_dropped_total`, and the causes that an operator should know.
#[derive(Clone, Debug, Default)]
pub struct Shortfall {
    pub dropped: Drops,
    pub problems: Vec<Problem>,
}

impl Shortfall {
    /// Adds a problem that degrades its source, unless it is there already.
    pub fn complain(&mut self, cause: &str, remedy: &str) {
        if self.problems.iter().all(|problem| problem.cause != cause) {
            self.problems.push(Problem::degraded(cause, remedy));
        }
    }

    /// Adds a problem with one file. There may be many such files, so only the first few are kept.
    pub fn add_problem(&mut self, problem: Problem) {
        const MOST: usize = 16;
        if self.problems.len() < MOST && !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }
}

/// When a run took place.
#[derive(Clone, Copy, Debug)]
pub struct RunTime {
    pub start: SystemTime,
    pub duration: Duration,
    /// The part of the duration in which some CPU's records were lost.
    pub lost: Duration,
    /// The time between the runs that were merged into this one.
    pub gaps: Duration,
}

impl RunTime {
    pub fn end(&self) -> SystemTime {
        self.start + self.duration + self.gaps
    }

    /// Takes in a later run.
    pub fn extend(&mut self, later: &Self) {
        self.gaps += later.start.duration_since(self.end()).unwrap_or_default() + later.gaps;
        self.duration += later.duration;
        self.lost += later.lost;
    }

    /// The time that the samples describe.
    pub fn covered(&self) -> Duration {
        self.duration.saturating_sub(self.lost)
    }
}

impl Default for RunTime {
    fn default() -> Self {
        Self {
            start: SystemTime::UNIX_EPOCH,
            duration: Duration::ZERO,
            lost: Duration::ZERO,
            gaps: Duration::ZERO,
        }
    }
}

/// How a run's counts relate to those of the session's earlier runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Counts {
    #[default]
    Additional,
    /// Its source was read from the beginning, so it counts again what earlier runs counted.
    FromTheBeginning,
}

/// How much a run still tells. Its totals are whole either way.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Detail {
    #[default]
    Whole,
    /// To fit in memory it has lost addresses, and perhaps its rarest stacks and measures.
    Coarse,
}

#[derive(Clone, Debug, Default)]
pub struct FinishedRun {
    pub method: Method,
    pub time: RunTime,
    pub counts: Counts,
    pub detail: Detail,
    pub samples: u64,
    pub owners: Vec<SampleOwner>,
    pub functions: Arc<[Function]>,
    pub frames: Arc<[Frame]>,
    pub stacks: Vec<StackSamples>,
    pub measures: Vec<Measure>,
    pub cgroup_times: CgroupTimes,
    pub contended_lines: Vec<ContendedLine>,
    /// The living processes that the session knows to have a language runtime.
    pub runtimes: Vec<RuntimeProcess>,
    /// `None` unless its events come at switches or calls.
    pub overhead: Option<Overhead>,
    /// The share of the time for which its events were on the PMU, where that is least. `None` if that cannot vary.
    pub pmu_coverage: Option<f64>,
    pub dropped: Drops,
    pub problems: Vec<Problem>,
}

impl FinishedRun {
    /// The memory that its stacks take, with their frames and functions.
    pub fn bytes(&self) -> usize {
        let of_frame = |frame: &Frame| size_of::<Frame>() + size_of_val(&*frame.lines);
        let of_function =
            |one: &Function| size_of::<Function>() + 2 * (ALLOCATION_OVERHEAD + one.name.len());
        self.stacks.iter().map(StackSamples::bytes).sum::<usize>()
            + self.frames.iter().map(of_frame).sum::<usize>()
            + self.functions.iter().map(of_function).sum::<usize>()
    }

    pub fn add_shortfall(&mut self, shortfall: Shortfall) {
        self.dropped.merge(&shortfall.dropped);
        self.problems.extend(shortfall.problems);
    }
}

/// What a session reports of itself.
#[derive(Clone, Debug)]
pub enum SessionEvent {
    /// A run has begun. The problems are what works less well than the config asks.
    Opened {
        method: Method,
        problems: Vec<Problem>,
    },
    Finished(Arc<FinishedRun>),
    /// A run that was due was left out, since another tool held the PMU.
    Skipped(Problem),
    /// A run could not start, or was lost.
    Failed(Problem),
    Paused,
}
