//! Everything that the agent knows at one moment, cut to the series limit.

use std::sync::Arc;
use std::time::SystemTime;

use super::{
    Block, Family, Labels, LatestRuns, Map, Owner, Problem, Profile, Series, Set, Source, State,
    Tier,
};

/// A series, with its cgroup if it has one.
type OwnedSeries<'a> = (Option<&'a Arc<Owner>>, &'a Series);

/// Series of one family and one cgroup.
pub struct SeriesSlice<'a> {
    pub owner: Option<&'a Owner>,
    pub series: &'a [Series],
}

/// What this machine is called.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeNames {
    /// The value of the `node` label.
    pub label: String,
    pub host: String,
    /// The name of its Node object, in a Kubernetes cluster.
    pub kubernetes: Option<String>,
}

/// What one group or session has to show.
#[derive(Clone, Debug)]
pub struct Report {
    pub source: Source,
    pub blocks: Vec<Arc<Block>>,
    pub latest: Option<Arc<LatestRuns>>,
}

impl Report {
    /// The lines that its blocks take on `/metrics`.
    pub fn lines(&self) -> usize {
        self.blocks.iter().map(|block| block.lines()).sum()
    }

    /// Sheds blocks until at most `limit` lines remain: by tier, and within one the idlest cgroups first.
    /// A source that loses a block becomes degraded. Returns the lines shed.
    pub fn shed(reports: &mut [Self], limit: usize) -> usize {
        let total: usize = reports.iter().map(Self::lines).sum();
        if total <= limit {
            return 0;
        }
        let mut shed_lines = 0;
        let mut shed_blocks = Set::default();
        for block in shedding_order(reports) {
            if total - shed_lines <= limit {
                break;
            }
            shed_lines += block.lines();
            shed_blocks.insert(Arc::as_ptr(block));
        }
        for report in reports {
            let before = report.blocks.len();
            report
                .blocks
                .retain(|block| !shed_blocks.contains(&Arc::as_ptr(block)));
            if report.blocks.len() < before {
                report.source.state = report.source.state.max(State::Degraded);
                report.source.problems.push(Problem::degraded(
                    "some of its series are left out to stay within `limits.series`",
                    "raise `limits.series`, or select fewer cgroups, events or functions",
                ));
            }
        }
        shed_lines
    }
}

/// The blocks that may be shed, the first to go first.
fn shedding_order(reports: &[Report]) -> Vec<&Arc<Block>> {
    fn path(block: &Block) -> &str {
        block.owner.as_ref().map_or("/", |owner| &owner.path)
    }
    let mut blocks: Vec<_> = reports.iter().flat_map(|report| &report.blocks).collect();
    let mut activity = Map::<&str, f64>::default();
    for block in &blocks {
        *activity.entry(path(block)).or_default() += block.activity;
    }
    // Within a tier, the node's own series go last.
    activity.insert("/", f64::INFINITY);
    blocks.retain(|block| block.tier != Tier::Health && !block.series.is_empty());
    // The bits of floats that are not negative sort as the floats do.
    blocks.sort_by_cached_key(|block| (block.tier, activity[path(block)].to_bits(), path(block)));
    blocks
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub time: SystemTime,
    /// Labels that every series carries.
    pub labels: Labels,
    pub sources: Vec<Source>,
    pub blocks: Vec<Arc<Block>>,
    /// Of each session that has a profile.
    pub latest: Vec<Arc<LatestRuns>>,
}

impl Snapshot {
    pub fn new<'a>(labels: Labels, reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut snapshot = Self {
            time: SystemTime::now(),
            labels,
            sources: vec![],
            blocks: vec![],
            latest: vec![],
        };
        let mut states = Vec::new();
        for report in reports {
            let labels = Labels::new(&[
                ("source", &report.source.name),
                ("state", report.source.state.into()),
            ]);
            states.push(Series::gauge(Family::SourceState, labels, 1.0));
            snapshot.sources.push(report.source.clone());
            snapshot.blocks.extend(report.blocks.iter().cloned());
            snapshot.latest.extend(report.latest.clone());
        }
        snapshot
            .blocks
            .push(Arc::new(Block::unowned(Tier::Health, states)));
        snapshot
    }

    /// Merges the latest runs of each session.
    pub fn profiles(&self) -> Vec<Arc<Profile>> {
        let latest = self.latest.iter();
        latest.map(|runs| Arc::new(runs.profile())).collect()
    }

    pub fn series(&self) -> impl Iterator<Item = OwnedSeries<'_>> {
        self.blocks.iter().flat_map(|block| {
            block
                .series
                .iter()
                .map(|series| (block.owner.as_ref(), series))
        })
    }

    /// The families that have series, in the catalog's order.
    pub fn families(&self) -> Vec<(Family, Vec<SeriesSlice<'_>>)> {
        let mut families: Vec<_> = Family::ALL
            .iter()
            .map(|family| (*family, Vec::new()))
            .collect();
        for block in &self.blocks {
            let owner = block.owner.as_deref();
            for series in block.series.chunk_by(|a, b| a.family == b.family) {
                let (_, slices) = &mut families[series[0].family as usize];
                slices.push(SeriesSlice { owner, series });
            }
        }
        families.retain(|(_, slices)| !slices.is_empty());
        families
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A source that is named for its one cgroup, which has ten lines.
    fn report(path: &str, tier: Tier, activity: f64) -> Report {
        let owner = Owner {
            path: path.into(),
            labels: Labels::default(),
        };
        let block = Block {
            owner: Some(Arc::new(owner)),
            tier,
            activity,
            series: vec![Series::gauge(Family::Derived, Labels::default(), 1.0); 10].into(),
        };
        Report {
            source: Source::new("group", path.into(), true, String::new(), Vec::new()),
            blocks: vec![Arc::new(block)],
            latest: None,
        }
    }

    #[test]
    fn lingering_goes_first_then_detail_then_the_idlest_counts_and_their_sources_are_degraded() {
        let mut reports = [
            report("/gone", Tier::Lingering, 1.0),
            report("/detail", Tier::Detail, 1.0),
            report("/idle", Tier::Counts, 0.1),
            report("/busy", Tier::Counts, 0.9),
            report("/health", Tier::Health, 0.0),
        ];
        reports.rotate_left(3);
        assert_eq!(Report::shed(&mut reports, 50), 0);
        let mut victims = Vec::new();
        for (limit, victim) in [(49, "/gone"), (30, "/detail"), (20, "/idle"), (0, "/busy")] {
            assert_eq!(Report::shed(&mut reports, limit), 10);
            victims.push(victim);
            for report in &reports {
                let is_victim = victims.contains(&&*report.source.name);
                assert_eq!(report.blocks.is_empty(), is_victim, "{victim}");
                assert_eq!(report.source.state == State::Degraded, is_victim);
            }
        }
    }
}
