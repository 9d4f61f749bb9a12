//! Everything that the agent knows at one moment, cut to the series limit.

use std::sync::Arc;
use std::time::SystemTime;

use super::{Block, Family, Labels, Map, Owner, Profile, Series, Source, Tier};

/// A series, with its cgroup if it has one.
type Owned<'a> = (Option<&'a Arc<Owner>>, &'a Series);

/// What one group or session has to show.
#[derive(Clone, Debug)]
pub struct Report {
    pub source: Source,
    pub blocks: Vec<Arc<Block>>,
    pub profile: Option<Arc<Profile>>,
}

#[derive(Debug)]
pub struct Snapshot {
    pub time: SystemTime,
    /// Labels that every series carries.
    pub labels: Labels,
    pub sources: Vec<Source>,
    pub blocks: Vec<Arc<Block>>,
    pub profiles: Vec<Arc<Profile>>,
}

impl Snapshot {
    pub fn new<'a>(labels: Labels, reports: impl IntoIterator<Item = &'a Report>) -> Self {
        let mut snapshot = Self {
            time: SystemTime::now(),
            labels,
            sources: vec![],
            blocks: vec![],
            profiles: vec![],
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
            snapshot.profiles.extend(report.profile.clone());
        }
        snapshot
            .blocks
            .push(Arc::new(Block::unowned(Tier::Health, states)));
        snapshot
    }

    /// Sheds blocks until at most `limit` lines remain: by tier, and within one the idlest cgroups first.
    /// Returns the lines shed.
    pub fn shed(&mut self, limit: usize) -> usize {
        let total: usize = self.blocks.iter().map(|block| block.lines()).sum();
        if total <= limit {
            return 0;
        }
        let path = |block: &Block| block.owner.as_ref().map(|owner| owner.path.clone());
        let mut activity = Map::<_, f64>::default();
        for block in &self.blocks {
            let of_node = path(block).is_none_or(|path| &*path == "/");
            *activity.entry(path(block)).or_default() += if of_node {
                f64::INFINITY
            } else {
                block.activity
            };
        }
        // The bits of floats that are not negative sort as the floats do.
        self.blocks.sort_by_cached_key(|block| {
            (block.tier, activity[&path(block)].to_bits(), path(block))
        });
        let mut shed = 0;
        self.blocks.retain(|block| {
            let keep = total - shed <= limit || block.tier == Tier::Health;
            shed += if keep { 0 } else { block.lines() };
            keep
        });
        shed
    }

    pub fn series(&self) -> impl Iterator<Item = Owned<'_>> {
        self.blocks.iter().flat_map(|block| {
            block
                .series
                .iter()
                .map(|series| (block.owner.as_ref(), series))
        })
    }

    /// The families that have series, in the catalog's order.
    pub fn families(&self) -> Vec<(Family, Vec<Owned<'_>>)> {
        let mut families: Vec<_> = Family::ALL
            .iter()
            .map(|family| (*family, Vec::new()))
            .collect();
        for (owner, series) in self.series() {
            families[series.family as usize].1.push((owner, series));
        }
        families.retain(|(_, series)| !series.is_empty());
        families
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lingering_goes_first_then_detail_then_the_idlest_counts() {
        let block = |path: &str, tier, activity| {
            let owner = Some(Arc::new(Owner {
                path: path.into(),
                labels: Labels::default(),
            }));
            let series = vec![Series::gauge(Family::Derived, Labels::default(), 1.0); 10];
            Arc::new(Block {
                owner,
                tier,
                activity,
                series,
            })
        };
        let mut snapshot = Snapshot::new(Labels::default(), []);
        snapshot.blocks = vec![
            block("/busy", Tier::Counts, 0.9),
            block("/health", Tier::Health, 0.0),
            block("/gone", Tier::Lingering, 1.0),
            block("/idle", Tier::Counts, 0.1),
            block("/detail", Tier::Detail, 1.0),
        ];
        assert_eq!(snapshot.shed(50), 0);
        for (limit, victim) in [(49, "/gone"), (30, "/detail"), (20, "/idle"), (0, "/busy")] {
            assert_eq!(snapshot.shed(limit), 10);
            assert!(
                snapshot
                    .series()
                    .all(|(owner, _)| &*owner.unwrap().path != victim),
                "{victim}"
            );
        }
        assert_eq!(snapshot.blocks.len(), 1);
    }
}
