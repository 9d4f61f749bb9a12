//! Rolls a run's samples up from the cgroups that they were taken in to the cgroups that are published.

use std::collections::BTreeMap;

use crate::config::{Cgroups, Per, Scope, Session};
use crate::identity::{Directory, Selection};
use crate::model::{
    Disclosure, FinishedRun, Map, Measure, OwnerId, Processors, SampleOwner, StackSamples, Text,
    is_within,
};

pub const NODE: &str = "/";

/// What one run holds for one cgroup, or for one CPU or device.
#[derive(Default)]
pub struct Portion<'a> {
    pub stacks: Vec<&'a StackSamples>,
    pub measures: Vec<&'a Measure>,
    /// The stacks of each run in the session's window, if that is more than this run.
    pub window_stacks: Vec<Vec<&'a StackSamples>>,
}

/// A cgroup's portions: the whole under `None`, and then each CPU's or device's.
pub type Portions<'a> = BTreeMap<Option<u32>, Portion<'a>>;

/// The series that a sample counts in.
#[derive(Clone)]
struct Target {
    cgroup: Text,
    processor: Option<u32>,
    /// The waits of tasks within this cgroup are not blamed on the target.
    own_tasks: Option<Text>,
}

/// Which cgroups a session publishes.
#[derive(Clone, PartialEq)]
pub struct Scopes {
    selection: Selection,
    /// It selects whatever the config does not exclude.
    allowed: Selection,
    /// The session has `cgroups` of its own, so its samples are not the node's.
    is_narrowed: bool,
    per_cgroup: bool,
}

impl Scopes {
    pub fn new(cgroups: &Cgroups, settings: &Session) -> Self {
        let scope = settings.scope();
        let everything = Scope {
            cgroups: Some("/**".parse().into_iter().collect()),
            ..Scope::default()
        };
        Self {
            selection: Selection::new(cgroups, &scope),
            allowed: Selection::new(cgroups, &everything),
            is_narrowed: scope.cgroups.is_some(),
            per_cgroup: settings.per(Per::Cgroup),
        }
    }

    /// Whether a cgroup gets series.
    pub fn publishes(&self, directory: &Directory, path: &str) -> bool {
        if self.is_narrowed {
            return self.selection.selects(directory, path);
        }
        path == NODE || (self.per_cgroup && self.selection.selects(directory, path))
    }

    fn targets(
        &self,
        directory: &Directory,
        owner: &SampleOwner,
        processors: Processors,
    ) -> Vec<Target> {
        let mut selected = match &owner.cgroup {
            Some(path) => self.selection.owners(directory, path),
            None => Vec::new(),
        };
        let mut targets = Vec::new();
        if !self.is_narrowed {
            selected.retain(|path| &**path != NODE);
            // All tasks are the node's own, so its figure is of the waits between its published cgroups.
            let whole = Target {
                cgroup: NODE.into(),
                processor: None,
                own_tasks: selected.first().or(owner.cgroup.as_ref()).cloned(),
            };
            if owner.processor.is_some() {
                targets.push(Target {
                    processor: owner.processor,
                    ..whole.clone()
                });
            }
            if processors == Processors::Cpus {
                targets.push(whole);
            }
            if !self.per_cgroup {
                return targets;
            }
        }
        for cgroup in selected {
            let whole = Target {
                own_tasks: Some(cgroup.clone()),
                cgroup,
                processor: None,
            };
            // Without the node's series, those of each CPU go under the cgroups.
            if self.is_narrowed && owner.processor.is_some() {
                targets.push(Target {
                    processor: owner.processor,
                    ..whole.clone()
                });
            }
            targets.push(whole);
        }
        targets
    }

    /// The portions of each published cgroup that the run has anything for.
    pub fn roll_up<'a>(
        &self,
        directory: &Directory,
        run: &'a FinishedRun,
    ) -> Map<Text, Portions<'a>> {
        let mut by_owner = Map::<OwnerId, Portion>::default();
        for samples in &run.stacks {
            let portion = by_owner.entry(samples.owner).or_default();
            portion.stacks.push(samples);
        }
        for measure in &run.measures {
            if let Some(owner) = measure.owner {
                by_owner.entry(owner).or_default().measures.push(measure);
            }
        }
        let mut cgroups = Map::<Text, Portions>::default();
        for (id, own) in by_owner {
            let owner = &run.owners[id.index()];
            for target in self.targets(directory, owner, run.method.processors) {
                let portions = cgroups.entry(target.cgroup.clone()).or_default();
                let portion = portions.entry(target.processor).or_default();
                portion.stacks.extend(&own.stacks);
                for measure in &own.measures {
                    if !is_own_victim(run, measure, &target) {
                        portion.measures.push(measure);
                    }
                }
            }
        }
        cgroups
    }

    /// The innermost selected cgroup whose figures include this one's.
    pub fn nearest(&self, directory: &Directory, cgroup: Option<&Text>) -> Option<Text> {
        self.selection.owners(directory, cgroup?).pop()
    }

    pub fn disclosure(&self, directory: &Directory, cgroup: Option<&Text>) -> Disclosure {
        let nearest = self.nearest(directory, cgroup);
        if self.is_narrowed && nearest.is_none() {
            return Disclosure::LeftOut;
        }
        let mut path = cgroup.map_or("", |path| path);
        while path.len() > NODE.len() && Some(path) != nearest.as_deref() {
            if !self.allowed.selects(directory, path) {
                return Disclosure::Excluded { ancestor: nearest };
            }
            path = path.rsplit_once('/').map_or("", |(parent, _)| parent);
        }
        Disclosure::Named
    }
}

fn is_own_victim(run: &FinishedRun, measure: &Measure, target: &Target) -> bool {
    let victim = measure
        .victim
        .and_then(|victim| run.owners[victim.index()].cgroup.as_deref());
    match (victim, target.own_tasks.as_deref()) {
        // The root cgroup's own tasks, such as kernel threads, are apart from those of the cgroups below it.
        (Some(victim), Some(NODE)) => victim == NODE,
        (Some(victim), Some(own_tasks)) => is_within(victim, own_tasks),
        _ => false,
    }
}
